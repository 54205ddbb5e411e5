"""MCC: minimises the class confusion of the target predictions."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from fastda.config.fields import setting
from fastda.kernels.losses.loss_op import upcast
from fastda.losses import cross_entropy
from fastda.methods.base import Method, Runner, Term, Update
from fastda.methods.parts import SingleHypothesisMethod, compute_entropy_weights
from fastda.pipelines.loaders.data_loader import Batch


class Mcc(SingleHypothesisMethod):
    """Jin et al., "Minimum Class Confusion for Versatile Domain Adaptation", ECCV 2020."""

    @dataclass(frozen=True)
    class Settings(Method.Settings):
        trade_off: float = setting(1.0, "Weight of the class confusion loss.")
        temperature: float = setting(2.5, "Softmax temperature of the target logits.", gt=0)

    def step(self, batch: Batch, run: Runner) -> Iterator[Update]:
        source, target = self.network.clean(self.network.start(batch.images)).logits[0]
        source_term = Term("classification", cross_entropy(source, batch.labels))
        confusion = class_confusion(target, self.settings.temperature, batch.shares)
        yield {"all": [source_term, Term("confusion", confusion, self.settings.trade_off)]}


def class_confusion(logits: Tensor, temperature: float, class_prior: Tensor | None = None) -> Tensor:
    """Return the mean off-diagonal fraction of the rows of C = P' W P, with P = softmax(`logits` / `temperature`).

    The rows of P sum to 1, so only the diagonal and row sums of C are needed, and the K x K matrix is not materialised.
    The unweighted mean assumes uniform classes; with `class_prior` [K], each class is weighted by its prior.
    """
    scaled = upcast(logits) / temperature
    p = scaled.softmax(-1)
    weighted = compute_entropy_weights(scaled)[:, None] * p
    purity = (weighted * p).sum(0) / weighted.sum(0).clamp(min=1e-20)
    return 1 - (purity.mean() if class_prior is None else (purity * class_prior).sum())
