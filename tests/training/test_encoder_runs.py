"""Runs on a frozen encoder, whose stored model maps pixels to labels."""

import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import timm
import torch
from safetensors.torch import save_file

import fastda
from fastda import encoders
from fastda.encoders.run_encoder import load_run_encoder
from fastda.errors import UserError
from fastda.export import export
from fastda.models import clip
from fastda.storage.checkpoint import read_checkpoint
from fastda.storage.run_directory import ENCODER_FILE
from fastda.training.trainer import Trainer
from tests.support.clip import write_tiny_clip
from tests.support.runs import find_differing_tensors, resolve_run_settings


@pytest.fixture(scope="module")
def encoder_settings(image_directories, tmp_path_factory):
    torch.manual_seed(0)
    save_file(
        timm.create_model("test_vit").state_dict(), weights := tmp_path_factory.mktemp("encoder") / "w.safetensors"
    )
    return image_directories | {"encoder": "test_vit", "weights": weights, "image_size": 32, "steps": 12, "quiet": True}


@pytest.fixture(autouse=True)
def _isolate_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def assert_onnx_matches_model(model, data, path):
    x = torch.cat(list(model.iter_batches(data)))
    pixels = x * torch.tensor(model.preprocess.std).view(3, 1, 1) + torch.tensor(model.preprocess.mean).view(3, 1, 1)
    (exported,) = onnxruntime.InferenceSession(export(model, path)).run(None, {"images": pixels.numpy()})
    np.testing.assert_allclose(exported, model(x).softmax(1).detach(), atol=1e-3)
    assert [model.classes[k] for k in exported.argmax(1)] == model.predict(data)


def test_user_photos_default_to_frozen_encoder_unless_model_is_set(tmp_path):
    np.savez(photos := tmp_path / "photos.npz", images=np.zeros((2, 100, 120, 3), "u1"), labels=[0, 1])

    def resolve_model_settings(**arguments):
        config = resolve_run_settings({"source": photos, "target": photos} | arguments)[0]
        return config.encoder, config.model, config.spatial_size, config.augment

    assert (
        resolve_model_settings()
        == resolve_model_settings(device="cuda")
        == (encoders.DEFAULT_ENCODER, "mlp", (224, 224), False)
    )
    assert resolve_model_settings(model=encoders.DINOV2_ENCODER) == (None, encoders.DINOV2_ENCODER, (224, 224), True)
    assert resolve_model_settings(weights="dinov2.safetensors") == (encoders.DINOV2_ENCODER, "mlp", (224, 224), False)


def test_default_encoder_keeps_shape_of_oblong_photos(tmp_path):
    np.savez(photos := tmp_path / "photos.npz", images=np.zeros((2, 100, 400, 3), "u1"), labels=[0, 1])
    config = resolve_run_settings({"source": photos, "target": photos})[0]
    assert (config.encoder, config.spatial_size) == (encoders.DEFAULT_ENCODER, (112, 448))


@pytest.mark.slow
def test_run_resumes_refines_and_exports_without_cache_or_weights_file(encoder_settings, tmp_path):
    weights = shutil.copy(encoder_settings["weights"], tmp_path)
    run = fastda.train(out=tmp_path / "run", **encoder_settings | {"weights": weights})
    assert find_differing_tensors(run, fastda.train(out=tmp_path / "warm", **encoder_settings)) == []
    shutil.rmtree(tmp_path / "cache")
    (tmp_path / "w.safetensors").unlink()
    assert fastda.train(resume=run, steps=13, quiet=True).summary["target_accuracy"] == 100
    model = fastda.load(fastda.refine(run, out=tmp_path / "refined", quiet=True))
    assert fastda.evaluate(model)["accuracy"] == 100
    assert_onnx_matches_model(model, encoder_settings["target"], tmp_path / "m.onnx")


@pytest.mark.slow
def test_prediction_reads_cache_and_encodes_ambiguous_samples_in_fp32(encoder_settings, monkeypatch, tmp_path):
    monkeypatch.setattr("fastda.encoders.runner.choose_dtype", lambda *_: (torch.bfloat16, "bf16"))
    run, target = fastda.train(out=tmp_path / "run", **encoder_settings | {"steps": 1}), encoder_settings["target"]
    images = torch.cat(list((model := fastda.load(run)).iter_batches(target)))
    expected = model(images).softmax(1)
    with monkeypatch.context() as patch:
        patch.setattr("fastda.encoders.runner._encode_micro_batch", None)  # only the cache is read
        patch.setattr("fastda.inference.MIN_TOP2_RATIO", 1)
        patch.setattr("fastda.inference._FILES_PER_CHUNK", 5)
        assert 1e-5 < (model.probabilities(target, batch_size=2) - expected).abs().max() < 0.05
    monkeypatch.setattr("fastda.inference.MIN_TOP2_RATIO", 1e9)
    for data in (target, images):
        torch.testing.assert_close(model.probabilities(data), expected)

    del (checkpoint := read_checkpoint(run.path))["preprocess"]["reducing_gap"]  # as in format 2
    assert model.network.features[0].preprocess.reducing_gap
    assert load_run_encoder(run, checkpoint).preprocess.reducing_gap is None


