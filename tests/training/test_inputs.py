"""Feature vectors, non-square images and non-RGB channel counts, from training to export."""

import json

import numpy as np
import onnxruntime
import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch import nn
from torch.utils.data import TensorDataset

import fastda
from fastda.errors import UserError
from fastda.export import export
from fastda.methods import METHODS
from fastda.models import backbones
from fastda.pipelines.preprocess import UNIFORMS_PER_CROP, Preprocess
from tests.support.fixtures import create_color_images
from tests.support.runs import find_differing_tensors, resolve_run_settings


def create_gaussian_features(count, seed):
    """Return features [count, 6] with very different column scales, and labels of three classes."""
    labels = np.arange(count) % 3
    features = np.random.default_rng(seed).normal(size=(count, 6)) + 5 * np.eye(3, 6)[labels]
    return (features * [1e-3, 1, 1e3, 1, 1, 1] + 7).astype("f4"), labels


@pytest.fixture
def write_npz(tmp_path):
    def save(name, **arrays):
        np.savez(tmp_path / f"{name}.npz", **arrays)
        return str(tmp_path / f"{name}.npz")

    return save


@pytest.fixture
def run_training(tmp_path):
    def train(method="coda_bn", out="run", **settings):
        return fastda.train(method, out=tmp_path / out, quiet=True, **{"steps": 2, "batch_size": 4} | settings)

    return train


@pytest.fixture
def vectors(write_npz):
    return {
        role: write_npz(role, features=x, labels=y)
        for role, (x, y) in (("source", create_gaussian_features(90, 0)), ("target", create_gaussian_features(60, 1)))
    }


def resolve_config(**settings):
    return resolve_run_settings(settings)[0]


def run_onnx_export(model, path, x):
    session = onnxruntime.InferenceSession(export(model, path))
    metadata = json.loads(session.get_modelmeta().custom_metadata_map["preprocess"])
    return session.run(None, {session.get_inputs()[0].name: x})[0], metadata


@pytest.mark.parametrize(
    "method", [name for name, method_class in METHODS.items() if method_class.uses_source and name != "fixmatch"]
)
@pytest.mark.slow
def test_every_method_learns_vectors(method, vectors, run_training):
    assert run_training(method, steps=25, batch_size=16, **vectors).summary["target_accuracy"] > 90


@pytest.mark.slow
def test_feature_run_resumes_refines_exports_and_evaluates(vectors, run_training, tmp_path):
    trained, resumable = (
        run_training(steps=8, lr_decay=0, **vectors),
        run_training("vada", out="part", steps=4, **vectors),
    )
    assert fastda.train(resume=resumable, steps=5, quiet=True).summary["steps"] == 5
    model, (x, _) = (
        fastda.load(fastda.refine(trained, out=tmp_path / "refined", quiet=True)),
        create_gaussian_features(60, 1),
    )
    expected = model.probabilities(vectors["target"])
    torch.testing.assert_close(model(torch.from_numpy(x)).softmax(-1), expected)
    torch.testing.assert_close(model.probabilities(x[0]), expected[:1])
    np.testing.assert_allclose(run_onnx_export(model, tmp_path / "m.onnx", x)[0], expected, atol=1e-4)
    assert fastda.evaluate(fastda.load(trained))["accuracy"] == trained.summary["target_accuracy"]
    with pytest.raises(UserError, match=r"expects vectors of 6 values, but .* contains vectors of 5"):
        model.predict(x[:, :5])


def test_feature_dataset_matches_npz_and_is_not_mutated(vectors, run_training):
    (x, y), (other, _) = create_gaussian_features(90, 0), create_gaussian_features(60, 1)
    source = TensorDataset(torch.tensor(x), torch.tensor(y))
    assert (
        find_differing_tensors(run_training(**vectors), run_training(out="datasets", source=source, target=list(other)))
        == []
    )
    assert np.array_equal(source.tensors[0], x)


def test_mixed_input_types_are_rejected(vectors, write_npz, run_training):
    pixels, labels = create_color_images(6, 0)
    images = write_npz("images", images=pixels, labels=labels)
    floats = TensorDataset(torch.randn(6, 3, 8, 8), torch.tensor(labels))
    with pytest.raises(UserError, match=r"contains vectors of 6 values, and .* images"):
        run_training(source=vectors["source"], target=images)
    with pytest.raises(UserError, match="already normalised"):
        run_training(source=floats, target=floats, target_test=images)
    with pytest.raises(UserError, match="small takes images"):
        run_training(model="small", **vectors)


def test_image_size_outlier_does_not_change_defaults(image_directories, tmp_path):
    for i, side in enumerate([16] * 7 + [17]):
        (tmp_path / "ab"[i % 2]).mkdir(exist_ok=True)
        Image.new("RGB", (side, 16)).save(tmp_path / "ab"[i % 2] / f"{i}.png")
    config = resolve_config(source=tmp_path, target=tmp_path, width=4)
    assert (config.model, config.spatial_size, config.augment) == ("small", (16, 16), False)
    assert not resolve_config(source=tmp_path, target=tmp_path, model="resnet18").augment


