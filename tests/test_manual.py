"""Executes the README, the guide and examples/ verbatim, on small synthetic data and for a few steps."""

import csv
import re
import runpy
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import scipy.io
import timm
from click.testing import CliRunner
from cogapp import Cog
from PIL import Image
from safetensors.torch import save_file

import fastda
from fastda import encoders
from fastda.analysis import ask_labels, report
from fastda.cli import cli
from tests.pipelines.test_named import create_random_pixels, encode_idx
from tests.support.tables import create_frame

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
CLASSES = ("chair", "lamp", "table")


def read_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)


def read_commands(page):
    return [shlex.split(line, comments=True) for block in read_code_blocks(page, "sh") for line in block.splitlines()]


def invoke_cli(arguments):
    assert arguments[0] == "fastda"
    result = CliRunner().invoke(cli, arguments[1:], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def read_rows(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


def write_photos(directory, count_per_class, red_offset=0, labelled=True):
    """Write photos whose class is their dominant channel and is part of their file name."""
    generator = np.random.default_rng(count_per_class)
    for k, name in enumerate(CLASSES):
        (class_directory := Path(directory, name * labelled)).mkdir(parents=True, exist_ok=True)
        for i in range(count_per_class):
            pixels = generator.integers(60, size=(8, 9, 3)) + 60 * (np.arange(3) == k) + (red_offset, 0, 0)
            Image.fromarray(pixels.astype(np.uint8)).resize((90, 80)).save(class_directory / f"{name}_{i}.jpg")


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    """Change to a directory with the data that the docs name, and patch training to use few steps and tiny networks."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    for directory, count_per_class in (("studio", 10), ("few", 2), ("catalogue", 3)):
        write_photos(directory, count_per_class)
    write_photos("phone", 12, red_offset=55, labelled=False)
    write_photos("new", 4, red_offset=30, labelled=False)
    (mnist := Path("data/MNIST/raw")).mkdir(parents=True)
    for mnist_split, svhn_split in (("train", "train"), ("t10k", "test")):
        (mnist / f"{mnist_split}-images-idx3-ubyte").write_bytes(encode_idx(create_random_pixels(10, 28, 28)))
        (mnist / f"{mnist_split}-labels-idx1-ubyte").write_bytes(encode_idx(np.arange(10)))
        scipy.io.savemat(
            f"data/{svhn_split}_32x32.mat", {"X": create_random_pixels(32, 32, 3, 10), "y": np.arange(1, 11)[:, None]}
        )
    save_file(timm.create_model("test_vit").state_dict(), "vit.safetensors")
    train = fastda.train

    def train_briefly(**settings):
        if "studio" not in str(settings.get("source")):
            return train(**settings | {"steps": 2, "width": 4, "batch_size": 4})
        role = "model" if "model" in settings else "encoder"
        names = settings.get(role, encoders.DEFAULT_ENCODER).split("+")
        assert set(names) <= {*timm.list_pretrained(), encoders.CLIP_ENCODER, "hf-hub:timm/ViT-B-16-SigLIP2"}
        tiny_settings = {role: "test_vit", "weights": "vit.safetensors", "image_size": 32, "batch_size": 16}
        return train(**settings | tiny_settings | {"steps": 1 if role == "model" else 20})

    monkeypatch.setattr(fastda, "train", train_briefly)


@pytest.mark.slow
def test_readme_commands_and_code_run(workspace):
    makefile = (ROOT / "Makefile").read_text()
    for arguments in read_commands("README.md"):
        if arguments[0] == "make":
            (recipe,) = re.findall(rf"^{arguments[1]}:.*\n\t\$\(BIN\)/(.*) \$\(ARGS\)", makefile, re.MULTILINE)
            if arguments[1] == "train":
                assert f"`{recipe}`" in (ROOT / "README.md").read_text("utf-8")
                assert "target accuracy" in invoke_cli(recipe.split())
        else:
            invoke_cli(arguments)
    assert len(read_rows("labels.csv")) == 1 + 36 and Path("ask.html").exists()
    create_frame().to_csv("last_year.csv", index=False)
    (new := create_frame(1, offset=0.5)).drop(columns="label").to_csv("this_year.csv", index=False)
    exec("".join(read_code_blocks("README.md", "python")), names := {})
    assert np.mean(names["predicted"] == new["label"]) > 0.9
    assert names["model"].weight.grad.abs().sum() > 0


@pytest.mark.slow
def test_guide_commands_and_export_code_run(workspace):
    outputs = []
    for arguments in read_commands("docs/guide.md"):
        if "--labels" in arguments:  # simulate the user's annotation
            header, *requested_rows = read_rows(labels_path := arguments[arguments.index("--labels") + 1])
            with open(labels_path, "w", newline="") as file:
                csv.writer(file).writerows(
                    [header, *([n, p, Path(p).name.split("_")[0]] for n, p, _ in requested_rows)]
                )
            outputs.append(invoke_cli(arguments))
        else:
            invoke_cli(arguments)
    assert requested_rows and ["95% interval" in output for output in outputs] == [True, True, False, True]
    assert "cross-fitted" in outputs[1] and "36 used for training" in outputs[2]  # no row is left to estimate
    assert Path("report.html").exists()

    path, label, _ = read_rows("labels.csv")[1]
    shutil.copy(path, "cat.jpg")
    (export_code,) = read_code_blocks("docs/runs.md", "python")
    exec(export_code, {"print": (printed := []).append})
    assert printed == [label]


@pytest.mark.slow
def test_compare_and_report_reuse_cached_embeddings(workspace, monkeypatch):
    summary = fastda.train(source="studio", target="phone", out="run", quiet=True).summary
    monkeypatch.setattr("fastda.encoders.runner._encode_micro_batch", None)
    assert ask_labels("run", out="ask.csv").eligible_count == round(summary["changed_share"] * 36 / 100) > 0
    Path("run/metrics.jsonl").unlink()  # skips the slow plots
    assert "t-SNE of the features" in report("run", "report.html").read_text("utf-8")


def run_example(name, monkeypatch, *arguments):
    monkeypatch.setattr("sys.argv", [name, *arguments])
    runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")


@pytest.mark.slow
def test_example_two_folders_exports_model(workspace, monkeypatch, capsys):
    run_example("two_folders.py", monkeypatch, "studio", "phone")
    assert Path(capsys.readouterr().out.split()[-1]).stat().st_size > 0


@pytest.mark.slow
def test_example_own_model_outperforms_source_only(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    run_example("own_model.py", monkeypatch)
    ((adapted, source_only),) = re.findall(
        r"([\d.]+)% of 898 images; without adaptation ([\d.]+)%", capsys.readouterr().out
    )
    assert float(adapted) > float(source_only) + 3


@pytest.mark.slow
def test_example_own_loop_outperforms_source_only(monkeypatch, capsys):
    run_example("own_loop.py", monkeypatch)
    source_only, adapted = map(float, re.findall(r"([\d.]+)%", capsys.readouterr().out))
    assert adapted > source_only + 5


@pytest.mark.slow
def test_example_estimator_outperforms_plain_classifier(monkeypatch, capsys):
    run_example("estimator.py", monkeypatch)
    adapted, plain = map(float, re.findall(r"([\d.]+)%", capsys.readouterr().out))
    assert adapted > plain + 5


def test_every_example_has_a_test():
    assert all(
        any(name.startswith(f"test_example_{path.stem}_") for name in globals()) for path in ROOT.glob("examples/*.py")
    )


@pytest.mark.slow
def test_generated_tables_are_up_to_date(monkeypatch):
    monkeypatch.chdir(ROOT)
    assert Cog().main(["cog", "--check", "--diff", "-P", *map(str, PAGES)]) == 0, "run `make docs`"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_documentation_links_resolve(page):
    prose = re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        linked = page.parent / file if file else page
        assert linked.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-").lower() for h in headings], f"{file}#{anchor}"
