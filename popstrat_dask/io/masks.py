"""Annotations of variants, and the masks that select variants by them."""

import os
import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd

from popstrat_dask.exceptions import InputError, quote_values
from popstrat_dask.io.tables import TableLike, as_text, find_column_name, has_header
from popstrat_dask.io.text import iter_data_lines, read_text
from popstrat_dask.io.variant_lists import read_variant_table
from popstrat_dask.results.run_summary import SummaryEntries
from popstrat_dask.typing import PathLike

type MasksLike = PathLike | Mapping[str, str | Iterable[str]]
type Masks = dict[str, list[str]]  # each mask's terms

ANNOTATION_COLUMN_KEYS = ("annotation", "anno", "consequence", "category")
UNANNOTATED = "NULL"  # regenie's category for a variant that the annotation file lacks

_CONSEQUENCE_SEPARATOR = re.compile(r"[&,;|]|\+(?=[A-Za-z])")


class MaskedSets(NamedTuple):
    """Sets of variants before masking. `variant` is a name, or a row once matched to a store."""

    members: pd.DataFrame  # `set` (an index), `variant`, `annotation` and `weight`
    annotations: pd.DataFrame | None  # `set`, `variant` and `annotation`; replaces the members'
    masks: Masks | None


def read_masked_sets(
    rows: pd.DataFrame, annotations: TableLike | None, masks: MasksLike | None
) -> MaskedSets:
    """Read `annotations` and `masks` for the sets in `rows`, and validate the mask terms."""
    members = rows.drop(columns="name").assign(set=rows["name"].cat.codes.astype(np.int64))
    if masks is None:
        if annotations is not None:
            raise InputError("annotations need masks, which select the ones to test. Pass masks.")
        return MaskedSets(members, None, None)
    mask_terms = _read_masks(masks)
    if annotations is None:
        _validate_mask_terms(mask_terms, members["annotation"].unique())
        return MaskedSets(members, None, mask_terms)
    table = _read_annotations(annotations, mask_terms)
    _validate_mask_terms(mask_terms, [*table["annotation"].unique(), UNANNOTATED])
    set_names = rows["name"].cat.categories
    table["set"] = set_names.get_indexer(table["name"])
    if (table["set"] < 0).all():
        raise InputError(
            f"No set of the annotations is in the regions. The annotations have "
            f"{quote_values(table['name'].unique(), 3)}; the regions have "
            f"{quote_values(set_names, 3)}."
        )
    return MaskedSets(members, table[table["set"] >= 0].drop(columns="name"), mask_terms)


def apply_masks(sets: MaskedSets) -> tuple[pd.DataFrame, SummaryEntries]:
    """Return `region`, `variant` and `weight`, where `region` is set * mask count + mask."""
    members = sets.members
    summary_entries: SummaryEntries = {}
    if sets.annotations is not None:
        members = members.drop(columns="annotation")
        members = members.merge(sets.annotations, how="left", on=["set", "variant"])
        summary_entries["variants of sets with no annotation"] = int(
            members["annotation"].isna().sum()
        )
        members["annotation"] = members["annotation"].fillna(UNANNOTATED)
    if sets.masks is None:
        members = members.assign(region=members["set"])
    else:
        codes, labels = pd.factorize(members["annotation"])
        consequences = [_split_consequences(label) for label in labels]
        is_in_mask = []
        for terms in sets.masks.values():
            folded_terms = {term.casefold() for term in terms}
            is_match = [not folded_terms.isdisjoint(items) for items in consequences]
            is_in_mask.append(np.array(is_match, bool)[codes])
        summary_entries["variants of sets in no mask"] = int((~np.any(is_in_mask, axis=0)).sum())
        members = pd.concat(
            members[is_member].assign(region=members["set"][is_member] * len(is_in_mask) + index)
            for index, is_member in enumerate(is_in_mask)
        )
    members = members[["region", "variant", "weight"]].drop_duplicates()
    members = members.sort_values("region", kind="stable", ignore_index=True)
    members.attrs = {}
    return members, summary_entries


