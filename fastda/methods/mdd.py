"""MDD: an adversarial head is trained to agree with the main head on the source and to disagree on the target."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from fastda.config.fields import setting
from fastda.kernels.losses.loss_op import upcast
from fastda.losses import cross_entropy
from fastda.methods.base import Method, Runner, Term, Update
from fastda.methods.parts import SingleHypothesisMethod, compute_source_term, ramp, reverse_gradient, run_auxiliary_head
from fastda.models.architecture import Architecture
from fastda.models.passes import BOTH, CLEAN
from fastda.pipelines.loaders.data_loader import Batch


class Mdd(SingleHypothesisMethod):
    """Zhang et al., "Bridging Theory and Algorithm for Domain Adaptation", ICML 2019."""

    @dataclass(frozen=True)
    class Settings(Method.Settings):
        trade_off: float = setting(0.1, "Final scale of the reversed gradient.")
        margin: float = setting(4.0, "Weight of the source disparity (the paper's gamma).")

    def __init__(self, settings: Settings, architecture: Architecture) -> None:
        super().__init__(settings, architecture)
        self.adversary = architecture.build().head

    def step(self, batch: Batch, run: Runner) -> Iterator[Update]:
        view = self.network.clean(self.network.start(batch.images))
        features = reverse_gradient(view.features, self.settings.trade_off * ramp(run.progress))
        source, target = run_auxiliary_head(self.adversary, features, CLEAN, BOTH)
        source_predictions, target_predictions = view.logits[0].argmax(-1)
        yield {
            "all": [
                compute_source_term(view, batch),
                Term("source_disparity", cross_entropy(source, source_predictions), self.settings.margin),
                Term("target_disparity", complementary_cross_entropy(target, target_predictions)),
            ]
        }


def complementary_cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """Return the mean of -log(1 - softmax(`logits`)[label]), computed stably for probabilities near 1."""
    logits = upcast(logits)
    return (logits.logsumexp(-1) - logits.scatter(-1, labels[:, None], -math.inf).logsumexp(-1)).mean()
