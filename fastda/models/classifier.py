"""The classifier interface: a feature extractor (g) and a head (h)."""

import contextlib
from collections.abc import Iterable, Iterator

from torch import Tensor, nn

from fastda.models.layers import Noise


class Classifier(nn.Module):
    """One hypothesis, f = h(g(x)). Outside a training step it is a standard PyTorch module.

    Args:
        features: The layers of g, starting with an `Input`.
        head: The layers of h.
        stem: The number of leading deterministic layers. Each appends to the `SavedBackward`, so that VAT's power
            iteration can start from their output in the clean pass.
        pretrained: The parameters that train with the `backbone_rate` multiplier.
    """

    def __init__(
        self, features: Iterable[nn.Module], head: Iterable[nn.Module], stem: int = 1, pretrained: Iterable[Tensor] = ()
    ) -> None:
        super().__init__()
        self.features = nn.Sequential(*features)
        self.head = nn.Sequential(*head)
        self.stem = stem
        self.pretrained = list(pretrained)

    @property
    def has_noise(self) -> bool:
        """Whether a `Noise` layer follows the stem, so that two passes over the same images differ."""
        return any(isinstance(layer, Noise) for layer in [*self.features, *self.head][self.stem : self.stem + 1])

    @property
    def embedding_depth(self) -> int:
        """The number of layers in `features`, excluding a final `Noise` layer."""
        return len(self.features) - isinstance(self.features[-1], Noise)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.features(x))


@contextlib.contextmanager
def evaluation_mode(module: nn.Module) -> Iterator[None]:
    """Put `module` in evaluation mode, then restore each layer's previous mode, which differs for frozen layers."""
    modes = {layer: layer.training for layer in module.modules()}
    module.eval()
    try:
        yield
    finally:
        for layer, training in modes.items():
            layer.training = training


def flat(features: Tensor) -> Tensor:
    """Flatten `features` [N, C, ...] to [N, D] in channels-last order, which is a view for channels-last tensors."""
    return features.movedim(1, -1).flatten(1)


def split_row_groups(features: Tensor, count: int) -> list[Tensor]:
    """Split `features` [N, C, ...] into `count` equal chunks. Unlike `chunk`, this keeps the gradient channels-last."""
    return [group.movedim(-1, 1) for group in features.movedim(1, -1).chunk(count)]
