"""The null model of a user's design, or a message that names the covariates at fault."""

from popstrat_dask.exceptions import ConvergenceError, quote_values
from popstrat_dask.io.design import Design
from popstrat_dask.models.families import FAMILIES
from popstrat_dask.models.null import NullModel, fit_null_model


def fit_design(design: Design) -> NullModel:
    """Fit the trait on the covariates, taking the samples as independent."""
    assert design.y is not None
    fit = fit_null_model(design.y, design.covariates, FAMILIES[design.trait_type])
    if not fit.converged:
        raise ConvergenceError(
            f"Together the covariates ({quote_values(design.names[1:], 30)}) "
            f"{fit.family.failure_cause}, so the null model has no fit. Use fewer covariates or "
            "PCs."
        )
    return fit
