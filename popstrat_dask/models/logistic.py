"""Logistic regression of a batch of traits on shared covariates."""

from collections.abc import Callable

import numpy as np

from popstrat_dask.models.scores import compute_inverse_root
from popstrat_dask.typing import Bools, Floats

MAX_ITERATIONS = 30
MAX_LOG_ODDS = 30.0  # beyond it a fitted probability would round to 0 or 1


def fit_logistic(
    y: Floats, z: Floats, offset: Floats, start: Floats
) -> tuple[Floats, Floats, Bools]:
    """Run Newton's method with step halving from `start` (..., q), on orthonormal covariates.

    Return μ, the square root of (z′Wz)⁻¹, and whether each trait converged.
    """
    n, q = z.shape
    batch_shape = y.shape[:-1]
    traits = y.reshape(-1, n)
    offset = offset.reshape(len(traits), -1)
    compute_information = _build_information_function(z, len(traits))
    mean: Floats = np.empty_like(traits)
    final_hessian = np.empty((len(traits), q, q))
    converged = np.zeros(len(traits), bool)

    active = np.arange(len(traits))
    observed = traits @ z
    beta = start.reshape(-1, q)
    mu, loglik = _evaluate_likelihood(beta, z, offset, observed)
    # A step changes no log odds by more than max_row_norm·|step|.
    max_row_norm = np.sqrt((z**2).sum(1).max())
    for iteration in range(MAX_ITERATIONS + 1):
        hessian = compute_information(mu * (1 - mu))
        step = np.linalg.solve(hessian, (observed - mu @ z)[..., None])[..., 0]
        max_change = max_row_norm * np.sqrt((step**2).sum(1))
        converged[active] = is_done = max_change < 1e-9
        is_done |= iteration == MAX_ITERATIONS
        if is_done.any():
            mean[active[is_done]] = mu[is_done]
            final_hessian[active[is_done]] = hessian[is_done]
            if is_done.all():
                break
            active, beta, step, offset, observed, loglik = (
                x[~is_done] for x in (active, beta, step, offset, observed, loglik)
            )
        mu, new_loglik = _evaluate_likelihood(beta + step, z, offset, observed)
        for _ in range(20):
            is_worse = new_loglik < loglik - 1e-9 * (1 + np.abs(loglik))
            if not is_worse.any():
                break
            step[is_worse] /= 2
            mu[is_worse], new_loglik[is_worse] = _evaluate_likelihood(
                (beta + step)[is_worse], z, offset[is_worse], observed[is_worse]
            )
        beta = beta + step
        loglik = new_loglik

    root = compute_inverse_root(final_hessian).reshape(*batch_shape, q, q)
    return mean.reshape(y.shape), root, converged.reshape(batch_shape)


def _evaluate_likelihood(
    beta: Floats, z: Floats, offset: Floats, observed: Floats
) -> tuple[Floats, Floats]:
    """Return μ and the log likelihood less y′offset; `observed` is y′z."""
    odds = np.exp(np.minimum(np.maximum(beta @ z.T + offset, -700), 700))
    total = 1 + odds
    mean = np.clip(odds / total, np.exp(-MAX_LOG_ODDS), 1 - np.exp(-MAX_LOG_ODDS))
    return mean, (beta * observed).sum(1) - np.log(total).sum(1)


def _build_information_function(z: Floats, trait_count: int) -> Callable[[Floats], Floats]:
    """Return a function from weights (t, n) to z′Wz (t, q, q), vectorised over traits."""
    q = z.shape[1]
    if trait_count <= q:
        return lambda weight: (z.T * weight[:, None, :]) @ z
    rows, columns = np.triu_indices(q)
    pair_index = np.empty((q, q), int)
    pair_index[rows, columns] = pair_index[columns, rows] = np.arange(len(rows))
    products = z[:, rows] * z[:, columns]
    return lambda weight: (weight @ products)[:, pair_index]
