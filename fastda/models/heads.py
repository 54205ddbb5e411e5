"""Newly initialised layers on top of the features: a backbone's classifier, and the methods' discriminators."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastda.models.layers import Linear, Noise, Norm
from fastda.models.passes import get_current_pass

HEAD_DROPOUT_STREAM, ADVERSARY_DROPOUT_STREAM = 2, 3  # random stream ids
INIT_STD = 0.01  # standard deviation of the initial weights


def build_bottleneck(in_size: int, width: int) -> list[nn.Module]:
    """Return the final layers of g: linear, batch norm and ReLU. Empty if `width` is 0."""
    return [Linear(in_size, width, bias=False), Norm(width, slope=0, eps=1e-5)] if width else []


def build_classifier_head(in_size: int, width: int, class_count: int) -> list[nn.Module]:
    """Return two linear layers with ReLU and dropout between them, or one linear layer if `width` is 0."""
    hidden = [_build_linear(in_size, width), nn.ReLU(), Noise(HEAD_DROPOUT_STREAM, sigma=0)] if width else []
    return [*hidden, _build_linear(width or in_size, class_count)]


def _build_linear(in_size: int, out_size: int) -> Linear:
    layer = Linear(in_size, out_size)
    nn.init.normal_(layer.weight, std=INIT_STD)
    nn.init.zeros_(layer.bias)
    return layer


class JointDiscriminators(nn.Module):
    """`count` two-layer networks with 2K outputs, each layer of which is computed as one matrix product."""

    def __init__(self, count: int, in_size: int, width: int, class_count: int) -> None:
        super().__init__()
        self.hidden, self.dropout = _build_linear(in_size, count * width), Noise(ADVERSARY_DROPOUT_STREAM, sigma=0)
        self.weight = nn.Parameter(INIT_STD * torch.randn(count, 2 * class_count, width))
        self.bias = nn.Parameter(torch.zeros(count, 1, 2 * class_count))

    def forward(self, features: Tensor) -> Tensor:
        """Map `features` [N, D] to logits [count, N, 2K]. Only valid inside a training step."""
        context = get_current_pass()
        hidden = self.dropout(F.relu(self.hidden(features))).unflatten(1, (len(self.weight), -1)).transpose(0, 1)
        bias = context.read_weight(self.bias, low_precision=True)
        return torch.baddbmm(bias, hidden, context.read_weight(self.weight, low_precision=True).mT)


def build_domain_discriminator(in_size: int, width: int) -> nn.Module:
    """Map [N, D] to source-domain logits [N, 1]. It has no batch norm, which would remove each domain's mean."""
    first, second = (Noise(ADVERSARY_DROPOUT_STREAM + i, sigma=0) for i in range(2))
    return nn.Sequential(
        Linear(in_size, width), nn.ReLU(), first, Linear(width, width), nn.ReLU(), second, Linear(width, 1)
    )
