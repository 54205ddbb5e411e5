"""The run directory. It has a single writer, and remains resumable if that process is killed at any point."""

import contextlib
import functools
import itertools
import json
import math
import os
import secrets
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

from fastda.config.io import format_run_config
from fastda.errors import UserError
from fastda.storage.atomic_write import open_atomic
from fastda.storage.checkpoint import CHECKPOINT_FILE, Checkpoint, write_checkpoint
from fastda.storage.lock import FLOCK_FILE, DirectoryLock, is_lock_file
from fastda.storage.shared_files import link_shared_file, register_shared_file

CONFIG_FILE, METRICS_FILE, SUMMARY_FILE = "config.toml", "metrics.jsonl", "summary.json"
ENCODER_FILE = "encoder.safetensors"
_TEMPORARY_PREFIX, _EVENT_FILE_PATTERN = ".partial", "events.out.tfevents.*"


def check_unused(path: Path) -> None:
    """Raise UserError unless `path` is absent, or has only what a run writes before its first checkpoint."""
    names = set(os.listdir(path)) if path.is_dir() else set()
    if FLOCK_FILE in names:
        names.discard(ENCODER_FILE)
    if (path.exists() and not path.is_dir()) or not all(map(_is_transient_file, names)):
        hint = f", or continue it with --resume {path}" if (path / CHECKPOINT_FILE).exists() else ""
        raise UserError(f"{path} already exists and is never overwritten; choose another --out{hint}")


def create_unique_directory(stem: Path) -> Path:
    """Create and return the first of `stem`, `stem-2`, ... that does not exist."""
    for index in itertools.count(1):
        path = stem.with_name(f"{stem.name}-{index}") if index > 1 else stem
        with contextlib.suppress(FileExistsError):
            path.mkdir(parents=True)
            break
        if not stem.parent.is_dir():
            raise UserError(f"{stem.parent} is not a directory; choose another --out")
    return path


def read_metrics(run: Path) -> list[dict[str, Any]]:
    """Return the records of metrics.jsonl in `run`, skipping lines that a crash truncated or corrupted."""
    path, records = Path(run) / METRICS_FILE, []
    for line in path.read_bytes().split(b"\n")[:-1] if path.exists() else ():
        with contextlib.suppress(ValueError):
            if isinstance(record := json.loads(line), dict) and isinstance(record.get("step"), int):
                records.append(record)
    return records


def read_summary(run: Path) -> dict[str, Any] | None:
    """Return the contents of summary.json in `run`, or None if the run is unfinished or the file is corrupt."""
    with contextlib.suppress(FileNotFoundError, TypeError, ValueError):
        return dict(json.loads((Path(run) / SUMMARY_FILE).read_bytes()))
    return None


