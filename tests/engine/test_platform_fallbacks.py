"""A missing hardware or PyTorch feature causes a slower fallback or a `UserError`, never a traceback."""

import pkgutil
import runpy

import pytest
import torch

from fastda.engine.device import choose_device, configure_device
from fastda.engine.precision import choose_dtype
from fastda.errors import UserError
from fastda.kernels import backend, private
from fastda.kernels.conv import choice
from fastda.training.synthetic import build_synthetic_engine

CPU = torch.device("cpu")
CUDA_13 = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "compute_120"]


def patch_cuda_device(monkeypatch, capability, arch_list):
    return_values = {"is_available": True, "device_count": 1, "get_device_name": "GPU"}
    for name, value in (return_values | {"get_device_capability": capability, "get_arch_list": arch_list}).items():
        monkeypatch.setattr(torch.cuda, name, lambda *args, value=value: value)


@pytest.mark.parametrize(("capability", "arch_list"), [((8, 9), CUDA_13), ((13, 0), CUDA_13), ((9, 4), ["gfx942"])])
def test_auto_selects_supported_gpu(monkeypatch, capability, arch_list):
    patch_cuda_device(monkeypatch, capability, arch_list)
    assert choose_device("auto") == torch.device("cuda", 0)


@pytest.mark.parametrize(
    ("capability", "arch_list", "suggestion"), [((7, 0), CUDA_13, "cu126"), ((12, 0), ["sm_90"], "newer")]
)
def test_unsupported_gpu_error_suggests_build(monkeypatch, caplog, capability, arch_list, suggestion):
    patch_cuda_device(monkeypatch, capability, arch_list)
    assert choose_device("auto") == CPU and suggestion in caplog.text
    with pytest.raises(UserError, match=suggestion):
        choose_device("cuda")


@pytest.mark.parametrize("allocate", [bytearray, torch.empty])
def test_host_out_of_memory_raises_user_error(allocate):
    with pytest.raises(UserError, match="out of memory on the host"), configure_device(CPU):
        allocate(2**60)


def test_other_runtime_errors_propagate():
    with pytest.raises(RuntimeError, match="size"), configure_device(CPU):
        torch.ones(2) + torch.ones(3)


class FakeKernel:
    __name__ = "kernel"

    def __getitem__(self, grid):
        def run(x, enable_fp_fusion, **options):
            if options:
                raise RuntimeError("at 3:0:\nsome source") from KeyError(f"{min(options)} is unrecognised")

        return run


def test_maxnreg_is_dropped_on_rocm(monkeypatch):
    monkeypatch.setattr(backend, "INTERPRETED", False)
    monkeypatch.setattr(torch.version, "hip", None)
    with pytest.raises(backend.KernelError, match=r"cannot run kernel: .maxnreg is unrecognised"):
        backend.launch_kernel(FakeKernel(), (1,), torch.ones(1), maxnreg=255)
    monkeypatch.setattr(torch.version, "hip", "7.0")
    backend.launch_kernel(FakeKernel(), (1,), torch.ones(1), maxnreg=255)


@pytest.mark.parametrize("fault", ["output", "nan", "mean", "spread", "compile"])
def test_autotuner_skips_faulty_convolution_tiling(triton_backend, device, monkeypatch, caplog, fault):
    layer, convolve = choice.Layer((2, 3, 4, 5), (4, 3, 3, 3), 2, False, torch.float16), choice.convolve
    first, second = layer.list_tilings()[:2]

    def convolve_with_fault(*arguments):
        if arguments[-1] != second and fault == "compile":
            raise backend.KernelError("out of shared memory")
        output, moments = convolve(*arguments)
        if arguments[-1] != second:
            corrupted = {"mean": moments[0, 0, 1], "spread": moments[0, 0, 2]}.get(fault, output[1, 2, 3])
            corrupted += torch.nan if fault == "nan" else 5
        return output, moments

    monkeypatch.setattr(choice, "convolve", convolve_with_fault)
    choice._warn_tiling_skipped.cache_clear()
    for _ in range(2):
        assert choice.autotune(layer, device, lambda work: {first: 1, second: 2}.get(work.args[-1], 3)) == second
    assert len(caplog.messages) == 1


def remove_private_apis(monkeypatch):
    def raise_attribute_error(name):
        raise AttributeError(name)

    with monkeypatch.context() as patch:
        patch.setattr(pkgutil, "resolve_name", raise_attribute_error)
        fallbacks = runpy.run_path(private.__file__)
    for name in vars(private).keys() & fallbacks.keys():
        if not name.startswith("_"):
            monkeypatch.setattr(private, name, fallbacks[name])


def test_amp_falls_back_to_fp32_without_onednn(monkeypatch):
    remove_private_apis(monkeypatch)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"bf16": True})
    assert choose_dtype(True, CPU)[0] == torch.float32


def test_private_api_fallbacks_give_identical_state(monkeypatch):
    def train_with_overflow():
        engine = build_synthetic_engine(
            "dada", dtype=torch.float16, width=4, image_size=8, batch_size=4, source_phase=0
        )
        engine.loss_scale.value.fill_(2.0**40)
        engine.step()  # overflows
        reduced_scale = engine.loss_scale.value.clone()
        engine.loss_scale.value.fill_(4)
        engine.loss_scale.growth_tracker.fill_(1998)
        for _ in range(3):
            engine.step()
        assert engine.loss_scale.value == 8
        return [reduced_scale, *engine.get_state_tensors()]

    expected = train_with_overflow()
    remove_private_apis(monkeypatch)
    torch.testing.assert_close(train_with_overflow(), expected, rtol=0, atol=0)
