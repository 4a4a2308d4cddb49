"""PLINK 2's .pgen, .pvar and .psam, decoded by pgenlib. Only hard calls are read."""

import os
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

import numpy as np
import pandas as pd
import pgenlib

from popstrat_dask.exceptions import InputError
from popstrat_dask.genotypes.importers import plink_tables, source, truncation
from popstrat_dask.genotypes.importers.bed import MAGIC, get_row_bytes
from popstrat_dask.genotypes.importers.source import CallReader, RecordBatch, Source
from popstrat_dask.genotypes.packing import Columns
from popstrat_dask.storage.filesystems import is_url
from popstrat_dask.storage.fingerprints import fingerprint_metadata
from popstrat_dask.typing import Bools, Ints

HEADER_BYTES = 12
BLOCK_VARIANTS = 2**16  # per block of the header's index
VARIABLE_WIDTH_MODE = 0x10  # lower storage modes have fixed-width records and no index
ALL_PROVISIONAL, PER_VARIANT_PROVISIONAL = 2, 3  # bits 6-7 of the header's last byte


class Pgen(Source):
    """A PLINK 2 fileset."""

    def __init__(self, pgen: str, pvar: str, psam: str) -> None:
        if is_url(pgen):
            raise InputError(f"pgenlib reads only paths, so copy {pgen} to a disk of the workers.")
        self.name, self.pvar, self.psam = pgen, pvar, psam
        self.sample_count = len(self.read_samples())
        # pgenlib opens a multi-allelic file only with its allele offsets, so parse the header.
        with open(pgen, "rb") as file:
            header = file.read(7)
        if header[:2] != MAGIC[:2]:
            raise InputError(f"{pgen} does not start as a PLINK 2 .pgen file does.")
        self.variant_count = int.from_bytes(header[3:], "little")
        if header[:3] == MAGIC:  # a renamed .bed
            row_bytes = get_row_bytes(self.sample_count)
            self.variant_count = (os.path.getsize(pgen) - len(MAGIC)) // row_bytes

    def get_version(self) -> object:
        return fingerprint_metadata(self.name, self.pvar, self.psam)

    def read_samples(self) -> pd.DataFrame:
        return plink_tables.read_samples(self.psam)

    def get_call_reader(self) -> CallReader:
        return self._read_calls

    def read_batches(self, partition: None) -> Iterator[RecordBatch]:
        row_count = 0
        last_site = None
        is_provisional = _read_provisional_flags(self.name, self.variant_count)
        for sites in plink_tables.read_sites(self.pvar, multiallelic=True):
            source.validate_allele_counts(self.pvar, sites)
            row_count += len(sites["position"])
            last_site = source.take_rows(sites, [-1])
            if row_count <= self.variant_count:
                sites["is_provisional"] |= is_provisional[sites["record"]]
                yield RecordBatch(sites, {}, Counter())
        if last_site is None or row_count != self.variant_count:
            raise InputError(
                f"{self.pvar} does not fit {self.name}: it lists {row_count:,} variants, and the "
                f".pgen has {self.variant_count:,}. It is truncated or belongs to another fileset."
            )
        list(self._read_calls(last_site))  # detect a truncated file before converting it

    def _read_calls(self, sites: Columns) -> Iterator[tuple[Ints, Columns]]:
        records = sites["record"].astype(np.uint32)
        # pgenlib requires every variant's allele count, but uses only those that it reads.
        offsets = np.full(self.variant_count + 1, 2, np.uintp)
        offsets[0] = 0
        offsets[records + 1] = source.count_alleles(sites)
        batch_size = source.get_batch_size(self.sample_count)
        with self._open_reader(np.cumsum(offsets, out=offsets)) as file:
            for start in range(0, len(records), batch_size):
                rows = np.arange(start, min(start + batch_size, len(records)))
                alleles = np.empty((len(rows), 2 * self.sample_count), np.int32)
                arrays = {}
                if file.hardcall_phase_present():
                    arrays[source.PHASED] = np.empty((len(rows), self.sample_count), bool)
                    file.read_alleles_and_phasepresent_list(
                        records[rows], alleles, arrays[source.PHASED]
                    )
                else:
                    file.read_alleles_list(records[rows], alleles)
                genotype = np.maximum(alleles.astype(np.int8), source.MISSING)  # from -9
                yield rows, arrays | {source.GENOTYPE: genotype.reshape(len(rows), -1, 2)}

    @contextmanager
    def _open_reader(self, allele_offsets: Ints) -> Iterator[Any]:
        try:
            file = pgenlib.PgenReader(
                os.fsencode(self.name), self.sample_count, allele_idx_offsets=allele_offsets
            )
            with closing(file):
                yield file
        except RuntimeError as error:
            truncation.read_to_end(self.name)
            raise InputError(
                f"{self.name} is truncated, damaged, or does not fit its .pvar and the "
                f"{self.sample_count:,} samples of {self.psam}. pgenlib reports: {error}"
            ) from error


def _read_provisional_flags(path: str, variant_count: int) -> Bools:
    """Read the provisional-REF flags from a .pgen header. pgenlib does not expose them."""
    with open(path, "rb") as file:
        header = file.read(HEADER_BYTES)
        if header.startswith(MAGIC):  # a renamed .bed
            return np.ones(variant_count, bool)
        control = header[-1]
        if control >> 6 != PER_VARIANT_PROVISIONAL:
            return np.full(variant_count, control >> 6 == ALL_PROVISIONAL)
        block_starts = range(0, variant_count, BLOCK_VARIANTS)
        index_bits = 0  # per variant; in each block these precede the flags
        if header[2] >= VARIABLE_WIDTH_MODE:
            file.seek(8 * len(block_starts), os.SEEK_CUR)  # the blocks' uint64 offsets
            type_bits = 8 if control & 4 else 4
            length_bytes, allele_count_bytes = (control & 3) + 1, control >> 4 & 3
            index_bits = type_bits + 8 * (length_bytes + allele_count_bytes)
        packed_flags = bytearray()
        for start in block_starts:
            count = min(BLOCK_VARIANTS, variant_count - start)
            file.seek((count * index_bits + 7) // 8, os.SEEK_CUR)
            packed_flags += file.read((count + 7) // 8)
    bits = np.frombuffer(packed_flags, np.uint8)
    return np.unpackbits(bits, count=variant_count, bitorder="little").view(bool)
