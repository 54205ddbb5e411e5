"""Passed self-tests are cached, and nothing else is."""

import dataclasses
import json
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from fastda.config.schema import Config
from fastda.engine import step
from fastda.engine.distributed import DistributedContext, join_process_group
from fastda.engine.graph import CaptureError
from fastda.engine.self_test import cache, runner
from fastda.engine.self_test import engine as self_test_engine
from fastda.kernels.norm import reference as norm_reference
from fastda.methods.source_only import SourceOnly
from fastda.storage.cache import get_cache_path
from tests.engine.fakes import are_kernels_enabled, build_fake_gpu_engine, get_fallbacks, patch_result
from tests.support.torchrun import run_torchrun


def enable_cache(monkeypatch, directory):
    """Make the CPU require a cacheable self-test, and return the list of phases for which one has run in full."""
    tested_phases, search_modes = [], runner.SelfTest._search_modes

    def record_search(self_test, mode):
        tested_phases.append(self_test.engine.phase)
        return search_modes(self_test, mode)

    monkeypatch.setenv("XDG_CACHE_HOME", str(directory))
    monkeypatch.setattr(runner.SelfTest, "_search_modes", record_search)
    monkeypatch.setattr(runner, "INITIAL_PERTURBATIONS", 1)
    monkeypatch.setattr(runner, "MAX_PERTURBATIONS", 1)
    monkeypatch.setattr(self_test_engine, "requires_self_test", lambda device: True)
    monkeypatch.setattr(cache, "describe_environment", lambda device: {"driver": "1"})
    return tested_phases


@pytest.fixture
def tested_phases(monkeypatch, tmp_path):
    return enable_cache(monkeypatch, tmp_path)


def build_engine(monkeypatch, method="source_only", **settings):
    return build_fake_gpu_engine(
        monkeypatch, method, **{"forced": False, "dtype": torch.float32, "width": 4} | settings
    )


def train_engine(monkeypatch, step_count=1, **settings):
    engine = build_engine(monkeypatch, **settings)
    for _ in range(step_count):
        engine.step()
    return engine


def list_markers():
    return list(get_cache_path("self_test").glob("*/*"))


def inject_kernel_fault(monkeypatch):
    patch_result(monkeypatch, norm_reference, "backward", lambda grads: (2 * grads[0], *grads[1:]))


