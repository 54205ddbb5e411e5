"""Validates every image file before training, and caches the metadata of the readable ones."""

import contextlib
import dataclasses
import functools
import hashlib
import logging
import os
import warnings
import zipfile
from pathlib import Path

import numpy as np
from tqdm import tqdm

from fastda.errors import UserError
from fastda.pipelines import workers
from fastda.pipelines.datasets import decode
from fastda.pipelines.datasets.base import METADATA_DTYPE, DomainDataset, FileList
from fastda.storage.atomic_write import open_atomic
from fastda.storage.cache import get_cache_path

_MAX_CHUNK_SIZE, _CHUNK_BYTES = 128, 4_000_000  # the files and their approximate total size in one worker job
_CACHE_VERSION = 2  # increment when the metadata of an unchanged file changes
log = logging.getLogger("fastda")


def scan_datasets(datasets: list[DomainDataset], skip_bad: bool) -> list[DomainDataset]:
    """Return `datasets` with file metadata. Unreadable files raise one error, or with `skip_bad` are dropped."""
    errors: dict[str, str] = {}
    scanned = {dataset: _scan_dataset(dataset, errors) for dataset in dict.fromkeys(datasets)}
    if errors:
        details = "".join(f"\n  {path}: {reason}" for path, reason in errors.items())
        if not skip_bad:
            raise UserError(
                f"cannot read {len(errors):,} of the images; fix them, or set skip_bad_images=true:{details}"
            )
        log.warning("skipping %d of the images:%s", len(errors), details)
    for dataset in scanned.values():
        if not len(dataset):
            raise UserError(f"{dataset.name} contains no readable image")
    return [scanned[dataset] for dataset in datasets]


def _scan_dataset(dataset: DomainDataset, errors: dict[str, str]) -> DomainDataset:
    files = dataset.images
    if not isinstance(files, FileList):
        return dataset
    progress = functools.partial(tqdm, unit=" files", delay=1, leave=False, disable=None)
    indices = progress(range(len(files)), f"indexing {dataset.name}")
    keys = np.fromiter((_compute_file_key(files[i]) for i in indices), np.uint64, len(files))
    cache_path = _get_scan_cache_path(dataset.name, files.root)
    metadata = _load_cached_metadata(cache_path, keys)
    uncached = np.flatnonzero(metadata["width"] == 0)
    chunk_size = _choose_chunk_size(uncached_files := files.take(uncached))
    starts = range(0, len(uncached), chunk_size)
    job = functools.partial(_inspect_chunk, uncached_files, chunk_size)
    results = workers.map_in_workers(job, starts, min(workers.count_cores(), len(starts) // 2, 32))
    try:
        with (
            progress(desc=f"checking {dataset.name}", total=len(uncached)) as progress_bar,
            contextlib.closing(results),
        ):
            for start, (chunk_metadata, chunk_errors) in zip(starts, results, strict=True):
                metadata[uncached[start : start + chunk_size]] = chunk_metadata
                errors.update(chunk_errors)
                progress_bar.update(len(chunk_metadata))
    finally:  # cache partial results if interrupted
        readable = np.flatnonzero(metadata["width"])
        if metadata["width"][uncached].any():
            _save_cached_metadata(cache_path, keys[readable], metadata[readable])
    dataset = dataclasses.replace(dataset, images=dataclasses.replace(files, metadata=metadata))
    return dataset if len(readable) == len(dataset) else dataset.subset(readable)


def _choose_chunk_size(files: FileList) -> int:
    """Return the number of files per job, from the mean size of a sample of `files`."""
    sizes = [1]
    for index in range(0, len(files), len(files) // 16 + 1):
        with contextlib.suppress(OSError, ValueError):  # `_inspect_chunk` reports the file
            sizes.append(os.path.getsize(files[index]))
    return int(np.clip(_CHUNK_BYTES / np.mean(sizes), 1, _MAX_CHUNK_SIZE))


def _inspect_chunk(files: FileList, chunk_size: int, start: int) -> tuple[np.ndarray, dict[str, str]]:
    metadata, errors = np.zeros(min(chunk_size, len(files) - start), METADATA_DTYPE), {}
    with warnings.catch_warnings(action="ignore"):  # Pillow's warnings omit the filename
        for index in range(len(metadata)):
            try:
                metadata[index] = decode.inspect_image(files[start + index])
            except decode.ImageReadError as error:
                errors[files[start + index]] = error.reason
    return metadata, errors


def _compute_file_key(path: str) -> int:
    """Return a 64-bit hash of the file's path, size and timestamps, or 0 if it is inaccessible."""
    try:
        stat = os.stat(path)
    except (OSError, ValueError):
        return 0
    identity = b"%d %d %d " % (stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) + os.fsencode(path)
    return int.from_bytes(hashlib.blake2b(identity, digest_size=8).digest())


def _get_scan_cache_path(name: str, root: str) -> Path:
    identity = f"{_CACHE_VERSION}\n{name}\n{os.path.abspath(root)}\n{METADATA_DTYPE}"
    digest = hashlib.blake2b(os.fsencode(identity), digest_size=12).hexdigest()
    return get_cache_path("scans") / f"{digest}.npz"


def _load_cached_metadata(cache_path: Path, keys: np.ndarray) -> np.ndarray:
    metadata = np.zeros(len(keys), METADATA_DTYPE)
    with contextlib.suppress(OSError, ValueError, EOFError, zipfile.BadZipFile), np.load(cache_path) as archive:
        cached_keys = archive["keys"]
        indices = np.searchsorted(cached_keys, keys).clip(max=len(cached_keys) - 1)
        is_hit = cached_keys[indices] == keys
        metadata[is_hit] = archive["metadata"][indices[is_hit]]
    return metadata


def _save_cached_metadata(cache_path: Path, keys: np.ndarray, metadata: np.ndarray) -> None:
    order = np.argsort(keys)
    with contextlib.suppress(OSError):  # an unwritable cache only causes a rescan
        cache_path.parent.mkdir(parents=True, exist_ok=True)
        with open_atomic(cache_path) as file:
            np.savez(file, keys=keys[order], metadata=metadata[order])
