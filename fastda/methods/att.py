"""ATT: two heads pseudo-label the target for a third head, which is used for prediction."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fastda.config.fields import setting
from fastda.errors import UserError
from fastda.kernels.losses.loss_op import upcast
from fastda.losses import cross_entropy
from fastda.methods.base import Method, Runner, Term, Update
from fastda.methods.parts import copy_frozen, get_domain_images, run_auxiliary_head
from fastda.methods.staged import TwoPhaseMethod
from fastda.models.architecture import Architecture
from fastda.models.classifier import flat
from fastda.models.ensemble import View
from fastda.models.layers import Noise, run_layers
from fastda.models.passes import CLEAN, TARGET, forward_pass, get_additional_pass_ids, get_current_pass
from fastda.pipelines.loaders.data_loader import Batch

IGNORE_INDEX = -100  # label of the rows that the cross-entropy ignores


class Att(TwoPhaseMethod):
    """Saito et al., "Asymmetric Tri-training for Unsupervised Domain Adaptation", ICML 2017."""

    @dataclass(frozen=True)
    class Settings(Method.Settings):
        source_phase: float = setting(0.5, "Fraction of the run that trains on the source only.", lt=1)
        rounds: int = setting(30, "Number of pseudo-labelling rounds.", ge=1)
        threshold: float = setting(0.9, "Confidence that one labelling head must exceed.", lt=1)
        overlap_weight: float = setting(0.01, "Weight of the labelling heads' orthogonality penalty.")

    @classmethod
    def check(cls, architecture: Architecture) -> None:
        if _get_first_weight(architecture.copy_for_method().build().head) is None:
            raise UserError("method=att trains three heads, but this model's head has no trainable weight matrix")

    def __init__(self, settings: Settings, architecture: Architecture) -> None:
        super().__init__(settings, architecture)
        self.labellers = nn.ModuleList(architecture.build().head for _ in range(2))
        self.snapshot = copy_frozen(self.get_noiseless_labellers())  # recomputes a round's pseudo-labels per batch
        self.round_length = max((architecture.config.steps - self.source_steps) // settings.rounds, 1)

    def get_noiseless_labellers(self) -> nn.ModuleList:
        """Return the feature extractor and both labelling heads, without their `Noise` layers."""
        modules = self.network.members[0].features, *self.labellers
        layer_lists = ([layer for layer in module.children() if not isinstance(layer, Noise)] for module in modules)
        return nn.ModuleList(nn.Sequential(*layers) for layers in layer_lists)

    def groups(self) -> Mapping[str, Iterable[nn.Parameter]]:
        return self.get_network_groups(*self.labellers)

    def before_step(self, step: int, averaged: Callable[[], AbstractContextManager[None]]) -> None:
        if (step - self.source_steps) % self.round_length == 0:
            self.snapshot.load_state_dict(self.get_noiseless_labellers().state_dict())

    def compute_source_terms(self, view: View, batch: Batch) -> list[Term]:
        return [*super().compute_source_terms(view, batch), *self.compute_labeller_terms(view, batch.labels)]

    def step(self, batch: Batch, run: Runner) -> Iterator[Update]:
        pseudo_labels = self.predict_pseudo_labels(batch)
        view = self.network.clean(self.network.start(batch.images))
        yield {
            ("G", "F"): [
                Term("target_classification", _masked_cross_entropy(view.logits[0, 1], pseudo_labels)),
                *self.compute_labeller_terms(view, torch.cat([batch.labels, pseudo_labels])),
                Term("labelled_share", (pseudo_labels != IGNORE_INDEX).float().mean(), 0),
            ]
        }

    @torch.no_grad()
    def predict_pseudo_labels(self, batch: Batch) -> Tensor:
        """Return labels [B]: the class if both heads agree and one exceeds `threshold`, otherwise `IGNORE_INDEX`."""
        extractor, *heads = self.snapshot.children()
        with forward_pass(CLEAN, domains=TARGET):
            features = run_layers(extractor.children(), get_domain_images(batch, TARGET))
            logits = torch.stack([run_layers(h.children(), features) for h in heads])
            confidence, labels = upcast(logits).softmax(-1).max(-1)
        is_accepted = (labels[0] == labels[1]) & (confidence.amax(0) > self.settings.threshold)
        return labels[0].where(is_accepted, IGNORE_INDEX)

    def compute_labeller_terms(self, view: View, labels: Tensor) -> list[Term]:
        """Return both labelling heads' cross-entropies, and the orthogonality penalty on their first weights."""
        terms, weights = [], []
        for head, pass_id in zip(self.labellers, get_additional_pass_ids(2), strict=True):
            weight = _get_first_weight(head)
            assert isinstance(head, nn.Sequential) and weight is not None
            logits = run_auxiliary_head(head, view.features, pass_id, view.domains).flatten(0, 1)
            terms.append(Term("labellers", _masked_cross_entropy(logits, labels)))
            weights.append(upcast(flat(get_current_pass().read_weight(weight, low_precision=True))))
        return [*terms, Term("overlap", (weights[0] @ weights[1].T).abs().sum(1).mean(), self.settings.overlap_weight)]


def _get_first_weight(head: nn.Module) -> Tensor | None:
    return next((p for p in head.parameters() if p.dim() > 1 and p.requires_grad), None)


def _masked_cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """Return the mean cross-entropy over the rows whose label is not `IGNORE_INDEX`, or 0 if there are none."""
    return cross_entropy(logits, labels, "sum") / (labels != IGNORE_INDEX).sum().clamp(min=1)
