"""Reads the identities of the target samples that trained a stored run with their labels."""

import logging
from typing import Any, TypedDict

from fastda.config.schema import PYTHON_OBJECT
from fastda.errors import UserError
from fastda.pipelines.datasets.identity import SampleIdentities, add_identities
from fastda.pipelines.task import open_labelled

log = logging.getLogger("fastda")


class Provenance(TypedDict):
    """The keys of a `Checkpoint` that identify those samples."""

    config: dict[str, Any]
    classes: list[str]
    numbers: list[str]
    trained_samples: SampleIdentities | None


def read_trained_samples(checkpoint: Provenance, data_root: str | None = None) -> SampleIdentities | None:
    """Return the identities, or None if no target label trained. `data_root` defaults to that of the run.

    Format 2 stored only the path of `labelled_target`, so that dataset is opened.
    """
    config = checkpoint["config"]
    if checkpoint["trained_samples"] or not (data := config.get("labelled_target")):
        return checkpoint["trained_samples"]
    try:
        if data == PYTHON_OBJECT:
            raise UserError("it was a Dataset")
        root = data_root or config["data_root"]
        return add_identities(
            None, open_labelled(data, root, checkpoint["classes"], True, checkpoint["numbers"], "train")
        )
    except UserError as error:
        log.warning("cannot exclude labelled_target=%s from evaluation, which may inflate accuracy: %s", data, error)
        return None
