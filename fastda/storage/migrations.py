"""Upgrades checkpoints of earlier formats in memory. Every released format must stay readable."""

from typing import Any

import torch


def migrate_checkpoint(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Return `checkpoint` in the current format, by applying the migration of each format in turn."""
    while migrate := _MIGRATIONS.get(checkpoint["format"]):
        checkpoint = migrate(checkpoint)
    return checkpoint


def _migrate_format_1(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Format 1 had square RGB inputs with a centre crop, and stored only the size of each dataset."""
    preprocess = dict(checkpoint["preprocess"], crop_mode="square", upper_byte=True)
    preprocess["shape"] = (3, preprocess["size"], preprocess.pop("size"))
    fingerprints = {role: {"size": size} for role, size in checkpoint["data"].items()}
    artifacts: dict[str, Any] = {"baseline": {}, "source_summary": {}, "known_classes": {}, "guess": {}}
    updates = {"format": 2, "asked": list(checkpoint["config"]), "preprocess": preprocess, "data": fingerprints}
    return checkpoint | updates | {"front": {}, "numbers": [], "encoder": None, "groundwork": artifacts}


def _migrate_format_2(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Format 2 had one pseudo-label per row instead of a teacher, and its standardisation was linear throughout."""
    artifacts = checkpoint["groundwork"] | {"teacher": [], "class_embeddings": {}}
    artifacts |= {"source_network": {}, "source_standardiser": {}}
    artifacts["source_summary"] = {key: x for key, x in artifacts["source_summary"].items() if key != "low_scores"}
    if guess := artifacts["guess"]:
        artifacts["guess"] = guess | {"labels": guess["labels"][:, None]}
    front = checkpoint["front"] and checkpoint["front"] | {"linear_range": torch.tensor(torch.finfo(torch.float32).max)}
    updates = {"format": 3, "baseline_training": None, "trained_samples": None, "table": None, "annotations": None}
    # The teacher replaces the copy of the source-only model that VADA and Co-DA were distilled from.
    weights = {key: x for key, x in checkpoint["training"]["weights"].items() if not key.startswith("holding.")}
    updates["training"] = checkpoint["training"] | {"weights": weights}
    return checkpoint | updates | {"front": front, "groundwork": artifacts}


_MIGRATIONS = {1: _migrate_format_1, 2: _migrate_format_2}  # by the format that they read
