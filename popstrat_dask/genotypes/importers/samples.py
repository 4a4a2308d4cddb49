"""The samples that all inputs must share, and their sex."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from popstrat_dask.exceptions import InputError, quote_values
from popstrat_dask.genotypes.importers.source import MISSING, Source
from popstrat_dask.io.samples import match_samples, read_sample_table
from popstrat_dask.io.tables import TableLike, find_column_name
from popstrat_dask.io.values import parse_labels
from popstrat_dask.typing import Ints

ID_COLUMNS = ["sample_family_id", "sample_id"]
MALE, FEMALE = 1, 2
SEX_CODES = {"1": MALE, "m": MALE, "male": MALE, "2": FEMALE, "f": FEMALE, "female": FEMALE}
UNKNOWN_SEX_LABELS = {"", "0", "-1", "-9", "u", "unknown"}


def read_shared_samples(sources: Sequence[Source]) -> tuple[pd.DataFrame, list[Ints | None]]:
    """Return the first source's samples, and their indices in each source (None if unpermuted)."""
    samples = _read_unique_samples(sources[0])
    orders: list[Ints | None] = [None]
    for other_source in sources[1:]:
        table = _read_unique_samples(other_source)
        key = [name for name in ID_COLUMNS if name in samples and name in table]
        expected, actual = _build_labels(samples, key), _build_labels(table, key)
        if expected.equals(actual):
            orders.append(None)
        elif expected.is_unique and len(expected) == len(actual) and expected.isin(actual).all():
            orders.append(np.asarray(actual.get_indexer(expected)))
        else:
            raise InputError(
                f"The files have different samples: {len(expected):,} in {sources[0].name} and "
                f"{len(actual):,} in {other_source.name}. Only in the first: "
                f"{quote_values(expected.difference(actual)) or 'none'}. Only in the second: "
                f"{quote_values(actual.difference(expected)) or 'none'}. Files must hold different "
                "variants of the same samples; join cohorts with `bcftools merge` first."
            )
    return samples, orders


def _build_labels(samples: pd.DataFrame, key: list[str]) -> pd.Index:
    return pd.Index([" ".join(parts) for parts in zip(*(samples[k] for k in key), strict=True)])


def _read_unique_samples(source: Source) -> pd.DataFrame:
    samples = source.read_samples()
    labels = _build_labels(samples, [name for name in ID_COLUMNS if name in samples])
    if not labels.is_unique:
        raise InputError(
            f"{source.name} has samples that share an ID: "
            f"{quote_values(labels[labels.duplicated()].unique())}. Make the IDs unique."
        )
    return samples


def encode_sex(labels: pd.Series) -> Ints:
    """Encode text `labels`, in any letter case, as 1 (male), 2 (female) or -1 (any other)."""
    return labels.str.lower().map(SEX_CODES).fillna(MISSING).to_numpy(np.int8)


def apply_sex_table(samples: pd.DataFrame, sex: TableLike) -> pd.DataFrame:
    """Return a copy of `samples` whose `sample_sex` is set from the sample table `sex`.

    A sample whose sex is absent from the table keeps the value of its genotype file, or -1.
    """
    table = read_sample_table(sex)
    codes = _parse_sex_column(table)
    ids = samples.rename(columns={"sample_id": "iid", "sample_family_id": "fid"})
    rows, _ = match_samples(ids, table, "the sex table")
    matched_codes = np.where(rows >= 0, codes[rows], MISSING)
    if (matched_codes == MISSING).all():
        raise InputError(
            f"{table.attrs['source']} has no known sex for any sample of the cohort. "
            "Expected 1, M or male, and 2, F or female."
        )
    merged = np.where(matched_codes == MISSING, samples.get("sample_sex", MISSING), matched_codes)
    return samples.assign(sample_sex=merged.astype(np.int8))


def _parse_sex_column(table: pd.DataFrame) -> Ints:
    """Encode the sex column of `table`, and raise if its coding is ambiguous or unrecognised."""
    name = table.attrs["source"]
    column = find_column_name(table, ["sex", "gender"])
    if table.attrs["headerless"] and table.shape[1] == 3:  # FID, IID, sex: PLINK's --update-sex
        column = table.columns[2]
    if column is None:
        raise InputError(
            f"{name} must have a column named sex or gender, got "
            f"{quote_values(table.columns, 10)}. Rename the column, or pass a .fam or .psam."
        )
    labels = pd.Series(parse_labels(table[column])).str.removesuffix(".0")
    codes = encode_sex(labels)
    if table.attrs["plink"]:  # the format defines every other value, 0 included, as unknown
        return codes
    invalid = labels[(codes == MISSING) & ~labels.str.lower().isin(UNKNOWN_SEX_LABELS)]
    if len(invalid):
        raise InputError(
            f"Column {column!r} of {name} must contain 1/2, M/F or male/female, got "
            f"{quote_values(invalid.unique())}. Correct these values, or write NA for unknown sex."
        )
    if set(labels) & {"0", "1", "2"} == {"0", "1"}:
        raise InputError(
            f"Column {column!r} of {name} is coded 0/1, which is ambiguous: either value may mean "
            "male. Recode it as M/F, or as 1 (male) and 2 (female), with NA for unknown sex."
        )
    return codes
