import json
import shutil

import numpy as np
import pandas as pd
import pytest
import zarr
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import popstrat_dask as ps
from popstrat_dask.kernels.blocks import to_codes
from tests.helpers import (
    as_float,
    build_genotype_dataset,
    draw_random_codes,
    render_account,
    run_popstrat,
    write_plink,
)

CODES = draw_random_codes(7, m=300, n=260, missing=0.02)


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    bed = write_plink(CODES, folder / "c", contigs=("1", "2", "X"))
    return ps.import_genotypes(bed, folder / "c.vcz", chunk_size=32)


@pytest.fixture
def copy(stored, tmp_path):
    return shutil.copytree(stored.store.url, tmp_path / "copy.vcz", copy_function=shutil.copy)


def ids(rows):
    return [f"s{i}" for i in rows]


@given(st.integers(0, 999), st.integers(2, 260), st.sampled_from(["store", None, 7]))
def test_counts_and_the_minor_allele_follow_the_selection(stored, seed, n, source):
    rows = np.sort(np.random.default_rng(seed).choice(260, n, replace=False))
    cohort = (
        stored if source == "store" else ps.open_cohort(build_genotype_dataset(CODES, chunk=source))
    )
    selection = cohort.select(keep=ids(rows[::-1])).resolve_selection()
    g = as_float(CODES[:, rows])
    used = [
        j for j, x in enumerate(g) if np.isnan(x).mean() <= 0.05 and len(set(x[~np.isnan(x)])) > 1
    ]
    p = np.nanmean(g[used], axis=1) / 2
    assert selection.index.tolist() == used
    assert_allclose(selection.maf, np.minimum(p, 1 - p))
    minor = np.where(p[:, None] > 0.5, 2 - g[used], g[used])
    assert_array_equal(as_float(to_codes(selection.read_calls())), minor)
    dropped = sum(
        n
        for line, n in render_account(selection.summary_entries).items()
        if line.startswith("variants dropped")
    )
    assert dropped + len(used) == 300


@pytest.mark.parametrize("name", ["kg", "kg_from_vcf"])
def test_real_classes(request, tmp_path, name):
    cohort = request.getfixturevalue(name)
    assert ps.maf_classes(cohort).n_variants.values.tolist() == [15_715, 10_867, 19_559]
    done = run_popstrat("variants", cohort.store.url, "--out", tmp_path / "v.tsv")
    table = pd.read_csv(tmp_path / "v.tsv", sep="\t")
    assert " ".join(table.columns[:9]) == "variant_id chrom pos ref alt mac maf maf_class call_rate"
    counts = table["maf_class"].value_counts().to_dict()
    assert counts == {"common": 15_715, "low": 10_867, "rare": 19_559}
    assert "variants used: 46,141" in done.stderr


def test_class_borders_are_exact_for_either_allele():
    codes = (np.arange(300) < np.array([[5], [6], [29], [30]])).astype(np.uint8)
    for coded in (codes, 2 - codes):
        assert ps.variants(build_genotype_dataset(coded))["maf_class"].tolist() == [
            "rare",
            "low",
            "low",
            "common",
        ]


def test_every_filter_is_counted_once():
    codes = np.tile(np.arange(100) % 3, (9, 1)).astype(np.uint8)
    codes[0], codes[1], codes[2] = 0, 1, 3
    codes[3, :6], codes[4, :5], codes[5, 2:] = 3, 3, 0
    cohort = build_genotype_dataset(codes)
    cohort["filter_id"] = ("filters", ["PASS", "LowQual"])
    cohort["variant_filter"] = (("variants", "filters"), np.eye(2, dtype=bool)[[0] * 8 + [1]])
    table = ps.variants(cohort, min_mac=2)
    assert table["variant_id"].tolist() == ["v4", "v6", "v7"]
    assert {k: n for k, n in table.attrs["account"].items() if "dropped" in k} == {
        "variants dropped: failed FILTER": 1,
        "variants dropped: missing in over 5% of samples": 2,
        "variants dropped: no variation": 2,
        "variants dropped: minor allele count below 2": 1,
    }
    assert len(ps.variants(cohort, keep_failed=True, max_missing=0.06)) == 6
    everything = ps.variants(cohort, unfiltered=True, min_mac=2)
    assert np.flatnonzero(everything["used"]).tolist() == [4, 6, 7]


def test_samples_with_few_calls_can_be_dropped():
    codes = CODES.copy()
    codes[:100, [3, 9]] = 3
    cohort = ps.open_cohort(build_genotype_dataset(codes)).select(max_sample_missing=0.2)
    assert set(ids(range(260))) - set(cohort.samples["iid"]) == {"s3", "s9"}
    assert cohort.account["samples dropped: missing at over 20% of variants"] == 2


def test_selections_intersect(stored):
    first = stored.select(maf_class="low,rare", chrom="chr1,23", keep=ids(range(200)))
    table = ps.variants(first, maf_class="low,common", chrom="1-2", keep=ids(range(50, 260)))
    assert (set(table["maf_class"]), set(table["chrom"])) == ({"low"}, {"1"})
    assert table.attrs["account"]["samples used"] == 150


