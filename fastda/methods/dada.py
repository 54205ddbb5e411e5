"""DADA: adversarial training of the features G and the classifier F against two joint discriminators."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from fastda.config.fields import setting
from fastda.losses import cross_entropy, dual_joint_losses
from fastda.methods.base import Runner, Term, Update
from fastda.methods.joint import Joint
from fastda.methods.staged import TwoPhaseMethod
from fastda.models.passes import BOTH, CLEAN, SOURCE, TARGET, get_additional_pass_ids
from fastda.pipelines.loaders.data_loader import Batch


class Dada(Joint, TwoPhaseMethod):
    """Du et al., "Dual Adversarial Domain Adaptation", 2020."""

    @dataclass(frozen=True)
    class Settings(Joint.Settings):
        lambda_d: float = setting(1.0, "Weight of the discrepancy between the two discriminators.")
        source_phase: float = setting(0.1, "Fraction of the run spent in step 1 (source only).", lt=1)
        freeze_features: bool = setting(False, "Freeze G in step 2, as in the paper, not the authors' code.")
        feature_steps: int = setting(4, "Repetitions of step 3; the paper uses 1.", ge=1, le=100)

    discriminator_count = 2

    def source_step(self, batch: Batch, run: Runner) -> Iterator[Update]:
        """Step 1, Eq. 19. Among the 2K discriminator outputs, a source sample's index is its class label."""
        view = self.run_source_pass(batch)
        joint_logits = self.run_discriminators(view.features, CLEAN, SOURCE)[:, 0]
        terms = self.compute_source_terms(view, batch)
        joint_loss = cross_entropy(joint_logits, batch.labels.expand(2, -1))
        yield {("G", "F", "D"): [*terms, Term("joint_source", joint_loss, self.settings.lambda_dsc, 2)]}

    def step(self, batch: Batch, run: Runner) -> Iterator[Update]:
        settings, labels, lambda_d = self.settings, batch.labels, self.settings.lambda_d

        # Step 2, Eq. 20. The discriminators take detached features, so all groups share one backward pass.
        view = self.network.clean(self.network.start(batch.images))
        compute_smoothness = partial(self.compute_smoothness_terms, head_only=settings.freeze_features)
        (smoothness,) = run.map(compute_smoothness, [view], aside=True)
        predicted = view.logits.detach()[0, 1]
        source, target = self.run_discriminators(view.features.detach(), CLEAN).unbind(1)
        yield {
            ("F", "D") if settings.freeze_features else ("G", "F", "D"): [
                *self.compute_predictor_terms(view, labels),
                *smoothness,
                *_compute_joint_terms("joint_source", source, labels, 0, settings.lambda_dsc, -lambda_d),
                *_compute_joint_terms("joint_target", target, predicted, 1, settings.lambda_dtc, -lambda_d),
            ]
        }

        # Step 3, Eq. 24: same class, opposite domain label. Step 2's features are reused until G is updated.
        for iteration, pass_id in enumerate(get_additional_pass_ids(settings.feature_steps)):
            reuse_features = settings.freeze_features and not iteration
            features = view.features if reuse_features else self.network.run_features(batch.images, pass_id, BOTH)
            with torch.no_grad():
                predicted = self.network.run_head(view.select_rows(features, TARGET), pass_id, TARGET)[0, 0]
            source, target = self.run_discriminators(features, pass_id, frozen=True).unbind(1)
            yield {
                "G": [
                    *_compute_joint_terms("source_alignment", source, labels, 1, settings.lambda_dsa, lambda_d),
                    *_compute_joint_terms("target_alignment", target, predicted, 0, settings.lambda_dta, lambda_d),
                ]
            }


def _compute_joint_terms(
    name: str, logits: Tensor, labels: Tensor, domain: int, weight: float, lambda_d: float
) -> list[Term]:
    """Return both discriminators' cross-entropies and their discrepancy, from one domain's logits [2, B, 2K]."""
    first, second = logits
    first_loss, second_loss, discrepancy = dual_joint_losses(first, second, labels, domain)
    # Eq. 12 divides by K, where `discrepancy` is the mean over 2K.
    discrepancy_term = Term("discrepancy", discrepancy, 2 * lambda_d)
    return [Term(name, first_loss, weight), Term(name, second_loss, weight), discrepancy_term]
