"""Regions defined by position: BED, GTF and GFF, tables, and ``chr:start-end``.

Each reader returns rows of ``name``, ``chrom``, ``start`` and ``end``, 1-based and closed. Rows
from BED12 also have ``blocks``, a list of (start, end) in the same coordinates.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple
from urllib.parse import unquote

import numpy as np
import pandas as pd

from popstrat_dask.exceptions import InputError, quote_values
from popstrat_dask.io.bed_columns import find_block_columns, is_score_or_strand, parse_blocks
from popstrat_dask.io.delimited import normalize_column_name
from popstrat_dask.io.loci import (
    MAX_EXON_GAP,
    MAX_TRANSCRIPT_GAP,
    PLACEHOLDER_NAMES,
    disambiguate_names,
    format_spans,
    merge_nearby,
)
from popstrat_dask.io.tables import as_text, find_column_name, has_header
from popstrat_dask.io.text import iter_data_lines
from popstrat_dask.io.values import parse_column
from popstrat_dask.typing import Floats

SPAN_FORMAT = "chr:start-end (1-based, closed)"
CHROM_COLUMN_KEYS = ("chrom", "chr", "chromosome", "contig", "seqnames", "chromosomename")
NAME_COLUMN_KEYS = ("name", "region", "regionname", "gene", "genename", "symbol", "set", "geneid")
END_COLUMN_KEYS = ("chromend", "end", "endposition", "endpos", "stop")

_START_COLUMN_KEYS = ("chromstart", "start", "startposition", "startpos", "begin")
_POSITION = r"\d{1,3}(?:,\d{3})+(?![\d:])|\d+"
_SPAN = rf"(?<![^\s,;\"])([^\s:,;/\"]+):({_POSITION})(?:-|–|\.\.)({_POSITION})(?![^\s,;\"])"
_MAX_POSITION = 2**53  # float64 represents every integer up to this exactly


class _Feature(NamedTuple):
    """A line of a GTF or GFF file."""

    id: str  # of its gene
    name: str
    chrom: str
    start: str
    end: str
    transcript_id: str
    feature_id: str
    parent_id: str


def is_span(text: str) -> bool:
    """Return whether `text` is ``chr:start-end``, or several of them joined by commas."""
    return bool(re.fullmatch(rf"\s*(?:{_SPAN}(?:[,;\s]+|$))+", text))


def split_spans(text: str) -> list[str]:
    """Return each ``chr:start-end`` in `text`."""
    return [match[0] for match in re.finditer(_SPAN, text)]


def parse_spans(spans: Sequence[object], names: Sequence[object]) -> pd.DataFrame:
    """Read ``chr:start-end`` strings, whose positions may have commas as thousands separators."""
    rows = []
    for span, name in zip(spans, names, strict=True):
        if not (match := re.fullmatch(_SPAN, str(span).strip())):
            raise InputError(f"Expected a region as chr:start-end, got {span!r}.")
        start, end = (float(position.replace(",", "")) for position in match.groups()[1:])
        rows.append((str(name), match[1], start, end))
    return _validate_intervals(
        pd.DataFrame(rows, columns=["name", "chrom", "start", "end"]), "the regions"
    )


def parse_named_span(line: str) -> tuple[str, str] | None:
    """Split a line into its ``chr:start-end`` and the name, if any, before or after it."""
    if not (match := re.search(_SPAN, line)):
        return None
    name = line.replace(match[0], " ").strip(' \t,;"')
    return None if re.search(rf"[\t,;]|{_SPAN}| \d+ ", name) else (match[0], name)


def read_span_file(text: str, source: str) -> pd.DataFrame:
    """Read lines of ``chr:start-end``, each with an optional name, below an optional header."""
    rows = []
    for index, (number, line) in enumerate(iter_data_lines(text)):
        if row := parse_named_span(line):
            rows.append(row)
        elif index or re.search(r"\d", line):
            raise InputError(
                f"Expected one chr:start-end, and at most a name, on line {number} of {source}: "
                f"{line[:80]!r}."
            )
    return parse_spans(*zip(*rows, strict=True))


def parse_interval_table(table: pd.DataFrame, is_bed: bool) -> tuple[pd.DataFrame, str]:
    """Read BED's columns or a table with a header. Return the rows and the format's description."""
    source = table.attrs["source"]
    coordinate_columns: list[str | int | None]
    name_column: str | int | None
    if has_header(table):
        coordinate_columns = [
            find_column_name(table, keys)
            for keys in (CHROM_COLUMN_KEYS, _START_COLUMN_KEYS, END_COLUMN_KEYS)
        ]
        if None in coordinate_columns:
            raise InputError(
                f"Expected the columns chrom, start and end, or region and variant_id, in "
                f"{source}, got {quote_values(table.columns, 8)}."
            )
        is_bed = is_bed or normalize_column_name(coordinate_columns[1]) == "chromstart"
        name_column = find_column_name(table, (*NAME_COLUMN_KEYS, "id", ""))
    elif is_bed and table.shape[1] >= 3:
        coordinate_columns, name_column = [0, 1, 2], 3 if table.shape[1] > 3 else None
    elif is_bed:
        raise InputError(
            f"{source} is not a BED file: expected the columns chrom, start and end, "
            f"got {table.shape[1]} columns."
        )
    else:
        raise InputError(
            f"Cannot determine the format of {source}, or whether its positions count from 0 or 1. "
            "If it is BED, use the suffix .bed. If its positions count from 1 and include "
            "both ends, add the header: chrom start end name. If it is regenie's set list, each "
            "line must have an integer position in column 3."
        )
    # A row that starts with # is a comment, unless that is a spreadsheet's error.
    first_column = as_text(table[coordinate_columns[0]])
    table = table[
        ~first_column.str.startswith("#") | first_column.str.fullmatch("#N/A|#[A-Z/0]+[!?]")
    ]
    chrom, start, end = (table[column] for column in coordinate_columns)
    rows = pd.DataFrame(
        {
            "name": "" if name_column is None else as_text(table[name_column]),
            "chrom": as_text(chrom),
            "start": _parse_positions(start, table) + (1 if is_bed else 0),
            "end": _parse_positions(end, table),
        }
    )
    format_name = "BED (0-based, half-open)" if is_bed else "intervals (1-based, closed)"
    rows = _validate_intervals(rows, source, is_bed)
    if name_column == 3 and is_score_or_strand(rows):
        rows["name"] = ""
    if is_bed and (block_columns := find_block_columns(table)):
        rows["blocks"] = parse_blocks(rows, *block_columns, source)
    return rows, format_name


def read_gff(text: str, source: str) -> pd.DataFrame:
    """Read the genes of a GTF or GFF file; where it lists none, each gene's span of features."""
    text = text.partition("\n##FASTA")[0]
    genes, other_features = [], []
    for number, line in iter_data_lines(text):
        fields = line.split("\t", 8)
        if len(fields) < 9:
            if line.startswith(("track", "browser")):
                continue
            raise InputError(
                f"Line {number} of {source} has {len(fields)} fields, but GTF and GFF have nine, "
                f"separated by tabs: {line[:80]!r}."
            )
        # Ensembl has other gene types, such as V_gene_segment, but always uses this ID prefix.
        if fields[2].lower().endswith("gene") or fields[8].startswith("ID=gene:"):
            genes.append(_parse_feature(fields, ("gene_id", "ID")))
        elif not genes:
            other_features.append(_parse_feature(fields, ("gene_id",)))
    table = pd.DataFrame(genes or other_features, columns=list(_Feature._fields))
    # The transcripts of a pseudogene may have a gene type too.
    gene_feature_ids = {gene.feature_id for gene in genes} - {""}
    table = table[~table["parent_id"].isin(gene_feature_ids)]
    if genes and (table["name"] == "").any():
        raise InputError(f"A gene in {source} has no attribute gene_id, ID, gene_name or Name.")
    table = table[table["name"] != ""]
    if table.empty:
        raise InputError(f"{source} has no feature of the type gene, and no gene_id.")
    table.attrs = {"source": source}
    table = table.assign(
        start=_parse_positions(table["start"], table), end=_parse_positions(table["end"], table)
    )
    table = _validate_intervals(table, source)
    table["id"] = table["id"].mask(table["id"] == "", table["start"].astype(str) if genes else "")
    transcripts = merge_nearby(table, ["id", "name", "transcript_id"], MAX_EXON_GAP)
    has_transcripts = bool(genes) or (table["transcript_id"] != "").all()
    max_gap = MAX_TRANSCRIPT_GAP if has_transcripts else MAX_EXON_GAP
    spans = merge_nearby(transcripts, ["id", "name"], max_gap)
    # Hundreds of genes are called Y_RNA: they are different regions.
    loci = spans.drop_duplicates(["id", "name", "chrom"])
    shared_names = loci["name"][loci["name"].duplicated()]
    needs_id = spans["name"].isin(shared_names) & (spans["id"] != spans["name"])
    spans["name"] = spans["name"].mask(needs_id, spans["name"] + "_" + spans["id"])
    spans["name"] = disambiguate_names(spans, max_gap)
    return spans.drop(columns="id")


