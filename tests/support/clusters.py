"""Synthetic feature vectors in Gaussian clusters, and fixtures that train on them."""

import numpy as np
import pytest
import torch

import fastda

CLASS_COUNT, FEATURE_SIZE = 8, 64
CLASS_MEANS = np.random.default_rng(0).normal(size=(CLASS_COUNT + 2, FEATURE_SIZE)) * 0.6


def create_clusters(counts, seed, gap=0.0):
    """Return Gaussian clusters of `counts` samples, translated by `gap` times the first class's mean."""
    labels = np.repeat(np.arange(len(counts)), counts)
    noise = np.random.default_rng(seed).normal(size=(len(labels), FEATURE_SIZE)) * 0.7
    return {"features": (CLASS_MEANS[labels] + gap * CLASS_MEANS[0] + noise).astype("f4"), "labels": labels}


def create_cluster_tensors(counts, seed, gap=0.0):
    return tuple(map(torch.tensor, create_clusters(counts, seed, gap).values()))


@pytest.fixture
def save_arrays(tmp_path):
    def save(name, arrays):
        np.savez(tmp_path / f"{name}.npz", **arrays)
        return tmp_path / f"{name}.npz"

    return save


@pytest.fixture
def train_on_clusters(save_arrays, tmp_path):
    def train(target, method="coda_bn", out="run", **settings):
        settings = {
            "source": save_arrays("source", create_clusters([40] * CLASS_COUNT, 1)),
            "steps": 40,
            "width": 32,
        } | settings
        return fastda.train(
            method, target=save_arrays(f"{out}_target", target), out=tmp_path / out, quiet=True, **settings
        )

    return train
