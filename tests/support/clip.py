"""A tiny open_clip model with random weights."""

import json

import safetensors.torch
import torch

from fastda.models import clip

VISION_CONFIG = {"image_size": 32, "patch_size": 8, "width": 32, "head_width": 16, "layers": 2}
TEXT_CONFIG = {"context_length": 16, "vocab_size": 49408, "width": 8, "heads": 2, "layers": 1}


def write_tiny_clip(directory, seed=0, **model_config):
    """Write a model with 16-dimensional embeddings to `directory`, and return its name as an encoder."""
    import open_clip

    model_config = {"embed_dim": 16, "vision_cfg": VISION_CONFIG, "text_cfg": TEXT_CONFIG} | model_config
    directory.mkdir(parents=True, exist_ok=True)
    (directory / clip.CONFIG_FILENAME).write_text(json.dumps({"model_cfg": model_config}))
    model_class = open_clip.CustomTextCLIP if model_config.pop("custom_text", False) else open_clip.CLIP
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = model_class(**model_config)
        for parameter in model.parameters():  # so that no bias is 0 and no scale is 1
            parameter.data += torch.randn_like(parameter) * (0.2 if parameter.ndim == 1 else 0.05)
    safetensors.torch.save_file(model.state_dict(), directory / clip.WEIGHTS_FILENAMES[0])
    return f"{clip.DIRECTORY_PREFIX}{directory}"
