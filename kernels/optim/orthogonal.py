"""Muon's orthogonalisation (Jordan et al., 2024), which maps a matrix's singular values to approximately 1."""

import torch
from torch import Tensor

_COEFFICIENTS = 3.4445, -4.775, 2.0315  # the authors' quintic: steep at 0, and converges only approximately
ITERATION_COUNT = 3  # the authors use 5; each costs as much as the layer's forward pass on a few dozen images


def orthogonalise_matrix(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    """Apply Newton-Schulz iterations in `dtype` to `matrix` [M, N]. The result is invariant to the input's scale."""
    is_tall = matrix.shape[0] > matrix.shape[1]
    x = (matrix / torch.linalg.vector_norm(matrix).clamp_(min=1e-20)).to(dtype)
    x, (a, b, c) = x.T if is_tall else x, _COEFFICIENTS
    for _ in range(ITERATION_COUNT):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.T if is_tall else x
