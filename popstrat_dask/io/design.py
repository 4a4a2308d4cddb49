"""A model's samples, trait and covariates, joined on ID from users' tables."""

import os
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from popstrat_dask.exceptions import InputError, InsufficientDataError
from popstrat_dask.io.covariates import (
    Covariate,
    build_design_matrix,
    check_separation,
    find_independent_columns,
    read_covariate,
)
from popstrat_dask.io.missing_codes import (
    MissingCodes,
    ValueCounts,
    check_undeclared_codes,
    find_undeclared_codes,
)
from popstrat_dask.io.model_spec import ModelSpec
from popstrat_dask.io.pcs import PcsLike, read_pcs
from popstrat_dask.io.samples import get_id_columns, match_samples, read_sample_table
from popstrat_dask.io.tables import TableLike, get_column
from popstrat_dask.io.traits import read_trait
from popstrat_dask.io.values import describe_column, parse_labels
from popstrat_dask.results.run_summary import Dropped, Metric, SummaryEntries
from popstrat_dask.typing import Bools, Floats, Ints


class Design(NamedTuple):
    """The samples that have everything a model needs, with their values."""

    rows: Ints  # (n,) ascending indices into the cohort's samples
    y: Floats | None  # (n,) cases are 1 and controls 0
    trait_type: str  # of the model: "binary" or "quantitative"
    covariates: Floats  # (n, q) of full rank: the intercept first, PCs last
    names: list[str]  # of those q columns
    n_pcs: int
    account: SummaryEntries
    is_case: Bools | None = None  # (n,) for a binary trait, even one fitted by a linear model


class _SampleJoin:
    """An inner join of a cohort's samples with tables, which counts the dropped samples."""

    def __init__(self, samples: pd.DataFrame) -> None:
        self.samples = samples
        self.is_kept = np.ones(len(samples), dtype=bool)
        self.account: SummaryEntries = {}

    def match_table(self, table: pd.DataFrame, table_name: str) -> Ints:
        rows, account = match_samples(self.samples, table, table_name)
        self.account |= account
        self.drop_samples(rows < 0, f"not in {table_name}")
        return rows

    def drop_samples(self, is_unusable: Bools, reason: str) -> None:
        if count := int(np.count_nonzero(self.is_kept & is_unusable)):
            self.account[Dropped("samples", reason)] = count
            self.is_kept &= ~is_unusable

    def finish_rows(self) -> Ints:
        if not self.is_kept.any():
            raise InsufficientDataError(f"No sample is left to analyse ({self.format_summary()}).")
        self.account[Metric.SAMPLE_COUNT] = int(self.is_kept.sum())
        return np.flatnonzero(self.is_kept)

    def format_summary(self) -> str:
        return "; ".join(f"{key}: {value}" for key, value in self.account.items())


def read_design(samples: pd.DataFrame, spec: ModelSpec) -> Design:
    """Join a trait, covariates and PCs to a cohort's samples.

    A sample that lacks any of them is dropped and counted: nothing is imputed.

    Parameters
    ----------
    samples
        The cohort's samples: ``iid`` and optionally ``fid``.
    spec
        The model. Without a trait, ``y`` is None.

    Raises
    ------
    InputError
        If IDs do not match, a coding is ambiguous, the trait does not vary, or a covariate
        separates cases from controls.
    """
    pheno, trait = spec.get("pheno"), spec.get("trait")
    covar, covariates = spec.get("covar"), spec.get("covariates")
    join = _SampleJoin(samples)
    missing_codes = MissingCodes.parse(spec.get("missing_code"))
    undeclared_codes: dict[str, ValueCounts] = {}
    tables: dict[str, pd.DataFrame] = {}  # in the order in which covariates are looked up
    if covar is not None:
        tables["the covariate table"] = read_sample_table(covar, "COVAR")
    y = None
    is_binary = False
    matched_rows: dict[str, Ints] = {}
    if pheno is not None and (trait is not None or covariates):
        is_same_type = isinstance(pheno, str | os.PathLike) and isinstance(covar, type(pheno))
        table = (
            tables["the covariate table"]
            if is_same_type and pheno == covar
            else read_sample_table(pheno)
        )
        tables["the phenotype table"] = table
    if trait is not None:
        if pheno is None:
            raise InputError(f"The trait {trait!r} needs a table: pass pheno (--pheno FILE).")
        values, is_binary = read_trait(table, trait, spec.get("trait_type"), missing_codes)
        undeclared_codes[describe_column(trait, table)] = find_undeclared_codes(
            values, is_trait=True
        )
        matched_rows["the phenotype table"] = join.match_table(table, "the phenotype table")
        y = values[matched_rows["the phenotype table"]]
        join.drop_samples(np.isnan(y), "no trait")

    terms = []
    for table_name, name in _locate_covariates(tables, covariates, trait):
        if table_name not in matched_rows:
            matched_rows[table_name] = join.match_table(tables[table_name], table_name)
        term = read_covariate(tables[table_name], name, missing_codes)
        if term.levels is None:
            title = describe_column(term.name, tables[table_name])
            undeclared_codes[title] = find_undeclared_codes(term.values)
        terms.append(term._replace(values=term.values[matched_rows[table_name]]))
        join.drop_samples(np.isnan(terms[-1].values), f"no value for {term.name}")
    check_undeclared_codes(undeclared_codes, missing_codes)
    components = _join_pcs(join, spec.get("pcs"), spec.get("n_pcs"))

    rows = join.finish_rows()
    terms = [term._replace(values=term.values[rows]) for term in terms + components]
    if y is not None:
        y = y[rows]
        join.account |= _describe_trait(y, is_binary, str(trait))
    design, names = build_design_matrix(terms, len(rows))
    is_independent, dropped_entries = find_independent_columns(design, names)
    if y is not None and len(rows) <= is_independent.sum() + 1:
        raise InsufficientDataError(
            f"{len(rows)} samples are too few for {len(names) - 1} covariates and PCs "
            f"({join.format_summary()})."
        )
    if y is not None and is_binary:
        check_separation(terms, y)
    pc_count = int(is_independent[len(is_independent) - len(components) :].sum())
    names = [name for name, is_kept in zip(names, is_independent, strict=True) if is_kept]
    account = join.account | dropped_entries
    if covariate_names := names[1 : len(names) - pc_count]:
        account["covariates used"] = ", ".join(covariate_names)
    account["PCs used"] = pc_count
    design = np.ascontiguousarray(design if is_independent.all() else design[:, is_independent])
    is_case = y == 1 if y is not None and is_binary else None
    trait_type = "binary" if is_binary else "quantitative"
    return Design(rows, y, trait_type, design, names, pc_count, account, is_case)


