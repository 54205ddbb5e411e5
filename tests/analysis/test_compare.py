import csv
import json
import shutil

import numpy as np
import pytest
from click.testing import CliRunner

import fastda
from bench.accuracy import compare_coverage
from fastda.analysis import ask_labels, compare, report
from fastda.analysis.comparison import get_verdict
from fastda.cli import cli
from fastda.errors import UserError
from fastda.labelling import annotation_file
from fastda.labelling.population import Population
from fastda.pipelines.datasets.base import DomainDataset, FileList

CLASS_NAMES = ("007", "Maine Coon", "null", "=é")


def make_population(images):
    return Population(CLASS_NAMES, (), images, np.zeros(len(images), bool), np.ones(len(images), bool))


def read_rows(path):
    return list(csv.DictReader(path.read_text("utf-8-sig").splitlines()))


def fill_labels(path, label, header=("number", "path", "label"), encoding="utf-8", **dialect):
    """Fill the blank labels of the CSV `path` with `label(number, path)`."""
    rows = [row | {"label": row["label"] or label(int(row["number"]), row["path"])} for row in read_rows(path)]
    with path.open("w", encoding=encoding, newline="") as file:
        csv.writer(file, **dialect).writerows(
            [header, *([row.get(name, "a, note") for name in header] for row in rows)]
        )


@pytest.fixture(scope="module")
def vector_runs(train, tmp_path_factory):
    """One trained and two nearly untrained runs on vectors, and a function that returns a row's true label."""
    rng, file = np.random.default_rng(0), tmp_path_factory.mktemp("vectors") / "set.npz"
    labels = np.arange(200) % 4
    np.savez(file, features=rng.normal(size=(200, 4)) + 2 * np.eye(4)[labels], labels=np.array(CLASS_NAMES)[labels])
    settings = [{"steps": 40}, {"seed": 1, "lr": 1e-6}, {"seed": 2, "lr": 1e-6}]
    runs = [train("run", source=file, target=file, image_size=None, **overrides) for overrides in settings]
    return *runs, lambda _, row: CLASS_NAMES[int(row) % 4]


@pytest.fixture
def annotation_path(vector_runs, tmp_path):
    return ask_labels(*vector_runs[:2], out=tmp_path / "ask.csv").csv


@pytest.mark.slow
def test_compare_converges_to_exact_gain_as_labels_are_added(vector_runs, tmp_path):
    trained_run, untrained_run, _, get_true_label = vector_runs
    output_path, models = tmp_path / "new" / "ask.csv", [fastda.load(run) for run in (trained_run, untrained_run)]
    gain = fastda.evaluate(models[0])["accuracy"] - fastda.evaluate(models[1])["accuracy"]

    def invoke_compare(*arguments):
        return (
            CliRunner()
            .invoke(cli, ["compare", *map(str, (trained_run, untrained_run, *arguments))], catch_exceptions=False)
            .stdout
        )

    assert "30 of them to label" in invoke_compare("--out", output_path)
    first, second = (model.predict(model.config.target) for model in models)
    assert (
        len({row["path"] for row in read_rows(output_path) if first[int(row["path"])] != second[int(row["path"])]})
        == 30
    )
    assert "<img" not in (page := output_path.with_suffix(".html").read_text("utf-8")) and page.count("<figure ") == 30
    with pytest.raises(UserError, match="no labels yet"):
        compare(trained_run, untrained_run, labels=output_path)
    content = output_path.read_bytes()
    assert (
        ask_labels(trained_run, untrained_run, out=output_path).added_count == 0 and output_path.read_bytes() == content
    )

    fill_labels(output_path, get_true_label)
    result = json.loads(invoke_compare("--labels", output_path, "--json"))
    assert 0 < result["low"] < result["gain"] < result["high"]
    assert "is better than" in invoke_compare("--labels", output_path)
    reverse = compare(untrained_run, trained_run, labels=output_path)
    assert (reverse.verdict, reverse.low) == ("worse", -result["high"])

    content = output_path.read_bytes()
    assert (
        ask_labels(trained_run, untrained_run, out=output_path, count=999).added_count == result["disagreements"] - 30
    )
    assert output_path.read_bytes().removeprefix(b"\xef\xbb\xbf").startswith(content)
    fill_labels(output_path, get_true_label)
    exact = compare(trained_run, untrained_run, labels=output_path)
    assert [exact.low, exact.gain, exact.high] == pytest.approx([gain] * 3)


