import numpy as np
import pandas as pd
import pytest

import popstrat_dask as ps
from popstrat_dask.report.relatedness_figures import agreement_figure, comparison_qq_figure
from tests.association import reference_fits
from tests.helpers import build_genotype_dataset, run_popstrat, write_plink

SIZES = {"n_pcs": 4, "n_variants": 300, "n_null": 200, "r2": 0.3}


@pytest.fixture(scope="module")
def study():
    rng = np.random.default_rng(0)
    codes, k = reference_fits.simulate_sibships(0, [6] * 50, rng.choice([0.006, 0.3], 1200))
    y = np.linalg.cholesky(k.toarray()) @ rng.normal(size=300) + rng.normal(0, 0.3, 300)
    return codes, reference_fits.make_sample_table(y, status=y > 0.5)[20:]


@pytest.fixture(scope="module")
def result(study):
    return ps.compare_adjustments(
        build_genotype_dataset(study[0]), pheno=study[1], trait="y", **SIZES
    )


def test_each_row_is_the_scan_that_a_user_would_run(study, result):
    cohort, tested = (
        build_genotype_dataset(study[0]),
        [f"v{j}" for j in result["variant_index"].values],
    )
    rare = {"maf_class": "rare", "n_variants": 300}
    paper = {"n_pcs": 4, "r2": 0.3, "refit": False}
    pruned = ps.prune(cohort, maf_class="rare", r2=0.3)
    adjustments = {
        "none": {},
        "PCA.V, rare": {"pcs": ps.pca(cohort, matrix="cov", **paper, **rare)},
        "PCA.IBS, common": {"pcs": ps.pca(cohort, matrix="ibs", n_variants=300, **paper)},
        "EMMAX, rare": {"kinship": ps.kinship(cohort, matrix="ibs", extract=pruned, **rare)},
        "EMMAX, common, unpruned": {"kinship": ps.kinship(cohort, matrix="ibs")},
    }
    assert (len(tested), result.sizes["adjustments"]) == (200, 8)
    for name, options in adjustments.items():
        scan = ps.gwas(cohort, pheno=study[1], trait="y", extract=tested, **options)
        row, p = result.sel(adjustments=name), scan["p_value"]
        np.testing.assert_allclose(row["p_value"], p, rtol=1e-4)
        np.testing.assert_allclose(row["beta"], scan["beta"], rtol=1e-4)
        actual = [float(row[name]) for name in ("p_q1", "share_below_0.05", "lambda")]
        assert actual == pytest.approx([p.quantile(0.25), (p < 0.05).mean(), ps.inflation(p)], 1e-4)


def test_the_figures_show_the_results(result):
    qq, pairs = comparison_qq_figure(result), agreement_figure(result, "rare")
    assert [len(ax.get_legend().get_texts()) for ax in qq.axes] == [1, 3, 3, 1]
    assert f"{float(result['lambda'][0]):.2f}" in qq.axes[0].get_legend().get_texts()[0].get_text()
    expected = result["beta"].sel(adjustments=["PCA.IBS, rare", "EMMAX, rare"])
    np.testing.assert_array_equal(pairs.axes[-1].lines[-1].get_data(), expected)


def test_the_command_reports_adjustments_skipped_without_rare_variants(study, tmp_path):
    codes, table = study
    store, pheno = tmp_path / "c.vcz", tmp_path / "pheno.tsv"
    ps.import_genotypes(write_plink(codes[codes.mean(1) > 0.2], tmp_path / "c"), store)
    table.to_csv(pheno, sep="\t", index=False)
    flags = ["--pheno", pheno, "--trait", "status", "--n-pcs", 3, "--out", tmp_path / "out"]
    assert "not compared: rare variants" in run_popstrat("compare", store, *flags).output
    methods = pd.read_table(tmp_path / "out.tsv")["method"].tolist()
    assert methods == ["none", "PCA.V", "PCA.IBS", "EMMAX", "EMMAX", "logistic mixed"]
    assert {path.name for path in tmp_path.glob("out*png")} == {"out.qq.png", "out.common.png"}
