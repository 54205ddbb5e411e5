"""Counts the launches of a loss, without a GPU."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from fastda.kernels.backend import record_launches

_NO_LAUNCH_OPERATORS = ("empty", "empty_like", "empty_strided", "new_empty", "_unsafe_view")


class _OperatorCounter(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += not func.is_view and func.overloadpacket.__name__ not in _NO_LAUNCH_OPERATORS
        return func(*args, **(kwargs or {}))


def count_launches(forward: Callable[[], Sequence[Tensor]], inputs: Sequence[Tensor]) -> tuple[int, int]:
    """Count Triton launches plus computing PyTorch operators, in `forward` and in its backward pass to `inputs`."""
    with record_launches() as launches:
        with _OperatorCounter() as operations:
            results = forward()
        forward_count = len(launches) + operations.count
        if inputs:
            upstream = [torch.ones_like(y) for y in results]
            with operations:
                torch.autograd.grad(results, inputs, upstream)
        return forward_count, len(launches) + operations.count - forward_count
