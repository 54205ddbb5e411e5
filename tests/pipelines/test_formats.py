"""Every image file in a directory is either decoded or reported."""

import io
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image, PngImagePlugin

from fastda.errors import UserError
from fastda.pipelines.task import open_task, open_unlabelled
from tests.pipelines.files import create_image, write_class_directories, write_images


def encode_heic(image, orientation=1):
    import pillow_heif

    data, exif = io.BytesIO(), Image.Exif()
    exif[0x0112] = orientation
    pillow_heif.from_bytes("RGB", image.size, image.tobytes()).save(data, quality=95, exif=exif.tobytes())
    return data.getvalue()


def compute_mean_error(a, b):
    return np.abs(np.asarray(a, float) - np.asarray(b, float)).mean()


def test_supported_formats_are_decoded(tmp_path):
    filenames = ["a.pnm", "b.jfif", "c.jp2", "d.tga", "e.pcx", "f.qoi", "g.avif", "h.dds", "i.rgb", "j.dib"]
    for name in filenames:
        create_image().save(tmp_path / name)
    for variant in ("PPM", "QOI", "AVIF", "JPEG2000"):
        create_image().save(tmp_path / f"unnamed {variant}", variant)
    for name in ("k.HEIC", "l.hif", "m.heif", "unnamed"):
        (tmp_path / name).write_bytes(encode_heic(create_image()))
    images = open_unlabelled(tmp_path, "")
    assert len(images) == 18
    assert max(compute_mean_error(images.load_image(i), create_image()) for i in range(18)) < 6


def test_heic_orientation_is_applied_once(tmp_path):
    (tmp_path / "a.heic").write_bytes(encode_heic(create_image(), orientation=6))
    assert compute_mean_error(open_unlabelled(tmp_path, "").load_image(0), create_image().rotate(-90, expand=True)) < 6


@pytest.mark.parametrize("variant", ["text", "profile"])
def test_png_with_large_metadata_is_decoded(tmp_path, variant):
    text = PngImagePlugin.PngInfo()
    text.add_itxt("XML:com.adobe.xmp", "x" * 3_000_000, zip=True)
    create_image().save(
        tmp_path / "a.png", **{"text": {"pnginfo": text}, "profile": {"icc_profile": bytes(3_000_000)}}[variant]
    )
    assert compute_mean_error(open_unlabelled(tmp_path, "").load_image(0), create_image()) == 0


def test_unsupported_formats_are_reported_without_subprocess(tmp_path, monkeypatch):
    for name in ("Popen", "check_call"):
        monkeypatch.setattr(subprocess, name, lambda *_, **__: pytest.fail("a program ran"))
    write_images(tmp_path, "good.png")
    create_image().save(tmp_path / "a.eps")
    create_image().save(tmp_path / "b.dng", "TIFF")
    (tmp_path / "c.svg").write_text("<svg/>")
    (tmp_path / "d.heif").write_bytes(encode_heic(create_image())[:-40])
    (tmp_path / "IM0001").write_bytes(bytes(128) + b"DICM")
    with pytest.raises(UserError, match="cannot read 5 of") as error:
        open_unlabelled(tmp_path, "")
    assert "b.dng: a camera's raw file" in str(error.value)
    assert len(open_unlabelled(tmp_path, "", skip_bad=True)) == 1


def test_non_image_files_are_ignored(tmp_path):
    write_images(tmp_path, "a.png", "@eaDir/a.png/SYNOPHOTO_THUMB_S.jpg")
    non_images = {
        "a.pcd": b"# .PCD v0.7",
        "notes": b"P1 is the first patient",
        "a.mov": b"\0\0\0\x14ftypqt  ",
        "a.fit": b"",
    }
    for name, content in non_images.items():
        (tmp_path / name).write_bytes(content)
    assert len(open_unlabelled(tmp_path, "")) == 1


def test_broken_class_symlink_is_reported(tmp_path):
    (write_class_directories(tmp_path) / "owl").symlink_to(tmp_path / "unmounted")
    with pytest.raises(UserError, match=r"owl is a symlink to .*unmounted"):
        open_task(tmp_path, tmp_path, None, "")


def test_jpeg_and_png_do_not_import_heif_plugin_or_pooch(tmp_path, monkeypatch):
    for name in ("pillow_heif", "pooch"):
        monkeypatch.setitem(sys.modules, name, None)
    assert len(open_task("digits", write_images(tmp_path, "a.jpg", "b.png"), None, "").target) == 2
