import csv
import json
import shutil
import signal
import subprocess
import sys
import tomllib
from pathlib import Path, PureWindowsPath

import pytest

from fastda.cli import main
from fastda.methods import METHODS, SourceOnly
from fastda.storage.run_directory import read_metrics
from tests.support.runs import find_differing_tensors, read_run_files


@pytest.fixture
def cli(capsys, monkeypatch, tmp_path):
    """Return a function that runs the CLI in `tmp_path` and returns (exit code, stdout, stderr)."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["fastda", *map(str, arguments)])
        try:
            main()
            exit_code = 0
        except SystemExit as exit_error:
            exit_code = exit_error.code
        return exit_code, *capsys.readouterr()

    return run


@pytest.fixture
def flags(tiny_settings):
    return [f"--set={name}={value}" for name, value in tiny_settings.items()]


def test_sigterm_in_baseline_prints_resume_command(cli, flags, monkeypatch):
    monkeypatch.setattr(SourceOnly, "before_step", lambda *_: signal.raise_signal(signal.SIGTERM))
    exit_code, _, stderr = cli("train", *flags, "--out", "run")
    assert exit_code == 128 + signal.SIGTERM
    assert "Stopped after step 1 of the source-only model, and saved. To resume: fastda train --resume run" in stderr


@pytest.mark.slow
def test_default_training_writes_complete_run_directory(cli):
    exit_code, stdout, stderr = cli(
        "train", "--method", "coda_bn", "--amp", "--steps", 7, "--width", 4, "--batch-size", 4
    )
    assert exit_code == 0
    assert "demonstration" in stdout and "--source mnist --target svhn" in stdout and "agreement" not in stdout
    assert stdout.index("expected accuracy") < stdout.index("verdict") < stdout.index("target accuracy")
    assert "7/7" in stderr and "step/s" in stderr
    run = Path("runs/coda_bn-digits-digits_photo")
    summary, (record,) = json.loads((run / "summary.json").read_text()), read_metrics(run)
    assert summary["steps"] == record["step"] == 7 and summary["ms_per_step"] > 0
    assert summary["target_accuracy"] == record["target_accuracy_1"]
    assert {"target_accuracy_2", "agreement", "information", "loss/distance"} <= record.keys()
    assert list(run.glob("events.out.tfevents.*"))
    assert tomllib.loads((run / "config.toml").read_text())["vat_radius"] == 1.75


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--method codabn", "did you mean 'coda_bn'"),
        ("--method dirt_t", "fastda refine RUN"),
        ("--set lamda_p=1", "did you mean 'lambda_p'"),
        ("--method vada --set nu=1", "belongs to coda"),
        ("--set lambda_p", "not KEY=VALUE"),
        ("--source mnsit --target svhn", "did you mean 'mnist'"),
        ("--source mnist --target svnh", "did you mean 'svhn'"),
        ("--source mnist", "both --source and --target"),
        ("--model smal", "did you mean 'small'"),
        ("--loader dally", "did you mean 'dali'"),
        ("--device gpu", "unknown device"),
        ("--device cuda:99", "cuda:99 does not exist"),
        ("--steps 0", "steps must be at least 1"),
        ("--steps 2.5", "an integer"),
        ("--batch-size 1", "batch_size must be at least 2"),
        ("--image-size 100000", "at most 4096"),
        ("--set lr=nan", "finite"),
        ("--set lr=0", "above 0"),
        ("--set lambda_d=-1", "at least 0"),
        ("--set graph=maybe", "true or false"),
        ("--config nowhere.toml", "cannot read nowhere.toml"),
        ("--resume nowhere", "not a run directory"),
        ("--stpes 3", "--steps"),
    ],
)
def test_invalid_argument_prints_one_line_and_writes_nothing(cli, tmp_path, arguments, message):
    exit_code, stdout, stderr = cli("train", *arguments.split())
    assert exit_code != 0 and not stdout
    assert message in stderr and len(stderr.splitlines()) == 1
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_train_never_overwrites_run_directory(cli, flags):
    assert cli("train", *flags, "--out", "run")[0] == 0
    before = read_run_files(Path("run"))
    exit_code, _, stderr = cli("train", *flags, "--out", "run", "--seed", 1)
    assert exit_code == 1 and "--resume run" in stderr and read_run_files(Path("run")) == before
    for _ in range(2):
        cli("train", *flags, "--set", "steps=1")
    assert sorted(path.name for path in Path("runs").iterdir()) == [
        "coda_bn-renders-photos",
        "coda_bn-renders-photos-2",
    ]


@pytest.mark.slow
def test_stored_config_reproduces_run_and_flags_override_it(cli, flags):
    cli("train", *flags, "--method", "CODA", "--set", "Lambda-P = 0.3", "--out", "first")
    cli("train", "--config", "first/config.toml", "--out", "again")
    cli("train", "--config", "first/config.toml", "--seed", 1, "--out", "reseeded")
    assert find_differing_tensors("first", "again") == [] and find_differing_tensors("first", "reseeded")
    assert cli("train", "--config", "first/config.toml", "--method", "source_only", "--out", "other")[0] == 0


@pytest.mark.slow
def test_evaluate_and_predict_match_summary_of_moved_run(cli, flags, image_directories):
    overrides = "--set=lr=0.01", "--set=width=8", "--set=batch_size=16"
    cli("train", *flags, "--method", "vada", "--set", "steps=40", *overrides, "--out", "run")
    shutil.move("run", "moved")
    summary = json.loads(Path("moved/summary.json").read_text())
    metrics = json.loads(cli("evaluate", "moved", "--json")[1])
    assert metrics["accuracy"] == summary["target_accuracy"] > 60
    assert metrics["per_class_images"] == {"blue": 8, "green": 8, "red": 7}
    assert metrics["class_mean_accuracy"] == pytest.approx(sum(metrics["per_class_accuracy"].values()) / 3)
    assert "class mean" in cli("evaluate", "moved", "--data", image_directories["source"])[1]

    for _ in range(2):  # an unmodified earlier output may be overwritten
        assert cli("predict", "moved", image_directories["target"], "--out", "out/labels.csv")[0] == 0
    rows = list(csv.DictReader(Path("out/labels.csv").read_text().splitlines()))
    assert len({row["path"] for row in rows}) == len(rows) == 23
    assert 100 * sum(Path(row["path"]).parent.name == row["label"] for row in rows) / 23 == metrics["accuracy"]
    assert all(1 / 3 <= float(row["confidence"]) <= 1 for row in rows)

    Path("mine.csv").write_text("path,label\na.png,red\n")
    assert cli("predict", "moved", image_directories["target"], "--out", "mine.csv")[0] == 1
    assert Path("mine.csv").read_text() == "path,label\na.png,red\n"


@pytest.mark.slow
def test_predict_escapes_csv_formulas(cli, flags, image_directories):
    shutil.copytree(image_directories["source"], "=shots")
    for directory in Path("=shots").iterdir():
        directory.rename(directory.with_name(f"={directory.name}(), é"))
    cli("train", *flags, "--set=source==shots", "--set=target==shots", "--out", "run")
    cli("predict", "run", "=shots", "--out", "labels.csv")
    rows = list(csv.DictReader(Path("labels.csv").read_text(encoding="utf-8").splitlines()))
    assert len(rows) == 30
    assert all(row["label"].startswith("'=") and row["path"][0] != "=" and Path(row["path"]).exists() for row in rows)


@pytest.mark.slow
def test_unlabelled_target_reports_no_accuracy(cli, flags, image_directories):
    Path("flat").mkdir()
    for image in Path(image_directories["target"]).rglob("*.png"):
        shutil.copy(image, "flat")
    exit_code, stdout, _ = cli("train", *flags, "--set=target=flat", "--out", "run")
    assert exit_code == 0 and "the target has no labels" in stdout and "fastda sample run" in stdout
    assert json.loads(Path("run/summary.json").read_text())["target_accuracy"] is None
    assert "has no label" in cli("evaluate", "run")[2]


@pytest.mark.slow
def test_selection_by_target_labels_is_reported(cli, flags):
    assert "TARGET LABELS WERE USED" in cli("train", *flags, "--set=select=target_labels")[1]


@pytest.mark.slow
def test_refine_writes_new_run_without_modifying_parent(cli, flags):
    cli("train", *flags, "--out", "run")
    before = read_run_files(Path("run"))
    assert cli("refine", "run", "--steps", 4, "--out", "refined")[0] == 0
    assert read_run_files(Path("run")) == before
    assert json.loads(Path("refined/summary.json").read_text())["method"] == "dirt_t"
    assert cli("evaluate", "refined")[0] == 0
    assert "cannot change" in cli("refine", "run", "--set=width=8")[2]


@pytest.mark.slow
def test_doctor_runs_finite_training_steps(cli):
    exit_code, stdout, _ = cli("doctor")
    assert exit_code == 0 and "Took 3 steps of coda_bn; 0 were not finite" in stdout


def test_help_lists_every_method(cli):
    listed = cli("train", "--help")[1].replace(",", " ").split()
    assert {name for name, method_class in METHODS.items() if method_class.uses_source} <= set(listed)


def test_help_does_not_import_torch_or_numpy():
    command = [sys.executable, "-X", "importtime", "-m", "fastda", "train", "--help"]
    process = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2], check=True)
    imported = {line.split("|")[-1].strip() for line in process.stderr.splitlines()}
    assert "--method" in process.stdout and "click" in imported and not imported & {"torch", "numpy", "pydantic"}


@pytest.mark.slow
def test_corrupt_image_fails_early_unless_skipped(cli, flags, image_directories):
    shutil.copytree(image_directories["target"], "photos")
    Path("photos/red/broken.png").write_bytes(b"not an image")
    exit_code, _, stderr = cli("train", *flags, "--set=target=photos", "--out", "run")
    assert exit_code == 1 and "broken.png" in stderr and not Path("run").exists()
    assert "23 images" in cli("train", *flags, "--set=target=photos", "--set=skip_bad_images=true", "--out", "some")[1]
    cli("train", *flags, "--out", "run")
    assert "broken.png" in cli("predict", "run", "photos", "--out", "labels.csv")[2]
    assert "Wrote 23" in cli("predict", "run", "photos", "--out", "labels.csv", "--skip-bad-images")[1]


@pytest.mark.slow
def test_excel_manifest_trains_identical_weights(cli, flags, image_directories):
    shutil.copytree(image_directories["source"], "renders")
    images = sorted(Path("renders").rglob("*.png"))
    Path("clean.txt").write_text("".join(f"{path.as_posix()} {path.parent.name}\n" for path in images))
    rows = ["Path;LABEL", "", *(f"{PureWindowsPath(path)};{path.parent.name}" for path in images), ";"]
    Path("excel.csv").write_bytes("\r\n".join(rows).encode("utf-8-sig"))
    for name in ("clean.txt", "excel.csv"):
        assert cli("train", *flags, f"--set=source={name}", "--out", Path(name).stem)[0] == 0
    assert find_differing_tensors("clean", "excel") == []


@pytest.mark.slow
def test_windows_formatted_config_trains_identical_weights(cli, flags):
    Path("clean.toml").write_text('method = "coda_sh"\nlambda_p = 0.3\nseed = 2\n')
    typed = '# My run\r\n\r\nMethod = "CODA-SH"\r\nlambda-p = "0.3"\r\nSEED = 2.0\r\n'
    Path("typed.toml").write_bytes(typed.encode("utf-8-sig"))
    for name in ("clean", "typed"):
        assert cli("train", *flags, "--config", f"{name}.toml", "--out", name)[0] == 0
    assert find_differing_tensors("clean", "typed") == []
    Path("list.toml").write_text('method = ["vada"]\n')
    assert "unknown method" in cli("train", "--config", "list.toml")[2]
