"""Gaussian mixture clustering of PCs, and its agreement with known groups."""

import math
import warnings
from itertools import product
from typing import TYPE_CHECKING, Any, NamedTuple

import dask
import numpy as np
import pandas as pd
from dask.delayed import delayed
from numpy.typing import ArrayLike

from popstrat_dask.exceptions import InputError, InsufficientDataError
from popstrat_dask.execution.memory import require_memory
from popstrat_dask.execution.scheduler import broadcast_value, compute_collections
from popstrat_dask.execution.seeds import create_generator
from popstrat_dask.io.loadings import read_eigenvalues
from popstrat_dask.io.pcs import PcsLike, read_pcs
from popstrat_dask.io.samples import build_sample_coords
from popstrat_dask.results.run_summary import SummaryEntries, build_attrs
from popstrat_dask.structure.groups import GroupsLike, read_group_labels
from popstrat_dask.structure.memory_estimates import TASK_BYTES, count_local_tasks
from popstrat_dask.typing import Floats, Ints

if TYPE_CHECKING:
    import xarray as xr

MODELS = ("spherical", "diag", "tied", "full")  # in mclust: VII, VVI, EEE and VVV
MAX_CLUSTERS = 100
MAX_DIMENSIONS = 100
RIDGE = 1e-4  # added to each variance, as a fraction of the smallest variance of a PC


class RandIndices(NamedTuple):
    """The fraction of pairs on which two partitions agree, raw and adjusted for chance."""

    rand: float
    adjusted: float


class InitialParameters(NamedTuple):
    """The starting point of a mixture fit."""

    weights: Floats  # (clusters,)
    means: Floats  # (clusters, PCs)
    pooled_variance: Floats  # (PCs,)


