"""`calibrate`: select an adjustment for a cohort and return the arguments that apply it."""

import os
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from html import escape
from pathlib import Path
from typing import Any, Unpack

import numpy as np
import pandas as pd
import xarray as xr

from popstrat_dask.association.membership import Windows
from popstrat_dask.association.region_model import read_region_options, select_samples
from popstrat_dask.association.statistics import TESTS, parse_test_names
from popstrat_dask.calibration.candidates import compute_kinship, compute_pcs
from popstrat_dask.calibration.confounding import MAX_STRENGTH
from popstrat_dask.calibration.search import (
    CalibrationResult,
    CalibrationSettings,
    evaluate_candidates,
)
from popstrat_dask.exceptions import (
    InputError,
    InsufficientDataError,
    quote_values,
    redact_credentials,
)
from popstrat_dask.execution.scheduler import get_thread_count
from popstrat_dask.genotypes.cohort import Cohort, CohortLike
from popstrat_dask.genotypes.filters import split_list
from popstrat_dask.io.collisions import validate_no_collision
from popstrat_dask.io.design import read_design
from popstrat_dask.io.kinship import KinshipLike
from popstrat_dask.io.loadings import write_pca
from popstrat_dask.io.model_spec import (
    PcOptions,
    document_model_keywords,
)
from popstrat_dask.io.output import write_table
from popstrat_dask.io.pcs import PcsLike
from popstrat_dask.io.regions import RegionsLike
from popstrat_dask.io.suffixes import GCTA_SUFFIXES, PCA_SUFFIXES
from popstrat_dask.io.tables import TableLike
from popstrat_dask.models.design_fit import fit_design
from popstrat_dask.models.options import AnalysisOptions, split_options
from popstrat_dask.report.page import REPORT_FILE_NAME, list_figure_files
from popstrat_dask.results.run_summary import build_attrs
from popstrat_dask.storage.output_directory import OutputFileSet, resolve_output_directory
from popstrat_dask.structure.groups import select_labelled_samples, validate_group_count
from popstrat_dask.structure.kinship import write_gcta
from popstrat_dask.structure.memory_estimates import count_local_tasks
from popstrat_dask.typing import PathLike

PREFIX = "recommended"
OUTPUTS = OutputFileSet(
    "calibration.json",
    {"format_version": 1, "kind": "calibration"},
    "format_version",
    [
        *(REPORT_FILE_NAME, "candidates.tsv", "rates.tsv", "advice.txt"),
        *(PREFIX + suffix for suffix in (*PCA_SUFFIXES, *GCTA_SUFFIXES)),
        *list_figure_files("pcs_common", "pcs_rare", "type_i_error", "power"),
    ],
)
MIN_SAMPLES = 100
MAX_GROUPS = 1_000
MAX_REPLICATES = 100_000


@dataclass(frozen=True, eq=False, repr=False)
class Calibration:
    """The result of `calibrate`.

    Attributes
    ----------
    advice
        The recommendation as text.
    adjustment
        The keywords that apply it, as in ``region_tests(..., **adjustment)``; None if no candidate
        controls type I error.
    candidates
        Each candidate's worst type I error, its power, its verdict and the reason.
    rates
        Every simulated rate, with its 95% interval.
    command
        The equivalent command line, if files were written.
    """

    advice: str
    adjustment: dict[str, Any] | None
    candidates: pd.DataFrame
    rates: pd.DataFrame
    command: str | None = None

    @property
    def attrs(self) -> dict[Any, Any]:
        """The `account` and `settings`, as every result has them."""
        return self.rates.attrs

    def __repr__(self) -> str:
        return "\n\n".join(filter(None, [self.advice, self.command]))

    def _repr_html_(self) -> str:
        table = self.candidates.drop(columns=["source", "n_pcs", "mixed"])
        return f"<p>{escape(self.advice)}</p>{table.to_html(index=False, float_format='%.3f')}"


