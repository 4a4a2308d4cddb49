from unittest.mock import patch

import dask
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import popstrat_dask as ps
from popstrat_dask.structure import relatives, similarity
from tests.helpers import (
    build_genotype_dataset,
    draw_random_codes,
    run_external_program,
    run_popstrat,
)
from tests.structure.synthetic import simulate_children, simulate_populations

SMALL_TILES = {"popstrat.single-tile-max-samples": 64, "popstrat.tile-size": 64}


@pytest.fixture(scope="module")
def pedigree_codes():
    """140 founders of two populations, then two siblings, a grandchild and a duplicate."""
    codes = simulate_populations(0, m=4000, n=140, fst=0.2)
    siblings = simulate_children(1, codes[:, [0, 0]], codes[:, [2, 2]])
    grandchild = simulate_children(2, siblings[:, [0]], codes[:, [4]])
    codes = np.hstack([codes, siblings, grandchild, codes[:, [1]]])
    return np.where(np.random.default_rng(3).random(codes.shape) < 0.01, 3, codes)


def test_degrees_of_a_pedigree(pedigree_codes):
    table = ps.related_pairs(build_genotype_dataset(pedigree_codes), threshold=0.0884).set_index(
        ["iid_1", "iid_2"]
    )
    first = [(0, 140), (2, 140), (0, 141), (2, 141), (140, 141), (140, 142), (4, 142)]
    expected = {(1, 143): "duplicate"} | dict.fromkeys(first, "first")
    expected |= dict.fromkeys([(0, 142), (2, 142), (141, 142)], "second")
    assert table["degree"].to_dict() == {(f"s{i}", f"s{j}"): d for (i, j), d in expected.items()}
    assert table["ibs0"]["s0", "s140"] == 0 < table["ibs0"]["s140", "s141"]


@given(st.integers(0, 99), st.sampled_from([0.01, 0.1]), st.sampled_from([0, 0.03]))
def test_pairs_are_the_entries_of_the_matrix(seed, threshold, missing):
    cohort = build_genotype_dataset(draw_random_codes(seed, 200, 70, missing), chunk=90)
    matrix = ps.kinship(cohort, matrix="king", maf_class="all")
    table = ps.related_pairs(cohort, threshold=threshold, maf_class="all")
    i, j = (table[side].str[1:].astype(int) for side in ("iid_1", "iid_2"))
    assert len(table) == np.triu(matrix.similarity >= threshold, 1).sum()
    np.testing.assert_array_equal(table["kinship"], matrix.similarity.values[i, j])
    np.testing.assert_array_equal(table["n_variants"], matrix.n_variants.values[i, j])


def test_screening_in_tiles_finds_the_same_pairs(pedigree_codes):
    cohort = build_genotype_dataset(pedigree_codes, chunk=1500)
    expected = ps.related_pairs(cohort, threshold=0.177)
    with (
        dask.config.set(SMALL_TILES),
        patch.object(relatives, "_search_tiles", wraps=relatives._search_tiles) as search,
    ):
        pd.testing.assert_frame_equal(ps.related_pairs(cohort, threshold=0.177), expected)
    assert [len(call.args[0]) for call in search.call_args_list] == [1654]


def test_an_interrupted_search_resumes(pedigree_codes, monkeypatch, tmp_path):
    cohort = ps.open_cohort(build_genotype_dataset(pedigree_codes))
    expected = ps.related_pairs(cohort)
    with (
        dask.config.set(SMALL_TILES | {"popstrat.checkpoint-after": 0}),
        patch.object(relatives, "_count_pair_genotypes", side_effect=RuntimeError("interrupted")),
        pytest.raises(RuntimeError, match="interrupted"),
        ps.checkpoint(tmp_path / "pairs"),
    ):
        ps.related_pairs(cohort)
    monkeypatch.setattr(similarity, "PairSums", lambda *_, **__: pytest.fail("tile recomputed"))
    with dask.config.set(SMALL_TILES), ps.checkpoint(tmp_path / "pairs"):
        pd.testing.assert_frame_equal(ps.related_pairs(cohort), expected)


def test_related_pairs_match_plink_king(trios, shared, program, tmp_path):
    run_popstrat(
        "relatives", trios.store.url, "--threshold", 0.177, "--out", tmp_path / "pairs.tsv"
    )
    actual = pd.read_csv(tmp_path / "pairs.tsv", sep="\t")
    assert len(actual) == 285
    flags = ["--make-king-table", "--king-table-filter", 0.177, "--threads", 1, "--out", "plink"]
    run_external_program(
        program("plink2"), "--bfile", shared / "data/trios/trios", *flags, cwd=tmp_path
    )
    expected = pd.read_csv(tmp_path / "plink.kin0", sep="\t")
    assert set(zip(actual.iid_1, actual.iid_2, strict=True)) == set(
        zip(expected.IID2, expected.IID1, strict=True)
    )


def test_no_relatives_is_an_empty_table():
    table = ps.related_pairs(build_genotype_dataset(simulate_populations(1, n=40)), threshold=0.1)
    assert table.empty
    assert table.attrs["account"]["related pairs"] == 0


def test_sparse_kinship_captures_relatedness_and_not_ancestry(pedigree_codes, tmp_path):
    result = ps.sparse_kinship(build_genotype_dataset(pedigree_codes), threshold=0.0884)
    ps.write_gcta(result, tmp_path / "k")
    king = ps.kinship(build_genotype_dataset(pedigree_codes), matrix="king").similarity.values
    assert (
        ps.kinship(build_genotype_dataset(pedigree_codes)).similarity[6, 8] > 0.15
    )  # unrelated, of one population
    for source in (result, tmp_path / "k", tmp_path / "k.grm.sp"):
        stored = ps.read_kinship(source)
        matrix = stored.take(np.arange(144))
        assert (stored.kind, stored.sparse, matrix.nnz) == ("sparse", True, 144 + 2 * 11)
        np.testing.assert_allclose(matrix.toarray(), np.where(king >= 0.0884, 2 * king, 0), 1e-6)


def test_sparse_command(trios, tmp_path):
    arguments = ["kinship", trios.store.url, "--out", tmp_path / "k", "--threshold", 0.177]
    assert "requires --sparse" in run_popstrat(*arguments, status=2).output
    assert "Omit" in run_popstrat(*arguments, "--sparse", "--matrix", "ibs", status=2).output
    run_popstrat(*arguments, "--sparse")
    assert len((tmp_path / "k.grm.sp").read_text().splitlines()) == 433 + 285


@given(st.sets(st.tuples(st.integers(0, 29), st.integers(0, 29)).filter(lambda p: p[0] < p[1])))
def test_unrelated_set_is_maximal_independent_set(pairs):
    first, second = np.array(list(pairs), int).reshape(-1, 2).T
    is_selected = relatives.select_unrelated(
        30, relatives.Pairs(first, second, np.ones(len(pairs)))
    )
    assert not (is_selected[first] & is_selected[second]).any()
    assert {*first[is_selected[second]], *second[is_selected[first]]} == set(
        np.flatnonzero(~is_selected)
    )


def test_parents_are_selected_over_their_child():
    trio = relatives.Pairs(np.array([0, 0]), np.array([1, 2]), np.ones(2))
    assert relatives.select_unrelated(3, trio).tolist() == [False, True, True]


@pytest.mark.parametrize("threshold", [0, 0.6, np.nan])
def test_out_of_range_threshold_raises(threshold):
    with pytest.raises(ps.InputError, match="threshold"):
        ps.related_pairs(build_genotype_dataset(draw_random_codes(0)), threshold=threshold)
