"""Replaces the layers of timm's and open_clip's standard vision transformers by optimised CPU layers."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fastda.encoders.blocks import BlockWeights, ClassTokenBlock, Rotation, create_float_block, create_int8_block
from fastda.encoders.linears import Affine, Linear
from fastda.models.clip import ImageTower

# The submodules of a standard block, other than identities, dropout and layer scales.
_TIMM_LAYERS = {"norm1", "attn", "attn.qkv", "attn.proj", "norm2", "mlp", "mlp.fc1", "mlp.act", "mlp.fc2"}
_CLIP_LAYERS = {"ln_1", "attn", "attn.out_proj", "ln_2", "mlp", "mlp.c_fc", "mlp.gelu", "mlp.c_proj"}
_OPTIONAL_LAYERS = {"", "ls1", "ls2", "ls_1", "ls_2", "drop_path1", "drop_path2"}


def is_standard_vit(network: Any) -> bool:
    """Return whether `network` is a vision transformer whose blocks are all equivalent to `Block`."""
    if isinstance(network, ImageTower):
        from open_clip import transformer as clip

        visual: Any = network.visual
        return type(visual) is clip.VisionTransformer and all(
            type(block) is clip.ResidualAttentionBlock and _has_layers(block, _CLIP_LAYERS, "mlp.gelu")
            for block in visual.transformer.resblocks
        )
    from timm.models import vision_transformer as vit

    return type(network) is vit.VisionTransformer and all(
        type(block) is vit.Block
        and (type(block.attn), type(block.mlp)) == (vit.Attention, vit.Mlp)
        and isinstance(block.norm1, nn.LayerNorm)
        and _has_layers(block, _TIMM_LAYERS, "mlp.act")
        for block in network.blocks
    )


def optimize_layers(network: Any, dtype: torch.dtype, batch_size: int, first_int8_block: int | None = None) -> None:
    """Replace the layers of `network` in place. It then takes up to `batch_size` images, and outputs that many rows.

    The blocks from the index `first_int8_block` on multiply in int8, and the others in `dtype`. Only the latter pad
    the batch, because their rounding depends on its size. With class-token pooling, the last block is in fp32.
    """
    if isinstance(network, ImageTower):
        visual: Any = network.visual
        stem, conv_name, owner, blocks_name = visual, "conv1", visual, "transformer"
        pools_class_token = visual.pool_type == "tok" and visual.attn_pool is None
        weights, block_count = map(_read_clip_block, visual.transformer.resblocks), len(visual.transformer.resblocks)
    else:
        stem, conv_name, owner, blocks_name = network.patch_embed, "proj", network, "blocks"
        pools_class_token = network.global_pool == "token" and network.attn_pool is None
        weights, block_count = map(_read_timm_block, network.blocks), len(network.blocks)
    block_count -= pools_class_token
    float_count = block_count if first_int8_block is None else min(first_int8_block, block_count)
    float_blocks = [create_float_block(next(weights), dtype) for _ in range(float_count)]
    layers: list[nn.Module] = [Padded(nn.Sequential(Cast(dtype), *float_blocks, Cast(torch.float32)), batch_size)]
    layers += _create_int8_layers(weights, block_count - float_count)
    setattr(owner, blocks_name, nn.Sequential(*layers, Pad(batch_size), *map(ClassTokenBlock, weights)))
    conv = getattr(stem, conv_name, None)
    if type(conv) is nn.Conv2d and conv.kernel_size == conv.stride and conv.padding == (0, 0):
        setattr(stem, conv_name, Padded(PatchEmbedding(conv, dtype), batch_size))


def pad_batch(x: Tensor, batch_size: int) -> Tensor:
    """Repeat the first sample of `x` until it has `batch_size` samples."""
    return x if len(x) >= batch_size else torch.cat([x, x[:1].expand(batch_size - len(x), *x.shape[1:])])


class Pad(nn.Module):
    def __init__(self, batch_size: int) -> None:
        super().__init__()
        self.batch_size = batch_size

    def forward(self, x: Tensor) -> Tensor:
        return pad_batch(x, self.batch_size)


class Padded(nn.Module):
    """Runs `module` on a batch padded to `batch_size`, and removes the padding from its output."""

    def __init__(self, module: nn.Module, batch_size: int) -> None:
        super().__init__()
        self.module, self.batch_size = module, batch_size

    def forward(self, x: Tensor) -> Tensor:
        return self.module(pad_batch(x, self.batch_size))[: len(x)]


class Cast(nn.Module):
    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype

    def forward(self, x: Tensor) -> Tensor:
        return x.to(self.dtype)


class PatchEmbedding(nn.Module):
    """A convolution whose windows do not overlap, as one matrix product."""

    def __init__(self, conv: nn.Conv2d, dtype: torch.dtype) -> None:
        super().__init__()
        self.patch_size, self.dtype = conv.kernel_size, dtype
        self.linear = Linear(Affine(conv.weight.permute(0, 2, 3, 1).flatten(1), _read_affine(conv).bias), dtype)

    def forward(self, images: Tensor) -> Tensor:
        height, width = self.patch_size
        patches = images.to(self.dtype).unfold(2, height, height).unfold(3, width, width)  # [N, C, rows, columns, h, w]
        return self.linear(patches.movedim(1, -1).flatten(3)).float().permute(0, 3, 1, 2)


def _create_int8_layers(weights: Iterator[BlockWeights], count: int) -> list[nn.Module]:
    """Return the next `count` blocks of `weights` in int8, between a rotation and its inverse."""
    blocks: list[Any] = [create_int8_block(next(weights)) for _ in range(count)]
    rotations = [Rotation(len(blocks[0].projection.bias))] if blocks else []
    return [*rotations, *blocks, *rotations]


def _has_layers(block: nn.Module, expected: set[str], activation_name: str) -> bool:
    """Return whether `block` has exactly the submodules `expected`, with the exact GELU as `activation_name`."""
    modules = {name: item for name, item in block.named_modules() if not isinstance(item, nn.Identity | nn.Dropout)}
    activation = modules.get(activation_name)
    is_gelu = type(activation).__name__ == "GELU" and getattr(activation, "approximate", "none") == "none"
    return is_gelu and modules.keys() - _OPTIONAL_LAYERS == expected


def _read_timm_block(block: Any) -> BlockWeights:
    return BlockWeights(
        block.attn.num_heads,
        block.norm1.eps,
        _fold_attention_scale(_fold_layer_norm(block.norm1, _read_affine(block.attn.qkv)), block.attn.scale),
        _fold_layer_scale(_read_affine(block.attn.proj), block.ls1),
        _fold_layer_norm(block.norm2, _read_affine(block.mlp.fc1)),
        _fold_layer_scale(_read_affine(block.mlp.fc2), block.ls2),
    )


def _read_clip_block(block: Any) -> BlockWeights:
    qkv = _fold_layer_norm(block.ln_1, Affine(block.attn.in_proj_weight, block.attn.in_proj_bias))
    return BlockWeights(
        block.attn.num_heads,
        block.ln_1.eps,
        _fold_attention_scale(qkv, block.attn.head_dim**-0.5),
        _fold_layer_scale(_read_affine(block.attn.out_proj), block.ls_1),
        _fold_layer_norm(block.ln_2, _read_affine(block.mlp.c_fc)),
        _fold_layer_scale(_read_affine(block.mlp.c_proj), block.ls_2),
    )


def _read_affine(layer: nn.Linear | nn.Conv2d) -> Affine:
    return Affine(layer.weight, torch.zeros(len(layer.weight)) if layer.bias is None else layer.bias)


def _fold_layer_norm(norm: nn.LayerNorm, affine: Affine) -> Affine:
    shift = 0 if norm.bias is None else affine.weight @ norm.bias
    return Affine(affine.weight * norm.weight, affine.bias + shift)


def _fold_layer_scale(affine: Affine, layer_scale: nn.Module) -> Affine:
    if isinstance(layer_scale, nn.Identity):
        return affine
    scale = layer_scale(torch.ones(len(affine.weight)))
    return Affine(affine.weight * scale[:, None], affine.bias * scale)


def _fold_attention_scale(qkv: Affine, scale: float) -> Affine:
    """Multiply the queries of `qkv` by `scale`, in place."""
    width = len(qkv.bias) // 3
    qkv.weight[:width] *= scale
    qkv.bias[:width] *= scale
    qkv.bias[width : 2 * width] = 0  # softmax is invariant to the key bias, which only loses precision
    return qkv
