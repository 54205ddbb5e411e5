"""Atomic file writes, and protection against overwriting output files that the user has modified."""

import contextlib
import hashlib
import os
import secrets
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from fastda.errors import UserError
from fastda.storage.cache import get_cache_path


@contextlib.contextmanager
def open_atomic(path: Path, temporary_path: Path | None = None) -> Iterator[IO[bytes]]:
    """Yield a temporary file that replaces `path` if the block succeeds.

    A symlink's target is replaced, and a pipe or a device is written directly. `temporary_path` must be on the file
    system of `path`; the default is a hidden file in the same directory.
    """
    if path.exists() and not path.is_file():
        with open(path, "wb") as file:
            yield file
        return
    path = Path(os.path.realpath(path))
    # A process id is not unique among the hosts of a shared file system.
    temporary_path = temporary_path or path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        with open(temporary_path, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


@contextlib.contextmanager
def open_editable(path: Path) -> Iterator[IO[bytes]]:
    """Like `open_atomic`, but raise UserError unless an existing `path` is unmodified output of this function."""
    check_replaceable(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    with open_atomic(path) as file:
        yield file
    if path.is_file():
        with contextlib.suppress(OSError):  # without a marker, the file is never overwritten
            (marker := _get_checksum_marker(path)).parent.mkdir(parents=True, exist_ok=True)
            marker.touch()


def check_replaceable(path: Path) -> None:
    """Raise UserError if `path` is a non-empty file that is read-only or has no checksum marker."""
    size, mode = (path.stat().st_size, path.stat().st_mode) if path.is_file() else (0, 0)
    if size and not (mode & 0o200 and _get_checksum_marker(path).exists()):
        raise UserError(f"{path} is read-only, modified or not from fastda; choose another --out, or delete it")


def check_writable(directory: Path) -> None:
    """Raise UserError unless a file can be created in `directory`, or in its nearest ancestor if it does not exist."""
    try:
        ancestor = next(path for path in (directory, *directory.absolute().parents) if os.path.lexists(path))
        tempfile.NamedTemporaryFile(dir=ancestor, prefix=".partial").close()
    except OSError as error:
        raise UserError(f"cannot write to {directory}: {error.strerror}; choose another --out") from None


def escape_csv_formula(text: str, prefix: str = "'") -> str:
    """Prepend `prefix` if a spreadsheet would evaluate the CSV cell `text` as a formula. Signed integers are safe."""
    return prefix + text if text.startswith(tuple("=+-@\t\r")) and not text[1:].isdigit() else text


def _get_checksum_marker(path: Path) -> Path:
    """Return the path of the empty cache file that is named after the SHA-256 of the content of `path`."""
    with path.open("rb") as file:
        return get_cache_path("written") / hashlib.file_digest(file, "sha256").hexdigest()[:32]
