"""MCD: two heads maximise their discrepancy on the target, and the feature extractor minimises it."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fastda.config.fields import setting
from fastda.losses import cross_entropy, discrepancy
from fastda.methods.base import Method, Runner, Term, Update
from fastda.methods.parts import SingleHypothesisMethod, get_domain_images, run_auxiliary_head
from fastda.models.architecture import Architecture
from fastda.models.passes import CLEAN, SOURCE, TARGET, get_additional_pass_ids
from fastda.pipelines.loaders.data_loader import Batch


class Mcd(SingleHypothesisMethod):
    """Saito et al., "Maximum Classifier Discrepancy for Unsupervised Domain Adaptation", CVPR 2018."""

    @dataclass(frozen=True)
    class Settings(Method.Settings):
        trade_off: float = setting(1.0, "Weight of the discrepancy between the two heads.")
        feature_steps: int = setting(4, "Repetitions of step C, the feature update.", ge=1, le=100)

    def __init__(self, settings: Settings, architecture: Architecture) -> None:
        super().__init__(settings, architecture)
        self.second = architecture.build().head

    def groups(self) -> Mapping[str, Iterable[nn.Parameter]]:
        return self.get_network_groups(self.second)

    def step(self, batch: Batch, run: Runner) -> Iterator[Update]:
        trade_off = self.settings.trade_off
        source, target = get_domain_images(batch, SOURCE), get_domain_images(batch, TARGET)
        pass_ids = get_additional_pass_ids(self.settings.feature_steps)

        # Step A: train the feature extractor and both heads on the source.
        features = self.network.run_features(source, CLEAN, SOURCE)
        yield {("G", "F"): self.compute_source_terms(features, batch.labels, CLEAN)}

        # Step B: the heads maximise the target discrepancy while minimising the source loss.
        with torch.no_grad():
            features = self.network.run_features(source, pass_ids[0], SOURCE)
        view = self.network.clean(self.network.start(target, TARGET))
        loss = discrepancy(view.logits[0], run_auxiliary_head(self.second, view.features, CLEAN, TARGET))
        source_terms = self.compute_source_terms(features, batch.labels, pass_ids[0])
        yield {"F": [*source_terms, Term("discrepancy", loss, -trade_off)]}

        # Step C: G minimises the discrepancy. The first iteration reuses the features of step B.
        for pass_id in pass_ids:
            features = view.features if pass_id == pass_ids[0] else self.network.run_features(target, pass_id, TARGET)
            yield {"G": [Term("discrepancy", discrepancy(*self.run_heads(features, pass_id, TARGET)), trade_off)]}

    def run_heads(self, features: Tensor, pass_id: int, domain: range) -> tuple[Tensor, Tensor]:
        """Return the logits [B, K] of both heads."""
        first_logits = self.network.run_head(features, pass_id, domain)[0, 0]
        return first_logits, run_auxiliary_head(self.second, features, pass_id, domain)[0]

    def compute_source_terms(self, features: Tensor, labels: Tensor, pass_id: int) -> list[Term]:
        head_logits = self.run_heads(features, pass_id, SOURCE)
        return [Term("classification", cross_entropy(logits, labels)) for logits in head_logits]
