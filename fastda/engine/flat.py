"""Packs tensors into one contiguous buffer, so that a single kernel launch can update all of them."""

from collections.abc import Mapping
from itertools import accumulate

import torch
from torch import Tensor

ALIGNMENT = 64  # in elements: 128 bytes in bf16, enough for vectorised loads in cuDNN, cuBLAS and Triton


class FlatBuffer:
    """Moves named tensors into `buffer` and rebinds each as a view of it. 4-D tensors are stored channels-last."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self.names, self.tensors = list(tensors), list(tensors.values())
        self.offsets = [0, *accumulate(t.numel() + -t.numel() % ALIGNMENT for t in self.tensors)]
        self.buffer = self.tensors[0].new_zeros(self.offsets[-1])
        for tensor, view in zip(self.tensors, self.get_views(self.buffer), strict=True):
            view.copy_(tensor.detach())
        self.bind_to(self.buffer)

    def bind_to(self, buffer: Tensor) -> None:
        """Rebind the tensors' storage to `buffer`, without copying."""
        for tensor, view in zip(self.tensors, self.get_views(buffer), strict=True):
            tensor.data = view

    def get_views(self, buffer: Tensor) -> list[Tensor]:
        """Split `buffer`, which has the layout of `self.buffer`, into one view per tensor."""
        views = []
        for tensor, offset in zip(self.tensors, self.offsets, strict=False):
            part = buffer[offset : offset + tensor.numel()]
            is_4d = tensor.dim() == 4
            views.append(part.view(tensor.movedim(1, -1).shape).movedim(-1, 1) if is_4d else part.view(tensor.shape))
        return views

    def get_named_views(self, buffer: Tensor) -> dict[str, Tensor]:
        return dict(zip(self.names, self.get_views(buffer), strict=True))


def create_counter(like: Tensor) -> Tensor:
    return torch.zeros((), dtype=torch.int64, device=like.device)
