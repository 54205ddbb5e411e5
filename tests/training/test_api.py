"""`fastda.train` and `fastda.refine`."""

import copy
import os
import shutil

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import fastda
from fastda.errors import UserError
from fastda.pipelines.loaders import data_loader
from fastda.storage.checkpoint import read_checkpoint
from fastda.storage.run_directory import read_metrics
from fastda.training.evaluation import Evaluator
from fastda.training.preparation import open_datasets
from fastda.training.request import create_training_request
from tests.cli.test_commands import cli, flags  # noqa: F401  # fixtures
from tests.support.fixtures import create_color_images
from tests.support.runs import find_differing_tensors


class FeatureExtractor(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 4, 3, stride=2), nn.BatchNorm2d(4), nn.ReLU(), nn.Dropout(0.1))

    def forward(self, x):
        return self.body(x).view(len(x), -1)


def create_dataset(seed, labelled=True):
    images, labels = create_color_images(30, seed)
    x = torch.from_numpy(images).permute(0, 3, 1, 2) / 255
    return TensorDataset(x, torch.from_numpy(labels)) if labelled else TensorDataset(x)


@pytest.mark.slow
def test_train_load_and_resume_accept_user_modules_and_datasets(tmp_path):
    modules, records = (FeatureExtractor(), nn.Linear(36, 3)), []
    originals, random_state = copy.deepcopy(modules), torch.get_rng_state()
    objects = {
        "model": modules,
        "source": create_dataset(0),
        "target": create_dataset(1, labelled=False),
        "target_test": create_dataset(2),
    }
    options = {"batch_size": 8, "lr": 0.02, "log_every": 10, "amp": True, "quiet": True, "device": "cpu"}
    options["baseline"] = False  # the source-only model depends on `steps`
    run = fastda.train("coda_bn", steps=30, out=tmp_path / "a", callback=records.append, **objects, **options)
    assert run.summary["target_accuracy"] > 90 and records == read_metrics(run.path) and len(records) == 3
    assert torch.equal(random_state, torch.get_rng_state())
    for expected, actual in zip(originals, modules, strict=True):
        torch.testing.assert_close(expected.state_dict(), actual.state_dict(), rtol=0, atol=0)

    model = fastda.load(run, model=modules)
    x, labels = objects["target_test"].tensors
    assert isinstance(model, nn.Module) and model.features(x, batch_size=7).shape == (30, 36)
    assert model.predict(objects["target_test"]) == [str(k) for k in model(x).argmax(1).tolist()]
    assert 100 * (model.probabilities(x).argmax(1) == labels).sum().item() / 30 == run.summary["target_accuracy"]
    with pytest.raises(UserError, match="pass it again"):
        fastda.load(run)
    with pytest.raises(UserError, match="a Dataset of normalised float images"):
        model.predict(create_color_images(4, 0)[0])

    partial = fastda.train("coda_bn", steps=12, out=tmp_path / "b", **objects, **options)
    with pytest.raises(UserError, match="pass it again"):
        fastda.train(resume=partial, steps=30, model=modules)
    fastda.train(resume=partial, steps=30, quiet=True, **objects)
    assert find_differing_tensors(run.path, partial.path) == []  # including the RNG stream of nn.Dropout


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (nn.Linear(3, 3), "pair of modules"),
        ((nn.Flatten(), nn.Linear(192, 7)), "for 3 classes"),
        ((nn.Flatten(), nn.Linear(5, 3)), "does not accept images"),
    ],
)
def test_train_rejects_incompatible_model(model, message, train_run, tmp_path):
    with pytest.raises(UserError, match=message):
        train_run(model=model, width=None)
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
@pytest.mark.parametrize(("method", "select"), [("coda_bn", "last"), ("dada", "nuclear_norm")])
def test_target_labels_do_not_affect_weights(method, select, train_run, tmp_path):
    (source, labels), (target, target_labels) = create_color_images(30, 0), create_color_images(24, 1)
    np.savez(tmp_path / "source.npz", images=source, labels=labels)
    variants = {"true": {"labels": target_labels}, "shuffled": {"labels": np.roll(target_labels, 1)}, "none": {}}
    for name, arrays in variants.items():
        np.savez(tmp_path / f"{name}.npz", images=target, **arrays)
        data = {"source": tmp_path / "source.npz", "target": tmp_path / f"{name}.npz"}
        fastda.refine(
            train_run(name, method, select=select, eval_every=2, **data), out=tmp_path / f"{name}2", quiet=True
        )
    for suffix in ("", "2"):
        for other in ("shuffled", "none"):
            assert find_differing_tensors(tmp_path / f"true{suffix}", tmp_path / f"{other}{suffix}") == []


