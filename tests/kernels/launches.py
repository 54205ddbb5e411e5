"""Calls that reach the kernels' configurations, for `tests.support.compilation`. Launches are recorded, not run."""

import itertools

import torch

from fastda.kernels import images, layers, noise, optim, random
from fastda.kernels.augment import Strength, augment
from fastda.kernels.conv import kernel as conv_triton
from fastda.kernels.norm import norm_act
from tests.support.tensors import make_draw

DTYPES = [torch.bfloat16, torch.float16, torch.float32]
VARIANTS = ["none", "residual", "pool", "noise", "mean"]
DRAW = make_draw("cpu", domains=range(2))


def make_tensor(*shape, dtype=torch.float32):
    return layers.allocate_dense(shape, DRAW.state, dtype).requires_grad_(dtype.is_floating_point)


def run_backward(output):
    output.backward(torch.empty_like(output))


def get_norm_options(variant, residual):
    extras = {"noise": {"tail": "pool", "draw": DRAW}, "residual": {"residual": residual}}.get(
        variant, {"tail": variant}
    )
    return {"eps": 1e-3, "slope": 0.1, **extras}


def run_norm(shape, variant, dtype, moments=None):
    x, weight = make_tensor(*shape, dtype=dtype), make_tensor(shape[1])
    run_backward(norm_act(x, weight, weight, 2, moments=moments, **get_norm_options(variant, x)).output)


def run_conv(inputs, outputs, dtype, flip=False):
    x = make_tensor(4, inputs, 32, 32, dtype=dtype)
    weight = make_tensor(*((inputs, outputs) if flip else (outputs, inputs)), 3, 3, dtype=dtype)
    for config in conv_triton.list_tilings(inputs, outputs, dtype):
        conv_triton.convolve(x, weight, 2, flip, config)


def run_images(size, variant, indexed, dtype):
    batch = images.Images(torch.empty(4, size, size, 3, dtype=variant), torch.arange(4) if indexed else None)
    images.load(batch)
    result = images.instance_norm(batch, make_tensor(3), make_tensor(3), 1e-3, dtype)
    run_backward(result.output)
    result.input_grad(result.output, slice(None))
    if variant.is_floating_point and not indexed:
        run_backward(
            images.instance_norm(
                images.Images(batch.pool.requires_grad_()), make_tensor(3), make_tensor(3), 1, dtype
            ).output
        )


def run_augment(variant, indexed, normalise, dtype):
    batch = images.Images(torch.empty(4, 32, 32, 3, dtype=variant), torch.arange(4) if indexed else None)
    augment(batch, DRAW, Strength(), normalise, dtype)


def run_optim(n, averaged, low_dtype, scaled, nesterov):
    flat, scalar = torch.empty(n), torch.ones(())
    extras = flat if averaged else None, low_dtype and flat.to(low_dtype)
    shared = {"count": scalar.long(), "commit": scalar.bool(), "decay": 0.9}
    optim.average_step(flat, flat, extras[1], **shared)
    shared |= {"lr": scalar, "scale": scalar if scaled else None, "weight_decay": 0}
    optim.adam_step(flat, flat, flat, flat, *extras, betas=(0.5, 0.999), eps=1e-8, **shared)
    optim.sgd_step(flat, flat, flat, *extras, momentum=0.9, nesterov=nesterov, **shared)


def launch_vectorized():
    """The `small` network's layers and a ResNet's, in bf16: all of these should load 128 bits at a time."""
    for variant in VARIANTS:
        run_norm((128, 64, 8, 8), variant, torch.bfloat16)
    run_conv(64, 64, torch.bfloat16)
    run_images(32, torch.uint8, True, torch.bfloat16)
    run_backward(noise.dropout_noise(make_tensor(128, 64, 16, 16, dtype=torch.bfloat16), DRAW))
    run_optim(4096, True, torch.bfloat16, False, True)


def launch_unvectorized():
    """The rest of the papers' steps: logits, RGB and draws."""
    run_augment(torch.uint8, True, True, torch.bfloat16)
    run_augment(torch.uint8, True, False, torch.float32)
    run_norm((128, 10), "none", torch.float32)
    run_conv(3, 64, torch.bfloat16)
    run_conv(64, 3, torch.bfloat16, flip=True)
    run_backward(noise.dropout(make_tensor(128, 256), DRAW))
    random.uniform(DRAW, 64)
    random.normal(DRAW, 3072)
    random.sample(DRAW, (5, 7), 64, torch.arange(5))


def launch_all_norm():
    """The tiling depends on the dtype, the tile's width, whether 16 divides C, and whether a group is small."""
    for dtype, channels, variant in itertools.product(DTYPES, [3, 10, 16, 33, 64], VARIANTS):
        run_norm((4, channels, 4, 4), variant, dtype)
        run_norm((16, channels, 32, 32), variant, dtype)
        run_norm((4, channels, 4, 4), variant, dtype, moments=torch.empty(2, 1, 3, channels))
    run_norm((4, 1, 4, 4), "pool", torch.float32)  # Triton specialises an argument of 1


def launch_all_conv():
    """Widths are compiled in, so these represent the cases: aligned or not, under or over each threshold."""
    widths = [(1, 4), (3, 32), (3, 96), (8, 8), (11, 11), (16, 16), (24, 24), (32, 32), (33, 70), (64, 64), (96, 96)]
    for dtype in DTYPES:
        for inputs, outputs in [*widths, (48, 48), (96, 192), (192, 192), (512, 512)]:
            run_conv(inputs, outputs, dtype)
        for inputs, outputs in [(32, 3), (64, 3), (96, 3), (11, 3), (33, 33), (64, 20)]:
            run_conv(inputs, outputs, dtype, flip=True)


def launch_all_other():
    for case in itertools.product([32, 7], [torch.uint8, *DTYPES], [True, False], DTYPES):
        run_images(*case)
    for case in itertools.product([torch.uint8, torch.float32], [True, False], [True, False], DTYPES):
        run_augment(*case)
    for dtype, channels in itertools.product(DTYPES, [3, 10, 16, 20, 32, 33, 64]):
        run_backward(noise.dropout_noise(make_tensor(4, channels, dtype=dtype), DRAW))
    for dtype, channels in itertools.product(DTYPES, [33, 256]):
        run_backward(noise.dropout(make_tensor(128, channels, dtype=dtype), DRAW))
    for case in itertools.product([4096, 77], [True, False], [None, *DTYPES[:2]], [True, False], [True, False]):
        run_optim(*case)
    random.uniform(DRAW, 7)
    random.normal(DRAW, 7)
