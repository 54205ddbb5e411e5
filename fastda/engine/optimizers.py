"""Optimisers over flat buffers. Each also updates the EMA weights and the low-precision copy."""

import importlib.util
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fastda.config.schema import Config
from fastda.engine.flat import FlatBuffer, create_counter
from fastda.errors import UserError
from fastda.kernels import private
from fastda.kernels.optim import adam_step, average_step, sgd_step
from fastda.kernels.optim.orthogonal import orthogonalise_matrix
from fastda.methods.base import Method

EPS = 1e-8


class Optimizer:
    """Moves `parameters` into a flat buffer, and updates them without reading a value on the host."""

    moments: tuple[str, ...]  # names of the per-weight state buffers

    def __init__(self, parameters: Mapping[str, Tensor], lr: float, config: Config, dtype: torch.dtype) -> None:
        self.config, self.flat = config, FlatBuffer(parameters)
        self.weights = self.flat.buffer
        self.grads = torch.zeros_like(self.weights)
        self.grad_views = self.flat.get_views(self.grads)
        self.low_precision_weights = None if dtype == self.weights.dtype else self.weights.to(dtype)
        self.ema_weights = self.weights.clone()
        self.state = {name: torch.zeros_like(self.weights) for name in self.moments}
        self.update_count = create_counter(self.weights)  # updates applied so far
        self.lr = self.weights.new_full((), lr)
        self.buffers: list[Any] = [self.weights, self.grads, *self.state.values()]  # in the kernels' argument order
        self.buffers += [self.ema_weights, self.low_precision_weights]

    def accumulate_grads(self, grads: Mapping[Tensor, Sequence[Tensor]]) -> None:
        """Set `self.grads` to the sum of each parameter's per-use gradients, using multi-tensor launches."""
        by_dtype: dict[torch.dtype, list[tuple[Tensor, list[Tensor]]]] = defaultdict(list)
        unused = []
        for parameter, view in zip(self.flat.tensors, self.grad_views, strict=True):
            if uses := grads.get(parameter):
                # One mismatched stride, even on a dimension of size 1, disables the multi-tensor fast path.
                by_dtype[uses[0].dtype].append((view, [_match_strides(view, grad) for grad in uses]))
            else:
                unused.append(view)
        if unused:
            private.foreach_zero_(unused)
        for entries in by_dtype.values():
            while pending := [uses for _, uses in entries if len(uses) > 1]:
                sums = private.foreach_add([uses.pop() for uses in pending], [uses.pop() for uses in pending])
                for uses, total in zip(pending, sums, strict=True):
                    uses.append(total)
            private.foreach_copy_([view for view, _ in entries], [uses[0] for _, uses in entries])

    def step(self, is_finite: Tensor, loss_scale: Tensor | None, lr_multiplier: Tensor | None) -> None:
        """Apply `grads / loss_scale` with learning rate `lr * lr_multiplier`, if the scalar `is_finite` is true."""
        lr, decay = self.lr if lr_multiplier is None else self.lr * lr_multiplier, self.config.average_decay
        self._apply_update(count=self.update_count, commit=is_finite, lr=lr, scale=loss_scale, decay=decay)
        self.update_count += is_finite

    def _apply_update(self, **options: Any) -> None:
        raise NotImplementedError


def _match_strides(view: Tensor, grad: Tensor) -> Tensor:
    if grad.stride() == view.stride():
        return grad
    if all(a == b for a, b, size in zip(grad.stride(), view.stride(), view.shape, strict=True) if size > 1):
        return grad.as_strided(view.shape, view.stride())
    return grad.new_empty_strided(view.shape, view.stride()).copy_(grad)


class Adam(Optimizer):
    moments = ("exp_avg", "exp_avg_sq")

    def _apply_update(self, **options: Any) -> None:
        betas = self.config.beta1, self.config.beta2
        adam_step(*self.buffers, betas=betas, eps=EPS, weight_decay=self.config.weight_decay, **options)


class Sgd(Optimizer):
    moments = ("momentum_buffer",)

    def _apply_update(self, **options: Any) -> None:
        config = self.config
        options |= {"momentum": config.momentum, "nesterov": config.nesterov, "weight_decay": config.weight_decay}
        sgd_step(*self.buffers, **options)


