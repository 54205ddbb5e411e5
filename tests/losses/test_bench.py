"""The loss benchmark: its eager baselines match the fused losses, and it writes its result files."""

import json

import pytest
import torch
from click.testing import CliRunner

from bench.losses import main
from bench.speed.losses_cases import OPERATIONS, LossCalls, create_random_inputs


@pytest.mark.parametrize("name", OPERATIONS)
def test_eager_baseline_matches_fused_loss(name, device):
    operation, inputs = OPERATIONS[name], create_random_inputs(7, 6, torch.float32, device)
    fused, eager = (LossCalls(loss, operation.gradients, inputs) for loss in (operation.fused, operation.plain))
    torch.testing.assert_close((fused.forward(), fused.forward_backward()), (eager.forward(), eager.forward_backward()))


@pytest.mark.slow
def test_benchmark_writes_table_plot_and_json(triton_backend, tmp_path, device, monkeypatch):
    monkeypatch.setattr("fastda.kernels.backend.INTERPRETED", False)
    arguments = ["--quick", "--no-compile", "--only", "entropy", "--out", str(tmp_path)]
    table = CliRunner().invoke(main, arguments, catch_exceptions=False).output
    results = json.loads((tmp_path / f"losses_{device.type}.json").read_text())
    assert results["host"]["entropy"]["launches"] == [1, 1]
    timings = results["bfloat16" if device.type == "cuda" else "float32"]["entropy 64x10 forward+backward"]
    assert {"fastda", "eager", "copy"} <= set(timings) and f"{timings['eager']['call_us']:.1f}" in table
    assert ("replay_us" in timings["fastda"]) == (device.type == "cuda")
    assert (tmp_path / f"losses_{device.type}.png").read_bytes().startswith(b"\x89PNG")
