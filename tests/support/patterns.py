"""Synthetic images of five classes, and a model that fits them in about a second."""

import numpy as np
import torch
from torch import nn
from torch.utils.data import TensorDataset

UNIFORM_PRIOR, IMBALANCED_PRIOR = [0.2] * 5, [0.075, 0.075, 0.7, 0.075, 0.075]


def create_pattern_dataset(prior, seed, contrast=1.0, count=600):
    """Return one noisy pattern per class, sampled with `prior`. A `contrast` below 1 blends in a fixed background."""
    *templates, background = np.random.default_rng(0).normal(size=(6, 4, 4, 3))
    labels = np.repeat(np.arange(5), np.rint(count * np.array(prior)).astype(int))
    images = 12 * np.stack(templates)[labels] + np.random.default_rng(seed).normal(0, 24, (len(labels), 4, 4, 3))
    images = 128 + contrast * images + (1 - contrast) * 50 * background
    return TensorDataset(torch.tensor(images.clip(0, 255).astype(np.uint8)), torch.tensor(labels))


def create_pattern_model():
    return nn.Sequential(nn.Flatten(), nn.Linear(48, 32), nn.BatchNorm1d(32), nn.ReLU()), nn.Linear(32, 5)
