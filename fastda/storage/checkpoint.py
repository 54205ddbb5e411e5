"""The checkpoint format, and reading and writing it. docs/runs.md describes the format.

The keys of the TypedDicts are stored on disk: changing one requires a new `FORMAT_VERSION` and a migration.
"""

import os
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any, NotRequired, TypedDict, cast

import torch
from torch import Tensor

from fastda.errors import UserError
from fastda.pipelines.datasets.identity import SampleIdentities
from fastda.pipelines.spec import Fingerprint
from fastda.pipelines.tables.schema import TableSchema
from fastda.storage.migrations import migrate_checkpoint

FORMAT_VERSION = 3
CHECKPOINT_FILE = "checkpoint.pt"
StateDict = dict[str, Tensor]


class TrainingState(TypedDict):
    """The engine state that resuming requires."""

    step: int
    horizon: int  # the schedule length, in steps
    weights: StateDict  # the method's state_dict
    average: StateDict  # the EMA weights
    moments: dict[str, StateDict]  # the optimiser state, by moment name
    counters: StateDict


class Calibration(TypedDict):
    logit_scale: float  # the inverse temperature of the predictor on the target
    distillation_gap: float  # the teacher's expected accuracy minus the predictor's, as a fraction


class Predictor(TypedDict):
    """The model that inference uses."""

    step: int
    score: float | None  # the value of the `select` metric, or None for `select="last"`
    weights: StateDict  # the EMA weights of the first hypothesis, or the source-only weights after a fallback
    set_aside: NotRequired[StateDict]  # the adapted weights, after a fallback
    calibration: NotRequired[Calibration]  # of `weights`, in a finished run with a teacher or a source-only model


class Annotations(TypedDict):
    """The labelled rows of `refine --labels`. They index the target as `fastda sample` opens it."""

    population: Fingerprint  # of that dataset
    rows: Tensor  # [n], in the sampling order, then those in `initial_rows`
    labels: Tensor  # [n], or -1 for no class
    sample_size: int  # the number of leading `rows` that are a random sample
    skipped_count: int  # the unlabelled rows of that sample
    initial_weights: StateDict  # the predictor of the last run that did not train on annotations
    initial_rows: Tensor  # the rows whose labels trained that run, as its `labelled_target`


class InitializationArtifacts(TypedDict):
    """The results of the phases before the first training step. A phase that did not run has an empty dict."""

    baseline: StateDict  # the weights of the source-only model
    source_summary: StateDict  # the fields of `SourceStatistics`, for a teacher without the source
    source_network: StateDict  # on pixels, the weights of the network whose features "source_summary" describes
    source_standardiser: StateDict  # on pixels, the `FeatureStandardiser` of those features
    known_classes: StateDict  # the class prototypes and threshold for open-set rejection
    guess: StateDict  # the soft targets: see `compute_soft_targets`
    teacher: list[Any]  # a `HypothesisReport` per hypothesis
    class_embeddings: StateDict  # the class names' text embeddings, by the index of their encoder


class Checkpoint(TypedDict):
    """The contents of checkpoint.pt."""

    format: int
    config: dict[str, Any]
    asked: list[str]  # the names of the explicit settings
    classes: list[str]
    numbers: list[str]  # the class ids in the source's manifest, if the class names are directory names
    preprocess: dict[str, Any]
    encoder: str | None  # the digest of the frozen encoder's weights, which are stored in a separate file
    table: TableSchema | None  # the mapping from columns to vectors, if the source was a table
    front: StateDict  # the feature standardiser of a model on vectors
    data: dict[str, Fingerprint]  # of each training dataset, by role
    trained_samples: SampleIdentities | None  # the target samples whose labels trained this run or an ancestor
    annotations: Annotations | None
    groundwork: InitializationArtifacts
    # The source-only engine until "groundwork" is complete, then None. Meanwhile "training" has the initial weights.
    baseline_training: TrainingState | None
    training: TrainingState
    predictor: Predictor


def read_checkpoint(run: str | Path) -> Checkpoint:
    """Read the checkpoint of the run directory `run`, verify its CRCs and migrate it. No pickled code is executed."""
    path = Path(run) / CHECKPOINT_FILE
    if not path.is_file():
        raise UserError(f"{run} is not a run directory: it has no {CHECKPOINT_FILE}")
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.testzip():  # torch.load does not verify the CRCs
                raise ValueError("CRC mismatch")
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
        version = int(checkpoint["format"])
    except Exception as error:  # the unpickler raises many exception types
        raise UserError(f"{path} is corrupt, or is not a fastda checkpoint ({type(error).__name__})") from error
    if version > FORMAT_VERSION:
        raise UserError(f"{path} has format {version}, but this version reads up to {FORMAT_VERSION}; upgrade fastda")
    return cast(Checkpoint, migrate_checkpoint(checkpoint))


def write_checkpoint(checkpoint: Checkpoint, file: IO[bytes]) -> None:
    """Serialise `checkpoint` to `file`. A failed write raises OSError."""
    try:
        torch.save(checkpoint, file)
    except RuntimeError as error:  # PyTorch wraps I/O errors, such as a full disk, in RuntimeError
        raise error.__context__ if isinstance(error.__context__, OSError) else OSError(str(error)) from None


def check_trained(checkpoint: Checkpoint, run: str | os.PathLike[str]) -> None:
    """Raise UserError if the predictor of `checkpoint`, from the run directory `run`, has had no update."""
    if checkpoint["predictor"]["step"] == 0 or not checkpoint["training"]["counters"]["commits"]:
        path = os.fspath(run)
        raise UserError(f"{path} has not trained yet: no update was applied; use `fastda train --resume {path}` first")


def get_adapted_predictor(predictor: Predictor) -> Predictor:
    """Return `predictor` with the adapted weights, undoing any fallback to the source-only model."""
    weights = predictor.get("set_aside", predictor["weights"])
    return Predictor(step=predictor["step"], score=predictor["score"], weights=weights)


def uses_final_weights(checkpoint: Checkpoint) -> bool:
    """Return whether the predictor is the adapted model of the last training step."""
    predictor = checkpoint["predictor"]
    return predictor["step"] == checkpoint["training"]["step"] and "set_aside" not in predictor


def count_hypotheses(checkpoint: Checkpoint) -> int:
    """Return the number of hypotheses that a refinement starts from: 1 unless the predictor has the final weights."""
    indices = {name.split(".")[2] for name in checkpoint["training"]["weights"] if name.startswith("network.members.")}
    return len(indices) if uses_final_weights(checkpoint) else 1


def copy_to_cpu(tensors: Mapping[str, Tensor]) -> StateDict:
    """Return contiguous CPU copies of `tensors`. Names that alias one tensor share one copy."""
    copies = {
        key: tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True).contiguous()
        for key, tensor in {id(tensor): tensor for tensor in tensors.values()}.items()
    }
    return {name: copies[id(tensor)] for name, tensor in tensors.items()}


@torch.no_grad()
def copy_tensors(destination: Mapping[str, Tensor], saved: Mapping[str, Tensor]) -> None:
    """Copy `saved` into `destination` in place. Raise UserError, before any copy, if names or shapes differ."""
    for name in sorted(destination.keys() | saved.keys()):
        if name not in destination or name not in saved or destination[name].shape != saved[name].shape:
            raise UserError(f"the model does not match the checkpoint: {name} is missing from one or differs in shape")
    for name, tensor in destination.items():
        tensor.copy_(saved[name])
