"""Synthetic cohorts with traits and regions, for the demo and the examples."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from dask.delayed import delayed

from popstrat_dask.exceptions import InputError, require_choice
from popstrat_dask.execution.scheduler import compute_collections
from popstrat_dask.execution.seeds import create_generator
from popstrat_dask.genotypes.cohort import Cohort
from popstrat_dask.genotypes.importers.convert import import_genotypes
from popstrat_dask.io.output import write_table
from popstrat_dask.kernels.blocks import to_codes
from popstrat_dask.models.families import BINOMIAL, GAUSSIAN
from popstrat_dask.models.family import TraitFamily
from popstrat_dask.simulation.coalescent import simulate_chromosome
from popstrat_dask.simulation.confounders import POLYGENIC_VARIANTS, Polygenic
from popstrat_dask.simulation.scenarios import Scenario
from popstrat_dask.storage.output_directory import resolve_output_directory
from popstrat_dask.storage.staging import write_atomically
from popstrat_dask.typing import Floats, PathLike

GENE_LENGTH = 20_000
GENE_SPACING = 50_000
MAX_SAMPLES = 100_000
MAX_GENOME_LENGTH = 10**9


class DemographicHistory(NamedTuple):
    """The demographic parameters of one `kind` of cohort."""

    continents: dict[str, dict[str, int]]  # relative sample count of each population
    split: int  # generations since the populations of a continent diverged
    children: int = 0


HISTORIES = {
    "continents": DemographicHistory(
        {"AFR": {"AFR1": 2, "AFR2": 2}, "EUR": {"EUR1": 3, "EUR2": 3}}, 300
    ),
    "homogeneous": DemographicHistory({"ALL": {"ALL1": 1}}, 300),
    "fine": DemographicHistory({"ALL": {f"ALL{i}": 1 for i in range(1, 5)}}, 200),
    "families": DemographicHistory({"ALL": {"ALL1": 1}}, 300, children=6),
}


class SyntheticCohort(NamedTuple):
    """A synthetic cohort, and the files beside its store."""

    cohort: Cohort
    samples: Path  # IID pop super_pop sex age status sbp
    genes: Path  # BED
    causal_gene: str


def synthetic_cohort(
    folder: PathLike,
    *,
    kind: str = "continents",
    n_samples: int = 500,
    n_chromosomes: int = 12,
    length: int = 1_500_000,
    vcf: bool = False,
    seed: int = 0,
    overwrite: bool = False,
) -> SyntheticCohort:
    """Simulate genomes with msprime, and write ``cohort.vcz``, ``samples.tsv`` and ``genes.bed``.

    The binary trait `status` and the quantitative `sbp` depend on ancestry, age, a polygenic
    background and the uncommon variants of one gene.

    Parameters
    ----------
    kind
        ``"continents"``: two continents of two populations each. ``"homogeneous"``: one
        population.
        ``"fine"``: four recently diverged populations that differ mainly in rare variants.
        ``"families"``: one population, in families of eight.
    length
        The length of each chromosome, in base pairs.
    vcf
        Also write the genotypes as ``chr1.vcf``, ``chr2.vcf`` and so on, as import examples.
    overwrite
        Replace a cohort that is already in `folder`.
    """
    history = HISTORIES[require_choice("kind of cohort", kind, HISTORIES)]
    is_genome_size_valid = (
        n_chromosomes >= 1 and GENE_SPACING <= length <= MAX_GENOME_LENGTH // n_chromosomes
    )
    if not (50 <= n_samples <= MAX_SAMPLES and is_genome_size_valid):
        raise InputError(
            f"n_samples must be in [50, {MAX_SAMPLES:,}], length at least {GENE_SPACING:,} and "
            f"n_chromosomes * length in [{GENE_SPACING:,}, {MAX_GENOME_LENGTH:,}], got "
            f"{n_samples=}, {length=}, {n_chromosomes=}."
        )
    output_directory = resolve_output_directory(folder)
    store_path = output_directory / "cohort.vcz"
    samples = output_directory / "samples.tsv"
    genes = output_directory / "genes.bed"
    chromosome_numbers = range(1, n_chromosomes + 1)
    vcf_paths = {
        str(number): output_directory / f"chr{number}.vcf" for number in chromosome_numbers if vcf
    }
    existing_paths = [
        path for path in (store_path, samples, genes, *vcf_paths.values()) if path.exists()
    ]
    if existing_paths and not overwrite:
        raise InputError(f"{existing_paths[0]} exists. Use another directory, or set overwrite.")
    output_directory.mkdir(parents=True, exist_ok=True)
    sample_table = _build_sample_table(history, n_samples)
    sizes = {
        continent: {name: int((sample_table["pop"] == name).sum()) for name in populations}
        for continent, populations in history.continents.items()
    }
    tasks = [
        delayed(simulate_chromosome)(sizes, length, history.split, seed, number, history.children)
        for number in chromosome_numbers
    ]
    genomes = dict(
        zip(
            map(str, chromosome_numbers),
            compute_collections(tasks, "Simulating genomes"),
            strict=True,
        )
    )
    cohort = import_genotypes(
        genomes, store_path, sample_names=sample_table["IID"].tolist(), overwrite=overwrite
    )
    for name, path in vcf_paths.items():
        with write_atomically(path) as temporary, temporary.open("w") as file:
            genomes[name].write_vcf(
                file, contig_id=name, individual_names=sample_table["IID"].tolist()
            )
    gene_table = pd.DataFrame(
        (number, start, start + GENE_LENGTH, f"GENE{number}_{start // GENE_SPACING + 1}")
        for number in chromosome_numbers
        for start in range(0, length - GENE_LENGTH, GENE_SPACING)
    )
    write_table(_add_traits(sample_table, cohort, seed), samples)
    write_table(gene_table, genes, header=False)
    return SyntheticCohort(cohort, samples, genes, gene_table.iloc[0, 3])


def _build_sample_table(history: DemographicHistory, n_samples: int) -> pd.DataFrame:
    population_slots = [
        (name, continent)
        for continent, populations in history.continents.items()
        for name, weight in populations.items()
        for _ in range(weight)
    ]
    rows = [
        (f"S{i + 1:05}", *population_slots[i * len(population_slots) // n_samples])
        for i in range(n_samples)
    ]
    return pd.DataFrame(rows, columns=["IID", "pop", "super_pop"])


def _add_traits(sample_table: pd.DataFrame, cohort: Cohort, seed: int) -> pd.DataFrame:
    rng = create_generator(seed, "synthetic traits")
    n = len(sample_table)
    age = rng.integers(30, 80, n)
    variants = cohort.resolve_selection()
    in_gene = (variants.contig == 0) & (variants.position <= GENE_LENGTH) & (variants.maf < 0.02)
    burden = to_codes(variants.read_calls(np.flatnonzero(in_gene))).sum(0) if in_gene.any() else 0
    ancestry = pd.factorize(sample_table["super_pop"])[0] + 0.25 * (
        pd.factorize(sample_table["pop"])[0] % 2
    )
    risk = 0.9 * ancestry + 0.015 * age + 0.6 * np.minimum(burden, 2)
    common_variants = variants.take_variants(variants.maf_class == 0, "not common")
    background = Polygenic(common_variants.draw_subset(POLYGENIC_VARIANTS, seed).read_calls())
    strength = 0.5 if sample_table["pop"].nunique() == 1 else 0.1

    def draw_trait(family: TraitFamily, replicate: int, baseline: Floats) -> Floats:
        scenario = Scenario(family, n, baseline, confounder=background, strength=strength)
        return scenario.draw_traits(seed, [replicate])[0]

    return sample_table.assign(
        sex=rng.choice(["female", "male"], n),
        age=age,
        status=draw_trait(BINOMIAL, 1, 2 * (risk - risk.mean()) - 0.5).astype(int),
        sbp=(125 + 12 * draw_trait(GAUSSIAN, 0, risk - risk.mean())).round(1),
    )
