"""Read a local VCF or BCF with htslib, and distinguish damaged input from I/O errors.

cyvcf2 raises the same exceptions for both. A failure is attributed to the input only if a second
read fails at the same record and the operating system can read the whole file.
"""

import errno
import gzip
import os
import re
from collections.abc import Iterator, Sequence, Set
from contextlib import closing, suppress
from itertools import chain, islice
from typing import Any

import cyvcf2

from popstrat_dask.exceptions import InputError
from popstrat_dask.genotypes.importers import bgzf, truncation, vcf_fields, vcf_index
from popstrat_dask.genotypes.importers.vcf_index import BCF_MAGIC, DECOMPRESSION_ERRORS, Region

GZIP_MAGIC = b"\x1f\x8b"
CHROM_PATTERN = re.compile(rb"[^#\s]\S*")
ALT_COLUMN, FORMAT_COLUMN = 4, 8  # zero-based; the samples follow FORMAT


def open_vcf(path: str, name: str) -> Any:
    """Open the file `path` and parse its header. `name` identifies it in messages."""
    # htslib would warn of every undeclared contig and tag. Its errors are raised regardless.
    cyvcf2.cyvcf2.set_htslib_log_level(0)
    with suppress(Exception):  # cyvcf2 raises the base class
        return cyvcf2.VCF(path)
    truncation.read_to_end(path)
    try:
        return cyvcf2.VCF(path)
    except Exception as error:
        cause = "has no header that htslib reads" if os.path.getsize(path) else "is empty"
        raise InputError(
            f"{name} {cause}. Expected VCF or BCF: a first line '##fileformat=VCF...' "
            "and a tab-separated '#CHROM' line with no sample name repeated. Other inputs "
            "are identified by their suffixes: .bed, .pgen and .trees."
        ) from error


def read_records(
    vcf: Any, path: str, name: str, contigs: Set[str], regions: Sequence[Region] | None = None
) -> Iterator[Any]:
    """Yield the records of `vcf`, which was opened from `path`, that start in `regions`.

    `contigs` names the records' contigs, unless a BCF header or an index already does.
    """
    last_record = None
    record_count = 0
    try:
        for last_record in _parse_records(vcf, contigs, regions):
            record_count += 1
            yield last_record
    except OSError:
        raise
    except Exception as error:
        truncation.read_to_end(path)
        location = "its first record"
        if last_record is not None:
            location = f"the record after {last_record.CHROM}:{last_record.POS}"
        elif regions:
            location = f"a record near {regions[0].query}"
        if not _is_failure_reproducible(path, name, contigs, regions, record_count):
            raise OSError(errno.EIO, f"Transient I/O error at {location}", name) from error
        raise InputError(
            f"{name} is truncated or malformed: htslib cannot read {location}. Look for a line "
            "that is cut short or not separated by tabs."
        ) from error


def _parse_records(vcf: Any, contigs: Set[str], regions: Sequence[Region] | None) -> Iterator[Any]:
    # cyvcf2 ignores a parse error in a record of an undeclared contig, and then segfaults.
    for contig in contigs - vcf_fields.get_header_lines(vcf, "CONTIG").keys():
        with suppress(Exception):  # a name that htslib accepts only in a record
            vcf.add_to_header(f"##contig=<ID={contig}>")
    for record in vcf if regions is None else vcf_index.query_records(vcf, regions):
        if record.CHROM:  # htslib makes a record of a blank line
            if not record.FORMAT and str(record).count("\t") <= FORMAT_COLUMN:
                raise ValueError("the line ends before its samples")
            yield record


def _is_failure_reproducible(
    path: str, name: str, contigs: Set[str], regions: Sequence[Region] | None, record_index: int
) -> bool:
    """Test whether a second read fails at the zero-based `record_index`, and no earlier."""
    record_count = 0
    with closing(open_vcf(path, name)) as vcf:
        try:
            for _ in islice(_parse_records(vcf, contigs, regions), record_index + 1):
                record_count += 1
        except Exception:  # cyvcf2 raises the base class
            return record_count == record_index
    return False


