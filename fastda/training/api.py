"""`train` and `refine`: execute a `RunRequest` and write its run directory."""

import dataclasses
import os
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple, cast

from fastda.config.schema import PYTHON_OBJECT, Config, flatten_settings
from fastda.encoders import run_encoder
from fastda.engine.device import choose_device, configure_device
from fastda.engine.distributed import join_process_group
from fastda.engine.optimizers import check_optimizer
from fastda.engine.step import Engine
from fastda.errors import UserError
from fastda.methods import Method
from fastda.models.foreign import UserModel
from fastda.pipelines.datasets import location
from fastda.pipelines.task import Data
from fastda.storage.atomic_write import check_writable
from fastda.storage.checkpoint import (
    CHECKPOINT_FILE,
    FORMAT_VERSION,
    Checkpoint,
    InitializationArtifacts,
    copy_to_cpu,
    get_adapted_predictor,
)
from fastda.storage.lock import get_file_version
from fastda.storage.paths import expand_path
from fastda.storage.run_directory import ENCODER_FILE, RunDirectory, check_unused, create_unique_directory, read_summary
from fastda.training import console, engine_state
from fastda.training.annotations import read_annotations
from fastda.training.assessment import assess_model
from fastda.training.baseline import train_baseline
from fastda.training.engine_factory import TargetLabels
from fastda.training.evaluation import Evaluator
from fastda.training.image_teaching import add_image_statistics
from fastda.training.initialization import (
    complete_artifacts,
    create_initial_artifacts,
    is_teacher_missing,
    should_train_baseline,
)
from fastda.training.preparation import PreparedRun, open_datasets, prepare_run, resolve_settings
from fastda.training.request import (
    RunRequest,
    StrPath,
    create_refinement_request,
    create_resume_request,
    create_training_request,
)
from fastda.training.summary import RunSummary, check_degradation, summarise_run
from fastda.training.time_budget import apply_time_budget, create_duration_warning
from fastda.training.trainer import Callback, Trainer

_DEFAULT_PARENT_DIRECTORY = Path("runs")


class Result(NamedTuple):
    """A finished run. It can be passed wherever the path of a run directory is expected.

    Attributes:
        path: The run directory.
        summary: The contents of summary.json.
    """

    path: Path
    summary: RunSummary

    def __fspath__(self) -> str:
        return os.fspath(self.path)


def train(
    method: str | type[Method] | None = None,
    *,
    source: Data | Sequence[Data] | None = None,
    target: Data | None = None,
    encoder: str | None = None,
    model: str | UserModel | None = None,
    amp: bool | None = None,
    steps: int | None = None,
    minutes: float | None = None,
    seed: int | None = None,
    config: StrPath | None = None,
    out: StrPath | None = None,
    resume: StrPath | None = None,
    callback: Callback | None = None,
    quiet: bool = False,
    **settings: Any,
) -> Result:
    """Train a classifier for the target domain, as `fastda train` does. An argument that is None takes its default.

    Args:
        method: A name from `fastda.methods.METHODS`, or a subclass of `Method`. The default is "coda_bn".
        source: The labelled dataset: a name, a path, a Dataset, a DataFrame or (X, y), or a list of those.
        target: The dataset to adapt to. Its labels, if any, are used only for evaluation.
        encoder: Frozen timm or open_clip networks, joined by "+". User photos default to DINOv2-S and CLIP.
        model: The network to train: "small", "large", "mlp", a timm name, or a pair of modules (features, head).
        amp: Train in mixed precision.
        steps: The number of training steps.
        minutes: A time budget, from which the number of steps is derived. Mutually exclusive with `steps`.
        seed: The seed of all random number generation.
        config: A TOML file of settings, which the other arguments override.
        out: The run directory to create.
        resume: A run directory to resume.
        callback: Called with each record of metrics.jsonl.
        quiet: Print only warnings.
        **settings: Any other setting of docs/configuration.md.

    Returns:
        The run directory and the run's summary.

    Raises:
        UserError: An argument or a dataset is invalid, or training diverged.
    """
    arguments: dict[str, Any] = {"method": method, "source": source, "target": target, "encoder": encoder}
    arguments |= {"model": model, "amp": amp, "steps": steps, "minutes": minutes, "seed": seed} | settings
    if resume is None:
        return _execute_request(create_training_request(arguments, config, out), callback, quiet)
    resume = expand_path(resume)
    if config or (out and expand_path(out).resolve() != resume.resolve()):
        raise UserError(f"--resume {os.fspath(resume)} uses that run's config and directory; omit --config and --out")
    request, summary = create_resume_request(resume, arguments), read_summary(resume)
    if summary and _is_up_to_date(request):
        if not quiet:
            print(f"{resume} has completed all {request.settings['steps']:,} steps; a larger --steps extends it.")
        return Result(resume, cast(RunSummary, summary))
    return _execute_request(request, callback, quiet)


