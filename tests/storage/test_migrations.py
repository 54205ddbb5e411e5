"""Runs that earlier releases stored."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import fastda
from fastda.storage.run_directory import read_metrics


@pytest.mark.slow
def test_format_1_run_loads_refines_and_resumes(tmp_path):
    """The first release wrote this run. Do not regenerate it; add a sibling directory for each new format."""
    run = shutil.copytree(Path(__file__).with_name("format_1"), tmp_path / "run")
    stored = json.loads((run / "summary.json").read_text())
    assert fastda.evaluate(fastda.load(run))["accuracy"] == pytest.approx(stored["target_accuracy"], abs=0.3)
    assert fastda.refine(run, steps=1, out=tmp_path / "refined", quiet=True).summary["steps"] == 1
    assert (
        fastda.train(config=run / "config.toml", steps=1, out=tmp_path / "from_config", quiet=True).summary["steps"]
        == 1
    )
    resumed = fastda.train(resume=run, steps=stored["steps"] + 1, quiet=True).summary
    assert resumed["target_accuracy"] == pytest.approx(stored["target_accuracy"], abs=3)
    assert [record["step"] for record in read_metrics(run)][-2:] == [stored["steps"], stored["steps"] + 1]


def write_format_2_data(directory):
    """Write the datasets of the format 2 and 3 runs. RandomState's stream is stable across NumPy versions."""
    random, labels = np.random.RandomState(0), np.arange(60) % 3
    for name, shift in (("source", 0), ("target", 1)):
        features = (random.randint(4, size=(60, 5)) + 4 * np.eye(3, 5)[labels] + shift).astype("f4")
        np.savez(directory / f"{name}.npz", features=features, labels=labels)
    return {name: directory / f"{name}.npz" for name in ("source", "target")}


@pytest.mark.parametrize("name", ["format_2", "format_3"])
def test_run_on_vectors_loads_refines_and_resumes(name, tmp_path):
    run, data = shutil.copytree(Path(__file__).with_name(name), tmp_path / "run"), write_format_2_data(tmp_path)
    stored = json.loads((run / "summary.json").read_text())
    for baseline, metric in ((False, "target_accuracy"), (True, "baseline_accuracy")):
        assert fastda.evaluate(fastda.load(run, baseline=baseline), data["target"])["accuracy"] == stored[metric]
    assert len(fastda.load(run).predict(data["target"], unknown=True)) == 60
    refined = fastda.refine(run, target=data["target"], steps=1, out=tmp_path / "refined", quiet=True)
    assert refined.summary["steps"] == 1
    retrained = fastda.train(config=run / "config.toml", **data, steps=1, out=tmp_path / "from_config", quiet=True)
    assert retrained.summary["steps"] == 1
    assert fastda.train(resume=run, **data, steps=stored["steps"] + 1, quiet=True).summary["target_accuracy"] > 90
