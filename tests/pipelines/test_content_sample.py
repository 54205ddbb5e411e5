"""Fingerprints of PyTorch Datasets."""

import random

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import fastda
from fastda.errors import UserError
from fastda.pipelines.datasets.arrays import read_torch_dataset
from fastda.pipelines.datasets.content_sample import are_samples_close, compute_content_sample
from fastda.storage.checkpoint import read_checkpoint
from tests.support.fixtures import create_color_images

IMAGES, LABELS = create_color_images(12, 0)


class TransformedImages(torch.utils.data.Dataset):
    def __init__(self, transform=Image.fromarray, images=IMAGES):
        self.transform, self.images = transform, images

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        return self.transform(self.images[index]), LABELS[index]


def convert_to_float(image):
    return torch.from_numpy(image).permute(2, 0, 1) / 255


def sample_content(*arguments, **options):
    return compute_content_sample(read_torch_dataset(TransformedImages(*arguments, **options)))


@settings(max_examples=20, deadline=None)
@given(st.integers(0, IMAGES.size - 1), st.sampled_from([Image.fromarray, np.copy, convert_to_float]))
def test_any_changed_pixel_of_small_dataset_is_detected(index, transform):
    changed = IMAGES.copy()
    changed.flat[index] ^= 128
    assert not are_samples_close(sample_content(transform), sample_content(transform, changed))


@pytest.mark.parametrize("images", [IMAGES[::-1], IMAGES[:, :, ::-1], IMAGES[..., ::-1], IMAGES[:, :7]])
def test_reordering_mirroring_channel_swap_and_crop_are_detected(images):
    assert not are_samples_close(sample_content(), sample_content(images=images))


def test_float_rounding_is_tolerated_but_rescaling_is_not():
    expected = sample_content(convert_to_float)
    rounded = sample_content(lambda image: convert_to_float(image).nextafter(torch.tensor(2.0)))
    assert rounded != expected and are_samples_close(expected, rounded)
    assert not are_samples_close(expected, sample_content(lambda image: 1.01 * convert_to_float(image)))


@pytest.mark.parametrize("draw", [random.random, np.random.rand, lambda: float(torch.rand(()))])
def test_transform_with_global_generator_is_fingerprinted(draw):
    first, second = (sample_content(lambda image: convert_to_float(image) + draw()) for _ in range(2))
    assert first and first == second


def test_transform_with_private_generator_is_not_fingerprinted():
    generator = np.random.default_rng(0)
    assert sample_content(lambda image: image[::-1] if generator.random() < 0.5 else image, IMAGES[:2]) is None


@pytest.mark.slow
@pytest.mark.parametrize("role", ["source", "target", "labelled_target"])
def test_resume_rejects_changed_dataset(role, train_run):
    datasets = {
        name: TransformedImages(images=create_color_images(12, seed)[0])
        for seed, name in enumerate(("source", "target", "labelled_target"))
    }
    run = train_run(steps=1, **datasets)
    with pytest.raises(UserError, match=f"the {role.replace('_', ' ')}'s examples"):
        fastda.train(resume=run, steps=2, quiet=True, **datasets | {role: TransformedImages(images=255 - IMAGES)})
    assert fastda.train(resume=run, steps=2, quiet=True, **datasets).summary["steps"] == 2


@pytest.mark.slow
@pytest.mark.parametrize("is_new", [False, True])
def test_refinement_recognises_new_target_of_same_length(is_new, train_run, tmp_path):
    run = train_run(source=TransformedImages(), target=TransformedImages(), steps=2)
    target = TransformedImages(images=255 - IMAGES if is_new else IMAGES)
    refined, parent = fastda.refine(run, target=target, out=tmp_path / "refined", quiet=True), read_checkpoint(run)
    expected = parent["predictor"]["weights"] if is_new else parent["groundwork"]["baseline"]
    torch.testing.assert_close(read_checkpoint(refined)["groundwork"]["baseline"], expected, rtol=0, atol=0)
