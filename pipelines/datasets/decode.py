"""Decodes image files and arrays to EXIF-transposed 8-bit RGB. This is the reference for all data loaders."""

import contextlib
import hashlib
import io
from collections.abc import Iterator
from typing import Any, NamedTuple, cast

import numpy as np
from PIL import Image, ImageFile, UnidentifiedImageError

from fastda.errors import UserError
from fastda.pipelines.datasets.conformance import is_conformant
from fastda.pipelines.datasets.formats import open_image
from fastda.pipelines.datasets.values import ValueRange, ValueStatistics, compute_statistics, scale_to_uint8

MAX_PIXELS = 80_000_000
_ORIENTATION_TAG = 0x0112  # EXIF
_EXIF_TRANSPOSES = {  # ImageOps.exif_transpose also rewrites the metadata, and fails on some cameras'
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# Pillow keeps only the high byte of 16-bit colour. Decoding with swapped byte order yields the low byte.
_SWAPPED_BYTE_ORDER = {";16B": ";16L", ";16L": ";16B", ";16N": ";16B"}
_ERROR_REASONS: dict[type, str] = {
    FileNotFoundError: "missing",
    UnidentifiedImageError: "not an image in a supported format",
    Image.DecompressionBombError: f"more than {MAX_PIXELS:,} pixels",
}


class ImageReadError(UserError):
    reason = ""


RawImage = Image.Image | np.ndarray  # an EXIF-transposed 8-bit image, or an [H,W,C] array of any dtype


class FileMetadata(NamedTuple):
    width: int  # after EXIF transposition
    height: int
    conformant: bool  # passes `is_conformant` and needs no transposition, so DALI may decode it
    channels: int
    high_depth: bool  # more than 8 bits per channel
    statistics: ValueStatistics  # zeros unless `high_depth`
    digest: int  # 64 bits of the content hash


def convert_to_rgb(image: RawImage, value_range: ValueRange | None = None) -> Image.Image:
    """Convert `image` to RGB. Arrays are scaled from `value_range`, and transparency is composited on white."""
    if isinstance(image, np.ndarray):
        pixels = scale_to_uint8(image, value_range)
        image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
    return image if image.mode == "RGB" else image.convert("RGB")


def apply_exif_orientation(image: Image.Image) -> RawImage:
    image.load()
    orientation = _get_orientation(image)
    image = image if orientation == 1 else image.transpose(_EXIF_TRANSPOSES[orientation])
    return np.asarray(image)[..., None] if image.mode.startswith(("I", "F")) else image


def count_channels(image: RawImage) -> int:
    if isinstance(image, np.ndarray):
        return image.shape[2]
    return 4 if image.mode == "RGBA" else 1 if image.mode in ("1", "L", "LA") else 3


def read_image(path: str, min_size: int | None = None) -> RawImage:
    """Decode the first frame of the file at `path`. With `min_size`, a JPEG is reduced as far as both sides keep it."""
    with _wrap_read_errors(path), open(path, "rb") as file:
        image = _open_checked(file)
        if min_size and image.format in ("JPEG", "MPO"):
            image.draft(None, (min_size, min_size))
        return _load_pixels(image, file)


def inspect_image(path: str) -> FileMetadata:
    """Validate the file at `path` by decoding it, at reduced size where possible, and return its metadata."""
    with _wrap_read_errors(path), open(path, "rb") as file:
        image = _open_checked(file)
        width, height = image.size
        digest = hash_file(path)
        file.seek(0)
        conformant = image.format in ("JPEG", "PNG") and is_conformant(file.read())
        raw_image: RawImage = image
        if not (conformant and image.format == "JPEG"):  # otherwise `is_conformant` has decoded it
            is_downscaled = image.draft(None, (1, 1))  # a JPEG is then decoded at 1/8 of its size
            raw_image = _load_pixels(image, file)
            convert_to_rgb(raw_image, (0, 1))  # fails for a colour mode that cannot be converted
            if not is_downscaled:
                width, height = image.size  # loading applies a TIFF's orientation
        orientation = _get_orientation(image)
        if orientation in (5, 6, 7, 8):
            width, height = height, width
        conformant &= orientation == 1
        is_high_depth = isinstance(raw_image, np.ndarray)
        statistics = (
            compute_statistics(raw_image[..., :3])
            if isinstance(raw_image, np.ndarray)
            else ValueStatistics(0, 0, 0, 0, False)
        )
        return FileMetadata(width, height, conformant, count_channels(raw_image), is_high_depth, statistics, digest)


def hash_file(path: str) -> int:
    """Return 64 bits of the SHA-256 of the file at `path`."""
    with _wrap_read_errors(path), open(path, "rb") as file:
        return int.from_bytes(hashlib.file_digest(file, "sha256").digest()[:8])


def read_bytes(path: str) -> bytes:
    with _wrap_read_errors(path), open(path, "rb", buffering=0) as file:
        return file.read()


def _open_checked(file: io.BufferedReader) -> ImageFile.ImageFile:
    if not file.peek(1):
        raise UserError("empty file")
    image = open_image(file)
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    return cast(ImageFile.ImageFile, image)


def _load_pixels(image: ImageFile.ImageFile, file: io.BufferedReader) -> RawImage:
    tiles = [_swap_byte_order(tile) for tile in image.tile] if image.mode in ("RGB", "RGBA") else []
    if not tiles or None in tiles:
        return apply_exif_orientation(image)
    high_bytes = np.asarray(apply_exif_orientation(image), np.uint16)
    file.seek(0)
    reopened = _open_checked(file)
    reopened.tile = tiles
    values = high_bytes << 8 | np.asarray(apply_exif_orientation(reopened))
    return values[..., :3] if (values[..., 3:] == values[0, 0, 3:]).all() else values  # drop a constant alpha


def _swap_byte_order(tile: Any) -> Any:
    """Return a 16-bit colour `tile` with swapped byte order, or None for any other tile."""
    mode, *other_args = tile.args if isinstance(tile.args, tuple) and tile.args else (tile.args,)
    if not (isinstance(mode, str) and mode.startswith("RGB") and mode[-4:] in _SWAPPED_BYTE_ORDER):
        return None
    mode = mode[:-4] + _SWAPPED_BYTE_ORDER[mode[-4:]]
    return tile._replace(args=(mode, *other_args) if other_args else mode)


def _get_orientation(image: Image.Image) -> int:
    try:
        orientation = image.getexif().get(_ORIENTATION_TAG, 1)
    except Exception:  # corrupt metadata does not affect the pixels
        return 1
    return orientation if orientation in _EXIF_TRANSPOSES else 1


@contextlib.contextmanager
def _wrap_read_errors(path: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Pillow's decoders raise many types on a damaged file
        reason = (
            _ERROR_REASONS.get(type(error)) or getattr(error, "strerror", None) or str(error) or type(error).__name__
        )
        read_error = ImageReadError(f"cannot read {path}: {reason}")
        read_error.reason = reason
        raise read_error from None


def to_channels_last(pixels: np.ndarray) -> np.ndarray:
    """Convert `pixels` from [N,H,W], [N,H,W,C] or [N,C,H,W] to contiguous [N,H,W,C]."""
    if pixels.ndim == 3:
        pixels = pixels[..., None]
    if pixels.ndim != 4 or 0 in pixels.shape or pixels.dtype.kind not in "biuf":
        raise UserError(
            f"images must be a non-empty [N,H,W], [N,H,W,C] or [N,C,H,W] array of numbers, not {pixels.dtype} "
            f"{list(pixels.shape)}" + "; vectors [N,D] belong in the array 'features'" * (pixels.ndim == 2)
        )
    _, first, middle, last = pixels.shape
    if last in (1, 3, 4) or first in (1, 3, 4):
        channels_first = last not in (1, 3, 4)
    elif (first == middle) != (middle == last):  # the two equal dimensions are height and width
        channels_first = middle == last
    else:
        channels_first = first < last
    return np.ascontiguousarray(pixels.transpose(0, 2, 3, 1) if channels_first else pixels)


def convert_array_to_uint8(pixels: np.ndarray, value_range: ValueRange | None) -> np.ndarray:
    """Apply `convert_to_rgb` to a batch [N,H,W,C] with C in (1, 3, 4). Greyscale keeps one channel."""
    pixels = scale_to_uint8(pixels, value_range)
    if pixels.shape[3] == 4:
        return np.asarray(convert_to_rgb(pixels.reshape(-1, pixels.shape[2], 4))).reshape(*pixels.shape[:3], 3)
    return pixels
