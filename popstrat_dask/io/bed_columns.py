"""The optional columns of a BED file: the meaning of column 4, and the blocks of BED12."""

import numpy as np
import pandas as pd

from popstrat_dask.exceptions import InputError
from popstrat_dask.io.loci import MAX_EXON_GAP, PLACEHOLDER_NAMES, number_loci
from popstrat_dask.io.tables import as_text, find_column_name, has_header

_MAX_BED_SCORE = 1000


def is_score_or_strand(rows: pd.DataFrame) -> bool:
    """Return whether the column ``name`` contains strands or scores, not numeric gene IDs."""
    rows = rows[~rows["name"].isin(PLACEHOLDER_NAMES)]
    if rows["name"].isin(["+", "-"]).all():
        return True
    numbers = pd.to_numeric(rows["name"], errors="coerce")
    is_repeated = rows["name"].duplicated(keep=False)
    if numbers.isna().any() or not is_repeated.any():  # distinct names merge nothing
        return False
    if (numbers < 0).any() or (numbers % 1 != 0).any() or (numbers[is_repeated] == 0).any():
        return True
    if numbers.min() == numbers.max() <= _MAX_BED_SCORE:
        return True
    # The rows of a gene ID are consecutive along the genome, and those of a score are scattered.
    ordered = rows.sort_values(["chrom", "start"])
    locus = number_loci(ordered, ["name"], MAX_EXON_GAP)
    run_counts = ordered["name"][locus.diff() != 0].value_counts()
    return bool((run_counts[rows["name"][is_repeated].unique()] > 1).mean() > 0.5)


def find_block_columns(table: pd.DataFrame) -> tuple[pd.Series, pd.Series] | None:
    """Return BED12's blockSizes and blockStarts, or None if the table has other columns there."""
    if has_header(table):
        sizes = find_column_name(table, ("blocksizes",))
        offsets = find_column_name(table, ("blockstarts", "chromstarts"))
        return (table[sizes], table[offsets]) if sizes and offsets else None
    if table.shape[1] < 12:
        return None
    # A block count, a list of sizes, and a list of offsets that starts with 0.
    patterns = {9: r"[1-9]\d*", 10: r"\d+(,\d+)*,?", 11: r"0(,\d+)*,?"}
    matches = [as_text(table[index]).str.fullmatch(pattern) for index, pattern in patterns.items()]
    is_bed12 = np.all(matches, axis=0) & as_text(table[5]).isin(["+", "-", "."])
    return (table[10], table[11]) if is_bed12.mean() > 0.5 else None


def parse_blocks(
    rows: pd.DataFrame, sizes: pd.Series, offsets: pd.Series, source: str
) -> list[list[tuple[int, int]]]:
    """Convert each row's blockSizes and blockStarts to 1-based, closed intervals."""
    blocks_by_row = []
    columns = (rows["name"], rows["start"], rows["end"], as_text(sizes), as_text(offsets))
    for name, start, end, size_list, offset_list in zip(*columns, strict=True):
        try:
            numbers = (map(int, text.rstrip(",").split(",")) for text in (size_list, offset_list))
            pairs = list(zip(*numbers, strict=True))
        except ValueError:
            pairs = []
        blocks = [(start + offset, start + offset + size - 1) for size, offset in pairs]
        if not blocks or not all(start <= first <= last + 1 <= end + 1 for first, last in blocks):
            raise InputError(
                f"In {source}, blockSizes and blockStarts of {name!r} at {start - 1}-{end} must be "
                f"equally long lists of integers that describe blocks within it, got {size_list!r} "
                f"and {offset_list!r}. Correct them, or keep only the first six columns."
            )
        blocks_by_row.append(blocks)
    return blocks_by_row
