"""The file of one packed block: uncompressed, so that a task reads only the ranges it needs.

Its sections are `planes`, `carriers`, the per-variant columns, each little-endian, and `labels`,
an Arrow stream. From format version 2 a last section, `checksums`, has the XXH3 hash of every
page of the others, and the manifest has the hash of that section.
"""

import struct
from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
from fsspec.implementations.local import LocalFileSystem
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from popstrat_dask.exceptions import StoreError
from popstrat_dask.genotypes import packing
from popstrat_dask.genotypes.alleles import ALLELE_COLUMNS, clear_unique_keys, describe_alleles
from popstrat_dask.genotypes.location import StoreLocation
from popstrat_dask.genotypes.packing import COUNT_COLUMNS, SITE_COLUMNS, Packed
from popstrat_dask.genotypes.scope import encode_loci
from popstrat_dask.kernels import blocks
from popstrat_dask.kernels.blocks import Block
from popstrat_dask.typing import Bools, Ints

BLOCK_DIRECTORY = "popstrat/blocks"
VERSION_1_COLUMNS = SITE_COLUMNS | COUNT_COLUMNS | {"length": "<i4", "flipped": "?"}
COLUMNS = VERSION_1_COLUMNS | ALLELE_COLUMNS
HEADER = struct.Struct("<II")  # Zarr's vlen-bytes encoding: one item, and its size
PAGE_SIZE = 2**16  # bytes under one checksum; pages start anew in each section


class BlockInfo(NamedTuple):
    """The manifest's entry for a block's file. Version 1 lacks the last three."""

    n_samples: int
    n_sites: int
    n_variants: int
    n_dense: int
    n_carriers: int
    n_label_bytes: int
    is_diploid: bool
    checksum: str | None = None
    first_locus: int | None = None  # see `encode_loci`
    last_locus: int | None = None

    @property
    def n_words(self) -> int:
        return (self.n_samples + 63) // 64


class Section(NamedTuple):
    """An array within a block's file. `offset` and `size` are in bytes."""

    offset: int
    size: int
    dtype: np.dtype
    first_page: int


