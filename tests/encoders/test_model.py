import shutil

import pytest
import torch
import torch.nn.functional as F

from fastda.encoders import load_encoder, open_encoder, serialise_encoder
from fastda.errors import UserError
from fastda.models import backbones
from tests.encoders.conftest import SPATIAL_SIZE

COMBINED_NAME = "test_vit+resnet10t"  # they normalise their images differently


def normalize_pixels(unit_pixels, preprocess):
    return (unit_pixels - torch.tensor(preprocess.mean)[:, None, None]) / torch.tensor(preprocess.std)[:, None, None]


@pytest.mark.slow
def test_each_member_uses_its_native_normalisation(create_encoder, weights):
    encoder, unit_pixels, names = (
        create_encoder(COMBINED_NAME),
        torch.rand(3, 3, *SPATIAL_SIZE),
        COMBINED_NAME.split("+"),
    )
    inputs = [normalize_pixels(unit_pixels, backbones.get_preprocess(name, SPATIAL_SIZE)) for name in names]
    assert not torch.allclose(*inputs)
    member_outputs = [
        backbones.create_backbone(name, SPATIAL_SIZE, weights(name)).eval()(x)
        for name, x in zip(names, inputs, strict=True)
    ]
    features = encoder(normalize_pixels(unit_pixels, encoder.preprocess))
    torch.testing.assert_close(features, torch.cat([F.normalize(part) for part in member_outputs], 1))
    assert features.shape == (3, encoder.size)


def test_encoder_stays_frozen_in_training_mode(create_encoder, pixels):
    encoder = create_encoder("test_resnet")
    before = encoder(pixels)
    assert torch.equal(torch.nn.Sequential(encoder).train()(pixels), before)
    assert not before.requires_grad


def test_encoder_round_trips_through_file(create_encoder, pixels, tmp_path):
    encoder, path = create_encoder("test_vit+test_resnet"), tmp_path / "encoder.safetensors"
    path.write_bytes(serialise_encoder(encoder))
    restored = load_encoder(encoder.name, SPATIAL_SIZE, path)
    assert torch.equal(restored(pixels), encoder(pixels))
    assert (restored.digest, restored.preprocess) == (encoder.digest, encoder.preprocess)
    with pytest.raises(UserError, match="does not contain the weights of test_vit"):
        load_encoder("test_vit", SPATIAL_SIZE, path)
    (truncated := tmp_path / "cut").write_bytes(path.read_bytes()[:-9])
    for invalid_path in (truncated, tmp_path / "missing"):
        with pytest.raises(UserError, match="cannot read the encoder's weights"):
            load_encoder(encoder.name, SPATIAL_SIZE, invalid_path)


def test_digest_matches_format_2(create_encoder):
    """Stored runs and cached features are identified by this value, which the format 2 release computes too."""
    encoder = create_encoder()
    encoder.load_state_dict({name: torch.ones_like(tensor) for name, tensor in encoder.state_dict().items()})
    assert encoder.digest == encoder.members[0].digest == "4596d536c52df42057818f91fdc75b54"


def test_digest_changes_with_weights(create_encoder):
    encoder, other = create_encoder(), create_encoder(seed=1)
    assert encoder.digest == create_encoder().digest != other.digest
    encoder.load_state_dict(other.state_dict())
    assert encoder.digest == other.digest


def test_cached_weights_load_without_hub_request(create_encoder, weights, tmp_path, monkeypatch):
    repository = tmp_path / f"models--{backbones.get_pretrained_config('test_vit').hf_hub_id.replace('/', '--')}"
    (repository / "snapshots" / "abc").mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("abc")
    shutil.copy(weights("test_vit"), repository / "snapshots" / "abc" / "model.safetensors")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(backbones, "_download_model", lambda *_: pytest.fail("the hub was asked"))
    assert open_encoder("test_vit", SPATIAL_SIZE).digest == create_encoder().digest


def test_invalid_encoder_name_and_weights_are_rejected(weights):
    with pytest.raises(UserError, match="did you mean 'resnet50'"):
        open_encoder("test_vit+resnet5o", SPATIAL_SIZE)
    with pytest.raises(UserError, match="must name 2 files"):
        open_encoder(COMBINED_NAME, SPATIAL_SIZE, weights("test_vit"))


@pytest.mark.slow
def test_encoder_exports_with_dynamic_batch_size(create_encoder, pixels):
    encoder = create_encoder("test_vit+test_resnet")
    program = torch.export.export(encoder, (pixels[:2],), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    torch.testing.assert_close(program.module()(pixels), encoder(pixels))
