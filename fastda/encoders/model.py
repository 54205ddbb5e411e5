"""The encoder's fp32 reference implementation and its serialisation."""

import dataclasses
import functools
import itertools
import json
import os
from collections.abc import Sequence
from typing import Self

import safetensors.torch
import torch
from torch import Tensor, nn

from fastda.encoders.member import (
    CLIP_ENCODER,
    DINOV2_ENCODER,
    Definition,
    Member,
    Network,
    compute_digest,
    create_network,
    invalidate_digest,
    open_network,
    resolve_definition,
)
from fastda.errors import UserError, create_unknown_name_error, get_first_line
from fastda.models import backbones, clip
from fastda.models.initialization import ZeroInitialization

DEFAULT_ENCODER = f"{DINOV2_ENCODER}+{CLIP_ENCODER}"
DEFAULT_IMAGE_SIZE = 224
CLASS_PROMPT = "a photo of a {}."
_DEFINITIONS_KEY = "definitions"  # in the metadata of a stored encoder


class Encoder(nn.Module):
    """Maps normalised images [N,3,H,W] to [N, size]: the concatenated L2-normalised features of its members.

    `column_ranges` has the output columns of each member.
    """

    def __init__(self, networks: Sequence[Network]) -> None:
        super().__init__()
        self.name = "+".join(network.name for network in networks)
        self.preprocess = dataclasses.replace(
            networks[0].preprocess, crop_fraction=1.0, crop_mode="center", interpolation="bicubic", reducing_gap=3.0
        )
        members = [Member(network, self.preprocess) for network in networks]
        self.members, self.definitions = nn.ModuleList(members), [member.definition for member in members]
        offsets = [0, *itertools.accumulate(member.size for member in members)]
        self.size, self.column_ranges = offsets[-1], tuple(itertools.starmap(range, itertools.pairwise(offsets)))
        self.eval()
        self.register_load_state_dict_post_hook(invalidate_digest)

    def forward(self, images: Tensor) -> Tensor:
        return torch.cat([member(images) for member in self.members], 1)

    def train(self, mode: bool = True) -> Self:
        """Stay in evaluation mode, even as a submodule of a model in training mode."""
        return super().train(False)

    def get_members(self) -> list[Member]:
        return [member for member in self.members if isinstance(member, Member)]

    def embed_class_names(self, classes: Sequence[str]) -> list[Tensor | None]:
        """Return each member's L2-normalised text embeddings [len(classes), member.size], on the CPU.

        The entry is None for a member without a text tower. A stored encoder has none.
        """
        prompts = [CLASS_PROMPT.format(name.replace("_", " ")) for name in classes]
        return [member.embed_texts(prompts) if member.embed_texts else None for member in self.get_members()]

    @functools.cached_property
    def digest(self) -> str:
        """A hash of the members' weights and definitions."""
        return compute_digest(self.state_dict(), self.definitions)


def parse_member_names(name: str) -> list[str]:
    names, timm_names = [member_name.strip() for member_name in name.split("+")], backbones.list_model_names()
    for member_name in names:
        if member_name not in timm_names and not clip.is_clip_name(member_name):
            raise create_unknown_name_error("encoder", member_name, {*timm_names, CLIP_ENCODER})
    return names


def open_encoder(name: str, spatial_size: tuple[int, int], weights: str | None = None) -> Encoder:
    """Create an encoder for images of `spatial_size` (height, width).

    `name` is one or more timm or open_clip model names joined by "+". `weights` optionally gives a local file for each,
    joined in the same way.
    """
    names = parse_member_names(name)
    files: Sequence[str | None] = [weights] * len(names)
    if weights is not None and len(names) > 1 and len(files := weights.split("+")) != len(names):
        raise UserError(
            f"encoder={name} joins {len(names)} networks, so weights must name {len(names)} files, joined by +; "
            "for one file, name its network with --encoder"
        )
    with ZeroInitialization():
        networks = [open_network(member, spatial_size, file) for member, file in zip(names, files, strict=True)]
    return Encoder(networks)


def create_encoder(name: str, spatial_size: tuple[int, int]) -> Encoder:
    """Like `open_encoder`, but with random weights."""
    names = parse_member_names(name)
    return Encoder([create_network(member, resolve_definition(member), spatial_size) for member in names])


def serialise_encoder(encoder: Encoder) -> bytes:
    """Return the weights and definitions of `encoder` in the safetensors format. Equal encoders give equal bytes."""
    # Copies, because safetensors refuses tensors that share memory.
    tensors = {name: tensor.cpu().contiguous().clone() for name, tensor in encoder.state_dict().items()}
    return safetensors.torch.save(tensors, {_DEFINITIONS_KEY: json.dumps(encoder.definitions, sort_keys=True)})


def load_encoder(name: str, spatial_size: tuple[int, int], path: str | os.PathLike[str]) -> Encoder:
    """Load the encoder `name` from a file with the result of `serialise_encoder`, without network access."""
    names = parse_member_names(name)
    try:
        with safetensors.safe_open(path, "pt") as file:
            weights, metadata = {key: file.get_tensor(key) for key in file.keys()}, file.metadata()  # noqa: SIM118
        # The files of format 2 have no definitions: their timm models were built as named.
        definitions = json.loads(metadata[_DEFINITIONS_KEY]) if metadata else [Definition()] * len(names)
    except (KeyError, OSError, ValueError, safetensors.SafetensorError) as error:
        raise UserError(f"cannot read the encoder's weights in {path}: {get_first_line(error)}") from None
    try:
        members = zip(names, definitions, strict=True)
        with ZeroInitialization():
            networks = [create_network(member, definition, spatial_size) for member, definition in members]
        encoder = Encoder(networks)
        encoder.load_state_dict(weights)
    except (AttributeError, RuntimeError, TypeError, ValueError) as error:
        raise UserError(f"{path} does not contain the weights of {name}: {get_first_line(error)}") from None
    return encoder
