"""Diagnose unmatched sample IDs: lost leading zeros, case, punctuation, FIDs."""

import re
from collections.abc import Callable

import pandas as pd

from popstrat_dask.exceptions import InputError, quote_values


def _normalize_numeric_ids(ids: pd.Series) -> pd.Series:
    """Format IDs as a spreadsheet does: 007 as 7, and 1e5 as 100000."""
    ids = ids.str.replace(r"(^| )0+([0-9])", r"\1\2", regex=True).str.replace(
        r"\.0+$", "", regex=True
    )
    is_scientific = ids.str.fullmatch(r"[0-9.]*[0-9][eE]\+?[0-9]{1,2}")
    return ids.mask(
        is_scientific, pd.to_numeric(ids[is_scientific], errors="coerce").map("{:.0f}".format)
    )


# Each function maps an altered ID and its original to the same text.
_NORMALIZERS_BY_CAUSE: dict[str, Callable[[pd.Series], pd.Series]] = {
    "the IIDs agree but the FIDs do not. Correct the FID column, or remove it": lambda ids: ids,
    "IDs were read as numbers and lost their leading zeros or their spelling. Keep the ID column "
    "as text": _normalize_numeric_ids,
    "the IDs differ in upper and lower case": lambda ids: ids.str.lower(),
    "an ID such as NA was read as a missing value. Keep the ID column as text": (
        lambda ids: ids.replace(["NA", "N/A", "NaN", "nan", "NULL", "null", "None"], "")
    ),
    "the IDs differ in their hyphens, dots, spaces or underscores": (
        lambda ids: ids.str.replace(r"[-. _]", "_", regex=True)
    ),
}


def check_unmatched(
    cohort_ids: pd.DataFrame,
    table_ids: pd.DataFrame,
    table_name: str,
    match_count: int,
    is_low_overlap: bool,
) -> None:
    """Raise if the overlap is low, or if unmatched IDs differ only in their formatting."""
    cause = _diagnose_mismatch(cohort_ids, table_ids, is_low_overlap)
    if not cause and not is_low_overlap:
        return
    if cause:
        advice = f"Likely cause: {cause}."
    else:
        advice = (
            "Check that the column IID contains the cohort's IDs. If this overlap is expected, "
            "remove the other rows."
        )
    prefix = "Only " if match_count else ""
    raise InputError(
        f"{prefix}{match_count} of the cohort's {len(cohort_ids) + match_count} samples match the "
        f"{len(table_ids) + match_count} rows of {table_name}. Unmatched in the cohort: "
        f"{quote_values(cohort_ids['iid'], 3)}; in {table_name}: "
        f"{quote_values(table_ids['iid'], 3)}. {advice}"
    )


def _diagnose_mismatch(
    cohort_ids: pd.DataFrame, table_ids: pd.DataFrame, is_low_overlap: bool
) -> str | None:
    for cause, normalize in _NORMALIZERS_BY_CAUSE.items():
        cohort_keys, table_keys = normalize(cohort_ids["iid"]), normalize(table_ids["iid"])
        if (is_match := cohort_keys.isin(table_keys)).any():
            table_id = table_ids["iid"][table_keys == cohort_keys[is_match].iloc[0]].iloc[0]
            return f"{cause} (compare {cohort_ids['iid'][is_match].iloc[0]!r} with {table_id!r})"
    if not is_low_overlap:
        return None
    for joined, separate in ((cohort_ids, table_ids), (table_ids, cohort_ids)):
        if joined["iid"].str.replace(r"^.*?_", "", regex=True).isin(separate["iid"]).any() or (
            "fid" in separate and joined["iid"].isin(separate["fid"] + "_" + separate["iid"]).any()
        ):
            return "one side joins the family and the sample as FID_IID"
    if "fid" in table_ids and table_ids["fid"].isin(cohort_ids["iid"]).any():
        return "the cohort's IDs are in the column taken as FID. Add a header that names it IID"
    if any(re.fullmatch(r"\d[.,]\d+E\+\d+", name) for name in table_ids["iid"].head(100)):
        return "a spreadsheet rounded long IDs to numbers. Keep the ID column as text"
    return None
