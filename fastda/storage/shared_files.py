"""Shares large identical files between runs through hard links.

Every link is a complete file, so deleting or moving any run, or the cache, affects no other run. The cache holds only
symlinks to the shared files, named KEY/CHECKSUM-ID. The files are read-only, because an in-place edit
would change every link.
"""

import contextlib
import hashlib
import secrets
import stat
from pathlib import Path

from fastda.storage.cache import get_cache_path

_WRITE_BITS = stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH


def link_shared_file(path: Path, key: str) -> bool:
    """Make `path` a hard link to an unmodified file registered under `key`, and return whether that succeeded.

    The file must be on the same file system, and have the owner, group and read permissions of a new file at `path`.
    """
    with contextlib.suppress(OSError):
        expected_attributes = _get_new_file_attributes(path.parent)
        for entry in sorted(_get_index_directory(key).iterdir()):
            checksum = entry.name.partition("-")[0]
            with contextlib.suppress(OSError):
                if not entry.is_file():  # its run was deleted or moved
                    entry.unlink()
                elif _get_attributes(entry) == expected_attributes and _compute_checksum(entry) == checksum:
                    path.unlink(missing_ok=True)
                    path.hardlink_to(entry.resolve())
                    _add_index_entry(path, key, checksum)
                    return True
    return False


def register_shared_file(path: Path, key: str) -> None:
    """Make `path` read-only, and offer it to `link_shared_file`. After an OSError the file is just not shared."""
    with contextlib.suppress(OSError):
        path.chmod(path.stat().st_mode & ~_WRITE_BITS)
        _add_index_entry(path, key, _compute_checksum(path))


def _add_index_entry(path: Path, key: str, checksum: str) -> None:
    path_digest = hashlib.sha256(bytes(path.resolve())).hexdigest()[:32]
    with contextlib.suppress(OSError):
        (directory := _get_index_directory(key)).mkdir(parents=True, exist_ok=True, mode=0o700)
        (directory / f"{checksum}-{path_digest}").symlink_to(path.resolve())


def _get_index_directory(key: str) -> Path:
    return get_cache_path("shared") / hashlib.sha256(key.encode()).hexdigest()


def _compute_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _get_attributes(path: Path, ignored_mode_bits: int = 0) -> tuple[int, ...]:
    status = path.stat()
    return status.st_dev, status.st_uid, status.st_gid, status.st_mode & ~ignored_mode_bits


def _get_new_file_attributes(directory: Path) -> tuple[int, ...]:
    """Return the attributes that a new file in `directory` has after `register_shared_file`."""
    (path := directory / f".partial.{secrets.token_hex(8)}").touch()
    try:
        return _get_attributes(path, _WRITE_BITS)
    finally:
        path.unlink()
