"""Optimised CPU implementations of a pre-norm transformer block."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastda.encoders.linears import Affine, Int8Linear, Linear

_MAX_UNFUSED_TOKENS = 600  # up to this length, the attention scores fit in the CPU cache
_FOLDED_GROUP_SIZE = 64  # channels that a rotation mixes if it is folded into weights
_RUNTIME_GROUP_SIZE = 16  # likewise if every forward pass computes it


class BlockWeights(NamedTuple):
    """A block whose layer norms have no parameters, and whose attention has the scale 1."""

    head_count: int
    eps: float
    qkv: Affine
    projection: Affine
    expansion: Affine
    contraction: Affine


class Rotation(nn.Module):
    """Multiplies each group of channels by a regular Hadamard matrix, which spreads outliers before int8 rounding.

    The matrix is orthogonal and its own inverse. Its rows sum to 1, so it commutes with layer normalisation.
    """

    def __init__(self, channel_count: int, max_group_size: int = _FOLDED_GROUP_SIZE) -> None:
        super().__init__()
        factors = [0.5 - torch.eye(4)] * ((math.gcd(channel_count, max_group_size).bit_length() - 1) // 2)
        self.matrix = functools.reduce(torch.kron, factors, torch.eye(1))

    def forward(self, x: Tensor) -> Tensor:
        return (x.reshape(-1, len(self.matrix)) @ self.matrix).view(x.shape)

    def fold_into_input(self, affine: Affine) -> Affine:
        return Affine(self(affine.weight), affine.bias)

    def fold_into_output(self, affine: Affine) -> Affine:
        groups = affine.weight.unflatten(0, (-1, len(self.matrix)))
        return Affine((self.matrix @ groups).flatten(0, 1), self(affine.bias))


class Block(nn.Module):
    def __init__(self, weights: BlockWeights, create_linear: Callable[..., nn.Module]) -> None:
        super().__init__()
        self.head_count, self.eps = weights.head_count, weights.eps
        self.qkv, self.projection = create_linear(weights.qkv), create_linear(weights.projection)
        self.mlp = nn.Sequential(create_linear(weights.expansion, gelu=True), create_linear(weights.contraction))

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(F.layer_norm(x, x.shape[2:], eps=self.eps))
        q, k, v = qkv.unflatten(2, (3, self.head_count, -1)).permute(2, 0, 3, 1, 4)  # each [N, heads, tokens, width]
        x = self.projection(_compute_attention(q, k, v).transpose(1, 2).flatten(2)).add_(x)
        return x.add_(self.mlp(F.layer_norm(x, x.shape[2:], eps=self.eps)))


class ClassTokenBlock(nn.Module):
    """Computes only the first token, in fp32. With one query, no other token needs its key or value projected."""

    def __init__(self, weights: BlockWeights) -> None:
        super().__init__()
        self.weights = weights

    def forward(self, x: Tensor) -> Tensor:
        head_count, eps, qkv, projection, expansion, contraction = self.weights
        weight, bias = (tensor.unflatten(0, (3, head_count, -1)) for tensor in qkv)
        tokens = F.layer_norm(x, x.shape[2:], eps=eps)
        queries = F.linear(tokens[:, 0], weight[0].flatten(0, 1), bias[0].flatten()).unflatten(1, (head_count, -1))
        attention = (torch.einsum("nhd,hdc->nhc", queries, weight[1]) @ tokens.mT).softmax(-1)
        values = torch.einsum("nhc,hdc->nhd", attention @ tokens, weight[2]) + bias[2]
        x = x[:, :1] + F.linear(values.flatten(1)[:, None], *projection)
        return x + F.linear(F.gelu(F.linear(F.layer_norm(x, x.shape[2:], eps=eps), *expansion)), *contraction)


def create_float_block(weights: BlockWeights, dtype: torch.dtype) -> Block:
    return Block(weights, functools.partial(Linear, dtype=dtype))


def create_int8_block(weights: BlockWeights) -> Block:
    """Return a block whose input and output are rotated by `Rotation`, as is the input of each linear layer."""
    width, (weight, bias) = weights.qkv.weight.shape[1], weights.qkv
    value_start, hidden_size = len(weight) // 3 * 2, len(weights.expansion.weight)
    stream, head = Rotation(width), Rotation(len(weight) // 3 // weights.head_count)
    hidden = Rotation(hidden_size, _RUNTIME_GROUP_SIZE)
    values = head.fold_into_output(Affine(weight[value_start:], bias[value_start:]))
    qkv = Affine(torch.cat([weight[:value_start], values.weight]), torch.cat([bias[:value_start], values.bias]))
    rotated = weights._replace(
        qkv=stream.fold_into_input(qkv),
        projection=stream.fold_into_output(head.fold_into_input(weights.projection)),
        expansion=stream.fold_into_input(weights.expansion),
        contraction=stream.fold_into_output(hidden.fold_into_input(weights.contraction)),
    )
    block = Block(rotated, Int8Linear)
    block.mlp.insert(1, hidden)
    return block


def _compute_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    if q.dtype == torch.bfloat16 and k.shape[2] <= _MAX_UNFUSED_TOKENS:  # twice as fast as the fused kernel
        scores = q.contiguous() @ k.contiguous().mT
        return torch.softmax(scores, -1, out=scores) @ v.contiguous()
    return F.scaled_dot_product_attention(q, k, v, scale=1.0)
