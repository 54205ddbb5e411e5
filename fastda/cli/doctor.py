"""`fastda doctor`."""

import importlib.metadata
import importlib.util
import platform
from typing import Any

import click

import fastda


@click.command()
@click.option("--device", default="auto", metavar="D", help="auto, cpu, cuda or cuda:N.")
def doctor(device: str) -> None:
    """Show the device and libraries, and test a training step against eager PyTorch. Exits 1 if that fails."""
    import tempfile

    import torch

    from fastda.engine.device import choose_device, describe_device
    from fastda.engine.precision import choose_dtype
    from fastda.engine.self_test.engine import force_self_test
    from fastda.errors import UserError
    from fastda.kernels.backend import HAS_TRITON, uses_triton
    from fastda.pipelines.loaders.data_loader import has_dali
    from fastda.training import console

    torch_device = choose_device(device)
    rows = [
        ("fastda", fastda.__version__),
        ("Python", platform.python_version()),
        ("PyTorch", torch.__version__),
        ("Triton", importlib.metadata.version("triton") if HAS_TRITON else "not installed"),
        ("device", describe_device(torch_device)),
        ("--amp", choose_dtype(True, torch_device)[1]),
        ("kernels", "Triton" if uses_triton(torch.empty(0, device=torch_device)) else "PyTorch reference"),
        ("DALI", "installed" if has_dali() else "not installed: the [dali] extra decodes photos on the GPU"),
        ("Ray", "installed" if importlib.util.find_spec("ray") else "not installed: sweeps need the [sweep] extra"),
    ]
    click.echo(console.format_table(rows))
    # On a GPU, use the paper's sizes, so that the self-test compiles the kernels that a real run uses.
    sizes: dict[str, Any] = {"width": 16, "batch_size": 4, "image_size": 8}
    if torch_device.type == "cuda":
        sizes = {"width": 64, "batch_size": 64, "image_size": 32}
    with tempfile.TemporaryDirectory() as directory, force_self_test() as engines:
        run = fastda.train("coda_bn", amp=True, device=str(torch_device), out=directory, quiet=True, steps=3, **sizes)
    click.echo(f"Took {run.summary['steps']} steps of coda_bn; {run.summary['skipped_steps']} were not finite.")
    report = engines[0].get_execution_report()
    if disabled := [feature for fallback in report["stepped_down"] for feature in fallback["without"]]:
        raise UserError(f"self-test failed: {torch_device} will run without {' and '.join(disabled)}")
    if report["checked_against"] != "the PyTorch forms":
        raise UserError(f"self-test failed: the reference step could not run on {torch_device}")
    if torch_device.type == "cpu" and device.lower() == "auto" and torch.cuda.is_available():
        raise UserError(f"the GPU was not tested: PyTorch {torch.__version__} does not support it")
    has_kernels = report["kernels"] == "triton"
    features = {"Triton kernels": has_kernels, "a CUDA graph": report["graph"], "streams": report["streams"]}
    if enabled := [name for name, is_enabled in features.items() if is_enabled]:
        click.echo(f"The step with {', '.join(enabled)} agrees with plain PyTorch's.")
    else:
        click.echo("The step here is the eager reference, so there is no optimised step to test.")
