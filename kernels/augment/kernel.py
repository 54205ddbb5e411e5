"""The augmentation's kernel. One program applies all stages to one image, in tiles of [pixels, 4 channels].

Between stages the image is stored in two scratch buffers, which fit in the cache at digit resolution.
"""

from __future__ import annotations

import torch
from torch import Tensor

from fastda.kernels.augment.strength import EPS, GAIN_OFFSET, GRID_SIZE, Strength
from fastda.kernels.backend import jit, launch_kernel, tl
from fastda.kernels.images import Images
from fastda.kernels.layers import allocate_dense
from fastda.kernels.random import DRAW_SCALARS, Draw, generate_stream_words, open_stream

_BLOCK = 256  # pixels


@jit
def _sample_signed(stream: tl.tuple, counter: tl.tensor) -> tl.tensor:
    """Sample four values from [-1, 1) for each counter, along the last axis."""
    return (generate_stream_words(stream, counter) & 0xFFFFFF).to(tl.float32) * 1.1920928955078125e-07 - 1


@jit
def _get_param(params: tl.tensor, index: tl.constexpr) -> tl.tensor:
    return tl.sum(tl.where(tl.arange(0, params.shape[0]) == index, params, 0.0))


@jit
def _reflect_coordinate(position: tl.tensor, n: int) -> tl.tuple:
    """Reflect a coordinate into [-1, 1], and return its two adjacent pixels of `n` and the interpolation weight."""
    periods = tl.abs(position + 1) * 0.25
    folded = 1 - tl.abs(2 * (periods - periods.to(tl.int32)) - 1)
    pixel = tl.minimum(tl.maximum(folded * n - 0.5, 0.0), n - 1.0)
    low = pixel.to(tl.int32)
    return low, tl.minimum(low + 1, n - 1), pixel - low


@jit
def _locate_knots(pixel: tl.tensor, n: int, GRID_SIZE: tl.constexpr) -> tl.tuple:
    """Return the two shading knots adjacent to `pixel`, and the interpolation weight."""
    position = tl.minimum(tl.maximum((pixel + 0.5) * GRID_SIZE / n - 0.5, 0.0), GRID_SIZE - 1.0)
    low = position.to(tl.int32)
    return low, tl.minimum(low + 1, GRID_SIZE - 1), position - low


@jit
def _lerp_2d(
    a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor, weight_x: tl.tensor, weight_y: tl.tensor
) -> tl.tensor:
    upper = a + weight_x * (b - a)
    return upper + weight_y * (c + weight_x * (d - c) - upper)


