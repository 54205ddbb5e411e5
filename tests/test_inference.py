"""Prediction files, and the data loader of a loaded model."""

import os
import threading

import pytest

import fastda
from fastda.errors import UserError
from fastda.inference import write_predictions
from fastda.pipelines.loaders import data_loader


def test_write_predictions_refuses_to_overwrite_input_or_modified_output(
    train_run, image_directories, monkeypatch, tmp_path
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    model, out = fastda.load(train_run()), tmp_path / "labels.csv"
    for _ in range(2):
        assert write_predictions(model, image_directories["target"], out) == 23
    with pytest.raises(UserError, match="is the input manifest"):
        write_predictions(model, str(out), out)
    out.write_text(corrected := out.read_text().replace(",0.", ",1.", 1))
    with pytest.raises(UserError, match="modified or not from fastda"):
        write_predictions(model, image_directories["target"], out)
    assert out.read_text() == corrected


def test_write_predictions_writes_through_symlinks_and_pipes(train_run, image_directories, tmp_path):
    model, link, pipe, pipe_contents = fastda.load(train_run()), tmp_path / "link.csv", tmp_path / "pipe", []
    link.symlink_to(tmp_path / "real.csv")
    os.mkfifo(pipe)
    (reader := threading.Thread(target=lambda: pipe_contents.append(pipe.read_bytes()), daemon=True)).start()
    for out in (link, pipe):
        write_predictions(model, image_directories["target"], out)
    reader.join(10)
    assert link.is_symlink() and pipe.is_fifo() and pipe_contents == [(tmp_path / "real.csv").read_bytes()]


@pytest.mark.slow
def test_torch_loader_setting_applies_to_evaluation_and_inference(train_run, image_directories, monkeypatch):
    arguments, select_loader = [], data_loader._select_streaming_loader
    monkeypatch.setattr(
        data_loader,
        "_select_streaming_loader",
        lambda loader, *rest: (arguments.append(loader), select_loader(loader, *rest))[1],
    )
    run = train_run(method="source_only", model="small", image_size=72, steps=1, loader="torch")
    fastda.load(run).predict(image_directories["target"])
    assert set(arguments) == {"torch"}
    fastda.load(run, loader="auto").predict(image_directories["target"])
    assert arguments[-1] == "auto"
