"""CLIP-family models from open_clip, which is imported lazily.

A model is a Hugging Face repository or a directory in open_clip's layout. Its image and text towers are built
separately: `open_clip.create_model` builds both, and continues with random weights after a failed download.
"""

import contextlib
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastda.errors import UserError, get_first_line
from fastda.models import backbones, hub
from fastda.models.initialization import ZeroInitialization
from fastda.pipelines.preprocess import Preprocess

HUB_PREFIX, DIRECTORY_PREFIX = "hf-hub:", "local-dir:"
CONFIG_FILENAME = "open_clip_config.json"
WEIGHTS_FILENAMES = ("open_clip_model.safetensors", "open_clip_pytorch_model.bin")  # in order of preference
_IMAGE_PREFIX = "visual."  # of the image tower's keys in a state_dict
# Minimal configurations for the tower that is not needed, because open_clip's model classes require both.
_MINIMAL_VISION_CONFIG = {"image_size": 1, "patch_size": 1, "width": 1, "head_width": 1, "layers": 1}
_MINIMAL_TEXT_CONFIG = {"context_length": 1, "vocab_size": 1, "width": 1, "heads": 1, "layers": 1}
_PROMPTS_PER_BATCH = 64
ClipConfig = dict[str, Any]  # the contents of CONFIG_FILENAME


