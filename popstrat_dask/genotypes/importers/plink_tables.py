"""The text files of a PLINK fileset: .fam or .psam, and .bim or .pvar."""

import csv
import io
from collections import deque
from collections.abc import Iterator
from compression import zstd
from contextlib import contextmanager
from typing import TextIO

import numpy as np
import pandas as pd

from popstrat_dask.exceptions import InputError
from popstrat_dask.genotypes.importers import files, source, truncation
from popstrat_dask.genotypes.importers.samples import encode_sex
from popstrat_dask.genotypes.packing import Columns
from popstrat_dask.typing import Bools

CHUNK_ROWS = 2**16  # read at a time
# The columns of a file with no header line, by column count.
FAM_COLUMNS = {
    5: ["FID", "IID", "PAT", "MAT", "SEX"],
    6: ["FID", "IID", "PAT", "MAT", "SEX", "PHENO"],
}
BIM_COLUMNS = {
    5: ["CHROM", "ID", "POS", "ALT", "REF"],
    6: ["CHROM", "ID", "CM", "POS", "ALT", "REF"],
}
REQUIRED_SITE_COLUMNS = ["CHROM", "POS", "ID", "REF", "ALT"]
OPTIONAL_SITE_COLUMNS = ["QUAL", "FILTER", "INFO"]
HEADER_PREFIXES = ("#FID", "#IID", "#CHROM")  # any other leading '#' line is a comment
BASES = set("ACGTacgt")


def read_samples(path: str) -> pd.DataFrame:
    """Read a .fam or .psam. A column whose values are all missing is omitted."""
    tables = list(_read_table(path, FAM_COLUMNS, ["IID"], ["FID", "SID", "PAT", "MAT", "SEX"]))
    if not tables:
        raise InputError(f"{path} has no samples.")
    table = pd.concat(tables, ignore_index=True)
    samples = pd.DataFrame({"sample_id": table["IID"]})
    if "SID" in table and (table["SID"] != "0").any():
        samples["sample_id"] = _make_unique_ids(table)
        samples["sample_source_id"] = table["SID"].where(table["SID"] != "0", ".")
    if "FID" in table and (table["FID"] != "0").any():
        samples["sample_family_id"] = table["FID"]
    for column, name in {"PAT": "sample_paternal_id", "MAT": "sample_maternal_id"}.items():
        if column in table and (table[column] != "0").any():
            samples[name] = table[column].where(table[column] != "0", ".")
    if "SEX" in table and ((sex := encode_sex(table["SEX"])) != source.MISSING).any():
        samples["sample_sex"] = sex
    return samples


def _make_unique_ids(table: pd.DataFrame) -> pd.Series:
    """Return IID_SID for the samples of an individual that has several, and IID for the others."""
    is_repeated = table.filter(["FID", "IID"]).duplicated(keep=False)
    return table["IID"].mask(is_repeated & (table["SID"] != "0"), table["IID"] + "_" + table["SID"])


def read_sites(path: str, *, multiallelic: bool) -> Iterator[Columns]:
    """Read a .bim or .pvar in chunks. A .bim's first allele, A1, is ALT."""
    first_record = 0
    for table in _read_table(path, BIM_COLUMNS, REQUIRED_SITE_COLUMNS, OPTIONAL_SITE_COLUMNS):
        position = pd.to_numeric(table["POS"], errors="coerce").to_numpy(float)  # R writes 1e+05
        is_invalid = ~np.isfinite(position) | (position != np.floor(position))
        if is_invalid.any():
            raise InputError(
                f"{path} has the position {table['POS'].iloc[is_invalid.argmax()]!r} for variant "
                f"{first_record + is_invalid.argmax() + 1}. Expected an integer."
            )
        ref, alt = (table[name].to_numpy() for name in ("REF", "ALT"))
        # 0 is PLINK's missing allele. It keeps its index, since calls may still refer to it.
        ref, alt = np.where(ref == "0", ".", ref), np.where(alt == "0", ".", alt)
        if multiallelic:
            alt = np.array([text.replace(",", "\t") for text in alt], object)
        yield source.build_site_columns(
            table["CHROM"],
            position,
            table["ID"],
            ref,
            alt,
            first_record=first_record,
            filters=table["FILTER"].where(table["FILTER"] != ".", "")
            if "FILTER" in table
            else None,
            quality=pd.to_numeric(table["QUAL"], errors="coerce") if "QUAL" in table else None,
            is_provisional=_find_provisional_refs(table),
        )
        first_record += len(table)


