"""The losses as registered ops: `torch.compile`, `opcheck`, launch counts and saved tensors."""

import subprocess
import sys

import pytest
import torch

from bench.speed.losses_host import count_launches
from fastda import losses
from fastda.compat.pytorch_adapt import EntropyLoss
from fastda.kernels.losses.vat_divergence import vat_divergence_gradient
from tests.losses.cases import (
    CASES,
    ROOT,
    ROW_CASES,
    as_tuple,
    create_input_pair,
    create_joint_labels,
    parametrize_cases,
)
from tests.support.compilation import compile_in_subprocess


@pytest.mark.slow
def test_importing_loads_only_torch_and_triton():
    script = """
import sys, importlib.util, torch
if importlib.util.find_spec("triton"):
    import triton
before = set(sys.modules)
import fastda.losses, fastda.compat.tllib, fastda.compat.pytorch_adapt
print(*{name.split(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)
"""
    loaded = set(subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True).split())
    assert loaded - {"torch", "triton"} == {"fastda"}


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
def test_losses_compile_with_fullgraph(backend, device, dynamic):
    def compute_all_losses(a, b):
        return [y for case in CASES.values() for y in as_tuple(case.fused(a, b, "none" if dynamic else "mean"))]

    torch.compiler.reset()
    compiler = "inductor" if device.type == "cuda" else "aot_eager"  # on a CPU, Inductor needs a C++ compiler
    compiled = torch.compile(compute_all_losses, fullgraph=True, dynamic=dynamic, backend=compiler)
    a, b = create_input_pair(5, 6, device=device)
    actual, expected = compiled(a, b), compute_all_losses(a, b)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(sum(y.sum() for y in ys), (a, b)) for ys in (actual, expected)))


