"""Reference implementations of DADA and the baselines, with `torch.nn`, `torch.optim.SGD` and one call per pass.

Only the random numbers and the initial weights come from fastda.
"""

import copy
import math

import timm
import torch
import torch.nn.functional as F
from torch import nn

from fastda.kernels.images import load
from fastda.kernels.noise import masks
from fastda.kernels.random import Draw, normal
from fastda.models.passes import ADVERSARIAL, CLEAN, POWER_ITERATION
from tests.methods.reference_vada import SOURCE, TARGET, bce, build_block, entropy, kl

FIRST_EXTRA_PASS = 5  # id of the first pass after the predefined ones


class ReferenceNoise(nn.Module):
    """Dropout (p = 0.5) and Gaussian noise, from the random stream that `ReferenceTrainer.run_module` selects."""

    def __init__(self, layer, sigma=0, part=0, parts=1):
        super().__init__()
        self.layer, self.sigma, self.part, self.parts = layer, sigma, part, parts

    def forward(self, x):
        masked = masks(self.get_stream(self.layer), (len(x), x.shape[1] * self.parts, *x.shape[2:]))
        keep, noise = (tensor.chunk(self.parts, 1)[self.part] for tensor in masked)
        return x * keep / 0.5 + self.sigma * noise


def build_mlp(inputs, width, outputs, drop):
    return nn.Sequential(nn.Linear(inputs, width), nn.ReLU(), drop, nn.Linear(width, outputs))


def build_network(config, classes):
    """Return the feature extractor G and the head F."""
    if config.model == "small":
        w, norm = config.width, nn.InstanceNorm2d(3, eps=1e-3, affine=True)
        g = nn.Sequential(
            norm,
            build_block(3, w),
            nn.MaxPool2d(2),
            ReferenceNoise(0, 1),
            build_block(w, w),
            nn.MaxPool2d(2),
            ReferenceNoise(1, 1),
        )
        end = nn.Linear(w, classes, bias=False), nn.BatchNorm1d(classes, eps=1e-3)
        return g, nn.Sequential(build_block(w, w), nn.AdaptiveAvgPool2d(1), nn.Flatten(), *end)
    g = nn.Sequential(timm.create_model(config.model, num_classes=0))
    if config.bottleneck:
        g.extend(
            [nn.Linear(g[0].num_features, config.bottleneck, bias=False), nn.BatchNorm1d(config.bottleneck), nn.ReLU()]
        )
    size = config.bottleneck or g[0].num_features
    return g, build_mlp(size, config.head_width, classes, ReferenceNoise(2)) if config.head_width else nn.Linear(
        size, classes
    )


def flatten_features(features):
    return features.permute(0, 2, 3, 1).flatten(1) if features.dim() == 4 else features


def discrepancy_loss(a, b):
    return (a.softmax(1) - b.softmax(1)).abs().mean()


def compute_entropy_weights(logits):
    p = logits.detach().softmax(1)
    weights = 1 + (p * p.log()).sum(1).exp()
    return len(p) * weights / weights.sum()


