"""Resolves the default input size, aspect ratio and channel count of a model from the dataset's properties."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

from fastda.config.schema import PYTHON_OBJECT, Config
from fastda.errors import UserError
from fastda.models import backbones, clip, fast_net
from fastda.models.foreign import UserModel, get_input_error
from fastda.models.vada_net import WIDTHS
from fastda.pipelines.datasets.base import SMALL_IMAGE_SIZE
from fastda.pipelines.spec import DataProfile

PIXEL_MODELS = (*WIDTHS, fast_net.NAME)  # the built-in networks for small images
MIN_IMAGE_SIZE = 8  # minimum height and width for the built-in networks
PHOTO_SIZE = 224
MAX_SQUARE_CROP_RATIO = 1.5  # photos up to 3:2 are cropped to a square, as in pretraining
_MAX_NATIVE_SIZE = 448  # a model with a larger native size runs at PHOTO_SIZE


def resolve_input_settings(
    model: str, profile: DataProfile, explicit: Mapping[str, Any], user_model: UserModel | None
) -> dict[str, Any]:
    """Return defaults for `image_size`, `aspect` and `channels`, or for `vector_size`."""
    if profile.input_type == "vectors":
        return {"vector_size": profile.channels}
    encoders = [name.strip() for name in (explicit.get("encoder") or "").split("+") if name]
    if model == PYTHON_OBJECT and not encoders:
        return _resolve_user_model_input(profile, explicit, user_model)
    if profile.image_size > MIN_IMAGE_SIZE and profile.image_size / max(profile.aspect, 1 / profile.aspect) < 3:
        raise UserError(
            f"the images are {profile.image_size:,} pixels long and under 3 wide, so they are signals; "
            "save them as vectors, "
            "in an .npz with `features` [N,D], or pass a custom model"
        )
    if profile.channels == 4 and not profile.has_alpha and "channels" not in explicit:
        raise UserError(
            "the images' fourth channel does not look like transparency, and the built-in models take RGB; pass a "
            "custom model with 4 input channels, or use --set channels=3 to composite the images on white"
        )
    ratio = _get_side_ratio(profile)
    if model in PIXEL_MODELS and not encoders:
        size = max(profile.image_size, 16) if profile.input_type == "small" else round(32 * math.sqrt(ratio))
        size = explicit.get("image_size") or max(size, math.ceil(MIN_IMAGE_SIZE * ratio))
        return _make_size_settings(size, max(round(size / ratio), min(MIN_IMAGE_SIZE, size)), profile)
    multiples = {_get_size_multiple(name) for name in encoders or [model] if not clip.is_clip_name(name)} or {1}
    native_size = _get_native_size((encoders or [model])[0])
    multiple = multiples.pop() if len(multiples) == 1 else None
    if ratio <= MAX_SQUARE_CROP_RATIO or not multiple:
        return {"image_size": native_size}
    # preserves the area
    size = explicit.get("image_size") or multiple * round(native_size * math.sqrt(ratio) / multiple)
    short_side = min(multiple * max(round(size / ratio / multiple), 1), size)
    return _make_size_settings(size, short_side, profile)


def _get_native_size(model: str) -> int:
    if clip.is_clip_name(model):
        return max(clip.get_native_size(clip.read_config(model)))
    size = int(backbones.get_pretrained_config(model).input_size[-1])
    return size if size <= _MAX_NATIVE_SIZE else PHOTO_SIZE


def _get_size_multiple(model: str) -> int | None:
    """Return the number that height and width must be multiples of, or None if `model` requires square inputs."""
    if patch := re.search(r"(?:vit|deit3?|eva\d*|beit(?:v2)?)_.*patch(\d+)", model):
        return int(patch[1])
    return None if backbones.get_pretrained_config(model).fixed_input_size else 32


def _get_side_ratio(profile: DataProfile) -> float:
    """Return the ratio of the long side to the short side for the network's input."""
    ratio = max(profile.aspect, 1 / profile.aspect)
    return 1.0 if profile.input_type == "photos" and ratio <= MAX_SQUARE_CROP_RATIO else ratio


def _make_size_settings(long_side: int, short_side: int, profile: DataProfile) -> dict[str, Any]:
    aspect = round(long_side / short_side if profile.aspect >= 1 else short_side / long_side, 8)
    return {"image_size": long_side, "aspect": aspect}


def _resolve_user_model_input(
    profile: DataProfile, explicit: Mapping[str, Any], user_model: UserModel | None
) -> dict[str, Any]:
    """Return the first candidate input settings that `user_model` accepts in a test forward pass."""
    errors = []
    for candidate in _generate_input_candidates(profile, explicit):
        config = Config(**candidate | {name: explicit[name] for name in candidate if name in explicit})
        if user_model is None or not (error := get_input_error(user_model, (config.channels, *config.spatial_size))):
            return candidate
        errors.append(error)
    raise UserError(errors[0])


def _generate_input_candidates(profile: DataProfile, explicit: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    full_ratio = max(profile.aspect, 1 / profile.aspect)
    sizes = [(profile.image_size, full_ratio), (profile.image_size, 1.0), (PHOTO_SIZE, 1.0)]
    if profile.normalised or profile.source_image_size <= SMALL_IMAGE_SIZE:
        sizes.insert(0, (profile.source_image_size, full_ratio))
    else:
        sizes.insert(0, (round(PHOTO_SIZE * math.sqrt(_get_side_ratio(profile))), _get_side_ratio(profile)))
    if profile.channels in (1, 3) or (profile.channels == 4 and profile.has_alpha and not profile.normalised):
        channel_counts = [3, profile.channels] + [1] * (not profile.normalised)
    else:
        channel_counts = [profile.channels]
    for size, ratio in dict.fromkeys((explicit.get("image_size", size), ratio) for size, ratio in sizes):
        for channels in dict.fromkeys(channel_counts):
            yield _make_size_settings(size, max(round(size / ratio), 1), profile) | {"channels": channels}
