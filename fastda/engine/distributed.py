"""The distributed context of a run: a single process, or the ranks that torchrun started."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fastda.kernels import private

HOST_GROUP_TIMEOUT = timedelta(hours=6)  # covers a download or dataset scan on another rank


@dataclass(frozen=True)
class DistributedContext:
    """The rank of this process, and collective operations that are no-ops when `world_size` is 1."""

    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    host_group: Any = None  # Gloo group for Python objects, separate from the NCCL collectives in the graph

    @property
    def is_main_process(self) -> bool:
        return self.rank == 0

    def all_reduce_mean(self, tensors: Sequence[Tensor]) -> None:
        """Average `tensors` over all ranks, in place. On GPUs the collectives are captured in the graph."""
        if self.world_size > 1:
            for work in [dist.all_reduce(tensor, async_op=True) for tensor in tensors]:
                work.wait()
            private.foreach_div_(list(tensors), self.world_size)

    def all_gather[Value](self, value: Value) -> list[Value]:
        """Return the `value` of every rank, in rank order."""
        values = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value, self.host_group)
        return values

    @contextlib.contextmanager
    def local_main_process_first(self) -> Iterator[None]:
        """Run the block on local rank 0 before the other ranks, so that each node downloads a file only once."""
        if self.local_rank:
            self.all_gather(None)
        yield
        if not self.local_rank:
            self.all_gather(None)


SINGLE_PROCESS = DistributedContext()


def get_local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", 0))


@contextlib.contextmanager
def join_process_group(device: torch.device) -> Iterator[DistributedContext]:
    """Initialise the process group from torchrun's environment variables, unless the caller already has."""
    world_size = int(os.environ.get("WORLD_SIZE", 1))
    if world_size == 1:
        yield SINGLE_PROCESS
        return
    owns_group = not dist.is_initialized()
    if owns_group and device.type == "cuda":
        dist.init_process_group("nccl", device_id=device)
    elif owns_group:
        dist.init_process_group("gloo")
    host_group = dist.new_group(backend="gloo", timeout=HOST_GROUP_TIMEOUT)
    yield DistributedContext(dist.get_rank(), world_size, get_local_rank(), host_group)
    if owns_group:  # skipped after an exception: it could block on the other ranks, which torchrun terminates
        dist.destroy_process_group()
