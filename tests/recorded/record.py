"""Record figures derived from analyses of the real cohorts, for test_recorded.py to compare with.

    python tests/recorded/record.py

Record again only when a result is meant to change, and review the diff of results.json.
"""

import hashlib
import json
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import pandas as pd

import popstrat_dask as ps

RESULTS_PATH = Path(__file__).with_name("results.json")
DATA_DIRECTORY = Path(__file__).resolve().parents[3] / "shared" / "data"
SAMPLED_ROW_COUNT = 48  # every row of a scan of three regions with all tests
MAX_RESAMPLES = 4_096  # the default limit takes half a minute on a region with a signal
SIGNIFICANT_DIGITS = 10

REGION_COLUMNS = [
    "region",
    "test",
    "n_variants",
    "mac",
    "beta",
    "standard_error",
    "neg_log_10_p_value",
]
GWAS_COLUMNS = [
    "chromosome",
    "base_pair_location",
    "effect_allele",
    "effect_allele_frequency",
    "beta",
    "standard_error",
    "neg_log_10_p_value",
]


@dataclass
class Inputs:
    """The cohorts, and the intermediate results that several analyses use."""

    data_directory: Path
    kg: ps.Cohort
    mouse: ps.Cohort
    trios: ps.Cohort

    @cached_property
    def kg_pcs(self):
        return ps.pca(self.kg, n_pcs=3)

    @cached_property
    def kg_kinship(self):
        return ps.kinship(self.kg)

    @cached_property
    def kg_model(self):
        pheno = self.data_directory / "kg/samples.tsv"
        return {"pheno": pheno, "covariates": "age,sex", "pcs": self.kg_pcs, "n_pcs": 1}

    @cached_property
    def mouse_subset(self):
        """A third of the mice, which keeps the eigendecompositions of mixed models quick."""
        return self.mouse.select(keep=self.mouse.samples.iloc[::3])


def select_columns(result, names):
    return {name: result[name] for name in names}


def run_variants(inputs, cohort):
    table = ps.variants(getattr(inputs, cohort))
    return select_columns(table, ["chrom", "pos", "ref", "alt", "mac", "maf", "maf_class"])


def run_maf_classes(inputs):
    return select_columns(ps.maf_classes(inputs.kg), ["variant_maf", "variant_maf_class"])


def run_prune(inputs, cohort, **options):
    return select_columns(ps.prune(getattr(inputs, cohort), **options), ["variant_kept"])


def run_pca(inputs, cohort, **options):
    pcs = ps.pca(getattr(inputs, cohort), n_pcs=3, **options)
    return select_columns(pcs, ["eigenvalue", "sample_eigenvector", "variant_loading"])


def run_kinship(inputs, cohort, matrix):
    result = ps.kinship(getattr(inputs, cohort), matrix=matrix)
    return select_columns(result, ["similarity", "n_variants"])


def run_sparse_kinship(inputs):
    kinship = ps.read_kinship(ps.sparse_kinship(inputs.trios))
    matrix = kinship.take(np.arange(inputs.trios.n_samples)).toarray()
    return {"index": np.flatnonzero(matrix), "similarity": matrix[matrix != 0]}


def run_related_pairs(inputs, cohort):
    pairs = ps.related_pairs(getattr(inputs, cohort))
    return select_columns(pairs, ["iid_1", "iid_2", "kinship", "degree", "ibs0", "n_variants"])


def run_region_tests(inputs, trait, p_value, is_mixed):
    """Run every test on a region with a signal, one in strong LD, and one of rare variants."""
    options = inputs.kg_model | {"trait": trait, "tests": "all", "p_value": p_value}
    options["bootstrap"] = MAX_RESAMPLES
    if is_mixed:
        options["kinship"] = inputs.kg_kinship
    tables = []
    for maf_class in ("low", "rare"):
        regions = inputs.data_directory / f"kg/regions_{maf_class}.bed"
        tables.append(ps.region_tests(inputs.kg, regions, **options, maf_class=maf_class))
    return select_columns(pd.concat(tables), REGION_COLUMNS)


def run_window_scan(inputs, trait):
    regions = inputs.data_directory / "kg/windows.bed"
    table = ps.region_tests(
        inputs.kg, regions, **inputs.kg_model, trait=trait, p_value="asymptotic"
    )
    return select_columns(table, REGION_COLUMNS)


def run_default_region_tests(inputs, trait):
    regions = inputs.data_directory / "kg/regions_rare.bed"
    table = ps.region_tests(inputs.kg, regions, **inputs.kg_model, trait=trait)
    return select_columns(table, REGION_COLUMNS)


def run_kg_gwas(inputs, trait):
    return select_columns(ps.gwas(inputs.kg, **inputs.kg_model, trait=trait), GWAS_COLUMNS)


def run_mouse_gwas(inputs, trait, loco):
    cohort = inputs.mouse_subset
    options = {"kinship": ps.kinship(cohort), "loco": loco}
    pheno = inputs.data_directory / "mouse/pheno_bglr.tsv"
    table = ps.gwas(cohort, pheno=pheno, trait=trait, covariates="GENDER", chrom="6-7", **options)
    return select_columns(table, GWAS_COLUMNS)


