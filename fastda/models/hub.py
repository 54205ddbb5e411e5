"""Files on the Hugging Face Hub, and the messages for failed downloads."""

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

from fastda.errors import UserError, get_first_line
from fastda.storage.lock import LEASE_FILE, hold_lease, lacks_kernel_locks


def find_cached_file(repository: str, filename: str) -> Path | None:
    """Return the path of `filename` in the Hugging Face cache, without a request. `repository` may end in @REVISION."""
    from huggingface_hub import try_to_load_from_cache

    repository, _, revision = repository.partition("@")
    path = try_to_load_from_cache(repository, filename, revision=revision or None)
    return Path(path) if isinstance(path, str) else None


@contextlib.contextmanager
def use_lease_without_flock() -> Iterator[None]:
    """Make downloads in the block lock with a lease if the Hugging Face cache does not support flock.

    There, huggingface_hub fails with ENOLCK, or waits forever for the marker file of a killed download. It has no
    setting for its lock.
    """
    from huggingface_hub import file_download, utils

    def lock_cache_entry(path: str, **options: Any) -> contextlib.AbstractContextManager[Any]:
        if lacks_kernel_locks(Path(path).parent):
            return hold_lease(Path(f"{path}{LEASE_FILE}"), math.inf)
        return utils.WeakFileLock(path, **options)

    with mock.patch.object(file_download, "WeakFileLock", lock_cache_entry):
        yield


def create_download_error(name: str, url: str, error: BaseException, remedy: str) -> UserError:
    """Return the error for the failed download of the model `name` from `url`. `remedy` is the offline alternative."""
    from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

    login = "log in with `hf auth login` or set HF_TOKEN"
    cause: BaseException | None = error
    while cause:
        if isinstance(cause, GatedRepoError):
            return UserError(f"{name} is gated: request access at {url}, then {login}")
        if isinstance(cause, RepositoryNotFoundError):
            return UserError(f"cannot download {name}: {url} does not exist or is private; if it is private, {login}")
        cause = cause.__cause__ or cause.__context__
    return UserError(f"cannot download {name} ({get_first_line(error)}). Download it from {url} and {remedy}")
