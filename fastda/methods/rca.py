"""RCA: one discriminator over (domain, class) pairs, with entropy minimisation and VAT."""

from collections.abc import Iterator

from fastda.losses import joint_cross_entropy
from fastda.methods.base import Runner, Term, Update
from fastda.methods.joint import Joint
from fastda.models.passes import CLEAN
from fastda.pipelines.loaders.data_loader import Batch


class Rca(Joint):
    """Cicek and Soatto, "Unsupervised Domain Adaptation via Regularized Conditional Alignment", ICCV 2019."""

    discriminator_count = 1

    def step(self, batch: Batch, run: Runner) -> Iterator[Update]:
        settings, view = self.settings, self.network.clean(self.network.start(batch.images))
        (smoothness,) = run.map(self.compute_smoothness_terms, [view], aside=True)
        source, target = self.run_discriminators(view.features, CLEAN)[0]
        predicted = view.logits.detach()[0, 1]
        yield {
            "D": [
                Term("joint_source", joint_cross_entropy(source, batch.labels, 0), settings.lambda_dsc),
                Term("joint_target", joint_cross_entropy(target, predicted, 1), settings.lambda_dtc),
            ],
            ("G", "F"): [
                *self.compute_predictor_terms(view, batch.labels),
                *smoothness,
                # Alignment: the same class with the opposite domain label.
                Term("source_alignment", joint_cross_entropy(source, batch.labels, 1), settings.lambda_dsa),
                Term("target_alignment", joint_cross_entropy(target, predicted, 0), settings.lambda_dta),
            ],
        }