def rand_indices(first: ArrayLike, second: ArrayLike | None = None) -> RandIndices:
    """Compare two partitions, passed as two sequences of labels or as one cross-table."""
    if second is not None:
        first, second = np.asarray(first), np.asarray(second)
        if first.ndim != 1 or first.shape != second.shape:
            raise InputError(
                "first and second must be 1-D sequences of labels of equal length, got shapes "
                f"{first.shape} and {second.shape}."
            )
        labels = pd.DataFrame({"a": first, "b": second}).dropna()
        cells, rows, columns = (labels.value_counts(key) for key in (["a", "b"], "a", "b"))
    else:
        cells = np.asarray(first)
        if cells.ndim != 2 or cells.dtype.kind not in "iuf" or (cells != abs(cells) // 1).any():
            raise InputError(
                "first must be a 2-D cross-table of non-negative integers if second is omitted, "
                f"got {cells.dtype} values of shape {cells.shape}."
            )
        rows, columns = cells.sum(axis=1), cells.sum(axis=0)
    pair_count = _count_pairs(rows.sum())
    if pair_count == 0:
        raise InsufficientDataError(f"Rand indices need at least 2 samples, got {rows.sum()}.")
    cell_pairs, row_pairs, column_pairs = map(_count_pairs, (cells, rows, columns))
    expected = row_pairs * column_pairs / pair_count
    maximum = (row_pairs + column_pairs) / 2
    adjusted = (cell_pairs - expected) / (maximum - expected) if maximum != expected else 1.0
    return RandIndices(1 + (2 * cell_pairs - row_pairs - column_pairs) / pair_count, adjusted)


def cluster_samples(
    pcs: PcsLike,
    groups: GroupsLike | None = None,
    column: str | None = None,
    *,
    n_pcs: int | None = None,
    max_clusters: int = 20,
    seed: int = 0,
) -> "xr.Dataset":
    """Cluster samples on their top PCs, by the Gaussian mixture with the best BIC.

    Parameters
    ----------
    pcs
        A result of `pca`, or a file or frame of PCs. Each is weighted by the square root of its
        eigenvalue, if known.
    groups, column
        Known groups to compare the clusters with: a sample table and its column of labels, or a
        Series of labels indexed by sample ID.
    n_pcs
        The number of PCs to use. By default up to 10.

    Returns
    -------
    Dataset
        `sample_cluster` (from 1, the largest), `sample_probability` of that cluster, and `bic`
        ``(models, n_clusters)``: higher is better, and NaN marks a singular fit. With groups,
        also `cross_table` ``(groups, clusters)``, `rand_index` and `adjusted_rand_index`.
    """
    import xarray as xr

    if not 1 <= max_clusters <= MAX_CLUSTERS:
        raise InputError(f"max_clusters must be in [1, {MAX_CLUSTERS}], got {max_clusters}.")
    samples, points = _read_scaled_pcs(pcs, n_pcs)
    sample_count, pc_count = points.shape
    known_groups = None if groups is None else read_group_labels(samples, groups, column)
    _require_mixture_memory(sample_count, pc_count, max_clusters)
    mixture, bic = _select_mixture(points, max_clusters, seed)
    probability = mixture.predict_proba(points)
    component = probability.argmax(axis=1)
    size_order = np.argsort(-np.bincount(component), kind="stable")
    cluster = np.argsort(size_order)[component] + 1
    result = xr.Dataset(
        {
            "sample_cluster": ("samples", cluster),
            "sample_probability": ("samples", probability.max(axis=1)),
            "bic": (("models", "n_clusters"), bic),
        },
        coords=build_sample_coords(samples)
        | {"models": list(MODELS), "n_clusters": np.arange(1, bic.shape[1] + 1)},
    )
    entries: SummaryEntries = {"samples clustered": sample_count, "PCs used": pc_count}
    entries |= {"clusters": int(cluster.max()), "covariance model": mixture.covariance_type}
    if known_groups is not None:
        rows, labels, match_entries = known_groups
        table = pd.crosstab(labels, cluster[rows], rownames=["groups"], colnames=["clusters"])
        rand, adjusted = rand_indices(table)
        result = result.assign(
            cross_table=(("groups", "clusters"), table.to_numpy()),
            rand_index=rand,
            adjusted_rand_index=adjusted,
        ).assign_coords(groups=table.index.to_numpy(object), clusters=table.columns.to_numpy())
        entries |= match_entries
        entries |= {"Rand index": round(rand, 4), "adjusted Rand index": round(adjusted, 4)}
    settings = {"n_pcs": pc_count, "max_clusters": max_clusters, "column": column, "seed": seed}
    return result.assign_attrs(build_attrs("clusters", entries, settings))


def _count_pairs(counts: ArrayLike) -> int:
    return sum(math.comb(int(count), 2) for count in np.ravel(counts))


def _get_max_fit_samples() -> int:
    return dask.config.get("popstrat.mixture-fit-samples", 20_000)


def _read_scaled_pcs(pcs: Any, n_pcs: int | None) -> tuple[pd.DataFrame, Floats]:
    """Return the samples that have PCs, and the PCs, scaled so that the smallest variance is 1."""
    table = read_pcs(pcs, n_pcs).dropna(ignore_index=True)
    points = table.filter(regex="^PC").to_numpy()[:, : n_pcs or 10]
    sample_count, pc_count = points.shape
    if not 1 <= pc_count <= MAX_DIMENSIONS:
        raise InputError(f"n_pcs must be in [1, {MAX_DIMENSIONS}] for clustering, got {pc_count}.")
    if sample_count < 3 or not points.std(axis=0).all():
        raise InsufficientDataError(
            f"Clustering needs at least 3 samples and no constant PC, got {pc_count} PCs of "
            f"{sample_count} samples."
        )
    points = points * np.sqrt(read_eigenvalues(pcs, pc_count))
    return table, points / points.std(axis=0).min()


def _require_mixture_memory(sample_count: int, pc_count: int, max_clusters: int) -> None:
    """Raise unless the concurrent fits, and then the assignment of all samples, fit in memory."""
    row_bytes = 8 * (8 * max_clusters + 4 * pc_count)  # scikit-learn's float64 temporaries
    fit_count = count_local_tasks(len(MODELS) * max_clusters)
    row_count = max(sample_count, fit_count * min(sample_count, _get_max_fit_samples()))
    require_memory(
        row_count * row_bytes + TASK_BYTES,
        f"Clustering {sample_count:,} samples with max_clusters={max_clusters}",
        "Lower max_clusters, n_pcs or the number of threads.",
    )


def _select_mixture(points: Floats, max_clusters: int, seed: int) -> tuple[Any, Floats]:
    """Return the best mixture and every BIC. Each fit starts from a cut of one Ward tree."""
    from scipy.cluster.hierarchy import fcluster, ward

    fit_rows = create_generator(seed, "clusters").permutation(len(points))[: _get_max_fit_samples()]
    tree_rows = fit_rows[: dask.config.get("popstrat.mixture-tree-samples", 2_000)]
    tree_points = points[np.sort(tree_rows)]
    tree = ward(tree_points)
    initial_parameters = [
        _initialize_parameters(tree_points, fcluster(tree, cluster_count, "maxclust") - 1)
        for cluster_count in range(1, min(max_clusters, len(fit_rows) // 2) + 1)
    ]
    fit_points = broadcast_value(points[np.sort(fit_rows)])
    tasks = [
        delayed(_fit_mixture)(fit_points, model, initial)
        for model, initial in product(MODELS, initial_parameters)
    ]
    mixtures, bic = zip(*compute_collections(tasks, "Fitting mixtures"), strict=True)
    return mixtures[np.nanargmax(bic)], np.reshape(bic, (len(MODELS), -1))


def _initialize_parameters(points: Floats, cluster: Ints) -> InitialParameters:
    means = pd.DataFrame(points).groupby(cluster).mean().to_numpy()
    pooled_variance = (points - means[cluster]).var(axis=0) + RIDGE
    return InitialParameters(np.bincount(cluster) / len(points), means, pooled_variance)


def _fit_mixture(points: Floats, model: str, initial: InitialParameters) -> tuple[Any, float]:
    """Return the fitted mixture and its BIC, which is NaN if the fit is singular."""
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.mixture import GaussianMixture

    cluster_count, pc_count = initial.means.shape
    variance = initial.pooled_variance
    precisions = {
        "spherical": np.full(cluster_count, 1 / variance.mean()),
        "diag": np.tile(1 / variance, (cluster_count, 1)),
        "tied": np.diag(1 / variance),
        "full": np.tile(np.diag(1 / variance), (cluster_count, 1, 1)),
    }[model]
    mixture = GaussianMixture(
        cluster_count,
        covariance_type=model,
        reg_covar=RIDGE,
        max_iter=500,
        weights_init=initial.weights,
        means_init=initial.means,
        precisions_init=precisions,
    )
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        mixture.fit(points)
    # In a cluster too small to estimate a covariance, RIDGE determines the likelihood.
    min_cluster_size = {"spherical": 2, "diag": 3, "tied": 1, "full": pc_count + 1}[model]
    is_singular = np.rint(mixture.weights_.min() * len(points)) < min_cluster_size
    return mixture, np.nan if is_singular else -mixture.bic(points)
