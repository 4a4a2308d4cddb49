"""Detection of PCs that reflect a long-range LD region or a few samples instead of ancestry."""

from typing import NamedTuple

import numpy as np

from popstrat_dask.genotypes.selection import Selection
from popstrat_dask.kernels.segments import find_max_sum_runs
from popstrat_dask.typing import Bools, Floats, Ints

MIN_ENRICHMENT = 4  # a region's mean squared loading, relative to the PC's
MIN_EXCESS = 0.1  # fraction of the PC's squared loadings, beyond MIN_ENRICHMENT
MAX_NULL_EXCESS = 40  # in mean squared loadings; independent variants stay below it
MAX_OUTLIER_SAMPLES = 5


class LdRegion(NamedTuple):
    """A long-range LD region that dominates a component."""

    name: str  # chrom:start-end
    first: int  # variant indices in the store, both inclusive
    last: int
    loading_fraction: float  # of the component's squared loadings


def find_ld_regions(selection: Selection, loadings: Floats) -> list[LdRegion | None]:
    """Return the long-range LD region that dominates each component, or None.

    Ancestry shifts frequencies genome-wide, so its loadings are evenly distributed. An inversion
    or a long haplotype concentrates them in one region.
    """
    variant_count = len(selection)
    baseline = MIN_ENRICHMENT / variant_count
    excess, first_rows, last_rows = find_max_sum_runs(loadings, selection.contig, baseline)
    regions: list[LdRegion | None] = [None] * len(excess)
    for component in np.flatnonzero(excess >= max(MIN_EXCESS, MAX_NULL_EXCESS / variant_count)):
        first, last = first_rows[component], last_rows[component]
        start, end = selection.position[[first, last]]
        regions[component] = LdRegion(
            f"{selection.contigs[selection.contig[first]]}:{start}-{end}",
            int(selection.index[first]),
            int(selection.index[last]),
            float(excess[component] + baseline * (last - first + 1)),
        )
    return regions


def count_leading_samples(vectors: Floats) -> tuple[Ints, Bools]:
    """Count the samples that explain half of each unit vector's variance, and flag small counts.

    The count is about 12% of the samples for noise, and half of its members for a population.
    """
    cumulative_variance = np.cumsum(np.sort(vectors.T**2)[:, ::-1], axis=1)
    counts = (cumulative_variance < 0.5).sum(axis=1) + 1
    return counts, counts <= min(MAX_OUTLIER_SAMPLES, len(vectors) / 40)
