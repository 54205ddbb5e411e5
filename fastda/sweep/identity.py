"""A run's identity: its result-affecting settings and the content of its datasets."""

import dataclasses
import functools
import hashlib
import json
import os
from typing import Any, NamedTuple

from fastda.config.fields import Role, get_setting_names
from fastda.config.schema import Config, flatten_settings
from fastda.errors import UserError
from fastda.methods import Method
from fastda.models import clip
from fastda.pipelines.datasets import base
from fastda.pipelines.datasets.named import needs_download
from fastda.pipelines.spec import Fingerprint, compute_fingerprints
from fastda.pipelines.task import Task
from fastda.sweep.spec import Values, get_dataset_names
from fastda.training.preparation import open_datasets, resolve_settings
from fastda.training.request import create_training_request, get_run_setting_names


class OpenedData(NamedTuple):
    task: Task
    fingerprints: dict[str, Fingerprint]
    settings: Values  # the DATA settings, with absolute paths
    digest: str  # of the content, including the evaluation labels
    id_digest: str  # `digest` with the source's class ids as the classes, as format 2 had for a target with only ids


def get_data_settings(values: Values) -> Values:
    return {name: values[name] for name in get_setting_names(Config, Role.DATA) if values.get(name) is not None}


def open_data(values: Values, download: bool = True) -> OpenedData:
    """Open and hash the datasets that `values` names. Without `download`, missing data is a UserError."""
    for name in () if download else get_dataset_names(values):
        if needs_download(name, values["data_root"]):
            raise UserError(f"{name} has not been downloaded")
    request = create_training_request(values, None, None)
    task, evaluation_digests = open_datasets(request), []
    for dataset in (task.target, task.test):
        labels = None if dataset is None or dataset.labels is None else base.hash_array(dataset.labels)
        evaluation_digests.append([labels, None if dataset in (None, task.target) else dataset.hash_content()])
    data = get_data_settings(dataclasses.asdict(resolve_settings(request, task)[0]))
    stored = compute_fingerprints(task, True)
    digests = (hash_json([stored, evaluation_digests, classes]) for classes in (task.classes, task.source.class_ids))
    return OpenedData(task, stored, data, *digests)


def trains_baseline(method: type[Method]) -> bool:
    """Return whether the `baseline` setting has an effect on `method`."""
    return method.uses_source and method.uses_target


def get_identity_settings(values: Values, method: type[Method]) -> Values:
    """Return the entries of `values` that affect the result of `method`.

    Values equal to the field's default are omitted, so that adding a setting does not rename stored runs.
    """
    names = get_run_setting_names(method, Role.RESULT, Role.MODEL) | {"method"}
    if not trains_baseline(method):
        names -= {"baseline", "lambda_b"}
    if values.get("select", Config.select) != "last":
        names.add("eval_every")  # determines the candidate checkpoints
    defaults = flatten_settings(Config(), method.Settings())
    return {name: values[name] for name in sorted(names & values.keys()) if values[name] != defaults.get(name)}


def hash_file_settings(values: Values) -> Values:
    """Replace each file path in `values`, such as `weights`, with the hash of the file's content."""
    if encoder := values.get("encoder"):
        values = values | {"encoder": "+".join(map(_hash_member_files, encoder.split("+")))}
    return {name: _hash_paths(value) if isinstance(value, str) else value for name, value in values.items()}


def hash_json(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def _hash_member_files(name: str) -> str:
    """Return the name of an encoder's member, or the hashes of its files if it is a local directory."""
    if not clip.is_directory_name(name):
        return name
    paths = (clip.get_directory(name) / filename for filename in (clip.CONFIG_FILENAME, *clip.WEIGHTS_FILENAMES))
    return ",".join(_hash_file(str(path), path.stat().st_ctime_ns) for path in paths if path.is_file())


def _hash_paths(text: str) -> str:
    paths = [text] if os.path.isfile(text) else text.split("+")  # concatenated encoders join their weights with "+"
    if not all(os.sep in path and os.path.isfile(path) for path in paths):
        return text
    return "+".join(_hash_file(path, os.stat(path).st_ctime_ns) for path in paths)


@functools.cache
def _hash_file(path: str, _change_time: int) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
