"""Data loaders. Each step's batch on the device is a function of only the seed, the step and the rank."""

import collections
import functools
import importlib.util
import logging
import sys
from collections.abc import Iterator
from typing import Protocol

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import TensorDataset

from fastda.errors import UserError, create_unknown_name_error, get_first_line
from fastda.kernels.backend import force_reference
from fastda.kernels.images import load
from fastda.kernels.random import Draw, sample
from fastda.pipelines import workers
from fastda.pipelines.datasets.base import SMALL_IMAGE_SIZE, DomainDataset, FileList
from fastda.pipelines.loaders.batches import (
    BATCH_STREAM_ID,
    Batch,
    Sampler,
    TrainingBatches,
    preprocess_dataset,
    unify_dtypes,
    wrap_images,
)
from fastda.pipelines.loaders.resampling import ResamplingPool
from fastda.pipelines.loaders.vectors import FeatureLoader
from fastda.pipelines.preprocess import Preprocess

LOADERS = ("auto", "resident", "dali", "torch")
MAX_RESIDENT_BYTES = 2 << 30  # limit for the device memory that `auto` gives the resident loader
_warn_once = functools.cache(logging.getLogger("fastda").warning)
_MAX_PENDING_COPIES = 4  # batch copies that the host may enqueue before it waits for the device
MAX_POOL_BATCHES, _MAX_POOL_BYTES = 32, 256 << 20  # limits for a streaming loader's resampling pool


class DeviceDataLoader(Protocol):
    description: str  # one line: the loader, and why it was selected

    def advance(self) -> None:
        """Load the next batch on the current stream. Called once before each step, outside the CUDA graph."""

    def draw(self, state: Tensor) -> Batch:
        """Return the batch for `state`, int64 [seed, step, rank] on the device. Capturable and free of side effects."""

    def close(self) -> None: ...


def create_data_loader(
    source: DomainDataset,
    target: DomainDataset | None,
    preprocess: Preprocess,
    *,
    batch_size: int,
    device: torch.device | str,
    loader: str = "auto",
    seed: int,
    rank: int = 0,
    world_size: int = 1,
    start: int = 0,
    keep_resampling_pool: bool = False,
) -> DeviceDataLoader:
    """Create the training data loader.

    Args:
        source: The labelled source dataset.
        target: The target dataset, whose labels are ignored, or None for source-only batches.
        preprocess: The network's input specification.
        batch_size: Samples per domain and step.
        device: The device of the batches.
        loader: One of LOADERS.
        seed: The sampling seed.
        rank: The index of the shard that this process samples.
        world_size: The number of shards.
        start: The first step.
        keep_resampling_pool: Keep a pool of source images for `resample_batch`. Requires images and a `target`.
    """
    device = torch.device(device)
    unsharded = (source,) if target is None else (source, target.without_labels())
    loader_name, reason = _select_loader(loader, unsharded, preprocess, device)
    domains = tuple(d.subset(get_shard(len(d), rank, world_size)) for d in unsharded) if world_size > 1 else unsharded
    if preprocess.vectors:
        return FeatureLoader(domains, batch_size, device)
    source_prior = _compute_class_prior(source, device) if keep_resampling_pool and target is not None else None
    if loader_name == "resident":
        return ResidentLoader(domains, preprocess, batch_size, device, reason, source_prior)
    sampler = Sampler(domains, preprocess, batch_size, seed, rank)
    batch_capacity = _MAX_POOL_BYTES // (batch_size * _get_sample_bytes(domains, preprocess))
    pool_batch_count = 0 if source_prior is None else min(max(batch_capacity, 1), MAX_POOL_BATCHES)
    steps = range(max(start - pool_batch_count, 0), sys.maxsize)  # a resumed run refills its resampling pool
    if loader_name == "dali":
        from fastda.pipelines.loaders import dali

        batches = dali.load_training_batches(sampler, steps, device)
        name = f"DALI, with {'GPU' if device.type == 'cuda' else 'CPU'} operators"
    else:
        worker_count = min(workers.count_cores(), 16)
        batches = workers.map_in_workers(sampler.load_batch, steps, worker_count, pin_memory=device.type == "cuda")
        name = f"DataLoader, {worker_count} worker{'s' * (worker_count > 1)}"
    return StreamingLoader(
        batches, sampler, device, f"{name}: {reason}", range(steps.start, start), source_prior, pool_batch_count
    )


def get_shard(sample_count: int, rank: int, world_size: int) -> np.ndarray:
    """Return the indices of the samples that `rank` draws from: all of them if there are fewer samples than ranks."""
    return np.arange(rank, sample_count, world_size) if world_size <= sample_count else np.arange(sample_count)


def _compute_class_prior(source: DomainDataset, device: torch.device) -> Tensor:
    assert source.labels is not None and source.classes is not None
    counts = np.bincount(source.labels, minlength=len(source.classes))
    return torch.tensor(counts / len(source), dtype=torch.float32, device=device)


