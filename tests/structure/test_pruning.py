import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import popstrat_dask as ps
from popstrat_dask.execution.scheduler import compute_collections
from popstrat_dask.kernels.blocks import to_codes
from popstrat_dask.structure import pruning
from tests.helpers import (
    as_float,
    build_genotype_dataset,
    draw_random_codes,
    run_external_program,
    run_popstrat,
)


def prune_reference(genotypes, window, step, threshold):
    """Prune one chromosome by comparing each pair directly, and return the mask."""

    def compute_r2(i, j):
        x, y = genotypes[[i, j]][:, ~np.isnan(genotypes[i] + genotypes[j])]
        n = len(x)
        denominator = (n * x @ x - x.sum() ** 2) * (n * y @ y - y.sum() ** 2)
        return (n * x @ y - x.sum() * y.sum()) ** 2 / denominator if denominator else 0

    count = len(genotypes)
    epsilon = 2.0**-44
    max_r2 = threshold * (1 + epsilon)
    frequency = np.nanmean(genotypes, axis=1) / 2
    maf = np.minimum(frequency, 1 - frequency)
    is_kept = np.ones(count, bool)
    linked = [
        [j for j in range(i + 1, min(i + window, count)) if compute_r2(i, j) > max_r2]
        for i in range(count)
    ]
    for start in range(0, count, step):
        stop = min(start + window, count)
        previous_count = None
        while is_kept.sum() != previous_count:
            previous_count = is_kept.sum()
            for i in range(start, stop):
                j = next((j for j in linked[i] if j < stop and is_kept[j]), None)
                if is_kept[i] and j is not None:
                    is_kept[i if maf[i] < (1 - epsilon) * maf[j] else j] = False
    return is_kept


@given(
    seed=st.integers(0, 999),
    shape=st.sampled_from([(2, 1), (10, 3), (32, 32), (50, 5), (70, 7)]),
    r2=st.sampled_from([0.02, 0.05, 0.5]),
    missing=st.sampled_from([0, 0.02, 0.2]),
    chunk=st.sampled_from([None, 5, 60]),
)
def test_pruning_matches_reference(seed, shape, r2, missing, chunk):
    codes = draw_random_codes(seed, m=180, n=200, missing=missing, linkage=0.6)
    cohort = build_genotype_dataset(codes, contigs=("1", "2"), chunk=chunk)
    result = ps.prune(cohort, window=shape[0], step=shape[1], r2=r2, max_missing=1)
    rows = result.variant_index.values
    expected = [
        prune_reference(as_float(codes[contig_rows]), *shape, r2)
        for contig_rows in (rows[rows < 90], rows[rows >= 90])
    ]
    assert result.variant_kept.values.tolist() == np.concatenate(expected).tolist()


@pytest.mark.parametrize(
    ("name", "files", "maf_class", "settings", "expected"),
    [
        ("kg", "kg", "common", (50, 5, 0.05), 6754),
        ("kg", "kg", "low", (50, 5, 0.05), 7718),
        ("kg_from_vcf", "kg", "rare", (50, 5, 0.05), 13138),
        ("kg_from_vcf", "kg", "all", (200, 20, 0.5), None),
        ("trios", "trios", "all", (50, 5, 0.05), None),
        ("trios", "trios", "common", (100, 10, 0.2), None),
    ],
)
def test_pruning_matches_plink(
    request, shared, program, tmp_path, name, files, maf_class, settings, expected
):
    store = request.getfixturevalue(name).store.url
    window, step, r2 = settings
    run_popstrat("prune", store, "--maf-class", maf_class, "--window", window, "--step", step,
             "--r2", r2, "--out", tmp_path / "actual")  # fmt: skip
    kept, dropped = (
        (tmp_path / f"actual.prune.{suffix}").read_text().split() for suffix in ("in", "out")
    )
    (tmp_path / "used").write_text("\n".join(kept + dropped))
    prefix = shared / "data" / files / files
    fam = pd.read_csv(f"{prefix}.fam", sep=r"\s+", header=None, dtype=str)
    fam[[2, 3]] = "0"  # PLINK prunes on founders alone
    fam.to_csv(tmp_path / "all.fam", sep=" ", header=False, index=False)
    run_external_program(program("plink1.9"), "--bfile", prefix, "--fam", "all.fam",
        "--extract", "used", "--indep-pairwise", *settings, "--memory", 500,
        cwd=tmp_path)  # fmt: skip
    assert sorted(kept) == sorted((tmp_path / "plink.prune.in").read_text().split())
    assert expected in (None, len(kept))


