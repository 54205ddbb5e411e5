"""Benchmarks each loss against eager PyTorch, `torch.compile` and Liger-Kernel, and writes a table, a plot and JSON.

The implementations are interleaved within one process. Results are written after each case.
"""

import itertools
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import click
import torch
from torch import Tensor

from bench.record import RESULTS, record_results
from bench.speed.losses_cases import OPERATIONS, Loss, LossCalls, Operation, create_random_inputs, get_liger_losses
from bench.speed.losses_host import count_launches
from bench.speed.losses_plot import plot_timings
from fastda.kernels import graphs
from fastda.kernels.backend import record_launches

Call = Callable[[], Any]

SHAPES = {
    "cuda": [(64, 10), (65536, 1000), (64, 62), (4096, 1000), (4096, 32768)],
    "cpu": [(64, 10), (1024, 1000), (64, 62), (32, 32768)],
}  # --quick uses the first two
ROUND_COUNT = 21
PASSES = {"forward": "forward", "forward+backward": "forward_backward"}


def measure_microseconds(calls: dict[Any, Call], device: torch.device, seconds: float) -> dict[Any, float]:
    """Return each call's median time in microseconds, including host time. Each is timed for about `seconds`."""

    def time_call(call: Call, count: int) -> float:
        synchronize = torch.get_device_module(device.type).synchronize
        call()  # warm-up, so that the cache and allocator state left by the previous call is not measured
        synchronize()
        start = time.perf_counter()
        for _ in range(count):
            call()
        synchronize()
        return (time.perf_counter() - start) / count

    counts = {
        name: max(round(seconds / ROUND_COUNT / min(time_call(call, 1) for _ in range(3))), 1)
        for name, call in calls.items()
    }
    rounds = [{name: time_call(call, counts[name]) for name, call in calls.items()} for _ in range(ROUND_COUNT)]
    return {name: 1e6 * statistics.median(times[name] for times in rounds) for name in calls}


def capture_calls(call: Call, repeats: int) -> Call | None:
    """Return the replay function of a graph of `repeats` calls, or None if `call` synchronises with the host."""
    stream = graphs.get_stream(torch.cuda.current_device(), "timing")
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        call()
        torch.cuda.set_sync_debug_mode("error")
        try:
            call()
        except RuntimeError as error:
            if "synchronizing" not in str(error):
                raise
            return None
        finally:
            torch.cuda.set_sync_debug_mode("default")
            stream.synchronize()
    return graphs.capture_graph(call, stream, repeats).replay


def measure_peak_mb(call: Call) -> float:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return round((torch.cuda.max_memory_allocated() - before) / 1e6, 3)


def measure_case(calls: dict[str, Call], x: Tensor, matrix_count: int, seconds: float) -> dict[str, dict[str, Any]]:
    """Time `calls`. Bandwidth assumes `matrix_count` transfers of the size of `x`, and the replay time on a GPU."""
    target = torch.empty_like(x)
    calls = calls | {"copy": lambda: target.copy_(x)}
    results: dict[str, dict[str, Any]] = {
        name: {"call_us": round(us, 2)} for name, us in measure_microseconds(calls, x.device, seconds).items()
    }
    if x.is_cuda:
        repeats = 50 if x.numel() < 1e6 else 2  # amortises the graph's launch overhead
        replays = {name: replay for name, call in calls.items() if (replay := capture_calls(call, repeats))}
        for name, us in measure_microseconds(replays, x.device, seconds).items():
            results[name]["replay_us"] = round(us / repeats, 2)
        for name, call in calls.items():
            results[name]["peak_mb"] = measure_peak_mb(call)
    for name, result in results.items():
        byte_count = (2 if name == "copy" else matrix_count) * x.nbytes
        result["gb_per_s"] = round(byte_count / result.get("replay_us", result["call_us"]) / 1e3, 3)
    return results


def print_case(title: str, results: dict[str, dict[str, Any]]) -> None:
    fused, copy = results["fastda"], results["copy"]
    for name, result in results.items():
        if name != "copy":
            line = f"{title if name == 'fastda' else '':<52}{name:<10}"
            for key in ("call_us", "replay_us"):
                is_timed = key in result and key in fused
                line += f"{result[key]:>10.1f}{result[key] / fused[key]:>7.2f}" if is_timed else f"{'-':>10}{'':>7}"
            bandwidth = result["gb_per_s"]
            print(f"{line}{bandwidth:>9.1f}{bandwidth / copy['gb_per_s']:>9.0%}{result.get('peak_mb', '-'):>10}")


