"""Helpers that read and compare run directories."""

import torch
from torch.utils._pytree import tree_flatten_with_path

from fastda.storage.checkpoint import read_checkpoint
from fastda.training.preparation import open_datasets, resolve_settings
from fastda.training.request import create_training_request


def read_checkpoint_tensors(run):
    saved = read_checkpoint(run)
    leaves, _ = tree_flatten_with_path({"training": saved["training"], "predictor": saved["predictor"]["weights"]})
    return {str(path): leaf for path, leaf in leaves if isinstance(leaf, torch.Tensor)}


def find_differing_tensors(first, second):
    """Return the names of the checkpoint tensors that are not bitwise equal in the two runs."""
    first, second = read_checkpoint_tensors(first), read_checkpoint_tensors(second)
    assert first.keys() == second.keys() and len(first) > 10
    return [name for name in first if not torch.equal(first[name], second[name])]


def read_run_files(run):
    return {path.name: path.read_bytes() for path in run.iterdir() if not path.name.startswith(".")}


def resolve_run_settings(settings, config_path=None):
    """Return the `Config` and the method settings of a new run, without training it."""
    request = create_training_request(settings, config_path, None)
    return resolve_settings(request, open_datasets(request))
