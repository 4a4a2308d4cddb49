"""Simulation replicates against R's SKAT, and a complete calibration."""

import pandas as pd

import popstrat_dask as ps
from benchmarks.harness import Trial, format_flags, register_row
from benchmarks.limits import measure_sgemm
from benchmarks.rows.regions import PAPER_SAMPLES, REGION_SIZE, SkatPeer, prepare_paper_filters

REPLICATES, PEER_REPLICATES, RESAMPLES = 5_000, 100, 200

# One replicate in R: permute the case labels, fit and resample the null model, run one test.
REPLICATE = f"""mean(replicate({PEER_REPLICATES}, {{
  drawn <- sample(y)
  fitted <- SKAT_Null_Model(drawn ~ X, out_type = "D", Adjustment = FALSE,
                            n.Resampling = {RESAMPLES}, type.Resampling = "bootstrap")
  Get_Resampling_Pvalue(SKAT(Z, fitted, kernel = "linear"))$p.value <= 0.5
}}))"""


@register_row("Simulation, 457 samples, B = 200, five tests against one", target=100)
def benchmark_simulate(case):
    if case.shape.min_maf or len(case.sample_ids) < PAPER_SAMPLES:
        return None
    filters = prepare_paper_filters(case)
    peer = SkatPeer(case, filters, 1, 1, REPLICATE)

    def check_agreement(result):
        # A hundred replicates in R are most informative at the level 0.5.
        actual, expected = result.query("test == 'ssu'")["rate"].item(), peer.p_values[0]
        assert abs(actual - expected) < 3.5 * (0.25 / PEER_REPLICATES) ** 0.5, (actual, expected)
        return f"null rates {actual:.2f} and {expected:.2f} at level 0.5"

    options = filters | {"heritability": 0, "pcs": case.pcs_path, "n_pcs": 1, "alpha": 0.5}
    options |= {"regions": peer.region_names[0], "replicates": REPLICATES, "bootstrap": RESAMPLES}
    return Trial(
        lambda: ps.simulate(case.store_path, **options),
        [
            "simulate",
            case.store_path,
            *format_flags(options),
            "--out",
            case.output_directory / "ours.tsv",
        ],
        {"Rscript SKAT": lambda: peer.measure_seconds()[1] * REPLICATES / PEER_REPLICATES},
        check_agreement,
        (measure_sgemm, lambda: 2 * PAPER_SAMPLES * REGION_SIZE * RESAMPLES * REPLICATES),
    )


@register_row("Calibration with the defaults, and its report")
def benchmark_calibrate(case):
    def check_agreement(result):
        verdicts = pd.read_csv(case.output_directory / "calibration/candidates.tsv", sep="\t")[
            "verdict"
        ]
        assert verdicts.tolist() == result.candidates["verdict"].tolist()
        return result.advice.partition(".")[0]

    options = {"pheno": case.pheno_path, "trait": "status"} | case.sample_filters
    return Trial(
        lambda: ps.calibrate(case.store_path, out=case.output_directory / "called", **options),
        [
            "calibrate",
            case.store_path,
            *format_flags(options),
            "--out",
            case.output_directory / "calibration",
        ],
        check_agreement=check_agreement,
    )
