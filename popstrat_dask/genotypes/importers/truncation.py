"""Detect damage to text inputs that their parsers accept: NUL bytes and a truncated last line."""

from collections.abc import Iterable, Iterator
from typing import Any

from popstrat_dask.exceptions import InputError

BUFFER_BYTES = 2**18


def read_chunks(file: Any) -> Iterator[bytes]:
    """Yield the rest of the binary stream `file`."""
    while chunk := file.read(BUFFER_BYTES):
        yield chunk


def align_to_lines(chunks: Iterable[bytes], name: str) -> Iterator[bytearray]:
    """Regroup `chunks` of the text file `name` into buffers of whole lines.

    The last buffer has the text after the last newline, and may be empty.
    Raises InputError at a NUL byte, where htslib and pandas would end the line or the field.
    """
    offset = 0
    buffer = bytearray()
    for chunk in chunks:
        if (index := chunk.find(0)) >= 0:
            raise make_nul_error(name, f"at offset {offset + index:,} of its text")
        offset += len(chunk)
        if line_end := chunk.rfind(b"\n") + 1:
            buffer += memoryview(chunk)[:line_end]
            yield buffer
            buffer = bytearray()
        buffer += chunk[line_end:]
    yield buffer


def make_nul_error(name: str, location: str) -> InputError:
    """Build the error for a text file with a NUL byte."""
    return InputError(
        f"{name} has a NUL byte {location}. It was damaged, as by an interrupted copy, or is "
        "UTF-16. Copy it again, or save it as UTF-8."
    )


def make_last_line_error(name: str, last_field: str) -> InputError:
    """Build the error for a file without a final newline whose `last_field` may be incomplete."""
    return InputError(
        f"{name} may be truncated: its last line ends in {last_field[-40:]!r} with no newline, so "
        "that field may be incomplete. Copy or download the file again. If the line is complete, "
        "append a newline to the uncompressed file, as with `echo >> FILE`."
    )


def read_to_end(path: str) -> None:
    """Raise the OSError behind a C library's read failure, if it recurs on the local `path`."""
    with open(path, "rb") as file:
        for _ in read_chunks(file):
            pass
