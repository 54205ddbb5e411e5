"""FixMatch's loss (Sohn et al., 2020): a target image's pseudo-label supervises a strongly augmented copy."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from fastda.config.fields import get_setting_names, setting
from fastda.errors import UserError
from fastda.kernels.augment import Strength
from fastda.kernels.augment.strength import MAX_BLUR_RADIUS
from fastda.kernels.images import Images
from fastda.kernels.losses.loss_op import upcast
from fastda.losses import vat_divergence
from fastda.methods.base import Method, Runner, Term
from fastda.methods.parts import linear_ramp
from fastda.models.architecture import Architecture
from fastda.models.ensemble import Ensemble, View
from fastda.models.passes import TARGET, get_additional_pass_ids
from fastda.pipelines.loaders.data_loader import Batch

WEAK_PASS, STRONG_PASS = get_additional_pass_ids(2)
RAMP_INTERVAL = (0.02, 0.12)  # progress over which the weight ramps up, as early pseudo-labels are unreliable
MIN_PRIOR_GAIN = 2  # exponent; at 1, sharpening would suppress a collapsed class again


@dataclass(frozen=True)
class SelfTrainingSettings(Method.Settings):
    """The settings shared by all methods that use self-training, including the fields of `Strength`."""

    lambda_fm: float = setting(0.0, "Weight of FixMatch's self-training term; 0 disables it.")
    threshold: float = setting(0.5, "Confidence that a pseudo-label must exceed.", lt=1)
    sharpness: float = setting(2.0, "Inverse temperature of the pseudo-labels.", gt=0)
    balance: float = setting(0.2, "Exponent of the distribution alignment.", le=1)
    least_share: float = setting(0.0, "Fraction of its prior below which a class is up-weighted.", le=1)
    lambda_spread: float = setting(0.1, "Relative weight of KL(class prior || mean prediction).")

    shift: float = setting(0.125, "Maximum translation, as a fraction of the image size.", le=1)
    warp: float = setting(0.17, "Maximum offset of each affine matrix entry (rotation and shear).", le=1)
    zoom: float = setting(0.22, "Maximum log-scale of each axis.", le=2)
    mirror: bool = setting(False, "Flip horizontally with probability 0.5.")
    blur: int = setting(1, "Maximum box blur radius in pixels.", le=MAX_BLUR_RADIUS)
    colour: float = setting(0.6, "Maximum deviation of each channel's contrast from 1.", le=2)
    invert: bool = setting(False, "Invert the intensities with probability 0.5.")
    shading: float = setting(0.6, "Maximum low-frequency noise, in image standard deviations.")
    noise: float = setting(0.2, "Maximum per-pixel noise, in image standard deviations.")
    cutout: float = setting(0.25, "Side of the erased rectangle, as a fraction of the image size.", le=1)

    @property
    def strong(self) -> Strength:
        shared_names = get_setting_names(SelfTrainingSettings)
        return Strength(**{name: getattr(self, name) for name in Strength._fields if name in shared_names})

    @property
    def weak(self) -> Strength:
        return Strength(shift=self.shift, mirror=self.mirror)


def check_image_input(architecture: Architecture, setting_text: str) -> None:
    if architecture.config.vector_size:
        encoder = architecture.config.encoder
        reason = f"encoder={encoder} encodes each image only once" if encoder else "the data holds vectors"
        suggestion = "name a trainable network with --model, or " if encoder else ""
        raise UserError(f"{setting_text} augments images, and {reason}; {suggestion}use the default method")


def compute_fixmatch_from_view(
    network: Ensemble, images: Images, settings: SelfTrainingSettings, run: Runner, batch: Batch, view: View
) -> list[Term]:
    """Return the self-training terms for the target `images`, with the logits in `view` as the teacher."""
    if not settings.lambda_fm:
        return []
    student_logits = network.forward_augmented([(images, settings.strong)], STRONG_PASS, TARGET, view.hypotheses)
    teacher_logits = view.get_detached_logits(TARGET)[:, 0]
    return compute_fixmatch_terms(teacher_logits, student_logits[:, 0], settings, run.progress, batch.shares)


def compute_fixmatch_terms(
    teacher: Tensor, student: Tensor, settings: SelfTrainingSettings, progress: Tensor, prior: Tensor | None
) -> list[Term]:
    """Return the consistency loss and the class prior regulariser.

    Three mechanisms prevent class collapse: distribution alignment (`balance`) down-weights over-predicted classes,
    `least_share` up-weights nearly absent ones, and `lambda_spread` penalises the KL divergence from `prior` to the
    student's mean prediction.

    Args:
        teacher: Logits [h, B, K] of the target images, from which the pseudo-labels are computed.
        student: Logits [h, B, K] of strongly augmented copies of the same images.
        settings: The loss weights and pseudo-label parameters.
        progress: The completed fraction of the run.
        prior: The estimated target class prior [K], or None for a uniform one.
    """
    count, class_count = len(student), student.shape[-1]
    with torch.no_grad():
        log_probs = upcast(teacher).log_softmax(-1)
        prior = log_probs.new_full((class_count,), 1 / class_count) if prior is None else prior.clamp(min=1e-6)
        # log(batch frequency / prior)
        log_ratio = log_probs.logsumexp(1, keepdim=True) - (log_probs.shape[1] * prior).log()
        log_probs -= settings.balance * log_ratio
        if settings.least_share:
            log_probs += MIN_PRIOR_GAIN * (math.log(settings.least_share) - log_ratio).clamp_(min=0)
        weight = linear_ramp(progress, RAMP_INTERVAL)
    if settings.threshold:
        is_confident = log_probs.softmax(-1).amax(-1) > settings.threshold
        divergence = (vat_divergence(settings.sharpness * log_probs, student, "none") * is_confident).mean()
    else:
        divergence = vat_divergence(settings.sharpness * log_probs, student)
    terms = [Term("self_training", weight * divergence, settings.lambda_fm, count)]
    if settings.lambda_spread:
        batch_logits = upcast(student).log_softmax(-1).logsumexp(1)
        prior_divergence = vat_divergence(prior.log().expand_as(batch_logits), batch_logits)
        terms.append(Term("spread", prior_divergence, settings.lambda_fm * settings.lambda_spread, count))
    return terms
