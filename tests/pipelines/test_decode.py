import os
import re

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from fastda.errors import UserError
from fastda.pipelines.datasets import decode
from fastda.pipelines.preprocess import UNIFORMS_PER_CROP, Preprocess
from fastda.pipelines.task import open_task, open_unlabelled
from tests.pipelines.files import (
    create_image,
    list_label_names,
    load_pixel_values,
    write_class_directories,
    write_images,
)


def write_format_variants(root):
    """Write one file per format variant, and return the expected RGB image by filename."""
    rgb, expected_images = create_image(), {}
    grey = rgb.convert("L")

    def save_image(name, image, expected_image=rgb, **options):
        image.save(root / name, **options)
        expected_images[name] = expected_image.convert("RGB")

    for name in ("plain.png", "plain.bmp", "plain.tiff", "plain.ppm"):
        save_image(name, rgb)
    save_image("plain.jpg", rgb, quality=98, subsampling=0)
    save_image("progressive.jpg", rgb, quality=98, subsampling=0, progressive=True)
    save_image("coded as rgb.jpg", rgb, quality=98, keep_rgb=True)
    save_image("damaged exif.jpg", rgb, quality=98, subsampling=0, exif=b"Exif\0\0nonsense")
    save_image("cmyk.jpg", rgb.convert("CMYK"), quality=98)
    save_image("cmyk.tif", rgb.convert("CMYK"))
    save_image("lossless.webp", rgb, lossless=True)
    save_image("really png.jpg", rgb, format="PNG")
    save_image("no extension", rgb, format="PNG")
    save_image("Фото 写真.PNG", rgb)
    save_image("grey.png", grey, grey)
    save_image("grey.jpg", grey, grey, quality=98)
    save_image("bilevel.png", grey.convert("1"), grey.convert("1"))
    for name in ("palette.png", "palette.gif"):
        save_image(name, rgb.quantize(64), rgb.quantize(64))
    save_image(
        "animated.gif", rgb.quantize(64), rgb.quantize(64), save_all=True, append_images=[create_image(1).quantize(64)]
    )
    for name in ("16 bits.png", "16 bits.tif"):
        save_image(name, Image.fromarray(np.asarray(grey).astype(np.uint16) * 257), grey)

    save_image("cut after the pixels.png", rgb)
    os.truncate(root / "cut after the pixels.png", (root / "plain.png").stat().st_size - 2)

    transparent, on_white = rgb.convert("RGBA"), rgb.copy()
    transparent.paste((9, 9, 9, 0), (0, 0, 20, 20))
    on_white.paste((255, 255, 255), (0, 0, 20, 20))
    save_image("alpha.png", transparent, on_white)
    save_image("alpha.webp", transparent, on_white, lossless=True)
    save_image("grey alpha.png", transparent.convert("LA"), on_white.convert("L"))
    save_image("colour key.png", transparent.convert("RGB"), on_white, transparency=(9, 9, 9))

    for orientation in range(2, 9):
        tagged = rgb.copy()
        tagged.getexif()[0x0112] = orientation
        exif, transposed = tagged.getexif().tobytes(), ImageOps.exif_transpose(tagged)
        save_image(f"turned {orientation}.jpg", rgb, transposed, exif=exif, quality=98, subsampling=0)
        if orientation == 6:
            for name in ("turned.png", "turned.tif", "turned.webp"):
                save_image(name, rgb, transposed, exif=exif, lossless=True)
    return expected_images


def test_format_variants_decode_identically_in_all_loaders(tmp_path, device, streamed):
    expected_images = write_format_variants(tmp_path)
    dataset = open_unlabelled(tmp_path, tmp_path)
    names = [os.path.basename(dataset.get_path(i)) for i in range(len(dataset))]
    assert names == sorted(expected_images)
    preprocess = Preprocess(24, crop_fraction=0.875)
    actual = load_pixel_values(dataset, preprocess, device, streamed)
    reference = load_pixel_values(dataset, preprocess, device, "resident")
    for name, metadata, pixels, reference_pixels in zip(names, dataset.images.metadata, actual, reference, strict=True):
        assert (metadata["width"], metadata["height"]) == expected_images[name].size, name
        assert (pixels - preprocess.apply(expected_images[name])).abs().mean() < 1.5, (
            name
        )  # mostly JPEG compression error
        assert (pixels - reference_pixels).abs().mean() <= (1 if metadata["conformant"] else 0), name
    conformant = {name for name, metadata in zip(names, dataset.images.metadata, strict=True) if metadata["conformant"]}
    assert {"plain.jpg", "grey.jpg", "plain.png", "progressive.jpg"} <= conformant


def write_corrupt_files(root):
    jpeg_bytes = (root / "cat/0.jpg").read_bytes()
    (root / "cat/empty.jpg").touch()
    (root / "cat/half.jpg").write_bytes(jpeg_bytes[:-60])
    (root / "dog/text.png").write_text("<html>not found</html>")
    (root / "dog/link.jpg").symlink_to(root / "gone.jpg")
    create_image().save(root / "dog/half.png")
    os.truncate(root / "dog/half.png", 400)
    create_image().save(root / "fox/program.jpg", "EPS")
    (root / "fox/huge.ppm").write_bytes(b"P6 9000 9000 255 ")  # header only: decoding would report "truncated"
    return {
        "cat/empty.jpg": "empty file",
        "cat/half.jpg": "truncated",
        "dog/text.png": "not an image",
        "dog/link.jpg": "missing",
        "dog/half.png": "truncated",
        "fox/program.jpg": "not an image",
        "fox/huge.ppm": "more than 80,000,000 pixels",
    }


