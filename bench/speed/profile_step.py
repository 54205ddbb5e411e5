"""Profiles a training step, by kernel on a GPU and by operator on a CPU."""

import csv
from pathlib import Path

import click
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from bench.speed.variants import BASELINES, METHODS, Case, build_baseline_step, build_fastda_step
from bench.step import measure_step_ms
from fastda.engine.device import choose_device, configure_device


def write_timeline(profiler: profile, device_type: DeviceType, path: Path) -> None:
    """Write a CSV row for each event on `device_type`, in order of start time."""
    events = sorted(
        (e for e in profiler.events() or () if e.device_type == device_type), key=lambda e: e.time_range.start
    )
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["start_us", "duration_us", "stream", "name"])
        for event in events:
            start, duration = event.time_range.start - events[0].time_range.start, event.time_range.elapsed_us()
            writer.writerow([round(start, 1), round(duration, 1), event.device_resource_id, event.name])


@click.command(help=__doc__)
@click.option("--method", default="coda_bn", type=click.Choice(METHODS))
@click.option("--variant", default="fastda", type=click.Choice(["fastda", *BASELINES]))
@click.option("--set", "settings", multiple=True, metavar="KEY=VALUE", help="A setting of the fastda variant.")
@click.option("--steps", "step_count", default=3, type=click.IntRange(1))
@click.option("--rows", "row_count", default=30)
@click.option("--timeline", "timeline_path", type=click.Path(path_type=Path), help="Write every launch to this CSV.")
@click.option("--device", "device_name", default="auto")
def main(
    method: str, variant: str, settings: tuple[str, ...], step_count: int, row_count: int, timeline_path: Path | None,
    device_name: str,
) -> None:  # fmt: skip
    device, case = choose_device(device_name), Case.from_paper(method)
    on_gpu = device.type == "cuda"
    with configure_device(device):
        if variant == "fastda":
            step = build_fastda_step(case, device, **dict(setting.split("=", 1) for setting in settings))
        else:
            step = build_baseline_step(case, device, variant)
        with profile(activities=[ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU]) as profiler:
            step_ms = measure_step_ms(step, step_count, device)
    device_type = DeviceType.CUDA if on_gpu else DeviceType.CPU
    if timeline_path:
        write_timeline(profiler, device_type, timeline_path)
    events = [event for event in profiler.key_averages() if event.device_type == device_type]
    times = [((e.self_device_time_total if on_gpu else e.self_cpu_time_total) / 1000 / step_count, e) for e in events]
    total_ms = sum(ms for ms, _ in times)
    print(f"{method}, {variant}: {step_ms:.2f} ms a step under the profiler; the rows sum to {total_ms:.2f} ms")
    print(f"{'ms':>10}{'%':>7}{'calls':>7}")
    for ms, event in sorted(times, key=lambda pair: -pair[0])[:row_count]:
        print(f"{ms:>10.3f}{ms / total_ms:>7.1%}{event.count / step_count:>7.0f}  {event.key[:100]}")


if __name__ == "__main__":
    main()
