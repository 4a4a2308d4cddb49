import dask
import msprime
import pytest

from tests.genotypes.importers.support import (
    assert_arrays_equal,
    assert_import_fails,
    import_arrays,
)

NAMES = [f"p{i}" for i in range(7)]


def simulate_trees(seed):
    """Six diploids and a haploid, with recurrent mutations and one genome missing."""
    samples = [msprime.SampleSet(6), msprime.SampleSet(1, ploidy=1)]
    ancestry = msprime.sim_ancestry(
        samples, sequence_length=300, recombination_rate=0.01, random_seed=seed
    )
    tables = msprime.sim_mutations(ancestry, rate=0.05, random_seed=seed).dump_tables()
    tables.edges.keep_rows(tables.edges.child != 0)
    tables.delete_sites([i for i, site in enumerate(tables.sites) if site.position == 0])
    tables.build_index()
    tables.compute_mutation_parents()
    return tables.tree_sequence()


@pytest.fixture(scope="module")
def trees_by_contig():
    return {"chr10": simulate_trees(1), "chr2": simulate_trees(2)}


def test_tree_sequences_equal_their_vcf(trees_by_contig, tmp_path):
    for contig, sequence in trees_by_contig.items():
        text = sequence.as_vcf(contig_id=contig, individual_names=NAMES)
        (tmp_path / f"{contig}.vcf").write_text(text)
        sequence.dump(tmp_path / f"{contig}.trees")
    expected = import_arrays(tmp_path / "*.vcf", tmp_path / "vcf")
    assert set(expected["call_genotype"].ravel()) >= {-2, -1, 0, 1, 2}
    differing_arrays = ["variant_id", "variant_id_mask", "variant_filter", "filter_description"]
    for name, files in {"objects": trees_by_contig, "files": tmp_path / "*.trees"}.items():
        with dask.config.set({"popstrat.import.tree-task-calls": 200}):
            actual = import_arrays(files, tmp_path / name, sample_names=NAMES)
        assert_arrays_equal(actual, expected, exclude=differing_arrays)


def test_default_names(trees_by_contig, tmp_path):
    actual = import_arrays(list(trees_by_contig.values()), tmp_path / "s")
    assert actual["contig_id"].tolist() == ["1", "2"]
    assert actual["sample_id"][0] == "tsk_0"


def test_invalid_tree_inputs_are_rejected(trees_by_contig, tmp_path):
    assert_import_fails(
        trees_by_contig, tmp_path, "7 individuals, but sample_names has 6", sample_names=NAMES[1:]
    )
    path = tmp_path / "a.trees"
    trees_by_contig["chr2"].dump(path)
    path.write_bytes(path.read_bytes()[:-200])
    assert_import_fails(path, tmp_path, "truncated")
