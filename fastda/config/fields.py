"""Declares settings as dataclass fields with a role, a description and bounds, and validates them with pydantic."""

import dataclasses
import enum
import functools
import math
import os
import typing
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import pydantic

from fastda.errors import UserError, create_unknown_name_error

_TYPE_NAMES = {bool: "true or false", int: "an integer", float: "a number"}
_BOUND_MESSAGES = {"gt": "above", "ge": "at least", "le": "at most", "lt": "below"}


class Role(enum.Enum):
    """What a setting affects. Determines whether resuming or refining may change it, and a sweep's run identity."""

    RESULT = "changes the trained weights"
    MODEL = "changes the model's architecture or input"
    DATA = "locates a dataset, whose identity is its fingerprint"
    EXECUTION = "changes only how the run is executed and logged"


def setting(
    default: Any,
    description: str = "",
    *,
    role: Role = Role.RESULT,
    ge: float = 0,
    le: float = math.inf,
    gt: float = -math.inf,
    lt: float = math.inf,
    choices: Sequence[str] = (),
) -> Any:
    """Declare a setting. A plain dataclass field is equivalent to `setting(default)`.

    Args:
        default: The default value.
        description: What the setting means, for users.
        role: What the setting affects.
        ge, le: Inclusive bounds. Numbers must be finite, and are non-negative by default.
        gt, lt: Exclusive bounds.
        choices: The valid lowercase values of a string setting. Empty allows any string.
    """
    limits = {"ge": ge if ge > gt else -math.inf, "le": le, "gt": gt, "lt": lt}
    bounds = {name: bound for name, bound in limits.items() if math.isfinite(bound)}
    metadata = {"description": description, "role": role, "bounds": bounds, "choices": choices}
    return dataclasses.field(default=default, metadata=metadata)


def get_fields(*classes: type) -> dict[str, dataclasses.Field[Any]]:
    """Return the fields of `classes` by name. Two classes share a field object only if they inherit it."""
    return {field.name: field for cls in classes for field in dataclasses.fields(cls)}


def get_setting_names(cls: type, *roles: Role) -> list[str]:
    """Return the names of the settings of `cls` that have one of `roles`, or all names if `roles` is empty."""
    return [name for name, field in get_fields(cls).items() if not roles or _get_metadata(field)["role"] in roles]


def build_settings[Settings](cls: type[Settings], values: Mapping[str, Any]) -> Settings:
    """Instantiate `cls` from `values`, ignoring the keys that it does not declare."""
    return cls(**{name: values[name] for name in get_setting_names(cls) if name in values})


def normalize_names(values: Mapping[str, Any]) -> dict[str, Any]:
    """Convert the keys of `values` to snake case (`Batch-Size` to `batch_size`) and drop None values."""
    normalized: dict[str, Any] = {}
    for key, value in values.items():
        name = key.strip().lower().replace("-", "_")
        if value is not None and normalized.setdefault(name, value) is not value:
            raise UserError(f"{name} is given twice: {normalized[name]!r} and {value!r}")
    return normalized


def validate_setting(cls: type, name: str, value: object) -> Any:
    """Convert `value`, which may be a command-line string, to the type of the setting `name` of `cls`.

    Raises:
        UserError: If `value` has the wrong type, is out of bounds or is not one of the choices.
    """
    annotation, metadata = typing.get_type_hints(cls)[name], _get_metadata(get_fields(cls)[name])
    value_type = (typing.get_args(annotation) or (annotation,))[0]  # `int | None` gives int
    if typing.get_origin(value_type) is tuple:
        return tuple(_validate_string(name, item) for item in (value if isinstance(value, list | tuple) else [value]))
    if value_type is str:
        return _validate_string(name, value, metadata["choices"])
    try:  # Validating the string form accepts NumPy scalars, and rejects True as a number.
        return _create_adapter(value_type, **metadata["bounds"]).validate_python(str(value).strip())
    except pydantic.ValidationError as error:
        details = error.errors()[0]
    for key in _BOUND_MESSAGES.keys() & details.get("ctx", {}):
        raise UserError(f"{name} must be {_BOUND_MESSAGES[key]} {metadata['bounds'][key]}, not {value}")
    if details["type"] == "finite_number":
        raise UserError(f"{name} must be finite, not {value}")
    raise UserError(f"{name} must be {_TYPE_NAMES[value_type]}, not {value!r}")


@functools.cache
def _create_adapter(value_type: Any, **bounds: Any) -> pydantic.TypeAdapter[Any]:
    if value_type is bool:
        return pydantic.TypeAdapter(bool)
    constraints = pydantic.Field(allow_inf_nan=False if value_type is float else None, **bounds)
    # Integers are parsed as floats first, so that `steps=1e4` is valid.
    return pydantic.TypeAdapter(Annotated[value_type, constraints, pydantic.BeforeValidator(lambda text: float(text))])


def _validate_string(name: str, value: object, choices: Sequence[str] = ()) -> str:
    if not isinstance(value, str | os.PathLike):
        raise UserError(f"{name} must be a string, not {value!r}")
    text = os.fspath(value)
    if choices and text.lower() not in choices:
        raise create_unknown_name_error(name, text, choices)
    return text.lower() if choices else text


def _get_metadata(field: dataclasses.Field[Any]) -> Mapping[str, Any]:
    return field.metadata or setting(None).metadata
