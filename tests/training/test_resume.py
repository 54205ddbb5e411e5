"""Resuming and extending runs, after signals, SIGKILL and write errors."""

import multiprocessing
import os
import random
import shutil
import signal
import threading
import time

import numpy as np
import pytest
import torch

import fastda
from fastda.errors import Interrupted, UserError
from fastda.pipelines.loaders.data_loader import has_dali
from fastda.storage import run_directory
from fastda.storage.checkpoint import CHECKPOINT_FILE, read_checkpoint
from fastda.storage.run_directory import read_metrics
from tests.support.runs import find_differing_tensors, read_run_files

KILL_COUNT = int(os.environ.get("FASTDA_TEST_KILLS", 3))
needs_dali = pytest.mark.skipif(not has_dali(), reason="needs DALI")


def train_until_killed(function_name, settings, out, kill_point):
    """Start or resume the run in `out`, and send SIGKILL as `kill_point` = (step, delay, during_write) specifies."""
    torch.set_num_threads(1)
    step, delay, during_write = kill_point

    def send_sigkill():
        os.kill(os.getpid(), signal.SIGKILL)

    def write_truncated(state, file):
        write_checkpoint(state, file)
        file.truncate(file.tell() // 2)
        send_sigkill()

    def callback(record):
        if record["step"] == step and during_write:
            run_directory.write_checkpoint = write_truncated
        elif record["step"] == step:
            threading.Timer(delay, send_sigkill).start()
        elif step and not during_write and record["step"] == step + 2:
            time.sleep(60)  # otherwise the run could finish before the timer fires

    write_checkpoint = run_directory.write_checkpoint
    if step == 0 and during_write:
        run_directory.write_checkpoint = write_truncated
    if (out / CHECKPOINT_FILE).exists():
        fastda.train(resume=out, callback=callback, quiet=True)
    else:
        getattr(fastda, function_name)(out=out, callback=callback, quiet=True, **settings)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("coda_bn", {"amp": True, "select": "information"}),
        pytest.param("dada", {"source_phase": 0.4, "optimizer": "sgd", "lr_decay": 10}, marks=pytest.mark.extended),
        pytest.param("dirt_t", {"teacher_every": 5}, marks=pytest.mark.extended),
        ("source_only", {"loader": "torch", "augment": True}),
        pytest.param("source_only", {"loader": "dali", "augment": True}, marks=needs_dali),
    ],
)
def test_resume_after_repeated_sigkill_is_bitwise_exact(method, options, tiny_settings, train_run, tmp_path):
    steps = 2 * KILL_COUNT + 12
    options = options | {"steps": steps, "log_every": 1, "checkpoint_every": 3, "eval_every": 7}
    function_name, settings = "train", tiny_settings | options | {"method": method}
    if method == "dirt_t":
        function_name, settings = "refine", options | {"run": train_run().path, "device": "cpu"}
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["fastda.training.api", "torch.utils.tensorboard", "torch._dynamo", "pytest"])

    def run_process(out, kill_point):
        process = context.Process(target=train_until_killed, args=(function_name, settings, out, kill_point))
        process.start()
        process.join(180)
        return process.exitcode

    rng, no_kill = random.Random(0), (None, 0, False)
    assert run_process(tmp_path / "uninterrupted", no_kill) == 0
    for i, step in enumerate([0, *sorted(rng.sample(range(1, steps - 6), KILL_COUNT - 1))]):
        if step:  # the previous SIGKILL may have arrived several steps late
            step = max(step, len(read_metrics(tmp_path / "killed")) + 1)
        assert run_process(tmp_path / "killed", (step, rng.uniform(0, 0.015), i % 3 == 0)) == -signal.SIGKILL
    assert run_process(tmp_path / "killed", no_kill) == 0
    assert find_differing_tensors(tmp_path / "uninterrupted", tmp_path / "killed") == []
    assert [record["step"] for record in read_metrics(tmp_path / "killed")] == list(range(1, steps + 1))


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_signal_saves_checkpoint_at_end_of_current_step(number, train_run, tmp_path):
    def callback(record):
        if record["step"] == 2:
            signal.raise_signal(number)

    handler = signal.getsignal(number)
    with pytest.raises(Interrupted):
        train_run("stopped", callback=callback, log_every=1)
    assert signal.getsignal(number) is handler
    assert read_checkpoint(tmp_path / "stopped")["training"]["step"] == 3
    assert not (tmp_path / "stopped" / "summary.json").exists()
    fastda.train(resume=tmp_path / "stopped", quiet=True)
    assert find_differing_tensors(train_run("uninterrupted").path, tmp_path / "stopped") == []


@pytest.mark.slow
def test_extending_finished_run_keeps_schedule_length(train_run):
    run = train_run("short", steps=4, baseline=False)  # the source-only model depends on `steps`
    assert fastda.train(resume=run.path, steps=6, quiet=True).summary["steps"] == 6
    assert find_differing_tensors(run.path, train_run("long", baseline=False).path) == []
    assert read_checkpoint(run.path)["training"]["horizon"] == 4


def test_resume_of_finished_run_modifies_no_file(train_run):
    run = train_run(steps=8)
    before = read_run_files(run.path)
    assert fastda.train(resume=run.path, quiet=True).summary == run.summary
    assert read_run_files(run.path) == before


@pytest.mark.parametrize(
    ("change", "message"), [({"lr": 0.5}, "cannot resume with lr=0.5"), ({"steps": 2}, "is already at step 6")]
)
def test_resume_rejects_changed_lr_and_fewer_steps(change, message, train_run):
    with pytest.raises(UserError, match=message):
        fastda.train(resume=train_run().path, quiet=True, **change)


def test_resume_rejects_different_target(train_run, image_directories):
    with pytest.raises(UserError, match="data has changed"):
        fastda.train(resume=train_run().path, target=image_directories["source"], steps=9, quiet=True)


def test_resume_accepts_moved_data_and_rejects_modified_data(train_run, image_directories, tmp_path):
    run, moved = train_run(steps=2), shutil.copytree(image_directories["source"], tmp_path / "moved")
    assert fastda.train(resume=run, source=moved, steps=3, quiet=True).summary["steps"] == 3
    (moved / "red").rename(moved / "temporary")
    (moved / "blue").rename(moved / "red")
    (moved / "temporary").rename(moved / "blue")
    with pytest.raises(UserError, match="the data has changed"):
        fastda.train(resume=run, steps=4, quiet=True)


def test_resume_checks_source_labels_but_not_target_labels(train_run, tmp_path):
    pixels, labels = np.random.default_rng(0).integers(256, size=(6, 8, 8), dtype="u1"), np.arange(6) % 2
    for name, value in (("old", labels), ("new", 1 - labels)):
        np.savez(tmp_path / f"{name}.npz", images=pixels, labels=value)
    run = train_run(source=tmp_path / "old.npz", target=tmp_path / "old.npz", steps=1)
    assert fastda.train(resume=run, target=tmp_path / "new.npz", steps=2, quiet=True).summary["steps"] == 2
    with pytest.raises(UserError, match="the source's labels"):
        fastda.train(resume=run, source=tmp_path / "new.npz", steps=3, quiet=True)
