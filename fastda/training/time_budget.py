"""Run duration: derives the step count from the setting `minutes`, and warns early about a long run."""

import dataclasses
import functools
import logging
import statistics
import time
from collections.abc import Callable
from typing import Any

from fastda import encoders
from fastda.config.recipes import get_default_intervals
from fastda.config.schema import PYTHON_OBJECT
from fastda.engine.step import Engine
from fastda.errors import UserError
from fastda.methods import Method, SourceOnly
from fastda.models.architecture import BUILT_IN_MODELS
from fastda.training.engine_factory import EngineFactory
from fastda.training.evaluation import MAX_UNLABELLED_SAMPLES
from fastda.training.image_teaching import count_inferred_images
from fastda.training.initialization import should_train_baseline
from fastda.training.preparation import PreparedRun
from fastda.training.stopwatch import Stopwatch

log = logging.getLogger("fastda")
LONG_RUN_SECONDS = 1800
# The measurement spans several seconds if the budget allows, because step times drift on a shared machine.
_TIMING_FRACTION, _MAX_TIMING_SECONDS = 0.03, 20.0
_MIN_TIMED_STEPS = 500  # the shortest default run on a backbone; timing adds six steps
_OVERHEAD_FACTOR = 1.05  # multiplies the step time, for logging, evaluation and checkpoints


def apply_time_budget(run: PreparedRun, start_time: float) -> PreparedRun:
    """Return `run` with the step count that ends `config.minutes` after `start_time`, a `time.monotonic()` value.

    `run` is returned unchanged if it has no `minutes`, or if its request sets `steps`. All ranks get the same count.
    """
    factory, request, config, task = run.factory, run.request, run.factory.config, run.factory.task
    if not config.minutes or "steps" in request.settings:
        return run
    deadline, has_baseline = start_time + 60 * config.minutes, should_train_baseline(request, config)
    duration = min(_TIMING_FRACTION * (deadline - time.monotonic()), _MAX_TIMING_SECONDS)
    step_time = _time_method(factory, request.method, run.method_settings, duration)
    baseline_time = step_time / 4
    if request.method.uses_source:
        baseline_time = _time_method(factory, SourceOnly, Method.Settings(), duration / 8)
    # A source-only step takes about as long as evaluating two batches.
    sample_count = min(len(task.target), MAX_UNLABELLED_SAMPLES) if task.test is None else len(task.test)
    model_count = getattr(run.method_settings, "hypotheses", 1) + has_baseline
    inference_count = sample_count * model_count
    if config.estimate_shares and not config.vector_size:
        inference_count += count_inferred_images(task, request.method.uses_source)
    remaining = deadline - time.monotonic() - baseline_time * inference_count / config.batch_size / 2
    steps = int(remaining / (_OVERHEAD_FACTOR * step_time + has_baseline * baseline_time))
    if (steps := min(factory.distributed.all_gather(steps)[0], 2**31 - 1)) < 1:
        raise UserError(
            f"--minutes {config.minutes:g} leaves no time to train after data preparation; increase it. "
            "File scans and encoded images are cached, so a retry starts sooner"
        )
    intervals = {name: value for name, value in get_default_intervals(steps).items() if name not in request.settings}
    config = dataclasses.replace(config, steps=steps, **intervals)  # type: ignore[arg-type]
    return run._replace(factory=factory._replace(architecture=dataclasses.replace(factory.architecture, config=config)))


def create_duration_warning(run: PreparedRun) -> Callable[[float], None]:
    """Return the callback for the trainer's estimate of the remaining seconds.

    On a CPU, a long source-only phase would delay that estimate. The run is then timed here; the callback is a no-op.
    """
    factory, request, config = run.factory, run.request, run.factory.config
    is_slow = factory.device.type == "cpu" and not config.vector_size and config.steps >= _MIN_TIMED_STEPS
    if is_slow and not (request.resume_checkpoint or config.minutes) and should_train_baseline(request, config):
        step_time = _time_method(factory, request.method, run.method_settings, 0)
        _warn_if_long(factory, (step_time + _time_method(factory, SourceOnly, Method.Settings(), 0)) * config.steps)
        return lambda seconds: None
    return functools.partial(_warn_if_long, factory)


def measure_step_seconds(engine: Engine, duration: float) -> float:
    """Step `engine` for about `duration` seconds, after two warm-up steps, and return the median seconds per step."""
    stopwatch, step_count, step_times = Stopwatch(engine.device), 1, []
    for _ in range(2):
        engine.step()
    while step_count:
        previous_seconds = stopwatch.seconds
        stopwatch.start(engine.step_count)
        for _ in range(step_count):
            engine.step()
        stopwatch.stop(engine.step_count)
        step_times.append((stopwatch.seconds - previous_seconds) / step_count)
        # One GPU step is too short to time, so each later interval lasts a tenth of `duration`.
        step_count = 0 if stopwatch.seconds > duration else max(round(duration / 10 / step_times[-1]), 1)
        step_count = engine.distributed.all_gather(step_count)[0]
    return statistics.median(step_times)


def _time_method(factory: EngineFactory, method_class: type[Method], method_settings: Any, duration: float) -> float:
    """Measure the step time on a temporary engine. `schedule_length=1` puts the method in its last phase."""
    with factory.open_engine(method_class, method_settings, schedule_length=1) as engine:
        return measure_step_seconds(engine, duration)


def _warn_if_long(factory: EngineFactory, seconds: float) -> None:
    config = factory.config
    if seconds > LONG_RUN_SECONDS and not config.minutes and factory.distributed.is_main_process:
        hints = ["--minutes N sets a time budget"] + ["--amp is often faster"] * (not config.amp)
        if config.model not in (*BUILT_IN_MODELS, PYTHON_OBJECT):
            hints.insert(0, f"--encoder {encoders.DINOV2_ENCODER}, instead of --model, takes minutes")
        log.warning("\nThis run will take about %.1f hours. To shorten it: %s.", seconds / 3600, "; ".join(hints))
