"""The steps that only studies have, against references, and small built-in studies."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import xarray as xr
from scipy import stats

import popstrat_dask as ps
from popstrat_dask.models.families import BINOMIAL
from popstrat_dask.simulation.scenarios import PAPER_LOG_ODDS, Scenario
from popstrat_dask.study import papers
from popstrat_dask.study.plan import BUILT_IN_DIRECTORY
from popstrat_dask.study.tables import best, table
from tests.association.reference import from_dense
from tests.helpers import build_genotype_dataset, draw_random_codes

CODES = draw_random_codes(3, m=300, n=200)
GROUPS = pd.DataFrame({"IID": [f"s{i}" for i in range(200)], "group": ["A", "B"] * 100})
REGION = "1:1-6000"  # the first 60 variants


def select_minor_counts(codes, low, high):
    minor = np.where(codes.mean(axis=1, keepdims=True) > 1, 2 - codes, codes).astype(float)
    maf = minor.sum(axis=1) / (2 * codes.shape[1])
    return minor[(low <= maf) & (maf < high)]


def test_table_preserves_order_and_rejects_duplicate_rows():
    long = pd.DataFrame(
        {"test": list("zzaaz"), "n": [10, 2, 10, 2, 10], "set": list("xxxxy"), "rate": range(5)}
    )
    wide = table(long, rows="test", columns="n", values="rate", where={"set": "x"})
    assert wide.to_dict("list") == {"test": ["z", "a"], "n=10": [0, 2], "n=2": [1, 3]}
    with pytest.raises(ps.InputError, match="Several rows have the same test, n"):
        table(long, rows="test", columns="n", values="rate")
    with pytest.raises(ps.InputError, match="No row has n 3"):
        table(long, rows="test", values="rate", where={"n": "3"})
    with pytest.raises(ps.InputError, match="Did you mean 'rate'"):
        table(long, rows="test", values="rat")


def test_best_and_table_accept_grid_cells():
    cells = {
        name: xr.Dataset({"rand": value}, attrs={"account": {}})
        for name, value in {"a": 0.2, "b": 0.9, "c": 0.5}.items()
    }
    assert best(cells, by="rand").attrs["account"] == {"highest rand": "b"}
    assert table(cells, rows="label", values="rand")["rand"].tolist() == [0.2, 0.9, 0.5]


@pytest.mark.parametrize(("ld", "start"), [("weak", 75), ("moderate", 10), ("strong", 0)])
def test_example_region_is_most_differentiated_in_ld_class(ld, start):
    rank = np.arange(101)
    windows = pd.DataFrame({"region": rank.astype(str), "chrom": "1", "start": rank, "end": 999})
    windows = windows.assign(n_variants=19, neg_log_10_p_value=200 - rank, mean_r2=1 / (1 + rank))
    assert papers.example_region(windows, name="R", ld=ld)["start"].tolist() == [start]


def test_example_region_accepts_explicit_regions():
    result = papers.example_region({"R1": "1:5-9", "R2": "2:10-20"}, name="R2")
    assert result.to_numpy().tolist() == [["R2", "2", 10, 20]]
    assert papers.example_region("3:1-2", name="R3")["region"].tolist() == ["R3"]


@pytest.mark.parametrize(
    ("contigs", "expected_contigs"), [(("1", "2", "X"), {"2"}), (("1",), {"1"})]
)
def test_other_chromosomes_falls_back_to_all_autosomes(contigs, expected_contigs):
    cohort = papers.other_chromosomes(build_genotype_dataset(CODES, contigs), regions="chr1:1-6000")
    assert set(ps.variants(cohort)["chrom"]) == expected_contigs


def test_ld_by_group_is_that_of_the_pooled_variants():
    result = papers.ld_by_group(
        build_genotype_dataset(CODES), REGION, pheno=GROUPS, group="group", maf_class="low"
    )
    low = select_minor_counts(CODES[:60], 0.01, 0.05)
    for group_index, r2 in enumerate(result["group_r2"].to_numpy()):
        expected = pd.DataFrame(low[:, group_index::2].T).corr().to_numpy() ** 2
        np.testing.assert_allclose(r2, expected, atol=1e-12)


def test_group_score_matches_statsmodels():
    pcs = ps.pca(build_genotype_dataset(CODES), n_pcs=3, maf_class="low", prune=False)
    result = papers.group_score(
        build_genotype_dataset(CODES),
        REGION,
        pcs=pcs,
        causal=4,
        effects="0,1",
        replicates=71,
        maf_class="low",
    ).iloc[0]
    g, z = (
        select_minor_counts(CODES[:60], 0.01, 0.05).T,
        sm.add_constant(pcs["sample_eigenvector"].values),
    )
    traits = Scenario(BINOMIAL, 200, PAPER_LOG_ODDS, causal=4, effects=(0, 1)).draw_traits(
        0, range(71), from_dense(g)
    )
    tests = [stats.pearsonr(z @ sm.Logit(y, z).fit(disp=0).params, g.sum(1)) for y in traits]
    assert result["r2_score"] == pytest.approx(np.median([r**2 for r, _ in tests]), rel=1e-5)
    assert result["p_value"] == pytest.approx(np.median([p for _, p in tests]), rel=1e-4)
    assert result["r2_pcs"] == pytest.approx(sm.OLS(g.sum(1), z).fit().rsquared)


def test_eigenvalues_are_those_of_the_centred_matrix():
    common = select_minor_counts(CODES, 0.05, 1)
    ibs = 1 - np.abs(common[:, :, None] - common[:, None]).mean(axis=0) / 2
    centre = np.eye(200) - 1 / 200
    values = np.linalg.eigvalsh(centre @ ibs @ centre)[::-1]
    result = papers.eigenvalues(build_genotype_dataset(CODES), matrix="ibs")
    np.testing.assert_allclose(result["eigenvalue"][:50], values[:50], rtol=1e-4)
    assert result["cumulative_variance"][24] == pytest.approx(
        values[:25].sum() / values.sum(), 1e-5
    )
    assert result["n_above_1"][0] == (values > 1).sum() > 0


def run_small(name, tmp_path, n_samples, **settings):
    """Run a built-in study on a smaller synthetic cohort, and return a reader of its tables."""
    file, out = tmp_path / "study.yaml", tmp_path / "out"
    size = f"synthetic_cohort: {{n_samples: {n_samples}, n_chromosomes: 4, length: 600000, "
    file.write_text(
        (BUILT_IN_DIRECTORY / f"{name}.yaml").read_text().replace("synthetic_cohort: {", size)
    )
    assert set(ps.run_study(file, out, settings=settings)["status"]) == {"made"}
    assert set(ps.run_study(file, out, settings=settings)["status"]) == {"kept"}
    return out, lambda name: pd.read_csv(out / "tables" / f"{name}.tsv", sep="\t")


def list_numbers(out, kind, suffix):
    return [int(path.stem[-1]) for path in sorted(out.glob(f"{kind}s/{kind}_?.{suffix}"))]


def test_rare_variant_paper_writes_all_tables_and_figures(tmp_path):
    out, read_table = run_small("rare-variant-paper", tmp_path, 200, replicates=40, bootstrap=39)
    assert list_numbers(out, "table", "tsv") == [1, 2, 3, 4, 5, 6, 7, 8]
    assert list_numbers(out, "figure", "pdf") == [1, 2, 3, 4, 5]
    assert read_table("table_1")["samples"].tolist() == [40, 40, 60, 60]
    ssu = read_table("table_2").query("test == 'ssu'")
    assert ssu["bootstrap, n_pcs=0"].min() > 0.5
    assert ssu["bootstrap, n_pcs=1"].max() < 0.2
    assert [len(read_table(f"table_{i}")) for i in (3, 4, 5, 6, 8)] == [40, 16, 40, 20, 9]
    assert read_table("table_3")["n_pcs=0"].equals(read_table("table_5")["n_pcs=0"])
    assert read_table("table_7").set_index("groups").sum(axis=1).tolist() == [40, 40, 60, 60]


def test_relatedness_paper_writes_all_tables_and_figures(tmp_path):
    out, read_table = run_small("relatedness-paper", tmp_path, 240, n_pcs=5)
    assert list_numbers(out, "table", "tsv") == [1, 2, 3]
    assert list_numbers(out, "figure", "pdf") == [1, 2, 3, 4]
    assert read_table("table_1")["method"].tolist() == [
        "none",
        "PCA.V",
        "PCA.IBS",
        "EMMAX",
        "EMMAX",
    ]
    assert len(read_table("table_3")) == 6


def test_association_study_writes_gene_and_variant_tests(tmp_path):
    out, read_table = run_small("association", tmp_path, 200, kinship="$relatedness", n_pcs=2)
    assert set(read_table("gene_tests")["test"]) == {"ssu", "burden", "skat"}
    assert pd.read_csv(out / "steps/variant_tests.tsv", sep="\t")["p_value"].between(0, 1).all()


def test_calibrate_is_a_step(tmp_path):
    (tmp_path / "study.yaml").write_text(
        "steps:\n  data:\n"
        "    synthetic_cohort: {n_samples: 150, n_chromosomes: 6, length: 300000}\n"
        "  advice:\n    caption: Candidates.\n"
        "    calibrate: {cohort: $data.cohort, pheno: $data.samples, trait: sbp, replicates: 50,"
        " alpha: 0.2, tests: burden}\n"
    )
    result = ps.load(ps.run_study(tmp_path / "study.yaml", tmp_path / "out")["file"].iloc[-1])
    assert result.attrs["account"]["advice"][:20] in (tmp_path / "out/report.html").read_text()
    assert len(result) > 5