def refine(
    run: StrPath,
    *,
    target: Data | None = None,
    labels: StrPath | None = None,
    sample_seed: int = 0,
    out: StrPath | None = None,
    callback: Callback | None = None,
    quiet: bool = False,
    **settings: Any,
) -> Result:
    """Refine a trained run with DIRT-T (Shu et al., 2018), in a new run directory. The source is not read.

    Args:
        run: The directory of the trained run, which is not modified.
        target: The dataset to adapt to. The default is the target of `run`.
        labels: A CSV of labelled target samples to train on. If it is the random sample of `fastda sample`, the
            summary's `expected_accuracy` is a cross-fitted 95% interval.
        sample_seed: The seed that `sample` was given.
        out, callback, quiet: As for `train`.
        **settings: Any setting that does not change the architecture. `steps` defaults to half the steps of `run`,
            or to all of them if `run` is a refinement and `labels` is given.

    Returns:
        The new run directory and its summary.
    """
    request = create_refinement_request(run, {"target": target} | settings, out, labels, sample_seed)
    return _execute_request(request, callback, quiet)


def train_in_memory(arguments: dict[str, Any]) -> tuple[Checkpoint, RunSummary]:
    """Train on vectors with the settings `arguments`: in this process alone, silently and without a run directory."""
    request = create_training_request(arguments, None, None)
    start_time, device = time.monotonic(), choose_device(request.settings.get("device", "auto"))
    check_optimizer(request.settings.get("optimizer", ""), device)
    deterministic = request.settings.get("deterministic", False)
    with configure_device(device, deterministic, tune_allocator=False), ExitStack() as stack:
        task = open_datasets(request)
        run = prepare_run(request, task, *resolve_settings(request, task), device)
        del task  # `run` holds the converted datasets
        return _train_prepared_run(apply_time_budget(run, start_time), None, None, True, stack)


def _is_up_to_date(request: RunRequest) -> bool:
    """Return whether resuming would change neither the step count nor the setting `fall_back`."""
    saved = request.resume_checkpoint
    assert saved
    is_same_fallback = request.settings.get("fall_back", False) == saved["config"].get("fall_back", False)
    return is_same_fallback and request.settings["steps"] == saved["training"]["step"]


def _execute_request(request: RunRequest, callback: Callback | None, quiet: bool) -> Result:
    start_time, device = time.monotonic(), choose_device(request.settings.get("device", "auto"))
    check_optimizer(request.settings.get("optimizer", ""), device)
    with (
        configure_device(device, request.settings.get("deterministic", False)),
        join_process_group(device) as distributed,
        ExitStack() as stack,
    ):
        directory, quiet = None, quiet or not distributed.is_main_process
        if distributed.is_main_process and request.resume_checkpoint:
            directory = stack.enter_context(_open_resumed_directory(request))
        elif not request.resume_checkpoint:
            if request.output_directory:
                check_unused(request.output_directory)
            if distributed.is_main_process:
                check_writable(request.output_directory or _DEFAULT_PARENT_DIRECTORY)
        with distributed.local_main_process_first():
            request = dataclasses.replace(request, annotations=read_annotations(request))
            task = open_datasets(request)
            config, method_settings = resolve_settings(request, task)
            if distributed.is_main_process and not directory:  # after the scan: it may be inside a data directory
                directory = stack.enter_context(_create_directory(request.output_directory, config))
            run = prepare_run(request, task, config, method_settings, device, distributed, quiet)
            del task  # `run` holds the converted datasets
        _, summary = _train_prepared_run(apply_time_budget(run, start_time), directory, callback, quiet, stack)
        return Result(*distributed.all_gather((directory.path if directory else Path(), summary))[0])


