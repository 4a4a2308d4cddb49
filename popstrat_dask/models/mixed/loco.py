"""Kinship without the tested chromosome, so that a variant does not adjust for itself."""

import os
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from popstrat_dask.exceptions import InputError
from popstrat_dask.execution.memory import require_memory
from popstrat_dask.genotypes.cohort import Cohort
from popstrat_dask.genotypes.filters import VariantRules
from popstrat_dask.io.kinship import Kinship, KinshipLike, read_kinship
from popstrat_dask.models.mixed.kinship import find_matrix_rows, join_kinship, select_matrix_samples
from popstrat_dask.models.mixed.relatedness import (
    DENSE_ADVICE,
    DENSE_BYTES_PER_ENTRY,
    Relatedness,
)
from popstrat_dask.structure.kinship import select_markers
from popstrat_dask.structure.similarity import (
    compute_similarity,
    compute_similarity_with_counts,
    estimate_workspace_bytes,
)

RelatednessLoader = Callable[[str], Relatedness]

PLACEHOLDER = "{chrom}"
# During a fit: the whole matrix, its counts, the matrix being fitted and the previous model.
RETAINED_BYTES_PER_ENTRY = 36
_PER_CHROMOSOME_ADVICE = (
    "Make a matrix for each chromosome from the other chromosomes' variants, and name them all "
    f"with {PLACEHOLDER}, as in --kinship 'without_{PLACEHOLDER}'."
)


def prepare_scan_kinship(
    cohort: Cohort, kinship: KinshipLike, loco: bool
) -> tuple[Cohort, Relatedness | RelatednessLoader]:
    """Keep the samples that have a kinship, and return their matrix or a loader by chromosome."""
    if isinstance(kinship, str | os.PathLike) and PLACEHOLDER in os.fspath(kinship):
        return _load_from_files(cohort, os.fspath(kinship))
    return (
        _recompute_from_markers(cohort, read_kinship(kinship))
        if loco
        else join_kinship(cohort, kinship)
    )


def _load_from_files(cohort: Cohort, pattern: str) -> tuple[Cohort, RelatednessLoader]:
    selection = cohort.resolve_selection()
    for contig_index in np.unique(selection.contig):  # all are opened before any is decomposed
        name = pattern.replace(PLACEHOLDER, selection.contigs[contig_index])
        cohort = select_matrix_samples(cohort, read_kinship(name))
    return cohort, lambda name: join_kinship(cohort, pattern.replace(PLACEHOLDER, name))[1]


def _recompute_from_markers(
    cohort: Cohort, input_kinship: Kinship
) -> tuple[Cohort, RelatednessLoader]:
    """Select the matrix's markers from its settings, and check that they reproduce it."""
    if input_kinship.kind not in ("grm", "cov", "ibs"):
        raise InputError(
            "A chromosome can be taken only out of a dense matrix from `popstrat kinship`. "
            + _PER_CHROMOSOME_ADVICE
        )
    rows = find_matrix_rows(cohort, input_kinship)
    cohort = select_matrix_samples(cohort, input_kinship)
    source = replace(cohort, sample_rows=np.flatnonzero(rows >= 0), rules=VariantRules())
    require_memory(
        (DENSE_BYTES_PER_ENTRY + RETAINED_BYTES_PER_ENTRY) * source.n_samples**2
        + estimate_workspace_bytes(source.n_samples, input_kinship.kind, None),
        f"Leaving each chromosome out of a kinship matrix of {source.n_samples:,} samples",
        DENSE_ADVICE,
    )
    settings = input_kinship.settings
    markers = select_markers(
        source, settings["n_variants"], settings["seed"], {"maf_class": settings["maf_class"]}
    )
    full_matrix, full_counts = compute_similarity_with_counts(markers, input_kinship.kind)
    if not np.allclose(
        full_matrix, input_kinship.take(rows[source.sample_rows]), rtol=1e-5, atol=1e-5
    ):
        raise InputError(
            f"The kinship matrix is not that of this store's {settings['maf_class']} variants, so "
            "no chromosome can be taken out of it. Was it made from other genotypes, or with "
            f"--extract, --chrom or another filter? {_PER_CHROMOSOME_ADVICE}"
        )
    if len(np.unique(markers.contig)) < 2:
        raise InputError("The kinship matrix comes from one chromosome, so none can be left out.")

    def exclude_chromosome(name: str) -> Relatedness:
        is_on_chromosome = markers.contig == markers.contigs.index(name)
        matrix = full_matrix.astype(float)
        if is_on_chromosome.any() and input_kinship.kind == "cov":  # not a mean over variants
            matrix[:] = compute_similarity(markers.take_variants(~is_on_chromosome, ""), "cov")
        elif is_on_chromosome.any():
            chromosome_matrix, chromosome_counts = compute_similarity_with_counts(
                markers.take_variants(is_on_chromosome, ""), input_kinship.kind
            )
            matrix += (
                (matrix - chromosome_matrix)
                * chromosome_counts
                / np.maximum(full_counts - chromosome_counts, 1)
            )
        return Relatedness(matrix).select_samples(
            np.searchsorted(source.sample_rows, cohort.sample_rows)
        )

    return cohort, exclude_chromosome
