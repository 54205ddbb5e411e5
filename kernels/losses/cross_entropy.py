"""Cross-entropy over K classes, and over the 2K outputs of a joint (domain, class) discriminator."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fastda.kernels import private
from fastda.kernels.backend import jit, tl
from fastda.kernels.losses.labels import (
    TARGET_SCHEMA,
    check_options,
    check_per_row,
    get_joint_columns,
    prepare_joint_target,
)
from fastda.kernels.losses.loss_op import Reduction, check_logits, upcast
from fastda.kernels.losses.row_loss import make_row_loss
from fastda.kernels.losses.softmax import compute_normaliser, log_softmax, softmax
from fastda.kernels.losses.tiles import fill_rows, get_tile_columns, load, sum_rows

_REDUCTION_CODES = {"none": 0, "mean": 1, "sum": 2}  # ATen's reduction enum


def cross_entropy(
    logits: Tensor,
    labels: Tensor,
    reduction: Reduction = "mean",
    *,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Tensor:
    """Compute `F.cross_entropy` with the classes in the last dimension.

    Args:
        logits: Shape [..., K].
        labels: Integers of shape [...], in [0, K) or equal to `ignore_index`.
        reduction: "mean", "sum" or "none", over the leading dimensions.
        weight: Class weights [K].
        ignore_index: The label of rows that contribute no loss.
        label_smoothing: The probability mass that is distributed uniformly over the classes, in [0, 1].

    Returns:
        A scalar, or shape [...] with `reduction="none"`.
    """
    check_logits("logits", logits, reduction)
    check_per_row("labels", labels, "logits", logits)
    weight = check_options("logits", logits, weight, label_smoothing)
    return CROSS_ENTROPY(logits, labels, None, None, weight, int(ignore_index), float(label_smoothing), reduction)


def joint_cross_entropy(
    logits: Tensor,
    labels: Tensor,
    domain: int | Tensor,
    reduction: Reduction = "mean",
    *,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Tensor:
    """Compute the cross-entropy of a joint (domain, class) discriminator at column `domain * K + label`.

    Args:
        logits: Shape [..., 2K]: K source classes, then K target classes.
        labels: Integers [...] in [0, K), or logits [..., K] whose argmax is used.
        domain: 0 (source), 1 (target), or a tensor [...] of those values.
        reduction: "mean", "sum" or "none", over the leading dimensions.
        weight: Column weights [2K], or class weights [K] for both domains.
        ignore_index: The label (not the column) of rows that contribute no loss.
        label_smoothing: The probability mass that is distributed uniformly over all 2K columns, in [0, 1].

    Returns:
        A scalar, or shape [...] with `reduction="none"`.

    References:
        Cicek and Soatto, "Unsupervised Domain Adaptation via Regularized Conditional Alignment", ICCV 2019.
    """
    check_logits("logits", logits, reduction)
    target = prepare_joint_target("logits", logits, labels, domain, weight, ignore_index, label_smoothing)
    return CROSS_ENTROPY(logits, *target, reduction)


def _run_reference(
    logits: Tensor, labels: Tensor, domains: Tensor | None, domain: int | None, weight: Tensor | None,
    ignore_index: int, smoothing: float, reduction: str,
) -> Tensor:  # fmt: skip
    if domain is not None:
        labels, ignore_index = get_joint_columns(labels, domains, domain, ignore_index, logits.shape[-1] // 2)
    return cross_entropy_reference(upcast(logits), labels, ignore_index, weight, smoothing, reduction)


def cross_entropy_reference(
    x: Tensor, column: Tensor, ignored: int, weight: Tensor | None, smoothing: float, reduction: str,
    normalised: bool = False,
) -> Tensor:  # fmt: skip
    """Return the cross-entropy of the logits `x`, which are log-probabilities if `normalised` is true."""
    y = column if column.dtype == torch.int64 else column.long()
    if x.ndim != 2:
        x, y = x.reshape(-1, x.shape[-1]), y.reshape(-1)
    w = None if weight is None else weight.to(x.dtype)
    # Call the ATen ops behind `F.nll_loss` and `F.cross_entropy` directly, since the arguments are already validated.
    if normalised and not smoothing:
        value = private.nll_loss(x, y, w, _REDUCTION_CODES[reduction], ignored)
    else:
        value = private.cross_entropy_loss(x, y, w, _REDUCTION_CODES[reduction], ignored, smoothing)
    return value.view(column.shape) if reduction == "none" else value


@jit
def _argmax(x: tl.tuple, classes: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """Return the index of each row's first maximum. NaN counts as the maximum, as in `torch.argmax`."""
    best_score, label = fill_rows(x, float("-inf")), fill_rows(x, 0.0).to(tl.int32)
    for start in range(0, classes, WIDTH):
        column = get_tile_columns(start, WIDTH)
        scores = load(x, column, classes, float("-inf"))
        scores = tl.where(scores == scores, scores, float("inf"))
        row_max = tl.max(scores, axis=1, keep_dims=True)
        first = tl.min(tl.where(scores == row_max, column, classes), axis=1, keep_dims=True)
        label = tl.where(row_max > best_score, first, label)
        best_score = tl.maximum(best_score, row_max)
    return label


