"""Principal components of a cohort."""

from collections.abc import Mapping
from dataclasses import asdict
from itertools import compress
from typing import Any, Unpack

import numpy as np
import pandas as pd
import xarray as xr

from popstrat_dask.exceptions import InputError, InsufficientDataError, require_choice
from popstrat_dask.genotypes.cohort import CohortLike, open_cohort
from popstrat_dask.genotypes.filters import Filters
from popstrat_dask.genotypes.selection import MAF_CLASSES
from popstrat_dask.results.run_summary import (
    Caution,
    Metric,
    SummaryEntries,
    add_scope,
    build_attrs,
)
from popstrat_dask.structure.decomposition import compute_orientation, compute_shrinkage
from popstrat_dask.structure.diagnostics import count_leading_samples
from popstrat_dask.structure.fitting import (
    PcaFit,
    PcaOptions,
    SampleSplit,
    fit_pcs,
    require_pca_memory,
    split_samples,
)
from popstrat_dask.structure.pruning import validate_pruning_settings
from popstrat_dask.structure.similarity import require_tile_memory

MAX_PCS = 1_000
MAX_FLAGS_IN_SUMMARY = 10
LD_REGION_FLAG = "stretch of LD"
OUTLIER_FLAG = "few samples"


def pca(
    cohort: CohortLike,
    *,
    n_pcs: int | Mapping[str, int] = 10,
    matrix: str = "grm",
    centre: bool = True,
    n_variants: int | None = None,
    prune: bool = True,
    window: int = 50,
    step: int = 5,
    r2: float = 0.05,
    refit: bool = True,
    alleles: bool | None = None,
    seed: int = 0,
    **filters: Unpack[Filters],
) -> xr.Dataset:
    """Compute PCs that reflect ancestry: by default from common, autosomal, pruned variants.

    Parameters
    ----------
    n_pcs
        The number of PCs, or a number per MAF class, as in ``{"common": 10, "rare": 5}``. To pool
        classes instead, pass ``maf_class="common,rare"``.
    matrix
        "grm" (standardised genotypes; never formed for a large cohort), "cov" or "ibs".
    centre
        Whether to centre the IBS matrix. If not, its first PC is nearly constant.
    n_variants
        Use a seeded random subset of this many variants, drawn after pruning.
    prune, window, step, r2
        LD pruning. Without it, exactly the selected variants and samples are decomposed.
    refit
        Exclude singletons and any long-range LD region that dominates a PC, and project close
        relatives and duplicates instead of fitting them. Only when pruning.
    alleles
        Read the variants' IDs and alleles, which `project` needs. By default, when pruning.

    Returns
    -------
    Dataset
        `sample_eigenvector` (unit vectors), `eigenvalue`, `variance_explained`, `variant_loading`
        (unit vectors, for the ALT allele) and `sample_fitted`. `component_flag` is empty, or the
        reason why a PC may not reflect ancestry.
    """
    require_choice("matrix", matrix, ("grm", "cov", "ibs"))
    if not centre and matrix != "ibs":
        raise InputError(f"centre=False requires matrix='ibs', got {matrix!r}.")
    validate_pruning_settings(window, step, r2)
    options = PcaOptions(matrix, centre, n_variants, prune, window, step, r2, prune and refit, seed)
    cohort = open_cohort(cohort).select(**filters)
    pc_counts = _parse_pc_counts(n_pcs, cohort.n_samples)
    require_pca_memory(cohort.n_samples, max(pc_counts.values()), options)
    if options.refit:
        require_tile_memory(cohort.n_samples, "king")
    all_variants = cohort.count_all_variants()
    split = SampleSplit(np.ones(cohort.n_samples, bool), None, {})
    if options.refit:
        split = split_samples(cohort, all_variants, max(pc_counts.values()), seed)
    counts = all_variants
    if not split.is_fitted.all():
        counts = cohort.take_samples(split.is_fitted).count_all_variants()
    datasets = {}
    for name, pc_count in pc_counts.items():
        selection = (
            cohort.select(maf_class=name).apply_filters(counts, "common", True).require_nonempty()
        )
        fit = fit_pcs(selection, all_variants, split, pc_count, options)
        datasets[name] = _build_dataset(fit, prune if alleles is None else alleles)
    if None in datasets:
        result = datasets[None]
        classes = sorted(cohort.rules.classes or ["common"])
    else:
        result = _concatenate_classes(datasets, cohort.filter_counts | {Metric.SAMPLE_COUNT: 0})
        classes = sorted(pc_counts)
    pc_numbers = np.arange(1, result.sizes["components"] + 1)
    result = result.assign_coords(all_variants.sample_coords() | {"components": pc_numbers})
    result["sample_fitted"] = ("samples", split.is_fitted)
    entries = result.attrs.pop("entries") | {Metric.SAMPLE_COUNT: cohort.n_samples} | split.entries
    settings = {"n_pcs": pc_counts.get(None, pc_counts), "maf_class": ",".join(classes)}
    attrs = build_attrs("pca", entries | _summarize_flags(result), settings | asdict(options))
    return result.assign_attrs(attrs)


