"""Multi-allelic sites whose first ALT is the major allele, so that its calls count REF."""

import dask
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import popstrat_dask as ps
from tests.helpers import build_genotype_dataset
from tests.structure.synthetic import make_sample_ids


@pytest.fixture(scope="module")
def cohort():
    """Return 200 unrelated samples, and a duplicate of the first."""
    source = build_genotype_dataset(np.zeros((600, 201), np.uint8))
    calls = np.random.default_rng(0).choice(3, (600, 201, 2), p=[0.25, 0.73, 0.02])
    calls[:, 200] = calls[:, 0]
    source["call_genotype"][:] = calls
    source["variant_allele"] = ("variants", "alleles"), np.array([list("ACG")] * 600, object)
    return ps.open_cohort(source)


def test_projected_duplicate_matches_its_fitted_copy(cohort):
    result = ps.pca(cohort, n_pcs=2)
    assert np.flatnonzero(~result.sample_fitted).tolist() == [200]
    assert_allclose(result.sample_eigenvector[200], result.sample_eigenvector[0], atol=1e-4)


def test_tracy_widom_accepts_the_cohort_of_the_pcs(cohort):
    expected = ps.tracy_widom(ps.pca(cohort, n_pcs=2, prune=False))
    with dask.config.set({"popstrat.exact-pca-max-samples": 0}):
        actual = ps.tracy_widom(ps.pca(cohort, n_pcs=2, prune=False), cohort)
    assert_allclose(actual["statistic"], expected["statistic"], atol=0.01)


def test_frequency_in_a_single_group_equals_maf(cohort):
    table = ps.group_frequencies(cohort, "1:1-2000", pd.Series("all", make_sample_ids(range(201))))
    assert_allclose(table["frequency"], table["maf"], rtol=1e-6)
