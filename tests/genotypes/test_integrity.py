"""A damaged or replaced store is refused, and never changes a result."""

import shutil

import numpy as np
import pytest
import zarr
from dask.delayed import delayed
from pandas.testing import assert_frame_equal

import popstrat_dask as ps
from popstrat_dask.exceptions import StoreError
from popstrat_dask.execution.scheduler import compute_collections
from popstrat_dask.genotypes.reader import ChunkReader
from tests.genotypes.records import make_traits
from tests.helpers import draw_random_codes, run_popstrat, write_plink

CODES = draw_random_codes(3, m=400, n=150, missing=0.01)
TRAITS = make_traits(150)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    directory = tmp_path_factory.mktemp("original")
    bed = write_plink(CODES, directory / "a", contigs=("1", "2", "3", "4"))
    ps.import_genotypes(bed, directory / "a.vcz", chunk_size=100)
    return directory / "a.vcz"


@pytest.fixture
def store(original, tmp_path):
    return shutil.copytree(original, tmp_path / "a.vcz", copy_function=shutil.copy)


def scan(store):
    return ps.gwas(store, pheno=TRAITS, trait="y")


def flip_byte(path, offset, mask=0x04):
    content = bytearray(path.read_bytes())
    content[offset] ^= mask
    path.write_bytes(content)


@pytest.mark.parametrize(
    "name",
    [
        *["call_genotype/1.0.0", "variant_contig/2", "variant_allele/3.0", "variant_filter/0.0"],
        *["sample_id/0", "contig_id/0", "popstrat/blocks/0", "popstrat/.zattrs"],
        "sample_id/.zarray",
    ],
)
@pytest.mark.parametrize("damage", ["deleted", "truncated"])
def test_lost_or_truncated_file_is_refused(store, tmp_path, name, damage):
    path = store / name
    if damage == "deleted":
        path.unlink()
    else:
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    for function in (scan, ps.verify_store):
        with pytest.raises(StoreError, match=f"damaged.*{name.partition('/')[0]}"):
            function(store)
    result = run_popstrat("variants", store, "--out", tmp_path / "out.tsv", status=2)
    assert len(result.stderr.splitlines()) == 1
    run_popstrat("verify", store, status=2)


def test_verify_command_passes_an_intact_copy(store):
    assert "result: intact" in run_popstrat("verify", store).stderr


def test_lost_chunk_is_not_exported(store):
    (store / "call_genotype/1.0.0").unlink()
    with pytest.raises(StoreError, match=r"call_genotype/1\.0\.0 is missing"):
        ps.open_cohort(store).to_xarray()


@pytest.mark.parametrize("name", ["popstrat/blocks/0", "popstrat/.zattrs", "call_genotype/2.0.0"])
def test_changed_byte_never_changes_a_result_silently(original, store, name):
    expected, path = scan(original), store / name
    offsets = np.random.default_rng(0).integers(20, path.stat().st_size, 12)
    refusal_count = 0
    for offset in offsets:
        flip_byte(path, offset)
        with pytest.raises(ps.InputError):
            ps.verify_store(store)
        try:
            actual = scan(store)
        except ps.InputError:
            refusal_count += 1
        else:
            # Some changes to a standard array are byte for byte what an edit would write.
            is_edit = "edited" in actual.attrs["account"].get("store", "")
            assert actual.equals(expected) or (is_edit and name.startswith("call_genotype"))
        flip_byte(path, offset)
    assert refusal_count > len(offsets) / 2
    assert ps.verify_store(store)["result"] == "intact"


def test_verify_lists_every_damaged_file(store):
    (store / "call_genotype_phased/1.0").unlink()
    flip_byte(store / "variant_quality/0", -1)
    flip_byte(store / "popstrat/blocks/0", 100)
    with pytest.raises(StoreError) as error:
        ps.verify_store(store)
    for name in ("call_genotype_phased/1.0 is missing", "variant_quality/0", "popstrat/blocks/0"):
        assert name in str(error.value)


def test_edit_of_a_few_calls_is_not_taken_for_damage(store):
    genotype = zarr.open_array(store / "call_genotype", mode="r+")
    for site in range(100, 130):
        sample = np.flatnonzero(CODES[site] != 3)[0]
        genotype[site, sample] = genotype[site, sample][::-1] ^ 1
        assert "edited" in ps.variants(store).attrs["account"]["store"]


@pytest.mark.parametrize("name", ["call_genotype/1.0.0", "variant_position/1", "variant_contig/2"])
def test_lost_chunk_of_a_foreign_store_is_refused(store, name):
    shutil.rmtree(store / "popstrat")
    assert ps.verify_store(store)["packed blocks"] == 0
    (store / name).unlink()
    with pytest.raises(StoreError, match=f"{name} is missing"):
        scan(store)


@pytest.mark.parametrize("has_layout", [True, False])
def test_task_refuses_a_store_that_was_replaced_during_the_analysis(store, tmp_path, has_layout):
    if not has_layout:
        shutil.rmtree(store / "popstrat")
    task = delayed(ChunkReader.read_calls)(
        ps.open_cohort(store).resolve_selection().build_reader(slice(None))
    )
    assert compute_collections([task])[0].n_samples == 150
    other = write_plink(CODES[:, ::-1], tmp_path / "other", contigs=("1", "2", "3", "4"))
    ps.import_genotypes(other, store, chunk_size=100, overwrite=True)
    with pytest.raises(StoreError, match="replaced"):
        compute_collections([task])


@pytest.mark.parametrize("base_directory", [".", "a.vcz"])
@pytest.mark.filterwarnings("error::UserWarning")
def test_zipped_store_gives_the_same_results(original, tmp_path, base_directory):
    root = original if base_directory == "." else original.parent
    archive = shutil.make_archive(tmp_path / "a.vcz", "zip", root, base_directory)
    assert_frame_equal(scan(archive), scan(original))
    assert ps.open_cohort(archive).resolve_selection().store.infos
    assert ps.open_cohort(archive).to_xarray()["call_genotype"].sum() != 0
    assert ps.verify_store(archive)["result"] == "intact"
