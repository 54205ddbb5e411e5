"""The augmentation's magnitudes and random-number layout, shared by the kernel and the reference implementation."""

from __future__ import annotations

from typing import NamedTuple

EPS = 4e-4  # added to an image's variance, so that standardising a constant image does not amplify noise
GRID_SIZE = 4  # the shading is interpolated between GRID_SIZE x GRID_SIZE random values
MAX_BLUR_RADIUS = 4
GAIN_OFFSET = 20  # index of the first per-channel gain among an image's random numbers


class Strength(NamedTuple):
    """The maximum magnitude of each transform; 0 disables it. Each image samples its magnitudes uniformly."""

    shift: float = 0.0  # translation, as a fraction of the height and width
    warp: float = 0.0  # added to each entry of the 2x2 matrix: rotation and shear
    zoom: float = 0.0  # log scale of each axis
    close_up: float = 0.0  # log zoom-in factor
    narrow: float = 0.0  # log horizontal squeeze factor
    mirror: bool = False  # horizontal flip with probability 0.5
    neighbours: float = 0.0  # probability, per side, of adding half of another image as a distractor
    blur: int = 0  # box-blur radius: a group's images cycle through 0, 1, ..., blur
    colour: float = 0.0  # deviation of each channel's gain from 1
    invert: bool = False  # intensity inversion with probability 0.5
    shading: float = 0.0  # low-frequency noise, in units of the image's standard deviation
    noise: float = 0.0  # per-pixel noise, in the same units
    cutout: float = 0.0  # size of a masked rectangle, as a fraction of the height and width

    @property
    def is_photometric(self) -> bool:
        """Whether any photometric transform is enabled, as opposed to only geometric ones."""
        return any(self[self._fields.index("blur") :])
