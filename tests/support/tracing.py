"""Traces a step on fake tensors, to count its launches and memory traffic without a GPU."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fastda.engine.step import Engine
from fastda.kernels.backend import Launch, record_launches

_NO_LAUNCH_PREFIXES = ("empty", "new_empty", "_unsafe_view", "device", "_record_function", "promote_types", "sym_")


class Call(NamedTuple):
    name: str
    arguments: tuple[Any, ...]  # tensors as (shape, dtype)
    launches: int
    bytes: int


class Trace(TorchDispatchMode):
    def __init__(self, launches: list[Launch]) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self.peak_bytes = 0  # peak total size of the live tensors that the step allocated
        self._launches = launches
        self._live_storages: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.flush_kernel_launches()
        result = func(*args, **(kwargs or {}))
        name, inputs = func.overloadpacket.__name__, tree_leaves((args, kwargs))
        input_storages = {id(t.untyped_storage()) for t in inputs if isinstance(t, Tensor)}
        allocated = [
            t for t in tree_leaves(result) if isinstance(t, Tensor) and id(t.untyped_storage()) not in input_storages
        ]
        if allocated:
            self._live_storages.update({t.untyped_storage(): t.untyped_storage().nbytes() for t in allocated})
            self.peak_bytes = max(self.peak_bytes, sum(self._live_storages.values()))
        # `lift_fresh` is tagged as a view, but is the host-to-device copy of `torch.tensor`.
        is_view = (func.is_view and name != "lift_fresh") or torch.Tag.inplace_view in func.tags
        if not is_view and not name.startswith(_NO_LAUNCH_PREFIXES):
            operands, launches = inputs + tree_leaves(result), 1
            if name == "convolution_backward":  # each gradient reads the output's gradient and the other operand
                grad, x, weight = args[:3]
                launches = sum(args[-1])
                operands = [grad, x, weight] * sum(args[-1][:2]) + [grad] * args[-1][2]
            self._record_call(name, inputs, launches, operands)
        return result

    def flush_kernel_launches(self) -> None:
        for kernel, grid, args, options in self._launches:
            values = tree_leaves((args, options))
            self._record_call(
                kernel.__name__, [grid, *values], 1, list({id(value): value for value in values}.values())
            )
        self._launches.clear()

    def _record_call(self, name: str, arguments: list[Any], launches: int, operands: list[Any]) -> None:
        signature = tuple((tuple(a.shape), a.dtype) if isinstance(a, Tensor) else a for a in arguments)
        self.calls.append(
            Call(name, signature, launches, sum(_count_bytes(t) for t in operands if isinstance(t, Tensor)))
        )

    @property
    def launches(self) -> int:
        return sum(call.launches for call in self.calls)

    @property
    def bytes(self) -> int:
        return sum(call.bytes for call in self.calls)


def _count_bytes(tensor: Tensor) -> int:
    distinct = [size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride]
    return torch.Size(distinct).numel() * tensor.element_size()


@contextlib.contextmanager
def open_tracer() -> Iterator[Callable[[Callable[[], None]], Trace]]:
    """Yield a function that traces a step. Reading a tensor value, or a data-dependent shape, raises an error."""
    with FakeTensorMode(allow_non_fake_inputs=True), record_launches() as launches:

        def trace(step: Callable[[], None]) -> Trace:
            launches.clear()
            with Trace(launches) as traced:
                step()
                traced.flush_kernel_launches()
            return traced

        yield trace


def trace_second_step(step: Callable[[], None]) -> Trace:
    with open_tracer() as trace:
        step()  # the first step also initialises constants and optimiser state
        return trace(step)


def assert_capturable(engine: Engine) -> None:
    """In each phase of a 100-step run, a step reads no tensor value and issues the same calls as the next step."""
    with open_tracer() as trace:
        for start in (0, 50) if len(engine.method.phases()) > 1 else (0,):
            engine.step_count = start
            engine.step()
            first = trace(engine.compute_step)
            engine.step()
            second = trace(engine.compute_step)
            assert first.calls == second.calls
            assert any(call.name.endswith("_kernel") for call in first.calls)
            assert all(call.name != "lift_fresh" for call in first.calls), "a tensor is copied from the host"
