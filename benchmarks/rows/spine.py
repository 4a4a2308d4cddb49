"""MAF classes, pruning and PCA."""

from unittest.mock import patch

import numpy as np
import pandas as pd
from scipy.sparse import csr_array, vstack
from scipy.sparse.linalg import LinearOperator, eigsh

import popstrat_dask as ps
from benchmarks.cohorts import run_plink2
from benchmarks.harness import Trial, register_row
from benchmarks.limits import measure_bandwidth, measure_sgemm
from popstrat_dask.structure.operator import GenotypeOperator

MAX_DENSE_SAMPLES = 10_000  # samples
MAX_PCAONE_CALLS = 2e9  # PCAone stores each call as a float64


def build_plink2_command(case, pfile, *args):
    return ["plink2", "--pfile", pfile, *args, "--threads", case.threads, "--out", "peer"]


@register_row("MAF classes, counted afresh", target=1)
def benchmark_maf_classes(case):
    # The store caches the counts of all samples, so exclude one sample to force a recount.
    keep = case.output_directory / "all_but_one.txt"
    case.sample_ids[1:].to_csv(keep, sep=" ", index=False, header=False)

    def check_agreement(result):
        counts = pd.read_csv(case.output_directory / "peer.acount", sep="\t")
        mac = np.minimum(counts["ALT_CTS"], counts["OBS_CT"] - counts["ALT_CTS"])
        assert np.array_equal(mac[mac > 0], result.variant_mac)
        return "same counts"

    return Trial(
        lambda: ps.maf_classes(case.store_path, keep=keep, max_missing=1),
        ["variants", case.store_path, "--keep", keep, "--out", case.output_directory / "ours.tsv"],
        {
            "plink2 --freq": build_plink2_command(
                case, case.prepare_pfile(), "--keep", keep, "--freq", "counts"
            )
        },
        check_agreement,
        (measure_bandwidth, case.count_bytes),
    )


@register_row("Pruning 50/5/0.05, all variants", target=2)
def benchmark_prune(case):
    args = [*case.sample_flags, "--indep-pairwise", 50, 5, 0.05]

    def check_agreement(result):
        # PLINK 2 is timed in its own, faster order, and compared in PLINK 1.9's.
        run_plink2(
            "--pfile",
            case.prepare_pfile(),
            *args,
            "--indep-order",
            1,
            "--out",
            case.output_directory / "peer",
        )
        actual, expected = (
            (case.output_directory / f"{prefix}.prune.in").read_text()
            for prefix in ("ours", "peer")
        )
        assert actual == expected
        assert result.variant_kept.sum() == actual.count("\n")
        return "same set"

    return Trial(
        lambda: ps.prune(case.store_path, **case.sample_filters),
        ["prune", case.store_path, *case.sample_flags, "--out", case.output_directory / "ours"],
        {"plink2 --indep-pairwise": build_plink2_command(case, case.prepare_pfile(), *args)},
        check_agreement,
        (measure_bandwidth, case.count_bytes),
    )


@register_row("10 PCs, common variants", target=5)
def benchmark_pca_common(case):
    return _build_pca_trial(case, "common", None)


@register_row("10 PCs, 100,000 rare variants", target=20)
def benchmark_pca_rare(case):
    return None if case.shape.min_maf else _build_pca_trial(case, "rare", 100_000)


def _build_pca_trial(case, maf_class, n_variants):
    pfile, bed = case.prepare_pfile(maf_class, n_variants), case.prepare_bed(maf_class, n_variants)
    peers = {
        "plink2 --pca approx": build_plink2_command(
            case, pfile, *case.sample_flags, "--pca", "approx"
        )
    }
    if len(case.sample_ids) <= 1000:
        peers["plink2 --pca"] = build_plink2_command(
            case, pfile, *case.sample_flags, "--pca", "meanimpute"
        )
    if maf_class == "common" and case.count_calls("common") < MAX_PCAONE_CALLS:
        peers["PCAone"] = ["PCAone", "-b", bed, "-k", 10, "-n", case.threads, "-o", "pcaone"]

    def check_agreement(result):
        error = abs(result.eigenvalue.values / _compute_exact_eigenvalues(case, bed) - 1).max()
        assert error < 1e-4, error
        return f"eigenvalues within {error:.0e}"

    options = {"maf_class": maf_class, "n_variants": n_variants, "prune": False}
    flags = ["--maf-class", maf_class, "--no-prune", *case.sample_flags]
    flags += ["--n-variants", n_variants] if n_variants else []

    def run_pca():
        return ps.pca(case.store_path, **options, **case.sample_filters)

    def count_products():
        product = GenotypeOperator.multiply_gram
        with patch.object(
            GenotypeOperator, product.__name__, autospec=True, side_effect=product
        ) as passes:
            run_pca()
        return 2 * passes.call_count + 1  # two products in each pass, and one for the loadings

    if maf_class == "common":
        work = (
            measure_sgemm,
            lambda: count_products() * 2 * 16 * case.count_calls(maf_class, n_variants),
        )
    else:
        work = measure_bandwidth, lambda: count_products() * case.count_bytes(maf_class, n_variants)
    command = ["pca", case.store_path, *flags, "--out", case.output_directory / "ours"]
    return Trial(
        run_pca, command, peers, check_agreement, work if len(case.sample_ids) > 1000 else None
    )


def _compute_exact_eigenvalues(case, bed):
    """Return ARPACK's eigenvalues of PLINK's GRM or, for many samples, of a sparse operator."""
    n = len(case.sample_ids)

    def write_eigenvalues(path):
        if n <= MAX_DENSE_SAMPLES:
            run_plink2("--bfile", bed, "--make-rel", "meanimpute", "bin4", "square", "--out", path)
            grm = np.fromfile(path.with_suffix(".rel.bin"), np.float32).reshape(n, n)
            path.with_suffix(".rel.bin").unlink()
        else:
            grm = _build_grm_operator(bed, n)
        np.savetxt(path, eigsh(grm, 10, return_eigenvectors=False, tol=1e-6))

    return np.sort(np.loadtxt(case.get_or_create(f"{bed.name}_eigenvalues", write_eigenvalues)))[
        ::-1
    ]


def _build_grm_operator(bed, n):
    """Return the GRM as a linear operator, for a .bed file without missing calls."""
    rows = np.memmap(f"{bed}.bed", np.uint8, "r", offset=3).reshape(-1, -(-n // 4))
    counts = np.array([2, 0, 1, 0], np.int8)[np.arange(256)[:, None] >> np.arange(0, 8, 2) & 3]
    chunks = (counts[rows[first_row : first_row + 1000]] for first_row in range(0, len(rows), 1000))
    g = vstack([csr_array(chunk.reshape(len(chunk), -1)[:, :n]) for chunk in chunks], dtype=float)
    mean = g.mean(axis=1)
    weight = 1 / (mean * (1 - mean / 2) * len(mean))

    def multiply_vector(x):
        y = weight * (g @ x - mean * x.sum())
        return y @ g - mean @ y

    return LinearOperator((n, n), multiply_vector, dtype=float)
