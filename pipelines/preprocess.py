"""The specification of a network's input, and the cropping and resizing that produce it."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from fastda.errors import UserError, create_unknown_name_error
from fastda.pipelines.datasets.values import ValueRange

FILTERS = {"bilinear": Image.Resampling.BILINEAR, "bicubic": Image.Resampling.BICUBIC}
CROP_MODES = ("center", "square", "squash", "border")
_CROP_ATTEMPTS = 10
UNIFORMS_PER_CROP = 3 + 2 * _CROP_ATTEMPTS  # uniform random numbers consumed by one random crop


class Crop(NamedTuple):
    left: int
    top: int
    right: int
    bottom: int
    flip: bool = False


@dataclasses.dataclass(frozen=True)
class Preprocess:
    """Input preprocessing. It is resolved before training, stored in the checkpoint and reused for inference.

    With no `crop_fraction` the whole image is resized to the network's shape. Otherwise a central crop is,
    whose height and width are that fraction of a region that `crop_mode` selects:

    - "center": the largest part of the network's shape, widened until at most a third of the long side is lost
    - "square": the largest square, however much is lost (runs of format 1)
    - "squash": the whole image
    - "border": the image, padded with the mean colour to the network's shape

    With `augment`, training takes a random resized crop and a flip instead.
    """

    shape: Any  # (C, H, W), or (D,) for features. An int S means (3, S, S).
    mean: tuple[float, ...] = (0.5, 0.5, 0.5)  # per channel, on a scale from 0 to 1
    std: tuple[float, ...] = (0.5, 0.5, 0.5)
    crop_fraction: float | None = None
    interpolation: str = "bilinear"
    augment: bool = False
    by_dataset: bool = False  # the target was a PyTorch Dataset with its own, unknown normalisation
    crop_mode: str = "center"
    value_range: ValueRange | None = None  # raw values of black and white, for images that are not standard 8-bit
    source_range: ValueRange | None = None  # likewise for the source, whose bit depth may differ
    upper_byte: bool = False  # truncate 16-bit files to their high byte (checkpoint format 1)
    grey: bool | None = None  # whether the target's images are greyscale; None if unknown
    reducing_gap: float | None = None  # a JPEG is decoded at 1/2, 1/4 or 1/8 size if it stays this many times `size`

    def __post_init__(self) -> None:
        shape = (3, self.shape, self.shape) if isinstance(self.shape, int) else tuple(self.shape)
        object.__setattr__(self, "shape", shape)
        for name in ("mean", "std", "value_range", "source_range"):  # JSON deserialises tuples as lists
            if (field_values := getattr(self, name)) is not None:
                object.__setattr__(self, name, tuple(map(float, field_values)))
        if self.interpolation not in FILTERS:
            raise create_unknown_name_error("interpolation", self.interpolation, FILTERS)
        if self.crop_mode not in CROP_MODES:
            raise create_unknown_name_error("crop mode", self.crop_mode, CROP_MODES)
        if len(shape) not in (1, 3) or min(shape) < 1:
            raise UserError(f"an input's shape must be a positive [D] or [C,H,W], not {list(shape)}")
        if not self.vectors and (len(self.mean) != shape[0] or len(self.std) != shape[0] or min(self.std) <= 0):
            raise UserError(f"mean={self.mean} and std={self.std} need {shape[0]} values each, with std positive")
        if self.crop_fraction is not None and not 0 < self.crop_fraction <= 1:
            raise UserError(f"crop_fraction must be above 0 and at most 1, not {self.crop_fraction}")

    @property
    def vectors(self) -> bool:
        return len(self.shape) == 1

    @property
    def channels(self) -> int:
        return int(self.shape[0])

    @property
    def height(self) -> int:
        return int(self.shape[1])

    @property
    def width(self) -> int:
        return int(self.shape[2])

    @property
    def size(self) -> int:
        """The maximum of height and width, or 1 for features."""
        return int(max(self.shape[1:], default=1))

    @property
    def pixels(self) -> int:
        return int(math.prod(self.shape[1:]))

    @property
    def min_decoded_size(self) -> int | None:
        """The length below which decoding must not reduce a side of a JPEG, or None to decode at full size."""
        return None if self.reducing_gap is None else math.ceil(self.reducing_gap * self.size)

    def describe(self) -> str:
        if self.vectors:
            return f"vectors of {self.channels:,} values"
        dimensions = f"{self.size}" if self.width == self.height else f"{self.width} x {self.height}"
        return f"{dimensions} pixels" + f", {self.channels} channel{'s' * (self.channels > 1)}" * (self.channels != 3)

    def compute_crop(self, width: int, height: int, uniforms: Sequence[float] | None = None) -> Crop:
        """Return the evaluation crop of an image or, given UNIFORMS_PER_CROP `uniforms`, a random crop.

        A random crop covers 8% to 100% of the area, at 3/4 to 4/3 of the network's aspect ratio.
        """
        if uniforms is None:
            if self.crop_fraction is None:
                return Crop(0, 0, width, height)
            crop_width, crop_height = (
                max(round(length * self.crop_fraction), 1)
                for length in self._compute_crop_region(width, height, self.crop_mode)
            )
            left, top = (width - crop_width) // 2, (height - crop_height) // 2
            return Crop(left, top, left + crop_width, top + crop_height)
        region = self._compute_crop_region(width, height, "square" if self.crop_mode == "square" else "center")
        for area, ratio in zip(uniforms[3::2], uniforms[4::2], strict=True):
            area, ratio = width * height * (0.08 + 0.92 * area), (4 / 3) ** (2 * ratio - 1) * (region[0] / region[1])
            crop_width, crop_height = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
            if 0 < crop_width <= width and 0 < crop_height <= height:
                break
        else:
            crop_width, crop_height = (max(round(length), 1) for length in region)
        left, top = int(uniforms[0] * (width - crop_width + 1)), int(uniforms[1] * (height - crop_height + 1))
        return Crop(left, top, left + crop_width, top + crop_height, uniforms[2] < 0.5)

    def _compute_crop_region(self, width: int, height: int, mode: str) -> tuple[float, float]:
        """Return the width and height of the region that `crop_fraction` scales."""
        aspect = self.width / self.height
        if mode == "squash":
            return width, height
        if mode == "border":
            return max(width, height * aspect), max(height, width / aspect)
        crop_width, crop_height = min(width, height * aspect), min(height, width / aspect)
        return (
            (crop_width, crop_height)
            if mode == "square"
            else (max(crop_width, width - crop_width / 2), max(crop_height, height - crop_height / 2))
        )

    def apply(self, image: Image.Image | Tensor, uniforms: Sequence[float] | None = None) -> Tensor:
        """Crop and resize an RGB `image` to uint8 [H,W,C]. A normalised float [C,H,W] tensor is only resized."""
        if isinstance(image, Tensor):
            if image.shape[1:] != self.shape[1:]:
                image = F.interpolate(image[None], self.shape[1:], mode=self.interpolation, antialias=True)[0]
            return image.expand(self.channels, -1, -1).permute(1, 2, 0)
        crop = self.compute_crop(*image.size, uniforms)
        if crop.left < 0 or crop.top < 0:
            colour = tuple(round(255 * mean) for mean in self.mean)
            padded = Image.new("RGB", (crop.right - crop.left, crop.bottom - crop.top), colour)
            padded.paste(image, (-crop.left, -crop.top))
            image = padded
        else:
            image = image.crop(crop[:4])
        if self.channels == 1:
            image = image.convert("L")
        for shape in ((self.width, image.height), (self.width, self.height)):  # fix the order of the two passes
            image = image.resize(shape, FILTERS[self.interpolation])
        image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if crop.flip else image
        return torch.from_numpy(np.atleast_3d(np.array(image)))

    def supports_arrays(self, channels: int) -> bool:
        """Return whether `apply_to_array` supports images with `channels` channels."""
        return self.crop_mode != "border" and (self.channels == 3 or self.channels == channels == 1)

    def apply_to_array(self, pixels: np.ndarray) -> Tensor:
        """Batched, bitwise-identical `apply` for uint8 `pixels` [N,H,W,1 or 3]. Resizes the width first."""
        left, top, right, bottom, _ = self.compute_crop(pixels.shape[2], pixels.shape[1])
        pixels = self._resize_rows(pixels[:, top:bottom, left:right], self.width)
        pixels = self._resize_rows(pixels.swapaxes(1, 2), self.height).swapaxes(1, 2)
        return torch.from_numpy(np.array(pixels, order="C")).expand(-1, -1, -1, self.channels).contiguous()

    def _resize_rows(self, pixels: np.ndarray, length: int) -> np.ndarray:
        count, height, width, channels = pixels.shape
        if width == length:
            return pixels
        stacked = Image.fromarray(
            pixels.reshape((count * height, width, 3) if channels == 3 else (count * height, width))
        )
        stacked = stacked.resize((length, count * height), FILTERS[self.interpolation])
        return np.asarray(stacked).reshape(count, height, length, channels)
