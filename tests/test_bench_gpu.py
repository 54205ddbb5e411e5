"""The parts of `make gpu-check` that need no GPU."""

import importlib
import json
import sys

import pytest
import torch
from click.testing import CliRunner

from bench import step
from bench.gpu import check, unchecked
from bench.gpu.stages import Stage, run_stages
from bench.speed.variants import Case, build_fastda_step
from fastda.engine.step import Engine

GPU = torch.device("cuda")
TIMES = {
    "fastda": 2.0,
    "eager": 30.0,
    "amp": 20.0,
    "graph": 10.0,
    "compile, default": 8.0,
    "compile, max-autotune-no-cudagraphs": 7.0,
    "compile_streams, default, by hypothesis": 6.0,
    "compile_streams, default, by hypothesis and domain": 5.0,
}


def build_sections(times):
    return step.build_sections(Case("coda_bn"), GPU, {name: {"ms": ms} for name, ms in times.items()})


def test_step_ms_is_the_minimum_over_variant_options():
    expected = {"fastda": 2, "eager": 30, "amp": 20, "graph": 10, "compile": 7, "compile_streams": 5}
    assert build_sections(TIMES)["step_ms"] == {"coda_bn": expected}


def test_headline_requires_streamed_baseline_and_uses_fastest_baseline():
    assert build_sections(TIMES)["headline"] == {"coda_bn": {"rival": "compile_streams", "speedup": 2.5}}
    assert build_sections(TIMES | {"graph": 4.0})["headline"] == {"coda_bn": {"rival": "graph", "speedup": 2.0}}
    assert build_sections({name: ms for name, ms in TIMES.items() if "streams" not in name})["headline"] == {
        "coda_bn": None
    }


@pytest.mark.slow
def test_uncompiled_baseline_results_persist_after_compilation_failure(tmp_path, monkeypatch):
    monkeypatch.setattr(step, "REPETITION_MS", 0)
    monkeypatch.setattr(torch, "compile", lambda *args, **options: sys.exit("no compiler"))
    options = ["--method=vada", "--batch-size=2", "--image-size=8", "--turns=2", "--device=cpu"]
    assert CliRunner().invoke(step.main, [*options, "--out", str(tmp_path / "cpu.json")]).exit_code == 1
    (results,) = json.loads((tmp_path / "cpu.json").read_text())["cases"].values()
    assert list(results) == ["fastda", "eager", "amp"] and all(result["ms"] > 0 for result in results.values())


def test_benchmark_rejects_engine_after_fallback(monkeypatch):
    monkeypatch.setattr(
        Engine, "get_execution_report", lambda engine: {"stepped_down": [{"why": "a kernel disagrees"}]}
    )
    with pytest.raises(RuntimeError, match="a kernel disagrees"):
        build_fastda_step(Case("vada", batch=2, size=8), torch.device("cpu"))


def test_stages_are_ordered_by_importance_and_fit_in_ten_minutes(tmp_path):
    stages = [check.build_compile_stage(tmp_path), *check.build_stages(tmp_path)]
    assert [stage.name for stage in stages[:5]] == ["compile", "main job", "step", "timeline", "gpu tests"]
    assert sum(stage.timeout for stage in stages) < 600


def test_stage_runs_its_commands_concurrently(tmp_path):
    marker = tmp_path / "marker"
    wait = f"import os, time\nwhile not os.path.exists({str(marker)!r}): time.sleep(0.01)"
    stage = Stage("parallel", 60, [[wait], ["import os; open(os.environ['MARKER'], 'w')"]], {"MARKER": str(marker)})
    assert run_stages([stage], tmp_path / "log", [sys.executable, "-c"])


def test_failed_or_timed_out_stage_does_not_abort_later_stages(tmp_path, capsys):
    scripts = {"hangs": (0.2, "import time; time.sleep(600)"), "fails": (60, "1 / 0"), "passes": (0, "print('done')")}
    stages = [Stage(name, seconds, [[script]]) for name, (seconds, script) in scripts.items()]
    assert not run_stages(stages, tmp_path / "log", [sys.executable, "-c"])
    output = capsys.readouterr().out
    assert all(line in output for line in ["hangs: timed out", "fails: failed", "passes: ok"])
    assert "ZeroDivisionError" in (tmp_path / "log").read_text()


def test_dry_run_evaluates_assert_expression_and_ignores_result(tmp_path, monkeypatch):
    (tmp_path / "false.py").write_text("calls = []\nassert calls.append(1)")
    (tmp_path / "broken.py").write_text("assert 1 / 0")
    monkeypatch.setattr("tests.__path__", [str(tmp_path)])
    monkeypatch.setattr(sys, "meta_path", [unchecked.AssertIgnoringLoader, *sys.meta_path])
    assert importlib.import_module("tests.false").calls == [1]
    with pytest.raises(ZeroDivisionError):
        importlib.import_module("tests.broken")
