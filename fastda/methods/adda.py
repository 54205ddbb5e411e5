"""ADDA: trains the network's target logits to be indistinguishable from a frozen copy's source logits."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import nn

from fastda.config.fields import setting
from fastda.kernels import private
from fastda.losses import domain_loss
from fastda.methods.base import Method, Phase, Runner, Term, Update
from fastda.methods.parts import copy_frozen, get_domain_images, positive_label_loss
from fastda.methods.staged import TwoPhaseMethod
from fastda.models.adversaries import build_perceptron
from fastda.models.architecture import Architecture
from fastda.models.layers import run_layers
from fastda.models.passes import CLEAN, SOURCE, TARGET, forward_pass
from fastda.pipelines.loaders.data_loader import Batch


class Adda(TwoPhaseMethod):
    """Tzeng et al., "Adversarial Discriminative Domain Adaptation", CVPR 2017."""

    @dataclass(frozen=True)
    class Settings(Method.Settings):
        source_phase: float = setting(0.5, "Fraction of the run that trains on the source only.", lt=1)
        adaptation_rate: float = setting(0.2, "Learning-rate multiplier of the second phase.", gt=0)
        adversary_width: int = setting(500, "Width of the discriminator's hidden layers.", ge=1, le=16_384)

    def __init__(self, settings: Settings, architecture: Architecture) -> None:
        super().__init__(settings, architecture)
        width = settings.adversary_width
        self.discriminator = build_perceptron(architecture.class_count, width, width, 1)
        self.source_model = copy_frozen(self.network.members[0])  # `network` becomes the target model

    def groups(self) -> Mapping[str, Iterable[nn.Parameter]]:
        return self.get_network_groups() | {"D": self.discriminator.parameters()}

    def phases(self) -> list[Phase]:
        source_phase, adaptation_phase = super().phases()
        return [source_phase, adaptation_phase._replace(rate=self.settings.adaptation_rate)]

    def source_step(self, batch: Batch, run: Runner) -> Iterator[Update]:
        yield from super().source_step(batch, run)
        with torch.no_grad():  # copy after every step, so that the copy is current whenever the phase ends
            private.foreach_copy_(list(self.source_model.parameters()), list(self.network.parameters()))

    def step(self, batch: Batch, run: Runner) -> Iterator[Update]:
        with torch.no_grad(), forward_pass(CLEAN, domains=SOURCE):
            layers = [*self.source_model.features, *self.source_model.head]
            source = run_layers(layers, get_domain_images(batch, SOURCE))
        target = self.network.clean(self.network.start(get_domain_images(batch, TARGET), TARGET)).logits[0, 0]
        source_logits, target_logits = self.discriminator(torch.cat([source, target])).view(2, -1)
        yield {
            "D": [Term("discriminator", domain_loss(source_logits, target_logits))],
            ("G", "F"): [Term("alignment", positive_label_loss(target_logits))],  # target samples with the source label
        }