OP_ARGUMENTS = {
    "entropy": lambda a, b: (a, "mean"),
    "l1": lambda a, b: (a, b, True, "none"),
    "vat_divergence": lambda a, b: (a, b.detach(), "sum"),
    "cross_entropy": lambda a, b: (a, create_joint_labels(a)[0], None, None, None, -100, 0.0, "mean"),
    "dual_joint": lambda a, b: (a, b, *create_joint_labels(a), 0, b[0].detach().abs(), 1, 0.1, "mean"),
    "probability_l1": lambda a, b: (a, b.detach(), "mean"),
    "probability_entropy": lambda a, b: (a.detach().abs().requires_grad_(), 1e-5, "none"),
    "vat_perturb": lambda a, b: (a, b, 2.0),
    "domain_loss": lambda a, b: (a, b),
    "diversity": lambda a, b: (a, b, 100.0),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", OP_ARGUMENTS)
def test_registered_op_passes_opcheck(triton_backend, device, name):
    torch.library.opcheck(
        getattr(torch.ops.fastda, name).default, OP_ARGUMENTS[name](*create_input_pair(3, 4, device=device))
    )


def get_launch_counts(loss, *inputs):
    return count_launches(lambda: as_tuple(loss(*inputs)), [x for x in inputs if x.requires_grad])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_forward_and_backward_launch_counts_at_paper_sizes(triton_backend, dtype):
    def create_stacked_logits(*shape):  # one domain of [hypotheses, domains, ...]
        return create_input_pair(2, 2, *shape, device="cpu", dtype=dtype)[0][:, 0]

    logits, labels = create_stacked_logits(64, 10), torch.zeros(64, dtype=torch.long)
    assert get_launch_counts(losses.cross_entropy, logits, labels.expand(2, 64)) == (1, 1)
    assert get_launch_counts(losses.entropy, logits) == (1, 1)
    assert get_launch_counts(lambda x: losses.entropy(x, "none"), logits) == (1, 1)
    assert get_launch_counts(losses.vat_divergence, logits.detach(), create_stacked_logits(64, 10)) == (1, 1)
    assert get_launch_counts(losses.l1_agreement, *logits.unbind()) == (1, 1)
    assert get_launch_counts(losses.domain_loss, create_stacked_logits(64, 1), create_stacked_logits(64, 1)) == (1, 1)
    assert get_launch_counts(vat_divergence_gradient, logits.detach(), logits.detach()) == (1, 0)
    a, b = create_input_pair(64, 62, device="cpu", dtype=dtype)
    assert get_launch_counts(lambda a, y: losses.joint_cross_entropy(a, y, 1), a, labels) == (1, 1)
    assert get_launch_counts(lambda *x: losses.dual_joint_losses(*x, 1), a, b, torch.randn(64, 31)) == (1, 1)
    assert get_launch_counts(lambda *x: losses.dual_joint_losses(*x, 0)[2], a, b, labels) == (1, 1)
    features = [
        x.contiguous(memory_format=torch.channels_last)
        for x in create_input_pair(64, 64, 8, 8, device="cpu", dtype=dtype)
    ]
    assert get_launch_counts(lambda a, b: losses.diversity(a, b, 10), *features) == (2, 1)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_vat_perturb_keeps_the_layout_without_a_copy(triton_backend, layout):
    x = torch.randn(4, 3, 32, 32).contiguous(memory_format=layout)
    assert get_launch_counts(lambda x, d: losses.vat_perturb(x, d, 3.5), x, x.bfloat16()) == (1, 0)


def test_vat_perturb_preserves_channels_last_strides(backend, device):
    x, direction = (
        t.contiguous(memory_format=torch.channels_last) for t in create_input_pair(2, 3, 4, 5, device=device)
    )
    for d in (direction.bfloat16(), direction.contiguous()):
        perturbed = losses.vat_perturb(x, d, 2.5)
        assert perturbed.stride() == x.stride()
        torch.testing.assert_close(perturbed, CASES["vat_perturb"].reference(x, d.float()))


def test_large_reduction_adds_one_launch(triton_backend):
    assert get_launch_counts(losses.entropy, create_input_pair(5000, 100, device="cpu")[0]) == (2, 1)


@parametrize_cases(ROW_CASES)
def test_backward_saves_only_inputs_and_row_statistics(triton_backend, device, case):
    a, b = create_input_pair(3, 200, device=device)
    saved_tensors = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved_tensors.append(x) or x, lambda x: x):
        case.fused(a, b, "mean")
    assert 0 < sum(x.numel() for x in saved_tensors if x.data_ptr() not in (a.data_ptr(), b.data_ptr())) <= 3 * 11


def run_kernels(names, rows, columns):
    for name in names:
        a, b = create_input_pair(rows, columns, device="cpu", dtype=torch.bfloat16)
        sum(y.sum() for y in as_tuple(CASES[name].fused(a, b, "mean"))).backward()


def run_all_kernels():
    run_kernels(["entropy", "vat_divergence", "cross_entropy", "l1_agreement", "domain_loss"], 128, 10)
    run_kernels(["dual_joint_losses", "vat_perturb", "diversity", "classifier_discrepancy"], 256, 1000)
    run_kernels(["vat_divergence"], 128, 32768)
    a, b = create_input_pair(64, 62, device="cpu", dtype=torch.bfloat16)
    vat_divergence_gradient(a, b)
    results = losses.dual_joint_losses(
        a, b.detach(), torch.randn(64, 31), 1, weight=torch.ones(62), label_smoothing=0.1
    )
    results[0].backward()
    EntropyLoss(after_softmax=True)(a).backward()


@pytest.mark.slow
def test_kernels_compile_without_spills_and_with_vectorised_loads():
    pytest.importorskip("triton")
    compiled = compile_in_subprocess(f"{__name__}:run_all_kernels")
    assert {kernel.architecture for kernel in compiled} == {80, 90}
    assert [kernel for kernel in compiled if kernel.spilled_bytes] == []
    large = [k for k in compiled if "perturb" in k.kernel or "1000" in k.constants or "32768" in k.constants]
    assert len(large) == 20 and {kernel.widest_load_bits for kernel in large} == {128}
