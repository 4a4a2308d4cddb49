"""A table of covariates and PCs that regenie, SAIGE and PLINK 2 read without conversion."""

import re
from typing import Unpack

import numpy as np
import pandas as pd

from popstrat_dask.exceptions import InputError, quote_values, require_choice
from popstrat_dask.io.collisions import validate_output
from popstrat_dask.io.design import read_design
from popstrat_dask.io.model_spec import (
    ModelSpec,
    document_model_keywords,
)
from popstrat_dask.io.output import write_table
from popstrat_dask.io.pcs import read_pcs
from popstrat_dask.io.samples import get_id_columns, match_samples, read_sample_table
from popstrat_dask.results.run_summary import Account
from popstrat_dask.typing import PathLike


@document_model_keywords
def write_covariates(path: PathLike, **model: Unpack[ModelSpec]) -> Account:
    """Write covariates and PCs for regenie, SAIGE or PLINK 2.

    The columns are ``FID``, ``IID``, the covariates with text as indicators, and the PCs. The
    trait follows if one is named, since SAIGE reads everything from one table. The rows are the
    samples of `pcs`, else of `covar` or `pheno`, that lack no value.

    Parameters
    ----------
    path
        The tab-separated file to write.
    {model}

    Returns
    -------
    dict
        What was written and what was dropped.
    """
    for name in model:
        require_choice("keyword", name, ModelSpec.__annotations__)
    validate_output("path", path, model)
    pcs = model.get("pcs")
    tables = [] if pcs is None else [read_pcs(pcs, 0)]
    sources = (model.get("covar"), model.get("pheno"))
    tables += [read_sample_table(source) for source in sources if source is not None]
    if not tables:
        raise InputError("There is nothing to write: pass pcs, covar or pheno.")
    samples = tables[0][get_id_columns(tables[0])]
    design = read_design(samples, model)
    samples = samples.iloc[design.rows]
    # The FIDs must be those of the genotype files, which the PCs carry if there are any.
    fids = samples["fid"].to_numpy() if "fid" in samples else _find_family_ids(samples, tables[1:])
    ids = pd.DataFrame({"FID": fids, "IID": samples["iid"].to_numpy()}).replace({"FID": {"": "0"}})
    if (has_whitespace := (ids["FID"] + ids["IID"]).str.contains(r"\s")).any():
        raise InputError(
            "regenie and SAIGE cannot read IDs with spaces: "
            f"{quote_values(ids['IID'][has_whitespace])}."
        )
    values, names = design.covariates[:, 1:], design.names[1:]
    if design.y is not None:
        values, names = np.column_stack([values, design.y]), [*names, str(model["trait"])]
    table = pd.concat(
        [ids, pd.DataFrame(values, columns=list(map(_sanitise_column_name, names)))], axis=1
    )
    if not table.columns.is_unique:
        duplicate_names = table.columns[table.columns.duplicated()]
        raise InputError(
            f"More than one column would be named {quote_values(duplicate_names)}. Rename one."
        )
    write_table(table, path, verbatim=True)
    return Account.from_entries(design.account)


def _find_family_ids(samples: pd.DataFrame, tables: list[pd.DataFrame]) -> np.ndarray:
    """Return the FIDs of the first table that has them, else 0, as PLINK 2 does for a VCF."""
    for table in tables:
        if "fid" in table:
            rows, _ = match_samples(samples, table, table.attrs["source"])
            return np.where(rows < 0, "0", table["fid"].to_numpy()[rows])
    return np.full(len(samples), "0")


def _sanitise_column_name(name: str) -> str:
    """Return `name` in a form that is valid in an R formula or a comma-separated option."""
    sanitised = re.sub(r"[^A-Za-z0-9_.]+", "_", name)
    return sanitised if sanitised[0].isalpha() else f"X{sanitised}"