def test_a_pruned_set_selects_the_same_variants_as_its_file(tmp_path):
    cohort = build_genotype_dataset(draw_random_codes(3))
    cohort["variant_id"][:40] = "duplicate"
    cohort["variant_id"][40:60] = "."
    result = ps.prune(cohort, out=tmp_path / "p")
    kept = result.variant_position[result.variant_kept].values.tolist()
    assert ps.variants(cohort, extract=result)["pos"].tolist() == kept
    assert ps.variants(cohort, extract=tmp_path / "p.prune.in")["pos"].tolist() == kept
    with pytest.raises(ps.InputError, match="another store"):
        ps.variants(cohort.isel(variants=slice(1, None)), extract=result)


@pytest.mark.parametrize(
    "options", [{"window": 1}, {"window": 10**9}, {"step": 0}, {"step": 51}, {"r2": 5}]
)
def test_out_of_range_settings_raise(options):
    with pytest.raises(ps.InputError, match=next(iter(options))):
        ps.prune(build_genotype_dataset(draw_random_codes(0)), **options)


@pytest.mark.parametrize(("window", "step"), [(3, 1), (5, 3)])
def test_speculative_task_with_wrong_boundary_state_is_rerun(monkeypatch, window, step):
    # Each variant is linked to its neighbours alone, so the first determines all the rest.
    samples = np.arange(2_000) - 4 * np.arange(400)[:, None]
    codes = ((samples >= 0) & (samples < 8)).astype(np.uint8)
    reruns = []
    monkeypatch.setattr(
        pruning, "compute_collections", lambda tasks: reruns.append(1) or compute_collections(tasks)
    )
    cohort = build_genotype_dataset(codes, contigs=("1",), chunk=3).isel(variants=slice(1, None))
    result = ps.prune(cohort, window=window, step=step, r2=0.1)
    expected = prune_reference(as_float(codes[1:]), window, step, 0.1)
    assert result.variant_kept.values.tolist() == expected.tolist()
    assert reruns


@given(
    seed=st.integers(0, 999),
    r2=st.sampled_from([0, 0.001, 0.05, 0.2]),
    missing=st.sampled_from([0, 0.01, 0.3]),
)
def test_r2_upper_bound_skips_no_linked_rare_variant(seed, r2, missing):
    rng = np.random.default_rng(seed)
    frequency = rng.choice([0.002, 0.01, 0.03, 0.2], (140, 1))
    codes = rng.binomial(2, frequency * rng.choice([0.2, 4], 300, p=[0.8, 0.2])).astype(np.uint8)
    codes[rng.random(codes.shape) < missing * rng.random((140, 1))] = 3
    result = ps.prune(
        build_genotype_dataset(codes, contigs=("1",)), window=20, r2=r2, max_missing=1
    )
    expected = prune_reference(as_float(codes[result.variant_index.values]), 20, 5, r2)
    assert result.variant_kept.values.tolist() == expected.tolist()


def test_a_subset_of_a_store_is_pruned_on_its_own_samples(kg):
    subset = kg.take_samples(np.arange(0, kg.n_samples, 3)).select(chrom=22)
    expected = prune_reference(
        as_float(to_codes(subset.resolve_selection().read_calls())), 20, 5, 0.05
    )
    assert ps.prune(subset, window=20).variant_kept.values.tolist() == expected.tolist()
