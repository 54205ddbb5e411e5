"""Locking and write errors in the run directory."""

import contextlib
import resource

import pytest

import fastda
from fastda.errors import UserError
from fastda.storage.checkpoint import read_checkpoint
from fastda.storage.run_directory import RunDirectory
from tests.support.runs import find_differing_tensors


@pytest.mark.slow
def test_write_error_preserves_last_checkpoint(train_run, tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def limit_file_size(record):
        if record["step"] == 3:
            resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))

    try:
        with pytest.raises(UserError, match=r"cannot write .* too large; its last checkpoint is intact"):
            train_run(callback=limit_file_size, log_every=1, checkpoint_every=2)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert read_checkpoint(tmp_path / "run")["training"]["step"] == 2
    fastda.train(resume=tmp_path / "run", quiet=True)
    assert find_differing_tensors(tmp_path / "run", train_run("uninterrupted").path) == []


def test_locked_run_directory_rejects_second_writer(train_run):
    run = train_run()
    with contextlib.closing(RunDirectory(run.path)), pytest.raises(UserError, match="another process"):
        fastda.train(resume=run.path, steps=9)
