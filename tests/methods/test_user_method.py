"""Runs the example in docs/methods.md."""

import json
import re
import runpy
from functools import partial
from pathlib import Path

import fastda

DOC_PATH = Path(__file__).parents[2] / "docs" / "methods.md"


def test_documented_custom_method_trains_resumes_and_predicts(tmp_path, monkeypatch):
    (code,) = re.findall(r"```python\n(.*?)```", DOC_PATH.read_text("utf-8"), re.DOTALL)
    (tmp_path / "coral.py").write_text(code)
    train = fastda.train
    monkeypatch.setattr(fastda, "train", partial(train, steps=3, width=4, batch_size=8, out=tmp_path / "run"))
    namespace = runpy.run_path(str(tmp_path / "coral.py"), run_name="__main__")
    run = train(namespace["Coral"], resume=namespace["run"], steps=5, quiet=True)

    last_record = json.loads((run.path / "metrics.jsonl").read_text().splitlines()[-1])
    assert last_record["step"] == 5 and last_record["loss/coral"] > 0
    assert "trade_off = 10.0" in (run.path / "config.toml").read_text()
    assert abs(fastda.evaluate(fastda.load(run))["accuracy"] - run.summary["target_accuracy"]) < 0.5
