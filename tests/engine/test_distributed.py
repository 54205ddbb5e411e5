"""Two ranks under torchrun: Gloo on a CPU, and NCCL if two GPUs are available."""

import json
import os
import signal
import sys
import time
from pathlib import Path

import pytest
import torch

import fastda
from fastda.engine.device import choose_device, configure_device
from fastda.engine.distributed import DistributedContext, join_process_group
from fastda.storage.checkpoint import read_checkpoint
from fastda.storage.run_directory import read_metrics
from fastda.training.synthetic import build_synthetic_engine
from tests.support.runs import find_differing_tensors
from tests.support.torchrun import run_torchrun, start_torchrun

TINY = {"width": 4, "image_size": 8, "batch_size": 4, "steps": 20}
requires_two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")


def compute_first_step(engine):
    engine.step()
    return [optimizer.grads.clone() for optimizer in engine.optimizers] + [engine.statistics.flat.buffer.clone()]


def run_rank(output_directory, device):
    with configure_device(device), join_process_group(device) as context:
        results = {}
        for method in ("coda_bn", "dada"):
            engine = build_synthetic_engine(method, device, distributed=context, **TINY)
            results[method] = compute_first_step(engine)
            for _ in range(4):
                engine.step()
            results[f"{method} later"] = [t for t in engine.get_state_tensors() if t.dim()]
            if fallbacks := engine.get_execution_report()["stepped_down"]:
                raise RuntimeError(f"the engine fell back to a slower mode: {fallbacks}")
            engine.close()
        torch.save(results, output_directory / f"{context.rank}.pt")


def assert_ranks_synchronised(output_directory, device):
    run_torchrun(__name__, output_directory, device, kernels="torch" if device == "cpu" else "")
    results = [torch.load(output_directory / f"{rank}.pt", map_location="cpu") for rank in (0, 1)]
    torch.testing.assert_close(*results, rtol=0, atol=0)
    for method in ("coda_bn", "dada"):
        engines = (
            build_synthetic_engine(method, choose_device(device), distributed=DistributedContext(rank), **TINY)
            for rank in (0, 1)
        )
        per_rank = [compute_first_step(engine) for engine in engines]
        assert not torch.allclose(
            per_rank[0][0], per_rank[1][0], atol=1e-3
        )  # each rank samples different data and noise
        mean = [(a + b) / 2 for a, b in zip(*per_rank, strict=True)]
        torch.testing.assert_close(results[0][method], mean, rtol=1e-3, atol=1e-4, check_device=False)


@pytest.mark.slow
def test_cpu_ranks_average_gradients_and_stay_synchronised(tmp_path):
    assert_ranks_synchronised(tmp_path, "cpu")


@pytest.mark.gpu
@requires_two_gpus
def test_two_gpus_stay_synchronised(tmp_path):
    assert_ranks_synchronised(tmp_path, "cuda")


@pytest.mark.gpu
@requires_two_gpus
def test_two_gpus_train_evaluate_and_resume(tiny_settings, tmp_path):
    flags = [f"--set={name}={value}" for name, value in (tiny_settings | {"device": "cuda", "amp": True}).items()]
    assert "2 ranks" in (run_torchrun("fastda", "train", *flags, "--out", tmp_path, kernels=""))
    (run_torchrun("fastda", "train", "--resume", tmp_path, "--steps", 20, kernels=""))
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert (summary["steps"], summary["images_scored"]) == (20, 23)


@pytest.mark.skipif(sys.platform != "linux", reason="finds the ranks through /proc")
@pytest.mark.slow
@pytest.mark.extended
def test_killed_rank_terminates_job_and_run_resumes(tiny_settings, tmp_path):
    settings = tiny_settings | {"steps": 40, "checkpoint_every": 4, "log_every": 1}
    flags = ["fastda", "train", *(f"--set={name}={value}" for name, value in settings.items())]
    uninterrupted, killed = tmp_path / "uninterrupted", tmp_path / "killed"
    stdout = run_torchrun(*flags, "--out", uninterrupted)
    summary = json.loads((uninterrupted / "summary.json").read_text())
    assert stdout.count("target accuracy") == 1 and "2 ranks" in stdout
    assert summary["images_scored"] == 23
    assert summary["target_accuracy"] == fastda.evaluate(fastda.load(uninterrupted))["accuracy"]

    job, deadline = start_torchrun(*flags, "--out", killed), time.monotonic() + 240
    while len(read_metrics(killed)) < 6:
        assert job.poll() is None and time.monotonic() < deadline
        time.sleep(0.01)
    pids = Path(f"/proc/{job.pid}/task/{job.pid}/children").read_text().split()
    os.kill(int(pids[-1]), signal.SIGKILL)
    job.communicate(timeout=240)
    assert job.returncode != 0 and 4 <= read_checkpoint(killed)["training"]["step"] < 40

    (run_torchrun("fastda", "train", "--resume", killed))
    assert find_differing_tensors(uninterrupted, killed) == []
    assert fastda.train(resume=killed, steps=42, quiet=True).summary["steps"] == 42  # on one rank
    assert [record["step"] for record in read_metrics(killed)] == list(range(1, 43))


if __name__ == "__main__":
    torch.backends.cudnn.allow_tf32 = False  # matches the pytest process, which computes the expected values
    run_rank(Path(sys.argv[1]), choose_device(sys.argv[2]))
