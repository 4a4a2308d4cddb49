"""Tests on X adjust for sex, because the coding of X and its missing calls differ by sex."""

from typing import NamedTuple

import numpy as np

from popstrat_dask.genotypes.counting import count_in_samples
from popstrat_dask.genotypes.karyotype import MALE, UNKNOWN_SEX
from popstrat_dask.genotypes.selection import Selection
from popstrat_dask.io.covariates import find_independent_columns
from popstrat_dask.io.design import Design
from popstrat_dask.models.families import FAMILIES
from popstrat_dask.results.run_summary import SummaryEntries

ACCOUNT_KEY = "tests on X"


class ModelInputs(NamedTuple):
    """A design, and variants that are counted among its samples."""

    design: Design
    selection: Selection


def adjust_for_sex(
    design: Design, selection: Selection
) -> tuple[ModelInputs | None, SummaryEntries]:
    """Return the inputs for the variants of `selection` on X, or None if they are unchanged.

    Unknown sex is a level of its own. A level that has only cases or only controls carries no
    information, so its samples are excluded. The returned selection has the same variants.
    """
    if not selection.is_on_x.any():
        return None, {}
    sex = selection.sex
    y = np.asarray(design.y)
    if (sex == UNKNOWN_SEX).all():
        return None, {ACCOUNT_KEY: "adjusted for the covariates alone: the store records no sex"}
    has_cases = FAMILIES[design.trait_type].has_cases
    levels = [level for level in np.unique(sex) if not has_cases or np.ptp(y[sex == level])]
    is_used = np.isin(sex, levels)
    covariates = np.column_stack([design.covariates, sex == MALE, sex == UNKNOWN_SEX])[is_used]
    if len(covariates) <= covariates.shape[1] + 1:
        return None, {ACCOUNT_KEY: "not adjusted for sex: too few samples of a sex differ in trait"}
    summary: SummaryEntries = {ACCOUNT_KEY: "adjusted for sex"}
    names = [*design.names, "sex=male", "sex=unknown"]
    is_independent, _ = find_independent_columns(covariates, names)
    if not is_used.all():
        selection = count_in_samples(selection, is_used, selection.is_on_x)
        summary["samples left out on X: their sex has only cases or controls"] = int(sum(~is_used))
    elif not is_independent[-2:].any():
        return None, summary
    design = design._replace(
        rows=design.rows[is_used],
        y=y[is_used],
        is_case=None if design.is_case is None else design.is_case[is_used],
        covariates=np.ascontiguousarray(covariates[:, is_independent]),
        names=[name for name, is_kept in zip(names, is_independent, strict=True) if is_kept],
    )
    return ModelInputs(design, selection), summary
