"""The samples and variants of one analysis, and the tasks that read their genotypes."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from dask.base import tokenize
from dask.delayed import Delayed, delayed
from numpy.typing import NDArray

from popstrat_dask.exceptions import InputError, InsufficientDataError
from popstrat_dask.execution.scheduler import compute_collections, stream_results
from popstrat_dask.execution.seeds import create_generator
from popstrat_dask.genotypes import corrections
from popstrat_dask.genotypes.alleles import NO_MERGES, Merges
from popstrat_dask.genotypes.karyotype import Karyotype
from popstrat_dask.genotypes.packing import Columns, ref_is_minor
from popstrat_dask.genotypes.reader import ChunkReader
from popstrat_dask.genotypes.stores import Store
from popstrat_dask.io.contigs import ContigKind
from popstrat_dask.io.samples import build_sample_coords
from popstrat_dask.kernels.blocks import Block, pack_bits
from popstrat_dask.results.run_summary import (
    Dropped,
    Metric,
    RunSummary,
    SummaryEntries,
    add_dropped,
)
from popstrat_dask.typing import Bools, Floats, Ints

if TYPE_CHECKING:
    import dask.array as da

MAF_CLASSES = ("common", "low", "rare")
BYTES_PER_TASK = 2**23
PARTITIONS_PER_TASK = 16


@dataclass(frozen=True, eq=False)
class Selection:
    """Selected variants in store order, with their allele counts among the selected samples.

    Per-variant attributes are numeric arrays of length ``len(selection)``, and `rows` in any
    method are ascending positions in them. Text and calls stay in the store until a task
    reads them through `build_reader`.
    """

    store: Store
    sample_rows: Ints  # ascending rows of `store.samples`
    sample_mask: Delayed | None  # the bit mask of the samples, or None for all
    table: Columns  # for every variant of the partitions that were read
    offsets: Ints  # the first row in `table` of each partition of the store, and the end
    index: Ints  # the selected variants' rows in `table`
    filter_counts: SummaryEntries
    karyotype: Karyotype
    repeats: Merges = NO_MERGES
    major_alts: Merges = NO_MERGES

    def __len__(self) -> int:
        return len(self.index)

    def __dask_tokenize__(self) -> str:
        """Identify the calls and labels that tasks would read, for checkpoints."""
        corrected = self.karyotype, self.repeats, self.major_alts
        return tokenize(
            self.store.compute_fingerprint(), self.samples, self.index, self.offsets, corrected
        )

    @cached_property
    def samples(self) -> pd.DataFrame:
        return self.store.samples.iloc[self.sample_rows].reset_index(drop=True)

    @property
    def n_samples(self) -> int:
        return len(self.sample_rows)

    @property
    def contigs(self) -> list[str]:
        """The chromosomes, in which the pseudoautosomal regions are part of X."""
        return self.karyotype.chromosome_names

    @property
    def summary_entries(self) -> SummaryEntries:
        return self.filter_counts | {
            Metric.SAMPLE_COUNT: self.n_samples,
            Metric.VARIANT_COUNT: len(self),
        }

    def get_column(self, name: str) -> NDArray:
        """Return a column of `table` for the selected variants."""
        values = self.table[name]
        return values if len(self) == len(values) else values[self.index]

    @cached_property
    def contig(self) -> Ints:
        """The index of each variant's chromosome in `contigs`."""
        return self.karyotype.get_chromosomes(self.get_column("contig"))

    @cached_property
    def is_on_x(self) -> Bools:
        return (self.karyotype.chromosome_kinds == ContigKind.X)[self.contig]

    @property
    def sex(self) -> Ints:
        """The sex of each selected sample, where the store has a sex chromosome."""
        return self.karyotype.sex[self.sample_rows]

    @cached_property
    def position(self) -> Ints:
        return self.get_column("position")

    @cached_property
    def is_ref_provisional(self) -> Bools:
        """Whether REF may not be the reference genome's allele, as in a .bim file."""
        start, stop = int(self.site[0]), int(self.site[-1]) + 1
        return self.store.read_provisional_refs(slice(start, stop))[self.site - start]

    @cached_property
    def store_offsets(self) -> Ints:
        """As `offsets`, but among all the variants of the store."""
        if not self.store.infos:  # then every partition was read
            return self.offsets
        return np.cumsum([0, *(info.n_variants for info in self.store.infos)])

    @cached_property
    def store_index(self) -> Ints:
        """The row of each variant among all the variants of the store."""
        if self.offsets[-1] == self.store_offsets[-1]:
            return self.index
        part = self.offsets.searchsorted(self.index, "right") - 1
        return self.index + (self.store_offsets - self.offsets)[part]

    @cached_property
    def site(self) -> Ints:
        """The row in the store's standard arrays, which the ALT alleles of a site share."""
        later_alleles = np.flatnonzero(self.table["allele"] != 1)
        sites = self.index - later_alleles.searchsorted(self.index, "right")
        if self.offsets[-1] == self.store_offsets[-1]:
            return sites
        first_sites = self.offsets - later_alleles.searchsorted(self.offsets)
        part = self.offsets.searchsorted(self.index, "right") - 1
        return sites + (self.store.bounds - first_sites)[part]

    @cached_property
    def alt(self) -> Ints:
        """Copies of the ALT allele."""
        return self.get_column("alt")

    @cached_property
    def coded_alt(self) -> Ints:
        """As `alt`, but with all the ALT alleles of its site where this is the major allele."""
        return self.get_column("coded_alt")

    @cached_property
    def alleles(self) -> Ints:
        """Called alleles."""
        return self.get_column("alleles")

    @cached_property
    def missing(self) -> Ints:
        """Samples without a genotype."""
        return self.get_column("missing")

    @property
    def expected_call_count(self) -> Ints | int:
        """The samples that have each variant's chromosome: on Y, the males."""
        is_y = self.karyotype.kinds == ContigKind.Y
        if not is_y.any():
            return self.n_samples
        lacking_count = int(self.karyotype.lacks_y[self.sample_rows].sum())
        return (self.n_samples - lacking_count * is_y).astype(np.int32)[self.get_column("contig")]

    @cached_property
    def call_rate(self) -> Floats:
        return (self.n_samples - self.missing) / np.maximum(self.expected_call_count, 1)

    @cached_property
    def ref_is_minor(self) -> Bools:
        return ref_is_minor({"alt": self.coded_alt, "alleles": self.alleles})

    @cached_property
    def mac(self) -> Ints:
        return np.minimum(self.coded_alt, self.alleles - self.coded_alt)

    @cached_property
    def maf(self) -> Floats:
        return self.mac / np.maximum(self.alleles, 1)

    @cached_property
    def maf_class(self) -> Ints:
        """The position of each variant's class in `MAF_CLASSES`."""
        return classify_maf(self.mac, self.alleles)

    @cached_property
    def packed_size(self) -> Ints:
        """About how many bytes each variant takes in a block."""
        return np.minimum(4 * (self.mac + self.missing), self.n_samples // 4) + 32

    def sample_coords(self) -> dict[str, Any]:
        """Return the coordinates that label the `samples` of an xarray result."""
        return build_sample_coords(self.samples)

    def variant_coords(self) -> dict[str, Any]:
        """Return the coordinates that label the `variants` of an xarray result, without text."""
        return {
            "variant_index": ("variants", self.store_index),
            "variant_site": ("variants", self.site),
            "variant_contig": ("variants", self.contig),
            "variant_position": ("variants", self.position),
            "contig_id": ("contigs", np.array(self.contigs, object)),
        }

    def take_variants(self, rows: Ints | Bools, reason: str) -> "Selection":
        """Keep some variants, and count the others as dropped for `reason`."""
        index = self.index[rows]
        steps = add_dropped(self.filter_counts, "variants", reason, len(self) - len(index))
        return replace(self, index=index, filter_counts=steps)

    def require_nonempty(self) -> "Selection":
        """Raise `InsufficientDataError` unless a variant is left."""
        if len(self) == 0:
            raise build_empty_selection_error(self.filter_counts)
        return self

    def draw_subset(self, n_variants: int | None, seed: int) -> "Selection":
        """Keep a seeded draw of `n_variants`, or all if there are no more than that."""
        if n_variants is not None and n_variants < 1:
            raise InputError(f"n_variants must be 1 or more, got {n_variants}.")
        if n_variants is None or n_variants >= len(self):
            return self
        rows = create_generator(seed, "variants").choice(len(self), n_variants, replace=False)
        return self.take_variants(np.sort(rows), f"not in the random subset of {n_variants:,}")

    def split_into_slices(
        self, max_variants: int | None = None, min_variants: int = 0
    ) -> list[slice]:
        """Split the variants into runs of about one task each, along the store's partitions.

        `min_variants` is for tasks that take one part at a time. A dataset ignores it.
        """
        if self.store.has_unpacked_calls:
            min_variants = 0
        edges = np.unique(np.searchsorted(self.index, self.offsets))
        if len(edges) < 2:
            return []
        sizes = np.add.reduceat(self.packed_size, edges[:-1], dtype=np.int64)
        boundaries, total, n_parts = [0], 0, 0
        for first, part_size in zip(edges[:-1].tolist(), sizes.tolist(), strict=True):
            is_full = n_parts >= PARTITIONS_PER_TASK or (
                n_parts and total + part_size > BYTES_PER_TASK
            )
            if is_full and first - boundaries[-1] >= min_variants:
                boundaries.append(first)
                total = n_parts = 0
            total, n_parts = total + part_size, n_parts + 1
        slices = []
        for first, last in pairwise([*boundaries, len(self)]):
            slice_count = -(-(last - first) // (max_variants or len(self)))
            inner = np.linspace(first, last, slice_count + 1).round().astype(int).tolist()
            slices += [slice(*pair) for pair in pairwise(inner)]
        return slices

    def build_reader(self, rows: slice | Ints, *, calls: bool = True) -> Delayed:
        """Return the `ChunkReader` for one or more `rows`, to be an argument of a delayed task."""
        index = self.index[rows]
        return self._build_reader(index, self.ref_is_minor[rows], calls)

    def _build_reader(self, index: Ints, count_ref: Bools | None, calls: bool = True) -> Delayed:
        first, last = np.searchsorted(self.offsets, index[[0, -1]], side="right")
        edges = np.searchsorted(index, self.offsets[first - 1 : last + 1])
        parts, offsets = [], []
        for number, (start, stop) in enumerate(pairwise(edges), start=first - 1):
            if stop > start:
                parts.append(self.store.get_partition(number, calls=calls))
                offsets.append((index[start:stop] - self.offsets[number]).astype(np.int32))
        corrections_to_apply = list(self._build_corrections(index)) if calls else []
        return delayed(ChunkReader)(
            parts, offsets, self.sample_mask, count_ref, corrections_to_apply
        )

    def _build_corrections(self, index: Ints) -> Iterator[Delayed]:
        """Yield the corrections of the store's variants `index`, in the order that they apply."""
        for combine, merges in (
            (corrections.take_maximum, self.repeats),
            (corrections.add_calls, self.major_alts),
        ):
            start, stop = merges.target.searchsorted([index[0], index[-1] + 1])
            targets = merges.target[start:stop]
            pairs = start + np.flatnonzero(index[index.searchsorted(targets)] == targets)
            if len(pairs):
                source_index, source_rows = np.unique(merges.source[pairs], return_inverse=True)
                yield delayed(corrections.MergeCorrection)(
                    index.searchsorted(merges.target[pairs]),
                    combine,
                    self._build_reader(source_index, None),
                    source_rows,
                    merges.is_swapped[pairs],
                )
        is_y = self.karyotype.kinds == ContigKind.Y
        if is_y.any() and len(offsets := np.flatnonzero(is_y[self.table["contig"][index]])):
            yield delayed(corrections.MaskCorrection)(offsets, pack_bits(self.karyotype.lacks_y))

    def to_reader_array(self, slices: Sequence[slice] | None = None) -> "da.Array":
        """Return a (variants, samples) array with one `ChunkReader` per slice of variants."""
        from popstrat_dask.genotypes.arrays import stack_chunks

        slices = self.split_into_slices() if slices is None else slices
        lengths = [rows.stop - rows.start for rows in slices]
        return stack_chunks([self.build_reader(rows) for rows in slices], lengths, self.n_samples)

    def map_calls(self, function: Callable[..., Any], *args: Any) -> list[Delayed]:
        """Make the tasks ``function(block, *args)``, one for each slice of variants."""
        return [
            delayed(_apply_to_calls)(function, self.build_reader(rows), *args)
            for rows in self.split_into_slices()
        ]

    def read_calls(self, rows: slice | Ints = slice(None)) -> Block:
        """Read the calls of a few variants on the client."""
        return compute_collections([delayed(ChunkReader.read_calls)(self.build_reader(rows))])[0]

    def read_labels(self, rows: slice | Ints = slice(None)) -> pd.DataFrame:
        """Read `variant_id chrom pos ref alt` of a few variants on the client."""
        labels = compute_collections(
            [delayed(ChunkReader.read_labels)(self.build_reader(rows, calls=False))]
        )[0]
        return self.add_coordinates(labels, rows)

    def stream_labels(self, description: str | None = None) -> Iterator[tuple[slice, pd.DataFrame]]:
        """Yield each slice of variants with its labels, one at a time."""
        slices = self.split_into_slices()
        tasks = (
            delayed(ChunkReader.read_labels)(self.build_reader(rows, calls=False))
            for rows in slices
        )
        for rows, labels in zip(
            slices, stream_results(tasks, description, len(slices)), strict=True
        ):
            yield rows, self.add_coordinates(labels, rows)

    def add_coordinates(self, labels: pd.DataFrame, rows: slice | Ints) -> pd.DataFrame:
        """Add `chrom` and `pos` to what `ChunkReader.read_labels` read for `rows`."""
        labels.insert(1, "chrom", pd.Index(self.contigs).take(self.contig[rows]))
        labels.insert(2, "pos", self.position[rows])
        return labels


class SlabTotals:
    """The summary entries of the selections of consecutive slabs, as if they were one."""

    def __init__(self) -> None:
        self.entries: SummaryEntries = {}

    def add_selection(self, selection: Selection) -> None:
        """Add the counts of variants of `selection`. Its other entries hold for every slab."""
        previous = self.entries
        self.entries = {
            key: value for key, value in previous.items() if not isinstance(key, Metric)
        }
        for key, value in selection.summary_entries.items():
            is_dropped_count = isinstance(key, Dropped) and key.subject == "variants"
            if is_dropped_count or key is Metric.VARIANT_COUNT:
                value = int(value) + int(previous.get(key, 0))
            self.entries[key] = value


def build_empty_selection_error(entries: SummaryEntries) -> InsufficientDataError:
    """Return the error for a selection that the filters in `entries` have left empty."""
    exclusions = RunSummary.from_entries(entries).exclusions
    counts = "; ".join(f"{e.label}: {e.value}" for e in exclusions if e.subject == "variants")
    return InsufficientDataError(f"No variant is left to analyse ({counts}). Widen the selection.")


def classify_maf(mac: Ints, alleles: Ints) -> Ints:
    """Number the MAF classes as `MAF_CLASSES` does. Exactly 1% is low, and exactly 5% common."""
    return (20 * mac < alleles).astype(np.int8) + (100 * mac < alleles)


def _apply_to_calls(function: Callable[..., Any], reader: ChunkReader, *args: Any) -> Any:
    return function(reader.read_calls(), *args)
