"""VCF and BCF, plain or compressed, parsed by htslib."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import islice
from typing import Any

import dask
import numpy as np
import pandas as pd

from popstrat_dask.exceptions import InputError
from popstrat_dask.genotypes.importers import (
    bgzf,
    files,
    source,
    vcf_fields,
    vcf_index,
    vcf_records,
)
from popstrat_dask.genotypes.importers.source import CallFilter, RecordBatch, ScanPlan, Source
from popstrat_dask.genotypes.importers.vcf_fields import BCF_END
from popstrat_dask.storage.fingerprints import fingerprint_metadata
from popstrat_dask.typing import Bools, Ints

RECORDS_TO_FIND_GT = 100
HEAD_BYTES = 2**25  # downloaded of a remote file to read its header and first record
ALLELE_DIMENSIONS = {"R": "alleles", "A": "alt_alleles"}


class Vcf(Source):
    """A VCF or BCF file.

    Parameters
    ----------
    fields
        Additional fields to keep, as "INFO/AF" or "FORMAT/DP".
    """

    def __init__(
        self, path: str, call_filters: Sequence[CallFilter], fields: Sequence[str]
    ) -> None:
        self.name = path
        self.call_filters = call_filters
        self.min_task_bytes = dask.config.get("popstrat.import.min-task-bytes", 2**21)
        if bgzf.lacks_end_marker(path):
            raise InputError(
                f"{path} is truncated: it lacks the marker that ends a bgzip file. "
                "Copy or download it again."
            )
        with self._open_vcf(HEAD_BYTES) as (vcf, local_path):
            if not vcf.samples:
                raise InputError(f"{path} has no samples, only sites, so no genotypes.")
            vcf_fields.validate_call_filters(path, vcf, call_filters)
            self.fields = vcf_fields.resolve_fields(path, vcf, fields)
            self.has_numeric_ft = vcf_fields.is_numeric_format(vcf, "FT")
            self.filter_descriptions = {
                flag: line.get("Description", "").strip('"')
                for flag, line in vcf_fields.get_header_lines(vcf, "FILTER").items()
            }
            contigs = vcf_records.read_leading_contigs(local_path, path, RECORDS_TO_FIND_GT)
            self._require_hard_calls(vcf_records.read_records(vcf, local_path, path, contigs))
        self.field_dimensions = {
            field.array_name: ALLELE_DIMENSIONS[field.number]
            for field in self.fields
            if field.number in ALLELE_DIMENSIONS
        }

    def get_version(self) -> object:
        index_paths = vcf_index.find_indexes(self.name)
        return self.min_task_bytes, fingerprint_metadata(self.name, *index_paths)

    def read_samples(self) -> pd.DataFrame:
        with self._open_vcf(HEAD_BYTES) as (vcf, _):
            return pd.DataFrame({"sample_id": vcf.samples}, dtype=object)

    def plan_scan(self) -> ScanPlan:
        return vcf_index.plan_indexed_scan(self.name, self.min_task_bytes) or super().plan_scan()

    def read_batches(self, partition: vcf_index.Partition | None) -> Iterator[RecordBatch]:
        with self._open_vcf() as (vcf, path):
            sample_count = len(vcf.samples)
            if partition is None:
                contigs = vcf_records.validate_text(path, self.name, sample_count)
                records = vcf_records.read_records(vcf, path, self.name, contigs)
            else:
                vcf_records.validate_blocks(path, self.name, partition.text_offsets)
                records = vcf_records.read_records(vcf, path, self.name, set(), partition.regions)
            while batch := list(islice(records, source.get_batch_size(sample_count))):
                # htslib adds an undeclared field to the header when it parses a record with it.
                has_ft = vcf.contains("FT") and not self.has_numeric_ft
                yield self._parse_batch(batch, sample_count, has_ft)

    @contextmanager
    def _open_vcf(self, limit: int | None = None) -> Iterator[tuple[Any, str]]:
        """Yield the open file and its local path. `limit` bounds a download, in bytes."""
        with (
            files.ensure_local_file(self.name, limit) as path,
            closing(vcf_records.open_vcf(path, self.name)) as vcf,
        ):
            yield vcf, path

    def _require_hard_calls(self, records: Iterator[Any]) -> None:
        tags: set[str] = set()
        has_records = False
        for record in islice(records, RECORDS_TO_FIND_GT):
            has_records = True
            tags.update(record.FORMAT)
            if "GT" in tags:
                return
        if has_records:
            raise InputError(
                f"{self.name} has no hard calls: its records have no GT field, only "
                f"{', '.join(sorted(tags)) or 'sites'}. Turn dosages into calls first, as with "
                "`plink2 --vcf FILE dosage=DS --make-pgen`."
            )

    def _parse_batch(self, records: list[Any], sample_count: int, has_ft: bool) -> RecordBatch:
        sites = source.build_site_columns(
            [record.CHROM for record in records],
            [record.start + 1 for record in records],
            [record.ID or "." for record in records],
            [record.REF for record in records],
            ["\t".join(record.ALT) for record in records],
            filters=[";".join(record.FILTERS) for record in records],
            quality=[record.QUAL for record in records],
            length=[record.end - record.start for record in records],
            # cyvcf2 returns False for a present but undeclared flag, and None if it is absent.
            is_provisional=[isinstance(record.INFO.get("PR"), bool) for record in records],
        )
        allele_counts = source.validate_allele_counts(self.name, sites)

        # Requesting integers returns BCF's own codes, five times faster than `genotype.array()`.
        codes = [record.format("GT", int) for record in records]
        counts = Counter({"sites with no GT, kept as missing": sum(c is None for c in codes)})
        no_call = np.zeros((sample_count, 1), np.int32)
        stacked = source.stack_padded([no_call if c is None else c for c in codes], BCF_END)
        masked_count = _mask_out_of_range_alleles(stacked, allele_counts)
        counts["alleles set to missing: not among the site's"] = masked_count
        genotype, phased = _decode_genotypes(stacked)
        if has_ft:
            failed = vcf_fields.find_failed_calls(records, sample_count)
            counts["calls set to missing: failed FORMAT/FT"] = _mask_calls(genotype, failed)
        for call_filter in self.call_filters:
            is_filtered = vcf_fields.find_filtered_calls(records, sample_count, call_filter)
            counts[call_filter.account_label] = _mask_calls(genotype, is_filtered)
        arrays = {
            field.array_name: field.read_values(records, sample_count) for field in self.fields
        }
        return RecordBatch(
            sites, arrays | {source.GENOTYPE: genotype, source.PHASED: phased}, counts
        )


def _decode_genotypes(codes: Ints) -> tuple[Ints, Bools]:
    """Split (sites, samples, ploidy) BCF codes, ``(allele + 1) << 1 | phased with the last``."""
    genotype = (codes >> 1).astype(np.int8) - np.int8(1)
    genotype[codes == BCF_END] = source.FILL
    phased = np.ones(codes.shape[:2], bool)
    for k in range(1, codes.shape[2]):
        phased &= (codes[:, :, k] & 1).astype(bool)
    return genotype, phased


def _mask_out_of_range_alleles(codes: Ints, allele_counts: Ints) -> int:
    """Set allele indices of `allele_counts` or more to missing, and return their number."""
    count = 0
    for site in np.flatnonzero(codes.max(axis=(1, 2)) >> 1 > allele_counts):
        is_out_of_range = codes[site] >> 1 > allele_counts[site]
        codes[site][is_out_of_range] &= 1
        count += int(is_out_of_range.sum())
    return count


def _mask_calls(genotype: Ints, calls: Bools) -> int:
    """Set `calls` to missing, keeping their ploidy. Return the number that were not missing."""
    selected_calls = genotype[calls]
    genotype[calls] = np.minimum(selected_calls, source.MISSING)
    return int((selected_calls >= 0).any(axis=1).sum())
