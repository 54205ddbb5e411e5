"""Compares fixmatch's training step with a reference implementation that uses `torch.nn` and one call per domain."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st
from torch import nn

import fastda
from fastda.errors import UserError
from fastda.kernels.images import load
from fastda.kernels.random import Draw
from fastda.methods.self_training import STRONG_PASS, WEAK_PASS, SelfTrainingSettings, compute_fixmatch_terms
from fastda.pipelines.datasets.named import read_named_dataset
from fastda.training.synthetic import build_synthetic_engine
from tests.methods.reference_vada import get_running_statistics, self_training_losses
from tests.methods.test_vada_reference import assert_close
from tests.support.reference_augment import augment_reference, standardise_reference
from tests.support.runs import find_differing_tensors

CLASSES = 5
TINY = {"model": "fast", "width": 4, "image_size": 16, "batch_size": 6, "steps": 12, "warmup": 0.2, "cooldown": 0.9}
LARGE_WEIGHTS = {
    "lambda_fm": 0.8,
    "lambda_spread": 0.6,
    "threshold": 0.25,
    "invert": True,
    "mirror": True,
    "neighbours": 0.5,
}
LARGE_WEIGHTS |= {"shared_statistics": False, "close_up": 0.3, "narrow": 0.4, "blur": 2}


def build_reference_network(width, image_size):
    layers = []
    for inputs, outputs in ((3, width), (width, 2 * width), (2 * width, 4 * width)):
        layers += [nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.MaxPool2d(2)]
        layers += [nn.BatchNorm2d(outputs, 1e-3), nn.LeakyReLU(0.1)]
        layers += [nn.Conv2d(outputs, outputs, 3, padding=1, bias=False)]
        layers += [nn.BatchNorm2d(outputs, 1e-3), nn.LeakyReLU(0.1)]
    hidden = nn.Linear(4 * width * (image_size // 8) ** 2, 4 * width, bias=False), nn.BatchNorm1d(4 * width, 1e-3)
    return nn.Sequential(*layers[:-3], FlattenChannelsLast(), *hidden, nn.LeakyReLU(0.1), nn.Linear(4 * width, CLASSES))


class FlattenChannelsLast(nn.Module):
    def forward(self, x):
        """Return each domain's logits. `momentum` is non-zero only for the teacher pass."""
        return x.permute(0, 2, 3, 1).flatten(1)


def newton_schulz(x):
    x = x / x.norm()
    for _ in range(3):
        x = 3.4445 * x - 4.775 * x @ x.T @ x + 2.0315 * x @ x.T @ x @ x.T @ x
    return x


class ReferenceTrainer:
    def __init__(self, engine):
        self.engine, self.config, self.settings, self.step_index = engine, engine.config, engine.method.settings, 0
        self.network = build_reference_network(self.config.width, self.config.image_size).to(
            engine.device, torch.float64
        )
        with torch.no_grad():
            for parameter, initial in zip(self.network.parameters(), engine.method.parameters(), strict=True):
                parameter.copy_(initial)
        self.velocities = {p: torch.zeros_like(p) for p in self.network[:-1].parameters() if p.dim() > 1}
        adam_parameters = [p for p in self.network.parameters() if p not in self.velocities]
        self.adam = torch.optim.Adam(adam_parameters, betas=(self.config.beta1, self.config.beta2))

    def augment_images(self, x, strength, pass_id, domain):
        draw = Draw(self.state, 256 * pass_id + 250, domains=range(domain, domain + 1))
        return augment_reference(x, draw, strength, self.config.instance_norm)

    def forward(self, source, target, momentum=0.0):
        """Each domain's logits. Only the teacher has a `momentum`."""
        for layer in self.network:
            layer.momentum = momentum
        if self.settings.shared_statistics:
            return self.network(torch.cat([source, target])).chunk(2)
        return None if momentum else self.network(source), self.network(target)

    def step(self):
        config, settings, progress = self.config, self.settings, self.step_index / self.config.steps
        self.state = torch.tensor([config.seed, self.step_index, 0], device=self.engine.device)
        batch = self.engine.loader.draw(self.state)
        source, target = load(batch.images).double().chunk(2)
        momentum = 1 - min(config.statistics_decay, self.step_index / (self.step_index + 9))
        _, teacher = self.forward(
            self.augment_images(source, settings.weak, WEAK_PASS, 0),
            self.augment_images(target, settings.weak, WEAK_PASS, 1),
            momentum,
        )
        strong = (
            self.augment_images(source, settings.source_strength, STRONG_PASS, 0),
            self.augment_images(target, settings.strong, STRONG_PASS, 1),
        )
        source_logits, student = self.forward(*strong) if settings.lambda_fm else self.forward(strong[0], strong[0])
        loss = F.cross_entropy(source_logits, batch.labels, label_smoothing=settings.label_smoothing)
        terms = {"classification": loss}
        if settings.lambda_fm:
            terms["self_training"], prior_divergence = self_training_losses(teacher, student, settings, progress)
            terms |= {"spread": prior_divergence} if settings.lambda_spread else {}
            loss = loss + settings.lambda_fm * (terms["self_training"] + settings.lambda_spread * prior_divergence)
        self.network.zero_grad()
        loss.backward()

        rate = (
            config.lr * np.clip(progress / config.warmup, 0.02, 1) * np.clip((1 - progress) / config.cooldown, 0.02, 1)
        )
        self.adam.param_groups[0]["lr"] = rate
        self.adam.step()
        with torch.no_grad():
            for p, velocity in self.velocities.items():
                velocity.mul_(config.momentum).add_(p.grad)
                direction = newton_schulz((p.grad + config.momentum * velocity).flatten(1)).view_as(p)
                p -= rate * config.muon_rate * (direction + config.weight_decay * p)
        self.step_index += 1
        return {name: value.item() for name, value in terms.items()}


