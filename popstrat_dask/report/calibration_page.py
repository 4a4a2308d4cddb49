"""The report of a calibration."""

from typing import Any

from popstrat_dask.calibration.classification import MAX_ERROR_RATIO, MAX_POWER_LOSS
from popstrat_dask.calibration.search import CalibrationResult
from popstrat_dask.report.calibration_figures import level_figure, power_figure
from popstrat_dask.report.methods import format_test_name
from popstrat_dask.report.page import Block, Caution, Code, Plot, Section, Table, write_report
from popstrat_dask.report.structure_figures import pc_figure
from popstrat_dask.report.text import join_words
from popstrat_dask.typing import PathLike


def write_calibration_report(
    output_directory: PathLike,
    result: CalibrationResult,
    command: str | None,
    groups: tuple[Any, ...],
) -> None:
    """Write the report. `groups` is a sample table and its column name, or empty."""
    settings = result.rates.attrs["settings"]
    headline, _, details = result.advice.partition(". ")
    conclusion: list[Block] = [f"{headline}.", details if command else Caution(details)]
    structure: list[Block] = [
        Plot(f"pcs_{source}", pc_figure(pcs, *groups), f"PCs from {source} variants, as tried.")
        for source, pcs in result.pc_sets.items()
        if source in ("common", "rare") and pcs.sizes["components"] > 1
    ]
    table = result.candidates.drop(columns=["source", "n_pcs", "mixed"])
    table.columns = ["candidate", "type I error", "power", "power, stratified", "verdict", "reason"]
    calibration: list[Block] = [
        Plot(
            "type_i_error",
            level_figure(result.rates),
            "Type I error of the worst test, with 95% intervals. An adjustment fails where a whole "
            "interval lies above the grey band.",
        ),
        Plot(
            "power",
            power_figure(result.rates),
            "Power, with 95% intervals. Under confounding, that of an inflated test is not real.",
        ),
        Table(table, "Every candidate, simplest first, with its worst type I error.", len(table)),
    ]
    write_report(
        output_directory,
        title=f"Which adjustment suits {settings['trait']}?",
        conclusion=[*conclusion, *([Code(command)] if command else [])],
        sections=[Section("Structure", structure), Section("Calibration", calibration)],
        results={"calibration": result.rates},
        more_methods=[_describe_calibration(settings)],
    )


def _describe_calibration(settings: dict[str, Any]) -> str:
    p_values = (
        f"{settings['bootstrap']} resamples" if settings["bootstrap"] else "asymptotic theory"
    )
    return (
        f"We permuted the values of {settings['trait']} {settings['replicates']:,} times in each "
        f"of these confounding scenarios: {join_words(settings['scenarios'])}. The confounder "
        f"explained a fraction {settings['strength']:g} of the liability (half that for the small "
        "group, twice for polygenes) and was made from variants in a third of the autosomes. The "
        "PCs and regions came from the rest, and the kinship from all but those variants. Regions "
        f"were tested by {join_words(map(format_test_name, settings['tests']))} at level "
        f"{settings['alpha']:g}, with p-values from {p_values}; a mixed model treated the trait as "
        "quantitative, with asymptotic p-values. A candidate controlled type I error if no 95% "
        f"interval lay above {MAX_ERROR_RATIO:g} times the level, and lost power if it was "
        f"significantly more than {MAX_POWER_LOSS:g} behind the best candidate that controlled it "
        f"(seed {settings['seed']})."
    )
