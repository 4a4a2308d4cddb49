"""Check that the default p-value controls type I error on real and synthetic rare variants.

    python -m benchmarks.calibration --genotypes STORE --inputs calibration.npz --size 1 --out table

The real genotypes and a synthetic cohort are read once into `--inputs`; a later run needs only
that file. It writes `table.tsv` and `table.md`, and exits with status 1 if a cell fails.
"""

import argparse
import functools
import itertools
import os
import sys
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

import dask
import numpy as np
import pandas as pd
from dask.delayed import delayed
from scipy.special import betaincinv, expit

from popstrat_dask.association.p_values import PValueOptions, compute_region_p_values
from popstrat_dask.association.resampling import derive_resampling_keys
from popstrat_dask.association.statistics import TESTS, parse_test_names
from popstrat_dask.execution.seeds import create_generator
from popstrat_dask.models.families import BINOMIAL, GAUSSIAN
from popstrat_dask.models.null import fit_null_model
from tests.association.reference import from_dense

LEVELS = (0.05, 1e-3, 1e-4, 1e-5)  # the last for SMALL_LEVEL_TESTS alone
SMALL_LEVEL_TESTS = ("ssu", "burden", "skat")
TOLERANCE = 1.2  # a cell fails if its rate has a lower bound above this multiple of the level
REGION_SIZES = (10, 20, 40)
N_REGIONS, REGIONS_PER_TRAIT = 840, 210
SYNTHETIC_SAMPLES, N_PCS = 5_100, 10
TRAIT_COUNTS = {
    tuple(test for test in TESTS if test not in SMALL_LEVEL_TESTS): 500,
    SMALL_LEVEL_TESTS: 2500,
}  # at size 1


class Scenario(NamedTuple):
    cohort: str
    case_fraction: float | None  # None for a quantitative trait with log-normal errors
    slope: float = 0.5  # of the log odds, or of the mean, on the standardised first PC


SCENARIOS = {
    "1:1": Scenario("real", 1 / 2),
    "1:10": Scenario("real", 1 / 11),
    "1:50": Scenario("synthetic", 1 / 51),
    "skewed": Scenario("real", None),
    "stratified": Scenario("real", 0.375, 2.1),  # about 90% of one group and 10% of the other
}


class Cohort(NamedTuple):
    regions: list
    covariates: np.ndarray


def make_cohort(codes, pcs):
    """Split (variants, samples) counts of rare alleles into regions of consecutive variants."""
    edges = np.cumsum([0, *np.resize(REGION_SIZES, N_REGIONS)])
    pairs = itertools.pairwise(edges[edges <= len(codes)])
    regions = [from_dense(np.where(codes[a:b] == 3, np.nan, codes[a:b]).T) for a, b in pairs]
    return Cohort(regions, np.c_[np.ones(len(pcs)), (pcs - pcs.mean(0)) / pcs.std(0)])


