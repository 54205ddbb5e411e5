"""`fastda.encode` and `fastda encode`."""

import numpy as np
import pytest
import timm
from click.testing import CliRunner
from safetensors.torch import save_file

import fastda
from fastda.cli import cli
from fastda.errors import UserError
from fastda.pipelines.task import open_task


@pytest.mark.slow
def test_encode_writes_the_vectors_that_training_uses(image_directories, tmp_path, monkeypatch):
    save_file(timm.create_model("test_vit").state_dict(), weights := str(tmp_path / "vit.safetensors"))
    settings = {"encoder": "test_vit", "weights": weights, "image_size": 32}
    run = fastda.train(**image_directories, **settings, steps=1, out=tmp_path / "run", quiet=True)
    model = fastda.load(run)
    expected = model.network.features[0](next(model.iter_batches(image_directories["source"], 100)))
    monkeypatch.setattr("fastda.encoders.runner._encode_micro_batch", None)  # only the cache is read
    features = fastda.encode(image_directories["source"], **settings)
    np.testing.assert_allclose(features, expected.numpy(force=True), atol=0.02)

    flags = [f"--{name.replace('_', '-')}={value}" for name, value in (settings | {"out": tmp_path / "x.npz"}).items()]
    assert "30 vectors" in CliRunner().invoke(cli, ["encode", image_directories["source"], *flags]).output
    source = open_task(tmp_path / "x.npz", tmp_path / "x.npz", None, "data").source
    np.testing.assert_array_equal(source.array, features)
    with np.load(tmp_path / "x.npz") as archive:
        assert [path.split("/")[-2] for path in archive["paths"]] == [source.classes[k] for k in source.labels]


def test_encode_refuses_vectors_and_a_users_file(image_directories, tmp_path):
    np.savez(tmp_path / "mine.npz", features=np.eye(2))
    with pytest.raises(UserError, match="already contains feature vectors"):
        fastda.encode(tmp_path / "mine.npz")
    with pytest.raises(UserError, match="not from fastda"):
        fastda.encode(image_directories["source"], out=tmp_path / "mine.npz")
