"""Baseline implementation of the `fixmatch` recipe in PyTorch, with the standard optimisations."""

import math
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bench.baselines.coda import BaselineOptions, WeightAverage
from fastda.config.schema import Config
from fastda.kernels.augment import Strength
from fastda.methods import FixMatch
from fastda.methods.self_training import MIN_PRIOR_GAIN, RAMP_INTERVAL


def standardise_images(x: Tensor) -> Tensor:
    x = x - x.mean((2, 3), keepdim=True)
    return x * (x.square().mean((1, 2, 3), keepdim=True) + 4e-4).rsqrt()


def augment(pixels: Tensor, s: Strength) -> Tensor:
    """Augment uint8 `pixels` [n, H, W, 3] with the transforms that the digit recipe uses."""
    x = pixels.permute(0, 3, 1, 2).contiguous() / 127.5 - 1
    n, size = len(x), x.shape[2]

    def sample_signed(*shape: int) -> Tensor:
        return 2 * torch.rand(shape, device=x.device) - 1

    eye, (zoom_in, squeeze) = torch.eye(2, device=x.device), torch.rand(2, n, 1, 1, device=x.device)
    scales = s.zoom * sample_signed(n, 2, 1) - s.close_up * zoom_in + s.narrow * squeeze * eye[:, :1]
    linear, corners = (eye + s.warp * sample_signed(n, 2, 2)) * scales.exp(), x[:, :, :1, :1]
    grid = F.affine_grid(
        torch.cat([linear, 2 * s.shift * sample_signed(n, 2, 1)], 2), list(x.shape), align_corners=False
    )
    x = F.grid_sample(x, grid, padding_mode="reflection", align_corners=False)
    if not s.is_photometric:
        return standardise_images(x)
    if s.neighbours:
        left, right = ((x - corners) * (torch.rand(2, n, 1, 1, 1, device=x.device) < s.neighbours)).unbind()
        x = x + torch.cat([left.roll(1, 0)[..., size // 2 :], right.roll(-1, 0)[..., : size // 2]], 3)
    pixel, radius = torch.arange(size, device=x.device), torch.arange(n, device=x.device) % (s.blur + 1)
    box = F.normalize(((pixel[:, None] - pixel).abs() <= radius.view(-1, 1, 1, 1)).float(), p=1, dim=-1)
    x = box @ x @ box.mT  # several times faster than average pooling
    x = standardise_images(x * (1 + s.colour * sample_signed(n, 3, 1, 1)) * sample_signed(n, 1, 1, 1).sign())
    shading, noise = math.sqrt(3) * torch.rand(2, n, 1, 1, 1, device=x.device)
    x = x + s.shading * shading * F.interpolate(sample_signed(n, 3, 4, 4), size, mode="bilinear")
    x = x + s.noise * noise * sample_signed(3, size, size)
    coordinates = (2 * pixel + 1) / size - 1
    cutout_mask = ((coordinates[:, None] - sample_signed(n, 1, 1, 1)).abs() < s.cutout) & (
        (coordinates - sample_signed(n, 1, 1, 1)).abs() < s.cutout
    )
    return standardise_images(x.masked_fill(cutout_mask, 0))


class Net(nn.Module):
    def __init__(self, width: int, size: int, classes: int) -> None:
        super().__init__()
        widths = 3, width, width, 2 * width, 2 * width, 4 * width
        self.convs = nn.ModuleList(nn.Conv2d(a, b, 3, padding=1, bias=False) for a, b in pairwise(widths))
        self.hidden = nn.Linear(4 * width * (size // 8) ** 2, 4 * width, bias=False)
        self.norms = nn.ModuleList(nn.BatchNorm2d(channels) for channels in [*widths[1:], 4 * width])
        self.last = nn.Linear(4 * width, classes)

    def forward(self, x: Tensor, record: bool = False) -> Tensor:
        def apply_norm(x: Tensor, norm: Any) -> Tensor:
            mean, var = (norm.running_mean, norm.running_var) if record or not self.training else (None, None)
            x = F.batch_norm(x, mean, var, norm.weight, norm.bias, self.training, 0.05, 1e-3)
            return F.leaky_relu(x, 0.1, inplace=True)

        for i, conv in enumerate(self.convs):
            x = apply_norm(conv(x) if i % 2 else F.max_pool2d(conv(x), 2), self.norms[i])
        return self.last(apply_norm(self.hidden(x.movedim(1, -1).flatten(1)), self.norms[-1])).float()


def orthogonalise_matrix(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Newton-Schulz as in `torch.optim.Muon`, which supports neither 4-D weights nor capture with a schedule."""
    x = (x / x.norm().clamp(min=1e-20)).to(dtype)
    for _ in range(3):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x


class PlainFixMatch:
    """`source` and `target` are uint8 [N, H, W, 3], on the device."""

    def __init__(
        self,
        source: Tensor,
        labels: Tensor,
        target: Tensor,
        config: Config,
        settings: FixMatch.Settings,
        options: BaselineOptions,
    ) -> None:
        self.source, self.labels, self.target, self.config, self.s = source, labels, target, config, settings
        self.options, self.device = options, source.device
        self.net = Net(config.width or 32, config.image_size, 10).to(self.device, memory_format=options.layout)  # type: ignore
        self.matrices = [module.get_parameter("weight") for module in (*self.net.convs, self.net.hidden)]
        self.velocities = [torch.zeros_like(weight) for weight in self.matrices]
        self.lr, self.progress = torch.zeros(2, device=self.device)
        adam_options = {"fused": True, "capturable": self.device.type == "cuda"} if options.tuned else {}
        adam_parameters = [*self.net.norms.parameters(), *self.net.last.parameters()]
        self.adam = torch.optim.Adam(adam_parameters, self.lr, (config.beta1, config.beta2), **adam_options)
        self.ema = WeightAverage(self.net.parameters(), 1 - config.average_decay)
        self.sample_batch, self.loss = options.compiled(self._sample_batch), options.compiled(self._loss)
        self.step_muon = options.compiled(self._step_muon)

    def _sample_batch(self) -> list[Tensor]:
        s, t = (
            torch.randint(len(x), (self.config.batch_size,), device=self.device) for x in (self.source, self.target)
        )
        views = (self.source[s], self.s.source_strength), (self.target[t], self.s.weak), (self.target[t], self.s.strong)
        return [
            *(augment(*view).to(self.options.dtype, memory_format=self.options.layout) for view in views),
            self.labels[s],
        ]

    def _loss(self, source: Tensor, weak: Tensor, strong: Tensor, labels: Tensor) -> Tensor:
        s = self.s
        with torch.no_grad():
            pseudo_labels = self.net(weak, record=True).softmax(1)
            relative_prior = pseudo_labels.mean(0) * pseudo_labels.shape[1]
            pseudo_labels = F.normalize(
                pseudo_labels
                / relative_prior**s.balance
                * (s.least_share / relative_prior).clamp(min=1) ** MIN_PRIOR_GAIN,
                p=1,
            )
        student = self.net(strong)
        sample_losses = F.cross_entropy(student, F.normalize(pseudo_labels**s.sharpness, p=1), reduction="none")
        consistency = ((self.progress - RAMP_INTERVAL[0]) / (RAMP_INTERVAL[1] - RAMP_INTERVAL[0])).clamp(0, 1) * (
            sample_losses * (pseudo_labels.amax(1) > s.threshold)
        ).mean()
        uniformity = -student.softmax(1).mean(0).log().mean()
        return (
            F.cross_entropy(self.net(source), labels, label_smoothing=s.label_smoothing)
            + consistency
            + s.lambda_spread * uniformity
        )

    @torch.no_grad()
    def _step_muon(self, grads: list[Tensor]) -> None:
        config = self.config
        for weight, grad, velocity in zip(self.matrices, grads, self.velocities, strict=True):
            nesterov = grad.lerp(velocity.lerp_(grad, 1 - config.momentum), config.momentum).movedim(1, -1)
            direction = (
                orthogonalise_matrix(nesterov.flatten(1), self.options.dtype).view(nesterov.shape).movedim(-1, 1)
            )
            weight -= config.muon_rate * self.lr * (direction + config.weight_decay * weight)

    def step(self) -> None:
        config = self.config
        self.lr.copy_(
            config.lr
            * (self.progress / config.warmup).clamp(0.02, 1)
            * ((1 - self.progress) / config.cooldown).clamp(0.02, 1)
        )
        batch = self.sample_batch()
        with self.options.autocast(self.device):
            loss = self.loss(*batch)
        loss.backward()
        self.step_muon([weight.grad for weight in self.matrices])
        self.adam.step()
        self.net.zero_grad()
        self.ema.step()
        self.progress += 1 / config.steps

    @torch.no_grad()
    def predict(self, pixels: Tensor) -> Tensor:
        """Predict the labels of uint8 `pixels` [N, H, W, 3] with the EMA weights, in fp32."""
        weights = dict(zip(dict(self.net.named_parameters()), self.ema.values, strict=True))
        parts = (standardise_images(part.permute(0, 3, 1, 2) / 127.5 - 1) for part in pixels.split(100))
        labels = torch.cat([torch.func.functional_call(self.net.eval(), weights, x).argmax(1) for x in parts])
        self.net.train()
        return labels
