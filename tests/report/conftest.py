"""One small result of every kind."""

from functools import cache

import numpy as np
import pandas as pd
import pytest

import popstrat_dask as ps
from tests.helpers import build_genotype_dataset, draw_random_codes


@pytest.fixture(scope="session")
def get_result():
    """Return a cached function from a kind to a result whose labels resemble HTML and mathtext."""
    genotypes = build_genotype_dataset(
        draw_random_codes(1, m=600, n=120, missing=0.005), contigs=("1", "2", "X")
    )
    genotypes["sample_id"] = ("samples", np.array([f"<i>{i:03}" for i in range(120)], object))
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {
            "iid": genotypes["sample_id"].to_numpy(),
            "pop": np.where(np.arange(120) % 2, "$\\broken{$", "_<b>"),
            "age": rng.normal(50, 9, 120),
            "y": rng.normal(size=120),
        }
    )
    regions = pd.DataFrame(
        {
            "chrom": ["1", "2", "2"],
            "start": [100, 20_100, 900_000],
            "end": [4_000, 24_000, 900_100],
            "name": ["<script>alert(1)</script>", "$\\x$", "empty"],
        }
    )
    model = {"pheno": table, "trait": "y", "covariates": "age"}
    factories = {
        "maf_classes": lambda: ps.maf_classes(genotypes),
        "variants": lambda: ps.variants(genotypes),
        "prune": lambda: ps.prune(genotypes, r2=0.2),
        "pca": lambda: ps.pca(genotypes, n_pcs=3, r2=0.3, refit=False),
        "projection": lambda: ps.project(genotypes, build_result("pca")),
        "tracy_widom": lambda: ps.tracy_widom(build_result("pca"), genotypes),
        "anova": lambda: ps.anova(build_result("pca"), table, "pop"),
        "clusters": lambda: ps.cluster_samples(build_result("pca"), table, "pop", max_clusters=2),
        "kinship": lambda: ps.kinship(genotypes),
        "sparse_kinship": lambda: ps.sparse_kinship(genotypes, threshold=0.15),
        "related_pairs": lambda: ps.related_pairs(genotypes, threshold=0.15),
        "maf_spectrum": lambda: ps.maf_spectrum(genotypes, table, "pop"),
        "group_frequencies": lambda: ps.group_frequencies(genotypes, "1:100-2000", table, "pop"),
        "ld_matrix": lambda: ps.ld_matrix(genotypes, "1:100-2000"),
        "regions": lambda: ps.region_tests(
            genotypes,
            regions,
            pcs=build_result("pca"),
            tests="skat,sum",
            p_value="asymptotic",
            **model,
        ),
        "differentiated_regions": lambda: ps.differentiated_regions(
            genotypes, pheno=table, group="pop"
        ),
        "region_variants": lambda: ps.region_variants(genotypes, regions, region="$\\x$", **model),
        "gwas": lambda: ps.gwas(genotypes, **model),
        "comparison": lambda: ps.compare_adjustments(genotypes, n_pcs=2, r2=0.3, **model),
        "simulation": lambda: ps.simulate(
            genotypes,
            regions,
            causal=2,
            effects=(0, 1),
            pcs=build_result("pca"),
            replicates=40,
            bootstrap=40,
        ),
    }

    @cache
    def build_result(kind):
        return factories[kind]()

    return build_result
