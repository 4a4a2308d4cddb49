import dask
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import popstrat_dask as ps
from tests.helpers import as_float, build_genotype_dataset, draw_random_codes, run_external_program
from tests.structure.synthetic import make_sample_ids

CODES = draw_random_codes(0, 300, 200, missing=0.01)
GROUP = np.array(["a", "b"])[np.arange(200) % 2]
LABELS = pd.Series(GROUP, make_sample_ids(range(200)))


def parse_variant_indices(variant_ids):
    return [int(name[1:]) for name in variant_ids]


def test_spectra_count_within_each_group():
    table = ps.maf_spectrum(build_genotype_dataset(CODES), LABELS)
    selected_codes = CODES[
        parse_variant_indices(ps.variants(build_genotype_dataset(CODES))["variant_id"])
    ]
    for row in table.itertuples():
        genotypes = as_float(selected_codes[:, row.group == GROUP])
        alt, alleles = np.nansum(genotypes, axis=1), 2 * np.isfinite(genotypes).sum(axis=1)
        maf = np.minimum(alt, alleles - alt) / alleles
        is_in_bin = (maf > 0) & (maf >= row.maf_from) & ((maf < row.maf_to) | (row.maf_to == 0.5))
        assert row.n_variants == (is_in_bin if row.maf_to else maf == 0).sum()
    assert_allclose(table.groupby("group")["share"].sum(), 1)
    assert table.groupby("maf_class")["maf_to"].max()[["rare", "low"]].tolist() == [0.01, 0.05]


def test_frequencies_are_of_the_pooled_minor_allele():
    table = ps.group_frequencies(build_genotype_dataset(CODES), "chr1:1000-9000", LABELS)
    assert (table["pos"].min(), table["pos"].max()) == (1000, 9000)
    for group, group_table in table.groupby("group"):
        genotypes = as_float(CODES[parse_variant_indices(group_table["variant_id"])])
        genotypes = np.where(
            np.nanmean(genotypes, axis=1, keepdims=True) > 1, 2 - genotypes, genotypes
        )
        assert_allclose(
            group_table["frequency"],
            np.nanmean(genotypes[:, group == GROUP], axis=1) / 2,
            atol=1e-12,
        )


def test_r2_uses_pairwise_complete_calls():
    with dask.config.set({"popstrat.ld-batch-words": 1}):
        result = ps.ld_matrix(build_genotype_dataset(CODES), {"set": [f"v{j}" for j in range(40)]})
    genotypes = pd.DataFrame(as_float(CODES[parse_variant_indices(result.variant_id.values)]).T)
    assert_allclose(result.r2, genotypes.corr().fillna(0) ** 2, atol=1e-12)


def test_r2_matches_plink(kg, shared, program, tmp_path):
    result = ps.ld_matrix(kg, shared / "data/kg/regions_low.bed", name="R2", maf_class="low")
    assert result.sizes["variants"] == 40
    (tmp_path / "ids").write_text("\n".join(result.variant_id.values))
    flags = ["--extract", "ids", "--r2", "square", "--threads", 1, "--out", "plink"]
    run_external_program(
        program("plink1.9"), "--bfile", shared / "data/kg/kg", *flags, cwd=tmp_path
    )
    assert_allclose(result.r2, np.loadtxt(tmp_path / "plink.ld"), atol=1e-6)


@pytest.mark.parametrize(
    ("region", "error_type", "message"),
    [
        ("1:1-50", ps.InsufficientDataError, "has 0 selected"),
        (["1:1-500", "1:600-900"], ps.InputError, "name must be one of"),
    ],
)
def test_ld_matrix_requires_one_nonempty_region(region, error_type, message):
    with pytest.raises(error_type, match=message):
        ps.ld_matrix(build_genotype_dataset(CODES), region)
