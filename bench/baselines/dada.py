"""Baseline implementation of DADA's steps 2 and 3 in PyTorch, with as few backbone passes as fastda."""

from typing import Any

import timm
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bench.baselines.coda import BaselineOptions, ResidentData, WeightAverage, entropy, kl_divergence, perturb

CLASSES = 31


def build_mlp(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, 1024), nn.ReLU(), nn.Dropout(), nn.Linear(1024, outputs))


class PlainDada:
    def __init__(self, model: str, batch: int, size: int, device: torch.device, options: BaselineOptions) -> None:
        backbone: Any = timm.create_model(model, num_classes=0)
        for layer in backbone.modules():
            if isinstance(layer, nn.BatchNorm2d):
                layer.num_batches_tracked = None  # avoids a redundant launch per layer and pass
        self.g = backbone.to(device, memory_format=options.layout)
        self.f, *self.ds = (build_mlp(backbone.num_features, n * CLASSES).to(device) for n in (1, 2, 2))
        self.head_parameters = [parameter for head in (self.f, *self.ds) for parameter in head.parameters()]
        self.backbone_parameters = list(self.g.parameters())
        # The lr is constant because a graph would not update it, and low so that random weights stay finite.
        sgd_options: dict[str, Any] = {
            "lr": 1e-4,
            "momentum": 0.9,
            "weight_decay": 5e-4,
            "fused": options.tuned or None,
        }
        self.optimizers = [
            torch.optim.SGD(group, **sgd_options) for group in (self.head_parameters, self.backbone_parameters)
        ]
        self.ema = WeightAverage(self.head_parameters + self.backbone_parameters)
        self.data, self.device, self.options = ResidentData(size, CLASSES, batch, device, options), device, options
        functions: list[Any] = [self._extract_features, self._vat_loss, perturb, self._step_2, self._step_3]
        self.features, self.vat_loss, self.perturb, self.step_2, self.step_3 = map(options.compiled, functions)

    def _extract_features(self, x: Tensor) -> Tensor:
        return self.g(x)

    def _vat_loss(self, x: Tensor, clean: Tensor) -> Tensor:
        weights = {name: parameter.detach() for name, parameter in self.g.named_parameters()}
        # Only a compiled backward pass needs detached weights to skip their gradients.
        features = torch.func.functional_call(self.g, weights, x) if torch.compiler.is_compiling() else self.g(x)
        return kl_divergence(clean, self.f(features))

    def joint_losses(self, features: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        a, b = (d(features).float() for d in self.ds)
        return F.cross_entropy(a, labels) + F.cross_entropy(b, labels), 2 * (a.softmax(1) - b.softmax(1)).abs().mean()

    def _step_2(self, gs: Tensor, gt: Tensor, ys: Tensor, yt: Tensor, vs: Tensor, vt: Tensor, y: Tensor) -> Tensor:
        (source_loss, discrepancy_s), (target_loss, discrepancy_t) = (
            self.joint_losses(gs, y),
            self.joint_losses(gt, yt.argmax(1) + CLASSES),
        )
        predictor = (
            F.cross_entropy(ys, y)
            + 0.1 * entropy(yt) / CLASSES
            + kl_divergence(ys, self.f(vs))
            + kl_divergence(yt, self.f(vt))
        )
        return predictor + source_loss + target_loss - discrepancy_s - discrepancy_t

    def _step_3(self, gs: Tensor, gt: Tensor, y: Tensor) -> Tensor:
        (source_loss, discrepancy_s), (target_loss, discrepancy_t) = (
            self.joint_losses(gs, y + CLASSES),
            self.joint_losses(gt, self.f(gt).argmax(1)),
        )
        return 0.1 * (source_loss + target_loss) + discrepancy_s + discrepancy_t

    def compute_adversarial_features(self, x: Tensor, logits: Tensor) -> Tensor:
        start = torch.randn_like(x).mul_(0.02).add_(x).requires_grad_()
        (direction,) = torch.autograd.grad(self.vat_loss(start, logits.detach()), start)
        with torch.no_grad():
            return self.features(self.perturb(x, direction, 0.5))

    def apply_update(self, loss: Tensor, optimizer: torch.optim.Optimizer) -> None:
        loss.backward(inputs=optimizer.param_groups[0]["params"])
        optimizer.step()
        optimizer.zero_grad()

    def step(self) -> None:
        xs, y, xt = self.data.draw()
        with self.options.autocast(self.device):
            gs, gt = self.features(xs), self.features(xt)
            ys, yt = self.f(gs.detach()), self.f(gt.detach())
            vs, vt = self.compute_adversarial_features(xs, ys), self.compute_adversarial_features(xt, yt)
            loss = self.step_2(gs.detach(), gt.detach(), ys, yt, vs, vt, y)
        self.apply_update(loss, self.optimizers[0])
        with self.options.autocast(self.device):
            loss = self.step_3(gs, gt, y)
        self.apply_update(loss, self.optimizers[1])
        self.ema.step()