def read_genotypes(source):
    """Return a cohort's first rare variants, and its PCs."""
    import popstrat_dask as ps
    from popstrat_dask.kernels.blocks import to_codes

    rare = ps.open_cohort(source).resolve_selection("rare")
    codes = to_codes(rare.read_calls(slice(N_REGIONS * sum(REGION_SIZES) // len(REGION_SIZES))))
    return codes, ps.pca(source, n_pcs=N_PCS)["sample_eigenvector"].to_numpy()


def make_inputs(genotypes, path):
    import tempfile

    from benchmarks.cohorts import Case, Shape

    shape = Shape(n_samples=SYNTHETIC_SAMPLES, n_chromosomes=2, length=1_000_000)
    with tempfile.TemporaryDirectory() as work:
        synthetic = read_genotypes(Case("calibration", shape, work, threads=1).store_path)
    arrays = {"real": read_genotypes(genotypes), "synthetic": synthetic}
    np.savez_compressed(
        path,
        **{f"{name}_codes": codes for name, (codes, _) in arrays.items()},
        **{f"{name}_pcs": pcs for name, (_, pcs) in arrays.items()},
    )


def fit_null_trait(cohort, scenario, rng):
    """Draw a trait that depends on the first PC, and on no variant, until its model has a fit."""
    case_fraction = scenario.case_fraction
    shift = scenario.slope * cohort.covariates[:, 1]
    while True:
        if case_fraction is None:
            y = shift + rng.lognormal(size=len(shift))
        else:
            offsets = np.linspace(-8, 1, 200)
            rates = expit(offsets[:, None] + shift).mean(1)
            y = rng.random(len(shift)) < expit(np.interp(case_fraction, rates, offsets) + shift)
        fit = fit_null_model(y, cohort.covariates, GAUSSIAN if case_fraction is None else BINOMIAL)
        if fit.converged:
            return fit


def count_rejections(cohort, scenario, tests, policy, trait):
    """Test some regions against null trait number `trait`: one row for each test and level."""
    rng = create_generator(0, f"calibration {scenario}", trait)
    fit = fit_null_trait(cohort, SCENARIOS[scenario], rng)
    regions = [cohort.regions[r] for r in rng.permutation(len(cohort.regions))[:REGIONS_PER_TRAIT]]
    results = compute_region_p_values(
        fit, regions, tests, policy, derive_resampling_keys(0, [trait])[0]
    )
    rows = []
    for test in tests:
        p = np.exp([result[test].log_p for result in results])
        levels = LEVELS if test in SMALL_LEVEL_TESTS else LEVELS[:-1]
        rows += [(scenario, test, a, np.sum(p <= a), np.sum(~np.isnan(p))) for a in levels]
    return rows


def summarise_rejections(rows):
    """Return each cell's rate, and a lower bound that holds for all cells at once with 95%.

    Regions that share a trait are not independent, so each cell's counts are divided by the
    ratio of the variance between traits to the binomial variance, if that is above 1.
    """
    table = pd.DataFrame(rows, columns=["scenario", "test", "level", "rejected", "tested"])
    cells = table.groupby(["scenario", "test", "level"], sort=False)
    table["squares"] = (
        table["rejected"]
        - table["tested"] * cells["rejected"].transform("sum") / cells["tested"].transform("sum")
    ) ** 2
    sums = cells[["rejected", "tested", "squares"]].sum().assign(traits=cells.size())
    rate, traits = sums["rejected"] / sums["tested"], sums["traits"]
    between_variance = sums.pop("squares") * traits / np.maximum(traits - 1, 1)
    design_effect = (
        (between_variance / (sums["tested"] * rate * (1 - rate))).fillna(1).clip(lower=1)
    )
    successes, trials = sums["rejected"] / design_effect, sums["tested"] / design_effect
    lower_bound = betaincinv(successes, trials - successes + 1, 0.05 / len(sums)).fillna(0)
    result = sums.assign(rate=rate, lower_bound=lower_bound).reset_index()
    return result.assign(fails=result["lower_bound"] > TOLERANCE * result["level"])


@functools.cache
def load_cohort(inputs, name):
    with np.load(inputs) as arrays:
        return make_cohort(arrays[f"{name}_codes"], arrays[f"{name}_pcs"])


def run_trait(inputs, scenario, tests, method, trait):
    cohort = load_cohort(inputs, SCENARIOS[scenario].cohort)
    return count_rejections(cohort, scenario, tests, PValueOptions(method), trait)


def run_traits(args):
    """Run each trait as a Dask task, the most expensive first, on worker processes."""
    tests = parse_test_names(args.tests)
    tasks = []
    for group, traits in TRAIT_COUNTS.items():
        group_tests = [test for test in tests if test in group]
        trait_indices = range(max(round(traits * args.size), 2) if group_tests else 0)
        for trait, scenario in itertools.product(trait_indices, args.scenarios):
            job = functools.partial(
                run_trait, args.inputs, scenario, group_tests, args.p_value, trait
            )
            tasks.append(delayed(job, name=f"trait-{len(tasks)}")())
    os.environ |= {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}  # the workers inherit it
    scheduler = "processes" if args.workers > 1 else "synchronous"
    results = dask.compute(*tasks, scheduler=scheduler, num_workers=args.workers, chunksize=1)
    return [row for rows in results for row in rows]


def format_markdown(table):
    """Format the ratio of rate to level, and the rejection count, by test and level."""
    text = (table["rate"] / table["level"]).map("{:.2f}".format) + table["rejected"].map(
        " ({:,})".format
    )
    cells = table.assign(text=text.where(~table["fails"], "**" + text + "**"))
    scenarios = list(table["scenario"].unique())
    lines = ["| Test | Level | Null tests | " + " | ".join(scenarios) + " |"]
    lines.append("|---" * (3 + len(scenarios)) + "|")
    for test in (name for name in TESTS if name in set(table["test"])):
        for level, rows in cells[cells["test"] == test].groupby("level", sort=False):
            row_text = " | ".join(rows.set_index("scenario")["text"][scenarios])
            lines.append(f"| {test} | {level:g} | {rows['tested'].min():,} | {row_text} |")
    lines.append(
        f"\nEach cell is the rejection rate over the level, with the number of rejections. "
        f"{table['fails'].sum()} of {len(table)} cells (in bold) have a simultaneous 95% lower "
        f"bound above {TOLERANCE} times the level."
    )
    return "\n".join(lines) + "\n"


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--inputs", type=Path, required=True, help="created if it does not exist")
    parser.add_argument("--genotypes", help="a store of real genotypes, to make the inputs from")
    parser.add_argument("--size", type=float, default=1, help="scales the number of traits")
    parser.add_argument("--tests", default="all")
    parser.add_argument("--scenarios", nargs="+", choices=SCENARIOS, default=list(SCENARIOS))
    parser.add_argument("--p-value", default="auto")
    parser.add_argument("--workers", type=int, default=1, help="processes")
    parser.add_argument("--out", required=True, metavar="PREFIX")
    args = parser.parse_args()
    if not args.inputs.exists():
        if args.genotypes is None:
            parser.error(f"--inputs {args.inputs} does not exist. Pass --genotypes to create it.")
        make_inputs(args.genotypes, args.inputs)
    table = summarise_rejections(run_traits(args))
    table.to_csv(f"{args.out}.tsv", sep="\t", index=False)
    Path(f"{args.out}.md").write_text(format_markdown(table))
    print(format_markdown(table))
    sys.exit(int(table["fails"].any()))


if __name__ == "__main__":
    # Import by qualified name, so that workers import the functions and cache their cohorts.
    import_module("benchmarks.calibration").main()
