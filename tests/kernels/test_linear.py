import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given, settings
from hypothesis import strategies as st

from fastda.kernels import linear
from tests.support.tensors import assert_near

sizes = st.integers(1, 70)


@pytest.mark.parametrize("onednn", [linear._onednn_linear, None], ids=["default", "without oneDNN"])
@settings(max_examples=20)
@given(sizes, sizes, sizes)
@example(1, 1, 1)
@example(1, 5, 3)
@example(4, 1, 3)
@example(4, 5, 1)
def test_linear_output_and_gradients_match_pytorch(onednn, rows, inputs, outputs):
    x = torch.randn(rows, inputs + 2)[:, 1:-1]  # non-contiguous
    leaves = [tensor.requires_grad_() for tensor in (x, torch.randn(outputs, inputs), torch.randn(outputs))]
    grad = torch.randn(rows, outputs)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(linear, "_onednn_linear", onednn)
        results, references = (
            (y, *torch.autograd.grad(y, leaves, grad)) for y in (linear.linear(*leaves), F.linear(*leaves))
        )
    for actual, expected in zip(results, references, strict=True):
        assert_near(actual, expected)
