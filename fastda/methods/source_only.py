"""Supervised training on the source domain only: the control for all adaptation methods."""

from collections.abc import Iterator

from fastda.losses import cross_entropy
from fastda.methods.base import Runner, Term, Update
from fastda.methods.parts import SingleHypothesisMethod
from fastda.models.passes import SOURCE
from fastda.pipelines.loaders.data_loader import Batch


class SourceOnly(SingleHypothesisMethod):
    uses_target = False

    def step(self, batch: Batch, run: Runner) -> Iterator[Update]:
        # Running statistics come from the source; the target's would make this AdaBN.
        view = self.network.clean(self.network.start(batch.images, SOURCE, statistics_domain=SOURCE))
        yield {"all": [Term("classification", cross_entropy(view.logits.flatten(0, 2), batch.labels))]}
