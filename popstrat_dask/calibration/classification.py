"""Estimate rates from simulated rejections, classify the candidates and format the advice."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from popstrat_dask.calibration.candidates import Candidate
from popstrat_dask.calibration.trials import POWER, TYPE_I, UNCONFOUNDED, Cell
from popstrat_dask.simulation.simulate import Z_95, compute_wilson_interval
from popstrat_dask.typing import Floats

MAX_ERROR_RATIO = 1.2  # tolerated type I error, as a multiple of alpha
MAX_POWER_LOSS = 0.05  # of power, beyond Monte Carlo error
MAX_FAILED_FRACTION = 0.05  # in excess of the candidate with the fewest failed fits
# A single region can correlate with a confounder by chance, so only region sets classify.
POOLED_REGION_SETS = ("ordinary", "differentiated")
RECOMMENDED = "recommended"
ACCEPTABLE = "also fine"
INFLATED = "inflated"
UNDERPOWERED = "loses power"
FIT_FAILURE = "often has no fit"


class RateEstimate(NamedTuple):
    """A rejection rate with its 95% interval, and the counts of all and of failed trials."""

    rate: float
    ci_low: float
    ci_high: float
    trials: int
    failed: int


def tabulate_rates(
    rejections: dict[Cell, Floats], candidates: Sequence[Candidate], tests: Sequence[str]
) -> pd.DataFrame:
    """Return a rate with its 95% interval for each candidate, cell and test."""
    rows = [
        (
            candidate.name,
            *candidate,
            *cell,
            test,
            *_estimate_rate(rejected[candidate_index, test_index]),
        )
        for candidate_index, candidate in enumerate(candidates)
        for cell, rejected in rejections.items()
        for test_index, test in enumerate(tests)
    ]
    return pd.DataFrame(
        rows,
        columns=["candidate", *Candidate._fields, *Cell._fields, "test", *RateEstimate._fields],
    )


def _estimate_rate(rejected: Floats) -> RateEstimate:
    """Estimate a rate from (regions, replicates), whose regions share each replicate's trait."""
    fit_counts = np.isfinite(rejected).sum(axis=0)
    rejection_counts = np.nansum(rejected, axis=0)
    n = int(fit_counts.sum())
    if n == 0:
        return RateEstimate(np.nan, np.nan, np.nan, rejected.size, rejected.size)
    rate = rejection_counts.sum() / n
    cluster_variance = ((rejection_counts - rate * fit_counts) ** 2).sum()
    binomial_variance = n * rate * (1 - rate)
    effective_count = (
        n * binomial_variance / cluster_variance if cluster_variance > binomial_variance else n
    )
    low, high = compute_wilson_interval(np.array(rate), np.array(effective_count))
    return RateEstimate(float(rate), float(low), float(high), rejected.size, rejected.size - n)


def classify_candidates(
    rates: pd.DataFrame,
    rejections: dict[Cell, Floats],
    candidates: Sequence[Candidate],
    alpha: float,
) -> pd.DataFrame:
    """Return each candidate's verdict and reason. `candidates` must be ordered simplest first."""
    names = [candidate.name for candidate in candidates]
    table = pd.DataFrame(candidates, index=pd.Index(names, name="candidate"))
    null_rates = _compute_excess_error(rates, names[0], alpha)
    worst = null_rates.sort_values("excess", ascending=False).groupby("candidate").head(1)
    worst = worst.set_index("candidate").reindex(names)
    totals = rates.groupby("candidate")[["failed", "trials"]].sum().reindex(names)
    failed = totals["failed"] / totals["trials"]
    has_fit_failures = (failed - failed.min() > MAX_FAILED_FRACTION) | worst["rate"].isna()
    is_valid = (~has_fit_failures & ~(worst["excess"] > 0)).to_numpy()
    loss = _describe_power_losses(rejections, is_valid, list(dict.fromkeys(rates["test"])))
    powers = rates.query("measure == @POWER and regions == 'ordinary'")
    by_scenario = powers.groupby(["scenario", "candidate"], sort=False)["rate"].mean()
    table["type_i_error"] = null_rates.groupby("candidate")["rate"].max()
    unconfounded, stratified = by_scenario.index.unique("scenario")
    table["power"], table["power_stratified"] = by_scenario[unconfounded], by_scenario[stratified]
    table["verdict"], table["reason"] = ACCEPTABLE, ""
    for candidate_index, name in enumerate(names):
        row = worst.loc[name]
        reasons = {}  # by verdict, in order of precedence
        if has_fit_failures[name]:
            reasons[FIT_FAILURE] = f"no fit in {failed[name]:.0%} of the trials"
        if row["excess"] > 0:
            context = f"{row['test']}, {row['regions']} regions, {row['scenario']}"
            reasons[INFLATED] = f"type I error {row['rate']:.3f} ({context})"
        if loss[candidate_index]:
            reasons[UNDERPOWERED] = loss[candidate_index]
        if reasons:
            table.loc[name, "verdict"] = next(iter(reasons))
            table.loc[name, "reason"] = "; ".join(reasons.values())
    if is_valid.any():
        is_acceptable = table["verdict"] == ACCEPTABLE
        # If every valid candidate loses power in some cell, select the highest mean power.
        best = is_acceptable.idxmax() if is_acceptable.any() else table["power"][is_valid].idxmax()
        table.loc[best, "verdict"] = RECOMMENDED
    return table.reset_index()


