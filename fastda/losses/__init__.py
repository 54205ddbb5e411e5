"""Fused domain adaptation losses, as functions and as modules.

They take logits with the classes last; all leading dimensions are rows. Losses are fp32, or float64 for float64 input.
`reduction` is "mean", "sum" or "none", over rows. `weight`, `ignore_index` and `label_smoothing` are those of
`F.cross_entropy`. `domain` is 0 for the source, 1 for the target, or a tensor with one of those for each row.
"""

from fastda.kernels.losses.cross_entropy import cross_entropy, joint_cross_entropy
from fastda.kernels.losses.diversity import diversity
from fastda.kernels.losses.domain_loss import domain_loss
from fastda.kernels.losses.dual_joint import dual_joint_losses
from fastda.kernels.losses.entropy import entropy
from fastda.kernels.losses.l1 import discrepancy, l1_agreement
from fastda.kernels.losses.vat_divergence import vat_divergence
from fastda.kernels.losses.vat_perturb import vat_perturb
from fastda.losses.modules import (
    CrossEntropy,
    Discrepancy,
    Diversity,
    DomainLoss,
    DualJointLosses,
    Entropy,
    JointCrossEntropy,
    L1Agreement,
    VATDivergence,
    VATLoss,
    VATPerturb,
)
from fastda.losses.vat import vat_loss

__all__ = [
    "CrossEntropy",
    "Discrepancy",
    "Diversity",
    "DomainLoss",
    "DualJointLosses",
    "Entropy",
    "JointCrossEntropy",
    "L1Agreement",
    "VATDivergence",
    "VATLoss",
    "VATPerturb",
    "cross_entropy",
    "discrepancy",
    "diversity",
    "domain_loss",
    "dual_joint_losses",
    "entropy",
    "joint_cross_entropy",
    "l1_agreement",
    "vat_divergence",
    "vat_loss",
    "vat_perturb",
]
