"""Close relatives by KING-robust kinship, computed without storing the matrix."""

import heapq
from functools import partial, reduce
from typing import TYPE_CHECKING, NamedTuple, Unpack

import numpy as np
import pandas as pd

from popstrat_dask.exceptions import InputError
from popstrat_dask.execution.memory import require_memory
from popstrat_dask.execution.scheduler import broadcast_value, stream_results
from popstrat_dask.genotypes.cohort import CohortLike, open_cohort
from popstrat_dask.genotypes.filters import Filters
from popstrat_dask.genotypes.selection import Selection
from popstrat_dask.io.gcta import Tile
from popstrat_dask.kernels import pairs as kernels
from popstrat_dask.kernels.blocks import Block, to_planes
from popstrat_dask.kernels.subset import take_subset
from popstrat_dask.results.run_summary import Account, SummaryEntries, build_attrs
from popstrat_dask.structure import similarity
from popstrat_dask.structure.kinship import select_markers
from popstrat_dask.structure.memory_estimates import (
    THREADS_ADVICE,
    count_local_tasks,
    count_resident_results,
)
from popstrat_dask.structure.pair_sums import compute_king
from popstrat_dask.typing import Bools, Floats, Ints

if TYPE_CHECKING:
    import xarray as xr

# The lower limits of the degrees: 2^-1.5, 2^-2.5 and so on.
DEGREES = {"duplicate": 0.354, "first": 0.177, "second": 0.0884, "third": 0.0442}
ERROR_SCALE = 0.8  # over m common variants, kinship has a standard error below this / sqrt(m)
MAX_PAIRS = 5_000_000
GRAPH_BYTES_PER_PAIR = 400  # two set entries with their integers, and a heap entry


class TooManyPairsError(InputError):
    """The number of related pairs exceeds the limit."""


class Pairs(NamedTuple):
    """Pairs of samples, as indices with `first` < `second`."""

    first: Ints
    second: Ints
    kinship: Floats


class PairCounts(NamedTuple):
    """Counts for each pair of samples, over the variants called in both."""

    opposite_homozygotes: Ints
    joint_hets: Ints
    first_hets: Ints
    second_hets: Ints
    variants: Ints


def related_pairs(
    cohort: CohortLike,
    *,
    threshold: float = DEGREES["third"],
    n_variants: int | None = None,
    seed: int = 0,
    **filters: Unpack[Filters],
) -> pd.DataFrame:
    """List the pairs whose KING-robust kinship is at least `threshold`, closest first.

    Returns
    -------
    DataFrame
        ``iid_1 iid_2`` (and ``fid_1 fid_2`` where known), ``kinship``, ``degree``, ``ibs0`` (the
        fraction of opposite homozygotes: near 0 for a parent and child, not for siblings) and
        ``n_variants``.
    """
    selection = _select_for_search(cohort, n_variants, seed, filters)
    pairs = find_related_pairs(selection, threshold, seed)
    counts = _count_pair_genotypes(selection, pairs)
    id_columns = {
        f"{name}_{number}": selection.samples[name].to_numpy()[rows]
        for number, rows in enumerate((pairs.first, pairs.second), 1)
        for name in sorted(selection.samples)
    }
    table = pd.DataFrame(id_columns).assign(
        kinship=pairs.kinship,
        degree=_classify_degrees(pairs.kinship),
        ibs0=counts.opposite_homozygotes / counts.variants,
        n_variants=counts.variants,
    )
    table = table.sort_values("kinship", ascending=False, kind="stable", ignore_index=True)
    table.attrs = build_attrs(
        "related_pairs",
        _summarize_pairs(selection, pairs),
        {"threshold": threshold, "n_variants": n_variants, "seed": seed},
    )
    return table


def sparse_kinship(
    cohort: CohortLike,
    *,
    threshold: float = DEGREES["third"],
    n_variants: int | None = None,
    seed: int = 0,
    **filters: Unpack[Filters],
) -> "xr.Dataset":
    """Compute a mixed model's matrix for a large cohort: close relatedness only, to use with PCs.

    It has 1 on the diagonal, and twice the KING-robust kinship where that is at least `threshold`.
    Unlike a thresholded GRM, it has no entries for unrelated members of one population.

    Returns
    -------
    Dataset
        `pair_row`, `pair_column` and `pair_similarity` for the lower triangle.
    """
    import xarray as xr

    selection = _select_for_search(cohort, n_variants, seed, filters)
    pairs = find_related_pairs(selection, threshold, seed)
    diagonal = np.arange(selection.n_samples)
    entries = {
        "pair_row": np.concatenate([pairs.second, diagonal]),
        "pair_column": np.concatenate([pairs.first, diagonal]),
        "pair_similarity": np.concatenate([2 * pairs.kinship, np.ones(len(diagonal), np.float32)]),
    }
    order = np.lexsort((entries["pair_column"], entries["pair_row"]))
    return xr.Dataset(
        {name: ("pairs", values[order]) for name, values in entries.items()},
        coords=selection.sample_coords(),
        attrs={
            "kind": "sparse_kinship",
            "matrix": "sparse",
            **Account.from_entries(_summarize_pairs(selection, pairs)).to_attrs(),
            "settings": {"threshold": threshold, "n_variants": n_variants, "seed": seed},
        },
    )


