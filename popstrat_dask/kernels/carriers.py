"""Sums over the carriers of a few variants, in time proportional to the number of carriers.

Variant j has ``value[start[j]:start[j + 1]]`` in the samples ``sample[start[j]:start[j + 1]]``,
and 0 in every other sample.
"""

import numpy as np

from popstrat_dask.kernels.blocks import MISSING, ONE, Block, list_carriers
from popstrat_dask.kernels.jit import kernel
from popstrat_dask.kernels.saddlepoint import fit_penalised_effect
from popstrat_dask.typing import Bools, Floats, Ints


@kernel
def list_calls(block: Block, rows: Ints, counts: Ints) -> tuple[Ints, Ints, Floats, Bools]:
    """List the nonzero calls of the variants `rows`, imputing missing calls by the mean.

    `counts` is the block's (m, 4) array of code counts. Returns start, sample, value and whether
    each entry is called.
    """
    start = np.zeros(len(rows) + 1, np.int64)
    for a, j in enumerate(rows):
        start[a + 1] = start[a] + block.n_samples - counts[j, 0]
    sample, value = np.empty(start[-1], np.uint32), np.empty(start[-1])
    is_called = np.empty(start[-1], np.bool_)
    code_values = np.arange(4.0)
    for a, j in enumerate(rows):
        entries = block.carriers[block.start[j] : block.start[j + 1]]
        row = block.row[j]
        if row >= 0:
            entries = list_carriers(block.planes[row : row + 1], start[a : a + 2] - start[a])
        code_values[MISSING] = (counts[j, 1] + 2 * counts[j, 2]) / (block.n_samples - counts[j, 3])
        for index, entry in enumerate(entries):
            e = start[a] + index
            sample[e] = entry >> 2
            value[e] = code_values[entry & 3]
            is_called[e] = entry & 3 != MISSING
    return start, sample, value, is_called


@kernel
def compute_carrier_moments(
    start: Ints, sample: Ints, value: Floats, k: int, residual: Floats, weight: Floats, z: Floats
) -> tuple[Floats, Floats, Floats]:
    """Return G'r (t, m), G'WG (t, m, k) and G'WZ (t, m, q) for the (t, n) arrays r and w.

    The m variants are regions of `k` each, and G'WG is computed within a region.
    Each entry is linked to the previous entry of the same sample, so G'WG visits only the
    pairs of variants with a common carrier.
    """
    n_traits = len(residual)
    m = len(start) - 1
    q = z.shape[1]
    last_entry = np.zeros(len(z), np.uint32)
    previous_entry, variant = np.empty(len(sample) + 1, np.uint32), np.empty(len(sample), np.uint32)
    for j in range(m):
        column = j % k
        region_start = start[j - j % k]
        for e in range(start[j], start[j + 1]):
            previous_entry[e + 1] = (
                last_entry[sample[e]] if last_entry[sample[e]] > region_start else 0
            )
            variant[e] = column
            last_entry[sample[e]] = e + 1  # 0 ends a linked list
    u, gram, cross = np.zeros((n_traits, m)), np.zeros((n_traits, m, k)), np.zeros((n_traits, m, q))
    for t in range(n_traits):
        for j in range(m):
            score = 0.0
            for e in range(np.uint64(start[j]), np.uint64(start[j + 1])):
                i = sample[e]
                score += value[e] * residual[t, i]
                weighted = value[e] * weight[t, i]
                for c in range(q):
                    cross[t, j, c] += weighted * z[i, c]
                link = e + ONE
                while link:
                    gram[t, j, variant[link - ONE]] += weighted * value[link - ONE]
                    link = np.uint64(previous_entry[link])
            u[t, j] = score
            column = j % k
            for other_column in range(column):
                gram[t, j - column + other_column, column] = gram[t, j, other_column]
    return u, gram, cross


