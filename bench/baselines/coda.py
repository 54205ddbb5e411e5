"""The baseline implementation of VADA and Co-DA in plain PyTorch, with its standard optimisations."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastda.kernels.graphs import get_stream
from fastda.models.vada_net import WIDTHS
from fastda.training.synthetic import create_random_task

Split = Literal["hypothesis", "hypothesis and domain"]


class BaselineOptions(NamedTuple):
    """The PyTorch optimisations that a variant enables."""

    dtype: torch.dtype = torch.float32
    tuned: bool = False  # channels-last and fused optimisers
    compile_mode: str | None = None
    streams: Split | None = None  # the unit of work for each CUDA stream

    @property
    def layout(self) -> torch.memory_format:
        return torch.channels_last if self.tuned else torch.contiguous_format

    def compiled(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return torch.compile(function, mode=self.compile_mode, dynamic=False) if self.compile_mode else function

    def autocast(self, device: torch.device) -> torch.autocast:
        enabled = self.dtype != torch.float32
        cache = not (self.streams or self.compile_mode)  # cached weights would cross streams
        return torch.autocast(device.type, self.dtype if enabled else None, enabled=enabled, cache_enabled=cache)


class StreamSet:
    """One step's CUDA streams. Autograd runs each backward pass on the stream of its forward pass."""

    def __init__(self, split: Split | None, parameters: Iterable[Tensor]) -> None:
        self.split = split
        self.active: set[torch.cuda.Stream] = set()
        if split:
            # Gradients accumulate on the stream that first uses a weight. On a hypothesis's stream, they would block
            # its backward pass until the other streams finish, so the accumulators are created on the main stream.
            self.accumulators = [torch.autograd.graph.get_gradient_edge(parameter) for parameter in parameters]
            torch.autograd.graph.set_warn_on_accumulate_grad_stream_mismatch(False)

    @contextlib.contextmanager
    def use_stream(self, hypothesis: int, domain: int) -> Iterator[None]:
        if not self.split:
            yield
            return
        role = "plain", hypothesis, 0 if self.split == "hypothesis" else domain
        stream = get_stream(torch.cuda.current_device(), role)
        stream.wait_stream(torch.cuda.current_stream())
        self.active.add(stream)
        with torch.cuda.stream(stream):
            yield

    def join(self) -> None:
        for stream in self.active:
            torch.cuda.current_stream().wait_stream(stream)


class ResidentData:
    """Resident uint8 images, drawn with replacement."""

    def __init__(self, size: int, classes: int, batch: int, device: torch.device, options: BaselineOptions) -> None:
        task = create_random_task(size, classes)
        self.source, self.target = (torch.tensor(part.images, device=device) for part in task[:2])
        self.labels = torch.tensor(task.source.labels, device=device)
        self.batch, self.layout = batch, options.layout
        self.convert = options.compiled(self._convert)

    def _convert(self, pool: Tensor, rows: Tensor) -> Tensor:
        return pool[rows].permute(0, 3, 1, 2).to(torch.float32, memory_format=self.layout) / 127.5 - 1

    def draw(self) -> tuple[Tensor, Tensor, Tensor]:
        s, t = torch.randint(len(self.source), (2, self.batch), device=self.labels.device)
        return self.convert(self.source, s), self.labels[s], self.convert(self.target, t)


class WeightAverage:
    def __init__(self, parameters: Iterable[Tensor], rate: float = 0.002) -> None:
        self.rate = rate
        self.parameters = [parameter.detach() for parameter in parameters]
        self.values = [parameter.clone() for parameter in self.parameters]

    def step(self) -> None:
        torch._foreach_lerp_(self.values, self.parameters, self.rate)


def kl_divergence(clean: Tensor, logits: Tensor) -> Tensor:
    p, q = clean.detach().float().log_softmax(1), logits.float().log_softmax(1)
    return F.kl_div(q, p, reduction="batchmean", log_target=True)


def entropy(logits: Tensor) -> Tensor:
    log_p = logits.float().log_softmax(1)
    return -(log_p.exp() * log_p).sum(1).mean()


def perturb(x: Tensor, direction: Tensor, radius: float) -> Tensor:
    return x + radius * direction / torch.linalg.vector_norm(direction, dim=(1, 2, 3), keepdim=True).clamp_min(1e-30)


def domain_loss(positive_logits: Tensor, negative_logits: Tensor) -> Tensor:
    return (F.softplus(-positive_logits.float()).mean() + F.softplus(negative_logits.float()).mean()) / 2


