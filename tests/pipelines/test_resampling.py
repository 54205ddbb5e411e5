"""Class-weighted resampling of source batches."""

import contextlib

import pytest
import torch

from fastda.kernels.images import load
from fastda.pipelines.loaders.data_loader import MAX_POOL_BATCHES, create_data_loader
from fastda.pipelines.loaders.resampling import resample_batch
from fastda.pipelines.preprocess import Preprocess
from tests.pipelines.test_data_loader import create_indexed_dataset, decode_indices, load_batches

SOURCE, TARGET, BATCH_SIZE = create_indexed_dataset(30), create_indexed_dataset(20, 100), 32


def load_resampled_batches(weights, device, loader, steps, start=0, source=SOURCE, **options):
    """Return the sample indices [steps, 2B] and the labels [steps, B]."""
    options |= {"batch_size": BATCH_SIZE, "device": device, "loader": loader, "seed": 0, "start": start}
    images, labels = [], []
    with contextlib.closing(
        create_data_loader(source, TARGET, Preprocess(8), keep_resampling_pool=True, **options)
    ) as data_loader:
        for step in range(start, start + steps):
            data_loader.advance()
            state = torch.tensor([0, step, 0], device=device)
            batch = resample_batch(
                data_loader.draw(state), data_loader.resampling_pool, torch.tensor(weights, device=device), state
            )
            images.append(load(batch.images).clone())
            labels.append(batch.labels)
    return decode_indices(torch.stack(images)).cpu(), torch.stack(labels).cpu()


@pytest.mark.parametrize("loader", ["resident", "torch"])
@pytest.mark.slow
def test_class_frequencies_follow_weights(loader, device):
    indices, labels = load_resampled_batches([0.0, 2.1, 0.9], device, loader, 50)
    assert (labels.flatten().bincount() / labels.numel()).tolist() == pytest.approx([0, 0.7, 0.3], abs=0.03)
    assert torch.equal(indices[:, :BATCH_SIZE] % 3, labels) and indices[:, BATCH_SIZE:].min() >= 100
    sample_counts = indices[:, :BATCH_SIZE].flatten().bincount()[1::3]
    assert len(sample_counts) == 10 and sample_counts.max() < 2 * sample_counts.min()


@pytest.mark.parametrize("loader", ["resident", "torch"])
def test_unit_weights_leave_batch_unchanged(loader, device):
    images, labels = load_batches(SOURCE, TARGET, Preprocess(8), device, "resident", batch_size=BATCH_SIZE)
    torch.testing.assert_close(load_resampled_batches([1.0] * 3, device, loader, 3), (decode_indices(images), labels))


@pytest.mark.slow
def test_resumed_loader_restores_resampling_pool(device, streamed):
    start = MAX_POOL_BATCHES + 3
    uninterrupted = load_resampled_batches([0.3, 2.1, 0.6], device, streamed, start + 2)
    resumed = load_resampled_batches([0.3, 2.1, 0.6], device, streamed, 2, start)
    torch.testing.assert_close(resumed, [part[start:] for part in uninterrupted])


def test_batch_is_unchanged_if_shard_lacks_upweighted_class(device):
    indices, labels = load_resampled_batches([0.0, 0.0, 3.0], device, "resident", 2, rank=0, world_size=3)
    assert not labels.any() and not (indices[:, :BATCH_SIZE] % 3).any()


@pytest.mark.slow
def test_triton_resampling_matches_reference(device, triton_backend, monkeypatch):
    fused = load_resampled_batches([0.3, 2.1, 0.6], device, "resident", 1)
    monkeypatch.setenv("FASTDA_KERNELS", "torch")
    torch.testing.assert_close(fused, load_resampled_batches([0.3, 2.1, 0.6], device, "resident", 1))
