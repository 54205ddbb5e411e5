"""Exports a trained model to one ONNX or `.pt2` file of standard operators, which runs without fastda."""

import contextlib
import copy
import io
import json
import logging
import os
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from fastda.errors import UserError, get_first_line
from fastda.inference import Model, load
from fastda.pipelines.datasets.values import UPPER_BYTE
from fastda.storage.atomic_write import open_atomic
from fastda.storage.paths import expand_path
from fastda.version import __version__

ONNX_OPSET = 18
_VERSION_KEY = "fastda_version"  # this metadata key marks a file that a later export may overwrite


class ExportedClassifier(nn.Module):
    """Maps images [N, C, H, W] in [0, 1], or feature vectors [N, D], to probabilities [N, K]."""

    mean: Tensor
    std: Tensor

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.network = (
            copy.deepcopy(nn.Sequential(model.network, model.logit_scale)).cpu().float().requires_grad_(False)
        )
        self.normalise = not (model.preprocess.by_dataset or model.preprocess.vectors)
        self.register_buffer("mean", torch.tensor(model.preprocess.mean).view(-1, 1, 1))
        self.register_buffer("std", torch.tensor(model.preprocess.std).view(-1, 1, 1))

    def forward(self, images: Tensor) -> Tensor:
        return self.network((images - self.mean) / self.std if self.normalise else images).softmax(-1)


def export(model: Model | str | os.PathLike[str], out: str | os.PathLike[str]) -> Path:
    """Export a model to FILE.onnx or FILE.pt2.

    If the run's Datasets returned normalised images, the exported model expects the same normalisation. If its
    source was a table, the model takes the prepared vectors, and the metadata has the `TableSchema` that defines them.

    Args:
        model: The result of `fastda.load`, or a run directory.
        out: The output file, whose suffix selects the format. An existing file is overwritten only if it is an export.

    Returns:
        `out`, as a Path.
    """
    out = expand_path(out)
    if out.suffix not in (".onnx", ".pt2"):
        raise UserError(f"out={out} must end in .onnx or .pt2")
    if out.is_dir() or (out.is_file() and out.stat().st_size and not _is_fastda_export(out)):
        raise UserError(f"{out} exists and is not a model that fastda exported; choose another --out")
    if not isinstance(model, Model):
        model = load(model)
    out.parent.mkdir(parents=True, exist_ok=True)
    with _suppress_exporter_warnings(), open_atomic(out) as file:
        program = _trace_module(ExportedClassifier(model).eval(), model.preprocess.shape)
        (_write_onnx if out.suffix == ".onnx" else _write_pt2)(program, build_metadata(model), file)
    return out


def build_metadata(model: Model) -> dict[str, str]:
    """Return the class names, the input format and the fastda version, each as a JSON string."""
    p, normalise = model.preprocess, not model.preprocess.by_dataset
    preprocess: dict[str, Any] = {"input": f"float32 {['N', *p.shape]}".replace("'", ""), "shape": p.shape}
    if not p.vectors:
        colour = {1: "grey", 3: "RGB"}.get(p.channels, "each channel")
        preprocess["input"] += f", {colour} from 0 to 1" if normalise else ", normalised as in training"
        preprocess |= {
            "size": p.size if p.height == p.width else None,
            "crop_fraction": p.crop_fraction,
            "crop_mode": p.crop_mode,
            "interpolation": p.interpolation,
            "reducing_gap": p.reducing_gap,
            "value_range": UPPER_BYTE if p.upper_byte else p.value_range,
            "normalisation_inside": {"mean": p.mean, "std": p.std} if normalise else None,
        }
    if model.table_schema:
        preprocess["table"] = model.table_schema
    metadata = {"classes": model.classes, "preprocess": preprocess, _VERSION_KEY: __version__}
    return {name: json.dumps(value) for name, value in metadata.items()}


def _trace_module(module: ExportedClassifier, shape: tuple[int, ...]) -> ExportedProgram:
    """Trace `module` at batch size 2, because tracing specialises on size 1, and verify it at sizes 1 and 3."""
    images = torch.rand(3, *shape, generator=torch.Generator().manual_seed(0))
    if not (expected := module(images)).isfinite().all():
        raise UserError("the model's outputs contain NaN or Inf: its run diverged; retrain with a lower lr")
    try:
        program = torch.export.export(module, (images[:2].clone(),), dynamic_shapes=({0: torch.export.Dim("batch")},))
        traced = program.module()
        for batch in (images[:1], images):
            torch.testing.assert_close(traced(batch), expected[: len(batch)], atol=1e-4, rtol=0)
    except Exception as error:  # the tracer raises many exception types
        raise UserError(f"the model cannot be exported: {_get_root_message(error)}") from error
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it contains local paths and the user's source code
    return program


def _write_pt2(program: ExportedProgram, metadata: dict[str, str], file: IO[bytes]) -> None:
    buffer = io.BytesIO()  # PyTorch's writer aborts the process when a write to a file fails
    torch.export.save(program, buffer, extra_files=metadata)
    file.write(buffer.getbuffer())


def _write_onnx(program: ExportedProgram, metadata: dict[str, str], file: IO[bytes]) -> None:
    from onnxscript import ir

    if (size := sum(tensor.nbytes for tensor in program.state_dict.values())) >= 2**31:
        raise UserError(f"the weights take {size / 2**30:.1f} GiB, over ONNX's limit of 2 GiB; export to .pt2")
    name = "images" if "size" in json.loads(metadata["preprocess"]) else "features"
    try:
        converted = torch.onnx.export(
            program, input_names=[name], output_names=["probabilities"], opset_version=ONNX_OPSET, verbose=False
        )
    except torch.onnx.OnnxExporterError as error:
        raise UserError(f"conversion to ONNX failed ({_get_root_message(error)}); export to .pt2") from error
    assert converted
    graph = converted.model.graph
    for value in (*graph.inputs, *graph.outputs):
        value.shape = ir.Shape(["batch", *list(value.shape or ())[1:]])
    for node in graph:
        node.metadata_props.clear()
    converted.model.metadata_props.update(metadata)
    file.write(converted.model_proto.SerializeToString())


def _is_fastda_export(path: Path) -> bool:
    if path.suffix == ".pt2":
        with contextlib.suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
            return any(name.endswith(f"/extra/{_VERSION_KEY}") for name in archive.namelist())
        return False
    import onnx
    from google.protobuf.message import DecodeError

    with contextlib.suppress(DecodeError):
        return any(entry.key == _VERSION_KEY for entry in onnx.load(path, load_external_data=False).metadata_props)
    return False


def _get_root_message(error: BaseException) -> str:
    """Return the first line of the innermost cause of `error`, which names the failing operator or source line."""
    return _get_root_message(error.__cause__) if error.__cause__ else get_first_line(error)


@contextlib.contextmanager
def _suppress_exporter_warnings() -> Iterator[None]:
    """Suppress the exporters' warnings about their internals and about operators that the model does not use."""
    with contextlib.ExitStack() as stack, warnings.catch_warnings(action="ignore", category=FutureWarning):
        for logger in map(logging.getLogger, ("torch.onnx", "onnxscript")):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        yield
