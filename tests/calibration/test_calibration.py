import shlex
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import popstrat_dask as ps
from popstrat_dask.advice import OUTPUTS
from popstrat_dask.calibration import classification, confounding
from popstrat_dask.calibration.candidates import Candidate
from popstrat_dask.calibration.genome import split_genome
from popstrat_dask.calibration.trials import POWER, TYPE_I, UNCONFOUNDED, Cell
from popstrat_dask.execution.seeds import create_generator
from popstrat_dask.models.families import GAUSSIAN
from popstrat_dask.simulation.confounders import Gradient, SmallGroup
from tests.helpers import build_genotype_dataset, draw_random_codes, run_popstrat

CANDIDATES = [Candidate("", 0), *(Candidate("common", n) for n in (1, 5, 10))]


def classify_true_rates(type_i, power, unconfounded=0.05):
    """Return the verdicts and the advice for candidates with the specified true rates."""
    rng = np.random.default_rng(0)

    def draw_rejections(rates, regions):
        return (rng.random((1, 1, regions, 2000)) < np.reshape(rates, (-1, 1, 1, 1))).astype(float)

    cells = {
        Cell(TYPE_I, UNCONFOUNDED, "ordinary"): draw_rejections([unconfounded] * 4, 2),
        Cell(TYPE_I, "groups", "ordinary"): draw_rejections(type_i, 2),
        Cell(POWER, UNCONFOUNDED, "ordinary"): draw_rejections(power, 1),
        Cell(POWER, "groups", "ordinary"): draw_rejections(power, 1),
    }
    rates = classification.tabulate_rates(cells, CANDIDATES, ["ssu"])
    table = classification.classify_candidates(rates, cells, CANDIDATES, 0.05)
    return table["verdict"].tolist(), classification.format_advice(table, rates, 0.05)


def test_simplest_valid_candidate_without_power_loss_is_recommended():
    verdicts, advice = classify_true_rates([0.5, 0.1, 0.05, 0.05], [0.9, 0.6, 0.5, 0.52])
    assert verdicts == ["inflated", "inflated", "recommended", "also fine"]
    assert advice.startswith("Use 5 common-variant PCs.")
    verdicts, _ = classify_true_rates([0.5, 0.05, 0.05, 0.05], [0.5, 0.3, 0.5, 0.1])
    assert verdicts == ["inflated", "loses power", "recommended", "loses power"]


def test_advice_reports_that_no_candidate_controls_type_i_error():
    verdicts, advice = classify_true_rates([0.5, 0.3, 0.2, 0.1], [0.5] * 4)
    assert set(verdicts) == {"inflated"}
    assert advice.startswith("None of the 4")


def test_inflation_without_confounding_does_not_reject_candidates():
    assert classify_true_rates([0.09] * 4, [0.5] * 4, unconfounded=0.09)[0][0] == "recommended"


def test_regions_that_share_a_trait_do_not_narrow_the_interval():
    single_region = (np.random.default_rng(0).random((1, 1000)) < 0.1).astype(float)
    assert classification._estimate_rate(single_region)[:3] == pytest.approx(
        classification._estimate_rate(single_region[[0] * 5])[:3]
    )


@given(st.integers(0, 999), st.integers(1, 30))
def test_small_group_is_a_sample_and_its_nearest_neighbours(seed, size):
    axes = np.random.default_rng(seed).normal(size=(60, 3))
    centre = axes[create_generator(seed, "x").integers(60)]
    nearest = np.argsort(np.linalg.norm(axes - centre, axis=1))[:size]
    assert set(
        np.flatnonzero(SmallGroup(axes, size).draw_patterns([create_generator(seed, "x")]))
    ) == set(nearest)


@given(st.integers(0, 999), st.floats(0.05, 0.8))
def test_null_traits_keep_the_real_values_and_have_the_stated_confounding(seed, strength):
    rng = np.random.default_rng(seed)
    y, axis = rng.normal(size=2000), rng.normal(size=(2000, 1))
    base_scenario = confounding.build_unconfounded_scenario(y, GAUSSIAN)
    scenario = replace(base_scenario, confounder=Gradient(axis), strength=strength)
    trait = scenario.draw_traits(seed, [0])[0]
    assert np.array_equal(np.sort(trait), np.sort(y))
    assert confounding.estimate_strength(trait, axis) == pytest.approx(strength, abs=0.06)


@pytest.mark.parametrize("contigs", [("1",), ("1", "2"), tuple("1234567")])
def test_no_confounding_variant_is_tested_or_adjusted_for(contigs):
    cohort = ps.open_cohort(
        build_genotype_dataset(draw_random_codes(0, m=2100, n=120), contigs=contigs)
    )
    split = split_genome(cohort, ps.read_regions("1:30000-33000"), 0)
    held_out_indices = set(split.held_out.resolve_selection().index)
    regions = [*split.region_pool, *split.named_regions.values()]
    tested = set(split.tested.index[np.concatenate([region.rows for region in regions])])
    assert len(held_out_indices) > 150
    assert len(split.named_regions) == 1
    for other_indices in (
        tested,
        split.retained.resolve_selection().index,
        split.for_kinship.resolve_selection().index,
    ):
        assert not held_out_indices & set(other_indices)


