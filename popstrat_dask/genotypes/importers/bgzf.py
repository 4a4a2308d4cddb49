"""The independently compressed blocks of a bgzip file, which permit reads from any offset."""

import os
from collections.abc import Iterator
from typing import BinaryIO

import deflate

from popstrat_dask.genotypes.importers import files

END_MARKER = bytes.fromhex("1f8b08040000000000ff0600424302001b0003000000000000000000")
SIGNATURE = END_MARKER[:16]  # starts each block; its size minus 1 follows, as a uint16
HEADER_BYTES = len(SIGNATURE) + 2
MAX_BLOCK_BYTES = 2**16


def is_bgzf(header: bytes) -> bool:
    """Test whether a file that starts with the bytes `header` is in bgzip format."""
    return (header[:4], header[12:14]) == (END_MARKER[:4], b"BC")


def lacks_end_marker(path: str) -> bool:
    """Detect a bgzip file cut between two blocks, which htslib would read without an error."""
    with files.open_binary(path) as file:
        header = file.read(len(END_MARKER))
        if not is_bgzf(header):
            return False
        file.seek(-len(header), os.SEEK_END)
        return file.read() != END_MARKER


def is_end_offset(virtual_offset: int, file_size: int) -> bool:
    """Test whether no data follows the `virtual_offset` of an index."""
    block_offset, offset_in_block = divmod(virtual_offset, MAX_BLOCK_BYTES)
    return offset_in_block == 0 and block_offset in (file_size - len(END_MARKER), file_size)


def decompress_blocks(file: BinaryIO, stop: int) -> Iterator[bytes]:
    """Decompress the blocks that start from the position of `file` and before the offset `stop`.

    Ends at any bytes that are not a block header, and leaves `file` positioned at them.
    """
    while (offset := file.tell()) < stop:
        header = file.read(HEADER_BYTES)
        file.seek(offset)
        if not is_bgzf(header):
            return
        block_size = int.from_bytes(header[-2:], "little") + 1
        block = file.read(max(block_size, HEADER_BYTES))
        yield bytes(deflate.gzip_decompress(block, MAX_BLOCK_BYTES))


def read_blocks(path: str, offsets: range) -> Iterator[bytes]:
    """Decompress the blocks of the local file `path` that start within the byte `offsets`."""
    with open(path, "rb") as file:
        file.seek(offsets.start)
        index = file.read(MAX_BLOCK_BYTES + HEADER_BYTES).find(SIGNATURE)
        if index < 0:
            return
        file.seek(offsets.start + index)
        yield from decompress_blocks(file, offsets.stop)
        if file.tell() in offsets:
            raise deflate.DeflateError(f"no bgzip block starts at offset {file.tell():,}")


def has_final_newline(path: str) -> bool:
    """Test whether the decompressed content of the local file `path` ends with a newline."""
    stop = os.path.getsize(path) - len(END_MARKER)
    blocks = read_blocks(path, range(max(0, stop - MAX_BLOCK_BYTES), stop))
    return b"".join(blocks).endswith(b"\n")
