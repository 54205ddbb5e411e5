"""Fuses the ReLUs and residual additions of timm and torchvision ResNets into the preceding batch norms."""

from typing import Any

from torch import Tensor, nn

from fastda.models.layers import Norm

# a subclass in another module may override forward
_RESNET_MODULES = ("timm.models.resnet", "torchvision.models.resnet")


class FusedBlock(nn.Module):
    """A basic or bottleneck block that keeps the original parameter names."""

    def __init__(self, layers: dict[str, nn.Module]) -> None:
        super().__init__()
        self.depth = 3 if "conv3" in layers else 2
        self.downsample: Any = None
        for name, layer in layers.items():
            setattr(self, name, layer)
            if isinstance(layer, Norm):
                layer.slope = 0

    def forward(self, x: Tensor) -> Tensor:
        shortcut = x if self.downsample is None else self.downsample(x)
        for i in range(1, self.depth + 1):
            x = getattr(self, f"bn{i}")(getattr(self, f"conv{i}")(x), shortcut if i == self.depth else None)
        return x


def fuse_resnet(module: nn.Module) -> nn.Module:
    """Fuse `module` if it is a ResNet or a standard block with converted batch norms; otherwise return it unchanged."""
    if type(module).__module__ not in _RESNET_MODULES or not isinstance(getattr(module, "bn1", None), Norm):
        return module
    layers = dict(module.named_children())
    if type(module).__name__ == "ResNet":
        name = "act1" if "act1" in layers else "relu"
        if type(layers.get(name)) is nn.ReLU:
            layers["bn1"].slope = 0  # type: ignore[assignment]
            setattr(module, name, nn.Identity())
        return module
    fused_layers = {name: layer for name, layer in layers.items() if name.startswith(("conv", "bn", "downsample"))}
    # Attention, anti-aliasing, stochastic depth or a non-ReLU activation prevents fusion.
    is_fusable = all(
        type(layer) is (nn.ReLU if name.startswith(("act", "relu")) else nn.Identity)
        for name, layer in layers.items()
        if name not in fused_layers
    )
    return FusedBlock(fused_layers) if is_fusable else module