def find_related_pairs(
    selection: Selection, threshold: float, seed: int, max_pairs: int = MAX_PAIRS
) -> Pairs:
    """Find the pairs whose kinship over all of `selection` is at least `threshold`.

    A large cohort is screened first, on enough random variants to put half the threshold 4.5
    standard errors from both the threshold and zero. Candidates are then tested on all variants.
    """
    if not 0 < threshold <= 0.5:
        raise InputError(f"threshold must be a kinship in (0, 0.5], got {threshold}.")
    screen_size = int((9 * ERROR_SCALE / threshold) ** 2)
    is_small = similarity.is_single_tile(selection.n_samples) or len(selection) <= 2 * screen_size
    if is_small or selection.maf_class.any():  # the standard error is that of common variants
        return _search_tiles(selection, threshold, max_pairs)
    try:
        subset = selection.draw_subset(screen_size, seed)
        candidates = _search_tiles(subset, threshold / 2, MAX_PAIRS)
    except TooManyPairsError:
        return _search_tiles(selection, threshold, max_pairs)
    counts = _count_pair_genotypes(selection, candidates)
    single_hets = counts.first_hets + counts.second_hets - 2 * counts.joint_hets
    squared_distance = 4 * counts.opposite_homozygotes + single_hets
    kinship = compute_king(squared_distance, counts.first_hets, counts.second_hets)
    is_close = kinship >= threshold
    _validate_pair_count(int(is_close.sum()), max_pairs, threshold)
    return Pairs(candidates.first[is_close], candidates.second[is_close], kinship[is_close])


def select_unrelated(sample_count: int, pairs: Pairs) -> Bools:
    """Return the mask of a maximal independent set, by the greedy minimum-degree heuristic."""
    require_memory(
        GRAPH_BYTES_PER_PAIR * len(pairs.first),
        f"Choosing unrelated samples among {len(pairs.first):,} related pairs",
        "Use --no-refit, or a job with more memory.",
    )
    relatives: dict[int, set[int]] = {}
    for first, second in zip(pairs.first.tolist(), pairs.second.tolist(), strict=True):
        relatives.setdefault(first, set()).add(second)
        relatives.setdefault(second, set()).add(first)
    is_selected = np.ones(sample_count, bool)
    queue = sorted((len(neighbors), sample) for sample, neighbors in relatives.items())
    while queue:
        _, sample = heapq.heappop(queue)
        for relative in relatives.pop(sample, ()):
            is_selected[relative] = False
            for neighbor in relatives.pop(relative) & relatives.keys():
                relatives[neighbor].discard(relative)
                heapq.heappush(queue, (len(relatives[neighbor]), neighbor))
    return is_selected


def _select_for_search(
    cohort: CohortLike, n_variants: int | None, seed: int, filters: Filters
) -> Selection:
    selected_cohort = open_cohort(cohort).select(**filters)
    similarity.require_tile_memory(selected_cohort.n_samples, "king")
    return select_markers(selected_cohort, n_variants, seed, {})


def _search_tiles(selection: Selection, threshold: float, max_pairs: int) -> Pairs:
    filter_tile = partial(_filter_tile, threshold=threshold)
    batches = []
    pair_count = 0
    for batch in similarity.map_tiles(selection, "king", filter_tile, threshold):
        batches.append(batch)
        pair_count += len(batch.first)
        _validate_pair_count(pair_count, max_pairs, threshold)
    first, second, kinship = map(np.concatenate, zip(*batches, strict=True))
    order = np.lexsort((second, first))
    return Pairs(first[order], second[order], kinship[order])


def _filter_tile(tile: Tile, threshold: float) -> Pairs:
    flat_index = np.flatnonzero(tile.similarity >= threshold)
    rows, columns = np.divmod(flat_index, tile.similarity.shape[1])
    first, second = columns + tile.columns.start, rows + tile.rows.start
    is_lower = first < second
    return Pairs(first[is_lower], second[is_lower], tile.similarity.ravel()[flat_index[is_lower]])


def _validate_pair_count(pair_count: int, max_pairs: int, threshold: float) -> None:
    if pair_count > max_pairs:
        raise TooManyPairsError(
            f"Over {max_pairs:,} pairs have a kinship of {threshold:g} or more. Raise threshold, "
            "use more variants, or compute the dense matrix."
        )


def _count_pair_genotypes(selection: Selection, pairs: Pairs) -> PairCounts:
    if len(pairs.first) == 0:
        return PairCounts(*np.empty((5, 0), np.int64))
    tasks = selection.map_calls(
        _count_block, broadcast_value(pairs.first), broadcast_value(pairs.second)
    )
    result_count = count_resident_results(count_local_tasks(len(selection.split_into_slices())))
    description = f"Comparing {len(pairs.first):,} pairs of relatives"
    require_memory(result_count * 5 * 4 * len(pairs.first), description, THREADS_ADVICE)
    return PairCounts(*reduce(np.add, stream_results(tasks, "Comparing relatives")))


def _count_block(block: Block, first: Ints, second: Ints) -> Ints:
    counts = np.zeros((5, len(first)), np.int32)
    step = max(64, 2**25 // block.n_samples)  # bounds the bit planes of expanded sparse variants
    for start in range(0, block.n_variants, step):
        planes = to_planes(
            take_subset(block, np.arange(start, min(start + step, block.n_variants)))
        )
        kernels.add_pair_counts(
            kernels.transpose_planes(planes), len(planes), first, second, counts
        )
    return counts


def _classify_degrees(kinship: Floats) -> pd.Categorical:
    codes = (kinship[:, None] < np.array(list(DEGREES.values()), np.float32)).sum(axis=1)
    return pd.Categorical.from_codes(codes, [*DEGREES, "more distant"])


def _summarize_pairs(selection: Selection, pairs: Pairs) -> SummaryEntries:
    counts = _classify_degrees(pairs.kinship).value_counts()
    return selection.summary_entries | {
        "related pairs": len(pairs.first),
        **{f"related pairs of degree: {name}": int(n) for name, n in counts.items() if n},
        "samples with a relative": len(np.union1d(pairs.first, pairs.second)),
    }