@kernel
def add_product(start: Ints, sample: Ints, value: Floats, x: Floats, out: Floats) -> None:
    """Add G'x to the (k, b) array `out`, for float32 x of shape (n, b)."""
    for j in range(len(start) - 1):
        for e in range(start[j], start[j + 1]):
            i = sample[e]
            g = np.float32(value[e])
            for b in range(x.shape[1]):
                out[j, b] += g * x[i, b]


@kernel
def compute_adjusted_burden(
    start: Ints,
    sample: Ints,
    value: Floats,
    is_called: Bools,
    weights: Floats,
    w: Floats,
    basis: Floats,
) -> tuple[Ints, Floats, float, float]:
    """Project the covariates out of the burden g = G·weights, given a basis with B′WB = I.

    Returns the samples with a called allele, their g̃, the variance g̃′Wg̃, and the part of that
    which is due to all other samples.
    """
    n, q = basis.shape
    g, is_carrier = np.zeros(n), np.zeros(n, np.bool_)
    carrier_samples = np.empty(start[-1] - start[0] + 1, np.uint32)
    n_carriers = 0
    coefficients = np.zeros(q)
    variance = 0.0
    for j, weight in enumerate(weights):
        for e in range(np.uint64(start[j]), np.uint64(start[j + 1] if weight else start[j])):
            i = sample[e]
            x = weight * value[e]
            variance += w[i] * x * (x + 2 * g[i])
            g[i] += x
            for c in range(q):
                coefficients[c] += w[i] * x * basis[i, c]
            carrier_samples[n_carriers] = i
            n_carriers += is_called[e] & ~is_carrier[i]
            is_carrier[i] |= is_called[e]
    adjusted = np.empty(n_carriers)
    carrier_variance = 0.0
    for index, i in enumerate(carrier_samples[:n_carriers]):
        x = g[i]
        for c in range(q):
            x -= basis[i, c] * coefficients[c]
        adjusted[index] = x
        carrier_variance += w[i] * x * x
    for c in range(q):
        variance -= coefficients[c] ** 2
    return carrier_samples[:n_carriers], adjusted, variance, max(variance - carrier_variance, 0.0)


@kernel
def fit_burden_effects(
    start: Ints,
    sample: Ints,
    value: Floats,
    is_called: Bools,
    weights: Floats,
    z: Floats,
    mean: Floats,
    basis: Floats,
) -> Floats:
    """Return the (2, r) penalised log odds ratios of r burdens, and their standard errors.

    `weights` is (r, k), for regions of k variants. A region whose `z` is NaN is skipped.
    """
    out = np.full((2, len(z)), np.nan)
    w = mean * (1 - mean)
    k = weights.shape[1]
    for r in np.flatnonzero(~np.isnan(z)):
        region_start = start[r * k : (r + 1) * k + 1]
        carrier_samples, g, variance, noncarrier_variance = compute_adjusted_burden(
            region_start, sample, value, is_called, weights[r], w, basis
        )
        effect, information = fit_penalised_effect(
            z[r] * np.sqrt(variance), g, mean[carrier_samples], noncarrier_variance
        )
        out[0, r] = effect
        out[1, r] = information**-0.5
    return out


@kernel
def count_carriers(
    start: Ints, sample: Ints, value: Floats, is_called: Bools, is_used: Bools, is_case: Bools
) -> Ints:
    """Return the (4, r) counts of variants, carriers, alleles and case alleles per region.

    `is_used` is (r, k), and selects the variants to count in each region.
    """
    last_region = np.full(len(is_case), -1, np.int32)
    k = is_used.shape[1]
    counts = np.zeros((4, len(is_used)), np.int64)
    for r in range(len(is_used)):
        n_carriers = n_alleles = n_case_alleles = 0
        for j in r * k + np.flatnonzero(is_used[r]):
            for e in range(start[j], start[j + 1]):
                if is_called[e]:
                    i = sample[e]
                    n_carriers += last_region[i] != r
                    last_region[i] = r
                    n_alleles += int(value[e])
                    n_case_alleles += int(value[e]) * is_case[i]
        counts[:, r] = is_used[r].sum(), n_carriers, n_alleles, n_case_alleles
    return counts
