"""Error handling in the training loop."""

import math
import multiprocessing
import os

import pytest
import torch

import fastda
from fastda.engine.step import Engine
from fastda.errors import UserError
from fastda.export import export
from fastda.methods import Term
from fastda.methods.source_only import SourceOnly
from fastda.storage.checkpoint import read_checkpoint
from fastda.training.evaluation import Evaluator


class DivergingMethod(SourceOnly):
    def step(self, batch, run):
        for update in super().step(batch, run):
            (term,) = update["all"]
            yield {"all": [term, Term("unstable", term.value * torch.where(run.progress < 0.045, 1, math.nan))]}


@pytest.mark.slow
def test_persistent_non_finite_loss_raises_error_naming_term(train_run, tmp_path):
    with pytest.raises(UserError, match=r"since step 6 .* unstable"):
        train_run(method=DivergingMethod, steps=100, checkpoint_every=10, log_every=10)
    saved = read_checkpoint(tmp_path / "run")["training"]
    assert all(tensor.isfinite().all() for part in ("weights", "average") for tensor in saved[part].values())
    assert "NaN" not in (tmp_path / "run" / "metrics.jsonl").read_text()


def test_out_of_memory_at_first_step_raises_user_error_and_frees_directory(train_run, monkeypatch):
    def step(self):
        raise torch.OutOfMemoryError

    with monkeypatch.context() as patch, pytest.raises(UserError, match="lower --batch-size"):
        patch.setattr(Engine, "step", step)
        train_run()
    assert train_run(batch_size=2).summary["steps"] == 6


@pytest.mark.slow
def test_untrained_and_diverged_runs_are_rejected(train_run, tmp_path):
    with pytest.raises(UserError, match="skipped because of NaN or Inf"):
        train_run("untrained", "source_only", steps=80, lr=1e30)
    for name, baseline in (("diverged", False), ("diverged_baseline", True)):
        with pytest.raises(UserError, match="diverged"):
            train_run(name, steps=8, lr=1e10, optimizer="sgd", baseline=baseline)
    for name, message in (("untrained", "has not trained yet"), ("diverged", "NaN or Inf")):
        with pytest.raises(UserError, match=message):
            fastda.evaluate(fastda.load(tmp_path / name))
        with pytest.raises(UserError, match=message):
            export(tmp_path / name, tmp_path / "model.pt2")


@pytest.mark.slow
def test_worker_crash_saves_last_completed_step(train_run, tmp_path, caplog):
    def kill_worker(record):
        if record["step"] == 2:
            os.kill(multiprocessing.active_children()[0].pid, 9)

    with pytest.raises(UserError, match=r"exited unexpectedly.*is saved"):
        train_run(steps=50, loader="torch", log_every=1, callback=kill_worker)
    step = read_checkpoint(tmp_path / "run")["training"]["step"]
    fastda.load(tmp_path / "run")
    assert step >= 2 and f"unfinished, at step {step} of 50" in caplog.text


def test_final_step_is_saved_before_evaluation_and_resumes_with_corrupt_log(train_run, monkeypatch, tmp_path):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Evaluator, "evaluate", lambda *_: 1 / 0)
        train_run()
    assert read_checkpoint(tmp_path / "run")["training"]["step"] == 6
    (tmp_path / "run" / "metrics.jsonl").write_bytes(bytes(50) + b"\n[]\n")
    assert fastda.train(resume=tmp_path / "run", quiet=True).summary["steps"] == 6
