"""Every path argument expands `~`."""

import os
from pathlib import Path

import pytest
import timm
import torch
from click.testing import CliRunner

import fastda
from fastda.analysis import ask_labels, compare, report
from fastda.cli import cli
from fastda.pipelines.task import open_unlabelled
from fastda.storage.paths import expand_joined_paths, expand_path
from fastda.sweep.spec import read_sweep
from tests.pipelines.files import write_class_directories
from tests.support.clusters import create_clusters


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """Use `tmp_path` as the home directory, and check that nothing is written to the working directory."""
    (tmp_path / "working").mkdir()
    monkeypatch.chdir(tmp_path / "working")
    monkeypatch.setenv("HOME", str(tmp_path))
    yield tmp_path
    assert os.listdir(tmp_path / "working") == []


def test_expand_path_is_idempotent(home):
    assert expand_path("~/run") == expand_path(Path("~/run")) == home / "run"
    assert expand_path(expand_path("./~/run")) == home / "working/~/run"
    assert expand_path("~no-such-user").name == "~no-such-user"
    assert expand_joined_paths("~/a.pt+~/b~.pt+c+~d.pt") == f"{home}/a.pt+{home}/b~.pt+c+~d.pt"


def test_run_directory_arguments_are_expanded(home, save_arrays):
    save_arrays("data", create_clusters([10, 10], 0))
    (home / "settings.toml").write_text("steps = 3\nwidth = 8")
    settings = {"source": Path("~/data.npz"), "target": "~/data.npz", "config": "~/settings.toml", "quiet": True}
    assert fastda.train(out="~/run", **settings).path == home / "run"
    assert fastda.train(resume="~/run", out=home / "run", steps=4, quiet=True).summary["steps"] == 4
    assert fastda.refine("~/run", out=Path("~/refined"), quiet=True).path == home / "refined"
    assert ask_labels("~/run", "~/refined", out="~/ask.csv").csv == home / "ask.csv"
    (home / "ask.csv").write_text((home / "ask.csv").read_text().replace(",\n", ",none\n"))
    assert compare("~/run", "~/refined", labels="~/ask.csv").images == 20
    assert report("~/run", "~/report.html", source="~/missing.npz") == home / "report.html"
    CliRunner().invoke(cli, ["predict", "~/run", "~/data.npz", "--out=~/labels.csv"], catch_exceptions=False)
    assert len((home / "labels.csv").read_text().splitlines()) == 21


def test_weights_and_manifest_entries_are_expanded(home):
    write_class_directories(home / "images")
    torch.save(timm.create_model("test_vit", num_classes=0).state_dict(), home / "weights.pt")
    settings = {"source": "~/images", "target": "~/images", "encoder": "test_vit", "steps": 1, "quiet": True}
    run = fastda.train("source_only", weights="~/weights.pt", out="~/run", **settings)
    assert fastda.load(run).config.weights == str(home / "weights.pt")
    (home / "list.txt").write_text("~/images/cat/0.jpg\n")
    assert open_unlabelled("~/list.txt", "").get_path(0) == str(home / "images/cat/0.jpg")


def test_sweep_paths_are_expanded(home):
    (home / "base.toml").write_text("[tasks.demo]\nsource = 'digits'\ntarget = 'digits_photo'\n[methods.vada]")
    (home / "sweep.toml").write_text("extends = '~/base.toml'\nseeds = [3]")
    assert read_sweep("~/sweep.toml").seeds == [3]
    result = CliRunner().invoke(cli, ["sweep", "~/sweep.toml", "--out=~/sweep", "--dry-run"], catch_exceptions=False)
    assert str(home / "sweep") in result.output
