"""VADA: L_y + lambda_d L_d + lambda_sv L_vt(source) + lambda_ce (L_ce + L_vt)(target)."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import chain

import torch
from torch import Tensor, nn

from fastda.config.fields import setting
from fastda.losses import cross_entropy, domain_loss, entropy
from fastda.methods.base import Method, Runner, Term, Update
from fastda.methods.parts import get_domain_images
from fastda.methods.self_training import SelfTrainingSettings, check_image_input, compute_fixmatch_from_view
from fastda.methods.smoothness import VatSettings, mixup_terms, vat_terms
from fastda.models.architecture import Architecture
from fastda.models.classifier import flat
from fastda.models.ensemble import Ensemble, View, concatenate
from fastda.models.passes import TARGET
from fastda.models.vada_net import build_kaiming_linear
from fastda.pipelines.loaders.data_loader import Batch


class Vada(Method):
    """Shu et al., "A DIRT-T Approach to Unsupervised Domain Adaptation", ICLR 2018."""

    @dataclass(frozen=True)
    class Settings(VatSettings, SelfTrainingSettings):
        lambda_d: float = setting(0.01, "Weight of the domain alignment loss; 0 omits the discriminators.")
        lambda_sv: float = setting(1.0, "Weight of VAT on the source.")
        lambda_ce: float = setting(0.01, "Weight of the target entropy, VAT and mixup terms.")
        mixup: bool = setting(False, "Add the virtual mixup terms.")
        lambda_sm: float = setting(1.0, "Weight of virtual mixup on the source.")

    def __init__(self, settings: Settings, architecture: Architecture) -> None:
        super().__init__(settings, architecture)
        if settings.lambda_fm:
            check_image_input(architecture, f"lambda_fm={settings.lambda_fm}")
        self.network = self.build_ensemble(architecture)
        self.discriminators = nn.ModuleList(
            nn.Sequential(build_kaiming_linear(self.network.feature_size, 100), nn.ReLU(), build_kaiming_linear(100, 1))
            for _ in self.network.members
            if settings.lambda_d
        )

    def build_ensemble(self, architecture: Architecture) -> Ensemble:
        return architecture.ensemble()

    def groups(self) -> Mapping[str, Iterable[nn.Parameter]]:
        return {"f": self.network.parameters(), "d": self.discriminators.parameters()}

    def step(self, batch: Batch, run: Runner) -> Iterator[Update]:
        settings, count = self.settings, len(self.network.members)
        views = run.map(partial(self.network.clean, self.network.start(batch.images)), self.network.partitions)
        terms = list(chain.from_iterable(run.map(self.compute_smoothness_terms, views, aside=True)))
        if settings.lambda_fm:
            images = get_domain_images(batch, TARGET)
            self_train = partial(compute_fixmatch_from_view, self.network, images, settings, run, batch)
            terms += chain.from_iterable(run.map(self_train, views, aside=True))

        source, target = concatenate([view.logits for view in views]).unbind(1)  # each [hypotheses, B, K]
        terms.append(Term("classification", cross_entropy(source, batch.labels.expand(count, -1)), 1.0, count))
        if settings.lambda_ce:
            terms.append(Term("entropy", entropy(target), settings.lambda_ce, count))
        terms += self.compute_pair_terms(views, target)
        if not settings.lambda_d:
            yield {"f": terms}
            return
        source_logits, target_logits = concatenate(run.map(self.run_discriminators, views)).unbind(1)
        terms.append(Term("alignment", domain_loss(target_logits, source_logits), settings.lambda_d, count))
        yield {"d": [Term("discriminator", domain_loss(source_logits, target_logits), 1.0, count)], "f": terms}

    def compute_smoothness_terms(self, view: View) -> list[Term]:
        settings = self.settings
        terms = vat_terms(self.network, view, settings.vat_radius, (settings.lambda_sv, settings.lambda_ce))
        if settings.mixup:
            terms += mixup_terms(self.network, view, (settings.lambda_sm, settings.lambda_ce))
        return terms

    def run_discriminators(self, view: View) -> Tensor:
        """Apply each hypothesis's discriminator to its features. Returns source-domain logits [h, 2, B]."""
        features = flat(view.features)
        chunks = torch.chunk(features, len(view.hypotheses)) if len(view.hypotheses) > 1 else [features]
        logits = [self.discriminators[h](x).view(1, 2, -1) for h, x in zip(view.hypotheses, chunks, strict=True)]
        return concatenate(logits)

    def compute_pair_terms(self, views: list[View], target: Tensor) -> list[Term]:
        """Return the loss terms between pairs of hypotheses. VADA has one hypothesis and therefore none."""
        return []
