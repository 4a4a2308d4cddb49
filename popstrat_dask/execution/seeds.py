"""Random generators keyed by purpose and index, so independent of batches and workers."""

from zlib import crc32

import numpy as np

from popstrat_dask.exceptions import InputError


def create_generator(seed: int, purpose: str, *indices: int) -> np.random.Generator:
    """Return the generator for a key such as ``(seed, "replicate", 17)``, on any machine."""
    if seed < 0:
        raise InputError(f"seed must be a non-negative integer, got {seed}.")
    key = (crc32(purpose.encode()), *map(int, indices))
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=key))
