"""The base class of methods that train on the source first and adapt in a second phase."""

from collections.abc import Iterator
from typing import Any

from fastda.methods.base import Phase, Runner, Term, Update
from fastda.methods.parts import SingleHypothesisMethod, compute_source_term, get_domain_images
from fastda.models.architecture import Architecture
from fastda.models.ensemble import View
from fastda.models.passes import SOURCE
from fastda.pipelines.loaders.data_loader import Batch


class TwoPhaseMethod(SingleHypothesisMethod):
    """A subclass declares the setting `source_phase`, and the parameter groups "G" and "F" of the network."""

    def __init__(self, settings: Any, architecture: Architecture) -> None:
        super().__init__(settings, architecture)
        self.source_steps = round(architecture.config.steps * settings.source_phase)

    def phases(self) -> list[Phase]:
        return [Phase(self.settings.source_phase, self.source_step), Phase(1 - self.settings.source_phase, self.step)]

    def source_step(self, batch: Batch, run: Runner) -> Iterator[Update]:
        yield {("G", "F"): self.compute_source_terms(self.run_source_pass(batch), batch)}

    def run_source_pass(self, batch: Batch) -> View:
        """Run the clean pass on the source only, which then also provides the running statistics."""
        return self.network.clean(self.network.start(get_domain_images(batch, SOURCE), SOURCE, SOURCE))

    def compute_source_terms(self, view: View, batch: Batch) -> list[Term]:
        return [compute_source_term(view, batch)]
