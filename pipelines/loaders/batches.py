"""Selects the samples and random crops of each batch, and preprocesses them on the host."""

import dataclasses
import functools
from collections.abc import Generator, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import TensorDataset

from fastda.kernels.images import Images, load
from fastda.kernels.random import Draw, sample
from fastda.pipelines import workers
from fastda.pipelines.datasets.base import SMALL_IMAGE_SIZE, DomainDataset
from fastda.pipelines.datasets.decode import convert_array_to_uint8
from fastda.pipelines.preprocess import UNIFORMS_PER_CROP, Preprocess
from fastda.pipelines.random_state import seed_global_generators

BATCH_STREAM_ID = 0  # random stream id for the batch indices
TrainingBatches = Generator[tuple[Tensor, Tensor], None, None]  # pixels [n,H,W,C] and source labels


class Batch(NamedTuple):
    images: Images  # source rows first, then target rows
    labels: Tensor  # int64 [B], of the source rows
    shares: Tensor | None = None  # [K]: the target's estimated class prior, if any


class SampleRef(NamedTuple):
    dataset: DomainDataset
    sample_index: int
    uniforms: Sequence[float] | None = None  # for a random crop


@dataclasses.dataclass(frozen=True)
class Sampler:
    """Computes any batch from its step number alone. It samples the same indices as the resident loader."""

    domains: tuple[DomainDataset, ...]  # the source, then the target if there is one
    preprocess: Preprocess
    batch_size: int
    seed: int
    rank: int

    def select_samples(self, step: int) -> tuple[list[SampleRef], Tensor]:
        """Return the samples of `step`, source first, and the source labels [B]."""
        sizes = tuple(map(len, self.domains))
        state = torch.tensor([self.seed, step, self.rank], device="cpu")
        index, labels = sample(
            Draw(state, BATCH_STREAM_ID), sizes, self.batch_size, torch.from_numpy(self.domains[0].labels)
        )
        uniforms = (
            self._create_generator(step, 0).random((len(index), UNIFORMS_PER_CROP)).tolist()
            if self.preprocess.augment
            else None
        )
        samples = []
        for i, pool_index in enumerate(index.tolist()):
            domain = i // self.batch_size
            samples.append(
                SampleRef(self.domains[domain], pool_index - domain * sizes[0], uniforms[i] if uniforms else None)
            )
        return samples, labels

    def load_batch(self, step: int) -> tuple[Tensor, Tensor]:
        samples, labels = self.select_samples(step)
        with seed_global_generators(int(self._create_generator(step, 1).integers(2**32))):
            return preprocess_samples(samples, self.preprocess), labels

    def _create_generator(self, step: int, stream_id: int) -> np.random.Generator:
        return np.random.default_rng([step, self.rank, stream_id, self.seed % 2**64])


def preprocess_samples(samples: list[SampleRef], preprocess: Preprocess) -> Tensor:
    """Return [n,H,W,C]: normalised fp32 if any sample is a float tensor, and otherwise uint8."""
    images = [
        preprocess.apply(ref.dataset.load_image(ref.sample_index, preprocess.min_decoded_size), ref.uniforms)
        for ref in samples
    ]
    return torch.stack(unify_dtypes(images, preprocess))


def wrap_images(pool: Tensor, preprocess: Preprocess, index: Tensor | None = None) -> Images:
    return Images(pool, index, preprocess.mean, preprocess.std)


def unify_dtypes(chunks: list[Tensor], preprocess: Preprocess) -> list[Tensor]:
    """Normalise the uint8 images or batches in `chunks` to fp32 if any other chunk is fp32."""
    if all(chunk.dtype == torch.uint8 for chunk in chunks):
        return chunks
    return [load(wrap_images(x.reshape(-1, *x.shape[-3:]), preprocess)).permute(0, 2, 3, 1).view_as(x) for x in chunks]


def list_consecutive_samples(dataset: DomainDataset, start: int, count: int) -> list[SampleRef]:
    return [SampleRef(dataset, index) for index in range(start, min(start + count, len(dataset)))]


def preprocess_dataset(
    dataset: DomainDataset, preprocess: Preprocess, batch_size: int, pin_memory: bool = False
) -> Iterator[Tensor]:
    """Yield `dataset` in order with evaluation preprocessing, as batches [n,H,W,C] or [n,D] of up to `batch_size`."""
    starts = range(0, len(dataset), batch_size)
    if isinstance(array := dataset.images, np.ndarray):
        chunks = (array[start : start + batch_size] for start in starts)
        if preprocess.vectors:
            return (torch.from_numpy(chunk.astype(np.float32)) for chunk in chunks)
        if preprocess.supports_arrays(array.shape[3]):
            value_range = dataset.value_range or dataset.default_range
            return (preprocess.apply_to_array(convert_array_to_uint8(chunk, value_range)) for chunk in chunks)
    is_small = np.median(dataset.shapes[:, 1:]) <= SMALL_IMAGE_SIZE
    use_workers = len(dataset) >= (2048 if is_small else 64) and type(dataset.images) is not TensorDataset
    job = functools.partial(_load_evaluation_batch, dataset, preprocess, batch_size)
    return workers.map_in_workers(
        job, starts, min(workers.count_cores(), len(starts), 16) if use_workers else 0, pin_memory
    )


def _load_evaluation_batch(dataset: DomainDataset, preprocess: Preprocess, batch_size: int, start: int) -> Tensor:
    with seed_global_generators(start):
        return preprocess_samples(list_consecutive_samples(dataset, start, batch_size), preprocess)
