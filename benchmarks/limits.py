"""The peak throughput of one core, which bounds the speed of a benchmark row."""

import timeit

import numpy as np

from popstrat_dask.kernels.jit import allocate_aligned, kernel, popcount


def measure_bandwidth():
    """Return the bytes read per second from uncached memory."""
    words = np.ones(2**26, np.uint64)
    return _measure_rate(words.nbytes, words.sum)


def measure_popcounts():
    """Return the 64-bit words masked and counted per second from the L1 cache."""
    words = allocate_aligned((2048,), np.uint64)
    rounds = 100_000
    return _measure_rate(rounds * len(words), lambda: _count_masked_bits(words, rounds))


def measure_sgemm():
    """Return the floating-point operations per second of a large float32 matrix product."""
    a, b = np.ones((2, 2048, 2048), np.float32)
    return _measure_rate(2 * len(a) ** 3, lambda: a @ b)


@kernel
def _count_masked_bits(words, rounds):
    total = 0
    for mask in range(rounds):
        for w in range(len(words)):
            total += popcount(words[w] & ~np.uint64(mask))
    return total


def _measure_rate(amount, run):
    return amount / min(timeit.repeat(run, number=1, repeat=4))