def load_evaluation_batches(
    dataset: DomainDataset, preprocess: Preprocess, batch_size: int, device: torch.device | str, loader: str = "auto"
) -> Iterator[Tensor]:
    """Yield `dataset` in order as fp32 on `device`: normalised channels-last images [n,C,H,W], or features [n,D]."""
    device = torch.device(device)
    _check_loader_name(loader)
    # Small images must match the resident loader's preprocessing, and arrays resize faster in one batch.
    prefers_dali = isinstance(dataset.images, FileList) and preprocess.size > SMALL_IMAGE_SIZE
    supports_dali = not dataset.is_torch_dataset and preprocess.channels == 3 and not preprocess.vectors
    use_dali = supports_dali and (loader == "dali" or (loader == "auto" and prefers_dali))
    batches: Iterator[Tensor]
    if use_dali and _select_streaming_loader(loader, (dataset,), preprocess, device)[0] == "dali":
        from fastda.pipelines.loaders import dali

        batches = dali.load_evaluation_batches(dataset, preprocess, batch_size, device)
    else:
        batches = preprocess_dataset(dataset, preprocess, batch_size, pin_memory=device.type == "cuda")
    return (_normalize_pixels(pixels.to(device, non_blocking=device.type == "cuda"), preprocess) for pixels in batches)


def _normalize_pixels(pixels: Tensor, preprocess: Preprocess) -> Tensor:
    with force_reference():  # only the training step self-tests its kernels and has a fallback
        return load(wrap_images(pixels, preprocess))


