"""Smoothness regularisers: virtual adversarial training (VAT) and virtual mixup."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from fastda.config.fields import setting
from fastda.kernels.losses.loss_op import upcast
from fastda.kernels.losses.vat_divergence import vat_divergence_gradient
from fastda.kernels.random import normal, uniform
from fastda.losses import vat_divergence, vat_perturb
from fastda.methods.base import Method, Term
from fastda.models.classifier import split_row_groups
from fastda.models.ensemble import Ensemble, View, concatenate
from fastda.models.passes import ADVERSARIAL, MIXUP, POWER_ITERATION

DOMAINS = ("source", "target")
FINITE_DIFFERENCE_STEP = 0.02  # per pixel: a few bf16 ulps for values near 1
OFFSET_STREAM, MIXUP_STREAM = 254, 255  # random stream ids that no layer uses


@dataclass(frozen=True)
class VatSettings(Method.Settings):
    """The settings shared by all methods that use VAT."""

    vat_radius: float = setting(3.5, "L2 norm of the VAT perturbation; relative to their norm for vectors.")


def vat_terms(
    network: Ensemble, view: View, radius: float, weights: tuple[float, float], head_only: bool = False
) -> list[Term]:
    """Return the terms KL(f(x) || f(x + r)) of VAT (Miyato et al., 2018), r being the adversarial perturbation.

    Args:
        network: The ensemble that computed `view`.
        view: The outputs of the clean pass.
        radius: The L2 norm of r. For feature vectors it is relative to their typical norm.
        weights: The (source, target) loss weights. A domain with weight 0 is skipped.
        head_only: If true, the feature extractor receives no gradient and saves no activations.
    """
    if not (domains := _get_active_domains(weights)):
        return []
    if network.vat_on_features:
        features = _perturb_features(network, view, domains, radius)
    else:
        images = view.get_images(domains)
        if images.dim() == 2:  # for feature vectors, `radius` is a fraction of their typical norm
            radius *= math.sqrt(images.shape[1])
        perturbed = vat_perturb(images, compute_adversarial_direction(network, view, images, domains), radius)
        with torch.set_grad_enabled(not head_only):
            features = network.run_features(perturbed, ADVERSARIAL, domains, view.hypotheses)
    logits = network.run_head(features, ADVERSARIAL, domains, view.hypotheses)
    return _compute_kl_terms("vat", view.get_detached_logits(domains), logits, domains, weights)


def compute_adversarial_direction(network: Ensemble, view: View, images: Tensor, domains: range) -> Tensor:
    """Run one power iteration: return the KL divergence's gradient at a small random offset from `images`.

    In a network with noise layers, resampled noise already makes that gradient non-zero. The offset is then zero, and
    with `reuse_stem` the pass starts from the stem output of the clean pass.
    """
    member = network.members[0]
    if network.reuse_stem:
        start = concatenate([view.select_rows(stem.detach(), domains) for stem in view.stems])
    elif member.has_noise:
        start = images.detach()
    else:
        start = _add_random_offset(images, network, view, domains)
    skip = member.stem if network.reuse_stem else 0
    logits = network(start.requires_grad_(), POWER_ITERATION, view.hypotheses, domains, skip=skip, frozen=True)
    grad = _compute_kl_gradient(view, domains, logits, start)
    if not network.reuse_stem:
        return grad
    chunks = zip(view.saved_backwards, grad.chunk(len(view.hypotheses)), strict=True)
    return concatenate([saved.backpropagate(chunk, view.get_group_indices(domains)) for saved, chunk in chunks])


def _perturb_features(network: Ensemble, view: View, domains: range, radius: float) -> Tensor:
    """Return `view.features` perturbed by `radius` times their L2 norm, without rerunning the feature extractor."""
    chunks = split_row_groups(view.features, len(view.hypotheses))
    features = upcast(concatenate([view.select_rows(chunk, domains) for chunk in chunks]))
    rms = features.detach().square().mean(tuple(range(1, features.dim())), keepdim=True).sqrt().clamp(min=1e-12)
    scaled = features / rms  # unit RMS, the scale of normalised pixels
    start = _add_random_offset(scaled.detach(), network, view, domains).requires_grad_()
    with network.enter_pass(POWER_ITERATION, view.hypotheses, domains, frozen=True):
        logits = network.run_head(start * rms, POWER_ITERATION, domains, view.hypotheses)
    grad = _compute_kl_gradient(view, domains, logits, start)
    return vat_perturb(scaled, grad, radius * math.sqrt(scaled[0].numel())) * rms


def _compute_kl_gradient(view: View, domains: range, logits: Tensor, inputs: Tensor) -> Tensor:
    """Return the gradient of KL(clean logits || `logits`) with respect to `inputs`."""
    logit_grad = vat_divergence_gradient(view.get_detached_logits(domains), logits.detach())
    return torch.autograd.grad(logits, inputs, logit_grad)[0]


def _add_random_offset(x: Tensor, network: Ensemble, view: View, domains: range) -> Tensor:
    with network.enter_pass(POWER_ITERATION, view.hypotheses, domains) as context:
        offset = normal(context.get_random_stream(OFFSET_STREAM), x.numel() // context.group_count)
    return x.add(offset.view(x.movedim(1, -1).shape).movedim(-1, 1), alpha=FINITE_DIFFERENCE_STEP)


def mixup_terms(network: Ensemble, view: View, weights: tuple[float, float]) -> list[Term]:
    """Return the virtual mixup terms (Mao et al., 2019): KL(mixed clean logits || logits of the mixed images).

    Batches are shuffled, so each image is mixed with the adjacent row. The KL divergence has the same gradient as the
    paper's cross-entropy.

    Args:
        network: The ensemble that computed `view`.
        view: The outputs of the clean pass.
        weights: The (source, target) loss weights. A domain with weight 0 is skipped.
    """
    if not (domains := _get_active_domains(weights)):
        return []
    clean = view.get_detached_logits(domains)  # [h, d, B, K]
    with network.enter_pass(MIXUP, view.hypotheses, domains) as context:
        mix_ratio = uniform(context.get_random_stream(MIXUP_STREAM), clean.shape[2]).view(*clean.shape[:3], 1)

    def mix_rows(x: Tensor) -> Tensor:
        x = x.to(torch.promote_types(x.dtype, mix_ratio.dtype))
        return x.lerp(x.roll(1, 2), mix_ratio.to(x.dtype))

    pixels = view.get_images(domains).movedim(1, -1)
    mixed_images = mix_rows(pixels.reshape(*clean.shape[:3], -1)).view(pixels.shape).movedim(-1, 1)
    logits = network(mixed_images, MIXUP, view.hypotheses, domains)
    return _compute_kl_terms("mixup", mix_rows(clean), logits, domains, weights)


def _get_active_domains(weights: tuple[float, float]) -> range:
    """Return the range of domains whose entry in `weights` is non-zero."""
    return range(0 if weights[0] else 1, 2 if weights[1] else 1)


def _compute_kl_terms(
    name: str, clean: Tensor, logits: Tensor, domains: range, weights: tuple[float, float]
) -> list[Term]:
    pairs = zip(domains, clean.unbind(1), logits.unbind(1), strict=True)
    return [Term(f"{DOMAINS[d]}_{name}", vat_divergence(p, q), weights[d], len(logits)) for d, p, q in pairs]
