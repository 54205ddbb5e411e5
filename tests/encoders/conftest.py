import functools

import pytest
import safetensors.torch
import torch

from fastda.encoders import open_encoder
from fastda.models import backbones

SPATIAL_SIZE = (32, 48)


@pytest.fixture(autouse=True)
def _isolate_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.delenv("FASTDA_CACHE_GB", raising=False)


@pytest.fixture(scope="session")
def weights(tmp_path_factory):
    """Return a function that saves random weights for a timm model, with no bias at 0 and no scale at 1."""

    @functools.cache
    def write_weights(name, seed=0):
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            network = backbones.create_backbone(name, SPATIAL_SIZE, pretrained=False)
            for parameter in network.parameters():
                parameter.data += torch.randn_like(parameter) * (0.2 if parameter.ndim == 1 else 0.05)
        path = tmp_path_factory.mktemp("weights") / "model.safetensors"
        safetensors.torch.save_file(network.state_dict(), path)
        return str(path)

    return write_weights


@pytest.fixture(scope="session")
def create_encoder(weights):
    def build_encoder(name="test_vit", seed=0):
        return open_encoder(name, SPATIAL_SIZE, "+".join(weights(part, seed) for part in name.split("+")))

    return build_encoder


@pytest.fixture
def pixels():
    return torch.randn(5, 3, *SPATIAL_SIZE)
