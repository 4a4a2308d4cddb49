"""The whole job from a VCF, and the steps around an analysis."""

import numpy as np

import popstrat_dask as ps
from benchmarks.harness import Trial, register_row, run_program
from benchmarks.rows.importing import prepare_first_tenth
from benchmarks.rows.regions import PEER_REGION_COUNT, REGION_SIZE, SkatPeer
from benchmarks.rows.spine import MAX_DENSE_SAMPLES
from popstrat_dask.io.output import write_table
from popstrat_dask.report.page import Section, write_report
from popstrat_dask.report.sections import scan_blocks, scan_verdict


@register_row("From a VCF to SKAT's p-values: import, pruning, PCA, scan", target=2)
def benchmark_whole_job(case):
    if case.shape.min_maf or case.sample_filters:
        return None
    vcf, store = f"{prepare_first_tenth(case)}.vcf.gz", case.output_directory / "job.vcz"
    skat = SkatPeer(
        case, {"maf_class": "rare", "chrom": 1}, PEER_REGION_COUNT, 10, "SKAT(Z, null)$p.value"
    )
    model = {
        "pheno": case.pheno_path,
        "trait": "status",
        "maf_class": "rare",
        "p_value": "asymptotic",
    }
    # At a lower r2, these short genomes keep too few variants for PLINK's PCA.
    r2 = 0.5 if len(case.sample_ids) > MAX_DENSE_SAMPLES else 0.2
    results = []

    def run_skat(pcs):
        return ps.region_tests(
            store, ps.Windows(REGION_SIZE, unit="variants"), pcs=pcs, tests="skat", **model
        )

    def run_job():
        cohort = ps.import_genotypes(vcf, store, overwrite=True)
        results[:] = [run_skat(ps.pca(cohort, r2=r2, refit=False))]

    def time_peer():
        steps = [
            ["--vcf", vcf, "--make-pgen"],
            ["--pfile", "job", "--maf", 0.05, "--indep-pairwise", 50, 5, r2],
            ["--pfile", "job", "--extract", "job.prune.in", "--pca", "approx"],
        ]
        common = ["--threads", case.threads, "--out", "job"]
        seconds = sum(
            run_program(["plink2", *s, *common], cwd=case.output_directory)[0] for s in steps
        )
        null_seconds, region_seconds = skat.measure_seconds()
        return seconds + null_seconds + region_seconds * len(results[0])

    def check_agreement(_):
        error = np.abs(run_skat(case.pcs_path)["p_value"][:PEER_REGION_COUNT] - skat.p_values).max()
        assert error < 1e-5, error
        return f"given the same PCs, p-values within {error:.0e}; {len(results[0]):,} regions"

    return Trial(
        run_job, peers={"Rscript SKAT after plink2": time_peer}, check_agreement=check_agreement
    )


@register_row("Opening a store")
def benchmark_open_store(case):
    store = case.store_path  # made on first use, which must not be timed
    return Trial(lambda: ps.open_cohort(store))


def _run_gwas(case):
    return ps.gwas(
        case.store_path, pheno=case.pheno_path, trait="y", pcs=case.pcs_path, **case.sample_filters
    )


@register_row("Writing a single-variant scan of all variants")
def benchmark_write_results(case):
    result = _run_gwas(case)
    return Trial(lambda: write_table(result, case.output_directory / "ours.tsv"))


@register_row("A report on that scan")
def benchmark_report(case):
    result = _run_gwas(case)
    return Trial(
        lambda: write_report(
            case.output_directory / "report",
            title="Scan",
            conclusion=[scan_verdict(result)],
            sections=[Section("Hits", scan_blocks(result, "scan"))],
            results={"Scan": result},
        )
    )
