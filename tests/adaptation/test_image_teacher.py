"""The teacher of networks on pixels: its features, its labels in a batch, and runs without the source."""

import contextlib
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import TensorDataset

import fastda
from fastda.adaptation.distillation import select_top_labels
from fastda.adaptation.image_features import (
    GRADIENT_COLUMNS,
    MAX_NETWORK_COLUMNS,
    ImageFeatures,
    compute_gradient_histograms,
)
from fastda.kernels.images import load
from fastda.models.classifier import Classifier
from fastda.pipelines.loaders.data_loader import create_data_loader
from fastda.pipelines.loaders.pseudo_labels import PseudoLabelMixer
from fastda.pipelines.preprocess import Preprocess
from fastda.storage.checkpoint import CHECKPOINT_FILE, read_checkpoint
from fastda.training import image_teaching
from tests.pipelines.test_data_loader import create_indexed_dataset, decode_indices
from tests.support.patterns import UNIFORM_PRIOR, create_pattern_dataset, create_pattern_model
from tests.support.runs import find_differing_tensors


@given(st.integers(1, 5), st.integers(1, 40), st.integers(2, 40), st.sampled_from([-2.0, -1.0, 0.5]))
def test_gradient_histograms_ignore_polarity_contrast_and_brightness(channel_count, height, width, gain):
    images = torch.randn(2, channel_count, height, width, dtype=torch.float64)
    histograms = compute_gradient_histograms(images)
    assert histograms.shape == (2, GRADIENT_COLUMNS) and histograms.norm(dim=1).tolist() == pytest.approx([1, 1])
    torch.testing.assert_close(compute_gradient_histograms(gain * images + 0.3), histograms, rtol=0, atol=1e-5)


def test_gradient_histograms_peak_at_the_orientation_of_the_gradient():
    ramp = torch.arange(8.0).expand(8, 8)
    histograms = compute_gradient_histograms(torch.stack([ramp, ramp.T, 0 * ramp])[:, None]).view(3, 8, -1).sum(2)
    assert histograms[:2].argmax(1).tolist() == [0, 4] and not histograms[2].any()


@pytest.mark.parametrize(("channel_count", "expected"), [(2, 32), (200, 800), (3000, MAX_NETWORK_COLUMNS)])
def test_network_features_are_pooled_to_a_bounded_size(channel_count, expected):
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channel_count, 3)]
    network, images = Classifier([nn.Conv2d(3, channel_count, 1)], head), torch.randn(2, 3, 6, 6)
    rows = ImageFeatures(network)(images)
    assert rows.shape == (2, expected + GRADIENT_COLUMNS + 3)
    torch.testing.assert_close(rows[:, -3:], network(images))


@given(st.lists(st.integers(0, 3), min_size=1, max_size=16))
def test_top_label_and_margin_match_label_counts(labels):
    (label,), (margin,) = select_top_labels(torch.tensor([labels], dtype=torch.int16))
    first, second, *_ = [*sorted(Counter(labels).values(), reverse=True), 0]
    assert labels.count(int(label)) == first and float(margin) == pytest.approx((first - second) / len(labels))


@pytest.mark.parametrize("loader", ["resident", "torch"])
def test_mixed_rows_are_target_images_with_their_labels_until_their_margin_expires(loader, device):
    domains = create_indexed_dataset(30), create_indexed_dataset(20, 100)
    options = {"batch_size": 600, "device": device, "loader": loader, "seed": 0, "keep_resampling_pool": True}
    indices, state = torch.arange(20, device=device), torch.zeros(3, dtype=torch.int64, device=device)
    with contextlib.closing(create_data_loader(*domains, Preprocess(8), **options)) as data_loader:
        data_loader.advance()
        batch = data_loader.draw(state)
        for weight, progress, expected_fraction in ((1, 0.0, 0.5), (3, 0.5, 0.375), (1, 1.0, 0), (0, 0.0, 0)):
            mixer = PseudoLabelMixer(indices + 100, (indices + 1) / 20, weight, data_loader.sizes[0])
            mixed = mixer.mix_batch(batch, state, torch.tensor(progress, device=device))
            before, after = (decode_indices(load(x.images)[None])[0] for x in (batch, mixed))
            is_target = after[:600] >= 100
            assert float(is_target.float().mean()) == pytest.approx(expected_fraction, abs=0.05)
            assert mixed.labels.equal(after[:600].long().where(is_target, batch.labels))
            assert after[600:].equal(before[600:]) and (after[:600][is_target] >= 100 + 20 * progress).all()


@pytest.mark.slow
def test_refinement_adapts_to_new_target_without_the_source(tmp_path, monkeypatch):
    source, options = create_pattern_dataset(UNIFORM_PRIOR, 1), {"model": create_pattern_model, "quiet": True}
    sizes = {"image_size": 4, "batch_size": 32, "steps": 100, "lr": 0.01, "device": "cpu"}
    parent = fastda.train("source_only", source=source, target=source, out=tmp_path / "parent", **options, **sizes)
    monkeypatch.setattr(image_teaching, "BLOCK_ROWS", 400)  # the other target rows are computed on access
    target = create_pattern_dataset(UNIFORM_PRIOR, 2, contrast=0.4)
    summary = fastda.refine(parent, target=target, out=tmp_path / "refined", **options).summary
    assert summary["target_accuracy"] > summary["baseline_accuracy"] + 20
    assert {report["encoder"] for report in summary["teacher"]} == {"network", "gradients", None}
    assert not fastda.refine(tmp_path / "refined", target=target, steps=1, out=tmp_path / "b", **options).summary[
        "teacher"
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "baseline", "expected"), [("adabn", True, -1), ("mcd", True, -1), ("adabn", False, 1)]
)
def test_labelled_rows_give_running_statistics_if_teacher_finds_dominant_class(method, baseline, expected, train_run):
    """All target images are equal, so a teacher gives them one class."""

    def create_modules():
        return nn.Sequential(nn.Flatten(), nn.BatchNorm1d(192)), nn.Linear(192, 2)

    black, white = (TensorDataset(torch.full((8, 8, 8, 3), x).byte(), torch.arange(8) % 2) for x in (0, 255))
    settings = {"model": create_modules, "width": None, "lambda_b": 0, "baseline": baseline, "fall_back": False}
    weights = read_checkpoint(train_run(method=method, source=black, target=white, **settings).path)["predictor"]
    (mean,) = (tensor for name, tensor in weights["weights"].items() if name.endswith("running_mean"))
    assert mean.tolist() == pytest.approx([expected] * 192, abs=0.01)


@pytest.mark.slow
def test_lambda_b_changes_trained_weights(train_run):
    assert find_differing_tensors(train_run("a", "adabn").path, train_run("b", "adabn", lambda_b=0).path)


@pytest.mark.slow
def test_format_2_run_with_distillation_resumes_with_a_teacher(train_run):
    checkpoint = read_checkpoint(path := train_run(lambda_b=0.5).path)
    artifacts = {key: {} for key in ("source_summary", "known_classes", "guess")}
    artifacts["baseline"] = checkpoint["groundwork"]["baseline"]
    checkpoint["training"]["weights"] |= {f"holding.baseline.{key}": x for key, x in artifacts["baseline"].items()}
    checkpoint["training"]["weights"]["holding.believed"] = torch.ones(())
    torch.save(checkpoint | {"format": 2, "groundwork": artifacts}, path / CHECKPOINT_FILE)
    summary = fastda.train(resume=path, steps=8, quiet=True).summary
    assert summary["steps"] == 8 and np.isclose(sum(report["weight"] for report in summary["teacher"]), 100)
