"""Each spelling of a variant resolves to the same row, in every kind of input file."""

import numpy as np
import pandas as pd
import pytest

import popstrat_dask as ps
from popstrat_dask.association.membership import find_members
from popstrat_dask.genotypes.names import match_names
from tests.helpers import build_genotype_dataset, run_popstrat, write_plink

SAMPLE_COUNT = 200


def create_codes(allele_counts):
    return (np.arange(SAMPLE_COUNT) < np.array(allele_counts)[:, None]).astype(np.uint8)


def create_cohort(records, allele_counts=None):
    """Create a dataset from (chrom, pos, ID, REF, ALT) records."""
    chrom, position, ids, ref, alt = zip(*records, strict=True)
    contig, contigs = pd.factorize(np.array(chrom))
    cohort = build_genotype_dataset(
        create_codes(allele_counts or [3] * len(records)), contigs=tuple(contigs)
    )
    cohort["variant_contig"][:] = contig
    cohort["variant_position"][:] = list(position)
    cohort["variant_id"][:] = list(ids)
    cohort["variant_allele"][:] = np.column_stack([ref, alt]).astype(object)
    cohort["variant_PR"] = "variants", np.zeros(len(records), bool)
    return cohort.chunk({"variants": 2})


def find_rows(cohort, names, **filters):
    """Return the rows of the store that each name matches."""
    selection = ps.open_cohort(cohort).select(**filters).resolve_selection()
    name_indices, rows, _ = match_names(selection, names)
    return [selection.index[rows[name_indices == i]].tolist() for i in range(len(names))]


@pytest.fixture(scope="module")
def cohort():
    records = [
        ("chr1", 100, "rs1;rs11", "CAT", "TAT"),
        ("chr1", 100, "rs2", "CAT", "C"),
        ("chr1", 199, "rs3", "TG", "TA"),
        ("chr1", 300, ".", "A", "G"),
    ]
    return create_cohort(records, [1, 2, 4, 8])


def test_names_match_trimmed_alleles_and_each_id_of_a_list(cohort):
    expected = {
        "1:100:C:T": [0],
        "01-100-catg-cg": [1],
        "1:200_G/A": [2],
        "chr1_299_TA_TG": [3],
        "rs11": [0],
        "rs1;rs11": [0],
        "rs0;rs3": [2],
        "1:300:G:A": [],
        ".": [],
    }
    assert dict(zip(expected, find_rows(cohort, list(expected)), strict=True)) == expected


def test_filtered_variant_does_not_fall_back_to_another_allele_with_its_id():
    records = [("1", 100, "1:100:A:G", "A", "G"), ("1", 100, "1:100:A:G", "A", "T")]
    cohort = create_cohort(records, [50, 1])
    assert find_rows(cohort, ["1:100:A:G", "1:100:A:T"], maf_class="rare") == [[], [1]]


def test_swapped_alleles_match_only_where_ref_is_provisional(tmp_path):
    bed = write_plink(create_codes([1, 2, 50, 4]), tmp_path / "g")
    rows = ["1 a 0 100 G A", "1 b 0 200 AT A", "1 c 0 200 A AT", "1 d 0 300 C CT"]
    bed.with_suffix(".bim").write_text("\n".join(rows) + "\n")
    store = tmp_path / "g.vcz"
    run_popstrat("import", bed, "--out", store)
    names = ["1:100:G:A", "1:100:A:G", "1:200:A:AT", "1:200:AT:A", "1:300:C:CT"]
    assert find_rows(store, names) == [[0], [0], [1], [2], [3]]
    assert find_rows(store, ["1:200:AT:A"], maf_class="rare") == [[]]
    assert find_rows(store, ["1:300:C:CT", "1:300:CT:C"]) == [[], [3]]
    members = find_members(
        ps.open_cohort(store).resolve_selection(), ps.read_regions({"G": names[:2]})
    )
    assert members[0].rows.tolist() == [0]


@pytest.mark.parametrize("annotated_names", [["1-100-C-T", "1-200-G-A"], ["rs11", "rs3"]])
def test_sets_annotations_and_weights_join_across_spellings(annotated_names, cohort, tmp_path):
    (tmp_path / "sets").write_text("G 1 100 chr1:100:CAT:TAT,rs2,chr1:199:TG:TA\nH 1 100 rs3\n")
    (tmp_path / "anno").write_text("{} G lof\n{} G missense\nrs2 H lof\n".format(*annotated_names))
    pheno = pd.DataFrame({"IID": cohort["sample_id"], "y": np.sin(np.arange(SAMPLE_COUNT))})
    options = {"pheno": pheno, "trait": "y", "tests": "skat", "p_value": "asymptotic"}
    result = ps.region_tests(
        cohort,
        tmp_path / "sets",
        annotations=tmp_path / "anno",
        masks="lof,lof;missense,NULL",
        weights={"1_100_C_T": 1, "1:100:CATG:CG": 2, "1/200/G/A": 5},
        condition=["1-300-A-G"],
        **options,
    )
    assert result["mac"].tolist() == [1, 5, 2, 0, 0, 4]
    assert result.attrs["account"]["variants of sets with no annotation"] == 2
    weights = {"rs1;rs11": 1, "rs3": 5}
    expected = ps.region_tests(
        cohort, {"G": list(weights)}, weights=weights, condition=["chr1:300:A:G"], **options
    )
    assert result["p_value"][1] == pytest.approx(expected["p_value"][0])
    regions = ps.read_regions(tmp_path / "sets", annotations=tmp_path / "anno", masks="lof")
    assert ps.ld_matrix(cohort, regions, name="G")["variant_position"].values.tolist() == [100]


