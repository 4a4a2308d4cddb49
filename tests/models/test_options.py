"""Every analysis documents and validates the keywords of `ModelSpec`."""

import pytest

import popstrat_dask as ps
from popstrat_dask.io.model_spec import DESCRIPTIONS, ModelSpec
from popstrat_dask.study.calls import inspect_function

TRAIT = {"pheno": "pheno.tsv", "trait": "y"}
REQUIRED_ARGUMENTS = {
    "gwas": {"cohort": "store", **TRAIT},
    "region_tests": {"cohort": "store", "regions": "1:1-2", **TRAIT},
    "region_variants": {"cohort": "store", "regions": "1:1-2", **TRAIT},
    "compare_adjustments": {"cohort": "store", **TRAIT},
    "calibrate": {"cohort": "store", **TRAIT},
    "simulate": {"cohort": "store", "regions": "1:1-2"},
    "write_covariates": {"path": "out.tsv"},
}


def test_every_keyword_has_a_description():
    assert set(DESCRIPTIONS) == set(ModelSpec.__annotations__)


@pytest.mark.parametrize("name", REQUIRED_ARGUMENTS)
def test_misspelt_keyword_gets_a_suggestion(name):
    with pytest.raises(ps.InputError, match=r"'covariate'\. Did you mean 'covariates'"):
        getattr(ps, name)(**REQUIRED_ARGUMENTS[name], covariate="age")


@pytest.mark.parametrize("name", REQUIRED_ARGUMENTS)
def test_help_and_studies_list_the_keywords(name):
    docstring = getattr(ps, name).__doc__
    call = inspect_function(name)
    for keyword in ("covar", "covariates", "missing_code"):
        assert f"\n{keyword}\n    {DESCRIPTIONS[keyword][:40]}" in docstring
        assert keyword in call.options
    assert set(call.required) == set(REQUIRED_ARGUMENTS[name]) - {"path"}
