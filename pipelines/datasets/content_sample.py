"""Fingerprints a PyTorch Dataset, which is too slow to read whole and whose items may be random, from a sample."""

import numpy as np

from fastda.pipelines.datasets.base import DomainDataset
from fastda.pipelines.random_state import seed_global_generators

SAMPLE_COUNT = 64
_MAX_VALUE_COUNT = 2**18  # per item; a larger one is read with a stride
_WEIGHT_COUNT = 4099  # a prime, so that the repeated weights do not align with image rows
_TOLERANCE = 1e-5  # relative to an item's norm; float32 transforms round differently on different CPUs
ContentSample = list[list[float]]  # the L2 norm and one random projection of each sampled item


def compute_content_sample(dataset: DomainDataset) -> ContentSample | None:
    """Summarise `SAMPLE_COUNT` evenly spaced items, or return None if they differ between two identically seeded reads.

    Two numbers per item detect a change, and cannot be inverted to the item.
    """
    first, second = _summarise_items(dataset), _summarise_items(dataset)
    return first if are_samples_close(first, second) else None


def are_samples_close(first: ContentSample, second: ContentSample) -> bool:
    """Return whether two results of `compute_content_sample` differ only by rounding."""
    norms = np.nan_to_num(np.array(first)[:, :1])
    return bool(np.isclose(first, second, rtol=0, atol=_TOLERANCE * norms, equal_nan=True).all())


def _summarise_items(dataset: DomainDataset) -> ContentSample:
    weights = np.random.RandomState(0).standard_normal(_WEIGHT_COUNT)  # this stream is stable across NumPy versions
    summaries = []
    # A small dataset repeats indices, so that a transform with a private generator cannot match twice by chance.
    for seed, index in enumerate(np.linspace(0, len(dataset) - 1, SAMPLE_COUNT).round().astype(int).tolist()):
        with seed_global_generators(seed):
            values = np.asarray(dataset.load_raw(index)).reshape(-1)
        values = values[:: len(values) // _MAX_VALUE_COUNT + 1].astype(np.float64)
        summaries.append([float(np.linalg.norm(values)), float(values @ np.resize(weights, len(values)))])
    return summaries
