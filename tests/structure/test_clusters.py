from unittest.mock import patch

import dask
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.cluster import hierarchy
from sklearn import metrics

import popstrat_dask as ps
from tests.helpers import run_popstrat
from tests.structure.synthetic import make_sample_ids


def simulate_clusters(sizes, seed=0):
    group = np.repeat(np.arange(len(sizes)), sizes)
    x = np.random.default_rng(seed).normal(size=(len(group), 2)) + 9 * np.c_[group, group % 2]
    names = make_sample_ids(range(len(x)))
    return pd.DataFrame({"iid": names, "PC1": x[:, 0], "PC2": x[:, 1]}), pd.Series(group, names)


@given(st.lists(st.tuples(st.integers(0, 4), st.sampled_from("abc")), min_size=2))
def test_rand_indices_match_scikit_learn(labels):
    a, b = map(list, zip(*labels, strict=True))
    expected = pytest.approx((metrics.rand_score(a, b), metrics.adjusted_rand_score(a, b)))
    assert ps.rand_indices(a, b) == expected
    assert ps.rand_indices(pd.crosstab(np.array(a), np.array(b))) == expected


def test_rand_indices_of_published_cross_table():
    """Table 7 of the rare-variant paper: ten subgroups in twelve clusters."""
    table = np.zeros((10, 12), int)
    table[:4, :2] = [[76, 14], [9, 27], [29, 13], [78, 14]]
    table[6:9, 2:6] = [[68, 1, 9, 0], [0, 38, 24, 5], [1, 0, 14, 9]]
    table[2, 6], table[4, 5:7], table[[5, 9], 7:] = 1, [3, 14], 1
    assert ps.rand_indices(table) == pytest.approx((0.812488, 0.408194), abs=1e-6)


@pytest.mark.parametrize("arguments", [([1, 2], [1]), ([1, 2],), ([[0.5, 1]],)])
def test_rand_indices_reject_malformed_input(arguments):
    with pytest.raises(ps.InputError):
        ps.rand_indices(*arguments)


@pytest.mark.parametrize("sizes", [[150], [90, 60, 30], [100, 100, 6]])
def test_bic_selects_true_groups_regardless_of_scale(sizes):
    pcs, group = simulate_clusters(sizes)
    pcs[["PC1", "PC2"]] *= 1e-4
    result = ps.cluster_samples(pcs, group, max_clusters=5)
    assert result.sample_cluster.values.tolist() == (group + 1).tolist()
    assert result.cross_table.values.tolist() == np.diag(sizes).tolist()
    assert result.adjusted_rand_index == 1


def test_duplicates_do_not_become_clusters():
    pcs, _ = simulate_clusters([80, 80])
    copies = pcs[:5].assign(iid=list("abcde"))
    assert ps.cluster_samples(pd.concat([pcs, copies]), max_clusters=8).sample_cluster.max() == 2


def test_large_cohort_is_fitted_on_subsample_and_all_samples_are_assigned():
    pcs, group = simulate_clusters([600, 400])
    full_bic = ps.cluster_samples(pcs, max_clusters=1).bic.values[0, 0]
    with (
        dask.config.set({"popstrat.mixture-fit-samples": 200, "popstrat.mixture-tree-samples": 50}),
        patch.object(hierarchy, "ward", wraps=hierarchy.ward) as ward,
    ):
        result = ps.cluster_samples(pcs, group, max_clusters=3)
    # The BIC of one spherical cluster is nearly proportional to the number of fitted samples.
    assert result.bic.values[0, 0] / full_bic == pytest.approx(200 / 1000, rel=0.1)
    assert len(ward.call_args.args[0]) == 50
    assert result.sample_cluster.values.tolist() == (group + 1).tolist()


def test_too_few_samples_raise_insufficient_data_error():
    with pytest.raises(ps.InsufficientDataError, match="at least 3 samples"):
        ps.cluster_samples(simulate_clusters([2])[0])
    with pytest.raises(ps.InsufficientDataError, match="at least 2 samples, got 1"):
        ps.rand_indices([1], [1])


def test_groups_command_recovers_populations(kg, shared, tmp_path):
    pcs = ps.pca(kg, n_pcs=2)
    ps.write_pca(pcs, tmp_path / "p")
    options = ["--pheno", shared / "data/kg/samples.tsv", "--out", tmp_path / "g"]
    run_popstrat("groups", tmp_path / "p.eigenvec", *options, "--group", "pop", "--max-clusters", 5)
    actual = pd.read_csv(tmp_path / "g.clusters.tsv", sep="\t")["cluster"]
    assert actual.tolist() == ps.cluster_samples(pcs, max_clusters=5).sample_cluster.values.tolist()
    table = pd.read_csv(tmp_path / "g.cross_table.tsv", sep="\t", index_col="group")
    assert table.idxmax(axis=1)[["CEU", "LWK", "YRI"]].is_unique
    assert table.loc["CEU"].max() == table.loc["LWK"].max() == 99
    assert (pd.read_csv(tmp_path / "g.anova.tsv", sep="\t")["r2"] > 0.9).all()
    assert "super_pop" in run_popstrat("groups", tmp_path / "p.eigenvec", *options, status=2).output
