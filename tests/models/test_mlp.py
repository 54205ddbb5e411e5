"""The training step on feature vectors: its optimisations and kernels preserve the gradients."""

import numpy as np
import pytest
import torch

from fastda.training.engine_factory import TargetLabels
from fastda.training.preparation import open_datasets, prepare_run, resolve_settings
from fastda.training.request import create_training_request
from tests.support.tensors import assert_near

CPU = torch.device("cpu")


@pytest.fixture
def compute_gradients(tmp_path):
    """Return a function that trains for two steps on random vectors and returns the flat gradients of the second."""
    generator, labels = np.random.default_rng(0), np.arange(60) % 5
    class_means = generator.normal(size=(5, 12)) / 2
    paths = {role: tmp_path / f"{role}.npz" for role in ("source", "target")}
    for path in paths.values():
        vectors = class_means[labels] + generator.normal(size=(60, 12))
        np.savez(path, features=(vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype("f4"), labels=labels)

    def run_two_steps(device, **settings):
        request = create_training_request(paths | {"width": 16, "batch_size": 6, "steps": 20} | settings, None, None)
        task = open_datasets(request)
        run = prepare_run(request, task, *resolve_settings(request, task), device)
        with run.factory.open_engine(
            request.method, run.method_settings, TargetLabels(run.factory.task.target)
        ) as engine:
            for _ in range(2):
                engine.step()
        return torch.cat([optimizer.grads for optimizer in engine.optimizers])

    return run_two_steps


@pytest.mark.parametrize(
    "settings",
    [
        {"method": "coda_bn", "hypotheses": 3, "lambda_sv": 1, "lambda_d": 0.1, "lambda_div": 0.1, "mixup": True},
        {"method": "coda"},
        {"method": "coda_sh"},
        {"method": "dada", "source_phase": 0},
    ],
    ids=lambda settings: settings["method"],
)
def test_stacking_and_stem_reuse_preserve_gradients(settings, compute_gradients):
    unoptimised = {"stack": False, "reuse_stem": False, "share_stem": False}
    assert_near(compute_gradients(CPU, **settings), compute_gradients(CPU, **settings | unoptimised))


def test_triton_gradients_match_reference_implementation(triton_backend, device, compute_gradients, monkeypatch):
    fused = compute_gradients(device)
    monkeypatch.setenv("FASTDA_KERNELS", "torch")
    assert_near(fused, compute_gradients(device))