def _train_prepared_run(
    run: PreparedRun, directory: RunDirectory | None, callback: Callback | None, quiet: bool, stack: ExitStack
) -> tuple[Checkpoint, RunSummary]:
    evaluator, warn_if_slow = Evaluator(run.factory), create_duration_warning(run)
    engine, artifacts = _initialize_engine(run, directory, quiet, stack)
    checkpoint = _create_checkpoint(run, artifacts, engine)
    return _train_and_summarise(run, Trainer(engine, evaluator, checkpoint, directory, callback, quiet, warn_if_slow))


@contextmanager
def _create_directory(path: Path | None, config: Config) -> Iterator[RunDirectory]:
    """Lock a new run's directory. An error before the first step deletes its files, so a retry can reuse `path`."""
    with closing(RunDirectory(path or _create_default_directory(config), is_new=not path)) as directory:
        check_unused(directory.path)  # check again while holding the lock
        try:
            yield directory
        except Exception:
            if not directory.has_trained:
                directory.delete_files()
            raise


@contextmanager
def _open_resumed_directory(request: RunRequest) -> Iterator[RunDirectory]:
    path = request.output_directory
    assert path
    with closing(RunDirectory(path)) as directory:
        if get_file_version(path / CHECKPOINT_FILE) != request.checkpoint_version:
            raise UserError(f"another process saved a checkpoint in {path} while this one started; resume again")
        yield directory


def _initialize_engine(
    run: PreparedRun, directory: RunDirectory | None, quiet: bool, stack: ExitStack
) -> tuple[Engine, InitializationArtifacts]:
    """Execute the remaining phases before the method's first step, and open the method's engine on `stack`."""
    saved, encoder = run.request.resume_checkpoint, run.encoder
    # The encoder precedes the first checkpoint, so that a run with a checkpoint is complete.
    if directory and encoder and not (saved and (directory.path / ENCODER_FILE).exists()):
        run_encoder.store_run_encoder(directory, encoder)
    artifacts = saved["groundwork"] if saved else create_initial_artifacts(run)
    if saved and not saved["baseline_training"]:
        if is_teacher_missing(run, artifacts):
            artifacts = complete_artifacts(run, artifacts, quiet)
        return stack.enter_context(_open_engine(run, artifacts)), artifacts
    if should_train_baseline(run.request, run.factory.config):
        # Store the method's initial weights, because a resumed run does not load pretrained weights.
        with _open_engine(run, artifacts) as engine:
            checkpoint = _create_checkpoint(run, artifacts, engine)
        del engine  # frees its device memory
        checkpoint["baseline_training"] = saved["baseline_training"] if saved else None
        artifacts = artifacts | {"baseline": train_baseline(run.factory, checkpoint, directory, quiet)}
    artifacts = complete_artifacts(run, artifacts, quiet)
    engine = stack.enter_context(_open_engine(run, artifacts))
    if run.request.parent_checkpoint:
        engine_state.restore_network(engine, run.request.parent_checkpoint)
    elif artifacts["baseline"]:
        if artifacts["guess"] and not engine.config.vector_size:  # a short run could not catch up with that model
            engine_state.restore_first_hypothesis(engine, artifacts["baseline"])
        engine.method.take_baseline(artifacts["baseline"], run.factory.sample_target_batch)
    return engine, artifacts


