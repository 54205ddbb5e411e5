"""Compares the outputs of two steps, with tolerances estimated from rounding error.

The effect of rounding varies by orders of magnitude between models, methods and batches. It is therefore measured, by
repeating the reference step with weights that are perturbed by about one rounding error.
"""

import math
import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

type TensorSamples = dict[str, Tensor]  # tensor name -> fp32 vector on the CPU
type StepOutputs = dict[str, TensorSamples]  # keyed by quantity, such as "gradient"
type ErrorRatio = tuple[float, str]  # error / tolerance, and a description of the error

SAMPLE_SIZE = 4096  # minimum number of elements sampled from a larger tensor
NOISE_MARGIN = 2.0  # tolerated error, as a multiple of the perturbed steps' error
MIN_TOLERANCE = 0.01  # as a fraction of the tensor's norm plus the norm of a typical tensor of its size


def _subsample_vector(vector: Tensor) -> Tensor:
    stride = max(len(vector) // SAMPLE_SIZE, 1)
    while math.gcd(stride, len(vector)) > 1:  # a coprime stride covers every channel
        stride += 1
    return vector[::stride]


def sample_tensors(tensors: Mapping[str, Tensor]) -> TensorSamples:
    """Copy the non-empty `tensors` to the CPU in one transfer, subsampling large ones with a constant stride."""
    parts = {name: _subsample_vector(x.detach().flatten()).float() for name, x in tensors.items() if x.numel()}
    if not parts:
        return {}
    return dict(zip(parts, torch.cat([*parts.values()]).cpu().split([*map(len, parts.values())]), strict=True))


def _compute_norm(vector: Tensor) -> float:
    return float(torch.linalg.vector_norm(vector, dtype=torch.float64))


class _NoiseEstimate(NamedTuple):
    """The effect of rounding error on one tensor."""

    norm: float
    element_count: int
    distance: float  # maximum distance between the expected tensor and a perturbed one
    norm_change: float  # maximum difference between their norms


def _estimate_noise(expected: Tensor, perturbed: Sequence[Tensor]) -> _NoiseEstimate:
    norm, finite = _compute_norm(expected), [x for x in perturbed if math.isfinite(_compute_norm(x))]
    distance = max((_compute_norm(x - expected) for x in finite), default=0.0)
    norm_change = max((abs(_compute_norm(x) - norm) for x in finite), default=0.0)
    return _NoiseEstimate(norm, len(expected), distance, norm_change)


def _compare_samples(
    quantity: str, actual: TensorSamples, expected: TensorSamples, perturbed: Sequence[TensorSamples]
) -> Iterator[ErrorRatio]:
    if mismatched_keys := actual.keys() ^ expected.keys():
        yield math.inf, f"the {quantity} of {min(mismatched_keys)} is missing from one of the compared steps"
        return
    noise = {name: _estimate_noise(x, [other.get(name, x) for other in perturbed]) for name, x in expected.items()}
    noise = {name: estimate for name, estimate in noise.items() if math.isfinite(estimate.norm)}
    nonzero = [estimate for estimate in noise.values() if estimate.norm]
    median_distance = _compute_median(e.distance / e.norm for e in nonzero)
    median_norm_change = _compute_median(e.norm_change / e.norm for e in nonzero)
    median_rms = _compute_median(e.norm / e.element_count**0.5 for e in nonzero)
    for name, (norm, count, distance, norm_change) in noise.items():
        label = f"the {quantity} of {name}"
        if not math.isfinite(actual_norm := _compute_norm(actual[name])):
            yield math.inf, f"{label} is not finite"
            continue
        # The estimate is unreliable for small tensors, so they get a wider margin and at least the median noise.
        margin, distance = NOISE_MARGIN * (1 + 2 / count**0.5), max(distance, median_distance * norm)
        floor = MIN_TOLERANCE * (norm + median_rms * count**0.5) + 1e-12
        yield _compute_error_ratio(label, _compute_norm(actual[name] - expected[name]), margin * distance + floor, norm)
        # Rounding changes a vector's direction far more than its norm, so the norm detects smaller scaling faults.
        # The exception is a vector dominated by rounding error, such as the gradient of a bias before a batch norm.
        if distance < norm / 2:
            tolerance = 2 * margin * max(norm_change, median_norm_change * norm, distance / count**0.5) + 2 * floor
            yield _compute_error_ratio(f"the norm of {label}", abs(actual_norm - norm), tolerance, norm)


def _compute_error_ratio(label: str, error: float, tolerance: float, norm: float) -> ErrorRatio:
    scale = max(norm, tolerance)
    return error / tolerance, f"{label} has a relative error of {error / scale:.1%} (tolerance {tolerance / scale:.1%})"


def _compute_median(values: Iterable[float]) -> float:
    return statistics.median([*values] or [0.0])


def find_mismatch(actual: StepOutputs, expected: StepOutputs, perturbed: Sequence[StepOutputs]) -> str | None:
    """Describe the largest error of `actual` relative to its tolerance, or return None if all are within tolerance.

    Args:
        actual: The outputs under test.
        expected: The outputs of the reference.
        perturbed: The outputs of the reference with perturbed weights, from which the tolerances are estimated.
    """
    ratios: list[ErrorRatio] = [(0.0, "")]
    for quantity, samples in expected.items():
        ratios += _compare_samples(quantity, actual[quantity], samples, [other[quantity] for other in perturbed])
    ratio, description = max(ratios)
    return description if ratio > 1 else None