class Net(nn.Module):
    def __init__(self, stem_width: int, width: int, classes: int, layout: torch.memory_format) -> None:
        super().__init__()
        widths = [3] + [stem_width] * 3 + [width] * 6
        self.norm = nn.InstanceNorm2d(3, eps=1e-3, affine=True)
        self.convs = nn.ModuleList(nn.Conv2d(widths[i], widths[i + 1], 3, padding=1, bias=False) for i in range(9))
        self.fc = nn.Linear(width, classes, bias=False)
        self.norms = nn.ModuleList(nn.BatchNorm2d(size) for size in [*widths[1:], classes])
        self.layout = layout

    def forward(self, x: Tensor, record: bool = False, frozen: bool = False) -> tuple[Tensor, Tensor, Tensor]:
        """Logits, g's output, and g's output before its noise."""

        def read_weight(weight: Any) -> Any:
            # Eager autograd skips unrequested weight gradients; a compiled backward pass needs detached weights.
            return weight.detach() if frozen and torch.compiler.is_compiling() else weight

        def normalise(x: Tensor, norm: Any) -> Tensor:
            mean, var = (norm.running_mean, norm.running_var) if record else (None, None)
            return F.batch_norm(x, mean, var, read_weight(norm.weight), read_weight(norm.bias), True, 0.01, 1e-3)

        x = F.instance_norm(x, weight=read_weight(self.norm.weight), bias=read_weight(self.norm.bias), eps=1e-3)
        x = x.contiguous(memory_format=self.layout)
        for i, conv in enumerate(self.convs):
            x = F.leaky_relu(
                normalise(F.conv2d(x, read_weight(conv.weight), padding=1), self.norms[i]), 0.1, inplace=True
            )
            if i in (2, 5):
                embedding = F.max_pool2d(x, 2)
                x = features = torch.native_dropout(embedding, 0.5, True)[0] + torch.randn_like(embedding)
        return normalise(F.linear(x.mean((2, 3)), read_weight(self.fc.weight)), self.norms[-1]), features, embedding


class PlainCoda:
    """`vada`, `coda`, `coda_bn` or `coda_sh` with the paper's weights for MNIST to SVHN."""

    def __init__(
        self, method: str, model: str, batch: int, size: int, device: torch.device, options: BaselineOptions
    ) -> None:
        stem_width, width = WIDTHS[model][0], WIDTHS[model][0] * WIDTHS[model][1]
        self.nets = [Net(stem_width, width, 10, options.layout) for _ in range(1 if method == "vada" else 2)]
        if method == "coda_sh":
            self.nets[1] = self.nets[0]
        elif method == "coda_bn":
            primary, tied = self.nets
            tied.norm, tied.convs, tied.fc = primary.norm, primary.convs, primary.fc
        features = width * (size // 4) ** 2
        self.discriminators = [nn.Sequential(nn.Linear(features, 100), nn.ReLU(), nn.Linear(100, 1)) for _ in self.nets]
        parts = nn.ModuleList(self.nets), nn.ModuleList(self.discriminators)
        modules = [part.to(device).to(memory_format=options.layout) for part in parts]
        self.groups = [list(module.parameters()) for module in modules]
        adam_options = {"fused": True, "capturable": device.type == "cuda"} if options.tuned else {}
        self.optimizers = [torch.optim.Adam(group, 1e-3, (0.5, 0.999), **adam_options) for group in self.groups]
        self.average = WeightAverage(self.groups[0])
        self.data = ResidentData(size, 10, batch, device, options)
        self.diverse, self.radius, self.device, self.options = method != "coda_sh", 3.5 * size / 32, device, options
        self.f, self.kl = options.compiled(Net.forward), options.compiled(kl_divergence)
        self.perturb = options.compiled(perturb)
        self.compute_loss = options.compiled(self._compute_loss)

    def forward_adversarial(self, net: Net, x: Tensor, logits: Tensor) -> Tensor:
        start = x.detach().requires_grad_()
        (direction,) = torch.autograd.grad(self.kl(logits.detach(), self.f(net, start, frozen=True)[0]), start)
        return self.f(net, self.perturb(x, direction, self.radius))[0]

    def _compute_loss(self, passes: list[Any], y: Tensor) -> Tensor:
        loss: Any = 0
        for d, ((ys, gs, _), (yt, gt, _), vs, vt) in zip(self.discriminators, passes, strict=True):
            both = torch.cat([gs, gt]).movedim(1, -1).flatten(1)
            frozen = {name: parameter.detach() for name, parameter in d.named_parameters()}
            ds, dt = torch.func.functional_call(d, frozen, both).chunk(2)
            target_terms = domain_loss(dt, ds) + entropy(yt) + kl_divergence(yt, vt)
            loss = loss + F.cross_entropy(ys, y) + kl_divergence(ys, vs) + 0.01 * target_terms
            loss = loss + domain_loss(*d(both.detach()).chunk(2))
        if len(passes) == 2:
            a, b = (target[0].float().softmax(1) for _, target, *_ in passes)
            loss = loss + 0.1 * (a - b).abs().sum(1).mean()
            if self.diverse:
                a, b = (source[2].mean((0, 2, 3), dtype=torch.float32) for source, *_ in passes)
                loss = loss - 0.01 * (a - b).square().sum().clamp(max=10)
        return loss

    def step(self) -> None:
        xs, y, xt = self.data.draw()
        streams = StreamSet(self.options.streams, self.groups[0])
        with self.options.autocast(self.device):
            passes = []
            for h, net in enumerate(self.nets):
                with streams.use_stream(h, 0):
                    source = self.f(net, xs)
                    vat_source = self.forward_adversarial(net, xs, source[0])
                with streams.use_stream(h, 1):
                    target = self.f(net, xt, record=self.nets.index(net) == h)  # once for a shared network
                    vat_target = self.forward_adversarial(net, xt, target[0])
                passes.append((source, target, vat_source, vat_target))
            streams.join()
            loss = self.compute_loss(passes, y)
        loss.backward()
        streams.join()
        for optimizer in self.optimizers:
            optimizer.step()
            optimizer.zero_grad()
        self.average.step()
