"""Two domains that need no download: scikit-learn's 1,797 digits, unmodified and blended with its sample photos."""

import numpy as np

from fastda.pipelines.datasets.base import DomainDataset
from fastda.pipelines.preprocess import Preprocess

IMAGE_SIZE = 16
DIGIT_CLASSES = tuple("0123456789")
_SOURCE, _TARGET, _TEST = slice(0, 700), slice(700, 1400), slice(1400, None)  # index ranges after shuffling


def create_digits(split: str) -> DomainDataset:
    return DomainDataset("digits", *_load_digits(_SOURCE if split == "train" else _TEST), DIGIT_CLASSES)


def create_photo_digits(split: str) -> DomainDataset:
    """Blend each digit in yellow with several random photo patches."""
    from sklearn.datasets import load_sample_images

    index_range = _TARGET if split == "train" else _TEST
    pixels, labels = (np.concatenate([part] * (4 if split == "train" else 2)) for part in _load_digits(index_range))
    photos = np.stack(load_sample_images().images)  # uint8 [2, 427, 640, 3]
    generator = np.random.RandomState(
        index_range.start
    )  # numpy keeps this generator's stream the same in every version
    corners = generator.randint(0, (2, photos.shape[1] - IMAGE_SIZE, photos.shape[2] - IMAGE_SIZE), (len(pixels), 3))
    patches = np.stack([photos[photo, y : y + IMAGE_SIZE, x : x + IMAGE_SIZE] for photo, y, x in corners])
    return DomainDataset(
        "digits_photo", np.rint(0.6 * patches + 0.4 * pixels * (1, 1, 0)).astype(np.uint8), labels, DIGIT_CLASSES
    )


def _load_digits(index_range: slice) -> tuple[np.ndarray, np.ndarray]:
    from sklearn.datasets import load_digits

    data = load_digits()  # [1797, 8, 8], 0 to 16
    indices = np.random.RandomState(0).permutation(len(data.target))[index_range]
    pixels = np.rint(data.images[indices, ..., None] * 255 / 16).astype(np.uint8)
    return Preprocess(IMAGE_SIZE).apply_to_array(pixels).numpy(), data.target[indices].astype(np.int64)
