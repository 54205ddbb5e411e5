"""Inference with a trained run: `load`, and the implementation of `fastda evaluate` and `fastda predict`."""

import csv
import functools
import io
import itertools
import logging
import os
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import ConcatDataset, TensorDataset
from tqdm import tqdm

from fastda.adaptation.calibration import LogitScale
from fastda.adaptation.open_set import UNKNOWN_LABEL, find_unknown_samples
from fastda.config.fields import build_settings, validate_setting
from fastda.config.schema import PYTHON_OBJECT, Config
from fastda.encoders import Encoder, encode_dataset, get_runner, run_encoder
from fastda.encoders.encoding import fix_value_range
from fastda.encoders.runner import Runner
from fastda.engine.device import choose_device
from fastda.errors import UserError
from fastda.labelling.cross_fitting import CrossFit
from fastda.models.architecture import build_architecture
from fastda.models.classifier import Classifier, flat
from fastda.models.foreign import UserModel
from fastda.models.standardisation import FeatureStandardiser
from fastda.pipelines.datasets import location
from fastda.pipelines.datasets.base import DomainDataset, FileList
from fastda.pipelines.datasets.identity import SampleIdentities, exclude_samples
from fastda.pipelines.loaders.data_loader import load_evaluation_batches
from fastda.pipelines.preprocess import Preprocess
from fastda.pipelines.spec import conform_dataset
from fastda.pipelines.task import Data, open_labelled, open_unlabelled
from fastda.storage import checkpoint
from fastda.storage.atomic_write import escape_csv_formula, open_editable
from fastda.storage.checkpoint import Checkpoint, copy_tensors, get_adapted_predictor, read_checkpoint
from fastda.storage.paths import expand_path
from fastda.storage.trained_samples import Provenance, read_trained_samples
from fastda.training.evaluation import MAX_PROBABILITY_COUNT, choose_batch_size

Examples = Data | DomainDataset | Tensor | np.ndarray | Image.Image
_EncodedBatch = tuple[Tensor, Callable[[Tensor], Tensor]]  # features, and a function from a row mask to fp32 features
log = logging.getLogger("fastda")
# Below this ratio of the top two uncalibrated probabilities, reduced precision may change the label.
MIN_TOP2_RATIO = 2.0
_FILES_PER_CHUNK = 16_384  # bounds the memory of the features that are read from the cache at once
_runner_cache: weakref.WeakKeyDictionary[Encoder, Runner] = weakref.WeakKeyDictionary()


class Outputs(NamedTuple):
    inputs: Tensor  # the input of the trained layers: for a model on vectors, the output of `FeatureStandardiser`
    features: Tensor
    probabilities: Tensor


