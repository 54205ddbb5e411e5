"""`RunRequest`: the validated arguments of a new, resumed or refinement run. No dataset is opened here."""

import json
import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn
from torch.utils.data import Dataset

from fastda import methods
from fastda.config.fields import Role, get_fields, get_setting_names, normalize_names
from fastda.config.io import DERIVED_FROM_KEY, DERIVED_KEY, read_toml
from fastda.config.recipes import get_declaring_classes, validate_settings
from fastda.config.schema import PYTHON_OBJECT, Config
from fastda.encoders.model import parse_member_names
from fastda.errors import UserError
from fastda.methods import Method
from fastda.models.architecture import check_model
from fastda.pipelines.tables.detection import is_pair, is_table_object
from fastda.storage import checkpoint
from fastda.storage.checkpoint import Annotations, Checkpoint, count_hypotheses, read_checkpoint
from fastda.storage.lock import FileVersion, get_file_version
from fastda.storage.paths import expand_path

DATASET_ROLES = ("source", "target", "target_test")
_DATASET_SETTINGS = (*DATASET_ROLES, "labelled_target")
# A refinement resolves these again, because they depend on the run's length or on the machine.
_NOT_INHERITED = {"eval_every", "checkpoint_every", "select", "device", "minutes"}
StrPath = str | os.PathLike[str]
Settings = dict[str, Any]


@dataclass
class RunRequest:
    """The validated arguments of a run.

    Attributes:
        method: The method to train.
        explicit_settings: The settings that the user specified.
        inherited_settings: The settings taken from a stored run. Recipes supply those that are in neither dict.
        objects: The Datasets, modules and method class that were passed in Python, by setting name.
        output_directory: The run directory, or None for the default.
        resume_checkpoint: The checkpoint to resume from.
        parent_checkpoint: The checkpoint of the run to refine.
        checkpoint_directory: The run directory that either checkpoint was read from.
        checkpoint_version: The file version of `resume_checkpoint`, which is read before the directory is locked.
        labels_path: The annotation file of a refinement.
        sample_seed: The seed with which `fastda sample` drew its rows.
        annotations: The result of `read_annotations`, once the run executes.
    """

    method: type[Method]
    explicit_settings: Settings
    inherited_settings: Settings = field(default_factory=dict)
    objects: dict[str, Any] = field(default_factory=dict)
    output_directory: Path | None = None
    resume_checkpoint: Checkpoint | None = None
    parent_checkpoint: Checkpoint | None = None
    checkpoint_directory: Path | None = None
    checkpoint_version: FileVersion | None = None
    labels_path: Path | None = None
    sample_seed: int = 0
    annotations: Annotations | None = None

    @property
    def settings(self) -> Settings:
        """The inherited settings, overridden by the explicit ones."""
        return self.inherited_settings | self.explicit_settings

    @property
    def checkpoint(self) -> Checkpoint | None:
        """The checkpoint that the run starts from, or None if it trains from scratch."""
        return self.resume_checkpoint or self.parent_checkpoint

    @property
    def has_new_labels(self) -> bool:
        """Whether this is a refinement with target labels of its own."""
        return bool(self.parent_checkpoint and (self.labels_path or "labelled_target" in self.explicit_settings))

    def get_data_root(self) -> str:
        return os.path.abspath(os.path.expanduser(self.settings.get("data_root", Config.data_root)))

    def get_dataset_argument(self, role: str) -> Any:
        """Return the name, path or Dataset of the setting `role`, or None if it is not set."""
        value = self.settings.get(role)
        if PYTHON_OBJECT in (value if isinstance(value, tuple) else [value]) and role not in self.objects:
            role = role.replace("further_sources", "source")
            raise UserError(f"the run's {role} was a Dataset; pass it again as {role}=..., in Python")
        return self.objects.get(role, value)


def get_run_setting_names(method: type[Method], *roles: Role) -> set[str]:
    """Return the names of the settings in `Config` and `method.Settings` that have one of `roles`."""
    return {*get_setting_names(Config, *roles), *get_setting_names(method.Settings, *roles)}


