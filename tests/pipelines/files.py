"""Helpers that create image files and read them back."""

import numpy as np
import torch
from PIL import Image

from fastda.pipelines.loaders.data_loader import load_evaluation_batches


def create_image(seed=0, width=48, height=36):
    """Return a smooth RGB image that is not symmetric under rotation or reflection."""
    coarse = np.random.default_rng(seed).integers(0, 256, (3, 4, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def write_images(root, *names, seed=0):
    for i, name in enumerate(names):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        create_image(seed + i, 48 + i % 5, 36 + i % 3).save(root / name, "JPEG" if name.endswith(".jpg") else "PNG")
    return root


def write_class_directories(root, classes=("cat", "dog", "fox"), per_class=2, seed=0):
    return write_images(root, *(f"{name}/{i}.jpg" for name in classes for i in range(per_class)), seed=seed)


def list_label_names(dataset):
    return [dataset.classes[label] for label in dataset.labels]


def load_pixel_values(dataset, preprocess, device, loader, batch_size=7):
    """The evaluation batches as [N,S,S,3] on the scale of 0 to 255."""
    batches = torch.cat(list(load_evaluation_batches(dataset, preprocess, batch_size, device, loader)))
    return (batches.cpu().permute(0, 2, 3, 1) * 127.5 + 127.5).round()
