"""Selection of the compute dtype, and dynamic loss scaling for fp16."""

import torch
from torch import Tensor

from fastda.kernels import private


def choose_dtype(amp: bool, device: torch.device) -> tuple[torch.dtype, str]:
    """Return the dtype of a step's activations and weights, and a description for the console."""
    if not amp:
        return torch.float32, "fp32"
    if device.type == "cuda":
        if torch.cuda.get_device_capability(device)[0] >= 8:
            return torch.bfloat16, "bf16"
        return torch.float16, "fp16 with loss scaling (this GPU has no bf16)"
    # oneDNN also reports bf16 support where it emulates bf16, which is slower than fp32.
    is_native = any(present for name, present in torch.cpu.get_capabilities().items() if name.endswith("bf16"))
    if is_native and private.onednn_has_bf16():
        return torch.bfloat16, "bf16"
    return torch.float32, "fp32 (PyTorch has no native bf16 on this CPU, so --amp would be slower)"


class LossScale:
    """A loss scale on the device that halves after an overflow and doubles after 2,000 consecutive finite steps."""

    def __init__(self, device: torch.device) -> None:
        self.value = torch.full((), 2.0**12, device=device)
        self.growth_tracker = torch.zeros((), dtype=torch.int32, device=device)

    def update(self, is_finite: Tensor) -> None:
        private.update_scale_(self.value, self.growth_tracker, (~is_finite).float(), 2.0, 0.5, 2000)
