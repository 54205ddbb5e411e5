"""The reference augmentation. It uses a planar layout, because a CPU cannot vectorise over three channels."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastda.kernels.augment.strength import EPS, GAIN_OFFSET, GRID_SIZE, MAX_BLUR_RADIUS, Strength
from fastda.kernels.backend import cdiv, is_host_readable
from fastda.kernels.images import Images
from fastda.kernels.layers import allocate_dense, get_accumulation_dtype
from fastda.kernels.random import Draw, uniform


def standardise_images(x: Tensor) -> Tensor:
    """Centre each channel of each image in `x` [n, C, H, W], and scale all channels jointly to unit variance."""
    x = x - x.mean((2, 3), keepdim=True)
    return x * (x.square().mean((1, 2, 3), keepdim=True) + EPS).rsqrt()


class _Axis(NamedTuple):
    centres: Tensor  # [n]: pixel centres in [-1, 1]
    box_filters: Tensor  # [radius, n, n]: the box-filter matrix for each radius
    interpolation: Tensor  # [GRID_SIZE, n]: the linear interpolation matrix


class _Geometry(NamedTuple):
    rows: _Axis
    columns: _Axis
    grid_basis: Tensor  # [6, H W 2]: maps a flattened 2x3 affine matrix to the grid for `grid_sample`
    shading_basis: Tensor  # [GRID_SIZE ** 2, H W]: the bilinear interpolation matrix


def _build_axis(n: int, dtype: torch.dtype, device: torch.device) -> _Axis:
    pixels, knots = (torch.arange(count, dtype=dtype, device=device) for count in (n, GRID_SIZE))
    radii = torch.arange(MAX_BLUR_RADIUS + 1, device=device).view(-1, 1, 1)
    window = ((pixels[:, None] - pixels).abs() <= radii).to(dtype)
    positions = ((pixels + 0.5) * (GRID_SIZE / n) - 0.5).clamp(0, GRID_SIZE - 1)
    interpolation = (1 - (positions - knots[:, None]).abs()).clamp(min=0)
    return _Axis((2 * pixels + 1) / n - 1, window / window.sum(1, keepdim=True), interpolation)


def _build_geometry(height: int, width: int, dtype: torch.dtype, device: torch.device) -> _Geometry:
    rows, columns = _build_axis(height, dtype, device), _build_axis(width, dtype, device)
    y, x = torch.meshgrid(rows.centres, columns.centres, indexing="ij")
    points, identity = torch.stack([x, y, torch.ones_like(x)]).flatten(1), torch.eye(2, dtype=dtype, device=device)
    grid_basis = (identity[:, None, None, :] * points[None, :, :, None]).reshape(6, -1)
    return _Geometry(rows, columns, grid_basis, torch.kron(rows.interpolation, columns.interpolation))


_get_cached_geometry = functools.cache(_build_geometry)


def _sample_signed(draw: Draw, stream_offset: int, count: int, dtype: torch.dtype) -> Tensor:
    """Sample [G, count] uniformly from [-1, 1), from the stream `draw.stream_id + stream_offset`."""
    return uniform(draw._replace(stream_id=draw.stream_id + stream_offset), count).to(dtype).mul_(2).sub_(1)


def augment(images: Images, draw: Draw, strength: Strength, normalise: bool, dtype: torch.dtype) -> Tensor:
    pool, index, compute_dtype = images.pool, images.index, get_accumulation_dtype(dtype)
    x = pool if index is None else pool.index_select(0, index)
    x = x.movedim(-1, 1).contiguous().to(compute_dtype, copy=True)
    n, channels, height, width = x.shape
    if pool.dtype == torch.uint8:
        for plane, a, b in zip(x.unbind(1), *images.get_scale_and_offset(), strict=True):
            plane.mul_(a).add_(b)
    geometry = (_get_cached_geometry if is_host_readable(x) else _build_geometry)(height, width, x.dtype, x.device)
    lanes = 4 * cdiv(channels, 4)  # each Philox counter yields four numbers
    params = _sample_signed(draw, 0, n // draw.groups * (GAIN_OFFSET + lanes), compute_dtype).view(n, -1)

    corners = x[:, :, :1, :1].clone()
    if strength.shift or strength.warp or strength.zoom or strength.close_up or strength.narrow or strength.mirror:
        grid = (_build_affine_matrices(params, strength) @ geometry.grid_basis).view(n, height, width, 2)
        x = F.grid_sample(x, grid, padding_mode="reflection", align_corners=False)
    if strength.neighbours:
        _add_distractors(strength.neighbours, *(t.unflatten(0, (draw.groups, -1)) for t in (x, corners, params)))
    for radius in range(1, strength.blur + 1):
        blurred = x.unflatten(0, (draw.groups, -1))[:, radius :: strength.blur + 1]
        blurred.copy_(geometry.rows.box_filters[radius].T @ (blurred @ geometry.columns.box_filters[radius]))
    mean = x.mean((2, 3), keepdim=True)
    x -= mean
    if strength.is_photometric:
        _apply_photometric(x, params, draw, strength, geometry)
    if normalise:
        if strength.is_photometric:
            x -= x.mean((2, 3), keepdim=True)
        x /= _compute_std(x)
    else:
        x += mean
    return allocate_dense(x.shape, x, dtype).copy_(x)


def _build_affine_matrices(params: Tensor, strength: Strength) -> Tensor:
    """Return the flattened 2x3 matrices [n, 6] that map output coordinates to input coordinates."""
    linear = strength.warp * params[:, 2:6].reshape(-1, 2, 2)
    linear.diagonal(dim1=1, dim2=2).add_(1)
    scales = strength.zoom * params[:, 6:8] - strength.close_up / 2 * (params[:, 16:17] + 1)
    scales[:, 0] += strength.narrow / 2 * (params[:, 17] + 1)
    linear *= scales.exp_()[..., None]
    if strength.mirror:
        linear[:, 0] *= _to_sign(params[:, 8:9])
    return torch.cat([linear, 2 * strength.shift * params[:, :2, None]], 2).flatten(1)


def _add_distractors(probability: float, x: Tensor, corners: Tensor, params: Tensor) -> None:
    """Add halves of the adjacent images in a group, minus their corner pixel, to `x` [G, n, C, H, W] in place."""
    half, rest = x.shape[-1] // 2, x.shape[-1] - x.shape[-1] // 2
    left, right = (params[..., 14:16, None, None] < 2 * probability - 1).to(x.dtype).split(1, 2)
    before = x[..., rest:].roll(1, 1).sub_(corners.roll(1, 1))
    after = x[..., :half].roll(-1, 1).sub_(corners.roll(-1, 1))
    x[..., :half].addcmul_(before, left)
    x[..., rest:].addcmul_(after, right)


def _apply_photometric(x: Tensor, params: Tensor, draw: Draw, strength: Strength, geometry: _Geometry) -> None:
    """Apply gain, inversion, shading, noise and cut-out in place, to images with zero-mean channels."""
    n, channels, height, width = x.shape
    lanes, params = params.shape[1] - GAIN_OFFSET, params[..., None, None]
    if strength.colour or strength.invert:
        gains = 1 + strength.colour * params[:, GAIN_OFFSET : GAIN_OFFSET + channels]
        x *= gains * _to_sign(params[:, 9:10]) if strength.invert else gains
    # These factors scale a uniform [-1, 1) sample to at most the image's standard deviation.
    shading, noise = ((params[:, 10:12] + 1) * (_compute_std(x) * (math.sqrt(3) / 2))).split(1, 1)
    if strength.shading:
        knots = _sample_signed(draw, 1, n // draw.groups * GRID_SIZE**2 * lanes, x.dtype)
        knots = knots.view(n, GRID_SIZE, GRID_SIZE, lanes)
        knots = (knots[..., :channels] * shading).movedim(-1, 1).reshape(-1, GRID_SIZE * GRID_SIZE)
        x.view(n * channels, -1).addmm_(knots, geometry.shading_basis, alpha=strength.shading)
    if strength.noise:  # one noise field per group, scaled per image, is far cheaper to generate
        field = _sample_signed(draw, 2, height * width * lanes, x.dtype).view(-1, 1, height, width, lanes)
        field = field[..., :channels].movedim(-1, 2).contiguous()
        x.unflatten(0, (draw.groups, -1)).addcmul_(field, noise.unflatten(0, (draw.groups, -1)), value=strength.noise)
    if strength.cutout:
        mask_x = ((geometry.columns.centres - params[:, 12:13]).abs() < strength.cutout).to(x.dtype)
        mask_y = ((geometry.rows.centres[:, None] - params[:, 13:14]).abs() < strength.cutout).to(x.dtype)
        x.addcmul_(x, mask_x * mask_y, value=-1)


def _to_sign(param: Tensor) -> Tensor:
    return (param < 0) * -2 + 1


def _compute_std(centred: Tensor) -> Tensor:
    """Return the standard deviation [n, 1, 1, 1] of each zero-mean image."""
    norm = torch.linalg.vector_norm(centred, dim=(1, 2, 3), keepdim=True)
    return norm.square_().div_(centred[0].numel()).add_(EPS).sqrt_()
