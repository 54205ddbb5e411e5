"""Layers that run the fused kernels inside a training step, and standard PyTorch operations outside one."""

from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastda.kernels import conv, images
from fastda.kernels.augment import standardise_images
from fastda.kernels.layers import get_accumulation_dtype, make_dense
from fastda.kernels.noise import dropout_noise
from fastda.kernels.norm import norm_act
from fastda.kernels.random import Draw
from fastda.models.passes import Pass, get_current_pass, get_training_pass

EPS = 1e-3
_INPUT_ONLY = (True, False, False)  # output mask of a norm's backward: (input, weight, bias)


class ConvOutput(NamedTuple):
    """A convolution's output and the partial batch statistics that its epilogue computed for the following `Norm`."""

    output: Tensor
    moments: Any


class Input(nn.Module):
    """Gathers the batch and casts it to the step's dtype. With `instance_norm`, applies an affine instance norm."""

    def __init__(self, instance_norm: bool, channels: int = 3) -> None:
        super().__init__()
        self.instance_norm = instance_norm
        if instance_norm:
            self.weight = nn.Parameter(torch.ones(channels))
            self.bias = nn.Parameter(torch.zeros(channels))

    def forward(self, x: Any) -> Tensor:
        if not (context := get_training_pass(self)):
            if not self.instance_norm:
                return x
            return F.group_norm(x.to(self.weight), len(self.weight), self.weight, self.bias, EPS)
        batch = x if isinstance(x, images.Images) else images.Images(x.movedim(1, -1).contiguous())
        if not self.instance_norm:
            loaded = images.load(batch)
            if context.saved_backward:
                context.saved_backward.images = loaded
            return loaded.to(context.tape.dtype)
        weight, bias = context.read_weight(self.weight), context.read_weight(self.bias)
        result = images.instance_norm(batch, weight, bias, EPS, context.tape.dtype)
        if context.saved_backward:
            group_size = len(result.images) // context.group_count
            context.saved_backward.images = result.images
            context.saved_backward.pullbacks.append(
                lambda grad, groups: result.input_grad(grad, slice(groups.start * group_size, groups.stop * group_size))
            )
        return result.output


class StandardInput(nn.Module):
    """Gathers and casts the batch, and standardises each image. It has no parameters and needs no backward pass."""

    def forward(self, x: Any) -> Tensor:
        if not (context := get_training_pass(self)):
            return standardise_images(x)
        loaded = images.load(x) if isinstance(x, images.Images) else x
        if context.saved_backward:
            context.saved_backward.images = loaded
        return make_dense(standardise_images(loaded).to(context.tape.dtype))


class Conv3x3(nn.Conv2d):
    """A 3x3 convolution with same padding and no bias. It must be followed by a `Norm`."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__(in_channels, out_channels, 3, padding=1, bias=False)
        nn.init.kaiming_normal_(self.weight)

    def forward(self, x: Tensor) -> Any:
        if not (context := get_training_pass(self)):
            return super().forward(x)
        weight = context.read_weight(self.weight, low_precision=True)
        result = conv.conv3x3(x, weight, context.group_count)
        if context.saved_backward:
            context.saved_backward.pullbacks.append(lambda grad, _: conv.compute_input_grad(grad, weight.detach()))
        return ConvOutput(result.output, result.moments)


class Linear(nn.Linear):
    """A linear layer that uses the optimiser's low-precision copy of its weights during a training step."""

    def forward(self, x: Tensor) -> Tensor:
        if not (context := get_training_pass(self)):
            return super().forward(x)
        bias = None if self.bias is None else context.read_weight(self.bias, low_precision=True)
        return F.linear(x.to(context.tape.dtype), context.read_weight(self.weight, low_precision=True), bias)


