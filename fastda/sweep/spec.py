"""Parses and validates a sweep file into the cells of its table. docs/scaling.md describes the format."""

import dataclasses
import math
import os
import random
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from fastda import methods
from fastda.config import recipes
from fastda.config.fields import Role, get_fields, get_setting_names, normalize_names, setting, validate_setting
from fastda.config.io import read_toml
from fastda.config.schema import Config
from fastda.errors import UserError, create_unknown_name_error
from fastda.methods import Method
from fastda.models import clip
from fastda.pipelines.datasets import location
from fastda.pipelines.datasets.named import DATASET_NAMES
from fastda.training.request import DATASET_ROLES, create_training_request, get_run_setting_names

RECIPES = {path.stem: path for path in sorted(Path(__file__).parents[1].glob("recipes/*.toml"))}
MAX_GRID_POINTS = 10_000
SELECTION_METRICS = ("nuclear_norm", "information", "silhouette", "target_labels")
Values = dict[str, Any]
DATASET_SETTINGS = [key for key in get_setting_names(Config, Role.DATA) if key not in ("data_root", "skip_bad_images")]
_SECTIONS = ("extends", "seeds", "settings", "grid", "tasks", "methods", "small")
_ROW_KEYS = ("method", "refines", "grid", "paper", "skip")
_RESERVED_SETTINGS = {"method": "[methods]", "seed": "seeds"} | dict.fromkeys(DATASET_ROLES, "[tasks]")


@dataclass(frozen=True)
class Options:
    title: str = setting("Sweep", "Heading of the result table.")
    note: str = setting("", "Footnote of the result table.")
    choose: str = setting("nuclear_norm", "Metric that selects a grid point.", choices=SELECTION_METRICS)
    samples: int | None = setting(None, "Number of points sampled from each grid.", ge=1, le=MAX_GRID_POINTS)
    per_gpu: int = setting(1, "Concurrent runs per GPU.", ge=1, le=64)


@dataclass(frozen=True, eq=False)
class Cell:
    """One method on one task."""

    row: str
    task: str
    settings: Values
    points: list[Values]  # grid points; a single empty one without a grid
    refines: "Cell | None"
    paper: float | None
    shared_fields: dict[str, dataclasses.Field[Any]]  # declarations of the settings given outside its row


@dataclass(frozen=True)
class Sweep:
    options: Options
    seeds: list[int]
    cells: list[Cell]
    overrides: Values  # settings from [small] and --set

    @property
    def has_grid(self) -> bool:
        return any(len(cell.points) > 1 for cell in self.cells)

    @property
    def cells_by_task(self) -> list[Cell]:
        """The cells sorted by task, so that each task's data is opened once."""
        tasks = list(dict.fromkeys(cell.task for cell in self.cells))
        return sorted(self.cells, key=lambda cell: tasks.index(cell.task))


def read_sweep(
    name: str,
    small: bool = False,
    overrides: Mapping[str, Any] | None = None,
    options: Mapping[str, Any] | None = None,
    rows: Sequence[str] = (),
    tasks: Sequence[str] = (),
) -> Sweep:
    """Parse and validate a sweep.

    Args:
        name: A built-in recipe or the path of a TOML file.
        small: Apply the file's [small] table.
        overrides: Settings that override those of every cell.
        options: Replacements for the file's top-level keys.
        rows, tasks: Glob patterns that select methods and tasks. Empty selects all.
    """
    toml = _load_document(name, Path(), ())
    small_table = dict(_get_table(toml, "small")) if small else {}
    if small and not small_table:
        raise UserError(f"{name} has no [small] table; shrink it with --set")
    forced = normalize_names(_get_table(small_table, "settings")) | normalize_names(overrides or {})
    toml |= {key: value for key, value in small_table.items() if key != "settings"} | dict(options or {})
    valid_keys = {*get_setting_names(Options), *_SECTIONS}
    for key in toml.keys() - valid_keys:
        raise UserError(f"{create_unknown_name_error('key', key, valid_keys)} Settings go under [settings].")
    parsed_options = Options(**{key: validate_setting(Options, key, toml[key]) for key in toml.keys() - set(_SECTIONS)})
    seeds = [validate_setting(Config, "seed", seed) for seed in _require_list(toml.get("seeds", [0]), "seeds")]
    cells = _build_cells(toml, forced, parsed_options.samples)
    rows = _match_names("method", rows, (cell.row for cell in cells))
    tasks = _match_names("task", tasks, (cell.task for cell in cells))
    selected = [cell for cell in cells if cell.row in rows and cell.task in tasks]
    if not selected:
        raise UserError(f"the sweep skips the methods {rows} on the tasks {tasks}")
    required = {*selected, *(cell.refines for cell in selected)}
    cells = [cell for cell in cells if cell in required]
    _check_declarations(cells)
    reported_overrides = _select_keys(forced, forced.keys() - {"device", "data_root"})
    return Sweep(parsed_options, list(dict.fromkeys(seeds)), cells, reported_overrides)


