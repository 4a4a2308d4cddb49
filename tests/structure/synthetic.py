"""Synthetic genotypes with known ancestry and kinship, as (variants, samples) ALT counts."""

import numpy as np


def simulate_populations(seed, m=3000, n=200, fst=0.02, groups=2):
    """Draw `m` independent common variants of `n` samples. Sample i is in group i % `groups`."""
    rng = np.random.default_rng(seed)
    p = rng.uniform(0.15, 0.85, (m, 1))
    group_frequencies = rng.beta(p * (1 / fst - 1), (1 - p) * (1 / fst - 1), (m, groups))
    return rng.binomial(2, group_frequencies[:, np.arange(n) % groups]).astype(np.uint8)


def simulate_children(seed, mothers, fathers):
    rng = np.random.default_rng(seed)
    return (rng.binomial(1, mothers / 2) + rng.binomial(1, fathers / 2)).astype(np.uint8)


def make_sample_ids(rows):
    return [f"s{i}" for i in rows]
