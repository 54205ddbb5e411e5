"""Base classes and helper functions that several methods share."""

import copy
from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastda.config.schema import PYTHON_OBJECT
from fastda.errors import UserError
from fastda.kernels.images import Images
from fastda.kernels.losses.loss_op import upcast
from fastda.losses import cross_entropy, entropy
from fastda.methods.base import Method, Term
from fastda.models.architecture import Architecture
from fastda.models.ensemble import View
from fastda.models.layers import run_layers
from fastda.models.passes import forward_pass
from fastda.pipelines.loaders.data_loader import Batch


class SingleHypothesisMethod(Method):
    """Base class of the methods whose `network` has one hypothesis."""

    def __init__(self, settings: Any, architecture: Architecture) -> None:
        super().__init__(settings, architecture)
        self.network = architecture.ensemble()

    def get_network_groups(self, *auxiliary_heads: nn.Module) -> dict[str, Iterable[nn.Parameter]]:
        """Return the parameter groups "G" (the feature extractor) and "F" (the head and `auxiliary_heads`)."""
        (member,) = self.network.members
        return {"G": member.features.parameters(), "F": nn.ModuleList([member.head, *auxiliary_heads]).parameters()}


class FeatureAlignmentMethod(SingleHypothesisMethod):
    """Base class of the methods that adapt only the feature extractor, which therefore must be trainable."""

    @classmethod
    def check(cls, architecture: Architecture) -> None:
        config = architecture.config
        if config.model != PYTHON_OBJECT:
            return
        if not any(p.requires_grad for p in architecture.copy_for_method().build().features.parameters()):
            raise UserError(
                f"method={config.method} adapts only the features, and this model's have no trainable parameters; "
                "unfreeze them, or choose a method that adapts the head, such as coda_bn, mcc, tat or att"
            )


def compute_source_term(view: View, batch: Batch) -> Term:
    """Return the first hypothesis's cross-entropy on the labelled source samples."""
    return Term("classification", cross_entropy(view.logits[0, 0], batch.labels))


def copy_frozen[Module: nn.Module](module: Module) -> Module:
    """Return a channels-last deep copy of `module` that requires no gradients. Its training mode is unchanged."""
    return copy.deepcopy(module).requires_grad_(False).to(memory_format=torch.channels_last)


def get_domain_images(batch: Batch, domain: range) -> Images:
    """Return the images of `domain` from a `batch` that contains both domains."""
    images, batch_size = batch.images, len(batch.labels)
    rows = slice(domain.start * batch_size, domain.stop * batch_size)
    if images.index is None:
        return images._replace(pool=images.pool[rows])
    return images._replace(index=images.index[rows])


def run_auxiliary_head(head: nn.Sequential, features: Tensor, pass_id: int, domains: range) -> Tensor:
    """Return the logits [d, B, K] of an additional `head` in the pass `pass_id`, with independent dropout masks."""
    with forward_pass(pass_id, hypotheses=range(1, 2), domains=domains):
        return run_layers(head, features).unflatten(0, (len(domains), -1))


def ramp(progress: Tensor) -> Tensor:
    """Return DANN's schedule 2 / (1 + exp(-10 p)) - 1 (Ganin et al., 2016) for `progress` p in [0, 1]."""
    return torch.tanh(5 * progress)


def linear_ramp(x: Tensor, interval: tuple[float, float]) -> Tensor:
    """Map `x` linearly from `interval = (start, end)` to [0, 1] and clamp. `start` may exceed `end`."""
    return ((x - interval[0]) / (interval[1] - interval[0])).clamp_(0, 1)


def reverse_gradient(x: Tensor, scale: Tensor) -> Tensor:
    """Return `x` unchanged, and multiply its gradient by `-scale` (a scalar tensor) in the backward pass."""
    return torch.lerp(x.detach(), x, -scale.to(x.dtype))


def positive_label_loss(logits: Tensor) -> Tensor:
    """Return the mean binary cross-entropy of discriminator `logits` against the label 1 ("source" or "real")."""
    return F.softplus(-upcast(logits)).mean()


def compute_entropy_weights(logits: Tensor) -> Tensor:
    """Return a detached weight 1 + exp(-entropy) per row of `logits`, normalised to a mean of 1."""
    weights = 1 + torch.exp(-entropy(logits.detach(), reduction="none"))
    return weights / weights.mean()
