"""The registry of methods, and the types for defining a custom method."""

from fastda.errors import create_unknown_name_error
from fastda.methods.adabn import Adabn
from fastda.methods.adda import Adda
from fastda.methods.att import Att
from fastda.methods.base import Method, Phase, Runner, Term, Update
from fastda.methods.cdan import Cdan
from fastda.methods.coda import Coda, CodaBn, CodaSh
from fastda.methods.dada import Dada
from fastda.methods.dan import Dan
from fastda.methods.dann import Dann
from fastda.methods.dirt_t import DirtT
from fastda.methods.dsn import Dsn
from fastda.methods.fixmatch import FixMatch
from fastda.methods.gta import Gta
from fastda.methods.mada import Mada
from fastda.methods.mcc import Mcc
from fastda.methods.mcd import Mcd
from fastda.methods.mdd import Mdd
from fastda.methods.rca import Rca
from fastda.methods.source_only import SourceOnly
from fastda.methods.tat import Tat
from fastda.methods.vada import Vada

__all__ = ["METHODS", "Method", "Phase", "Runner", "Term", "Update", "get_method_class"]

METHODS: dict[str, type[Method]] = {
    "source_only": SourceOnly,
    "vada": Vada,
    "coda": Coda,
    "coda_bn": CodaBn,
    "coda_sh": CodaSh,
    "dirt_t": DirtT,
    "fixmatch": FixMatch,
    "dada": Dada,
    "dann": Dann,
    "dan": Dan,
    "cdan": Cdan,
    "mcd": Mcd,
    "rca": Rca,
    "mdd": Mdd,
    "mcc": Mcc,
    "adda": Adda,
    "mada": Mada,
    "tat": Tat,
    "att": Att,
    "dsn": Dsn,
    "gta": Gta,
    "adabn": Adabn,
}


def get_method_class(name: str) -> type[Method]:
    if name not in METHODS:
        raise create_unknown_name_error("method", name, METHODS)
    return METHODS[name]
