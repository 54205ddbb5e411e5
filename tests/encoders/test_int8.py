import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from fastda.encoders import DINOV2_ENCODER, linears, load_encoder, member, open_encoder, runner, serialise_encoder
from fastda.encoders.blocks import Rotation
from fastda.encoders.linears import Affine, Int8Linear
from tests.support.clip import VISION_CONFIG, write_tiny_clip

CPU = torch.device("cpu")
pytestmark = pytest.mark.skipif(not linears.supports_int8(), reason="this CPU has no int8 kernel")


@settings(max_examples=15)
@given(st.integers(1, 9), st.integers(1, 40), st.integers(1, 40), st.sampled_from([1e-6, 1.0, 1e6]))
def test_int8_linear_is_within_rounding_error(row_count, pair_count, output_size, scale):
    x, weight = scale * torch.randn(row_count, 2 * pair_count), torch.randn(output_size, 2 * pair_count)
    x[0], weight[0] = scale, 1.0  # the largest sums of adjacent products, which must not saturate
    affine = Affine(weight, scale * torch.randn(output_size))
    input_error, weight_error = x.abs().amax(1, keepdim=True) / 254, weight.abs().amax(1) / 127
    bound = input_error * weight.abs().sum(1) + (x.abs() + input_error).sum(1, keepdim=True) * weight_error
    assert ((Int8Linear(affine)(x) - F.linear(x, *affine)).abs() <= 1.01 * bound).all()


def test_int8_linear_keeps_zero_and_non_finite_rows_apart():
    x, affine = torch.randn(3, 8), Affine(torch.randn(4, 8), torch.randn(4))
    x[0], x[1, 2] = 0, torch.nan
    output = Int8Linear(affine)(x)
    assert output[0].equal(affine.bias) and output[1].isnan().all() and output[2].isfinite().all()


@pytest.mark.parametrize("width", [6, 24, 96, 384])
def test_rotation_is_its_own_inverse_and_commutes_with_layer_norm(width):
    rotate, x = Rotation(width), torch.randn(5, width)
    torch.testing.assert_close(rotate(rotate(x)), x)
    torch.testing.assert_close(F.layer_norm(rotate(x), [width]), rotate(F.layer_norm(x, [width])))


def test_rotation_spreads_an_outlier_over_its_group():
    assert Rotation(384)(torch.eye(384)).abs().max() == 1 / 8


@pytest.mark.parametrize("name", ["test_vit", "test_vit3", pytest.param("clip", marks=pytest.mark.slow)])
def test_int8_features_are_near_reference_and_independent_of_batch(name, create_encoder, pixels, tmp_path, caplog):
    if name == "clip":
        encoder = open_encoder(write_tiny_clip(tmp_path, vision_cfg=VISION_CONFIG | {"layers": 3}), pixels.shape[2:])
    else:
        encoder = create_encoder(name)
    encoder.definitions[0]["first_int8_block"] = int(name == "clip")
    run = runner.Runner(encoder, CPU, "int8")
    features, expected = run(pixels), encoder(pixels)
    assert 1e-4 < (features - expected).norm(dim=1).max() < 0.03 < (expected.roll(1, 0) - expected).norm(dim=1).max()
    assert run(pixels[3:4]).equal(features[3:4]) and not caplog.records
    assert run(torch.cat([9 * torch.randn_like(pixels), pixels]))[len(pixels) :].equal(features)


def test_stored_definition_decides_whether_int8_is_used(create_encoder, monkeypatch, pixels, tmp_path):
    assert member.resolve_definition(DINOV2_ENCODER) == {"first_int8_block": 0}
    encoders = {"fp32": create_encoder()}
    monkeypatch.setitem(member.FIRST_INT8_BLOCKS, "test_vit", 0)
    encoders["int8"] = create_encoder()
    for precision, encoder in encoders.items():
        (path := tmp_path / precision).write_bytes(serialise_encoder(encoder))
        restored = load_encoder("test_vit", pixels.shape[2:], path)
        assert runner.resolve_precision(restored.members[0], "int8") == precision
        assert restored.digest == encoders["fp32"].digest
