"""The `**options` of an analysis: model keywords and filters."""

from collections.abc import Mapping
from typing import Any

from popstrat_dask.exceptions import require_choice
from popstrat_dask.genotypes.filters import Filters
from popstrat_dask.io.model_spec import DESCRIPTIONS, ModelSpec, PcOptions, TraitOptions


class AnalysisOptions(TraitOptions, PcOptions, Filters):
    """The filters, and the optional keywords of `ModelSpec`."""


def split_options(
    options: Mapping[str, Any], schema: type = AnalysisOptions, **model_keywords: Any
) -> tuple[ModelSpec, Filters]:
    """Validate the names in `options` against the TypedDict `schema`, and split them.

    `model_keywords` are the keys of `ModelSpec` that the caller has as named parameters.
    """
    for name in options:
        require_choice("keyword", name, [*model_keywords, *schema.__annotations__])
    keywords = {**options, **model_keywords}
    spec: Any = {name: keywords.pop(name) for name in DESCRIPTIONS if name in keywords}
    filters: Any = keywords
    return spec, filters