@jit
def _load_class_weight(weight: tl.tensor, column: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
    """Load the class weight at `column`: 1 if `weight` is None, and 0 out of bounds."""
    if weight is None:
        result = (column < COLUMNS).to(tl.float32)
    else:
        result = tl.load(weight + column, mask=column < COLUMNS, other=0.0).to(tl.float32)
    return result


@jit
def find_target(sources: tl.tuple, settings: tl.tuple, COLUMNS: tl.constexpr, WIDTH: tl.constexpr) -> tl.tuple:
    """From views of (labels[, domains]): each row's column y, which is COLUMNS if it is ignored, w_y, and statistics.

    The target distribution is t = w ((1 - smoothing) [column = y] + smoothing / COLUMNS). The statistics are y, bitcast
    to a float, and sum t. An invalid label triggers a device-side assertion, as in PyTorch.
    """
    weight, domain, ignore_index, smoothing = settings
    if sources[0][0].dtype.element_ty.is_floating():
        label = _argmax(sources[0], COLUMNS // 2, WIDTH // 2).to(tl.int64)
    else:
        label = tl.load(sources[0][0]).to(tl.int64)
    ignored = label == ignore_index
    if domain is None:
        valid = (label >= 0) & (label < COLUMNS)
    else:
        valid = (label >= 0) & (label < COLUMNS // 2)
        if len(sources) == 2:
            domain = tl.load(sources[1][0]).to(tl.int64)
            valid &= (domain == 0) | (domain == 1)
        label += domain * (COLUMNS // 2)
    assert tl.min((valid | ignored).to(tl.int32)) == 1, "a label or a domain is out of bounds"
    target = tl.where(valid & ~ignored, label, COLUMNS).to(tl.int32)
    target_weight = _load_class_weight(weight, target, COLUMNS)
    mass = target_weight
    if smoothing is not None:
        mass *= 1 - smoothing
        for start in range(0, COLUMNS, WIDTH):
            mass += smoothing / COLUMNS * sum_rows(_load_class_weight(weight, get_tile_columns(start, WIDTH), COLUMNS))
    return target, target_weight, (target.to(tl.float32, bitcast=True), mass)


@jit
def compute_cross_entropy(
    x: tl.tuple, norm: tl.tuple, target: tl.tensor, settings: tl.tuple, COLUMNS: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    """-sum t log p, and 0 for an ignored row."""
    weight, smoothing = settings[0], settings[3]
    value = -_load_class_weight(weight, target, COLUMNS) * log_softmax(x, norm, target, COLUMNS)
    if smoothing is not None:
        value *= 1 - smoothing
        for start in range(0, COLUMNS, WIDTH):
            column = get_tile_columns(start, WIDTH)
            log_p = tl.where(column < COLUMNS, log_softmax(x, norm, column, COLUMNS), 0.0)
            value -= smoothing / COLUMNS * sum_rows(_load_class_weight(weight, column, COLUMNS) * log_p)
    return tl.where(target < COLUMNS, value, 0.0)


@jit
def compute_cross_entropy_gradient(
    p: tl.tensor,
    statistics: tl.tuple,
    settings: tl.tuple,
    upstream: tl.tensor,
    column: tl.tensor,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """upstream (p sum t - t), from `find_target`'s statistics."""
    target, smoothing = statistics[0].to(tl.int32, bitcast=True), settings[3]
    target_probs = (column == target).to(tl.float32)
    if smoothing is not None:
        target_probs = (1 - smoothing) * target_probs + smoothing / COLUMNS
    upstream = tl.where(target < COLUMNS, upstream, 0.0)  # `upstream` is infinite for a mean over ignored rows only
    return upstream * (p * statistics[1] - target_probs * _load_class_weight(settings[0], column, COLUMNS))


@jit
def _row_forward(inputs: tl.tuple, settings: tl.tuple, COLUMNS: tl.constexpr, WIDTH: tl.constexpr) -> tl.tuple:
    norm = compute_normaliser(inputs[0], COLUMNS, WIDTH)
    target, target_weight, statistics = find_target(inputs[1:], settings, COLUMNS, WIDTH)
    loss = compute_cross_entropy(inputs[0], norm, target, settings, COLUMNS, WIDTH)
    return (loss,), (target_weight,), norm + statistics


@jit
def _row_backward(
    inputs: tl.tuple, settings: tl.tuple, saved: tl.tuple, upstream: tl.tuple, column: tl.tensor, COLUMNS: tl.constexpr
) -> tl.tuple:
    p = softmax(inputs[0], saved[:2], column, COLUMNS)
    return (compute_cross_entropy_gradient(p, saved[2:], settings, upstream[0], column, COLUMNS),)


def split_target_operands(*args: Any) -> tuple:
    """Split (logits..., *TARGET_SCHEMA) into a row loss's inputs and settings. None values are compiled out."""
    *inputs, domains, domain, weight, ignore_index, smoothing = args
    settings = weight, domain, ignore_index, smoothing or None
    return (*inputs, domains) if domains is not None else tuple(inputs), settings


CROSS_ENTROPY = make_row_loss(
    "cross_entropy",
    f"Tensor logits, {TARGET_SCHEMA}",
    _run_reference,
    _row_forward,
    _row_backward,
    split_target_operands,
    statistics=4,
    asserts=True,
)
