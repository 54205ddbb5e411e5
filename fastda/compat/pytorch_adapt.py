"""Drop-in losses for pytorch-adapt 0.0.83 and its hooks. They take logits with the classes in dimension 1."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastda.compat import move_classes_last
from fastda.kernels.losses.loss_op import Reduction, check_same_shape
from fastda.kernels.losses.probabilities import PROBABILITY_ENTROPY
from fastda.losses import discrepancy, entropy, vat_divergence

__all__ = ["EntropyLoss", "MCDLoss", "VATLoss"]


class MCDLoss(nn.Module):
    """The mean absolute difference of two softmaxes, or `dist_fn` of them, which is not fused."""

    def __init__(self, dist_fn: Callable[[Tensor, Tensor], Tensor] | None = None) -> None:
        super().__init__()
        self.dist_fn = dist_fn

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        if self.dist_fn is not None:
            return self.dist_fn(x.softmax(1), y.softmax(1))
        rows = move_classes_last("x", x)
        check_same_shape("y", y, "x", x)
        return discrepancy(rows, move_classes_last("y", y))


class EntropyLoss(nn.Module):
    """The entropy of logits, or with `after_softmax` of probabilities; their mean, or one for each row."""

    def __init__(self, after_softmax: bool = False, return_mean: bool = True) -> None:
        super().__init__()
        self.after_softmax, self.return_mean = after_softmax, return_mean

    def forward(self, logits: Tensor) -> Tensor:
        rows = move_classes_last("logits", logits)
        reduction: Reduction = "mean" if self.return_mean else "none"
        if self.after_softmax:
            return PROBABILITY_ENTROPY(rows, torch.finfo(rows.dtype).tiny, reduction)
        return entropy(rows, reduction)


class VATLoss(nn.Module):
    """VAT at radius `epsilon`, with 1-d and 2-d batch norms in evaluation mode, summed and divided by the batch size.

    Unlike the original, it does not clear the model's gradients, and it restores each batch norm's mode.
    """

    def __init__(self, num_power_iterations: int = 1, xi: float = 1e-6, epsilon: float = 8.0) -> None:
        super().__init__()
        self.num_power_iterations, self.xi, self.epsilon = num_power_iterations, xi, epsilon

    def forward(self, imgs: Tensor, logits: Tensor, model: nn.Module) -> Tensor:
        clean = move_classes_last("logits", logits)
        training_norms = [m for m in model.modules() if isinstance(m, nn.BatchNorm1d | nn.BatchNorm2d) and m.training]
        try:
            for norm in training_norms:
                norm.eval()
            perturbed = model(imgs + self.get_perturbation(imgs, logits, model))
        finally:
            for norm in training_norms:
                norm.train()
        loss = vat_divergence(clean, move_classes_last("the model's output", perturbed))
        return loss if logits.dim() == 2 else loss * logits.shape[2:].numel()

    def get_perturbation(self, imgs: Tensor, original_logits: Tensor, model: nn.Module) -> Tensor:
        """Return the adversarial offset. Gradients are computed for the inputs only, not for the weights.

        At xi = 1e-6 the direction is largely rounding error, so only PyTorch's own operations reproduce it.
        """
        clean = original_logits.detach().softmax(1)
        direction = torch.randn(imgs.shape, device=original_logits.device)
        for _ in range(self.num_power_iterations):
            offset = _scale_to_norm(direction, self.xi).requires_grad_()
            with torch.enable_grad():
                divergence = F.kl_div(model(imgs.detach() + offset).log_softmax(1), clean, reduction="batchmean")
            (direction,) = torch.autograd.grad(divergence, offset)
        return _scale_to_norm(direction, self.epsilon)


def _scale_to_norm(direction: Tensor, norm: float) -> Tensor:
    return norm * F.normalize(direction.flatten(1)).view(direction.shape)
