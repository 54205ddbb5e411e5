"""Patches Triton's interpreter, which runs the kernels on a CPU under TRITON_INTERPRET=1."""

from typing import Any

import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

_original_create_splat = InterpreterBuilder.create_splat


def _create_typed_splat(builder: Any, shape: Any, scalar: Any) -> Any:
    is_boolean = scalar.data.dtype == bool
    return _original_create_splat(builder, shape, TensorHandle(scalar.data, tl.int1) if is_boolean else scalar)


def patch_splat() -> None:
    """Make a scalar comparison broadcast to a boolean tensor.

    The interpreter gives a comparison the type of its operands, so in `(i < n) & (group == 0)` the scalar broadcasts
    to integers, which Triton 3.9 rejects as a mask.
    """
    InterpreterBuilder.create_splat = _create_typed_splat
