import pandas as pd
import pytest

import popstrat_dask as ps

SMALL_OPTIONS = {"n_samples": 80, "n_chromosomes": 3, "length": 300_000}


def test_cohort_is_determined_by_seed_and_not_overwritten_by_default(tmp_path):
    first, repeated, other = (
        ps.synthetic_cohort(tmp_path / name, seed=seed, **SMALL_OPTIONS)
        for name, seed in [("a", 1), ("b", 1), ("c", 2)]
    )
    assert ps.variants(first.cohort).equals(ps.variants(repeated.cohort))
    assert first.samples.read_text() == repeated.samples.read_text() != other.samples.read_text()
    with pytest.raises(ps.InputError, match="exists"):
        ps.synthetic_cohort(tmp_path / "a", **SMALL_OPTIONS)


def test_the_first_pc_splits_the_continents(tmp_path):
    synthetic = ps.synthetic_cohort(tmp_path, n_samples=100)
    pc1 = pd.Series(ps.pca(synthetic.cohort).sample_eigenvector.values[:, 0])
    continent = pd.read_csv(synthetic.samples, sep="\t")["super_pop"]
    assert (pc1 > pc1.mean()).groupby(continent).mean().sort_values().tolist() == [0, 1]


def test_families_have_eight_members(tmp_path):
    synthetic = ps.synthetic_cohort(tmp_path, kind="families", n_samples=80, n_chromosomes=30)
    pairs = ps.related_pairs(synthetic.cohort, threshold=0.177)
    family = pairs[["iid_1", "iid_2"]].map(lambda iid: (int(iid[1:]) - 1) // 8)
    assert (family["iid_1"] == family["iid_2"]).all()
    assert len(pairs) > 0.8 * 10 * (12 + 15)  # parent and child, and siblings


def test_existing_file_in_tilde_directory_is_not_overwritten(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "samples.tsv").write_text("user data")
    with pytest.raises(ps.InputError, match="exists"):
        ps.synthetic_cohort("~", n_samples=50, n_chromosomes=1, length=50_000)
    assert (tmp_path / "samples.tsv").read_text() == "user data"
