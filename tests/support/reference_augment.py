"""An independent augmentation from PyTorch functions, one image and transform at a time. It shares only the RNG."""

import itertools
import math

import torch
import torch.nn.functional as F

from fastda.kernels.random import uniform


def compute_std(image):
    return (image.var((1, 2), correction=0).mean() + 4e-4).sqrt()


def standardise_reference(image):
    return (image - image.mean((1, 2), keepdim=True)) / compute_std(image)


def augment_reference(images, draw, strength, normalise):
    n, channels, height, width = images.shape
    rows, lanes = n // draw.groups, 4 * math.ceil(channels / 4)

    def sample_signed(stream_id, *shape):
        return (2 * uniform(draw._replace(stream_id=draw.stream_id + stream_id), math.prod(shape)).double() - 1).view(
            -1, *shape
        )

    params, knots = sample_signed(0, rows, 20 + lanes), sample_signed(1, rows, 4, 4, lanes)[..., :channels]
    fields = sample_signed(2, height, width, lanes)[..., :channels]

    def warp_image(group, row):
        x, u = images[group * rows + row], params[group, row]
        matrix = torch.diag((strength.zoom * u[6:8]).exp()) @ (torch.eye(2).to(u) + strength.warp * u[2:6].view(2, 2))
        matrix *= math.exp(-strength.close_up * (u[16] + 1) / 2)
        matrix[0] *= math.exp(strength.narrow * (u[17] + 1) / 2)
        if strength.mirror and u[8] < 0:
            matrix[0] *= -1
        matrix = torch.cat([matrix, 2 * strength.shift * u[:2, None]], 1)
        grid = F.affine_grid(matrix[None], [1, *x.shape], align_corners=False)
        return F.grid_sample(x[None], grid, padding_mode="reflection", align_corners=False)[0]

    def get_distractor(group, row):
        return warp_image(group, row % rows) - images[group * rows + row % rows, :, :1, :1]

    results, rest = [], width - width // 2
    for group, row in itertools.product(range(draw.groups), range(rows)):
        x, u = warp_image(group, row), params[group, row]
        if (u[14] + 1) / 2 < strength.neighbours:
            x = x + F.pad(get_distractor(group, row - 1), (0, rest))[..., rest:]
        if (u[15] + 1) / 2 < strength.neighbours:
            x = x + F.pad(get_distractor(group, row + 1), (rest, 0))[..., :width]
        radius = row % (strength.blur + 1)
        x = F.avg_pool2d(x, 2 * radius + 1, 1, radius, count_include_pad=False)
        mean = x.mean((1, 2), keepdim=True)
        x = (x - mean) * (1 + strength.colour * u[20 : 20 + channels, None, None])
        if strength.invert and u[9] < 0:
            x = -x
        unit = math.sqrt(3) * compute_std(x)
        shading = F.interpolate(knots[group, row].permute(2, 0, 1)[None], (height, width), mode="bilinear")[0]
        x = x + unit * strength.shading * (u[10] + 1) / 2 * shading
        x = x + unit * strength.noise * (u[11] + 1) / 2 * fields[group].permute(2, 0, 1)
        ys, xs = ((2 * torch.arange(size).to(u) + 1) / size - 1 for size in (height, width))
        x[:, ((ys - u[13]).abs() < strength.cutout)[:, None] & ((xs - u[12]).abs() < strength.cutout)] = 0
        results.append(standardise_reference(x) if normalise else x + mean)
    return torch.stack(results)
