"""One network of an encoder, from timm or from open_clip."""

import contextlib
import functools
import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, TypedDict

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastda.errors import UserError
from fastda.models import backbones, clip, hub
from fastda.pipelines.preprocess import Preprocess

DINOV2_ENCODER = "vit_small_patch14_dinov2.lvd142m"
CLIP_ENCODER = "hf-hub:laion/CLIP-ViT-B-32-laion2B-s34B-b79K"
# The networks whose accuracy in int8 was measured. CLIP's first block is too sensitive on uniform backgrounds.
FIRST_INT8_BLOCKS = {DINOV2_ENCODER: 0, CLIP_ENCODER: 1}


class Definition(TypedDict, total=False):
    """What a member's name does not determine. Runs store it. If it is empty, timm builds the model as named."""

    timm: str  # the name of the timm model to build
    open_clip: clip.ClipConfig
    first_int8_block: int  # a CPU may multiply in int8 from this transformer block on


class Network(NamedTuple):
    name: str
    definition: Definition
    module: nn.Module
    preprocess: Preprocess  # has the normalisation that `module` expects
    embed_texts: Callable[[Sequence[str]], Tensor] | None = None  # None without a text tower


class Member(nn.Module):
    """Maps images normalised by `input_preprocess` to the L2-normalised features of `network`."""

    scale: Tensor
    shift: Tensor

    def __init__(self, network: Network, input_preprocess: Preprocess) -> None:
        super().__init__()
        self.name, self.definition, self.embed_texts = network.name, network.definition, network.embed_texts
        self.network = network.module.eval().requires_grad_(False)
        self.mean, self.std = network.preprocess.mean, network.preprocess.std
        self.renormalises = (self.mean, self.std) != (input_preprocess.mean, input_preprocess.std)
        statistics = torch.tensor([input_preprocess.mean, input_preprocess.std, self.mean, self.std])
        mean, std, native_mean, native_std = statistics[..., None, None]
        self.register_buffer("scale", std / native_std, persistent=False)
        self.register_buffer("shift", (mean - native_mean) / native_std, persistent=False)
        self.size = backbones.measure_feature_size(self.name, self.network, input_preprocess)
        self.register_load_state_dict_post_hook(invalidate_digest)

    def forward(self, images: Tensor) -> Tensor:
        if self.renormalises:
            images = images * self.scale + self.shift
        return F.normalize(self.network(images).float(), dim=1)

    @functools.cached_property
    def digest(self) -> str:
        """The digest of an encoder that has only this member."""
        return compute_digest(self.state_dict(prefix="members.0."), [self.definition])


def compute_digest(weights: Mapping[str, Tensor], definitions: Sequence[Definition]) -> str:
    """Hash `weights` and `definitions`. Checkpoints store the result, so it must not change."""
    # Like the device's floating-point precision, int8 does not change the reference implementation.
    definitions = [{key: value for key, value in item.items() if key != "first_int8_block"} for item in definitions]  # type: ignore[misc]
    digest = hashlib.sha256(json.dumps(definitions, sort_keys=True).encode() if any(definitions) else b"")
    for name, tensor in sorted(weights.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.contiguous().numpy(force=True).data)
    return digest.hexdigest()[:32]


def invalidate_digest(module: nn.Module, _: object) -> None:
    vars(module).pop("digest", None)


def resolve_definition(name: str) -> Definition:
    """Return the definition of the member `name` in a new run."""
    definition = Definition(first_int8_block=FIRST_INT8_BLOCKS[name]) if name in FIRST_INT8_BLOCKS else Definition()
    if clip.is_clip_name(name):
        definition["open_clip"] = clip.read_config(name)
    elif (native_name := backbones.get_native_name(name)) != name:
        definition["timm"] = native_name
    return definition


def create_network(name: str, definition: Definition, spatial_size: tuple[int, int]) -> Network:
    """Create a network with random weights, without network access."""
    if config := definition.get("open_clip"):
        tower = clip.create_image_tower(name, config, spatial_size)
        return Network(name, definition, tower, clip.get_preprocess(config, spatial_size))
    timm_name = definition.get("timm", name)
    if timm_name not in backbones.list_model_names():  # it may come from a file
        raise UserError(f"cannot build the encoder {name}: timm has no model {timm_name!r}")
    module = backbones.create_backbone(timm_name, spatial_size, pretrained=False)
    return Network(name, definition, module, backbones.get_preprocess(timm_name, spatial_size))


def open_network(name: str, spatial_size: tuple[int, int], weights: str | None) -> Network:
    """Create a network with the weights in the file `weights`, or else with its published weights."""
    definition = resolve_definition(name)
    if not (config := definition.get("open_clip")):
        timm_name = definition.get("timm", name)
        preprocess = backbones.get_preprocess(timm_name, spatial_size)
        return Network(name, definition, _open_timm_model(timm_name, spatial_size, weights), preprocess)
    network = create_network(name, definition, spatial_size)
    path = Path(weights) if weights else clip.find_file(name, clip.WEIGHTS_FILENAMES)
    clip.load_image_weights(network.module, name, path)
    embed_texts = functools.partial(clip.embed_texts, name, config, path.absolute())
    return network._replace(embed_texts=embed_texts if clip.has_text_tower(config) else None)


def _open_timm_model(name: str, spatial_size: tuple[int, int], weights: str | None) -> nn.Module:
    """Read published weights directly from the Hugging Face cache if they are present, to avoid a request."""
    timm_config = backbones.get_pretrained_config(name)
    if weights is None and timm_config.hf_hub_id:
        filename = timm_config.hf_hub_filename or "model.safetensors"
        if path := hub.find_cached_file(timm_config.hf_hub_id, filename):
            with contextlib.suppress(UserError):  # timm has custom loaders for some files
                return backbones.create_backbone(name, spatial_size, str(path))
    return backbones.create_backbone(name, spatial_size, weights)
