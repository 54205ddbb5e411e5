"""Members follow timm's description of a model, or are rejected."""

import functools

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
from huggingface_hub import errors

from fastda.config.schema import Config
from fastda.encoders import create_encoder, load_encoder, open_encoder, serialise_encoder
from fastda.errors import UserError
from fastda.models import backbones
from fastda.models.architecture import build_architecture
from tests.encoders.conftest import SPATIAL_SIZE

TINY_VIT = {"embed_dim": 16, "depth": 1, "num_heads": 2}


def override_model_arguments(monkeypatch, **arguments):
    monkeypatch.setattr(timm, "create_model", functools.partial(timm.create_model, **arguments))


def get_activation_names(module):
    return {name for layer in module.modules() if "GELU" in (name := type(layer).__name__)}


def test_every_quickgelu_note_resolves_to_same_weights_on_quickgelu_architecture():
    names = backbones.list_model_names()
    marked = [name for name in names if "quickgelu" in str(backbones.get_pretrained_config(name).notes).lower()]
    assert "vit_large_patch14_clip_336.openai" in marked
    for name in marked:
        native_name = backbones.get_native_name(name)
        assert "quickgelu" in native_name and native_name in names
        assert len({backbones.get_pretrained_config(each).hf_hub_id for each in (name, native_name)}) == 1


@pytest.mark.parametrize(
    ("name", "activation"),
    [
        ("vit_base_patch16_clip_224.metaclip_400m", "QuickGELU"),
        ("vit_base_patch32_clip_224.laion400m_e32", "QuickGELU"),
        ("vit_large_patch14_clip_224.dfn2b", "QuickGELU"),
        ("vit_base_patch32_clip_224.laion2b", "GELU"),
        ("vit_base_patch32_clip_224.openai_ft_in1k", "GELU"),
    ],
)
def test_clip_weights_run_with_their_activation(name, activation, monkeypatch, tmp_path):
    override_model_arguments(monkeypatch, **TINY_VIT)
    safetensors.torch.save_file(timm.create_model(name).state_dict(), weights_path := tmp_path / "w.safetensors")
    encoder = open_encoder(name, (32, 32), str(weights_path))
    (stored_path := tmp_path / "encoder.safetensors").write_bytes(serialise_encoder(encoder))
    restored = load_encoder(name, (32, 32), stored_path)
    assert get_activation_names(encoder) == get_activation_names(restored) == {activation}


def test_format_2_encoder_keeps_gelu_that_its_run_trained_with(monkeypatch, tmp_path):
    override_model_arguments(monkeypatch, **TINY_VIT)
    current = create_encoder("vit_base_patch32_clip_224.openai", (32, 32))
    safetensors.torch.save_file(current.state_dict(), tmp_path / "encoder.safetensors")
    restored = load_encoder(current.name, (32, 32), tmp_path / "encoder.safetensors")
    assert get_activation_names(restored) == {"GELU"}
    assert restored.members[0].digest != current.members[0].digest  # so they share no cached features


def test_backbone_with_wrong_activation_is_rejected_only_in_new_run(monkeypatch):
    override_model_arguments(monkeypatch, **TINY_VIT)
    config = Config(model="vit_base_patch32_clip_224.openai")
    with pytest.raises(UserError, match=r"use --model vit_base_patch32_clip_quickgelu_224\.openai"):
        build_architecture(config, 2)
    assert get_activation_names(build_architecture(config, 2, pretrained=False).build()) == {"GELU"}


@pytest.mark.parametrize(("name", "shape"), [("test_vit", "N, 5, 64"), ("test_resnet", "N, 96, 1, 1")])
def test_unpooled_model_is_rejected_as_encoder_and_backbone(name, shape, monkeypatch, tmp_path):
    override_model_arguments(monkeypatch, global_pool="")
    torch.save(timm.create_model(name).state_dict(), path := str(tmp_path / "w.pt"))
    with pytest.raises(UserError, match=rf"{name} outputs shape \[{shape}\], not one vector"):
        open_encoder(name, (32, 32), path)
    with pytest.raises(UserError, match="not one vector"):
        build_architecture(Config(model=name, weights=path, image_size=32), 2)


def test_unpooled_model_error_names_pooled_variant(monkeypatch):
    override_model_arguments(monkeypatch, depth=1, embed_dim=48, num_heads=2)
    with pytest.raises(UserError, match=r"choose a model that pools, such as qwen3_vit_88m$"):
        create_encoder("qwen3_vit_88m_enc", (64, 64))


