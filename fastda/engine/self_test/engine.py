"""Adds the self-test to the engine: each phase starts by selecting a validated execution mode."""

import contextlib
import logging
import os
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import torch

from fastda.engine.host_state import HostState
from fastda.engine.mode import EAGER_REFERENCE, ExecutionMode
from fastda.engine.self_test import cache
from fastda.engine.self_test.runner import SelfTest, SelfTestResult
from fastda.engine.step import Engine
from fastda.methods.base import Method

log = logging.getLogger("fastda")
_forced_engines: ContextVar[list[Engine] | None] = ContextVar("forced_engines", default=None)


@contextlib.contextmanager
def force_self_test() -> Iterator[list[Engine]]:
    """Make engines created in this context run the self-test on any device, even if cached. Yields those engines."""
    engines: list[Engine] = []
    token = _forced_engines.set(engines)
    try:
        yield engines
    finally:
        _forced_engines.reset(token)


def requires_self_test(device: torch.device) -> bool:
    """A CPU step is the eager reference itself, so it needs no self-test."""
    return device.type == "cuda"


def create_engine(method: Method, *args: Any, **kwargs: Any) -> Engine:
    """Create the engine for `method`, with the self-test if its device requires it. The arguments are `Engine`'s."""
    if (forced_engines := _forced_engines.get()) is not None:
        forced_engines.append(engine := SelfTestingEngine(method, *args, **kwargs))
        return engine
    engine_class = SelfTestingEngine if requires_self_test(next(method.parameters()).device) else Engine
    return engine_class(method, *args, **kwargs)


class SelfTestingEngine(Engine):
    """An engine that validates and captures its step at the start of each phase, and falls back to a slower mode."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.mode = self.mode._replace(graph=self.device.type == "cuda" and self.config.graph)
        self._is_forced = _forced_engines.get() is not None
        self._tested_phase: int | None = None
        self._reference_name: str | None = None
        self._fallbacks: list[dict[str, Any]] = []
        self._watched_state: HostState | None = None  # `before_step` must not modify it while a graph is in use

    @property
    def needs_self_test(self) -> bool:
        return self._tested_phase != self.phase

    def get_execution_report(self) -> dict[str, Any]:
        outcome = {"checked_against": self._reference_name, "stepped_down": list(self._fallbacks)}
        return super().get_execution_report() | outcome

    def close(self) -> None:
        super().close()
        self._watched_state = self._tested_phase = None

    def _select_mode(self) -> None:
        if self.needs_self_test:
            self._run_self_test()
        elif self._watched_state and (name := self._watched_state.find_changed_value()):
            reason = f"before_step modified {name}, which a graph replay would ignore"
            self._fall_back(self.mode._replace(graph=False), [reason])
            self.activate_mode(self.mode)
            self._watched_state = None

    def _run_self_test(self) -> None:
        self.close()  # frees the memory of the previous phase's graph
        self.mode = self.get_available_mode()
        if not (result := self._run_with_cache()):
            self.activate_mode(EAGER_REFERENCE)  # for one step; the next step repeats the self-test
            return
        covers_kernels = result.reference == EAGER_REFERENCE
        reference_name = "the PyTorch forms" if covers_kernels else "the same kernels, run eagerly"
        if not covers_kernels and reference_name != self._reference_name:
            log.warning("The kernels are unchecked: a step with the reference implementations runs out of memory.")
        self._tested_phase, self._reference_name = self.phase, reference_name
        if result.mode != self.mode:
            self._fall_back(result.mode, result.reasons)
        if self.uses_graph and type(self.method).before_step is not Method.before_step:
            self._watched_state = HostState(self.method)

    def _run_with_cache(self) -> SelfTestResult | None:
        marker, passed = cache.get_marker_path(self), False
        try:
            result = SelfTest(self).run(marker is not None and not self._is_forced and os.path.exists(marker))
            passed = result == SelfTestResult(self.mode, [], EAGER_REFERENCE)
        finally:
            # A forced self-test diagnoses the machine, so its failure invalidates the passes of all configurations.
            if marker and not (passed and self._fallbacks):
                cache.record_result(marker, passed, invalidate_environment=self._is_forced)
        return result

    def _fall_back(self, mode: ExecutionMode, reasons: list[str]) -> None:
        disabled, reason = mode.list_missing_features(self.mode), "; ".join(reasons)
        self.mode = mode
        self._fallbacks.append({"step": self.step_count, "without": disabled, "why": reason})
        if self.distributed.is_main_process:
            log.warning("Falling back to a slower execution mode, without %s: %s.", " and ".join(disabled), reason)
