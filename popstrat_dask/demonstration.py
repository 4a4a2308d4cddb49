"""`demo`: the whole analysis on a synthetic cohort, ending in a report."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import xarray as xr

from popstrat_dask.association.regions import differentiated_regions, region_tests
from popstrat_dask.io.output import write_table
from popstrat_dask.io.pcs import write_pcs
from popstrat_dask.report.demo_page import FIGURE_NAMES, write_demo_report
from popstrat_dask.report.page import FIGURES_DIRECTORY, REPORT_FILE_NAME, list_figure_files
from popstrat_dask.report.tables import build_rate_table
from popstrat_dask.report.text import align_table, format_cells
from popstrat_dask.simulation.simulate import simulate
from popstrat_dask.simulation.synthetic import synthetic_cohort
from popstrat_dask.storage.output_directory import OutputFileSet, resolve_output_directory
from popstrat_dask.structure.frequencies import variants
from popstrat_dask.structure.pca import pca
from popstrat_dask.structure.pruning import prune
from popstrat_dask.typing import PathLike

TABLE_FILES = {
    "MAF classes": "variants.tsv",
    "Region tests with PCs": "hits.tsv",
    "Type I error": "type_i_error.tsv",
    "Power": "power.tsv",
}
_DATA_FILES = ("cohort.vcz", "samples.tsv", "genes.bed", "pcs.eigenvec", "pcs.eigenval")
OUTPUTS = OutputFileSet(
    "demo.json",
    {"format": 1},
    "format",
    [REPORT_FILE_NAME, *_DATA_FILES, *TABLE_FILES.values(), *list_figure_files(*FIGURE_NAMES)],
)


@dataclass(frozen=True, eq=False, repr=False)
class Demo:
    """The results of `demo`: PCs, region tests adjusted for PCs, and simulated type I error."""

    folder: Path
    pcs: xr.Dataset
    hits: pd.DataFrame
    rates: pd.DataFrame

    @property
    def report(self) -> Path:
        return self.folder / REPORT_FILE_NAME

    def __repr__(self) -> str:
        settings = self.rates.attrs["settings"]
        table = align_table(format_cells(build_rate_table(self.rates)))
        return (
            f"Type I error at level {settings['alpha']:g}, in {settings['replicates']:,} traits "
            f"that depend on ancestry alone:\n\n{table}\n\n"
            f"PC plot: {self.folder / FIGURES_DIRECTORY / 'pcs.png'}\nReport:  {self.report}"
        )


class _Analysis(NamedTuple):
    results: dict[str, Any]  # by step name
    samples_path: Path
    causal_gene: str


def demo(
    out: PathLike, *, seed: int = 0, on_step: Callable[[str], None] = lambda name: None
) -> Demo:
    """Simulate a cohort from two continents, and show what PCs do for its rare-variant tests.

    Parameters
    ----------
    out
        A local directory for the cohort, its tables, the figures and ``report.html``. The files
        of an earlier demo are replaced; no other file is.
    on_step
        Called with the name of each step as it starts.
    """
    output_directory = resolve_output_directory(out)
    with OUTPUTS.stage_files(output_directory) as staging_directory:
        results, samples, causal_gene = _run_analysis(staging_directory, seed, on_step)
        on_step("Writing the report")
        write_pcs(results["PCs"], staging_directory / "pcs")
        for name, file_name in TABLE_FILES.items():
            write_table(results[name], staging_directory / file_name)
        write_demo_report(staging_directory, results, samples, causal_gene)
    return Demo(
        output_directory, results["PCs"], results["Region tests with PCs"], results["Type I error"]
    )


def _run_analysis(staging_directory: Path, seed: int, on_step: Callable[[str], None]) -> _Analysis:
    """Simulate a cohort in `staging_directory`, and run every analysis step on it."""
    on_step("Simulating a cohort")
    cohort, samples, genes, causal_gene = synthetic_cohort(
        staging_directory, n_chromosomes=22, seed=seed
    )
    on_step("Classifying and pruning variants")
    results: dict[str, Any] = {
        "MAF classes": variants(cohort),
        "Pruning": prune(cohort, maf_class="common"),
    }
    on_step("Computing PCs")
    results["PCs"] = pcs = pca(cohort, seed=seed)

    on_step("Testing genes, without and with PCs")
    # Without PCs nearly every gene looks significant, and resampling them all would be wasted.
    model: dict[str, Any] = {
        "pheno": samples,
        "trait": "status",
        "covariates": "age,sex",
        "p_value": "asymptotic",
    }
    results["Region tests without PCs"] = region_tests(cohort, genes, **model)
    results["Region tests with PCs"] = region_tests(cohort, genes, pcs=pcs, **model)

    on_step("Simulating type I error and power")
    groups: dict[str, Any] = {"pheno": samples, "group": "super_pop"}
    results["Differentiated regions"] = differentiated = differentiated_regions(cohort, **groups)
    regions = differentiated["region"][:2].tolist()
    simulation_options: dict[str, Any] = {"pcs": pcs, "seed": seed}
    stratified: dict[str, Any] = groups | {"case_fraction": "EUR=0.9,AFR=0.1"}
    results["Type I error"] = simulate(cohort, regions, **stratified, **simulation_options)
    results["Power"] = simulate(cohort, regions, causal=15, effects=(0, 1.1), **simulation_options)
    return _Analysis(results, samples, causal_gene)
