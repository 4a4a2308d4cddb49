"""The variants that drive a region's signal."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Unpack

import numpy as np
import pandas as pd

from popstrat_dask.association.membership import Windows
from popstrat_dask.association.region_model import (
    RegionModel,
    prepare_models,
    read_region_options,
    select_samples,
)
from popstrat_dask.association.region_rows import add_mac_controls, compute_burdens
from popstrat_dask.association.region_scan import MAX_VARIANTS, read_carriers
from popstrat_dask.association.statistics import TESTS, get_flat_weights, normalize_test_name
from popstrat_dask.exceptions import (
    InputError,
    InsufficientDataError,
    quote_values,
    require_choice,
)
from popstrat_dask.genotypes.cohort import CohortLike
from popstrat_dask.io.design import read_design
from popstrat_dask.io.model_spec import (
    document_model_keywords,
)
from popstrat_dask.io.regions import RegionsLike
from popstrat_dask.io.tables import TableLike
from popstrat_dask.io.variant_lists import VariantsLike
from popstrat_dask.io.variant_sets import MasksLike, WeightsLike
from popstrat_dask.kernels.tails import build_p_columns
from popstrat_dask.models.options import AnalysisOptions, split_options
from popstrat_dask.models.scores import scale_covariance
from popstrat_dask.models.tails import compute_normal_log_p
from popstrat_dask.results.run_summary import build_attrs

if TYPE_CHECKING:
    from popstrat_dask.io.kinship import KinshipLike

COLUMNS = (
    *("region", "variant_id", "chrom", "pos", "ref", "alt", "effect_allele", "maf", "n_carriers"),
    *("mac", "mac_cases", "mac_controls", "weight", "beta", "standard_error", "p_value"),
    *("neg_log_10_p_value", "share", "region_p_value", "region_p_value_without", "mask", "max_maf"),
)
MAX_LEAVE_ONE_OUT = 20  # variants whose region is tested again without them


@document_model_keywords
def region_variants(
    cohort: CohortLike,
    regions: RegionsLike | Windows,
    *,
    region: str | None = None,
    test: str = "skat",
    pheno: TableLike,
    trait: str,
    kinship: "KinshipLike | None" = None,
    annotations: TableLike | None = None,
    masks: MasksLike | None = None,
    max_maf: float | str | Sequence[float] | None = None,
    weights: WeightsLike | None = None,
    condition: VariantsLike | None = None,
    **options: Unpack[AnalysisOptions],
) -> pd.DataFrame:
    """List the variants of one region, those that drive its signal first.

    Parameters
    ----------
    cohort, regions, kinship, annotations, masks, max_maf, weights, condition
        As passed to `region_tests`.
    region
        The region's name. Not needed if `regions` is one region, such as ``"15:661000-662000"``.
    test
        The test to explain: any but erec and aspu, which have no analytic p-value.
    {model}
    **options
        Also the filters of `Cohort.select`.

    Returns
    -------
    DataFrame
        One row for each variant under each mask and cut-off: its counts, effect and p-value; its
        `share` of the region's weighted squared scores; and, for the first 20, the region's
        p-value without it. All p-values are analytic, with the saddlepoint correction.
    """
    name = require_choice("test", normalize_test_name(test), [n for n in TESTS if TESTS[n].tail])
    spec, filters = split_options(options, pheno=pheno, trait=trait)
    region_options = read_region_options(regions, annotations, masks, max_maf, weights, condition)
    selected_cohort, relatedness = select_samples(cohort, filters, kinship)
    design = read_design(selected_cohort.samples, spec)
    (model,) = prepare_models(selected_cohort, region_options, [design], relatedness)
    names = model.members.labels["region"]
    if region is None and names.nunique() > 1:
        raise InputError(
            f"region is required with {names.nunique():,} regions. "
            f"Pass one of {quote_values(names.unique())}."
        )
    region = require_choice("region", names[0] if region is None else region, names.unique())
    region_indices = [
        n for n in np.flatnonzero(names == region).tolist() if len(model.members[n].rows)
    ]
    if not region_indices:
        raise InsufficientDataError(f"The region {region!r} holds no selected variant.")
    result = pd.concat(
        [_tabulate_variants(model, number, name) for number in region_indices], ignore_index=True
    )
    result.insert(0, "trait", trait)
    settings = {"trait": trait, "region": region, "test": name} | region_options.settings()
    result.attrs = build_attrs("region_variants", model.account, settings)
    return result


def _tabulate_variants(model: RegionModel, number: int, name: str) -> pd.DataFrame:
    (group,) = (group for group in model.groups if number in group.region_indices)
    selection, null, member, test = group.selection, group.null, model.members[number], TESTS[name]
    assert test.tail is not None
    is_case, rows = null.is_case, member.rows
    (carriers,) = read_carriers(selection, [member], group.case_mac)
    variant_rows, z, u = [], np.empty(len(rows)), np.empty(len(rows))
    for j in range(len(rows)):  # one at a time, so that a region of any size can be listed
        single = carriers.select_column(j)
        scores = null.correct_scores(single, null.compute_scores(single))
        weight = (test.weights or get_flat_weights)(scores)[0]
        variant_rows.append(
            (weight, *compute_burdens(null, is_case, single, scores, np.ones(1))[0][1:])
        )
        z[j] = scores.compute_variant_z()[0] if scores.has_variance[0] else np.nan
        u[j] = weight * scores.u[0] if test.weights else scores.u[0] * scores.inverse_sd[0]
    labels = selection.read_labels(rows)
    counts = ["weight", "n_carriers", "mac", "mac_cases", "beta", "standard_error"]
    table = pd.concat([labels, pd.DataFrame(variant_rows, columns=counts)], axis=1).assign(
        effect_allele=np.where(selection.ref_is_minor[rows], labels["ref"], labels["alt"]),
        maf=selection.maf[rows],
        **build_p_columns(compute_normal_log_p(z)),
        share=u**2 / (u @ u or np.nan),
    )
    order = np.argsort(-(u**2), kind="stable")
    leave_one_out_log_p, region_log_p = np.full(len(rows), np.nan), np.nan
    if len(rows) <= MAX_VARIANTS:
        joint = null.compute_scores(carriers)
        region_log_p = float(test.tail(null.correct_scores(carriers, joint)))
        for j in order[:MAX_LEAVE_ONE_OUT]:
            others = np.arange(len(rows)) != j
            reduced_scores = replace(joint, u=joint.u * others, v=scale_covariance(joint.v, others))
            leave_one_out_log_p[j] = test.tail(null.correct_scores(carriers, reduced_scores))
    table = add_mac_controls(table, null.family.has_cases).assign(
        region_p_value=build_p_columns(np.array(region_log_p))["p_value"],
        region_p_value_without=build_p_columns(leave_one_out_log_p)["p_value"],
        **model.members.labels.iloc[number],
    )
    return table.iloc[order][list(COLUMNS)]
