"""AdaBN: trains on the source only, and predicts with the target's batch-norm statistics.

All adaptation methods use those statistics too, so AdaBN is the control that isolates the effect of their losses.
"""

from collections.abc import Iterator

from fastda.losses import cross_entropy
from fastda.methods.base import Runner, Term, Update
from fastda.methods.parts import SingleHypothesisMethod
from fastda.pipelines.loaders.data_loader import Batch


class Adabn(SingleHypothesisMethod):
    """Li et al., "Revisiting Batch Normalization for Practical Domain Adaptation", 2016."""

    def step(self, batch: Batch, run: Runner) -> Iterator[Update]:
        source, _ = self.network.clean(self.network.start(batch.images)).logits[0]
        yield {"all": [Term("classification", cross_entropy(source, batch.labels))]}
