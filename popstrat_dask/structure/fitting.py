"""Fitting one set of PCs: the choice of samples and variants, and projection of the others."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from popstrat_dask.exceptions import quote_values
from popstrat_dask.execution.memory import require_memory
from popstrat_dask.execution.scheduler import get_max_thread_count, get_thread_count, stream_results
from popstrat_dask.genotypes.cohort import Cohort
from popstrat_dask.genotypes.filters import VariantRules
from popstrat_dask.genotypes.selection import Selection
from popstrat_dask.kernels.blocks import Block, count_block_codes
from popstrat_dask.results.run_summary import Metric, SummaryEntries
from popstrat_dask.structure import decomposition, relatives
from popstrat_dask.structure.decomposition import Spectrum
from popstrat_dask.structure.diagnostics import LdRegion, find_ld_regions
from popstrat_dask.structure.memory_estimates import TASK_BYTES, count_local_tasks
from popstrat_dask.structure.operator import get_persisted_bytes
from popstrat_dask.structure.projection import MIN_COVERAGE, compute_scores
from popstrat_dask.structure.pruning import compute_pruning_mask, prune_selection
from popstrat_dask.structure.similarity import compute_similarity, estimate_workspace_bytes
from popstrat_dask.typing import Bools, Floats

KINSHIP_MARKER_COUNT = 20_000
UNLINKED_R2 = 0.2
MIN_UNRELATED_FRACTION = 1 / 3  # of the samples; below it, all samples are fitted
MAX_MEAN_RELATIVES = 100
RESCALING_COVERAGE = 0.9  # fraction of squared loadings below which a sample's scores are rescaled
MAX_REFITS = 4
MAX_LD_REGION_FRACTION = 0.25  # of the variants, that refits may exclude


@dataclass(frozen=True)
class PcaOptions:
    """The settings of `pca` that apply to each of its sets of PCs."""

    matrix: str
    centre: bool
    n_variants: int | None
    prune: bool
    window: int
    step: int
    r2: float
    refit: bool
    seed: int


class SampleSplit(NamedTuple):
    """Which samples are fitted, and how the others are related to them."""

    is_fitted: Bools
    relatedness: csr_array | None  # (projected, fitted): twice the kinship of close relatives
    entries: SummaryEntries


class PcaFit(NamedTuple):
    """PCs of the fitted samples, extended to all."""

    selection: Selection  # of the fitted samples
    spectrum: Spectrum
    variance: Floats  # (k,) fractions of the centred matrix's trace
    vectors: Floats  # (n, k) for all samples, on the scale of `spectrum.vectors`
    loadings: Floats
    ld_regions: list[LdRegion | None]  # not excluded by a refit, by component
    entries: SummaryEntries


def require_pca_memory(
    sample_count: int, pc_count: int, options: PcaOptions, selection: Selection | None = None
) -> None:
    """Raise unless a fit has enough memory. `selection` is its variants, once they are known."""
    task_count = (
        1 if selection is None else min(len(selection.split_into_slices()), get_max_thread_count())
    )
    peak_bytes = decomposition.estimate_solver_bytes(
        sample_count, pc_count, options.centre, task_count
    )
    advice = "Use fewer PCs, --n-variants or --threads."
    if options.matrix == "grm":
        peak_bytes += count_local_tasks(task_count) * TASK_BYTES
    else:
        advice = "--matrix grm needs no such matrix."
        peak_bytes += estimate_workspace_bytes(sample_count, options.matrix, selection)
        if options.centre:  # a refit copies the rows of fitted and of projected samples
            peak_bytes += (10 if options.refit else 4) * sample_count**2
    if selection is not None:
        packed_bytes = int(selection.packed_size.sum(dtype=np.int64))
        peak_bytes += min(
            packed_bytes, get_persisted_bytes() * count_local_tasks(get_thread_count())
        )
        peak_bytes += 12 * len(selection) * pc_count  # loadings
    description = (
        f"A PCA of the {options.matrix} matrix of {sample_count:,} samples with {pc_count} PCs"
    )
    require_memory(peak_bytes, description, advice)


def split_samples(cohort: Cohort, all_variants: Selection, n_pcs: int, seed: int) -> SampleSplit:
    """Exclude duplicates and relatives up to the second degree from the fit, unless too few remain.

    Kinship is estimated from common variants of all autosomes, whichever variants the PCs use.
    """
    sample_count = cohort.n_samples
    all_samples = np.ones(sample_count, bool)
    unfiltered = replace(cohort, rules=VariantRules(keep_failed=cohort.rules.keep_failed))
    counts = all_variants if cohort.rules.contigs is None else unfiltered.count_all_variants()
    markers = unfiltered.apply_filters(counts, "common", True).draw_subset(
        KINSHIP_MARKER_COUNT, seed
    )
    # With few independent markers, only the closest pairs are distinguishable from noise.
    unlinked_count = 0
    if len(markers):
        unlinked_count = int(compute_pruning_mask(markers, 50, 5, UNLINKED_R2).sum())
    noise_threshold = 6 * relatives.ERROR_SCALE / max(unlinked_count, 1) ** 0.5
    threshold = max(relatives.DEGREES["second"], noise_threshold)
    if threshold > relatives.DEGREES["duplicate"]:
        reason = f"{unlinked_count} unlinked common variants are too few to find relatives"
        return SampleSplit(all_samples, None, {"all samples fitted": reason})
    mostly_related: SummaryEntries = {Metric.IS_MOSTLY_RELATED: "nearly all samples are related"}
    max_pairs = min(MAX_MEAN_RELATIVES * sample_count // 2, relatives.MAX_PAIRS)
    try:
        pairs = relatives.find_related_pairs(markers, threshold, seed, max_pairs)
    except relatives.TooManyPairsError:
        return SampleSplit(all_samples, None, mostly_related)
    entries: SummaryEntries = {f"pairs with a kinship of {threshold:.3g} or more": len(pairs.first)}
    is_fitted = relatives.select_unrelated(sample_count, pairs)
    fitted_count = int(is_fitted.sum())
    if fitted_count == sample_count:
        return SampleSplit(all_samples, None, entries)
    if fitted_count < MIN_UNRELATED_FRACTION * sample_count:
        return SampleSplit(all_samples, None, entries | mostly_related)
    if fitted_count <= n_pcs:
        reason = f"the {fitted_count} unrelated samples are too few for {n_pcs} PCs"
        return SampleSplit(all_samples, None, entries | {"all samples fitted": reason})
    upper = csr_array((2 * pairs.kinship, (pairs.first, pairs.second)), (sample_count,) * 2)
    entries["samples fitted"] = fitted_count
    entries["samples projected: close relatives and duplicates"] = sample_count - fitted_count
    return SampleSplit(is_fitted, (upper + upper.T)[~is_fitted][:, is_fitted], entries)


def fit_pcs(
    selection: Selection,
    all_variants: Selection,
    split: SampleSplit,
    pc_count: int,
    options: PcaOptions,
) -> PcaFit:
    """Prune the fitted samples' `selection`, and decompose it until no LD region dominates a PC.

    `all_variants` has all samples, fitted or not.
    """
    if options.refit:
        selection = _drop_singletons(selection)
    if options.prune:
        selection = prune_selection(selection, options.window, options.step, options.r2)
    fit_matrix = _fit_genotypes if options.matrix == "grm" else _fit_similarity
    min_variants = (1 - MAX_LD_REGION_FRACTION) * len(selection)
    excluded_names = []
    for remaining_refits in range(MAX_REFITS if options.refit else 0, -1, -1):
        training = selection.draw_subset(options.n_variants, options.seed)
        all_samples = replace(all_variants, index=training.index)
        require_pca_memory(all_samples.n_samples, pc_count, options, all_samples)
        fit = fit_matrix(training, all_samples, split, pc_count, options)
        regions = [region for region in fit.ld_regions if region]
        is_outside = np.ones(len(selection), bool)
        for region in regions:
            start, stop = selection.index.searchsorted([region.first, region.last + 1])
            is_outside[start:stop] = False
        if not regions or not remaining_refits or is_outside.sum() < min_variants:
            break
        selection = selection.take_variants(is_outside, "in a stretch of LD that shaped a PC")
        excluded_names += [region.name for region in regions]
    if excluded_names:
        fit.entries["stretches of LD left out"] = ", ".join(dict.fromkeys(excluded_names))
    return fit


def _drop_singletons(selection: Selection) -> Selection:
    """Drop variants that one sample carries, even as a homozygote: each could form a PC."""
    has_multiple_carriers = selection.mac > 1
    is_doubleton = selection.mac == 2
    if is_doubleton.any():
        tasks = selection.take_variants(is_doubleton, "not doubletons").map_calls(_has_two_carriers)
        has_multiple_carriers[is_doubleton] = np.concatenate(list(stream_results(tasks)))
    return selection.take_variants(
        has_multiple_carriers, "carried by one sample"
    ).require_nonempty()


def _has_two_carriers(block: Block) -> Bools:
    return count_block_codes(block)[:, 1:3].sum(axis=1) > 1


def _fit_genotypes(
    training: Selection,
    all_samples: Selection,
    split: SampleSplit,
    pc_count: int,
    options: PcaOptions,
) -> PcaFit:
    spectrum, loadings = decomposition.decompose_genotypes(training, pc_count, options.seed)
    vectors = spectrum.vectors
    is_fitted = split.is_fitted
    entries: SummaryEntries = {}
    if options.refit and (all_samples.missing.any() or not is_fitted.all()):
        frequency = training.coded_alt / training.alleles
        sums, coverage = compute_scores(all_samples, frequency, loadings)
        # Mean imputation shrinks a score by the fraction of the loadings at missing calls, and a
        # fitted sample's score further, as that sample also has less leverage on the PC.
        is_projectable = coverage.min(axis=1) >= MIN_COVERAGE
        has_low_call_rate = is_projectable & (coverage.mean(axis=1) < RESCALING_COVERAGE)
        called_fraction = np.where(has_low_call_rate[:, None], coverage, 1)
        leverage = 1 - decomposition.compute_shrinkage(spectrum)
        vectors = vectors * (1 / called_fraction[is_fitted] - leverage) / (1 - leverage)
        projected = (sums / called_fraction)[~is_fitted] / np.sqrt(spectrum.values * len(training))
        vectors = _merge_projected(vectors, projected, is_fitted, split.relatedness, spectrum)
        if has_low_call_rate.any():
            entries["samples rescaled for many missing calls"] = int(has_low_call_rate.sum())
        if not is_projectable.all():
            ids = all_samples.samples["iid"][~is_projectable]
            entries["samples with too few calls to place"] = f"{len(ids)} ({quote_values(ids)})"
    variance = spectrum.values / spectrum.trace
    regions = find_ld_regions(training, loadings)
    return PcaFit(training, spectrum, variance, vectors, loadings, regions, entries)


def _fit_similarity(
    training: Selection,
    all_samples: Selection,
    split: SampleSplit,
    pc_count: int,
    options: PcaOptions,
) -> PcaFit:
    """Decompose the covariance or IBS of the fitted samples; project the others."""
    is_fitted = split.is_fitted
    matrix = compute_similarity(all_samples, options.matrix)
    projected_rows = matrix[np.ix_(~is_fitted, is_fitted)].astype(np.float64)
    matrix = matrix if is_fitted.all() else matrix[np.ix_(is_fitted, is_fitted)]
    means = matrix.mean(axis=1, dtype=np.float64)
    projected_means = projected_rows.mean(axis=1, keepdims=True)
    centred_rows = projected_rows - means - projected_means + means.mean()
    centred_diagonal = matrix.diagonal() - 2 * means + means.mean()
    # The covariance is centred already, through its variants, but on all of the samples.
    if options.centre and (options.matrix == "ibs" or not is_fitted.all()):
        for row, mean in zip(matrix, means, strict=True):
            row[:] = row - means - mean + means.mean()
        projected_rows = centred_rows
    spectrum = decomposition.decompose_matrix(matrix, pc_count, options.seed, options.centre)
    values, vectors = spectrum.values, spectrum.vectors
    variance = values / spectrum.trace
    if not options.centre:  # v'HKHv over the trace of HKH
        sums = vectors.sum(axis=0)
        centred = values - 2 * sums * (means @ vectors) + sums**2 * means.mean()
        variance = centred / centred_diagonal.sum()
    loadings = decomposition.compute_loadings(training, vectors)
    if split.relatedness is not None:
        # IBS does not grow in proportion to kinship, so weight relatives by the matrix itself.
        weights = (split.relatedness > 0) * (centred_rows / centred_diagonal)
        projected = projected_rows @ vectors / values
        vectors = _merge_projected(vectors, projected, is_fitted, weights, spectrum)
    regions = find_ld_regions(training, loadings)
    return PcaFit(training, spectrum, variance, vectors, loadings, regions, {})


def _merge_projected(
    vectors: Floats,
    projected: Floats,
    is_fitted: Bools,
    weights: csr_array | None,
    spectrum: Spectrum,
) -> Floats:
    """Add the projected samples. The part explained by fitted relatives has no shrinkage."""
    if weights is None:
        return vectors
    inherited = weights @ spectrum.vectors
    scores = np.empty((len(is_fitted), vectors.shape[1]))
    scores[is_fitted] = vectors
    shrinkage = decomposition.compute_shrinkage(spectrum)
    scores[~is_fitted] = inherited + (projected - inherited) / shrinkage
    return scores
