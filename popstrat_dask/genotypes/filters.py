"""The variant filters, each applied and counted here."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypedDict

import numpy as np

from popstrat_dask.exceptions import (
    InputError,
    InsufficientDataError,
    quote_values,
    require_choice,
    require_fraction,
)
from popstrat_dask.genotypes.karyotype import mark_contigs
from popstrat_dask.genotypes.names import describe_mismatch, match_names, summarize_absent_names
from popstrat_dask.genotypes.selection import MAF_CLASSES, Selection, classify_maf
from popstrat_dask.io.contigs import ContigKind, match_contigs
from popstrat_dask.io.variant_lists import read_variant_list
from popstrat_dask.results.run_summary import SummaryEntries, add_dropped
from popstrat_dask.typing import Bools, Ints


class Filters(TypedDict, total=False):
    """The keywords that every analysis takes. `Cohort.select` describes them."""

    maf_class: str | Sequence[str] | None
    chrom: str | int | Sequence[str | int] | None
    autosomes: str | int | Sequence[str | int] | None
    keep: Any
    extract: Any
    max_missing: float | None
    max_sample_missing: float | None
    min_mac: int | None
    keep_failed: bool | None


@dataclass(frozen=True)
class VariantRules:
    """The rules that a cohort has accumulated. None means that the analysis decides."""

    classes: frozenset[str] | None = None
    contigs: frozenset[int] | None = None
    lists: tuple[Any, ...] = ()  # each a list of names, an array of rows, or a result of `prune`
    max_missing: float = 0.05
    min_mac: int = 0
    keep_failed: bool = False

    def apply_filters(self, filters: Filters, contigs: Sequence[str]) -> "VariantRules":
        """Intersect with the sets in `filters`, and replace the thresholds that it sets."""
        changes: dict[str, Any] = {}
        if (maf_class := filters.get("maf_class")) is not None:
            changes["classes"] = _intersect_sets(self.classes, parse_classes(maf_class))
        if (chrom := filters.get("chrom")) is not None:
            changes["contigs"] = _intersect_sets(self.contigs, parse_contigs(chrom, contigs))
        if (extract := filters.get("extract")) is not None:
            pruned = getattr(extract, "attrs", {}).get("kind") == "prune"
            changes["lists"] = (*self.lists, extract if pruned else read_variant_list(extract))
        if (max_missing := filters.get("max_missing")) is not None:
            changes["max_missing"] = require_fraction("max_missing", max_missing)
        changes |= {
            name: filters.get(name)
            for name in ("min_mac", "keep_failed")
            if filters.get(name) is not None
        }
        return replace(self, **changes)


def split_list(value: Any) -> list[str]:
    """Return the items of a comma list, or of a sequence, as text."""
    items = value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    return [word.strip() for item in items for word in str(item).split(",") if word.strip()]


def parse_classes(maf_class: str | Sequence[str]) -> frozenset[str]:
    """Read ``"low,rare"`` and the like."""
    choices = (*MAF_CLASSES, "all")
    names = {require_choice("MAF class", name.lower(), choices) for name in split_list(maf_class)}
    return frozenset(MAF_CLASSES if "all" in names else names)


def filter_sites(variants: Selection, rules: VariantRules, autosomes_only: bool) -> Selection:
    """Apply the rules that need no counts to a selection of every variant."""
    contig, kinds = variants.get_column("contig"), variants.karyotype.kinds
    masks: dict[str, Bools] = {}
    if rules.contigs is not None:
        masks["on other chromosomes"] = mark_contigs(kinds, rules.contigs)[contig]
    if autosomes_only:
        masks["not on an autosome"] = (kinds == ContigKind.AUTOSOME)[contig]
    masks["placeholder allele, such as * or <NON_REF>"] = ~variants.get_column("is_placeholder")
    masks["repeated record, merged into the first"] = ~variants.get_column("is_repeat")
    if not rules.keep_failed:
        masks["failed FILTER"] = variants.get_column("passed")
    listed = np.ones(len(variants), bool)
    for names in rules.lists:
        is_listed, entries = _mark_listed(variants, names)
        listed &= is_listed
        variants = replace(variants, filter_counts=variants.filter_counts | entries)
    if autosomes_only and (kinds != ContigKind.AUTOSOME).any():
        _require_autosomes(variants, np.flatnonzero(np.bincount(contig[listed])))
    return _keep_passing(variants, {"not in the list to extract": listed} | masks)


def filter_by_counts(sites: Selection, rules: VariantRules, default_class: str) -> Selection:
    """Apply the rules that follow the selected samples."""
    classes = parse_classes(default_class) if rules.classes is None else rules.classes
    is_requested = np.array([name in classes for name in MAF_CLASSES])
    label = (
        " or ".join(name for name in MAF_CLASSES if name in classes)
        or "in all the requested MAF classes"
    )
    expected_calls = sites.expected_call_count
    max_missing_calls = np.int32(rules.max_missing * expected_calls + 1e-9)
    has_enough_calls = sites.missing <= max_missing_calls + (sites.n_samples - expected_calls)
    masks = {
        f"missing in over {100 * rules.max_missing:g}% of samples": has_enough_calls,
        "no variation": sites.get_column("varies"),
        f"minor allele count below {rules.min_mac}": sites.mac >= rules.min_mac,
        f"not {label}": is_requested[classify_maf(sites.mac, sites.alleles)],
    }
    return _keep_passing(sites, masks)


def _require_autosomes(variants: Selection, contigs: Ints) -> None:
    """Raise if none of `contigs` is an autosome, or if that cannot be told of one."""
    karyotype = variants.karyotype
    ambiguous = contigs[karyotype.kinds[contigs] == ContigKind.AMBIGUOUS]
    if len(ambiguous):
        raise InputError(
            "Cannot tell whether the contigs "
            f"{quote_values(karyotype.contigs[c] for c in ambiguous)} are autosomes. List all the "
            "autosomes with --autosomes (autosomes=...): 1-22 for humans, whose X, Y, XY and MT "
            "PLINK numbers 23 to 26; 1-26 for sheep; or names, as in 1,LG2."
        )
    if ContigKind.AUTOSOME not in karyotype.kinds[contigs]:
        raise InsufficientDataError(
            f"No variant is is_kept to analyse: this analysis uses autosomes, and the variants are "
            f"on {quote_values(karyotype.contigs[c] for c in contigs)}. If those are autosomes, "
            "list them with --autosomes (autosomes=...)."
        )


def _keep_passing(selection: Selection, masks: dict[str, Bools]) -> Selection:
    """Keep the variants in all `masks`. Count each other one under the first that lacks it."""
    is_kept = np.ones(len(selection), bool)
    kept_count, entries = len(selection), selection.filter_counts
    for reason, passed in masks.items():
        is_kept &= passed
        previous_count, kept_count = kept_count, int(np.count_nonzero(is_kept))
        entries = add_dropped(entries, "variants", reason, previous_count - kept_count)
    if kept_count == len(selection):
        return selection
    return replace(selection, index=selection.index[is_kept], filter_counts=entries)


def _mark_listed(variants: Selection, names: Any) -> tuple[Bools, SummaryEntries]:
    is_listed = np.zeros(len(variants), bool)
    if isinstance(names, list):
        matches = match_names(variants, names)
        if len(matches.rows) == 0:
            raise InputError(
                f"None of the {len(names):,} variants to extract is in the store: "
                f"{describe_mismatch(variants, names)}. Give IDs as the store has them, or "
                "chrom:pos:ref:alt."
            )
        is_listed[matches.rows] = True
        absent_count = int(matches.is_absent.sum())
        entries: SummaryEntries = (
            {"listed IDs not in the store": absent_count} if absent_count else {}
        )
        return is_listed, entries | summarize_absent_names(variants, names, matches, "listed IDs")
    if isinstance(names, np.ndarray):
        is_listed[names] = True
        return is_listed, {}
    rows = names["variant_index"].to_numpy()
    if rows.max() >= len(variants) or (variants.position[rows] != names["variant_position"]).any():
        raise InputError("The pruned set is from another store. Extract by its .prune.in file.")
    is_listed[rows] = names["variant_kept"]
    return is_listed, {}


def _intersect_sets(old: frozenset | None, new: frozenset) -> frozenset:
    return new if old is None else old & new


def parse_contigs(chrom: Any, contigs: Sequence[str]) -> frozenset[int]:
    """Return the indices in `contigs` of a name, a range such as ``1-22``, or a list of these."""
    indices: set[int] = set()
    for item in split_list(chrom):
        names = [item]
        if item not in contigs and (ends := re.fullmatch(r"(\d{1,4})-(\d{1,4})", item)):
            names = [str(number) for number in range(int(ends[1]), int(ends[2]) + 1)]
        numbers = {int(number) for number in match_contigs(names, contigs) if number >= 0}
        if not numbers and len(names) == 1:  # X, in a store of pseudoautosomal regions alone
            numbers = set(np.flatnonzero(match_contigs(contigs, names) >= 0).tolist())
        if not numbers:
            raise InputError(
                f"The store has no chromosome {item!r}. It has {quote_values(contigs, 30)}."
            )
        indices |= numbers
    return frozenset(indices)
