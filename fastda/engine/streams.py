"""Implementations of `Runner.map`: a sequential loop, or one CUDA stream per item."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from fastda.kernels.graphs import get_stream


class SequentialMapper:
    def map[Item, Output](
        self, work: Callable[[Item], Output], items: Sequence[Item], *, aside: bool = False
    ) -> list[Output]:
        return [work(item) for item in items]

    def join(self) -> None:
        """Make the current stream wait for all mapped work, including its backward pass."""

    def end_step(self) -> None:
        """Join all streams and release the tensors that were kept alive for them."""


class StreamMapper(SequentialMapper):
    """Runs each item on a separate stream. Autograd runs a backward operator on the stream of its forward operator.

    Work mapped with `aside=True` uses separate streams that are not awaited until `join`, so the backward pass of
    the clean batch overlaps with the VAT passes.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.forked: dict[tuple[bool, int], torch.cuda.Stream] = {}
        # The caching allocator reuses freed memory on the allocating stream while another stream may still read it.
        # Such tensors are items, results or captured by `work`, so these are referenced until the streams join.
        self.keep_alive: list[Any] = []

    def map[Item, Output](
        self, work: Callable[[Item], Output], items: Sequence[Item], *, aside: bool = False
    ) -> list[Output]:
        if len(items) == 1 and not aside:
            return super().map(work, items)
        main_stream = torch.cuda.current_stream(self.device)
        results, streams = [], []
        for i, item in enumerate(items):
            stream = self.forked[aside, i] = get_stream(self.device.index, (aside, i))
            stream.wait_stream(main_stream)
            with torch.cuda.stream(stream):
                results.append(work(item))
            streams.append(stream)
        if not aside:
            for stream in streams:
                main_stream.wait_stream(stream)
        self.keep_alive.append((work, list(items), list(results)))
        return results

    def join(self) -> None:
        # Only streams forked in this step: waiting for a stream outside the capture would invalidate the capture.
        for stream in self.forked.values():
            torch.cuda.current_stream(self.device).wait_stream(stream)

    def end_step(self) -> None:
        self.join()
        self.forked.clear()
        self.keep_alive.clear()
