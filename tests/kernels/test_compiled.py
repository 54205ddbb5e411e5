"""Cross-compiles the kernels. FASTDA_COMPILE_ALL=1 adds every configuration, which takes many minutes."""

import os

import pytest

from tests.support.compilation import ARCHITECTURES, MAIN_ARCHITECTURES, compile_in_subprocess

pytest.importorskip("triton")
SHARED_BYTES = 99 * 1024  # the limit per program on sm_86, sm_89 and sm_120; the others allow more
exhaustive = pytest.mark.skipif("FASTDA_COMPILE_ALL" not in os.environ, reason="set FASTDA_COMPILE_ALL=1")
OTHER_ARCHITECTURES = tuple(number for number in ARCHITECTURES if number not in MAIN_ARCHITECTURES)
EXHAUSTIVE_CASES = [
    pytest.param(f"launch_all_{name}", MAIN_ARCHITECTURES, marks=exhaustive) for name in ("norm", "conv", "other")
]
EXHAUSTIVE_CASES += [
    pytest.param(name, OTHER_ARCHITECTURES, marks=exhaustive) for name in ("launch_vectorized", "launch_unvectorized")
]


@pytest.mark.parametrize(
    ("launches", "architectures"),
    [("launch_vectorized", MAIN_ARCHITECTURES), ("launch_unvectorized", MAIN_ARCHITECTURES), *EXHAUSTIVE_CASES],
    ids=lambda value: value if isinstance(value, str) else "_".join(map(str, value)),
)
@pytest.mark.slow
def test_compiles_without_spills(launches, architectures):
    compiled = compile_in_subprocess(f"tests.kernels.launches:{launches}", architectures)
    assert {c.architecture for c in compiled} == set(architectures)
    assert [c for c in compiled if c.spilled_bytes or c.shared_bytes > SHARED_BYTES] == []
    assert [c for c in compiled if c.tensor_cores != (c.kernel == "_conv3x3_kernel")] == []
    if launches == "launch_vectorized":
        assert [c for c in compiled if c.widest_load_bits < 128] == []


@exhaustive
def test_loss_kernels_compile_for_other_architectures_without_spills():
    compiled = compile_in_subprocess("tests.losses.test_ops:run_all_kernels", OTHER_ARCHITECTURES)
    assert {c.architecture for c in compiled} == set(OTHER_ARCHITECTURES)
    assert [c for c in compiled if c.spilled_bytes or c.shared_bytes > SHARED_BYTES] == []
