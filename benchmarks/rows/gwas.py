"""The single-variant scans."""

import re
from dataclasses import replace

import numpy as np
import pandas as pd

import popstrat_dask as ps
from benchmarks.harness import Trial, format_flags, register_row, run_program
from benchmarks.limits import measure_bandwidth, measure_sgemm
from benchmarks.rows.spine import MAX_DENSE_SAMPLES, build_plink2_command

TOLERANCE = 2e-3  # in log10 p


@register_row("Linear scan, all variants, 10 PCs", target=1.5)
def benchmark_linear_scan(case):
    return replace(
        _build_regression_trial(case, "y", "all", "linear"),
        work=(measure_bandwidth, case.count_bytes),
    )


@register_row("Logistic scan, common variants, 10 PCs", target=4)
def benchmark_logistic_scan(case):
    # Three Newton steps, each with the triangle of X'WX for 12 columns.
    work = measure_sgemm, lambda: 3 * 12 * 13 * case.count_calls("common")
    return replace(_build_regression_trial(case, "status", "common", "logistic.hybrid"), work=work)


@register_row("Logistic scan with Firth's fit, ten million rare calls, 10 PCs")
def benchmark_firth_scan(case):
    if case.shape.min_maf:
        return None
    trial = _build_regression_trial(
        case, "status", "rare", "firth", 10**7 // len(case.sample_ids), "firth"
    )

    def check_agreement(result):
        expected = pd.read_table(case.output_directory / "peer.status.glm.firth").query(
            "ERRCODE == '.'"
        )
        merged = result.query("method != 'logistic'").merge(
            expected, left_on="source_id", right_on="ID"
        )
        assert len(merged) > len(expected) / 2
        max_error = (abs(merged["beta"] - np.log(merged["OR"])) / merged["standard_error"]).max()
        assert max_error < 0.01, max_error
        return f"effects within {max_error:.0e} standard errors on {len(merged):,} variants"

    return replace(trial, check_agreement=check_agreement)


@register_row("Mixed-model scan, common variants, kinship given", target=2)
def benchmark_mixed_scan(case):
    if len(case.sample_ids) > MAX_DENSE_SAMPLES:
        return None
    kinship = case.get_or_create(
        "kinship", lambda path: ps.write_kinship(case.store_path, path, **case.sample_filters)
    )
    bed = case.prepare_bed("common")

    def write_gemma_inputs(path):
        np.savetxt(path, ps.read_kinship(kinship).take(np.arange(len(case.sample_ids))), "%.7g")
        pd.read_table(case.pheno_path)["y"].to_csv(f"{path}.y", index=False, header=False)

    kinship_text = case.get_or_create("kinship_text", write_gemma_inputs)
    gemma = [
        "gemma",
        "-bfile",
        bed,
        "-k",
        kinship_text,
        "-p",
        f"{kinship_text}.y",
        "-miss",
        1,
        "-outdir",
        ".",
    ]
    threads = f"OPENBLAS_NUM_THREADS={case.threads}"

    def check_agreement(result):
        # GEMMA's fastest test is another statistic. Its Wald test equals popstrat's if the
        # variance ratio is fixed at that of its null model.
        log = (case.output_directory / "peer.log.txt").read_text()
        vg, ve = (float(re.search(f"## {v} estimate .* = (.*)", log)[1]) for v in ("vg", "ve"))
        fixed_ratio_flags = [
            "-lmm",
            1,
            "-lmin",
            vg / ve,
            "-lmax",
            vg / ve * (1 + 1e-6),
            "-region",
            1,
        ]
        run_program(
            [*gemma, *fixed_ratio_flags, "-snps", case.prepare_ids("common", 1000), "-o", "wald"],
            case.output_directory,
        )
        expected = pd.read_table(case.output_directory / "wald.assoc.txt")
        merged = result.merge(expected, left_on="source_id", right_on="rs")
        assert len(merged) == 1000
        max_error = abs(merged["neg_log_10_p_value"] + np.log10(merged["p_wald"])).max()
        assert max_error < TOLERANCE, max_error
        return f"log10 p within {max_error:.0e} on 1,000 variants"

    options = {"kinship": kinship, "maf_class": "common"}
    peers = {"gemma -lmm 3": ["env", threads, *gemma, "-lmm", 3, "-o", "peer"]}
    work = (
        measure_sgemm,
        lambda: len(case.sample_ids) * case.count_calls("common"),
    )  # g'Pg, by a triangle of P
    return replace(_build_trial(case, "y", options, peers, check_agreement), work=work)


def _build_regression_trial(case, trait, maf_class, suffix, n_variants=None, *modifiers):
    options = {"pcs": case.pcs_path, "maf_class": maf_class}
    if n_variants:
        options["extract"] = case.prepare_ids(maf_class, n_variants)
    model = [
        "--pheno",
        case.pheno_path,
        "--pheno-name",
        trait,
        "--covar",
        case.pcs_path,
        *case.sample_flags,
    ]
    glm = ["--glm", "hide-covar", "omit-ref", *modifiers]

    def check_agreement(result):
        expected = pd.read_table(case.output_directory / f"peer.{trait}.glm.{suffix}").dropna(
            subset="P"
        )
        merged = result.merge(expected, left_on="source_id", right_on="ID")
        assert len(merged) > 0.99 * len(expected)
        same_fit = merged["method"].isin(["linear", "logistic"]) & (
            merged.get("FIRTH?", "N") == "N"
        )
        max_error = abs(merged["neg_log_10_p_value"] + np.log10(merged["P"]))[same_fit].max()
        assert max_error < TOLERANCE, max_error
        return f"log10 p within {max_error:.0e} on {same_fit.sum():,} variants"

    peer = build_plink2_command(case, case.prepare_pfile(maf_class, n_variants), *model, *glm)
    return _build_trial(case, trait, options, {"plink2 --glm": peer}, check_agreement)


def _build_trial(case, trait, options, peers, check_agreement):
    options = {"pheno": case.pheno_path, "trait": trait} | options | case.sample_filters
    return Trial(
        lambda: ps.gwas(case.store_path, **options),
        [
            "gwas",
            case.store_path,
            *format_flags(options),
            "--out",
            case.output_directory / "ours.tsv",
        ],
        peers,
        check_agreement,
    )