def assert_matches_reference(options, device, dtype=torch.float64, steps=3, tolerance=1e-5):
    engine = build_synthetic_engine("fixmatch", device, dtype, CLASSES, **TINY | options)
    reference = ReferenceTrainer(engine)
    for _ in range(steps):
        previous_weights = [p.detach().clone() for p in reference.network.parameters()]
        expected = reference.step()
        engine.step()
        assert engine.get_losses() == pytest.approx(expected, rel=tolerance, abs=tolerance / 10)
        assert_close(
            get_running_statistics(engine.method.network), get_running_statistics(reference.network), tolerance
        )
        actual, expected_tensors = (
            [
                (new.detach() - old) / engine.config.lr
                for new, old in zip(model.parameters(), previous_weights, strict=True)
            ]
            for model in (engine.method, reference.network)
        )
        assert_close(actual, expected_tensors, tolerance)
    return expected, engine, reference


def test_three_steps_and_predictions_match_reference_in_float64(device):
    terms, engine, reference = assert_matches_reference(LARGE_WEIGHTS, device)
    assert min(terms.values()) > 1e-3
    x = torch.randn(4, 3, 16, 16, dtype=torch.float64, device=device)
    expected = reference.network.eval()(torch.stack([standardise_reference(image) for image in x]))
    torch.testing.assert_close(engine.method.network.members[0].eval()(x), expected, rtol=1e-5, atol=1e-5)


@pytest.mark.slow
def test_two_steps_match_reference_in_fp32(backend, device):
    assert_matches_reference(LARGE_WEIGHTS, device, torch.float32, steps=2, tolerance=5e-3)


@pytest.mark.slow
@hypothesis_settings(max_examples=10)
@given(
    st.fixed_dictionaries(
        {name: st.booleans() for name in ("instance_norm", "invert", "shared_statistics")}
        | {name: st.sampled_from([0.3, 0]) for name in ("lambda_fm", "lambda_spread", "threshold", "balance", "shift")}
        | {"least_share": st.sampled_from([0.95, 0])}
        | {"width": st.integers(2, 8), "image_size": st.integers(8, 19), "seed": st.integers(0, 2**32 - 1)}
    )
)
def test_step_matches_reference_for_generated_settings(device, options):
    assert_matches_reference(
        options, device, steps=2, tolerance=1e-3
    )  # Adam magnifies the rounding of a gradient near 0


