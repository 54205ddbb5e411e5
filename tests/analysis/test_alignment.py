import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import norm
from sklearn.decomposition import PCA
from sklearn.neighbors import KNeighborsClassifier

from fastda.analysis import alignment
from fastda.errors import UserError
from fastda.pipelines.datasets import download
from fastda.pipelines.datasets.named import needs_download, read_named_dataset
from fastda.pipelines.datasets.registry import DATASET_REGISTRY


@given(st.integers(8, 70), st.integers(1, 60), st.integers(2, 5))
def test_predict_knn_matches_scikit_learn_on_source_components(count, width, classes):
    rng = np.random.default_rng(count)
    source, target, labels = rng.normal(size=(count, width)), rng.normal(size=(9, width)), rng.choice(classes, count)
    pca = PCA(min(50, count, width), svd_solver="full").fit(source)
    votes = alignment.predict_knn(source, labels, target)
    assert list(votes) == [k for k in (1, 3, 5, 10, 20, 50) if k <= count]
    for k, actual in votes.items():
        classifier = KNeighborsClassifier(k).fit(pca.transform(source), labels)
        assert (actual == classifier.predict(pca.transform(target))).all()


@pytest.mark.parametrize("gap", [0, 1, 2, 10])
def test_a_distance_matches_bayes_error_of_unequal_gaussians(gap):
    rng = np.random.default_rng(0)
    source, target = rng.normal(size=(9000, 4)), rng.normal(size=(3000, 4)) + np.array([gap, 0, 0, 0])
    assert alignment.compute_a_distance(source, target) == pytest.approx(2 * (1 - 2 * norm.cdf(-gap / 2)), abs=0.1)


def test_a_distance_uses_held_out_samples():
    assert alignment.compute_a_distance(*np.random.default_rng(0).normal(size=(2, 200, 600))) < 0.4


def test_tsne_preserves_domain_gap_orthogonal_to_source():
    source, target = np.random.default_rng(0).normal(size=(2, 60, 80))
    source[:, 0], target[:, 0] = 0, 100
    a, b = alignment.compute_tsne(source, target)
    assert np.linalg.norm(a.mean(0) - b.mean(0)) > 3 * a.std(0).max()


LAYOUTS = [
    (name, [remote.path for remote in record.downloads])
    for name, record in DATASET_REGISTRY.items()
    if record.downloads
]
LAYOUTS += [(name, paths[1:]) for name, paths in LAYOUTS]
LAYOUTS += [
    ("mnist", [remote.path.removesuffix(".gz") for remote in DATASET_REGISTRY["mnist"].downloads]),
    ("syn_digits", []),
]
LAYOUTS += [("cifar9", ["cifar-10-batches-bin/x"]), ("cifar9", ["cifar-10-batches-py/x"])]
LAYOUTS += [("stl9", ["stl10_binary/x"]), ("mnist_m:test", ["mnist_m/x"]), ("office31:dslr", [])]


@pytest.mark.parametrize(("name", "files"), LAYOUTS)
def test_needs_download_matches_reader_behaviour(name, files, tmp_path, monkeypatch):
    started = []

    def fail_download(remote, path):
        started.append(remote)
        raise OSError

    monkeypatch.setattr(download, "_download_file", fail_download)
    for file in files:
        (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / file).write_bytes(b"damaged")
    with pytest.raises(UserError):
        read_named_dataset(name, tmp_path, "train")
    assert needs_download(name, tmp_path) == bool(started)
