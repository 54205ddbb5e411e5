"""`DomainAdaptationClassifier`: the scikit-learn interface to training on feature vectors."""

import copy
import numbers
import re
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
import torch
from scipy import sparse
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.metrics import accuracy_score
from sklearn.utils import Tags, _safe_indexing, check_array, check_consistent_length, column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from fastda.errors import UserError
from fastda.inference import build_model
from fastda.pipelines.datasets.classes import find_class_indices, format_names, get_merge_key
from fastda.pipelines.datasets.manifests import is_missing_label
from fastda.pipelines.tables.detection import is_table_object
from fastda.training.api import train_in_memory

_ARRAY_OPTIONS: dict[str, Any] = {"accept_sparse": "csr", "ensure_all_finite": "allow-nan"}
_RESERVED_SETTINGS = ("source", "further_sources", "target", "target_test", "labelled_target", "seed")


class DomainAdaptationClassifier(ClassifierMixin, BaseEstimator):
    """A classifier that trains on a labelled source and adapts to a target. Without a target it is a plain classifier.

    `X` is an array, a sparse matrix or a data frame, and may have missing values. A data frame may have categorical
    columns, and is matched by column name. `fit` trains as `fastda.train` does, but writes no run directory.

    Args:
        method: A name from `fastda.methods.METHODS`.
        steps: The number of training steps. The default depends on the number of rows.
        lr, width, batch_size: The settings of those names. None selects the default for vectors.
        device: The device that trains: "auto", "cpu", "cuda" or "cuda:N". Prediction runs on the CPU.
        random_state: A seed or a RandomState. None seeds from the operating system.
        settings: Any other settings of `fastda.train`, by name.

    Attributes:
        classes_: The source's classes, in the order of the columns of `predict_proba`.
        n_features_in_: The number of columns of `X`.
        feature_names_in_: Their names, if `X` is a data frame.
        ignored_columns_: The reason for each column that is not learnt from, such as an id.
        class_prior_: The estimated fraction of the target in each of `classes_`, or None without a target.
        expected_accuracy_: A label-free estimate of `score` on the target, or None without a target.
        expected_accuracy_range_: The heuristic (low, high) range of that estimate, or None without a target.
        warnings_: The run's diagnostic messages, each with a suggested fix.
        summary_: The run's `RunSummary`.
        model_: The trained `fastda.Model`, which `fastda.export.export` accepts.
    """

    __metadata_request__fit: ClassVar = {"X_target": True, "sample_domain": True}
    __metadata_request__predict: ClassVar = {"sample_domain": True, "allow_source": True}
    __metadata_request__predict_proba: ClassVar = {"sample_domain": True, "allow_source": True}
    __metadata_request__score: ClassVar = {"sample_weight": True, "sample_domain": True, "allow_source": True}

    def __init__(
        self,
        method: str = "coda_bn",
        *,
        steps: int | None = None,
        lr: float | None = None,
        width: int | None = None,
        batch_size: int | None = None,
        device: str = "auto",
        random_state: int | np.random.RandomState | None = 0,
        settings: dict[str, Any] | None = None,
    ) -> None:
        self.method, self.steps, self.lr, self.width, self.batch_size = method, steps, lr, width, batch_size
        self.device, self.random_state, self.settings = device, random_state, settings

    def fit(self, X: Any, y: Any, X_target: Any = None, sample_domain: Any = None) -> Self:
        """Train on the labelled rows, and adapt to the target.

        Args:
            X: The source's rows or, with `sample_domain`, those of both domains.
            y: One class per row. With `sample_domain`, -1 marks an unlabelled target row, and the other target rows
                train with their labels.
            X_target: The target's rows. A Pipeline does not transform them unless its `transform_input` names them.
            sample_domain: One integer per row, as in skada: negative for the target, and otherwise for the source.
        """
        if X_target is not None and sample_domain is not None:
            raise UserError("pass either X_target or sample_domain, not both")
        X = X if _is_frame(X) else check_array(X, input_name="X", estimator=self, **_ARRAY_OPTIONS)
        validate_data(self, X, y, skip_check_array=True)
        check_consistent_length(X, y := column_or_1d(y, warn=True), sample_domain)
        if (is_null := pd.isna(y)).any():
            raise UserError(f"y contains NaN or None in row {is_null.argmax()}; with sample_domain, -1 means no label")
        X_labelled = y_labelled = None
        if sample_domain is not None:
            is_target, is_unlabelled = _find_target_rows(sample_domain, y), _find_unlabelled_rows(y)
            X_target, X_labelled = (_select_rows(X, mask) for mask in (is_target, is_target & ~is_unlabelled))
            X, y, y_labelled = _select_rows(X, ~is_target), y[~is_target], y[is_target & ~is_unlabelled]
            y = np.array(y.tolist()) if y.dtype == object else y
        elif X_target is not None:
            X_target = self._validate_rows(X_target)
        check_classification_targets(y)
        classes, labels = np.unique(y, return_inverse=True)
        names = _create_class_names(classes)
        arguments = self._get_settings() | {"source": (X, names[labels])}
        if X_target is None:
            arguments |= {"target": (X, None), "method": "source_only", "estimate_shares": False}
        else:
            arguments["target"] = (X_target, None)
        if X_labelled is not None:
            if ((indices := pd.Index(classes).get_indexer(y_labelled)) < 0).any():
                unknown_classes = format_names(map(str, pd.unique(np.asarray(y_labelled)[indices < 0])))
                raise UserError(f"the labelled target rows have classes that the source lacks: {unknown_classes}")
            arguments["labelled_target"] = (X_labelled, names[indices])
        checkpoint, summary = train_in_memory(arguments)
        self.model_, self.summary_, self.classes_ = build_model(checkpoint), summary, classes
        self._class_indices = find_class_indices(names, self.model_.classes)
        self.ignored_columns_ = dict(checkpoint["table"]["ignored"]) if checkpoint["table"] else {}
        self.class_prior_, self.warnings_ = None, summary["signs_of_failure"]
        expected = summary["expected_accuracy"]
        self.expected_accuracy_ = expected["accuracy"] / 100 if expected else None
        self.expected_accuracy_range_ = (expected["low"] / 100, expected["high"] / 100) if expected else None
        if X_target is not None:
            prior = checkpoint["groundwork"]["guess"].get("shares")
            prior = self.model_.probabilities((X_target, None)).mean(0) if prior is None else prior
            self.class_prior_ = (prior.double() / prior.double().sum()).numpy()[self._class_indices]
        return self

    def predict_proba(self, X: Any, sample_domain: Any = None, allow_source: bool = True) -> np.ndarray:
        """Return probabilities [N, K]. One model serves both domains, so skada's other arguments have no effect."""
        check_is_fitted(self, "model_")
        batches = self.model_.iter_batches((self._validate_rows(X), None))
        model = copy.deepcopy(self.model_).double()  # in float32, rounding depends on the other rows of a batch
        with torch.no_grad():
            probabilities = torch.cat([model(batch.double()).softmax(1) for batch in batches])
        return probabilities.numpy()[:, self._class_indices]

    def predict(self, X: Any, sample_domain: Any = None, allow_source: bool = True) -> np.ndarray:
        """Return the most probable class of each row. The arguments are those of `predict_proba`."""
        indices = self.predict_proba(X).argmax(1)
        return self.classes_[indices]

    def score(
        self, X: Any, y: Any, sample_weight: Any = None, sample_domain: Any = None, allow_source: bool = True
    ) -> float:
        """Return the accuracy on the labelled rows. The label -1 marks an unlabelled row, unless it is a class."""
        predicted, y = self.predict(X), column_or_1d(y)
        check_consistent_length(predicted, y, sample_weight)
        mask = ~_find_unlabelled_rows(y) | _find_unlabelled_rows(self.classes_).any()
        if not mask.any():
            raise UserError("cannot score: every label in y is -1; pass true labels, or use a scorer of skada.metrics")
        weights = None if sample_weight is None else np.asarray(sample_weight)[mask]
        return float(accuracy_score(y[mask].tolist(), predicted[mask].tolist(), sample_weight=weights))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = True
        return tags

    def _validate_rows(self, X: Any) -> Any:
        """Return `X` for the model, which matches a data frame by name if the source had column names."""
        if _is_frame(X) and hasattr(self, "feature_names_in_"):
            return X
        X = X if _is_frame(X) else check_array(X, input_name="X", estimator=self, **_ARRAY_OPTIONS)
        validate_data(self, X, reset=False, skip_check_array=True)
        return X.set_axis(range(X.shape[1]), axis="columns") if isinstance(X, pd.DataFrame) else X

    def _get_settings(self) -> dict[str, Any]:
        parameters = {name: getattr(self, name) for name in ("method", "steps", "lr", "width", "batch_size", "device")}
        if conflicts := sorted((self.settings or {}).keys() & {*parameters, *_RESERVED_SETTINGS}):
            raise UserError(f"settings cannot contain {conflicts[0]!r}; it comes from a parameter or from `fit`")
        seed: Any = self.random_state
        if not isinstance(seed, numbers.Integral):
            seed = (seed or np.random.RandomState()).randint(2**31 - 1)
        values = parameters | {"seed": seed} | (self.settings or {})
        return {name: value.item() if isinstance(value, np.generic) else value for name, value in values.items()}


