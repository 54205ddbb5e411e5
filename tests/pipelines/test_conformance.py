"""DALI receives only conformant files, and every other file that Pillow reads is decoded by Pillow."""

import io
import struct
import zlib

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fastda.pipelines.datasets import decode
from fastda.pipelines.datasets.conformance import is_conformant
from fastda.pipelines.loaders.data_loader import has_dali
from fastda.pipelines.preprocess import Preprocess
from fastda.pipelines.task import open_unlabelled
from tests.pipelines.files import create_image, load_pixel_values

requires_dali = pytest.mark.skipif(not has_dali(), reason="needs the [dali] extra")
END_MARKER = b"\xff\xd9"


def encode_image(image_format="JPEG", mode="RGB", seed=0, **options):
    buffer = io.BytesIO()
    create_image(seed).convert(mode).save(buffer, image_format, **options)
    return buffer.getvalue()


def insert_before(content, marker, extra):
    return content.replace(marker, extra + marker, 1)


def create_chunk(chunk_type, data=b""):
    return struct.pack(">I", len(data)) + chunk_type + data + struct.pack(">I", zlib.crc32(chunk_type + data))


def create_png(stream, *extra_chunks):
    header = create_chunk(b"IHDR", struct.pack(">IIBBBBB", 48, 36, 8, 2, 0, 0, 0))
    return b"".join([b"\x89PNG\r\n\x1a\n", header, *extra_chunks, create_chunk(b"IDAT", stream), create_chunk(b"IEND")])


JPEG, PROGRESSIVE, RESTARTS = encode_image(), encode_image(progressive=True), encode_image(restart_marker_blocks=2)
SCANLINES = b"".join(b"\0" + row.tobytes() for row in np.asarray(create_image()))
PNG_STREAM = zlib.compress(SCANLINES)
CONFORMANT = {
    **{f"subsampling_{mode}.jpg": encode_image(subsampling=mode) for mode in range(3)},
    "grey.jpg": encode_image(mode="L"),
    "optimized.jpg": encode_image(optimize=True, comment="comment"),
    "progressive.jpg": PROGRESSIVE,
    "restarts.jpg": RESTARTS,
    "rgb.png": create_png(PNG_STREAM),
    "grey.png": encode_image("PNG", "L", dpi=(72, 72)),
}
NONCONFORMANT = {
    **{f"stray_before_{code:x}.jpg": insert_before(JPEG, bytes([255, code]), b"\0") for code in b"\xdb\xc0\xc4\xda"},
    "fill_bytes.jpg": insert_before(JPEG, b"\xff\xc0", b"\xff\xff"),
    "restart_in_header.jpg": insert_before(JPEG, b"\xff\xc0", b"\xff\xd0"),
    "trailing_bytes.jpg": JPEG + b"trailer",
    "no_end_marker.jpg": JPEG[:-2] + bytes(16),
    "short_scan.jpg": JPEG[:-100] + END_MARKER,
    "missing_scan.jpg": PROGRESSIVE[: PROGRESSIVE.rindex(b"\xff\xc4")] + END_MARKER,
    "wrong_restart.jpg": RESTARTS.replace(b"\xff\xd1", b"\xff\xd5"),
    "no_huffman_tables.jpg": JPEG[: JPEG.index(b"\xff\xc4")] + JPEG[JPEG.index(b"\xff\xda") :],
    "extended.jpg": JPEG.replace(b"\xff\xc0", b"\xff\xc1", 1),
    "arithmetic.jpg": JPEG.replace(b"\xff\xc0", b"\xff\xc9", 1),
    "subsampling_411.jpg": JPEG.replace(b"\x03\x01\x22", b"\x03\x01\x41", 1),
    "subsampling_440.jpg": encode_image(subsampling=1).replace(b"\x03\x01\x21", b"\x03\x01\x12", 1),
    "cmyk.jpg": encode_image(mode="CMYK"),
    "ycck.jpg": encode_image(mode="CMYK").replace(b"Adobe\0d\0\0\0\0\0", b"Adobe\0d\0\0\0\0\2"),
    "rgb.jpg": encode_image(keep_rgb=True),
    "rgb_without_adobe_segment.jpg": encode_image(keep_rgb=True).replace(b"\xff\xee", b"\xff\xfe", 1),
    "unknown_critical_chunk.png": create_png(PNG_STREAM, create_chunk(b"ABCD")),
    "excess_pixels.png": create_png(zlib.compress(SCANLINES * 2)),
    "missing_rows.png": create_png(zlib.compress(SCANLINES[: len(SCANLINES) // 2])),
    "no_stream_checksum.png": create_png(PNG_STREAM[:-4]),
    "wrong_chunk_checksum.png": create_png(PNG_STREAM)[:-16] + bytes(4) + create_chunk(b"IEND"),
    "no_end_chunk.png": create_png(PNG_STREAM)[:-12],
    "animated.png": encode_image("PNG", save_all=True, default_image=True, append_images=[create_image(1)]),
    **{f"mode_{mode}.bmp": encode_image("BMP", mode) for mode in ("1", "L", "P", "RGBA")},
}


def write_dataset(directory, contents):
    for name, content in contents.items():
        (directory / name).write_bytes(content)
    return open_unlabelled(directory, "")


def test_only_conformant_files_are_accepted():
    assert {name for name, content in (CONFORMANT | NONCONFORMANT).items() if is_conformant(content)} == set(CONFORMANT)


@given(st.sampled_from(sorted(CONFORMANT)), st.floats(0, 1, exclude_max=True))
def test_truncated_file_is_not_conformant(name, fraction):
    assert not is_conformant(CONFORMANT[name][: int(fraction * len(CONFORMANT[name]))])


@requires_dali
@pytest.mark.parametrize(("contents", "tolerance"), [(CONFORMANT, 1), (NONCONFORMANT, 0)])
def test_dali_loader_matches_pillow(tmp_path, device, contents, tolerance):
    dataset, preprocess = write_dataset(tmp_path, contents), Preprocess(24, crop_fraction=0.875)
    assert dataset.images.metadata["conformant"].tolist() == [contents is CONFORMANT] * len(contents)
    difference = load_pixel_values(dataset, preprocess, device, "dali") - load_pixel_values(
        dataset, preprocess, device, "torch"
    )
    assert difference.abs().mean((1, 2, 3)).max() <= tolerance


@requires_dali
def test_file_rejected_by_dali_is_rerouted_to_pillow(tmp_path, monkeypatch):
    contents = {f"{index}.jpg": encode_image(seed=index) for index in range(9)}
    for name in ("0.jpg", "5.jpg", "8.jpg"):
        contents[name] = insert_before(contents[name], b"\xff\xdb", b"\0")
    expected = load_pixel_values(write_dataset(tmp_path, contents), Preprocess(24), "cpu", "dali", batch_size=2)
    monkeypatch.setattr(decode, "is_conformant", lambda content: True)
    dataset = write_dataset(tmp_path, contents)
    assert dataset.images.metadata["conformant"].all()
    assert torch.equal(load_pixel_values(dataset, Preprocess(24), "cpu", "dali", batch_size=2), expected)
    assert np.flatnonzero(~dataset.images.metadata["conformant"]).tolist() == [0, 5, 8]
