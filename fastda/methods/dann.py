"""DANN: a domain discriminator behind a gradient reversal layer."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor, nn

from fastda.config.fields import setting
from fastda.losses import domain_loss
from fastda.methods.base import Method, Runner, Term, Update
from fastda.methods.parts import SingleHypothesisMethod, compute_source_term, ramp, reverse_gradient
from fastda.models.architecture import Architecture
from fastda.models.classifier import flat
from fastda.models.heads import build_domain_discriminator
from fastda.pipelines.loaders.data_loader import Batch


class Dann(SingleHypothesisMethod):
    """Ganin et al., "Domain-Adversarial Training of Neural Networks", JMLR 2016."""

    @dataclass(frozen=True)
    class Settings(Method.Settings):
        trade_off: float = setting(1.0, "Final scale of the reversed gradient.")
        adversary_width: int = setting(1024, "Width of the discriminator's hidden layers.", ge=1, le=16_384)

    def __init__(self, settings: Settings, architecture: Architecture) -> None:
        super().__init__(settings, architecture)
        self.discriminator = self.build_discriminator(architecture.class_count)

    def step(self, batch: Batch, run: Runner) -> Iterator[Update]:
        view = self.network.clean(self.network.start(batch.images))
        features = reverse_gradient(flat(view.features), self.settings.trade_off * ramp(run.progress))
        source_term = compute_source_term(view, batch)
        discriminator_loss = self.discriminator_loss(features, view.logits.detach().flatten(0, 2))
        yield {"all": [source_term, Term("discriminator", discriminator_loss)]}

    def build_discriminator(self, class_count: int) -> nn.Module:
        return build_domain_discriminator(self.network.feature_size, self.settings.adversary_width)

    def discriminator_loss(self, features: Tensor, logits: Tensor) -> Tensor:
        """Return the domain loss from `features` [2B, D] and classifier `logits` [2B, K], source rows first."""
        return domain_loss(*self.discriminator(features).view(2, -1))