def validate_text(path: str, name: str, sample_count: int) -> set[str]:
    """Raise if a text VCF has NUL bytes or may end within a record. Return its contig names."""
    contigs: set[str] = set()
    buffer = bytearray()
    try:
        for buffer in truncation.align_to_lines(_read_text(path), name):
            contigs.update(_find_contigs(buffer))
    except DECOMPRESSION_ERRORS as error:
        raise _make_decompression_error(name, error) from error
    _validate_last_line(buffer.decode(errors="replace"), path, name, sample_count)
    return contigs


def read_leading_contigs(path: str, name: str, record_count: int) -> set[str]:
    """Return the contig names of at least the first `record_count` records of a text VCF."""
    contigs: list[str] = []
    with suppress(*DECOMPRESSION_ERRORS):  # `path` may be only the head of a remote file
        for buffer in truncation.align_to_lines(_read_text(path), name):
            contigs += _find_contigs(buffer)
            if len(contigs) >= record_count:
                break
    return set(contigs)


def _read_text(path: str) -> Iterator[bytes]:
    """Yield the decompressed text of a VCF in chunks, and nothing for a BCF."""
    with open(path, "rb") as file:
        is_gzip = file.peek().startswith(GZIP_MAGIC)
        chunks = truncation.read_chunks(gzip.GzipFile(fileobj=file) if is_gzip else file)
        # libdeflate reads any leading bgzip blocks, several times faster than `gzip` does.
        chunks = filter(None, chain(bgzf.decompress_blocks(file, os.path.getsize(path)), chunks))
        first_chunk = next(chunks, b"")
        if not first_chunk.startswith(BCF_MAGIC):
            yield first_chunk
            yield from chunks


def _find_contigs(buffer: bytearray) -> list[str]:
    """Return CHROM of each record in `buffer`."""
    contigs = []
    start = 0
    while start < len(buffer):  # `find` skips a long line faster than a regular expression does
        if match := CHROM_PATTERN.match(buffer, start):
            contigs.append(match[0].decode(errors="replace"))
        start = buffer.find(b"\n", start) + 1 or len(buffer)
    return contigs


def _validate_last_line(last_line: str, path: str, name: str, sample_count: int) -> None:
    if not last_line or last_line.startswith("#") or last_line.endswith("\r"):
        return
    fields = last_line.split("\t")
    if len(fields) < (column_count := FORMAT_COLUMN + 1 + sample_count):
        raise InputError(
            f"{name} is truncated: its last line has {len(fields):,} columns, expected "
            f"{column_count:,}. Copy or download it again."
        )
    with open(path, "rb") as file:
        is_bgzf = bgzf.is_bgzf(file.read(bgzf.HEADER_BYTES))
    if not _is_last_call_complete(fields, is_bgzf):
        raise truncation.make_last_line_error(name, fields[-1])


def validate_blocks(path: str, name: str, offsets: range) -> None:
    """Raise if a block of a bgzip VCF that starts within the byte `offsets` has NUL bytes."""
    try:
        if any(0 in block for block in bgzf.read_blocks(path, offsets)):
            raise truncation.make_nul_error(name, "in its decompressed text")
    except DECOMPRESSION_ERRORS as error:
        raise _make_decompression_error(name, error) from error


def _make_decompression_error(name: str, error: Exception) -> InputError:
    return InputError(f"{name} is truncated or malformed: {error}. Copy or download it again.")


def _is_last_call_complete(fields: list[str], is_bgzf: bool) -> bool:
    """Test that the last of a record's `fields` is not a prefix of another plausible call."""
    if fields[FORMAT_COLUMN] != "GT":
        # A depth of 3 may be a truncated 35, unless bgzip's end marker shows that the writer
        # closed the file. Some published files have no final newline.
        values = fields[-1].split(":")
        has_all_values = len(values) == fields[FORMAT_COLUMN].count(":") + 1
        return is_bgzf and has_all_values and not fields[-1].endswith((":", ","))
    calls = [re.split("[/|]", call) for call in fields[FORMAT_COLUMN + 1 :]]
    if len(calls[-1]) < max(2, *map(len, calls)):  # 0 may be a truncated 0/1
        return False
    allele, alt_count = calls[-1][-1], fields[ALT_COLUMN].count(",") + 1
    return allele in (".", "0") or (allele.isdecimal() and 10 * int(allele) > alt_count)
