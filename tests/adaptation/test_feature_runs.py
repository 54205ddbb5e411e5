"""Adaptation on feature vectors: the teacher, labelled target samples and additional sources."""

import numpy as np
import pytest
import torch

import fastda
from fastda.errors import UserError
from tests.support.clusters import CLASS_COUNT, CLASS_MEANS, FEATURE_SIZE, create_clusters
from tests.support.fixtures import create_color_images
from tests.support.runs import find_differing_tensors


@pytest.mark.slow
@pytest.mark.parametrize("gap", [1, 3])
@pytest.mark.parametrize(
    "counts", [[60] * 8, [0, 100] * 4, [20, 330, *[20] * 6]], ids=["uniform", "missing classes", "imbalanced"]
)
def test_adaptation_removes_most_baseline_errors_for_each_class_prior(counts, gap, train_on_clusters):
    """At gap=1, every other class mean is about equidistant from its own source mean and that of class 0."""
    summary = train_on_clusters(create_clusters(counts, 2, gap=gap), steps=150).summary
    error, baseline_error = 100 - summary["target_accuracy"], 100 - summary["baseline_accuracy"]
    assert error < min(baseline_error / 4, 3)
    assert summary["changed_share"] >= baseline_error - error - 0.01 and summary["changes"][0][0] == "0"
    assert bool(summary["signs_of_failure"]) == (summary["changed_share"] > 50)
    prior = np.array([summary["class_shares"][str(k)] for k in range(CLASS_COUNT)])
    assert abs(prior - 100 * np.array(counts) / sum(counts)).sum() / 2 < 10


@pytest.mark.slow
def test_mcc_preserves_accuracy_with_missing_target_classes(train_on_clusters):
    summary = train_on_clusters(create_clusters([0, 100] * 4, 2), "mcc", steps=150).summary
    assert summary["target_accuracy"] >= max(summary["baseline_accuracy"], 99)


def test_baseline_equals_source_only_run_and_weights_ignore_target_labels(train_on_clusters):
    target = create_clusters([30] * CLASS_COUNT, 2, gap=0.8)
    adapted, source_only = (
        train_on_clusters(target, steps=6),
        train_on_clusters(target, "source_only", "source_only", steps=6),
    )
    assert (
        adapted.summary["baseline_accuracy"]
        == source_only.summary["target_accuracy"]
        == source_only.summary["baseline_accuracy"]
    )
    torch.testing.assert_close(fastda.load(adapted, baseline=True).state_dict(), fastda.load(source_only).state_dict())
    assert (
        find_differing_tensors(adapted, train_on_clusters({"features": target["features"]}, out="unlabelled", steps=6))
        == []
    )


def test_resume_is_bitwise_exact_with_soft_targets(train_on_clusters):
    target = create_clusters([30] * CLASS_COUNT, 2, gap=0.8)

    def interrupt_at_step_4(record):
        if record["step"] == 4:
            raise ZeroDivisionError

    uninterrupted = train_on_clusters(target, steps=6)
    with pytest.raises(ZeroDivisionError):
        train_on_clusters(
            target, out="interrupted", steps=6, log_every=1, checkpoint_every=3, callback=interrupt_at_step_4
        )
    assert (
        find_differing_tensors(
            uninterrupted, fastda.train(resume=uninterrupted.path.with_name("interrupted"), quiet=True)
        )
        == []
    )


@pytest.mark.slow
def test_refine_on_new_target_does_not_read_source(train_on_clusters, save_arrays, tmp_path):
    parent = train_on_clusters(create_clusters([10] * CLASS_COUNT, 2), "source_only")
    (tmp_path / "source.npz").unlink()
    new_target = save_arrays("new", create_clusters([60] * CLASS_COUNT, 3, gap=0.8))
    refined = fastda.refine(parent, target=new_target, steps=40, out=tmp_path / "refined", quiet=True)
    assert refined.summary["baseline_accuracy"] == fastda.evaluate(fastda.load(parent), new_target)["accuracy"]
    assert refined.summary["target_accuracy"] > refined.summary["baseline_accuracy"] + 8
    assert fastda.train(resume=refined, steps=41, quiet=True).summary["steps"] == 41


