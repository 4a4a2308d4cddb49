"""PCs against the mixed model, each from common and from rare variants, on one trait."""

from collections.abc import Iterator
from typing import Any, NamedTuple, Unpack

import numpy as np
import pandas as pd
import xarray as xr

from popstrat_dask.association.inflation import inflation
from popstrat_dask.association.single.scan import fit_test, scan_variants
from popstrat_dask.exceptions import (
    ConvergenceError,
    InputError,
    InsufficientDataError,
)
from popstrat_dask.execution.seeds import create_generator
from popstrat_dask.genotypes.cohort import Cohort, CohortLike, open_cohort
from popstrat_dask.genotypes.filters import Filters
from popstrat_dask.genotypes.selection import Selection
from popstrat_dask.io.design import Design, read_design
from popstrat_dask.io.model_spec import ModelSpec, TraitOptions, document_model_keywords
from popstrat_dask.io.tables import TableLike
from popstrat_dask.models.families import GAUSSIAN
from popstrat_dask.models.mixed.kinship import join_kinship
from popstrat_dask.models.mixed.relatedness import (
    InvalidKinshipError,
    Relatedness,
    require_dense_fit_memory,
)
from popstrat_dask.models.options import split_options
from popstrat_dask.results.run_summary import Metric, RunSummary, SummaryEntries, build_attrs
from popstrat_dask.structure.kinship import kinship
from popstrat_dask.structure.pca import pca
from popstrat_dask.structure.pruning import prune, prune_selection, validate_pruning_settings

QUANTILES = {"p_min": 0, "p_q1": 0.25, "p_median": 0.5, "p_q3": 0.75, "p_max": 1}
UNPRUNED = "common, unpruned"
# These errors depend on the data alone, and exclude one adjustment from the comparison.
ADJUSTMENT_ERRORS = (ConvergenceError, InsufficientDataError, InvalidKinshipError)


class _Adjustment(NamedTuple):
    method: str
    source: str  # the variants that the PCs or the matrix came from
    n_source_variants: int
    design: Design
    relatedness: Relatedness | None = None


class ComparisonOptions(TraitOptions, Filters):
    """The filters, and the optional keywords of `ModelSpec` other than PCs."""


@document_model_keywords
def compare_adjustments(
    cohort: CohortLike,
    *,
    pheno: TableLike,
    trait: str,
    n_pcs: int = 25,
    n_variants: int = 10_837,
    n_null: int = 6_228,
    window: int = 50,
    step: int = 5,
    r2: float = 0.05,
    seed: int = 0,
    **options: Unpack[ComparisonOptions],
) -> xr.Dataset:
    """Test a random set of pruned variants, taken as null, under each adjustment.

    The adjustments are those of Zhang and Pan's study of relatives, whose sizes are the defaults:
    none; PCs of the covariance matrix (PCA.V) or of the IBS matrix (PCA.IBS); and EMMAX on the IBS
    matrix; each from pruned common and from pruned rare variants. The IBS matrix of all common
    variants, as `kinship` makes it, comes last: with EMMAX, and for a binary trait also with the
    logistic mixed model. PCs and matrices use all selected samples, with or without the trait.

    Parameters
    ----------
    {pheno, trait, covar, covariates, trait_type, missing_code}
    n_variants
        At most this many pruned variants of a class go into its PCs and its matrix.
    n_null
        At most this many pruned autosomal variants are tested. They are common ones, unless
        `maf_class` says otherwise.
    **options
        Also the filters of `Cohort.select`.

    Returns
    -------
    Dataset
        `p_value`, `neg_log_10_p_value` and `beta` by `adjustments` and `variants`, and the columns
        of `comparison_table`. The run summary names any adjustment that failed.
    """
    spec, filters = split_options(options, ComparisonOptions, pheno=pheno, trait=trait)
    validate_pruning_settings(window, step, r2)
    if min(n_pcs, n_variants, n_null) < 1:
        raise InputError(
            f"n_pcs, n_variants and n_null must be 1 or more, "
            f"got {n_pcs}, {n_variants} and {n_null}."
        )
    tested_class = filters.pop("maf_class", None)
    selected_cohort = open_cohort(cohort).select(**filters)
    base_design = read_design(selected_cohort.samples, spec)
    require_dense_fit_memory(selected_cohort.n_samples, copy_count=3)
    pruning: dict[str, Any] = {"window": window, "step": step, "r2": r2}

    analysed = selected_cohort.take_samples(base_design.rows).select(maf_class=tested_class)
    null = prune_selection(analysed.resolve_selection("common", autosomes_only=True), **pruning)
    null_indices = create_generator(seed, "null variants").permutation(len(null))[:n_null]
    null = null.take_variants(np.sort(null_indices), f"not in the random subset of {n_null:,}")

    notes: SummaryEntries = {}
    subset = {"n_variants": n_variants, "seed": seed}
    results = [_test_variants(null, _Adjustment("none", "", 0, base_design))]
    for adjustment in _build_adjustments(
        selected_cohort, spec, base_design, n_pcs, pruning, subset, notes
    ):
        try:
            results.append(_test_variants(null, adjustment))
        except ADJUSTMENT_ERRORS as error:
            notes[f"not compared: {_format_label(adjustment)}"] = str(error)
    settings = {"trait": trait, "n_pcs": n_pcs, "n_null": n_null} | subset | pruning
    entries = selected_cohort.filter_counts | base_design.account | null.summary_entries | notes
    result = xr.concat(results, "adjustments").assign_coords(null.variant_coords())
    return result.assign_attrs(build_attrs("comparison", entries, settings))