def run_simulation(inputs):
    table = ps.simulate(
        inputs.kg,
        inputs.data_directory / "kg/regions_low.bed",
        pheno=inputs.kg_model["pheno"],
        group="super_pop",
        case_fraction={"EUR": 0.9, "AFR": 0.1},
        pcs=inputs.kg_pcs,
        n_pcs=[0, 1],
        causal=4,
        effects=[0, 1.1],
        replicates=50,
        bootstrap=100,
        maf_class="low",
    )
    return select_columns(table, ["region", "test", "n_pcs", "rate"])


ANALYSES: dict[str, Callable] = {
    **{f"variants-{c}": partial(run_variants, cohort=c) for c in ("kg", "mouse", "trios")},
    "maf-classes-kg": run_maf_classes,
    **{f"prune-{c}": partial(run_prune, cohort=c) for c in ("kg", "mouse", "trios")},
    "prune-kg-rare": partial(run_prune, cohort="kg", maf_class="rare"),
    "pca-kg-common": partial(run_pca, cohort="kg"),
    "pca-kg-rare": partial(run_pca, cohort="kg", maf_class="rare"),
    "pca-kg-ibs": partial(run_pca, cohort="kg", matrix="ibs"),
    "pca-trios": partial(run_pca, cohort="trios"),
    "kinship-kg-grm": partial(run_kinship, cohort="kg", matrix="grm"),
    "kinship-mouse-grm": partial(run_kinship, cohort="mouse", matrix="grm"),
    **{
        f"kinship-trios-{matrix}": partial(run_kinship, cohort="trios", matrix=matrix)
        for matrix in ("grm", "cov", "ibs", "king")
    },
    "kinship-trios-sparse": run_sparse_kinship,
    **{f"relatives-{c}": partial(run_related_pairs, cohort=c) for c in ("kg", "trios")},
    **{
        f"regions-{trait}-{p_value}-{model}": partial(
            run_region_tests, trait=trait, p_value=p_value, is_mixed=model == "mixed"
        )
        for trait in ("status", "sbp")
        for p_value in ("asymptotic", "auto")
        for model in ("fixed", "mixed")
    },
    **{f"windows-{trait}": partial(run_window_scan, trait=trait) for trait in ("status", "sbp")},
    **{
        f"regions-{t}-defaults": partial(run_default_region_tests, trait=t)
        for t in ("status", "sbp")
    },
    "gwas-kg-linear": partial(run_kg_gwas, trait="sbp"),
    "gwas-kg-logistic": partial(run_kg_gwas, trait="status"),
    "gwas-mouse-mixed": partial(run_mouse_gwas, trait="Obesity.BMI", loco=False),
    "gwas-mouse-mixed-binary": partial(run_mouse_gwas, trait="albino", loco=False),
    "gwas-mouse-loco": partial(run_mouse_gwas, trait="Obesity.BMI", loco=True),
    "simulation-kg": run_simulation,
}


def summarize_column(column):
    """Reduce an array to a seeded sample of its values, and figures that depend on all of them.

    Floats are summed, and anything else is hashed. The weighted sum depends on the row order.
    """
    values = np.asarray(column).ravel()
    # RandomState's stream is frozen across NumPy releases, unlike Generator's.
    rng = np.random.RandomState(0)
    weights = rng.random_sample(len(values))
    sample = values[np.sort(np.argsort(weights)[:SAMPLED_ROW_COUNT])]
    summary = {"shape": list(np.shape(column))}
    if values.dtype.kind != "f":
        digest = hashlib.sha256("\n".join(map(str, values.tolist())).encode()).hexdigest()
        return summary | {"sample": [str(value) for value in sample[:5]], "sha256": digest}
    is_finite = np.isfinite(values)
    finite = np.where(is_finite, values, 0).astype(np.float64)
    return summary | {
        "non_finite_count": int((~is_finite).sum()),
        "sample": [round_significant(value) for value in sample],
        "absolute_sum": round_significant(np.abs(finite).sum()),
        "weighted_sum": round_significant(weights @ finite),
    }


def round_significant(value):
    return float(f"{value:.{SIGNIFICANT_DIGITS}g}")


def summarize_analysis(name, inputs):
    return {key: summarize_column(column) for key, column in ANALYSES[name](inputs).items()}


def record_results():
    """Write results.json with one line for each column, so that its diffs are readable."""
    with tempfile.TemporaryDirectory() as directory:
        cohorts = {
            name: ps.import_genotypes(DATA_DIRECTORY / name / f"{name}.bed", f"{directory}/{name}")
            for name in ("kg", "mouse", "trios")
        }
        inputs = Inputs(DATA_DIRECTORY, **cohorts)
        lines = [
            f'"{name}/{column}": {json.dumps(summary)}'
            for name in ANALYSES
            for column, summary in summarize_analysis(name, inputs).items()
        ]
    RESULTS_PATH.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    record_results()
