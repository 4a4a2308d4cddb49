"""Region tests and their bootstrap, against R's SKAT."""

import subprocess
from dataclasses import replace

import numpy as np
import pandas as pd

import popstrat_dask as ps
from benchmarks.harness import Trial, format_flags, register_row
from benchmarks.limits import measure_sgemm
from popstrat_dask.association.membership import find_members
from popstrat_dask.association.region_scan import read_carriers

REGION_SIZE = 40  # rare variants in a region
PEER_REGION_COUNT = 20  # regions that R is timed on
PAPER_SAMPLES = 457
GENOME_REGIONS = 20_000

# R gets its genotypes in memory. It prints the seconds of the null model and of all tests, then
# the p-values.
SCRIPT = """
suppressMessages(library(SKAT))
model <- as.matrix(read.table("model.txt")); y <- model[, 1]; X <- model[, -1]
G <- matrix(readBin("genotypes.bin", "double", file.size("genotypes.bin") / 8), length(y))
regions <- lapply(seq(1, ncol(G), {size}), function(j) G[, j:(j + {size} - 1)])
fit <- system.time(null <- SKAT_Null_Model(y ~ X, out_type = "D", Adjustment = FALSE{null}))
run <- function(subset) suppressWarnings(sapply(subset, function(Z) {test}))
if (length(regions) > 1) invisible(run(regions[1:3]))  # R loads and compiles on first use
times <- c()
while (length(times) < 5 && sum(times) < 1) times <- c(times, system.time(p <- run(regions))[[3]])
cat(sprintf("%.12g", c(fit[["elapsed"]], median(times), p)))
"""


class SkatPeer:
    """Runs SKAT on the first regions of a selection, and keeps its p-values."""

    def __init__(self, case, filters, n_regions, n_pcs, test, null_options=""):
        self.directory = case.output_directory
        self.script = SCRIPT.format(size=REGION_SIZE, null=null_options, test=test)
        selection = ps.open_cohort(case.store_path).select(**filters).resolve_selection()
        members = find_members(selection, ps.Windows(REGION_SIZE, unit="variants"))
        self.region_names = members.labels["region"].tolist()
        regions = read_carriers(selection, [members[r] for r in range(n_regions)])
        np.hstack([region.to_dense() for region in regions]).T.tofile(
            self.directory / "genotypes.bin"
        )
        ids = selection.samples["iid"]
        status = pd.read_csv(case.pheno_path, sep="\t", dtype={"IID": str}).set_index("IID")[
            "status"
        ]
        pcs = ps.read_pcs(case.pcs_path, n_pcs).set_index("iid").filter(like="PC")
        np.savetxt(self.directory / "model.txt", np.c_[status[ids] - 1, pcs.loc[ids]])

    def measure_seconds(self):
        """Return the seconds of the null model, and of one region."""
        (self.directory / "peer.R").write_text(self.script)
        output = subprocess.check_output(["Rscript", "peer.R"], cwd=self.directory, text=True)
        null_seconds, test_seconds, *self.p_values = map(float, output.split())
        return null_seconds, test_seconds / len(self.p_values)


def prepare_paper_filters(case):
    """Return filters for `PAPER_SAMPLES` evenly spaced samples and chromosome 1's rare variants."""
    keep = case.output_directory / "paper.txt"
    sample_indices = np.linspace(0, len(case.sample_ids) - 1, PAPER_SAMPLES).astype(int)
    case.sample_ids.iloc[sample_indices].to_csv(keep, sep=" ", index=False, header=False)
    return {"maf_class": "rare", "chrom": 1, "keep": keep}


def _build_trial(case, regions, options, peers, check_agreement):
    """Return the same scan as a call and as a command."""
    options = {"pheno": case.pheno_path, "trait": "status", "pcs": case.pcs_path} | options
    flags = format_flags(options)
    if isinstance(regions, ps.Windows):
        flags += ["--window-variants", regions.size, "--window-step", regions.stride]
    else:
        flags += ["--regions", regions]
    return Trial(
        lambda: ps.region_tests(case.store_path, regions, **options),
        ["regions", case.store_path, *flags, "--out", case.output_directory / "ours.tsv"],
        peers,
        check_agreement,
    )


