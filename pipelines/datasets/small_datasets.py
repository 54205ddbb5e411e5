"""Readers for the digit datasets, CIFAR and STL in their published formats. Each takes the data root and a split."""

import bz2
import gzip
import pickle
from pathlib import Path
from typing import Any

import numpy as np

from fastda.errors import UserError
from fastda.pipelines.datasets import embedded
from fastda.pipelines.datasets.base import DomainDataset
from fastda.pipelines.datasets.download import Remote
from fastda.pipelines.datasets.embedded import DIGIT_CLASSES
from fastda.pipelines.datasets.manifests import read_manifest
from fastda.pipelines.datasets.registry import register_dataset

CIFAR9_CLASSES = ("airplane", "car", "bird", "cat", "deer", "dog", "horse", "ship", "truck")
_CIFAR10_CLASSES = ("airplane", "car", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")
_STL10_CLASSES = ("airplane", "bird", "car", "cat", "deer", "dog", "horse", "monkey", "ship", "truck")


@register_dataset("digits", digits=True)
def read_digits(root: Path, split: str) -> DomainDataset:
    return embedded.create_digits(split)


@register_dataset("digits_photo", digits=True)
def read_digits_photo(root: Path, split: str) -> DomainDataset:
    return embedded.create_photo_digits(split)


def _create_mnist_remote(name: str, md5: str) -> Remote:
    url = f"https://ossci-datasets.s3.amazonaws.com/mnist/{name}.gz"
    return Remote(f"MNIST/raw/{name}.gz", url, md5, alternative_path=f"MNIST/raw/{name}")


@register_dataset(
    "mnist",
    _create_mnist_remote("train-images-idx3-ubyte", "f68b3c2dcbeaaa9fbdd348bbdeb94873"),
    _create_mnist_remote("train-labels-idx1-ubyte", "d53e105ee54ea40749a09fcbcd1e9432"),
    _create_mnist_remote("t10k-images-idx3-ubyte", "9fb629c4189551a2d022fa330f9573f3"),
    _create_mnist_remote("t10k-labels-idx1-ubyte", "ec29112dd5afa0611ce80d1b7f02629c"),
    digits=True,
)
def read_mnist(root: Path, split: str) -> DomainDataset:
    prefix = "train" if split == "train" else "t10k"
    pixels, labels = (
        _read_idx(root / f"MNIST/raw/{prefix}-{part}-ubyte.gz") for part in ("images-idx3", "labels-idx1")
    )
    return _create_validated_dataset("mnist", pixels[..., None], labels)


_LIBSVM_URL = "https://www.csie.ntu.edu.tw/~cjlin/libsvmtools/datasets/multiclass"


@register_dataset(
    "usps",
    Remote("usps.bz2", f"{_LIBSVM_URL}/usps.bz2", "ec16c51db3855ca6c91edd34d0e9b197"),
    Remote("usps.t.bz2", f"{_LIBSVM_URL}/usps.t.bz2", "8ea070ee2aca1ac39742fdd1ef5ed118"),
    digits=True,
)
def read_usps(root: Path, split: str) -> DomainDataset:
    """Parse LIBSVM text: a label from 1 to 10, then `index:value` for 256 values in [-1, 1]. Zeros may be omitted."""
    path = root / ("usps.bz2" if split == "train" else "usps.t.bz2")
    lines = bz2.decompress(path.read_bytes()).strip().splitlines()
    values, labels = np.zeros((len(lines), 256)), np.zeros(len(lines), np.int64)
    for row, line in enumerate(lines):
        fields = np.array(line.replace(b":", b" ").split(), float)
        labels[row], values[row, fields[1::2].astype(int) - 1] = fields[0] - 1, fields[2::2]
    return _create_validated_dataset(
        "usps", np.rint((values + 1) * 127.5).astype(np.uint8).reshape(-1, 16, 16, 1), labels
    )


_SVHN_URL = "http://ufldl.stanford.edu/housenumbers"


@register_dataset(
    "svhn",
    Remote("train_32x32.mat", f"{_SVHN_URL}/train_32x32.mat", "e26dedcc434d2e4c54c9b2d4a06d8373"),
    Remote("test_32x32.mat", f"{_SVHN_URL}/test_32x32.mat", "eb5a983be6a315427106f1b164d9cef3"),
    digits=True,
)
def read_svhn(root: Path, split: str) -> DomainDataset:
    return _read_mat("svhn", root / f"{split}_32x32.mat")


@register_dataset("syn_digits", digits=True)
def read_syn_digits(root: Path, split: str) -> DomainDataset:
    name = f"synth_{split}_32x32.mat"
    for path in (root / "SynthDigits" / name, root / name):
        if path.exists():
            return _read_mat("syn_digits", path)
    raise UserError(
        "syn_digits has no stable download URL; get SynNumbers from https://yaroslav.ganin.net "
        f"and put synth_train_32x32.mat and synth_test_32x32.mat in {root / 'SynthDigits'}"
    )


@register_dataset(
    "mnist_m",
    Remote(  # pytorch-adapt's mirror: the authors' copy is on Google Drive
        "mnist_m.tar.gz",
        "https://cornell.box.com/shared/static/jado7quprg6hzzdubvwzh9umr75damwi",
        "859df31c91afe82e80e5012ba928f279",
        directory="mnist_m",
    ),
    digits=True,
)
def read_mnist_m(root: Path, split: str) -> DomainDataset:
    directory = root / "mnist_m" / f"mnist_m_{split}"
    return read_manifest(directory.with_name(f"{directory.name}_labels.txt"), "mnist_m", [directory])


@register_dataset(
    "cifar9",
    Remote(
        "cifar-10-binary.tar.gz",
        "https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz",
        "c32a1d4ab5d03f1284b67883e8d87530",
        directory="cifar-10-batches-bin",
        alternative_path="cifar-10-batches-py",
    ),
)
def read_cifar9(root: Path, split: str) -> DomainDataset:
    """Read the binary version, or the Python version if only that exists, as after a torchvision download."""
    batches = [f"data_batch_{i}" for i in range(1, 6)] if split == "train" else ["test_batch"]
    binary_directory, pickle_directory = root / "cifar-10-batches-bin", root / "cifar-10-batches-py"
    if pickle_directory.exists() and not binary_directory.exists():
        records = [_read_pickled_batch(pickle_directory / batch) for batch in batches]
    else:
        records = [np.fromfile(binary_directory / f"{batch}.bin", np.uint8).reshape(-1, 1 + 3072) for batch in batches]
    rows = np.concatenate(records)
    return _select_shared_classes(
        "cifar9", rows[:, 1:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1), rows[:, 0], _CIFAR10_CLASSES
    )


@register_dataset(
    "stl9",
    Remote(
        "stl10_binary.tar.gz",
        "http://ai.stanford.edu/~acoates/stl10/stl10_binary.tar.gz",
        "91f7769df0f17e558f3565bffb0c7dfb",
        directory="stl10_binary",
        skip=("unlabeled_X.bin",),
    ),
)
def read_stl9(root: Path, split: str) -> DomainDataset:
    """Read the column-major 96-pixel images and downsample them to 32 pixels by 3x3 average pooling."""
    blocks = np.fromfile(root / "stl10_binary" / f"{split}_X.bin", np.uint8).reshape(-1, 3, 32, 3, 32, 3)
    pixels = ((blocks.sum(axis=(3, 5), dtype=np.uint16) + 4) // 9).astype(np.uint8).transpose(0, 3, 2, 1)
    return _select_shared_classes(
        "stl9", pixels, np.fromfile(root / "stl10_binary" / f"{split}_y.bin", np.uint8) - 1, _STL10_CLASSES
    )


def _create_validated_dataset(name: str, pixels: np.ndarray, labels: np.ndarray) -> DomainDataset:
    if pixels.dtype != np.uint8 or pixels.ndim != 4 or labels.shape != pixels.shape[:1]:
        raise ValueError(f"{pixels.dtype} images of shape {pixels.shape} with labels of shape {labels.shape}")
    if labels.min() < 0 or labels.max() > 9:
        raise ValueError(f"labels must be from 0 to 9, not {labels.min()} to {labels.max()}")
    return DomainDataset(name, np.ascontiguousarray(pixels), labels.astype(np.int64), DIGIT_CLASSES)


def _select_shared_classes(
    name: str, pixels: np.ndarray, labels: np.ndarray, classes: tuple[str, ...]
) -> DomainDataset:
    labels = np.array(
        [CIFAR9_CLASSES.index(class_name) if class_name in CIFAR9_CLASSES else -1 for class_name in classes], np.int64
    )[labels]
    return DomainDataset(
        name,
        _create_validated_dataset(name, pixels[labels >= 0], labels[labels >= 0]).images,
        labels[labels >= 0],
        CIFAR9_CLASSES,
    )


def _read_idx(path: Path) -> np.ndarray:
    """Read an IDX file, gzipped or not: two zero bytes, dtype, rank, big-endian dimensions, then the values."""
    data = gzip.decompress(path.read_bytes()) if path.exists() else path.with_suffix("").read_bytes()
    shape = np.frombuffer(data, ">u4", data[3], 4).tolist()
    return np.frombuffer(data, np.uint8, offset=4 + 4 * data[3]).reshape(shape)


def _read_mat(name: str, path: Path) -> DomainDataset:
    """Read a MATLAB file whose X is [32,32,3,N]. SVHN labels the digit 0 as 10."""
    from scipy.io import matlab

    try:
        data = matlab.loadmat(path, variable_names=("X", "y"))
    except matlab.MatReadError as error:
        raise ValueError(error) from None
    return _create_validated_dataset(
        name, data["X"].transpose(3, 0, 1, 2), np.where(data["y"] == 10, 0, data["y"]).ravel()
    )


class _PickleStub:
    """Replaces every NumPy class and function in a pickle, and only records its state."""

    def __init__(self, *arguments: Any) -> None: ...

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _RestrictedUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("_codecs", "encode"):  # how Python 3 writes bytes in the old protocols
            return lambda text, encoding: text
        if module.partition(".")[0] == "numpy":
            return _PickleStub
        raise ValueError(f"the pickle references {module}.{name}, which is not allowed in a CIFAR batch")


def _read_pickled_batch(path: Path) -> np.ndarray:
    """Return records in the binary version's layout. The bytes come from the pickled array's state, so no code runs."""
    with path.open("rb") as file:
        batch = _RestrictedUnpickler(file, encoding="latin1").load()
    batch = {key.decode() if isinstance(key, bytes) else key: value for key, value in batch.items()}
    data = batch["data"].state[-1]
    pixels = np.frombuffer(data.encode("latin1") if isinstance(data, str) else data, np.uint8).reshape(-1, 3072)
    return np.column_stack([np.array(batch["labels"], np.uint8), pixels])