def test_image_smaller_than_patch_is_not_reported_as_weights_error(weights, monkeypatch, tmp_path):
    path = weights("test_vit")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("timm.models._hub.hf_hub_download", lambda *_, **__: path)
    for weights_path in (path, None):
        with pytest.raises(UserError, match="test_vit cannot take images of 8"):
            open_encoder("test_vit", (8, 8), weights_path)


def add_prefix(weights, prefix):
    return {prefix + key: tensor for key, tensor in weights.items()}


PUBLISHER_LAYOUTS = {
    "open_clip": lambda weights: add_prefix(weights, "visual.trunk.") | {"text.proj": torch.ones(1)},
    "i_jepa": lambda weights: {"encoder": add_prefix(weights, "module."), "epoch": 3},
    "data_parallel": lambda weights: add_prefix(weights, "module."),
    "training_checkpoint": lambda weights: {"model": weights, "optimizer": {}, "epoch": 3},
}


@pytest.mark.parametrize("convert", PUBLISHER_LAYOUTS.values(), ids=PUBLISHER_LAYOUTS)
def test_publisher_layout_loads_only_if_complete(convert, weights, tmp_path):
    state_dict, path = safetensors.torch.load_file(weights("test_vit")), str(tmp_path / "w.pth")
    torch.save(convert(state_dict), path)
    expected = open_encoder("test_vit", SPATIAL_SIZE, weights("test_vit"))
    encoder = open_encoder("test_vit", SPATIAL_SIZE, path)
    assert encoder.digest == expected.digest
    assert not any(layer._load_state_dict_post_hooks for layer in encoder.members[0].network.modules())
    del state_dict["blocks.1.norm1.bias"]
    torch.save(convert(state_dict), path)
    with pytest.raises(UserError, match=r"mismatched key blocks\.1\.norm1\.bias"):
        open_encoder("test_vit", SPATIAL_SIZE, path)


def test_jax_file_loads_only_if_complete(monkeypatch, tmp_path):
    override_model_arguments(monkeypatch, depth=0)
    shapes = {"embedding/kernel": (16, 16, 3, 64), "embedding/bias": (64,), "cls": (1, 1, 64)}
    shapes |= {"Transformer/posembed_input/pos_embedding": (1, 5, 64)}
    shapes |= {"Transformer/encoder_norm/scale": (64,), "Transformer/encoder_norm/bias": (64,)}
    arrays = {key: np.full(shape, 7, np.float32) for key, shape in shapes.items()}
    np.savez(path := str(tmp_path / "w.npz"), **arrays)
    assert all((parameter == 7).all() for parameter in open_encoder("test_vit", (32, 32), path).parameters())
    del arrays["cls"]
    np.savez(path, **arrays)
    with pytest.raises(UserError, match="does not contain the weights of test_vit"):
        open_encoder("test_vit", (32, 32), path)


def test_missing_batch_norm_statistics_are_rejected(weights, tmp_path):
    state_dict = safetensors.torch.load_file(weights("test_resnet"))
    del state_dict["bn1.running_var"]
    torch.save(state_dict, tmp_path / "w.pt")
    with pytest.raises(UserError, match=r"mismatched key bn1\.running_var"):
        open_encoder("test_resnet", SPATIAL_SIZE, str(tmp_path / "w.pt"))


@pytest.mark.parametrize(
    ("error_class", "message"),
    [
        (errors.GatedRepoError, "is gated: request access at https://huggingface.co/.*HF_TOKEN"),
        (errors.RepositoryNotFoundError, "does not exist or is private.*HF_TOKEN"),
        (errors.LocalEntryNotFoundError, "cannot download .* Download it from https://huggingface.co/"),
    ],
)
@pytest.mark.parametrize("name", ["test_vit", "hf-hub:publisher/clip"])
def test_download_error_states_remedy(name, error_class, message, monkeypatch, tmp_path):
    def raise_error(*_, **__):
        raise error_class.__new__(error_class, "a long message " * 30)  # the constructors require a response

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.hf_hub_download", raise_error)
    monkeypatch.setattr("timm.models._hub.hf_hub_download", raise_error)
    with pytest.raises(UserError, match=message):
        open_encoder(name, SPATIAL_SIZE)
