"""The VCF files of a synthetic cohort."""

import numpy as np
import pytest

import popstrat_dask as ps

SMALL_OPTIONS = {"n_samples": 50, "n_chromosomes": 2, "length": 50_000, "vcf": True}


def test_vcf_files_contain_the_same_calls_as_the_store(tmp_path):
    expected = ps.synthetic_cohort(tmp_path, **SMALL_OPTIONS).cohort.to_xarray()
    actual = ps.import_genotypes(tmp_path / "chr*.vcf", tmp_path / "again.vcz").to_xarray()
    for name in ("call_genotype", "variant_contig", "variant_position", "sample_id"):
        np.testing.assert_array_equal(actual[name], expected[name])


def test_existing_vcf_is_not_overwritten(tmp_path):
    (tmp_path / "chr2.vcf").write_text("user data")
    with pytest.raises(ps.InputError, match=r"chr2\.vcf exists"):
        ps.synthetic_cohort(tmp_path, **SMALL_OPTIONS)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["user data"]
