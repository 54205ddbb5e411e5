"""The annotations that trained a run, and the predictions that estimate its accuracy from those same labels."""

from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np

from fastda.labelling.estimation import AccuracyEstimate, estimate_from_sample
from fastda.labelling.random_sample import LabelledSample
from fastda.pipelines.spec import Fingerprint
from fastda.storage.checkpoint import Checkpoint


class CrossFit(NamedTuple):
    """For each annotated row that trained a run, the prediction of a teacher that was fitted without its label."""

    population: Fingerprint  # of the dataset that the rows index
    predictions: dict[int, int]  # by row
    excluded_rows: np.ndarray  # the other rows whose labels trained the run
    distillation_gap: float

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint) -> Self | None:
        """Return None unless `checkpoint` is that of a finished run of `refine --labels`."""
        annotations, calibration = checkpoint["annotations"], checkpoint["predictor"].get("calibration")
        if not (annotations and calibration):
            return None
        rows = annotations["rows"][annotations["labels"] >= 0].numpy()
        held_out = checkpoint["groundwork"]["guess"]["held_out_predictions"].tolist()
        excluded_rows = np.union1d(annotations["initial_rows"].numpy(), rows[len(held_out) :])
        predictions = dict(zip(rows.tolist(), held_out, strict=False))
        return cls(annotations["population"], predictions, excluded_rows, calibration["distillation_gap"])

    def estimate_accuracy(
        self, sample: LabelledSample, predict_rows: Callable[[np.ndarray], np.ndarray] | None = None
    ) -> AccuracyEstimate | None:
        """Estimate the run's accuracy from `sample`, or return None if no row remains to estimate it on or from.

        `predict_rows` returns the model's classes for the rows of `sample` that have a class and did not train.
        """
        is_included = ~np.isin(sample.indices, self.excluded_rows)
        sample = LabelledSample(sample.indices[is_included], sample.labels[is_included], sample.skipped_count)
        is_cross_fitted = np.isin(sample.indices, list(self.predictions))
        predicted = np.array([self.predictions.get(row, 0) for row in sample.indices.tolist()], np.int64)
        if (is_new := ~is_cross_fitted & (sample.labels >= 0)).any():
            assert predict_rows
            predicted[is_new] = predict_rows(sample.indices[is_new])
        population_size = self.population["size"] - len(self.excluded_rows)
        if not len(predicted) or is_cross_fitted.sum() == population_size:
            return None
        return estimate_from_sample(sample, predicted, is_cross_fitted, population_size, self.distillation_gap)