def _is_frame(X: Any) -> bool:
    return is_table_object(X) and not sparse.issparse(X) and not isinstance(X, tuple)


def _select_rows(X: Any, mask: np.ndarray) -> Any:
    """Return the rows of `X` that `mask` selects, or None if it selects none."""
    return _safe_indexing(X, np.flatnonzero(mask)) if mask.any() else None


def _find_unlabelled_rows(y: np.ndarray) -> np.ndarray:
    return pd.Series(y).isin([-1, "-1"]).to_numpy()


def _find_target_rows(sample_domain: Any, y: np.ndarray) -> np.ndarray:
    """Return the mask of the target's rows. Raise UserError unless there is a source, and all of it is labelled."""
    if (domains := column_or_1d(sample_domain)).dtype.kind not in "if" or (is_target := domains < 0).all():
        raise UserError("sample_domain must be integers: negative for target rows, and at least 0 for source rows")
    if (is_invalid := _find_unlabelled_rows(y) & ~is_target).any():
        raise UserError(
            f"row {is_invalid.argmax()} has y=-1, which marks an unlabelled row, but its sample_domain is not "
            "negative; if -1 is a class, number the classes from 0"
        )
    return is_target


def _create_class_names(classes: np.ndarray) -> np.ndarray:
    """Return a name per class for the engine: its text, unless the engine would merge or reject such names."""
    names = list(map(str, classes))
    is_distinct = len(set(map(get_merge_key, names))) == len(names)
    if is_distinct and all(re.fullmatch(r"\w([\w -]*\w)?", name) and not is_missing_label(name) for name in names):
        return np.array(names)
    return np.array([f"{index}: {name}" for index, name in enumerate(names)])
