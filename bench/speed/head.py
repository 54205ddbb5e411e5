"""Benchmarks the default step on features, `coda_bn` on `mlp`, against equivalent PyTorch implementations.

The variants are interleaved within one process. The features are synthetic, with the sizes of Office-31 on the default
encoders.
"""

import contextlib
import copy
import functools
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

import click
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bench.record import RESULTS, record_results
from bench.speed.variants import Captured, Step
from bench.step import InterleavedTimer, Results, StepBuilders
from fastda.engine.device import choose_device, configure_device
from fastda.engine.graph import capture_step
from fastda.engine.precision import choose_dtype
from fastda.engine.step import Engine
from fastda.pipelines.loaders.vectors import FeatureLoader
from fastda.training.engine_factory import TargetLabels
from fastda.training.preparation import open_datasets, prepare_run, resolve_settings
from fastda.training.request import create_training_request


@contextlib.contextmanager
def open_vector_engine(device: torch.device, size: int = 896, classes: int = 31, **settings: Any) -> Iterator[Engine]:
    """Open the engine of a run with `settings`, in which every target sample is pseudo-labelled."""
    generator = np.random.default_rng(0)
    means = generator.normal(size=(classes, size)) / 2
    with tempfile.TemporaryDirectory() as directory:
        files = {role: f"{directory}/{role}.npz" for role in ("source", "target")}
        for file, count in zip(files.values(), (2817, 795), strict=True):
            labels = np.arange(count) % classes
            vectors = means[labels] + generator.normal(size=(count, size))
            np.savez(
                file, features=(vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype("f4"), labels=labels
            )
        request = create_training_request(files | settings, None, None)
        task = open_datasets(request)
        run = prepare_run(request, task, *resolve_settings(request, task), device)
        with run.factory.open_engine(
            request.method, run.method_settings, TargetLabels(run.factory.task.target)
        ) as engine:
            yield engine


def _kl_divergence(clean: Tensor, logits: Tensor) -> Tensor:
    """Return the KL divergence, summed over hypotheses and averaged over the batch."""
    total = F.kl_div(logits.float().log_softmax(-1), clean.log_softmax(-1), reduction="sum", log_target=True)
    return total / clean.shape[-2]


def _entropy(logits: Tensor) -> Tensor:
    return -(logits.softmax(-1) * logits.log_softmax(-1)).sum() / logits.shape[-2]


def _l1_distance(a: Tensor, b: Tensor) -> Tensor:
    return (a.softmax(-1) - b.softmax(-1)).abs().sum(-1).mean()


class EagerBaseline(nn.Module):
    """Idiomatic PyTorch with one module per hypothesis, initialised from the weights and settings of `engine`."""

    fused: bool | None = None

    def __init__(self, engine: Engine, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.config, self.settings, self.dtype = engine.config, engine.method.settings, dtype
        self.loader = cast(FeatureLoader, engine.loader)
        s = self.settings
        assert s.hypotheses == 2 and not (s.lambda_d or s.lambda_sv or s.lambda_div or s.mixup), (
            f"unsupported settings: {s}"
        )
        self.build_layers(engine.method.network.members)
        self.to(engine.device)
        self.weights = [parameter.detach() for parameter in self.parameters()]
        self.ema_weights = copy.deepcopy(self.weights)
        config, on_gpu = self.config, engine.device.type == "cuda"
        self.adam = torch.optim.Adam(
            self.parameters(),
            config.lr,
            (config.beta1, config.beta2),
            fused=self.fused,
            capturable=on_gpu and bool(self.fused),
        )
        self.radius = s.vat_radius * self.loader.true_features.shape[1] ** 0.5

    def build_layers(self, members: Any) -> None:
        first, last = _copy_linear(members[0].features[1]), _copy_linear(members[0].head[1])
        norms = [nn.LayerNorm(first.out_features) for _ in members]
        for norm, member in zip(norms, members, strict=True):
            norm.load_state_dict(member.features[2].state_dict())
        self.networks = nn.ModuleList(nn.Sequential(first, norm, nn.ReLU(), nn.Dropout(0.5), last) for norm in norms)

    def loss(self, x: Tensor, labels: Tensor) -> Tensor:
        s, n, losses, targets = self.settings, len(labels), [], []
        for network in self.networks:
            source, target = network(x).float().split(n)
            start = x[n:].clone().requires_grad_()
            (direction,) = torch.autograd.grad(_kl_divergence(target.detach(), network(start)), start)
            vat = _kl_divergence(target.detach(), network(x[n:] + self.radius * F.normalize(direction)))
            losses.append(F.cross_entropy(source, labels) + s.lambda_ce * (_entropy(target) + vat))
            targets.append(target)
        return losses[0] + losses[1] + s.lambda_p * _l1_distance(*targets)

    def sample_batch(self) -> tuple[Tensor, Tensor]:
        loader, n = self.loader, self.config.batch_size
        counts = (
            (len(loader.true_features), loader.true_count),
            (len(loader.rows), n - loader.true_count),
            (len(loader.pools[1]), n),
        )
        a, s, t = (torch.randint(size, (count,), device=loader.rows.device) for size, count in counts)
        x = torch.cat([loader.true_features[a], loader.pools[0][loader.rows[s]], loader.pools[1][t]])
        return x, torch.cat([loader.true_labels[a], loader.labels[s]])

    def step(self) -> None:
        x, labels = self.sample_batch()
        use_autocast = self.dtype != torch.float32
        with torch.autocast(x.device.type, self.dtype if use_autocast else None, use_autocast, cache_enabled=x.is_cpu):
            loss = self.loss(x, labels)
        self.adam.zero_grad()
        loss.backward()
        self.adam.step()
        torch._foreach_lerp_(self.ema_weights, self.weights, 1 - self.config.average_decay)


class TunedBaseline(EagerBaseline):
    """Applies fastda's optimisations: hypotheses are batched, and they and the VAT pass share the first layer."""

    fused = True

    def build_layers(self, members: Any) -> None:
        self.first, self.last = _copy_linear(members[0].features[1]), _copy_linear(members[0].head[1])
        self.scale = nn.Parameter(torch.stack([member.features[2].weight.detach() for member in members])[:, None])
        self.shift = nn.Parameter(torch.stack([member.features[2].bias.detach() for member in members])[:, None])

    def forward_head(self, hidden: Tensor) -> Tensor:
        """Map the first layer's output, [B, C] or [2, B, C], to logits [2, B, K]."""
        features = torch.addcmul(self.shift, F.layer_norm(hidden, hidden.shape[-1:]), self.scale).relu()
        # On a CPU, this mask is several times cheaper than F.dropout's.
        return self.last(
            features * (2 * self.sample_keep_mask(features)) if hidden.is_cpu else F.dropout(features)
        ).float()

    def sample_keep_mask(self, like: Tensor) -> Tensor:
        words = torch.randint(-(2**63), 2**63 - 1, (like.numel() // 64,))  # the width is a multiple of 64
        return (words.view(torch.int32) >> torch.arange(32, dtype=torch.int32)[:, None] & 1).view(like.shape).float()

    def loss(self, x: Tensor, labels: Tensor) -> Tensor:
        s, n, hidden = self.settings, len(labels), self.first(x)
        source, target = self.forward_head(hidden).split(n, 1)
        clean, start = target.detach(), hidden[n:].detach().expand(2, -1, -1)
        if torch.compiler.is_compiling():
            grad = torch.func.grad(lambda hidden_input: _kl_divergence(clean, self.forward_head(hidden_input)))(
                start
            ).detach()
        else:  # in eager mode, torch.func has more overhead than autograd
            (grad,) = torch.autograd.grad(_kl_divergence(clean, self.forward_head(start.requires_grad_())), start)
        direction = F.normalize((grad @ self.first.weight.detach()).float(), dim=-1)
        vat = _kl_divergence(clean, self.forward_head(self.first(x[n:].add(direction, alpha=self.radius))))
        classification = 2 * F.cross_entropy(source.flatten(0, 1), labels.repeat(2))
        return classification + s.lambda_ce * (_entropy(target) + vat) + s.lambda_p * _l1_distance(*target)


def _copy_linear(source_layer: nn.Linear) -> nn.Linear:
    layer = nn.Linear(source_layer.in_features, source_layer.out_features)
    layer.load_state_dict(source_layer.state_dict())
    return layer


def warm_up_engine(engine: Engine) -> Step:
    engine.step()
    if fallbacks := engine.get_execution_report()["stepped_down"]:
        raise RuntimeError(f"the engine fell back to a slower mode, so its timing would be invalid: {fallbacks}")
    return engine.step


def build_baseline_step(engine: Engine, variant: str) -> Step:
    """Build `variant` in the engine's dtype. On a GPU, all variants except `eager` are captured as a graph."""
    baseline = (EagerBaseline if variant == "eager" else TunedBaseline)(engine, engine.dtype)
    if variant == "compiled":
        baseline.loss = torch.compile(baseline.loss, fullgraph=True, dynamic=False)  # type: ignore[method-assign]
    use_graph = engine.device.type == "cuda" and variant != "eager"
    step = Captured(capture_step(baseline.step, []), baseline.step) if use_graph else baseline.step
    step()
    return step


def create_step_builders(stack: contextlib.ExitStack, device: torch.device, compiling: bool) -> StepBuilders:
    """Return the step builders, keyed by "VARIANT, PRECISION"."""
    builders: StepBuilders = {}
    for amp in (False, True) if choose_dtype(True, device)[0] == torch.bfloat16 else (False,):
        engine, precision = stack.enter_context(open_vector_engine(device, amp=amp)), "bf16" if amp else "fp32"
        builders[f"fastda, {precision}"] = functools.partial(warm_up_engine, engine)
        for variant in ("eager", "tuned", *["compiled"] * compiling):
            builders[f"{variant}, {precision}"] = functools.partial(build_baseline_step, engine, variant)
    return builders


def compute_speedups(results: Results) -> dict[str, float]:
    """Return fastda's speedup over each baseline, at equal precision."""
    baselines = (name for name in results if not name.startswith("fastda"))
    return {name: round(results[name]["ms"] / results[f"fastda, {name.split()[-1]}"]["ms"], 2) for name in baselines}


@click.command(help=__doc__)
@click.option("--compile/--no-compile", "compiling", default=True, help="Time torch.compile too.")
@click.option("--turns", default=9, type=click.IntRange(2))
@click.option("--device", "device_name", default="auto")
@click.option("--out", type=click.Path(path_type=Path), help="Default: bench/results/head_cpu.json or head_cuda.json.")
def main(compiling: bool, turns: int, device_name: str, out: Path | None) -> None:
    device = choose_device(device_name)
    with configure_device(device), contextlib.ExitStack() as stack:
        timer = InterleavedTimer(device)
        for name, build_step in create_step_builders(stack, device, compiling).items():
            timer.add_variant(name, build_step)
        results = timer.measure(turns)
    ratios = compute_speedups(results)
    record_results(out or RESULTS / f"head_{device.type}.json", device, {"steps": results, "speedups": ratios})
    print(f"{'':<16}{'ms':>8}{'quartiles':>16}{'/ fastda':>10}{'first step s':>14}")
    for name, r in results.items():
        quartiles = "{:.2f} to {:.2f}".format(*r["quartiles_ms"])
        print(f"{name:<16}{r['ms']:>8.2f}{quartiles:>16}{ratios.get(name, 1):>10.2f}{r['first_step_s']:>14.1f}")


if __name__ == "__main__":
    main()