def get_dataset_names(values: Values) -> list[str]:
    """Return the name or path of every dataset in `values`."""
    dataset_values = [values[name] for name in DATASET_SETTINGS if values.get(name)]
    return [data for entry in dataset_values for data in ([entry] if isinstance(entry, str) else entry)]


def _load_document(name: str, base_directory: Path, visited: tuple[Path, ...]) -> Values:
    path = RECIPES.get(name, base_directory / os.path.expanduser(name)).resolve()
    if path.suffix != ".toml" and not path.is_file():
        raise UserError(f"{create_unknown_name_error('recipe', name, RECIPES)} No file has that name either.")
    if path in visited:
        raise UserError(f"{path} extends itself")
    toml = read_toml(path)
    base = _load_document(str(toml["extends"]), path.parent, (*visited, path)) if "extends" in toml else {}
    return _merge_tables(base, toml)


def _merge_tables(base: Any, override: Any) -> Any:
    if not (isinstance(base, dict) and isinstance(override, dict)):
        return override
    return base | {key: _merge_tables(base.get(key), value) for key, value in override.items()}


def _build_cells(toml: Values, forced: Values, samples: int | None) -> list[Cell]:
    rows, tasks = (
        {key: _get_table(_get_table(toml, section), key) for key in _get_table(toml, section)}
        for section in ("methods", "tasks")
    )
    if not (rows and tasks):
        raise UserError("a sweep needs at least one entry in [methods] and one in [tasks]")
    shared, grid = (normalize_names(_get_table(toml, key)) for key in ("settings", "grid"))
    tasks = {name: normalize_names(task) for name, task in tasks.items()}
    row_methods = {name: _resolve_method(name, row, rows) for name, row in rows.items()}
    task_settings = {key for task in tasks.values() for key in task if key not in DATASET_ROLES}
    _check_setting_names({*shared, *grid, *forced, *task_settings}, row_methods)
    cells: dict[tuple[str, str], Cell] = {}
    for name in sorted(rows, key=lambda name: "refines" in rows[name]):  # a refinement needs its parent's cells
        row, (method, cls) = rows[name], row_methods[name]
        paper_results = _parse_paper_results(name, row, tasks)
        skipped = _require_list(row["skip"], "skip") if "skip" in row else []
        for task in skipped:
            if str(task) not in tasks:
                raise create_unknown_name_error("task", str(task), tasks)
        accepted = set(recipes.get_declaring_classes(cls))
        if "refines" in row:  # a refinement inherits its parent's settings, except `select` and the EXECUTION ones
            inherited = get_run_setting_names(row_methods[row["refines"]][1])
            accepted -= inherited - get_run_setting_names(cls, Role.EXECUTION) - {"select"}
            accepted -= get_run_setting_names(cls, Role.MODEL)
        row_settings = normalize_names({key: value for key, value in row.items() if key not in _ROW_KEYS})
        row_grid, row_overrides = normalize_names(_get_table(row, "grid")), _select_keys(forced, accepted | {"steps"})
        _check_setting_names({*row_settings, *row_grid}, {name: row_methods[name]})
        for task, data in tasks.items():
            parent = cells.get((row.get("refines", ""), task))
            if task in skipped or ("refines" in row and not parent):
                continue
            try:
                values = _select_keys(shared | data, accepted) | row_settings | row_overrides
                axes = _select_keys(grid, accepted - row_settings.keys()) | row_grid
                axes = _select_keys(axes, axes.keys() - row_overrides.keys())
                points = [_validate_values(point, method, cls) for point in _sample_grid(axes, samples)]
                values = _validate_values(values, method, cls) if parent else _validate_task(values, method)
                for role, description in ((Role.MODEL, "model"), (Role.DATA, "data")) if parent else ():
                    if immutable := get_run_setting_names(cls, role) - {"method"} & {*values, *points[0]}:
                        raise UserError(f"refining keeps the run's {description}, so {min(immutable)} cannot change")
            except UserError as error:
                raise UserError(f"{name} on {task}: {error}") from None
            shared_names = ({*shared, *data, *grid} - {*row_settings, *row_grid} | {*row_overrides}) & accepted
            declarations = {key: _get_declaration(cls, key) for key in shared_names}
            cells[name, task] = Cell(name, task, values, points, parent, paper_results.get(task), declarations)
    return [cells[row, task] for row in rows for task in tasks if (row, task) in cells]


