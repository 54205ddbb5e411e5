"""CUDA graph requirements, checked on fake tensors: a step reads no value, and all steps issue the same calls."""

import pytest
import torch
from torch._subclasses.fake_tensor import DataDependentOutputException

from bench.gpu.trace import trace_plain
from fastda.methods import METHODS, Term
from fastda.methods.source_only import SourceOnly
from fastda.training.synthetic import build_synthetic_engine
from tests.support.compilation import compile_in_subprocess
from tests.support.tiers import mark_extended
from tests.support.tracing import assert_capturable, trace_second_step

pytest.importorskip("triton")
pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("triton_backend")]
TINY = {"width": 8, "image_size": 8, "batch_size": 4, "steps": 100}


def trace_engine(method, **settings):
    return trace_second_step(build_synthetic_engine(method, dtype=torch.bfloat16, **settings).step)


@pytest.mark.parametrize("method", mark_extended(METHODS, ["vada", "coda", "coda_sh"]))  # variants of coda_bn
def test_method_is_capturable(method):
    assert_capturable(build_synthetic_engine(method, dtype=torch.bfloat16, lr_decay=10, **TINY))


@pytest.mark.parametrize(
    ("dtype", "settings"),
    [(torch.float16, {"mixup": True}), (torch.float32, {"stack": True, "hypotheses": 3, "optimizer": "sgd"})],
)
def test_non_default_settings_are_capturable(dtype, settings):
    assert_capturable(build_synthetic_engine("coda_bn", dtype=dtype, **TINY | settings))


def test_timm_backbone_is_capturable():
    assert_capturable(
        build_synthetic_engine("dada", dtype=torch.bfloat16, model="test_resnet", batch_size=2, steps=100)
    )


class HostSchedule(SourceOnly):
    """Its schedule is a Python float, which would be constant in a graph."""

    def before_step(self, step, averaged):
        self.ramp = step / 100

    def step(self, batch, run):
        for update in super().step(batch, run):
            yield {"all": [Term(term.name, term.value * self.ramp) for term in update["all"]]}


class DataDependentBranch(SourceOnly):
    def step(self, batch, run):
        if run.progress < 1:
            yield from super().step(batch, run)


@pytest.mark.parametrize(
    ("method", "error"), [(HostSchedule, AssertionError), (DataDependentBranch, DataDependentOutputException)]
)
def test_assert_capturable_rejects_host_dependent_steps(method, error):
    with pytest.raises(error):
        assert_capturable(build_synthetic_engine(method, **TINY))


def count_launches(trace, name):
    return sum(call.launches for call in trace.calls if call.name == name)


@pytest.mark.parametrize(("conv", "launches"), [("triton", 450), ("cudnn", 450 + 48)])
def test_step_stays_within_launch_and_traffic_budget(conv, launches):
    """A layer that uses cuDNN needs a separate launch for its statistics: 48 per step if all layers do."""
    trace = trace_engine("coda_bn", conv=conv)
    assert trace.launches <= launches
    assert 2.2e9 < trace.bytes <= 4.5e9


def test_redundant_convolutions_are_skipped():
    def count_convolutions(method, **settings):
        trace = trace_engine(method, conv="cudnn", **TINY | settings)
        return count_launches(trace, "convolution"), count_launches(trace, "convolution_backward")

    # Per hypothesis: 9 layers in 3 passes. Backward: both gradients in 2 passes, input gradients in the VAT pass.
    assert count_convolutions("coda", reuse_stem=False) == (2 * 27, 2 * 45)
    assert count_convolutions("coda") == (2 * 24, 2 * 45)
    assert count_convolutions("coda_bn") == (2 * 24 - 1, 2 * 45 - 2)
    assert count_convolutions("coda_sh") == (2 * 24 - 3, 2 * 45 - 6)
    assert count_convolutions("coda", lambda_sv=0, lambda_ce=0) == (2 * 9, 2 * 18)
    assert not build_synthetic_engine("coda", lambda_d=0, **TINY).method.discriminators


def test_benchmark_baseline_convolves_equal_image_count():
    def count_convolved_images(trace):
        return sum(call.arguments[0][0][0] for call in trace.calls if call.name == "convolution")

    actual = trace_engine("coda_bn", conv="cudnn", reuse_stem=False, share_stem=False)
    assert count_convolved_images(trace_plain("coda_bn")) == count_convolved_images(actual) == 2 * 128 * 3 * 9


def launch_coda_bn_step():
    engine = build_synthetic_engine("coda_bn", dtype=torch.bfloat16, conv="cudnn")
    with torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True):
        engine.step()


@pytest.mark.parametrize("architecture", [90, pytest.param(80, marks=pytest.mark.extended)])
def test_coda_bn_kernels_compile_without_spills(architecture):
    compiled = compile_in_subprocess(f"{__name__}:launch_coda_bn_step", [architecture])
    assert {kernel.architecture for kernel in compiled} == {architecture}
    assert len({kernel.kernel for kernel in compiled}) >= 12
    assert [kernel for kernel in compiled if kernel.spilled_bytes] == []
