"""Write small inputs, and read stores back."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import zarr

import popstrat_dask as ps
from popstrat_dask.exceptions import InputError

GT_LINE = '##FORMAT=<ID=GT,Number=1,Type=String,Description="Genotype">'
CALLS = np.array(["0/0", "0/1", "1/1", "./."])
ALLELES = np.array([[0, 0], [0, 1], [1, 1], [-1, -1]], np.int8)


def format_vcf(records, samples=("a", "b"), header=(GT_LINE,)):
    """Return the text of a VCF, from records whose columns are separated by spaces."""
    names = ["#CHROM POS ID REF ALT QUAL FILTER INFO FORMAT " + " ".join(samples)]
    rows = [line.replace(" ", "\t") for line in [*names, *records]]
    return "\n".join(["##fileformat=VCFv4.2", *header, *rows, ""])


def write_vcf(path, records, samples=("a", "b"), header=(GT_LINE,)):
    path.write_text(format_vcf(records, samples, header))
    return path


def build_vcf_records(codes, contigs=("1",)):
    """Return the VCF records and the samples of `helpers.write_plink`'s cohort."""
    variant_count, sample_count = codes.shape
    records = [
        f"{contigs[j * len(contigs) // variant_count]} {100 * (j + 1)} v{j} A C . . . GT "
        f"{' '.join(CALLS[row])}"
        for j, row in enumerate(codes)
    ]
    return records, [f"s{i}" for i in range(sample_count)]


def import_arrays(files, store, **options):
    """Import, and read every standard array."""
    ps.import_genotypes(files, store, **options)
    return read_arrays(store)


def read_arrays(store):
    group = zarr.open_group(str(store), mode="r")
    return {name: np.asarray(array[...]) for name, array in group.arrays()}


def assert_arrays_equal(actual, expected, exclude=()):
    assert set(actual) - set(exclude) == set(expected) - set(exclude)
    for name in set(actual) - set(exclude):
        with np.errstate(invalid="ignore"):
            np.testing.assert_array_equal(actual[name], expected[name], name)


def assert_indexed_import_fails(path, directory, cause):
    """Check the message, and that no store exists. Finished partitions remain, for resuming."""
    with pytest.raises(InputError, match=cause):
        ps.import_genotypes(path, directory / "indexed.vcz")
    assert not (directory / "indexed.vcz").exists()


def read_store_files(directory):
    """Return the bytes of every file of a store except the stamps, which depend on mtimes."""
    paths = [
        path for path in Path(directory).rglob("*") if path.is_file() and "stamp" not in path.name
    ]
    return {str(path.relative_to(directory)): path.read_bytes() for path in paths}


def assert_import_fails(files, directory, cause, **options):
    """Check the message, and that at most a working directory with finished scans remains."""
    before = set(directory.iterdir())
    with pytest.raises(InputError, match=cause):
        ps.import_genotypes(files, directory / "rejected.vcz", **options)
    working_directory = directory / "rejected.vcz.importing"
    if working_directory.exists():
        assert any(not path.suffix for path in working_directory.glob("popstrat-scans/*"))
        assert not list(working_directory.glob("*/store/.zgroup"))
        shutil.rmtree(working_directory)
    assert set(directory.iterdir()) == before