def test_two_spellings_with_different_weights_are_rejected(cohort):
    selection, weights = (
        ps.open_cohort(cohort).resolve_selection(),
        pd.Series({"rs3": 1, "1:200:G:A": 2}),
    )
    with pytest.raises(ps.InputError, match="Different weights are listed for 'chr1:199:TG:TA'"):
        find_members(selection, ps.Windows(1000), weights=weights)


def test_many_absent_variants_show_examples_from_both_sides(cohort):
    selection = ps.open_cohort(cohort).select(maf_class="rare").resolve_selection()
    summary_entries = find_members(selection, ps.read_regions({"G": ["rs2", "1:101:C:T"]})).account
    assert summary_entries["examples of absent listed variants"] == (
        "the list has '1:101:C:T'; the store has 'chr1:100:CAT:TAT (rs1;rs11)'"
    )
    summary_entries = find_members(selection, ps.read_regions({"G": ["rs2", "rs3"]})).account
    assert summary_entries["listed variants absent or not selected"] == 1
    assert "examples of absent listed variants" not in summary_entries
    with pytest.raises(ps.InputError, match="list has 'rs9'; the store has 'chr1:100:CAT:TAT"):
        find_members(selection, ps.read_regions({"G": ["rs9"]}))


@pytest.mark.parametrize(
    "columns",
    [
        ["variant_id", "source_id"],
        ["source_id"],
        ["chromosome", "base_pair_location", "effect_allele", "other_allele"],
    ],
)
def test_extract_reads_gwas_ssf(columns, tmp_path):
    contigs = ["chr1", "chrX", "chrY", "chrM"]
    records = [(chrom, 100, f"{chrom}{alt}", "A", alt) for chrom in contigs for alt in "CG"]
    table = pd.DataFrame(
        {
            "chromosome": [1, 23, 25],
            "base_pair_location": 100,
            "effect_allele": list("CCG"),
            "other_allele": "A",
            "variant_id": ["1_100_A_C", "NA", "25_100_A_G"],
            "source_id": ["chr1C", "chrXC", "chrMG"],
        }
    )
    table[columns].to_csv(tmp_path / "gwas.tsv", sep="\t", index=False)
    result = ps.variants(create_cohort(records), extract=tmp_path / "gwas.tsv")
    assert result["variant_id"].tolist() == table["source_id"].tolist()


def test_extract_finds_exactly_the_rows_of_gwas_output(tmp_path):
    records = [
        *(("chr1", 100, "rs1", "A", alt) for alt in ("C", "G", "<INS:ME:ALU>", "<CN2>")),
        *(("chr1", 200, f"sv{index}", "N", "<DEL>") for index in range(2)),
        *((chrom, 100, ".", "A", alt) for chrom in ("chrX", "chrM", "GL000192.1") for alt in "CG"),
    ]
    cohort = create_cohort(records)
    pheno = pd.DataFrame({"IID": cohort["sample_id"], "y": np.sin(np.arange(SAMPLE_COUNT))})
    result = ps.gwas(cohort, pheno=pheno, trait="y")
    assert len(result) == len(records)
    result[::2].to_csv(tmp_path / "gwas.tsv", sep="\t", index=False)
    extracted = ps.variants(cohort, extract=tmp_path / "gwas.tsv")
    actual = extracted[["chrom", "pos", "variant_id", "ref", "alt"]].itertuples(index=False)
    assert list(actual) == records[::2]


def test_extract_reads_a_file_of_id_lists(cohort, tmp_path):
    (tmp_path / "ids").write_text("rs1;rs11\nrs0;rs3\nrs9\n")
    assert ps.variants(cohort, extract=tmp_path / "ids")["pos"].tolist() == [100, 199]


@pytest.mark.parametrize(
    ("directory", "file_name", "expected_counts"),
    [
        ("untrimmed-alleles", "sets.txt", [4, 10]),
        ("swapped-alleles", "sets.txt", [2, 7]),
        ("dash-ids", "sets.txt", [2, 7]),
        *(
            ("other-group-files", f"{program}.txt", [2, 7])
            for program in ("epacts", "gmmat", "skat", "rvtests", "regenie_numeric")
        ),
    ],
)
def test_shared_set_files(directory, file_name, expected_counts, shared, tmp_path):
    directory = shared / "inputs" / directory
    (genotypes,) = [*directory.glob("g.vcf"), *directory.glob("g.bed")]
    run_popstrat("import", genotypes, "--out", tmp_path / "g.vcz")
    options = {"pheno": directory / "pheno.tsv", "trait": "y", "tests": "sum"}
    result = ps.region_tests(tmp_path / "g.vcz", directory / file_name, **options)
    assert result[["n_variants", "mac"]].values.tolist() == [expected_counts]


def test_id_of_a_repeated_record_names_the_first_copy():
    records = [
        ("1", 100, "first", "A", "AT"),
        ("1", 100, "other", "A", "G"),
        ("1", 100, "second", "AC", "ATC"),
    ]
    cohort, names = create_cohort(records, [2, 1, 3]), ["first", "second", "1:100:AC:ATC"]
    assert find_rows(cohort, names) == [[0], [0], [0]]
    assert match_names(ps.open_cohort(cohort).count_all_variants(), names).rows.tolist() == [
        0,
        0,
        0,
    ]
    result = ps.variants(cohort, extract=["second"])
    assert result[["variant_id", "mac"]].values.tolist() == [["first", 3]]
