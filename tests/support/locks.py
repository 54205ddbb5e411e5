"""Simulates shared file systems and processes on other hosts."""

import contextlib
import errno
import os
from unittest import mock

from fastda.storage import lock


@contextlib.contextmanager
def simulate_shared_file_system(error_number, lease_seconds=1.0):
    """Make kernel locks fail with `error_number`, and reject RENAME_EXCHANGE as NFS and Lustre do.

    If `error_number` is None, kernel locks always succeed, as host-local ones do on different hosts.
    """
    error = error_number and OSError(error_number, os.strerror(error_number))
    with (
        mock.patch("fcntl.flock", side_effect=error),
        mock.patch("fcntl.lockf", side_effect=error),
        mock.patch("filelock._filesystem._exchange._rename_call", return_value=(lambda *_: errno.EINVAL, 2)),
        mock.patch.object(lock, "LEASE_SECONDS", lease_seconds),
    ):
        yield


def write_stale_lease(path):
    """Write the marker file that a process on another host leaves when it is killed."""
    lease = lock.Lease(path)
    with mock.patch("socket.gethostname", return_value="other-host"):
        lease.acquire(timeout=0)
    content = path.read_bytes()
    lease.release()
    path.write_bytes(content)
