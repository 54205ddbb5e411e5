"""Fixtures for short training runs on small images. tests/conftest.py registers them."""

import numpy as np
import pytest
from PIL import Image

import fastda

CLASSES = ("blue", "green", "red")


def create_color_images(count, seed, size=8):
    """Return uint8 images [count, size, size, 3] and labels [count]. The class determines the brightest channel."""
    rng = np.random.default_rng(seed)
    labels = np.arange(count) % 3
    images = rng.integers(120, size=(count, size, size, 3), dtype=np.uint8)
    images[np.arange(count), :, :, 2 - labels] += 120
    return images, labels


@pytest.fixture(scope="session")
def image_directories(tmp_path_factory):
    """The paths of a source and a target directory, each with one subdirectory per class."""
    root = tmp_path_factory.mktemp("images")
    for seed, (domain, count) in enumerate((("renders", 30), ("photos", 23))):
        for i, (image, label) in enumerate(zip(*create_color_images(count, seed), strict=True)):
            (root / domain / CLASSES[label]).mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(root / domain / CLASSES[label] / f"{i}.png")
    return {"source": str(root / "renders"), "target": str(root / "photos")}


@pytest.fixture(scope="session")
def tiny_settings(image_directories):
    """The settings of a run that takes about a second."""
    return image_directories | {
        "width": 4,
        "image_size": 8,
        "batch_size": 4,
        "steps": 6,
        "instance_norm": False,
        "device": "cpu",
    }


@pytest.fixture
def train_run(tiny_settings, tmp_path):
    def train(name="run", method="coda_bn", **settings):
        return fastda.train(method, out=tmp_path / name, quiet=True, **tiny_settings | settings)

    return train
