"""Domain discriminators on features: a multilayer perceptron, and one perceptron per class."""

from itertools import pairwise

import torch
from torch import Tensor, nn

from fastda.models.heads import ADVERSARY_DROPOUT_STREAM
from fastda.models.layers import Linear
from fastda.models.mlp import Dropout
from fastda.models.passes import get_current_pass


def build_perceptron(*sizes: int) -> nn.Sequential:
    """Return linear layers between consecutive `sizes`, separated by ReLUs."""
    layers = [layer for pair in pairwise(sizes) for layer in (Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


class ClassDiscriminators(nn.Module):
    """K three-layer perceptrons, each layer of which is computed as one batched matrix product."""

    def __init__(self, class_count: int, in_size: int, width: int) -> None:
        super().__init__()
        sizes = list(pairwise((in_size, width, width, 1)))
        weights = (torch.randn(class_count, out_size, size) * size**-0.5 for size, out_size in sizes)
        self.weights = nn.ParameterList(weights)
        self.biases = nn.ParameterList(torch.zeros(class_count, out_size) for _, out_size in sizes)
        self.dropouts = nn.ModuleList(Dropout(ADVERSARY_DROPOUT_STREAM + i) for i in range(2))

    def forward(self, features: Tensor, probabilities: Tensor) -> Tensor:
        """Return source-domain logits [N, K]; column k is for `features` [N, D] scaled by `probabilities[:, k]`.

        Only valid inside a training step.
        """
        context = get_current_pass()
        first_weight, *weights = (context.read_weight(weight, low_precision=True) for weight in self.weights)
        first_bias, *biases = (context.read_weight(bias, low_precision=True) for bias in self.biases)
        # Scaling commutes with the first product, so the [N, K, D] input is not materialised.
        x = torch.einsum("nd,kod->nko", features.to(first_weight.dtype), first_weight)
        x = torch.addcmul(first_bias, x, probabilities.to(x.dtype)[:, :, None])
        for dropout, weight, bias in zip(self.dropouts, weights, biases, strict=True):
            x = torch.einsum("nki,koi->nko", dropout(x.relu().flatten(1)).view(x.shape), weight) + bias
        return x[:, :, 0]
