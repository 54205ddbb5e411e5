"""Autotunes a convolution layer: validates each Triton tiling, times it against the library, and caches the result."""

from __future__ import annotations

import contextlib
import functools
import itertools
import json
import logging
import os
import tempfile
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from fastda.kernels.backend import KernelError
from fastda.kernels.conv import library as conv_library
from fastda.kernels.conv.kernel import ConvTiles, convolve, list_tilings
from fastda.kernels.graphs import capture_graph, get_stream
from fastda.kernels.layers import allocate_dense, view_groups
from fastda.kernels.norm.forward import compute_partial_moments
from fastda.storage.cache import get_cache_path
from fastda.version import __version__

Timer = Callable[[Callable[[], object]], float]
_TOLERANCE = 0.02  # relative to the largest output: a few bf16 rounding errors, far below the error of a wrong tap


class Layer(NamedTuple):
    shape: tuple[int, ...]  # of the kernel's input
    weight_shape: tuple[int, ...]
    groups: int
    flip: bool  # true for the input gradient
    dtype: torch.dtype

    def list_tilings(self) -> list[ConvTiles]:
        return list_tilings(self.shape[1], self.weight_shape[1 if self.flip else 0], self.dtype)


def measure_replay_ms(function: Callable[[], object]) -> float:
    """Milliseconds for ten calls in a CUDA graph, which excludes launch overhead as the training step does."""
    stream = get_stream(torch.cuda.current_device(), "timing")
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        function()  # compiles, and lets cuDNN select an algorithm
        graph = capture_graph(function, stream, repeats=10)
        events = [torch.cuda.Event(enable_timing=True) for _ in range(10)]
        for event in events:
            graph.replay()
            event.record()
    stream.synchronize()
    return min(a.elapsed_time(b) for a, b in itertools.pairwise(events))


def describe_device(device: torch.device) -> str:
    """Return the cache key for everything but the layer: the GPU and the library versions."""
    import triton

    versions = f"fastda {__version__}, torch {torch.__version__}, triton {triton.__version__}"
    precision = torch.backends.cudnn.conv.fp32_precision  # type: ignore[attr-defined]
    return f"{torch.cuda.get_device_name(device)}, {versions}, cudnn {torch.backends.cudnn.version()} {precision}"


def _run_library(x: Tensor, weight: Tensor, layer: Layer) -> Tensor:
    """Run the library operations that the Triton kernel replaces."""
    if layer.flip:
        return conv_library.compute_input_grad(x, weight)
    out = conv_library.forward(x, weight)
    compute_partial_moments(out, layer.groups)
    return out


def _matches_library(out: Tensor, moments: Tensor | None, expected: Tensor) -> bool:
    """A NaN counts as a mismatch."""
    errors = [(out - expected).abs().max() / expected.abs().max()]
    if moments is not None:
        count, mean, sum_squares = moments.unbind(2)
        values, pixels = view_groups(expected, len(moments)).float(), count.sum(1)
        mean_square = values.square().mean(1)
        errors += [((count * mean).sum(1) / pixels - values.mean(1)).abs().max() / mean_square.max().sqrt()]
        errors += [((sum_squares + count * mean**2).sum(1) / pixels - mean_square).abs().max() / mean_square.max()]
    return all(error <= _TOLERANCE for error in errors)


def autotune(layer: Layer, device: torch.device, timer: Timer) -> ConvTiles | None:
    """Return the fastest tiling, or None for the library. Uses random data, since the run's may not be finite."""
    generator = torch.Generator(device).manual_seed(0)  # does not advance the global generator
    like = torch.empty(0, dtype=layer.dtype, device=device)
    x = allocate_dense(layer.shape, like).normal_(1, 1, generator=generator)
    weight = allocate_dense(layer.weight_shape, like).normal_(0, (9 * layer.shape[1]) ** -0.5, generator=generator)
    expected = _run_library(x, weight, layer)
    times: dict[ConvTiles | None, float] = {None: timer(partial(_run_library, x, weight, layer))}
    for config in layer.list_tilings():
        function = partial(convolve, x, weight, layer.groups, layer.flip, config)
        try:
            matches = _matches_library(*function(), expected)
        except KernelError:
            _warn_tiling_skipped("does not compile")
            continue
        if matches:
            times[config] = timer(function)
        else:
            _warn_tiling_skipped("does not match cuDNN")
    return min(times, key=times.__getitem__)


@functools.cache
def _warn_tiling_skipped(reason: str) -> None:
    """Log each `reason` once, for all layers."""
    logging.getLogger("fastda").warning("A tiling of the Triton convolution %s on this GPU, and is not used.", reason)


class Autotuner:
    """The selected tilings for one device, cached in memory and in a per-user file."""

    def __init__(self, device: torch.device, description: str, timer: Timer = measure_replay_ms) -> None:
        self.device, self.description, self.timer = device, description, timer
        self.path = get_cache_path("conv.json")
        self.tilings: dict[Layer, ConvTiles | None] = {}

    def select_tiling(self, layer: Layer, allow_timing: bool) -> ConvTiles | None:
        """Without `allow_timing`, an uncached layer uses the library for this call only."""
        if layer not in self.tilings:
            key, names = (
                f"{self.description}, {layer}",
                {str(config): config for config in [None, *layer.list_tilings()]},
            )
            name = str(self._read_cache().get(key, "untimed"))
            if name not in names:
                if not allow_timing:
                    return None
                name = str(autotune(layer, self.device, self.timer))
                self._write_cache({**self._read_cache(), key: name})
            self.tilings[layer] = names[name]
        return self.tilings[layer]

    def _read_cache(self) -> dict[str, str]:
        try:
            return dict(json.loads(self.path.read_text()))
        except (OSError, TypeError, ValueError):  # an unreadable cache only repeats the timing
            return {}

    def _write_cache(self, choices: dict[str, str]) -> None:
        with contextlib.suppress(OSError):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile("w", dir=self.path.parent, delete=False) as file:
                json.dump(choices, file, indent=1)
            os.replace(file.name, self.path)
