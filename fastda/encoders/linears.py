"""Frozen CPU linear layers with weights prepacked for oneDNN: in floating point, and in int8."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastda.kernels import private

_BATCH_SIZE_HINT = 1024  # the packed layout is tuned for this many rows, and supports any number
_INT8_MAX, _ZERO_POINT = 127, 128
_ROUNDING_OFFSET = 2.0**23  # in an fp32 sum with this value, the low mantissa bits are the rounded integer


class Affine(NamedTuple):
    weight: Tensor  # [output_size, input_size]
    bias: Tensor


class Linear(nn.Module):
    def __init__(self, affine: Affine, dtype: torch.dtype, gelu: bool = False) -> None:
        super().__init__()
        self.weight, self.bias, self.gelu = affine.weight.to(dtype), affine.bias.to(dtype), gelu
        self.fused = None
        if dtype == torch.bfloat16 and private.onednn_has_bf16() and private.onednn_pack and private.onednn_linear:
            self.weight, self.fused = (
                private.onednn_pack(self.weight.contiguous(), _BATCH_SIZE_HINT),
                private.onednn_linear,
            )

    def forward(self, x: Tensor) -> Tensor:
        if self.fused:
            return self.fused(x, self.weight, self.bias, *(("gelu", [], "none") if self.gelu else ("none", [], "")))
        x = F.linear(x, self.weight, self.bias)
        return F.gelu(x) if self.gelu else x


class Int8Linear(nn.Module):
    """An fp32 layer whose product is in int8, with a scale for each input row and for each output channel.

    The product is exact, so a row's output does not depend on the other rows. The input size must be even.
    """

    def __init__(self, affine: Affine, gelu: bool = False) -> None:
        super().__init__()
        weight, self.bias, self.gelu = affine.weight, affine.bias, gelu
        # AVX2 adds the products of adjacent inputs in int16, which saturates unless their weights sum to at most 128.
        pair_sums = weight[:, ::2] + weight[:, 1::2]
        scales = torch.maximum(_compute_scales(weight), _compute_scales(pair_sums))
        self.weight = private.onednn_int8_pack(weight.div(scales).round_().to(torch.int8), None)
        self.scales, self.zero_points = scales.flatten(), torch.zeros(len(weight), dtype=torch.int64)

    def forward(self, x: Tensor) -> Tensor:
        scales = _compute_scales(x)
        rounded = x.mul(scales.reciprocal()).add_(_ROUNDING_OFFSET + _ZERO_POINT)
        integers = rounded.view(torch.int32).to(torch.uint8)  # 6 times as fast as a conversion from fp32
        weights = self.weight, self.scales, self.zero_points
        y = private.onednn_int8_linear(integers, 1.0, _ZERO_POINT, *weights, None, 1.0, 0, x.dtype, "none", [], "")
        torch.addcmul(self.bias, y, scales, out=y)
        return F.gelu(y) if self.gelu else y


def supports_int8() -> bool:
    """Return whether `Int8Linear` has a vectorised kernel on this CPU."""
    is_x86 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    return bool(is_x86 and private.onednn_int8_pack and private.onednn_int8_linear)


def _compute_scales(x: Tensor) -> Tensor:
    """Return the positive scale [..., 1] that maps each row of `x` into the range of int8."""
    magnitudes = torch.maximum(x.amax(-1, keepdim=True), x.amin(-1, keepdim=True).neg_())
    return magnitudes.div_(_INT8_MAX).clamp_min_(torch.finfo(x.dtype).tiny)