def comparison_table(result: xr.Dataset) -> pd.DataFrame:
    """Return a row for each adjustment of `compare_adjustments`.

    Returns
    -------
    DataFrame
        `method`, `source` and `n_source_variants`; `n_tested`; the quartiles and the mean of the
        p-values; `share_below_0.05`; `lambda`; and a mixed model's `heritability`.
    """
    names = [name for name, values in result.items() if values.dims == ("adjustments",)]
    return pd.DataFrame({name: result[name].to_numpy() for name in names})


def _build_adjustments(
    cohort: Cohort,
    spec: ModelSpec,
    base_design: Design,
    n_pcs: int,
    pruning: dict[str, Any],
    subset: dict[str, Any],
    notes: SummaryEntries,
) -> Iterator[_Adjustment]:
    """Yield the adjustments one at a time, and enter in `notes` those that the cohort rules out."""
    linear_design = base_design._replace(trait_type=GAUSSIAN.trait_type)
    for source in ("common", "rare"):
        try:
            in_class = cohort.select(maf_class=source)
            pruned_cohort = in_class.select(extract=prune(in_class, **pruning))
            variant_count, related = _compute_ibs(pruned_cohort, base_design, **subset)
        except ADJUSTMENT_ERRORS as error:
            notes[f"not compared: {source} variants"] = str(error)
            continue
        for method, matrix in {"PCA.V": "cov", "PCA.IBS": "ibs"}.items():
            try:
                pcs = pca(pruned_cohort, matrix=matrix, n_pcs=n_pcs, prune=False, **subset)
                design = read_design(cohort.samples, spec | {"pcs": pcs})
            except ADJUSTMENT_ERRORS as error:
                notes[f"not compared: {method}, {source}"] = str(error)
            else:
                yield _Adjustment(method, source, variant_count, design)
        yield _Adjustment("EMMAX", source, variant_count, linear_design, related)
    if "not compared: common variants" not in notes:
        variant_count, related = _compute_ibs(cohort.select(maf_class="common"), base_design)
        yield _Adjustment("EMMAX", UNPRUNED, variant_count, linear_design, related)
        if base_design.is_case is not None:
            yield _Adjustment("logistic mixed", UNPRUNED, variant_count, base_design, related)


def _compute_ibs(cohort: Cohort, design: Design, **subset: Any) -> tuple[int, Relatedness]:
    """Return the number of variants in the IBS matrix, and the matrix of the design's samples."""
    matrix = kinship(cohort, matrix="ibs", **subset)
    related = join_kinship(cohort, matrix)[1].select_samples(design.rows)
    return RunSummary.from_attrs(matrix.attrs).variant_count or 0, related


def _test_variants(null: Selection, adjustment: _Adjustment) -> xr.Dataset:
    method, source, n_source_variants, design, related = adjustment
    test, fit_entries = fit_test(design, related)
    key = (design, None if related is None else related.matrix)
    table = pd.concat(
        scan_variants(null, test, key, f"Testing: {_format_label(adjustment)}", design.is_case)
    )
    p = table["p_value"].dropna()
    summary = {"method": method, "source": source, "n_source_variants": n_source_variants}
    summary |= {"n_pcs": design.n_pcs, "n_tested": len(p)}
    summary |= {name: p.quantile(level) for name, level in QUANTILES.items()}
    summary |= {
        "p_mean": p.mean(),
        "share_below_0.05": (p < 0.05).mean(),
        "lambda": inflation(p),
    }
    summary |= {"heritability": fit_entries.get(Metric.HERITABILITY, np.nan)}
    columns = ("p_value", "neg_log_10_p_value", "beta")
    by_variant = {name: ("variants", table[name].to_numpy()) for name in columns}
    return xr.Dataset(summary | by_variant).expand_dims(adjustments=[_format_label(adjustment)])


def _format_label(adjustment: _Adjustment) -> str:
    return ", ".join(filter(None, adjustment[:2]))
