"""A cohort: a store, and a selection of its samples and variants."""

import os
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from itertools import pairwise
from typing import TYPE_CHECKING, TypeAlias, Union, Unpack

import dask
import numpy as np
import pandas as pd
from dask.delayed import delayed

from popstrat_dask.exceptions import (
    InputError,
    InsufficientDataError,
    require_choice,
    require_fraction,
)
from popstrat_dask.execution.scheduler import stream_results
from popstrat_dask.genotypes.alleles import NO_MERGES
from popstrat_dask.genotypes.counting import count_variants
from popstrat_dask.genotypes.filters import (
    Filters,
    VariantRules,
    filter_by_counts,
    filter_sites,
    parse_contigs,
)
from popstrat_dask.genotypes.reader import ChunkReader
from popstrat_dask.genotypes.scope import Scope, encode_loci
from popstrat_dask.genotypes.selection import Selection
from popstrat_dask.genotypes.stores import DatasetStore, Store, ZarrStore
from popstrat_dask.io.contigs import ContigKind, classify_contigs, match_contigs
from popstrat_dask.io.samples import match_samples, read_sample_list
from popstrat_dask.results.run_summary import Account, Dropped, SummaryEntries, add_dropped
from popstrat_dask.typing import Bools, Floats, Ints, PathLike

if TYPE_CHECKING:
    import dask.array as da
    import xarray as xr

SLAB_VARIANTS = 2**21
MAX_UNPACKED_CALLS = 2**25  # in a chunk of `Cohort.genotypes`, which users may unpack

CohortLike: TypeAlias = Union["Cohort", PathLike, "xr.Dataset"]