def create_training_request(arguments: Settings, config_path: StrPath | None, out: StrPath | None) -> RunRequest:
    """Validate the arguments of a run that trains from scratch.

    Args:
        arguments: Settings by name. None values are ignored.
        config_path: A TOML file of settings, which `arguments` override.
        out: The run directory, or None for the default.
    """
    arguments, objects = split_objects(arguments)
    file_settings, derived, derived_from = _read_config(expand_path(config_path)) if config_path else ({}, {}, {})
    if "source" in arguments:
        file_settings.pop("further_sources", None)
    if "steps" in arguments or "minutes" in arguments:  # either argument overrides both settings in the file
        file_settings = {name: value for name, value in file_settings.items() if name not in ("steps", "minutes")}
    values = {"method": "coda_bn"} | file_settings | arguments
    _check_run_length(values)
    method = _resolve_method(values, objects)
    if "method" in file_settings and _normalise_name(file_settings["method"]) != _normalise_name(values["method"]):
        transferable = _get_transferable_names(file_settings, method)
        values = {name: value for name, value in values.items() if name in arguments or name in transferable}
    if not method.uses_source:
        raise UserError(f"method={values['method']} refines a trained run: use `fastda refine RUN`")
    if ("source" in values) != ("target" in values):
        missing = "target" if "source" in values else "source"
        raise UserError(f"--{missing} is missing; pass both --source and --target, or neither for the demonstration")
    values = validate_settings({"source": "digits", "target": "digits_photo"} | values, method, values["method"])
    if values.get("model", PYTHON_OBJECT) != PYTHON_OBJECT:
        check_model(values["model"])
    if "encoder" in values:
        parse_member_names(values["encoder"])
    changed = {key for key in values | derived_from if json.dumps(values.get(key)) != json.dumps(derived_from.get(key))}
    if changed - get_run_setting_names(method, Role.EXECUTION) - {"seed", "data_root"}:
        derived = {name: value for name, value in derived.items() if name == "data_root"}
    derived = validate_settings(derived, method, values["method"])
    return RunRequest(method, values, derived, objects, expand_path(out) if out else None)


def create_resume_request(run: StrPath, arguments: Settings) -> RunRequest:
    """Validate `arguments` for resuming the run directory `run`. Settings that affect the weights must not change."""
    arguments, objects = split_objects(arguments)
    if "minutes" in arguments:
        raise UserError(f"cannot resume with minutes={arguments['minutes']}; pass a larger --steps to extend the run")
    directory = expand_path(run)
    version, saved = get_file_version(directory / checkpoint.CHECKPOINT_FILE), read_checkpoint(directory)
    stored, step = saved["config"], saved["training"]["step"]
    method = _resolve_method({"method": stored["method"]} | arguments, objects)
    arguments = validate_settings(arguments, method, stored["method"])
    if undeclared := stored.keys() - get_declaring_classes(method).keys():
        raise UserError(f"{run} has the setting {undeclared.pop()}, which {method.__name__} does not declare")
    for name in arguments.keys() & get_run_setting_names(method, Role.RESULT, Role.MODEL) - {"steps", "fall_back"}:
        if arguments[name] != (value := stored.get(name, getattr(Config, name, None))):
            raise UserError(f"cannot resume with {name}={arguments[name]!r}: the checkpoint has {name}={value!r}")
    if arguments.get("steps", stored["steps"]) < step:
        raise UserError(f"cannot resume with steps={arguments['steps']}: {run} is already at step {step}")
    explicit = {name: stored[name] for name in saved["asked"] if name != "minutes" or "steps" not in arguments}
    return RunRequest(method, explicit | arguments, stored, objects, directory, saved, None, directory, version)


