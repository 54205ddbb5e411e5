"""The network for feature vectors. g is deterministic, so VAT's power iteration reruns only the head."""

import torch
from torch import Tensor, nn

from fastda.kernels.linear import compute_linear, linear
from fastda.kernels.noise import dropout
from fastda.models.classifier import Classifier
from fastda.models.heads import HEAD_DROPOUT_STREAM
from fastda.models.layers import Input, LayerNorm, Noise
from fastda.models.passes import get_training_pass

NAME, WIDTH = "mlp", 256


def build_mlp(in_size: int, width: int | None, class_count: int, directions: bool) -> Classifier:
    width = width or WIDTH
    hidden_layer = Dense(in_size, width)
    nn.init.kaiming_normal_(hidden_layer.weight)
    if directions:
        nn.init.zeros_(hidden_layer.bias)
    else:  # without a bias, layer norm would discard each vector's L2 norm
        nn.init.normal_(hidden_layer.bias)
    features = [Input(instance_norm=False), hidden_layer, LayerNorm(width)]
    return Classifier(features, [Dropout(HEAD_DROPOUT_STREAM), Dense(width, class_count)], stem=len(features))


@torch.no_grad()
def restrict_inputs(network: Classifier, columns: range) -> None:
    """Zero the weights of an MLP's inputs outside `columns`, and mask those inputs so that the weights stay zero."""
    layer = network.features[1]
    assert isinstance(layer, Dense)
    layer.input_mask = torch.tensor([index in columns for index in range(layer.in_features)])
    layer.weight *= layer.input_mask


class Dense(nn.Linear):
    """Like `Linear`, but saves its backward function and uses the faster CPU matrix product."""

    input_mask: Tensor | None

    def __init__(self, in_size: int, out_size: int) -> None:
        super().__init__(in_size, out_size)
        self.register_buffer("input_mask", None, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        if self.input_mask is not None:
            x = x * self.input_mask
        if not (context := get_training_pass(self)):
            return super().forward(x)
        weight = context.read_weight(self.weight, low_precision=True)
        if context.saved_backward:
            context.saved_backward.pullbacks.append(
                lambda grad, _: compute_linear(grad.to(weight.dtype), weight.detach().T)
            )
        return linear(x.to(context.tape.dtype), weight, context.read_weight(self.bias, low_precision=True))


class Dropout(Noise):
    """Equivalent to `Noise` with `sigma=0`, using 1/16 of the random bits."""

    def __init__(self, index: int) -> None:
        super().__init__(index, sigma=0)

    def forward(self, x: Tensor) -> Tensor:
        if context := get_training_pass(self):
            return dropout(x, context.get_random_stream(self.index))
        return super().forward(x)
