"""Runs indexed jobs in worker processes, with ordered results and prefetching."""

import gc
import os
import re
import signal
import sys
import threading
import time
from collections.abc import Callable, Generator
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from fastda.errors import DataLoaderError, UserError

_WORKER_FAILURE_PATTERN = re.compile(r"DataLoader worker \(pid|shared memory|unable to write to file")


def count_cores() -> int:
    """Return the number of CPU cores available to this process, divided among the local ranks."""
    core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(core_count // int(os.environ.get("LOCAL_WORLD_SIZE", "1")), 1)


def map_in_workers[T](
    job: Callable[[int], T], indices: range, worker_count: int, pin_memory: bool = False
) -> Generator[T]:
    """Yield `job(index)` for `indices`, in-process if `worker_count` is 0. Closing the generator stops the workers."""
    if torch.multiprocessing.current_process().daemon:  # daemon processes cannot have children
        worker_count = 0
    loader = DataLoader(
        _JobDataset(job),
        batch_size=None,
        sampler=indices,
        collate_fn=_return_unchanged,
        num_workers=worker_count,
        multiprocessing_context="fork"
        if worker_count and sys.platform == "linux"
        else None,  # avoids reimporting torch
        pin_memory=pin_memory,
        worker_init_fn=_initialize_worker,
        generator=torch.Generator(),  # leaves the global RNG state unchanged
    )
    # A forked worker must not collect this process's garbage: a DALI pipeline would wait for threads that it lacks.
    gc.freeze()
    try:
        results = iter(loader)
    finally:
        gc.unfreeze()
    _remove_sigchld_handler()
    try:
        for result in results:
            if isinstance(result, UserError):
                raise DataLoaderError(str(result))
            yield result
    except (RuntimeError, ConnectionError, EOFError) as error:
        if isinstance(error, RuntimeError) and not _WORKER_FAILURE_PATTERN.search(str(error)):
            raise
        raise DataLoaderError(
            "a data loader worker exited unexpectedly; the usual cause is insufficient memory or shared "
            "memory (in Docker, raise --shm-size)"
        ) from error
    finally:
        del results  # a traceback would keep the iterator and its workers alive


def _remove_sigchld_handler() -> None:
    """Remove PyTorch's SIGCHLD handler, which can raise in the middle of an update when a worker exits.

    The DataLoader then detects the exit when it polls for a result.
    """
    handler = signal.getsignal(signal.SIGCHLD) if hasattr(signal, "SIGCHLD") else None
    if (
        getattr(handler, "__module__", "").startswith("torch.")
        and threading.current_thread() is threading.main_thread()
    ):
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)


class _JobDataset(Dataset[Any]):
    def __init__(self, job: Callable[[int], Any]) -> None:
        self.job = job

    def __getitem__(self, index: int) -> Any:
        try:
            return self.job(index)
        except UserError as error:  # returned, because DataLoader adds a traceback to raised errors
            return UserError(str(error))


def _return_unchanged[T](result: T) -> T:
    return result


def _initialize_worker(worker_id: int) -> None:
    """Ignore SIGINT so that the parent can finish its step and save, and exit when the parent does."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if hasattr(os, "setpgid"):
        os.setpgid(0, 0)  # do not receive signals sent to the parent's process group
    threading.Thread(target=_exit_when_orphaned, args=(os.getppid(),), daemon=True).start()


def _exit_when_orphaned(parent_pid: int) -> None:
    while os.getppid() == parent_pid:
        time.sleep(0.25)
    os._exit(0)
