"""The feature cache: one SQLite file that concurrent processes share."""

import contextlib
import logging
import os
import sqlite3
import time
import zlib
from collections.abc import Iterator, Sequence

import numpy as np

from fastda.errors import UserError
from fastda.storage.cache import get_cache_path
from fastda.storage.lock import LEASE_FILE, hold_lease, lacks_kernel_locks

log = logging.getLogger("fastda")
SIZE_LIMIT_VARIABLE = "FASTDA_CACHE_GB"
_DEFAULT_LIMIT_GB = 4
_KEYS_PER_QUERY = 500
_LOCK_TIMEOUT = 10  # seconds
_SECONDS_PER_HOUR = 3600  # access times have one-hour resolution, so most reads cause no write
_SCHEMA = """
    PRAGMA page_size = 16384;
    PRAGMA auto_vacuum = FULL;
    CREATE TABLE IF NOT EXISTS vectors (key BLOB PRIMARY KEY, used INTEGER, checksum INTEGER, vector BLOB);
    CREATE INDEX IF NOT EXISTS by_use ON vectors (used);
"""


class FeatureCache:
    """A key-to-feature cache with LRU eviction. Database errors are never fatal."""

    def __init__(self) -> None:
        self.path, self.limit, self.has_warned = (
            get_cache_path("features") / "vectors.sqlite",
            _read_size_limit(),
            False,
        )

    def read(self, keys: Sequence[bytes], output: np.ndarray) -> np.ndarray:
        """Copy the cached features of `keys` into `output` [N,D], and return a boolean hit mask [N]."""
        is_hit = np.zeros(len(keys), bool)
        if not (self.limit and os.path.exists(self.path)):
            return is_hit
        hour, stale_keys, size = int(time.time()) // _SECONDS_PER_HOUR, [], output.shape[1] * output.itemsize
        with self._suppress_errors(warn=False), self._connect() as database:
            for start in range(0, len(keys), _KEYS_PER_QUERY):
                key_chunk = keys[start : start + _KEYS_PER_QUERY]
                query = (
                    f"SELECT key, used, checksum, vector FROM vectors WHERE key IN ({','.join('?' * len(key_chunk))})"
                )
                rows = {key: columns for key, *columns in database.execute(query, key_chunk)}
                for index, key in enumerate(key_chunk, start):
                    access_hour, checksum, vector = rows.get(key, (None, None, None))
                    if isinstance(vector, bytes) and len(vector) == size and checksum == zlib.crc32(key + vector):
                        output[index], is_hit[index] = np.frombuffer(vector, output.dtype), True
                        if access_hour != hour:
                            stale_keys.append(key)
            with database:
                database.executemany("UPDATE vectors SET used = ? WHERE key = ?", ((hour, k) for k in stale_keys))
        return is_hit

    def write(self, keys: Sequence[bytes], vectors: np.ndarray) -> None:
        if not (self.limit and keys):
            return
        hour, blobs = int(time.time()) // _SECONDS_PER_HOUR, map(np.ndarray.tobytes, vectors)
        rows = ((key, hour, zlib.crc32(key + blob), blob) for key, blob in zip(keys, blobs, strict=True))
        with self._suppress_errors(warn=True), self._connect() as database:
            database.executescript(_SCHEMA)
            with database:
                database.executemany("INSERT OR REPLACE INTO vectors VALUES (?, ?, ?, ?)", rows)
                evict_query = (
                    "DELETE FROM vectors WHERE rowid IN (SELECT rowid FROM vectors ORDER BY used, rowid LIMIT 16)"
                )
                while _count_used_bytes(database) > self.limit and database.execute(evict_query).rowcount:
                    pass

    @contextlib.contextmanager
    def _connect(self) -> Iterator[sqlite3.Connection]:
        """Open a new connection, because the file may have been deleted and connections must not cross a fork."""
        self.path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        with contextlib.ExitStack() as stack:
            if lacks_kernel_locks(self.path.parent):  # SQLite would fail, or wait for its timeout on every access
                stack.enter_context(hold_lease(self.path.with_name(LEASE_FILE), _LOCK_TIMEOUT))
                database = sqlite3.connect(f"{self.path.absolute().as_uri()}?nolock=1", uri=True)
            else:
                database = sqlite3.connect(self.path, timeout=_LOCK_TIMEOUT)
            yield stack.enter_context(contextlib.closing(database))

    @contextlib.contextmanager
    def _suppress_errors(self, warn: bool) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.Error, UnicodeDecodeError) as error:
            if getattr(error, "sqlite_errorcode", 0) & 0xFF in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
                with contextlib.suppress(OSError):  # the next write recreates the file
                    self.path.unlink()
                    return
            if warn and not self.has_warned:
                log.warning(f"cannot keep vectors in {self.path} ({error}), so a later run will encode them again")
                self.has_warned = True


def _count_used_bytes(database: sqlite3.Connection) -> int:
    page_count, free_count, size = (
        database.execute(f"PRAGMA {name}").fetchone()[0] for name in ("page_count", "freelist_count", "page_size")
    )
    return int((page_count - free_count) * size)


def _read_size_limit() -> float:
    text = os.environ.get(SIZE_LIMIT_VARIABLE) or str(_DEFAULT_LIMIT_GB)
    with contextlib.suppress(ValueError):
        if float(text) >= 0:
            return float(text) * 1e9
    raise UserError(f"{SIZE_LIMIT_VARIABLE} must be a number of gigabytes, or 0 for no cache, not {text!r}")