@jit
def _sample_params(stream: tl.tuple, row: int, GAIN_OFFSET: tl.constexpr) -> tl.tensor:
    """Sample the image's first GAIN_OFFSET parameters, padded to a power of 2."""
    return _sample_signed(stream, row * (GAIN_OFFSET // 4 + 1) + tl.arange(0, 8))


@jit
def _locate_image(pool: tl.tensor, index: tl.tensor, image: tl.tensor, pixels: int) -> tl.tensor:
    """Return pointers [1, 4] to the channels of the image's first pixel."""
    if index is not None:
        image = tl.load(index + image).to(tl.int64)
    return pool + image * 3 * pixels + tl.arange(0, 4)[None, :]


@jit
def _load_warped(
    source: tl.tensor, params: tl.tensor, x_index: tl.tensor, y_index: tl.tensor, mask: tl.tensor, geometry: tl.tuple
) -> tl.tensor:
    """Load warped pixels minus the image's first pixel. The shift keeps later sums precise if the mean is large."""
    height, width, shift, warp, zoom, close_up, narrow, mirror = geometry
    x, y = (2 * x_index + 1) / width - 1, (2 * y_index + 1) / height - 1
    zoom_in = close_up / 2 * (_get_param(params, 16) + 1)
    scale_x = tl.exp(zoom * _get_param(params, 6) - zoom_in + narrow / 2 * (_get_param(params, 17) + 1))
    scale_x *= tl.where(_get_param(params, 8) < 0, 1 - 2 * mirror, 1.0)
    from_x = scale_x * (x + warp * (_get_param(params, 2) * x + _get_param(params, 3) * y))
    scale_y = tl.exp(zoom * _get_param(params, 7) - zoom_in)
    from_y = scale_y * (y + warp * (_get_param(params, 4) * x + _get_param(params, 5) * y))
    left, right, weight_x = _reflect_coordinate(from_x + 2 * shift * _get_param(params, 0), width)
    top, bottom, weight_y = _reflect_coordinate(from_y + 2 * shift * _get_param(params, 1), height)
    upper, lower, is_channel = source + 3 * width * top, source + 3 * width * bottom, tl.arange(0, 4)[None, :] < 3
    load_mask = mask & is_channel
    values = _lerp_2d(
        tl.load(upper + 3 * left, load_mask, 0).to(tl.float32), tl.load(upper + 3 * right, load_mask, 0).to(tl.float32),
        tl.load(lower + 3 * left, load_mask, 0).to(tl.float32), tl.load(lower + 3 * right, load_mask, 0).to(tl.float32),
        weight_x, weight_y,
    )  # fmt: skip
    return tl.where(load_mask, values - tl.load(source, is_channel, 0).to(tl.float32), 0.0)


@jit
def _compute_moments(total: tl.tensor, squares: tl.tensor, pixels: int) -> tl.tuple:
    """Return each channel's mean and variance [1, 4], from per-lane sums."""
    mean = tl.sum(total, 0)[None, :] / pixels
    variance = tl.sum(squares, 0)[None, :] / pixels - mean * mean
    return mean, tl.where(variance < 0, 0.0, variance)


@jit(do_not_specialize=[*DRAW_SCALARS, "rows", "height", "width", "blur"], do_not_specialize_on_alignment=["index"])
def _augment_kernel(
    pool: tl.tensor, index: tl.tensor, scratch: tl.tensor, out: tl.tensor, rows: int, height: int, width: int,
    a0: float, a1: float, a2: float, b0: float, b1: float, b2: float,
    shift: float, warp: float, zoom: float, close_up: float, narrow: float, mirror: float, neighbours: float,
    blur: int, colour: float, invert: float, shading: float, noise: float, cutout: float, eps: float,
    state: tl.tensor, stream_id: int, hypothesis: int, domain: int, domains: int,
    NORMALISE: tl.constexpr, GAIN_OFFSET: tl.constexpr, GRID_SIZE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Reads pool[index] and writes out [G, rows, H, W, 3], once each. `scratch` is [G rows, 2, H W, 4]."""
    row, group, pixels = tl.program_id(0), tl.program_id(1), height * width
    image = (group * rows + row).to(tl.int64)
    lane, c = tl.arange(0, BLOCK)[:, None], tl.arange(0, 4)[None, :]
    scratch_a, out = scratch + image * 8 * pixels + c, out + image * 3 * pixels + c
    scratch_b = scratch_a + 4 * pixels
    stream = open_stream(state, stream_id, hypothesis, domain, domains, group)
    source, params = _locate_image(pool, index, image, pixels), _sample_params(stream, row, GAIN_OFFSET)
    gain = 1 + colour * _sample_signed(stream, (row + 1) * (GAIN_OFFSET // 4 + 1) - 1 + tl.zeros([1, 1], tl.int32))
    gain *= tl.where(_get_param(params, 9) < 0, 1 - 2 * invert, 1.0)

    # Warp, and add the distractors, each warped with its image's parameters.
    a, b = tl.where(c == 0, a0, tl.where(c == 1, a1, a2)), tl.where(c == 0, b0, tl.where(c == 1, b1, b2))
    geometry, half = (height, width, shift, warp, zoom, close_up, narrow, mirror), width // 2
    for start in range(0, pixels, BLOCK):
        p = start + lane
        values = _load_warped(source, params, p % width, p // width, p < pixels, geometry)
        for side in tl.static_range(2):
            if _get_param(params, 14 + side) < 2 * neighbours - 1:
                other, other_column = (row + rows + 2 * side - 1) % rows, p % width + (1 - 2 * side) * (width - half)
                other_source = _locate_image(pool, index, image - row + other, pixels)
                in_bounds = (p < pixels) & ((other_column >= 0) & (other_column < width))
                other_params = _sample_params(stream, other, GAIN_OFFSET)
                values += _load_warped(other_source, other_params, other_column, p // width, in_bounds, geometry)
        tl.store(scratch_a + 4 * p, a * values, p < pixels)
    tl.debug_barrier()

    # Box blur. A radius of 0 is a copy.
    radius = row % (blur + 1)
    total, squares = tl.zeros([BLOCK, 4], tl.float32), tl.zeros([BLOCK, 4], tl.float32)
    for start in range(0, pixels, BLOCK):
        p = start + lane
        values, count = tl.zeros([BLOCK, 4], tl.float32), tl.zeros([BLOCK, 1], tl.float32)
        for dy in range(-radius, radius + 1):
            for dx in range(-radius, radius + 1):
                x_index, y_index = p % width + dx, p // width + dy
                mask = (p < pixels) & (x_index >= 0) & (x_index < width) & (y_index >= 0) & (y_index < height)
                values += tl.load(scratch_a + 4 * (y_index * width + x_index), mask, 0.0)
                count += mask.to(tl.float32)
        values /= tl.maximum(count, 1.0)
        tl.store(scratch_b + 4 * p, values, p < pixels)
        total += values
        squares += values * values
    mean, variance = _compute_moments(total, squares, pixels)
    tl.debug_barrier()

    # Colour, inversion, shading, noise and cut-out.
    unit = tl.sqrt(tl.sum(variance * gain * gain) / 3 + eps) * 0.8660254037844386
    shading_scale = shading * unit * (_get_param(params, 10) + 1)
    noise_scale = noise * unit * (_get_param(params, 11) + 1)
    centre_x, centre_y = _get_param(params, 12), _get_param(params, 13)
    shading_stream = open_stream(state, stream_id + 1, hypothesis, domain, domains, group)
    noise_stream = open_stream(state, stream_id + 2, hypothesis, domain, domains, group)
    total, squares = tl.zeros([BLOCK, 4], tl.float32), tl.zeros([BLOCK, 4], tl.float32)
    for start in range(0, pixels, BLOCK):
        p = start + lane
        left, right, weight_x = _locate_knots(p % width, width, GRID_SIZE)
        top, bottom, weight_y = _locate_knots(p // width, height, GRID_SIZE)
        above, below = (row * GRID_SIZE + top) * GRID_SIZE, (row * GRID_SIZE + bottom) * GRID_SIZE
        shade = _lerp_2d(
            _sample_signed(shading_stream, above + left), _sample_signed(shading_stream, above + right),
            _sample_signed(shading_stream, below + left), _sample_signed(shading_stream, below + right),
            weight_x, weight_y,
        )  # fmt: skip
        centred = tl.load(scratch_b + 4 * p, p < pixels, 0.0) - mean
        values = centred * gain + shading_scale * shade + noise_scale * _sample_signed(noise_stream, p)
        x, y = (2 * (p % width) + 1) / width - 1, (2 * (p // width) + 1) / height - 1
        is_cut_out = (tl.abs(x - centre_x) < cutout) & (tl.abs(y - centre_y) < cutout)
        values = tl.where((p < pixels) & (c < 3) & ~is_cut_out, values, 0.0)
        tl.store(scratch_a + 4 * p, values, p < pixels)
        total += values
        squares += values * values
    tl.debug_barrier()

    if NORMALISE:
        centre, variance = _compute_moments(total, squares, pixels)
        scale = tl.rsqrt(tl.sum(variance) / 3 + eps)
    else:
        centre, scale = -(mean + a * tl.load(source, c < 3, 0).to(tl.float32) + b), 1.0
    for start in range(0, pixels, BLOCK):
        p = start + lane
        tl.store(out + 3 * p, (tl.load(scratch_a + 4 * p, p < pixels) - centre) * scale, (p < pixels) & (c < 3))


def augment(images: Images, draw: Draw, strength: Strength, normalise: bool, dtype: torch.dtype) -> Tensor:
    pool, index = images.pool.contiguous(), None if images.index is None else images.index.contiguous()
    n, (height, width) = len(pool if index is None else index), pool.shape[1:3]
    out = allocate_dense((n, 3, height, width), pool, dtype)
    scratch = allocate_dense((n, 8 * height * width), pool, torch.float32)
    a, b = images.get_scale_and_offset()
    magnitudes = (int(value) if name == "blur" else float(value) for name, value in strength._asdict().items())
    rows = n // draw.groups
    arguments = pool, index, scratch, out, rows, height, width, *a, *b, *magnitudes, EPS, *draw.get_kernel_args()
    constants = {"NORMALISE": normalise, "GAIN_OFFSET": GAIN_OFFSET, "GRID_SIZE": GRID_SIZE, "BLOCK": _BLOCK}
    launch_kernel(_augment_kernel, (rows, draw.groups), *arguments, **constants, num_warps=8, maxnreg=255)
    return out
