"""Read input files as bytes or text, from a path or an fsspec URL."""

import io
import logging
import lzma
import os
import re
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from compression import zstd
from pathlib import Path
from typing import IO

from fsspec.compression import compr
from fsspec.utils import infer_compression

from popstrat_dask.exceptions import InputError, quote_values
from popstrat_dask.execution.memory import require_memory
from popstrat_dask.storage.filesystems import is_url, resolve_location, split_query, strip_query
from popstrat_dask.storage.remote_file import open_remote
from popstrat_dask.typing import PathLike

# After decompression. GENCODE's full human GTF, the largest file in common use, is under 5 GiB.
MAX_FILE_BYTES = 8 * 2**30
# Copies of a text that exist at once while it is parsed. `delimited` adds the cost of each cell.
TEXT_COPY_COUNT = 5
SIZE_ADVICE = "Keep only the rows and columns that the analysis needs."
_READ_CHUNK_BYTES = 2**24
_DECOMPRESSION_ERRORS = (EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, zstd.ZstdError)

# The decoder logs a warning for an empty or binary file, which has its own message here.
logging.getLogger("bs4.dammit").addHandler(logging.NullHandler())


def file_exists(name: str) -> bool:
    """Return whether there is a file at a path or an fsspec URL."""
    filesystem, path = resolve_location(name)
    return bool(filesystem.isfile(path))


def get_format_suffix(path: PathLike) -> str:
    """Return the lower-case format suffix, ignoring compression: ``.gtf`` for ``a.GTF.gz``."""
    name = Path(strip_query(path).lower())
    return (Path(name.stem) if _detect_compression(path) else name).suffix


def append_suffix(location: PathLike, new_suffix: str, *, replacing: Iterable[str] = ()) -> str:
    """Return the location of a sidecar file. A URL's query stays at the end.

    The suffixes `replacing` are first removed from `location`, in order.
    """
    path, query = split_query(location)
    for old_suffix in replacing:
        path = path.removesuffix(old_suffix)
    return path + new_suffix + query


def read_bytes(path: PathLike, copy_count: int = 1, *, max_bytes: int = MAX_FILE_BYTES) -> bytes:
    """Return a file's content, decompressed according to its suffix.

    Raises
    ------
    InputError
        As soon as the content exceeds `max_bytes`, or `copy_count` copies exceed the memory limit.
    """
    name = os.fspath(path)
    try:
        file, file_size = _open_file(name)
        with file:
            _check_size(name, file_size, copy_count, max_bytes)
            stream = _open_decompressed(name, file)
            content = io.BytesIO()
            while chunk := stream.read(_READ_CHUNK_BYTES):
                _check_size(name, content.tell() + len(chunk), copy_count, max_bytes)
                content.write(chunk)
            return content.getvalue()
    except FileNotFoundError:
        raise InputError(f"There is no file {name}.") from None
    except (OSError, *_DECOMPRESSION_ERRORS) as error:
        raise InputError(f"Cannot read {name}: {error}.") from None


def read_text(path: PathLike) -> str:
    """Return the text of a file saved as UTF-8, UTF-16 or Windows-1252, with ``\\n`` line ends."""
    from bs4.dammit import UnicodeDammit

    content = read_bytes(path, TEXT_COPY_COUNT)
    text = UnicodeDammit(content, user_encodings=["utf-8", "windows-1252"]).unicode_markup
    if text is None or "\0" in text:
        raise InputError(
            f"{os.fspath(path)} is not a text file. If it is compressed or a workbook, use "
            "the suffix .gz or .xlsx; otherwise save it as UTF-8 text."
        )
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


def iter_numbered_lines(text: str) -> Iterator[tuple[int, str]]:
    """Yield each line of `text` with its line end, numbered from 1, without copying the rest."""
    return enumerate((match[0] for match in re.finditer(r"[^\n]*\n|[^\n]+", text)), 1)


def iter_data_lines(text: str) -> Iterator[tuple[int, str]]:
    """Yield the numbered, trimmed lines that are neither empty nor comments."""
    for number, raw_line in iter_numbered_lines(text):
        if (line := raw_line.strip()).strip(",; \t") and not line.startswith("#"):
            yield number, line


def _open_file(name: str) -> tuple[IO[bytes], int]:
    """Open a file, and return its size too: 0 if unknown, as for a pipe."""
    if not is_url(name):
        path = os.path.expanduser(name)
        size = os.path.getsize(path)
        return open(path, "rb"), size
    filesystem, path = resolve_location(name)
    size = filesystem.size(path) or 0
    return open_remote(name, sequential=True), size


def _detect_compression(path: PathLike) -> str | None:
    name = strip_query(path).lower()
    return "gzip" if name.endswith(".bgz") else infer_compression(name)


def _open_decompressed(name: str, file: IO[bytes]) -> IO[bytes]:
    if _detect_compression(name) != "zip":
        return compr[_detect_compression(name)](file, mode="rb")
    archive = zipfile.ZipFile(file)  # fsspec would take the first of several files
    members = [
        member
        for member in archive.namelist()
        if not member.endswith("/") and "__MACOSX/" not in member
    ]
    if len(members) != 1:
        raise InputError(f"Expected one file in {name}, got {quote_values(members) or 'none'}.")
    return archive.open(members[0])


def _check_size(name: str, size: int, copy_count: int, max_bytes: int) -> None:
    if size > max_bytes:
        raise InputError(
            f"{name} is over the limit of {max_bytes / 2**30:g} GiB for a table. {SIZE_ADVICE}"
        )
    description = f"Reading {name}, of at least {size / 2**30:,.1f} GiB uncompressed,"
    require_memory(copy_count * size, description, SIZE_ADVICE)
