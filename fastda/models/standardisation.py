"""Feature standardisation. It is applied once per dataset before training, outside the engine."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastda.pipelines.datasets.base import DomainDataset
from fastda.pipelines.datasets.moments import MAX_FIT_SAMPLES, compute_robust_moments, round_mean

LINEAR_RANGE = 8.0  # in standard deviations
_CHUNK_SIZE = 2**22  # values
_FLOAT32 = torch.finfo(torch.float32)


class FeatureStandardiser(nn.Module):
    """Scales feature values to a magnitude of about 1.

    Each column is standardised over both domains, and values beyond `linear_range` are compressed logarithmically.
    This is invertible for every column that varies. With `directions`, each vector is instead L2-normalised, centred on
    the source mean and normalised again, which discards its length.
    """

    centre: Tensor
    scale: Tensor
    linear_range: Tensor

    def __init__(self, size: int, directions: bool) -> None:
        super().__init__()
        self.directions = directions
        self.register_buffer("centre", torch.zeros(size))
        self.register_buffer("scale", torch.full((size,), math.sqrt(size)))
        self.register_buffer("linear_range", torch.tensor(LINEAR_RANGE))

    def forward(self, vectors: Tensor) -> Tensor:
        if self.directions:
            return F.normalize(F.normalize(vectors) - self.centre) * self.scale
        scores = ((vectors - self.centre) * self.scale).clamp(_FLOAT32.min, _FLOAT32.max)
        clipped = scores.minimum(self.linear_range).maximum(-self.linear_range)
        return clipped + scores.sign() * (scores - clipped).abs().log1p()

    def describe(self) -> str:
        if self.directions:
            return "each vector L2-normalised (directions=true)"
        constant_count = int((self.scale == 0).sum())
        return "each column standardised" + f"; {constant_count:,} constant, ignored" * bool(constant_count)

    def fit(self, source: DomainDataset, target: DomainDataset) -> None:
        arrays = [dataset.sample(MAX_FIT_SAMPLES).array for dataset in (source, target)]
        if self.directions:
            std, mean = torch.std_mean(F.normalize(torch.from_numpy(arrays[0].astype(np.float64))), 0, correction=0)
        else:
            width = max(_CHUNK_SIZE // 8 // sum(map(len, arrays)), 1)
            chunks = (np.concatenate([a[:, i : i + width] for a in arrays]) for i in range(0, len(self.scale), width))
            std, mean = map(torch.cat, zip(*map(compute_robust_moments, chunks), strict=True))
            self.scale.copy_(torch.where(std > _FLOAT32.tiny, 1 / std, 0))
            # A column can be constant in the sample and still identify a rare class.
            if len(source) > MAX_FIT_SAMPLES:
                spans = torch.from_numpy(source.array.max(0).astype(np.float32) - source.array.min(0))
                self.scale.copy_(torch.where((self.scale == 0) & (spans > _FLOAT32.tiny), 1 / spans, self.scale))
        self.centre.copy_(round_mean(std, mean))

    def transform(self, vectors: np.ndarray, in_place: bool = False) -> np.ndarray:
        result = vectors if in_place and vectors.dtype == np.float32 else np.empty(vectors.shape, np.float32)
        row_count = max(_CHUNK_SIZE // 4 // vectors.shape[1], 1)
        for start in range(0, len(vectors), row_count):
            rows = slice(start, start + row_count)
            result[rows] = self(torch.from_numpy(vectors[rows].astype(np.float32))).numpy()
        return result
