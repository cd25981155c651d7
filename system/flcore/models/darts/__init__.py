"""The DARTS space (Liu et al., arXiv:1806.09055): its architectures, and the supernet that holds them all."""

from flcore.models.darts.genotype import FEDNAS_V1, Genotype
from flcore.models.darts.network import Network, architecture_of
from flcore.models.darts.storage import find_genotype, names_genotype, resized, to_json
from flcore.models.darts.supernet import TABLES, supernet_architecture

__all__ = [
    "FEDNAS_V1",
    "TABLES",
    "Genotype",
    "Network",
    "architecture_of",
    "find_genotype",
    "names_genotype",
    "resized",
    "supernet_architecture",
    "to_json",
]
