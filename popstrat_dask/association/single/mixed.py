"""Single variants under a mixed model: EMMAX's F-test, and the logistic model's score test.

Both need U = g′Py and V = g′Pg, with each missing call at its variant's mean.
"""

from dataclasses import dataclass

import numpy as np

from popstrat_dask.association.single.effects import METHODS, Effects, encode_method
from popstrat_dask.association.single.score import (
    compute_saddlepoint_log_p,
    compute_weighted_variance,
    estimate_penalised_effects,
    extract_variant_carriers,
)
from popstrat_dask.kernels.blocks import Block, count_block_codes
from popstrat_dask.kernels.linear import compute_student_log_p
from popstrat_dask.kernels.products import compute_imputed_values, expand_block, multiply_block
from popstrat_dask.kernels.quadratic import compute_dense_forms, compute_sparse_forms
from popstrat_dask.kernels.subset import take_subset
from popstrat_dask.models.mixed.covariance import KinshipCovariance, rescale_log_p
from popstrat_dask.models.null import NullModel
from popstrat_dask.models.scores import (
    MIN_VARIANCE_FRACTION,
    SADDLEPOINT_MIN_Z,
    compute_normal_deviate,
)
from popstrat_dask.models.tails import compute_normal_log_p
from popstrat_dask.typing import Floats, Ints

PANEL_WIDTH = 256  # columns of the triangular factor in one product
CALLS_PER_BATCH = 2**22


@dataclass(frozen=True)
class MixedTest:
    """A null model and, if it is dense, the factor L of Σ⁻¹ = LL′ without its zero half."""

    null: NullModel[KinshipCovariance]
    panels: list[Floats]  # float32 (n − first, PANEL_WIDTH)

    @classmethod
    def from_null_model(cls, null: NullModel[KinshipCovariance]) -> "MixedTest":
        if not isinstance(null.covariance.precision, np.ndarray):
            return cls(null, [])
        root = np.linalg.cholesky(null.covariance.precision)
        panels = [
            root[first:, first : first + PANEL_WIDTH] for first in range(0, len(root), PANEL_WIDTH)
        ]
        return cls(null, [panel.astype(np.float32) for panel in panels])

    def estimate_effects(self, block: Block) -> Effects:
        null, (u, v) = self.null, self._compute_scores(block)
        n = np.full(block.n_variants, block.n_samples, np.int32)
        if null.family.has_dispersion:
            beta, error, log_p = _run_f_test(u, v, len(null.y) - null.covariance.z.shape[1])
            return Effects(beta, error, log_p, encode_method("emmax", beta), n)
        beta, error, z = u / v, v**-0.5, u * v**-0.5
        log_p, method = compute_normal_log_p(z), encode_method("score", beta)
        if len(tail_rows := np.flatnonzero(np.abs(z) >= SADDLEPOINT_MIN_Z)):
            subset, null_fit = take_subset(block, tail_rows), (null.mean, null.covariance.basis)
            independent_z = u[tail_rows] / np.sqrt(compute_weighted_variance(subset, *null_fit))
            ratio = z[tail_rows] / independent_z
            log_p[tail_rows] = rescale_log_p(
                compute_saddlepoint_log_p(subset, independent_z, *null_fit), ratio
            )
            # U/V overshoots for a rare variant in cases.
            beta[tail_rows] = (
                estimate_penalised_effects(subset, independent_z, *null_fit) * ratio**2
            )
            error[tail_rows] = np.abs(beta[tail_rows]) / compute_normal_deviate(log_p[tail_rows])
            method[tail_rows] = METHODS.index("saddlepoint")
        return Effects(beta, error, log_p, method, n)

    def _compute_scores(self, block: Block) -> tuple[Floats, Floats]:
        """Return U and V. V is NaN for a variant that the covariates explain."""
        covariance = self.null.covariance
        values, counts = compute_imputed_values(block), count_block_codes(block)
        products = multiply_block(
            block, values, np.column_stack([covariance.residual, covariance.cross])
        )
        u, coefficients = products[:, 0], products[:, 1:]
        explained, v = (coefficients**2).sum(1), np.empty(block.n_variants)

        is_dense = (block.row >= 0) & bool(self.panels)
        for rows in _split_into_batches(np.flatnonzero(is_dense), np.full(len(v), block.n_samples)):
            g = expand_block(block, values.astype(np.float32), rows)
            # Without the covariates' part, V is a sum of squares and float32 is sufficient.
            g -= coefficients[rows].astype(np.float32) @ covariance.z.T.astype(np.float32)
            whitened = (g[:, -len(panel) :] @ panel for panel in self.panels)
            v[rows] = sum(np.einsum("ij,ij->i", x, x).astype(float) for x in whitened)
        for rows in _split_into_batches(np.flatnonzero(~is_dense), block.n_samples - counts[:, 0]):
            calls, a = extract_variant_carriers(block, counts, rows)[:3], covariance.precision
            if isinstance(a, np.ndarray):
                v[rows] = compute_dense_forms(*calls, a) - explained[rows]
            else:
                v[rows] = (
                    compute_sparse_forms(*calls, a.indptr, a.indices, a.data) - explained[rows]
                )
        return u, np.where(v > MIN_VARIANCE_FRACTION * (v + explained), v, np.nan)


def _run_f_test(u: Floats, v: Floats, df: int) -> tuple[Floats, Floats, Floats]:
    """Return β, its standard error and log p of F(1, df − 1), where y′Py = df.

    δ stays at the null model's value, and the scale is estimated again with each variant.
    """
    beta = u / v
    error = np.sqrt(np.maximum(df - beta * u, MIN_VARIANCE_FRACTION) / (df - 1) / v)
    return beta, error, compute_student_log_p(beta / error, np.full(len(beta), df - 1.0))


def _split_into_batches(rows: Ints, calls: Ints) -> list[Ints]:
    """Split `rows` into batches that unpack to about `CALLS_PER_BATCH` calls."""
    batch = np.cumsum(calls[rows], dtype=np.int64) // CALLS_PER_BATCH
    return np.split(rows, np.flatnonzero(np.diff(batch)) + 1) if len(rows) else []
