"""Cross-compiles kernels for GPU architectures, and reports their resource usage.

    python -m tests.support.compilation MODULE:FUNCTION [ARCHITECTURE ...]

calls the function with launches recorded, compiles each distinct launch as a real launch would specialise it, and
prints one JSON object for each. The architectures are numbers such as 90; the default is 80 and 90.
"""

import json
import os
import pkgutil
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from fastda.kernels.backend import Launch, record_launches

ARCHITECTURES = (80, 86, 89, 90, 100, 120)  # A100, RTX 30, RTX 40 and L40, H100, B200, RTX 50
MAIN_ARCHITECTURES = (80, 90)


class KernelReport(NamedTuple):
    kernel: str
    constants: str
    architecture: int
    registers: int
    spilled_bytes: int
    shared_bytes: int
    widest_load_bits: int
    tensor_cores: bool


def compile_launches(launches: Iterable[Launch], architecture: int) -> Iterator[KernelReport]:
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource, make_backend
    from triton.runtime.jit import create_function_from_signature

    target = GPUTarget("cuda", architecture, 32)
    backend = make_backend(target)
    seen = set()
    for kernel, _, args, keywords in launches:
        bind = create_function_from_signature(kernel.signature, kernel.params, backend)
        bound, specialization, extra = bind(*args, **keywords)
        if (key := (kernel, str(specialization), str(extra))) in seen:
            continue
        seen.add(key)
        options, signature, constants, attributes = kernel._pack_args(backend, keywords, bound, specialization, extra)
        binary = triton.compile(ASTSource(kernel, signature, constants, attributes), target, options.__dict__)
        with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
            Path(cubin.name).write_bytes(binary.asm["cubin"])
            dump = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin.name]
            usage = dict(re.findall(r"(\w+):(\d+)", subprocess.check_output(dump, text=True)))
        yield KernelReport(
            kernel=kernel.__name__,
            constants=str(keywords),
            architecture=architecture,
            registers=int(usage["REG"]),
            spilled_bytes=int(usage["STACK"]),
            shared_bytes=binary.metadata.shared,
            widest_load_bits=_get_widest_load_bits(binary.asm["ptx"]),
            tensor_cores="mma." in binary.asm["ptx"],
        )


def _get_widest_load_bits(ptx: str) -> int:
    loads = re.findall(r"ld\.global[\w.:]*?(?:\.v(\d))?\.[bfus](\d+)\s", ptx)
    copies = re.findall(r"cp\.async\.c[ag]\.shared\.global[^;]*?\], (0x\w+|\d+)", ptx)
    widths = [int(lanes or 1) * int(bits) for lanes, bits in loads] + [8 * int(size, 0) for size in copies]
    return max(widths, default=0)


def compile_in_subprocess(function: str, architectures: Sequence[int] = MAIN_ARCHITECTURES) -> list[KernelReport]:
    """Run `main` in a subprocess, since a process that has loaded Triton's interpreter cannot compile."""
    environment = {k: v for k, v in os.environ.items() if k not in ("TRITON_INTERPRET", "FASTDA_KERNELS")}
    command = [sys.executable, "-m", "tests.support.compilation", function, *map(str, architectures)]
    lines = subprocess.check_output(command, env=environment, cwd=Path(__file__).parents[2], text=True).splitlines()
    return [KernelReport(**json.loads(line)) for line in lines]


def main(function: str, architectures: Sequence[int]) -> None:
    for architecture in architectures:
        tiles = mock.patch("fastda.kernels.conv.kernel.has_tensor_memory", return_value=architecture == 100)
        with tiles, record_launches() as launches:
            pkgutil.resolve_name(function)()
        for compiled in compile_launches(launches, architecture):
            print(json.dumps(compiled._asdict()))


if __name__ == "__main__":
    main(sys.argv[1], [int(word) for word in sys.argv[2:]] or MAIN_ARCHITECTURES)
