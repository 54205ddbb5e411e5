"""Estimates a sweep's training time by timing a few steps of each distinct workload on random inputs."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from tqdm import tqdm

from fastda import encoders
from fastda.config.fields import Role, get_setting_names
from fastda.config.recipes import split_settings
from fastda.config.schema import Config, flatten_settings
from fastda.engine.device import configure_device
from fastda.engine.distributed import SINGLE_PROCESS
from fastda.methods import DirtT, Method, SourceOnly
from fastda.models.architecture import build_architecture
from fastda.pipelines.datasets.base import DomainDataset
from fastda.pipelines.task import Task
from fastda.sweep.runs import RunIndex
from fastda.sweep.spec import Cell, Values
from fastda.training.engine_factory import EngineFactory
from fastda.training.initialization import should_train_baseline
from fastda.training.preparation import resolve_settings
from fastda.training.request import create_training_request
from fastda.training.time_budget import measure_step_seconds

MIN_TIMING_SECONDS = 0.1  # per phase of each distinct workload


class Workload(NamedTuple):
    """The method, settings and class count that determine a run's training time."""

    method: type[Method]
    config: Config
    settings: Any
    class_count: int
    with_baseline: bool = False

    @classmethod
    def from_cell(cls, runs: RunIndex, cell: Cell, point: Values) -> "Workload":
        """Resolve the workload at `point`. A refinement assumes its parent's first grid point."""
        explicit = cell.settings | point
        if cell.refines:
            parent = cls.from_cell(runs, cell.refines, cell.refines.points[0])
            parent_values = flatten_settings(parent.config, parent.settings)
            inherited = {*get_setting_names(Config), *DirtT.get_inherited_settings(parent.method), "hypotheses"}
            values = {name: value for name, value in parent_values.items() if name in inherited}
            values |= {"method": "dirt_t", "steps": max(parent_values["steps"] // 2, 1)} | explicit
            return cls(DirtT, *split_settings(values, DirtT), parent.class_count)
        request = create_training_request(explicit, None, None)
        task = runs.open_data(explicit).task
        config, method_settings = resolve_settings(request, task)
        if config.encoder:
            config = dataclasses.replace(config, vector_size=_get_vector_size(config.encoder, config.spatial_size))
        return cls(request.method, config, method_settings, len(task.classes), should_train_baseline(request, config))

    @property
    def timing_key(self) -> tuple[Any, ...]:
        """Equal for workloads with equal step times. A loss weight contributes only whether it is zero."""
        values = flatten_settings(self.config, self.settings)
        ignored = {"seed", "steps", "eval_every", "checkpoint_every", *get_setting_names(Config, Role.DATA)}
        exact_names = {"source_phase", *get_setting_names(Config, Role.MODEL)}
        key_values = {k: bool(v) if isinstance(v, float) and k not in exact_names else v for k, v in values.items()}
        return self.class_count, *(item for item in key_values.items() if item[0] not in ignored)


def format_estimate(workloads: Sequence[Workload], device: torch.device, cpus: int) -> str:
    """Return a sentence with the estimated sequential training time. On a CPU, each run uses `cpus` cores."""
    baselines = [
        Workload(SourceOnly, dataclasses.replace(config, method="source_only"), Method.Settings(), class_count)
        for _, config, _, class_count, with_baseline in workloads
        if with_baseline
    ]
    workloads, thread_count = [*workloads, *baselines], torch.get_num_threads()
    distinct = {workload.timing_key: workload for workload in workloads}
    torch.set_num_threads(cpus if device.type == "cpu" else thread_count)
    try:
        with configure_device(device):
            progress_bar = tqdm(distinct.items(), "timing", leave=False, disable=None)
            step_seconds = {key: _measure_workload(workload, device) for key, workload in progress_bar}
    finally:
        torch.set_num_threads(thread_count)
    minutes = sum(step_seconds[workload.timing_key] * workload.config.steps for workload in workloads) / 60
    amount, unit = (minutes / 60, "hours") if minutes > 120 else (max(minutes, 0.1), "minutes")
    hardware = "this machine's GPU" if device.type == "cuda" else f"{cpus} of this machine's cores"
    amount = round(amount, 1 - math.floor(math.log10(amount)))  # two significant digits
    return f"Estimate: {amount:,g} {unit} of training, one run at a time on {hardware}, plus loading and evaluation."


def _measure_workload(workload: Workload, device: torch.device) -> float:
    """Return the mean seconds per step over all phases. On a CPU, a smaller batch is timed and extrapolated."""
    batch_size = workload.config.batch_size
    if device.type == "cpu" and not workload.config.vector_size:
        pixel_count = math.prod(workload.config.spatial_size)
        batch_size = min(batch_size, 2 if pixel_count > 128**2 else max(16, 8192 // pixel_count))
    config = dataclasses.replace(workload.config, batch_size=batch_size, augment=False, loader="resident", steps=10**9)
    architecture = build_architecture(config, workload.class_count, pretrained=False)
    task = _create_random_task(architecture.preprocess.shape, workload.class_count)
    factory = EngineFactory(task, architecture, device, SINGLE_PROCESS)
    mean_seconds = progress = 0.0
    with factory.open_engine(workload.method, workload.settings) as engine:
        for phase in engine.method.phases():
            engine.step_count = round(progress * config.steps)
            mean_seconds += phase.share * measure_step_seconds(engine, MIN_TIMING_SECONDS)
            progress += phase.share
    return mean_seconds * workload.config.batch_size / batch_size


def _create_random_task(shape: tuple[int, ...], class_count: int) -> Task:
    generator, names, count = np.random.default_rng(0), tuple(map(str, range(class_count))), 32
    if len(shape) == 1:
        inputs: np.ndarray = generator.standard_normal((count, *shape), np.float32)
    else:
        inputs = generator.integers(256, size=(count, *shape[1:], shape[0]), dtype=np.uint8)
    source = DomainDataset("source", inputs, np.arange(count) % class_count, names)
    return Task(source, DomainDataset("target", inputs), None, names)


@functools.cache
def _get_vector_size(encoder: str, spatial_size: tuple[int, int]) -> int:
    return encoders.create_encoder(encoder, spatial_size).size
