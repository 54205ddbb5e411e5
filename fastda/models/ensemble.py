"""An ensemble of one or more hypotheses, and the forward passes that a training step runs through it."""

import contextlib
import re
from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from typing import Any, Literal, NamedTuple, cast

import torch
from torch import Tensor, nn

from fastda.config.schema import Config
from fastda.kernels.augment import Strength, augment
from fastda.kernels.images import Images
from fastda.kernels.layers import get_accumulation_dtype
from fastda.models.classifier import Classifier
from fastda.models.layers import LayerNorm, Noise, Norm, StandardInput, run_layers
from fastda.models.passes import BOTH, CLEAN, TARGET, Pass, SavedBackward, forward_pass, get_current_pass

Sharing = Literal["nothing", "weights", "everything"]  # "weights" shares all but the normalisation layers
NORM_CLASS_PATTERN = re.compile(r"Norm(\dd)?$")  # matched by name, since some timm norms subclass no PyTorch norm

AUGMENTATION_STREAM = 250  # random stream id; augmentation also uses the next two ids


class SharedPrefix(NamedTuple):
    """The state of the clean pass after the layers that all hypotheses share."""

    value: Any
    saved_backward: SavedBackward
    domains: range
    statistics_domain: range | None


class View(NamedTuple):
    """Outputs of the clean pass of h hypotheses over D domains of B samples, ordered by hypothesis, then domain."""

    hypotheses: range
    domains: range
    logits: Tensor  # [h, D, B, K]
    features: Tensor  # [h D B, ...], the output of the feature extractor g
    embedding: Tensor  # `features` before the final dropout and noise layer
    stems: list[Tensor]  # h stem outputs, each [D B, ...]
    saved_backwards: list[SavedBackward]  # per stem, the backward functions to the input images

    def get_group_indices(self, domains: range) -> range:
        """Return the indices of `domains` within `self.domains`."""
        return range(self.domains.index(domains.start), self.domains.index(domains[-1]) + 1)

    def select_rows(self, x: Tensor, domains: range) -> Tensor:
        """Return the rows of `domains` from one hypothesis's tensor `x` [D B, ...]."""
        groups, batch_size = self.get_group_indices(domains), self.logits.shape[2]
        return x[groups.start * batch_size : groups.stop * batch_size]

    def get_images(self, domains: range) -> Tensor:
        """Return the inputs of `domains`, repeated per hypothesis: fp32 [h d B, C, H, W] or [h d B, D]."""
        images = (cast(Tensor, saved.images) for saved in self.saved_backwards)
        return concatenate([self.select_rows(x, domains).detach() for x in images])

    def get_detached_logits(self, domains: range) -> Tensor:
        """Return the logits [h, d, B, K] of `domains`, detached."""
        groups = self.get_group_indices(domains)
        return self.logits.detach()[:, groups.start : groups.stop]


def concatenate(tensors: Sequence[Tensor]) -> Tensor:
    """Like `torch.cat`, but returns a single tensor without copying it."""
    return torch.cat(list(tensors)) if len(tensors) > 1 else tensors[0]


