"""Converts the teacher's probabilities on the whole target to the soft targets that a method trains on.

A row's soft target is stored as `LABELS_PER_ROW` labels in proportion to its probabilities, and the data loader draws
one of them. The expected cross-entropy is then that of the soft target, for every method and with no K floats per row.
"""

from typing import Protocol, TypedDict

import torch
from torch import Tensor
from tqdm import tqdm

from fastda.adaptation.calibration import compute_prior_bounds
from fastda.adaptation.ensemble import Teacher, TeacherOutput
from fastda.adaptation.few_shot import FewShotTeacher
from fastda.adaptation.linear_algebra import create_generator

BLOCK_ROWS = 4096  # The teacher classifies random blocks of at most this size, so its total cost is linear.
LABELS_PER_ROW = 16


class Rows(Protocol):
    """A tensor [N, D] on the CPU, or an object that computes its rows on access."""

    def __len__(self) -> int: ...

    def __getitem__(self, indices: Tensor, /) -> Tensor: ...


class HypothesisReport(TypedDict):
    """One hypothesis of the teacher, as in the run's summary. The numbers are percentages."""

    name: str
    encoder: str | None  # The encoder or view that it reads, if there are several.
    skill: float  # Its balanced accuracy on the source, rescaled so that chance is 0.
    weight: float
    agreement: float  # The target rows on which it predicts the teacher's class.


def quantize_probabilities(probabilities: Tensor) -> Tensor:
    """Return labels [N, LABELS_PER_ROW] at equally spaced quantiles of each row of `probabilities` [N, K]."""
    quantiles = ((torch.arange(LABELS_PER_ROW) + 0.5) / LABELS_PER_ROW).repeat(len(probabilities), 1)
    return torch.searchsorted(probabilities.cumsum(1), quantiles).clamp(max=probabilities.shape[1] - 1)


def select_top_labels(labels: Tensor) -> tuple[Tensor, Tensor]:
    """Return the most frequent of each row's quantised `labels` [N, S], and its margin in [0, 1] over the second."""
    counts = (labels[:, :, None] == labels[:, None]).sum(2, dtype=torch.uint8)
    top_counts, columns = counts.max(1, keepdim=True)
    top_labels = labels.gather(1, columns)
    margins = top_counts[:, 0] - (counts * (labels != top_labels)).amax(1)
    return top_labels[:, 0].long(), margins / labels.shape[1]


def compute_soft_targets(
    teacher: Teacher | FewShotTeacher, target: Rows, class_count: int, quiet: bool = True
) -> tuple[dict[str, Tensor], list[HypothesisReport]]:
    """Run `teacher` on every row of `target`.

    Returns:
        A dict, and a report per hypothesis. The dict has the target "rows" [N], their quantised "labels"
        [N, LABELS_PER_ROW], the class prior "shares" [class_count], and the keys of `_summarize_block`.
    """
    row_count, class_indices = len(target), teacher.class_indices.cpu()
    labels = torch.empty(row_count, LABELS_PER_ROW, dtype=torch.int16 if class_count <= 2**15 else torch.int32)
    class_counts, weights, agreements = torch.zeros(class_count), torch.zeros(()), torch.zeros(())
    blocks = torch.randperm(row_count, generator=create_generator()).tensor_split(-(-row_count // BLOCK_ROWS))
    for indices in tqdm(blocks, "teacher", leave=False, disable=quiet or None, delay=1, unit="block"):
        output = teacher.predict(target[indices].to(teacher.class_indices.device))
        output = output._replace(**{name: x.cpu() for name, x in output._asdict().items() if x is not None})
        labels[indices] = class_indices[quantize_probabilities(output.probabilities)].to(labels.dtype)
        class_counts += class_indices[predicted := output.probabilities.argmax(1)].bincount(minlength=class_count)
        weights = weights + output.weights / len(blocks)
        agreements = agreements + (output.predictions == predicted).sum(1) / row_count
    descriptions = [
        (hypothesis.name, hypothesis.view_name or None, hypothesis.skill) for hypothesis in teacher.hypotheses
    ]
    if isinstance(teacher, FewShotTeacher):
        descriptions.append(("consensus", None, max(hypothesis.skill for hypothesis in teacher.hypotheses)))
    reports = [
        HypothesisReport(name=name, encoder=encoder, skill=100 * skill, weight=100 * weight, agreement=100 * agreement)
        for (name, encoder, skill), weight, agreement in zip(
            descriptions, weights.tolist(), agreements.tolist(), strict=True
        )
    ]
    soft_targets = {
        "rows": torch.arange(row_count, dtype=torch.int32),
        "labels": labels,
        "shares": class_counts / row_count,
    }
    return soft_targets | _summarize_block(output, indices, class_indices, class_count), reports


def _summarize_block(
    output: TeacherOutput, indices: Tensor, class_indices: Tensor, class_count: int
) -> dict[str, Tensor]:
    """Return what calibration needs of the teacher's `output` for the target rows `indices` [B].

    Returns:
        "calibration_rows" [B] and their quantised calibrated probabilities "calibration_labels" [B, LABELS_PER_ROW];
        "prior_bounds", from `compute_prior_bounds` of the hypotheses with at least half the mean weight; and,
        if labelled rows were fitted, their "held_out_predictions".
    """
    members = output.predictions[output.weights >= output.weights.mean() / 2]
    members = class_indices[torch.cat([members, output.probabilities.argmax(1)[None]])]
    result = {
        "calibration_rows": indices.clone(),
        "calibration_labels": class_indices[quantize_probabilities(output.calibrated_probabilities)],
        "prior_bounds": compute_prior_bounds(members, class_count),
    }
    held_out = output.held_out_predictions
    return result if held_out is None else result | {"held_out_predictions": held_out}