def test_the_alleles_of_a_site_are_separate_variants():
    cohort = build_genotype_dataset(np.zeros((1, 4), np.uint8)).drop_vars("variant_allele")
    cohort["variant_allele"] = (("variants", "alleles"), [["A", "C", "G", ""]])
    cohort["call_genotype"][0] = [[0, 1], [2, 2], [1, 2], [0, 0]]
    assert ps.variants(cohort)[["alt", "mac"]].values.tolist() == [["C", 2], ["G", 3]]
    assert ps.variants(cohort, extract=["v0"])["alt"].tolist() == ["C", "G"]
    assert ps.variants(cohort, extract=["chr1:100:A:G", "rs0"])["alt"].tolist() == ["G"]


def test_haploid_calls_count_one_allele_in_any_subset(tmp_path):
    header = "##fileformat=VCFv4.2\n##contig=<ID=X>\n"
    header += '##FORMAT=<ID=GT,Number=1,Type=String,Description="">\n'
    lines = ["#CHROM POS ID REF ALT QUAL FILTER INFO FORMAT a b c d e"]
    lines += ["X 5 . A C . . . GT 1 0 0/1 0/0 1/."]
    (tmp_path / "x.vcf").write_text(header + "\n".join(lines).replace(" ", "\t") + "\n")
    cohort = ps.import_genotypes(tmp_path / "x.vcf", tmp_path / "x.vcz")
    counts = ["alt_count", "allele_count", "call_rate"]
    assert ps.variants(cohort)[counts].values.tolist() == [[3, 7, 1]]
    assert ps.variants(cohort, keep=["a", "b", "d"])[counts].values.tolist() == [[1, 4, 1]]
    assert to_codes(cohort.resolve_selection().read_calls()).tolist() == [[2, 0, 1, 0, 2]]


def test_an_edit_to_a_dataset_is_followed_and_the_dataset_is_not_altered():
    source = build_genotype_dataset(CODES)
    cohort = ps.open_cohort(source)
    before = ps.variants(cohort)
    assert source.identical(build_genotype_dataset(CODES))
    source["call_genotype"][:10] = 0
    assert len(ps.variants(cohort)) == (before["pos"] > 1000).sum() < len(before)


def test_an_edit_to_a_store_is_followed(stored, copy):
    opened = ps.open_cohort(copy)
    assert opened.resolve_selection().store.infos, "a mere copy keeps its compute layout"
    zarr.open_array(str(copy / "call_genotype"), mode="r+")[:10] = 0
    before = ps.variants(stored)
    for cohort in (opened, copy):
        assert ps.variants(cohort).equals(before[before["pos"] > 1000].reset_index(drop=True))
    ps.import_genotypes(write_plink(CODES[:, :50], copy.parent / "other"), copy, overwrite=True)
    with pytest.raises(ps.InputError, match="replaced"):
        ps.variants(opened)


def test_a_store_from_elsewhere_is_read_as_it_is(stored, copy):
    shutil.rmtree(copy / "popstrat")
    (copy / "variant_contig/0").unlink()  # bio2zarr leaves out chunks of zeros
    files = sorted(copy.rglob("*"))
    assert ps.variants(copy).equals(ps.variants(stored))
    assert sorted(copy.rglob("*")) == files


def test_sgkit_reads_our_store_and_we_read_its_dataset(stored):
    import sgkit

    loaded = sgkit.load_dataset(stored.store.url)
    filtered = loaded.isel(samples=slice(100), variants=slice(50, None))
    expected = ps.variants(stored, keep=ids(range(100)), extract=[f"v{j}" for j in range(50, 300)])
    assert ps.variants(filtered).equals(expected)
    simulated = sgkit.simulate_genotype_call_dataset(30, 40, seed=1)
    counts = sgkit.count_variant_alleles(simulated).variant_allele_count.values
    assert ps.variants(simulated)["mac"].tolist() == counts.min(axis=1).tolist()


def test_a_damaged_or_newer_store_is_refused(copy):
    block = copy / "popstrat/blocks/0"
    block.write_bytes(block.read_bytes()[:400])
    with pytest.raises(ps.InputError, match="damaged"):
        ps.prune(copy)
    manifest = copy / "popstrat/.zattrs"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 99}))
    with pytest.raises(ps.InputError, match="version 99"):
        ps.open_cohort(copy)


@pytest.mark.parametrize("name", ["variants", "prune", "pca"])
@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--chrom", "7"], "no chromosome '7'"),
        (["--maf-class", "rear"], "Did you mean 'rare'"),
        (["--keep", "nowhere.txt"], "nowhere.txt"),
        (["--min-mac", "9999"], "No variant is left"),
        (["--max-missing", "5"], "between 0 and 1"),
    ],
)
def test_a_mistake_gets_one_message_and_no_output(stored, tmp_path, name, args, message):
    done = run_popstrat(name, stored.store.url, *args, "--out", tmp_path / "out", status=2)
    assert message in done.stderr
    assert len(done.stderr.splitlines()) == 1
    assert not list(tmp_path.iterdir())


def test_what_is_no_store_is_refused(tmp_path):
    (tmp_path / "a.vcf").touch()
    for name, message in [("none", "no store"), ("a.vcf", "not a Zarr"), ("", "not a Zarr")]:
        with pytest.raises(ps.InputError, match=message):
            ps.open_cohort(tmp_path / name)
