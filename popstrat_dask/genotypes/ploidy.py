"""Work out a store's `Karyotype` from its names, its recorded sex and a sample of its calls.

The evidence comes from all samples of the store, so it does not vary with a selection.
"""

from collections.abc import Collection
from dataclasses import replace

import numpy as np
from dask.delayed import delayed

from popstrat_dask.execution.scheduler import compute_collections
from popstrat_dask.genotypes.karyotype import FEMALE, MALE, UNKNOWN_SEX, Karyotype
from popstrat_dask.genotypes.partitions import Partition
from popstrat_dask.genotypes.reader import ChunkReader
from popstrat_dask.genotypes.selection import Selection
from popstrat_dask.io.contigs import ContigKind, classify_contigs, find_possible_x
from popstrat_dask.kernels import blocks
from popstrat_dask.typing import Bools, Ints

EVIDENCE_VARIANTS = 5_000  # consecutive ones, so that few blocks are read
FILL = -2  # VCF Zarr's code for the second allele of a haploid call
# The human pseudoautosomal regions, cut where GRCh37 and GRCh38 differ: PAR1 of both, the rest of
# GRCh38's PAR1, GRCh37's PAR2 and GRCh38's PAR2. The males' calls show which of them apply.
CANDIDATE_PARS = (
    (10_001, 2_699_520),
    (2_699_521, 2_781_479),
    (154_931_044, 155_260_560),
    (155_701_383, 156_030_895),
)


def infer_karyotype(
    variants: Selection, autosomes: Collection[int] | None, is_selected: Bools
) -> Karyotype:
    """Return the karyotype of a store.

    Parameters
    ----------
    variants
        Uncorrected and unfiltered variants, among them all that may be on X or Y.
    autosomes
        The contigs that the user has declared to be the autosomes, if any.
    is_selected
        The contigs of the analysis. Calls are read only if they concern these.
    """
    store, contig = variants.store, variants.table["contig"]
    sex = store.read_sex()
    is_sex_recorded = bool((sex != UNKNOWN_SEX).any())
    kinds = classify_contigs(store.contigs, autosome_indices=autosomes)
    possible_x = find_possible_x(store.contigs) if autosomes is None else None
    x_contigs = np.flatnonzero(kinds == ContigKind.X) if possible_x is None else [possible_x]
    x_rows = np.flatnonzero(np.isin(contig, x_contigs))
    if len(x_rows) and (sex == UNKNOWN_SEX).any():
        sex = np.where(sex == UNKNOWN_SEX, _infer_sex(variants, x_rows), sex)
    if possible_x is not None:
        has_human_codes = _is_sex_chromosome(variants, x_rows, sex)
        kinds = classify_contigs(store.contigs, has_human_codes=has_human_codes)
    karyotype = Karyotype(store.contigs, kinds, sex, is_sex_recorded, sex == FEMALE)

    selected_kinds = set(kinds[is_selected].tolist())
    if ContigKind.Y in selected_kinds and (sex == UNKNOWN_SEX).any():
        y_rows = np.flatnonzero((kinds == ContigKind.Y)[contig])
        lacks_y = np.where(sex == UNKNOWN_SEX, _find_uncalled(variants, y_rows), sex == FEMALE)
        karyotype = replace(karyotype, lacks_y=lacks_y)
    if ContigKind.X in selected_kinds and ContigKind.PAR not in kinds and (sex == MALE).any():
        position = variants.table["position"][x_rows]
        intervals = [
            (start, end)
            for start, end in CANDIDATE_PARS
            if _is_diploid(variants, x_rows[(position >= start) & (position <= end)], sex == MALE)
        ]
        karyotype = replace(karyotype, diploid_intervals=intervals)
    return karyotype


def _take_middle(rows: Ints) -> Ints:
    start = max(0, (len(rows) - EVIDENCE_VARIANTS) // 2)
    return rows[start : start + EVIDENCE_VARIANTS]


def _infer_sex(variants: Selection, x_rows: Ints) -> Ints:
    """Read sex from the ploidy with which a VCF writes the calls on X."""
    store, position = variants.store, variants.table["position"][x_rows]
    is_inner = (position > CANDIDATE_PARS[1][1]) & (position < CANDIDATE_PARS[2][0])
    rows = x_rows[is_inner] if is_inner.any() else x_rows
    number = int(variants.offsets.searchsorted(rows[len(rows) // 2], "right")) - 1
    if store.is_diploid(number):
        return np.full(len(store.samples), UNKNOWN_SEX, np.int8)
    rows = rows[(rows >= variants.offsets[number]) & (rows < variants.offsets[number + 1])]
    sites = np.unique(replace(variants, index=_take_middle(rows)).site) - store.bounds[number]
    return compute_collections([delayed(_read_sex)(store.get_partition(number), sites)])[0]


def _read_sex(part: Partition, sites: Ints) -> Ints:
    genotype = np.asarray(part.arrays["call_genotype"])[sites]
    is_haploid = (genotype[..., 0] >= 0) & (genotype[..., 1:] == FILL).all(axis=-1)
    is_informative = is_haploid.any(axis=1)
    haploid_counts = is_haploid[is_informative].sum(axis=0)
    diploid_counts = (genotype[is_informative, :, 1:2] >= 0).sum(axis=(0, 2))
    conditions = [haploid_counts > diploid_counts, haploid_counts < diploid_counts]
    return np.select(conditions, [MALE, FEMALE], UNKNOWN_SEX).astype(np.int8)


def _is_sex_chromosome(variants: Selection, rows: Ints, sex: Ints) -> bool | None:
    """Return whether only females are diploid at `rows`, or None if the calls cannot tell."""
    in_males = _is_diploid(variants, rows, sex == MALE)
    if in_males:
        return False
    # Inbred animals have no heterozygous calls on any chromosome.
    return True if in_males is False and _is_diploid(variants, rows, sex == FEMALE) else None


def _is_diploid(variants: Selection, rows: Ints, samples: Bools) -> bool | None:
    """Return whether heterozygous calls outnumber those of the rarer homozygote.

    At any frequency diploid samples have at least twice as many, and haploid ones only errors.
    The result is None if `samples` do not vary at `rows`.
    """
    if len(rows) == 0 or not samples.any():
        return None
    reader = variants.build_reader(_take_middle(rows))
    counts = compute_collections(
        [delayed(ChunkReader.count_codes)(reader, blocks.pack_bits(samples))]
    )[0][0]
    heterozygous = int(counts[:, 1].sum())
    homozygous = int(np.minimum(counts[:, 0], counts[:, 2]).sum())
    return heterozygous > homozygous if heterozygous or homozygous else None


def _find_uncalled(variants: Selection, rows: Ints) -> Bools:
    """Mark the samples of the store whose calls are missing at more than half of `rows`."""
    rows = _take_middle(rows)
    if len(rows) == 0:
        return np.zeros(len(variants.store.samples), bool)
    reader = replace(variants, sample_mask=None).build_reader(rows)
    return 2 * compute_collections([delayed(ChunkReader.count_missing_calls)(reader)])[0] > len(
        rows
    )
