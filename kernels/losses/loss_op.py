"""Host-side code shared by the fused losses: input validation, backend dispatch, autograd and op registration."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from fastda.errors import UserError, create_unknown_name_error
from fastda.kernels import audit
from fastda.kernels.backend import uses_triton
from fastda.kernels.private import in_functorch

Reduction = Literal["mean", "sum", "none"]
Gradients = Sequence[Tensor | None]

_REDUCTIONS = ("mean", "sum", "none")
_FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def check_float(name: str, x: Tensor) -> None:
    if not isinstance(x, Tensor) or x.dtype not in _FLOAT_DTYPES:
        raise UserError(f"{name} must be a float16, bfloat16, float32 or float64 tensor, not {describe_value(x)}")


def check_device(name: str, x: Tensor, other_name: str, other: Tensor) -> None:
    if x.device != other.device:
        raise UserError(f"{name} is on {x.device}, but {other_name} is on {other.device}")


def check_same_shape(name: str, x: Tensor, other_name: str, other: Tensor) -> None:
    """Raise a UserError unless `x` is a float tensor with the shape and device of `other`. Dtypes may differ."""
    check_float(name, x)
    if x.shape != other.shape:
        raise UserError(f"{name} has shape {list(x.shape)}, but {other_name} has {list(other.shape)}")
    check_device(name, x, other_name, other)


def check_rows(name: str, x: Tensor, reduction: str) -> None:
    """Raise a UserError unless `x` is a float tensor [..., classes] and `reduction` is valid."""
    if isinstance(x, Tensor) and x.dtype in _FLOAT_DTYPES and reduction in _REDUCTIONS and x.ndim and x.shape[-1]:
        return
    check_float(name, x)
    check_reduction(reduction)
    raise UserError(f"{name} needs at least one class in its last dimension, but has shape {list(x.shape)}")


def check_logits(name: str, x: Tensor, reduction: str) -> None:
    """Like `check_rows`, but also reject a single column, whose softmax is constant."""
    check_rows(name, x, reduction)
    if x.shape[-1] == 1:
        raise UserError(
            f"{name} has shape {list(x.shape)}: the softmax of one logit is always 1, so the loss would be 0. "
            "Pass a binary model's logit z as two: torch.cat([torch.zeros_like(z), z], -1)"
        )


def check_reduction(reduction: str) -> None:
    if reduction not in _REDUCTIONS:
        raise create_unknown_name_error("reduction", str(reduction), _REDUCTIONS)


def describe_value(x: object) -> str:
    return f"{x.dtype} of shape {list(x.shape)}" if isinstance(x, Tensor) else type(x).__name__


def upcast(x: Tensor) -> Tensor:
    """Convert half precision to fp32. fp32 and float64 tensors are returned unchanged."""
    return x.float() if x.itemsize < 4 else x


def reduce_terms(terms: Tensor, reduction: str, divisor: int = 1) -> Tensor:
    """Apply `reduction` to the row values `terms.sum(-1) / divisor`, for `terms` [..., K]."""
    if reduction == "mean":
        size, columns = terms.numel(), terms.shape[-1]
        if divisor == columns and size < 2**15:  # saves one operation, but its backward fills a full tensor
            return terms.mean()
        return terms.sum() / (divisor * (size // columns))
    total = terms.sum(-1) if reduction == "none" else terms.sum()
    return total if divisor == 1 else total / divisor


def empty_contiguous(x: Tensor) -> Tensor:
    return torch.empty_like(x, memory_format=torch.contiguous_format)


@dataclass
class LossOp:
    """An operation with Triton kernels and a PyTorch reference implementation, called with the arguments in `schema`.

    An eager call uses an `autograd.Function` directly, since the dispatcher would double its host time. Under
    `torch.compile` it is the custom op `fastda::<name>`, whose last output is the tensor saved for the backward kernel.
    """

    name: str
    schema: str
    differentiable: int  # number of leading arguments that are differentiable
    results: int
    reference: Callable[..., Any]  # (*args) -> the result, or a tuple of several
    allocate: Callable[..., tuple[Tensor, ...]]  # (*args) -> empty (*results, saved)
    forward: Callable[..., None]  # (results, saved, *args) fills both
    backward: Callable[..., None]  # (gradients, upstream, saved, *args) fills the gradients that are not None
    empty_gradient: Callable[[Tensor], Tensor] = empty_contiguous

    def __post_init__(self) -> None:
        self._register()

    def __call__(self, *args: Any) -> Any:
        if not uses_triton(args[0]):
            return self.reference(*args)
        requires_grad = False
        for x in args:
            if isinstance(x, Tensor):
                if x.dtype == torch.float64 or x.numel() == 0:
                    return self.reference(*args)
                requires_grad = requires_grad or x.requires_grad
        if torch.compiler.is_compiling():
            results = getattr(torch.ops.fastda, self.name)(*args)[:-1]
        elif in_functorch():  # the tensors of vmap and torch.func.grad have no storage
            return self.reference(*args)
        elif requires_grad and torch.is_grad_enabled():
            results = _EagerFunction.apply(self, *args)
        else:
            results = self._run_forward(*args)[:-1]
        return results[0] if self.results == 1 else results

    def _run_forward(self, *args: Any) -> tuple[Tensor, ...]:
        outputs = self.allocate(*args)
        self.forward(outputs[:-1], outputs[-1], *args)
        if audit.records is not None:
            audit.compare_with_reference(self.name, outputs[:-1], lambda: self._compute_reference_results(*args))
        return outputs

    def _compute_reference_results(self, *args: Any) -> Sequence[Tensor]:
        results = self.reference(*args)
        return results if self.results > 1 else (results,)

    def _allocate_gradients(
        self, needs_grad: Sequence[bool], upstream: Gradients, saved: Tensor, *args: Any
    ) -> list[Tensor]:
        return [self.empty_gradient(x) for x, is_needed in zip(args, needs_grad, strict=False) if is_needed]

    def _run_backward(self, needs_grad: Sequence[bool], upstream: Gradients, saved: Tensor, *args: Any) -> list[Tensor]:
        gradients = self._allocate_gradients(needs_grad, upstream, saved, *args)
        self.backward(_scatter_gradients(gradients, needs_grad), tuple(upstream), saved, *args)
        if audit.records is not None:
            reference = torch.enable_grad()(partial(self._run_backward_with_graph, needs_grad, upstream, saved, *args))
            audit.compare_with_reference(f"the gradient of {self.name}", gradients, reference, upstream)
        return gradients

    def _run_backward_with_graph(
        self, needs_grad: Sequence[bool], upstream: Gradients, saved: Tensor, *args: Any
    ) -> Sequence[Tensor]:
        # Separate views yield separate gradients when the same tensor is passed twice.
        inputs = [x.view_as(x) for x in args[: len(needs_grad)]]
        results = self._compute_reference_results(*inputs, *args[len(needs_grad) :])
        used, weights = zip(*((y, g) for y, g in zip(results, upstream, strict=True) if g is not None), strict=True)
        grad_inputs = [x for x, is_needed in zip(inputs, needs_grad, strict=True) if is_needed]
        return torch.autograd.grad(used, grad_inputs, weights, create_graph=True, materialize_grads=True)

    def _differentiate(
        self, ctx: Any, needs_grad: Sequence[bool], upstream: Gradients, run: Callable[..., Any]
    ) -> tuple:
        saved, *tensors = ctx.saved_tensors
        args = [constant if x is None else x for x, constant in zip(tensors, ctx.constants, strict=True)]
        if all(g is None for g in upstream):
            return (None,) * len(args)
        if torch.is_grad_enabled():  # create_graph=True
            run = self._run_backward_with_graph
        gradients = run(needs_grad[: self.differentiable], upstream, saved, *args)
        padding = (None,) * (len(args) - self.differentiable)
        return _scatter_gradients(gradients, needs_grad[: self.differentiable]) + padding

    def _register(self) -> None:
        returns = ", ".join(["Tensor"] * (self.results + 1))
        forward = torch.library.custom_op(
            f"fastda::{self.name}", self._run_forward, mutates_args=(), schema=f"({self.schema}) -> ({returns})"
        )
        backward = torch.library.custom_op(
            f"fastda::{self.name}_backward",
            self._run_backward,
            mutates_args=(),
            schema=f"(bool[] needs_grad, Tensor?[] upstream, Tensor saved, {self.schema}) -> Tensor[]",
        )
        forward.register_fake(self.allocate)
        backward.register_fake(self._allocate_gradients)

        def setup(ctx: Any, inputs: tuple, output: tuple[Tensor, ...]) -> None:
            ctx.mark_non_differentiable(output[-1])
            _save_for_backward(ctx, output[-1], inputs)

        def differentiate(ctx: Any, *upstream: Tensor | None) -> tuple:
            return self._differentiate(ctx, list(ctx.needs_input_grad), list(upstream[:-1]), backward)

        forward.register_autograd(differentiate, setup_context=setup)


class _EagerFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, op: LossOp, *args: Any) -> tuple[Tensor, ...]:
        outputs = op._run_forward(*args)
        ctx.op = op
        _save_for_backward(ctx, outputs[-1], args)
        return outputs[:-1]

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple:
        return None, *ctx.op._differentiate(ctx, ctx.needs_input_grad[1:], upstream, ctx.op._run_backward)


def _save_for_backward(ctx: Any, saved: Tensor, args: Sequence[Any]) -> None:
    ctx.set_materialize_grads(False)  # avoids a zero-fill for the gradient of an unused result
    ctx.save_for_backward(saved, *[x if isinstance(x, Tensor) else None for x in args])
    ctx.constants = [None if isinstance(x, Tensor) else x for x in args]


def _scatter_gradients(gradients: Sequence[Tensor], needs_grad: Sequence[bool]) -> tuple[Tensor | None, ...]:
    remaining = iter(gradients)
    return tuple([next(remaining) if is_needed else None for is_needed in needs_grad])
