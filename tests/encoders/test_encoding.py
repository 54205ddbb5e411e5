import dataclasses
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from fastda.encoders import encode_dataset, encoding
from fastda.encoders.runner import Runner
from fastda.errors import UserError
from fastda.pipelines.datasets.base import DomainDataset, FileList
from fastda.pipelines.loaders.data_loader import load_evaluation_batches


@pytest.fixture(scope="module")
def encoder(create_encoder):
    return create_encoder()


@pytest.fixture
def photos():
    return np.random.default_rng(0).integers(256, size=(7, 4, 5, 3), dtype=np.uint8).repeat(9, 1).repeat(9, 2)


@pytest.fixture
def pop_encoded_count(monkeypatch):
    """Return a function that returns and resets the number of images encoded."""
    counts, start = [], Runner._submit_batch
    monkeypatch.setattr(Runner, "_submit_batch", lambda self, images: counts.append(len(images)) or start(self, images))
    return lambda: sum(counts.pop() for _ in range(len(counts)))


def write_dataset(path, photos=()):
    path.mkdir(exist_ok=True)
    for i, photo in enumerate(photos):
        Image.fromarray(photo).save(path / f"{i}.png")
    return DomainDataset(path.name, FileList.pack(path, sorted(file.name for file in path.iterdir())))


def test_all_storage_types_match_reference_features(encoder, photos, tmp_path, device, pop_encoded_count):
    array, dataset = (
        DomainDataset("array", photos),
        DomainDataset("dataset", [Image.fromarray(photo) for photo in photos]),
    )
    expected = encoder(next(load_evaluation_batches(array, encoder.preprocess, 7, "cpu"))).numpy()
    for images in (array, write_dataset(tmp_path / "files", photos), dataset):
        uncached = encode_dataset(encoder, images, device)
        assert uncached.dtype == np.float32 and np.linalg.norm(uncached - expected, axis=1).max() < 0.03
        assert pop_encoded_count() == 7
        assert np.array_equal(encode_dataset(encoder, images, device), uncached)
        assert pop_encoded_count() == (7 if images is dataset else 0)


def test_only_new_images_are_encoded_after_directory_changes(encoder, photos, tmp_path, pop_encoded_count, monkeypatch):
    encode_dataset(encoder, write_dataset(tmp_path / "a", photos[:4]), "cpu")
    shutil.move(tmp_path / "a", tmp_path / "b")
    assert pop_encoded_count() == 4
    grown = write_dataset(tmp_path / "b", photos[[5, 1, 0, 6, 3]])
    features = encode_dataset(encoder, grown, "cpu")
    assert pop_encoded_count() == 2
    monkeypatch.setenv("FASTDA_CACHE_GB", "0")
    assert np.array_equal(encode_dataset(encoder, grown, "cpu"), features)
    assert pop_encoded_count() == 5


def test_joined_encoders_encode_only_uncached_members(create_encoder, photos, pop_encoded_count, monkeypatch):
    first, second, joined = map(create_encoder, ("test_vit", "resnet10t", "test_vit+resnet10t"))
    encode_dataset(first, DomainDataset("head", photos[:4]), "cpu")
    encode_dataset(second, DomainDataset("middle", photos[2:5]), "cpu")
    widths, gather_features = [], Runner._gather_features

    def record_widths(self, micro_batches):
        batch = gather_features(self, micro_batches)
        widths.extend([batch.shape[1]] * len(batch))
        return batch

    monkeypatch.setattr(Runner, "_gather_features", record_widths)
    features = encode_dataset(joined, dataset := DomainDataset("all", photos), "cpu")
    assert sorted(widths) == sorted([first.size] + [second.size] * 2 + [joined.size] * 2)
    expected = joined(next(load_evaluation_batches(dataset, joined.preprocess, 7, "cpu"))).numpy()
    assert np.linalg.norm(features - expected, axis=1).max() < 0.05
    pop_encoded_count()
    for member_encoder, columns in zip((first, second), joined.column_ranges, strict=True):
        assert np.array_equal(encode_dataset(member_encoder, dataset, "cpu"), features[:, columns])
    assert pop_encoded_count() == 0


