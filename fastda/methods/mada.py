"""MADA: DANN with one discriminator per class, whose input is scaled by that class's predicted probability."""

from dataclasses import dataclass

from torch import Tensor, nn

from fastda.config.fields import setting
from fastda.kernels.losses.loss_op import upcast
from fastda.losses import domain_loss
from fastda.methods.dann import Dann
from fastda.methods.parts import FeatureAlignmentMethod
from fastda.models.adversaries import ClassDiscriminators


class Mada(Dann, FeatureAlignmentMethod):
    """Pei et al., "Multi-Adversarial Domain Adaptation", AAAI 2018."""

    @dataclass(frozen=True)
    class Settings(Dann.Settings):
        adversary_width: int = setting(64, "Hidden width of each class's discriminator.", ge=1, le=16_384)

    def build_discriminator(self, class_count: int) -> nn.Module:
        return ClassDiscriminators(class_count, self.network.feature_size, self.settings.adversary_width)

    def discriminator_loss(self, features: Tensor, logits: Tensor) -> Tensor:
        """Return the sum of the K discriminators' losses."""
        source, target = self.discriminator(features, upcast(logits).softmax(-1)).chunk(2)
        return logits.shape[1] * domain_loss(source, target)
