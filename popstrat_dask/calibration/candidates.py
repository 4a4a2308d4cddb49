"""The candidate adjustments of a calibration."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from popstrat_dask.exceptions import InputError, InsufficientDataError
from popstrat_dask.genotypes.cohort import Cohort
from popstrat_dask.io.covariates import find_independent_columns
from popstrat_dask.models.mixed.kinship import join_kinship
from popstrat_dask.models.mixed.relatedness import Relatedness
from popstrat_dask.results.run_summary import RunSummary, SummaryEntries
from popstrat_dask.simulation.replicates import Adjustment
from popstrat_dask.structure.kinship import kinship
from popstrat_dask.structure.pca import pca
from popstrat_dask.structure.relatives import TooManyPairsError, sparse_kinship
from popstrat_dask.typing import Floats

PC_COUNTS = (1, 2, 3, 5, 10, 20)
MIXED_MODEL_PC_COUNTS = (0, 5)  # common-variant PCs beside a mixed model
MAX_PCA_VARIANTS = 100_000  # for one set of PCs
MIN_PCA_VARIANTS = 100
MAX_DENSE_SAMPLES = 5_000  # for IBS PCs and a dense kinship matrix
MIN_RELATED_FRACTION = 0.02  # of samples excluded from the PCA fit, to evaluate a mixed model

# Keywords of `pca`. Of two candidates with equal PC counts, the earlier ranks as simpler.
SOURCES: dict[str, dict[str, Any]] = {
    "common": {"maf_class": "common"},
    "combined": {"maf_class": "all"},
    "low-frequency": {"maf_class": "low"},
    "rare": {"maf_class": "rare"},
    "IBS": {"maf_class": "common", "matrix": "ibs"},
}


class Candidate(NamedTuple):
    """`n_pcs` PCs from `source` ("given" for the user's PCs), with or without a mixed model."""

    source: str
    n_pcs: int
    mixed: bool = False

    @property
    def name(self) -> str:
        kind = self.source if self.source in ("IBS", "given") else f"{self.source}-variant"
        noun = "PCs" if self.n_pcs > 1 else "PC"
        pcs = f"{self.n_pcs} {kind} {noun}"
        if self.mixed:
            return f"a mixed model with {pcs}" if self.n_pcs else "a mixed model"
        return pcs if self.n_pcs else "no adjustment"


def compute_pcs(cohort: Cohort, source: str, n_pcs: int, seed: int) -> xr.Dataset:
    """Compute the PCs of `source`, with the same options for evaluation and recommendation."""
    return pca(cohort, n_pcs=n_pcs, n_variants=MAX_PCA_VARIANTS, seed=seed, **SOURCES[source])


def compute_kinship(cohort: Cohort, seed: int) -> xr.Dataset:
    """Compute the mixed model's matrix: the GRM, or a sparse one for a large cohort."""
    estimate_kinship = kinship if cohort.n_samples <= MAX_DENSE_SAMPLES else sparse_kinship
    try:
        return estimate_kinship(cohort, n_variants=MAX_PCA_VARIANTS, seed=seed)
    except TooManyPairsError:
        # Continuing without a mixed model could recommend PCs to a cohort that needs one.
        raise InputError(
            "Too many pairs look related for a sparse kinship matrix, as happens in a closed "
            "population or with only a small part of the genome. Use all autosomes, or compute a "
            "matrix from other markers or a pedigree and pass it as --kinship."
        ) from None


def compute_pc_sets(cohort: Cohort, seed: int) -> tuple[dict[str, xr.Dataset], SummaryEntries]:
    """Compute the PCs of every source for which `cohort` has enough variants."""
    pc_sets = {}
    summary_entries: SummaryEntries = {}
    max_pc_count = min(max(PC_COUNTS), max(1, cohort.n_samples // 10))
    for source in SOURCES:
        label = f"{source} PCs not tried"
        if source == "IBS" and cohort.n_samples > MAX_DENSE_SAMPLES:
            summary_entries[label] = f"over {MAX_DENSE_SAMPLES:,} samples"
            continue
        try:
            pcs = compute_pcs(cohort, source, max_pc_count, seed)
        except InsufficientDataError:
            summary_entries[label] = "the cohort has no such variants, or too few samples"
            continue
        if pcs.sizes["variants"] < MIN_PCA_VARIANTS and source != "common":
            summary_entries[label] = f"only {pcs.sizes['variants']} variants after pruning"
        else:
            pc_sets[source] = pcs
    if not pc_sets:
        raise InsufficientDataError("The cohort has too few variants or samples for any PCs.")
    return pc_sets, summary_entries


def find_relatedness(cohort: Cohort, pcs: xr.Dataset, seed: int) -> Relatedness | None:
    """Return the relatedness of `cohort`, or None if the PCA excluded few samples as relatives."""
    is_mostly_related = RunSummary.from_attrs(pcs.attrs).is_mostly_related
    if is_mostly_related or 1 - pcs["sample_fitted"].mean() >= MIN_RELATED_FRACTION:
        return join_kinship(cohort, compute_kinship(cohort, seed))[1]
    return None


def list_candidates(
    covariates: Floats, vectors: dict[str, Floats], relatedness: Relatedness | None
) -> dict[Candidate, Adjustment]:
    """Return the adjustment of every candidate, ordered from simplest to most complex."""

    def build_covariates(source: str, pc_count: int) -> Floats:
        columns = np.hstack([covariates, vectors[source][:, :pc_count]]) if pc_count else covariates
        names = [str(index) for index in range(columns.shape[1])]
        return columns[:, find_independent_columns(columns, names)[0]]

    def iterate_pc_counts(source: str) -> Iterator[int]:
        max_pc_count = vectors[source].shape[1]
        yield from (pc_count for pc_count in PC_COUNTS if pc_count < max_pc_count)
        yield max_pc_count

    fixed_effect_candidates = [
        Candidate(source, pc_count) for source in vectors for pc_count in iterate_pc_counts(source)
    ]
    candidates = {
        candidate: Adjustment(build_covariates(candidate.source, candidate.n_pcs))
        for candidate in [Candidate("", 0), *sorted(fixed_effect_candidates, key=lambda c: c.n_pcs)]
    }
    if relatedness is not None:
        relatedness.spectrum  # noqa: B018  decomposed here once, not on every worker
        source = next(iter(vectors))
        for pc_count in {
            min(pc_count, vectors[source].shape[1]): None for pc_count in MIXED_MODEL_PC_COUNTS
        }:
            candidate = Candidate(source if pc_count else "", pc_count, mixed=True)
            candidates[candidate] = Adjustment(build_covariates(source, pc_count), relatedness)
    return candidates
