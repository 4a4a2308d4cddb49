"""The registered trait families."""

from popstrat_dask.models.binomial import BinomialFamily
from popstrat_dask.models.family import TraitFamily
from popstrat_dask.models.gaussian import GaussianFamily

BINOMIAL = BinomialFamily()
GAUSSIAN = GaussianFamily()
FAMILIES: dict[str, TraitFamily] = {family.trait_type: family for family in (BINOMIAL, GAUSSIAN)}
