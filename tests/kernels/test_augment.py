import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fastda.kernels.augment import Strength, augment, standardise_images
from fastda.kernels.backend import record_launches
from fastda.kernels.images import Images, load
from tests.support.reference_augment import augment_reference
from tests.support.tensors import assert_near, make_draw, slow_with_triton

ALL_TRANSFORMS = Strength(0.2, 0.3, 0.4, 0.3, 0.5, True, 0.5, 2, 0.6, True, 0.6, 0.3, 0.4)


def create_images(device, height=9, width=12, pool_dtype=torch.uint8, channels=3, rows=6):
    pool = torch.randint(256, (5, height, width, channels), dtype=torch.uint8, device=device)
    mean, std = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
    if pool_dtype == torch.uint8:
        return Images(pool, torch.randint(5, (rows,), device=device), mean, std)
    return Images(torch.randn(rows, height, width, channels, device=device).to(pool_dtype))


def assert_matches_reference(images, draw, strength, normalise, dtype=torch.float32):
    actual = augment(images, draw, strength, normalise, dtype)
    assert actual.dtype == dtype and actual.is_contiguous(memory_format=torch.channels_last)
    assert_near(actual, augment_reference(load(images).double(), draw, strength, normalise), dtype)


@pytest.mark.parametrize("normalise", [True, False])
@pytest.mark.parametrize(
    ("height", "width", "pool_dtype", "dtype"),
    [(32, 32, torch.uint8, torch.bfloat16), (19, 23, torch.float32, torch.float32), (1, 2, torch.uint8, torch.float16)],
)
@slow_with_triton
def test_augment_matches_sequential_reference(backend, device, height, width, pool_dtype, dtype, normalise):
    draw = make_draw(device, seed=3, step=40, rank=1, stream_id=700, domains=range(2))
    assert_matches_reference(create_images(device, height, width, pool_dtype), draw, ALL_TRANSFORMS, normalise, dtype)


@pytest.mark.parametrize("transform", Strength._fields)
@slow_with_triton
def test_single_transform_matches_reference(backend, device, transform):
    images, draw, strength = (
        create_images(device),
        make_draw(device),
        Strength(**{transform: getattr(ALL_TRANSFORMS, transform)}),
    )
    assert_matches_reference(images, draw, strength, False)
    assert (augment(images, draw, strength, False, torch.float32) - load(images)).abs().max() > 0.05


@slow_with_triton
def test_zero_strength_is_identity(backend, device):
    images, draw = create_images(device), make_draw(device)
    assert_near(augment(images, draw, Strength(), False, torch.float32), load(images))
    assert_near(augment(images, draw, Strength(), True, torch.float32), standardise_images(load(images)))


@settings(max_examples=25)
@given(st.integers(1, 20), st.integers(1, 20), st.integers(1, 6), st.integers(0, 2**32 - 1), st.integers(0, 2**13 - 1))
def test_augment_matches_reference_for_any_shape_and_transforms(device, height, width, channels, seed, enabled_bits):
    torch.manual_seed(0)
    strength = Strength(*(type(value)(value * (enabled_bits >> i & 1)) for i, value in enumerate(ALL_TRANSFORMS)))
    images = create_images(device, height, width, torch.float32, channels)
    assert_matches_reference(images, make_draw(device, seed, hypotheses=range(1, 4)), strength, bool(seed % 2))


@slow_with_triton
def test_augment_varies_by_step_and_group_and_preserves_pool(backend, device):
    images = Images(torch.randn(1, 8, 8, 3, device=device).repeat(2, 1, 1, 1))
    before = images.pool.clone()
    first, repeated, next_step = (
        augment(images, make_draw(device, step=step, domains=range(2)), ALL_TRANSFORMS, True, torch.float32)
        for step in (0, 0, 1)
    )
    assert torch.equal(first, repeated) and torch.equal(images.pool, before)
    assert not torch.allclose(first, next_step) and not torch.allclose(first[0], first[1])


def test_standardisation_is_stable_for_constant_and_large_mean_images(backend, device):
    pool = torch.randn(2, 6, 6, 3, device=device)
    pool[0], pool[1] = 0.7, pool[1] + 1000
    actual = augment(Images(pool), make_draw(device), Strength(), True, torch.float32)
    torch.testing.assert_close(actual.double(), standardise_images(load(Images(pool)).double()), rtol=0, atol=2e-3)


def test_augment_launches_one_kernel(triton_backend, device):
    images, draw = create_images(device), make_draw(device)
    with record_launches() as launches:
        augment(images, draw, ALL_TRANSFORMS, True, torch.bfloat16)
    assert len(launches) == 1
