"""Resuming a run that stopped in its source-only phase, or between that phase and the method."""

import multiprocessing
import os
import signal

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import save_file
from torch import nn

import fastda
from fastda import cli
from fastda.errors import DataLoaderError, Interrupted, UserError
from fastda.methods import SourceOnly
from fastda.storage.checkpoint import read_checkpoint
from fastda.storage.run_directory import RunDirectory, read_metrics
from fastda.training import api
from tests.support.runs import find_differing_tensors
from tests.support.torchrun import run_torchrun, start_torchrun


@pytest.fixture
def vector_settings(tmp_path):
    labels = np.arange(60) % 3
    for seed, name in enumerate(("source", "target")):
        features = np.random.default_rng(seed).normal(size=(60, 5)) + 3 * np.eye(3, 5)[labels] + seed
        np.savez(tmp_path / f"{name}.npz", features=features, labels=labels)
    return {name: tmp_path / f"{name}.npz" for name in ("source", "target")} | {"steps": 6, "device": "cpu"}


def create_step_hook(stop_step, action):
    """Return a `before_step` method that calls `action` before the step with the index `stop_step`."""
    return lambda _method, step, _use_ema_weights: action() if step == stop_step else None


def interrupt_baseline(train, number=signal.SIGTERM, stop_step=2):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Interrupted) as error:
        patch.setattr(SourceOnly, "before_step", create_step_hook(stop_step, lambda: signal.raise_signal(number)))
        train()
    assert (error.value.step, error.value.signal, error.value.is_baseline) == (stop_step + 1, number, True)
    assert read_checkpoint(error.value.path)["baseline_training"]["step"] == stop_step + 1
    return error.value.path


def assert_same_run(actual, expected):
    assert find_differing_tensors(actual, expected) == []
    checkpoints = [read_checkpoint(run) for run in (actual, expected)]
    for key in ("baseline", "guess", "source_summary"):
        torch.testing.assert_close(*(saved["groundwork"][key] for saved in checkpoints), rtol=0, atol=0)
    assert checkpoints[0]["groundwork"]["baseline"] and checkpoints[0]["baseline_training"] is None


@pytest.mark.slow
@pytest.mark.parametrize(("number", "stop_step"), [(signal.SIGTERM, 0), (signal.SIGINT, 2), (signal.SIGTERM, 5)])
def test_signal_in_baseline_resumes_bitwise_on_vectors(number, stop_step, vector_settings, tmp_path):
    run = interrupt_baseline(lambda: fastda.train(out=tmp_path / "a", quiet=True, **vector_settings), number, stop_step)
    with pytest.raises(UserError, match="has not trained yet"):
        fastda.load(run)
    fastda.train(resume=run, quiet=True)
    assert_same_run(run, fastda.train(out=tmp_path / "b", quiet=True, **vector_settings))


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["augment", "amp", "labelled_target"])
def test_signal_in_baseline_resumes_bitwise_on_pixels(variant, train_run, image_directories):
    settings = {variant: image_directories["source"] if variant == "labelled_target" else True}
    run = interrupt_baseline(lambda: train_run("stopped", **settings))
    interrupt_baseline(lambda: fastda.train(resume=run, quiet=True), stop_step=4)
    fastda.train(resume=run, quiet=True)
    assert_same_run(run, train_run("uninterrupted", **settings))


@pytest.mark.slow
@pytest.mark.parametrize("method", ["coda_bn", "dann"])
def test_resumed_baseline_uses_stored_initial_weights(method, train_run):
    def create_modules(seed):
        torch.manual_seed(seed)
        return nn.Sequential(nn.Flatten(), nn.Linear(192, 8), nn.BatchNorm1d(8), nn.Dropout(0.3)), nn.Linear(8, 3)

    settings = {"method": method, "width": None, "baseline": True}
    run = interrupt_baseline(lambda: train_run("stopped", model=create_modules(0), **settings))
    fastda.train(resume=run, model=create_modules(1), quiet=True)
    assert_same_run(run, train_run("uninterrupted", model=create_modules(0), **settings))


