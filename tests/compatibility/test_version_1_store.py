"""Stores of format version 1 get today's rules, and are checked without checksums."""

import numpy as np
import pytest
from pandas.testing import assert_frame_equal

import popstrat_dask as ps
from popstrat_dask.exceptions import StoreError
from popstrat_dask.genotypes.block_file import locate_sections
from tests.genotypes.test_integrity import flip_byte


@pytest.mark.parametrize("name", ["vcf", "bed"])
def test_released_store_gives_the_variants_of_a_new_import(released_files, name):
    (source,) = (released_files / "sources").glob(f"cohort.{name}")
    cohort = ps.import_genotypes(source, "new.vcz")
    keep = cohort.samples["iid"][5:].tolist()
    for options in ({}, {"keep": keep}):
        assert_frame_equal(ps.variants(f"{name}.vcz", **options), ps.variants(cohort, **options))
    assert ps.verify_store(f"{name}.vcz")["format version"] == 1


def test_lost_chunk_is_refused(released_files):
    (released_files / "vcf.vcz/variant_contig/1").unlink()
    for function in (ps.variants, ps.verify_store):
        with pytest.raises(StoreError, match="variant_contig/1 is missing"):
            function("vcf.vcz")


@pytest.mark.parametrize(
    ("section", "byte", "mask", "message"),
    [
        ("planes", 0, 0x01, "differ from its allele counts"),
        ("carriers", 0, 0x02, "differ from its allele counts"),
        ("carriers", 3, 0x40, "samples that do not exist"),
        ("length", 2, 0x40, "overrun|differ from"),
    ],
)
def test_task_checks_a_block_against_its_counts(released_files, section, byte, mask, message):
    info = ps.open_cohort("bed.vcz").store.infos[0]
    offset = locate_sections(info)[section].offset + byte
    if section == "length":  # of a carrier list: a negative length marks bit planes
        lengths = np.fromfile("bed.vcz/popstrat/blocks/0", "<i4", 100, offset=offset - byte)
        offset += 4 * int(np.argmax(lengths >= 0))
    flip_byte(released_files / "bed.vcz/popstrat/blocks/0", offset, mask)
    with pytest.raises(StoreError, match=message):
        ps.open_cohort("bed.vcz").count_all_variants().read_calls()


def test_verify_finds_a_call_that_moved_to_another_sample(released_files):
    info = ps.open_cohort("bed.vcz").store.infos[0]
    offset = locate_sections(info)["carriers"].offset
    flip_byte(released_files / "bed.vcz/popstrat/blocks/0", offset)
    with pytest.raises(StoreError, match="blocks/0 differs from the standard arrays"):
        ps.verify_store("bed.vcz")
