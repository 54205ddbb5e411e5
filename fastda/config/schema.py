"""The settings common to all methods.

A field's default is also the value assumed for a stored run that lacks the setting. Defaults for new runs are in
defaults.toml.
"""

import dataclasses
from dataclasses import dataclass
from typing import Any

from fastda.config.fields import Role, setting

PYTHON_OBJECT = "<given in Python>"  # stored in place of a Dataset or a module
MODEL, DATA, EXECUTION = Role.MODEL, Role.DATA, Role.EXECUTION


@dataclass(frozen=True)
class Config:
    method: str = setting("coda_bn", "Name of the adaptation method.", role=MODEL)

    source: str = setting("digits", "Labelled source dataset: a name or a path.", role=DATA)
    further_sources: tuple[str, ...] | None = setting(None, "Additional labelled source datasets.", role=DATA)
    target: str = setting("digits_photo", "Target dataset. Its labels, if any, are not trained on.", role=DATA)
    target_test: str | None = setting(None, "Labelled target dataset, used for evaluation only.", role=DATA)
    labelled_target: str | None = setting(None, "Labelled target samples, for training only.", role=DATA)
    data_root: str = setting("data", "Directory where named datasets are stored or downloaded.", role=DATA)
    skip_bad_images: bool = setting(False, "Skip unreadable files instead of failing.", role=DATA)
    augment: bool = setting(False, "Apply a random resized crop and a horizontal flip.")

    image_size: int = setting(32, "Longer side of the input, in pixels.", role=MODEL, ge=1, le=4096)
    aspect: float = setting(1.0, "Width divided by height of the network's input.", role=MODEL, gt=0)
    channels: int = setting(3, "Number of input channels.", role=MODEL, ge=1)
    vector_size: int | None = setting(None, "Dimension of a feature vector.", role=MODEL, ge=1)
    directions: bool = setting(False, "L2-normalise vectors instead of standardising each column.", role=MODEL)

    encoder: str | None = setting(None, "Frozen timm or open_clip networks, joined by +.", role=MODEL)
    model: str = setting("small", "Trainable network: small, large, fast, mlp or a timm name.", role=MODEL)
    weights: str | None = setting(None, "File of pretrained weights for the backbone or encoder.", role=MODEL)
    width: int | None = setting(None, "Channels in block 1, or hidden units of mlp.", role=MODEL, ge=1, le=4096)
    bottleneck: int = setting(0, "Units of a backbone's bottleneck; 0 for none.", role=MODEL, le=16_384)
    head_width: int = setting(0, "Hidden units of a backbone's head; 0 for none.", role=MODEL, le=16_384)
    instance_norm: bool = setting(True, "Apply instance normalisation to the input.", role=MODEL)
    vat_on_features: bool = setting(False, "VAT perturbs the features instead of the input.")
    estimate_shares: bool = setting(False, "Estimate the target's class prior, to correct for label shift.")
    source_noise: float = setting(
        0.0, "Input noise of the source-only model on vectors, in nearest-neighbour distances."
    )
    lambda_b: float = setting(0.0, "On pixels, the initial ratio of pseudo-labelled rows to source rows.")
    fall_back: bool = setting(False, "Predict with the source-only model if the teacher rates it higher.")

    steps: int = setting(80_000, "Number of training steps.", ge=1, lt=2**31)
    minutes: float | None = setting(None, "Time budget from which steps is estimated.", gt=0)
    batch_size: int = setting(64, "Samples per domain, rank and step.", ge=2, le=4096)
    seed: int = setting(0, "Seed of the initial weights, the batches and all noise.", lt=2**32)
    optimizer: str = setting("adam", "Optimiser; apex is NVIDIA's FusedAdam.", choices=("adam", "sgd", "muon", "apex"))
    lr: float = setting(1e-3, "Base learning rate.", gt=0)
    lr_decay: float = setting(0.0, "The learning rate is lr * (1 + lr_decay * progress) ** -0.75.")
    warmup: float = setting(0.0, "Initial fraction of the run with a linear learning-rate warmup.", le=1)
    cooldown: float = setting(0.0, "Final fraction of the run with a linear learning-rate decay.", le=1)
    backbone_rate: float = setting(1.0, "Learning-rate multiplier of a backbone or user-defined features.")
    muon_rate: float = setting(10.0, "Learning-rate multiplier of the weights that Muon trains.")
    beta1: float = setting(0.5, "Decay of Adam's first moment.", lt=1)
    beta2: float = setting(0.999, "Decay of Adam's second moment.", lt=1)
    momentum: float = setting(0.9, "Momentum of SGD and Muon.", lt=1)
    nesterov: bool = setting(False, "Use Nesterov momentum in SGD.")
    weight_decay: float = setting(0.0, "L2 penalty coefficient; with muon, for the hidden layers only.")
    average_decay: float = setting(0.998, "Decay of the EMA weights, which are evaluated and predict.", lt=1)
    statistics_decay: float = setting(0.99, "Decay of the batch-norm running statistics.", lt=1)
    select: str = setting(
        "last", "Checkpoint criterion.", choices=("last", "information", "nuclear_norm", "target_labels")
    )
    amp: bool = setting(False, "Mixed precision: bf16, or fp16 with loss scaling on a GPU before Ampere.")
    baseline: bool = setting(False, "First train a source-only model, for comparison and for the teacher.")

    log_every: int = setting(100, "Steps between log records.", role=EXECUTION, ge=1)
    # Unless `select` is "last", this also determines the candidate checkpoints, and a sweep then includes it in the run
    # identity. It never changes the training trajectory, so a resumed run may change it.
    eval_every: int | None = setting(None, "Steps between evaluations.", role=EXECUTION, ge=1)
    eval_images: int | None = setting(None, "Sample count of an interim evaluation.", role=EXECUTION, ge=1)
    checkpoint_every: int | None = setting(None, "Steps between checkpoints.", role=EXECUTION, ge=1)

    device: str = setting("auto", "auto, cpu, cuda or cuda:N.", role=EXECUTION)
    loader: str = setting("auto", "Data loader.", role=EXECUTION, choices=("auto", "resident", "dali", "torch"))
    deterministic: bool = setting(False, "Make GPU runs bitwise reproducible.", role=EXECUTION)
    graph: bool = setting(True, "Replay the step as one CUDA graph.", role=EXECUTION)
    streams: bool = setting(True, "Use a CUDA stream per hypothesis and for its VAT passes.", role=EXECUTION)
    stack: bool = setting(False, "Batch the hypotheses that share weights in one pass.", role=EXECUTION)
    reuse_stem: bool = setting(True, "Reuse the clean pass's stem in VAT's power iteration.", role=EXECUTION)
    share_stem: bool = setting(True, "Run layers shared by the hypotheses once.", role=EXECUTION)
    conv: str = setting("auto", "Backend of 3x3 convolutions.", role=EXECUTION, choices=("auto", "triton", "cudnn"))

    @property
    def spatial_size(self) -> tuple[int, int]:
        """The height and width of the network's input, in pixels."""
        short_side = max(round(self.image_size * min(self.aspect, 1 / self.aspect)), 1)
        return (short_side, self.image_size) if self.aspect >= 1 else (self.image_size, short_side)


def flatten_settings(config: Config, method_settings: Any) -> dict[str, Any]:
    """Return the non-None settings of both dataclasses, keyed by the names that `--set` accepts."""
    values = dataclasses.asdict(config) | dataclasses.asdict(method_settings)
    return {name: value for name, value in values.items() if value is not None}