@document_model_keywords
def calibrate(
    cohort: CohortLike,
    *,
    pheno: TableLike,
    trait: str,
    group: str | None = None,
    regions: RegionsLike | Windows | None = None,
    kinship: KinshipLike | None = None,
    tests: str | Sequence[str] = "ssu,burden",
    strength: float | None = None,
    replicates: int = 1_000,
    alpha: float = 0.05,
    out: PathLike | None = None,
    seed: int = 0,
    **options: Unpack[AnalysisOptions],
) -> Calibration:
    """Recommend the simplest adjustment that controls type I error without a clear power loss.

    Null traits with the values of the real one are confounded by structure estimated from a
    held-out third of the genome. Each candidate is computed from the rest and tests regions on
    these traits. Every candidate adjusts for the covariates, and `pcs` are extra candidates.

    Parameters
    ----------
    {model}
    group
        A column of `pheno` with known groups, which then confound a scenario of their own.
    regions
        Up to ten regions to report individually, or more to sample from. By default, and in
        addition to up to ten regions, windows of 20 variants are drawn.
    kinship
        The matrix for the mixed model, in place of a computed one.
    strength
        The confounder's fraction of the trait's variance: by default 0.2, or the fraction of the
        observed trait's variance that structure explains, if that is larger.
    out
        A directory for the report, the tables, and the recommended PCs or kinship matrix. An
        earlier calibration there is replaced, and no other file is. No input may be among the
        files that are replaced.
    **options
        Also the filters of `Cohort.select`. The MAF class is that of the tested variants alone.
    """
    spec, filters = split_options(options, pheno=pheno, trait=trait)
    config = CalibrationSettings(parse_test_names(tests), alpha, replicates, strength, seed)
    _validate_settings(config)
    output_directory = None if out is None else resolve_output_directory(out)
    if output_directory is not None:
        inputs = {"cohort": cohort, "regions": regions, "kinship": kinship, **spec, **filters}
        validate_no_collision(
            "out", [str(output_directory / name) for name in OUTPUTS.names], inputs
        )
        OUTPUTS.validate_directory(output_directory)
    requested_regions = None if regions is None else read_region_options(regions).regions
    selected_cohort, relatedness = select_samples(cohort, filters, kinship)
    grouped_cohort, labels = selected_cohort, None
    if group is not None:
        grouped_cohort, labels = select_labelled_samples(selected_cohort, pheno, group)
    design = read_design(grouped_cohort.samples, spec)
    fit_design(design)
    analysed_cohort = grouped_cohort.take_samples(design.rows)
    labels = None if labels is None else labels[design.rows]
    _validate_samples(analysed_cohort, labels, group)
    if relatedness is not None:
        relatedness = relatedness.select_samples(
            np.searchsorted(selected_cohort.sample_rows, analysed_cohort.sample_rows)
        )
        relatedness.require_fit_memory(fit_count=count_local_tasks(get_thread_count()))

    evaluation = evaluate_candidates(
        analysed_cohort, design, labels, requested_regions, relatedness, config
    )
    evaluation.rates.attrs = build_attrs(
        "calibration",
        grouped_cohort.filter_counts | design.account | evaluation.summary_entries,
        evaluation.settings
        | {"trait": trait, "binary": design.is_case is not None, "group": group},
    )
    adjustment = _build_adjustment(
        evaluation, selected_cohort.clear_maf_classes(), spec.get("pcs"), kinship, seed
    )
    result = Calibration(evaluation.advice, adjustment, evaluation.candidates, evaluation.rates)
    if output_directory is None:
        return result
    keywords: dict[str, Any] = {**spec, "regions": regions, **filters}
    for name in PcOptions.__annotations__:  # the recommendation replaces them
        keywords.pop(name, None)
    return _write_outputs(
        result, evaluation, output_directory, cohort, keywords, (pheno, group) if group else ()
    )