def test_kg_needs_pcs_but_not_ten_from_unpruned_variants(kg, shared, tmp_path, monkeypatch):
    data, out = shared / "data/kg", tmp_path / "my results"
    monkeypatch.chdir(tmp_path)
    run_popstrat("pca", kg.store.url, "--maf-class", "low", "--no-prune", "--out", "unpruned")
    process = run_popstrat(
        "calibrate", kg.store.url, "--pheno", data / "samples.tsv", "--trait", "status",
        "--covariates", "age,sex", "--regions", data / "regions_low.bed", "--tests", "ssu",
        "--pcs", "unpruned.eigenvec", "--replicates", 200, "--out", out,
    )  # fmt: skip
    table = pd.read_csv(out / "candidates.tsv", sep="\t", index_col="candidate")
    assert table.loc["no adjustment", "verdict"] == "inflated"
    assert table.loc["10 given PCs", "verdict"] == "loses power"
    assert "R2" in table.loc["10 given PCs", "reason"]
    assert "Do not use the 10 given PCs" in process.stdout
    assert "Do not use the 10 given PCs" in (out / "report.html").read_text()
    command = shlex.split((out / "advice.txt").read_text().splitlines()[-1])
    assert "PCs used" in run_popstrat(*command[1:], "--p-value", "asymptotic").stderr
    assert len(pd.read_csv("hits.tsv", sep="\t")) == 6


def test_mice_need_the_mixed_model(mouse, shared):
    pheno = shared / "data/mouse/pheno.tsv"
    result = ps.calibrate(mouse, pheno=pheno, trait="p1", replicates=200)
    assert result.advice.startswith("Use a mixed model.")
    assert list(result.adjustment) == ["kinship"]


def test_a_homogeneous_cohort_needs_no_pcs(tmp_path):
    synthetic = ps.synthetic_cohort(tmp_path, kind="homogeneous", n_samples=300)
    result = ps.calibrate(synthetic.cohort, pheno=synthetic.samples, trait="sbp", replicates=300)
    assert result.adjustment == {}
    assert "needs no adjustment" in repr(result)


def test_fine_structure_requires_rare_variant_pcs(tmp_path):
    synthetic = ps.synthetic_cohort(tmp_path, kind="fine", n_samples=1500)
    result = ps.calibrate(
        synthetic.cohort, pheno=synthetic.samples, trait="sbp", replicates=400, tests="ssu"
    )
    by_source = result.candidates.groupby("source")["verdict"].agg(set)
    assert by_source["common"] == {"inflated"}
    assert by_source["rare"] & {"recommended", "also fine"}
    assert result.adjustment["pcs"].sizes["components"] == result.adjustment["n_pcs"] >= 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"replicates": 20}, "200 to"),
        ({"alpha": 1e-6}, "alpha"),
        ({"strength": 1}, "strength"),
        ({"tests": "erec"}, "asymptotic"),
        ({"group": "one"}, "1 different labels"),
        ({"keep": ["s1", "s2", "s3", "s4"]}, "needs 100 samples"),
        ({"out": "existing"}, "Cannot replace"),
    ],
)
def test_invalid_options_raise_input_error_and_overwrite_nothing(
    tmp_path, monkeypatch, options, message
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "existing").mkdir()
    (tmp_path / "existing/report.html").write_text("user data")
    cohort = build_genotype_dataset(draw_random_codes(0, n=120))
    sample_table = pd.DataFrame({"IID": cohort.sample_id, "y": np.arange(120) / 7, "one": "a"})
    with pytest.raises(ps.InputError, match=message):
        ps.calibrate(cohort, pheno=sample_table, trait="y", **options)
    assert (tmp_path / "existing/report.html").read_text() == "user data"


@pytest.mark.parametrize(
    ("out", "name", "text"),
    [
        ("~/results", "report.html", "user data"),
        ("results", "calibration.json", '{"instrument": "user data"}'),
        ("results", "calibration.json", "user data"),
        ("results", "figures/power.png", "user data"),
    ],
)
def test_user_file_is_not_treated_as_calibration_output(tmp_path, monkeypatch, out, name, text):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "results/figures").mkdir(parents=True)
    (tmp_path / "results" / name).write_text(text)
    with pytest.raises(ps.InputError, match="Cannot replace"):
        ps.calibrate("unread.vcz", pheno="unread.tsv", trait="y", out=out)


def test_previous_calibration_and_unrelated_figures_pass_output_validation(tmp_path):
    (tmp_path / "figures").mkdir()
    (tmp_path / "figures/user.png").write_text("user data")
    with pytest.raises(ps.InputError, match="no store"):
        ps.calibrate("absent.vcz", pheno="unread.tsv", trait="y", out=tmp_path)
    with OUTPUTS.stage_files(tmp_path) as staging_directory:
        (staging_directory / "report.html").write_text("previous report")
    assert (tmp_path / "report.html").exists()
    with pytest.raises(ps.InputError, match="no store"):
        ps.calibrate("absent.vcz", pheno="unread.tsv", trait="y", out=tmp_path)
