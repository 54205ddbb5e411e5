"""Runs an encoder with the fastest implementation that the device supports."""

import copy
import functools
import itertools
import logging
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastda.encoders import linears, transformer
from fastda.encoders.member import Member
from fastda.encoders.model import Encoder
from fastda.engine.precision import choose_dtype
from fastda.errors import get_first_line

log = logging.getLogger("fastda")
_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16, "int8": torch.float32}
_TOLERANCE = 0.1  # maximum L2 distance between the optimised and the reference unit-norm features
_MAX_THREADS = 16  # more threads would contend for the GIL
_REFERENCE_PIXELS = 224 * 224  # the image area for which the micro-batch sizes were tuned
_RUNNERS: "weakref.WeakKeyDictionary[Encoder, tuple[object, dict[str, Runner]]]" = weakref.WeakKeyDictionary()
MemberFunction = Callable[[Tensor], Tensor]  # maps N images to at least N rows of features


def get_precision(device: torch.device | str) -> str:
    """Return the name of the fastest dtype on `device`. `resolve_precision` gives that of one member."""
    dtype = choose_dtype(True, device := torch.device(device))[0]
    if device.type == "cpu" and dtype == torch.float32 and linears.supports_int8():
        return "int8"
    return next(name for name in _DTYPES if _DTYPES[name] == dtype)


def resolve_precision(member: Member, precision: str) -> str:
    """Return `precision`, or "fp32" in place of "int8" if the definition of `member` does not allow that."""
    return "fp32" if precision == "int8" and "first_int8_block" not in member.definition else precision


def get_runner(encoder: Encoder, device: torch.device | str, precision: str | None = None) -> "Runner":
    """Return a cached callable that matches `encoder` up to rounding and outputs fp32 features on `device`.

    `precision` defaults to `get_precision(device)`.
    """
    state, precision = (torch.device(device), encoder.digest), precision or get_precision(device)
    if encoder not in _RUNNERS or _RUNNERS[encoder][0] != state:
        _RUNNERS[encoder] = state, {}
    if precision not in (runners := _RUNNERS[encoder][1]):
        runners[precision] = Runner(encoder, state[0], precision)
    return runners[precision]