def create_refinement_request(
    run: StrPath, arguments: Settings, out: StrPath | None, labels: StrPath | None = None, sample_seed: int = 0
) -> RunRequest:
    """Validate `arguments` for refining the run directory `run` with DIRT-T, into the run directory `out`.

    `labels` is an annotation file, which `fastda sample` drew with `sample_seed`.
    """
    arguments, objects = split_objects(arguments)
    labels_path = None if labels is None else expand_path(labels)
    if labels_path and "labelled_target" in arguments:
        raise UserError("pass either --labels or --labelled-target; refine twice to use both")
    if labels_path and (not labels_path.exists() or labels_path.is_dir()):
        raise UserError(f"--labels {labels_path} is not a file; create it with `fastda sample`, then add labels")
    parent = read_checkpoint(directory := expand_path(run))
    checkpoint.check_trained(parent, run)
    stored, method = parent["config"], methods.DirtT
    arguments = validate_settings(arguments, method, "dirt_t")
    _check_run_length(arguments)
    parent_method = methods.METHODS.get(stored["method"])
    transferable = _get_transferable_names(stored, method) | method.get_inherited_settings(parent_method)
    excluded = _NOT_INHERITED | (stored.keys() - transferable)
    excluded |= {"target_test", "labelled_target"} if "target" in arguments else set()
    excluded |= {"labelled_target"} if labels_path else set()
    # A setting that the checkpoint lacks takes the field's default, as it did in that run, and not the recipe's value.
    defaults = {name: getattr(Config, name) for name in get_setting_names(Config, Role.RESULT, Role.MODEL)}
    inherited = {name: value for name, value in (defaults | stored).items() if name not in excluded}
    # Halving in every round of labels would leave too few steps to fit the soft targets.
    step_count = stored["steps"] if labels_path and parent_method is method else max(stored["steps"] // 2, 1)
    inherited |= {"method": "dirt_t", "steps": step_count, "hypotheses": count_hypotheses(parent)}
    if "minutes" in arguments:
        del inherited["steps"]
    has_teacher = parent["groundwork"]["source_network"] and (
        "target" in arguments or stored["method"] == "source_only"
    )
    if labels_path or "labelled_target" in arguments or has_teacher:
        inherited["lambda_y"] = 1.0
    for name in sorted(arguments.keys() & get_run_setting_names(method, Role.MODEL)):
        if (value := arguments.pop(name)) not in (inherited[name], stored.get(name)):
            raise UserError(f"{name} cannot change in a refinement: got {value!r}, the run has {inherited[name]!r}")
    request = RunRequest(
        method, arguments, inherited, objects, expand_path(out) if out else None, None, parent, directory
    )
    return replace(request, labels_path=labels_path, sample_seed=sample_seed)


def split_objects(arguments: Settings) -> tuple[Settings, dict[str, Any]]:
    """Return the serialisable form of `arguments`, and the Python objects that it replaces with placeholders."""
    values = _split_sources(normalize_names(arguments))
    names = (*_DATASET_SETTINGS, "model", "method")
    objects = {name: values[name] for name in names if not isinstance(values.get(name, ""), str | os.PathLike)}
    placeholders: Settings = dict.fromkeys(objects, PYTHON_OBJECT)
    placeholders |= {name: _serialise_dataset(values[name]) for name in _DATASET_SETTINGS if name in values}
    if isinstance(sources := values.get("further_sources"), list | tuple):
        placeholders["further_sources"] = tuple(map(_serialise_dataset, sources))
        objects |= {"further_sources": sources} if PYTHON_OBJECT in placeholders["further_sources"] else {}
    if "method" in objects:
        if not (isinstance(method := objects["method"], type) and issubclass(method, Method)):
            raise UserError(f"method must be a name or a subclass of fastda.methods.Method, not {method!r}")
        placeholders["method"] = method.__name__
    if isinstance(model := objects.get("model"), nn.Module):
        raise UserError(f"model must be a pair of modules (features, head), not a single {type(model).__name__}")
    return values | placeholders, objects


def _serialise_dataset(data: object) -> str:
    """Return the stored form of a dataset argument. A Path gets a "./" prefix, so it never matches a dataset name."""
    if isinstance(data, os.PathLike):
        return os.path.join(".", os.path.expanduser(data))
    return data if isinstance(data, str) else PYTHON_OBJECT


def _split_sources(values: Settings) -> Settings:
    """Split a list in `source` into `source` and `further_sources`. A list of samples is left as one Dataset."""
    sources = values.get("source")
    if not isinstance(sources, list | tuple) or is_pair(sources) or not all(map(_is_dataset, sources)):
        return values
    additional = {"further_sources": sources[1:]} if sources[1:] else {}
    return values | {"source": sources[0]} | additional if sources else values


def _is_dataset(data: Any) -> bool:
    """Return whether the list item `data` is a dataset, as opposed to a sample such as (image, label)."""
    if is_pair(data):
        return is_table_object(data[0]) or np.shape(data[1]) == data[0].shape[:1] != (1,)
    return isinstance(data, str | os.PathLike | Dataset) or is_table_object(data)


def _check_run_length(values: Settings) -> None:
    if "steps" in values and "minutes" in values:
        raise UserError(f"pass either --steps or --minutes; got steps={values['steps']}, minutes={values['minutes']}")


def _read_config(path: Path) -> tuple[Settings, Settings, Settings]:
    """Return the file's explicit settings, its unedited resolved defaults, and the settings they were resolved from."""
    values = _split_sources(normalize_names(read_toml(path)))
    try:
        derived, derived_from = (dict(json.loads(values.pop(key, "{}"))) for key in (DERIVED_KEY, DERIVED_FROM_KEY))
    except (TypeError, ValueError):
        raise UserError(f"{path}: {DERIVED_KEY} or {DERIVED_FROM_KEY} is not a JSON object; delete both keys") from None
    derived = {name: value for name, value in derived.items() if name in values and values[name] == value}
    return {name: value for name, value in values.items() if name not in derived}, derived, derived_from


def _get_transferable_names(values: Settings, method: type[Method]) -> set[str]:
    """Return the keys of another method's `values` that apply to `method`: both must share the field's declaration."""
    stored_method = methods.METHODS.get(_normalise_name(values["method"]))
    if stored_method is None:  # a user-defined method
        return values.keys() & get_setting_names(Config)
    fields, stored_fields = get_fields(method.Settings), get_fields(stored_method.Settings)
    return {name for name in values if name not in stored_fields or stored_fields[name] is fields.get(name)}


def _resolve_method(values: Settings, objects: dict[str, Any]) -> type[Method]:
    """Return the method class. The name of a built-in method is normalised in `values`, in place."""
    if "method" in objects:
        return objects["method"]
    values["method"] = _normalise_name(values["method"])
    return methods.get_method_class(values["method"])


def _normalise_name(name: object) -> str:
    return str(name).lower().replace("-", "_")