def test_unreadable_images_are_reported_in_one_error(tmp_path):
    source, target = write_class_directories(tmp_path / "s"), write_class_directories(tmp_path / "t")
    reasons = write_corrupt_files(source) | {"t/cat/1.jpg": "empty file"}
    os.truncate(target / "cat/1.jpg", 0)
    for _ in range(2):  # the second time, from the cache
        with pytest.raises(UserError, match="cannot read 8 ") as error:
            open_task(source, target, None, tmp_path)
        for name, reason in reasons.items():
            assert re.search(f"{name}: .*{reason}", str(error.value))


def test_skip_bad_drops_unreadable_images_and_their_labels(tmp_path, caplog):
    write_corrupt_files(write_class_directories(tmp_path))
    task = open_task(tmp_path, tmp_path, None, tmp_path, skip_bad=True)
    assert list_label_names(task.source) == list_label_names(task.test) == ["cat", "cat", "dog", "dog", "fox", "fox"]
    assert "half.png" in caplog.text


def test_only_changed_files_are_scanned_again(tmp_path, monkeypatch):
    write_class_directories(tmp_path)
    first = open_unlabelled(tmp_path, tmp_path).images.metadata
    inspected_paths, inspect = [], decode.inspect_image
    monkeypatch.setattr(decode, "inspect_image", lambda path: inspected_paths.append(path) or inspect(path))
    assert (open_unlabelled(tmp_path, tmp_path).images.metadata == first).all()
    assert inspected_paths == []
    create_image(width=99).save(tmp_path / "dog/1.jpg")
    assert open_unlabelled(tmp_path, tmp_path).images.metadata["width"][3] == 99
    assert inspected_paths == [str(tmp_path / "dog/1.jpg")]


def test_parallel_scan_preserves_order(tmp_path):
    for i in range(600):
        Image.new("L", (i + 1, 1)).save(tmp_path / f"{i:03}.png")
    os.truncate(tmp_path / "300.png", 20)
    widths = open_unlabelled(tmp_path, tmp_path, skip_bad=True).images.metadata["width"]
    assert widths.tolist() == [i + 1 for i in range(600) if i != 300]


def test_file_deleted_after_scan_is_reported(tmp_path, device, streamed):
    dataset = open_unlabelled(write_images(tmp_path, "a.jpg", "b.jpg"), tmp_path)
    (tmp_path / "b.jpg").unlink()
    with pytest.raises(UserError, match=r"^cannot read .*b\.jpg: missing$"):
        load_pixel_values(dataset, Preprocess(16), device, streamed)


def test_file_corrupted_after_scan_is_reported(tmp_path, device, streamed):
    dataset = open_unlabelled(write_images(tmp_path, *(f"{i}.png" for i in range(9))), tmp_path)
    content = (tmp_path / "5.png").read_bytes()
    (tmp_path / "5.png").write_bytes(content[:50] + bytes(200) + content[250:])
    with pytest.raises(UserError, match=r"cannot \w+ \S*5\.png"):
        load_pixel_values(dataset, Preprocess(16), device, streamed, batch_size=2)


image_sizes = st.integers(1, 40)


@given(image_sizes, image_sizes, image_sizes, st.sampled_from([1, 3]), st.sampled_from([None, 0.875]), st.booleans())
def test_apply_to_array_is_bitwise_equal_to_apply(height, width, size, channels, fraction, cubic):
    pixels = np.random.default_rng(0).integers(0, 256, (3, height, width, channels), dtype=np.uint8)
    preprocess = Preprocess(size, crop_fraction=fraction, interpolation="bicubic" if cubic else "bilinear")
    per_image = torch.stack([preprocess.apply(decode.convert_to_rgb(image)) for image in pixels])
    assert torch.equal(preprocess.apply_to_array(pixels), per_image)


@given(
    st.integers(1, 5000),
    st.integers(1, 5000),
    st.lists(st.floats(0, 0.999999), min_size=UNIFORMS_PER_CROP, max_size=UNIFORMS_PER_CROP),
)
def test_crop_is_within_image_bounds(width, height, uniforms):
    preprocess = Preprocess(8, crop_fraction=0.5)
    for crop in (preprocess.compute_crop(width, height), preprocess.compute_crop(width, height, uniforms)):
        assert 0 <= crop.left < crop.right <= width
        assert 0 <= crop.top < crop.bottom <= height


def test_crops_match_torchvision():
    from torchvision import transforms

    image, preprocess = create_image(width=400, height=320), Preprocess(56, crop_fraction=0.875)
    reference_crop = transforms.CenterCrop(56)(transforms.Resize(64)(image))
    assert np.abs(preprocess.apply(image).numpy() - np.asarray(reference_crop, float)).mean() < 0.5

    actual_boxes = np.array(
        [
            preprocess.compute_crop(400, 320, uniforms)
            for uniforms in np.random.default_rng(0).random((2000, UNIFORMS_PER_CROP))
        ]
    )
    boxes = [transforms.RandomResizedCrop.get_params(image, (0.08, 1), (3 / 4, 4 / 3)) for _ in range(2000)]
    expected = np.array([(left, top, left + w, top + h) for top, left, h, w in boxes])
    np.testing.assert_allclose(actual_boxes[:, :4].mean(0), expected.mean(0), atol=6)
    np.testing.assert_allclose(actual_boxes[:, :4].std(0), expected.std(0), atol=6)
    assert 0.45 < actual_boxes[:, 4].mean() < 0.55
