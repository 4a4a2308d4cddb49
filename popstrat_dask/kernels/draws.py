"""Counter-based random residuals: every number is a hash of (key, sample, resample).

No state passes from one draw to the next, so the loops vectorise, and resample 17 is the same
in whatever batch it is drawn. The hash is SplitMix64.
"""

import numpy as np

from popstrat_dask.kernels.jit import kernel
from popstrat_dask.typing import Floats, Ints

PERMUTATION_RUN_LENGTH = 64  # permutations per run; a batch must start at a multiple of it
_GOLDEN_GAMMA = np.uint64(0x9E3779B97F4A7C15)


@kernel
def hash_splitmix(key: np.uint64, counter: np.uint64) -> np.uint64:
    """Return the 64 random bits at index `counter` of the stream `key`."""
    x = key + (counter + np.uint64(1)) * _GOLDEN_GAMMA
    x = (x ^ x >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return x ^ x >> np.uint64(31)


@kernel
def derive_subkeys(key: np.uint64, counters: Ints) -> Ints:
    """Derive one key from `key` for each of `counters`."""
    keys = np.empty(len(counters), np.uint64)
    for index, counter in enumerate(counters):
        keys[index] = hash_splitmix(key, np.uint64(counter))
    return keys


@kernel
def draw_bernoulli_residuals(
    key: np.uint64, mean: Floats, first_resample: int, out: Floats
) -> None:
    """Fill the float32 (n, b) array `out` with y* − mean, for b consecutive resamples.

    One hash yields two 32-bit uniform numbers, so `first_resample` must be even.
    """
    bits = np.empty((out.shape[1] + 1) // 2, np.uint64)
    uniform = bits.view(np.uint32)
    for i in range(len(mean)):
        stream = hash_splitmix(key, np.uint64(i))
        for pair in range(len(bits)):
            bits[pair] = hash_splitmix(stream, np.uint64(first_resample // 2 + pair))
        threshold = np.uint32(min(mean[i] * 2.0**32, 2.0**32 - 1))
        case_residual, control_residual = np.float32(1 - mean[i]), np.float32(-mean[i])
        for b in range(out.shape[1]):
            out[i, b] = case_residual if uniform[b] < threshold else control_residual


@kernel
def draw_permuted_residuals(
    key: np.uint64, residual: Floats, first_resample: int, out: Floats
) -> None:
    """Fill the float32 (n, b) array `out` with permutations of `residual`.

    A run of `PERMUTATION_RUN_LENGTH` resamples assigns each sample a random index into a ring
    buffer of shuffled residuals, and rotates the ring by one per resample. Each resample is a
    uniform permutation, and costs only a copy.
    """
    n = len(residual)
    ring = np.empty(n + PERMUTATION_RUN_LENGTH, np.float32)
    for begin in range(0, out.shape[1], PERMUTATION_RUN_LENGTH):
        run_counter = np.uint64(2 * ((first_resample + begin) // PERMUTATION_RUN_LENGTH))
        order = _draw_permutation(hash_splitmix(key, run_counter), n)
        ring_index = _draw_permutation(hash_splitmix(key, run_counter + np.uint64(1)), n)
        for index in range(n + PERMUTATION_RUN_LENGTH):
            ring[index] = residual[order[index]] if index < n else ring[index - n]
        for i in range(n):
            source = ring[ring_index[i] :]
            target = out[i, begin : begin + PERMUTATION_RUN_LENGTH]
            for b in range(len(target)):
                target[b] = source[b]


@kernel
def _draw_permutation(key: np.uint64, n: int) -> Ints:
    """Return a uniform permutation of range(n), by the inside-out Fisher-Yates shuffle."""
    order = np.zeros(n, np.uint32)
    for i in range(n):
        uniform = hash_splitmix(key, np.uint64(i)) >> np.uint64(32)
        swap_index = uniform * np.uint64(i + 1) >> np.uint64(32)
        order[i] = order[swap_index]
        order[swap_index] = i
    return order
