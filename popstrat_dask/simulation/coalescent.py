"""Synthetic genomes from msprime, with population structure and families."""

from collections.abc import Mapping
from functools import partial

import msprime
import numpy as np
import tskit

from popstrat_dask.execution.seeds import create_generator

EVENT_RATE = 1.25e-8  # of mutation and of recombination, per base pair and generation
CONTINENT_SPLIT_TIME = 2_000  # generations ago
GROWTH_START_TIME = 150


def build_demography(continents: Mapping[str, Mapping[str, int]], split: int) -> msprime.Demography:
    """Return a demography whose populations diverged `split` generations ago in each continent.

    Recent fiftyfold growth of every population makes most variants rare. All continents but the
    first have a bottleneck.
    """
    model = msprime.Demography()
    model.add_population(name="ancestors", initial_size=12_000)
    for index, (continent, populations) in enumerate(continents.items()):
        size = 4_000 if index else 12_000
        model.add_population(name=f"{continent}_ancestors", initial_size=size)
        for population in populations:
            rate = np.log(50) / GROWTH_START_TIME
            model.add_population(name=population, initial_size=50 * size, growth_rate=rate)
            model.add_population_parameters_change(
                GROWTH_START_TIME, population=population, growth_rate=0
            )
        model.add_population_split(
            split, derived=list(populations), ancestral=f"{continent}_ancestors"
        )
    ancestral_populations = [f"{continent}_ancestors" for continent in continents]
    model.add_population_split(
        CONTINENT_SPLIT_TIME, derived=ancestral_populations, ancestral="ancestors"
    )
    model.sort_events()
    return model


def simulate_chromosome(
    continents: Mapping[str, Mapping[str, int]],
    length: int,
    split: int,
    seed: int,
    number: int,
    child_count: int = 0,
) -> tskit.TreeSequence:
    """Simulate the biallelic sites of chromosome `number`.

    `continents` holds the sample count of each population. If `child_count` is positive, samples
    form families of two parents and `child_count` children.
    """
    seeds = create_generator(seed, "chromosome", number).integers(1, 2**32, 3)
    model = build_demography(continents, split)
    sizes = {
        population: n
        for populations in continents.values()
        for population, n in populations.items()
    }
    initial_state = None
    if child_count:
        initial_state = _simulate_pedigree(model, sizes, child_count, length, seeds[2])
    ancestry = msprime.sim_ancestry(
        None if child_count else sizes,
        demography=model,
        sequence_length=length,
        recombination_rate=EVENT_RATE,
        model="smc_prime",
        random_seed=seeds[0],
        initial_state=initial_state,
    )
    mutated = msprime.sim_mutations(ancestry, rate=EVENT_RATE, random_seed=seeds[1])
    mutation_counts = np.bincount(mutated.mutations_site, minlength=mutated.num_sites)
    return mutated.delete_sites(
        np.flatnonzero((mutation_counts > 1) | (mutated.sites_position == 0))
    )


def _simulate_pedigree(
    model: msprime.Demography, sizes: Mapping[str, int], child_count: int, length: int, seed: int
) -> tskit.TreeSequence:
    """Simulate transmission from parents to children, without the ancestry of the parents."""
    pedigree = msprime.PedigreeBuilder(model)
    for population, n in sizes.items():
        for start in range(0, n, child_count + 2):
            size = min(child_count + 2, n - start)
            add_individual = partial(pedigree.add_individual, population=population, is_sample=True)
            parents = [add_individual(time=1) for _ in range(min(2, size))]
            for _ in range(size - 2):
                add_individual(time=0, parents=parents)
    return msprime.sim_ancestry(
        initial_state=pedigree.finalise(length),
        model="fixed_pedigree",
        recombination_rate=EVENT_RATE,
        random_seed=seed,
    )
