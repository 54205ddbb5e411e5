"""Reference implementations of AdaBN, ADDA, MADA, TAT, ATT, DSN and GTA, which extend reference_methods.py."""

import copy
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import nn

from fastda.kernels.noise import dropout
from fastda.kernels.random import normal
from fastda.models.passes import ADVERSARIAL, CLEAN
from tests.methods.reference_methods import FIRST_EXTRA_PASS, ReferenceNoise, ReferenceTrainer, flatten_features
from tests.methods.reference_vada import SOURCE, TARGET, bce, entropy


def build_perceptron(inputs, *sizes):
    layers = [nn.Linear(inputs, sizes[0])]
    for in_size, out_size in pairwise(sizes):
        layers += [nn.ReLU(), nn.Linear(in_size, out_size)]
    return nn.Sequential(*layers)


class Lambda(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


def build_encoder(image_size, w, outputs):
    def build_block(inputs, width):
        conv = nn.Conv2d(inputs, width, 3, padding=1, bias=False)
        return conv, nn.BatchNorm2d(width, eps=1e-3), nn.LeakyReLU(0.2), nn.MaxPool2d(2)

    return nn.Sequential(
        *build_block(3, w),
        *build_block(w, 2 * w),
        Lambda(flatten_features),
        nn.Linear(2 * w * (image_size // 4) ** 2, outputs),
    )


def build_decoder(inputs, w, image_size):
    square = Lambda(lambda x: x.view(len(x), image_size // 4, image_size // 4, 2 * w).permute(0, 3, 1, 2))
    return nn.Sequential(
        *(
            nn.Linear(inputs, 2 * w * (image_size // 4) ** 2, bias=False),
            square,
            nn.BatchNorm2d(2 * w, eps=1e-3),
            nn.ReLU(),
        ),
        *(nn.Upsample(scale_factor=2), nn.Conv2d(2 * w, w, 3, padding=1, bias=False), nn.BatchNorm2d(w, eps=1e-3)),
        *(nn.ReLU(), nn.Upsample(scale_factor=2), nn.Conv2d(w, 3, 3, padding=1)),
    )


def copy_without_noise(module):
    layers = module if isinstance(module, nn.Sequential) else [module]
    return copy.deepcopy(nn.Sequential(*(layer for layer in layers if not isinstance(layer, ReferenceNoise))))


class AdditionalReferenceTrainer(ReferenceTrainer):
    def build_adversaries(self, size):
        settings, method, image_size = self.settings, self.config.method, self.config.image_size
        if method == "att":
            return [copy.deepcopy(self.F) for _ in range(2)]
        if method == "gta":
            return [
                build_decoder(size + self.class_count + 1 + settings.noise_size, settings.decoder_width, image_size),
                build_encoder(image_size, settings.decoder_width, 1 + self.class_count),
            ]
        if method == "dsn":
            private = [build_encoder(image_size, settings.decoder_width, size) for _ in range(2)]
            return [
                build_perceptron(size, settings.adversary_width, 1),
                *private,
                build_decoder(size, settings.decoder_width, image_size),
            ]
        count = {"adda": 1, "tat": 1, "mada": self.class_count, "adabn": 0}[method]
        size = self.class_count if method == "adda" else size
        return [build_perceptron(size, settings.adversary_width, settings.adversary_width, 1) for _ in range(count)]

    def get_engine_weights(self):
        method = self.engine.method
        if self.config.method != "mada":
            return [p for p in method.parameters() if p.requires_grad]
        layers = list(zip(method.discriminator.weights, method.discriminator.biases, strict=True))
        return [
            *method.network.parameters(),
            *(p[k] for k in range(self.class_count) for layer in layers for p in layer),
        ]

    @property
    def adaptation_step(self):
        """The step index within the second phase; negative during the first."""
        return self.step_index - round(self.settings.source_phase * self.config.steps)

    def train_on_source(self):
        self.minimise_losses(
            (self.classification_loss(self.forward(self.xs, SOURCE, CLEAN, record=True)[1]), self.G, self.F)
        )

    def domain_loss(self, name, weight, gs, gt):
        return self.record_term(
            name, weight, (bce(self.D[0](flatten_features(gs)), 1) + bce(self.D[0](flatten_features(gt)), 0)) / 2
        )

    def step_adabn(self):
        self.minimise_losses((self.classification_loss(self.run_clean_pass()[1]), self.modules))

    def step_adda(self):
        if self.adaptation_step < 0:
            return self.train_on_source()
        if self.adaptation_step == 0:
            self.source_model = copy.deepcopy(nn.Sequential(self.G, self.F))
            for group in self.optimizer.param_groups:
                group["rate"] *= self.settings.adaptation_rate
        ys, (_, yt) = (
            self.run_module(self.source_model, self.xs, SOURCE, CLEAN),
            self.forward(self.xt, TARGET, CLEAN, True),
        )
        alignment = self.record_term("alignment", 1, bce(self.D[0](yt), 1))
        self.minimise_losses((self.domain_loss("discriminator", 1, ys, yt), self.D), (alignment, self.G, self.F))

    def step_mada(self):
        def loss(k, g, logits, domain):
            x = logits.detach().softmax(1)[:, k, None] * flatten_features(g)
            for layer, number in ((0, 3), (2, 4)):
                ones = torch.ones(len(x), self.class_count * self.settings.adversary_width, device=x.device)
                x = (
                    self.D[k][layer](x).relu()
                    * dropout(ones, self.get_stream(CLEAN, number, domain)).chunk(self.class_count, 1)[k]
                )
            return bce(self.D[k][4](x), 1 - domain) / 2

        gs, ys, gt, yt = self.run_clean_pass()
        d = self.record_term(
            "discriminator", 1, sum(loss(k, gs, ys, SOURCE) + loss(k, gt, yt, TARGET) for k in range(self.class_count))
        )
        self.minimise_losses(
            (self.classification_loss(ys) - self.settings.trade_off * self.ramp * d, self.G, self.F), (d, self.D)
        )

    def step_tat(self):
        if self.adaptation_step < 0:
            return self.train_on_source()
        settings, (gs, ys, gt, yt) = self.settings, self.run_clean_pass()
        rate = settings.ascent_rate * torch.cat([gs, gt]).square().mean().item()

        def generate_transferable(start, domain):
            x = start
            for name in range(FIRST_EXTRA_PASS, FIRST_EXTRA_PASS + settings.ascent_steps):
                x = x.detach().requires_grad_()
                loss = bce(self.D[0](flatten_features(x)), 1 - domain)
                if domain == SOURCE:
                    loss = loss + F.cross_entropy(self.run_module(self.F, x, SOURCE, name), self.y)
                objective = rate * len(x) * loss - settings.pull_back / 2 * (x - start).square().sum()
                x = x + torch.autograd.grad(objective, x)[0]
            return x.detach()

        ms, mt = generate_transferable(gs.detach(), SOURCE), generate_transferable(gt.detach(), TARGET)
        on_ms, on_mt = (
            self.run_module(self.F, ms, SOURCE, ADVERSARIAL),
            self.run_module(self.F, mt, TARGET, ADVERSARIAL),
        )
        config = self.classification_loss(ys) + self.record_term(
            "moved_classification", 1, F.cross_entropy(on_ms, self.y)
        )
        config += self.record_term(
            "consistency", settings.trade_off, (on_mt.softmax(1) - yt.softmax(1)).square().sum() / len(yt)
        )
        config += self.record_term("entropy", settings.entropy_weight, entropy(yt))
        d = self.domain_loss("discriminator", 1, gs, gt) + self.domain_loss("moved_discriminator", 1, ms, mt)
        self.minimise_losses((config, self.F), (d, self.D))

    def step_att(self):
        def labeller_loss(features, labels, mask=slice(None)):
            loss = 0
            for i, head in enumerate(self.D):
                logits = torch.cat(
                    [self.run_module(head, g, domain, FIRST_EXTRA_PASS + i, h=1) for domain, g in enumerate(features)]
                )
                loss += self.record_term("labellers", 1, F.cross_entropy(logits[mask], labels[mask]))
            first, second = (next(head.parameters()).flatten(1) for head in self.D)
            return loss + self.record_term(
                "overlap", settings.overlap_weight, (first @ second.T).abs().sum() / len(first)
            )

        settings = self.settings
        if self.adaptation_step < 0:
            gs, ys = self.forward(self.xs, SOURCE, CLEAN, record=True)
            return self.minimise_losses((self.classification_loss(ys) + labeller_loss([gs], self.y), self.modules))
        if (
            self.adaptation_step % ((self.config.steps - self.step_index + self.adaptation_step) // settings.rounds)
            == 0
        ):
            self.round = [copy_without_noise(module) for module in (self.G, *self.D)]
        p1, p2 = (head(self.round[0](self.xt)).softmax(1) for head in self.round[1:])
        pseudo_labels = p1.argmax(1)
        is_confident = (pseudo_labels == p2.argmax(1)) & (
            (p1.amax(1) > settings.threshold) | (p2.amax(1) > settings.threshold)
        )
        self.record_term("labelled_share", 0, is_confident.double().mean())
        gs, _, gt, yt = self.run_clean_pass()
        loss = F.cross_entropy(yt[is_confident], pseudo_labels[is_confident]) if is_confident.any() else 0 * yt.sum()
        loss = self.record_term("target_classification", 1, loss)
        mask = torch.cat([torch.ones_like(is_confident), is_confident])
        self.minimise_losses((loss + labeller_loss([gs, gt], torch.cat([self.y, pseudo_labels]), mask), self.modules))

    def step_dsn(self):
        if self.adaptation_step < 0:
            return self.train_on_source()
        settings, (gs, ys, gt, _), (discriminator, *encoders, decoder) = self.settings, self.run_clean_pass(), self.D
        loss = self.classification_loss(ys)
        for x, shared, encode in zip(
            (self.xs, self.xt), (flatten_features(gs), flatten_features(gt)), encoders, strict=True
        ):
            private = encode(x)
            error = (decoder(shared + private) - x).flatten(1)
            k = error.shape[1]
            scale_invariant = error.square().sum(1) / k - error.sum(1).square() / k**2
            loss += self.record_term("reconstruction", settings.reconstruction_weight, scale_invariant.mean())
            hc, hp = (F.normalize(h - h.mean(0)) for h in (shared, private))
            loss += self.record_term("difference", settings.difference_weight, (hc.T @ hp).square().sum() / len(x) ** 2)
        d = self.domain_loss("discriminator", settings.trade_off, gs, gt)
        self.minimise_losses((loss - d, self.G, self.F, *encoders, decoder), (d, discriminator))

    def step_gta(self):
        def generate(g, labels, domain):
            z = normal(self.get_stream(CLEAN, 253, domain), len(g) * settings.noise_size).view(len(g), -1)
            return generator(torch.cat([flatten_features(g), F.one_hot(labels, self.class_count + 1), z], 1))

        settings, (gs, ys, gt, _), (generator, discriminator) = self.settings, self.run_clean_pass(), self.D
        from_source, from_target = (
            generate(gs, self.y, SOURCE),
            generate(gt, torch.full_like(self.y, self.class_count), TARGET),
        )
        real = discriminator(self.xs)
        d = self.record_term("real", 1, bce(real[:, 0], 1))
        d += self.record_term("real_classification", 1, F.cross_entropy(real[:, 1:], self.y))
        d += sum(self.record_term("fake", 1, bce(discriminator(x)[:, 0], 0)) for x in (from_source, from_target))
        self.minimise_losses((d, discriminator))
        source, target = discriminator(from_source), discriminator(from_target)
        config = self.record_term("drawn_classification", 1, F.cross_entropy(source[:, 1:], self.y))
        f = self.classification_loss(ys) + settings.trade_off * (
            config + self.record_term("alignment", settings.target_weight, bce(target[:, 0], 1))
        )
        self.minimise_losses(
            (self.record_term("generator", 1, bce(source[:, 0], 1)) + config, generator), (f, self.G, self.F)
        )
