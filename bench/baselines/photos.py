"""The default encoders in plain PyTorch: timm, open_clip, torchvision's transforms and a DataLoader."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path

import open_clip
import pillow_heif
import timm
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

from fastda.encoders import CLIP_ENCODER, DINOV2_ENCODER

IMAGE_SIZE = 224


class Photos(Dataset[Tensor]):
    """Decodes a JPEG at reduced size, as fastda does."""

    def __init__(self, paths: Sequence[Path]) -> None:
        pillow_heif.register_heif_opener(thumbnails=False)
        resize = transforms.Resize(IMAGE_SIZE, transforms.InterpolationMode.BICUBIC)
        self.paths = paths
        self.transform = transforms.Compose([resize, transforms.CenterCrop(IMAGE_SIZE), transforms.ToTensor()])

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> Tensor:
        image = Image.open(self.paths[index])
        image.draft(None, (3 * IMAGE_SIZE, 3 * IMAGE_SIZE))
        return self.transform(image.convert("RGB"))


class PlainEncoder(nn.Module):
    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        dinov2 = timm.create_model(DINOV2_ENCODER, pretrained=True, num_classes=0, img_size=IMAGE_SIZE)
        self.networks, self.dtype = nn.ModuleList([dinov2, open_clip.create_model(CLIP_ENCODER).visual]), dtype
        means = timm.data.IMAGENET_DEFAULT_MEAN, open_clip.OPENAI_DATASET_MEAN
        stds = timm.data.IMAGENET_DEFAULT_STD, open_clip.OPENAI_DATASET_STD
        self.statistics = nn.Buffer(torch.tensor([means, stds]).transpose(0, 1)[..., None, None])
        self.networks.to(dtype).eval().requires_grad_(False)

    def forward(self, images: Tensor) -> Tensor:
        pairs = zip(self.networks, self.statistics, strict=True)
        return torch.cat([F.normalize(net(((images - mean) / std).to(self.dtype))) for net, (mean, std) in pairs], 1)


@torch.no_grad()
def encode_photos(
    encoder: Callable[[Tensor], Tensor], paths: Sequence[Path], batch_size: int, worker_count: int
) -> Tensor:
    worker_count = worker_count if math.ceil(len(paths) / batch_size) > 1 else 0
    context = "fork" if worker_count else None
    batches = DataLoader(Photos(paths), batch_size, num_workers=worker_count, multiprocessing_context=context)
    return torch.cat([encoder(images) for images in batches]).float()
