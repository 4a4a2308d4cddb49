"""The columns `n`, `n_cas` and `n_con` on the sex chromosomes."""

import numpy as np
import pandas as pd
import pytest

import popstrat_dask as ps
from tests.genotypes.records import MISSING, Record, make_traits, write_bed

N = 120
IS_MALE = np.arange(N) % 5 < 2
TRAITS = make_traits(N)


@pytest.fixture(scope="module")
def cohort(tmp_path_factory):
    calls = np.repeat(np.random.default_rng(0).random((N, 1)) < 0.3, 2, axis=1).astype(np.int8)
    y_calls = np.where(IS_MALE[:, None], calls, MISSING).astype(np.int8)
    records = [
        Record(chrom, 5 * 10**6, "A", ["C"], y_calls if chrom == "Y" else calls)
        for chrom in ("1", "X", "Y")
    ]
    directory = tmp_path_factory.mktemp("sample_counts")
    bed = write_bed(records, directory / "cohort", np.where(IS_MALE, 1, 2))
    return ps.import_genotypes(bed, directory / "cohort.vcz")


@pytest.mark.parametrize("linear", [False, True])
def test_mixed_model_does_not_count_samples_without_y(cohort, linear):
    ids = TRAITS["IID"].tolist()
    kinship = pd.DataFrame(np.kron(np.eye(N // 4), (np.eye(4) + 1) / 2), ids, ids)
    scan = ps.gwas(cohort, pheno=TRAITS, trait="status", kinship=kinship, linear=linear)
    is_case = TRAITS["status"] == 1
    assert scan["n"].tolist() == [N, N, IS_MALE.sum()]
    assert scan["n_cas"].tolist() == [is_case.sum()] * 2 + [(is_case & IS_MALE).sum()]
    assert scan["n_con"].tolist() == [(~is_case).sum()] * 2 + [(~is_case & IS_MALE).sum()]


def test_cases_on_x_are_counted_among_the_samples_tested(cohort):
    status = TRAITS["status"] * IS_MALE
    scan = ps.gwas(cohort, pheno=TRAITS.assign(status=status), trait="status", chrom="X")
    assert scan[["n", "n_cas"]].to_numpy().tolist() == [[IS_MALE.sum(), status.sum()]]
