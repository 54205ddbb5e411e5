"""Scales pixel values that are not standard 8-bit, using one value range per dataset."""

from typing import NamedTuple

import numpy as np

from fastda.errors import UserError

ValueRange = tuple[float, float]  # the raw values that map to black and to white

UNIT_RANGE, UINT8_RANGE = (0.0, 1.0), (0.0, 255.0)
STANDARD_RANGES = (UNIT_RANGE, (-1.0, 1.0), UINT8_RANGE, (0.0, 1023.0), (0.0, 4095.0), (0.0, 16383.0), (0.0, 65535.0))
UPPER_BYTE = (127.5, 65407.5)  # rounds a 16-bit value to its high byte
MAX_MASK_VALUE = 16  # an 8-bit array with no higher value contains counts or a mask, not intensities
_QUANTILE_SAMPLE_SIZE = 2**20  # number of values sampled to estimate quantiles


class ValueStatistics(NamedTuple):
    """The minimum, the maximum and the 0.1% and 99.9% quantiles of an image or a dataset."""

    low: float
    high: float
    low_quantile: float
    high_quantile: float
    is_float: bool

    def fits_range(self, value_range: ValueRange) -> bool:
        """Return whether the values are within `value_range`, allowing for overshoot from resampling."""
        black, white = value_range
        quantile_margin, outlier_margin = 0.02 * (white - black), 0.25 * (white - black)
        quantiles_fit = black - quantile_margin <= self.low_quantile and self.high_quantile <= white + quantile_margin
        return quantiles_fit and black - outlier_margin <= self.low and self.high <= white + outlier_margin


def compute_statistics(values: np.ndarray) -> ValueStatistics:
    low, high = float(values.min()), float(values.max())
    if not np.isfinite([low, high]).all():
        raise UserError(f"pixel values must not be NaN or infinite, but range from {low} to {high}")
    if values.size > _QUANTILE_SAMPLE_SIZE:
        values = values.flat[np.random.default_rng(0).integers(values.size, size=_QUANTILE_SAMPLE_SIZE)]
    sorted_values, tail_count = np.sort(values, axis=None), -(-values.size // 1000) * (values.size >= 100)
    return ValueStatistics(
        low, high, float(sorted_values[tail_count]), float(sorted_values[-1 - tail_count]), values.dtype.kind in "bf"
    )


def merge_statistics(image_statistics: np.ndarray) -> ValueStatistics:
    """Merge per-image `image_statistics` [N, 5]. The merged quantiles exclude the most extreme 1% of images."""
    low, high, low_quantile, high_quantile, is_float = image_statistics.T
    quantiles = np.quantile(low_quantile, 0.01, method="lower"), np.quantile(high_quantile, 0.99, method="higher")
    return ValueStatistics(
        float(low.min()), float(high.max()), float(quantiles[0]), float(quantiles[1]), bool(is_float.any())
    )


def fit_range(statistics: ValueStatistics) -> ValueRange:
    """Return a standard range of which the values span at least a quarter, or else their minimum and maximum."""
    low, high, quantile_span = statistics.low, statistics.high, statistics.high_quantile - statistics.low_quantile
    if 0 < 8 * quantile_span < high - low:  # outliers: hot pixels or a missing-data sentinel
        low = statistics.low_quantile if low < statistics.low_quantile - quantile_span else low
        high = statistics.high_quantile if high > statistics.high_quantile + quantile_span else high
    for black, white in STANDARD_RANGES:
        if statistics._replace(low=low, high=high).fits_range((black, white)) and 4 * (high - low) >= white - black:
            return black, white
    return (low, high) if high > low else find_standard_range(statistics)


def find_standard_range(statistics: ValueStatistics) -> ValueRange:
    """Return the narrowest standard range that contains the values."""
    candidates = (
        standard
        for standard in STANDARD_RANGES
        if statistics.fits_range(standard) and (statistics.is_float or standard[1] > 1)
    )
    return next(candidates, (statistics.low, max(statistics.high, statistics.low + 1)))


def unify_ranges(first: ValueRange | None, second: ValueRange | None) -> tuple[ValueRange | None, ValueRange | None]:
    """Replace two similar ranges by their union, so that equal raw values scale equally. Leave others unchanged."""
    if first and second:
        union = min(first[0], second[0]), max(first[1], second[1])
        if union[1] - union[0] <= 3 * min(first[1] - first[0], second[1] - second[0]):
            return union, union
    return first, second


def select_inference_range(name: str, statistics: ValueStatistics, training_range: ValueRange | None) -> ValueRange:
    """Return the range for new images, normally `training_range`, so that predictions do not depend on other images."""
    if training_range is None:
        return find_standard_range(statistics)
    span = training_range[1] - training_range[0]
    if statistics.is_float and statistics.fits_range(UNIT_RANGE) and statistics.high > 0 and span >= UINT8_RANGE[1]:
        return UNIT_RANGE  # already scaled to [0, 1]
    if training_range[0] - span <= statistics.high_quantile and statistics.high_quantile <= training_range[1] + span:
        return training_range
    if training_range[1] <= MAX_MASK_VALUE and statistics.fits_range(UINT8_RANGE):
        return UINT8_RANGE
    raise UserError(
        f"{name} has values from {statistics.low:g} to {statistics.high:g}, but the run has "
        f"value_range=({training_range[0]:g}, {training_range[1]:g}); rescale them to that range"
    )


def scale_to_unit(values: np.ndarray, value_range: ValueRange) -> np.ndarray:
    """Map `values` linearly from `value_range` to fp32 in [0, 1], and clamp."""
    black, white = value_range
    return ((values.astype(np.float64) - black) / (white - black)).clip(0, 1).astype(np.float32)


def scale_to_uint8(values: np.ndarray, value_range: ValueRange | None) -> np.ndarray:
    """Map `values` to uint8. If `value_range` is None, uint8 is unchanged and other dtypes use a fitted range."""
    if value_range is None and values.dtype == np.uint8:
        return values
    return np.rint(255 * scale_to_unit(values, value_range or fit_range(compute_statistics(values)))).astype(np.uint8)
