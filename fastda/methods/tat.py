"""TAT: freezes the features, and trains the classifier on adversarial examples that span the domain gap."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fastda.config.fields import setting
from fastda.kernels.losses.loss_op import upcast
from fastda.losses import cross_entropy, domain_loss, entropy
from fastda.methods.base import Method, Runner, Term, Update
from fastda.methods.staged import TwoPhaseMethod
from fastda.models.adversaries import build_perceptron
from fastda.models.architecture import Architecture
from fastda.models.classifier import flat
from fastda.models.passes import ADVERSARIAL, BOTH, SOURCE, forward_pass, get_additional_pass_ids
from fastda.pipelines.loaders.data_loader import Batch


class Tat(TwoPhaseMethod):
    """Liu et al., "Transferable Adversarial Training: A General Approach to Adapting Deep Classifiers", ICML 2019."""

    @dataclass(frozen=True)
    class Settings(Method.Settings):
        source_phase: float = setting(0.8, "Fraction of the run that trains the feature extractor.", lt=1)
        ascent_steps: int = setting(5, "Gradient ascent steps per adversarial example.", ge=1, le=100)
        ascent_rate: float = setting(0.1, "Ascent step size, relative to the features' mean square.")
        pull_back: float = setting(0.4, "Fraction by which the perturbation decays per ascent step.", le=1)
        trade_off: float = setting(1.0, "Weight of the target consistency loss.")
        entropy_weight: float = setting(0.1, "Weight of the target entropy.")
        adversary_width: int = setting(128, "Width of the discriminator's hidden layers.", ge=1, le=16_384)

    def __init__(self, settings: Settings, architecture: Architecture) -> None:
        super().__init__(settings, architecture)
        # Feature vectors are already frozen features, so the whole network is the classifier.
        self.vector_size = architecture.config.vector_size
        self.frozen_depth = 1 if self.vector_size else len(self.network.members[0].features)
        width = settings.adversary_width
        self.discriminator = build_perceptron(self.vector_size or self.network.feature_size, width, width, 1)

    def groups(self) -> Mapping[str, Iterable[nn.Parameter]]:
        (member,) = self.network.members
        layers = nn.Sequential(*member.features, *member.head)
        frozen, classifier = layers[: self.frozen_depth], layers[self.frozen_depth :]
        return {"G": frozen.parameters(), "F": classifier.parameters(), "D": self.discriminator.parameters()}

    @torch.no_grad()
    def before_step(self, step: int, averaged: Callable[[], AbstractContextManager[None]]) -> None:
        """Overwrite the EMA weights of G with its final weights, on which the classifier trains in the second phase."""
        if step == self.source_steps:
            final_weights = [weight.clone() for weight in self.groups()["G"]]
            with averaged():
                for average, weight in zip(self.groups()["G"], final_weights, strict=True):
                    average.copy_(weight)

    def step(self, batch: Batch, run: Runner) -> Iterator[Update]:
        settings, view = self.settings, self.network.clean(self.network.start(batch.images))
        features = view.get_images(BOTH) if self.vector_size else view.features.detach()
        perturbed = self.generate_transferable(features, batch.labels)
        source, target = view.logits[0]
        perturbed_logits = self.network(perturbed, ADVERSARIAL, range(1), BOTH, skip=self.frozen_depth)
        perturbed_source, perturbed_target = perturbed_logits[0]
        difference = upcast(perturbed_target).softmax(-1) - upcast(target).softmax(-1)
        yield {
            ("F", "D"): [
                Term("classification", cross_entropy(source, batch.labels)),
                Term("moved_classification", cross_entropy(perturbed_source, batch.labels)),
                Term("consistency", difference.square().sum(1).mean(), settings.trade_off),
                Term("entropy", entropy(target), settings.entropy_weight),
                Term("discriminator", self.discriminator_loss(features)),
                Term("moved_discriminator", self.discriminator_loss(perturbed)),
            ]
        }

    def discriminator_loss(self, features: Tensor) -> Tensor:
        return domain_loss(*self.discriminator(flat(features)).view(2, -1))

    def generate_transferable(self, features: Tensor, labels: Tensor) -> Tensor:
        """Perturb `features` by gradient ascent on the domain loss and the source cross-entropy, with an L2 penalty."""
        settings, batch_size, start = self.settings, len(labels), upcast(features)
        rate, delta = settings.ascent_rate * start.square().mean(), torch.zeros_like(start)  # scale-invariant step size
        for pass_id in get_additional_pass_ids(settings.ascent_steps):
            x = (start + delta).to(features.dtype).requires_grad_()
            logits = self.network(x[:batch_size], pass_id, range(1), SOURCE, skip=self.frozen_depth, frozen=True)[0, 0]
            with forward_pass(pass_id, frozen=True):
                loss = 2 * batch_size * self.discriminator_loss(x) + cross_entropy(logits, labels, "sum")
            delta = (1 - settings.pull_back) * delta + rate * torch.autograd.grad(loss, x)[0]
        return (start + delta).to(features.dtype)
