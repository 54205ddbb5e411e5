import logging
import os
import pickle
import random
import signal

import numpy as np
import pytest
import sklearn
import torch
from sklearn.model_selection import GridSearchCV, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import fastda
from fastda.errors import UserError
from tests.support.clusters import create_clusters
from tests.support.tables import FAST_SETTINGS, create_frame

pytestmark = pytest.mark.slow
X, Y = create_clusters([20] * 3, 1).values()
X_TARGET, Y_TARGET = create_clusters([36, 12, 12], 2, gap=0.3).values()
X_BOTH, Y_MASKED, DOMAINS = np.r_[X, X_TARGET], np.r_[Y, [-1] * 60], np.repeat([1, -2], 60)


def create_classifier(**parameters):
    return fastda.DomainAdaptationClassifier(**FAST_SETTINGS | parameters)


@pytest.fixture
def fitted():
    return create_classifier().fit(X, Y, X_target=X_TARGET)


@pytest.fixture
def skada():
    with sklearn.config_context(enable_metadata_routing=True):  # importing skada enables it globally
        import skada

        yield skada


@pytest.mark.filterwarnings("ignore")
def test_scikit_learn_checks_pass():
    results = check_estimator(create_classifier(steps=10, lr=0.03))
    # That check runs only if SCIPY_ARRAY_API was set before SciPy was imported.
    assert {result["check_name"] for result in results if result["status"] != "passed"} <= {"check_array_api_input"}


def test_fit_equals_train_and_exposes_its_results(fitted, tmp_path):
    result = fastda.train(source=(X, Y), target=X_TARGET, out=tmp_path / "run", quiet=True, **FAST_SETTINGS)
    np.testing.assert_allclose(fitted.predict_proba(X_TARGET), fastda.load(result).probabilities(X_TARGET), atol=1e-5)
    assert fitted.score(X_TARGET, Y_TARGET) > 0.95 and fitted.warnings_ == result.summary["signs_of_failure"]
    low, high = fitted.expected_accuracy_range_
    assert low < fitted.expected_accuracy_ == result.summary["expected_accuracy"]["accuracy"] / 100 <= high <= 1
    np.testing.assert_allclose(fitted.class_prior_, [0.6, 0.2, 0.2], atol=0.05)


def test_sample_domain_equals_x_target_and_labelled_target_rows_train(fitted):
    classifier = create_classifier().fit(X_BOTH, Y_MASKED, sample_domain=DOMAINS)
    np.testing.assert_array_equal(classifier.predict_proba(X_TARGET), fitted.predict_proba(X_TARGET))
    assert classifier.score(X_BOTH, Y_MASKED) == classifier.score(X, Y)
    labels = np.array(["a", "b", "c", -1], object)[np.r_[Y, Y_TARGET[:5], [-1] * 55]]
    classifier.fit(X_BOTH, labels, sample_domain=DOMAINS)
    assert classifier.summary_["labelled_target"] == 5 and list(classifier.classes_) == ["a", "b", "c"]


@pytest.mark.parametrize("classes", [(-1, 1, 10), ("nan", "A b", "a_b"), ("10", "9", "x")])
def test_any_class_values_are_preserved(classes):
    labels = np.array(classes)[Y]
    classifier = create_classifier().fit(X, labels)
    assert list(classifier.predict(X)) == list(labels)
    assert classifier.class_prior_ is None and classifier.expected_accuracy_ is None  # there is no target


def test_frames_match_by_name_and_pickle():
    source, target = create_frame(), create_frame(1, offset=0.5)
    labels = source.pop("label")
    classifier = pickle.loads(pickle.dumps(create_classifier().fit(source, labels, X_target=target.iloc[:, ::-1])))
    assert list(classifier.feature_names_in_) == list(source) and list(classifier.ignored_columns_) == ["patient_id"]
    assert classifier.score(target.iloc[:, ::-1], target["label"]) > 0.9
    assert classifier.summary_["target_accuracy"] is None  # the target's label column is not read


