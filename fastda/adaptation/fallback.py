"""The final check of a run on pixels: the adapted model must be at least as accurate as the source-only model.

The target has no labels, so the teacher's take their role. The teacher shares errors with the source-only model, whose
features it reads, and so favours it. The hypotheses that read no network therefore count as much as the teacher.
"""

from collections.abc import Mapping
from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor

TOLERANCE = 0.005  # of the accuracy; models within it are practically equal, so the adapted one predicts


class Degradation(NamedTuple):
    """Each model's accuracy on the target according to the two references, as a fraction."""

    baseline_accuracy: float
    adapted_accuracy: float

    def format_message(self) -> str:
        """Return the diagnostic message for the run summary."""
        return (
            f"The source-only model predicts. The teacher estimates its accuracy at {self.baseline_accuracy:.1%} "
            f"and the adapted model's at {self.adapted_accuracy:.1%}, and only labels can verify that. "
            "`fastda compare` needs about 30; if the adapted model is more accurate, resume this run with "
            "--set fall_back=false, which runs no training step."
        )


def find_degradation(
    baseline_labels: Tensor, adapted_labels: Tensor, soft_targets: Mapping[str, Tensor]
) -> Degradation | None:
    """Return the estimates if the references favour `baseline_labels` over `adapted_labels`.

    Args:
        baseline_labels: The source-only model's classes [N] for the "calibration_rows" of `soft_targets`.
        adapted_labels: The adapted model's classes [N] for the same rows.
        soft_targets: The references are the "labels" of those rows, and "gradient_labels" [N].
    """
    teacher_labels = soft_targets["labels"][torch.searchsorted(soft_targets["rows"], soft_targets["calibration_rows"])]
    references = teacher_labels, soft_targets["gradient_labels"][:, None]
    baseline_accuracy, adapted_accuracy = (
        fmean(float((reference == labels[:, None]).double().mean()) for reference in references)
        for labels in (baseline_labels, adapted_labels)
    )
    return (
        Degradation(baseline_accuracy, adapted_accuracy) if baseline_accuracy > adapted_accuracy + TOLERANCE else None
    )
