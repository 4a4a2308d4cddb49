"""Encoding of `call_genotype` as two-bit codes, with one variant per ALT allele."""

import numpy as np

from popstrat_dask.kernels.blocks import MISSING
from popstrat_dask.kernels.jit import kernel
from popstrat_dask.typing import Bools, Ints

UNCALLED = -1  # VCF Zarr's missing allele; -2 pads a call of lower ploidy


@kernel
def encode_calls(
    genotype: Ints, site: Ints, allele: Ints, is_hemizygous: Bools
) -> tuple[Ints, Ints, Ints, bool]:
    """Encode the copies of `allele[j]` at `site[j]`, for each variant j.

    A call is 0 with no copy, 2 with only copies, and otherwise 1, so a haploid call is 0 or 2.
    A half-missing call is haploid at the sites that `is_hemizygous` marks, and missing elsewhere.

    Parameters
    ----------
    genotype : (sites, n, ploidy), C-contiguous

    Returns
    -------
    planes : (m, 2, words) uint64
    copies, alleles : (m,) int32
        The copies of the allele and all called alleles, in calls of any kind.
    is_diploid : bool
        Whether every call has two alleles or none.
    """
    _, n, ploidy = genotype.shape
    planes = np.empty((len(site), 2, (n + 63) // 64), np.uint64)
    plane_bytes = planes.view(np.uint8)
    copies, alleles = np.empty(len(site), np.int32), np.empty(len(site), np.int32)
    codes = np.zeros(64 * planes.shape[2], np.uint8)
    code_words = codes.view(np.uint64)
    is_diploid = True
    for j, s in enumerate(site):
        calls = genotype[s].reshape(-1)
        counted_allele = genotype.dtype.type(allele[j])
        if ploidy == 2 and _encode_diploid(calls, counted_allele, codes):
            copies[j], alleles[j] = _sum_codes(codes[:n])
        else:
            copies[j], alleles[j] = _encode_any_ploidy(
                genotype[s], counted_allele, is_hemizygous[s], codes
            )
            is_diploid = False
        for plane in range(2):
            for b in range(len(code_words)):
                # The product gathers one bit from each of eight bytes into the top byte.
                bits = code_words[b] >> np.uint64(plane) & np.uint64(0x0101010101010101)
                plane_bytes[j, plane, b] = bits * np.uint64(0x0102040810204080) >> np.uint64(56)
    return planes, copies, alleles, is_diploid


@kernel
def _encode_diploid(calls: Ints, allele: np.integer, codes: Ints) -> bool:
    """Encode pairs of alleles without a branch. Return False if a call has only one allele."""
    has_haploid_call = False
    for i in range(len(calls) // 2):
        a, b = calls[2 * i], calls[2 * i + 1]
        codes[i] = MISSING if a < 0 else np.uint8(a == allele) + np.uint8(b == allele)
        has_haploid_call |= (a < 0) != (b < 0)
    return not has_haploid_call


@kernel
def _sum_codes(codes: Ints) -> tuple[int, int]:
    total, missing = np.int32(0), np.int32(0)
    for i in range(len(codes)):
        total = np.int32(total + np.int32(codes[i]))
        missing = np.int32(missing + np.int32(codes[i] == MISSING))
    return int(total - MISSING * missing), int(2 * (len(codes) - missing))


@kernel
def _encode_any_ploidy(
    calls: Ints, allele: np.integer, is_hemizygous: bool, codes: Ints
) -> tuple[int, int]:
    copies = alleles = 0
    for i in range(len(calls)):
        n_copies = n_called = n_uncalled = 0
        for k in range(calls.shape[1]):
            n_copies += calls[i, k] == allele
            n_called += calls[i, k] >= 0
            n_uncalled += calls[i, k] == UNCALLED
        if n_called == 0 or (n_uncalled > 0 and not is_hemizygous):
            codes[i] = MISSING
        else:
            codes[i] = np.uint8(n_copies > 0) + np.uint8(n_copies == n_called)
        copies += n_copies
        alleles += n_called
    return copies, alleles
