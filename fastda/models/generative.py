"""Small encoders and decoders for the generative methods (DSN, GTA). They are not part of the predictor.

Images are downsampled to squares of at most 32 pixels, so these networks cost little compared with a backbone.
"""

import torch.nn.functional as F
from torch import Tensor, nn

from fastda.models.adversaries import build_perceptron
from fastda.models.fast_net import Flatten
from fastda.models.foreign import Conv2d
from fastda.models.layers import Linear, Norm

MAX_IMAGE_SIZE = 32
UNITS_PER_CHANNEL = 16  # hidden units per unit of `width`, for feature vectors


def _get_image_size(image_shape: tuple[int, ...]) -> int:
    """Return the downsampled size: a multiple of 4, as required by two 2x2 poolings."""
    return min(max(min(image_shape) // 4 * 4, 4), MAX_IMAGE_SIZE)


def downsample_inputs(inputs: Tensor) -> Tensor:
    """Resize images [N, C, H, W] to the encoder's input size. Feature vectors are returned unchanged."""
    return inputs if inputs.dim() == 2 else F.adaptive_avg_pool2d(inputs, _get_image_size(inputs.shape[2:]))


def build_encoder(shape: tuple[int, ...], width: int, out_size: int) -> nn.Sequential:
    """Build a network from downsampled inputs of original `shape` to [N, out_size]."""
    if len(shape) == 1:
        return build_perceptron(shape[0], UNITS_PER_CHANNEL * width, out_size)
    return nn.Sequential(
        *(_build_conv(shape[0], width), Norm(width, 0.2, "pool")),
        *(_build_conv(width, 2 * width), Norm(2 * width, 0.2, "pool")),
        Flatten(),
        Linear(2 * width * (_get_image_size(shape[1:]) // 4) ** 2, out_size),
    )


def build_decoder(in_size: int, width: int, shape: tuple[int, ...]) -> nn.Sequential:
    """Build a network from [N, in_size] to downsampled inputs of original `shape`."""
    if len(shape) == 1:
        return build_perceptron(in_size, UNITS_PER_CHANNEL * width, shape[0])
    size = _get_image_size(shape[1:]) // 4
    return nn.Sequential(
        *(Linear(in_size, 2 * width * size**2, bias=False), _Unflatten(size), Norm(2 * width, 0)),
        *(nn.Upsample(scale_factor=2), _build_conv(2 * width, width), Norm(width, 0)),
        *(nn.Upsample(scale_factor=2), _build_conv(width, shape[0], bias=True)),
    )


def _build_conv(in_size: int, out_size: int, bias: bool = False) -> Conv2d:
    return Conv2d(in_size, out_size, 3, padding=1, bias=bias)


class _Unflatten(nn.Module):
    """The inverse of `flat`, for square feature maps."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size

    def forward(self, x: Tensor) -> Tensor:
        return x.view(len(x), self.size, self.size, -1).movedim(-1, 1)