class Norm(nn.Module):
    """Per-group batch norm, then leaky ReLU (`slope` 1 disables it), then per `tail` a 2x2 max-pool or global mean."""

    running_mean: Tensor
    running_var: Tensor

    def __init__(
        self, channels: int, slope: float = 1.0, tail: Literal["none", "pool", "mean"] = "none", eps: float = EPS
    ) -> None:
        super().__init__()
        self.slope, self.tail, self.eps = slope, tail, eps
        self.weight = nn.Parameter(torch.ones(channels))
        self.bias = nn.Parameter(torch.zeros(channels))
        self.register_buffer("running_mean", torch.zeros(channels))
        self.register_buffer("running_var", torch.ones(channels))

    def forward(self, x: Tensor | ConvOutput, residual: Tensor | None = None, draw: Draw | None = None) -> Tensor:
        x, moments = x if isinstance(x, ConvOutput) else (x, None)
        if not (context := get_training_pass(self)):
            return self._reference_forward(x, residual)
        layers = context.get_layer_instances(self)
        weight = _stack_parameters(context, (norm.weight for norm in layers))
        bias = _stack_parameters(context, (norm.bias for norm in layers))
        options: dict[str, Any] = {"eps": self.eps, "slope": self.slope, "tail": self.tail, "moments": moments}
        result = norm_act(x, weight, bias, context.group_count, draw=draw, residual=residual, **options)
        if (domain := context.select_statistics_domain(self)) is not None:
            for i, layer in enumerate(layers):  # for a shared layer, the first hypothesis's statistics are kept
                group = i * len(context.domains) + context.domains.index(domain.start)
                context.tape.statistics.setdefault(layer.running_mean, result.mean[group])
                context.tape.statistics.setdefault(layer.running_var, result.var[group])
        if context.saved_backward:
            context.saved_backward.pullbacks.append(result.input_grad)
        return result.output

    def _reference_forward(self, x: Tensor, residual: Tensor | None) -> Tensor:
        x = F.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias, self.training, eps=self.eps)
        if residual is not None:
            x = x + residual
        if self.tail == "pool":  # the activation is monotonic, so it can be applied after pooling
            x = F.max_pool2d(x, 2)
        if self.slope != 1:
            x = F.leaky_relu_(x, self.slope) if self.slope else F.relu_(x)
        return x.mean((2, 3)) if self.tail == "mean" else x


def _stack_parameters(context: Pass, parameters: Iterable[Tensor]) -> Tensor:
    rows = [context.read_weight(parameter) for parameter in parameters]
    return torch.stack(rows) if len(rows) > 1 else rows[0]


class LayerNorm(nn.LayerNorm):
    """Layer norm of [N, C] in fp32, then ReLU. Stacked hypotheses each apply their affine parameters to their rows."""

    def forward(self, x: Tensor) -> Tensor:
        if not (context := get_training_pass(self)):
            return super().forward(x).relu()
        x, shape = x.to(get_accumulation_dtype(x.dtype)), self.normalized_shape
        layers = context.get_layer_instances(self)
        affines = [(context.read_weight(layer.weight), context.read_weight(layer.bias)) for layer in layers]
        if len(affines) > 1:
            chunks = zip(x.chunk(len(affines)), affines, strict=True)
            return torch.cat([F.layer_norm(chunk, shape, *affine, self.eps) for chunk, affine in chunks]).relu_()
        output, mean, rstd = torch.native_layer_norm(x, shape, *affines[0], self.eps)
        output.relu_()
        if context.saved_backward:
            saved_tensors, group_size = (x.detach(), output.detach(), mean, rstd), len(x) // context.group_count
            weight, aten = affines[0][0].detach(), torch.ops.aten

            def pullback(grad: Tensor, groups: range) -> Tensor:
                rows = slice(groups.start * group_size, groups.stop * group_size)
                inputs, outputs, *moments = (tensor[rows] for tensor in saved_tensors)
                grad = aten.threshold_backward(grad, outputs, 0)
                return aten.native_layer_norm_backward(grad, inputs, shape, *moments, weight, None, _INPUT_ONLY)[0]

            context.saved_backward.pullbacks.append(pullback)
        return output


class Noise(nn.Module):
    """Dropout with p = 0.5, then Gaussian noise with standard deviation `sigma`. `index` selects the random stream."""

    def __init__(self, index: int, sigma: float = 1.0) -> None:
        super().__init__()
        self.index, self.sigma = index, sigma

    def forward(self, x: Tensor) -> Tensor:
        if context := get_training_pass(self):
            return dropout_noise(x, context.get_random_stream(self.index), self.sigma)
        return F.dropout(x) + self.sigma * torch.randn_like(x) if self.training else x


def run_layers(layers: Iterable[nn.Module], x: Any) -> Any:
    """Apply `layers` in sequence inside a training step, fusing each `Noise` into a preceding pooling `Norm`."""
    queue = list(layers)
    while queue:
        layer = queue.pop(0)
        next_layer = queue[0] if queue else None
        if isinstance(layer, Norm) and layer.tail == "pool" and isinstance(next_layer, Noise) and next_layer.sigma == 1:
            x = layer(x, draw=get_current_pass().get_random_stream(next_layer.index))
            queue.pop(0)
        else:
            x = layer(x)
    return x
