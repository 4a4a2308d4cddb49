"""Count the alleles of variants among some samples, with the rules of alleles and ploidy."""

from collections.abc import Collection
from dataclasses import replace
from itertools import batched, chain

import numpy as np
from dask.delayed import Delayed, delayed

from popstrat_dask.exceptions import InputError
from popstrat_dask.execution.scheduler import broadcast_value, get_max_thread_count, stream_results
from popstrat_dask.genotypes import alleles, packing
from popstrat_dask.genotypes.karyotype import MALE, UNKNOWN_SEX, Karyotype, mark_contigs
from popstrat_dask.genotypes.packing import COUNT_COLUMNS, Columns
from popstrat_dask.genotypes.partitions import Partition
from popstrat_dask.genotypes.ploidy import infer_karyotype
from popstrat_dask.genotypes.reader import ChunkReader
from popstrat_dask.genotypes.scope import Scope, encode_loci
from popstrat_dask.genotypes.selection import PARTITIONS_PER_TASK, Selection
from popstrat_dask.genotypes.stores import Store
from popstrat_dask.io.contigs import ContigKind, classify_contigs
from popstrat_dask.kernels.blocks import pack_bits
from popstrat_dask.results.run_summary import add_dropped
from popstrat_dask.typing import Bools, Floats, Ints


def count_variants(
    store: Store,
    sample_rows: Ints,
    *,
    scope: Scope | None,
    contigs: Collection[int] | None,
    autosomes: Collection[int] | None,
    keep_failed: bool,
) -> Selection:
    """Return the variants of `scope`, or all, counted among `sample_rows` on `contigs`, or all."""
    if store.partition_count == 0:
        raise InputError(f"{store.name} holds no variants.")
    is_counted = mark_contigs(classify_contigs(store.contigs, has_human_codes=True), contigs)
    if scope is not None:
        is_counted &= mark_contigs(
            classify_contigs(store.contigs), scope.list_contigs(len(is_counted))
        )
    variants = _read_variants(store, sample_rows, store.find_partitions(scope), is_counted)
    karyotype = _read_karyotype(variants, autosomes, is_counted)

    table = variants.table
    is_placed = np.ones(len(variants), bool)
    if ContigKind.UNKNOWN in karyotype.kinds:
        is_placed = (karyotype.kinds != ContigKind.UNKNOWN)[table["contig"]]
    repeats = alleles.find_repeats(table, is_placed & (table["passed"] | keep_failed))
    is_repeat = np.zeros(len(variants), bool)
    is_repeat[repeats.source] = True
    variants = replace(variants, karyotype=karyotype, repeats=repeats)
    table = _recount_corrected(variants, is_counted)
    major_alts = alleles.find_major_alts(table, is_placed & ~is_repeat)
    table = alleles.add_alt_counts(table, major_alts) | {"is_repeat": is_repeat}
    del table["key"], table["ref_hash"]

    index, total_count = variants.index, int(variants.store_offsets[-1])
    entries = store.notes | {"variants in the store": total_count}
    if scope is not None:
        index = scope.find_rows(encode_loci(table["contig"], table["position"]))
        if scope.reason is not None:
            entries = add_dropped(entries, "variants", scope.reason, total_count - len(index))
    return replace(variants, table=table, major_alts=major_alts, index=index, filter_counts=entries)


def count_in_samples(selection: Selection, samples: Bools, variants: Bools) -> Selection:
    """Return `selection` for some of its `samples`, with no filter applied again.

    Only the contigs of the marked `variants` are counted. The others keep their counts.
    """
    contigs = np.unique(selection.get_column("contig")[variants]).tolist()
    is_counted = mark_contigs(selection.karyotype.kinds, contigs)
    partition_numbers = np.flatnonzero(np.diff(selection.offsets))
    subset = _read_variants(
        selection.store, selection.sample_rows[samples], partition_numbers, is_counted
    )
    subset = replace(subset, karyotype=selection.karyotype, repeats=selection.repeats)
    table = alleles.add_alt_counts(_recount_corrected(subset, is_counted), selection.major_alts)
    is_new = is_counted[table["contig"]]
    counts = {name: np.where(is_new, table[name], selection.table[name]) for name in alleles.COUNTS}
    return replace(
        selection,
        sample_rows=subset.sample_rows,
        sample_mask=subset.sample_mask,
        table=selection.table | counts,
    )


def count_minor_alleles(selection: Selection, samples: Bools) -> Floats | None:
    """Count each variant's minor allele in some `samples` of `selection`, at their ploidy.

    The count is the sum of the codes where all calls are diploid. The result is NaN on such
    contigs, or None if there are no others.
    """
    is_diploid = selection.alleles == 2 * (selection.n_samples - selection.missing)
    if is_diploid.all():
        return None
    subset = count_in_samples(selection, samples, ~is_diploid)
    contig = selection.get_column("contig")
    is_counted = mark_contigs(selection.karyotype.kinds, np.unique(contig[~is_diploid]).tolist())
    coded_alt = subset.get_column("coded_alt")
    counts = np.where(selection.ref_is_minor, subset.alleles - coded_alt, coded_alt)
    return np.where(is_counted[contig], counts, np.nan)