@pytest.mark.slow
def test_selected_step_is_reported_and_loaded(train_run, monkeypatch):
    scores = iter([0.1, 0.9, 0.5])
    with monkeypatch.context() as patch:
        patch.setattr("fastda.training.evaluation.Evaluator.compute_selection_score", lambda *_: next(scores))
        run = train_run(select="information", eval_every=2, lr=0.05, baseline=False)
    assert (run.summary["selected_by"], run.summary["selected_step"]) == ("information", 4)
    early = train_run("early", steps=4, lr=0.05, baseline=False)
    assert run.summary["information"] == early.summary["information"]
    torch.testing.assert_close(fastda.load(run).state_dict(), fastda.load(early).state_dict(), rtol=0, atol=0)


def test_refine_restores_weights_and_ema_of_each_hypothesis(train_run, tmp_path):
    run = train_run(lr=0.05)
    expected = read_checkpoint(run.path)["training"]
    actual = read_checkpoint(fastda.refine(run, steps=1, lr=1e-20, out=tmp_path / "new", quiet=True).path)["training"]
    for name, ema_name in (("1.features.1.weight", "0.features.1.weight"), ("1.features.2.bias", "1.features.2.bias")):
        torch.testing.assert_close(
            actual["weights"][f"network.members.{name}"], expected["weights"][f"network.members.{name}"]
        )
        assert torch.equal(actual["weights"][f"teachers.{name}"], expected["average"][f"network.members.{ema_name}"])


@pytest.mark.slow
def test_train_exceeds_chance_on_usps_to_mnist(real_data, tmp_path):
    sizes = {"width": 16, "image_size": 16, "batch_size": 16, "steps": 150, "lr": 3e-3, "eval_every": 150}
    run = fastda.train("coda_bn", source="usps", target="mnist", data_root=real_data, out=tmp_path, quiet=True, **sizes)
    assert run.summary["images_scored"] == 10_000 and run.summary["target_accuracy"] > 30


@pytest.mark.slow
def test_refine_starts_from_selected_step(train_run, monkeypatch, tmp_path):
    scores = iter([1.0, 0.0, 0.0])
    monkeypatch.setattr(Evaluator, "compute_selection_score", lambda *_: next(scores, None))
    run = train_run(select="information", eval_every=2, lr=0.1)
    refined = fastda.refine(run, steps=1, lr=1e-12, out=tmp_path / "refined", quiet=True)
    assert run.summary["selected_step"] == 2
    torch.testing.assert_close(*(dict(fastda.load(value).named_parameters()) for value in (refined, run)))


@pytest.mark.parametrize("oversized", [{"batch_size": 4096}, {"hypotheses": 64, "batch_size": 64}])
def test_train_rejects_step_that_exceeds_host_memory(oversized, train_run, monkeypatch, tmp_path):
    monkeypatch.setattr("fastda.memory.get_host_memory", lambda: 10**9)
    with pytest.raises(UserError, match="a step would take about"):
        train_run(width=16, image_size=32, **oversized)
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_train_and_resume_accept_non_utf8_directory_name(cli, flags, image_directories):  # noqa: F811
    latin1_directory = shutil.copytree(image_directories["source"], os.fsdecode(b"Entw\xfcrfe"))
    assert cli("train", *flags, f"--set=source={latin1_directory}", "--out", "run")[0] == 0
    assert cli("train", "--resume", "run", "--steps", 7)[0] == 0


def test_loader_selection_falls_back_to_torch_if_dali_cannot_run(image_directories, caplog):
    pytest.importorskip("nvidia.dali")
    if torch.cuda.is_available():
        pytest.skip("DALI can run on this machine")
    task = open_datasets(create_training_request(image_directories | {"model": "small"}, None, None))
    selection = data_loader._select_loader("auto", task[:2], data_loader.Preprocess(224), torch.device("cuda", 0))
    assert selection == ("torch", "DALI cannot run here")
