"""A low-cost network for small images, which pools after its first convolution and then after every second one."""

from torch import Tensor, nn

from fastda.kernels.pool import max_pool
from fastda.models.classifier import Classifier, flat
from fastda.models.layers import Conv3x3, ConvOutput, Input, Linear, Norm, StandardInput
from fastda.models.vada_net import SLOPE

NAME, WIDTH = "fast", 32


def build_fast_net(
    width: int | None, image_shape: tuple[int, int], class_count: int, instance_norm: bool
) -> Classifier:
    """Build the classifier. g ends in a linear layer, not a global mean, so its features retain spatial position."""
    w, position_count = width or WIDTH, (image_shape[0] // 8) * (image_shape[1] // 8)
    features = [
        StandardInput() if instance_norm else Input(instance_norm=False),
        *(Conv3x3(3, w), Pool(), Norm(w, SLOPE)),
        *(Conv3x3(w, w), Norm(w, SLOPE)),
        *(Conv3x3(w, 2 * w), Pool(), Norm(2 * w, SLOPE)),
        *(Conv3x3(2 * w, 2 * w), Norm(2 * w, SLOPE)),
        *(Conv3x3(2 * w, 4 * w), Pool(), Norm(4 * w, SLOPE)),
        *(Flatten(), Linear(4 * w * position_count, 4 * w, bias=False), Norm(4 * w, SLOPE)),
    ]
    return Classifier(features, [Linear(4 * w, class_count)])


class Pool(nn.Module):
    """2x2 max-pool. It precedes the `Norm`, which then processes a quarter of the values."""

    def forward(self, x: Tensor | ConvOutput) -> Tensor:
        return max_pool(x.output if isinstance(x, ConvOutput) else x)


class Flatten(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return flat(x)
