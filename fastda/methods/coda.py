"""Co-DA, Eq. 7: the sum of VADA's loss over the hypotheses + lambda_p L_p - lambda_div D_g."""

from dataclasses import dataclass
from itertools import combinations, cycle
from typing import ClassVar

from torch import Tensor

from fastda.config.fields import Role, setting
from fastda.errors import UserError
from fastda.kernels.losses.diversity import diversity_and_distance
from fastda.losses import l1_agreement
from fastda.methods.base import Term
from fastda.methods.vada import Vada
from fastda.models import mlp
from fastda.models.architecture import Architecture
from fastda.models.classifier import split_row_groups
from fastda.models.ensemble import Ensemble, Sharing, View


class Coda(Vada):
    """Kumar et al., "Co-regularized Alignment for Unsupervised Domain Adaptation", NeurIPS 2018.

    The hypotheses share no parameters.
    """

    @dataclass(frozen=True)
    class Settings(Vada.Settings):
        hypotheses: int = setting(2, "Number of hypotheses.", role=Role.MODEL, ge=1, le=64)
        lambda_p: float = setting(0.1, "Weight of the L1 disagreement between hypotheses on the target.")
        lambda_div: float = setting(0.01, "Weight of the diversity term on mean source features.")
        nu: float = setting(10.0, "Upper bound on the squared distance in the diversity term.")
        split_encoders: bool = setting(False, "Each hypothesis after the first reads one encoder.", role=Role.MODEL)

    sharing: ClassVar[Sharing] = "nothing"

    def build_ensemble(self, architecture: Architecture) -> Ensemble:
        network = architecture.ensemble(self.settings.hypotheses, self.sharing)
        if self.settings.split_encoders:
            if self.sharing != "nothing" or architecture.config.model != mlp.NAME or not architecture.column_ranges:
                raise UserError("split_encoders=true requires method=coda and model=mlp on an encoder")
            for member, columns in zip(network.members[1:], cycle(architecture.column_ranges)):
                mlp.restrict_inputs(member, columns)
        return network

    def compute_pair_terms(self, views: list[View], target: Tensor) -> list[Term]:
        settings, terms = self.settings, []
        pair_weight = 1 / max(settings.hypotheses - 1, 1)  # keeps the total weight per hypothesis as in the paper
        if settings.lambda_p:
            pairs = combinations(target.unbind(), 2)
            terms += [Term("disagreement", l1_agreement(a, b), pair_weight * settings.lambda_p) for a, b in pairs]
        if settings.lambda_div and self.sharing != "everything":
            per_view = (split_row_groups(view.embedding, 2 * len(view.hypotheses))[::2] for view in views)
            source_features = [group for groups in per_view for group in groups]
            for a, b in combinations(source_features, 2):
                capped, distance = diversity_and_distance(a, b, settings.nu)
                terms.append(Term("diversity", capped, -pair_weight * settings.lambda_div))
                terms.append(Term("distance", distance, 0.0))
        return terms


class CodaBn(Coda):
    """Co-DA (Kumar et al., 2018) with shared weights and separate normalisation layers."""

    sharing = "weights"


class CodaSh(Coda):
    """Co-DA (Kumar et al., 2018) with all parameters shared: only dropout and noise differ, and D_g is omitted."""

    sharing = "everything"