def group_by_name(rows: pd.DataFrame) -> tuple[list[str], pd.DataFrame]:
    """Merge nearby rows that share a name, such as a gene's exons, into one region."""
    rows = rows.reset_index(drop=True)
    rows["name"] = rows["name"].mask(rows["name"].isin(PLACEHOLDER_NAMES), format_spans(rows))
    region, names = pd.factorize(disambiguate_names(rows, MAX_EXON_GAP))
    rows["region"] = region.astype(np.int64)
    if "blocks" in rows:
        rows = rows.explode("blocks")
        rows["start"], rows["end"] = np.array(rows["blocks"].tolist(), np.int64).T
    intervals = rows[["region", "chrom", "start", "end"]].copy()
    intervals.attrs = {}
    return list(names), intervals.sort_values("region", kind="stable", ignore_index=True)


def _parse_feature(fields: list[str], id_keys: tuple[str, ...]) -> _Feature:
    # GTF writes key "value"; and GFF3 key=value; with its own separators percent-encoded.
    # A spreadsheet doubles the quotes.
    text = fields[8].replace('""', '"') if fields[8].startswith('"') else fields[8]
    pairs = re.findall(r'(\w+)(?: +"([^"]*)"|[= ]([^;"]*))', text)
    attributes = {key: quoted or unquote(bare.strip()) for key, quoted, bare in pairs}
    gene_id = next((attributes[key] for key in id_keys if key in attributes), "")
    names = (attributes.get(key) for key in ("gene_name", "Name", "gene"))
    return _Feature(
        id=gene_id,
        name=next(filter(None, names), gene_id),
        chrom=fields[0].strip(),
        start=fields[3].strip(),
        end=fields[4].strip(),
        transcript_id=attributes.get("transcript_id", ""),
        feature_id=attributes.get("ID", ""),
        parent_id=attributes.get("Parent", ""),
    )