def test_labelled_target_samples_train_and_are_excluded_from_evaluation(train_on_clusters, save_arrays):
    target = create_clusters([30] * CLASS_COUNT, 2)
    # Swap classes 0 and 1, which is undetectable without target labels.
    target["labels"] = np.where(target["labels"] < 2, 1 - target["labels"], target["labels"])
    labelled = save_arrays("few", {name: array[::5] for name, array in target.items()})
    result = train_on_clusters(target, "source_only", labelled_target=labelled, steps=80)
    summary = result.summary
    assert fastda.evaluate(fastda.load(result))["images"] == 192
    assert (summary["labelled_target"], summary["images_scored"]) == (48, 192)
    assert summary["target_accuracy"] > 80


@pytest.mark.slow
def test_additional_source_adds_samples_and_classes(train_on_clusters, save_arrays):
    sources = [
        save_arrays("first", create_clusters([40] * 6, 1)),
        save_arrays("second", create_clusters([0, 0, 0, 0, 40, 40, 40, 40], 3)),
    ]
    result = train_on_clusters(create_clusters([20] * CLASS_COUNT, 2), source=sources)
    assert len(fastda.load(result).classes) == CLASS_COUNT and result.summary["target_accuracy"] > 95
    assert (
        find_differing_tensors(
            result, fastda.train(config=result.path / "config.toml", out=result.path.with_name("b"), quiet=True)
        )
        == []
    )
    save_arrays("second", create_clusters([0, 0, 0, 0, 40, 40, 40, 40], 4))
    with pytest.raises(UserError, match="the source 2's examples"):
        fastda.train(resume=result, steps=41)


@pytest.mark.slow
@pytest.mark.parametrize("augment", [False, True])
def test_additional_source_and_labelled_target_change_pixel_model_weights(
    augment, train_run, image_directories, save_arrays
):
    pixels, labels = create_color_images(9, 5, size=12)
    additional = save_arrays("more", {"images": pixels, "labels": np.array(["blue", "green", "red"])[labels]})
    sources = [image_directories["source"], additional]
    two_sources = train_run("both", source=sources, augment=augment, steps=2)
    labelled = train_run("few", source=sources, augment=augment, steps=2, labelled_target=additional)
    assert find_differing_tensors(two_sources, train_run("one", augment=augment, steps=2)) and find_differing_tensors(
        two_sources, labelled
    )
    torch.testing.assert_close(*(fastda.load(result, baseline=True).state_dict() for result in (two_sources, labelled)))


@pytest.mark.slow
def test_adaptation_preserves_accuracy_on_nonlinear_classes(train_on_clusters, save_arrays):
    def create_rings(seed):
        rng, labels = np.random.default_rng(seed), np.arange(400) % 2
        angle, radius = rng.uniform(0, 2 * np.pi, 400), 1 + 2 * labels + rng.normal(0, 0.2, 400)
        return {"features": np.stack([np.cos(angle), np.sin(angle)], 1) * radius[:, None], "labels": labels}

    summary = train_on_clusters(
        create_rings(1), source=save_arrays("rings", create_rings(0)), steps=100, width=64
    ).summary
    assert summary["target_accuracy"] >= summary["baseline_accuracy"] - 1 > 90


@pytest.mark.slow
def test_adaptation_preserves_accuracy_with_low_edge_homophily(train_on_clusters):
    """The nearest neighbours of a target vector have the same background, independent of their class."""
    target, rng = create_clusters([60] * CLASS_COUNT, 2), np.random.default_rng(3)
    backgrounds = rng.normal(size=(20, FEATURE_SIZE)) * 3
    backgrounds -= backgrounds @ np.linalg.pinv(CLASS_MEANS) @ CLASS_MEANS  # orthogonal to all class means
    target["features"] += backgrounds[rng.integers(20, size=60 * CLASS_COUNT)].astype("f4")
    summary = train_on_clusters(target, steps=None, width=None).summary  # a smaller run underfits the soft targets
    assert summary["target_accuracy"] > summary["baseline_accuracy"] - 3 > 50
