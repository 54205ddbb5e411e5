"""CUDA graphs, and the streams that they are captured on."""

import functools
import gc
from collections.abc import Callable, Hashable

import torch


@functools.cache
def get_stream(device: int, role: Hashable) -> torch.cuda.Stream:
    """Return this process's stream for `role`.

    `torch.cuda.Stream()` allocates round-robin from a pool of 32, so repeated calls would give two roles one stream.
    They would then neither overlap nor have separate cuBLAS workspaces.
    """
    return torch.cuda.Stream(device)


def capture_graph(function: Callable[[], object], stream: torch.cuda.Stream, repeats: int = 1) -> torch.cuda.CUDAGraph:
    """Capture `function`, which has already run on `stream`."""
    graph, gc_enabled = torch.cuda.CUDAGraph(), gc.isenabled()
    gc.disable()  # collecting an old graph, a Triton kernel or a DALI batch makes CUDA calls that abort a capture
    try:
        # Data loader threads call CUDA concurrently, which the default error mode would forbid.
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            for _ in range(repeats):
                function()
    finally:
        if gc_enabled:
            gc.enable()
    return graph
