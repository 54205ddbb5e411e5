"""CDAN: DANN with a discriminator on the outer product of the predicted probabilities and the features."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastda.config.fields import setting
from fastda.kernels.losses.loss_op import upcast
from fastda.losses import domain_loss
from fastda.methods.dann import Dann
from fastda.methods.parts import compute_entropy_weights
from fastda.models.architecture import Architecture
from fastda.models.heads import build_domain_discriminator

SKETCH_SIZE = 1024  # dimension of the random projection of an outer product above `largest_product`


class Cdan(Dann):
    """Long et al., "Conditional Adversarial Domain Adaptation", NeurIPS 2018."""

    @dataclass(frozen=True)
    class Settings(Dann.Settings):
        largest_product: int = setting(4096, "Size above which the outer product is randomly projected.")
        entropy_weights: bool = setting(False, "Weight samples by prediction entropy (CDAN+E).")

    feature_map: Tensor
    class_map: Tensor

    def __init__(self, settings: Settings, architecture: Architecture) -> None:
        super().__init__(settings, architecture)
        if self.uses_sketch(architecture.class_count):
            self.register_buffer("feature_map", torch.randn(self.network.feature_size, SKETCH_SIZE))
            self.register_buffer("class_map", torch.randn(architecture.class_count, SKETCH_SIZE))

    def uses_sketch(self, class_count: int) -> bool:
        return bool(self.network.feature_size * class_count > self.settings.largest_product)

    def build_discriminator(self, class_count: int) -> nn.Module:
        size = SKETCH_SIZE if self.uses_sketch(class_count) else self.network.feature_size * class_count
        return build_domain_discriminator(size, self.settings.adversary_width)

    def discriminator_loss(self, features: Tensor, logits: Tensor) -> Tensor:
        p = upcast(logits).softmax(-1)
        if self.uses_sketch(p.shape[1]):
            joint_features = (upcast(features) @ self.feature_map) * (p @ self.class_map) * SKETCH_SIZE**-0.5
        else:
            joint_features = (p.to(features.dtype)[:, :, None] * features[:, None]).flatten(1)
        source, target = self.discriminator(joint_features).view(2, -1)
        if not self.settings.entropy_weights:
            return domain_loss(source, target)
        return (compute_entropy_weights(logits) * F.softplus(upcast(torch.cat([-source, target])))).mean()
