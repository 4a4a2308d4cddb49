"""Similarity matrices, related pairs, the default PCA, Tracy-Widom and clusters."""

import numpy as np
import pandas as pd

import popstrat_dask as ps
from benchmarks.harness import Trial, format_flags, register_row, run_program
from benchmarks.limits import measure_popcounts, measure_sgemm
from benchmarks.rows.spine import MAX_DENSE_SAMPLES, build_plink2_command
from popstrat_dask.structure.fitting import KINSHIP_MARKER_COUNT

MAX_MATRIX_VARIANTS = 4_000  # for the matrices of a large cohort, or the peers would take an hour
CLOSE_PAIRS = ["--make-king-table", "--king-table-filter", 0.177]

MCLUST = """
suppressMessages(library(mclust))
x <- t(t(read.table("{pcs}.eigenvec", header = TRUE, comment.char = "")[paste0("PC", 1:10)]) *
       sqrt(scan("{pcs}.eigenval", quiet = TRUE)))
set.seed(1)
seconds <- system.time(fit <- Mclust(x, 1:20, c("VII", "VVI", "EEE", "VVV"), verbose = FALSE))
write(c(seconds[["elapsed"]], fit$classification), "mclust.txt", 1)
"""


def _get_variant_limit(case):
    return MAX_MATRIX_VARIANTS if len(case.sample_ids) > MAX_DENSE_SAMPLES else None


def _build_matrix_trial(case, matrix, maf_class, n_variants, peers, suffix):
    """Time a matrix up to its file, as the peer is. Both write a triangle of float32."""
    out = case.output_directory / "ours"
    options = {"maf_class": maf_class, "n_variants": n_variants}
    n = len(case.sample_ids)

    def check_agreement(_):
        error = 0
        with (
            open(f"{out}.grm.bin") as actual_file,
            open(case.output_directory / suffix) as expected_file,
        ):
            for i in range(n):
                expected = np.fromfile(
                    expected_file, "f4", i + (matrix == "grm")
                )  # with a diagonal
                actual = np.fromfile(actual_file, "f4", i + 1)[: len(expected)]
                error = (abs(actual - expected) / np.maximum(abs(expected), 1)).max(initial=error)
        assert len(expected) >= n - 1
        assert error < 2e-6, error
        return f"entries within {error:.0e}"

    def count_products():
        return (n + 1) / 2 * case.count_calls(maf_class, n_variants)

    work = (
        (measure_sgemm, lambda: 2 * count_products())
        if matrix == "grm"
        else (measure_popcounts, lambda: count_products() / 32)
    )
    flags = ["--matrix", matrix, "--maf-class", maf_class, *case.sample_flags]
    flags += ["--n-variants", n_variants] if n_variants else []
    return Trial(
        lambda: ps.write_kinship(
            case.store_path, out, matrix=matrix, **options, **case.sample_filters
        ),
        ["kinship", case.store_path, *flags, "--out", out],
        peers,
        check_agreement if peers else None,
        work if maf_class == "common" else None,
    )


@register_row("IBS, common variants", target=6)
def benchmark_ibs(case):
    distance = ["--distance", "ibs", "flat-missing", "triangle", "bin4", "--threads", case.threads]
    peer = ["plink1.9", "--bfile", case.prepare_bed("common"), *distance, "--out", "peer"]
    # For 40,000 samples PLINK 1.9 requires 51 GB.
    peers = {} if _get_variant_limit(case) else {"plink1.9 --distance ibs": peer}
    return _build_matrix_trial(
        case, "ibs", "common", _get_variant_limit(case), peers, "peer.mibs.bin"
    )


@register_row("KING, common variants", target=6)
def benchmark_king(case):
    pfile = case.prepare_pfile("common", _get_variant_limit(case))
    peer = build_plink2_command(case, pfile, *case.sample_flags, "--make-king", "triangle", "bin4")
    peers = {"plink2 --make-king": peer}
    return _build_matrix_trial(
        case, "king", "common", _get_variant_limit(case), peers, "peer.king.bin"
    )


def _build_grm_trial(case, maf_class, n_variants):
    pfile = case.prepare_pfile(maf_class, n_variants)
    args = [
        *case.sample_flags,
        "--make-grm-bin",
        *(["--memory", 18_000] if _get_variant_limit(case) else []),
    ]
    peer = {"plink2 --make-grm-bin": build_plink2_command(case, pfile, *args)}
    return _build_matrix_trial(case, "grm", maf_class, n_variants, peer, "peer.grm.bin")


@register_row("GRM, common variants", target=2)
def benchmark_grm(case):
    return _build_grm_trial(case, "common", _get_variant_limit(case))