def test_cache_key_covers_weights_range_shape_crop_and_precision(create_encoder, photos, pop_encoded_count):
    encoder, images = create_encoder(), DomainDataset("deep", photos.astype(np.uint16) * 16)
    encode_dataset(encoder, images, "cpu")
    encode_dataset(create_encoder(seed=1), images, "cpu")
    encode_dataset(encoder, dataclasses.replace(images, value_range=(0, 65535)), "cpu")
    encode_dataset(encoder, DomainDataset("turned", images.images.reshape(7, 45, 36, 3)), "cpu")
    encoder.preprocess = dataclasses.replace(encoder.preprocess, crop_fraction=0.5)
    encode_dataset(encoder, images, "cpu")
    encode_dataset(encoder, images, "cpu", precision="fp32" if encoding.get_precision("cpu") == "bf16" else "bf16")
    assert pop_encoded_count() == 6 * 7


def test_large_jpeg_is_decoded_at_reduced_size_under_its_own_cache_key(create_encoder, photos, tmp_path):
    Image.fromarray(photos[0]).resize((640, 600)).save(tmp_path / "large.jpg", quality=95)
    encoder, dataset = create_encoder(), DomainDataset("large", FileList.pack(tmp_path, ["large.jpg"]))
    assert dataset.load_image(0, encoder.preprocess.min_decoded_size).size == (160, 150)
    reduced = encode_dataset(encoder, dataset, "cpu", precision="fp32")
    encoder.preprocess = dataclasses.replace(encoder.preprocess, reducing_gap=None)
    assert 0 < np.linalg.norm(reduced - encode_dataset(encoder, dataset, "cpu", precision="fp32")) < 0.02


def test_uncached_images_use_dataset_value_range(encoder, photos, monkeypatch):
    high_depth = photos.astype(np.uint16) * 256
    high_depth[-1] //= 32  # its own fitted range would be narrower
    encode_dataset(encoder, DomainDataset("most", high_depth[:-1]), "cpu")
    grown = encode_dataset(encoder, DomainDataset("all", high_depth), "cpu")
    monkeypatch.setenv("FASTDA_CACHE_GB", "0")
    assert np.array_equal(grown, encode_dataset(encoder, DomainDataset("all", high_depth), "cpu"))


def test_cache_is_flushed_incrementally(encoder, photos, pop_encoded_count, monkeypatch):
    images, cached_counts = DomainDataset("photos", photos), []

    def load_then_interrupt(*arguments):
        yield from list(load_evaluation_batches(*arguments))[:3]
        options = encoder.preprocess, torch.device("cpu"), "auto", encoding.get_precision("cpu")
        keys = encoding._compute_cache_keys(images, encoding._describe_encoding(encoder.members[0], *options), None)
        cached_counts.append(
            encoding.FeatureCache().read(keys, np.empty((7, encoder.size), np.float32)).sum()
        )  # before the final flush
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Runner, "batch_size", 2)
        patch.setattr(encoding, "_FLUSH_INTERVAL", -1)
        patch.setattr(encoding, "load_evaluation_batches", load_then_interrupt)
        encode_dataset(encoder, images, "cpu")
    assert cached_counts == [4] and pop_encoded_count() == 6
    encode_dataset(encoder, images, "cpu")
    assert pop_encoded_count() == 3


def test_non_finite_features_are_rejected(create_encoder, photos):
    broken = create_encoder()
    broken.members[0].network.cls_token.fill_(torch.nan)
    for _ in range(2):  # the second call verifies that they were not cached
        with pytest.raises(UserError, match="NaN or infinite values for image 0 of photos"):
            encode_dataset(broken, DomainDataset("photos", photos), "cpu")
