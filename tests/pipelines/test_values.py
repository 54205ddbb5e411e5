"""Scaling of pixel values that are not 8-bit, with one value range per dataset."""

import struct
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from fastda.errors import UserError
from fastda.pipelines import spec
from fastda.pipelines.datasets import values
from fastda.pipelines.datasets.base import DomainDataset
from fastda.pipelines.preprocess import Preprocess
from fastda.pipelines.task import Task, open_unlabelled
from tests.pipelines.files import load_pixel_values

RAMP = np.linspace(0, 1, 256).reshape(16, 16)


def load_grey_levels(images, i=0):
    return np.asarray(images.load_image(i))[..., 0].astype(int)


def write_colour_png(path, pixels):
    """Write an RGB PNG with 16 bits per channel, which Pillow cannot do."""

    def create_chunk(chunk_type, data):
        return struct.pack(">I", len(data)) + chunk_type + data + struct.pack(">I", zlib.crc32(chunk_type + data))

    header = struct.pack(">IIBBBBB", pixels.shape[1], len(pixels), 16, 2, 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels))
    path.write_bytes(
        b"\x89PNG\r\n\x1a\n" + create_chunk(b"IHDR", header) + create_chunk(b"IDAT", rows) + create_chunk(b"IEND", b"")
    )


@pytest.mark.parametrize(
    ("suffix", "dtype", "black", "white"),
    [
        *((suffix, "u2", 0, 2**bits - 1) for bits in (8, 10, 12, 16) for suffix in ("png", "tif")),
        ("png", "u2", 29_000, 31_000),
        ("tif", "i4", -1024, 3071),
        ("tif", "f4", -1, 1),
    ],
)
def test_high_bit_depth_files_preserve_contrast(suffix, dtype, black, white, tmp_path):
    Image.fromarray((black + RAMP * (white - black)).astype(dtype)).save(tmp_path / f"a.{suffix}")
    assert abs(load_grey_levels(open_unlabelled(tmp_path, ".")) - 255 * RAMP).max() <= 1.01


def test_12_bit_colour_png_is_scaled_to_uint8(tmp_path):
    colour = np.stack([RAMP, RAMP.T, 1 - RAMP], 2)
    write_colour_png(tmp_path / "a.png", np.rint(4095 * colour))
    assert abs(np.asarray(open_unlabelled(tmp_path, ".").load_image(0)) - 255 * colour).max() <= 0.6


def test_dataset_range_ignores_outliers_and_8_bit_files(tmp_path, streamed):
    hot = (4095 * RAMP).astype("u2")
    hot[0, 0] = 65535
    for name, pixels in {"a": hot, "b": (1000 * RAMP).astype("u2"), "c": np.rint(255 * RAMP).astype("u1")}.items():
        Image.fromarray(pixels).save(tmp_path / f"{name}.png")
    actual = load_pixel_values(open_unlabelled(tmp_path, "."), Preprocess(16), "cpu", streamed)
    assert [round(float(image.max())) for image in actual] == [255, 62, 255]


@pytest.mark.parametrize("maximum", [1.0000001, 1.1])
def test_an_overshoot_is_clipped(maximum, tmp_path):
    pixels = np.stack([RAMP] * 6).astype("f4")
    pixels[0, 0, 0] = maximum
    np.savez(tmp_path / "a.npz", images=pixels)
    assert np.array_equal(load_grey_levels(open_unlabelled(tmp_path / "a.npz", "."), 1), np.rint(255 * RAMP))


def test_nan_error_reports_image_index(tmp_path):
    pixels = np.stack([RAMP] * 3)
    pixels[2, 1, 1] = np.nan
    np.savez(tmp_path / "a.npz", images=pixels)
    with pytest.raises(UserError, match="image 2 has a value that is NaN"):
        open_unlabelled(tmp_path / "a.npz", ".")


@given(st.floats(-1e4, 1e4), st.floats(1e-2, 1e5))
def test_fitted_range_is_monotonic_and_spans_quarter_of_uint8(low, span):
    pixels = low + span * RAMP
    actual = values.scale_to_uint8(pixels, values.fit_range(values.compute_statistics(pixels))).ravel().astype(int)
    assert (np.diff(actual) >= 0).all() and actual[-1] - actual[0] >= 55


def resolve_task(source, target):
    datasets = (
        DomainDataset(name, pixels[None, ..., None]) for name, pixels in (("source", source), ("target", target))
    )
    task = Task(*datasets, None, ())
    preprocess = spec.resolve_preprocess(Preprocess(16), task)
    return preprocess, spec.conform_task(task, preprocess)


def test_domains_share_a_range_unless_their_depths_differ():
    _, similar = resolve_task(5000 * RAMP + 20_000, 3000 * RAMP + 20_000)
    assert (load_grey_levels(similar.source).max(), load_grey_levels(similar.target).max()) == (255, 153)
    _, dissimilar = resolve_task(65535 * RAMP, 4095 * RAMP)
    assert load_grey_levels(dissimilar.source).max() == load_grey_levels(dissimilar.target).max() == 255


def test_inference_uses_training_range_or_raises():
    preprocess, _ = resolve_task(4095 * RAMP, 4095 * RAMP)

    def get_max_level(pixels):
        return load_grey_levels(spec.conform_dataset(DomainDataset("new", pixels[None, ..., None]), preprocess)).max()

    assert get_max_level((200 * RAMP).astype("u2")) == 12  # a dark image stays dark
    assert get_max_level((200 * RAMP).astype("u1")) == 200
    with pytest.raises(UserError, match=r"value_range=\(0, 4095\)"):
        get_max_level((60_000 * RAMP).astype("u2"))


def test_masks_of_0_and_1_become_black_and_white():
    _, task = resolve_task(*[(RAMP > 0.5).astype("u1")] * 2)
    assert set(load_grey_levels(task.target).ravel()) == {0, 255}