def _resolve_method(name: str, row: Values, rows: Mapping[str, Values]) -> tuple[str, type[Method]]:
    if "refines" not in row:
        method = str(row.get("method", name)).lower().replace("-", "_")
        if not methods.get_method_class(method).uses_source:
            raise UserError(f'{name} refines a trained run: give it refines = "the name of another method"')
        return method, methods.get_method_class(method)
    trained_row_names = [other for other in rows if "refines" not in rows[other]]
    if row["refines"] not in trained_row_names:
        raise UserError(f"{name} must refine one of the sweep's trained methods ({', '.join(trained_row_names)})")
    if row.get("method", "dirt_t") != "dirt_t":
        raise UserError(f"{name} refines a run, so method must be dirt_t, not {row['method']!r}")
    return "dirt_t", methods.DirtT


def _check_setting_names(names: set[str], row_methods: Mapping[str, tuple[str, type[Method]]]) -> None:
    """Raise unless each of `names` is allowed in a sweep and is declared by at least one of `row_methods`."""
    for name in sorted(names):
        if name == "minutes":
            raise UserError("a sweep takes steps, not minutes: the step count would depend on the machine's load")
        if name in _RESERVED_SETTINGS:
            raise UserError(f"in a sweep, {name} is given by {_RESERVED_SETTINGS[name]}")
        if not any(name in recipes.get_declaring_classes(cls) for _, cls in row_methods.values()):
            method, cls = next(iter(row_methods.values()))
            recipes.validate_settings({name: None}, cls, method)  # raises, with the nearest name


def _get_declaration(cls: type[Method], name: str) -> dataclasses.Field[Any]:
    """Return the field that declares `name`. For the settings that DIRT-T inherits, this is VADA's field."""
    if cls is methods.DirtT and name in methods.DirtT.get_inherited_settings(methods.METHODS["vada"]):
        cls = methods.METHODS["vada"]
    return get_fields(Config, cls.Settings)[name]


def _check_declarations(cells: Sequence[Cell]) -> None:
    """Raise if one shared value would apply to two different settings of the same name."""
    first_cell: dict[tuple[str, str], Cell] = {}
    for cell in cells:
        for name, declaration in sorted(cell.shared_fields.items()):
            if (other := first_cell.setdefault((cell.task, name), cell)).shared_fields[name] is not declaration:
                raise UserError(f"{name} names different settings in {other.row} and {cell.row}; set it per row")


