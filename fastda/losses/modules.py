"""The losses as `nn.Module`s, which take their options in the constructor."""

from typing import Any

from torch import Tensor, nn

from fastda.kernels.losses.cross_entropy import cross_entropy, joint_cross_entropy
from fastda.kernels.losses.diversity import diversity
from fastda.kernels.losses.domain_loss import domain_loss
from fastda.kernels.losses.dual_joint import dual_joint_losses
from fastda.kernels.losses.entropy import entropy
from fastda.kernels.losses.l1 import discrepancy, l1_agreement
from fastda.kernels.losses.loss_op import Reduction, check_reduction
from fastda.kernels.losses.vat_divergence import vat_divergence
from fastda.kernels.losses.vat_perturb import vat_perturb
from fastda.losses.vat import Model, vat_loss


class _RowLoss(nn.Module):
    def __init__(self, reduction: Reduction = "mean") -> None:
        super().__init__()
        check_reduction(reduction)
        self.reduction = reduction


class _LabelLoss(_RowLoss):
    weight: Tensor | None

    def __init__(
        self,
        reduction: Reduction = "mean",
        *,
        weight: Tensor | None = None,
        ignore_index: int = -100,
        label_smoothing: float = 0.0,
    ) -> None:
        super().__init__(reduction)
        self.register_buffer("weight", weight)
        self.ignore_index, self.label_smoothing = ignore_index, label_smoothing

    def _get_options(self) -> dict[str, Any]:
        return {"weight": self.weight, "ignore_index": self.ignore_index, "label_smoothing": self.label_smoothing}


class L1Agreement(_RowLoss):
    """See `l1_agreement`."""

    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        return l1_agreement(a, b, self.reduction)


class Discrepancy(_RowLoss):
    """See `discrepancy`."""

    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        return discrepancy(a, b, self.reduction)


class Entropy(_RowLoss):
    """See `entropy`."""

    def forward(self, logits: Tensor) -> Tensor:
        return entropy(logits, self.reduction)


class VATDivergence(_RowLoss):
    """See `vat_divergence`."""

    def forward(self, clean: Tensor, perturbed: Tensor) -> Tensor:
        return vat_divergence(clean, perturbed, self.reduction)


class CrossEntropy(_LabelLoss):
    """See `cross_entropy`."""

    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        return cross_entropy(logits, labels, self.reduction, **self._get_options())


class JointCrossEntropy(_LabelLoss):
    """See `joint_cross_entropy`."""

    def forward(self, logits: Tensor, labels: Tensor, domain: int | Tensor) -> Tensor:
        return joint_cross_entropy(logits, labels, domain, self.reduction, **self._get_options())


class DualJointLosses(_LabelLoss):
    """See `dual_joint_losses`."""

    def forward(self, a: Tensor, b: Tensor, labels: Tensor, domain: int | Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return dual_joint_losses(a, b, labels, domain, self.reduction, **self._get_options())


class VATPerturb(nn.Module):
    """See `vat_perturb`."""

    def __init__(self, radius: float) -> None:
        super().__init__()
        self.radius = radius

    def forward(self, x: Tensor, direction: Tensor) -> Tensor:
        return vat_perturb(x, direction, self.radius)


class VATLoss(_RowLoss):
    """See `vat_loss`."""

    def __init__(
        self,
        radius: float | None = None,
        *,
        xi: float | None = None,
        iterations: int = 1,
        reduction: Reduction = "mean",
    ) -> None:
        super().__init__(reduction)
        self.radius, self.xi, self.iterations = radius, xi, iterations

    def forward(self, model: Model, x: Tensor, logits: Tensor | None = None) -> Tensor:
        return vat_loss(model, x, logits, self.radius, xi=self.xi, iterations=self.iterations, reduction=self.reduction)


class DomainLoss(nn.Module):
    """See `domain_loss`."""

    def forward(self, source_logits: Tensor, target_logits: Tensor) -> Tensor:
        return domain_loss(source_logits, target_logits)


class Diversity(nn.Module):
    """See `diversity`."""

    def __init__(self, cap: float) -> None:
        super().__init__()
        self.cap = cap

    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        return diversity(a, b, self.cap)
