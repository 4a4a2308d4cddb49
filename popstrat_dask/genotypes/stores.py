"""The sources of genotypes: a VCF Zarr store, with or without a compute layout, or a dataset."""

import os
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from copy import copy
from itertools import accumulate
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from dask.base import tokenize
from dask.delayed import Delayed, delayed
from fsspec.implementations.local import LocalFileSystem

from popstrat_dask.exceptions import InputError, StoreError, quote_values, redact_credentials
from popstrat_dask.genotypes import cache_validation, chunks, layout
from popstrat_dask.genotypes.alleles import MAX_PADDING
from popstrat_dask.genotypes.block_file import BlockInfo
from popstrat_dask.genotypes.karyotype import FEMALE, MALE, UNKNOWN_SEX
from popstrat_dask.genotypes.location import GROUP_FILES, StoreLocation, ZarrSlice
from popstrat_dask.genotypes.partitions import PackedPartition, Partition, convert_to_text
from popstrat_dask.genotypes.scope import Scope
from popstrat_dask.io.contigs import mark_autosomes
from popstrat_dask.results.run_summary import SummaryEntries
from popstrat_dask.storage.filesystems import resolve_location
from popstrat_dask.typing import Bools, Ints, PathLike

if TYPE_CHECKING:
    import xarray as xr

REQUIRED_ARRAYS = (
    "call_genotype",
    "variant_contig",
    "variant_position",
    "variant_allele",
    "contig_id",
    "sample_id",
)
LISTING_SPEEDUP = 4  # a listing checks a chunk about this many times as fast as a request does
CALLS_PER_PART = 2**26  # for arrays that have no chunks of their own


class Store(ABC):
    """Genotypes, partitioned along the sites.

    Attributes
    ----------
    samples : DataFrame
        `iid`, and `fid` where the store has families.
    bounds : list of int
        Part b holds the sites from ``bounds[b]`` up to ``bounds[b + 1]``.
    holds_calls : bool
        Whether a part reaches its task with unpacked calls, so that a task may take only a few.
    """

    name: str
    infos: Sequence[BlockInfo] = ()  # of the compute layout, if it is used
    bounds: list[int]
    has_unpacked_calls = False

    def __init__(self, arrays: Collection[str]) -> None:
        if missing_arrays := [name for name in REQUIRED_ARRAYS if name not in arrays]:
            raise InputError(
                f"{self.name} lacks {quote_values(missing_arrays)}, which VCF Zarr requires for "
                "genotypes. Make a store with `popstrat import`, bio2zarr or sgkit."
            )
        self.arrays = arrays
        self.account: SummaryEntries = {}  # of the import
        self.notes: SummaryEntries = {}  # for the account of every analysis
        self.contigs = self._read_text("contig_id")
        self.autosomal = mark_autosomes(self.contigs)
        self.filter_id = self._read_text("filter_id") if "variant_filter" in arrays else []
        self.samples = pd.DataFrame({"iid": self._read_text("sample_id")})
        if "sample_family_id" in arrays:
            self.samples["fid"] = self._read_text("sample_family_id")

    @property
    def partition_count(self) -> int:
        return len(self.bounds) - 1

    def get_partition(self, number: int, *, calls: bool = True) -> Partition | Delayed:
        """Return a part for a task to read. Without `calls`, it need only have its labels."""
        rows = slice(self.bounds[number], self.bounds[number + 1])
        names = [
            name for name in cache_validation.PACKED_ARRAYS if calls or name != "call_genotype"
        ]
        return self._build_partition(
            {name: self._get_rows(name, rows) for name in names if name in self.arrays}
        )

    def find_partitions(self, scope: Scope | None) -> Ints:
        """Return the partitions that may hold a record of a variant in `scope`; at least one."""
        if scope is None or (bounds := self.get_locus_bounds()) is None:
            return np.arange(self.partition_count)
        is_needed = scope.mark_overlaps(bounds[:, 0] - MAX_PADDING, bounds[:, 1] + MAX_PADDING)
        return np.flatnonzero(is_needed) if is_needed.any() else np.array([0])

    def get_locus_bounds(self) -> Ints | None:
        """Return the (parts, 2) first and last locus of each partition, if they are known."""
        return None

    def is_diploid(self, number: int) -> bool:
        """Return whether part `number` is known, without reading, to have only diploid calls."""
        return False

    def read_sex(self) -> Ints:
        """Return the recorded sex of each sample: `MALE`, `FEMALE` or `UNKNOWN_SEX`."""
        sex = np.full(len(self.samples), UNKNOWN_SEX, np.int8)
        if "sample_sex" in self.arrays:
            text = np.strings.upper(
                np.asarray(self._get_rows("sample_sex", slice(None))).astype("T")
            )
            sex[np.isin(text, ("1", "1.0", "M", "MALE"))] = MALE
            sex[np.isin(text, ("2", "2.0", "F", "FEMALE"))] = FEMALE
            if not (sex == FEMALE).any() and np.isin(text, ("0", "0.0")).any():
                sex[:] = UNKNOWN_SEX  # coded 0 and 1, in an unknown order
        return sex

    def read_provisional_refs(self, sites: slice) -> Bools:
        """Mark the sites whose REF may not be the reference genome's allele, as in a .bim file."""
        if "variant_PR" in self.arrays:
            flags = np.asarray(self._get_rows("variant_PR", sites))
            if flags.dtype == bool:  # else it is another INFO field of that name
                return flags
        # Without PLINK's flag, a site that has neither QUAL nor FILTER may be from a .bim file.
        is_provisional = np.ones(sites.stop - sites.start, bool)
        if "variant_filter" in self.arrays:
            flags = np.asarray(self._get_rows("variant_filter", sites), bool)
            is_provisional &= ~flags.any(axis=1)
        if "variant_quality" in self.arrays:
            is_provisional &= np.isnan(np.asarray(self._get_rows("variant_quality", sites)))
        return is_provisional

    def validate_cache(self, scope: Scope | None = None) -> Store:
        """Return the store as it is now, for one analysis of `scope` or of all variants."""
        return self

    @abstractmethod
    def compute_fingerprint(self) -> str:
        """Return a token that changes whenever the genotypes or their labels do."""

    @abstractmethod
    def to_xarray(self) -> "xr.Dataset":
        """Return the standard arrays, lazily, as sgkit takes them."""

    @abstractmethod
    def _get_rows(self, name: str, rows: slice) -> Any: ...

    def _build_partition(self, arrays: dict[str, Any]) -> Partition | Delayed:
        return Partition(arrays, self.autosomal, self.filter_id)

    def _read_text(self, name: str) -> list[str]:
        return convert_to_text(self._get_rows(name, slice(None))).tolist()


