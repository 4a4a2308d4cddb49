"""The Wald test in logistic regression, with Firth's fit for separation or a low allele count."""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit, logit

from popstrat_dask.association.single.effects import METHODS, Effects, encode_method
from popstrat_dask.association.single.score import (
    compute_saddlepoint_log_p,
    compute_weighted_variance,
)
from popstrat_dask.kernels.blocks import MISSING, Block, count_block_codes, pack_bits
from popstrat_dask.kernels.logistic import UNCALLED, Expansion, fit_columns, fit_lists
from popstrat_dask.kernels.products import compute_imputed_values, expand_block, multiply_block
from popstrat_dask.kernels.subset import take_subset
from popstrat_dask.models.null import NullModel
from popstrat_dask.models.scores import SADDLEPOINT_MIN_Z, compute_inverse_root
from popstrat_dask.models.tails import compute_normal_log_p
from popstrat_dask.typing import Floats, Ints

MIN_EXPECTED_MAC = 5  # minor alleles among the cases, or the controls if they are fewer
MAX_SERIES_COVARIATES = 100  # the series has q³ terms
CALLS_PER_BATCH = 2**19


@dataclass(frozen=True)
class LogisticTest:
    """A logistic null fit, with the expansions that the two kinds of fit start from."""

    null: NullModel
    ordinary: Expansion
    firth: Expansion

    @classmethod
    def from_null_model(cls, null: NullModel) -> "LogisticTest":
        log_odds = logit(null.mean)
        penalised = _fit_firth_log_odds(null.y, null.covariance.z, log_odds)
        return cls(
            null, _build_expansion(null, log_odds, False), _build_expansion(null, penalised, True)
        )

    def estimate_effects(self, block: Block) -> Effects:
        counts, case_counts = (
            count_block_codes(block),
            count_block_codes(block, pack_bits(self.null.y > 0)),
        )
        called = block.n_samples - counts[:, MISSING]
        mac, case_mac = (c[:, 1] + 2 * c[:, 2] for c in (counts, case_counts))
        case_fraction = self.null.y.mean()
        has_low_mac = mac * min(case_fraction, 1 - case_fraction) < MIN_EXPECTED_MAC
        separated = (case_mac == 0) | (case_mac == mac)

        fits = np.full((2, block.n_variants), np.nan)
        _fit_variants(block, np.flatnonzero(~has_low_mac & ~separated), self.ordinary, fits)
        penalised = np.flatnonzero(np.isnan(fits[0]))
        _fit_variants(block, penalised, self.firth, fits)
        beta, error = fits
        log_p, method = compute_normal_log_p(beta / error), encode_method("logistic", beta)
        method[penalised] = encode_method("firth", beta[penalised])

        # With few alleles and few cases a Wald p-value can be too small by orders of magnitude.
        saddlepoint_rows = np.flatnonzero(has_low_mac & (np.abs(beta) >= SADDLEPOINT_MIN_Z * error))
        if len(saddlepoint_rows):
            score_log_p = self._compute_score_log_p(take_subset(block, saddlepoint_rows))
            larger = saddlepoint_rows[score_log_p > log_p[saddlepoint_rows]]
            log_p[saddlepoint_rows] = np.fmax(log_p[saddlepoint_rows], score_log_p)
            method[larger] = METHODS.index("firth_saddlepoint")
        return Effects(beta, error, log_p, method, called)

    def _compute_score_log_p(self, block: Block) -> Floats:
        null = self.null
        u = multiply_block(block, compute_imputed_values(block), null.covariance.residual[:, None])[
            :, 0
        ]
        z = u / np.sqrt(compute_weighted_variance(block, null.mean, null.covariance.basis))
        return compute_saddlepoint_log_p(block, z, null.mean, null.covariance.basis)


def _fit_variants(block: Block, rows: Ints, null: Expansion, fits: Floats) -> None:
    """Fit the variants `rows` into `fits`: from their carriers if that is accurate enough."""
    sparse_rows = rows[block.row[rows] < 0]
    if len(sparse_rows) and null.cubic.size:
        fits[:, sparse_rows] = fit_lists(block, sparse_rows, null)
    rows = rows[np.isnan(fits[0, rows])]
    if len(rows):
        values = compute_imputed_values(block, np.float32)
        values -= values[:, MISSING:].copy()
        values[:, MISSING] = UNCALLED
        for batch in np.array_split(rows, 1 + (len(rows) - 1) * block.n_samples // CALLS_PER_BATCH):
            fits[:, batch] = fit_columns(
                np.ascontiguousarray(expand_block(block, values, batch)), null
            )


def _linearise_model(y: Floats, z: Floats, log_odds: Floats, firth: bool) -> tuple[Floats, ...]:
    """Return the covariates in a basis with z′Wz = I, μ, and the residual whose score is zero."""
    mean = expit(log_odds)
    weight = mean * (1 - mean)
    z = z @ compute_inverse_root(z.T * weight @ z)
    leverage = weight * (z**2).sum(1)
    return z, mean, y - mean + firth * leverage * (0.5 - mean)


def _fit_firth_log_odds(y: Floats, covariates: Floats, log_odds: Floats) -> Floats:
    """Fit the null model with Firth's penalty, from the ordinary fit's `log_odds`."""
    for _ in range(500):
        z, mean, residual = _linearise_model(y, covariates, log_odds, True)
        weight = mean * (1 - mean)
        curvature = z.T * (weight * (1 + weight * (z**2).sum(1))) @ z
        step = z @ np.linalg.solve(curvature, residual @ z)
        log_odds = log_odds + step / max(1.0, np.abs(step).max())
        if np.abs(step).max() < 1e-8:
            break
    return log_odds


def _build_expansion(null: NullModel, log_odds: Floats, firth: bool) -> Expansion:
    z, mean, residual = _linearise_model(null.y, null.covariance.z, log_odds, firth)
    weight = mean * (1 - mean)
    slope = weight * (1 - 2 * mean)
    cubic = np.empty((0, 0))
    if z.shape[1] <= MAX_SERIES_COVARIATES:
        cubic = np.stack([(z.T * (slope * column) @ z).ravel() for column in z.T])
    spread = z.T * (weight * (z**2).sum(1)) @ z
    by_sample = (z.T, 2 * null.y - 1, log_odds, residual, weight, slope)
    single = (np.ascontiguousarray(values, np.float32) for values in by_sample)
    return Expansion._make([*single, cubic, spread, firth])
