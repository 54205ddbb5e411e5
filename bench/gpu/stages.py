"""Runs stages of commands in sequence, each with a timeout. A failed stage does not stop the later ones."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
PYTHON = sys.executable, "-u", "-m"


class Stage(NamedTuple):
    name: str
    timeout: float  # seconds
    commands: Sequence[Sequence[object]]  # the arguments after `python -m`, for processes that run in parallel
    environment: Mapping[str, str] = MappingProxyType({})  # additional variables


def run_stage(stage: Stage, log_path: Path, python: Sequence[object] = PYTHON) -> str:
    """Append the output of `stage` to `log_path`, print its last lines, and return "ok", "failed" or "timed out"."""
    with log_path.open("ab") as log, contextlib.ExitStack() as stack:
        log.write(f"\n== {stage.name}\n".encode())
        log.flush()
        offset, deadline, processes = log.tell(), time.monotonic() + stage.timeout, []
        for command in stage.commands:
            arguments, environment = [*map(str, (*python, *command))], {**os.environ, **stage.environment}
            processes.append(
                subprocess.Popen(arguments, cwd=ROOT, env=environment, stdout=log, stderr=log, start_new_session=True)
            )
            stack.callback(_terminate_process_group, processes[-1])
        try:
            exit_codes = [process.wait(deadline - time.monotonic()) for process in processes]
            status = "failed" if any(exit_codes) else "ok"
        except subprocess.TimeoutExpired:
            status = "timed out"
    lines = [line.rpartition("\r")[2] for line in log_path.read_bytes()[offset:].decode(errors="replace").split("\n")]
    print(f"\n== {stage.name}: {status}", *lines[-25:], sep="\n", flush=True)
    return status


def _terminate_process_group(process: subprocess.Popen[bytes]) -> None:
    """SIGINT precedes SIGKILL, so that pytest prints its report and a training run writes its checkpoint."""
    for signal_number, timeout in ((signal.SIGINT, 5), (signal.SIGKILL, None)):
        with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(process.pid, signal_number)
            process.wait(timeout)


def run_stages(stages: Sequence[Stage], log_path: Path, python: Sequence[object] = PYTHON) -> bool:
    """Return whether every stage passed. The unused part of a stage's timeout is added to the next stage's."""
    log_path.parent.mkdir(parents=True, exist_ok=True)
    log_path.unlink(missing_ok=True)
    deadline, rows = time.monotonic(), []
    for stage in stages:
        start_time = time.monotonic()
        deadline += stage.timeout
        status = run_stage(stage._replace(timeout=deadline - start_time), log_path, python)
        rows.append((stage.name, status, time.monotonic() - start_time))
    print(*(f"{name:<32}{status:<14}{seconds:>6.0f} s" for name, status, seconds in rows), sep="\n")
    print(f"The full output is in {log_path}")
    return all(status == "ok" for _, status, _ in rows)
