"""Reference implementations of the single-variant tests and mixed models, and their test data."""

import numpy as np
import pandas as pd
from scipy import linalg, optimize, sparse, stats
from scipy.special import expit


def fit_least_squares(y, z, g):
    called = ~np.isnan(g)
    x, y = np.column_stack([z, g])[called], y[called]
    beta = np.linalg.lstsq(x, y)[0]
    df = called.sum() - np.linalg.matrix_rank(x)
    error = np.sqrt(((y - x @ beta) ** 2).sum() / df * np.linalg.pinv(x.T @ x)[-1, -1])
    return beta[-1], error, 2 * stats.t.sf(abs(beta[-1] / error), df)


def fit_logistic_regression(y, z, g, firth):
    called = ~np.isnan(g)
    x, y = np.column_stack([z, g])[called], y[called]
    beta = np.zeros(x.shape[1])
    for _ in range(5000):
        mu = expit(x @ beta)
        covariance = np.linalg.inv(x.T * (mu * (1 - mu)) @ x)
        h = mu * (1 - mu) * (x @ covariance * x).sum(1)
        step = covariance @ x.T @ (y - mu + firth * h * (0.5 - mu))
        beta += step / max(1 + firth, abs(step).max())
        if abs(step).max() < 1e-8:
            return beta[-1], np.sqrt(covariance[-1, -1])
    raise AssertionError("the reference implementation did not converge")


def estimate_reml(y, z, k):
    """Return δ and σ_g², from the spectrum of K in Z's orthogonal complement."""
    b = linalg.null_space(z.T)
    xi, e = np.linalg.eigh(b.T @ k @ b)
    eta = e.T @ b.T @ y
    f = len(xi)

    def compute_loss(log_delta):
        d = xi + np.exp(log_delta)
        if d.min() <= 0:
            return np.inf
        return -(f * np.log(f / (2 * np.pi * (eta**2 / d).sum())) - f - np.log(d).sum()) / 2

    best_log_delta = min(np.linspace(-10, 10, 401), key=compute_loss)
    bounds = (max(best_log_delta - 0.05, -10), min(best_log_delta + 0.05, 10))
    result = optimize.minimize_scalar(compute_loss, bounds=bounds, options={"xatol": 1e-8})
    return np.exp(result.x), (eta**2 / (xi + np.exp(result.x))).sum() / f


def run_emmax(y, z, k, delta, genotypes):
    """Return (m, 3): β, its standard error and p."""
    whiten = np.linalg.inv(np.linalg.cholesky(k + delta * np.eye(len(k))))
    y, z = whiten @ y, whiten @ z
    return np.array([fit_least_squares(y, z, whiten @ g) for g in impute_means(genotypes)])


def compute_projection(covariance, z):
    inverse = np.linalg.inv(covariance)
    return inverse - inverse @ z @ np.linalg.solve(z.T @ inverse @ z, z.T @ inverse)


def solve_quasi_likelihood(y, z, k):
    """Return τ, μ and P: the root of REML's score, solving the working model at each τ."""

    def solve_working_model(tau):
        eta = np.zeros(len(y))
        for _ in range(12):
            mu = expit(eta)
            w = mu * (1 - mu)
            p = compute_projection(np.diag(1 / w) + tau * k, z)
            working = eta + (y - mu) / w
            eta = working - p @ working / w
        return mu, p

    def compute_reml_score(tau):
        mu, p = solve_working_model(tau)
        return (y - mu) @ k @ (y - mu) - (p * k).sum()

    tau = (
        optimize.brentq(compute_reml_score, 0, 10, xtol=1e-7) if compute_reml_score(0) > 0 else 0.0
    )
    return tau, *solve_working_model(tau)


def impute_means(genotypes):
    return np.where(np.isnan(genotypes), np.nanmean(genotypes, axis=1, keepdims=True), genotypes)


def simulate_sibships(seed, sizes, frequencies):
    """Simulate sibships of `sizes` by gene dropping, and return their codes (m, n) and K."""
    rng = np.random.default_rng(seed)
    family = np.repeat(np.arange(len(sizes)), sizes)
    founders = rng.random((4, len(frequencies), len(sizes))) < np.asarray(frequencies)[:, None]
    founders = founders[:, :, family]
    first = rng.random((2, len(frequencies), len(family))) < 0.5
    codes = np.where(first, founders[:2], founders[2:]).sum(0, np.uint8)
    blocks = [(np.ones((size, size)) + np.eye(size)) / 2 for size in sizes]
    return codes, sparse.csr_array(sparse.block_diag(blocks))


def make_sample_ids(n):
    return [f"s{i}" for i in range(n)]


def make_sample_table(y, covariates=None, **columns):
    if covariates is not None:
        columns |= {f"c{j}": column for j, column in enumerate(covariates.T)}
    return pd.DataFrame({"IID": make_sample_ids(len(y)), "y": y, **columns})


def label_matrix(matrix):
    matrix = matrix.toarray() if sparse.issparse(matrix) else matrix
    return pd.DataFrame(
        matrix, index=make_sample_ids(len(matrix)), columns=make_sample_ids(len(matrix))
    )


def write_sparse(matrix, prefix):
    lower = sparse.tril(matrix).tocoo()
    lines = (f"{i}\t{j}\t{x}\n" for i, j, x in zip(lower.row, lower.col, lower.data, strict=True))
    prefix.with_suffix(".grm.sp").write_text("".join(lines))
    prefix.with_suffix(".grm.id").write_text(
        "".join(f"0\t{i}\n" for i in make_sample_ids(matrix.shape[0]))
    )
    return prefix