def _build_asymptotic_trial(case, test, call, tolerance):
    if case.shape.min_maf:
        return None
    filters = {"maf_class": "rare"} | case.sample_filters
    if len(case.select_variants("rare")) > 5_000 * REGION_SIZE:
        filters["chrom"] = "1-2"
    peer = SkatPeer(case, filters, PEER_REGION_COUNT, 10, f"{call}$p.value")

    def time_peer():
        null_seconds, region_seconds = peer.measure_seconds()
        return null_seconds + region_seconds * len(peer.region_names)

    def check_agreement(result):
        actual, expected = result["p_value"][:PEER_REGION_COUNT], np.array(peer.p_values)
        # R's quadrature misses the mass near 0 where SKAT-O's p-value is large, and returns 1.
        error = np.abs(actual - expected)[expected < 0.8].max()
        assert error < tolerance, error
        return f"p-values within {error:.0e}; {len(result):,} regions"

    options = filters | {"tests": test, "p_value": "asymptotic"}
    trial = _build_trial(
        case,
        ps.Windows(REGION_SIZE, unit="variants"),
        options,
        {"Rscript SKAT": time_peer},
        check_agreement,
    )
    # The triangle of G'WG, and G'WX for 12 columns.
    work = (
        measure_sgemm,
        lambda: (
            len(peer.region_names) * len(case.sample_ids) * REGION_SIZE * (REGION_SIZE + 2 * 12)
        ),
    )
    return replace(trial, work=work)


@register_row("SSU, regions of 40 rare variants", target=30)
def benchmark_ssu(case):
    return _build_asymptotic_trial(case, "ssu", 'SKAT(Z, null, kernel = "linear")', 1e-5)


@register_row("SKAT, regions of 40 rare variants", target=30)
def benchmark_skat(case):
    return _build_asymptotic_trial(case, "skat", "SKAT(Z, null)", 1e-5)


@register_row("SKAT-O, regions of 40 rare variants", target=50)
def benchmark_skato(case):
    return _build_asymptotic_trial(case, "skato", 'SKAT(Z, null, method = "SKATO")', 1e-3)


@register_row("Bootstrap, 457 samples, a million resamples", target=100)
def benchmark_bootstrap(case):
    if case.shape.min_maf or len(case.sample_ids) < PAPER_SAMPLES:
        return None
    resample_count, peer_resample_count = 10**6, 10**4
    filters = prepare_paper_filters(case)
    call = 'Get_Resampling_Pvalue(SKAT(Z, null, kernel = "linear"))$p.value'
    peer = SkatPeer(
        case,
        filters,
        1,
        1,
        call,
        f', n.Resampling = {peer_resample_count}, type.Resampling = "bootstrap"',
    )

    def check_agreement(result):
        # R does not project its resamples, so the two differ by more than Monte Carlo error.
        error = abs(result["p_value"].item() - peer.p_values[0])
        assert error < 0.05, error
        return f"p-values within {error:.3f}"

    options = filters | {
        "n_pcs": 1,
        "tests": "ssu",
        "p_value": "bootstrap",
        "bootstrap": resample_count,
    }
    peers = {
        "Rscript SKAT": lambda: sum(peer.measure_seconds()) * resample_count / peer_resample_count
    }
    work = measure_sgemm, lambda: 2 * PAPER_SAMPLES * REGION_SIZE * resample_count
    return replace(
        _build_trial(case, peer.region_names[0], options, peers, check_agreement), work=work
    )


def _build_genome_trial(case, method):
    if case.shape.n_samples < 40_000:
        return None
    rare = len(
        ps.open_cohort(case.store_path).select(**case.sample_filters).resolve_selection("rare")
    )
    step = min(
        max(rare // (GENOME_REGIONS + 100), 1), REGION_SIZE
    )  # a short genome's windows overlap

    def check_agreement(result):
        regions = len(result) // 3
        assert regions >= GENOME_REGIONS
        assert result["p_value"].notna().all()
        return f"{regions:,} regions; lambda of SKAT {result.attrs['account']['lambda of skat']}"

    options = {"maf_class": "rare", "p_value": method} | case.sample_filters
    return _build_trial(
        case, ps.Windows(REGION_SIZE, step, "variants"), options, {}, check_agreement
    )


@register_row("20,000 regions in 40,000 samples, asymptotic")
def benchmark_genome_asymptotic(case):
    return _build_genome_trial(case, "asymptotic")


@register_row("20,000 regions in 40,000 samples, default p-values")
def benchmark_genome_auto(case):
    return _build_genome_trial(case, "auto")
