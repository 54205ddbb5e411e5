"""The two networks of VADA and Co-DA."""

from typing import Literal

from torch import nn

from fastda.models.classifier import Classifier
from fastda.models.layers import Conv3x3, Input, Linear, Noise, Norm

WIDTHS = {"small": (64, 1), "large": (96, 2)}  # (channels in block 1, width multiplier of later blocks)
SLOPE = 0.1


def build_vada_net(name: str, width: int | None, class_count: int, instance_norm: bool) -> Classifier:
    stem_width = width or WIDTHS[name][0]
    body_width = stem_width * WIDTHS[name][1]
    stem = [Input(instance_norm), *_build_block(3, stem_width, "pool")]
    features = [*stem, Noise(0), *_build_block(stem_width, body_width, "pool"), Noise(1)]
    head = _build_block(body_width, body_width, "mean")
    head += [build_kaiming_linear(body_width, class_count, bias=False), Norm(class_count)]
    return Classifier(features, head, stem=len(stem))


def _build_block(in_size: int, width: int, tail: Literal["pool", "mean"]) -> list[nn.Module]:
    return [
        *(Conv3x3(in_size, width), Norm(width, SLOPE)),
        *(Conv3x3(width, width), Norm(width, SLOPE)),
        *(Conv3x3(width, width), Norm(width, SLOPE, tail)),
    ]


def build_kaiming_linear(in_size: int, out_size: int, bias: bool = True) -> Linear:
    layer = Linear(in_size, out_size, bias)
    nn.init.kaiming_normal_(layer.weight)
    if bias:
        nn.init.zeros_(layer.bias)
    return layer