def test_fit_writes_no_file_and_preserves_global_state(tmp_path, monkeypatch, capsys):
    def get_state():
        generators = random.getstate(), np.random.get_state(), torch.get_rng_state().tolist()
        loggers = [(logger.level, len(logger.handlers)) for logger in (logging.root, logging.getLogger("fastda"))]
        flags = torch.get_num_threads(), torch.is_grad_enabled(), signal.getsignal(signal.SIGINT)
        return pickle.dumps(generators), loggers, flags, dict(os.environ)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr("fastda.engine.device._tune_malloc", None)
    classifier = create_classifier(random_state=None)
    expected = get_state()
    classifier.fit(X, Y, X_target=X_TARGET).predict(X)
    assert get_state() == expected and not list(tmp_path.iterdir()) and capsys.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("parameters", "arguments", "message"),
    [
        ({}, {"X_target": X_TARGET, "sample_domain": DOMAINS}, "not both"),
        ({}, {"sample_domain": -DOMAINS}, "row 60 has y=-1"),
        ({}, {"sample_domain": np.full(120, -1)}, "at least 0 for source rows"),
        ({"settings": {"target": "mnist"}}, {}, "settings cannot contain 'target'"),
    ],
)
def test_invalid_arguments_are_refused(parameters, arguments, message):
    with pytest.raises(UserError, match=message):
        create_classifier(**parameters).fit(X_BOTH, Y_MASKED, **arguments)


def test_missing_label_is_refused_by_row():
    with pytest.raises(UserError, match="NaN or None in row 1"):
        create_classifier().fit(X[:3], np.array(["a", None, "b"], object))


def test_grid_search_over_pipeline_transforms_the_target():
    with sklearn.config_context(enable_metadata_routing=True):
        pipeline = make_pipeline(StandardScaler(), create_classifier(), transform_input=["X_target"])
        search = GridSearchCV(pipeline, {"domainadaptationclassifier__lr": np.array([1e-9, 0.01])}, cv=2)
        search.fit(X + 100, Y, X_target=X_TARGET[:50] + 100)
        assert search.best_index_ == 1 and search.score(X_TARGET + 100, Y_TARGET) > 0.95


@pytest.mark.parametrize(
    "name", ["SourceTargetShuffleSplit", "DomainShuffleSplit", "StratifiedDomainShuffleSplit", "LeaveOneDomainOut"]
)
def test_skada_splitters_run(name, skada):
    X_all, y_all, domains = X_BOTH, Y_MASKED, DOMAINS
    if name == "LeaveOneDomainOut":  # it requires each domain as both a source and a target
        X_all, y_all = np.r_[X_BOTH, X_BOTH], np.r_[Y, Y_TARGET, [-1] * 120]
        domains = np.repeat([1, 2, -1, -2], 60)
    splitter = (
        getattr(skada.model_selection, name)(n_splits=1, test_size=0.3, random_state=0) if "Shuffle" in name else None
    )
    splitter = splitter or skada.model_selection.LeaveOneDomainOut(max_n_splits=1, test_size=0.3, random_state=0)
    options = {"scoring": skada.metrics.PredictionEntropyScorer(), "error_score": "raise"}
    scores = cross_validate(
        create_classifier(steps=5), X_all, y_all, params={"sample_domain": domains}, cv=splitter, **options
    )
    assert -np.log(3) < scores["test_score"][0] < 0


@pytest.mark.parametrize(
    "name",
    [
        *("SupervisedScorer", "ImportanceWeightedScorer", "PredictionEntropyScorer", "SoftNeighborhoodDensity"),
        *("CircularValidation", "MixValScorer", "DeepEmbeddedValidation", "MaNoScorer"),
    ],
)
def test_skada_scorers_run(name, skada):
    estimator = create_classifier(steps=10)
    if name in ("DeepEmbeddedValidation", "MaNoScorer"):  # they treat anything but a Pipeline as a skorch network
        estimator = skada.make_da_pipeline(StandardScaler(), estimator, mask_target_labels=False)
    estimator.fit(X_BOTH, Y_MASKED, sample_domain=DOMAINS)
    arguments = {"target_labels": np.r_[Y, Y_TARGET]} if name == "SupervisedScorer" else {}
    assert np.isfinite(getattr(skada.metrics, name)()(estimator, X_BOTH, Y_MASKED, sample_domain=DOMAINS, **arguments))
