"""Runs on tables: training, and every command that reads the stored schema."""

import json
import subprocess
import sys
from unittest import mock

import pandas as pd
import pytest
import torch
from click.testing import CliRunner

import fastda
from fastda.analysis import report
from fastda.analysis.disagreements import find_disagreements
from fastda.cli import cli
from fastda.export import ExportedClassifier, build_metadata
from fastda.storage.checkpoint import read_checkpoint
from fastda.sweep import driver
from tests.support.fixtures import create_color_images
from tests.support.tables import FAST_SETTINGS, create_frame

pytestmark = pytest.mark.slow
SOURCE, TARGET = create_frame(), create_frame(1, offset=0.5)


@pytest.fixture
def run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tables")
    SOURCE.rename(columns={"label": "diagnosis"}).to_csv(directory / "source.csv", sep=";", decimal=",", index=False)
    TARGET.rename(columns={"label": "diagnosis"}).iloc[:, ::-1].to_parquet(directory / "target.parquet")
    data = {"source": f"{directory}/source.csv::label=diagnosis", "target": directory / "target.parquet"}
    return fastda.train(**data, out=directory / "run", quiet=True, **FAST_SETTINGS)


def test_stored_model_prepares_new_files(run, tmp_path):
    assert fastda.evaluate(model := fastda.load(run))["accuracy"] == run.summary["target_accuracy"] > 90
    (new := create_frame(2)).drop(columns=["label", "patient_id"]).iloc[:, ::-1].to_csv(tmp_path / "new.csv")
    arguments = ["predict", run.path, tmp_path / "new.csv", "--out", tmp_path / "out.csv"]
    assert CliRunner().invoke(cli, list(map(str, arguments)), catch_exceptions=False).exit_code == 0
    assert list(pd.read_csv(tmp_path / "out.csv")["label"]) == model.predict(new)
    assert fastda.evaluate(model, new)["accuracy"] > 90


def test_target_labels_do_not_change_the_weights(run, tmp_path):
    for name, target in (("flipped", TARGET.assign(label=TARGET["label"].values[::-1])), ("none", TARGET.iloc[:, :-1])):
        result = fastda.train(source=SOURCE, target=target, out=tmp_path / name, quiet=True, **FAST_SETTINGS)
        actual, expected = (read_checkpoint(item.path)["predictor"]["weights"] for item in (result, run))
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_refine_resume_and_report_use_the_stored_schema(run, tmp_path):
    TARGET["label"].iloc[::6].rename_axis("path").to_csv(tmp_path / "labels.csv")
    refined = fastda.refine(run, labels=tmp_path / "labels.csv", steps=2, out=tmp_path / "refined", quiet=True)
    assert refined.summary["images_scored"] == 50
    assert fastda.load(refined).table_schema == fastda.load(run).table_schema
    assert fastda.train(resume=refined, steps=3, quiet=True).summary["steps"] == 3
    (refined.path / "metrics.jsonl").unlink()  # skips the slow plots
    assert "t-SNE of the features" in report(refined, tmp_path / "report.html", images=30).read_text("utf-8")


def test_compared_runs_each_apply_their_schema(run, tmp_path):
    sources = [SOURCE.iloc[start::2, ::-1] for start in (0, 1)]
    other = fastda.train(source=sources, target=TARGET, out=tmp_path / "other", quiet=True, **FAST_SETTINGS)
    predicted = find_disagreements(run, other, target=TARGET).predicted[1]
    assert [("healthy", "ill")[index] for index in predicted] == fastda.load(other).predict(TARGET)


def test_export_metadata_defines_the_input_vector(run):
    model = fastda.load(run)
    schema = json.loads(build_metadata(model)["preprocess"])["table"]
    blocks = [TARGET[list(schema["numbers"])].fillna(schema["numbers"]), TARGET[schema["indicators"]].isna()]
    blocks += [TARGET[name].str.lower() == value for name, values in schema["categories"].items() for value in values]
    vectors = torch.tensor(pd.concat(blocks, axis=1).to_numpy("f4"))
    torch.testing.assert_close(ExportedClassifier(model).eval()(vectors), model.probabilities(TARGET))


def test_pair_of_images_and_labels_trains(train_run):
    summary = train_run(source=create_color_images(12, 0), target=create_color_images(9, 1)).summary
    assert summary["images_scored"] == 9 and summary["target_accuracy"] is not None


def test_reading_a_manifest_does_not_import_pandas(image_directories, tmp_path):
    (tmp_path / "list.csv").write_text(f"path,label\n{image_directories['source']}/blue/0.png,blue\n")
    code = "import sys, fastda.training.api, fastda.inference as i; i.open_unlabelled(sys.argv[1], '.')"
    code += "; print(sorted({'pandas', 'pyarrow'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code, tmp_path / "list.csv"], text=True).strip() == "[]"


def test_sweep_accepts_a_table_with_categories(tmp_path):
    SOURCE.to_csv(path := tmp_path / "table.csv", index=False)
    sweep = mock.Mock(cells=[None])
    values = {"source": str(path), "target": str(tmp_path / "absent.csv"), "data_root": "data"}
    with mock.patch.object(driver, "_get_initial_settings", return_value=[values]):
        assert list(driver.find_missing_data(sweep)) == [values["target"]]
