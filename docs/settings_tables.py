"""Formats the settings reference of configuration.md from the settings' declarations."""

import dataclasses
import json
from collections import defaultdict
from collections.abc import Collection
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import TensorDataset

from fastda.config.fields import Role, get_fields
from fastda.config.recipes import apply_recipes, load_recipes
from fastda.config.schema import Config, flatten_settings
from fastda.methods import METHODS
from fastda.pipelines.task import open_task

ROLE_HEADINGS = {Role.DATA: "Data", Role.MODEL: "Model and input", Role.RESULT: "Training", Role.EXECUTION: "Execution"}
HEADER = "\n| Setting | Default | Meaning |\n|---|---|---|"
NOT_COMPARED = {"steps", "vat_radius"}  # these depend on the number or the size of the samples
RESOLVED_FROM_DATA = {"aspect", "channels", "vector_size", "width", "eval_every", "eval_images", "checkpoint_every"}


def format_value(value: Any) -> str:
    return "" if value is None else json.dumps(value).strip('"').removesuffix(".0")


def resolve_defaults(sample_shape: tuple[int, ...], **explicit: Any) -> dict[str, Any]:
    """Return the settings of the default method on a user's dataset whose samples have `sample_shape`."""
    samples = torch.randint(256, (8, *sample_shape), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    dataset = TensorDataset(samples, torch.arange(8) % 2)
    task = open_task(dataset, dataset, None, Path())
    return flatten_settings(*apply_recipes(explicit, METHODS[Config.method], task))


def print_defaults_by_input() -> None:
    """Print the training settings whose default on some kind of user data differs from the declared one."""
    columns = {
        "Vectors, encoders": resolve_defaults((16,)),
        "Small images": resolve_defaults((3, 32, 32), model="small"),
        "ResNet-50": resolve_defaults((3, 224, 224), model="resnet50.tv_in1k"),
    }
    print(f"\n| Setting | {' | '.join(columns)} |\n|{'---|' * (len(columns) + 1)}")
    for name, field in get_fields(Config, METHODS[Config.method].Settings).items():
        values = [settings.get(name) for settings in columns.values()]
        is_overridden = any(value != field.default for value in values)
        if is_overridden and field.metadata["role"] is Role.RESULT and name not in NOT_COMPARED:
            print(f"| `{name}` | {' | '.join(map(format_value, values))} |")
    print()


def find_overridden_settings(method_names: Collection[str]) -> set[str]:
    """Return the settings that a recipe can override for any of `method_names`."""
    overridden = set()
    for recipe in load_recipes():
        patterns = recipe["when"].get("method", "*")
        patterns = patterns if isinstance(patterns, list) else [patterns]
        if any(fnmatchcase(name, pattern) for name in method_names for pattern in patterns):
            overridden |= recipe["set"].keys()
    return overridden


def format_field(field: dataclasses.Field[Any], has_recipe: bool) -> tuple[str, str, str]:
    """Return the name, the default and the description of `field` in Markdown."""
    choices = ", ".join(f"`{choice}`" for choice in field.metadata["choices"])
    description = field.metadata["description"].replace("|", "&#124;").replace("*", r"\*")
    suffix = f" One of {choices}." if choices else ""
    return f"`{field.name}`", format_value(field.default) + "†" * has_recipe, description + suffix


def print_run_settings() -> None:
    """Print a table of the `Config` fields of each role."""
    overridden = find_overridden_settings(METHODS) | RESOLVED_FROM_DATA
    for role, heading in ROLE_HEADINGS.items():
        print(f"\n### {heading}", HEADER, sep="\n")
        for field in get_fields(Config).values():
            if field.metadata["role"] is role:
                print("| {} | {} | {} |".format(*format_field(field, field.name in overridden)))
    print()


def print_method_settings() -> None:
    """Print a list for each set of methods that inherit the same fields."""
    methods_by_field, fields_by_methods = defaultdict(list), defaultdict(list)
    for name, method in METHODS.items():
        for field in get_fields(method.Settings).values():
            methods_by_field[field].append(name)
    for field, names in methods_by_field.items():
        fields_by_methods[tuple(names)].append(field)
    for method_names, fields in fields_by_methods.items():
        print(f"\n**{', '.join(method_names)}**\n")
        overridden = find_overridden_settings(method_names)
        for field in fields:
            print("- {} ({}): {}".format(*format_field(field, field.name in overridden)))
    print()
