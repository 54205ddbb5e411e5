"""Encodes images as data URIs, without importing Matplotlib."""

import base64
import io

from PIL import Image
from torch import Tensor

from fastda.pipelines.preprocess import Preprocess

THUMBNAIL_SIZE = 96


def encode_thumbnail(image: Image.Image | Tensor, preprocess: Preprocess) -> str:
    """Encode `image` after the model's resize and crop."""
    return encode_image(preprocess.apply(image).permute(2, 0, 1), THUMBNAIL_SIZE)


def encode_image(image: Image.Image | Tensor, max_size: int) -> str:
    """Encode `image` within `max_size` pixels. Floats [C, H, W] are min-max scaled; non-RGB is averaged to grey."""
    if isinstance(image, Tensor):
        pixels = image.float() if len(image) == 3 else image.float().mean(0, keepdim=True).expand(3, -1, -1)
        if image.is_floating_point():
            pixels = (pixels - pixels.min()) / (pixels.max() - pixels.min()).clamp(min=1e-12) * 255
        image = Image.fromarray(pixels.byte().permute(1, 2, 0).numpy())
    resized, buffer = image.copy(), io.BytesIO()
    resized.thumbnail((max_size, max_size))
    resized.info.clear()  # strip metadata
    image_format = "png" if max(resized.size) <= THUMBNAIL_SIZE else "jpeg"
    resized.save(buffer, image_format, quality=88)
    return format_data_uri(buffer, image_format)


def format_data_uri(buffer: io.BytesIO, image_format: str) -> str:
    return f"data:image/{image_format};base64,{base64.b64encode(buffer.getvalue()).decode()}"
