"""Captures a step as one CUDA graph."""

import itertools
import warnings
import weakref
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fastda.errors import get_first_line
from fastda.kernels.graphs import capture_graph, get_stream

# Destroying a graph frees the cuBLAS workspace of its capture stream, so each live graph needs a separate stream.
_live_graphs: weakref.WeakValueDictionary[int, torch.cuda.CUDAGraph] = weakref.WeakValueDictionary()


class CaptureError(RuntimeError):
    """The step performs an operation that CUDA graph capture does not support."""


def capture_step(step: Callable[[], None], state: Sequence[Tensor]) -> Callable[[], None]:
    """Warm up `step`, capture it, and return the graph's replay function.

    Args:
        step: The work to capture.
        state: All tensors that `step` mutates. They are restored after the warm-up.

    Raises:
        CaptureError: `step` synchronises with the host, or its capture fails.
    """
    saved = [tensor.to("cpu", copy=True) for tensor in state]
    slot = next(i for i in itertools.count() if i not in _live_graphs)
    stream = get_stream(torch.cuda.current_device(), slot)
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()  # compiles kernels, autotunes convolutions, and initialises workspaces and communicators
        try:
            _run_without_sync(step)  # unlike a failed capture, leaves the CUDA context usable
            graph = _live_graphs[slot] = capture_graph(step, stream)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise CaptureError(
                f"the step cannot be captured ({get_first_line(error)}); the usual cause is a module that "
                "reads a tensor's value (.item(), an `if` on it, a mask as index) or creates a CPU tensor"
            ) from error
    torch.cuda.synchronize()
    for tensor, value in zip(state, saved, strict=True):
        tensor.copy_(value)
    return graph.replay


def _run_without_sync(step: Callable[[], None]) -> None:
    previous_mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # PyTorch warns that sync debug mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        step()
    finally:
        torch.cuda.set_sync_debug_mode(previous_mode)
