"""Resolve paths, patterns, PLINK prefixes and tree sequences to sources."""

import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from popstrat_dask.exceptions import InputError, quote_values
from popstrat_dask.genotypes.importers import files
from popstrat_dask.genotypes.importers.source import CallFilter, Source
from popstrat_dask.io.text import file_exists
from popstrat_dask.storage.filesystems import is_http, split_query, strip_query, strip_signature

# A fileset's genotypes, and the suffixes that its variant and sample tables may have.
FILESETS = {
    ".pgen": ((".pvar", ".pvar.zst", ".bim"), (".psam", ".fam")),
    ".bed": ((".bim",), (".fam",)),
}
GENOTYPE_SUFFIX_BY_TABLE_SUFFIX = {
    ".bim": ".bed",
    ".fam": ".bed",
    ".pvar": ".pgen",
    ".pvar.zst": ".pgen",
    ".psam": ".pgen",
}
# Sidecar files, which a pattern such as `chr*` also matches.
SIDECAR_SUFFIXES = (".tbi", ".csi", ".md5", ".log", ".nosex", ".hh")
# Without range requests, every task downloads a .bed from its first byte.
MAX_STREAMED_BED_BYTES = 2**28


def open_sources(
    inputs: Any,
    call_filters: Sequence[CallFilter],
    fields: Sequence[str],
    sample_names: Sequence[str] | None,
) -> list[Source]:
    """Make a source of each input, in an order that does not depend on that of `inputs`."""
    if isinstance(inputs, Mapping):
        trees = {str(contig): _resolve_tree_input(value) for contig, value in inputs.items()}
        paths = []
        named_files = {}
    else:
        items = (
            [inputs] if isinstance(inputs, str | os.PathLike) or _is_tree(inputs) else list(inputs)
        )
        matches = [path for item in items if not _is_tree(item) for path in _expand_pattern(item)]
        named_files = {strip_signature(path): path for path in matches}
        genotype_files = [_find_genotype_file(path, named_files) for path in named_files.values()]
        paths = sorted(set(genotype_files), key=strip_signature)
        tree_inputs = [item for item in items if _is_tree(item)]
        tree_inputs += [path for path in paths if _get_suffix(path) == ".trees"]
        paths = [path for path in paths if _get_suffix(path) != ".trees"]
        trees = _name_contigs(tree_inputs)
    if not paths and not trees:
        raise InputError("No files to import: files is empty.")
    if sample_names is not None and paths:
        raise InputError(
            f"sample_names applies to tree sequences only, and {paths[0]} has its own."
        )
    if (call_filters or fields) and (trees or any(_get_suffix(path) in FILESETS for path in paths)):
        tags = [call_filter.tag for call_filter in call_filters]
        raise InputError(
            f"Only VCF and BCF files have {', '.join([*tags, *fields])}. "
            "PLINK files and tree sequences hold genotypes alone."
        )
    sources = [_open_source(path, named_files, call_filters, fields) for path in paths]
    if trees:
        from popstrat_dask.genotypes.importers.trees import Trees

        sources += [Trees(trees[contig], contig, sample_names) for contig in sorted(trees)]
    return sources


def _get_suffix(path: str) -> str:
    return os.path.splitext(strip_query(path))[1]


def _is_tree(item: object) -> bool:
    return "tskit" in sys.modules and isinstance(item, sys.modules["tskit"].TreeSequence)


def _resolve_tree_input(item: Any) -> Any:
    if not _is_tree(item) and not file_exists(files.make_absolute(item)):
        raise InputError(f"There is no tree sequence file {item}.")
    return item if _is_tree(item) else files.make_absolute(item)


def _name_contigs(trees: list[Any]) -> dict[str, Any]:
    """Name a file's contig after it, and number objects from 1. Tree sequences carry no name."""
    names = [
        os.path.basename(strip_query(tree)).removesuffix(".trees")
        if isinstance(tree, str) and len(trees) > 1
        else str(number)
        for number, tree in enumerate(trees, 1)
    ]
    if len(set(names)) < len(names):
        raise InputError(
            f"Tree sequences would share a contig name: {quote_values(names)}. Name each file "
            "after its contig, as in chr1.trees."
        )
    return dict(zip(names, trees, strict=True))


def _expand_pattern(item: Any) -> list[str]:
    """List the files that a path, a PLINK prefix or a pattern matches."""
    text = os.fspath(item)
    path, query = split_query(files.make_absolute(item))
    for suffix in ("", *FILESETS):
        matches = files.match_pattern(path + suffix + query)
        if matches := [
            name for name in matches if not strip_query(name).endswith(SIDECAR_SUFFIXES)
        ]:
            return matches
    if os.path.isdir(path):
        raise InputError(f"{text} is a directory. Pass the VCF, BCF or PLINK files to import.")
    if path.endswith(SIDECAR_SUFFIXES):
        return []
    raise InputError(f"No file matches {text}, as a path, a pattern or a PLINK prefix.")


def _find_genotype_file(path: str, named_files: Mapping[str, str]) -> str:
    for suffix, genotype_suffix in GENOTYPE_SUFFIX_BY_TABLE_SUFFIX.items():
        if strip_query(path).endswith(suffix):
            return _find_sibling(path, suffix, (genotype_suffix, ".pgen"), named_files)
    return path


def _find_sibling(
    path: str, suffix: str, sibling_suffixes: Sequence[str], named_files: Mapping[str, str]
) -> str:
    """Find another file of the fileset of `path`.

    `named_files` maps each input's unsigned name to the input, which may have its own signature.
    """
    name, query = split_query(path)
    candidates = [name.removesuffix(suffix) + other + query for other in sibling_suffixes]
    advice = " Pass the signed URL of each file of the fileset." if query else ""
    for candidate in candidates:
        if named_file := named_files.get(strip_signature(candidate)):
            return named_file
        try:
            if file_exists(candidate):
                return candidate
        except InputError as error:
            raise InputError(f"{error}{advice}") from None
    raise InputError(f"{candidates[0]} is missing, and {path} cannot be read without it.{advice}")


def _validate_random_access(bed: str) -> None:
    if is_http(bed) and not files.supports_range_requests(bed):
        byte_count = files.get_file_size(bed)
        if byte_count > MAX_STREAMED_BED_BYTES:
            raise InputError(
                f"The server of {bed} does not support range requests, which a .bed of over "
                f"{MAX_STREAMED_BED_BYTES:,} bytes needs, and this one has {byte_count:,}. "
                "Download the fileset and import the copy."
            )


def _open_source(
    path: str,
    named_files: Mapping[str, str],
    call_filters: Sequence[CallFilter],
    fields: Sequence[str],
) -> Source:
    suffix = _get_suffix(path)
    tables = [
        _find_sibling(path, suffix, suffixes, named_files) for suffixes in FILESETS.get(suffix, ())
    ]
    if suffix == ".bed":
        from popstrat_dask.genotypes.importers.bed import Bed

        _validate_random_access(path)
        return Bed(path, *tables)
    if suffix == ".pgen":
        from popstrat_dask.genotypes.importers.pgen import Pgen

        return Pgen(path, *tables)
    from popstrat_dask.genotypes.importers.vcf import Vcf

    return Vcf(path, call_filters, fields)