@pytest.mark.parametrize(
    "csv_format",
    [
        {"delimiter": ";", "encoding": "utf-8-sig"},
        {"delimiter": "\t", "lineterminator": "\n", "quoting": csv.QUOTE_ALL},
        {"header": ("label", "remark", "path")},
    ],
)
@pytest.mark.slow
def test_annotation_file_accepts_spreadsheet_dialects(csv_format, vector_runs, annotation_path):
    trained_run, untrained_run, _, get_true_label = vector_runs
    fill_labels(clean := shutil.copy(annotation_path, annotation_path.with_name("clean.csv")), get_true_label)
    spelling_variants = {"007": "7", "Maine Coon": " maine_coon ", "=é": "'=É"}
    fill_labels(
        annotation_path, lambda *row: spelling_variants.get(get_true_label(*row), get_true_label(*row)), **csv_format
    )
    annotation_path.write_bytes(annotation_path.read_bytes().rstrip())
    assert compare(trained_run, untrained_run, labels=annotation_path) == compare(
        trained_run, untrained_run, labels=clean
    )
    assert ask_labels(trained_run, untrained_run, out=annotation_path, count=5)[2:4] == (5, 5)
    assert ask_labels(trained_run, untrained_run, out=annotation_path, count=5)[2:4] == (0, 5)
    assert compare(trained_run, untrained_run, labels=annotation_path) == compare(
        trained_run, untrained_run, labels=clean
    )


@pytest.mark.slow
def test_compare_handles_blank_skipped_and_no_class_rows(vector_runs, annotation_path):
    trained_run, untrained_run, _, get_true_label = vector_runs

    def compare_with(label):
        fill_labels(copy := shutil.copy(annotation_path, annotation_path.with_name("copy.csv")), label)
        return compare(trained_run, untrained_run, labels=copy)

    truncated = compare_with(lambda number, row: get_true_label(number, row) if number <= 20 else "")
    assert (truncated.wins + truncated.losses + truncated.neither, truncated.skipped) == (20, 0)
    with_skips = compare_with(lambda number, row: get_true_label(number, row) if number > 10 else "?")
    assert (
        with_skips.skipped == 10
        and with_skips.low < compare_with(get_true_label).low
        and with_skips.high >= compare_with(get_true_label).high
    )
    all_unknown = compare_with(lambda *_: "None")
    assert (all_unknown.neither, all_unknown.gain, all_unknown.verdict) == (30, 0, "more labels needed")


@pytest.mark.slow
def test_invalid_annotation_file_raises_and_is_unchanged(vector_runs, annotation_path):
    trained_run, untrained_run, third, get_true_label = vector_runs
    fill_labels(annotation_path, get_true_label)
    text, row = annotation_path.read_text("utf-8"), read_rows(annotation_path)[0]
    for content, runs, options, message in (
        (text, (untrained_run, third), {}, "not made for these runs|made for other runs"),
        (text, (trained_run, untrained_run), {"seed": 1}, "another --seed"),
        (
            f"{text}31,5,Main Coon",
            (trained_run, untrained_run),
            {},
            "line 32: unknown class 'Main Coon'; did you mean 'Maine Coon'",
        ),
        (f"{text}31,200,007", (trained_run, untrained_run), {}, "'200' is not an image of the target"),
        (f"{text}31,{row['path']},none", (trained_run, untrained_run), {}, "conflicting label"),
        ("name,price\nchair,3\n", (trained_run, untrained_run), {}, "no column 'path'"),
        (text, (trained_run, trained_run), {}, "passed twice"),
    ):
        annotation_path.write_text(content, "utf-8")
        with pytest.raises(UserError, match=message):
            compare(*runs, labels=annotation_path, **options)
        with pytest.raises(UserError, match=message):
            ask_labels(*runs, out=annotation_path, **options)
        assert annotation_path.read_text("utf-8") == content


