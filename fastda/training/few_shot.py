"""Refits a run's teacher to its labelled target samples."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from fastda.adaptation.distillation import Rows
from fastda.adaptation.ensemble import LabelledFeatures, Teacher
from fastda.adaptation.few_shot import MAX_FITTED_ROWS, CenteredKernel, Embedding, FewShotTeacher
from fastda.adaptation.linear_algebra import create_generator
from fastda.pipelines.datasets.base import DomainDataset
from fastda.training.preparation import PreparedRun

KERNEL_REFERENCE_ROWS = 256


def refit_teacher(
    teacher: Teacher,
    run: PreparedRun,
    target: Rows,
    compute_rows: Callable[[DomainDataset], Tensor],
    embeddings: Sequence[Embedding],
) -> Teacher | FewShotTeacher:
    """Return `teacher` refitted to the `labelled_target` of `run`, or unchanged if there is none.

    Args:
        teacher: An ensemble that has not seen the labels.
        run: The run that is being initialised.
        target: The rows that `teacher` classifies.
        compute_rows: Returns such rows for a dataset.
        embeddings: The spaces in which the refit measures the similarity of rows.
    """
    task, device = run.factory.task, run.factory.device
    if (labelled := task.labelled_target) is None:
        return teacher
    is_shuffled = bool(run.request.annotations)
    order = np.arange(len(labelled)) if is_shuffled else np.random.default_rng(0).permutation(len(labelled))
    labelled = labelled.subset(order[:MAX_FITTED_ROWS])
    features = LabelledFeatures(compute_rows(labelled).to(device), torch.tensor(labelled.labels, device=device))
    reference = target[torch.randperm(len(target), generator=create_generator())[:KERNEL_REFERENCE_ROWS]].to(device)
    kernels = [CenteredKernel(embed, reference) for embed in embeddings]
    return FewShotTeacher(teacher, features, kernels, len(task.classes))
