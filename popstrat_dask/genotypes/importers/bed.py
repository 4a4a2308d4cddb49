"""PLINK 1's .bed, .bim and .fam."""

from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from popstrat_dask.exceptions import InputError
from popstrat_dask.genotypes.importers import files, plink_tables, source
from popstrat_dask.genotypes.importers.source import GENOTYPE, CallReader, RecordBatch, Source
from popstrat_dask.genotypes.packing import Columns
from popstrat_dask.storage.fingerprints import fingerprint_metadata
from popstrat_dask.typing import Ints

MAGIC = b"\x6c\x1b\x01"  # the last byte means variant-major order
READ_BYTES = 2**23  # in one request
VALIDATED_BYTES = 2**25  # of a .bed, read to compare its sample count with the .fam
MAX_CHANCE_HOMOZYGOTES = 64  # one sample can be A1/A1 at this many by chance

# A byte holds four two-bit codes, the first sample lowest, and expands to eight alleles.
CODES = np.arange(256)[:, None] >> np.arange(0, 8, 2) & 3
ALLELES = np.array([[1, 1], [-1, -1], [0, 1], [0, 0]], np.int8)
BYTE_TO_ALLELES = ALLELES[CODES].reshape(256, 8).view(np.uint64).ravel()


class Bed(Source):
    """A PLINK 1 fileset."""

    def __init__(self, bed: str, bim: str, fam: str) -> None:
        self.name, self.bim, self.fam = bed, bim, fam
        self.sample_count = len(self.read_samples())

    def get_version(self) -> object:
        return fingerprint_metadata(self.name, self.bim, self.fam)

    def read_samples(self) -> pd.DataFrame:
        return plink_tables.read_samples(self.fam)

    def get_call_reader(self) -> CallReader:
        return partial(_read_calls, self.name, self.sample_count)

    def read_batches(self, partition: None) -> Iterator[RecordBatch]:
        with files.open_binary(self.name) as file:
            magic = file.read(len(MAGIC))
        if magic != MAGIC:
            raise InputError(
                f"{self.name} does not start as a variant-major PLINK .bed file does. "
                "If it is an old sample-major one, rewrite it with `plink --make-bed`."
            )
        variant_count = 0
        for sites in plink_tables.read_sites(self.bim, multiallelic=False):
            variant_count += len(sites["position"])
            sites["is_provisional"][:] = True
            yield RecordBatch(sites, {}, Counter())
        self._validate_size(variant_count)
        self._validate_last_sample(variant_count)

    def _validate_size(self, variant_count: int) -> None:
        size = files.get_file_size(self.name)
        expected = len(MAGIC) + variant_count * get_row_bytes(self.sample_count)
        if size != expected:
            raise InputError(
                f"{self.name} has {size:,} bytes, but the {variant_count:,} variants of its .bim "
                f"and the {self.sample_count:,} samples of its .fam need {expected:,}. One of the "
                "three is truncated, was edited, or belongs to another fileset."
            )

    def _validate_last_sample(self, variant_count: int) -> None:
        """Detect a .fam that is off by up to three samples, which leaves the size unchanged.

        Unused codes in a row's last byte are constant, and as a rule zero, which reads as A1/A1.
        """
        width = get_row_bytes(self.sample_count)
        count = min(variant_count, max(VALIDATED_BYTES // width, 4 * MAX_CHANCE_HOMOZYGOTES))
        with files.open_binary(self.name) as file:
            rows = _read_rows(file, 0, count, width)
        codes = CODES[rows[:, -1]]
        last = (self.sample_count - 1) % 4
        unused = codes[:, last + 1 :]
        if (unused != unused[:1]).any():
            cause = "the .bed has genotypes for more"
        elif count > MAX_CHANCE_HOMOZYGOTES and codes[:, :last].any() and not codes[:, last].any():
            cause = "the .bed has only padding where the last one's genotypes should be"
        else:
            return
        raise InputError(
            f"{self.fam} does not fit {self.name}: it lists {self.sample_count:,} samples, and "
            f"{cause}. Restore the .fam; select samples with --keep, not by editing it."
        )


def get_row_bytes(sample_count: int) -> int:
    """Return the size in bytes of one variant in a .bed."""
    return (sample_count + 3) // 4


def _read_calls(path: str, sample_count: int, sites: Columns) -> Iterator[tuple[Ints, Columns]]:
    width = get_row_bytes(sample_count)
    batch_size = source.get_batch_size(sample_count)
    records = sites["record"]
    runs = np.split(np.arange(len(records)), np.flatnonzero(np.diff(records) != 1) + 1)
    request_size = max(1, READ_BYTES // width)
    requests = [run[i : i + request_size] for run in runs for i in range(0, len(run), request_size)]
    with files.open_binary(path) as file:
        for indices in requests:
            rows = _read_rows(file, int(records[indices[0]]), len(indices), width)
            for start in range(0, len(indices), batch_size):
                batch = slice(start, start + batch_size)
                alleles = BYTE_TO_ALLELES.take(rows[batch], mode="clip").view(np.int8)
                genotype = alleles.reshape(-1, 4 * width, 2)[:, :sample_count]
                yield indices[batch], {GENOTYPE: genotype}


def _read_rows(file: Any, first_row: int, count: int, width: int) -> Ints:
    file.seek(len(MAGIC) + first_row * width)
    return np.frombuffer(file.read(count * width), np.uint8).reshape(count, width)
