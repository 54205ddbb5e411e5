"""Decides whether a user's small images get the frozen encoders or a network trained from scratch."""

import torch

from fastda.adaptation.classifiers import fit_kernel_ridge
from fastda.adaptation.image_features import MAX_IMAGE_SIZE, compute_gradient_histograms
from fastda.pipelines import spec
from fastda.pipelines.concatenation import concatenate_datasets
from fastda.pipelines.loaders.data_loader import load_evaluation_batches
from fastda.pipelines.preprocess import Preprocess
from fastda.pipelines.task import Task

# An explicit value for any of these implies a network on pixels.
PIXEL_SETTINGS = frozenset({"model", "width", "image_size", "channels", "instance_norm", "augment", "lambda_b"})
MIN_ENCODED_SIZE, MAX_SOURCE_SIZE = 16, 4096  # in pixels and images; the encoders are unmeasured beyond these
MIN_SHAPE_SKILL = 0.9  # digits have 0.90 to 0.98, traffic signs 0.8 and aerial scenes 0.5


def needs_encoders(task: Task, profile: spec.DataProfile) -> bool:
    """Return whether the source of `task` is too small to learn its classes from scratch. No target sample is read."""
    is_supported = profile.channels in (1, 3, 4) and profile.has_alpha and not profile.normalised
    if not is_supported or profile.image_size < MIN_ENCODED_SIZE or sum(map(len, task.sources)) > MAX_SOURCE_SIZE:
        return False
    return measure_shape_skill(task) < MIN_SHAPE_SKILL


def measure_shape_skill(task: Task) -> float:
    """Return the leave-one-out skill of kernel ridge regression on the gradient histograms of the source."""
    preprocess = spec.resolve_preprocess(Preprocess((3, MAX_IMAGE_SIZE, MAX_IMAGE_SIZE)), task)
    source = concatenate_datasets(spec.conform_task(task, preprocess).sources, preprocess)
    batches = load_evaluation_batches(source, preprocess, 256, "cpu", "torch")
    histograms = torch.cat([compute_gradient_histograms(images) for images in batches])
    return fit_kernel_ridge(histograms, torch.tensor(source.labels).unique(return_inverse=True)[1]).skill