def read_groups(
    samples: pd.DataFrame, table: TableLike, column: str
) -> tuple[Ints, np.ndarray, SummaryEntries]:
    """Join a column of labels, such as populations, to a cohort's samples.

    Returns
    -------
    rows : ndarray of int
        Ascending indices of the samples that have a label.
    labels : ndarray of str
        Their labels.
    account : dict
    """
    join, groups = _SampleJoin(samples), read_sample_table(table)
    cells = get_column(groups, column)
    table_rows = join.match_table(groups, "the group table")
    labels = parse_labels(cells)[table_rows]
    join.drop_samples(labels == "", f"no value for {cells.name}")
    rows = join.finish_rows()
    return rows, labels[rows], join.account


def _locate_covariates(
    tables: dict[str, pd.DataFrame], covariates: str | Sequence[str] | None, trait: str | None
) -> list[tuple[str, str]]:
    """Pair each covariate's name with the table that contains it."""
    if covariates is None:
        if (table := tables.get("the covariate table")) is None:
            return []
        excluded_names = {*get_id_columns(table), "pat", "mat", str(trait).lower()}
        return [
            ("the covariate table", name) for name in table if name.lower() not in excluded_names
        ]
    names = covariates.split(",") if isinstance(covariates, str) else covariates
    located = []
    for name in dict.fromkeys(filter(None, map(str.strip, names))):
        if not tables:
            raise InputError(f"The covariate {name!r} needs a table: pass covar (--covar FILE).")
        if trait is not None and name.lower() == trait.lower():
            raise InputError(f"{name!r} is the trait, so it cannot be a covariate too.")
        containing_tables = [
            table_name
            for table_name in tables
            if name.lower() in map(str.lower, tables[table_name])
        ]
        located.append(((containing_tables or list(tables))[0], name))
    return located


def _join_pcs(join: _SampleJoin, pcs: PcsLike | None, n_pcs: int | None) -> list[Covariate]:
    if pcs is None and n_pcs:
        raise InputError(f"n_pcs is {n_pcs}, but pcs is not set: pass pcs (--pcs FILE).")
    if pcs is None or n_pcs == 0:
        return []
    table = read_pcs(pcs, n_pcs)
    rows = join.match_table(table, "the PCs")
    names = table.columns[len(get_id_columns(table)) :]
    components = [Covariate(name, table[name].to_numpy()[rows]) for name in names]
    join.drop_samples(
        np.isnan(sum(component.values for component in components)), "a PC is missing"
    )
    return components


def _describe_trait(y: Floats, is_binary: bool, name: str) -> SummaryEntries:
    if np.ptp(y) == 0:
        raise InsufficientDataError(
            f"The trait {name!r} does not vary: all {len(y)} samples analysed have the same "
            + ("status." if is_binary else f"value, {y[0]:g}.")
        )
    if not is_binary:
        return {"trait type": "quantitative"}
    return {"trait type": "binary", "cases": int(y.sum()), "controls": int(len(y) - y.sum())}
