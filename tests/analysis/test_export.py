"""Export to ONNX and `.pt2`."""

import csv
import json
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn

import fastda
from fastda.errors import UserError
from fastda.export import export
from fastda.inference import write_predictions

# The example of docs/runs.md, in a process where importing fastda fails.
STANDALONE_SCRIPT = """
import json, sys
sys.modules["fastda"] = None
import numpy as np, onnxruntime, torch
from PIL import Image

stem, paths = sys.argv[1], sys.argv[2:]
extra = {"classes": "", "preprocess": ""}
module = torch.export.load(stem + ".pt2", extra_files=extra).module()
session = onnxruntime.InferenceSession(stem + ".onnx")
results = []
for entries, call in (
    (extra, lambda x: module(torch.from_numpy(x)).numpy()),
    (session.get_modelmeta().custom_metadata_map, lambda x: session.run(None, {"images": x})[0]),
):
    classes, size = json.loads(entries["classes"]), json.loads(entries["preprocess"])["size"]
    pixels = np.stack([Image.open(p).convert("RGB").resize((size, size), Image.BILINEAR) for p in paths])
    images = pixels.transpose(0, 3, 1, 2).astype(np.float32) / 255
    rows = np.concatenate([call(images[:1]), call(images[1:])])
    results.append([[classes[row.argmax()], float(row.max())] for row in rows])
print(json.dumps(results))
"""


@pytest.fixture(scope="module")
def exported_paths(run, tmp_path_factory):
    stem = tmp_path_factory.mktemp("export") / "model"
    return [export(run, stem.with_suffix(suffix)) for suffix in (".onnx", ".pt2")]


def run_exported_model(path, images):
    if path.suffix == ".pt2":
        return torch.export.load(path).module()(images)
    return torch.from_numpy(onnxruntime.InferenceSession(path).run(None, {"images": images.numpy()})[0])


@pytest.mark.slow
def test_exported_models_match_predict_without_importing_fastda(run, data, exported_paths, tmp_path):
    write_predictions(fastda.load(run), data / "unlabelled", tmp_path / "p.csv")
    rows = list(csv.DictReader((tmp_path / "p.csv").read_text("utf-8").splitlines()))
    assert len({row["label"] for row in rows}) == 3
    command = [
        sys.executable,
        "-c",
        STANDALONE_SCRIPT,
        exported_paths[0].with_suffix(""),
        *(row["path"] for row in rows),
    ]
    results = json.loads(subprocess.run(command, cwd=tmp_path, check=True, stdout=subprocess.PIPE).stdout)
    assert len(results) == 2
    for result in results:
        assert [label for label, _ in result] == [row["label"] for row in rows]
        assert [p for _, p in result] == pytest.approx([float(row["confidence"]) for row in rows], abs=1e-4)


@pytest.mark.slow
def test_exported_files_contain_only_standard_operators_and_no_local_paths(exported_paths):
    model = onnx.load(exported_paths[0])
    onnx.checker.check_model(model, full_check=True)
    assert {node.domain for node in model.graph.node} == {""} and not model.functions
    calls = [node.target for node in torch.export.load(exported_paths[1]).graph.nodes if node.op == "call_function"]
    assert {call.namespace for call in calls} == {"aten"}
    assert not any(fastda.__path__[0].encode() in path.read_bytes() for path in exported_paths)


@pytest.mark.slow
@pytest.mark.parametrize("suffix", [".onnx", ".pt2"])
def test_export_refuses_to_overwrite_other_files(run, exported_paths, tmp_path, suffix):
    user_file = tmp_path / f"user_file{suffix}"
    if suffix == ".pt2":
        torch.save({}, user_file)
    else:
        onnx.save(onnx.helper.make_model(onnx.helper.make_graph([], "user_graph", [], [])), user_file)
    for content in (user_file.read_bytes(), b"some notes"):
        user_file.write_bytes(content)
        with pytest.raises(UserError, match="not a model that fastda exported"):
            export(run, user_file)
        assert user_file.read_bytes() == content
    with pytest.raises(UserError, match="not a run directory"):  # the overwrite check passed
        export(tmp_path, exported_paths[0].with_suffix(suffix))
    with pytest.raises(UserError, match="must end in"):
        export(run, run / "checkpoint.pt")


@pytest.mark.slow
def test_export_matches_user_model_with_instance_norm_and_normalised_dataset(train, tmp_path):
    modules = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Flatten()), nn.Linear(144, 3)
    images = torch.randn(5, 3, 8, 8)
    data = torch.utils.data.TensorDataset(images, torch.arange(5) % 3)
    model = fastda.load(
        train("user_model", model=modules, width=None, instance_norm=True, source=data, target=data), model=modules
    )
    for suffix in (".onnx", ".pt2"):
        actual = run_exported_model(export(model, tmp_path / f"user_model{suffix}"), images)
        torch.testing.assert_close(actual, model.probabilities(images), atol=1e-5, rtol=0)


@pytest.mark.slow
def test_export_rejects_data_dependent_control_flow(run, tmp_path):
    class DataDependentBranch(nn.Module):
        def forward(self, x):
            return x if x.sum() > 0 else -x

    model = fastda.load(run)
    model.network.head.append(DataDependentBranch())
    with pytest.raises(UserError, match="cannot be exported"):
        export(model, tmp_path / "branch.pt2")
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_export_includes_backbone_input_normalisation(train, data, tmp_path):
    import timm

    torch.save(timm.create_model("test_resnet").state_dict(), tmp_path / "weights.pt")
    settings = {"model": "test_resnet", "weights": tmp_path / "weights.pt", "width": None, "image_size": 32}
    model = fastda.load(train("resnet", **settings))
    model.preprocess = type(model.preprocess)(32, mean=(0.1, 0.4, 0.6), std=(0.2, 0.3, 0.5))
    pixels = np.random.default_rng(0).integers(0, 256, (3, 32, 32, 3), np.uint8)
    actual = run_exported_model(
        export(model, tmp_path / "resnet.pt2"), torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255
    )
    torch.testing.assert_close(actual, model.probabilities(pixels), atol=1e-5, rtol=0)