@pytest.mark.slow
def test_cache_hit_skips_each_phase_and_gives_identical_state(monkeypatch, tested_phases):
    first, second = (train_engine(monkeypatch, 2, method="dada", steps=10, feature_steps=1) for _ in range(2))
    assert tested_phases == [0, 1] and second._replay is not None
    assert second.get_execution_report() == first.get_execution_report()
    assert second.get_execution_report()["checked_against"] == "the PyTorch forms"
    torch.testing.assert_close(second.get_state_tensors(), first.get_state_tensors(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("change", "is_same_key"),
    [
        ({"seed": 7}, True),
        ({"steps": 5000}, True),
        ({"data_root": "elsewhere", "log_every": 3}, True),
        ({"batch_size": 4}, False),
        ({"image_size": 12}, False),
        ({"classes": 3}, False),
        ({"dtype": torch.bfloat16}, False),
        ({"optimizer": "sgd"}, False),
        ({"lambda_d": 0}, False),
        ({"method": "coda_bn"}, False),
        ({"distributed": DistributedContext(world_size=2)}, False),
    ],
    ids=str,
)
def test_marker_path_depends_only_on_kernel_selection(monkeypatch, tested_phases, change, is_same_key):
    paths = [cache.get_marker_path(build_engine(monkeypatch, **{"method": "vada"} | c)) for c in ({}, change)]
    assert None not in paths and (paths[0] == paths[1]) == is_same_key


def test_marker_path_depends_on_mode_flags_and_environment(monkeypatch, tested_phases):
    engine = build_engine(monkeypatch)
    paths = [cache.get_marker_path(engine)]
    engine.mode = engine.mode._replace(kernels=False)
    paths.append(cache.get_marker_path(engine))
    engine.method.network.members[0].eval()
    paths.append(cache.get_marker_path(engine))
    monkeypatch.setattr(cache, "describe_environment", lambda device: {"driver": "2"})
    assert len({*paths, cache.get_marker_path(engine)}) == 4


def test_ignored_settings_exist():
    assert {field.name for field in dataclasses.fields(Config)} >= cache.IGNORED_SETTINGS


def test_source_hash_covers_linked_packages(tmp_path):
    (tmp_path / "package").mkdir()
    (tmp_path / "kernels").mkdir()
    (tmp_path / "package/kernels").symlink_to(tmp_path / "kernels")
    hashes = set()
    for source in ("x = 1", "x = 2"):
        (tmp_path / "kernels/norm.py").write_text(source)
        hashes.add(cache.hash_source_tree.__wrapped__(tmp_path / "package"))
    assert len(hashes) == 2 and (cache.PACKAGE_DIRECTORY / "kernels/backend.py").exists()


class UserMethod(SourceOnly):
    pass


@pytest.mark.parametrize("user_code", ["method", "model"])
def test_user_code_is_never_cached(monkeypatch, tested_phases, user_code):
    settings = {"method": {"method": UserMethod}, "model": {"model": (nn.Flatten(), nn.Linear(192, 10)), "width": None}}
    engine = train_engine(monkeypatch, **settings[user_code])
    assert tested_phases == [0] and get_fallbacks(engine) == ([], "") and not list_markers()


def test_fallback_is_not_cached(monkeypatch, tested_phases):
    inject_kernel_fault(monkeypatch)
    assert get_fallbacks(train_engine(monkeypatch))[0] == ["the Triton kernels"] and not list_markers()


def test_pass_with_unchecked_kernels_is_not_cached(monkeypatch, tested_phases):
    def raise_out_of_memory(result):
        raise torch.OutOfMemoryError

    engine = build_engine(monkeypatch)
    patch_result(monkeypatch, norm_reference, "forward", raise_out_of_memory, lambda: not are_kernels_enabled())
    engine.step()
    assert get_fallbacks(engine) == ([], "") and not list_markers()


def test_forced_self_test_ignores_cache_and_its_failure_clears_environment(monkeypatch, tested_phases):
    train_engine(monkeypatch)
    train_engine(monkeypatch, batch_size=4)
    assert len(list_markers()) == 2
    inject_kernel_fault(monkeypatch)
    assert get_fallbacks(train_engine(monkeypatch, forced=True))[0] == ["the Triton kernels"] and not list_markers()


def test_capture_error_after_cache_hit_runs_full_self_test(monkeypatch, tested_phases):
    def fail_capture(compute_step, state):
        raise CaptureError("the step cannot be captured")

    expected, engine = train_engine(monkeypatch), build_engine(monkeypatch)
    monkeypatch.setattr(step, "capture_step", fail_capture)
    engine.step()
    assert tested_phases == [0, 0] and get_fallbacks(engine)[0] == ["the CUDA graph"] and not list_markers()
    torch.testing.assert_close(engine.get_state_tensors(), expected.get_state_tensors(), rtol=0, atol=0)


def test_unwritable_cache_does_not_stop_training(monkeypatch, tested_phases, tmp_path):
    (tmp_path / "fastda").touch()
    assert int(train_engine(monkeypatch).applied_step_count) == 1


def run_rank(directory):
    """Each rank has a separate cache, and rank 1 loses its marker before the third run."""
    with join_process_group(torch.device("cpu")) as context, pytest.MonkeyPatch.context() as patch:
        tested_phases, counts = enable_cache(patch, directory / str(context.rank)), []
        for run_index in range(3):
            if (run_index, context.rank) == (2, 1):
                list_markers()[0].unlink()
            train_engine(patch, distributed=context)
            counts.append(len(tested_phases))
        (directory / f"{context.rank}.json").write_text(json.dumps(counts))


@pytest.mark.slow
@pytest.mark.extended
def test_cache_miss_on_one_rank_runs_self_test_on_all_ranks(tmp_path):
    run_torchrun(__name__, tmp_path)
    assert [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1)] == [[1, 1, 2]] * 2


if __name__ == "__main__":
    run_rank(Path(sys.argv[1]))
