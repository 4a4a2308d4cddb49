"""Lists of variants, such as PLINK's ``.prune.in`` and ``.snplist``."""

import os
import re
from collections.abc import Collection, Iterable
from itertools import islice
from typing import TypeAlias

import pandas as pd

from popstrat_dask.exceptions import InputError, quote_values
from popstrat_dask.io.delimited import SNIFF_ROW_COUNT, parse_table
from popstrat_dask.io.tables import (
    TableLike,
    as_text,
    find_column_name,
    has_header,
    is_workbook,
    read_table,
)
from popstrat_dask.io.text import get_format_suffix, iter_data_lines, read_text
from popstrat_dask.io.variant_keys import is_variant_name

VariantsLike: TypeAlias = TableLike | Iterable[str]

VARIANT_COLUMN_KEYS = (
    *("variantid", "sourceid", "id", "snp", "snpid", "rsid"),
    *("variant", "markerid", "marker"),
)
_SITE_COLUMN_KEYS = (("chrom", "chr", "chromosome"), ("pos", "position", "bp"), ("ref",), ("alt",))
_GWAS_SSF_COLUMN_KEYS = ("chromosome", "basepairlocation", "otherallele", "effectallele")
_MISSING_IDS = ("", ".", "NA", "#NA")


def read_variant_table(source: TableLike, header_keys: Collection[str]) -> pd.DataFrame:
    """Read a table whose cells may be lists: IDs such as ``rs1;rs2``, or consequences ``a,b``."""
    if not isinstance(source, str | os.PathLike) or is_workbook(source):
        return read_table(source, header_keys)
    text = read_text(source)
    name = os.fspath(source)
    if _has_lists_in_cells([line for _, line in islice(iter_data_lines(text), SNIFF_ROW_COUNT)]):
        return parse_table(text, name, header_keys, delimiters="\t ")
    return parse_table(text, name, header_keys)


def _has_lists_in_cells(lines: list[str]) -> bool:
    """Return whether the commas and semicolons of `lines` are within cells, not between them."""
    first_cells = [line.split()[0] for line in lines]
    if any(";" in cell and all(map(is_variant_name, cell.split(";"))) for cell in first_cells):
        return True
    return all(re.match(r"[^\s,]*[^\s,;]\s+[^\s,;]+\s+[^\s,;]", line) for line in lines)


def read_variant_list(source: VariantsLike) -> list[str]:
    """Read variant IDs, or ``chrom:pos:ref:alt`` names, each once and in the order given.

    Parameters
    ----------
    source
        The names themselves, a file with one on each line, a ``.bim``, or a table with a
        column such as ``variant_id``, ``source_id``, ``ID`` or ``SNP``.
    """
    if not isinstance(source, str | os.PathLike | pd.DataFrame):
        return list(dict.fromkeys(str(name).strip() for name in source))
    table = read_variant_table(
        source, (*VARIANT_COLUMN_KEYS, "pos", "position", "basepairlocation")
    )
    if has_header(table):
        names = _name_each_allele(table)
    elif (
        not isinstance(source, pd.DataFrame)
        and get_format_suffix(source) == ".bim"
        and table.shape[1] == 6
    ):
        names = get_variant_names(
            table.set_axis(["chrom", "id", "cm", "pos", "alt", "ref"], axis=1)
        )
    elif table.shape[1] == 1 or len(table) == 1:
        names = pd.Series(table.to_numpy().ravel())
    else:
        raise InputError(
            f"{table.attrs['source']} has {table.shape[1]} columns and no header. List one "
            "variant on each line, or name the column of variants variant_id."
        )
    return [name for name in dict.fromkeys(names.tolist()) if not name.startswith("#")]


def _name_each_allele(table: pd.DataFrame) -> pd.Series:
    """Name each row's variant, with one name per ALT allele for a site such as ``1:5:A:C,G``."""
    names = get_variant_names(table)
    alt = find_column_name(table, ("alt",))
    if alt is None or not table[alt].astype(str).str.contains(",", regex=False).any():
        return names
    alleles = table.assign(**{alt: table[alt].astype(str).str.split(",")})
    alleles = alleles.assign(row_name=names, is_named_by_site=names == _format_sites(table))
    alleles = alleles.explode(alt, ignore_index=True)
    return alleles["row_name"].mask(alleles["is_named_by_site"], _format_sites(alleles))


def get_variant_names(table: pd.DataFrame) -> pd.Series:
    """Name each row's variant by its ID or, where that is missing or repeated, by its site."""
    id_column = find_column_name(table, VARIANT_COLUMN_KEYS)
    sites = _format_sites(table)
    if id_column is None:
        if sites is None:
            raise InputError(
                f"Found no column of variants in {table.attrs['source']} among "
                f"{quote_values(table.columns)}. Add variant_id, or chrom, pos, ref and alt."
            )
        return sites
    ids = as_text(table[id_column])
    is_missing = ids.isin(_MISSING_IDS)
    if (source_id_column := find_column_name(table, ("sourceid",))) not in (None, id_column):
        source_ids = as_text(table[source_id_column])
        # Two structural variants can have equal coordinates. An ID list matches on both names.
        is_symbolic = ~ids.str.contains(r"_[ACGT]+_[ACGT]+$")
        ids = ids.mask(is_symbolic, ids + ";" + source_ids)
        return ids.mask(is_missing, source_ids if sites is None else sites)
    if sites is None:
        return ids
    return ids.mask(is_missing | ids.duplicated(keep=False), sites)


def _format_sites(table: pd.DataFrame) -> pd.Series | None:
    column_names = [find_column_name(table, keys) for keys in _SITE_COLUMN_KEYS]
    separator = ":"
    if None in column_names:
        # Underscores mark GWAS-SSF's chromosome codes, in which 25 is MT.
        column_names = [find_column_name(table, [key]) for key in _GWAS_SSF_COLUMN_KEYS]
        separator = "_"
    if None in column_names:
        return None
    chrom, pos, ref, alt = (table[name].astype(str) for name in column_names)
    return chrom + separator + pos + separator + ref + separator + alt
