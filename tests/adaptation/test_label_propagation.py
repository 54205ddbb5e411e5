"""The nearest-neighbour graph."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fastda.adaptation import label_propagation
from fastda.adaptation.label_propagation import NeighborGraph
from tests.support.clusters import CLASS_COUNT, create_cluster_tensors


@given(st.integers(1, 30), st.integers(1, 6), st.integers(0, 99))
def test_propagate_returns_convex_combinations(row_count, size, seed):
    torch.manual_seed(seed)
    probabilities = torch.randn(row_count, 3).softmax(1)
    result = NeighborGraph(torch.randn(row_count, size)).propagate(probabilities)
    torch.testing.assert_close(result.sum(1), torch.ones(row_count))
    assert (result >= probabilities.amin(0) - 1e-6).all() and (result <= probabilities.amax(0) + 1e-6).all()


def test_propagate_corrects_label_noise_within_clusters():
    features, labels = create_cluster_tensors([40] * CLASS_COUNT, 1)
    noisy_labels = torch.where(torch.arange(len(labels)) % 5 == 0, (labels + 1) % CLASS_COUNT, labels)
    result = NeighborGraph(features).propagate(torch.eye(CLASS_COUNT)[noisy_labels])
    assert (result.argmax(1) == labels).float().mean() > 0.97


def test_homophily_is_one_for_clusters_and_near_zero_for_random_labels():
    features, labels = create_cluster_tensors([40] * CLASS_COUNT, 1)
    graph = NeighborGraph(features)
    assert graph.compute_homophily(labels) == pytest.approx(1, abs=0.01)
    assert graph.compute_homophily(torch.arange(len(labels)) % CLASS_COUNT) < 0.05


def test_neighbors_do_not_depend_on_chunk_size(monkeypatch):
    features, _ = create_cluster_tensors([10] * CLASS_COUNT, 1)
    expected = NeighborGraph(features).indices
    monkeypatch.setattr(label_propagation, "CHUNK_ROWS", 7)
    assert NeighborGraph(features).indices.equal(expected)