class RunDirectory:
    """Writes a run's files. Holds an exclusive lock on `path` until `close` is called or the process exits.

    `close` removes the directory if it is empty, and either this instance created it or `is_new` is set.
    """

    def __init__(self, path: Path, is_new: bool = False) -> None:
        self.path, self._is_new = path, is_new or not os.path.lexists(path)
        self.has_trained = False  # set by the training loops; if False, an error deletes a new run
        self._event_writer: Any = None
        self._written_files: set[str] = set()
        with self._translate_os_errors():
            path.mkdir(parents=True, exist_ok=True)
            self._lock = DirectoryLock(path, f"{path} is locked: another process is training in it")
        # This also makes the pending rename of a previous holder fail, if that process is only suspended.
        for temporary_path in path.glob(f"{_TEMPORARY_PREFIX}*"):
            with contextlib.suppress(OSError):
                temporary_path.unlink()

    def save_config(self, checkpoint: Checkpoint) -> None:
        self._write_text(CONFIG_FILE, format_run_config(checkpoint["config"], checkpoint["asked"]))

    def start_logging(self, checkpoint: Checkpoint) -> None:
        """Write config.toml, and drop the summary and the records after the step of `checkpoint`.

        The record of the final step is always dropped, because the trainer logs it again.
        """
        from torch.utils.tensorboard import SummaryWriter

        step = min(checkpoint["training"]["step"], checkpoint["config"]["steps"] - 1)
        lines = [json.dumps(record) + "\n" for record in read_metrics(self.path) if record["step"] <= step]
        self._write_text(METRICS_FILE, "".join(lines))
        self.save_config(checkpoint)
        with self._translate_os_errors():
            (self.path / SUMMARY_FILE).unlink(missing_ok=True)  # its presence marks a finished run
            self._event_writer = SummaryWriter(str(self.path), purge_step=step + 1 if step else None)

    def append_metrics(self, record: dict[str, Any]) -> None:
        """Append `record` to metrics.jsonl, and its float values to the TensorBoard event file."""
        with self._translate_os_errors():
            with open(self.path / METRICS_FILE, "a") as file:
                self._lock.check_held()  # after the open: a later holder replaces this file
                file.write(json.dumps(_replace_non_finite(record)) + "\n")
            for name, value in record.items():
                if isinstance(value, float):
                    self._event_writer.add_scalar(name, value, record["step"])

    def save_checkpoint(self, checkpoint: Checkpoint) -> None:
        self.write_file(CHECKPOINT_FILE, functools.partial(write_checkpoint, checkpoint))

    def save_summary(self, summary: Mapping[str, Any]) -> None:
        self._write_text(SUMMARY_FILE, json.dumps(_replace_non_finite(summary), indent=2) + "\n")

    def write_file(self, name: str, write_content: Callable[[IO[bytes]], object]) -> None:
        """Atomically replace the file `name` with the bytes that `write_content` writes."""
        temporary_path = self.path / f"{_TEMPORARY_PREFIX}.{secrets.token_hex(8)}"
        with self._translate_os_errors(), open_atomic(self.path / name, temporary_path) as file:
            write_content(file)
            self._lock.check_held()  # after the temporary file is created: a later holder deletes it
        self._written_files.add(name)

    def write_shared_file(self, name: str, key: str, create_content: Callable[[], bytes]) -> None:
        """Write the read-only file `name`, as a hard link to another run's file with the same `key` if possible.

        `key` must determine the result of `create_content`, which is called only if no file can be linked.
        """
        self._lock.check_held()
        if not link_shared_file(self.path / name, key):
            self.write_file(name, lambda file: file.write(create_content()))
            register_shared_file(self.path / name, key)
        self._written_files.add(name)

    def delete_files(self) -> None:
        """Delete the files that this instance wrote, so that another run can use the directory."""
        self._lock.check_held()
        for name in (*self._written_files, *(path.name for path in self.path.glob(_EVENT_FILE_PATTERN))):
            (self.path / name).unlink(missing_ok=True)

    def close(self) -> None:
        if self._event_writer:
            with contextlib.suppress(OSError):  # the events duplicate metrics.jsonl, whose errors are reported
                self._event_writer.close()
        self._lock.close()
        with contextlib.suppress(OSError):
            if self._is_new and os.listdir(self.path) == [FLOCK_FILE]:
                (self.path / FLOCK_FILE).unlink()
                self.path.rmdir()

    def _write_text(self, name: str, text: str) -> None:
        self.write_file(name, lambda file: file.write(text.encode()))

    @contextlib.contextmanager
    def _translate_os_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            has_checkpoint = os.access(self.path, os.X_OK) and (self.path / CHECKPOINT_FILE).is_file()
            hint = f"; its last checkpoint is intact, so fix the cause and use --resume {self.path}" * has_checkpoint
            raise UserError(f"cannot write to {self.path}: {error.strerror or error}{hint}") from error


def _is_transient_file(name: str) -> bool:
    """Return whether `name` is a lock file, a temporary file, or NFS's alias of a deleted file that is still open."""
    return is_lock_file(name) or name.startswith((_TEMPORARY_PREFIX, ".nfs"))


def _replace_non_finite(record: Mapping[str, Any]) -> dict[str, Any]:
    """Replace NaN and Inf values, which JSON cannot represent, with None."""
    return {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in record.items()}