@pytest.mark.slow
def test_resumed_baseline_does_not_read_pretrained_weights_again(train_run, tmp_path):
    torch.manual_seed(0)
    save_file(timm.create_model("test_resnet").state_dict(), weights := tmp_path / "weights.safetensors")
    settings = {"model": "test_resnet", "weights": weights, "width": None, "image_size": 32, "baseline": True}
    expected, run = train_run("uninterrupted", **settings), interrupt_baseline(lambda: train_run("stopped", **settings))
    weights.unlink()
    assert_same_run(fastda.train(resume=run, quiet=True), expected)


@pytest.mark.slow
@pytest.mark.extended
def test_signal_to_one_rank_stops_baseline_on_all_ranks(vector_settings, tmp_path):
    flags = [f"--set={name}={value}" for name, value in vector_settings.items()]
    job = start_torchrun("tests.training.test_baseline", "train", *flags, "--out", tmp_path / "a")
    job.communicate(timeout=240)
    assert job.returncode and read_checkpoint(tmp_path / "a")["baseline_training"]["step"] == 3
    run_torchrun("fastda", "train", "--resume", tmp_path / "a")
    run_torchrun("fastda", "train", *flags, "--out", tmp_path / "b")
    assert_same_run(tmp_path / "a", tmp_path / "b")


@pytest.mark.slow
def test_extension_during_baseline_equals_extension_of_finished_run(train_run):
    stopped, finished = interrupt_baseline(lambda: train_run("stopped")), train_run("finished")
    assert_same_run(*(fastda.train(resume=run, steps=9, quiet=True) for run in (stopped, finished)))


def train_until_killed(settings):
    torch.set_num_threads(1)
    SourceOnly.before_step = create_step_hook(5, lambda: os.kill(os.getpid(), signal.SIGKILL))
    fastda.train(**settings)


@pytest.mark.slow
def test_sigkill_in_baseline_resumes_from_last_checkpoint(vector_settings, tmp_path):
    settings = vector_settings | {"checkpoint_every": 2, "log_every": 1, "quiet": True}
    context = multiprocessing.get_context("forkserver")
    (process := context.Process(target=train_until_killed, args=(settings | {"out": tmp_path / "a"},))).start()
    process.join(180)
    assert process.exitcode == -signal.SIGKILL and read_checkpoint(tmp_path / "a")["baseline_training"]["step"] == 4
    assert_same_run(fastda.train(resume=tmp_path / "a", quiet=True), fastda.train(out=tmp_path / "b", **settings))
    assert [record["step"] for record in read_metrics(tmp_path / "a")] == [1, 2, 3, 4, 5, 6]


@pytest.mark.slow
def test_error_after_baseline_keeps_it(vector_settings, tmp_path, monkeypatch):
    expected = fastda.train(out=tmp_path / "b", quiet=True, **vector_settings)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(api, "complete_artifacts", lambda *_: 1 / 0)
        fastda.train(out=tmp_path / "a", quiet=True, **vector_settings)
    monkeypatch.setattr(SourceOnly, "before_step", lambda *_: pytest.fail("the baseline trained again"))
    assert_same_run(fastda.train(resume=tmp_path / "a", quiet=True), expected)


def test_signal_during_last_baseline_save_stops_run(train_run, monkeypatch):
    def save_and_signal(directory, checkpoint, save=RunDirectory.save_checkpoint):
        save(directory, checkpoint)
        if checkpoint["baseline_training"]["step"] == 6:
            signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(RunDirectory, "save_checkpoint", save_and_signal)
    with pytest.raises(Interrupted):
        train_run()


def test_loader_error_in_baseline_saves_last_step(train_run, monkeypatch, tmp_path):
    def raise_loader_error():
        raise DataLoaderError("a worker died")

    monkeypatch.setattr(SourceOnly, "before_step", create_step_hook(3, raise_loader_error))
    with pytest.raises(UserError, match="Step 3 is saved: use --resume"):
        train_run()
    assert read_checkpoint(tmp_path / "run")["baseline_training"]["step"] == 3


if __name__ == "__main__":  # a rank of test_signal_to_one_rank_stops_baseline_on_all_ranks
    if os.environ["RANK"] == "1":
        SourceOnly.before_step = create_step_hook(2, lambda: signal.raise_signal(signal.SIGTERM))
    cli.main()