@pytest.mark.slow
def test_single_run_is_compared_with_source_only_model(vector_runs, train, tmp_path):
    file = fastda.load(vector_runs[0]).config.target
    run = train("adapted", "vada", source=file, target=file, image_size=None, steps=20)
    fill_labels(output_path := ask_labels(run, out=tmp_path / "ask.csv", count=200).csv, vector_runs[-1])
    summary, result = json.loads((run / "summary.json").read_text()), compare(run, labels=output_path)
    assert result.disagreements == round(2 * summary["changed_share"]) > 0 and result.second == "its baseline"
    assert result.gain == pytest.approx(summary["target_accuracy"] - summary["baseline_accuracy"])
    with pytest.raises(UserError, match="has no source-only model"):
        ask_labels(train("plain", baseline=False), out=tmp_path / "other.csv")


def test_find_indices_parses_spreadsheet_number_formats():
    population = make_population(DomainDataset("set", np.zeros((6000, 1))))
    assert population.find_indices(["5.0", "5.000", "1,200", "1\xa0200", "1.5"], np.arange(0)) == [
        5,
        5000,
        1200,
        1200,
        None,
    ]


@pytest.mark.parametrize(
    ("low", "high", "expected"),
    [
        (0.1, 1, "better"),
        (-9, -1, "worse"),
        (0, 0, "equal"),
        (-2, 1, "practically equal"),
        (-1, 2.1, "more labels needed"),
    ],
)
def test_verdict_classifies_interval(low, high, expected):
    assert get_verdict(low, high) == expected


@pytest.mark.slow
def test_identical_models_compare_equal(vector_runs, tmp_path):
    duplicate = shutil.copytree(vector_runs[0], tmp_path / "twin")
    result = compare(
        vector_runs[0], duplicate, labels=ask_labels(vector_runs[0], duplicate, out=tmp_path / "ask.csv").csv
    )
    assert (result.verdict, result.low, result.gain, result.high) == ("equal", 0, 0, 0)


@pytest.mark.slow
def test_coverage_benchmark_passes(vector_runs):
    result = CliRunner().invoke(compare_coverage.main, [f"{vector_runs[0]},{vector_runs[1]}", "--draws", "200"])
    assert result.exit_code == 0 and "coverage" in result.output


@pytest.mark.slow
def test_annotation_page_hides_predictions_and_compare_accepts_moved_target(run, train, data, vector_runs, tmp_path):
    other, output_path = train("other", lr=1e-6), tmp_path / "ask.csv"
    request = ask_labels(run, other, out=output_path, count=6)
    page = request.page.read_bytes()
    # Symmetric, so it reveals no predictions.
    assert ask_labels(other, run, out=output_path, count=6).page.read_bytes() == page
    fill_labels(output_path, lambda _, path: path.split("/")[-2])
    moved = shutil.copytree(data / "target", tmp_path / "moved")
    assert compare(run, other, labels=output_path, target=moved) == compare(run, other, labels=output_path)
    with pytest.raises(UserError, match="different classes"):
        compare(run, vector_runs[0], labels=output_path)
    with pytest.raises(UserError, match="not a fastda report"):
        report(run, request.page)
    (tmp_path / "mine.html").write_text("<p>mine")
    with pytest.raises(UserError, match="exists and is not"):
        ask_labels(run, other, out=tmp_path / "mine.csv")


@pytest.mark.parametrize("has_moved", [False, True])
@pytest.mark.parametrize(
    "names",
    [
        ["1.png", "phone/1.png", "phone/phone/1.png"],
        [" 1.png", "1.png", " a/1.png", "2.png "],
        ["../other/1.png", "1.png", "./2.png"],
        ["=1.png", "# 1.png", 'a, "b".png', "two\nlines.png", "cafe\u0301.png"],
    ],
)
def test_annotation_file_paths_round_trip(names, has_moved, tmp_path):
    images = DomainDataset("phone", FileList.pack("/new/phone" if has_moved else "/data/phone", names))
    population = make_population(images)
    for indices in (list(range(len(names))), *([index] for index in range(len(names)))):
        rows = enumerate((f"/data/phone/{names[index]}" for index in indices), 1)
        annotation_file.append_rows(tmp_path / "ask.csv", None, rows)
        entries, _ = annotation_file.read_entries(tmp_path / "ask.csv", CLASS_NAMES, ())
        assert population.find_indices([entry.path for entry in entries], np.array(indices)) == indices
