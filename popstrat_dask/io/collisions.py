"""Validation that an output replaces no input, no other output and no genotype file."""

import glob
import os
import posixpath
import re
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import combinations
from pathlib import Path
from typing import Any, NamedTuple

from fsspec.core import split_protocol

from popstrat_dask.exceptions import InputError
from popstrat_dask.io.output import read_header
from popstrat_dask.io.suffixes import GCTA_SUFFIXES, PCA_SUFFIXES
from popstrat_dask.io.text import file_exists
from popstrat_dask.storage.filesystems import is_url
from popstrat_dask.storage.staging import validate_writable
from popstrat_dask.typing import PathLike

# The text of any other parameter counts as a path, so a new input is protected by default.
_NON_PATH_PARAMETERS = {"trait", "trait_type", "covariates", "group", "region", "test", "tests"}
_NON_PATH_PARAMETERS |= {"matrix", "maf_class", "chrom", "autosomes", "p_value", "missing_code"}
_NON_PATH_PARAMETERS |= {"n_pcs"}
_PREFIX_PARAMETERS = {"pcs": PCA_SUFFIXES, "loadings": PCA_SUFFIXES, "kinship": GCTA_SUFFIXES}
_PROTOCOL_ALIASES = {"s3a": "s3", "gcs": "gs"}
_GENOTYPE_SUFFIX = re.compile(
    r"\.(vcf|bcf|pgen|pvar|psam|bim|fam|bgen|trees|tbi|csi)(\.(gz|bgz|zst|bz2|xz))?$", re.IGNORECASE
)
# `.bed` also names region tables, so PLINK's is recognised by its magic number.
_GENOTYPE_HEADER = re.compile(rb"\x6c\x1b|BCF\x02|\x89KAS|(\xef\xbb\xbf)?\s*##fileformat=VCF")
_GZIP_MAGIC = b"\x1f\x8b"


class _NamedPath(NamedTuple):
    """A path or URL, with the parameter that it derives from."""

    parameter: str
    path: str


def validate_output_files(outputs: Mapping[str, Sequence[str]], inputs: Mapping[str, Any]) -> None:
    """Raise `InputError` unless every output file is writable and safe to replace.

    Parameters
    ----------
    outputs
        For each output parameter, every file that the run may write or remove.
    inputs
        The run's other arguments by parameter. Values that refer to no file are ignored.
    """
    files = [_NamedPath(name, path) for name, paths in outputs.items() for path in paths]
    for first, second in combinations(files, 2):
        if _is_same_file(first.path, second.path):
            raise InputError(
                f"{first.parameter} ({first.path}) and {second.parameter} ({second.path}) are the "
                "same file. Pass a different path for each."
            )
    for parameter, paths in outputs.items():
        validate_no_collision(parameter, paths, inputs)
    for file in files:
        validate_writable(file.path)
        if _is_genotype_file(file.path):
            raise InputError(
                f"{file.parameter} ({file.path}) names a genotype file, which a result never "
                "replaces. Pass another path, such as one that ends in .tsv."
            )


def validate_output(
    parameter: str, path: PathLike, inputs: Mapping[str, Any], suffixes: Sequence[str] = ("",)
) -> None:
    """Apply `validate_output_files` to one output: a file, or a prefix with `suffixes`."""
    validate_output_files({parameter: add_suffixes(path, suffixes)}, inputs)


def add_suffixes(prefix: PathLike, suffixes: Sequence[str]) -> list[str]:
    """Return the file names of `prefix`. That of a Zarr store may have a trailing slash."""
    name = re.sub(r"(?<=\.zarr)/+$", "", os.fspath(prefix))
    return [name + suffix for suffix in suffixes]


def validate_output_directory(parameter: str, path: PathLike, inputs: Mapping[str, Any]) -> None:
    """Raise `InputError` if the directory `path` collides with an input.

    Inputs may be in an output directory, unless it is a store, which is replaced as a whole.
    """
    directory = os.fspath(path)
    for source in _list_inputs(inputs):
        _validate_outside_store(_NamedPath(parameter, directory), source)
        contains_input = _is_within(source.path, directory) and _is_file(source.path)
        if contains_input and _is_zarr_store(directory):
            raise _make_collision_error(parameter, source)


