"""All private PyTorch APIs that fastda uses, each with a slower fallback for builds that lack it."""

import pkgutil
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


def _resolve_name(name: str, fallback: Any) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return fallback


def _make_foreach(operation: Callable[..., Tensor]) -> Callable[..., list[Tensor]]:
    def apply_foreach(*lists: Sequence[Tensor]) -> list[Tensor]:
        return [operation(*tensors) for tensors in zip(*lists, strict=True)]

    return apply_foreach


def _update_scale(scale: Tensor, tracker: Tensor, overflow: Tensor, grow: float, shrink: float, interval: int) -> None:
    tracker.add_(1).mul_(overflow == 0)
    should_grow = tracker == interval
    new_scale = scale * torch.where(overflow != 0, shrink, torch.where(should_grow, grow, 1.0))
    torch.where(new_scale.isfinite(), new_scale, scale, out=scale)
    tracker.mul_(~should_grow)


# The fallbacks of these queries return the value that selects the generic PyTorch path.
in_functorch = _resolve_name("torch:_C._are_functorch_transforms_active", lambda: True)
in_dispatch_mode = _resolve_name("torch:_C._len_torch_dispatch_stack", lambda: True)
in_jit_trace = _resolve_name("torch:_C._is_tracing", _resolve_name("torch:jit.is_tracing", lambda: False))
onednn_has_bf16 = _resolve_name("torch:ops.mkldnn._is_mkldnn_bf16_supported", lambda: False)  # absent on macOS
onednn_linear = _resolve_name("torch:ops.mkldnn._linear_pointwise", None)  # Inductor also uses these four
onednn_pack = _resolve_name("torch:ops.mkldnn._reorder_linear_weight", None)
onednn_int8_linear = _resolve_name("torch:ops.onednn.qlinear_pointwise.default", None)
onednn_int8_pack = _resolve_name("torch:ops.onednn.qlinear_prepack", None)
DispatchMode = _resolve_name("torch.utils._python_dispatch:TorchDispatchMode", object)  # required for CUDA graphs

nll_loss = _resolve_name("torch:_C._nn.nll_loss", torch.ops.aten.nll_loss)
cross_entropy_loss = _resolve_name("torch:_C._nn.cross_entropy_loss", torch.ops.aten.cross_entropy_loss)
update_scale_ = _resolve_name("torch:_amp_update_scale_", _update_scale)

foreach_add = _resolve_name("torch:_foreach_add", _make_foreach(torch.add))
foreach_copy_ = _resolve_name("torch:_foreach_copy_", _make_foreach(Tensor.copy_))
foreach_div_ = _resolve_name("torch:_foreach_div_", lambda tensors, divisor: [x.div_(divisor) for x in tensors])
foreach_zero_ = _resolve_name("torch:_foreach_zero_", _make_foreach(Tensor.zero_))
