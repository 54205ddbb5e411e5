"""Tests that require a GPU: the CUDA graph and the streams are compared with the eager step."""

import pytest
import torch
from click.testing import CliRunner
from torch import nn

import fastda
from bench.baselines.coda import BaselineOptions, PlainCoda
from fastda.cli.doctor import doctor
from fastda.engine.device import configure_device
from fastda.engine.precision import choose_dtype
from fastda.engine.self_test import cache
from fastda.engine.self_test.cache import describe_environment
from fastda.engine.self_test.runner import SelfTest
from fastda.methods import METHODS
from fastda.training.synthetic import build_synthetic_engine
from tests.support.clusters import CLASS_COUNT, create_clusters
from tests.support.gpu import GPU, SMALL, assert_graph_matches_eager, assert_matches_eager, train_engine
from tests.support.gpu import fallback_reasons as fallback_reasons
from tests.support.runs import find_differing_tensors

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("method", METHODS)
def test_graph_with_streams_matches_eager(method):
    """Six of 20 steps cross DADA's phase boundary. Bit equality also shows that the warm-up was rolled back."""
    assert_graph_matches_eager(method, 6, **SMALL)


@pytest.mark.parametrize("graph", [True, False])
def test_streams_do_not_race_at_full_size(graph):
    assert_matches_eager(train_engine("coda_bn", 30, graph=graph), "coda_bn", 30)


def test_dirt_t_teacher_update_matches_eager():
    settings = SMALL | {"hypotheses": 2, "teacher_every": 2}
    assert_graph_matches_eager("dirt_t", 5, **settings)


def test_dada_resnet_graph_matches_eager():
    settings = {"model": "resnet18.a1_in1k", "image_size": 64, "batch_size": 8, "steps": 20}
    assert_graph_matches_eager("dada", 5, **settings)


@pytest.mark.parametrize("frozen", ["batch", "noise"])
def test_each_replay_samples_new_random_numbers(frozen, monkeypatch):
    """With constant weights and one source of randomness fixed, the other source must change the loss."""
    engine = build_synthetic_engine("coda_bn", GPU, lr=1e-30, **SMALL)
    if frozen == "batch":
        batch = engine.loader.draw(engine.rng_state)
        monkeypatch.setattr(engine.loader, "draw", lambda state: batch)
    else:
        fixed_state = engine.rng_state.clone()
        draw = fastda.models.passes.Pass.get_random_stream
        monkeypatch.setattr(
            fastda.models.passes.Pass, "get_random_stream", lambda *args: draw(*args)._replace(state=fixed_state)
        )
    losses = []
    for _ in range(5):
        engine.step()
        losses.append(round(engine.get_losses()["classification"], 5))
    assert len(set(losses)) == 5


def test_steps_do_not_synchronise_with_host():
    engine = build_synthetic_engine("coda_bn", GPU, choose_dtype(True, GPU)[0], **SMALL)
    engine.step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(20):
            engine.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert int(engine.last_applied_step) == 21


def test_default_run_outperforms_source_only(tmp_path):
    adapted, source_only = (
        fastda.train(method, amp=True, out=tmp_path / method, quiet=True).summary["target_accuracy"]
        for method in ("coda_bn", "source_only")
    )
    assert adapted > source_only + 15


def test_deterministic_runs_repeat_and_resume_bit_for_bit(train_run):
    settings = {"device": "cuda", "amp": True, "deterministic": True, "baseline": False}
    uninterrupted, resumed = train_run("uninterrupted", steps=12, **settings), train_run("resumed", steps=5, **settings)
    fastda.train(resume=resumed.path, steps=12, quiet=True)
    assert find_differing_tensors(uninterrupted.path, resumed.path) == []
    assert len(fastda.load(uninterrupted.path, device="cpu").classes) == 3


def test_cached_self_test_gives_identical_state(monkeypatch, tmp_path):
    if describe_environment(GPU) is None:
        pytest.skip("needs NVML")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(cache, "describe_environment", describe_environment)
    expected = train_engine("dada", 6, **SMALL)
    monkeypatch.setattr(SelfTest, "_search_modes", lambda *args: pytest.fail("the self-test was not cached"))
    actual = train_engine("dada", 6, **SMALL)
    assert actual.get_execution_report() == expected.get_execution_report()
    torch.testing.assert_close(actual.get_state_tensors(), expected.get_state_tensors(), rtol=0, atol=0)


def test_doctor_exits_with_zero():
    result = CliRunner().invoke(doctor, [], catch_exceptions=False)
    assert result.exit_code == 0, result.output


def test_apex_optimizer_matches_adam():
    pytest.importorskip("amp_C")
    adam, apex = (train_engine("source_only", 2, torch.float32, optimizer=name, **SMALL) for name in ("adam", "apex"))
    for a, b in zip(adam.get_state_tensors(), apex.get_state_tensors(), strict=True):
        assert (a - b).float().norm() <= 1e-3 * a.float().norm()


class SynchronisingFlatten(nn.Flatten):
    def forward(self, x):
        return super().forward(x) / x.abs().max().item()


def test_synchronising_module_falls_back_to_eager(train_run, fallback_reasons):
    model = SynchronisingFlatten(), nn.Linear(192, 3)
    assert train_run(model=model, device="cuda", width=None, baseline=False).summary["steps"] == 6
    assert "synchroniz" in fallback_reasons.pop()


@pytest.mark.parametrize("streams", ["hypothesis", "hypothesis and domain"])
def test_streams_do_not_change_benchmark_baseline_weights(streams):
    def train_baseline(options):
        with configure_device(GPU, deterministic=True):
            torch.manual_seed(0)
            baseline = PlainCoda("coda_bn", "small", 16, 16, GPU, options)
            for _ in range(3):
                baseline.step()
        return baseline.groups

    torch.testing.assert_close(train_baseline(BaselineOptions(streams=streams)), train_baseline(BaselineOptions()))


def test_graph_replays_after_other_graphs_are_destroyed():
    """Destroying a graph frees its stream's cuBLAS workspace, and the next capture releases that memory to CUDA."""
    engine = train_engine("vada", 2, **SMALL)
    for _ in range(3):
        train_engine("vada", 1, **SMALL).close()
    for _ in range(2):
        engine.step()
    assert_matches_eager(engine, "vada", 4, **SMALL)


def test_teacher_and_distillation_on_gpu_match_cpu_accuracy(train_on_clusters):
    target = create_clusters([60] * CLASS_COUNT, 2, gap=1.5)
    on_gpu, on_cpu = (train_on_clusters(target, out=name, device=name, steps=150).summary for name in ("cuda", "cpu"))
    assert on_gpu["execution"]["graph"]
    assert on_gpu["target_accuracy"] == pytest.approx(on_cpu["target_accuracy"], abs=3)