class Muon(Optimizer):
    """Muon (Jordan et al., 2024) for hidden layers' weights, and Adam without weight decay for other parameters.

    Each weight's Nesterov momentum is reshaped to [outputs, inputs] and orthogonalised before it is applied.
    """

    moments = Adam.moments  # for Muon's weights, the second buffer is scratch space that holds the last update

    def __init__(self, parameters: Mapping[str, Tensor], lr: float, config: Config, dtype: torch.dtype) -> None:
        hidden = {name: p for name, p in parameters.items() if p.dim() == 4 or (p.dim() == 2 and ".features." in name)}
        super().__init__(hidden | dict(parameters), lr, config, dtype)
        self.matrices = [view.movedim(1, -1).view(len(view), -1) for view in self.grad_views[: len(hidden)]]
        self.hidden_end = self.flat.offsets[len(hidden)]  # the hidden layers' weights come first in the buffer
        self.dtype = dtype if dtype == torch.bfloat16 else self.weights.dtype

    def _apply_update(self, **options: Any) -> None:
        lr, scale = options.pop("lr"), options.pop("scale")
        config, end = self.config, self.hidden_end
        hidden: list[Any] = [None if buffer is None else buffer[:end] for buffer in self.buffers]
        others: list[Any] = [None if buffer is None else buffer[end:] for buffer in self.buffers]
        adam_step(*others, betas=(config.beta1, config.beta2), eps=EPS, weight_decay=0, lr=lr, scale=scale, **options)
        weights, grads, velocity, scratch, ema, low_precision = hidden
        if scale is not None:
            grads /= scale
        torch.where(options["commit"], velocity.lerp(grads, 1 - config.momentum), velocity, out=velocity)
        grads.lerp_(velocity, config.momentum)
        for matrix in self.matrices:
            matrix.copy_(orthogonalise_matrix(matrix, self.dtype))
        options |= {"momentum": 0, "nesterov": False, "lr": lr * config.muon_rate, "scale": None}
        sgd_step(weights, grads, scratch, ema, low_precision, weight_decay=config.weight_decay, **options)


class ApexAdam(Optimizer):
    """NVIDIA apex's capturable FusedAdam. It updates copies, because it can skip a step only through a GradScaler."""

    moments = Adam.moments

    def __init__(self, parameters: Mapping[str, Tensor], lr: float, config: Config, dtype: torch.dtype) -> None:
        from apex.optimizers import FusedAdam

        super().__init__(parameters, lr, config, dtype)
        self.candidate = self.weights.clone()
        self.candidate.grad = self.grads
        apex_options = {"betas": (config.beta1, config.beta2), "eps": EPS, "weight_decay": config.weight_decay}
        self.apex = FusedAdam([self.candidate], lr=lr, adam_w_mode=False, capturable=True, **apex_options)
        self.apex.state[self.candidate] = {name: value.clone() for name, value in self.state.items()}

    def _apply_update(self, **options: Any) -> None:
        current = [self.weights, *self.state.values()]
        candidates = [self.candidate, *self.apex.state[self.candidate].values()]
        private.foreach_copy_(candidates, current)
        if (scale := options.pop("scale")) is not None:
            self.grads /= scale
        step = self.update_count.int().view(1)  # a copy, which apex increments
        self.apex.param_groups[0].update(lr=options.pop("lr"), step=step)
        self.apex.step()
        for old, new in zip(current, candidates, strict=True):
            torch.where(options["commit"], new, old, out=old)
        average_step(self.ema_weights, self.weights, self.low_precision_weights, **options)


OPTIMIZERS: dict[str, type[Optimizer]] = {"adam": Adam, "sgd": Sgd, "muon": Muon, "apex": ApexAdam}


def check_optimizer(name: str, device: torch.device) -> None:
    if name == "apex" and (device.type != "cuda" or not importlib.util.find_spec("amp_C")):
        raise UserError(
            "optimizer=apex requires a GPU and NVIDIA apex with its CUDA extensions. Build it in a clone of "
            "https://github.com/NVIDIA/apex with `APEX_CPP_EXT=1 APEX_CUDA_EXT=1 pip install --no-build-isolation .`"
        )


def build_optimizers(method: Method, config: Config, dtype: torch.dtype) -> dict[str, list[Optimizer]]:
    """Build up to two optimisers per parameter group: one for randomly initialised weights, one for pretrained ones."""
    names: dict[Tensor, str] = {parameter: name for name, parameter in method.named_parameters()}
    pretrained = method.network.get_pretrained_parameters()
    groups = {}
    for group, parameters in method.groups().items():
        trainable = [parameter for parameter in parameters if parameter.requires_grad]
        groups[group] = [
            OPTIMIZERS[config.optimizer](subset, config.lr * lr_multiplier, config, dtype)
            for is_pretrained, lr_multiplier in ((False, 1.0), (True, config.backbone_rate))
            if (subset := {names[p]: p for p in trainable if (p in pretrained) == is_pretrained})
        ]
    return groups