class ImageTower(nn.Module):
    """Maps normalised images of `spatial_size` to embeddings in the space that they share with text.

    The network runs at the size that it was trained on. Other sizes are resized bicubically, as two matrix products,
    which every export format computes identically.
    """

    row_weights: Tensor
    column_weights: Tensor

    def __init__(self, visual: nn.Module, spatial_size: tuple[int, int], native_size: tuple[int, int]) -> None:
        super().__init__()
        self.visual, self.resizes = visual, tuple(spatial_size) != native_size
        row_weights, column_weights = map(_compute_resize_matrix, spatial_size, native_size)
        self.register_buffer("row_weights", row_weights, persistent=False)
        self.register_buffer("column_weights", column_weights.T.contiguous(), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        return self.visual(self.row_weights @ images @ self.column_weights if self.resizes else images)


def is_clip_name(name: str) -> bool:
    return name.startswith((HUB_PREFIX, DIRECTORY_PREFIX))


def is_directory_name(name: str) -> bool:
    return name.strip().startswith(DIRECTORY_PREFIX)


def get_directory(name: str) -> Path:
    """Return the absolute path in the `local-dir:` name `name`."""
    return Path(name.strip().removeprefix(DIRECTORY_PREFIX)).expanduser().absolute()


def make_absolute(name: str) -> str:
    """Return a form of the model name `name` that does not depend on the working directory."""
    return f"{DIRECTORY_PREFIX}{get_directory(name)}" if is_directory_name(name) else name


def read_config(name: str) -> ClipConfig:
    path = find_file(name, [CONFIG_FILENAME])
    with _translate_errors(f"{path} is not the configuration of an open_clip image model"):
        config = json.loads(path.read_bytes())
        get_native_size(config)
    return config


def get_native_size(config: ClipConfig) -> tuple[int, int]:
    """Return the height and width of the images that the model was trained on."""
    size = config["model_cfg"]["vision_cfg"].get("image_size", 224)
    return (size, size) if isinstance(size, int) else (size[0], size[1])


def get_preprocess(config: ClipConfig, spatial_size: tuple[int, int]) -> Preprocess:
    import open_clip

    values = {"mean": open_clip.OPENAI_DATASET_MEAN, "std": open_clip.OPENAI_DATASET_STD}
    values |= config.get("preprocess_cfg", {})
    return Preprocess((3, *spatial_size), tuple(values["mean"]), tuple(values["std"]))


def create_image_tower(name: str, config: ClipConfig, spatial_size: tuple[int, int]) -> ImageTower:
    """Create the image tower with random weights, without network access."""
    import open_clip

    with _translate_errors(f"open_clip cannot build {name}"), torch.random.fork_rng(devices=[]):
        model_config = config["model_cfg"]
        vision_config = model_config["vision_cfg"] | {"timm_model_pretrained": False, "output_tokens": False}
        timm_name = vision_config.get("timm_model_name")
        if timm_name and timm_name not in backbones.list_model_names():  # timm would download an `hf-hub:` name
            raise ValueError(f"timm has no model {timm_name!r}")
        quick_gelu = model_config.get("quick_gelu", False)
        model = open_clip.CLIP(model_config["embed_dim"], vision_config, _MINIMAL_TEXT_CONFIG, quick_gelu=quick_gelu)
    return ImageTower(model.visual, spatial_size, get_native_size(config))


def load_image_weights(tower: nn.Module, name: str, path: Path) -> None:
    """Load the image tower's weights from `path`, a file of the whole model."""
    weights = backbones.read_state_dict(str(path))
    with _translate_errors(f"{path} does not contain the weights of {name}"):
        tower.load_state_dict({key: tensor for key, tensor in weights.items() if key.startswith(_IMAGE_PREFIX)})


def has_text_tower(config: ClipConfig) -> bool:
    """Return whether the model has a contrastive text tower that uses open_clip's built-in tokenizer."""
    text_config = config["model_cfg"].get("text_cfg")
    if not text_config or "multimodal_cfg" in config["model_cfg"]:
        return False
    return not any(text_config.get(key) for key in ("hf_model_name", "hf_tokenizer_name", "tokenizer_type"))


@torch.no_grad()
def embed_texts(name: str, config: ClipConfig, path: Path, texts: Sequence[str]) -> Tensor:
    """Return the L2-normalised embeddings [len(texts), D] of the text tower whose weights are in `path`."""
    import open_clip

    model_config, weights = config["model_cfg"], backbones.read_state_dict(str(path))
    weights = {key: tensor for key, tensor in weights.items() if not key.startswith((_IMAGE_PREFIX, "logit_"))}
    model_class = open_clip.CustomTextCLIP if any(key.startswith("text.") for key in weights) else open_clip.CLIP
    text_config, quick_gelu = model_config["text_cfg"], model_config.get("quick_gelu", False)
    with _translate_errors(f"{path} does not contain the text tower of {name}"), torch.random.fork_rng(devices=[]):
        with ZeroInitialization():
            model = model_class(model_config["embed_dim"], _MINIMAL_VISION_CONFIG, text_config, quick_gelu=quick_gelu)
        unused = {key: value for key, value in model.state_dict().items() if key.startswith((_IMAGE_PREFIX, "logit_"))}
        model.load_state_dict(weights | unused)
    tokenizer = open_clip.SimpleTokenizer(
        context_length=model.context_length, **text_config.get("tokenizer_kwargs", {})
    )
    tokens, tower = tokenizer(list(texts)), getattr(model, "text", model)
    if text_config.get("pool_type", "argmax") == "argmax" and not {"no_causal_mask", "embed_cls"} & text_config.keys():
        length = int(tokens.argmax(1).max()) + 1  # with a causal mask, tokens after the pooled one have no effect
        tokens, tower.attn_mask = tokens[:, :length], tower.attn_mask[:length, :length]
        tower.positional_embedding.data = tower.positional_embedding[:length]
    return torch.cat([model.eval().encode_text(batch, normalize=True) for batch in tokens.split(_PROMPTS_PER_BATCH)])


def find_file(name: str, filenames: Sequence[str]) -> Path:
    """Return the first of `filenames` that the model `name` has. It is downloaded only if none is cached."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    if is_directory_name(name):
        paths = (get_directory(name) / filename for filename in filenames)
        if path := next(filter(Path.is_file, paths), None):
            return path
    else:
        repository = name.removeprefix(HUB_PREFIX)
        for filename in filenames:
            with _translate_errors(f"invalid encoder name {name!r}"):
                path = hub.find_cached_file(repository, filename)
            if path:
                return path
        repository, _, revision = repository.partition("@")
        for filename in filenames:
            try:
                with hub.use_lease_without_flock():
                    return Path(hf_hub_download(repository, filename, revision=revision or None))
            except Exception as error:  # huggingface_hub and its HTTP client raise many exception types
                if isinstance(error, LocalEntryNotFoundError) or not isinstance(error, EntryNotFoundError):
                    url, remedy = f"https://huggingface.co/{repository}", f"name it as {DIRECTORY_PREFIX}DIRECTORY"
                    raise hub.create_download_error(name, url, error, remedy) from error
    raise UserError(f"{name} is not an open_clip model: it has no {' or '.join(filenames)}")


def _compute_resize_matrix(input_size: int, output_size: int) -> Tensor:
    """Return the matrix [output_size, input_size] of antialiased bicubic resizing along one axis."""
    identity = torch.eye(input_size)[None, None]
    return F.interpolate(identity, (output_size, input_size), mode="bicubic", antialias=True)[0, 0]


@contextlib.contextmanager
def _translate_errors(message: str) -> Iterator[None]:
    """Raise the errors that an invalid configuration or state_dict causes as a UserError that starts with `message`."""
    try:
        yield
    except (AssertionError, AttributeError, LookupError, OSError, RuntimeError, TypeError, ValueError) as error:
        raise UserError(f"{message}: {get_first_line(error)}") from error
