"""The genomic inflation factor."""

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import ndtri


def inflation(p_values: ArrayLike) -> float:
    """Return lambda as `gcontrol2` in R's gap defines it, or NaN for fewer than two p-values.

    It is the median of the χ²₁ statistics that have these p-values, over the median that m evenly
    spread p-values, 1/m to 1, would give. Missing p-values are left out.
    """
    p = np.asarray(p_values, float).ravel()
    p = p[~np.isnan(p)]
    if len(p) < 2:
        return np.nan
    middle = np.array([(len(p) - 1) // 2, len(p) // 2])
    p.partition(middle)
    return float(
        np.mean(ndtri(p[middle] / 2) ** 2) / np.mean(ndtri((middle + 1) / len(p) / 2) ** 2)
    )
