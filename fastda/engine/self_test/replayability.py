"""Detects steps that a CUDA graph would replay incorrectly, because a replay reuses the captured host arguments."""

from collections.abc import Callable
from itertools import zip_longest
from numbers import Number
from typing import Any

import torch
from torch import Tensor, nn

from fastda.engine.host_state import HostState
from fastda.kernels.private import DispatchMode


class _OperatorRecorder(DispatchMode):
    """Records each dispatched operator with its host-side arguments."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device
        self.calls: list[tuple[str, str]] = []
        self.input_ids: set[int] = set()  # the `id` of each input tensor
        self.uses_other_device_rng = False

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # otherwise the first operator imports Dynamo, which takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        is_literal = name == "lift_fresh"  # dispatched by torch.tensor
        self.calls.append((name, repr(self._describe_argument([args, list((kwargs or {}).values())], is_literal))))
        result = func(*args, **(kwargs or {}))
        if torch.Tag.nondeterministic_seeded in func.tags and isinstance(result, Tensor):
            self.uses_other_device_rng |= result.device != self.device
        return result

    def _describe_argument(self, value: Any, is_literal: bool) -> Any:
        if isinstance(value, list | tuple):
            return [self._describe_argument(item, is_literal) for item in value]
        if isinstance(value, Tensor):
            self.input_ids.add(id(value))
            from_host = value.is_cpu and (is_literal or self.device.type != "cpu")
            return value.item() if from_host and value.numel() == 1 else value.shape
        return value if isinstance(value, Number | str) else None


def find_replay_hazard(step: Callable[[], None], method: nn.Module, device: torch.device) -> str | None:
    """Run `step` twice and return the reason why it cannot be replayed, or None.

    `step` must already have run once, so that lazy initialisation is complete.
    """
    if DispatchMode is object:
        return "this PyTorch build has no TorchDispatchMode to record the step's operators"
    snapshot = HostState(method)
    with _OperatorRecorder(device) as first:
        step()
    if source := snapshot.find_advanced_generator() or ("PyTorch's CPU RNG" if first.uses_other_device_rng else None):
        return f"the step samples from {source}, which a graph replay would not advance"
    if name := snapshot.find_changed_value(first.input_ids):
        return f"the step modifies {name}, which a graph replay would not update"
    with _OperatorRecorder(device) as second:
        step()
    for first_call, second_call in zip_longest(first.calls, second.calls):
        if first_call != second_call:
            operator = (first_call or second_call)[0]
            return f"a host argument of `{operator}` changes between steps, but is constant in a graph"
    return None
