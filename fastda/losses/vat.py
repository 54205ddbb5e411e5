"""Virtual adversarial training on any module."""

import contextlib
import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from fastda.errors import UserError
from fastda.kernels.losses.loss_op import Reduction, check_float, check_reduction, check_same_shape, upcast
from fastda.kernels.losses.vat_divergence import vat_divergence, vat_divergence_gradient
from fastda.kernels.losses.vat_perturb import vat_perturb

Model = Callable[[Tensor], Tensor]


def vat_loss(
    model: Model,
    x: Tensor,
    logits: Tensor | None = None,
    radius: float | None = None,
    *,
    xi: float | None = None,
    iterations: int = 1,
    reduction: Reduction = "mean",
    generator: torch.Generator | None = None,
) -> Tensor:
    """Compute KL(model(x) || model(x + r)) for the adversarial perturbation r, found by power iteration.

    Args:
        model: Maps inputs to logits [N, K]. A module's mode, buffers and parameter gradients are unchanged.
        x: Inputs [N, ...].
        logits: `model(x)`, if already computed; saves a forward pass.
        radius: The L2 norm of r. The default is VADA's 3.5 for 3 x 32 x 32 inputs in [-1, 1], scaled by the square root
            of the sample size.
        xi: The L2 norm of the finite-difference step. By default it is chosen per sample from the model's precision.
        iterations: The number of power iterations. 0 keeps the random initial direction.
        reduction: "mean", "sum" or "none", over the samples.
        generator: The random number generator for the initial direction.

    Returns:
        A scalar, or shape [N] with `reduction="none"`.

    References:
        Miyato et al., "Virtual Adversarial Training", TPAMI 2018.
    """
    check_float("x", x)
    check_reduction(reduction)
    for name, value in (("radius", radius), ("xi", xi), ("iterations", iterations)):
        if value is not None and not 0 <= value < math.inf:
            raise UserError(f"{name} must be finite and at least 0, not {value}")
    if radius is None:
        radius = 3.5 * math.sqrt(x.shape[1:].numel() / (3 * 32 * 32))
    with _use_buffer_copies(model):
        # Not under no_grad: autocast would cache weights that have no gradient, and reuse them in the last pass.
        clean = (model(x) if logits is None else logits).detach()
        direction = torch.empty_like(x).normal_(generator=generator)
        for _ in range(iterations):
            direction = _run_power_iteration(model, _add_finite_difference(x.detach(), direction, clean, xi), clean)
        return vat_divergence(clean, model(vat_perturb(x, direction, radius)), reduction)


def _add_finite_difference(x: Tensor, direction: Tensor, clean: Tensor, xi: float | None) -> Tensor:
    if xi is not None:
        return vat_perturb(x, direction, xi)
    dtypes = [x.dtype, clean.dtype]
    if torch.is_autocast_enabled(x.device.type):
        dtypes.append(torch.get_autocast_dtype(x.device.type))
    if x.is_cuda and x.dtype == torch.float32:
        dtypes.append(torch.float16)  # convolutions default to TF32, which has fp16's mantissa
    # A finite difference is most accurate at a relative step near the square root of the rounding error.
    step = math.sqrt(max(torch.finfo(dtype).eps for dtype in dtypes))
    norm = torch.linalg.vector_norm(upcast(x).unsqueeze(-1).flatten(1), dim=1).view(-1, *[1] * (x.dim() - 1))
    return (x + norm.clamp_min(1.0) * vat_perturb(torch.zeros_like(x), direction, step)).to(x.dtype)


def _run_power_iteration(model: Model, point: Tensor, clean: Tensor) -> Tensor:
    """Return the gradient of the KL divergence from `clean` at `point`, up to a positive factor."""
    with torch.enable_grad():
        logits = model(point.requires_grad_())
    check_same_shape("the model's output", logits, "logits", clean)
    logit_grad = vat_divergence_gradient(clean, upcast(logits))
    if logit_grad.numel():  # rescale, since a small gradient would underflow in an fp16 backward pass
        logit_grad = logit_grad / logit_grad.abs().amax().clamp_min(1e-30)
    return torch.autograd.grad(logits, point, logit_grad.to(logits.dtype))[0]


@contextlib.contextmanager
def _use_buffer_copies(model: Model) -> Iterator[None]:
    """Temporarily replace the buffers of `model` with copies. Restoring them in place would break the backward pass."""
    modules = model.modules() if isinstance(model, nn.Module) else ()
    originals = [(module, *named) for module in modules for named in module.named_buffers(recurse=False)]
    try:
        for module, name, buffer in originals:
            setattr(module, name, buffer.clone())
        yield
    finally:
        for module, name, buffer in originals:
            setattr(module, name, buffer)
