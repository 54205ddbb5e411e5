"""Feature standardisation keeps the information in every column, and refuses what float32 cannot hold."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import TensorDataset

import fastda
from fastda.errors import UserError
from fastda.models.standardisation import FeatureStandardiser
from fastda.pipelines.datasets.base import DomainDataset

LABELS = np.arange(120) % 3


def standardise_features(features):
    standardiser = FeatureStandardiser(features.shape[1], directions=False)
    standardiser.fit(DomainDataset("source", features), DomainDataset("target", features[:1]))
    return standardiser.transform(features)


def create_table(name, seed):
    random = np.random.default_rng(seed)
    signal, noise = LABELS + random.normal(0, 0.08, len(LABELS)), random.normal(size=(len(LABELS), 2))
    if name == "amplitude":
        return (1 + signal[:, None]) * (2 + np.sin(np.arange(80))) * random.normal(1, 0.02, (len(LABELS), 80))
    columns = {"epoch_seconds": 1.7e9 + 2000 * signal, "tiny_unit": 1e-20 * signal}
    return np.c_[columns.get(name, np.r_[3e38, signal[1:]]), noise]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["amplitude", "epoch_seconds", "tiny_unit", "outlier"])
def test_default_scaling_keeps_the_class_signal(name, train_on_clusters, save_arrays):
    source, target = ({"features": create_table(name, seed), "labels": LABELS} for seed in (0, 1))
    assert train_on_clusters(target, source=save_arrays("table", source), steps=300).summary["target_accuracy"] > 95


@given(st.lists(st.floats(allow_nan=False, allow_infinity=False, width=32), min_size=1, max_size=20))
def test_standardisation_is_finite_and_monotone(values):
    result = standardise_features(np.sort(np.array(values, np.float32))[:, None])[:, 0]
    assert np.isfinite(result).all() and (np.diff(result) >= 0).all()


@given(st.integers(1, 100))
def test_column_is_standardised_independently_of_column_count(column_count):
    features = np.random.default_rng(0).normal(3, 2, (30, 100))
    np.testing.assert_array_equal(
        standardise_features(features[:, :column_count])[:, 0], standardise_features(features)[:, 0]
    )


@pytest.mark.parametrize("as_dataset", [False, True])
@pytest.mark.parametrize(
    ("column", "message"),
    [
        (np.where(np.arange(120) == 3, -1e300, 0), "-1e.300 in row 3, column 1 exceeds the range of float32"),
        (1.7e9 + LABELS, "in row 2, column 1 loses the column's range of 2 in float32; subtract"),
    ],
)
def test_train_refuses_values_that_float32_cannot_hold(column, message, as_dataset, save_arrays, tmp_path):
    arrays = {"features": np.c_[LABELS, column], "labels": LABELS}
    data = TensorDataset(*map(torch.tensor, arrays.values())) if as_dataset else save_arrays("table", arrays)
    with pytest.raises(UserError, match=message):
        fastda.train(source=data, target=data, out=tmp_path / "run", quiet=True)


def test_run_prints_its_scaling_and_teacher(save_arrays, tmp_path, capsys):
    data = save_arrays("table", {"features": np.c_[LABELS, np.where(LABELS, 0.1 + 0.2, 0.3)], "labels": LABELS})
    fastda.train(source=data, target=data, steps=2, out=tmp_path / "run")
    output = capsys.readouterr().out
    assert "each column standardised; 1 constant, ignored" in output and "matched_kernel" in output
