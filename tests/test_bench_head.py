"""The benchmark of the step on feature vectors: its baselines compute the same step, and it records its results."""

import json

import pytest
import torch
from click.testing import CliRunner

from bench import step
from bench.speed import head
from bench.speed.head import EagerBaseline, TunedBaseline, open_vector_engine
from fastda.engine.device import configure_device
from fastda.kernels.noise import dropout
from fastda.models.heads import HEAD_DROPOUT_STREAM
from fastda.models.passes import ADVERSARIAL, BOTH, CLEAN, POWER_ITERATION, TARGET, Pass, Tape

CPU = torch.device("cpu")
TINY = {"size": 12, "classes": 5, "width": 16, "batch_size": 6, "steps": 20}


def get_dropout_factors(engine, name, domains):
    """Return the dropout factor (0 or 2) per hypothesis, row and unit, for one pass of the next step."""
    draw = Pass(Tape(engine.rng_state, engine.dtype, {}), name, range(2), domains).get_random_stream(
        HEAD_DROPOUT_STREAM
    )
    return dropout(torch.ones(draw.groups * TINY["batch_size"], TINY["width"]), draw).unflatten(0, (2, -1))


@pytest.mark.parametrize("baseline_class", [EagerBaseline, TunedBaseline])
def test_baseline_matches_engine_loss_and_gradients_with_same_masks(baseline_class, monkeypatch):
    with open_vector_engine(CPU, **TINY) as engine:
        for _ in range(3):  # lets the hypotheses' norm parameters diverge
            engine.step()
        baseline, batch, settings = baseline_class(engine), engine.loader.draw(engine.rng_state), engine.method.settings
        pass_masks = [
            get_dropout_factors(engine, *names)
            for names in [(CLEAN, BOTH), (POWER_ITERATION, TARGET), (ADVERSARIAL, TARGET)]
        ]
        masks = iter(
            pass_masks
            if baseline_class is TunedBaseline
            else [per_hypothesis[h] for h in range(2) for per_hypothesis in pass_masks]
        )
        monkeypatch.setattr(torch.nn.Dropout, "forward", lambda _, x: x * next(masks))
        monkeypatch.setattr(TunedBaseline, "sample_keep_mask", lambda *_: next(masks) / 2)
        loss = baseline.loss(batch.images.pool, batch.labels)
        loss.backward()
        engine.step()
    terms = engine.get_losses()
    assert terms.keys() == {"classification", "entropy", "target_vat", "disagreement"} and min(terms.values()) > 0.01
    per_hypothesis = terms["classification"] + settings.lambda_ce * (terms["entropy"] + terms["target_vat"])
    assert loss.item() == pytest.approx(2 * per_hypothesis + settings.lambda_p * terms["disagreement"], rel=1e-5)
    (optimizer,) = engine.optimizers
    engine_grads, baseline_grads = (
        optimizer.flat.get_named_views(optimizer.grads),
        [p.grad for p in baseline.parameters()],
    )
    for grad in engine_grads.values():  # independent of parameter order and stacking
        rows = [
            row for other in baseline_grads if other.numel() % grad.numel() == 0 for row in other.view(-1, *grad.shape)
        ]
        assert any(torch.allclose(grad, row, atol=1e-5) for row in rows) and grad.abs().max() > 1e-3


@pytest.mark.slow
def test_benchmark_records_speedup_for_each_baseline(tmp_path, monkeypatch):
    monkeypatch.setattr(step, "REPETITION_MS", 1)
    out = tmp_path / "head.json"
    CliRunner().invoke(head.main, ["--no-compile", "--turns=2", "--device=cpu", f"--out={out}"], catch_exceptions=False)
    results = json.loads(out.read_text())
    ms = {name: result["ms"] for name, result in results["steps"].items()}
    assert results["speedups"]["eager, fp32"] == round(ms["eager, fp32"] / ms["fastda, fp32"], 2)
    assert results["speedups"].keys() == {name for name in ms if not name.startswith("fastda")}


@pytest.mark.gpu
@pytest.mark.parametrize("amp", [False, True])
def test_vector_step_with_pseudo_labels_supports_graph_capture(amp):
    gpu, states = torch.device("cuda", 0), []
    for graph in (True, False):
        with (
            configure_device(gpu, deterministic=True),
            open_vector_engine(gpu, amp=amp, graph=graph, deterministic=True) as engine,
        ):
            for _ in range(4):
                engine.step()
            execution = engine.get_execution_report()
            if execution["stepped_down"] or execution["graph"] != graph or not engine.loader.true_count:
                # unlike assert, this also fails in a dry run
                pytest.fail(f"expected graph={graph}, pseudo-labels and no fallback, got {execution}")
            assert int(engine.last_applied_step) == 4
            states.append(engine.get_state_tensors())
    torch.testing.assert_close(*states, rtol=0, atol=0)


@pytest.mark.gpu
def test_tuned_baseline_supports_graph_capture():
    gpu = torch.device("cuda", 0)
    with configure_device(gpu), open_vector_engine(gpu, amp=True) as engine:
        captured = head.build_baseline_step(engine, "tuned")
        baseline = captured.original.__self__
        before = baseline.first.weight.clone()
        captured()
        assert not before.equal(baseline.first.weight)
