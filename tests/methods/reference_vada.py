"""Reference implementations of VADA, Co-DA and DIRT-T, with `torch.nn` layers and one call per forward pass.

Only the random numbers and the initial weights come from fastda.
"""

import copy
from itertools import combinations

import torch
import torch.nn.functional as F
from torch import nn

from fastda.kernels.images import load
from fastda.kernels.noise import masks
from fastda.kernels.random import Draw, uniform
from fastda.methods.self_training import STRONG_PASS
from fastda.models.passes import ADVERSARIAL, CLEAN, MIXUP, POWER_ITERATION
from tests.support.reference_augment import augment_reference

SOURCE, TARGET = 0, 1


def build_block(inputs, width):
    layers = []
    for channels in (inputs, width, width):
        conv = nn.Conv2d(channels, width, 3, padding=1, bias=False)
        layers += [conv, nn.BatchNorm2d(width, eps=1e-3), nn.LeakyReLU(0.1)]
    return nn.Sequential(*layers)


class ReferenceNetwork(nn.Module):
    def __init__(self, first, body_width, classes, instance_norm):
        super().__init__()
        self.norm = nn.InstanceNorm2d(3, eps=1e-3, affine=True) if instance_norm else nn.Identity()
        self.blocks = nn.ModuleList(
            [build_block(3, first), build_block(first, body_width), build_block(body_width, body_width)]
        )
        self.fc = nn.Sequential(nn.Linear(body_width, classes, bias=False), nn.BatchNorm1d(classes, eps=1e-3))

    def forward(self, x, add_noise=lambda x, layer: x, momentum=0.0):
        """Logits, g's output, and g's output before dropout and noise."""
        for norm in self.modules():
            if isinstance(norm, nn.BatchNorm1d | nn.BatchNorm2d):
                norm.momentum = momentum
        x = add_noise(F.max_pool2d(self.blocks[0](self.norm(x)), 2), 0)
        embedding = F.max_pool2d(self.blocks[1](x), 2)
        features = add_noise(embedding, 1)
        return self.fc(self.blocks[2](features).mean((2, 3))), features, embedding


def kl(p_logits, q_logits):
    p = p_logits.detach().softmax(1)
    return (p * (p.log() - q_logits.log_softmax(1))).sum(1).mean()


def entropy(logits):
    return -(logits.softmax(1) * logits.log_softmax(1)).sum(1).mean()


def self_training_losses(teacher, student, settings, progress):
    """Return FixMatch's ramped consistency loss, and the KL divergence from a uniform prior to the mean prediction."""
    p = teacher.detach().softmax(1)
    prior_ratio = (settings.least_share / p.shape[1] / p.mean(0)).clamp(min=1)
    p = F.normalize(p / p.mean(0) ** settings.balance * prior_ratio**2, p=1)
    label = F.normalize(p**settings.sharpness, p=1)
    row_losses = (label * (label.log() - student.log_softmax(1))).sum(1) * (p.amax(1) > settings.threshold)
    prior_divergence = -(student.softmax(1).mean(0) * p.shape[1]).log().mean()
    return min(max((progress - 0.02) / 0.1, 0), 1) * row_losses.mean(), prior_divergence


def bce(logits, label):
    return F.binary_cross_entropy_with_logits(logits, torch.full_like(logits, label))


def get_running_statistics(module):
    return [buffer for name, buffer in module.named_buffers() if "running" in name]


