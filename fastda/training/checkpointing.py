"""Decides when a training loop saves a checkpoint and when it stops, identically on all ranks."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from fastda.engine.step import Engine
from fastda.errors import DataLoaderError, UserError
from fastda.storage.run_directory import RunDirectory

MAX_CHECKPOINT_INTERVAL = 300  # seconds; bounds the lost work when steps are slow


class CheckpointDecision(NamedTuple):
    should_save: bool
    stop_signal: int  # the number of a signal that any rank received, or 0


class CheckpointScheduler:
    """Schedules the checkpoints of `engine`. `signals` is the list that `defer_signals` yields."""

    def __init__(self, engine: Engine, signals: list[int]) -> None:
        self.engine, self.signals, self._last_save_time = engine, signals, time.monotonic()

    def poll(self, force: bool = False) -> CheckpointDecision | None:
        """Return the decision for the step that just ended, or None if the ranks do not synchronise at this step.

        On GPUs they synchronise only at the intervals of the config, or if `force` is set, to avoid stalls.
        """
        engine, config = self.engine, self.engine.config
        assert config.eval_every and config.checkpoint_every
        intervals = (config.checkpoint_every, config.log_every, config.eval_every)
        is_due = [engine.step_count % interval == 0 for interval in intervals]
        is_free = engine.device.type == "cpu" or (self.signals and engine.distributed.world_size == 1)
        if not (force or any(is_due) or is_free):
            return None
        is_overdue = time.monotonic() - self._last_save_time > MAX_CHECKPOINT_INTERVAL
        rank_states = engine.distributed.all_gather((max(self.signals, default=0), is_overdue))
        stop_signal = max(number for number, _ in rank_states)
        should_save = is_due[0] or bool(stop_signal) or any(overdue for _, overdue in rank_states)
        return CheckpointDecision(should_save, stop_signal)

    def reset_timer(self) -> None:
        """Restart `MAX_CHECKPOINT_INTERVAL`. Call it after each save."""
        self._last_save_time = time.monotonic()


@contextlib.contextmanager
def save_on_loader_error(engine: Engine, directory: RunDirectory | None, save: Callable[[], None]) -> Iterator[None]:
    """If the block raises DataLoaderError, call `save` and raise a UserError that says how to resume."""
    try:
        yield
    except DataLoaderError as error:
        save()
        if not (directory and engine.step_count):
            raise UserError(str(error)) from error
        raise UserError(f"{error}. Step {engine.step_count:,} is saved: use --resume {directory.path}") from error
