"""Open-set rejection."""

import numpy as np
import pytest
import torch

import fastda
from fastda.adaptation import open_set
from fastda.adaptation.ensemble import LabelledFeatures
from fastda.adaptation.open_set import NameSimilarity, find_unknown_samples, fit_prototypes
from fastda.adaptation.source_statistics import SourceStatistics
from tests.support.clusters import CLASS_COUNT, FEATURE_SIZE, create_cluster_tensors, create_clusters


def test_predict_rejects_samples_of_unknown_classes(train_on_clusters):
    target = create_clusters([40] * (CLASS_COUNT + 2), 2, gap=0.3)
    model = fastda.load(train_on_clusters({"features": target["features"]}, steps=4))
    rejected = np.array(model.predict(target["features"], unknown=True)) == "unknown"
    is_unknown = target["labels"] >= CLASS_COUNT
    assert rejected[is_unknown].mean() > 0.85 and rejected[~is_unknown].mean() < 0.05
    assert model.predict(target["features"][-1], unknown=True) == ["unknown"] != model.predict(target["features"][-1])


@pytest.mark.parametrize("is_format_2", [False, True])
def test_rejection_is_independent_of_the_batch_unless_stored_in_format_2(is_format_2):
    source, (target, labels) = create_noisy_clusters(1), create_noisy_clusters(2)
    prototypes = fit_prototypes(SourceStatistics.fit(source, 2), target, [])
    if is_format_2:
        del prototypes["smoothing"]
    single = torch.cat([find_unknown_samples(prototypes, row[None], labels[:1]) for row in target])
    assert single.any() and torch.equal(single, find_unknown_samples(prototypes, target, labels)) != is_format_2


@pytest.mark.parametrize("skill", [0.0, 1.0])
def test_class_names_reject_by_their_skill(skill):
    source, (target, labels) = create_cluster_tensors([40, 40], 1), create_cluster_tensors([40, 40], 2)
    # The last column is the similarity to every name. It is too small to affect the prototypes' cosines.
    is_unknown = torch.arange(80) % 4 == 0
    target[:, -1] = torch.where(is_unknown, -0.02, 0.01)
    names = NameSimilarity(torch.eye(FEATURE_SIZE)[[-1, -1]], torch.zeros(2), skill)
    prototypes = fit_prototypes(SourceStatistics.fit(LabelledFeatures(*source), 2), target, [names])
    is_rejected = find_unknown_samples(prototypes, target, labels)
    assert (
        is_rejected[is_unknown].float().mean() == pytest.approx(skill, abs=0.1) and is_rejected[~is_unknown].sum() < 3
    )


def test_atypical_rows_of_a_known_class_are_rejected_less_than_without_smoothing():
    source, (target, labels) = create_noisy_clusters(1), create_noisy_clusters(2)
    prototypes = fit_prototypes(SourceStatistics.fit(source, 2), target, [])
    similarity = open_set._compute_similarity(prototypes | {"smoothing": torch.zeros(FEATURE_SIZE)}, target)
    unsmoothed_count = (similarity < open_set._THRESHOLD * similarity.quantile(0.9)).sum()
    assert find_unknown_samples(prototypes, target, labels).sum() < 0.7 * unsmoothed_count


def create_noisy_clusters(seed):
    features, labels = create_cluster_tensors([60, 60], seed)
    return LabelledFeatures(features + 2 * torch.randn(features.shape), labels)
