"""GTA: a conditional GAN generates source-like images from the features of either domain."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastda.config.fields import setting
from fastda.kernels.random import normal
from fastda.losses import cross_entropy
from fastda.methods.base import Method, Runner, Term, Update
from fastda.methods.parts import FeatureAlignmentMethod, compute_source_term, positive_label_loss
from fastda.models import generative
from fastda.models.architecture import Architecture
from fastda.models.classifier import flat
from fastda.models.passes import BOTH, CLEAN, SOURCE, forward_pass, get_current_pass
from fastda.pipelines.loaders.data_loader import Batch

NOISE_STREAM = 253  # random stream id of the generator's noise


class Gta(FeatureAlignmentMethod):
    """Sankaranarayanan et al., "Generate To Adapt", CVPR 2018."""

    @dataclass(frozen=True)
    class Settings(Method.Settings):
        trade_off: float = setting(0.1, "Weight of the GAN losses in the network's objective.")
        target_weight: float = setting(0.3, "Relative weight of the adversarial loss on the target.")
        noise_size: int = setting(512, "Dimension of the generator's noise input.", ge=1, le=16_384)
        decoder_width: int = setting(16, "Base channel count of the GAN's networks.", ge=1, le=1024)

    def __init__(self, settings: Settings, architecture: Architecture) -> None:
        super().__init__(settings, architecture)
        self.class_count = architecture.class_count
        shape, width = architecture.preprocess.shape, settings.decoder_width
        latent_size = self.network.feature_size + self.class_count + 1 + settings.noise_size
        self.generator = generative.build_decoder(latent_size, width, shape)
        # real/fake logit, then class logits
        self.discriminator = generative.build_encoder(shape, width, 1 + self.class_count)

    def groups(self) -> Mapping[str, Iterable[nn.Parameter]]:
        modules = {"network": self.network, "generator": self.generator, "D": self.discriminator}
        return {name: module.parameters() for name, module in modules.items()}

    def step(self, batch: Batch, run: Runner) -> Iterator[Update]:
        settings, labels = self.settings, batch.labels
        view = self.network.clean(self.network.start(batch.images))
        generated = self.generator(self.build_latent(flat(view.features), labels))

        with forward_pass(CLEAN, domains=SOURCE):
            real = self.discriminator(generative.downsample_inputs(view.get_images(SOURCE)))
        yield {
            "D": [
                Term("real", positive_label_loss(real[:, 0])),
                Term("real_classification", cross_entropy(real[:, 1:], labels)),
                Term("fake", positive_label_loss(-self.discriminator(generated.detach())[:, 0]), 1.0, 2),
            ]
        }

        with forward_pass(CLEAN, domains=BOTH, frozen=True):
            source, target = self.discriminator(generated).chunk(2)
        class_loss = cross_entropy(source[:, 1:], labels)
        generator_term = Term("generator", positive_label_loss(source[:, 0]))
        yield {
            "generator": [generator_term, Term("drawn_classification", class_loss)],
            "network": [
                compute_source_term(view, batch),
                Term("drawn_classification", class_loss, settings.trade_off),
                Term("alignment", positive_label_loss(target[:, 0]), settings.trade_off * settings.target_weight),
            ],
        }

    def build_latent(self, features: Tensor, labels: Tensor) -> Tensor:
        """Concatenate `features`, one-hot `labels` and noise. Target rows get the extra class index `class_count`."""
        labels = F.pad(labels, (0, len(labels)), value=self.class_count)
        one_hot = labels[:, None] == torch.arange(self.class_count + 1, device=labels.device)
        stream = get_current_pass().get_random_stream(NOISE_STREAM)
        noise = normal(stream, len(labels) // 2 * self.settings.noise_size).view(len(labels), -1)
        return torch.cat([features, one_hot.to(features.dtype), noise.to(features.dtype)], 1)
