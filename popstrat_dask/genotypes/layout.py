"""The compute layout: the group `popstrat` of a VCF Zarr store.

Its attributes are the manifest. Its array `blocks` has one string of bytes for each block of
sites, which `block_file` describes.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from xxhash import xxh3_64_hexdigest

from popstrat_dask.exceptions import InputError
from popstrat_dask.genotypes import cache_validation
from popstrat_dask.genotypes.block_file import BlockInfo
from popstrat_dask.genotypes.location import StoreLocation
from popstrat_dask.results.run_summary import SummaryEntries

FORMAT_VERSION = 2
GROUP = "popstrat"
MANIFEST = f"{GROUP}/.zattrs"


def write_manifest(url: str, infos: Sequence[BlockInfo], account: SummaryEntries) -> None:
    """Write the manifest, once every block and every chunk of the store at `url` exists."""
    location = StoreLocation(url)
    checksums = cache_validation.compute_checksums(
        location, cache_validation.list_array_files(location)
    )
    manifest: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "digest": cache_validation.compute_digest(checksums),
        "account": account,
        "blocks": [list(info) for info in infos],
    }
    array = {"zarr_format": 2, "shape": [len(infos)], "chunks": [1], "dtype": "|O", "order": "C"}
    array |= {"filters": [{"id": "vlen-bytes"}], "compressor": None, "fill_value": None}
    filesystem, prefix = location.get_filesystem()
    cache_validation.record_chunk_versions(location, cache_validation.list_chunk_versions(location))
    for name, content in {
        cache_validation.CHECKSUM_FILE: checksums,
        f"{GROUP}/blocks/.zarray": array,
        f"{GROUP}/blocks/.zattrs": {"_ARRAY_DIMENSIONS": ["blocks"]},
        f"{GROUP}/.zgroup": {"zarr_format": 2},
        MANIFEST: manifest | {"checksum": _hash_manifest(manifest)},
    }.items():
        filesystem.pipe_file(prefix + name, json.dumps(content).encode())


def read_manifest(location: StoreLocation) -> dict[str, Any] | None:
    """Read and verify the manifest of a store. Return None if there is none."""
    filesystem, prefix = location.get_filesystem()
    with location.translate_read_errors(MANIFEST):
        try:
            manifest = json.loads(filesystem.cat_file(prefix + MANIFEST))
        except FileNotFoundError:
            return None
        if (version := manifest["format_version"]) > FORMAT_VERSION:
            raise InputError(
                f"The store {location.url} has format version {version}, and this release reads "
                f"up to {FORMAT_VERSION}. Upgrade popstrat-dask."
            )
        checksum = manifest.pop("checksum", None)
        if (version > 1 or checksum) and checksum != _hash_manifest(manifest):
            raise location.build_damage_error(MANIFEST, "fails its checksum")
        return {name: manifest[name] for name in ("format_version", "digest", "account", "blocks")}


def _hash_manifest(manifest: Mapping[str, Any]) -> str:
    return xxh3_64_hexdigest(json.dumps(manifest, sort_keys=True).encode())
