import base64
import io
import json
import os
import re
import shutil
import tracemalloc

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from PIL import Image
from torch import nn
from torch.utils.data import TensorDataset

import fastda
from fastda.analysis import report, sections
from fastda.analysis.findings import analyse_model
from fastda.cli import cli
from fastda.errors import UserError
from fastda.pipelines.datasets import download
from fastda.pipelines.task import open_task
from tests.analysis.conftest import CLASSES
from tests.pipelines.files import write_class_directories

pytestmark = pytest.mark.slow


def get_section_ids(page):
    return re.findall(r'<h2 id="(\w+)"', page.read_text("utf-8"))


@pytest.fixture(scope="module")
def page(run, train, data, tmp_path_factory):
    output_path, unlabelled_run = (
        tmp_path_factory.mktemp("page") / "new" / "page.html",
        train("blind", target=data / "unlabelled"),
    )
    arguments = ["report", str(run), str(unlabelled_run), "--out", str(output_path), "--pictures", "--paths"]
    assert CliRunner().invoke(cli, arguments, catch_exceptions=False).output
    return output_path


@pytest.fixture
def run_copy(run, tmp_path):
    """A copy of the run whose log has a single loss term."""
    run_copy = shutil.copytree(run, tmp_path / "copy")
    (run_copy / "metrics.jsonl").write_text('{"step": 2, "loss/$a_": 1.5}\n{"step": 4, "loss/$a_": null}\n')
    return run_copy


def test_report_shows_labelled_and_unlabelled_runs_with_escaped_names(page, run):
    text = page.read_text("utf-8")
    assert get_section_ids(page) == ["overview", "steps", "losses", "knn", "tsne", "classes", "confidence", "settings"]
    assert f"{json.loads((run / 'summary.json').read_text())['target_accuracy']:.2f}%" in text
    for phrase in ("Confusion matrix", "second choice across", "Target, by predicted class", "A-distance", "Agreement"):
        assert phrase in text
    assert "&lt;script&gt;" in text and not re.search('<script|<i>|"<b>|<img src=x', text)
    assert {link[:5] for link in re.findall(r'(?:src|href)="([^"#]+)"', text)} == {"data:"}


def test_report_renders_offline_in_chromium(page, tab):
    tab.goto(page.as_uri())
    assert tab.inner_text(".matrix tbody").count("<script>") == 1
    assert all(name in tab.inner_text("body") for name in (*CLASSES, "<i>run"))
    assert tab.evaluate("document.images.length > 50 && [...document.images].every(i => i.naturalWidth)")
    assert tab.evaluate("document.scripts.length") == 0
    assert tab.locator(".images small wbr").count() > 18  # paths wrap at their separators
    assert tab.evaluate("document.documentElement.scrollWidth") <= 420


def test_report_metrics_match_evaluate_and_predict(train, data):
    model = fastda.load(train("hesitant"))
    findings = analyse_model(model, open_task(data / "source", data / "target", None, data), None, print)
    counts, scores = sections.compute_confusion(findings)["counts"], fastda.evaluate(model)
    assert counts.sum(1).tolist() == list(scores["per_class_images"].values())
    assert counts.sum(0).tolist() == [model.predict(data / "target").count(name) for name in model.classes]
    images = sections.list_lowest_confidence(findings, False, True)
    lowest = model.probabilities(data / "target").max(1).values.sort().values[: len(images)]
    assert [image["top_classes"][0][1] for image in images] == pytest.approx(lowest.tolist())
    assert model.predict(images[0]["location"]) == [images[0]["top_classes"][0][0]]


def test_report_states_sample_size(run_copy, tmp_path):
    full_report, sampled_report = (
        report(run_copy, tmp_path / "page.html", images=n).read_text("utf-8") for n in (None, 20)
    )
    assert "target: all 30" in full_report and "shares are of a sample" not in full_report
    assert "source: 20 of 30" in sampled_report and "shares are of a sample: 20 of 30 target images" in sampled_report
    assert all(
        f'<td class="sum">{percentage}</td></tr>' in sampled_report for percentage in ("26.7%", "33.3%", "40.0%")
    )  # of the source


def test_report_lists_missing_data_without_downloading(run_copy, tmp_path, monkeypatch):
    started = []

    def fail_download(remote, path):
        started.append(remote)
        raise OSError("no network")

    monkeypatch.setattr(download, "_download_file", fail_download)
    output_path = report(run_copy, tmp_path / "page.html", source="mnist", data_root=tmp_path)
    assert get_section_ids(output_path) == ["overview", "losses", "settings"]
    assert "mnist is not under" in output_path.read_text("utf-8") and not started
    assert "no network" in report(
        run_copy, output_path, source="mnist", data_root=tmp_path, download=True, paths=True
    ).read_text("utf-8")


def test_report_accepts_relocated_data(run_copy, data, tmp_path):
    config = run_copy / "config.toml"
    config.write_text(config.read_text().replace(str(data / "target"), str(data / "gone")))
    assert "gone does not exist" in report(run_copy, tmp_path / "page.html", paths=True).read_text("utf-8")
    assert "tsne" in get_section_ids(
        report(run_copy, tmp_path / "page.html", target="target", data_root=data, images=8)
    )