class DatasetStore(Store):
    """A dataset from sgkit. Nothing is kept from one analysis to the next, so edits count."""

    has_unpacked_calls = True

    def __init__(self, dataset: "xr.Dataset") -> None:
        self.name, self.dataset = "The dataset", dataset
        super().__init__([str(name) for name in dataset.variables])
        genotype = dataset["call_genotype"]
        if genotype.dims != ("variants", "samples", "ploidy") or genotype.dtype.kind != "i":
            raise InputError(
                f"call_genotype is {genotype.dtype} with dimensions {genotype.dims}; expected "
                "integers by variants, samples and ploidy. Open the store with "
                "sgkit.load_dataset, and select with .isel or .sel instead of .where."
            )
        if genotype.chunks:
            self.bounds = sorted({0, *accumulate(genotype.chunks[0])})
        else:
            step = max(1, CALLS_PER_PART // max(1, genotype.shape[1]))
            self.bounds = [*range(0, len(genotype), step), len(genotype)]

    def compute_fingerprint(self) -> str:
        return tokenize(self.dataset)

    def to_xarray(self) -> "xr.Dataset":
        return self.dataset

    def _get_rows(self, name: str, rows: slice) -> Any:
        return self.dataset[name].variable[rows]

    def _build_partition(self, arrays: dict[str, Any]) -> Delayed:
        arrays = {name: rows.data if rows.chunks else rows for name, rows in arrays.items()}
        return delayed(Partition)(arrays, self.autosomal, self.filter_id)


class ZarrStore(Store):
    """A VCF Zarr store, read through its compute layout if that matches its calls."""

    def __init__(self, path: PathLike) -> None:
        filesystem, root = resolve_location(path)
        # Workers may have another working directory.
        self.url = root if isinstance(filesystem, LocalFileSystem) else os.fspath(path).rstrip("/")
        self.name = f"The store {redact_credentials(self.url)}"
        if not filesystem.exists(root):
            raise InputError(f"There is no store at {path}. Make one with `popstrat import`.")
        is_archive = root.lower().endswith(".zip") and filesystem.isfile(root)
        self.location = StoreLocation.capture_version(self.url, is_archive)
        filesystem, prefix = self.location.get_filesystem()
        paths = filesystem.ls(prefix.rstrip("/"), detail=False)
        entries = {entry.rstrip("/").rpartition("/")[2] for entry in paths}
        if ".unfinished" in entries or "wip" in entries:
            raise InputError(f"{self.name} is from an import that did not finish. Run it again.")
        if entries.isdisjoint(GROUP_FILES):
            raise InputError(
                f"{path} is not a Zarr store. Convert genotype files with `popstrat import`."
            )
        self.manifest = layout.read_manifest(self.location)
        if self.manifest is None:
            # Some S3 servers still list a directory that has been emptied.
            if layout.GROUP in entries and filesystem.find(prefix + layout.GROUP):
                raise self.location.build_damage_error(layout.MANIFEST, "is missing")
        else:
            absent = (
                name
                for name in (*REQUIRED_ARRAYS, *cache_validation.PACKED_ARRAYS)
                if name not in entries
            )
            self._raise_damage(absent, "is missing")
        super().__init__(entries)
        self.verified: dict[str, str] | None = None  # the last listing that matched the layout
        self._set_partitions(packed=self.manifest is not None)

    def get_partition(self, number: int, *, calls: bool = True) -> Partition | Delayed:
        part = super().get_partition(number, calls=calls)
        assert isinstance(part, Partition)
        return (
            PackedPartition(part, self.location, number, self.infos[number]) if self.infos else part
        )

    def get_locus_bounds(self) -> Ints | None:
        if not self.infos or self.infos[0].first_locus is None:
            return None
        return np.array([(info.first_locus, info.last_locus) for info in self.infos])

    def is_diploid(self, number: int) -> bool:
        return bool(self.infos) and self.infos[number].is_diploid

    def validate_cache(self, scope: Scope | None = None) -> Store:
        """Return the store itself if its layout matches its calls, else a view without it."""
        location = self.location
        location.require_unchanged()
        if layout.read_manifest(location) != self.manifest:
            raise StoreError(f"{self.name} has been replaced since it was opened. Open it again.")
        partition_numbers = self.find_partitions(scope)
        if len(partition_numbers) * LISTING_SPEEDUP < self.partition_count:
            size = location.open_array("variant_position").chunks[0]
            sites = (range(self.bounds[n], self.bounds[n + 1], size) for n in partition_numbers)
            chunk_numbers = [site // size for part_sites in sites for site in part_sites]
            if cache_validation.are_chunks_recorded(location, chunk_numbers):
                return self
        files = cache_validation.list_chunk_versions(location)
        if files == self.verified:
            return self
        if self.manifest is None:
            self._raise_damage(chunks.find_lost_foreign_chunks(location, files), "is missing")
        elif not cache_validation.is_recorded(location, files):
            checksums = cache_validation.compute_checksums(location, files)
            if cache_validation.compute_digest(checksums) != self.manifest["digest"]:
                return self._open_edited(checksums, self.manifest["format_version"])
            cache_validation.record_chunk_versions(location, files)
        self.verified = files
        return self

    def compute_fingerprint(self) -> str:
        return tokenize(self.url, self.contigs, cache_validation.list_chunk_versions(self.location))

    def to_xarray(self) -> "xr.Dataset":
        import xarray as xr

        self.validate_cache()  # Zarr would read a lost chunk as zeros
        with self.location.translate_read_errors("its metadata"):
            store = self.location.open_zarr_store()
            return xr.open_zarr(store, concat_characters=False, mask_and_scale=False)

    def _open_edited(self, checksums: cache_validation.Checksums, format_version: int) -> Store:
        lost = chunks.find_lost_chunks(self.location, cache_validation.PACKED_ARRAYS, checksums)
        self._raise_damage(lost, "is missing")
        if format_version > 1:
            corrupt = chunks.find_corrupt_chunks(self.location, checksums)
            self._raise_damage(corrupt, "fails its checksum")
        edited = copy(self)
        edited._set_partitions(packed=False)
        edited.notes = {"store": "edited since its import, so read without its compute layout"}
        return edited

    def _raise_damage(self, names: Iterator[str], fault: str) -> None:
        if name := next(names, None):
            raise self.location.build_damage_error(name, fault)

    def _set_partitions(self, packed: bool) -> None:
        """Make partitions of the layout's blocks, or else of the chunks of `call_genotype`."""
        self.infos = []
        if packed and self.manifest:
            self.account = self.manifest["account"]
            self.infos = [BlockInfo(*info) for info in self.manifest["blocks"]]
            self.bounds = [0, *accumulate(info.n_sites for info in self.infos)]
            sample_count = self.infos[0].n_samples
        else:
            genotype = self.location.open_array("call_genotype")
            self.bounds = [*range(0, genotype.shape[0], genotype.chunks[0]), genotype.shape[0]]
            sample_count = genotype.shape[1]
        if sample_count != len(self.samples):
            raise self.location.build_damage_error(
                "sample_id", f"has {len(self.samples):,} samples, and the calls {sample_count:,}"
            )

    def _get_rows(self, name: str, rows: slice) -> ZarrSlice:
        # No writer omits the chunks of IDs, which are never empty.
        is_complete = self.manifest is not None or name in ("sample_id", "contig_id")
        return ZarrSlice(self.location, name, rows, is_complete)
