"""Resolution of a path, a prefix or a glob pattern to the files that a study reads."""

import glob
import os
import re
from dataclasses import dataclass

from popstrat_dask.exceptions import InputError
from popstrat_dask.genotypes.importers.files import match_pattern
from popstrat_dask.genotypes.importers.inputs import (
    FILESETS,
    GENOTYPE_SUFFIX_BY_TABLE_SUFFIX,
    SIDECAR_SUFFIXES,
)
from popstrat_dask.io import gcta
from popstrat_dask.io.intervals import is_span
from popstrat_dask.io.suffixes import PCA_SUFFIXES
from popstrat_dask.storage.filesystems import is_url, resolve_location, split_query
from popstrat_dask.study.document import SourceText

# Suffixes of files that are read together, whichever of them or their prefix is named.
SUFFIX_GROUPS = (
    (*FILESETS, *GENOTYPE_SUFFIX_BY_TABLE_SUFFIX),
    gcta.SUFFIXES,
    tuple(suffix for suffix in PCA_SUFFIXES if suffix != ".tracy_widom.tsv"),
    (".evec", ".eval"),
)


@dataclass(frozen=True)
class InputFile:
    """The `path` that an option names, and every file or directory that is read for it."""

    path: str
    members: tuple[str, ...]


def resolve_input(option: str, text: SourceText) -> InputFile | str:
    """Return the files that `text` refers to, or the text if it is a literal such as a region."""
    name = os.path.expanduser(str(text))
    path = name if is_url(name) else os.path.abspath(text.base_directory / name)
    try:
        matches = [path]
        if option == "files" and glob.has_magic(split_query(name)[0]) and not _path_exists(path):
            if not is_url(name):
                path = os.path.abspath(os.path.join(glob.escape(str(text.base_directory)), name))
            matches = [file for suffix in ("", *FILESETS) for file in match_pattern(path + suffix)]
            matches = [file for file in matches if not file.endswith(SIDECAR_SUFFIXES)]
        members = sorted({member for file in matches for member in _list_members(file)})
    except InputError as error:
        raise text.make_error(error) from None
    if members:
        return InputFile(path, tuple(members))
    if option.startswith("region") and is_span(name):
        return name
    if option == "masks" and not re.search(r"[./\\]", name):
        return name
    raise text.make_error(f"There is no file {path}, which {option} names.")


def _list_members(location: str) -> list[str]:
    path, query = split_query(location)
    if not _path_exists(location):  # it may be a prefix
        members = []
        candidates = [path + suffix for group in SUFFIX_GROUPS for suffix in group]
    else:
        members = [location]
        candidates = [f"{path}.id"]
        for group in SUFFIX_GROUPS:
            for suffix in filter(path.endswith, group):
                candidates += [path.removesuffix(suffix) + other for other in group]
    for candidate in candidates:
        try:
            if _path_exists(candidate + query):
                members.append(candidate + query)
        except InputError:
            if not query:  # a signature may be valid for the named file only
                raise
    return members


def _path_exists(location: str) -> bool:
    filesystem, path = resolve_location(location)
    return filesystem.exists(path)
