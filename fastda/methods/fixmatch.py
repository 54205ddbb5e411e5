"""FixMatch across two domains: L_y on the augmented source + lambda_fm L_fm on the target."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from fastda.config.fields import setting
from fastda.kernels.augment import Strength
from fastda.losses import cross_entropy
from fastda.methods.base import Runner, Term, Update
from fastda.methods.parts import SingleHypothesisMethod, get_domain_images
from fastda.methods.self_training import (
    STRONG_PASS,
    WEAK_PASS,
    SelfTrainingSettings,
    check_image_input,
    compute_fixmatch_terms,
)
from fastda.models.architecture import Architecture
from fastda.models.passes import BOTH, SOURCE, TARGET, report_predictions
from fastda.pipelines.loaders.data_loader import Batch


class FixMatch(SingleHypothesisMethod):
    """Sohn et al., "FixMatch: Simplifying Semi-Supervised Learning with Consistency and Confidence", NeurIPS 2020."""

    @dataclass(frozen=True)
    class Settings(SelfTrainingSettings):
        lambda_fm: float = setting(1.0, "Weight of the self-training term.")
        label_smoothing: float = setting(0.05, "Label smoothing of the source cross-entropy.", lt=1)
        shared_statistics: bool = setting(False, "Compute batch statistics over both domains jointly.")
        close_up: float = setting(0.0, "Source only: maximum log-scale of an additional zoom-in.", le=2)
        narrow: float = setting(0.0, "Source only: maximum log-scale of a horizontal squeeze.", le=2)
        neighbours: float = setting(0.0, "Source only: probability of a distractor image on each side.", le=1)

        @property
        def source_strength(self) -> Strength:
            """The source augmentation, which can be stronger than the target's because its labels are ground truth."""
            return self.strong._replace(close_up=self.close_up, narrow=self.narrow, neighbours=self.neighbours)

    @classmethod
    def check(cls, architecture: Architecture) -> None:
        check_image_input(architecture, "method=fixmatch")

    def step(self, batch: Batch, run: Runner) -> Iterator[Update]:
        settings, forward = self.settings, self.network.forward_augmented
        source = get_domain_images(batch, SOURCE), settings.source_strength
        target = get_domain_images(batch, TARGET)
        domains = BOTH if settings.shared_statistics else TARGET
        weak_inputs = [(source[0], settings.weak), (target, settings.weak)][domains.start :]
        with torch.no_grad():  # weakly augmented images are closest to test inputs, so they set the running statistics
            teacher = forward(weak_inputs, WEAK_PASS, domains, statistics_domain=TARGET, share_statistics=True)
        if settings.lambda_fm:
            strong_inputs = [source, (target, settings.strong)]
            logits = forward(strong_inputs, STRONG_PASS, BOTH, share_statistics=settings.shared_statistics)
            report_predictions(logits[0])
            source_logits, student = logits.unbind(1)
            terms = compute_fixmatch_terms(teacher[:, -1], student, settings, run.progress, batch.shares)
        else:
            source_logits, terms = forward([source], STRONG_PASS, SOURCE)[:, 0], []
        source_loss = cross_entropy(source_logits[0], batch.labels, label_smoothing=settings.label_smoothing)
        yield {"all": [Term("classification", source_loss), *terms]}
