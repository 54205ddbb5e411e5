import functools

import numpy as np
import pytest
import timm
import torch

from fastda import methods
from fastda.config import recipes
from fastda.config.schema import flatten_settings
from fastda.pipelines import task as tasks
from fastda.pipelines.datasets import reading
from fastda.pipelines.datasets.base import DomainDataset
from fastda.sweep import spec
from fastda.sweep.runs import RunIndex, execute_run


@pytest.fixture(autouse=True)
def _stub_named_datasets(monkeypatch):
    def read_stub(name, root, split):
        side = 80 if ":" in name else 32  # only photo datasets have a domain suffix
        pixels = np.random.default_rng(len(split)).integers(0, 256, (6, side, side, 3), np.uint8)
        return DomainDataset(name, pixels, np.arange(6) % 3, ("a", "b", "c"))

    monkeypatch.setattr(reading, "read_named_dataset", read_stub)


@functools.cache
def open_cached_task(source, target):
    return tasks.open_task(source, target, None, ".")


def resolve_cell(cell):
    values = cell.settings
    task = open_cached_task(values["source"], values["target"])
    return flatten_settings(*recipes.apply_recipes(values, methods.get_method_class(values["method"]), task))


@pytest.mark.slow
@pytest.mark.extended
def test_every_sweep_recipe_loads_and_trains_one_step(tmp_path):
    """A run is trained only if it covers a new flag value, model, or zero or non-zero weight for its method."""
    torch.save(timm.create_model("test_resnet").state_dict(), tmp_path / "weights.pt")
    backbone = {"model": "test_resnet", "weights": str(tmp_path / "weights.pt"), "image_size": 32}
    seen, trained_methods = set(), set()
    for name in spec.RECIPES:
        assert spec.read_sweep(name, small=True).overrides["steps"] <= 1000
        runs = RunIndex(spec.read_sweep(name), tmp_path)
        for cell in runs.sweep.cells:
            base = resolve_cell(cell.refines or cell)
            for point in cell.points:
                values = base | point
                method = "dirt_t" if cell.refines else values["method"]
                keys = ("method", "model", "instance_norm") if cell.refines else values.keys() - {"source", "target"}
                features = {(method, k, values[k] if isinstance(values[k], str) else bool(values[k])) for k in keys}
                if features <= seen:
                    continue
                seen |= features
                tiny_settings = {
                    "steps": 3 if "source_phase" in values else 1,
                    "batch_size": 2,
                    "seed": 0,
                }  # reach each phase
                model = {"width": 8, "image_size": 8} if values["model"] in ("small", "large") else backbone
                run = runs.get_run(
                    (cell.refines.settings if cell.refines else cell.settings | point) | tiny_settings | model
                )
                if cell.refines:
                    execute_run(run)
                    run = runs.get_run(cell.settings | point | tiny_settings, run)
                execute_run(run)
                summary = run.read_json("summary.json")
                assert (summary["method"], summary["steps"]) == (method, tiny_settings["steps"]) and summary[
                    "skipped_steps"
                ] < 1
                trained_methods.add(method)
    assert trained_methods >= {"vada", "coda", "coda_bn", "coda_sh", "dirt_t", "dada", "rca", "source_only"}
    assert trained_methods >= {"adda", "mada", "tat", "att", "dsn", "gta"}


@pytest.mark.slow
def test_coda_search_matches_paper_table_and_grids():
    cells = {(cell.row, cell.task): cell for cell in spec.read_sweep("coda_search").cells}
    assert len(cells) == 2 * (6 * 6 + 3 * 5) + 4 + 3 + 4 + 1 and all(cell.paper for cell in cells.values())
    rows = ("VADA", "Co-DA sh", "Co-DA lambda_div=0", "Co-DA bn", "Co-DA + DIRT-T")
    assert [len(cells[row, "STL to CIFAR"].points) for row in rows] == [2, 6, 6, 24, 4]
    assert cells["Co-DA, IN", "MNIST to SVHN"].paper == 81.7
    for (row, _), cell in cells.items():
        values = resolve_cell(cell.refines or cell)
        assert (values["instance_norm"], values["steps"], values["image_size"]) == (row.endswith("IN"), 80_000, 32)


@pytest.mark.slow
def test_dada_recipes_match_paper_weights_and_averages():
    names = ("lambda_dsc", "lambda_dtc", "lambda_d", "lambda_svat", "lambda_tvat", "lambda_te", "lambda_dsa")
    columns = [resolve_cell(cell) for cell in spec.read_sweep("dada_table1", rows=["DADA"]).cells]
    default_weights = [1, 1, 1, 1, 1, 0.1, 0.1]
    assert [[column[name] for name in names] for column in columns] == [
        *[default_weights] * 4,
        [0.5, 1, 1, 0, 1, 1, 0.1],
        [1] * 6 + [0.1],
    ]
    assert {(column["lambda_dta"], column["vat_radius"], column["image_size"]) for column in columns} == {
        (0.1, 0.5, 224)
    }
    averages = {
        "dada_table1": {"ADDA": 82.9, "MADA": 85.2, "GTA": 86.5, "DADA": 88.0},
        "dada_table2": {"MADA": 85.8, "TAT": 88.9, "DADA": 89.3},
    }
    for recipe, rows in averages.items():
        actual = {row: np.mean([cell.paper for cell in spec.read_sweep(recipe, rows=[row]).cells]) for row in rows}
        assert actual == pytest.approx(rows, abs=0.07)
