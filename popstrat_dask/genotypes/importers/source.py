"""The interface of an input format. Adding a format is one subclass of `Source`."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import dask
import numpy as np
import pandas as pd
from numpy.typing import NDArray

from popstrat_dask.exceptions import InputError
from popstrat_dask.genotypes.packing import Columns
from popstrat_dask.typing import Ints

GENOTYPE = "call_genotype"  # (sites, samples, ploidy) int8
PHASED = "call_genotype_phased"  # (sites, samples) bool
MISSING, FILL = -1, -2  # VCF Zarr's codes for a missing value and for padding
FLOAT_MISSING, FLOAT_FILL = np.array([0x7F800001, 0x7F800002], np.uint32).view(np.float32)
MAX_ALLELES = 128  # allele indices are int8
MAX_BATCH_RECORDS = 4096

# Reads the calls of the given sites. Yields row indices into those sites, and the rows' arrays.
CallReader = Callable[[Columns], Iterator[tuple[Ints, Columns]]]


class CallFilter(NamedTuple):
    """Sets a call to missing if its FORMAT field `tag` is below `min_value`."""

    tag: str
    min_value: float

    @property
    def account_label(self) -> str:
        return f"calls set to missing: {self.tag} below {self.min_value:g}"


class RecordBatch(NamedTuple):
    """Consecutive records of a file.

    Attributes
    ----------
    sites
        From `build_site_columns`.
    arrays
        Their calls, by VCF Zarr name. Empty if the source has a `CallReader`.
    counts
        Entries of the account, by label.
    """

    sites: Columns
    arrays: Columns
    counts: Counter[str]


class ScanPlan(NamedTuple):
    """The arguments of parallel `Source.read_batches` calls, and their record count if known."""

    partitions: list[Any]
    record_count: int | None = None


class Source(ABC):
    """One input. It is serialised to workers, so it holds paths and no tables.

    Attributes
    ----------
    filter_descriptions
        The description of each FILTER flag.
    field_dimensions
        "alleles" or "alt_alleles", for each optional array that has one value per allele.
    """

    name: str
    filter_descriptions: Mapping[str, str] = {}
    field_dimensions: Mapping[str, str] = {}

    @abstractmethod
    def get_version(self) -> object:
        """Return a value that changes whenever the input or its partitioning does."""

    @abstractmethod
    def read_samples(self) -> pd.DataFrame:
        """Return the samples in file order, with columns named as VCF Zarr's `sample_` arrays."""

    @abstractmethod
    def read_batches(self, partition: Any) -> Iterator[RecordBatch]:
        """Read one `partition` of `plan_scan`, or all records if it is None."""

    def plan_scan(self) -> ScanPlan:
        """Split the input for parallel scans."""
        return ScanPlan([None])

    def get_call_reader(self) -> CallReader | None:
        """Return a random-access reader of the calls, if the format permits one."""
        return None


def build_site_columns(
    chrom: Any,
    position: Any,
    ids: Any,
    ref: Any,
    alt: Any,
    *,
    first_record: int = 0,
    filters: Any = None,
    quality: Any = None,
    length: Any = None,
    is_provisional: Any = False,
) -> Columns:
    """Build the fixed columns of records, from sequences of equal length.

    A tab joins the alleles in `alt`, and a semicolon the flags in `filters`; "" means none. Records
    are numbered from `first_record`: within the file for a `CallReader`, else within the batch.
    `is_provisional` flags a REF that may not be the reference allele: one value, or one per record.
    """
    site_count = len(position)
    text = {"chrom": chrom, "id": ids, "ref": ref, "alt": alt}
    text["filter"] = [""] * site_count if filters is None else filters
    quality = np.full(site_count, np.nan if quality is None else quality, np.float32)
    return {name: np.asarray(values, object) for name, values in text.items()} | {
        "position": np.asarray(position, np.int64),
        "quality": np.where(np.isnan(quality), FLOAT_MISSING, quality),
        "length": np.fromiter(map(len, ref) if length is None else length, np.int32, site_count),
        "is_provisional": np.full(site_count, is_provisional, bool),
        "record": np.arange(first_record, first_record + site_count),
    }


def count_alleles(sites: Columns) -> Ints:
    """Return the number of alleles at each site, REF included."""
    codes, alts = pd.factorize(sites["alt"])
    return np.array([alt.count("\t") + 2 if alt else 1 for alt in alts], np.int64)[codes]


def take_rows(columns: Columns, rows: Any) -> Columns:
    """Index each of `columns` by `rows`."""
    return {name: values[rows] for name, values in columns.items()}


def get_fill_value(dtype: np.dtype) -> Any:
    """Return the padding value for an array of `dtype`."""
    return {"i": FILL, "f": FLOAT_FILL, "b": False, "O": ""}[dtype.kind]


def get_missing_value(dtype: np.dtype) -> Any:
    """Return the missing-value sentinel for an array of `dtype`."""
    return {"i": MISSING, "f": FLOAT_MISSING, "b": False, "O": "."}[dtype.kind]


def stack_padded(rows: Sequence[NDArray], fill_value: Any) -> NDArray:
    """Stack `rows`, padding their last axes to the longest."""
    width = max(row.shape[-1] for row in rows)
    stacked = np.empty((len(rows), *rows[0].shape[:-1], width), rows[0].dtype)
    for destination, row in zip(stacked, rows, strict=True):
        destination[..., : row.shape[-1]] = row
        destination[..., row.shape[-1] :] = fill_value
    return stacked


def get_buffer_bytes() -> int:
    """Return the size of a scan's output buffer. The other buffer sizes are fractions of it."""
    return dask.config.get("popstrat.import.buffer-bytes", 2**25)


def get_batch_size(sample_count: int) -> int:
    """Return the number of records in a `RecordBatch`: by default, few enough to stay in cache."""
    call_count = get_buffer_bytes() // 128
    return min(max(1, call_count // sample_count), MAX_BATCH_RECORDS)


def validate_allele_counts(name: str, sites: Columns) -> Ints:
    """Return the allele count of each site of the input `name`. Raise if one is over the limit."""
    counts = count_alleles(sites)
    if counts.max() > MAX_ALLELES:
        index = counts.argmax()
        raise InputError(
            f"{name} has {counts[index]} alleles at {sites['chrom'][index]}:"
            f"{sites['position'][index]}, and the limit is {MAX_ALLELES}. "
            "Split such sites with `bcftools norm -m-`."
        )
    return counts