class Model(nn.Module):
    """A run's classifier with its EMA weights. If the method trains several hypotheses, this is the first.

    `forward` maps float images [N, C, H, W], normalised as `preprocess` specifies, or vectors [N, D] to logits [N, K].
    The other methods accept a name, a path, a Dataset, a table, an array or one image, and preprocess it in batches.
    If the source was a table, they apply `table_schema`, and `forward` takes the vectors that it produces.
    """

    def __init__(self, network: Classifier, saved: Checkpoint, config: Config) -> None:
        super().__init__()
        self.network, self.preprocess, self.config = network, Preprocess(**saved["preprocess"]), config
        self.classes, self.class_ids = tuple(saved["classes"]), tuple(saved["numbers"])
        self.table_schema = saved["table"]
        self.class_prototypes = saved["groundwork"]["known_classes"]
        calibration = saved["predictor"].get("calibration")
        self.logit_scale = LogitScale(calibration["logit_scale"] if calibration else 1.0)
        self.cross_fit = CrossFit.from_checkpoint(saved)
        self._provenance = Provenance(
            config=saved["config"],
            classes=saved["classes"],
            numbers=saved["numbers"],
            trained_samples=saved["trained_samples"],
        )

    def forward(self, images: Tensor) -> Tensor:
        return self.logit_scale(self.network(images))

    def open_dataset(self, data: Data, data_root: str | None = None) -> DomainDataset:
        """Open `data` without labels. `data_root` defaults to that of the run."""
        return open_unlabelled(data, data_root or self.config.data_root, self.config.skip_bad_images, self.table_schema)

    def read_trained_samples(self, data_root: str | None = None) -> SampleIdentities | None:
        """Return the identities of the target samples whose labels trained the run, or None if there are none."""
        return read_trained_samples(self._provenance, data_root)

    def iter_batches(self, data: Examples, batch_size: int | None = None) -> Iterator[Tensor]:
        """Yield the preprocessed batches of `data`, in order and on the model's device."""
        batch_size = batch_size or choose_batch_size(self.preprocess, self._device, len(self.classes))
        dataset = self._open_examples(data)
        return load_evaluation_batches(dataset, self.preprocess, batch_size, self._device, self.config.loader)

    def probabilities(self, data: Examples, batch_size: int | None = None) -> Tensor:
        """Return probabilities [N, K] on the CPU, in the order of `classes`. The arguments are those of `predict`."""
        return torch.cat([batch.probabilities for batch in self.iter_outputs(data, batch_size)])

    def predict(self, data: Examples, batch_size: int | None = None, *, unknown: bool = False) -> list[str]:
        """Return the predicted class name of each sample.

        Args:
            data: A name, a path, a Dataset, an array of samples or one image.
            batch_size: The number of samples per batch. The default depends on the device.
            unknown: Enable open-set rejection: predict "unknown" for a sample that is far from every class.
        """
        return [name for name, _ in self.iter_predictions(data, batch_size, unknown)]

    def features(self, data: Examples, batch_size: int | None = None) -> Tensor:
        """Return the head's input features [N, D] on the CPU. The arguments are those of `predict`."""
        return torch.cat([batch.features for batch in self.iter_outputs(data, batch_size)])

    def iter_predictions(
        self, data: Examples, batch_size: int | None = None, unknown: bool = False, quiet: bool = True
    ) -> Iterator[tuple[str, float]]:
        """Yield each sample's class name and maximum probability. See `predict` and `iter_outputs` for arguments."""
        batches = self.iter_outputs(data, batch_size, quiet)
        if not unknown:
            for batch in batches:
                confidence, labels = batch.probabilities.max(1)
                yield from zip((self.classes[k] for k in labels.tolist()), confidence.tolist(), strict=True)
            return
        if not self.class_prototypes:
            raise UserError("--unknown requires a run on an encoder, or on vectors with linearly separable classes")
        if UNKNOWN_LABEL in self.classes:
            raise UserError(f"cannot use --unknown: the run already has a class named {UNKNOWN_LABEL!r}")
        columns = zip(*((batch.inputs, *batch.probabilities.max(1)) for batch in batches), strict=True)
        vectors, confidence, labels = map(torch.cat, columns)
        mask = find_unknown_samples(self.class_prototypes, vectors, labels).tolist()
        for k, probability, is_unknown in zip(labels.tolist(), confidence.tolist(), mask, strict=True):
            yield UNKNOWN_LABEL if is_unknown else self.classes[k], probability

    @torch.no_grad()
    def iter_outputs(self, data: Examples, batch_size: int | None = None, quiet: bool = True) -> Iterator[Outputs]:
        """Yield the outputs of each batch of `data`. `quiet` hides the encoder's progress bar.

        An encoder runs in reduced precision, and its features of image files are cached. Samples whose top two
        probabilities are within `MIN_TOP2_RATIO` are encoded again in fp32, so that the labels match those of `forward`
        and of an exported model.
        """
        layers, dataset = list(self.network.features), self._open_examples(data)
        if not isinstance(encoder := layers[0], Encoder):
            yield from (self._compute_outputs(layers, x) for x in self.iter_batches(dataset, batch_size))
            return
        encode = self._encode_files if isinstance(dataset.images, FileList) else self._encode_batches
        for vectors, encode_in_fp32 in encode(encoder, dataset, batch_size, quiet):
            outputs = self._compute_outputs(layers[1:], vectors)
            top1, top2 = outputs.probabilities.topk(2).values.unbind(1)
            if (is_ambiguous := top1 < MIN_TOP2_RATIO**self.logit_scale.scale * top2).any():
                vectors[is_ambiguous.to(self._device)] = encode_in_fp32(is_ambiguous)
                outputs = self._compute_outputs(layers[1:], vectors)
            yield outputs

    @torch.no_grad()
    def iter_cached_outputs(self, dataset: DomainDataset) -> Iterator[Outputs]:
        """Like `iter_outputs`, but also cache an encoder's features of arrays, and do not recompute any in fp32."""
        encoder, *layers = self.network.features
        if not isinstance(encoder, Encoder):
            yield from self.iter_outputs(dataset)
            return
        for vectors, _ in self._encode_files(encoder, self._open_examples(dataset), None, quiet=False):
            yield self._compute_outputs(layers, vectors)

    @property
    def _device(self) -> torch.device:
        return next(self.parameters()).device

    def _open_examples(self, data: Examples) -> DomainDataset:
        if isinstance(data, Image.Image):
            data = ConcatDataset([[data]])  # type: ignore[list-item]
        elif isinstance(data, Tensor | np.ndarray) and self.table_schema:
            data = data[None] if data.ndim == 1 else data
        elif isinstance(data, Tensor | np.ndarray):
            samples = data if isinstance(data, Tensor) else torch.from_numpy(np.array(data))
            data = TensorDataset(self._add_batch_dimension(samples))
        return conform_dataset(data if isinstance(data, DomainDataset) else self.open_dataset(data), self.preprocess)

    def _encode_files(
        self, encoder: Encoder, dataset: DomainDataset, batch_size: int | None, quiet: bool
    ) -> Iterator[_EncodedBatch]:
        """Encode `dataset` through the feature cache."""
        dataset = fix_value_range(dataset)

        def encode(indices: Tensor, mask: Tensor | slice, precision: str | None) -> Tensor:
            subset = dataset.subset(indices[mask].numpy())
            features = encode_dataset(encoder, subset, self._device, self.config.loader, quiet, precision)
            return torch.from_numpy(features).to(self._device)

        batch_size = batch_size or min(1024, max(MAX_PROBABILITY_COUNT // len(self.classes), 1))
        for chunk in torch.arange(len(dataset)).split(_FILES_PER_CHUNK):
            batches = zip(encode(chunk, slice(None), None).split(batch_size), chunk.split(batch_size), strict=True)
            yield from ((vectors, functools.partial(encode, indices, precision="fp32")) for vectors, indices in batches)

    def _encode_batches(
        self, encoder: Encoder, dataset: DomainDataset, batch_size: int | None, quiet: bool
    ) -> Iterator[_EncodedBatch]:
        """Encode `dataset` without the feature cache."""
        if (runner := _runner_cache.get(encoder)) is None or runner.device != self._device:
            runner = _runner_cache[encoder] = get_runner(encoder, self._device)

        def encode_in_fp32(images: Tensor, mask: Tensor) -> Tensor:
            return encoder(images[mask.to(images.device)])

        encoder_batches, batches = itertools.tee(self.iter_batches(dataset, batch_size or runner.batch_size))
        for vectors, images in zip(runner.each(encoder_batches), batches, strict=True):
            yield vectors, functools.partial(encode_in_fp32, images)

    def _compute_outputs(self, layers: list[nn.Module], x: Tensor) -> Outputs:
        inputs = hidden = layers[0](x)
        for layer in layers[1:]:
            hidden = layer(hidden)
        features = flat(hidden).to("cpu", copy=True)  # the head may modify its input in place
        probabilities = self.logit_scale(self.network.head(hidden)).softmax(-1).cpu()
        if not probabilities.isfinite().all():
            cause = "its run diverged; retrain with a lower lr" if x.isfinite().all() else "the input has NaN"
            raise UserError(f"the model's outputs contain NaN or Inf: {cause}")
        return Outputs(inputs.cpu() if self.config.vector_size else inputs, features, probabilities)

    def _add_batch_dimension(self, x: Tensor) -> Tensor:
        """Add a batch dimension to `x` if it is a single sample."""
        if x.dim() != 3 or self.preprocess.vectors:
            return x[None] if x.dim() == (1 if self.preprocess.vectors else 2) else x
        channel_counts = (3, 4, self.preprocess.channels)
        if x.shape[2] in (1, *channel_counts) and x.shape[2] != self.preprocess.width:  # [H,W,C]
            return x[None]
        if len(x) in channel_counts and len(x) > 1 and self.preprocess.grey is None and not x.is_floating_point():
            raise UserError(
                f"shape {list(x.shape)} is ambiguous: one colour image or a greyscale batch; pass [N,C,H,W]"
            )
        return x[None] if len(x) in channel_counts and not self.preprocess.grey else x


def load(
    run: str | os.PathLike[str],
    *,
    device: str | torch.device = "cpu",
    model: UserModel | None = None,
    skip_bad_images: bool = False,
    loader: str | None = None,
    baseline: bool = False,
    adapted: bool = False,
) -> Model:
    """Load the classifier of a run. Nothing is downloaded, and no stored code is executed.

    Args:
        run: The run directory.
        device: "cpu", "cuda", "cuda:N" or "auto".
        model: For a run with user-defined modules, the same (features, head). A run stores only their weights.
        skip_bad_images: Skip and report unreadable files during inference.
        loader: The data loader; "torch" disables DALI. The default is "torch" if the run used it, otherwise "auto".
        baseline: Load the run's source-only model.
        adapted: Load the adapted model, even if the run fell back to its source-only model.

    Returns:
        The classifier, in evaluation mode.
    """
    if baseline and adapted:
        raise UserError("baseline=True and adapted=True are mutually exclusive")
    loaded, saved = load_without_encoder(run, model, skip_bad_images, loader, baseline, adapted)
    if loaded.config.encoder:
        loaded.network.features.insert(0, run_encoder.load_run_encoder(expand_path(run), saved))
    return loaded.to(choose_device(str(device))).eval()


def load_without_encoder(
    run: str | os.PathLike[str],
    model: UserModel | None = None,
    skip_bad_images: bool = False,
    loader: str | None = None,
    baseline: bool = False,
    adapted: bool = False,
) -> tuple[Model, Checkpoint]:
    """Like `load` on the CPU, but omit the encoder, which takes seconds to load. Also return the checkpoint."""
    saved = read_checkpoint(run := expand_path(run))
    checkpoint.check_trained(saved, run)
    if (step := saved["training"]["step"]) < saved["config"]["steps"]:
        log.warning(
            f"{os.fspath(run)} is unfinished, at step {step:,} of {saved['config']['steps']:,}; "
            f"loading the weights of step {saved['predictor']['step']:,}"
        )
    values: dict[str, Any] = saved["config"] | ({"skip_bad_images": True} if skip_bad_images else {})
    loader = loader or ("torch" if values["loader"] == "torch" else "auto")
    values["loader"] = validate_setting(Config, "loader", loader)
    if baseline and not saved["groundwork"]["baseline"]:
        raise UserError(
            f"{os.fspath(run)} has no source-only model; train one with --method source_only, and pass both runs"
        )
    predictor = saved["predictor"]
    if baseline or (adapted and "set_aside" in predictor):
        predictor = get_adapted_predictor(predictor)  # also drops the calibration, which is that of other weights
    weights = saved["groundwork"]["baseline"] if baseline else predictor["weights"]
    return build_model(saved | {"config": values, "predictor": predictor | {"weights": weights}}, model), saved


def build_model(saved: Checkpoint, model: UserModel | None = None) -> Model:
    """Return the predictor of `saved` on the CPU, without its encoder. `model` is as for `load`."""
    config = build_settings(Config, saved["config"])
    with torch.random.fork_rng(devices=[]):
        network = build_architecture(config, len(saved["classes"]), model, pretrained=False).build()
    copy_tensors(network.state_dict(), saved["predictor"]["weights"])
    if config.vector_size:
        network.features.insert(0, standardiser := FeatureStandardiser(config.vector_size, config.directions))
        copy_tensors(standardiser.state_dict(), saved["front"])
    return Model(network, saved, config).eval()


def evaluate(model: Model, data: Data | None = None, data_root: str | None = None) -> dict[str, Any]:
    """Evaluate a model on a labelled dataset, as `fastda evaluate` does. Samples of `labelled_target` are excluded.

    Args:
        model: The result of `load`.
        data: A name, a path or a Dataset. The default is the run's evaluation dataset.
        data_root: The directory of the named datasets. The default is the run's `data_root`.

    Returns:
        The percentages `accuracy`, `class_mean_accuracy` and `per_class_accuracy`, which exclude absent classes; the
        dataset name `data`; and the sample counts `images` and `per_class_images`.
    """
    data = (model.config.target_test or model.config.target) if data is None else data
    if isinstance(data, str) and data == PYTHON_OBJECT:
        raise UserError("the run's target was a Dataset, which is not stored; pass an evaluation dataset with --data")
    root = data_root or model.config.data_root
    dataset = open_labelled(
        data, root, model.classes, model.config.skip_bad_images, model.class_ids, table_schema=model.table_schema
    )
    dataset = exclude_samples(dataset, model.read_trained_samples(root))
    if not len(dataset):
        raise UserError(
            f"no evaluation samples remain: every sample of {dataset.name} trained as part of labelled_target; "
            "pass a held-out dataset with --data"
        )
    assert dataset.labels is not None
    class_indices = {name: k for k, name in enumerate(model.classes)}
    predicted = np.fromiter((class_indices[name] for name, _ in _iter_with_progress(model, dataset)), np.int64)
    counts = np.bincount(dataset.labels, minlength=len(model.classes))
    correct = np.bincount(dataset.labels[predicted == dataset.labels], minlength=len(model.classes))
    present = np.flatnonzero(counts)
    per_class = {model.classes[k]: 100 * int(correct[k]) / int(counts[k]) for k in present}
    return {
        "data": dataset.name,
        "images": len(dataset),
        "accuracy": 100 * int(correct.sum()) / len(dataset),
        "class_mean_accuracy": sum(per_class.values()) / len(per_class),
        "per_class_accuracy": per_class,
        "per_class_images": {model.classes[k]: int(counts[k]) for k in present},
    }


def write_predictions(model: Model, data: Data, out: Path, data_root: str | None = None, unknown: bool = False) -> int:
    """Atomically write the CSV columns `path, label, confidence` for `data` to `out`, and return the row count."""
    dataset, out = model.open_dataset(data, data_root), expand_path(out)
    input_path = location.split_options(dataset.name)[0]
    if out.is_file() and os.path.exists(input_path) and out.samefile(input_path):
        raise UserError(f"{out} is the input manifest or table; choose another --out")
    with open_editable(out) as file:
        text = io.TextIOWrapper(file, encoding="utf-8", errors="surrogateescape", newline="")
        writer = csv.writer(text)
        writer.writerow(["path", "label", "confidence"])
        for i, (name, confidence) in enumerate(_iter_with_progress(model, dataset, unknown)):
            writer.writerow(
                [escape_csv_formula(dataset.get_path(i), "./"), escape_csv_formula(name), f"{confidence:.6f}"]
            )
        text.detach()
    return len(dataset)


def _iter_with_progress(model: Model, dataset: DomainDataset, unknown: bool = False) -> Iterator[tuple[str, float]]:
    predictions = model.iter_predictions(dataset, unknown=unknown, quiet=False)
    return iter(tqdm(predictions, total=len(dataset), unit="image", disable=None, leave=False))