@pytest.mark.parametrize(("least_share", "classes"), [(0.0, [0, 0, 2, 3]), (0.4, [0, 1, 2, 3])])
def test_least_share_recovers_collapsed_class(least_share, classes):
    """Four clusters self-train. The second is misclassified as class 0, with a small logit for class 1."""
    logits = 5 * torch.eye(4)[[0, 0, 2, 3]]
    logits[1, 1] = 1
    settings = SelfTrainingSettings(lambda_fm=1, least_share=least_share)
    for _ in range(100):
        student = logits.requires_grad_()[None]
        loss = sum(
            t.weight * t.value
            for t in compute_fixmatch_terms(student.detach(), student, settings, torch.ones(()), None)
        )
        logits = (logits - 4 * torch.autograd.grad(loss, logits)[0]).detach()
    assert logits.argmax(1).tolist() == classes


def test_least_share_is_enabled_only_without_prior_estimation():
    custom, builtin = (build_synthetic_engine("fixmatch", source=name).method.settings for name in ("random", "mnist"))
    assert custom.least_share == 0 < builtin.least_share


@pytest.fixture(scope="module")
def digit_settings():
    return {"method": "fixmatch", "width": 8, "image_size": 16, "batch_size": 16, "device": "cpu", "quiet": True}


@pytest.mark.slow
def test_resume_is_bitwise_identical_and_refine_inherits_self_training(digit_settings, tmp_path):
    class Interrupt(Exception):
        pass

    def interrupt_run(record):
        if record["step"] == 7:
            raise Interrupt

    intervals = {"steps": 10, "log_every": 1, "checkpoint_every": 5}
    uninterrupted = fastda.train(out=tmp_path / "whole", **digit_settings | intervals)
    with pytest.raises(Interrupt):
        fastda.train(out=tmp_path / "part", callback=interrupt_run, **digit_settings | intervals)
    fastda.train(resume=tmp_path / "part", quiet=True)
    assert find_differing_tensors(uninterrupted.path, tmp_path / "part") == []

    records = []
    fastda.refine(uninterrupted, out=tmp_path / "refined", steps=2, threshold=0, quiet=True, callback=records.append)
    assert records[-1]["loss/self_training"] > 0


def test_defaults_invert_only_for_digits_and_never_mirror():
    custom, builtin = (build_synthetic_engine("fixmatch", source=name).method.settings for name in ("random", "mnist"))
    assert (custom.invert, custom.mirror, builtin.invert, builtin.mirror) == (False, False, True, False)


@pytest.mark.parametrize("weight", [0, 1])
def test_coda_uses_digit_augmentation_only_with_lambda_fm(weight):
    assert build_synthetic_engine("coda_bn", source="mnist", lambda_fm=weight).method.settings.invert == bool(weight)


@pytest.mark.parametrize("overrides", [{"method": "fixmatch"}, {"method": "coda_bn", "lambda_fm": 1}])
def test_self_training_rejects_feature_vectors(overrides, tmp_path):
    np.savez(tmp_path / "set.npz", features=np.random.default_rng(0).normal(size=(40, 6)), labels=np.arange(40) % 2)
    with pytest.raises(UserError, match="augments images, and the data holds vectors"):
        fastda.train(
            source=tmp_path / "set.npz", target=tmp_path / "set.npz", steps=2, out=tmp_path / "run", **overrides
        )
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_summary_reports_over_predicted_class(digit_settings, tmp_path):
    """Without labels, a target with 60% of its samples in one class is indistinguishable from class collapse."""
    source = read_named_dataset("digits", tmp_path, "train")
    images, labels = np.stack([np.asarray(source.load_image(i)) for i in range(len(source))]), source.labels
    np.savez(tmp_path / "source.npz", images=images, labels=labels)
    warnings = {}
    for name, repeat_count in (("uniform", 1), ("imbalanced", 14)):
        indices = np.repeat(np.arange(len(labels)), np.where(labels == 0, repeat_count, 1))
        np.savez(tmp_path / f"{name}.npz", images=images[indices], labels=labels[indices])
        data = {"source": tmp_path / "source.npz", "target": tmp_path / f"{name}.npz", "baseline": False}
        summary = fastda.train(out=tmp_path / name, steps=150, eval_every=150, **data | digit_settings).summary
        assert summary["target_accuracy"] > 85
        warnings[name] = " ".join(summary["signs_of_failure"])
    assert not warnings["uniform"] and "of the target is predicted as '0', which is " in warnings["imbalanced"]
