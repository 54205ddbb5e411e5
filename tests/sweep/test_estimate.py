"""Tests of the dry run's step count and time estimate, with a fake clock."""

import itertools

import numpy as np
import pytest

from fastda.sweep import driver, estimate, spec
from fastda.sweep.runs import RunIndex, execute_run
from fastda.training.stopwatch import Stopwatch
from tests.sweep.conftest import DEMO_TASK, TINY_SETTINGS

METHOD_ROWS = """
[methods]
vada = { steps = 600, grid = { lambda_ce = [0.1, 0.2, 0] } }
adda = { steps = 300 }
refined = { refines = "vada" }
"""


@pytest.fixture
def timed_methods(monkeypatch):
    """Make each timed interval last one second, and return a list that records each timed workload's method."""
    methods, ticks, measure = [], itertools.count(), estimate._measure_workload
    monkeypatch.setattr(Stopwatch, "_read_clock", lambda _: next(ticks))
    monkeypatch.setattr(
        estimate,
        "_measure_workload",
        lambda workload, device: methods.append(workload.config.method) or measure(workload, device),
    )
    return methods


def get_dry_run_output(file, output_directory, **overrides):
    return "\n".join(
        driver.describe_dry_run(spec.read_sweep(file, overrides={"device": "cpu"} | overrides), output_directory)
    )


@pytest.mark.slow
def test_estimate_covers_grids_seeds_phases_and_refinements(write_sweep, timed_methods, tmp_path):
    output = get_dry_run_output(
        write_sweep(f"seeds = [0, 1]\n{TINY_SETTINGS}{DEMO_TASK}{METHOD_ROWS}"), tmp_path / "out", baseline=False
    )
    assert [line.split()[4] for line in output.splitlines()[1:11]] == ["600"] * 6 + ["300"] * 4
    assert "4,800 steps in all" in output and "Estimate: 80 minutes" in output
    assert timed_methods == ["vada", "vada", "adda", "dirt_t"] and not (tmp_path / "out").exists()


@pytest.mark.slow
def test_estimate_includes_baseline_and_extrapolates_batch_size(write_sweep, timed_methods, tmp_path):
    file = write_sweep(f"{TINY_SETTINGS}{DEMO_TASK}[methods.dann]")
    assert "Estimate: 8 hours" in get_dry_run_output(file, tmp_path / "out", steps=3600, baseline=True, batch_size=512)
    assert timed_methods == ["dann", "source_only"]


def test_estimate_supports_feature_vectors(write_sweep, timed_methods, tmp_path):
    np.savez(tmp_path / "v", features=np.random.default_rng(0).normal(size=(9, 5)), labels=np.arange(9) % 3)
    file = write_sweep(f"[tasks.a]\nsource = '{tmp_path}/v.npz'\ntarget = '{tmp_path}/v.npz'\n[methods.tat]")
    assert "Estimate: 2 minutes" in get_dry_run_output(file, tmp_path / "out", steps=60)


@pytest.mark.slow
def test_estimate_excludes_finished_runs(write_sweep, timed_methods, tmp_path):
    file = write_sweep(f"{TINY_SETTINGS}{DEMO_TASK}[methods.source_only]")
    with driver._lock_directory(tmp_path / "out"):
        execute_run(*RunIndex(spec.read_sweep(file), tmp_path / "out").list_runs())
    assert "Estimate" not in get_dry_run_output(file, tmp_path / "out") and not timed_methods


@pytest.mark.gpu
def test_gpu_estimate_times_full_batch_per_phase(write_sweep, timed_methods, tmp_path):
    file = write_sweep(f"{TINY_SETTINGS}{DEMO_TASK}[methods.att]")
    output = get_dry_run_output(file, tmp_path / "out", steps=120, batch_size=256, baseline=False, device="cuda")
    assert "2 minutes" in output and "GPU" in output
