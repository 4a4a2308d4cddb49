"""Damage to a store's standard arrays, told apart from an edit. Zarr reports neither."""

from collections.abc import Collection, Iterator
from itertools import product

import numpy as np

from popstrat_dask.genotypes import cache_validation
from popstrat_dask.genotypes.location import StoreLocation, ZarrSlice

# The sites in a row of chunks, from which it is beyond chance that no sample has an ALT allele.
MIN_SITES_WITH_VARIATION = 100


def list_chunks(location: StoreLocation, name: str) -> list[list[str]]:
    """Return the file names that the array `name` should have, by position on its first axis."""
    array = location.open_array(name)
    counts = [-(-length // size) for length, size in zip(array.shape, array.chunks, strict=True)]
    encode = array.metadata.encode_chunk_key
    return [
        [f"{name}/{encode((row, *others))}" for others in product(*map(range, counts[1:]))]
        for row in range(counts[0])
    ]


def find_lost_chunks(
    location: StoreLocation, arrays: Collection[str], files: Collection[str]
) -> Iterator[str]:
    """Yield the chunks of `arrays` that are not among `files`. An import writes every chunk."""
    for name in arrays:
        for row in list_chunks(location, name):
            yield from (chunk for chunk in row if chunk not in files)


def find_lost_foreign_chunks(location: StoreLocation, files: Collection[str]) -> Iterator[str]:
    """Yield the absent chunks that another writer cannot have omitted for holding only zeros."""
    if location.open_array("variant_position").shards is not None:
        return
    for name in ("variant_position", "variant_allele"):
        yield from (row[0] for row in list_chunks(location, name) if row[0] not in files)
    genotype = location.open_array("call_genotype")
    for number, row in enumerate(list_chunks(location, "call_genotype")):
        site_count = min(genotype.chunks[0], genotype.shape[0] - number * genotype.chunks[0])
        is_absent = not genotype.shards and not any(chunk in files for chunk in row)
        if is_absent and site_count >= MIN_SITES_WITH_VARIATION:
            yield row[0]
    # The sites of a contig are consecutive, so contig 0 cannot return after another one.
    contig_chunks = [chunk for (chunk,) in list_chunks(location, "variant_contig")]
    if absent := [number for number, chunk in enumerate(contig_chunks) if chunk not in files]:
        size = location.open_array("variant_contig").chunks[0]
        contig = np.asarray(ZarrSlice(location, "variant_contig", slice(None), is_complete=False))
        run_starts = np.flatnonzero((contig[1:] == 0) & (contig[:-1] != 0)) + 1
        if len(run_starts) + (contig[0] == 0) > 1:
            yield from (contig_chunks[number] for number in absent if number * size in run_starts)


def find_corrupt_chunks(
    location: StoreLocation, actual: cache_validation.Checksums
) -> Iterator[str]:
    """Yield the changed chunks that no Zarr writer can have produced.

    Corruption in place keeps a file's size, which an edit seldom does. An edited chunk is also
    exactly what its compressor makes of its own content.
    """
    filesystem, prefix = location.get_filesystem()
    for name, (size, checksum) in cache_validation.read_checksums(location).items():
        if name in actual and actual[name][0] == size and actual[name][1] != checksum:
            content = filesystem.cat_file(prefix + name)
            for compressor in location.open_array(name.partition("/")[0]).compressors:
                with location.translate_read_errors(name):
                    # Blosc's header has the item size by which it shuffled.
                    values = np.frombuffer(compressor.decode(content), f"V{content[3]}")
                    if compressor.encode(values) != content:
                        yield name
