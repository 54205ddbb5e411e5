"""Drop-in losses for Transfer-Learning-Library 0.4. They take probabilities."""

from torch import Tensor

from fastda.compat import move_classes_last
from fastda.kernels.losses.loss_op import check_rows, check_same_shape
from fastda.kernels.losses.probabilities import PROBABILITY_ENTROPY, PROBABILITY_L1

__all__ = ["classifier_discrepancy", "entropy"]


def classifier_discrepancy(predictions1: Tensor, predictions2: Tensor) -> Tensor:
    """`tllib.alignment.mcd.classifier_discrepancy`: the mean of |predictions1 - predictions2| over all elements."""
    check_rows("predictions1", predictions1, "mean")
    check_same_shape("predictions2", predictions2, "predictions1", predictions1)
    return PROBABILITY_L1(predictions1, predictions2, "mean")


def entropy(predictions: Tensor, reduction: str = "none") -> Tensor:
    """`tllib.modules.entropy.entropy`: -sum p log(p + 1e-5) over dimension 1. As there, only "mean" reduces.

    `tllib.alignment.mcd.entropy` is another function, of the batch's mean prediction, which this does not replace.
    """
    return PROBABILITY_ENTROPY(
        move_classes_last("predictions", predictions), 1e-5, "mean" if reduction == "mean" else "none"
    )