@contextmanager
def _open_engine(run: PreparedRun, artifacts: InitializationArtifacts) -> Iterator[Engine]:
    """Yield the method's engine, with the stored training state if the run is resumed."""
    request, target_labels = run.request, TargetLabels(run.factory.task.labelled_target, artifacts["guess"])
    saved = request.resume_checkpoint["training"] if request.resume_checkpoint else None
    schedule = (saved["horizon"], saved["step"]) if saved else (None, 0)
    with run.factory.open_engine(request.method, run.method_settings, target_labels, *schedule) as engine:
        if saved:
            if request.resume_checkpoint and request.resume_checkpoint["baseline_training"]:
                # That state precedes the teacher, which initialises the class prior.
                saved = saved | {"counters": {k: v for k, v in saved["counters"].items() if k != "class_shares"}}
            engine_state.restore_training_state(engine, saved)
        yield engine


def _create_checkpoint(run: PreparedRun, artifacts: InitializationArtifacts, engine: Engine) -> Checkpoint:
    saved, task = run.request.resume_checkpoint, run.factory.task
    return Checkpoint(
        format=FORMAT_VERSION,
        config=flatten_settings(engine.config, run.method_settings),
        asked=list(run.request.explicit_settings),
        classes=list(task.classes),
        numbers=list(task.source.class_ids or ()),
        preprocess=dataclasses.asdict(run.preprocess),
        encoder=run.encoder.digest if run.encoder else None,
        table=task.table_schema,
        front=copy_to_cpu(run.standardiser.state_dict()) if run.standardiser else {},
        data=run.fingerprints,
        trained_samples=task.trained_samples,
        annotations=run.request.annotations,
        groundwork=artifacts,
        baseline_training=None,
        training=engine_state.capture_training_state(engine),
        predictor=get_adapted_predictor(saved["predictor"]) if saved else engine_state.capture_predictor(engine),
    )


def _train_and_summarise(run: PreparedRun, trainer: Trainer) -> tuple[Checkpoint, RunSummary]:
    engine, directory = trainer.engine, trainer.directory
    trainer.save_checkpoint()
    if directory:
        directory.start_logging(trainer.checkpoint)
        if not trainer.quiet:
            console.print_run_header(run, engine, directory.path)
    try:
        metrics = trainer.fit()
    finally:
        if directory and engine.step_count:
            directory.has_trained = True
    predictor = engine.distributed.all_gather(trainer.checkpoint["predictor"])[0]
    checkpoint = trainer.checkpoint | {"predictor": predictor}
    if degradation := check_degradation(trainer, checkpoint):
        baseline_weights = checkpoint["groundwork"]["baseline"]
        checkpoint["predictor"] = predictor | {"weights": baseline_weights, "set_aside": predictor["weights"]}
    if has_statistics := engine.config.estimate_shares and engine.method.uses_source and not engine.config.vector_size:
        add_image_statistics(checkpoint["groundwork"], run.factory, checkpoint["predictor"]["weights"])
    if assessment := assess_model(run.factory, checkpoint):
        checkpoint["predictor"] = checkpoint["predictor"] | {"calibration": assessment.calibration}
    if directory and (degradation or assessment or has_statistics):
        directory.save_checkpoint(checkpoint)
    summary = summarise_run(trainer, metrics, checkpoint, degradation, assessment)
    if directory:
        directory.save_summary(summary)
        if not trainer.quiet:
            console.print_run_summary(summary, directory.path)
    return checkpoint, summary


def _create_default_directory(config: Config) -> Path:
    """Create runs/METHOD-SOURCE-TARGET, with a numeric suffix if that exists."""
    values = (config.method, config.source, config.target)
    names = ["own" if value == PYTHON_OBJECT else Path(location.split_options(value)[0]).stem for value in values]
    stem = "-".join(re.sub(r"\W+", "_", name)[:40] for name in names)
    return create_unique_directory(_DEFAULT_PARENT_DIRECTORY / stem)
