import pytest
import torch
import torch.nn.functional as F

from fastda.kernels.backend import record_launches
from fastda.kernels.images import Images, instance_norm, load
from tests.support.tensors import assert_near, randn

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def create_images(device, pool_dtype, height, width, indexed):
    """Return `Images`, and the float64 batch that they represent."""
    pool = torch.randint(256, (4, height, width, 3), dtype=torch.uint8, device=device)
    reference_batch = (pool.double() / 255 - torch.tensor(MEAN, device=device)) / torch.tensor(STD, device=device)
    if pool_dtype != torch.uint8:
        pool = reference_batch.to(pool_dtype)
        reference_batch = pool.double()
    index = torch.tensor([3, 0, 3], device=device) if indexed else None
    return Images(pool, index, MEAN, STD), (reference_batch[index] if indexed else reference_batch).permute(0, 3, 1, 2)


CASES = [
    (torch.uint8, 32, 32, True, torch.bfloat16),
    (torch.uint8, 44, 36, True, torch.float32),  # more than one block
    (torch.uint8, 7, 5, False, torch.float32),
    (torch.float32, 19, 23, False, torch.float32),
    (torch.float32, 2, 1, True, torch.float16),
    (torch.float16, 8, 8, False, torch.float16),
]


@pytest.mark.parametrize(("pool_dtype", "height", "width", "indexed", "dtype"), CASES)
def test_instance_norm_matches_pytorch(backend, device, pool_dtype, height, width, indexed, dtype):
    images, reference_batch = create_images(device, pool_dtype, height, width, indexed)
    weight, bias = (randn(3, device=device).requires_grad_() for _ in range(2))
    inputs = [weight, bias, reference_batch.requires_grad_()]
    expected = F.instance_norm(reference_batch.contiguous(), weight=weight.double(), bias=bias.double(), eps=1e-3)
    grad = randn(*reference_batch.shape, device=device, dtype=dtype)
    dweight, dbias, dx = torch.autograd.grad(expected, inputs, grad.double().contiguous())

    result = instance_norm(images, weight, bias, 1e-3, dtype)
    for batch in (load(images), result.images):
        assert batch.dtype == torch.float32 and batch.is_contiguous(memory_format=torch.channels_last)
        assert_near(batch, reference_batch)
    assert result.output.dtype == dtype and result.output.is_contiguous(memory_format=torch.channels_last)
    assert_near(result.output, expected, dtype)
    assert_near(torch.stack(torch.autograd.grad(result.output, inputs[:2], grad)), torch.stack([dweight, dbias]))
    assert_near(result.input_grad(grad[1:3], slice(1, 3)), dx[1:3])


@pytest.mark.parametrize("indexed", [False, True])
def test_gradient_propagates_to_float_pool(backend, device, indexed):
    images, _ = create_images(device, torch.float32, 5, 6, indexed)
    pool, weight = images.pool.requires_grad_(), randn(3, device=device)
    expected = F.instance_norm(load(images).contiguous(), weight=weight, bias=weight, eps=1e-3)
    grad = torch.randn_like(expected)
    actual = instance_norm(images, weight, weight, 1e-3, torch.float32).output
    assert_near(torch.autograd.grad(actual, pool, grad)[0], torch.autograd.grad(expected, pool, grad)[0])


def test_instance_norm_handles_constant_large_mean_and_nan_images(backend, device):
    pool = torch.randn(3, 6, 6, 3, device=device)
    pool[0], pool[1], pool[2, 3, 3, 1] = 0.7, pool[1] + 1000, torch.nan
    ones = torch.ones(3, device=device)
    actual = instance_norm(Images(pool), ones, ones, 1e-3, torch.float32).output
    expected = F.instance_norm(pool.permute(0, 3, 1, 2).double(), eps=1e-3) + 1
    torch.testing.assert_close(actual.double(), expected, rtol=0, atol=1e-3, equal_nan=True)


def test_load_and_instance_norm_launch_at_most_one_kernel(triton_backend, device):
    ones = torch.ones(3, device=device)
    resident, floats = (
        create_images(device, torch.uint8, 8, 8, True)[0],
        create_images(device, torch.float32, 8, 8, False)[0],
    )
    with record_launches() as launches:
        assert load(floats).data_ptr() == floats.pool.data_ptr() and not launches
        load(resident)
        assert len(launches) == 1
        instance_norm(resident, ones, ones, 1e-3, torch.float32)
        assert len(launches) == 2
