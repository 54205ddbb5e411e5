import dataclasses
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastda.config.fields import get_fields, validate_setting
from fastda.config.schema import Config
from fastda.errors import UserError
from fastda.methods import METHODS
from fastda.sweep.spec import Options


def test_every_built_in_setting_has_description():
    classes = [Config, Options, *(method.Settings for method in METHODS.values())]
    fields = [(cls.__qualname__, field) for cls in classes for field in dataclasses.fields(cls)]
    assert [f"{cls}.{field.name}" for cls, field in fields if not field.metadata.get("description")] == []


def test_every_config_setting_is_in_settings_page():
    page = (Path(__file__).parents[2] / "docs" / "configuration.md").read_text("utf-8")
    assert [name for name in get_fields(Config) if f"`{name}`" not in page] == []


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("steps", "1e4", 10_000),
        ("steps", "80_000", 80_000),
        ("steps", 2.0, 2),
        ("steps", np.int64(3), 3),
        ("lr", 1, 1.0),
        ("lr", np.float32(0.1), 0.1),
        ("amp", " Yes ", True),
        ("amp", "OFF", False),
        ("amp", 1, True),
        ("optimizer", "SGD", "sgd"),
        ("source", Path("images"), "images"),
        ("further_sources", "usps", ("usps",)),
    ],
)
def test_validate_setting_converts_value_to_declared_type(name, value, expected):
    actual = validate_setting(Config, name, value)
    assert actual == expected and type(actual) is type(expected)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("steps", True, "steps must be an integer, not True"),
        ("steps", "2.5", "steps must be an integer, not '2.5'"),
        ("steps", 2**31, "steps must be below 2147483648, not 2147483648"),
        ("seed", -1, "seed must be at least 0, not -1"),
        ("lr", "", "lr must be a number, not ''"),
        ("lr", "nan", "lr must be finite, not nan"),
        ("lr", -1, "lr must be above 0, not -1"),
        ("warmup", 2, "warmup must be at most 1, not 2"),
        ("amp", 2, "amp must be true or false, not 2"),
        ("source", 3, "source must be a string, not 3"),
    ],
)
def test_validate_setting_error_names_setting_and_value(name, value, message):
    with pytest.raises(UserError) as error:
        validate_setting(Config, name, value)
    assert str(error.value) == message


@given(st.floats(0, allow_infinity=False))
def test_plain_dataclass_field_accepts_only_non_negative_numbers(value):
    settings_class = dataclasses.make_dataclass("Settings", [("weight", float, 1.0)], frozen=True)
    assert validate_setting(settings_class, "weight", repr(value)) == value
    with pytest.raises(UserError, match="at least 0"):
        validate_setting(settings_class, "weight", -1 - value)
