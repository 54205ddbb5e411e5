"""Snapshots a method's Python state. A graph replay does not repeat changes to it, so they must be detected."""

import contextlib
import dataclasses
import inspect
import operator
import pickle
import random
from collections.abc import Callable, Container, Mapping
from functools import partial
from numbers import Number
from types import CellType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

_MODULE_INTERNALS = vars(nn.Module()).keys() - {"_buffers"}
_MAX_CONTAINER_LENGTH = 1000  # longer lists and dicts are treated as data and not traversed
_MISSING = object()


class _Scope(NamedTuple):
    """Accessors and a saved copy of a collection of named values: an object, list, dict, globals or closure cell."""

    label: str  # format string with one field for a value's key
    read: Callable[[], dict[Any, Any]]
    write: Callable[[dict[Any, Any]], object]
    saved: dict[Any, Any]


class _GeneratorState(NamedTuple):
    label: str
    read: Callable[[], Any]
    write: Callable[[Any], object]
    saved: Any


class HostState:
    """A snapshot of a method's module attributes, the globals and closures that its class references, and host RNGs."""

    def __init__(self, method: nn.Module) -> None:
        self.scopes: list[_Scope] = []
        self.generators: list[_GeneratorState] = []
        self._visited: set[int] = set()
        self._add_rng("Python's global RNG", random.getstate, random.setstate)
        self._add_rng("NumPy's global RNG", np.random.get_state, np.random.set_state)
        for name, module in method.named_modules(prefix=type(method).__name__):
            self._add_object(name, module)
        for cls in type(method).__mro__[: type(method).__mro__.index(nn.Module)]:
            self._add_class(cls)

    def find_changed_value(self, input_ids: Container[int] | None = None) -> str | None:
        """Return the name of a value that differs from the snapshot, or None.

        If `input_ids` is given, a replaced object counts only if its `id` is in `input_ids`.
        """
        for label, read, _, saved in self.scopes:
            current = read()
            if len(current) == len(saved) and all(map(operator.is_, current.values(), saved.values())):
                continue
            for key in [*saved, *current]:
                old, new = saved.get(key, _MISSING), current.get(key, _MISSING)
                if old is not new and _is_relevant_change(old, new, input_ids):
                    return label.format(key)
        return None

    def find_advanced_generator(self) -> str | None:
        """Return the name of an RNG whose state differs from the snapshot, or None."""
        return next((g.label for g in self.generators if pickle.dumps(g.read()) != pickle.dumps(g.saved)), None)

    def restore(self) -> None:
        for _, read, write, saved in self.scopes:
            current = read()
            if current.keys() != saved.keys() or not all(map(operator.is_, current.values(), saved.values())):
                write(saved)
        for generator in self.generators:
            generator.write(generator.saved)

    def _add_rng(self, label: str, read: Callable[[], Any], write: Callable[[Any], object]) -> None:
        self.generators.append(_GeneratorState(label, read, write, read()))

    def _add_scope(self, label: str, read: Callable[[], dict], write: Callable[[dict], object], package: str) -> None:
        self.scopes.append(scope := _Scope(label, read, write, read()))
        for key, value in scope.saved.items():
            if key not in _MODULE_INTERNALS and id(value) not in self._visited:
                self._visited.add(id(value))
                self._add_value(label.format(key if isinstance(key, str | int) else "..."), value, package)

    def _add_value(self, name: str, value: Any, package: str) -> None:
        """Traverse `value`. Objects from other packages, such as loggers, are skipped: restoring them is unsafe."""
        name = name.replace("{", "(").replace("}", ")")
        if isinstance(value, dict) and len(value) <= _MAX_CONTAINER_LENGTH:
            self._add_scope(name + "[{}]", partial(dict, value), partial(_restore_dict, value), package)
        elif isinstance(value, list) and len(value) <= _MAX_CONTAINER_LENGTH:
            write = value.__setitem__
            self._add_scope(
                name + "[{}]", lambda: dict(enumerate(value)), lambda s: write(slice(None), s.values()), package
            )
        elif type(value) is random.Random:
            self._add_rng(name, value.getstate, value.setstate)
        elif isinstance(value, np.random.RandomState):
            self._add_rng(name, value.get_state, value.set_state)
        elif isinstance(value, np.random.Generator):
            bit_generator = value.bit_generator
            self._add_rng(name, lambda: bit_generator.state, partial(setattr, bit_generator, "state"))
        elif isinstance(value, torch.Generator):
            self._add_rng(name, lambda: value.get_state().numpy(), lambda s: value.set_state(torch.from_numpy(s)))
        elif hasattr(value, "__dict__") and not isinstance(value, type | nn.Module | Tensor):
            is_record = isinstance(value, SimpleNamespace) or dataclasses.is_dataclass(value)
            if is_record or _get_package(value) == package:
                self._add_object(name, value)

    def _add_object(self, name: str, value: Any) -> None:
        self._add_scope(name + ".{}", vars(value).copy, partial(_restore_dict, vars(value)), _get_package(value))

    def _add_class(self, cls: type) -> None:
        package = cls.__module__.partition(".")[0]
        names = [name for name in vars(cls) if not name.startswith("__")]
        self._add_scope(cls.__name__ + ".{}", partial(_pick_keys, vars(cls), names), partial(_set_attrs, cls), package)
        for function in filter(inspect.isfunction, vars(cls).values()):
            scope = function.__globals__
            if used := [name for name in function.__code__.co_names if name in scope]:
                self._add_scope("{}", partial(_pick_keys, scope, used), scope.update, package)
            for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
                with contextlib.suppress(ValueError):  # the cell is empty
                    self._add_scope(name, partial(_read_cell, cell), partial(_set_attrs, cell), package)


def _get_package(value: Any) -> str:
    return type(value).__module__.partition(".")[0]


def _read_cell(cell: CellType) -> dict[str, Any]:
    return {"cell_contents": cell.cell_contents}


def _set_attrs(owner: object, saved: dict[str, Any]) -> None:
    for name, value in saved.items():
        setattr(owner, name, value)


def _pick_keys(scope: Mapping[str, Any], names: list[str]) -> dict[str, Any]:
    return {name: scope[name] for name in names}


def _restore_dict(container: dict[Any, Any], saved: dict[Any, Any]) -> None:
    for key in container.keys() - saved.keys():
        del container[key]
    container.update(saved)


def _is_relevant_change(old: Any, new: Any, input_ids: Container[int] | None) -> bool:
    if isinstance(old, Number | str) and isinstance(new, Number | str):
        return old != new
    if input_ids is None or isinstance(old, Number | str) or isinstance(new, Number | str):
        return True
    return id(old) in input_ids  # storing a tensor in an attribute is safe unless the next step reads it
