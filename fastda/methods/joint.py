"""The base class of RCA and DADA: a regularised classifier, and discriminators over (domain, class) pairs."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from torch import Tensor, nn

from fastda.config.fields import setting
from fastda.losses import cross_entropy, entropy
from fastda.methods.base import Term
from fastda.methods.parts import SingleHypothesisMethod
from fastda.methods.smoothness import VatSettings, vat_terms
from fastda.models.architecture import Architecture
from fastda.models.classifier import flat
from fastda.models.ensemble import View
from fastda.models.heads import JointDiscriminators
from fastda.models.passes import BOTH


class Joint(SingleHypothesisMethod):
    """Setting names and equation numbers follow the DADA paper (Du et al., 2020)."""

    @dataclass(frozen=True)
    class Settings(VatSettings):
        lambda_dsc: float = setting(1.0, "Weight of the discriminators' source cross-entropy.")
        lambda_dtc: float = setting(1.0, "Weight of the discriminators' target cross-entropy.")
        lambda_dsa: float = setting(0.1, "Weight of the source alignment loss.")
        lambda_dta: float = setting(0.1, "Weight of the target alignment loss.")
        ssl: bool = setting(True, "Include the entropy and VAT terms.")
        lambda_te: float = setting(0.1, "Weight of the target entropy.")
        mean_entropy: bool = setting(True, "Divide the entropy by the class count, unlike Eq. 16.")
        lambda_svat: float = setting(1.0, "Weight of VAT on the source.")
        lambda_tvat: float = setting(1.0, "Weight of VAT on the target.")
        adversary_width: int = setting(1024, "Hidden width of each discriminator.", ge=1, le=16_384)

    discriminator_count: int

    def __init__(self, settings: Settings, architecture: Architecture) -> None:
        super().__init__(settings, architecture)
        shape = self.network.feature_size, settings.adversary_width, architecture.class_count
        self.discriminators = JointDiscriminators(self.discriminator_count, *shape)

    def groups(self) -> Mapping[str, Iterable[nn.Parameter]]:
        return self.get_network_groups() | {"D": self.discriminators.parameters()}

    def run_discriminators(self, features: Tensor, pass_id: int, domains: range = BOTH, frozen: bool = False) -> Tensor:
        """Return logits [discriminator_count, d, B, 2K] for `features` in the pass `pass_id`."""
        with self.network.enter_pass(pass_id, range(1), domains, frozen=frozen):
            return self.discriminators(flat(features)).unflatten(1, (len(domains), -1))

    def compute_predictor_terms(self, view: View, labels: Tensor) -> list[Term]:
        """Return the cross-entropy and entropy terms of Eq. 23."""
        settings, (source, target) = self.settings, view.logits[0]
        terms = [Term("classification", cross_entropy(source, labels))]
        if settings.ssl and settings.lambda_te:
            weight = settings.lambda_te / (target.shape[1] if settings.mean_entropy else 1)
            terms.append(Term("entropy", entropy(target), weight))
        return terms

    def compute_smoothness_terms(self, view: View, head_only: bool = False) -> list[Term]:
        """Return the VAT terms of Eqs. 17 and 18."""
        weights = (self.settings.lambda_svat, self.settings.lambda_tvat) if self.settings.ssl else (0, 0)
        return vat_terms(self.network, view, self.settings.vat_radius, weights, head_only)
