"""Reading checkpoints."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

import fastda
from fastda.errors import UserError
from fastda.storage.checkpoint import CHECKPOINT_FILE, read_checkpoint
from tests.support.runs import read_run_files


class PicklePayload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("fault", ["truncated", "flipped bit", "newer", "code"])
def test_invalid_checkpoint_is_rejected_and_not_modified(fault, train_run, tmp_path):
    run = train_run(steps=1).path
    path = run / CHECKPOINT_FILE
    data = bytearray(path.read_bytes())
    if fault == "truncated":
        path.write_bytes(data[:-100])
    elif fault == "flipped bit":
        weight = read_checkpoint(run)["training"]["weights"]["discriminators.0.0.weight"]
        data[data.index(weight.numpy().tobytes()) + 1] ^= 1
        path.write_bytes(data)
    else:
        torch.save(read_checkpoint(run) | {"format": 99 if fault == "newer" else PicklePayload(tmp_path / "ran")}, path)
    before = read_run_files(run)
    for open_run in (fastda.load, fastda.refine, lambda run: fastda.train(resume=run)):
        with pytest.raises(UserError, match="upgrade fastda" if fault == "newer" else "corrupt"):
            open_run(run)
    assert read_run_files(run) == before and not (tmp_path / "ran").exists()


@pytest.mark.slow
@pytest.mark.parametrize("stored_run", ["format_1", "format_2"])
def test_read_checkpoint_does_not_import_training_code(stored_run):
    script = "import sys; from fastda.storage.checkpoint import *; read_checkpoint(sys.argv[1]); print(*sys.modules)"
    command = [sys.executable, "-c", script, Path(__file__).with_name(stored_run)]
    modules = subprocess.run(command, check=True, capture_output=True, text=True).stdout.split()
    assert "fastda.storage.migrations" in modules
    assert [name for name in modules if name.startswith(("fastda.engine", "fastda.training", "fastda.methods"))] == []
