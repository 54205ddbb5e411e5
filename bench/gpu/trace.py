"""Counts what a step would launch and move on a GPU, from a trace on fake tensors. No GPU is needed.

    python -m bench.gpu.trace [--method coda_bn] [--by-kernel]

An operator that is not a view or a bare allocation is one launch, as is a Triton kernel; a convolution's backward is
one for each gradient. Bytes are the sizes of all operands and results. Libraries may split an operator into more.
"""

import collections
from typing import Any

import click
import torch

from bench.baselines.coda import BaselineOptions
from bench.speed.variants import METHODS, Case, build_baseline, build_engine
from tests.support.tracing import Trace, trace_second_step

CPU = torch.device("cpu")


def trace_fastda(method: str, **settings: Any) -> Trace:
    return trace_second_step(build_engine(Case.from_paper(method), CPU, torch.bfloat16, **settings).step)


def trace_plain(method: str) -> Trace:
    return trace_second_step(build_baseline(Case.from_paper(method), CPU, BaselineOptions(torch.bfloat16, tuned=True)))


@click.command(help=__doc__)
@click.option("--method", default="coda_bn", type=click.Choice(METHODS))
@click.option("--by-kernel", is_flag=True, help="Also list the totals per kernel.")
def main(method: str, by_kernel: bool) -> None:
    traces = {"plain PyTorch, bf16": trace_plain(method)}
    if has_one_variant := method in ("dada", "fixmatch"):  # one hypothesis, and cuDNN's convolutions
        traces["fastda"] = trace_fastda(method)
    for conv in () if has_one_variant else ("cudnn", "triton"):
        for stack in (False, True):
            name = f"fastda, conv={conv}, {'stacked' if stack else 'streams'}"
            traces[name] = trace_fastda(method, conv=conv, stack=stack)
    print(f"{method:<36}{'launches':>9}{'GB moved':>10}{'peak MB':>9}")
    for name, trace in traces.items():
        print(f"{name:<36}{trace.launches:>9}{trace.bytes / 1e9:>10.2f}{trace.peak_bytes / 1e6:>9.0f}")
        kernels = collections.defaultdict(list)
        for call in trace.calls if by_kernel else ():
            kernels[call.name].append(call)
        for kernel, calls in sorted(kernels.items(), key=lambda item: -len(item[1])):
            print(f"  {kernel:<34}{sum(c.launches for c in calls):>9}{sum(c.bytes for c in calls) / 1e9:>10.2f}")


if __name__ == "__main__":
    main()
