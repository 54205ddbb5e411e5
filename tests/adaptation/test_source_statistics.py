"""No single example can be recovered from the statistics that a run stores."""

import numpy as np
import pytest
import torch

import fastda
from fastda.adaptation.ensemble import LabelledFeatures
from fastda.adaptation.source_statistics import SourceStatistics
from fastda.models.standardisation import FeatureStandardiser
from fastda.storage.checkpoint import read_checkpoint
from tests.support.clusters import CLASS_COUNT, FEATURE_SIZE, create_cluster_tensors, create_clusters


def load_standardiser(checkpoint):
    standardiser = FeatureStandardiser(FEATURE_SIZE, directions=False)
    standardiser.load_state_dict(checkpoint["front"])
    return standardiser


@pytest.mark.parametrize("rare_count", [1, 2])
def test_checkpoint_has_no_mean_near_an_example(rare_count, train_on_clusters, save_arrays):
    source, target = (create_clusters([rare_count, 20, 20, 20], seed) for seed in (1, 2))
    run = train_on_clusters(target, source=save_arrays("rare", source), steps=2)
    checkpoint = read_checkpoint(run.path)
    examples = load_standardiser(checkpoint)(torch.tensor(np.r_[source["features"], target["features"]]))
    for key in ("source_summary", "known_classes"):
        means = checkpoint["groundwork"][key]["means"]
        assert not means[0].any() and torch.cdist(means, examples).min() > 0.4 * FEATURE_SIZE**0.5
    model = fastda.load(run)
    labels, open_set_labels = (np.array(model.predict(source["features"], unknown=flag)) for flag in (False, True))
    assert (open_set_labels[labels == "0"] == "0").all()


def test_only_row_of_a_class_cannot_be_solved_for_from_the_centre(train_on_clusters, save_arrays):
    source, target = create_clusters([1, 40, 40], 1), create_clusters([0, 40, 40], 2)
    checkpoint = read_checkpoint(train_on_clusters(target, source=save_arrays("rare", source), steps=2).path)
    other_rows = np.r_[source["features"][1:], target["features"]]
    solution = (len(other_rows) + 1) * checkpoint["front"]["centre"].numpy() - other_rows.sum(0)
    assert (
        np.linalg.norm(solution - source["features"][0])
        > np.linalg.norm(other_rows - source["features"][0], axis=1).max()
    )


def test_column_with_one_nonzero_value_does_not_reveal_its_row():
    features, labels = create_cluster_tensors([40] * CLASS_COUNT, 1)
    features[:, 0] = torch.eye(len(labels))[0]
    statistics = SourceStatistics.fit(LabelledFeatures(features, labels), CLASS_COUNT)
    residual = (features[0] - statistics.means[0])[1:]
    assert torch.cosine_similarity(statistics.covariance[0, 1:], residual, 0) < 0.7


def test_synthetic_source_has_the_class_means_and_total_variance():
    statistics = SourceStatistics.fit(LabelledFeatures(*create_cluster_tensors([100] * CLASS_COUNT, 1)), CLASS_COUNT)
    features, labels = statistics.sample_source()
    assert float((features - statistics.means[labels]).std()) == pytest.approx(0.7, abs=0.03)
    torch.testing.assert_close(features[labels == 3].mean(0), statistics.means[3], atol=0.2, rtol=0)