def _read_variants(
    store: Store, sample_rows: Ints, partition_numbers: Ints, is_counted: Bools
) -> Selection:
    """Return the variants of some partitions as written, counted on the contigs `is_counted`."""
    keep: Delayed | None = None
    if len(sample_rows) < len(store.samples):
        keep = broadcast_value(pack_bits(np.isin(np.arange(len(store.samples)), sample_rows)))
    group_size = min(PARTITIONS_PER_TASK, -(-len(partition_numbers) // get_max_thread_count()))
    groups = list(
        batched(
            partition_numbers.tolist(), 1 if store.has_unpacked_calls else group_size, strict=False
        )
    )
    tasks = (
        delayed(_read_partitions)(keep, is_counted, *map(store.get_partition, group))
        for group in groups
    )
    tables = list(chain.from_iterable(stream_results(tasks, "Counting alleles", len(groups))))
    lengths = np.zeros(store.partition_count + 1, np.int64)
    lengths[partition_numbers + 1] = [len(table["contig"]) for table in tables]
    offsets, table = lengths.cumsum(), packing.concatenate_columns(tables)
    kinds = classify_contigs(store.contigs)
    unknown_sex = np.full(len(store.samples), UNKNOWN_SEX, np.int8)
    return Selection(
        store=store,
        sample_rows=sample_rows,
        sample_mask=keep,
        table=table | {"coded_alt": table["alt"]},
        offsets=offsets,
        index=np.arange(offsets[-1]),
        filter_counts={},
        karyotype=Karyotype(
            store.contigs, kinds, unknown_sex, False, np.zeros(len(unknown_sex), bool)
        ),
    )


def _read_karyotype(
    variants: Selection, autosomes: Collection[int] | None, is_counted: Bools
) -> Karyotype:
    """Return the karyotype, reading the other chromosomes if the counted contigs depend on them."""
    store, karyotype = variants.store, variants.karyotype
    kinds = classify_contigs(store.contigs, autosome_indices=autosomes)
    if (kinds[is_counted] == ContigKind.AUTOSOME).all():
        return replace(karyotype, kinds=kinds)
    informative_kinds = (ContigKind.X, ContigKind.Y, ContigKind.AMBIGUOUS)
    partition_numbers = store.find_partitions(
        Scope.from_contigs(np.flatnonzero(np.isin(kinds, informative_kinds)))
    )
    if not np.diff(variants.offsets)[partition_numbers].all():
        no_contigs = np.zeros_like(is_counted)
        variants = _read_variants(store, variants.sample_rows, partition_numbers, no_contigs)
    return infer_karyotype(variants, autosomes, is_counted)


def _read_partitions(keep: Ints | None, is_counted: Bools, *parts: Partition) -> list[Columns]:
    tables = []
    for part in parts:
        sites = part.read_site_columns()
        if is_counted.all() or is_counted[sites["contig"]].any():
            counts = part.count_alleles(keep)
        else:
            size = len(sites["contig"])
            counts = {name: np.zeros(size, dtype) for name, dtype in COUNT_COLUMNS.items()}
        tables.append(sites | counts)
    return tables


def _recount_corrected(variants: Selection, is_counted: Bools) -> Columns:
    """Count again, from the corrected calls, where ploidy or a repeat changes the counts."""
    table, karyotype = variants.table, variants.karyotype
    haploid_kinds = [ContigKind.Y, ContigKind.MT]
    # Sex that is not recorded was inferred from haploid calls, which are counted as such already.
    if karyotype.is_sex_recorded:
        haploid_kinds.append(ContigKind.X)
    is_haploid = np.isin(karyotype.kinds, haploid_kinds) & is_counted
    targets = variants.repeats.target
    if not (is_haploid.any() or len(targets)):
        return table
    needs_recount = is_haploid[table["contig"]]
    needs_recount[targets] = is_counted[table["contig"][targets]]
    if not needs_recount.any():
        return table
    rows = replace(variants, index=np.flatnonzero(needs_recount))
    contig = rows.get_column("contig")
    in_males = karyotype.is_haploid_in_males(contig, rows.position)
    in_all = karyotype.is_haploid_in_all(contig)
    is_selected = np.isin(np.arange(len(karyotype.sex)), variants.sample_rows)
    males = broadcast_value(pack_bits(is_selected & (karyotype.sex == MALE)))
    spans = rows.split_into_slices()
    tasks = (
        delayed(_count_by_ploidy)(rows.build_reader(s), males, in_males[s], in_all[s])
        for s in spans
    )
    counts = packing.concatenate_columns(
        list(stream_results(tasks, "Counting haploid and repeated calls", len(spans)))
    )
    table = table | {name: table[name].copy() for name in COUNT_COLUMNS}
    for name in COUNT_COLUMNS:
        table[name][rows.index] = counts[name]
    return table


def _count_by_ploidy(reader: ChunkReader, males: Ints, in_males: Bools, in_all: Bools) -> Columns:
    """Count a homozygous call of a haploid sample as one allele, and any other call as two."""
    codes, male_codes = reader.count_codes(reader.keep, males)
    haploid = codes * in_all[:, None] + male_codes * in_males[:, None]
    columns = packing.build_count_columns(codes)
    columns["alt"] -= haploid[:, 2]
    columns["alleles"] -= haploid[:, 0] + haploid[:, 2]
    return columns