class ResidentLoader:
    """Keeps both preprocessed domains on the device. A batch is a tensor of indices into them."""

    def __init__(
        self,
        domains: tuple[DomainDataset, ...],
        preprocess: Preprocess,
        batch_size: int,
        device: torch.device,
        reason: str,
        source_prior: Tensor | None = None,
    ) -> None:
        self.sizes, self.preprocess, self.batch_size = tuple(map(len, domains)), preprocess, batch_size
        self.labels = torch.tensor(domains[0].labels, device=device)
        self.resampling_pool = (
            None if source_prior is None else ResamplingPool.from_labels(source_prior, self.labels.numpy(force=True))
        )
        self.pool = _allocate_buffer(sum(self.sizes), domains, preprocess, device)
        offset, count = 0, max(2**20 // preprocess.pixels, 1)
        for domain in domains:
            for pixels in preprocess_dataset(domain, preprocess, count):
                chunk = self.pool[offset : offset + len(pixels)]
                chunk.copy_(pixels if pixels.dtype == chunk.dtype else unify_dtypes([pixels, chunk], preprocess)[0])
                offset += len(pixels)
        self.description = f"resident on {device}, {self.pool.nbytes / 1e6:,.0f} MB: {reason}"

    def advance(self) -> None:
        pass

    def draw(self, state: Tensor) -> Batch:
        index, labels = sample(Draw(state, BATCH_STREAM_ID), self.sizes, self.batch_size, self.labels)
        return Batch(wrap_images(self.pool, self.preprocess, index), labels)

    def close(self) -> None:
        pass


class StreamingLoader:
    """Copies prefetched batches into the static buffers that the CUDA graph reads.

    `batches` starts with `replayed_steps`. The source images of the last `pool_batch_count` batches form the resampling
    pool.
    """

    def __init__(
        self,
        batches: TrainingBatches,
        sampler: Sampler,
        device: torch.device,
        description: str,
        replayed_steps: range,
        source_prior: Tensor | None,
        pool_batch_count: int,
    ) -> None:
        self.batches, self.description, self.sizes = batches, description, tuple(map(len, sampler.domains))
        self.step, self.start_step, self.pool_batch_count = replayed_steps.start, replayed_steps.stop, pool_batch_count
        sample_count, pool_size = len(sampler.domains) * sampler.batch_size, pool_batch_count * sampler.batch_size
        pool = _allocate_buffer(sample_count + pool_size, sampler.domains, sampler.preprocess, device)
        self.batch_pixels, self.pool_pixels = pool[:sample_count], pool[sample_count:]
        self.resampling_pool = (
            None if source_prior is None else ResamplingPool.empty(source_prior, sample_count, pool_size)
        )
        index = torch.arange(sample_count, device=device) if self.resampling_pool else None
        labels = torch.zeros(sampler.batch_size, dtype=torch.int64, device=device)
        self.batch = Batch(wrap_images(pool, sampler.preprocess, index), labels)
        self.pending_copies: collections.deque[tuple[torch.cuda.Event, Tensor]] = collections.deque()

    def advance(self) -> None:
        while self.step < self.start_step:
            self._copy_next_batch()
        self._copy_next_batch()

    def _copy_next_batch(self) -> None:
        pixels, labels = next(self.batches)
        pool = self.batch_pixels
        pool.copy_(pixels, non_blocking=pool.is_cuda)
        self.batch.labels.copy_(labels, non_blocking=pool.is_cuda)
        if self.resampling_pool:
            slot = self.step % self.pool_batch_count
            slot_range = slice(slot * len(labels), (slot + 1) * len(labels))
            self.pool_pixels[slot_range].copy_(pool[: len(labels)])
            self.resampling_pool.labels[slot_range].copy_(self.batch.labels)
            self.resampling_pool.sizes[slot_range].fill_(1)
        self.step += 1
        if pool.is_cuda:
            # Keep each batch alive until its copy completes. The host blocks only when several steps are queued,
            # which bounds memory use without idling the device.
            self.pending_copies.append((torch.cuda.current_stream(pool.device).record_event(), pixels))
            if len(self.pending_copies) > _MAX_PENDING_COPIES:
                self._release_oldest()

    def draw(self, state: Tensor) -> Batch:
        return self.batch

    def close(self) -> None:
        while self.pending_copies:
            self._release_oldest()
        self.batches.close()

    def _release_oldest(self) -> None:
        self.pending_copies[0][0].synchronize()
        self.pending_copies.popleft()


def has_dali() -> bool:
    return importlib.util.find_spec("nvidia") is not None and importlib.util.find_spec("nvidia.dali") is not None


@functools.cache
def _get_dali_error(device: torch.device) -> str | None:
    """Return the error from a test pipeline on `device`, or None. Each DALI wheel supports one CUDA version."""
    try:
        from fastda.pipelines.loaders import dali

        test_dataset = DomainDataset("self-test", np.zeros((1, 8, 8, 3), np.uint8))
        list(dali.load_evaluation_batches(test_dataset, Preprocess(8), 1, device))
    except Exception as error:  # from the import, the driver or a decoder's library
        return get_first_line(error)
    return None


def _check_loader_name(loader: str) -> None:
    if loader not in LOADERS:
        raise create_unknown_name_error("loader", loader, LOADERS)


def _allocate_buffer(
    sample_count: int, domains: tuple[DomainDataset, ...], preprocess: Preprocess, device: torch.device
) -> Tensor:
    shape = sample_count, preprocess.height, preprocess.width, preprocess.channels
    return torch.zeros(shape, dtype=_get_buffer_dtype(domains), device=device)


def _get_sample_bytes(domains: tuple[DomainDataset, ...], preprocess: Preprocess) -> int:
    return preprocess.channels * preprocess.pixels * _get_buffer_dtype(domains).itemsize


def _get_buffer_dtype(domains: tuple[DomainDataset, ...]) -> torch.dtype:
    return torch.float32 if any(domain.normalised or domain.bands for domain in domains) else torch.uint8


def _select_loader(
    loader: str, domains: tuple[DomainDataset, ...], preprocess: Preprocess, device: torch.device
) -> tuple[str, str]:
    """Return the name of the training loader and the reason for selecting it."""
    _check_loader_name(loader)
    if preprocess.vectors:
        return "resident", "features are always resident"
    if loader == "resident":
        if preprocess.augment:
            raise UserError("loader=resident does not support augment=true; use another loader, or augment=false")
        return loader, "set explicitly"
    if loader == "auto" and not preprocess.augment and preprocess.size <= SMALL_IMAGE_SIZE:
        # Any other Dataset may hold random transforms, which one reading would freeze.
        is_deterministic = all(
            not domain.is_torch_dataset or type(domain.images) is TensorDataset for domain in domains
        )
        if is_deterministic and sum(map(len, domains)) * _get_sample_bytes(domains, preprocess) <= MAX_RESIDENT_BYTES:
            return "resident", "the images are small"
    return _select_streaming_loader(loader, domains, preprocess, device)


def _select_streaming_loader(
    loader: str, domains: tuple[DomainDataset, ...], preprocess: Preprocess, device: torch.device
) -> tuple[str, str]:
    has_torch_dataset = any(domain.is_torch_dataset for domain in domains)
    if loader == "dali" and has_torch_dataset:
        raise UserError("loader=dali reads files and arrays, not a Dataset; use --loader torch")
    if loader == "dali" and preprocess.channels != 3:
        raise UserError(
            f"loader=dali outputs RGB images, but the model has channels={preprocess.channels}; use --loader torch"
        )
    if loader == "dali" and not has_dali():
        raise UserError("DALI is not installed; install fastda's [dali] extra, or use --loader torch")
    if loader == "dali" and (dali_error := _get_dali_error(device)):
        raise UserError(f"DALI cannot run here: {dali_error}; use --loader torch")
    if loader != "auto":
        return loader, "set explicitly"
    if has_torch_dataset:
        return "torch", "a Dataset is reloaded for each batch"
    if device.type != "cuda":
        return "torch", "there is no GPU to decode on"
    if not has_dali():
        return "torch", "DALI is not installed; the [dali] extra decodes on the GPU"
    if preprocess.channels != 3:
        return "torch", "DALI outputs only RGB images"
    if dali_error := _get_dali_error(device):
        _warn_once(f"DALI cannot run here ({dali_error}), so images are decoded on the CPU, more slowly")
        return "torch", "DALI cannot run here"
    return "dali", "the images are large, many or augmented"
