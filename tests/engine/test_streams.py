"""Stream ordering and graph capture, tested with fakes of the CUDA API."""

import contextlib
import gc
import itertools

import pytest
import torch

from fastda.engine.graph import CaptureError, capture_step
from fastda.engine.streams import StreamMapper
from fastda.kernels.conv.choice import measure_replay_ms
from fastda.kernels.graphs import get_stream


class FakeStream:
    """Records the names of the work items that it is ordered after."""

    def __init__(self):
        self.dependencies = set()

    def wait_stream(self, other):
        self.dependencies |= other.dependencies

    def synchronize(self):
        pass


class FakeGraph:
    def replay(self):
        pass


class FakeEvent:
    def __init__(self, enable_timing):
        pass

    def record(self):
        pass

    def elapsed_time(self, other):
        return 1.0


@pytest.fixture
def stream_stack(monkeypatch):
    """The stack of active streams, with the current one last. New streams come from a pool of 32, as in PyTorch."""
    stream_stack, pool = [FakeStream()], itertools.cycle([FakeStream() for _ in range(32)])

    @contextlib.contextmanager
    def enter_stream(stream):
        stream_stack.append(stream)
        try:
            yield
        finally:
            stream_stack.pop()

    fakes = {
        "Stream": lambda device=None: next(pool),
        "CUDAGraph": FakeGraph,
        "Event": FakeEvent,
        "stream": enter_stream,
        "graph": lambda graph, stream, capture_error_mode: enter_stream(stream),
        "current_stream": lambda device=None: stream_stack[-1],
        "current_device": lambda: 0,
        "synchronize": lambda: None,
        "get_sync_debug_mode": lambda: 0,
        "set_sync_debug_mode": lambda mode: None,
    }
    for name, fake in fakes.items():
        monkeypatch.setattr(torch.cuda, name, fake)
    get_stream.cache_clear()
    yield stream_stack
    get_stream.cache_clear()


def test_streams_fork_from_and_join_main_stream(stream_stack):
    def work(name):
        dependencies = set(stream_stack[-1].dependencies)
        stream_stack[-1].dependencies.add(name)
        return dependencies

    streams = StreamMapper(torch.device("cuda", 0))
    work("batch")
    assert streams.map(work, ["clean 1", "clean 2"]) == [{"batch"}] * 2
    assert streams.map(work, ["vat 1", "vat 2"], aside=True) == [{"batch", "clean 1", "clean 2"}] * 2
    assert work("losses") == {"batch", "clean 1", "clean 2"}
    assert len(streams.keep_alive) == 2
    streams.end_step()
    assert work("next step") >= {"vat 1", "vat 2"} and not streams.keep_alive and not streams.forked


def test_autotuning_keeps_hypotheses_on_distinct_streams(stream_stack):
    def work(_):
        for _ in range(31):
            measure_replay_ms(lambda: None)
        return stream_stack[-1]

    first, second = StreamMapper(torch.device("cuda", 0)).map(work, range(2))
    assert first is not second


def test_live_graphs_use_distinct_capture_streams(stream_stack):
    capture_streams = []

    def capture_new_graph():
        replay = capture_step(lambda: capture_streams.append(stream_stack[-1]), [])
        return replay, capture_streams[-1]

    _live_replay, live_stream = capture_new_graph()
    assert all(capture_new_graph()[1] is not live_stream for _ in range(40))


@pytest.mark.parametrize("fails", [False, True])
def test_gc_is_disabled_during_capture(stream_stack, fails):
    gc_enabled = []

    def step():
        gc_enabled.append(gc.isenabled())
        if fails and len(gc_enabled) == 3:
            raise RuntimeError("operation not permitted when stream is capturing")

    with pytest.raises(CaptureError, match="not permitted") if fails else contextlib.nullcontext():
        capture_step(step, [])
    assert gc_enabled == [True, True, False] and gc.isenabled()


def test_capture_restores_state_after_warm_up(stream_stack):
    state = torch.zeros(3)
    capture_step(lambda: state.add_(1), [state])
    assert not state.any()