class ReferenceTrainer:
    """Copies the initial weights of `engine`, then trains independently on the same batches and random streams."""

    def __init__(self, engine, classes):
        self.engine, self.config, self.settings, self.step_index = engine, engine.config, engine.method.settings, 0
        config, count = self.config, len(engine.method.network.members)
        body_width = config.width * (2 if config.model == "large" else 1)
        self.networks = nn.ModuleList(
            ReferenceNetwork(config.width, body_width, classes, config.instance_norm) for _ in range(count)
        )
        for h in range(1, count):
            if config.method == "coda_sh":
                self.networks[h] = self.networks[0]
            elif config.method == "coda_bn":
                self.networks[h].norm, self.networks[h].fc[0] = self.networks[0].norm, self.networks[0].fc[0]
                for block, first_block in zip(self.networks[h].blocks, self.networks[0].blocks, strict=True):
                    block[0], block[3], block[6] = first_block[0], first_block[3], first_block[6]
        size = body_width * (config.image_size // 4) ** 2
        self.discriminators = nn.ModuleList(
            nn.Sequential(nn.Linear(size, 100), nn.ReLU(), nn.Linear(100, 1))
            for _ in range(count if getattr(self.settings, "lambda_d", 0) else 0)
        )
        self.modules = nn.ModuleList([self.networks, self.discriminators]).to(engine.device, torch.float64)
        with torch.no_grad():
            trained = [p for p in engine.method.parameters() if p.requires_grad]
            for parameter, initial in zip(self.modules.parameters(), trained, strict=True):
                parameter.copy_(initial)
        self.average = [p.detach().clone() for p in self.modules.parameters()]
        groups = [list(module.parameters()) for module in (self.networks, self.discriminators)]
        self.optimizers = [torch.optim.Adam(group, config.lr, betas=(0.5, 0.999)) for group in groups if group]

    def get_stream(self, name, layer, h, domain):
        return Draw(self.state, 256 * name + layer, range(h, h + 1), range(domain, domain + 1))

    def forward(self, h, x, domain, name, record=False):
        def add_noise(x, layer):
            keep, normal = masks(self.get_stream(name, layer, h, domain), x.shape)
            return x * keep / 0.5 + normal

        record = record and (h == 0 or self.config.method != "coda_sh")
        return self.networks[h](
            x, add_noise, momentum=(1 - min(0.99, self.step_index / (self.step_index + 9))) * record
        )

    def vat_loss(self, h, x, logits, domain):
        r = torch.zeros_like(x, requires_grad=True)  # xi = 0
        (grad,) = torch.autograd.grad(kl(logits, self.forward(h, x + r, domain, POWER_ITERATION)[0]), r)
        r = self.settings.vat_radius * grad / grad.flatten(1).norm(dim=1).view(-1, 1, 1, 1)
        return kl(logits, self.forward(h, x + r, domain, ADVERSARIAL)[0])

    def mixup_loss(self, h, x, logits, domain):
        a = uniform(self.get_stream(MIXUP, 255, h, domain), len(x)).view(-1, 1).double()
        mixed = (1 - a[..., None, None]) * x + a[..., None, None] * x.roll(1, 0)
        return kl((1 - a) * logits + a * logits.roll(1, 0), self.forward(h, mixed, domain, MIXUP)[0])

    def self_training_loss(self, h, x, logits):
        settings = self.settings
        strong = augment_reference(x, self.get_stream(STRONG_PASS, 250, h, TARGET), settings.strong, normalise=False)
        distance, prior_divergence = self_training_losses(
            logits, self.forward(h, strong, TARGET, STRONG_PASS)[0], settings, self.step_index / self.config.steps
        )
        return self.record_term("self_training", settings.lambda_fm, distance) + self.record_term(
            "spread", settings.lambda_fm * settings.lambda_spread, prior_divergence
        )

    def step(self):
        """Returns each term's mean over hypotheses. Gradients stay in `.grad`."""
        self.state = torch.tensor([self.config.seed, self.step_index, 0], device=self.engine.device)
        batch = self.engine.loader.draw(self.state)
        self.terms = {}
        objective = {"source_only": self.step_source_only, "dirt_t": self.step_dirt_t}.get(
            self.config.method, self.step_coda
        )
        losses = objective(load(batch.images).double().contiguous(), batch.labels)
        self.modules.zero_grad()
        for loss, optimizer in zip(losses, self.optimizers, strict=False):
            loss.backward(inputs=optimizer.param_groups[0]["params"], retain_graph=True)
        for optimizer in self.optimizers:
            optimizer.step()
        decay = min(0.998, self.step_index / (self.step_index + 9))
        self.average = [
            decay * a + (1 - decay) * p.detach() for a, p in zip(self.average, self.modules.parameters(), strict=True)
        ]
        self.step_index += 1
        return {name: sum(values) / len(values) for name, values in self.terms.items()}

    def record_term(self, name, weight, value):
        if weight:
            self.terms.setdefault(name, []).append(value.item())
        return weight * value

    def step_source_only(self, x, y):
        return [
            self.record_term("classification", 1, F.cross_entropy(self.forward(0, x, SOURCE, CLEAN, record=True)[0], y))
        ]

    def step_coda(self, x, y):
        """Eq. 7. With one hypothesis it is VADA."""
        settings, (xs, xt), term = self.settings, x.chunk(2), self.record_term
        loss, d_loss, predictions, means = 0, 0, [], []
        for h in range(len(self.networks)):
            ys, gs, embedding = self.forward(h, xs, SOURCE, CLEAN)
            yt, gt, _ = self.forward(h, xt, TARGET, CLEAN, record=True)
            loss += term("classification", 1, F.cross_entropy(ys, y))
            loss += term("source_vat", settings.lambda_sv, self.vat_loss(h, xs, ys, SOURCE))
            loss += term("target_vat", settings.lambda_ce, self.vat_loss(h, xt, yt, TARGET))
            loss += term("entropy", settings.lambda_ce, entropy(yt))
            if settings.lambda_fm:
                loss += self.self_training_loss(h, xt, yt)
            if settings.mixup:
                loss += term("source_mixup", settings.lambda_sm, self.mixup_loss(h, xs, ys, SOURCE))
                loss += term("target_mixup", settings.lambda_ce, self.mixup_loss(h, xt, yt, TARGET))
            if settings.lambda_d:
                ds, dt = (self.discriminators[h](g.permute(0, 2, 3, 1).flatten(1)) for g in (gs, gt))
                loss += term("alignment", settings.lambda_d, (bce(ds, 0) + bce(dt, 1)) / 2)
                d_loss += term("discriminator", 1, (bce(ds, 1) + bce(dt, 0)) / 2)
            predictions.append(yt.softmax(1))
            means.append(embedding.mean((0, 2, 3)))
        for i, j in combinations(range(len(self.networks)), 2):
            pair_weight = 1 / (len(self.networks) - 1)
            loss += term(
                "disagreement", pair_weight * settings.lambda_p, (predictions[i] - predictions[j]).abs().sum(1).mean()
            )
            if self.config.method != "coda_sh":
                distance = (means[i] - means[j]).square().sum()
                term("distance", settings.lambda_div, distance)
                loss -= term("diversity", pair_weight * settings.lambda_div, distance.clamp(max=settings.nu))
        return loss, d_loss

    def step_dirt_t(self, x, _):
        settings, loss = self.settings, 0
        if self.step_index % settings.teacher_every == 0:
            self.teachers = copy.deepcopy(self.networks).eval().requires_grad_(False)
            for parameter, average in zip(self.teachers.parameters(), self.average, strict=True):
                parameter.copy_(average)
        for h, teacher in enumerate(self.teachers):
            logits = self.forward(h, x, TARGET, CLEAN, record=True)[0]
            loss += self.record_term("teacher", settings.beta, kl(teacher(x)[0], logits))
            loss += self.record_term("entropy", settings.lambda_ce, entropy(logits))
            loss += self.record_term("target_vat", settings.lambda_ce, self.vat_loss(h, x, logits, TARGET))
            if settings.lambda_fm:
                loss += self.self_training_loss(h, x, logits)
            if settings.mixup:
                loss += self.record_term("target_mixup", settings.lambda_ce, self.mixup_loss(h, x, logits, TARGET))
        return [loss]