@pytest.mark.slow
def test_non_square_images_preserve_shape(write_npz, run_training, tmp_path):
    pixels = np.random.default_rng(0).integers(256, size=(6, 10, 30, 3), dtype="u1")
    data = write_npz("wide", images=pixels, labels=np.arange(6) % 2)
    model = fastda.load(run_training(source=data, target=data, width=4))
    x = pixels.transpose(0, 3, 1, 2).astype("f4") / 255
    np.testing.assert_allclose(next(model.iter_batches(data)), 2 * x - 1, atol=1e-6)
    actual, metadata = run_onnx_export(model, tmp_path / "m.onnx", x)
    np.testing.assert_allclose(actual, model.probabilities(data), atol=1e-4)
    assert metadata["shape"] == [3, 10, 30]
    panoramas = write_npz("panoramas", images=np.zeros((2, 100, 600), "u1"), labels=[0, 1])
    assert resolve_config(source=panoramas, target=panoramas, model="resnet18").spatial_size == (96, 544)


@given(st.integers(20, 3000), st.integers(20, 3000), st.sampled_from([(224, 224), (96, 544)]), st.integers(0, 99))
def test_crop_covers_majority_of_image_area(width, height, spatial_size, seed):
    preprocess = Preprocess((3, *spatial_size), crop_fraction=0.95)
    left, top, right, bottom, _ = preprocess.compute_crop(width, height)
    assert (right - left) * (bottom - top) > 0.55 * width * height
    left, top, right, bottom, _ = preprocess.compute_crop(
        width, height, np.random.default_rng(seed).random(UNIFORMS_PER_CROP)
    )
    assert 0 <= left < right <= width and 0 <= top < bottom <= height


@pytest.mark.parametrize("mode", ["center", "squash", "border"])
def test_crops_match_timm(mode):
    name = next(
        n
        for n in timm.list_pretrained()
        if (c := backbones.get_pretrained_config(n)).crop_mode == mode and c.crop_pct <= 1
    )
    pretrained_config, coarse = (
        backbones.get_pretrained_config(name),
        np.random.default_rng(0).integers(256, size=(4, 6, 3), dtype="u1"),
    )
    image = Image.fromarray(coarse).resize((600, 400), Image.Resampling.BICUBIC)
    options = {
        key: getattr(pretrained_config, key) for key in ("mean", "std", "crop_pct", "crop_mode", "interpolation")
    }
    reference = timm.data.create_transform(224, normalize=False, **options)(image).permute(1, 2, 0)
    assert (backbones.get_preprocess(name, (224, 224)).apply(image).float() - reference).abs().mean() < 2


def test_signals_and_bands_are_refused_by_the_built_in_models(write_npz, run_training):
    rng = np.random.default_rng(0)
    for shape, message in (((1000, 1), "signals"), ((8, 8, 4), "fourth channel"), ((8, 8, 6), "6 channels")):
        data = write_npz("data", images=rng.random((2, *shape)), labels=[0, 1])
        with pytest.raises(UserError, match=message):
            run_training(source=data, target=data)


@pytest.mark.parametrize(("data_channels", "model_channels"), [(1, 1), (1, 3), (3, 1), (4, 4), (6, 6)])
@pytest.mark.parametrize("loader", ["resident", "torch"])
def test_user_modules_accept_any_channel_count(data_channels, model_channels, loader, write_npz, run_training):
    pixels = np.random.default_rng(0).integers(256, size=(6, 8, 12, data_channels), dtype="u1")
    data = write_npz("data", images=pixels, labels=np.arange(6) % 2)
    pair = nn.Sequential(nn.Conv2d(model_channels, 4, 3), nn.Flatten()), nn.Linear(4 * 6 * 10, 2)
    run_result = run_training(model=pair, source=data, target=data, loader=loader, instance_norm=True)
    (x,) = fastda.load(run_result, model=pair).iter_batches(data)
    assert x.shape == (6, model_channels, 8, 12) and not run_result.summary["skipped_steps"]
    if data_channels == model_channels:
        np.testing.assert_allclose(x, pixels.transpose(0, 3, 1, 2) / 127.5 - 1, atol=1e-6)


def test_single_image_inputs_yield_one_prediction(train_run):
    model, image = fastda.load(train_run()), create_color_images(1, 0)[0][0]
    expected = model.probabilities(image[None])
    for single_image in (
        image,
        torch.tensor(image).permute(2, 0, 1),
        Image.fromarray(image),
        next(model.iter_batches(image))[0],
    ):
        torch.testing.assert_close(model.probabilities(single_image), expected)
    assert len(model.predict(image[..., 0])) == 1 and len(model.predict(np.zeros((5, 8, 8), "u1"))) == 5
    with pytest.raises(UserError, match="must be normalised"):
        model.predict(torch.tensor(image).permute(2, 0, 1).float())
