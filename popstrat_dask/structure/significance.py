"""Significance of PCs: the Tracy-Widom test, and ANOVA against known groups."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from popstrat_dask.exceptions import InputError, InsufficientDataError
from popstrat_dask.genotypes.cohort import CohortLike, open_cohort
from popstrat_dask.io.gcta import Tile
from popstrat_dask.io.pcs import PcsLike, read_pcs
from popstrat_dask.io.samples import build_sample_frame, match_samples
from popstrat_dask.kernels.tails import build_p_columns
from popstrat_dask.results.run_summary import Metric, SummaryEntries, build_attrs
from popstrat_dask.structure.decomposition import sum_squared_entries
from popstrat_dask.structure.groups import GroupsLike, read_group_labels
from popstrat_dask.structure.pair_sums import IMPUTED
from popstrat_dask.structure.similarity import map_tiles, require_tile_memory
from popstrat_dask.typing import Floats

if TYPE_CHECKING:
    import xarray as xr

MIN_EIGENVALUES = 10
MAX_RECOMMENDED_PCS = 25
SAMPLES_PER_PC = 20
ASYMPTOTIC_THRESHOLD = 50  # above it, the leading term of the tail is within 0.3%


class SpectralMoments(NamedTuple):
    """The eigenvalues to test; and the number, sum and sum of squares of all eigenvalues."""

    values: Floats
    rank: int
    trace: float
    sum_of_squares: float


def tracy_widom(
    pcs: "xr.Dataset | Floats", cohort: CohortLike | None = None, *, alpha: float = 0.05
) -> pd.DataFrame:
    """Test each eigenvalue against the null distribution of the largest, as `twstats` does.

    The eigenvalues that were not computed enter only by their sum and their sum of squares.

    Parameters
    ----------
    pcs
        A result of `pca`, or all the eigenvalues of a centred matrix.
    cohort
        The PCs' cohort. Needed where `pca` never formed the matrix (the GRM of over 1,000
        samples): its sum of squares is then accumulated in tiles, at the cost of `kinship`.

    Returns
    -------
    DataFrame
        ``pc eigenvalue statistic effective_markers p_value neg_log_10_p_value significant``.
        PCs are significant up to the first whose p-value is at least `alpha`.
    """
    if not 0 < alpha < 1:
        raise InputError(f"alpha must be in (0, 1), got {alpha}.")
    moments = _compute_moments(pcs, cohort)
    values = moments.values
    # m, s1 and s2 are the number, sum and sum of squares of the eigenvalues from each PC onwards.
    m = moments.rank - np.arange(len(values))
    s1 = moments.trace - (values.cumsum() - values)
    s2 = moments.sum_of_squares - ((values**2).cumsum() - values**2)
    with np.errstate(divide="ignore", invalid="ignore"):
        markers = np.where(m >= MIN_EIGENVALUES, (m + 2) * s1**2 / (m * s2 - s1**2), np.nan)
        a, b = np.sqrt(np.maximum(markers, m) - 1), np.sqrt(np.minimum(markers, m))
        x = (markers * m * values / s1 - (a + b) ** 2) / ((a + b) * np.cbrt(1 / a + 1 / b))
    columns = {"eigenvalue": values, "statistic": x, "effective_markers": markers}
    table = _build_table(columns, np.array([compute_log_p_value(statistic) for statistic in x]))
    table["significant"] = np.logical_and.accumulate(table["p_value"].to_numpy() < alpha)
    significant_count = int(table["significant"].sum())
    recommended_count = min(
        significant_count, MAX_RECOMMENDED_PCS, max(1, (moments.rank + 1) // SAMPLES_PER_PC)
    )
    entries: SummaryEntries = {
        "PCs tested": len(table),
        "PCs significant": significant_count,
        "PCs advised": recommended_count,
    }
    if recommended_count < significant_count:
        entries["warning"] = (
            "the test assumes unrelated samples and independent, common variants, and otherwise "
            "finds more PCs than a regression can take; for families use a mixed model"
        )
    elif significant_count == len(table):
        entries["warning"] = "every PC computed is significant, so more may be"
    table.attrs = build_attrs("tracy_widom", entries, {"alpha": alpha})
    return table


def compute_log_p_value(x: float) -> float:
    """Return log P(TW₁ > x), from the Fredholm determinant of the Airy kernel."""
    if not x > -6:
        return 0.0 if x <= -6 else np.nan
    if x > ASYMPTOTIC_THRESHOLD:
        return -2 / 3 * x**1.5 - np.log(4 * np.sqrt(np.pi) * x**0.75)
    nodes, weights = special.roots_legendre(80)
    u = 15 * (nodes + 1)
    root_weights = np.sqrt(15 * weights)
    airy = special.airy(x + np.add.outer(u, u) / 2)[0]
    kappa = np.linalg.eigvalsh(np.outer(root_weights, root_weights) * airy / 2)
    return float(np.log(-np.expm1(np.log1p(-kappa).sum())))


def anova(pcs: PcsLike, groups: GroupsLike, column: str | None = None) -> pd.DataFrame:
    """Test whether each PC differs between groups, by one-way analysis of variance.

    Parameters
    ----------
    pcs
        A result of `pca`, or a file or frame of PCs.
    groups, column
        A sample table and its column of labels, or a Series of labels indexed by sample ID.

    Returns
    -------
    DataFrame
        ``pc f df_between df_within r2 p_value neg_log_10_p_value``
    """
    table = read_pcs(pcs).dropna(ignore_index=True)
    rows, labels, entries = read_group_labels(table, groups, column)
    scores = table.filter(regex="^PC").iloc[rows]
    group_count = len(set(labels))
    df_between, df_within = group_count - 1, len(rows) - group_count
    if df_between < 1 or df_within < 1:
        raise InsufficientDataError(
            "ANOVA needs at least two groups and more samples than groups, got "
            f"{group_count} groups of {len(rows)} samples in total."
        )
    residual = ((scores - scores.groupby(labels).transform("mean")) ** 2).sum()
    unexplained = (residual / ((scores - scores.mean()) ** 2).sum()).to_numpy()
    with np.errstate(divide="ignore"):
        f = (1 / unexplained - 1) * df_within / df_between
        log_p = _compute_log_beta(df_within / 2, df_between / 2, np.minimum(unexplained, 1))
    columns = {"f": f, "df_between": df_between, "df_within": df_within, "r2": 1 - unexplained}
    result = _build_table(columns, log_p)
    entries = entries | {Metric.GROUP_COUNT: group_count}
    result.attrs = build_attrs("anova", entries, {"column": column})
    return result


def _compute_log_beta(a: float, b: float, x: Floats) -> Floats:
    """Return the log of the incomplete beta function, using its series where it underflows."""
    log_p = np.log(special.betainc(a, b, x))
    j = np.arange(10_000)
    for i in np.flatnonzero(log_p < -600):
        series = 1 + np.cumprod(x[i] * (a + b + j) / (a + 1 + j)).sum()
        log_prefactor = a * np.log(x[i]) + b * np.log1p(-x[i]) - np.log(a) - special.betaln(a, b)
        log_p[i] = log_prefactor + np.log(series)
    return log_p


def _build_table(columns: dict[str, Any], log_p: Floats) -> pd.DataFrame:
    return pd.DataFrame({"pc": np.arange(1, len(log_p) + 1), **columns, **build_p_columns(log_p)})


def _compute_moments(pcs: Any, cohort: CohortLike | None) -> SpectralMoments:
    if not hasattr(pcs, "data_vars"):
        values = np.sort(np.asarray(pcs, float))[::-1]
        if values.ndim != 1 or not len(values) or not np.isfinite(values).all() or values[0] <= 0:
            raise InputError("pcs must be a result of pca(), or a list of positive eigenvalues.")
        values = values[values > 1e-9 * values[0]]
        return SpectralMoments(values, len(values), values.sum(), values @ values)
    if "trace" not in pcs.attrs or not pcs.attrs["settings"]["centre"]:
        raise InputError(
            "The Tracy-Widom test needs pcs of one centred matrix: not an uncentred IBS "
            "matrix, a projection, or concatenated PCs of several MAF classes."
        )
    squares = pcs.attrs.get("sum_of_squares") or _sum_squares_in_tiles(pcs, cohort)
    rank = min(int(pcs["sample_fitted"].sum()) - 1, pcs.sizes["variants"])
    return SpectralMoments(pcs["eigenvalue"].to_numpy(), rank, pcs.attrs["trace"], squares)


def _sum_squares_in_tiles(pcs: "xr.Dataset", source: CohortLike | None) -> float:
    if source is None:
        raise InputError(
            "These PCs were computed without forming the matrix, whose sum of squares the test "
            "needs. Pass their cohort too: tracy_widom(pcs, cohort)."
        )
    cohort = open_cohort(source)
    index = pcs["variant_index"].to_numpy()
    fitted = build_sample_frame(pcs)[pcs["sample_fitted"].to_numpy()]
    require_tile_memory(len(fitted), IMPUTED)
    rows, _ = match_samples(cohort.samples, fitted, "the PCs")
    selection = replace(cohort.take_samples(rows >= 0).count_all_variants(), index=index)
    if index.max() >= selection.offsets[-1] or not np.array_equal(
        selection.coded_alt / np.maximum(selection.alleles, 1), pcs["variant_alt_frequency"]
    ):
        raise InputError("These PCs were computed from other genotypes than this cohort's.")
    return sum(map_tiles(selection, IMPUTED, _sum_tile_squares, "squares"))


def _sum_tile_squares(tile: Tile) -> float:
    return sum_squared_entries(tile.similarity) * (1 if tile.rows == tile.columns else 2)
