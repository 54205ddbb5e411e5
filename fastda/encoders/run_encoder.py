"""Stores and loads a run's frozen encoder, whose weights are in a file next to the checkpoint."""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fastda.config.fields import build_settings
from fastda.config.schema import Config
from fastda.encoders.model import Encoder, load_encoder, open_encoder, serialise_encoder
from fastda.errors import UserError
from fastda.storage.run_directory import ENCODER_FILE, RunDirectory


def store_run_encoder(directory: RunDirectory, encoder: Encoder) -> None:
    key = f"{encoder.digest} {encoder.definitions}"  # the digest omits a part of the definitions
    directory.write_shared_file(ENCODER_FILE, key, lambda: serialise_encoder(encoder))


def load_run_encoder(run: str | os.PathLike[str], checkpoint: Mapping[str, Any]) -> Encoder:
    """Load the encoder that `checkpoint` was trained with from the run directory `run`, without network access."""
    config, path = build_settings(Config, checkpoint["config"]), Path(run) / ENCODER_FILE
    encoder = load_encoder(str(config.encoder), config.spatial_size, path)
    if encoder.digest != checkpoint["encoder"]:
        raise UserError(f"{path} is corrupt, or belongs to another run; restore it from a copy of the run")
    return _restore_decoding(encoder, checkpoint)


def restore_run_encoder(run: str | os.PathLike[str], checkpoint: Mapping[str, Any]) -> Encoder:
    """Like `load_run_encoder`, but if the file is missing, use the original weights provided they are unchanged."""
    config, path = build_settings(Config, checkpoint["config"]), Path(run) / ENCODER_FILE
    if path.exists():
        return load_run_encoder(run, checkpoint)
    encoder = open_encoder(str(config.encoder), config.spatial_size, config.weights)
    if encoder.digest != checkpoint["encoder"]:
        raise UserError(
            f"{path} is missing, and {config.weights or config.encoder} differs from the encoder that the run started "
            "with; restore that file from a copy of the run, or train a new run"
        )
    return _restore_decoding(encoder, checkpoint)


def _restore_decoding(encoder: Encoder, checkpoint: Mapping[str, Any]) -> Encoder:
    """Make `encoder` decode JPEGs as the run did. The runs of format 2 decode them at full size."""
    reducing_gap = checkpoint["preprocess"].get("reducing_gap")
    encoder.preprocess = dataclasses.replace(encoder.preprocess, reducing_gap=reducing_gap)
    return encoder
