import numpy as np
import pandas as pd
import pytest

import popstrat_dask as ps
from popstrat_dask.io.gwas_ssf import format_chromosome_names
from tests.helpers import build_genotype_dataset


@pytest.mark.parametrize(
    ("contigs", "expected"),
    [
        ("chr1 chr22 chrX chrY chrM chrUn_1", "1 22 23 24 25 chrUn_1"),
        ("1 22 23 24 26", "1 22 23 24 25"),
        ("1 23 25 26", "1 23 23 25"),  # PLINK's 25 is pseudoautosomal
        ("1 PAR1 X PAR2 XY", "1 23 23 23 23"),
        ("chr1 chr23 chr29 chrX", "1 23 29 chrX"),
        ("2L 2R X", "2L 2R 23"),
        ("1 chr1", "1 chr1"),
    ],
)
def test_chromosomes_are_numbered(contigs, expected):
    assert format_chromosome_names(contigs.split()) == expected.split()


def test_declared_autosomes_keep_their_numbers():
    contigs = ["1", "23", "25", "26"]
    assert format_chromosome_names(contigs, np.ones(4, bool)) == contigs


# contig, REF, ALT and store ID, then the expected other_allele, effect_allele and variant_id
VARIANTS = [
    ("chr1", "A", "C", "rs1", "A", "C", "1_100_A_C"),
    ("chr1", "AT", "A", ".", "AT", "A", "1_200_AT_A"),
    ("chr2", "g", "gtt", "chr2:300:G:GTT", "G", "GTT", "2_300_G_GTT"),
    ("chr2", "N", "<DEL:ME>", "sv-1", "LONG_STRING", "LONG_STRING", "2_400_N_DELME"),
    ("chr2", "G", "G]7:9]", "bnd1", "G", "LONG_STRING", "2_500_G_G79"),
    ("chrX", "T", "TNNA", "rs2;rs3", "T", "LONG_STRING", "23_600_T_TNNA"),
    ("chrY", "C", "T", "rs4", "C", "T", "24_700_C_T"),
    ("chrM", "C", "T", "rs5", "C", "T", "25_800_C_T"),
]


def test_written_scan_satisfies_the_rules_of_the_catalog_validator(tmp_path):
    contigs, refs, alts, source_ids, *expected = zip(*VARIANTS, strict=True)
    rng = np.random.default_rng(0)
    codes = rng.binomial(2, 0.4, (len(VARIANTS), 1000)).astype(np.uint8)
    contig_indices, contig_ids = pd.factorize(np.array(contigs, object))
    cohort = build_genotype_dataset(codes, contig_ids).assign(
        variant_contig=("variants", contig_indices),
        variant_allele=(("variants", "alleles"), np.array([refs, alts], object).T),
        variant_id=("variants", np.array(source_ids, object)),
    )
    pheno = pd.DataFrame({"iid": cohort["sample_id"], "y": codes[0] + rng.normal(0, 0.05, 1000)})
    ps.write_gwas(cohort, tmp_path / "scan.tsv", pheno=pheno, trait="y")
    scan = pd.read_table(tmp_path / "scan.tsv")

    assert list(scan)[:8] == [
        *("chromosome", "base_pair_location", "effect_allele", "other_allele", "beta"),
        *("standard_error", "effect_allele_frequency", "p_value"),
    ]
    assert scan.notna().all(axis=None)
    assert scan["chromosome"].between(1, 25).all()
    assert scan["p_value"].between(0, 1, inclusive="right").all()
    assert scan["neg_log_10_p_value"][0] > 308
    assert scan["variant_id"].str.fullmatch("[A-Za-z0-9_]+").all()
    for column in ("effect_allele", "other_allele"):
        assert scan[column].str.fullmatch("LONG_STRING|[ACGT]+").all()
    columns = ("other_allele", "effect_allele", "variant_id")
    assert [tuple(scan[column]) for column in columns] == expected
    assert tuple(scan["source_id"]) == source_ids