def measure_host_cost(operation: Operation, seconds: float) -> dict[str, Any]:
    """Measure launch counts and the wrapper's host time, excluding Triton's launcher, for 64 x 10 bf16 inputs."""
    cpu = torch.device("cpu")
    inputs = create_random_inputs(64, 10, torch.bfloat16, cpu)
    fused, plain = (LossCalls(loss, operation.gradients, inputs) for loss in (operation.fused, operation.plain))
    with record_launches() as launches:

        def call_and_clear(call: Call) -> None:
            call()
            launches.clear()  # otherwise the list keeps every tensor alive

        times = measure_microseconds(
            {name: partial(call_and_clear, getattr(fused, name)) for name in PASSES.values()}, cpu, seconds
        )
    return {
        "launches": count_launches(fused.forward, fused.leaves),
        "plain_operations": count_launches(plain.forward, plain.leaves),
        "wrapper_us": [round(us, 1) for us in times.values()],
    }


@click.command(help=__doc__)
@click.option("--quick", is_flag=True, help="One small and one large shape, timed briefly.")
@click.option("--out", type=click.Path(file_okay=False, path_type=Path), default=RESULTS, help="Output directory.")
@click.option("--only", type=click.Choice(list(OPERATIONS)), multiple=True, help="Time only this loss. Repeatable.")
@click.option("--compile/--no-compile", "compiled", default=None, help="Time torch.compile too. Default: on a GPU.")
def main(quick: bool, out: Path, only: tuple[str, ...], compiled: bool | None) -> None:
    on_gpu = torch.cuda.is_available()
    device, dtype = (torch.device("cuda"), torch.bfloat16) if on_gpu else (torch.device("cpu"), torch.float32)
    path, seconds = out / f"losses_{device.type}.json", 0.02 if quick else 0.07 if on_gpu else 0.25
    names, liger = only or tuple(OPERATIONS), get_liger_losses() if on_gpu else {}

    host: dict[str, Any] = {}
    timings: dict[str, Any] = {}
    results = {"host": host, str(dtype).removeprefix("torch."): timings}

    print(f"{'64 x 10: forward, then backward':<34}{'launches':>10}{'PyTorch ops':>14}{'wrapper us (both)':>20}")
    for name in names:
        cost = host[name] = measure_host_cost(OPERATIONS[name], seconds)
        record_results(path, device, results)
        print(f"{name:<34}{cost['launches']!s:>10}{cost['plain_operations']!s:>14}{cost['wrapper_us']!s:>20}")

    print(f"\n{dtype!s:<62}   call us  ratio replay us  ratio     GB/s  of copy   peak MB")
    for (rows, columns), name in itertools.product(SHAPES[device.type][: 2 if quick else None], names):
        operation, inputs = OPERATIONS[name], create_random_inputs(rows, columns, dtype, device)
        implementations: dict[str, Loss] = {"fastda": operation.fused, "eager": operation.plain}
        if on_gpu if compiled is None else compiled:
            torch.compiler.reset()
            implementations["compiled"] = torch.compile(operation.plain, fullgraph=True, dynamic=False)
        if name in liger:
            implementations["liger"] = liger[name]
        bound = {
            implementation: LossCalls(loss, operation.gradients, inputs)
            for implementation, loss in implementations.items()
        }
        for passes, method in PASSES.items():
            matrix_count = operation.forward_traffic + (
                operation.backward_traffic if method == "forward_backward" else 0
            )
            title = f"{name} {rows}x{columns} {passes}"
            timings[title] = measure_case(
                {k: getattr(v, method) for k, v in bound.items()}, inputs[0], matrix_count, seconds
            )
            record_results(path, device, results)
            print_case(title, timings[title])
    if on_gpu:  # gpu.json also holds the step benchmark's results
        replays = {title: {k: result.get("replay_us") for k, result in rows.items()} for title, rows in timings.items()}
        record_results(out / "gpu.json", device, {"losses_us": replays})
    plot_timings(timings, path.with_suffix(".png"))
    print(f"\nEach ratio is a time divided by fastda's. Wrote {path} and {path.with_suffix('.png').name}.")


if __name__ == "__main__":
    main()
