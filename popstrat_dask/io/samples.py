"""Tables and lists of samples, and the matching of their IDs to a cohort's."""

import os
from collections.abc import Iterable
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from popstrat_dask.exceptions import InputError, quote_values
from popstrat_dask.io.delimited import normalize_column_name
from popstrat_dask.io.tables import TableLike, as_arrow, as_text, has_header, read_table
from popstrat_dask.io.text import get_format_suffix
from popstrat_dask.io.unmatched import check_unmatched
from popstrat_dask.results.run_summary import SummaryEntries
from popstrat_dask.typing import Ints

SamplesLike: TypeAlias = TableLike | Iterable[str]

# Names of the sample ID column, in tiers of descending priority. Two of one tier are ambiguous.
_IID_COLUMN_KEYS = (
    ("iid",),
    ("sampleid", "sample", "samples", "samplename"),
    ("id", "indid", "individual", "individualid", "eid", "subject", "subjectid", "personid",
     "participant", "participantid", "patientid", "animalid", "mouseid"),
)  # fmt: skip
_FID_COLUMN_KEYS = ("fid", "famid", "familyid", "samplefamilyid")
ID_COLUMN_KEYS = frozenset(key for tier in _IID_COLUMN_KEYS for key in tier)
_FAM_COLUMNS = ["PAT", "MAT", "SEX"]

# Below this fraction of the smaller of cohort and table, they are probably of different studies.
_MIN_MATCH_FRACTION = 0.25

_COORDINATES = {"iid": "sample_id", "fid": "sample_family_id"}


def build_sample_coords(samples: pd.DataFrame) -> dict[str, Any]:
    """Return the coordinates that label the `samples` of an xarray result."""
    return {
        key: ("samples", samples[name].to_numpy(object))
        for name, key in _COORDINATES.items()
        if name in samples
    }


def build_sample_frame(result: Any) -> pd.DataFrame:
    """Return `iid`, and `fid` where there is one, for the samples of an xarray result."""
    present = {name: result[key] for name, key in _COORDINATES.items() if key in result}
    return pd.DataFrame({name: list(map(str, ids.values)) for name, ids in present.items()})


def read_sample_table(source: TableLike, default_prefix: str = "PHENO") -> pd.DataFrame:
    """Read a table with one row per sample, as `label_samples` returns it."""
    table = read_table(source, ID_COLUMN_KEYS)
    file_suffix = "" if isinstance(source, pd.DataFrame) else get_format_suffix(source)
    if file_suffix in (".fam", ".psam") and not has_header(table) and table.shape[1] >= 5:
        trait_names = [f"PHENO{i + 1}" for i in range(table.shape[1] - 5)]
        table.columns = pd.Index(["FID", "IID", *_FAM_COLUMNS, *trait_names])
    table.attrs["plink"] = file_suffix in (".fam", ".psam")
    return label_samples(table, default_prefix)


def label_samples(table: pd.DataFrame, default_prefix: str) -> pd.DataFrame:
    """Return `table` with the text columns ``iid`` and, if present, ``fid`` first.

    A table without a header is PLINK's: one column of IIDs, or FID, IID and further columns,
    which are named `default_prefix` and a number from 1.
    """
    attrs = table.attrs | {"headerless": not has_header(table)}
    if not has_header(table):
        other_names = [f"{default_prefix}{i + 1}" for i in range(table.shape[1] - 2)]
        table = table.set_axis(
            ["FID", "IID", *other_names] if table.shape[1] > 1 else ["IID"], axis=1
        )
    keys = [normalize_column_name(name) for name in table.columns]
    id_indices = {"iid": _find_iid_column(table, keys)}
    if fid_indices := [keys.index(key) for key in _FID_COLUMN_KEYS if key in keys]:
        id_indices["fid"] = fid_indices[0]
    ids = pd.DataFrame({name: as_text(table.iloc[:, i]) for name, i in id_indices.items()})
    other_indices = [
        i
        for i, key in enumerate(keys)
        if i not in id_indices.values() and key not in ("", *id_indices)
    ]
    labelled = pd.concat([ids, table.iloc[:, other_indices]], axis=1)
    labelled.attrs = attrs
    return labelled


def get_id_columns(table: pd.DataFrame) -> list[str]:
    """Return ``["iid"]`` or ``["iid", "fid"]``, whichever `table` has."""
    return [name for name in ("iid", "fid") if name in table.columns]


def read_sample_list(source: SamplesLike) -> pd.DataFrame:
    """Read a list of samples.

    Parameters
    ----------
    source
        The IDs themselves, any sample table, or a file of IIDs or of FIDs and IIDs.

    Returns
    -------
    DataFrame
        Text columns ``iid`` and, where given, ``fid``; each sample once.
    """
    if not isinstance(source, str | os.PathLike | pd.DataFrame):
        source = pd.DataFrame(
            {"iid": list(np.asarray(source) if hasattr(source, "dims") else source)}
        )
    table = read_sample_table(source)
    if table.empty:
        raise InputError("The list of samples is empty.")
    is_single_line = len(table) == 1 and table.attrs["headerless"] and not table.attrs["plink"]
    if is_single_line and table.shape[1] > (
        2 if table.attrs.get("delimiter") in ("\t", " ") else 1
    ):
        raise InputError(f"{table.attrs['source']} is a single line. Put one sample on each line.")
    return table[get_id_columns(table)].drop_duplicates(ignore_index=True)


