"""Host-side validation of cross-entropy targets, and the mapping from (label, domain) to a logit column."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from fastda.errors import UserError
from fastda.kernels.backend import is_host_readable
from fastda.kernels.losses.loss_op import check_device, check_float, describe_value

# `domain` is None for K-way logits. A row's domain is `domain` plus its entry in `domains`, unless that is None.
TARGET_SCHEMA = "Tensor labels, Tensor? domains, int? domain, Tensor? weight, int ignore_index, float smoothing"
_INTEGER_DTYPES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


def check_per_row(
    name: str, x: Tensor, logits_name: str, logits: Tensor, dtypes: tuple[torch.dtype, ...] = _INTEGER_DTYPES
) -> None:
    if not isinstance(x, Tensor) or x.dtype not in dtypes or x.shape != logits.shape[:-1]:
        shape = list(logits.shape[:-1])
        raise UserError(
            f"{name} must be integers of shape {shape}, one for each row of {logits_name}, not {describe_value(x)}"
        )
    check_device(name, x, logits_name, logits)


def check_options(name: str, logits: Tensor, weight: Tensor | None, smoothing: float) -> Tensor | None:
    """Validate `weight` and `smoothing`, and return `weight` detached and contiguous."""
    if not 0 <= smoothing <= 1:
        raise UserError(f"label_smoothing must be between 0 and 1, not {smoothing}")
    if weight is None:
        return None
    check_float("weight", weight)
    check_device("weight", weight, name, logits)
    if weight.shape != logits.shape[-1:]:
        raise UserError(f"weight has shape {list(weight.shape)}, but {name} has {logits.shape[-1]} columns")
    return weight.detach().contiguous()


def prepare_joint_target(
    name: str, logits: Tensor, labels: Tensor, domain: int | Tensor, weight: Tensor | None, ignore_index: int,
    smoothing: float,
) -> tuple:  # fmt: skip
    """Validate a joint loss's arguments, and return them in the order of `TARGET_SCHEMA`."""
    columns = logits.shape[-1]
    if columns % 2:
        raise UserError(f"{name} needs 2K columns, K for each domain, but has an odd number: {columns}")
    if isinstance(labels, Tensor) and labels.dtype.is_floating_point:
        if labels.shape != (shape := (*logits.shape[:-1], columns // 2)):
            raise UserError(f"labels must be integers, or logits of shape {list(shape)}, not {describe_value(labels)}")
        check_device("labels", labels, name, logits)
        labels = labels.detach()
    else:
        check_per_row("labels", labels, name, logits)
    if isinstance(weight, Tensor) and weight.shape == (columns // 2,):
        weight = weight.repeat(2)
    weight, domains = check_options(name, logits, weight, smoothing), None
    if isinstance(domain, Tensor):
        check_per_row("domain", domain, name, logits, (*_INTEGER_DTYPES, torch.bool))
        domains, domain = domain, 0
    elif domain not in (0, 1):
        raise UserError(f"domain must be 0 (source), 1 (target) or a tensor of those, not {domain!r}")
    return labels, domains, int(domain), weight, int(ignore_index), float(smoothing)


@functools.lru_cache(8)
def _get_domain_columns(domain: int, classes: int) -> Tensor:
    return torch.arange(domain * classes, (domain + 1) * classes, device="cpu")


def get_joint_columns(
    labels: Tensor, domains: Tensor | None, domain: int, ignore_index: int, classes: int
) -> tuple[Tensor, int]:
    """Return each row's column index among the 2K, and the index value that marks an ignored row."""
    if labels.dtype != torch.int64:
        labels = labels.argmax(-1) if labels.is_floating_point() else labels.long()
    if domains is None and labels.ndim == 1 and is_host_readable(labels):
        try:  # one operation both offsets and bounds-checks the labels
            return _get_domain_columns(domain, classes).index_select(0, labels), ignore_index + domain * classes
        except IndexError:
            pass
    valid = labels.clamp(0, classes - 1) == labels
    if domains is not None:
        valid &= (domains == 0) | (domains == 1)
    column = labels + (domain if domains is None else domains.long()) * classes
    # An invalid label maps to an out-of-bounds column, which PyTorch rejects without a host synchronisation.
    return column.where(valid, 2 * classes).masked_fill_(labels == ignore_index, -1), -1