def test_report_uses_log_of_unfinished_run(run_copy, tmp_path):
    (run_copy / "summary.json").unlink()
    (run_copy / "checkpoint.pt").write_bytes(b"damaged")
    with open(run_copy / "metrics.jsonl", "a") as log:
        log.write('{"step": 6, "class_balance": 0.1, "largest_class_share": 97}\n{"step": 8, "lo')
    text = report(run_copy, tmp_path / "page.html").read_text("utf-8")
    assert "its log ends at step 6" in text and "model cannot be loaded" in text and "collapsed: 97%" in text


def test_report_handles_many_classes_in_float_datasets(train, tmp_path):
    source, target = (
        TensorDataset(torch.randn(80, 3, 8, 8), torch.arange(80) % 40),
        TensorDataset(torch.randn(3, 3, 8, 8)),
    )
    run, output_path = train("many", source=source, target=target), tmp_path / "page.html"
    (run / "metrics.jsonl").unlink()
    assert "source was a Dataset" in report(run, output_path).read_text("utf-8")
    text = report(run, output_path, source=source, target=target, pictures=True).read_text("utf-8")
    assert "most predicted" in text and "No neighbours or t-SNE" in text and text.count("a target image") == 3


def test_report_handles_constant_features(run_copy, tmp_path):
    np.savez(tmp_path / "blank.npz", images=np.zeros((12, 8, 8, 3), np.uint8))
    checkpoint = torch.load(run_copy / "checkpoint.pt")
    for tensor in checkpoint["predictor"]["weights"].values():
        tensor.zero_()
    torch.save(checkpoint, run_copy / "checkpoint.pt")
    assert "A-distance 0.00" in report(run_copy, tmp_path / "page.html", target=tmp_path / "blank.npz").read_text(
        "utf-8"
    )


def test_report_omits_images_and_paths_by_default(run_copy, data, tmp_path, caplog):
    missing_data_run = shutil.copytree(run_copy, tmp_path / "my private" / "copy")
    config = missing_data_run / "config.toml"
    config.write_text(config.read_text().replace(str(data / "target"), f"{data}/my private/a.csv::root={data}/b"))
    redacted = report([run_copy, missing_data_run], tmp_path / "page.html").read_text("utf-8").replace("<wbr>", "")
    assert (
        "tsne" in redacted and "copy (2)" in redacted and "…/a.csv::root=…/b" in redacted and "derived" not in redacted
    )
    for private_text in (data.name, tmp_path.name, "my private", ".png", 'alt="a target', os.getcwd()):
        assert private_text not in redacted
    assert "its data cannot be opened" in redacted and "my private/a.csv does not exist" in caplog.text
    full = (
        report([run_copy, missing_data_run], tmp_path / "page.html", paths=True).read_text("utf-8").replace("<wbr>", "")
    )
    assert str(data / "source") in full and ".png" in full and "my private/copy" in full
    assert 'alt="a target' not in full


