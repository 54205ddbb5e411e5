"""Reading and resolving the settings of a run."""

import tomllib
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastda.config import recipes
from fastda.config.fields import validate_setting
from fastda.config.io import format_toml
from fastda.config.schema import Config, flatten_settings
from fastda.errors import UserError
from fastda.methods import METHODS
from fastda.training.synthetic import build_synthetic_engine
from tests.cli.test_commands import cli, flags  # noqa: F401  # fixtures
from tests.support.runs import resolve_run_settings


@pytest.mark.parametrize(("size", "radius"), [(16, 1.75), (32, 3.5), (64, 7)])
def test_default_vat_radius_scales_with_image_size(size, radius):
    assert build_synthetic_engine("vada", width=2, image_size=size).method.settings.vat_radius == radius
    assert build_synthetic_engine("vada", width=2, image_size=size, vat_radius=2).method.settings.vat_radius == 2


@given(st.text(), st.floats(1e-30, 1e30), st.integers(0, 2**32 - 1), st.booleans())
def test_settings_round_trip_through_toml_and_strings(source, lr, seed, amp):
    values = {"source": source, "lr": lr, "seed": seed, "amp": amp}
    assert tomllib.loads(format_toml(values)) == values
    assert {name: validate_setting(Config, name, str(value)) for name, value in values.items()} == values


def test_docs_list_every_setting():
    text = (Path(__file__).parents[2] / "docs" / "configuration.md").read_text("utf-8")
    names = {name for method in METHODS.values() for name in recipes.get_declaring_classes(method)}
    assert {name for name in names if f"`{name}`" not in text} == set()


def resolve_config(path, **arguments):
    return flatten_settings(*resolve_run_settings(arguments, path))


def test_stored_config_distinguishes_explicit_from_resolved_settings(train_run):
    path = train_run(steps=1, lambda_d=0.5).path / "config.toml"
    stored = tomllib.loads(path.read_text())
    assert all(stored[name] == value for name, value in resolve_config(path).items())
    assert resolve_config(path, image_size=16)["vat_radius"] == 2 * stored["vat_radius"]
    assert [resolve_config(path, method=name)["lambda_d"] for name in ("vada", "dada")] == [0.5, 1]
    path.write_text(path.read_text().replace("vat_radius = 0.875", "vat_radius = 2.0") + "weights = 'w.pt'\n")
    assert [resolve_config(path, image_size=16)[name] for name in ("vat_radius", "weights")] == [2, "w.pt"]


def test_format_1_config_does_not_transfer_settings_to_other_method():
    path = Path(__file__).parents[1] / "storage" / "format_1" / "config.toml"
    assert [resolve_config(path, method=name)["lambda_d"] for name in ("coda", "dada")] == [0.1, 1]


def test_load_recipes_rejects_unknown_setting_name(monkeypatch, tmp_path):
    (tmp_path / "defaults.toml").write_text("[[recipe]]\nwhen = {}\nset = { lamda_d = 1 }\n")
    monkeypatch.setattr(recipes, "DEFAULTS_PATH", tmp_path / "defaults.toml")
    with pytest.raises(UserError, match="did you mean 'lambda_d'"):
        recipes.load_recipes.__wrapped__()


def test_repeated_command_line_option_is_rejected(cli):  # noqa: F811
    assert "--target is given 2 times" in cli("train", "--source", "a", "--target", "b", "--target", "c")[2]
