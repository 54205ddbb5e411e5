"""Tests that each setting's role matches its effect. A wrong EXECUTION role makes a sweep reuse the wrong run."""

import pytest
import torch

import fastda
from fastda.config.fields import Role, get_fields, get_setting_names
from fastda.config.schema import Config
from fastda.errors import UserError
from fastda.methods import METHODS
from fastda.storage.checkpoint import read_checkpoint
from tests.adaptation.test_fallback import train_on_patterns

# For each EXECUTION setting, a value that differs from the reference run's.
EXECUTION_VALUES = {
    "log_every": 1,
    "eval_every": 1,
    "eval_images": 2,
    "checkpoint_every": 1,
    "device": "CPU",
    "loader": "torch",
    "deterministic": True,
    "graph": False,
    "streams": False,
    "stack": True,
    "reuse_stem": False,
    "share_stem": False,
    "conv": "cudnn",
}
DATA_SETTINGS = "source further_sources target target_test labelled_target data_root skip_bad_images"
MODEL_SETTINGS = """method image_size aspect channels vector_size directions encoder model weights width bottleneck
head_width instance_norm hypotheses split_encoders"""
# SGD, because Adam amplifies the rounding error of near-zero gradients to the size of `lr`.
REFERENCE_SETTINGS = {"method": "coda_sh", "steps": 3, "optimizer": "sgd", "lr": 0.01, "baseline": False, "quiet": True}


def read_weights(run):
    return torch.cat(
        [tensor.flatten().float() for tensor in read_checkpoint(run.path)["predictor"]["weights"].values()]
    )


@pytest.fixture(scope="module")
def train_variant(tiny_settings, tmp_path_factory):
    def train_variant(**overrides):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("FASTDA_KERNELS", "torch")
            return fastda.train(out=tmp_path_factory.mktemp("roles"), **tiny_settings | REFERENCE_SETTINGS | overrides)

    return train_variant


@pytest.fixture(scope="module")
def reference_run(train_variant):
    return train_variant()


def test_every_setting_has_expected_role():
    expected = dict.fromkeys(EXECUTION_VALUES, Role.EXECUTION)
    expected |= dict.fromkeys(DATA_SETTINGS.split(), Role.DATA) | dict.fromkeys(MODEL_SETTINGS.split(), Role.MODEL)
    classes = {Config, *(method.Settings for method in METHODS.values())}
    actual = {(name, role) for cls in classes for role in Role for name in get_setting_names(cls, role)}
    assert actual == {(name, expected.get(name, Role.RESULT)) for name in get_fields(*classes)}


@pytest.mark.slow
@pytest.mark.parametrize("name", get_setting_names(Config, Role.EXECUTION))
def test_execution_setting_does_not_change_weights(name, train_variant, reference_run):
    actual = read_weights(train_variant(**{name: EXECUTION_VALUES[name]}))
    torch.testing.assert_close(actual, read_weights(reference_run), rtol=0, atol=1e-5)


@pytest.mark.slow
def test_baseline_alone_changes_predictor_through_fallback(tmp_path):
    enabled, disabled = (train_on_patterns(tmp_path / str(value), baseline=value) for value in (True, False))
    assert enabled.summary["fell_back"] and not disabled.summary["fell_back"]
    assert (read_weights(enabled) - read_weights(disabled)).abs().max() > 1e-3


@pytest.mark.slow
def test_resume_rejects_changed_baseline(reference_run):
    with pytest.raises(UserError, match="baseline"):
        fastda.train(resume=reference_run.path, baseline=True, steps=4, quiet=True)