@lru_cache(maxsize=64)
def locate_sections(info: BlockInfo) -> dict[str, Section]:
    """Return the sections of the block that `info` describes, in file order."""
    columns = VERSION_1_COLUMNS if info.checksum is None else COLUMNS
    shapes = {"planes": (2 * info.n_dense * info.n_words, "<u8")}
    shapes["carriers"] = (info.n_carriers, "<u4")
    shapes |= {name: (info.n_variants, dtype) for name, dtype in columns.items()}
    shapes["labels"] = (info.n_label_bytes, "u1")
    sections, offset, page_count = {}, HEADER.size, 0
    for name, (length, dtype) in shapes.items():
        size = length * np.dtype(dtype).itemsize
        sections[name] = Section(offset, size, np.dtype(dtype), page_count)
        offset += size
        page_count += -(-size // PAGE_SIZE)
    checksum_size = 0 if info.checksum is None else 8 * page_count
    sections["checksums"] = Section(offset, checksum_size, np.dtype("<u8"), page_count)
    return sections


def write_block(url: str, number: int, chunks: Sequence[Packed], labels: pa.Table) -> BlockInfo:
    """Write consecutive packed `chunks` and their `labels` as block `number` of a store."""
    block = blocks.concatenate_blocks([chunk.block for chunk in chunks])
    columns = packing.concatenate_columns([chunk.columns for chunk in chunks])
    columns |= {"length": blocks.get_list_lengths(block), "flipped": packing.ref_is_minor(columns)}
    columns |= describe_alleles(columns, labels)
    columns["key"] = clear_unique_keys(columns)
    label_stream = pa.BufferOutputStream()
    options = pa.ipc.IpcWriteOptions(compression="lz4")
    with pa.ipc.new_stream(label_stream, labels.schema, options=options) as writer:
        writer.write_table(labels)
    label_bytes = np.frombuffer(label_stream.getvalue(), np.uint8)
    arrays = [block.planes, block.carriers]
    arrays += [columns[name].astype(dtype) for name, dtype in COLUMNS.items()]
    sections = [array.reshape(-1).view(np.uint8) for array in [*arrays, label_bytes]]
    checksums = np.array([value for data in sections for value in _hash_pages(data)], "<u8")
    sections.append(checksums.view(np.uint8))

    filesystem, prefix = StoreLocation(url).get_filesystem()
    if isinstance(filesystem, LocalFileSystem):  # on S3 this would probe the whole bucket
        filesystem.makedirs(prefix + BLOCK_DIRECTORY, exist_ok=True)
    with filesystem.open(f"{prefix}{BLOCK_DIRECTORY}/{number}", "wb") as file:
        file.write(HEADER.pack(1, sum(map(len, sections))))
        for data in sections:
            file.write(data.data)
    loci = encode_loci(columns["contig"], columns["position"])
    info = BlockInfo(
        n_samples=block.n_samples,
        n_sites=int((columns["allele"] == 1).sum()),
        n_variants=block.n_variants,
        n_dense=len(block.planes),
        n_carriers=len(block.carriers),
        n_label_bytes=len(label_bytes),
        is_diploid=all(chunk.is_diploid for chunk in chunks),
        first_locus=int(loci.min()),
        last_locus=int(loci.max()),
    )
    return info._replace(checksum=_hash_block(info, checksums))


def _hash_pages(data: NDArray) -> list[int]:
    view = data.data
    return [xxh3_64_intdigest(view[at : at + PAGE_SIZE]) for at in range(0, len(view), PAGE_SIZE)]


def _hash_block(info: BlockInfo, checksums: Ints) -> str:
    """Bind the hashes of a block's pages to its entry in the manifest."""
    return f"{xxh3_64_intdigest(np.array(info[:7], '<i8').tobytes() + checksums.tobytes()):016x}"


class BlockFile:
    """A block's file, open for reading within a `with` block. Every read is verified."""

    def __init__(self, location: StoreLocation, number: int, info: BlockInfo) -> None:
        self.location, self.info, self.sections = location, info, locate_sections(info)
        self.name = f"{BLOCK_DIRECTORY}/{number}"
        filesystem, prefix = location.get_filesystem()
        with location.translate_read_errors(self.name):
            self.file = filesystem.open(prefix + self.name, "rb", cache_type="none")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.file.close()
        if self.info.checksum is None:  # nothing in the file ties it to the manifest
            self.location.require_unchanged()

    def read_column(self, name: str) -> NDArray:
        """Read one of `COLUMNS`."""
        return self._read_items(name, 0, self.info.n_variants)

    def read_labels(self) -> pa.Table:
        """Read the variants' `variant_id`, `ref` and `alt`."""
        stream = pa.py_buffer(self._read_items("labels", 0, self.info.n_label_bytes))
        try:
            options = pa.ipc.IpcReadOptions(use_threads=False)
            labels = pa.ipc.open_stream(stream, options=options).read_all()
            labels.validate(full=self.info.checksum is None)
        except (pa.ArrowException, OSError) as error:
            raise self._build_error("has labels that cannot be decoded") from error
        return labels

    def read_calls(self, rows: Ints | None = None) -> tuple[Block, Ints, Bools]:
        """Read the range of variants that spans `rows`, by default all.

        Returns
        -------
        block, rows, flipped
            Only the block's variants `rows` are sure to have their calls. Its `flipped` ones
            count the REF allele.
        """
        rows = np.arange(self.info.n_variants) if rows is None else rows
        start, stop = int(rows.min()), int(rows.max()) + 1
        earlier_lengths, lengths = np.split(self._read_items("length", 0, stop), [start])
        first_dense = int(np.count_nonzero(earlier_lengths < 0))
        first_carrier = int(earlier_lengths.clip(0).sum(dtype=np.int64))
        rows = rows - np.int64(start)
        if len(rows) < len(lengths):  # a selection by MAF often needs just one of the two sections
            is_dense = lengths[rows] < 0
            if is_dense.all():
                lengths = np.minimum(lengths, 0)
            elif not is_dense.any():
                lengths = np.maximum(lengths, 0)
        plane_rows, offsets = blocks.build_block_index(lengths)
        width = 2 * self.info.n_words
        last_dense = first_dense + int(np.count_nonzero(lengths < 0))
        planes = self._read_items("planes", first_dense * width, last_dense * width)
        carriers = self._read_items("carriers", first_carrier, first_carrier + int(offsets[-1]))
        planes = planes.reshape(-1, 2, self.info.n_words)
        block = Block(self.info.n_samples, plane_rows, planes, offsets, carriers)
        flipped = self._read_items("flipped", start, stop)
        if self.info.checksum is None:
            self._compare_with_counts(block, rows, flipped, start)
        return block, rows, flipped

    def verify_checksums(self) -> None:
        """Read every section, and raise `StoreError` if any page fails its checksum."""
        for name, section in self.sections.items():
            if name != "checksums":
                self._read_items(name, 0, section.size // section.dtype.itemsize)

    def _compare_with_counts(self, block: Block, rows: Ints, flipped: Bools, start: int) -> None:
        """Check a version 1 block, which has no checksums, against its own allele counts."""
        padding = ~blocks.build_full_mask(block.n_samples)[-1]
        is_in_bounds = block.carriers.max(initial=0) >> 2 < block.n_samples
        if not is_in_bounds or (block.planes[:, :, -1] & padding).any():
            raise self._build_error("has calls of samples that do not exist")
        actual = packing.build_count_columns(blocks.count_block_codes(block), flipped)
        for name in COUNT_COLUMNS if self.info.is_diploid else ("missing", "varies"):
            expected = self._read_items(name, start, start + block.n_variants)
            if (actual[name] != expected)[rows].any():
                raise self._build_error("has calls that differ from its allele counts")

    @cached_property
    def _page_checksums(self) -> list[int]:
        section = self.sections["checksums"]
        checksums = self._read_bytes(section.offset, section.size).view(section.dtype)
        if _hash_block(self.info, checksums) != self.info.checksum:
            raise self._build_error("does not match its checksum in the manifest")
        return checksums.tolist()

    def _read_items(self, name: str, start: int, stop: int) -> NDArray:
        """Read the items from `start` to `stop` of the section `name`."""
        offset, size, dtype, first_page = self.sections[name]
        if start == stop:
            return np.empty(0, dtype)
        first_byte, end_byte = start * dtype.itemsize, stop * dtype.itemsize
        if end_byte > size:
            raise self._build_error("has carrier lists that overrun their section")
        if self.info.checksum is None:
            return self._read_bytes(offset + first_byte, end_byte - first_byte).view(dtype)
        page = first_byte // PAGE_SIZE
        page_start, page_end = page * PAGE_SIZE, min(-(-end_byte // PAGE_SIZE) * PAGE_SIZE, size)
        data = self._read_bytes(offset + page_start, page_end - page_start)
        actual = _hash_pages(data)
        if actual != self._page_checksums[first_page + page : first_page + page + len(actual)]:
            raise self._build_error(f"fails the checksum of its section {name!r}")
        return data[first_byte - page_start : end_byte - page_start].view(dtype)

    def _read_bytes(self, offset: int, size: int) -> NDArray:
        data = np.empty(size, np.uint8)
        with self.location.translate_read_errors(self.name):
            self.file.seek(offset)
            if self.file.readinto(data.data) != size:
                raise self._build_error("is truncated")
        return data

    def _build_error(self, fault: str) -> StoreError:
        return self.location.build_damage_error(self.name, fault)
