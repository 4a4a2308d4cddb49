"""Results are invariant to file format, sample order, allele order and chunk size."""

import numpy as np
import pandas as pd
from hypothesis import given, settings
from hypothesis import strategies as st

import popstrat_dask as ps
from tests.helpers import draw_random_codes, write_plink
from tests.inputs.files import format_codes_as_vcf

CONTIGS = ("1", "2")
TESTS = "score,ssu,ssuw,sum,t5,fp,skat,burden,skato,acato"


def run_analyses(cohort, pheno, covar):
    order = np.argsort(cohort.samples["iid"].to_numpy())
    pcs = ps.pca(cohort, n_pcs=2, r2=0.5)
    scaled = pcs["sample_eigenvector"].to_numpy()[order] * np.sqrt(pcs["eigenvalue"].to_numpy())
    model = {"pheno": pheno, "covar": covar, "pcs": pcs}
    regions = ps.region_tests(
        cohort,
        ["1:1-99999", "2:1-99999"],
        trait="y,case",
        tests=TESTS,
        p_value="asymptotic",
        **model,
    )
    return {
        "classes": ps.variants(cohort)[["variant_id", "mac", "maf_class", "call_rate"]],
        "PCs": scaled @ scaled.T,  # invariant to the sign of each PC
        "regions": regions["p_value"],
        "variants": ps.gwas(cohort, trait="y", **model)["p_value"],
    }


@settings(max_examples=8)
@given(
    seed=st.integers(0, 10**6),
    n=st.integers(60, 140),
    missing=st.sampled_from([0, 0.03]),
    chunks=st.tuples(st.integers(5, 70), st.integers(5, 70)),
)
def test_results_are_invariant_to_input_representation(tmp_path_factory, seed, n, missing, chunks):
    directory = tmp_path_factory.mktemp("invariance")
    rng = np.random.default_rng(seed)
    codes = draw_random_codes(seed, m=60, n=n, missing=missing)
    ids = np.array([f"s{i}" for i in range(n)])
    pheno = pd.DataFrame({"IID": ids, "y": rng.normal(size=n), "case": rng.permutation(n) % 2})
    covar = pd.DataFrame({"IID": ids, "age": rng.integers(20, 80, n)})
    order = rng.permutation(n)
    swapped = rng.random(60) < 0.5
    (directory / "a.vcf").write_text(
        format_codes_as_vcf(codes[:, order], ids[order], CONTIGS, swapped)
    )
    bed = write_plink(codes, directory / "b", CONTIGS)

    vcf = ps.import_genotypes(directory / "a.vcf", directory / "a.vcz", chunk_size=chunks[0])
    plink = ps.import_genotypes(bed, directory / "b.vcz", chunk_size=chunks[1])
    vcf_results, plink_results = run_analyses(vcf, pheno, covar), run_analyses(plink, pheno, covar)

    pd.testing.assert_frame_equal(vcf_results["classes"], plink_results["classes"])
    np.testing.assert_allclose(vcf_results["PCs"], plink_results["PCs"], atol=1e-5)
    assert vcf_results["regions"].notna().mean() > 0.8
    for name in ("regions", "variants"):
        np.testing.assert_allclose(vcf_results[name], plink_results[name], rtol=1e-4)
