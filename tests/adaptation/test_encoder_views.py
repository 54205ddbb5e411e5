"""Runs on two encoders, one of which embeds the class names."""

import pytest

import fastda
from fastda.errors import UserError
from fastda.storage.checkpoint import read_checkpoint
from tests.support.clip import write_tiny_clip

pytestmark = pytest.mark.slow


@pytest.fixture
def encoder_names(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return [write_tiny_clip(tmp_path / f"clip{seed}", seed) for seed in (0, 1)]


def test_coda_restricts_later_hypotheses_to_one_encoder_each(encoder_names, image_directories, tmp_path):
    settings = image_directories | {"encoder": "+".join(encoder_names), "image_size": 32, "steps": 6, "quiet": True}
    run = fastda.train("coda", out=tmp_path / "run", **settings)
    weights = read_checkpoint(run.path)["training"]["average"]
    is_used = [weights[f"network.members.{h}.features.1.weight"].any(0).view(2, 16).any(1).tolist() for h in range(3)]
    assert is_used == [[True, True], [True, False], [False, True]]

    expected = {(name, encoder) for name in ("matched_linear_probe", "class_names") for encoder in encoder_names}
    assert expected < {(report["name"], report["encoder"]) for report in run.summary["teacher"]}
    refined = fastda.refine(run, target=image_directories["source"], steps=1, out=tmp_path / "refined", quiet=True)
    assert len(refined.summary["teacher"]) == len(run.summary["teacher"])
    with pytest.raises(UserError, match="split_encoders=true requires method=coda"):
        fastda.train("coda_bn", split_encoders=True, out=tmp_path / "shared", **settings)
