"""A methods paragraph, generated from the settings and run summaries of results."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from importlib.metadata import version
from itertools import islice, pairwise
from typing import Any, TypeAlias

from popstrat_dask.report.text import format_count, join_words
from popstrat_dask.results.run_summary import RunSummary

Attributes: TypeAlias = Mapping[str, Any]

MAX_DESCRIPTIONS_PER_KIND = 3  # a study may have dozens of results of one kind
TEST_NAMES = {
    "score": "Score",
    "ssuw": "SSUw",
    "sum": "Sum",
    "uminp": "UminP",
    "fp": "Fp",
    "burden": "burden",
    "skato": "SKAT-O",
    "acatv": "ACAT-V",
    "acato": "ACAT-O",
    "aspu": "aSPU",
}
_CLASSES = {"common": "common", "low": "low-frequency", "rare": "rare"}
_MATRICES = {
    "grm": "genomic relationship matrix",
    "cov": "covariance matrix",
    "ibs": "identity-by-state matrix",
    "king": "KING-robust kinship matrix",
}
_P_VALUES = {
    "auto": "asymptotic distributions, refined wherever those were small or unreliable",
    "asymptotic": "asymptotic distributions",
    "pan": "asymptotic distributions, with Pan's approximation for SSU",
    "saddlepoint": "saddlepoint approximations",
    "bootstrap": "the parametric bootstrap",
    "refit": "the parametric bootstrap, refitting the null model to each resample",
}


def describe_methods(steps: Iterable[Attributes]) -> str:
    """Return a methods paragraph for the results whose `attrs` are `steps`, grouped by kind."""
    sentences = [
        f"The analysis used popstrat-dask {version('popstrat-dask')}, which classes variants as "
        "common (MAF ≥ 5%), low-frequency (1% to 5%) or rare (below 1%) among the samples analysed."
    ]
    by_kind = defaultdict[str, list[Attributes]](list)
    for step in steps:
        if step.get("kind") in _DESCRIBERS:
            by_kind[step["kind"]].append(step)
    for kind, kind_steps in by_kind.items():
        descriptions = dict.fromkeys(
            tuple(_DESCRIBERS[kind](s["settings"], RunSummary.from_attrs(s))) for s in kind_steps
        )
        for previous, current in pairwise([(), *islice(descriptions, MAX_DESCRIPTIONS_PER_KIND)]):
            sentences += [sentence for sentence in current if sentence not in previous]
        if len(descriptions) > MAX_DESCRIPTIONS_PER_KIND:
            sentences.append(
                f"The settings of all {len(kind_steps)} such analyses are listed below."
            )
    return " ".join(sentences)


def format_test_name(test: str) -> str:
    """Return the conventional spelling of `test`."""
    return TEST_NAMES.get(test, test.upper())


def format_pc_count(count: int) -> str:
    """Return the label of an adjustment by `count` PCs."""
    return format_count(count, "PC") if count else "no PCs"


def get_rate_name(settings: Attributes) -> str:
    """Return what a simulation with these `settings` estimates: power or type I error."""
    return "Power" if settings["causal"] else "Type I error"


def _format_variants(settings: Attributes, summary: RunSummary) -> str:
    """Return the count and MAF classes of the variants used, where recorded."""
    classes = [_CLASSES[name] for name in _CLASSES if name in (settings.get("maf_class") or "")]
    count = summary.region_variant_count or summary.variant_count
    return " ".join(
        filter(None, [f"{count:,}" if count else None, join_words(classes), "variants"])
    )


def _format_samples(summary: RunSummary) -> str:
    return f" in {summary.sample_count:,} samples" if summary.sample_count else ""


def _format_pruning(settings: Attributes) -> str:
    return (
        f"pruned to r² ≤ {settings['r2']:g} in windows of {settings['window']} variants "
        f"that moved by {settings['step']}"
    )


def _format_model(settings: Attributes) -> str:
    columns = [name for name in settings["covariates"] if not re.fullmatch(r"PC\d+", name)]
    terms = list(dict.fromkeys(name.partition("=")[0] for name in columns))  # as in sex=male
    if n_pcs := len(settings["covariates"]) - len(columns):
        terms.append(format_pc_count(n_pcs))
    clause = f", adjusting for {join_words(terms)}" if terms else ""
    return f"{clause}, in a mixed model with the kinship matrix" if settings["kinship"] else clause


def _format_p_values(method: str, resamples: int | None) -> str:
    uses_resamples = resamples and method in ("bootstrap", "refit")
    return _P_VALUES[method] + (f" ({resamples:,} resamples)" if uses_resamples else "")


def _describe_prune(settings: Attributes, summary: RunSummary) -> list[str]:
    return [f"Variants were {_format_pruning(settings)}, which left {summary.variant_count:,}."]


def _describe_pca(settings: Attributes, summary: RunSummary) -> list[str]:
    pruning = f", {_format_pruning(settings)}" if settings["prune"] else ", without pruning"
    sentences = [
        f"We took {format_count(summary.pc_count or 0, 'principal component')} (PCs) from the "
        f"{_MATRICES[settings['matrix']]} of {_format_variants(settings, summary)}"
        f"{_format_samples(summary)}{pruning}.",
    ]
    if settings["refit"]:
        sentences.append(
            "Any long-range LD region that dominated a PC was excluded, and any close relatives "
            "were projected onto the PCs of the other samples."
        )
    return sentences


def _describe_tracy_widom(settings: Attributes, summary: RunSummary) -> list[str]:
    return [f"Eigenvalues were tested against the Tracy–Widom law at level {settings['alpha']:g}."]


def _describe_anova(settings: Attributes, summary: RunSummary) -> list[str]:
    return [f"Each PC was compared among {summary.group_count} groups by one-way ANOVA."]


def _describe_clusters(settings: Attributes, summary: RunSummary) -> list[str]:
    return [
        f"Samples were clustered on {format_count(settings['n_pcs'], 'PC')} by Gaussian mixtures "
        f"of up to {settings['max_clusters']} components, chosen by BIC."
    ]


def _describe_kinship(settings: Attributes, summary: RunSummary) -> list[str]:
    return [f"The {_MATRICES[settings['matrix']]} came from {_format_variants(settings, summary)}."]


def _describe_relatives(settings: Attributes, summary: RunSummary) -> list[str]:
    return [
        f"Pairs with a KING-robust kinship of {settings['threshold']:.3g} or more, over "
        f"{_format_variants(settings, summary)}, counted as related."
    ]


def _describe_regions(settings: Attributes, summary: RunSummary) -> list[str]:
    regions = None if summary.region_count is None else format_count(summary.region_count, "region")
    sentences = [
        f"We tested {regions or 'regions'}, with {_format_variants(settings, summary)}, "
        f"for association with {join_words(settings['traits'])}{_format_samples(summary)} by "
        f"{join_words(map(format_test_name, settings['tests']))}{_format_model(settings)}.",
        f"P-values came from {_format_p_values(settings['p_value'], settings['bootstrap'])}.",
    ]
    if {"skat", "skato", "burden", "acatv", "acato"}.intersection(settings["tests"]):
        sentences.append(f"The weights of the weighted tests were {settings['weights']}.")
    if settings["max_maf"]:
        sentences.append(f"Each region was tested at MAF up to {join_words(settings['max_maf'])}.")
    if settings["condition"]:
        sentences.append(f"Tests were conditioned on {join_words(settings['condition'])}.")
    return sentences


def _describe_differentiated(settings: Attributes, summary: RunSummary) -> list[str]:
    return [
        f"Regions were ranked by how much their variants differ between the groups of "
        f"{settings['group']}, by {join_words(map(format_test_name, settings['tests']))}."
    ]


def _describe_gwas(settings: Attributes, summary: RunSummary) -> list[str]:
    return [
        f"Each of {_format_variants(settings, summary)} was tested for association with "
        f"{settings['trait']}{_format_samples(summary)} under a "
        f"{'linear' if settings['linear'] else 'logistic'} model{_format_model(settings)}"
        f"{', leaving out its own chromosome' if settings['loco'] else ''}."
    ]


def _describe_comparison(settings: Attributes, summary: RunSummary) -> list[str]:
    return [
        f"Adjustments by {format_count(settings['n_pcs'], 'PC')} and by mixed models, "
        f"each made from up to {settings['n_variants']:,} variants {_format_pruning(settings)}, "
        f"were compared on the p-values of {_format_variants(settings, summary)} "
        f"for {settings['trait']}."
    ]


def _describe_simulation(settings: Attributes, summary: RunSummary) -> list[str]:
    parts = []
    if settings["group"]:
        values = join_words(f"{value:g} in {name}" for name, value in settings["by_group"].items())
        parts.append(f"{'case fractions' if settings['binary'] else 'means'} of {values}")
    if settings["heritability"]:
        parts.append(f"a polygenic background of heritability {settings['heritability']:g}")
    low, high = settings["effects"]
    causal = f"{format_count(settings['causal'], 'causal variant')} of effect {low:g} to {high:g}"
    parts.append(causal if settings["causal"] else "no causal variant")
    p_values = [_format_p_values(name, settings["bootstrap"]) for name in settings["p_value"]]
    return [
        f"{get_rate_name(settings)} at level {settings['alpha']:g} was "
        f"estimated for {join_words(map(format_test_name, settings['tests']))} from "
        f"{settings['replicates']:,} {'binary' if settings['binary'] else 'quantitative'} traits "
        f"simulated on the cohort's genotypes, with {join_words(parts)} "
        f"(seed {settings['seed']}).",
        f"The simulated tests adjusted for {join_words(map(format_pc_count, settings['n_pcs']))}"
        f"{', in a mixed model' if settings['kinship'] else ''}, with p-values from "
        f"{join_words(p_values)}.",
        "Intervals for rates are Wilson's, at 95%.",
    ]


_DESCRIBERS: dict[str, Callable[[Attributes, RunSummary], list[str]]] = {
    "prune": _describe_prune,
    "pca": _describe_pca,
    "tracy_widom": _describe_tracy_widom,
    "anova": _describe_anova,
    "clusters": _describe_clusters,
    "kinship": _describe_kinship,
    "related_pairs": _describe_relatives,
    "sparse_kinship": _describe_relatives,
    "regions": _describe_regions,
    "differentiated_regions": _describe_differentiated,
    "gwas": _describe_gwas,
    "comparison": _describe_comparison,
    "simulation": _describe_simulation,
}
