"""DIRT-T: beta KL(teacher || student) + lambda_ce (L_ce + L_vt), on the target only."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial

import torch

from fastda.config.fields import Role, setting
from fastda.losses import cross_entropy, entropy, vat_divergence
from fastda.methods.base import Method, Runner, Term, Update
from fastda.methods.fixmatch import FixMatch
from fastda.methods.parts import copy_frozen
from fastda.methods.self_training import SelfTrainingSettings, check_image_input, compute_fixmatch_from_view
from fastda.methods.smoothness import VatSettings, mixup_terms, vat_terms
from fastda.methods.vada import Vada
from fastda.models.architecture import Architecture
from fastda.models.ensemble import SharedPrefix
from fastda.models.passes import TARGET, get_current_pass
from fastda.pipelines.loaders.data_loader import Batch


class DirtT(Method):
    """Shu et al., "A DIRT-T Approach to Unsupervised Domain Adaptation", ICLR 2018.

    Refines a trained run. Each hypothesis trains independently, with a separate copy of any shared weights.
    """

    @dataclass(frozen=True)
    class Settings(VatSettings, SelfTrainingSettings):
        hypotheses: int = setting(1, "Number of hypotheses.", role=Role.MODEL, ge=1, le=64)
        beta: float = setting(0.01, "Weight of KL(teacher || student).")
        lambda_y: float = setting(0.0, "Weight of the cross-entropy on labelled and pseudo-labelled samples.")
        lambda_ce: float = setting(0.01, "Weight of the target entropy, VAT and mixup terms.")
        mixup: bool = setting(False, "Add the virtual mixup term.")
        teacher_every: int = setting(5000, "Steps between teacher updates from the EMA weights.", ge=1)

    uses_source = False

    @staticmethod
    def get_inherited_settings(parent: type[Method] | None) -> set[str]:
        """Return the names of the settings that are inherited from a run of the method `parent`."""
        if parent and issubclass(parent, FixMatch):
            return {"lambda_fm"}
        return {"lambda_ce", "mixup"} if parent and issubclass(parent, Vada) else set()

    def __init__(self, settings: Settings, architecture: Architecture) -> None:
        super().__init__(settings, architecture)
        if settings.lambda_fm:
            check_image_input(architecture, f"lambda_fm={settings.lambda_fm}")
        self.network = architecture.ensemble(settings.hypotheses)
        self.teachers = torch.nn.ModuleList(copy_frozen(member).eval() for member in self.network.members)

    def before_step(self, step: int, averaged: Callable[[], AbstractContextManager[None]]) -> None:
        if step % self.settings.teacher_every == 0:
            with averaged():
                for teacher, student in zip(self.teachers, self.network.members, strict=True):
                    teacher.load_state_dict(student.state_dict())

    def step(self, batch: Batch, run: Runner) -> Iterator[Update]:
        compute_terms = partial(self.compute_terms, self.network.start(batch.images, TARGET), batch, run)
        partition_terms = run.map(compute_terms, self.network.partitions, aside=True)
        yield {"all": [term for terms in partition_terms for term in terms]}

    def compute_terms(self, start: SharedPrefix, batch: Batch, run: Runner, hypothesis: range) -> list[Term]:
        settings, labels, view = self.settings, batch.labels, self.network.clean(start, hypothesis)
        logits = view.logits.flatten(0, 2)
        with torch.no_grad(), get_current_pass().autocast():
            teacher_logits = self.teachers[hypothesis.start](view.get_images(TARGET))
        terms = []
        if settings.lambda_y:
            terms.append(Term("classification", cross_entropy(logits, labels, "sum") / len(labels), settings.lambda_y))
        terms += compute_fixmatch_from_view(self.network, batch.images, settings, run, batch, view)
        terms.append(Term("teacher", vat_divergence(teacher_logits, logits), settings.beta))
        terms.append(Term("entropy", entropy(logits), settings.lambda_ce))
        terms += vat_terms(self.network, view, settings.vat_radius, (0, settings.lambda_ce))
        return terms + mixup_terms(self.network, view, (0, settings.lambda_ce * settings.mixup))
