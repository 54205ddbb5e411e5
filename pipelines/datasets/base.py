"""The dataset container: images or features with optional labels, backed by an array, files or a PyTorch Dataset."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import os
from array import array
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset, Subset, TensorDataset

from fastda.errors import UserError
from fastda.pipelines.datasets import decode, values

SMALL_IMAGE_SIZE = 64  # maximum height and width of a digit-sized image
METADATA_DTYPE = np.dtype(  # the fields of `decode.FileMetadata`
    [
        *(("width", np.int32), ("height", np.int32), ("conformant", np.bool_), ("channels", np.uint8)),
        *(("high_depth", np.bool_), ("statistics", np.float32, 5), ("digest", np.uint64)),
    ]
)
_MAX_INSPECTED_ITEMS = 64  # sample size for estimating a PyTorch Dataset's shapes and values


@dataclasses.dataclass(frozen=True, eq=False)
class FileList:
    """Paths packed into one buffer. Python strings would take twice the memory, and be copied in each forked worker."""

    root: str
    packed: bytes
    spans: np.ndarray  # int64 [N, 2]
    metadata: np.ndarray  # METADATA_DTYPE [N]; zeros until the files are scanned

    @classmethod
    def pack(cls, root: str | os.PathLike[str], names: Iterable[str]) -> FileList:
        """Create a FileList from `names`, which are absolute or relative to `root`."""
        packed, ends = bytearray(), array("q", [0])
        for name in names:
            packed += os.fsencode(name)
            ends.append(len(packed))
        spans = np.stack([ends[:-1], ends[1:]], axis=1).astype(np.int64)
        return cls(os.fspath(root), bytes(packed), spans, np.zeros(len(spans), METADATA_DTYPE))

    def __len__(self) -> int:
        return len(self.spans)

    def __getitem__(self, index: int) -> str:
        return os.path.join(self.root, self.get_name(index))

    def get_name(self, index: int) -> str:
        start, end = self.spans[index].tolist()
        return os.fsdecode(self.packed[start:end])

    def iterate_names(self) -> Iterator[str]:
        return map(self.get_name, range(len(self)))

    def take(self, indices: np.ndarray) -> FileList:
        return FileList(self.root, self.packed, self.spans[indices], self.metadata[indices])


@dataclasses.dataclass(frozen=True, eq=False)
class DomainDataset:
    """The samples of one domain, with optional labels."""

    name: str
    images: np.ndarray | FileList | Dataset[Any] = dataclasses.field(repr=False)  # [N,H,W,C] or [N,D]
    labels: np.ndarray | None = None  # int64 [N], indices into `classes`
    classes: tuple[str, ...] | None = None
    class_ids: tuple[str, ...] | None = None  # the class ids as written, if the labels are numeric
    # Interpretation of the raw values. `spec.conform_dataset` sets both fields.
    value_range: values.ValueRange | None = None
    bands: bool = False  # the channels are spectral bands, not colour or alpha

    def __len__(self) -> int:
        return len(self.images)  # type: ignore[arg-type]

    def subset(self, indices: Sequence[int] | np.ndarray) -> DomainDataset:
        index_array = np.asarray(indices, dtype=np.int64)
        images: np.ndarray | FileList | Dataset[Any]
        if isinstance(self.images, np.ndarray):
            images = self.images[index_array]
        elif isinstance(self.images, FileList):
            images = self.images.take(index_array)
        elif type(self.images) is TensorDataset:
            images = TensorDataset(self.images.tensors[0][index_array])
        else:
            images = Subset(self.images, index_array.tolist())
        return dataclasses.replace(
            self, images=images, labels=None if self.labels is None else self.labels[index_array]
        )

    def sample(self, count: int) -> DomainDataset:
        """Return a deterministic random subset of at most `count` samples, independent of the labels."""
        return self if len(self) <= count else self.subset(self.sample_indices(count))

    def sample_indices(self, count: int) -> np.ndarray:
        return np.sort(np.random.default_rng(0).choice(len(self), min(count, len(self)), replace=False))

    def with_labels(
        self, labels: np.ndarray, classes: tuple[str, ...], class_ids: tuple[str, ...] | None = None
    ) -> DomainDataset:
        return dataclasses.replace(self, labels=labels, classes=classes, class_ids=class_ids)

    def without_labels(self) -> DomainDataset:
        return dataclasses.replace(self, labels=None, classes=None, class_ids=None)

    def get_path(self, index: int) -> str:
        """Return the file path of sample `index`, or the index as a string if it is not a file."""
        return self.images[index] if isinstance(self.images, FileList) else str(index)

    def load_raw(self, index: int, min_size: int | None = None) -> decode.RawImage | Tensor:
        """Return the unscaled image, or the fp32 [C,H,W] tensor of a Dataset that normalises its images."""
        if isinstance(self.images, np.ndarray):
            return self.images[index]
        if isinstance(self.images, FileList):
            return decode.read_image(self.images[index], min_size)
        return _convert_dataset_image(split_item(self.images[index])[0])

    def load_image(self, index: int, min_size: int | None = None) -> Image.Image | Tensor:
        """Return an RGB image, or fp32 [C,H,W]: a Dataset's normalised tensor, or `bands` in [-1, 1].

        `min_size` is as for `decode.read_image`.
        """
        image = self.load_raw(index, min_size)
        if isinstance(image, Tensor):
            return image
        high_depth = isinstance(image, np.ndarray) and image.dtype != np.uint8
        value_range = (
            (self.value_range or self.default_range) if high_depth or isinstance(self.images, np.ndarray) else None
        )
        if self.bands:
            pixels = image if isinstance(image, np.ndarray) else np.asarray(image.convert("RGBA"))
            return (
                torch.from_numpy(values.scale_to_unit(pixels, value_range or values.UINT8_RANGE)).permute(2, 0, 1) * 2
                - 1
            )
        return decode.convert_to_rgb(image, value_range)

    @property
    def is_torch_dataset(self) -> bool:
        return not isinstance(self.images, np.ndarray | FileList)

    @property
    def array(self) -> np.ndarray:
        """The backing array. The dataset must be array-backed."""
        assert isinstance(self.images, np.ndarray)
        return self.images

    @property
    def vector_size(self) -> int | None:
        """The feature dimension D, or None for images."""
        return self.images.shape[1] if isinstance(self.images, np.ndarray) and self.images.ndim == 2 else None

    @functools.cached_property
    def normalised(self) -> bool:
        """Whether this wraps a PyTorch Dataset of float images, which are treated as already normalised."""
        return self.is_torch_dataset and isinstance(self.load_raw(0), Tensor)

    @functools.cached_property
    def shapes(self) -> np.ndarray:
        """int [n, 3]: channels, height and width of each file, of an array, or of a sample of a Dataset's items."""
        if isinstance(self.images, np.ndarray):
            return np.array([[self.images.shape[3], *self.images.shape[1:3]]])
        if isinstance(self.images, FileList):
            return np.stack([self.images.metadata[name] for name in ("channels", "height", "width")], 1)
        return np.array([_get_image_shape(image) for image in self._iterate_inspected_items()])

    @functools.cached_property
    def value_statistics(self) -> values.ValueStatistics | None:
        """Statistics of the values that require scaling, or None for standard 8-bit images."""
        if isinstance(self.images, np.ndarray):
            is_standard_uint8 = self.images.dtype == np.uint8 and not 0 < self.images.max() <= values.MAX_MASK_VALUE
            return None if is_standard_uint8 else values.compute_statistics(self.images)
        if isinstance(self.images, FileList):
            image_statistics = self.images.metadata["statistics"][self.images.metadata["high_depth"]]
        else:
            high_depth = (
                x for x in self._iterate_inspected_items() if isinstance(x, np.ndarray) and x.dtype != np.uint8
            )
            image_statistics = np.array([values.compute_statistics(image) for image in high_depth])
        return values.merge_statistics(image_statistics) if len(image_statistics) else None

    @functools.cached_property
    def default_range(self) -> values.ValueRange | None:
        """The value range to use when `value_range` is not set."""
        if isinstance(self.images, np.ndarray) and self.images.dtype == np.uint8:
            return None
        return self.value_statistics and values.fit_range(self.value_statistics)

    def hash_content(self) -> str | None:
        """Hash the samples and their order, but not their paths. Return None for a Dataset, which may be random."""
        if isinstance(self.images, FileList):
            return hash_array(self.images.metadata["digest"])
        if type(self.images) is TensorDataset:
            return hash_array(self.images.tensors[0].float().numpy(force=True))
        return hash_array(self.images) if isinstance(self.images, np.ndarray) else None

    def _iterate_inspected_items(self) -> Iterator[decode.RawImage | Tensor]:
        return map(self.load_raw, range(0, len(self), len(self) // _MAX_INSPECTED_ITEMS + 1))


def hash_array(array: np.ndarray) -> str:
    return hashlib.sha256(np.ascontiguousarray(array).data).hexdigest()[:32]


def split_item(item: Any) -> tuple[Any, Any]:
    """Split a Dataset item into (image, label). The label is None if absent."""
    if isinstance(item, tuple | list):
        return item[0], item[1] if len(item) > 1 else None
    return item, None


def _get_image_shape(image: decode.RawImage | Tensor) -> tuple[int, ...]:
    if isinstance(image, Tensor):
        return tuple(image.shape)
    return decode.count_channels(image), *(image.shape[:2] if isinstance(image, np.ndarray) else image.size[::-1])


def _convert_dataset_image(image: Any) -> decode.RawImage | Tensor:
    if isinstance(image, Image.Image):
        return decode.apply_exif_orientation(image)
    if isinstance(image, np.ndarray | Tensor) and image.ndim in (2, 3):
        pixels = image.detach().cpu() if isinstance(image, Tensor) else torch.from_numpy(image.copy())
        if not pixels.is_floating_point():
            return decode.to_channels_last(pixels.numpy()[None])[0]
        if pixels.ndim == 2 or len(pixels) in (1, 3, 4) or pixels.shape[2] not in (3, 4):
            return pixels.float().reshape(-1, *pixels.shape[-2:])
    actual = f"{image.dtype} {list(image.shape)}" if hasattr(image, "shape") else type(image).__name__
    raise UserError(f"a Dataset must return PIL images, integer arrays, or floats as [C,H,W] or [D], not {actual}")