def _validate_task(values: Values, method: str) -> Values:
    if not {"source", "target"} <= values.keys():
        raise UserError("a task needs a source and a target")
    for name in (*DATASET_SETTINGS, "model"):
        source_list = name in ("source", "further_sources") and isinstance(values.get(name), list) and values[name]
        if not all(isinstance(entry, str) for entry in source_list or [values.get(name, "")]):
            raise UserError(f"{name} must be a string, not {values[name]!r}")
    values = {"data_root": Config.data_root} | values | {"method": method}
    return _make_paths_absolute(create_training_request(values, None, None).settings)


def _validate_values(values: Values, method: str, cls: type[Method]) -> Values:
    return _make_paths_absolute(recipes.validate_settings(values, cls, method))


def _make_paths_absolute(values: Values) -> Values:
    """Make the paths in `values` absolute, because workers have different working directories."""

    def make_absolute(data: Any) -> Any:
        if isinstance(data, tuple):
            return tuple(map(make_absolute, data))
        return data if data in DATASET_NAMES else location.make_absolute(data)

    paths = {name: make_absolute(values[name]) for name in (*DATASET_SETTINGS, "weights") if name in values}
    if "weights" in paths and not os.path.exists(paths["weights"]):  # concatenated encoders join their weights with "+"
        paths["weights"] = "+".join(map(location.make_absolute, paths["weights"].split("+")))
    if isinstance(encoder := values.get("encoder"), str):
        paths["encoder"] = "+".join(map(clip.make_absolute, encoder.split("+")))
    if "data_root" in values:
        paths["data_root"] = os.path.abspath(os.path.expanduser(values["data_root"]))
    return values | paths


def _sample_grid(axes: Values, samples: int | None) -> list[Values]:
    """Return all points of the grid `axes`, or a deterministic sample of `samples` points."""
    axes = {name: _require_list(values, f"the grid of {name}") for name, values in axes.items()}
    total = math.prod(map(len, axes.values()))
    if total > MAX_GRID_POINTS and not samples:
        raise UserError(f"the grid has {total:,} points, over {MAX_GRID_POINTS:,}; set samples = N to subsample it")
    indices, generator = set(range(total) if total <= (samples or total) else ()), random.Random(0)
    while len(indices) < min(total, samples or total):  # a larger sample is a superset of a smaller one
        indices.add(generator.randrange(total))
    points: list[Values] = []
    for index in sorted(indices):
        points.append({})
        for name, values in axes.items():
            index, position = divmod(index, len(values))
            points[-1][name] = values[position]
    return points


def _parse_paper_results(name: str, row: Values, tasks: Mapping[str, Values]) -> dict[str, float]:
    results = _require_list(row["paper"], "paper") if "paper" in row else []
    if len(results) > len(tasks) or not all(isinstance(result, int | float) for result in results):
        raise UserError(f"paper of {name} must be numbers or nan in the order of the tasks, not {results}")
    return {task: float(result) for task, result in zip(tasks, results, strict=False) if math.isfinite(result)}


def _match_names(category: str, patterns: Sequence[str], candidates: Iterable[str]) -> list[str]:
    names, selected = list(dict.fromkeys(candidates)), []
    for pattern in patterns or ["*"]:
        matches = [pattern] if pattern in names else [n for n in names if fnmatchcase(n.lower(), pattern.lower())]
        if not matches:
            raise create_unknown_name_error(category, pattern, names)
        selected += matches
    return selected


def _select_keys(values: Values, names: set[str]) -> Values:
    return {name: value for name, value in values.items() if name in names}


def _get_table(parent_table: Values, key: str) -> Values:
    if not isinstance(table := parent_table.get(key, {}), dict):
        raise UserError(f"{key} must be a table, not {table!r}")
    return table


def _require_list(values: Any, description: str) -> list[Any]:
    if not (isinstance(values, list) and values):
        raise UserError(f"{description} must be a list with at least one item, not {values!r}")
    return values
