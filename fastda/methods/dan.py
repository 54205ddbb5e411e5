"""DAN: minimises the multi-kernel maximum mean discrepancy (MMD) between the domains' features."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from fastda.config.fields import setting
from fastda.kernels.losses.loss_op import upcast
from fastda.methods.base import Method, Runner, Term, Update
from fastda.methods.parts import SingleHypothesisMethod, compute_source_term
from fastda.models.classifier import flat
from fastda.pipelines.loaders.data_loader import Batch


class Dan(SingleHypothesisMethod):
    """Long et al., "Learning Transferable Features with Deep Adaptation Networks", ICML 2015."""

    @dataclass(frozen=True)
    class Settings(Method.Settings):
        trade_off: float = setting(1.0, "Weight of the squared MMD.")

    def step(self, batch: Batch, run: Runner) -> Iterator[Update]:
        view = self.network.clean(self.network.start(batch.images))
        source_term = compute_source_term(view, batch)
        yield {"all": [source_term, Term("mmd", squared_mmd(flat(view.features)), self.settings.trade_off)]}


def squared_mmd(features: Tensor) -> Tensor:
    """Return the unbiased estimate of the squared MMD from `features` [2B, D], source rows first. It can be negative.

    The kernel is the sum of five Gaussians with variances from 1/8 to 2 times the mean squared distance.
    """
    x, batch_size = upcast(features), len(features) // 2
    x = x - x.detach().mean(0)  # centring preserves distances and avoids catastrophic cancellation below
    gram = x @ x.T
    distances = gram.diagonal()[:, None] + gram.diagonal() - 2 * gram
    bandwidths = torch.arange(-3, 2, dtype=x.dtype, device=x.device).exp2().view(-1, 1, 1)
    kernel = torch.exp(distances / (-2 * bandwidths * distances.detach().mean().clamp(min=1e-12))).sum(0)
    block_sums = kernel.view(2, batch_size, 2, batch_size).sum((1, 3))  # one sum per pair of domains
    within_domain_sum = block_sums.diagonal().sum() - 2 * batch_size * len(bandwidths)  # excludes the terms k(x, x)
    return within_domain_sum / (batch_size * (batch_size - 1)) - 2 * block_sums[0, 1] / batch_size**2
