"""The Wald test in linear regression. A sample without a call is left out of that variant's fit."""

from dataclasses import dataclass

import numpy as np

from popstrat_dask.association.single.effects import Effects, encode_method
from popstrat_dask.kernels.blocks import MISSING, Block, count_block_codes
from popstrat_dask.kernels.linear import compute_student_log_p, fit_least_squares
from popstrat_dask.kernels.products import multiply_block
from popstrat_dask.models.null import NullModel
from popstrat_dask.models.scores import MIN_VARIANCE_FRACTION
from popstrat_dask.typing import Floats


@dataclass(frozen=True)
class LinearTest:
    """The covariates' orthonormal basis with the trait's unit residual after it, (n, q + 1)."""

    columns: Floats
    residual_norm: float

    @classmethod
    def from_null_model(cls, null: NullModel) -> "LinearTest":
        norm = float(np.linalg.norm(null.covariance.residual))
        return cls(np.column_stack([null.covariance.z, null.covariance.residual / norm]), norm)

    def estimate_effects(self, block: Block) -> Effects:
        counts = count_block_codes(block)
        values = np.tile([0.0, 1.0, 2.0, 0.0], (block.n_variants, 1))
        products = multiply_block(block, values, self.columns)
        beta, error, df = fit_least_squares(
            block, counts, products, self.columns, MIN_VARIANCE_FRACTION
        )
        return Effects(
            beta * self.residual_norm,
            error * self.residual_norm,
            compute_student_log_p(beta / error, df),
            encode_method("linear", beta),
            block.n_samples - counts[:, MISSING],
        )
