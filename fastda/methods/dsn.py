"""DSN: classifies from shared features, and reconstructs the input from shared and domain-private features."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastda.config.fields import setting
from fastda.kernels.losses.loss_op import upcast
from fastda.losses import domain_loss
from fastda.methods.base import Method, Runner, Term, Update
from fastda.methods.parts import FeatureAlignmentMethod
from fastda.methods.staged import TwoPhaseMethod
from fastda.models import generative
from fastda.models.adversaries import build_perceptron
from fastda.models.architecture import Architecture
from fastda.models.classifier import flat
from fastda.models.passes import BOTH, CLEAN, SOURCE, TARGET, forward_pass
from fastda.pipelines.loaders.data_loader import Batch


class Dsn(TwoPhaseMethod, FeatureAlignmentMethod):
    """Bousmalis et al., "Domain Separation Networks", NeurIPS 2016."""

    @dataclass(frozen=True)
    class Settings(Method.Settings):
        source_phase: float = setting(0.1, "Fraction of the run that trains on the source only.", lt=1)
        reconstruction_weight: float = setting(0.05, "Weight of each domain's scale-invariant MSE.")
        difference_weight: float = setting(0.05, "Weight of the shared/private correlation penalty.")
        trade_off: float = setting(0.25, "Weight of the domain discriminator's loss.")
        adversary_width: int = setting(100, "Width of the discriminator's hidden layer.", ge=1, le=16_384)
        decoder_width: int = setting(16, "Base channel count of the encoders and decoder.", ge=1, le=1024)

    def __init__(self, settings: Settings, architecture: Architecture) -> None:
        super().__init__(settings, architecture)
        feature_size = self.network.feature_size
        shape, width = architecture.preprocess.shape, settings.decoder_width
        self.discriminator = build_perceptron(feature_size, settings.adversary_width, 1)
        self.private = nn.ModuleList(generative.build_encoder(shape, width, feature_size) for _ in BOTH)
        self.decoder = generative.build_decoder(feature_size, width, shape)

    def groups(self) -> Mapping[str, Iterable[nn.Parameter]]:
        autoencoder = [*self.private.parameters(), *self.decoder.parameters()]
        return self.get_network_groups() | {"D": self.discriminator.parameters(), "autoencoder": autoencoder}

    def step(self, batch: Batch, run: Runner) -> Iterator[Update]:
        settings, view = self.settings, self.network.clean(self.network.start(batch.images))
        inputs, shared, private = generative.downsample_inputs(view.get_images(BOTH)), flat(view.features), []
        for encoder, domain in zip(self.private, (SOURCE, TARGET), strict=True):
            with forward_pass(CLEAN, domains=domain):
                private.append(encoder(view.select_rows(inputs, domain)))
        error = upcast(self.decoder(shared + torch.cat(private))) - inputs
        # Gradient reversal: the value of `shared` with a negated gradient.
        source_logits, target_logits = self.discriminator(2 * shared.detach() - shared).view(2, -1)
        yield {
            ("G", "F", "D", "autoencoder"): [
                *self.compute_source_terms(view, batch),
                Term("discriminator", domain_loss(source_logits, target_logits), settings.trade_off),
                # The paper's scale-invariant MSE, which is invariant to a constant offset.
                Term("reconstruction", flat(error).var(1, correction=0).mean(), settings.reconstruction_weight, 2),
                Term("difference", difference_loss(shared.chunk(2), private), settings.difference_weight, 2),
            ]
        }


def difference_loss(shared: Iterable[Tensor], private: Iterable[Tensor]) -> Tensor:
    """Return the mean over domains of |S' P|^2 / B^2, for centred S and P [B, D] with L2-normalised rows.

    This equals the mean elementwise product of their B x B Gram matrices, so no D x D matrix is materialised.
    """
    x = upcast(torch.stack([*shared, *private]))
    x = F.normalize(x - x.mean(1, keepdim=True), dim=2, eps=1e-6)
    shared_gram, private_gram = (x @ x.mT).chunk(2)
    return (shared_gram * private_gram).mean()
