"""No confounder may be in LD with a region that is tested as null."""

import numpy as np
import pytest

import popstrat_dask as ps
from popstrat_dask.calibration.genome import split_genome
from tests.helpers import build_genotype_dataset, draw_random_codes


def resolve_split(contigs, regions=None):
    cohort = ps.open_cohort(
        build_genotype_dataset(draw_random_codes(0, m=2400, n=120), contigs=tuple(contigs))
    )
    genome_split = split_genome(cohort, regions and ps.read_regions(regions), 0)
    return genome_split.held_out.resolve_selection(), genome_split.retained.resolve_selection()


@pytest.mark.parametrize("contigs", ["12", "123", "1234", "12345", "1234567"])
def test_chromosomes_are_held_out_whole(contigs):
    held_out, retained = resolve_split(contigs)
    assert not set(held_out.contig) & set(retained.contig)


@pytest.mark.parametrize(("contigs", "regions"), [("1", None), ("12", "1:30000-33000")])
def test_segmented_chromosome_has_gap_between_held_out_and_retained_variants(contigs, regions):
    held_out, retained = resolve_split(contigs, regions)
    assert len(held_out) > 200
    assert np.abs(held_out.index[:, None] - retained.index).min() > 80  # a segment has 400 variants
