"""Starts two ranks with torchrun on the loopback interface."""

import os
import subprocess
import sys
from pathlib import Path
from subprocess import PIPE

import pytest

LAUNCHER_VARIABLE = "FASTDA_TEST_LAUNCHER"  # a module and its options, inserted after `python -m` by a dry run


def start_torchrun(*arguments: object, kernels: str = "torch") -> subprocess.Popen[str]:
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    launcher = os.environ.get(LAUNCHER_VARIABLE, "").split()
    command = [*torchrun, "--nproc-per-node", "2", "-m", *launcher, *map(str, arguments)]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "FASTDA_KERNELS": kernels}
    root = Path(__file__).parents[2]
    return subprocess.Popen(command, cwd=root, env=environment, stdout=PIPE, stderr=PIPE, text=True)


def run_torchrun(*arguments: object, kernels: str = "torch") -> str:
    """Wait for the job to succeed, and return its standard output."""
    job = start_torchrun(*arguments, kernels=kernels)
    stdout, stderr = job.communicate(timeout=240)
    print(stderr, file=sys.stderr)
    if job.returncode:  # pytest.fail, because a dry run disables assert statements
        pytest.fail(f"torchrun exited with status {job.returncode}")
    return stdout