class Ensemble(nn.Module):
    feature_size: int

    def __init__(self, build: Callable[[], Classifier], count: int, sharing: Sharing, config: Config) -> None:
        super().__init__()
        first = build()
        members = [first] + [first if sharing == "everything" else build() for _ in range(count - 1)]
        self.members = cast(list[Classifier], nn.ModuleList(members))
        layer_groups = list(zip(*(member.modules() for member in members), strict=True))
        if sharing == "weights":
            _tie_parameters([layers for layers in layer_groups if not _is_norm_layer(layers[0])])
        unshared = [layers for layers in layer_groups if not _have_same_parameters(layers, recurse=False)]
        self.peers = {layer: layers for layers in unshared for layer in layers}
        stacked = config.stack and all(isinstance(layers[0], Norm | LayerNorm) for layers in unshared)
        # Partitions run independently: one stacked batch of all hypotheses, or one partition per hypothesis.
        self.partitions = [range(count)] if stacked else [range(h, h + 1) for h in range(count)]
        is_shared = [_have_same_parameters([m.features[i] for m in members], recurse=True) for i in range(first.stem)]
        self.shared_depth = [*is_shared, False].index(False) if config.share_stem else 0
        self.vat_on_features = config.vat_on_features
        self.reuse_stem = config.reuse_stem and first.has_noise

    def get_pretrained_parameters(self) -> set[Tensor]:
        return {parameter for member in self.members for parameter in member.pretrained}

    def enter_pass(
        self, pass_id: int, hypotheses: range, domains: range, **fields: Any
    ) -> contextlib.AbstractContextManager[Pass]:
        return forward_pass(pass_id, hypotheses=hypotheses, domains=domains, peers=self.peers, **fields)

    def start(self, images: Images, domains: range = BOTH, statistics_domain: range | None = TARGET) -> SharedPrefix:
        """Run the shared layers of the clean pass. Running statistics are updated from `statistics_domain`."""
        saved, layers = SavedBackward(), list(self.members[0].features)[: self.shared_depth]
        with self.enter_pass(CLEAN, range(1), domains, statistics_domain=statistics_domain, saved_backward=saved):
            return SharedPrefix(run_layers(layers, images), saved, domains, statistics_domain)

    def clean(self, start: SharedPrefix, hypotheses: range = range(1)) -> View:
        """Run the remaining layers of the clean pass for `hypotheses`, which is an element of `partitions`."""
        member = self.members[hypotheses.start]
        stems, saved_backwards = [], []
        enter_pass = partial(self.enter_pass, CLEAN, domains=start.domains, statistics_domain=start.statistics_domain)
        for h in hypotheses:  # stems are not stacked: each is large and saves separate backward functions
            saved_backwards.append(SavedBackward(start.saved_backward.images, list(start.saved_backward.pullbacks)))
            with enter_pass(range(h, h + 1), saved_backward=saved_backwards[-1]):
                stems.append(run_layers(list(self.members[h].features)[self.shared_depth : member.stem], start.value))
        with enter_pass(hypotheses):
            layers = list(member.features)
            embedding = run_layers(layers[member.stem : member.embedding_depth], concatenate(stems))
            features = run_layers(layers[member.embedding_depth :], embedding)
            logits = run_layers(member.head, features).unflatten(0, (len(hypotheses), len(start.domains), -1))
        view = View(hypotheses, start.domains, logits, features, embedding, stems, saved_backwards)
        predictions = get_current_pass().tape.predictions
        if predictions is not None and 0 in hypotheses and TARGET.start in start.domains:
            predictions.append(self.predict_classes(view))
        return view

    @torch.no_grad()
    def predict_classes(self, view: View) -> Tensor:
        """Return the first hypothesis's predicted classes [D, B], for class prior estimation.

        Noise attenuates the difference between the domains' class frequencies, and per-domain batch norm on the logits
        removes it. A network with noise is therefore rerun from its stem, without noise layers and with logit
        statistics shared by both domains.
        """
        member = self.members[0]
        if not member.has_noise:
            return view.logits[0].argmax(-1)
        *layers, logit_norm = [x for x in [*member.features, *member.head][member.stem :] if not isinstance(x, Noise)]
        with self.enter_pass(CLEAN, range(1), view.domains, frozen=True):
            raw_logits = run_layers(layers, view.stems[0].detach())
        with self.enter_pass(CLEAN, range(1), range(1), frozen=True):
            return logit_norm(raw_logits).argmax(-1).view(len(view.domains), -1)

    def run_features(self, x: Images | Tensor, pass_id: int, domains: range, hypotheses: range = range(1)) -> Tensor:
        """Run only the feature extractor g in the pass `pass_id`. Returns features [h d B, ...]."""
        with self.enter_pass(pass_id, hypotheses, domains):
            return run_layers(self.members[hypotheses.start].features, x)

    def run_head(self, features: Tensor, pass_id: int, domains: range, hypotheses: range = range(1)) -> Tensor:
        """Run only the head in the pass `pass_id`. Returns logits [h, d, B, K]."""
        with self.enter_pass(pass_id, hypotheses, domains):
            logits = run_layers(self.members[hypotheses.start].head, features)
        return logits.unflatten(0, (len(hypotheses), len(domains), -1))

    def forward_augmented(
        self,
        inputs: Sequence[tuple[Images, Strength]],
        pass_id: int,
        domains: range,
        hypotheses: range = range(1),
        statistics_domain: range | None = None,
        share_statistics: bool = False,
    ) -> Tensor:
        """Return logits [h, d, B, K] for each domain's images, augmented independently per hypothesis.

        With `share_statistics`, batch statistics are computed over all `domains` jointly.
        """
        member, groups = self.members[hypotheses.start], []
        fused = isinstance(member.features[0], StandardInput)  # if so, the augmentation kernel also standardises
        for h, (d, (images, strength)) in product(hypotheses, zip(domains, inputs, strict=True)):
            with self.enter_pass(pass_id, range(h, h + 1), range(d, d + 1)) as context:
                dtype = context.tape.dtype if fused else get_accumulation_dtype(context.tape.dtype)
                groups.append(augment(images, context.get_random_stream(AUGMENTATION_STREAM), strength, fused, dtype))
        norm_domains = domains[-1:] if share_statistics else domains
        with self.enter_pass(pass_id, hypotheses, norm_domains, statistics_domain=statistics_domain):
            logits = run_layers([*member.features, *member.head][fused:], concatenate(groups))
        return logits.unflatten(0, (len(hypotheses), len(domains), -1))

    def forward(
        self, x: Tensor, pass_id: int, hypotheses: range, domains: range, *, skip: int = 0, frozen: bool = False
    ) -> Tensor:
        """Return logits [h, d, B, K] for `x` [h d B, ...] in the pass `pass_id`, omitting the first `skip` layers."""
        member = self.members[hypotheses.start]
        with self.enter_pass(pass_id, hypotheses, domains, frozen=frozen):
            logits = run_layers([*member.features, *member.head][skip:], x)
        return logits.unflatten(0, (len(hypotheses), len(domains), -1))


def _is_norm_layer(layer: nn.Module) -> bool:
    return any(NORM_CLASS_PATTERN.search(layer_class.__name__) for layer_class in type(layer).__mro__)


def _tie_parameters(layer_groups: list[tuple[nn.Module, ...]]) -> None:
    for first, *other_layers in layer_groups:
        for name, parameter in first.named_parameters(recurse=False):
            for other in other_layers:
                setattr(other, name, parameter)


def _have_same_parameters(layers: Sequence[nn.Module], recurse: bool) -> bool:
    """Return whether all `layers` hold identical parameter objects."""
    return len({tuple(map(id, layer.parameters(recurse))) for layer in layers}) == 1