@pytest.mark.slow
def test_corrupt_encoder_file_and_encoder_with_backbone_are_rejected(encoder_settings, tmp_path):
    run = fastda.train(out=tmp_path / "run", **encoder_settings | {"steps": 1})
    file = run.path / ENCODER_FILE
    file.chmod(0o644)
    file.write_bytes(file.read_bytes()[:-4] + b"\1\2\3\4")
    with pytest.raises(UserError, match="corrupt"):
        fastda.load(run)
    with pytest.raises(UserError, match="are mutually exclusive"):
        fastda.train(out=tmp_path / "both", model="resnet18", **encoder_settings)


@pytest.mark.parametrize("image_size", [14, 56, 64])
def test_small_image_size_keeps_default_encoder_for_photos(tmp_path, image_size):
    np.savez(photos := tmp_path / "photos.npz", images=np.zeros((2, 100, 120, 3), "u1"), labels=[0, 1])
    settings = {"source": photos, "target": photos, "image_size": image_size}
    config = resolve_run_settings(settings)[0]
    assert (config.encoder, config.spatial_size) == (encoders.DEFAULT_ENCODER, (image_size, image_size))
    for arguments, model in (({"model": "small"}, "small"), ({"method": "fixmatch"}, "fast")):
        config = resolve_run_settings(settings | arguments)[0]
        assert (config.encoder, config.model) == (None, model)


def interrupt_at_step_0(monkeypatch, **settings):
    def raise_interrupt(self):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Trainer, "fit", raise_interrupt)
        fastda.train(**settings)
    assert read_checkpoint(settings["out"])["training"]["step"] == 0


@pytest.mark.slow
@pytest.mark.parametrize("change", ["replace_weights", "delete_weights", "delete_stored_encoder"])
def test_resume_at_step_0_equals_uninterrupted_run(encoder_settings, tmp_path, monkeypatch, change):
    weights, run = Path(shutil.copy(encoder_settings["weights"], tmp_path)), tmp_path / "run"
    expected = fastda.train(out=tmp_path / "expected", **encoder_settings)
    interrupt_at_step_0(monkeypatch, out=run, **encoder_settings | {"weights": weights})
    (run / ENCODER_FILE if change == "delete_stored_encoder" else weights).unlink()
    if change == "replace_weights":
        save_file(timm.create_model("test_vit").state_dict() | {"cls_token": torch.ones(1, 1, 64)}, weights)
    assert find_differing_tensors(fastda.train(resume=run, quiet=True), expected) == []
    assert (run / ENCODER_FILE).samefile(expected.path / ENCODER_FILE)


@pytest.mark.slow
def test_resume_without_stored_encoder_rejects_changed_weights(encoder_settings, tmp_path, monkeypatch):
    weights, run = shutil.copy(encoder_settings["weights"], tmp_path), tmp_path / "run"
    interrupt_at_step_0(monkeypatch, out=run, **encoder_settings | {"weights": weights})
    (run / ENCODER_FILE).unlink()
    save_file(timm.create_model("test_vit").state_dict() | {"cls_token": torch.ones(1, 1, 64)}, weights)
    with pytest.raises(UserError, match="differs from the encoder that the run started with"):
        fastda.train(resume=run, quiet=True)


@pytest.mark.slow
def test_copied_run_with_open_clip_member_is_self_contained(encoder_settings, tmp_path, caplog):
    name = write_tiny_clip(tmp_path / "clip")
    weights = f"{encoder_settings['weights']}+{clip.find_file(name, clip.WEIGHTS_FILENAMES)}"
    settings = encoder_settings | {"encoder": f"test_vit+{name}", "weights": weights, "image_size": 48}
    run = shutil.copytree(fastda.train(out=tmp_path / "run", **settings), tmp_path / "copy")
    for directory in ("run", "clip", "cache"):
        shutil.rmtree(tmp_path / directory)
    assert fastda.train(resume=run, steps=13, quiet=True).summary["target_accuracy"] == 100
    refined = fastda.refine(run, out=tmp_path / "refined", quiet=True)
    assert_onnx_matches_model(fastda.load(refined), encoder_settings["target"], tmp_path / "m.onnx")
    assert not [record for record in caplog.records if record.name.startswith("onnxscript")]
