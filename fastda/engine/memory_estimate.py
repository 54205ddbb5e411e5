"""Estimates the memory of a training step before the step runs."""

import torch
from torch import Tensor, nn

from fastda.memory import check_memory
from fastda.methods import Method
from fastda.models.architecture import Architecture
from fastda.models.classifier import evaluation_mode


def check_step_memory(method: Method, model: Architecture, device: torch.device, dtype: torch.dtype) -> None:
    """Raise `UserError` if a lower bound on the step's memory exceeds the capacity of `device`."""
    config, members = model.config, method.network.members
    activation_count = _count_activations(members[0], model)
    domain_count = method.uses_source + method.uses_target
    # Each activation is stored before and after normalisation. A parameter has a gradient, an EMA and a moment.
    required_bytes = 2 * activation_count * dtype.itemsize * config.batch_size * domain_count * len(members)
    required_bytes += 16 * sum(p.numel() for p in method.parameters() if p.requires_grad)
    capacity = torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else None
    flags = "--batch-size" + ", hypotheses" * (len(members) > 2) + " or --image-size" * (not config.vector_size)
    check_memory(required_bytes, "a step", f"lower {flags}", capacity)


def _count_activations(member: nn.Module, model: Architecture) -> int:
    """Count the output elements per sample of the convolutions and linear layers that require gradients."""
    sizes = []

    def record_size(_layer: nn.Module, _inputs: object, output: object) -> None:
        if isinstance(output, Tensor) and output.requires_grad:
            sizes.append(output.numel() // 2)

    layers = (layer for layer in member.modules() if isinstance(layer, nn.Conv2d | nn.Linear))
    hooks = [layer.register_forward_hook(record_size) for layer in layers]
    with evaluation_mode(member), torch.enable_grad():
        member(torch.zeros(2, *model.preprocess.shape))
    for hook in hooks:
        hook.remove()
    return sum(sizes)
