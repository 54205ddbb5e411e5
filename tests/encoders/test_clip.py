import json
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from PIL import Image

from fastda.encoders import create_encoder, load_encoder, open_encoder, serialise_encoder
from fastda.errors import UserError
from fastda.models import clip
from fastda.sweep.identity import hash_file_settings
from tests.encoders.conftest import SPATIAL_SIZE
from tests.support.clip import TEXT_CONFIG, write_tiny_clip

pytestmark = pytest.mark.slow  # importing open_clip
MODEL_CONFIGS = {
    "transformer": {},
    "quick_gelu": {"quick_gelu": True},
    "resnet": {"vision_cfg": {"image_size": 32, "layers": [1, 1, 1, 1], "width": 4}},
    "timm": {"custom_text": True, "vision_cfg": {"image_size": 32, "timm_model_name": "test_resnet"}},
}


@pytest.fixture
def clip_name(tmp_path):
    return write_tiny_clip(tmp_path / "clip")


@pytest.mark.parametrize("model_config", MODEL_CONFIGS.values(), ids=MODEL_CONFIGS)
def test_image_and_class_name_embeddings_match_open_clip(tmp_path, model_config):
    import open_clip

    name, images = write_tiny_clip(tmp_path / "clip", **model_config), torch.randn(3, 3, 32, 32)
    encoder, reference = open_encoder(name, (32, 32)), open_clip.create_model(name).eval()
    torch.testing.assert_close(encoder(images), reference.encode_image(images, normalize=True))
    assert encoder.preprocess.mean == open_clip.OPENAI_DATASET_MEAN
    tokens = open_clip.get_tokenizer(name)(["a photo of a desk lamp.", "a photo of a {0}."])
    (embeddings,) = encoder.embed_class_names(["desk_lamp", "{0}"])
    torch.testing.assert_close(embeddings, reference.encode_text(tokens, normalize=True))


def test_joined_encoder_reports_columns_and_text_embeddings_by_member(clip_name, weights):
    clip_weights = clip.find_file(clip_name, clip.WEIGHTS_FILENAMES)
    random_state = torch.get_rng_state()
    encoder = open_encoder(f"test_vit+{clip_name}", SPATIAL_SIZE, f"{weights('test_vit')}+{clip_weights}")
    timm_embeddings, clip_embeddings = encoder.embed_class_names([f"c{index}" for index in range(70)])
    assert encoder.column_ranges == (range(64), range(64, 80))
    assert timm_embeddings is None and clip_embeddings.shape == (70, 16)
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize("spatial_size", [(12, 12), (20, 90), (75, 50)])
def test_other_image_sizes_are_resized_to_native_size(clip_name, spatial_size):
    images = torch.randn(1, 3, *spatial_size)
    channels = [Image.fromarray(channel.numpy()).resize((32, 32), Image.Resampling.BICUBIC) for channel in images[0]]
    expected = open_encoder(clip_name, (32, 32))(torch.from_numpy(np.stack(channels))[None])
    torch.testing.assert_close(open_encoder(clip_name, spatial_size)(images), expected, atol=1e-4, rtol=0)


def test_stored_encoder_needs_neither_model_directory_nor_text_tower(tmp_path, pixels):
    encoder = open_encoder(write_tiny_clip(tmp_path / "clip", quick_gelu=True), SPATIAL_SIZE)
    (path := tmp_path / "encoder.safetensors").write_bytes(serialise_encoder(encoder))
    shutil.rmtree(tmp_path / "clip")
    restored = load_encoder(encoder.name, SPATIAL_SIZE, path)
    assert torch.equal(restored(pixels), encoder(pixels)) and restored.digest == encoder.digest
    assert restored.embed_class_names(["cat"]) == [None]
    assert all(".visual." in key for key in safetensors.torch.load_file(path))


def test_digest_and_sweep_identity_cover_configuration_and_weights(tmp_path):
    digests, identities = set(), set()
    for options in ({}, {"quick_gelu": True}, {"seed": 1}):
        name = write_tiny_clip(tmp_path / "clip", **options)
        digests.add(open_encoder(name, SPATIAL_SIZE).members[0].digest)
        identities.add(hash_file_settings({"encoder": f"test_vit+{name}"})["encoder"])
    assert len(digests) == len(identities) == 3


def test_model_with_third_party_tokenizer_has_only_image_features(tmp_path):
    name = write_tiny_clip(tmp_path / "clip", text_cfg=TEXT_CONFIG | {"hf_tokenizer_name": "publisher/tokenizer"})
    assert open_encoder(name, SPATIAL_SIZE).embed_class_names(["cat"]) == [None]


def test_cached_repository_loads_without_request(clip_name, tmp_path, monkeypatch):
    repository = tmp_path / "hub" / "models--publisher--clip"
    shutil.copytree(tmp_path / "clip", repository / "snapshots" / "abc")
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("abc")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *_, **__: pytest.fail("a request was made"))
    encoder = open_encoder("hf-hub:publisher/clip", SPATIAL_SIZE)
    assert encoder.digest == open_encoder(clip_name, SPATIAL_SIZE).digest
    torch.testing.assert_close(F.normalize(embeddings := encoder.embed_class_names(["cat"])[0]), embeddings)


def test_invalid_model_directories_are_rejected(clip_name, tmp_path, weights):
    with pytest.raises(UserError, match="does not contain the weights of local-dir"):
        open_encoder(clip_name, SPATIAL_SIZE, weights("test_vit"))
    (tmp_path / "clip" / clip.WEIGHTS_FILENAMES[0]).unlink()
    with pytest.raises(UserError, match=r"it has no open_clip_model\.safetensors"):
        open_encoder(clip_name, SPATIAL_SIZE)
    with pytest.raises(UserError, match=r"it has no open_clip_config\.json"):
        open_encoder(f"local-dir:{tmp_path}", SPATIAL_SIZE)
    remote_tower = {"embed_dim": 4, "vision_cfg": {"timm_model_name": "hf-hub:publisher/tower"}}
    for content, message in (
        ("{", "is not the configuration"),
        (json.dumps({"model_cfg": {"audio_cfg": {}}}), "is not the configuration"),
        (json.dumps({"model_cfg": remote_tower}), "timm has no model 'hf-hub:publisher/tower'"),
    ):
        (tmp_path / "clip" / clip.CONFIG_FILENAME).write_text(content)
        with pytest.raises(UserError, match=message):
            create_encoder(clip_name, SPATIAL_SIZE)