def _find_provisional_refs(table: pd.DataFrame) -> Bools:
    """Flag the rows with INFO/PR, and every row of a .bim, which does not distinguish REF."""
    if "INFO" in table:
        return table["INFO"].astype("str").str.contains("(?:^|;)PR(?:;|$)").to_numpy(bool)
    return np.full(len(table), not table.attrs["has_header"])


def _read_table(
    path: str, default_columns: dict[int, list[str]], required: list[str], optional: list[str]
) -> Iterator[pd.DataFrame]:
    """Read whitespace-separated text, with the columns of its '#' line or of `default_columns`."""
    try:
        with _open_text(path) as file:
            buffers = truncation.align_to_lines(truncation.read_chunks(file.buffer), path)
            last_line = deque(buffers, maxlen=1)[0].decode(errors="replace")
        with _open_text(path) as file:
            skipped_count, first_fields = _skip_comments(file)
        if not first_fields:
            return
        if has_header := first_fields[0].startswith("#"):
            skipped_count += 1
            names = [first_fields[0][1:], *first_fields[1:]]
        else:
            names = default_columns.get(min(len(first_fields), max(default_columns)), [])
        if not set(required) <= set(names):
            raise InputError(
                f"{path} starts with {' '.join(first_fields)[:80]!r}. Expected the columns "
                f"{' '.join(default_columns[max(default_columns)])}, or a '#' line "
                f"that names {' '.join(required)}."
            )
        used_columns = {i: name for i, name in enumerate(names) if name in required + optional}
        with _open_text(path) as file:
            for table in pd.read_csv(
                file,
                sep=r"\s+",
                names=range(len(first_fields)),
                index_col=False,
                skiprows=skipped_count,
                # Without a header, a longer row would shift the columns. Pandas
                # rejects one only if it reads every column.
                usecols=list(used_columns) if has_header else None,
                dtype=object,
                na_filter=False,
                quoting=csv.QUOTE_NONE,
                chunksize=CHUNK_ROWS,
            ):
                is_short = table[max(used_columns)].to_numpy() == ""
                if is_short.any():
                    raise InputError(
                        f"{path} is truncated or malformed: "
                        f"row {table.index[is_short.argmax()] + 1} "
                        f"has fewer than {max(used_columns) + 1} columns."
                    )
                if len(table):
                    table.attrs["has_header"] = has_header
                    yield table.rename(columns=used_columns)
        if last_line.strip() and not last_line.startswith("#") and "\r" not in last_line:
            _validate_last_line(path, last_line, names, set(used_columns.values()), has_header)
    except (UnicodeError, pd.errors.ParserError, zstd.ZstdError, EOFError) as error:
        raise InputError(
            f"{path} is not UTF-8 text with the same columns on every line: {str(error).strip()}"
        ) from error


def _skip_comments(file: TextIO) -> tuple[int, list[str]]:
    """Return the zero-based index and the fields of the header line, or else of the first row."""
    for index, line in enumerate(file):
        fields = line.split()
        if fields and (not fields[0].startswith("#") or fields[0].upper() in HEADER_PREFIXES):
            return index, fields
    return 0, []


def _validate_last_line(
    path: str, line: str, columns: list[str], used_columns: set[str], has_header: bool
) -> None:
    """Raise if `line`, which lacks its newline, lacks columns or may end within a used value."""
    fields = line.split()
    if len(fields) < len(columns):
        raise InputError(
            f"{path} is truncated: its last line has {len(fields)} columns, expected "
            f"{len(columns)}. Copy or download it again."
        )
    if line[-1].isspace() or len(fields) > len(columns) or columns[-1] not in used_columns:
        return
    if columns[-1] == "SEX" or fields[-1] in (".", "PASS"):  # a prefix has the same meaning
        return
    # The alleles of an indel share their first base, so two distinct bases in a .bim are an SNV.
    if not has_header and len(set(fields[-2:]) & BASES) == 2:
        return
    raise truncation.make_last_line_error(path, fields[-1])


@contextmanager
def _open_text(path: str) -> Iterator[TextIO]:
    with files.open_binary(path, sequential=True) as file:
        stream = zstd.open(file) if path.endswith(".zst") else file
        yield io.TextIOWrapper(stream, encoding="utf-8-sig")