@dataclass(frozen=True, eq=False, repr=False)
class Cohort:
    """Genotypes to analyse. Selecting makes a new cohort and never alters the store.

    Allele counts, MAF classes and the minor allele always follow the selected samples.
    """

    store: Store
    sample_rows: Ints
    filter_counts: SummaryEntries
    rules: VariantRules = field(default_factory=VariantRules)
    # These two also hold for the steps of an analysis that set `rules` aside.
    autosomes: frozenset[int] | None = None  # as the user listed them
    requested_contigs: frozenset[int] | None = None
    scope: Scope | None = None  # outside it nothing is read

    @cached_property
    def samples(self) -> pd.DataFrame:
        """The selected samples in store order: `iid`, and `fid` where there are families."""
        return self.store.samples.iloc[self.sample_rows].reset_index(drop=True)

    @property
    def n_samples(self) -> int:
        return len(self.sample_rows)

    @property
    def account(self) -> Account:
        """What the import did, and which samples have been dropped since."""
        return Account.from_entries(self.store.account | self.filter_counts)

    def summary(self) -> dict[str, int | float | str]:
        """Describe the cohort from what is already known, reading nothing."""
        rules, contigs = self.rules, self.store.contigs
        fields: dict[str, int | float | str] = {
            "source": self.store.name.removeprefix("The "),
            "samples": self.n_samples,
            "sites": self.store.bounds[-1],
            "contigs": len(contigs),
        }
        if rules.classes is not None:
            fields["MAF classes selected"] = ", ".join(sorted(rules.classes))
        if rules.contigs is not None:
            fields["chromosomes selected"] = ", ".join(contigs[c] for c in sorted(rules.contigs))
        if rules.lists:
            fields["variant lists to extract"] = len(rules.lists)
        return fields | {
            str(key): n for key, n in self.filter_counts.items() if isinstance(key, Dropped)
        }

    def __repr__(self) -> str:
        return "\n  ".join(["Cohort", *(f"{name}: {v}" for name, v in self.summary().items())])

    def _repr_html_(self) -> str:
        return pd.Series(self.summary(), name="Cohort", dtype=object).to_frame().to_html()

    @property
    def genotypes(self) -> "da.Array":
        """The ALT allele counts as a lazy (variants, samples) float32 array, NaN where missing.

        Its rows are those of `variants` on this cohort, and its columns those of `samples`.
        Finding the rows counts alleles, so keep the array instead of asking for it again.
        The chunks stay packed through slicing and matrix products.

        Examples
        --------
        >>> genotypes = cohort.select(maf_class="common").genotypes  # doctest: +SKIP
        >>> scores = (genotypes.T @ weights).compute()  # doctest: +SKIP
        """
        from popstrat_dask.genotypes.arrays import map_chunks

        selection = self.resolve_selection()
        # Each variant counts its own ALT allele here, also where that is the major one.
        table = selection.table | {"coded_alt": selection.table["alt"]}
        selection = replace(selection, table=table, major_alts=NO_MERGES)
        max_variants = max(1, MAX_UNPACKED_CALLS // self.n_samples)
        readers = selection.to_reader_array(selection.split_into_slices(max_variants))
        return map_chunks(ChunkReader.read_block, readers, name="read-genotypes")

    def to_xarray(self) -> "xr.Dataset":
        """Return the selected samples and sites as a lazy dataset, as sgkit takes it.

        With no variant filter it has every site. With any, it has the sites of the variants that
        `variants` lists, each with all its alleles.
        """
        dataset = self.store.to_xarray()
        if self.rules.lists or self.rules != VariantRules():
            dataset = dataset.isel(variants=np.unique(self.resolve_selection().site))
            dataset = dataset.drop_vars("region_index", errors="ignore")  # it describes the store
        if self.n_samples < len(self.store.samples):
            dataset = dataset.isel(samples=self.sample_rows)
        return dataset

    def select(self, **filters: Unpack[Filters]) -> "Cohort":
        """Narrow the cohort. Sets intersect with earlier ones, and thresholds replace them.

        Parameters
        ----------
        maf_class
            "common" (MAF of 5% or more), "low" (from 1%), "rare", "all", or a comma list.
        chrom
            A name, a list of names, or a range such as "1-22".
        autosomes
            The autosomes, in the form of `chrom`. Needed only where the names leave it open.
        keep
            The samples to keep: a file, a frame or a list of IDs.
        extract
            The variants to keep: a file or a list of IDs or ``chrom:pos:ref:alt``, or the
            result of `prune`.
        max_missing
            Drop variants that are missing in more than this fraction of samples. Default 0.05.
        max_sample_missing
            Drop samples that are missing at more than this fraction of the autosomal variants.
            Off by default. It is the only filter that reads genotypes immediately.
        min_mac
            Drop variants with fewer minor alleles.
        keep_failed
            Keep the sites that failed FILTER.
        """
        for name in filters:
            require_choice("keyword", name, Filters.__annotations__)
        cohort = replace(self, rules=self.rules.apply_filters(filters, self.store.contigs))
        if filters.get("chrom") is not None:
            cohort = replace(cohort, requested_contigs=cohort.rules.contigs)
        if (autosomes := filters.get("autosomes")) is not None:
            cohort = replace(cohort, autosomes=parse_contigs(autosomes, self.store.contigs))
        if (keep := filters.get("keep")) is not None:
            listed = read_sample_list(keep)
            # Against the whole store, so that an earlier selection is not taken for a mismatch.
            rows, account = match_samples(self.store.samples, listed, "the list to keep")
            cohort = replace(cohort, filter_counts=cohort.filter_counts | account)
            cohort = cohort.take_samples(rows[cohort.sample_rows] >= 0, "not in the list to keep")
        if (max_fraction := filters.get("max_sample_missing")) is not None:
            has_enough_calls = cohort._compute_sample_missingness() <= require_fraction(
                "max_sample_missing", max_fraction
            )
            cohort = cohort.take_samples(
                has_enough_calls, f"missing at over {100 * max_fraction:g}% of variants"
            )
        return cohort

    def take_samples(self, rows: Ints | Bools, reason: str | None = None) -> "Cohort":
        """Keep the ascending `rows` of `samples`. With a `reason`, count the others."""
        sample_rows = self.sample_rows[rows]
        if len(sample_rows) == 0:
            raise InsufficientDataError(
                f"No sample is left: all {self.n_samples:,} are {reason or 'dropped'}."
            )
        dropped_count = self.n_samples - len(sample_rows) if reason else 0
        steps = add_dropped(self.filter_counts, "samples", str(reason), dropped_count)
        return replace(self, sample_rows=sample_rows, filter_counts=steps)

    def take_variants(self, index: Ints) -> "Cohort":
        """Keep the variants with these values of `Selection.index`."""
        return replace(self, rules=replace(self.rules, lists=(*self.rules.lists, index)))

    def restrict_to_intervals(self, intervals: pd.DataFrame) -> Cohort:
        """Drop the variants outside `intervals`, which has `chrom`, `start` and `end`, unread.

        A list of variants is matched against the whole store, so it leaves the cohort as it is.
        """
        if self.rules.lists:
            return self
        contigs = self.store.contigs
        codes, names = pd.factorize(intervals["chrom"])
        kinds = classify_contigs(contigs, has_human_codes=True)
        is_on_x = np.isin(kinds, (ContigKind.X, ContigKind.PAR))
        is_matched = match_contigs(names, contigs)[:, None] == np.arange(len(contigs))
        # X and its pseudoautosomal contigs share their positions.
        is_matched[(match_contigs(names, ["X"]) == 0) | is_matched[:, is_on_x].any(axis=1)] |= (
            is_on_x
        )
        pairs = pd.DataFrame(np.argwhere(is_matched), columns=["code", "contig"])
        matched = intervals.assign(code=codes).merge(pairs, on="code")
        starts, ends = (
            encode_loci(matched["contig"].to_numpy(), matched[edge].to_numpy())
            for edge in ("start", "end")
        )
        return replace(self, scope=Scope(starts, ends, "in no region"))

    def split_into_slabs(self) -> list[Cohort]:
        """Cut the genome into consecutive cohorts, so that the client holds one at a time.

        Only a store of format version 2 records where its parts lie. Others are one slab.
        """
        store = self.store.validate_cache()
        bounds = store.get_locus_bounds()
        if bounds is None or self.rules.lists or self.scope is not None:
            return [self]
        slab_size = dask.config.get("popstrat.slab-variants", SLAB_VARIANTS)
        slab_numbers = np.cumsum([0, *(info.n_variants for info in store.infos[:-1])]) // slab_size
        starts = np.unique(bounds[np.flatnonzero(np.diff(slab_numbers)) + 1, 0])
        edges = np.concatenate([[0], starts, [bounds[-1, 1] + 1]])[:, None]
        slabs = [replace(self, scope=Scope(start, stop - 1)) for start, stop in pairwise(edges)]
        return slabs if len(slabs) > 1 else [self]

    def clear_maf_classes(self) -> "Cohort":
        """Clear the selection of MAF classes, and keep every other filter."""
        return replace(self, rules=replace(self.rules, classes=None))

    def resolve_selection(
        self, default_class: str = "all", *, autosomes_only: bool = False
    ) -> Selection:
        """Count alleles and apply the filters. Raises if no variant is left.

        `default_class` holds where no MAF class has been selected.
        """
        return self.apply_filters(
            self.count_all_variants(), default_class, autosomes_only
        ).require_nonempty()

    def apply_filters(
        self, variants: Selection, default_class: str = "all", autosomes_only: bool = False
    ) -> Selection:
        """Apply the filters to the result of `count_all_variants`."""
        sites = filter_sites(variants, self.rules, autosomes_only)
        return filter_by_counts(sites, self.rules, default_class)

    def count_all_variants(self) -> Selection:
        """Count alleles on the selected chromosomes, and drop no variant."""
        variants = count_variants(
            self.store.validate_cache(self.scope),
            self.sample_rows,
            scope=self.scope,
            contigs=self.rules.contigs,
            autosomes=self.autosomes,
            keep_failed=self.rules.keep_failed,
        )
        karyotype = variants.karyotype
        if self.requested_contigs is not None:
            karyotype = karyotype.disregard_ambiguity(self.requested_contigs)
        return replace(
            variants, filter_counts=self.filter_counts | variants.filter_counts, karyotype=karyotype
        )

    def _compute_sample_missingness(self) -> Floats:
        variants = self.count_all_variants()
        kinds = variants.karyotype.chromosome_kinds[variants.contig]
        autosomal = bool((kinds == ContigKind.AUTOSOME).any())  # females lack Y by nature
        sites = filter_sites(variants, self.rules, autosomal).require_nonempty()
        tasks = [
            delayed(ChunkReader.count_missing_calls)(sites.build_reader(span))
            for span in sites.split_into_slices()
        ]
        counts = stream_results(tasks, "Counting missing calls")
        return reduce(np.add, counts) / len(sites)


def open_cohort(source: CohortLike) -> Cohort:
    """Open genotypes for analysis.

    Parameters
    ----------
    source
        The path or fsspec URL of a VCF Zarr store, or a dataset from sgkit. A store from
        `import_genotypes` is the fastest to analyse; others are packed as they are read.
    """
    if isinstance(source, Cohort):
        return source
    if isinstance(source, str | os.PathLike):
        store: Store = ZarrStore(source)
    elif hasattr(source, "data_vars"):
        store = DatasetStore(source)
    else:
        raise InputError(f"A cohort is a store's path or a dataset, not {type(source).__name__}.")
    n_samples = len(store.samples)
    return Cohort(store, np.arange(n_samples), {"samples in the store": n_samples})
