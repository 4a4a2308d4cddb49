"""Show that the mixed models of 100,000 samples in families fit in 4 GB.

python -m benchmarks.families --work DIR

Every command runs in a separate process, whose peak memory is measured. The sparse matrix is
estimated from the genotypes, and the traits are heritable but have no causal variant among them.
"""

import sys
from pathlib import Path

import click
import numpy as np
import pandas as pd

import popstrat_dask as ps
from benchmarks.cohorts import BED_MAGIC, pack_bed_rows
from benchmarks.harness import run_program

LIMIT_MB = 4_000


def write_cohort(prefix, n_samples, n_variants):
    """Write PLINK files, traits and regions for sets of 1 to 8 siblings from two populations."""
    rng = np.random.default_rng(0)
    family = np.repeat(np.arange(n_samples), rng.integers(1, 9, n_samples))[:n_samples]
    n_families = family[-1] + 1
    population = np.arange(n_families) % 2
    with open(f"{prefix}.bed", "wb") as bed:
        bed.write(BED_MAGIC)
        for j in range(n_variants):
            base = rng.uniform(0.1, 0.4) if j % 2 else 10 ** rng.uniform(-4, -2)
            frequency = (base * rng.lognormal(0, 0.15, 2))[population]
            parents = (rng.random((4, n_families), np.float32) < frequency).take(family, axis=1)
            inherits_first = rng.integers(2, size=(2, n_samples), dtype=bool)
            bed.write(
                pack_bed_rows(
                    (inherits_first & parents[:2] | ~inherits_first & parents[2:]).sum(0, np.uint8)[
                        None
                    ]
                )
            )
    ids = [f"s{i}" for i in range(n_samples)]
    sites = (f"1\tv{j}\t0\t{j + 1}\tC\tA\n" for j in range(n_variants))
    regions = (f"1\t{j}\t{j + 40}\tr{j}\n" for j in range(0, n_variants, 40))
    Path(f"{prefix}.fam").write_text("".join(f"0\t{name}\t0\t0\t0\t-9\n" for name in ids))
    Path(f"{prefix}.bim").write_text("".join(sites))
    Path(f"{prefix}_regions.bed").write_text("".join(regions))
    # Siblings share half of a heritability of 0.6.
    y = rng.normal(0.5 * population, np.sqrt(0.3))[family] + rng.normal(0, np.sqrt(0.7), n_samples)
    table = pd.DataFrame({"IID": ids, "y": y, "status": (y > np.quantile(y, 0.98)).astype(int)})
    table.to_csv(f"{prefix}.tsv", sep="\t", index=False)


@click.command(help=__doc__)
@click.option("--work", required=True, type=Path, help="The working directory.")
@click.option("--samples", default=100_000)
@click.option("--variants", default=20_000, help="Half are common and half rare.")
@click.option("--threads", default=2)
def main(work, samples, variants, threads):
    work.mkdir(parents=True, exist_ok=True)
    write_cohort(work / "families", samples, variants)
    model_options = "--pheno families.tsv --pcs pcs.eigenvec --kinship kin"
    steps = {
        "import": "import families.bed --overwrite --out families.vcz",
        "pca": "pca families.vcz --n-pcs 10 --no-prune --out pcs",
        "kinship --sparse": "kinship families.vcz --sparse --out kin",
    }
    for trait in ("y", "status"):
        scan = f"families.vcz {model_options} --trait {trait}"
        steps[f"gwas {trait}"] = f"gwas {scan} --out gwas_{trait}.tsv"
        steps[f"regions {trait}"] = (
            f"regions {scan} --regions families_regions.bed --out regions_{trait}.tsv"
        )
    peaks = []
    for name, line in steps.items():
        command = [sys.executable, "-m", "popstrat_dask", *line.split(), "--threads", threads]
        seconds, megabytes = run_program(command, cwd=work)
        summary = ""
        if line.endswith(".tsv"):
            p = pd.read_table(work / line.split()[-1])["p_value"]
            summary = f"lambda {ps.inflation(p):.2f}, {(p < 0.05).mean():.3f} below 0.05"
        click.echo(f"{name:18} {seconds:7.1f} s {megabytes:7.0f} MB   {summary}")
        peaks.append(megabytes)
    if max(peaks) > LIMIT_MB:
        raise click.ClickException(f"Peak memory was {max(peaks):,.0f} MB, above {LIMIT_MB:,} MB.")


if __name__ == "__main__":
    main()
