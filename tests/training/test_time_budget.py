"""The setting `minutes`, and the warning about long runs."""

import pytest

import fastda
from fastda.errors import UserError
from tests.support.clusters import CLASS_COUNT, create_clusters
from tests.support.runs import find_differing_tensors


def test_minutes_determine_steps_stored_in_config(train_on_clusters, monkeypatch):
    monkeypatch.setattr("fastda.training.time_budget._time_method", lambda *_: 60.0)
    result = train_on_clusters(create_clusters([2] * CLASS_COUNT, 2), steps=None, minutes=22)
    assert result.summary["steps"] == 10  # 2 minutes per step with the baseline, plus the evaluation
    monkeypatch.setattr("fastda.training.time_budget._time_method", lambda *_: 1.0)
    assert (
        fastda.train(config=result.path / "config.toml", out=result.path.with_name("b"), quiet=True).summary["steps"]
        == 10
    )
    with pytest.raises(UserError, match="leaves no time"):
        train_on_clusters(create_clusters([2] * CLASS_COUNT, 2), out="none", steps=None, minutes=1e-6)
    with pytest.raises(UserError, match="either --steps or --minutes"):
        train_on_clusters(create_clusters([2] * CLASS_COUNT, 2), out="both", minutes=1)


@pytest.mark.slow
def test_step_timing_does_not_change_weights(train_on_clusters, monkeypatch):
    monkeypatch.setattr("fastda.training.time_budget._OVERHEAD_FACTOR", 100)
    monkeypatch.setattr("fastda.training.time_budget._MAX_TIMING_SECONDS", 0.01)
    target = create_clusters([2] * CLASS_COUNT, 2)
    timed = train_on_clusters(target, steps=None, minutes=0.5)
    assert find_differing_tensors(timed, train_on_clusters(target, out="counted", steps=timed.summary["steps"])) == []


@pytest.mark.slow
def test_long_run_logs_duration_warning_before_baseline_phase(train_run, monkeypatch, caplog):
    monkeypatch.setattr("fastda.training.time_budget.LONG_RUN_SECONDS", 0)
    train_run(steps=10)
    assert "This run will take about" in caplog.text and "--minutes" in caplog.text
    caplog.clear()
    monkeypatch.setattr("fastda.training.api.train_baseline", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        train_run("with_baseline", steps=500)
    assert "This run will take about" in caplog.text