def _parse_pc_counts(n_pcs: int | Mapping[str, int], sample_count: int) -> dict[Any, int]:
    """Return the number of PCs by MAF class. The key None stands for the current selection."""
    counts: dict[Any, int] = {None: n_pcs}  # type: ignore[dict-item]
    if isinstance(n_pcs, Mapping):
        counts = {require_choice("MAF class", name, MAF_CLASSES): n_pcs[name] for name in n_pcs}
    if sample_count < 2:
        raise InsufficientDataError(f"PCA needs at least two samples, got {sample_count}.")
    max_count = min(MAX_PCS, sample_count - 1)
    for count in counts.values() or [0]:
        if not isinstance(count, int | np.integer) or not 1 <= count <= max_count:
            raise InputError(
                f"n_pcs must be an integer in [1, {max_count}] for {sample_count} samples, "
                f"got {count}."
            )
    return {name: int(count) for name, count in counts.items()}


def _build_dataset(fit: PcaFit, alleles: bool) -> xr.Dataset:
    selection = fit.selection
    spectrum = fit.spectrum
    loadings = fit.loadings
    signs = compute_orientation(fit.vectors)
    norms = np.linalg.norm(fit.vectors, axis=0)
    loadings *= signs.astype(np.float32)
    leading_counts, has_outliers = count_leading_samples(spectrum.vectors)
    flags = [
        " and ".join(compress([LD_REGION_FLAG, OUTLIER_FLAG], conditions))
        for conditions in zip(fit.ld_regions, has_outliers, strict=True)
    ]
    region_names = [region.name if region else "" for region in fit.ld_regions]
    region_fractions = [region.loading_fraction if region else 0.0 for region in fit.ld_regions]
    by_component = {
        "eigenvalue": spectrum.values,
        "variance_explained": fit.variance,
        "component_flag": np.array(flags, object),
        "component_n_leading": leading_counts,
        "component_stretch": np.array(region_names, object),
        "component_stretch_share": region_fractions,
        "component_shrinkage": compute_shrinkage(spectrum),
        # From standardised genotypes times loadings to the units of `sample_eigenvector`.
        "component_scale": 1 / (norms * np.sqrt(spectrum.values * len(selection))),
    }
    coords = selection.variant_coords()
    if alleles:
        table = pd.concat(labels for _, labels in selection.stream_labels("Naming variants"))
        names = {"variant_id": "variant_id", "variant_ref": "ref", "variant_alt": "alt"}
        coords |= {name: ("variants", table[key].to_numpy(object)) for name, key in names.items()}
    totals = {"sum_of_squares": spectrum.sum_of_squares} if spectrum.is_exact else {}
    return xr.Dataset(
        {
            "sample_eigenvector": (("samples", "components"), fit.vectors * (signs / norms)),
            **{name: ("components", values) for name, values in by_component.items()},
            "variant_loading": (("variants", "components"), loadings),
            "variant_alt_frequency": ("variants", selection.coded_alt / selection.alleles),
        },
        coords=coords,
        attrs={
            "entries": selection.summary_entries | fit.entries,
            "trace": spectrum.trace,
            **totals,
        },
    )


def _concatenate_classes(
    datasets: Mapping[str, xr.Dataset], shared_entries: SummaryEntries
) -> xr.Dataset:
    """Join the PCs of MAF classes. A variant's loading on another class's PCs is zero."""
    from scipy.linalg import block_diag

    parts = [dataset.drop_vars("variant_loading") for dataset in datasets.values()]
    components = xr.concat([p.drop_dims(["variants", "contigs"]) for p in parts], "components")
    variants = xr.concat([p.drop_dims(["components", "contigs"]) for p in parts], "variants")
    result = components.merge(variants).assign_coords(contig_id=parts[0]["contig_id"])
    loadings = block_diag(*(dataset["variant_loading"].to_numpy() for dataset in datasets.values()))
    result["variant_loading"] = (("variants", "components"), loadings)
    classes = [name for name, dataset in datasets.items() for _ in dataset["eigenvalue"]]
    result["component_maf_class"] = ("components", np.array(classes, object))
    entries = dict(shared_entries)
    for name, dataset in datasets.items():
        entries |= {
            add_scope(label, f"{name} PCs, "): value
            for label, value in dataset.attrs["entries"].items()
            if label not in entries
        }
    result.attrs = {"entries": entries}
    return result.sortby("variant_index")


def _summarize_flags(result: xr.Dataset) -> SummaryEntries:
    """Return the summary entries that explain why PCs are flagged."""
    flags, leading_counts, regions, fractions = (
        result[f"component_{name}"].to_numpy()
        for name in ("flag", "n_leading", "stretch", "stretch_share")
    )
    flagged = np.flatnonzero(flags != "")
    entries: SummaryEntries = {Metric.PC_COUNT: len(flags), "PCs flagged": len(flagged)}
    for pc in flagged[:MAX_FLAGS_IN_SUMMARY]:
        reasons = []
        if regions[pc]:
            reasons.append(f"{regions[pc]} holds {fractions[pc]:.0%} of its loadings")
        if OUTLIER_FLAG in flags[pc]:
            weights = result["sample_eigenvector"].to_numpy()[:, pc] ** 2
            rows = np.argsort(-weights * result["sample_fitted"].to_numpy())[: leading_counts[pc]]
            ids = ", ".join(result["sample_id"].to_numpy()[rows])
            reasons.append(f"half its variance is in {ids}")
        entries[Caution(f"PC{pc + 1} flagged ({flags[pc]})")] = "; ".join(reasons)
    return entries
