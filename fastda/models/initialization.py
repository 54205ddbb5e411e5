"""Skips the random initialisation of modules whose weights are about to be loaded."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_SAMPLERS = {Tensor.uniform_, Tensor.normal_, nn.init.uniform_, nn.init.normal_, nn.init.kaiming_uniform_}


class ZeroInitialization(TorchFunctionMode):
    """A context in which parameters are filled with zeros instead of random numbers, which is ten times as fast.

    Unlike the meta device, it leaves valid the buffers that a state_dict omits.
    """

    def __torch_function__(
        self, function: Callable[..., Any], _types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if function in _SAMPLERS and isinstance(tensor := args[0] if args else kwargs["tensor"], nn.Parameter):
            with torch.no_grad():
                return tensor.zero_()
        return function(*args, **kwargs)