class ReferenceTrainer:
    """Copies the initial weights of `engine`, then trains independently on the same batches and random streams."""

    def __init__(self, engine, classes):
        self.engine, self.config, self.settings, self.class_count, self.step_index = (
            engine,
            engine.config,
            engine.method.settings,
            classes,
            0,
        )
        self.G, self.F = build_network(self.config, classes)
        self.D = nn.ModuleList(self.build_adversaries(engine.method.network.feature_size))
        self.modules = nn.ModuleList([self.G, self.F, self.D]).to(engine.device, torch.float64)
        with torch.no_grad():
            for parameter, initial in zip(self.modules.parameters(), self.get_engine_weights(), strict=True):
                parameter.copy_(initial)
        pretrained = set() if self.config.model == "small" else set(self.G[0].parameters())
        groups = [
            {"params": [p], "rate": self.config.backbone_rate if p in pretrained else 1}
            for p in self.modules.parameters()
        ]
        self.optimizer = torch.optim.SGD(groups, self.config.lr, momentum=0.9, weight_decay=self.config.weight_decay)

    def build_adversaries(self, size):
        method, width = self.config.method, getattr(self.settings, "adversary_width", 0)
        if method in ("dada", "rca"):
            count = 2 if method == "dada" else 1
            return [build_mlp(size, width, 2 * self.class_count, ReferenceNoise(3, 0, i, count)) for i in range(count)]
        if method == "cdan":
            size = size * self.class_count if size * self.class_count <= self.settings.largest_product else 1024
        if method in ("dann", "cdan"):
            return [
                nn.Sequential(
                    nn.Linear(size, width), nn.ReLU(), ReferenceNoise(3), build_mlp(width, width, 1, ReferenceNoise(4))
                )
            ]
        return [copy.deepcopy(self.F)] if method in ("mcd", "mdd") else []

    def get_engine_weights(self):
        """Return the engine's parameters in the order of `modules`, with the stacked discriminators split."""
        method = self.engine.method
        if not (d := getattr(method, "discriminators", None)):
            return list(method.parameters())
        stacks = d.hidden.weight.chunk(len(d.weight)), d.hidden.bias.chunk(len(d.weight)), d.weight, d.bias[:, 0]
        return [
            *method.network.parameters(),
            *(weight for discriminator in zip(*stacks, strict=True) for weight in discriminator),
        ]

    def run_module(self, module, x, domain, name, record=False, h=0):
        for layer in module.modules():
            if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d):
                layer.momentum = (
                    1 - min(self.config.statistics_decay, self.step_index / (self.step_index + 9))
                ) * record
            elif isinstance(layer, ReferenceNoise):
                layer.get_stream = lambda number: self.get_stream(name, number, domain, h)
        return module(x)

    def get_stream(self, name, layer, domain, h=0):
        return Draw(self.state, 256 * name + layer, range(h, h + 1), range(domain, domain + 1))

    def forward(self, x, domain, name, record=False):
        """Features and logits."""
        features = self.run_module(self.G, x, domain, name, record)
        return features, self.run_module(self.F, features, domain, name, record)

    def run_clean_pass(self):
        return *self.forward(self.xs, SOURCE, CLEAN), *self.forward(self.xt, TARGET, CLEAN, record=True)

    def minimise_losses(self, *objectives):
        """Each objective is a loss and the modules that it is minimised over."""
        self.modules.zero_grad()
        for loss, *modules in objectives:
            loss.backward(inputs=[p for module in modules for p in module.parameters()], retain_graph=True)
        for group in self.optimizer.param_groups:
            group["lr"] = (
                group["rate"]
                * self.config.lr
                * (1 + self.config.lr_decay * self.step_index / self.config.steps) ** -0.75
            )
        self.optimizer.step()

    def step(self):
        """Returns the mean of each term."""
        self.state = torch.tensor([self.config.seed, self.step_index, 0], device=self.engine.device)
        batch, self.terms = self.engine.loader.draw(self.state), {}
        (self.xs, self.xt), self.y = load(batch.images).double().contiguous().chunk(2), batch.labels
        self.ramp = 2 / (1 + math.exp(-10 * self.step_index / self.config.steps)) - 1
        getattr(self, f"step_{self.config.method}")()
        self.step_index += 1
        return {name: sum(values) / len(values) for name, values in self.terms.items()}

    def record_term(self, name, weight, value):
        self.terms.setdefault(name, []).append(value.item())
        return weight * value

    def classification_loss(self, logits):
        return self.record_term("classification", 1, F.cross_entropy(logits, self.y))

    def vat_loss(self, x, logits, domain):
        r = torch.zeros_like(x)
        if self.config.model != "small":  # "small" has noise layers and needs no offset
            r += 0.02 * normal(self.get_stream(POWER_ITERATION, 254, domain), x.numel()).view(
                len(x), *x.shape[2:], 3
            ).movedim(3, 1)
        (grad,) = torch.autograd.grad(kl(logits, self.forward(x + r.requires_grad_(), domain, POWER_ITERATION)[1]), r)
        r = self.settings.vat_radius * grad / grad.flatten(1).norm(dim=1).view(-1, 1, 1, 1)
        return kl(logits, self.forward(x + r, domain, ADVERSARIAL)[1])

    def predictor_loss(self, ys, yt):
        """DADA's Eq. 23."""
        settings, loss = self.settings, self.classification_loss(ys)
        if settings.ssl and settings.lambda_svat:
            loss += self.record_term("source_vat", settings.lambda_svat, self.vat_loss(self.xs, ys, SOURCE))
        if settings.ssl:
            loss += self.record_term("target_vat", settings.lambda_tvat, self.vat_loss(self.xt, yt, TARGET))
            loss += self.record_term(
                "entropy", settings.lambda_te / (self.class_count if settings.mean_entropy else 1), entropy(yt)
            )
        return loss

    def run_discriminators(self, features, domain, name):
        return [self.run_module(d, flatten_features(features), domain, name) for d in self.D]

    def joint_loss(self, name, weight, outputs, labels, domain_label):
        """Return the cross-entropy against [y, 0] if `domain_label` is 0, or against [0, y] if it is 1."""
        y = F.one_hot(labels, self.class_count).double()
        expected = torch.cat([0 * y, y] if domain_label else [y, 0 * y], 1)
        return sum(self.record_term(name, weight, -(expected * out.log_softmax(1)).sum(1).mean()) for out in outputs)

    def discrimination_loss(self, ds, dt, yt):
        """DADA's Eqs. 7 and 9."""
        loss = self.joint_loss("joint_source", self.settings.lambda_dsc, ds, self.y, 0)
        return loss + self.joint_loss("joint_target", self.settings.lambda_dtc, dt, yt.argmax(1), 1)

    def alignment_loss(self, ds, dt, yt):
        """DADA's Eqs. 10 and 11."""
        loss = self.joint_loss("source_alignment", self.settings.lambda_dsa, ds, self.y, 1)
        return loss + self.joint_loss("target_alignment", self.settings.lambda_dta, dt, yt.argmax(1), 0)

    def discrepancy_loss(self, ds, dt):
        """DADA's Eq. 14. Eq. 12 is 1 / K times the sum over the 2K outputs, which is twice their mean."""
        return sum(
            self.record_term("discrepancy", 2 * self.settings.lambda_d, discrepancy_loss(*outputs))
            for outputs in (ds, dt)
        )

    def step_dada(self):
        settings = self.settings
        if self.step_index < round(settings.source_phase * self.config.steps):  # step 1
            gs, ys = self.forward(self.xs, SOURCE, CLEAN, record=True)
            joint = self.joint_loss(
                "joint_source", settings.lambda_dsc, self.run_discriminators(gs, SOURCE, CLEAN), self.y, 0
            )
            self.minimise_losses((self.classification_loss(ys) + joint, self.modules))
            return
        gs, ys, gt, yt = self.run_clean_pass()  # step 2
        ds, dt = self.run_discriminators(gs, SOURCE, CLEAN), self.run_discriminators(gt, TARGET, CLEAN)
        d = self.discrepancy_loss(ds, dt)
        predictor = [self.F] if settings.freeze_features else [self.G, self.F]
        self.minimise_losses(
            (self.predictor_loss(ys, yt), *predictor), (self.discrimination_loss(ds, dt, yt) - d, self.D)
        )
        for name in range(FIRST_EXTRA_PASS, FIRST_EXTRA_PASS + settings.feature_steps):  # step 3
            noise = CLEAN if settings.freeze_features and name == FIRST_EXTRA_PASS else name
            gs, gt = self.run_module(self.G, self.xs, SOURCE, noise), self.run_module(self.G, self.xt, TARGET, noise)
            ds, dt = self.run_discriminators(gs, SOURCE, name), self.run_discriminators(gt, TARGET, name)
            d = self.discrepancy_loss(ds, dt)
            self.minimise_losses((self.alignment_loss(ds, dt, self.run_module(self.F, gt, TARGET, name)) + d, self.G))

    def step_rca(self):
        gs, ys, gt, yt = self.run_clean_pass()
        ds, dt = self.run_discriminators(gs, SOURCE, CLEAN), self.run_discriminators(gt, TARGET, CLEAN)
        loss = self.predictor_loss(ys, yt) + self.alignment_loss(ds, dt, yt)
        self.minimise_losses((loss, self.G, self.F), (self.discrimination_loss(ds, dt, yt), self.D))

    def step_dann(self):
        gs, ys, gt, _ = self.run_clean_pass()
        ds, dt = (self.run_module(self.D[0], flatten_features(g), domain, CLEAN) for domain, g in enumerate((gs, gt)))
        d = self.record_term("discriminator", 1, (bce(ds, 1) + bce(dt, 0)) / 2)
        self.minimise_losses(
            (self.classification_loss(ys) - self.settings.trade_off * self.ramp * d, self.G, self.F), (d, self.D)
        )

    def step_cdan(self):
        def compute_joint_features(g, logits):
            g, p, method = flatten_features(g), logits.detach().softmax(1), self.engine.method
            if g.shape[1] * self.class_count <= self.settings.largest_product:
                return torch.stack([torch.outer(*pair).flatten() for pair in zip(p, g, strict=True)])
            return (g @ method.feature_map.double()) * (p @ method.class_map.double()) / math.sqrt(1024)

        gs, ys, gt, yt = self.run_clean_pass()
        ds, dt = (
            self.run_module(self.D[0], compute_joint_features(*pair), i, CLEAN)
            for i, pair in enumerate(((gs, ys), (gt, yt)))
        )
        rows = -torch.cat([ds.sigmoid(), 1 - dt.sigmoid()]).log().flatten()
        weights = compute_entropy_weights(torch.cat([ys, yt])) if self.settings.entropy_weights else 1
        d = self.record_term("discriminator", 1, (weights * rows).mean())
        self.minimise_losses(
            (self.classification_loss(ys) - self.settings.trade_off * self.ramp * d, self.G, self.F), (d, self.D)
        )

    def step_dan(self):
        gs, ys, gt, _ = self.run_clean_pass()
        x, n = flatten_features(torch.cat([gs, gt])), len(gs)
        distance = (x[:, None] - x).square().sum(2)
        k = sum(torch.exp(-distance / (2 * scale * distance.mean().item())) for scale in (1 / 8, 1 / 4, 1 / 2, 1, 2))
        within = sum(k[i, j] + k[n + i, n + j] for i in range(n) for j in range(n) if i != j) / (n * (n - 1))
        mmd = self.record_term("mmd", self.settings.trade_off, within - 2 * k[:n, n:].mean())
        self.minimise_losses((self.classification_loss(ys) + mmd, self.modules))

    def step_mcc(self):
        _, ys, _, yt = self.run_clean_pass()
        p = (yt / self.settings.temperature).softmax(1)
        confusion = p.T @ torch.diag(compute_entropy_weights(yt / self.settings.temperature)) @ p
        confusion = confusion / confusion.sum(1, keepdim=True)
        loss = self.record_term(
            "confusion", self.settings.trade_off, (confusion.sum() - confusion.trace()) / self.class_count
        )
        self.minimise_losses((self.classification_loss(ys) + loss, self.modules))

    def step_mdd(self):
        gs, ys, gt, yt = self.run_clean_pass()
        ds, dt = (self.run_module(self.D[0], g, domain, CLEAN, h=1) for domain, g in enumerate((gs, gt)))
        d = self.record_term("source_disparity", self.settings.margin, F.cross_entropy(ds, ys.argmax(1)))
        d = d + self.record_term("target_disparity", 1, -(1 - dt.softmax(1).gather(1, yt.argmax(1, True))).log().mean())
        self.minimise_losses(
            (self.classification_loss(ys) - self.settings.trade_off * self.ramp * d, self.G, self.F), (d, self.D)
        )

    def step_mcd(self):
        def run_heads(x, domain, noise, name, record=False):
            g = self.run_module(self.G, x, domain, noise, record)
            return self.run_module(self.F, g, domain, name, record), self.run_module(self.D[0], g, domain, name, h=1)

        def source_loss(name):
            return sum(map(self.classification_loss, run_heads(self.xs, SOURCE, name, name)))

        def target_discrepancy(*passes):
            return self.record_term(
                "discrepancy", self.settings.trade_off, discrepancy_loss(*run_heads(self.xt, TARGET, *passes))
            )

        self.minimise_losses((source_loss(CLEAN), self.modules))
        self.minimise_losses((source_loss(FIRST_EXTRA_PASS) - target_discrepancy(CLEAN, CLEAN, True), self.F, self.D))
        for name in range(FIRST_EXTRA_PASS, FIRST_EXTRA_PASS + self.settings.feature_steps):
            self.minimise_losses((target_discrepancy(CLEAN if name == FIRST_EXTRA_PASS else name, name), self.G))
