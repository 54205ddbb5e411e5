"""Resolves a run's settings. Explicit settings override the recipes for its method and data."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from fastda.config.fields import build_settings, get_fields, get_setting_names, validate_setting
from fastda.config.io import read_toml
from fastda.config.model_choice import PIXEL_SETTINGS, needs_encoders
from fastda.config.schema import PYTHON_OBJECT, Config
from fastda.errors import UserError, create_unknown_name_error
from fastda.methods import METHODS, Method
from fastda.models import backbones, mlp
from fastda.models.foreign import UserModel, has_frozen_features
from fastda.models.inputs import PIXEL_MODELS, resolve_input_settings
from fastda.pipelines.datasets.base import SMALL_IMAGE_SIZE
from fastda.pipelines.datasets.named import DATASET_NAMES
from fastda.pipelines.spec import profile_task
from fastda.pipelines.task import Task
from fastda.storage.paths import expand_joined_paths

DEFAULTS_PATH = Path(__file__).with_name("defaults.toml")
VAT_REFERENCE_SIZE = 32  # the image size that a default `vat_radius` refers to, unless `vat_radius_at` is set
# By input type: (epochs, minimum steps, maximum steps).
SCHEDULES = {"small": (100, 2000, 80_000), "photos": (20, 500, 20_000), "vectors": (5, 400, 20_000)}
# Keys that a recipe's `when` may use in addition to setting names.
PREDICATES = (
    "images",
    "has_small_images",
    "benchmark",
    "backbone",
    "layer_norm",
    "frozen",
    "model_given",
    "self_trains",
    "weights_given",
)


def get_declaring_classes(method: type[Method]) -> dict[str, type]:
    """Map each setting name of a run of `method` to the dataclass that declares it."""
    return {name: cls for cls in (Config, method.Settings) for name in get_setting_names(cls)}


def validate_settings(values: Mapping[str, Any], method: type[Method], method_name: str) -> dict[str, Any]:
    """Validate and convert `values` for `method`. `method_name` appears in error messages."""
    declared = get_declaring_classes(method)
    for name in values:
        if name not in declared:
            if declared_by := [key for key, cls in METHODS.items() if name in get_declaring_classes(cls)]:
                raise UserError(f"{method_name} has no setting {name!r}; it belongs to {', '.join(declared_by)}")
            raise create_unknown_name_error("setting", name, declared)
    validated = {name: validate_setting(declared[name], name, value) for name, value in values.items()}
    return validated | ({"weights": expand_joined_paths(validated["weights"])} if "weights" in validated else {})


def split_settings(values: Mapping[str, Any], method: type[Method]) -> tuple[Config, Any]:
    """Build the `Config` and the `method.Settings` from validated `values`."""
    return build_settings(Config, values), build_settings(method.Settings, values)


def apply_recipes(
    explicit: Mapping[str, Any], method: type[Method], task: Task, user_model: UserModel | None = None
) -> tuple[Config, Any]:
    """Resolve the settings that `explicit` omits. No default depends on the device.

    Args:
        explicit: Validated settings, which override the recipes.
        method: The method class.
        task: The opened datasets.
        user_model: The user-defined modules, if any.

    Returns:
        The `Config` and the `method.Settings`.
    """
    sources = (explicit.get("source"), *(explicit.get("further_sources") or ()))
    declared, data_profile = get_declaring_classes(method), profile_task(task)
    input_type: str = data_profile.input_type
    is_benchmark = all(source in DATASET_NAMES for source in sources)
    if input_type == "vectors" and explicit.get("encoder"):
        raise UserError(f"{task.source.name} already contains feature vectors; omit encoder={explicit['encoder']}")
    if input_type != "vectors":
        is_small = input_type == "small"
        # User photos keep their default encoder at any size. Self-training cannot use one.
        if "image_size" in explicit and (is_small or is_benchmark or _uses_self_training(explicit)):
            is_small = explicit["image_size"] <= SMALL_IMAGE_SIZE
        if is_small and not (
            is_benchmark or _uses_self_training(explicit) or explicit.keys() & {"encoder", *PIXEL_SETTINGS}
        ):
            is_small = not needs_encoders(task, data_profile)
        is_small = explicit["model"] in PIXEL_MODELS if "model" in explicit else is_small
        input_type = "small" if is_small else "photos"
    defaults = dataclasses.asdict(Config()) | dataclasses.asdict(method.Settings())
    predicates = {
        "images": input_type,
        "has_small_images": data_profile.has_small_images,
        "model_given": "model" in explicit,
    }
    predicates["benchmark"] = is_benchmark
    predicates["weights_given"] = bool(explicit.get("weights"))
    predicates["frozen"] = user_model is not None and has_frozen_features(user_model)
    recipe: dict[str, Any] = {}
    for entry in load_recipes():
        context = defaults | recipe | dict(explicit) | predicates
        context["images"] = "vectors" if context["encoder"] else input_type  # input of the trainable network
        context["backbone"] = context["model"] not in (*PIXEL_MODELS, mlp.NAME, PYTHON_OBJECT)
        context["self_trains"] = _uses_self_training(context)
        if "layer_norm" in entry["when"]:  # evaluated lazily: it instantiates the backbone
            context["layer_norm"] = context["backbone"] and backbones.has_layer_norm(context["model"])
        conditions = itertools.product(sources, entry["when"].items())  # a recipe must apply to every source
        if all(
            _matches_condition(source if name == "source" else context.get(name), expected)
            for source, (name, expected) in conditions
        ):
            recipe |= entry["set"]
    specified = {name: v for name, v in recipe.items() if name in declared and _is_built_in_setting(name, method)}
    specified |= explicit
    input_type = "vectors" if specified.get("encoder") else input_type
    values = defaults | specified
    if method.uses_source:  # a refinement inherits its parent's input settings
        values |= resolve_input_settings(values["model"], data_profile, specified, user_model) | specified

    if (
        "vat_radius" in values
        and "vat_radius" not in explicit
        and input_type != "vectors"
        and not values["vat_on_features"]
    ):
        side = math.sqrt(math.prod(build_settings(Config, values).spatial_size))  # proportional to the L2 norm
        values["vat_radius"] = round(values["vat_radius"] * side / recipe.get("vat_radius_at", VAT_REFERENCE_SIZE), 6)
    if "steps" not in specified:
        epochs, min_steps, max_steps = SCHEDULES[input_type]
        steps = epochs * max(sum(map(len, task.sources)), len(task.target)) / values["batch_size"]
        values["steps"] = min(max(int(round(steps, -2)), min_steps), max_steps)
    values |= {name: value for name, value in get_default_intervals(values["steps"]).items() if not values[name]}
    derived = {name: value for name, value in values.items() if value != defaults[name]}
    return split_settings(validate_settings(derived, method, values["method"]), method)


def get_default_intervals(steps: int) -> dict[str, int]:
    """Return `eval_every` and `checkpoint_every` for a run of `steps` steps."""
    return {"eval_every": max(steps // 20, 20), "checkpoint_every": max(steps // 20, 200)}


@functools.cache
def load_recipes() -> list[dict[str, Any]]:
    """Load the entries of defaults.toml, rejecting unknown keys, which would otherwise be ignored."""
    entries: list[dict[str, Any]] = read_toml(DEFAULTS_PATH)["recipe"]
    names = {name for method in METHODS.values() for name in get_declaring_classes(method)}
    for entry in entries:
        for section, extra_names in (("when", PREDICATES), ("set", ("vat_radius_at",))):
            for name in entry[section].keys() - {*names, *extra_names}:
                raise create_unknown_name_error(f"name in {DEFAULTS_PATH.name}:", name, {*names, *extra_names})
    return entries


def _uses_self_training(values: Mapping[str, Any]) -> bool:
    return values.get("method") == "fixmatch" or bool(values.get("lambda_fm"))


def _is_built_in_setting(name: str, method: type[Method]) -> bool:
    """Return whether a built-in class declares the setting `name`. Recipes do not apply to user-defined settings."""
    field = get_fields(Config, method.Settings)[name]
    return any(get_fields(Config, other.Settings).get(name) is field for other in METHODS.values())


def _matches_condition(actual: Any, expected: Any) -> bool:
    if isinstance(expected, list):
        return any(_matches_condition(actual, option) for option in expected)
    return fnmatchcase(str(actual), expected) if isinstance(expected, str) else bool(actual == expected)
