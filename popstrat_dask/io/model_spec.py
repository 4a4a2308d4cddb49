"""The keywords that specify a model's trait, covariates and PCs, and their documentation."""

from collections.abc import Callable, Sequence
from textwrap import fill
from typing import TypedDict

from popstrat_dask.io.missing_codes import MissingCodeLike
from popstrat_dask.io.pcs import PcsLike
from popstrat_dask.io.tables import TableLike


class CovariateOptions(TypedDict, total=False):
    covar: TableLike | None
    covariates: str | Sequence[str] | None
    missing_code: MissingCodeLike


class TraitOptions(CovariateOptions, total=False):
    trait_type: str | None


class PcOptions(TypedDict, total=False):
    pcs: PcsLike | None
    n_pcs: int | None


class ModelSpec(TraitOptions, PcOptions, total=False):
    """The inputs of one model, as `DESCRIPTIONS` defines them. An absent key equals None."""

    pheno: TableLike | None
    trait: str | None


DESCRIPTIONS = {
    "pheno": "A sample table that contains the trait.",
    "trait": "The name of the trait's column in `pheno`.",
    "covar": "A sample table of covariates, if they are not in `pheno`.",
    "covariates": "The covariates' column names, as a list or joined by commas. They are looked up "
    "in `covar`, then in `pheno`. The default is every column of `covar`.",
    "pcs": "Principal components to adjust for: a result of `pca`, or a file of PCs.",
    "n_pcs": "The number of `pcs` to use. The default is all.",
    "trait_type": '``"binary"`` or ``"quantitative"``. Required only if the values are ambiguous.',
    "missing_code": "Numbers or words that mark missing values in the trait and, except 0, in the "
    'covariates: one code, a comma-separated list or a sequence. The code ``"NA"`` declares that '
    "every other number, such as -9, is a measurement.",
}


def document_model_keywords[F: Callable[..., object]](function: F) -> F:
    """Add the `DESCRIPTIONS` of the keywords on a docstring line such as ``{pheno, trait}``.

    The line ``{model}`` stands for all keywords.
    """
    lines = []
    for line in (function.__doc__ or "").splitlines():
        if not line.startswith("{"):
            lines.append(line)
            continue
        for name in DESCRIPTIONS if line == "{model}" else line.strip("{}").split(", "):
            description = fill(
                DESCRIPTIONS[name], 96, initial_indent="    ", subsequent_indent="    "
            )
            lines += [name, description]
    function.__doc__ = "\n".join(lines)
    return function