def _validate_settings(config: CalibrationSettings) -> None:
    if unsupported_tests := [name for name in config.tests if TESTS[name].tail is None]:
        raise InputError(
            f"tests must all have an asymptotic p-value, got {quote_values(unsupported_tests)}."
        )
    if not 0.001 <= config.alpha <= 0.2:
        raise InputError(f"alpha must be in [0.001, 0.2], got {config.alpha}.")
    if not (min_replicates := round(10 / config.alpha)) <= config.replicates <= MAX_REPLICATES:
        raise InputError(
            f"replicates must be {min_replicates:,} to {MAX_REPLICATES:,} "
            f"for alpha={config.alpha:g}, got {config.replicates:,}."
        )
    if config.strength is not None and not 0 < config.strength <= MAX_STRENGTH:
        raise InputError(f"strength must be in (0, {MAX_STRENGTH}], got {config.strength}.")


def _validate_samples(cohort: Cohort, labels: np.ndarray | None, group: str | None) -> None:
    if cohort.n_samples < MIN_SAMPLES:
        raise InsufficientDataError(
            f"Calibration needs {MIN_SAMPLES} samples, got {cohort.n_samples} after filtering."
        )
    if labels is not None and group is not None:
        validate_group_count(labels, group, MAX_GROUPS)


def _build_adjustment(
    evaluation: CalibrationResult,
    cohort: Cohort,
    pcs: PcsLike | None,
    kinship: KinshipLike | None,
    seed: int,
) -> dict[str, Any] | None:
    """Recompute the recommended candidate from the whole genome, for all selected samples."""
    if evaluation.choice is None:
        return None
    source, n_pcs, mixed = evaluation.choice
    adjustment: dict[str, Any] = {}
    if n_pcs:
        adjustment["pcs"] = pcs if source == "given" else compute_pcs(cohort, source, n_pcs, seed)
        adjustment["n_pcs"] = n_pcs
    if mixed:
        adjustment["kinship"] = compute_kinship(cohort, seed) if kinship is None else kinship
    return adjustment


def _write_outputs(
    result: Calibration,
    evaluation: CalibrationResult,
    output_directory: Path,
    cohort: CohortLike,
    options: Mapping[str, Any],
    groups: tuple[Any, ...],
) -> Calibration:
    from popstrat_dask.report.calibration_page import write_calibration_report

    with OUTPUTS.stage_files(
        output_directory, advice=result.advice, **result.attrs
    ) as staging_directory:
        if result.adjustment is not None:
            files = {
                keyword: _write_adjustment_value(
                    keyword, value, staging_directory, output_directory
                )
                for keyword, value in result.adjustment.items()
            }
            result = replace(result, command=_format_command(cohort, {**options, **files}))
        write_table(result.candidates, staging_directory / "candidates.tsv")
        write_table(result.rates, staging_directory / "rates.tsv")
        (staging_directory / "advice.txt").write_text(f"{result!r}\n", encoding="utf-8")
        write_calibration_report(staging_directory, evaluation, result.command, groups)
    return result


def _write_adjustment_value(
    keyword: str, value: Any, staging_directory: Path, output_directory: Path
) -> Any:
    """Write `value` to `staging_directory` if it is a dataset, and return its final argument."""
    if isinstance(value, xr.Dataset):
        (write_pca if keyword == "pcs" else write_gcta)(value, staging_directory / PREFIX)
        return output_directory / (f"{PREFIX}.eigenvec" if keyword == "pcs" else PREFIX)
    return value


def _format_command(cohort: CohortLike, options: Mapping[str, Any]) -> str:
    """Return a `popstrat regions` command, with upper-case placeholders for in-memory values."""

    def format_argument(name: str, value: Any) -> str:
        if isinstance(value, str | os.PathLike | int | float):
            return redact_credentials(str(value))
        is_list_option = name in ("covariates", "maf_class", "chrom")
        return ",".join(split_list(value)) if is_list_option else name.upper()

    store = getattr(cohort.store, "url", None) if isinstance(cohort, Cohort) else cohort
    arguments = ["popstrat", "regions", format_argument("store", store)]
    for name, value in options.items():
        flag = f"--{name.replace('_', '-')}"
        if isinstance(value, bool):
            if value:
                arguments.append(flag)
        elif value is not None or name == "regions":
            arguments += [flag, format_argument(name, value)]
    return shlex.join([*arguments, "--out", "hits.tsv"])