def match_samples(
    samples: pd.DataFrame, table: pd.DataFrame, table_name: str
) -> tuple[Ints, SummaryEntries]:
    """Find each of a cohort's samples in a table.

    FID and IID together are the key where both sides have families. FIDs that are all ``0``,
    or all copies of the IID, are PLINK's placeholders for no family.

    Parameters
    ----------
    samples, table
        Frames with a text column ``iid``, and perhaps ``fid``.
    what
        The table's name in messages and in the run summary, such as ``"the phenotype table"``.

    Returns
    -------
    rows : ndarray of int
        For each of `samples` its row in `table`, or -1.
    summary_entries : dict
        How many of the table's rows matched, and how many did not.

    Raises
    ------
    InputError
        If a match is not unique, if few IDs match, or if IDs differ only in formatting, such as
        leading zeros.
    """
    use_families = _has_families(samples) and _has_families(table)
    cohort_keys, table_keys = _build_keys(samples, use_families), _build_keys(table, use_families)
    if cohort_keys.equals(table_keys) and len(pc.unique(cohort_keys)) == len(cohort_keys):
        return np.arange(len(cohort_keys)), {f"samples matched in {table_name}": len(cohort_keys)}
    rows = pc.index_in(cohort_keys, value_set=table_keys).fill_null(-1).to_numpy().astype(np.int64)
    is_in_cohort = pc.is_in(table_keys, value_set=cohort_keys).to_numpy(zero_copy_only=False)
    match_count = int((rows >= 0).sum())
    matched_row_count = np.count_nonzero(np.bincount(rows[rows >= 0]))
    if is_in_cohort.sum() > matched_row_count:
        duplicates = _format_duplicates(table_keys.filter(is_in_cohort))
        raise InputError(
            f"These IDs are on more than one row of {table_name}: {duplicates}. "
            "Keep one row for each sample. Samples that share an IID need an FID on both sides."
        )
    if match_count > matched_row_count:
        duplicates = _format_duplicates(cohort_keys.filter(rows >= 0))
        raise InputError(
            f"More than one sample of the cohort has the ID {duplicates}. "
            f"Add a column FID to {table_name} to distinguish them."
        )
    max_match_count = min(len(samples), len(table))
    if match_count < max_match_count or not match_count:
        is_low_overlap = match_count < max(1, _MIN_MATCH_FRACTION * max_match_count)
        unmatched = [samples[rows < 0], table[~is_in_cohort]]
        # Where families number their members 1, 2, 3, an IID alone identifies no sample.
        if use_families and not (samples["iid"].is_unique and table["iid"].is_unique):
            unmatched = [pd.DataFrame({"iid": ids["fid"] + " " + ids["iid"]}) for ids in unmatched]
        check_unmatched(unmatched[0], unmatched[1], table_name, match_count, is_low_overlap)
    summary_entries: SummaryEntries = {f"samples matched in {table_name}": match_count}
    if match_count < len(table):
        summary_entries[f"rows of {table_name} with no sample in the cohort"] = (
            len(table) - match_count
        )
    return rows, summary_entries


def _find_iid_column(table: pd.DataFrame, keys: list[str]) -> int:
    for tier in (*_IID_COLUMN_KEYS, ("",)):  # row names have the lowest priority
        indices = [i for i, key in enumerate(keys) if key in tier and (key or i == 0)]
        if any(not table.iloc[:, i].equals(table.iloc[:, indices[0]]) for i in indices[1:]):
            raise InputError(
                f"In {table.attrs['source']} any of {quote_values(table.columns[indices])} could "
                "contain the sample IDs. Rename exactly one of them to IID."
            )
        if indices:
            return indices[0]
    raise InputError(
        f"Found no column of sample IDs in {table.attrs['source']} among "
        f"{quote_values(table.columns)}. Name it IID."
    )


def _has_families(table: pd.DataFrame) -> bool:
    if "fid" not in table.columns:
        return False
    return not (table["fid"].isin(["0", ""]).all() or (table["fid"] == table["iid"]).all())


def _build_keys(table: pd.DataFrame, use_families: bool) -> pa.Array:
    keys = table["fid"] + "\t" + table["iid"] if use_families else table["iid"]
    return as_arrow(keys)


def _format_duplicates(keys: pa.Array) -> str:
    ids = keys.to_pandas().str.replace("\t", " ")
    return quote_values(ids[ids.duplicated()].unique(), 10)