class Runner:
    """Encodes micro-batches such that an image's features do not depend on the rest of the batch.

    On a CPU each thread runs one member on one micro-batch at a time, which keeps activations in its core's cache.
    """

    def __init__(self, encoder: Encoder, device: torch.device, precision: str) -> None:
        members = encoder.get_members()
        self.device, self.member_sizes = device, [member.size for member in members]
        base_size = 4 if device.type == "cpu" else 64
        self.micro_batch_size = min(max(base_size * _REFERENCE_PIXELS // encoder.preprocess.pixels, 1), 8 * base_size)
        test_image = _create_test_image(encoder.preprocess.height, encoder.preprocess.width)

        def optimize(member: Member) -> MemberFunction:
            member_precision = resolve_precision(member, precision)
            return _optimize_and_verify(member, device, member_precision, self.micro_batch_size, test_image)

        self.members = list(self._map_in_threads(optimize, members))

    @property
    def size(self) -> int:
        return sum(self.member_sizes)

    @property
    def thread_count(self) -> int:
        return min(torch.get_num_threads(), _MAX_THREADS) if self.device.type == "cpu" else 1

    @property
    def batch_size(self) -> int:
        """The batch size that saturates the device."""
        return self.micro_batch_size * (4 * self.thread_count if self.device.type == "cpu" else 1)

    def __call__(self, images: Tensor) -> Tensor:
        return self._gather_features(self._submit_batch(images))

    def select_members(self, indices: Sequence[int]) -> "Runner":
        """Return a runner that computes only the features of the members at `indices`."""
        runner = copy.copy(self)
        runner.members = [self.members[index] for index in indices]
        runner.member_sizes = [self.member_sizes[index] for index in indices]
        return runner

    def each(self, batches: Iterable[Tensor]) -> Iterator[Tensor]:
        """Yield the features of each batch, submitting one batch ahead to keep all threads busy."""
        pending = None
        for submitted in map(self._submit_batch, batches):
            if pending is not None:
                yield self._gather_features(pending)
            pending = submitted
        if pending is not None:
            yield self._gather_features(pending)

    def _map_in_threads(self, function: Callable[[Any], Any], items: Iterable[Any]) -> Iterator[Any]:
        if self.thread_count == 1:
            return iter([function(item) for item in items])
        return _get_thread_pool(self.thread_count, torch.get_num_threads(), os.getpid()).map(function, items)

    def _submit_batch(self, images: Tensor) -> Iterator[Tensor]:
        micro_batches = images.to(self.device, torch.float32).split(self.micro_batch_size) if len(images) else ()
        return self._map_in_threads(_encode_micro_batch, itertools.product(micro_batches, self.members))

    def _gather_features(self, results: Iterator[Tensor]) -> Tensor:
        rows = [torch.cat(columns, 1) for columns in itertools.batched(results, len(self.members))]
        return torch.cat([torch.empty(0, self.size, device=self.device), *rows])


@torch.no_grad()
def _encode_micro_batch(task: tuple[Tensor, MemberFunction]) -> Tensor:
    images, member = task
    return member(images.contiguous(memory_format=torch.channels_last))[: len(images)]


@functools.cache
def _get_thread_pool(thread_count: int, core_count: int, process_id: int) -> ThreadPoolExecutor:
    """Return a pool that divides `core_count` among its threads. `process_id` keys the cache, as forks lose threads."""
    pool, barrier = ThreadPoolExecutor(thread_count, "fastda-encoder"), threading.Barrier(thread_count)

    def initialize_thread(_: int) -> None:
        torch.get_num_threads()  # triggers PyTorch's lazy thread setup, which would override the next line
        torch.set_num_threads(core_count // thread_count)
        barrier.wait(60)  # ensures one call per thread

    try:
        list(pool.map(initialize_thread, range(thread_count)))
    finally:
        torch.set_num_threads(core_count)  # the last value set is the default for new threads
    return pool


@torch.no_grad()
def _optimize_and_verify(
    member: Member, device: torch.device, precision: str, batch_size: int, test_image: Tensor
) -> MemberFunction:
    """Return the optimised `member` if it matches the reference on `test_image`, and otherwise the fp32 reference."""
    reference = _copy_sharing_storage(member).to(device)
    test_image = test_image.to(device).contiguous(memory_format=torch.channels_last)
    expected = reference(test_image)
    try:
        optimized = _optimize_member(reference, device, precision, batch_size)
        if (distance := float((optimized(test_image)[:1] - expected).norm())) <= _TOLERANCE:
            return optimized
        reason = f"its features differ by {distance:.2g}"
    except (RuntimeError, TypeError) as error:  # an unsupported dtype, or a changed operator
        reason = f"it fails ({get_first_line(error)})"
    log.warning(f"{member.name} falls back from its optimised {precision} implementation to fp32: {reason}")
    return lambda images: reference(_pad_images(images, batch_size))


def _optimize_member(reference: Member, device: torch.device, precision: str, batch_size: int) -> MemberFunction:
    member, dtype = _copy_sharing_storage(reference), _DTYPES[precision]
    if device.type == "cpu" and transformer.is_standard_vit(member.network):
        first_int8_block = member.definition["first_int8_block"] if precision == "int8" else None
        transformer.optimize_layers(member.network, dtype, batch_size, first_int8_block)
        return member if precision == "int8" else lambda images: member(_pad_images(images, batch_size))
    for layer in member.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):  # otherwise autocast converts the weights in every call
            layer.to(dtype, memory_format=torch.channels_last)  # type: ignore[call-overload]
        elif isinstance(weight := getattr(layer, "in_proj_weight", None), Tensor):  # open_clip's attention
            weight.data = weight.to(dtype)

    def run_autocast(images: Tensor) -> Tensor:
        images = _pad_images(images, batch_size)
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            features = member(images)
        if dtype == torch.float16:  # an outlier image can overflow fp16
            is_finite = features.isfinite().all(1, keepdim=True)
            return features if is_finite.all() else features.where(is_finite, reference(images))
        return features

    return run_autocast


def _pad_images(images: Tensor, batch_size: int) -> Tensor:
    return transformer.pad_batch(images, batch_size).contiguous(memory_format=torch.channels_last)


def _copy_sharing_storage(member: Member) -> Member:
    """Copy the modules and parameter objects of `member` without copying the tensor storage."""
    memo: dict[int, Any] = {id(p): nn.Parameter(p.data, requires_grad=False) for p in member.parameters()}
    return copy.deepcopy(member, memo)


def _create_test_image(height: int, width: int) -> Tensor:
    """Return multi-scale noise [1,3,height,width] that approximates a photo's spectrum."""
    generator = torch.Generator().manual_seed(0)
    layers = (torch.randn(1, 3, size, size, generator=generator) / size**0.25 for size in (2, 4, 8, 16, 32, 64))
    return torch.stack([F.interpolate(layer, (height, width), mode="bilinear") for layer in layers]).sum(0)
