"""The logistic mixed model of one trait, by penalised quasi-likelihood."""

from collections import deque
from collections.abc import Iterable

import numpy as np
from scipy.special import expit, logit

from popstrat_dask.exceptions import ConvergenceError
from popstrat_dask.models.covariance import Fit
from popstrat_dask.models.logistic import MAX_LOG_ODDS
from popstrat_dask.models.mixed.covariance import KinshipCovariance, normalise_basis
from popstrat_dask.models.mixed.relatedness import Matrix, Relatedness
from popstrat_dask.models.scores import compute_inverse_root
from popstrat_dask.typing import Floats

MAX_ITERATIONS = 100
SEPARATION_LOG_ODDS = 22.0  # log odds; a sample beyond them has a weight below 3e-10
HISTORY_LENGTH = 5  # iterations
TOLERANCE = 1e-5  # on the log odds, and on the polygenic variance in their units


def fit_quasi_likelihood(
    y: Floats, offset: Floats, start_mean: Floats, z: Floats, relatedness: Relatedness
) -> Fit[KinshipCovariance]:
    """Fit a linear mixed model to the working response, iterating to convergence.

    τ takes one step of average-information REML each time (Chen et al., AJHG 98:653). Samples
    that a covariate separates, such as a variant found only in cases, have no finite log odds.
    They are fixed at `SEPARATION_LOG_ODDS`, which is equivalent to excluding them.
    """
    start_log_odds = logit(start_mean).clip(-SEPARATION_LOG_ODDS, SEPARATION_LOG_ODDS)
    state = np.append(start_log_odds, 0.0)  # the log odds, then τ·scale
    is_free = np.abs(start_log_odds) < SEPARATION_LOG_ODDS
    history: deque[tuple[Floats, Floats]] = deque(maxlen=HISTORY_LENGTH)
    for _ in range(MAX_ITERATIONS):
        log_odds = state[:-1]
        tau = state[-1] / relatedness.scale
        mean = expit(log_odds.clip(-MAX_LOG_ODDS, MAX_LOG_ODDS))
        weight = mean * (1 - mean)
        working_response = log_odds + (y - mean) / weight
        try:
            precision = relatedness.compute_precision(tau, 1 / weight)
        except np.linalg.LinAlgError:
            raise relatedness.build_indefinite_error(
                "the logistic mixed model cannot be fitted"
            ) from None
        basis, cross = normalise_basis(z, precision @ z)
        py = _apply_projection(precision, cross, working_response - offset)
        kpy = relatedness.multiply_vectors(py)
        score = (
            py @ kpy
            - relatedness.compute_product_trace(precision)
            + np.vdot(cross, relatedness.multiply_vectors(cross))
        )
        step = max(score / (kpy @ _apply_projection(precision, cross, kpy)), -tau)
        change = np.append(
            is_free * (working_response - py / weight - log_odds), step * relatedness.scale
        )
        if (max_change := np.abs(change).max()) < TOLERANCE:
            root = compute_inverse_root(basis.T * weight @ basis)
            components = {"genetic variance": float(tau)}
            covariance = KinshipCovariance(
                y - mean, weight, np.ones(()), basis, root, precision, cross, components
            )
            return Fit(mean, covariance, np.ones((), bool))
        if max_change > 0.5:
            history.clear()
        history.append((state, change / max(1.0, max_change / 2)))
        state = _extrapolate_state(history)
        state[-1] = max(state[-1], 0.0)
    raise ConvergenceError(
        "The logistic mixed model did not converge, as happens when kinship alone separates the "
        "cases from the controls. Fit a linear model instead (--linear)."
    )


def _extrapolate_state(history: Iterable[tuple[Floats, Floats]]) -> Floats:
    """Return the next state from recent states and their changes, by Anderson's mixing.

    τ and the log odds each depend on the other's last value, so fixed-point steps can oscillate.
    """
    states, changes = (np.array(values) for values in zip(*history, strict=True))
    mixing = np.linalg.lstsq(np.diff(changes, axis=0).T, changes[-1], rcond=1e-6)[0]
    return states[-1] + changes[-1] - mixing @ np.diff(states + changes, axis=0)


def _apply_projection(precision: Matrix, cross: Floats, x: Floats) -> Floats:
    """Return Px."""
    return precision @ x - cross @ (x @ cross)