def _parse_positions(cells: pd.Series, table: pd.DataFrame) -> Floats:
    if cells.dtype.kind not in "iuf":
        # A position is an integer, so a character between three-digit groups separates thousands.
        cells = cells.astype(str)
        has_separators = cells.str.fullmatch("[0-9]{1,3}([,.' \xa0\u202f][0-9]{3})+")
        cells = cells.mask(has_separators, cells.str.replace("[^0-9]", "", regex=True))
        if (is_rounded := cells.str.fullmatch(r"[0-9][.,][0-9]+E\+[0-9]+")).any():
            raise InputError(
                f"A spreadsheet has rounded the position {cells[is_rounded].iloc[0]!r} in "
                f"{table.attrs['source']}. Write positions in full."
            )
    return parse_column(cells, table).require_numbers("Positions must be integers.")


def _validate_intervals(rows: pd.DataFrame, source: str, is_bed: bool = False) -> pd.DataFrame:
    """Validate 1-based `rows`. Messages show the coordinates of the file's own format."""
    offset = 1 if is_bed else 0
    if rows.empty:
        raise InputError(f"There is no region in {source}.")
    start, end = rows["start"], rows["end"]
    violations = {
        "lacks its chromosome, start or end": (rows["chrom"] == "") | start.isna() | end.isna(),
        "has a position that is not an integer": (start % 1 != 0) | (end % 1 != 0),
        f"starts before {1 - offset}, the first position in this format": start < 1,
        "ends before it starts": end < start - offset,
        f"ends past {_MAX_POSITION}": end > _MAX_POSITION,
    }
    for description, is_invalid in violations.items():
        if is_invalid.any():
            row = rows[is_invalid].iloc[0]
            span = f"{row['chrom']}:{row['start'] - offset:.12g}-{row['end']:.12g}"
            region = f"{row['name']} {span}".strip()
            raise InputError(f"In {source}, the region {region} {description}.")
    return rows.astype({"name": str, "chrom": str, "start": np.int64, "end": np.int64})