def _split_consequences(annotation: str) -> set[str]:
    """Return the case-folded terms that match `annotation`: itself, and each item of a list."""
    items = [annotation, *_CONSEQUENCE_SEPARATOR.split(annotation)]
    return {item.strip().casefold() for item in items} - {""}


def _find_unmatched_terms(masks: Masks, annotations: Iterable[str]) -> list[str]:
    known_terms = set().union(*map(_split_consequences, annotations))
    terms = dict.fromkeys(term for terms in masks.values() for term in terms)
    return [term for term in terms if term.casefold() not in known_terms]


def _validate_mask_terms(masks: Masks, annotations: Iterable[str]) -> None:
    labels = sorted(set(annotations) - {""})
    if not labels:
        raise InputError("The masks cannot apply: the sets have no annotations. Pass annotations.")
    if unmatched_terms := _find_unmatched_terms(masks, labels):
        raise InputError(
            f"No variant has the annotation {quote_values(unmatched_terms)} of the masks. The "
            f"annotations are {quote_values(labels, 20)}. Correct the term, or remove it from the "
            "masks."
        )


def _read_annotations(source: TableLike, masks: Masks) -> pd.DataFrame:
    """Read regenie's annotation file: variant, set, an optional domain, annotation, weights."""
    table = read_variant_table(source, ("variantid", "sourceid", "variant", "annotation"))
    if table.shape[1] < 3:
        raise InputError(
            f"Expected the columns variant, set and annotation in {table.attrs['source']}, but "
            f"it has {table.shape[1]} columns."
        )
    columns = {"variant": 0, "name": 1, "annotation": _find_annotation_column(table, masks)}
    rows = pd.DataFrame({name: as_text(table.iloc[:, index]) for name, index in columns.items()})
    return rows.drop_duplicates()


def _find_annotation_column(table: pd.DataFrame, masks: Masks) -> int:
    """Return 3 if a domain precedes the annotation, and 2 otherwise. Any may be a number."""
    if has_header(table) and (column_name := find_column_name(table, ANNOTATION_COLUMN_KEYS)):
        return list(table.columns).index(column_name)
    if table.shape[1] == 3:
        return 2
    third, fourth = (as_text(table.iloc[:, index]) for index in (2, 3))
    fourth_labels = pd.Series(fourth.unique())
    is_number = pd.to_numeric(fourth_labels.str.replace(",", "."), errors="coerce").notna()
    if is_number.all() and not fourth_labels.str.isdecimal().all():
        return 2
    third_miss_count = len(_find_unmatched_terms(masks, third.unique()))
    fourth_miss_count = len(_find_unmatched_terms(masks, fourth_labels))
    if third_miss_count != fourth_miss_count:
        return 2 if third_miss_count < fourth_miss_count else 3
    if is_number.all() and third_miss_count == 0 and not third.equals(fourth):
        raise InputError(
            f"Columns 3 and 4 of {table.attrs['source']} both contain the terms of the masks. Add "
            "a header, such as: variant_id set annotation weight."
        )
    return 2 if is_number.any() else 3


def _read_masks(source: MasksLike) -> Masks:
    if not source:
        raise InputError(f"masks must name at least one mask, got {source!r}.")
    if isinstance(source, Mapping):
        return {
            str(name): _split_terms(terms) if isinstance(terms, str) else list(map(str, terms))
            for name, terms in source.items()
        }
    name = os.fspath(source)
    if isinstance(source, str) and not os.path.isfile(name) and not re.search(r"[./\\]", name):
        return {mask: re.findall("[^;:]+", mask) for mask in _split_terms(name.replace(" ", ""))}
    masks = {}
    for number, line in iter_data_lines(read_text(source)):
        mask, *terms = line.replace(",", " ").split()
        if not terms or mask in masks:
            raise InputError(
                f"Expected a new mask's name and its annotations on line {number} of {name}: "
                f"{line[:80]!r}."
            )
        masks[mask] = terms
    if not masks:
        raise InputError(f"{name} is empty.")
    return masks


def _split_terms(text: str) -> list[str]:
    return [term.strip() for term in text.split(",") if term.strip()]
