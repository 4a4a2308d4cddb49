"""Stream PLINK files of any size, at about the speed of the disk.

The cohort has `POPULATIONS` of equal size that have drifted by different amounts. Frequent
variants come in runs of LD, and most carriers of a rare one belong to one population.
"""

from pathlib import Path

import numpy as np
from dask.delayed import delayed
from numba import njit

from benchmarks.cohorts import BED_MAGIC
from popstrat_dask.execution.scheduler import stream_results

POPULATIONS = 12
FST = np.geomspace(0.1, 0.005, POPULATIONS)
SEQUENCED = (0.10, 0.06, 0.84)  # fractions of common, low-frequency and rare variants
ARRAY = (1, 0, 0)
LINKED_FRACTION = 0.7  # of the frequent variants: these mostly copy the previous variant
MISSING_RATE = 0.001
CHROMOSOMES = 22
SPACING = 25  # base pairs between variants
BYTES_PER_TASK = 2**24
EVEN_BITS = np.uint64(0x5555555555555555)


@njit(inline="always")
def _hash_counter(counter):
    """Return 64 random bits for a counter (SplitMix64), so that loops over it vectorise."""
    z = np.uint64(counter) * np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> np.uint64(31))


@njit(inline="always")
def _fill_bernoulli(words, probability, counter):
    """Set each bit with probability `probability`, in 256ths.

    OR with random bits takes a probability p to (1 + p) / 2 and AND takes it to p / 2, so one step
    for each binary digit of `probability`, least significant first, builds it.
    """
    words[:] = 0
    numerator = min(int(256 * probability + 0.5), 255)
    for digit in range(8):
        first = counter + digit * len(words)
        if numerator >> digit & 1:
            for w in range(len(words)):
                words[w] |= _hash_counter(first + w)
        else:
            for w in range(len(words)):
                words[w] &= _hash_counter(first + w)


@njit(nogil=True, cache=True)
def _draw_calls(n, frequency, linked, carriers, main_population, counter):
    """Return .bed rows as words of 32 samples. Variants without `carriers` follow `frequency`."""
    n_words = (n + 31) // 32
    rows = np.full((len(linked), n_words), ~np.uint64(0))
    alleles, new_alleles = np.zeros(n_words, np.uint64), np.zeros(n_words, np.uint64)
    for j, row in enumerate(rows):
        if carriers[j] == 0:
            for p in range(POPULATIONS):
                part = new_alleles[p * n_words // POPULATIONS : (p + 1) * n_words // POPULATIONS]
                _fill_bernoulli(part, frequency[j, p], counter)
                counter += 8 * len(part)
            for w in range(n_words):
                copy_mask = (
                    _hash_counter(counter + 2 * w) | _hash_counter(counter + 2 * w + 1)
                ) * np.uint64(linked[j])
                alleles[w] = alleles[w] & copy_mask | new_alleles[w] & ~copy_mask
                a, b = alleles[w] & EVEN_BITS, alleles[w] >> np.uint64(1) & EVEN_BITS
                row[w] = ~((a | b) | (a & b) << np.uint64(1))
            counter += 2 * n_words
        for k in range(carriers[j] + int(MISSING_RATE * n)):
            counter += 1
            i = int(_hash_counter(counter) >> np.uint64(1)) % n
            if k < carriers[j] and k % 5 < 4:
                i = (main_population[j] * n + i) // POPULATIONS
            shift = np.uint64(2 * (i % 32))
            code = np.uint64(2 if k < carriers[j] else 1)  # heterozygous, or missing
            row[i // 32] = row[i // 32] & ~(np.uint64(3) << shift) | code << shift
    return rows


def _draw_chunk(n, first, end, n_variants, class_fractions):
    """Return the bytes of the .bed and the lines of the .bim for a run of variants."""
    rng = np.random.default_rng(first)
    m = end - first
    maf_class = rng.choice(3, m, p=class_fractions)
    frequent = np.flatnonzero(maf_class < 2)
    linked = np.zeros(m, bool)
    linked[frequent[1:]] = rng.random(len(frequent[1:])) < LINKED_FRACTION
    ancestral = np.where(maf_class == 0, 0.07 * 7 ** rng.random(m), 0.01 * 5 ** rng.random(m))
    run_start = np.maximum.accumulate(np.where(linked[frequent], 0, frequent))
    p, concentration = ancestral[run_start, None], (1 - FST) / FST
    frequency = np.zeros((m, POPULATIONS))
    frequency[frequent] = rng.beta(p * concentration, (1 - p) * concentration)
    # A spectrum that falls as the count to the power 1.6, as after recent growth, up to 1%.
    counts = np.arange(1, max(2, n // 50))
    carriers = rng.choice(counts, m, p=counts**-1.6 / (counts**-1.6).sum()) * (maf_class == 2)
    rows = _draw_calls(
        n, frequency, linked, carriers, rng.integers(POPULATIONS, size=m), first << 24
    )
    bed = np.ascontiguousarray(rows.view(np.uint8)[:, : -(-n // 4)])
    bed[:, -1] &= 255 >> 2 * (-n % 4)
    length = -(-n_variants // CHROMOSOMES)
    bim = (
        f"{j // length + 1}\tv{j}\t0\t{SPACING * (j % length + 1)}\tC\tA\n"
        for j in range(first, end)
    )
    return bed, "".join(bim)


def write_bed(prefix, n_samples, n_variants, class_fractions=SEQUENCED):
    """Write PREFIX.bed, .bim and .fam, holding only a few chunks in memory."""
    step = max(1, min(2**16, 4 * BYTES_PER_TASK // n_samples))
    tasks = (
        delayed(_draw_chunk)(
            n_samples, first, min(first + step, n_variants), n_variants, class_fractions
        )
        for first in range(0, n_variants, step)
    )
    with open(f"{prefix}.bed", "wb") as bed, open(f"{prefix}.bim", "w") as bim:
        bed.write(BED_MAGIC)
        for rows, lines in stream_results(tasks, "Making genotypes", -(-n_variants // step)):
            bed.write(rows)
            bim.write(lines)
    Path(f"{prefix}.fam").write_text("".join(f"0\ts{i}\t0\t0\t0\t-9\n" for i in range(n_samples)))
