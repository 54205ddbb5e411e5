"""Executes runs on Ray Tune, on a private local Ray instance or on a cluster."""

import contextlib
import gc
import importlib.util
import io
import logging
import os
import re
import secrets
import socket
import tempfile
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch

from fastda.errors import UserError
from fastda.sweep.runs import Run, execute_run

_RAY_ENV = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # under `uv run`, Ray would copy and reinstall the project
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",  # runs write their own logs
    "TUNE_DISABLE_SIGINT_HANDLER": "1",  # Tune's handler saves a state that is never read
}
# Ray turns 127.0.0.1 into the outward address, found by a route to a public name server, unless this is off. With it
# off, on Linux too, the node is the loopback address and every server binds to that.
_LOOPBACK_ENV = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
_WORKER_CRASH_MESSAGE = (
    "the worker crashed or did not start: check the node's memory, fastda installation and access to --out"
)


def check_cluster(address: str | None) -> None:
    """Raise a UserError if `address` is malformed or unreachable, or if Ray is not installed."""
    if address not in (None, "auto"):
        if not (match := re.fullmatch(r"\[?([^/\]]+)\]?:(\d{1,5})", str(address))):
            raise UserError(f"--address must be auto or the head node's HOST:PORT, not {address!r}")
        try:  # ray.init would retry for many minutes
            socket.create_connection((match[1], int(match[2])), timeout=10).close()
        except (OSError, OverflowError) as error:
            raise UserError(f"cannot connect to a Ray cluster at --address {address}: {error}") from None
    if not importlib.util.find_spec("ray"):
        raise UserError("sweeps need Ray: install the extra, with `pip install '.[sweep]'` in fastda's directory")


@contextlib.contextmanager
def connect_ray(address: str | None) -> Iterator[None]:
    """Connect to `address`, or start a private Ray. Must precede any import of Ray, which reads the environment."""
    # The token denies access to other local users, who can also connect to the loopback address.
    local_env = _LOOPBACK_ENV | {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    with mock.patch.dict(os.environ, _RAY_ENV | ({} if address else local_env)):
        import ray
        from ray._private import ray_constants, services

        init_options: dict[str, Any] = {"logging_level": logging.CRITICAL, "log_to_driver": False}
        try:
            with warnings.catch_warnings(action="ignore", category=FutureWarning):
                if address:
                    try:
                        ray.init(address, **init_options)
                    except (ConnectionError, ValueError) as error:
                        raise UserError(f"cannot join the Ray cluster at {address}: {error}") from None
                elif ray_constants.ENABLE_RAY_CLUSTER:
                    raise UserError("Ray is already imported, so it cannot be bound to loopback; use `fastda sweep`")
                else:
                    # Even with the dashboard and usage reporting disabled, Ray starts the dashboard's server, which
                    # queries three cloud metadata services. No option disables it, and Tune does not need it. TPU
                    # detection would query Google's. The object store holds only the list of runs.
                    with mock.patch.object(services, "start_api_server", return_value=(None, None)):
                        init_options |= {"resources": {"TPU": 0}, "object_store_memory": 2**27}
                        ray.init("local", include_dashboard=False, **init_options)
            yield
        finally:
            ray.shutdown()


def compute_resources(
    nodes: Sequence[dict[str, float]], device: str, per_gpu: int, cpus: int | None
) -> dict[str, float]:
    """Return the Ray resources of one run. On a GPU, `cpus` defaults to an equal fraction of the node's cores."""
    eligible_nodes = [node for node in nodes if node.get("GPU") or device == "cpu"]
    if not eligible_nodes and device == "cuda":
        raise UserError("device=cuda, but the Ray cluster has no GPU")
    on_gpu = bool(eligible_nodes) and device != "cpu"
    max_cpus = max((int(node.get("CPU", 0)) for node in eligible_nodes or nodes), default=0)
    if (cpus or 1) > max_cpus:  # Tune would block indefinitely
        raise UserError(f"--cpus is {cpus or 1}, but the largest Ray node has {max_cpus} cores")
    if not on_gpu:
        return {"CPU": cpus or 1}
    cpus_per_run = min(int(node.get("CPU", 0) // (node["GPU"] * per_gpu)) for node in eligible_nodes)
    return {"CPU": cpus or max(cpus_per_run, 1), "GPU": 10_000 // per_gpu / 10_000}  # Ray's resolution is 1e-4


def get_node_resources() -> list[dict[str, float]]:
    import ray

    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def execute_runs(
    runs: Sequence[Run], resources: dict[str, float], jobs: int | None, on_finish: Callable[[Run, str | None], None]
) -> None:
    """Execute each run as a Tune trial, at most `jobs` concurrently.

    `on_finish` receives the run and None, or a one-line reason followed by the traceback. Workers are reused, except
    after a failure, which may have corrupted the CUDA context.
    """
    from ray import tune

    class ProgressCallback(tune.Callback):
        def on_trial_complete(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
            on_finish(runs[trial.config["run"]], None)

        def on_trial_error(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
            on_finish(runs[trial.config["run"]], trial.last_result.get("failure", _WORKER_CRASH_MESSAGE))

    trainable = tune.with_parameters(_run_trial, runs=runs, thread_count=int(resources["CPU"]))
    with (
        # Tune verifies that every node can access this directory, and therefore the run directories.
        tempfile.TemporaryDirectory(
            dir=runs[0].output_directory, prefix=".tune", ignore_cleanup_errors=True
        ) as storage,
        contextlib.redirect_stdout(io.StringIO()),  # it prints at any verbosity
    ):
        tune.Tuner(
            tune.with_resources(trainable, tune.PlacementGroupFactory([resources])),
            param_space={"run": tune.grid_search(list(range(len(runs))))},
            tune_config=tune.TuneConfig(max_concurrent_trials=jobs, reuse_actors=True),
            run_config=tune.RunConfig("sweep", storage, callbacks=[ProgressCallback()], verbose=0),
        ).fit()


def _run_trial(config: dict[str, int], runs: Sequence[Run], thread_count: int) -> None:
    from ray import tune

    torch.set_num_threads(thread_count)
    try:
        execute_run(runs[config["run"]])
    except Exception as error:
        reason = str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
        tune.report({"failure": f"{reason}\n\n{traceback.format_exc()}"})  # Tune passes no exception to callbacks
        raise
    gc.collect()  # the worker is reused, possibly on a shared GPU
    torch.cuda.empty_cache()