@register_row("GRM, 100,000 rare variants")
def benchmark_grm_rare(case):
    return (
        None
        if case.shape.min_maf or _get_variant_limit(case)
        else _build_grm_trial(case, "rare", 100_000)
    )


@register_row("First-degree pairs, common variants")
def benchmark_relatives(case):
    def check_agreement(result):
        expected = pd.read_csv(case.output_directory / "peer.kin0", sep="\t", dtype=str)
        expected = expected.rename(columns={"#IID1": "IID1"})[["IID2", "IID1"]]
        assert sorted(expected.values.tolist()) == sorted(
            result[["iid_1", "iid_2"]].values.tolist()
        )
        return f"same {len(result):,} pairs"

    options = {"threshold": 0.177} | case.sample_filters
    options |= {"n_variants": MAX_MATRIX_VARIANTS} if _get_variant_limit(case) else {}
    peer = build_plink2_command(
        case,
        case.prepare_pfile("common", _get_variant_limit(case)),
        *case.sample_flags,
        *CLOSE_PAIRS,
    )
    return Trial(
        lambda: ps.related_pairs(case.store_path, **options),
        [
            "relatives",
            case.store_path,
            *format_flags(options),
            "--out",
            case.output_directory / "ours",
        ],
        {"plink2 --make-king-table": peer},
        check_agreement,
    )


@register_row("10 PCs after pruning")
def benchmark_pca_pruned(case):
    return _build_pruned_pca_trial(case, refit=False)


@register_row("10 PCs by default: relatives, pruning and refit")
def benchmark_pca_default(case):
    return _build_pruned_pca_trial(case, refit=True)


def _build_pruned_pca_trial(case, refit):
    """The peer looks for relatives on the same variants, but decomposes only once."""
    pfile = case.prepare_pfile("common")
    pca_method = "approx" if len(case.sample_ids) > 2000 else "meanimpute"
    steps = [
        [pfile, "--indep-pairwise", 50, 5, 0.05],
        [pfile, "--extract", "peer.prune.in", "--pca", pca_method],
    ]
    if refit:
        steps.insert(0, [case.prepare_pfile("common", KINSHIP_MARKER_COUNT), *CLOSE_PAIRS])

    def time_peer():
        commands = (build_plink2_command(case, *step, *case.sample_flags) for step in steps)
        return sum(run_program(command, case.output_directory)[0] for command in commands)

    def check_agreement(result):
        expected = ps.read_pcs(case.output_directory / "peer")["PC1"]
        r = abs(np.corrcoef(result.sample_eigenvector[:, 0], expected)[0, 1])
        assert r > 0.99, r
        return f"PC1 correlates {r:.4f}"

    return Trial(
        lambda: ps.pca(case.store_path, refit=refit, **case.sample_filters),
        [
            "pca",
            case.store_path,
            *case.sample_flags,
            *([] if refit else ["--no-refit"]),
            "--out",
            case.output_directory / "ours",
        ],
        {"plink2 --indep-pairwise, --pca": time_peer},
        check_agreement,
    )


@register_row("Tracy-Widom test of 10 PCs, without the other eigenvalues")
def benchmark_tracy_widom(case):
    pcs = ps.pca(case.store_path, **case.sample_filters)
    return Trial(lambda: ps.tracy_widom(pcs, case.store_path))


@register_row("Mixtures of 1 to 20 clusters on 10 PCs, four models")
def benchmark_clusters(case):
    def time_mclust():
        (case.output_directory / "peer.R").write_text(
            MCLUST.format(pcs=case.pcs_path.with_suffix(""))
        )
        run_program(["Rscript", "peer.R"], case.output_directory)
        return np.loadtxt(case.output_directory / "mclust.txt")[0]

    def check_agreement(result):
        # Two starts end in different local optima, so only the split of the continents must agree.
        clusterings = [
            result.sample_cluster.values,
            np.loadtxt(case.output_directory / "mclust.txt")[1:],
        ]
        pc1 = ps.read_pcs(case.pcs_path)["PC1"]
        for labels in clusterings:
            purity = pd.crosstab(labels, pc1 > pc1.mean()).max(axis=1).sum() / len(labels)
            assert purity > 0.98, purity
        return f"same continents; adjusted Rand index {ps.rand_indices(*clusterings).adjusted:.2f}"

    command = ["groups", case.pcs_path, "--out", case.output_directory / "ours"]
    trial = Trial(
        lambda: ps.cluster_samples(case.pcs_path),
        command,
        {"Rscript mclust": time_mclust},
        check_agreement,
    )
    # On 40,000 samples mclust takes many minutes.
    return Trial(trial.call, command) if _get_variant_limit(case) else trial
