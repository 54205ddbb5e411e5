"""The learning-rate schedule, computed on the device."""

import torch
from torch import Tensor

from fastda.config.schema import Config

MIN_MULTIPLIER = 0.02  # start of warm-up and end of cool-down; non-zero so that an extended run still trains


def compute_progress(step: Tensor, schedule_length: int) -> Tensor:
    return (step / schedule_length).clamp_(max=1)


def compute_lr_multiplier(config: Config, step: Tensor, schedule_length: int, phase_multiplier: float) -> Tensor | None:
    """Return the scalar learning-rate multiplier at `step`, or None if it is constantly 1, which saves a launch."""
    if not (config.lr_decay or config.warmup or config.cooldown or phase_multiplier != 1):
        return None
    progress = compute_progress(step, schedule_length)
    multiplier = (1 + config.lr_decay * progress) ** -0.75 if config.lr_decay else torch.ones_like(progress)
    if config.warmup:
        multiplier *= (progress / config.warmup).clamp_(MIN_MULTIPLIER, 1)
    if config.cooldown:
        multiplier *= ((1 - progress) / config.cooldown).clamp_(MIN_MULTIPLIER, 1)
    return multiplier if phase_multiplier == 1 else phase_multiplier * multiplier
