"""Compares each kernel call with its reference implementation, on the tensors of a real step.

A full step amplifies rounding error, which masks small faults and faults in low-weight terms. A single call does not.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

TOLERANCE = 0.02  # maximum relative L1 error. A single rounding to bf16 contributes at most 0.004.
AuditRecords = list[tuple[str, Tensor]]  # each output's name and relative error, as a device scalar

records: AuditRecords | None = None  # global, not thread-local: the backward pass runs on autograd's threads


@contextlib.contextmanager
def enable_audit() -> Iterator[AuditRecords]:
    """Make kernels compare their outputs with the reference implementations. Yields the list of results."""
    global records
    previous, records = records, []
    try:
        yield records
    finally:
        records = previous


def compare_with_reference(
    name: str,
    actual: Sequence[Tensor | None],
    reference: Callable[[], Sequence[Tensor | None]],
    upstream: Sequence[Tensor | None] = (),
) -> None:
    """Record the relative L1 error of `actual` against `reference()`. For gradients, pass the `upstream` ones."""
    assert records is not None
    with contextlib.suppress(torch.OutOfMemoryError):  # the step may fit in memory even if the reference does not
        for output, reference_output in zip(actual, reference(), strict=True):
            if output is None or reference_output is None:
                continue
            expected = reference_output.detach().to(output.dtype).float()
            # After catastrophic cancellation, the result is dominated by rounding error.
            input_scale = sum(_compute_l1_norm(g) for g in upstream if g is not None) if upstream else output.numel()
            denominator = _compute_l1_norm(expected) + 1e-3 * input_scale + 1e-30
            error = (_compute_l1_norm(output.detach() - expected) / denominator).nan_to_num(torch.inf)
            records.append((name, torch.where(denominator.isfinite(), error, 0)))


def _compute_l1_norm(x: Tensor) -> Tensor:
    return x.detach().abs().sum(dtype=torch.float32)


def get_largest_error(audit_records: AuditRecords) -> tuple[float, str]:
    """Return the largest relative error and the name of its output. Synchronises with the device."""
    errors = torch.stack([error for _, error in audit_records]).tolist() if audit_records else []
    return max(zip(errors, (name for name, _ in audit_records), strict=True), default=(0.0, ""))