def _compute_excess_error(rates: pd.DataFrame, unadjusted: str, alpha: float) -> pd.DataFrame:
    """Return the null rates with `excess`: the lower confidence bound minus the tolerated rate.

    Inflation with neither confounding nor adjustment is due to the test and raises the tolerance.
    """
    null_rates = rates[(rates["measure"] == TYPE_I) & rates["regions"].isin(POOLED_REGION_SETS)]
    baseline = null_rates[
        (null_rates["scenario"] == UNCONFOUNDED) & (null_rates["candidate"] == unadjusted)
    ]
    baseline = baseline[["regions", "test"]].assign(level=baseline["ci_low"].clip(lower=alpha))
    null_rates = null_rates.merge(baseline, on=["regions", "test"])
    return null_rates.assign(excess=null_rates["ci_low"] - MAX_ERROR_RATIO * null_rates["level"])


def _describe_power_losses(
    rejections: dict[Cell, Floats], is_valid: np.ndarray, tests: list[str]
) -> list[str]:
    """Describe each candidate's largest significant power loss against the best valid candidate.

    If no candidate is valid, all are compared in the unconfounded scenario.
    """
    losses = [""] * len(is_valid)
    max_loss_bounds = np.full(len(is_valid), MAX_POWER_LOSS)
    for cell, rejected in rejections.items():
        is_comparator = (
            is_valid if is_valid.any() else np.full(len(is_valid), cell.scenario == UNCONFOUNDED)
        )
        if cell.measure != POWER or not is_comparator.any():
            continue
        for test, test_rejections in zip(
            tests, np.nan_to_num(rejected[:, :, 0]).swapaxes(0, 1), strict=True
        ):
            power = test_rejections.mean(axis=1)
            best = np.where(is_comparator, power, -1).argmax()
            differences = test_rejections[best] - test_rejections
            loss_bounds = differences.mean(axis=1) - Z_95 * differences.std(axis=1) / np.sqrt(
                test_rejections.shape[1]
            )
            for candidate_index in np.flatnonzero(loss_bounds > max_loss_bounds):
                regions = "ordinary regions" if cell.regions == "ordinary" else cell.regions
                context = f"{test}, {regions}, {cell.scenario}"
                losses[candidate_index] = (
                    f"power {power[candidate_index]:.2f} where {power[best]:.2f} is possible "
                    f"({context})"
                )
                max_loss_bounds[candidate_index] = loss_bounds[candidate_index]
    return losses


def format_advice(table: pd.DataFrame, rates: pd.DataFrame, alpha: float) -> str:
    """Return the recommendation as text."""
    by_name = table.set_index("candidate")
    unadjusted = table.iloc[0]
    recommended = table[table["verdict"] == RECOMMENDED]
    if recommended.empty:
        closest = table.loc[table["type_i_error"].idxmin()]
        return (
            f"None of the {len(table)} adjustments tried holds the level of {alpha:g} in this "
            f"cohort. The closest is {closest['candidate']}, with {closest['reason']}; without "
            f"adjustment the type I error reaches {unadjusted['type_i_error']:.3f}. Analyse the "
            "groups apart or match cases to controls, and distrust hits in differentiated regions."
        )
    best = recommended.iloc[0]
    needs_adjustment = best["candidate"] != unadjusted["candidate"]
    sentences = [
        f"Use {best['candidate']}." if needs_adjustment else "This cohort needs no adjustment."
    ]
    if best["reason"]:
        sentences.append(
            f"Every candidate that holds the level of {alpha:g} gives up some power. This is the "
            f"most powerful of them, with {best['reason']}."
        )
    else:
        sentences.append(
            f"Of {len(table)} candidates, that is the simplest that holds the level of {alpha:g} "
            "and loses no clear power."
        )
    candidate_rates = rates[
        (rates["candidate"] == best["candidate"]) & (rates["measure"] == TYPE_I)
    ]
    is_pooled = candidate_rates["regions"].isin(POOLED_REGION_SETS)
    worst = candidate_rates.loc[candidate_rates["rate"][is_pooled].idxmax()]
    sentences.append(
        f"Its highest type I error in any scenario was {worst['rate']:.3f} (95% interval "
        f"{worst['ci_low']:.3f} to {worst['ci_high']:.3f})."
    )
    if needs_adjustment:
        sentences.append(f"Without adjustment, the tests have {unadjusted['reason']}.")
    common = table[(table["source"] == "common") & ~table["mixed"]]
    if (best["mixed"] or best["source"] not in ("", "common")) and len(common):
        closest = common.loc[common["type_i_error"].idxmin()]
        acceptable_names = common[common["verdict"] == ACCEPTABLE]["candidate"]
        sentences.append(
            f"With common variants it would take {acceptable_names.iloc[0]}."
            if len(acceptable_names)
            else f"Common-variant PCs do not do it: {closest['candidate']} still have "
            f"{closest['reason']}."
        )
        rare = table[(table["source"] == "rare") & (table["verdict"] == ACCEPTABLE)]["candidate"]
        if (
            len(rare)
            and not len(acceptable_names)
            and best["source"] != "rare"
            and not best["mixed"]
        ):
            sentences.append(f"Rare variants hold what they miss: {rare.iloc[0]} would do as well.")
    given = by_name[(by_name["source"] == "given") & ~by_name["mixed"]]
    if len(given) and (last := given.iloc[-1])["verdict"] not in (ACCEPTABLE, RECOMMENDED):
        sentences.append(f"Do not use the {last.name}, which have {last['reason']}.")
    candidate_rates = candidate_rates[
        ~is_pooled & (candidate_rates["ci_low"] > MAX_ERROR_RATIO * alpha)
    ]
    for name, rate in candidate_rates.groupby("regions", sort=False)["rate"].max().items():
        sentences.append(f"Take care with {name}: its own type I error reaches {rate:.3f}.")
    return " ".join(sentences)
