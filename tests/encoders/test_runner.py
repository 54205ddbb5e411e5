import threading

import pytest
import torch

from fastda.encoders import blocks, get_runner, linears, open_encoder, runner, transformer
from fastda.encoders.runner import Runner
from tests.support.clip import write_tiny_clip

CPU = torch.device("cpu")
PRECISIONS = [("fp32", 1e-5), ("bf16", 0.03)]


def compute_max_distance(a, b):
    return float((a.cpu() - b).norm(dim=1).max())


@pytest.mark.parametrize(("precision", "tolerance"), PRECISIONS)
@pytest.mark.parametrize("name", ["test_vit", "test_vit2", "test_vit3", "test_resnet+test_convnext"])
def test_optimised_encoder_matches_reference(create_encoder, pixels, name, precision, tolerance, caplog):
    encoder = create_encoder(name)
    expected = encoder(pixels)
    run = Runner(encoder, CPU, precision)
    assert compute_max_distance(run(pixels), expected) < tolerance < compute_max_distance(expected.roll(1, 0), expected)
    assert not caplog.records
    if "vit" in name:
        assert transformer.is_standard_vit(encoder.members[0].network)
    assert torch.equal(encoder(pixels), expected)


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "tolerance"), PRECISIONS)
def test_optimised_open_clip_encoder_matches_reference(tmp_path, pixels, precision, tolerance, caplog):
    encoder = open_encoder(write_tiny_clip(tmp_path / "clip"), pixels.shape[2:])
    expected = encoder(pixels)
    distance = compute_max_distance(Runner(encoder, CPU, precision)(pixels), expected)
    assert distance < tolerance < compute_max_distance(expected.roll(1, 0), expected)
    assert not caplog.records and torch.equal(encoder(pixels), expected)


@pytest.mark.parametrize("name", ["test_vit", "test_resnet"])
@pytest.mark.slow
def test_features_are_independent_of_batch_composition(create_encoder, pixels, name, device):
    run = get_runner(create_encoder(name), device)
    mixed_batch = torch.cat([9 * torch.randn(run.micro_batch_size - 2, *pixels.shape[1:]), pixels])
    assert torch.equal(run(mixed_batch)[-len(pixels) :], run(pixels))
    assert torch.equal(run(pixels[3:4]), run(pixels)[3:4])
    assert run(pixels[:0]).shape == (0, run.size)


def test_threading_preserves_features_and_thread_count(create_encoder, pixels):
    run, before, thread_counts = get_runner(create_encoder(), CPU), torch.get_num_threads(), []
    batches = [torch.randn(count, *pixels.shape[1:]) for count in (2 * run.micro_batch_size + 1, 3)]
    try:
        torch.set_num_threads(1)
        expected = [run(batch) for batch in batches]
        torch.set_num_threads(2)
        assert all(torch.equal(a, b) for a, b in zip(run.each(batches), expected, strict=True))
        thread = threading.Thread(target=lambda: thread_counts.append(torch.get_num_threads()))
        thread.start()
        thread.join()
        assert thread_counts == [torch.get_num_threads()] == [2]
    finally:
        torch.set_num_threads(before)


def test_non_standard_blocks_are_detected(create_encoder):
    network = create_encoder().members[0].network
    assert transformer.is_standard_vit(network)
    network.blocks[1].attn.q_norm = torch.nn.LayerNorm(network.blocks[1].attn.head_dim)
    assert not transformer.is_standard_vit(network)


def test_bf16_runs_without_onednn_operators(create_encoder, pixels, monkeypatch, caplog):
    monkeypatch.setattr(linears.private, "onednn_pack", None)
    encoder = create_encoder()
    assert 0 < compute_max_distance(Runner(encoder, CPU, "bf16")(pixels), encoder(pixels)) < 0.03
    assert not caplog.records


@pytest.mark.parametrize(
    ("fault", "message"), [(lambda q, k, v: 9 * q, "its features differ by"), (lambda q, k, v: q @ q, "it fails")]
)
def test_incorrect_optimisation_falls_back_to_reference(create_encoder, pixels, monkeypatch, caplog, fault, message):
    monkeypatch.setattr(blocks, "_compute_attention", fault)
    encoder = create_encoder()
    assert compute_max_distance(get_runner(encoder, CPU)(pixels), encoder(pixels)) < 1e-5
    assert message in caplog.text


def test_fp16_overflow_is_recomputed_in_fp32(create_encoder, pixels, device):
    member = create_encoder("test_resnet").members[0].to(device)
    pixels[1] *= 1e6
    pixels = pixels.to(device)
    assert (
        compute_max_distance(runner._optimize_member(member, device, "fp16", len(pixels))(pixels), member(pixels).cpu())
        < 0.01
    )


def test_get_runner_is_cached_and_returns_fp32_on_device(create_encoder, pixels, device, caplog):
    encoder = create_encoder("test_vit+test_resnet")
    features = get_runner(encoder, device)(pixels)
    assert (features.device.type, features.dtype) == (device.type, torch.float32)
    assert compute_max_distance(features, encoder(pixels)) < 0.05
    assert get_runner(encoder, device) is get_runner(encoder, device)
    assert not caplog.records