@pytest.mark.parametrize(
    ("key", "shape", "channels"),
    [("features", (5,), 0), ("images", (8, 24), 0), ("images", (8, 12), 1), ("images", (8, 8, 6), 6)],
)
def test_report_supports_vectors_and_all_image_shapes(key, shape, channels, train, tmp_path):
    rng, file = np.random.default_rng(0), tmp_path / "set.npz"
    np.savez(file, labels=np.arange(12) % 2, **{key: rng.integers(0, 4096, (12, *shape), np.uint16)})
    user_settings = {}
    if channels:
        user_settings["model"] = (
            nn.Sequential(nn.Conv2d(channels, 4, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten()),
            nn.Linear(4, 2),
        )
    run = train("kind", source=file, target=file, image_size=None, width=None if user_settings else 8, **user_settings)
    (run / "metrics.jsonl").unlink()
    text = report(run, tmp_path / "page.html", pictures=True, **user_settings).read_text("utf-8")
    assert "A-distance" in text and "row 11" in text
    assert f"Source accuracy</th><td>{fastda.evaluate(fastda.load(run, **user_settings))['accuracy']:.2f}%" in text
    pictures = re.findall(r'base64,([^"]+)" alt="a target image', text)
    assert len(pictures) == (0 if key == "features" else 12)
    for picture in pictures:
        pixels = np.array(Image.open(io.BytesIO(base64.b64decode(picture))))
        assert pixels.shape[1] / pixels.shape[0] == shape[1] / shape[0] and pixels.max() > 200 and pixels.min() < 55


def test_report_includes_class_of_additional_source(train, tmp_path):
    first, second, rng = tmp_path / "a.npz", tmp_path / "b.npz", np.random.default_rng(0)
    for file, classes in ((first, 2), (second, 3)):
        np.savez(file, features=rng.random((6, 4)), labels=np.arange(6) % classes)
    run = train("two", source=[first, second], target=second, image_size=None)
    (run / "metrics.jsonl").unlink()
    text = report(run, tmp_path / "page.html").read_text("utf-8")
    assert "Confusion matrix" in text and "…/b.npz" in text and tmp_path.name not in text.replace("<wbr>", "")


def test_confusion_memory_is_subquadratic_in_class_count(train, tmp_path):
    np.savez(file := tmp_path / "set.npz", features=np.random.default_rng(0).random((5000, 4)), labels=np.arange(5000))
    model = fastda.load(train("many", source=file, target=file, image_size=None))
    findings = analyse_model(model, open_task(file, file, None, tmp_path), 20, print)
    tracemalloc.start()
    table, peak = sections.compute_confusion(findings), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert table["counts"].sum() == 20 and peak < 8 * 5000**2 / 4


@pytest.mark.parametrize("summary", [b"", b'{"steps": 1', b"\xff", b"{}", b'{"steps": "a", "class_balance": 0.1}'])
def test_report_tolerates_corrupt_log_and_summary(summary, run_copy, tmp_path):
    (run_copy / "checkpoint.pt").unlink()
    (run_copy / "summary.json").write_bytes(summary)
    lines = [b"\x00\xff", b"[]", b'{"step": 1, "loss/a": "b", "information": [1]}', b'{"step": 3, "loss/c": NaN}', b""]
    (run_copy / "metrics.jsonl").write_bytes(b"\n".join(lines))
    text = report(run_copy, tmp_path / "page.html").read_text("utf-8")
    assert get_section_ids(tmp_path / "page.html") == ["overview", "settings"]
    assert ("summary is damaged: its log ends at step 3" in text) == (b"class_balance" not in summary)


def test_overview_lists_warnings_and_prediction_changes_first(run_copy, tmp_path):
    (run_copy / "checkpoint.pt").unlink()
    summary = {"changed_share": 12.34, "changes": [["<cat>", "dog", 1200], 5], "source_accuracy": 98.5}
    summary |= {"verdict": {"accuracy": "<b>1%", "trust": "no"}, "class_share_ranges": {"dog": [60.0, 81.0], "cat": 3}}
    summary |= {"class_shares": {"dog": 70.0}, "signs_of_failure": ["Lower <lr>."], "baseline_accuracy": None}
    (run_copy / "summary.json").write_text(json.dumps(summary | {"class_balance": 0.1, "largest_class_share": 70}))
    text = report(run_copy, tmp_path / "page.html").read_text("utf-8")
    expected_order = [
        "&lt;b&gt;1%",
        "Lower &lt;lr&gt;.",
        "12.3%",
        "&lt;cat&gt; → dog (1,200)",
        "98.50%",
        "dog 70% (60 to 81)",
        "Method",
    ]
    assert (
        sorted(expected_order, key=text.index) == expected_order and "collapsed" not in text and "Baseline" not in text
    )


def test_report_writes_through_symlink_and_fifo(run_copy, tmp_path):
    (run_copy / "checkpoint.pt").unlink()
    (run_copy / "metrics.jsonl").unlink()
    (link := tmp_path / "link.html").symlink_to("elsewhere")
    report(run_copy, link)
    assert link.is_symlink() and get_section_ids(tmp_path / "elsewhere")
    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:  # the page fits in the pipe's buffer
        report(run_copy, pipe)
        assert reader.read() == link.read_bytes() and pipe.is_fifo()


def test_report_rejects_invalid_arguments_without_writing(run, tmp_path):
    user_file = tmp_path / "index.html"
    user_file.write_text("<p>mine")
    for runs, output_path, options, message in (
        (run, user_file, {}, "not a fastda report"),
        (run, run / "summary.json", {}, "must end in .html"),
        ([run, tmp_path], tmp_path / "a.html", {}, "not a run directory"),
        (run, tmp_path / "a.html", {"images": 0}, "at least 8"),
    ):
        with pytest.raises(UserError, match=message):
            report(runs, output_path, **options)
    assert list(tmp_path.iterdir()) == [user_file] and user_file.read_text() == "<p>mine"


@pytest.mark.parametrize("augment", [False, True])
def test_report_analyses_all_sources_and_only_held_out_images(augment, tmp_path, monkeypatch):
    sources = [write_class_directories(tmp_path / names[0], names) for names in (("cat", "dog"), ("bus", "car"))]
    target = write_class_directories(tmp_path / "target", ("bus", "cat"), per_class=3, seed=10)
    labelled = shutil.copytree(target / "bus", tmp_path / "few/bus").parent
    settings = {"steps": 2, "width": 4, "image_size": 8, "batch_size": 4, "augment": augment, "quiet": True}
    run = fastda.train(
        "source_only", source=sources, target=target, labelled_target=labelled, out=tmp_path / "run", **settings
    )
    shutil.rmtree(labelled)
    reported_runs = []
    monkeypatch.setattr("fastda.analysis.page.render_report", lambda runs, *_: reported_runs.extend(runs) or b"")
    report(run, tmp_path / "report.html", target=shutil.copytree(target, tmp_path / "moved"))
    findings = reported_runs[0].findings
    assert findings.source.classes.tolist() == [2, 2, 3, 3, 0, 0, 1, 1]
    assert findings.target.images.labels.tolist() == [2, 2, 2]
