"""Inter-process locks that also work across the hosts of a shared file system."""

import contextlib
import logging
import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import filelock

from fastda.errors import UserError

log = logging.getLogger("fastda")
LEASE_SECONDS = 30.0  # expiry time without a renewal; filelock requires the same value in all contending processes
FLOCK_FILE, LEASE_FILE = ".lock", ".lease"
_RENEWALS_PER_LEASE = 6
_POLL_SECONDS = 0.05
FileVersion = tuple[int, int, int]  # inode, modification time and size


class Lease:
    """A marker file that a thread of its holder renews. It requires only exclusive creation from the file system.

    A holder that was suspended for `LEASE_SECONDS` can lose the lease, which `is_held` detects.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        interval = LEASE_SECONDS / _RENEWALS_PER_LEASE
        self._lease = filelock.SoftFileLease(
            path, lease_duration=LEASE_SECONDS, heartbeat_interval=interval, thread_local=False
        )

    def acquire(self, timeout: float) -> None:
        """Acquire the lease, taking over an expired one. Raise TimeoutError if it is renewed after `timeout` seconds.

        Expiry is measured on this host's monotonic clock, so the clocks of the hosts need not agree.
        """
        version, start_time = get_file_version(self.path), time.monotonic()
        renewal_time = start_time
        while not self._try_acquire():
            if (current := get_file_version(self.path)) != version:
                version, renewal_time = current, time.monotonic()
                if renewal_time - start_time >= timeout:
                    raise TimeoutError(f"{self.path} is held by another process")
            elif time.monotonic() - renewal_time > LEASE_SECONDS:
                # filelock takes over a marker only with RENAME_EXCHANGE, which NFS and Lustre reject.
                self.path.unlink(missing_ok=True)
                version, renewal_time = None, time.monotonic()
                continue
            time.sleep(_POLL_SECONDS)

    def is_held(self) -> bool:
        """Return whether the marker file still has this holder's token."""
        try:
            return bool(self._lease.token and self._lease.token.encode() in self.path.read_bytes())
        except FileNotFoundError:
            return False

    def release(self) -> None:
        """Delete the marker file, unless it belongs to another holder."""
        self._lease.release()

    def _try_acquire(self) -> bool:
        with contextlib.suppress(filelock.Timeout):
            self._lease.acquire(blocking=False)
        return self._lease.is_locked


class DirectoryLock:
    """An exclusive lock on the directory `path`, from construction until `close`. If it is held, raise UserError.

    The lease excludes other hosts, on which flock may be unsupported or host-local. Where flock works, it also
    rejects a second process immediately, and protects a suspended holder.
    """

    def __init__(self, path: Path, conflict_message: str) -> None:
        self.path = path
        self._flock = filelock.FileLock(path / FLOCK_FILE, blocking=False, thread_local=False, fallback_to_soft=False)
        self._lease = Lease(path / LEASE_FILE)
        try:
            self._acquire_flock()
            if self._lease.path.exists():
                log.info("%s has a lease: waiting up to %g s for it to expire", path, LEASE_SECONDS)
            self._lease.acquire(timeout=0)
        except BaseException as error:
            self.close()
            if isinstance(error, TimeoutError):
                raise UserError(conflict_message) from None
            raise

    def check_held(self) -> None:
        """Raise UserError if the lease was lost. Call it before each write."""
        if not self._lease.is_held():
            raise UserError(
                f"lost the lock on {self.path}, and stopped writing to it: {LEASE_FILE} was deleted, or another "
                f"process took it over while this one was suspended for more than {LEASE_SECONDS:g} s"
            )

    def close(self) -> None:
        try:
            self._lease.release()
        finally:
            self._flock.release()

    def _acquire_flock(self) -> None:
        try:
            self._flock.acquire()
        except filelock.Timeout:
            raise
        except OSError:  # the errno of an unsupported flock varies, and the lease reports any write error
            if (path := self.path / FLOCK_FILE).is_file() and path.stat().st_size:
                raise UserError(
                    f"{self.path} is locked by fastda 0.4 or earlier, whose lock does not expire; "
                    f"if that process has ended, delete {path}"
                ) from None


@contextlib.contextmanager
def hold_lease(path: Path, timeout: float) -> Iterator[None]:
    """Hold the lease at `path` during the block. `timeout` is as in `Lease.acquire`."""
    (lease := Lease(path)).acquire(timeout)
    try:
        yield
    finally:
        lease.release()


def lacks_kernel_locks(directory: Path) -> bool:
    """Return whether flock fails on a new file in `directory`. If no file can be created there, return False."""
    with contextlib.suppress(OSError), tempfile.TemporaryFile(dir=directory) as file:
        try:
            filelock.lock_descriptor(file.fileno(), blocking=False)
        except OSError:
            return True
    return False


def is_lock_file(name: str) -> bool:
    """Return whether `name` is a file that `DirectoryLock` creates, including the temporary files of a takeover."""
    return name == FLOCK_FILE or name.partition(".break.")[0].partition(".restore.")[0] == LEASE_FILE


def get_file_version(path: Path) -> FileVersion | None:
    """Return a value that changes when `path` is modified or replaced, or None if there is no such file."""
    try:
        with open(path, "rb") as file:  # unlike stat, open revalidates an NFS client's attribute cache
            status = os.fstat(file.fileno())
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns, status.st_size
