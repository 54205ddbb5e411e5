"""Frozen encoders: a pretrained network runs once over each image, and training sees only its vectors."""

from fastda.encoders.encoding import encode_dataset
from fastda.encoders.member import CLIP_ENCODER, DINOV2_ENCODER
from fastda.encoders.model import (
    DEFAULT_ENCODER,
    DEFAULT_IMAGE_SIZE,
    Encoder,
    create_encoder,
    load_encoder,
    open_encoder,
    serialise_encoder,
)
from fastda.encoders.runner import get_precision, get_runner

__all__ = [
    "CLIP_ENCODER",
    "DEFAULT_ENCODER",
    "DEFAULT_IMAGE_SIZE",
    "DINOV2_ENCODER",
    "Encoder",
    "create_encoder",
    "encode_dataset",
    "get_precision",
    "get_runner",
    "load_encoder",
    "open_encoder",
    "serialise_encoder",
]