def validate_no_collision(parameter: str, paths: Sequence[str], inputs: Mapping[str, Any]) -> None:
    """Raise `InputError` if any of the files `paths` is an input file or is in an input store."""
    for source in _list_inputs(inputs):
        for path in paths:
            _validate_outside_store(_NamedPath(parameter, path), source)
            if _is_same_file(path, source.path) and _is_file(source.path):
                raise _make_collision_error(parameter, source)


def _validate_outside_store(output: _NamedPath, source: _NamedPath) -> None:
    # An import's `files` may be a PLINK prefix that is also the name of its store.
    if source.parameter == "files":
        return
    if _is_within(output.path, source.path) and _is_zarr_store(source.path):
        raise InputError(
            f"{output.parameter} ({output.path}) is inside the store {source.path}, which is an "
            f"input of this run ({source.parameter}). Pass a path outside the store."
        )


def _make_collision_error(parameter: str, source: _NamedPath) -> InputError:
    return InputError(
        f"{parameter} would replace {source.path}, which is an input of this run "
        f"({source.parameter}). Pass another path for {parameter}."
    )


def _list_inputs(inputs: Mapping[str, Any]) -> Iterator[_NamedPath]:
    for parameter, value in inputs.items():
        if parameter in _NON_PATH_PARAMETERS:
            continue
        # Lists hold IDs or regions. Only click's variadic arguments, which are tuples, hold paths.
        for item in value if isinstance(value, tuple) else [value]:
            if path := _get_source_path(item):
                yield from (_NamedPath(parameter, name) for name in _expand_input(parameter, path))


def _get_source_path(value: Any) -> str | None:
    """Return the path behind a path-like, a `Cohort` or a lazily opened Dataset."""
    if isinstance(value, str | os.PathLike):
        return os.fspath(value)
    if hasattr(value, "data_vars"):
        return value.encoding.get("source")
    return getattr(getattr(value, "store", None), "url", None)


def _expand_input(parameter: str, path: str) -> list[str]:
    """List the files that `path` may stand for. They need not exist."""
    if parameter not in _PREFIX_PARAMETERS:
        return [path]
    suffixes = _PREFIX_PARAMETERS[parameter]
    prefix = path.removesuffix(next(filter(path.endswith, suffixes), ""))
    names = [f"{path}.id", *add_suffixes(prefix, suffixes)]
    if "{chrom}" in path and not is_url(path):
        patterns = [glob.escape(os.path.expanduser(name)) for name in names]
        return [name for pattern in patterns for name in glob.glob(pattern.replace("{chrom}", "*"))]
    if parameter == "kinship" and file_exists(f"{path}.grm.id") and not _is_zarr_store(path):
        return names  # the reader ignores a file that is named as the prefix
    return [path, *names]


def _normalize_path(path: str) -> str:
    """Return one spelling for all paths and URLs of a file, without contacting any service."""
    protocol, name = None, path
    if is_url(path):
        protocol, name = split_protocol(path.rpartition("::")[2])  # a chain ends in the real file
    if protocol in (None, "file", "local"):
        return os.path.realpath(os.path.expanduser(name))
    return f"{_PROTOCOL_ALIASES.get(protocol, protocol)}://{posixpath.normpath(name.lstrip('/'))}"


def _is_same_file(first: str, second: str) -> bool:
    first, second = _normalize_path(first), _normalize_path(second)
    if os.path.exists(first) and os.path.exists(second):
        return os.path.isfile(first) and os.path.samefile(first, second)  # devices may be shared
    return first == second


def _is_within(path: str, directory: str) -> bool:
    return Path(_normalize_path(path)).is_relative_to(_normalize_path(directory))


def _is_file(path: str) -> bool:
    return file_exists(path) if is_url(path) else os.path.isfile(os.path.expanduser(path))


def _is_zarr_store(path: str) -> bool:
    return any(_is_file(f"{path.rstrip('/')}/{name}") for name in (".zgroup", "zarr.json"))


def _is_genotype_file(path: str) -> bool:
    if _GENOTYPE_SUFFIX.search(_normalize_path(path)):
        return True
    header = read_header(path)
    if header.startswith(_GZIP_MAGIC):
        with suppress(zlib.error):
            header = zlib.decompressobj(wbits=31).decompress(header, 64)
    return bool(_GENOTYPE_HEADER.match(header))
