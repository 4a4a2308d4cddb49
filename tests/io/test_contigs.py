import pytest

from popstrat_dask.io.contigs import argsort_contigs, mark_autosomes, match_contigs

CATTLE = [str(number) for number in range(1, 30)]


@pytest.mark.parametrize(
    ("requested", "available", "expected"),
    [
        (["chr1", "Chr02", 2, "2.0", "3"], ["1", "2"], [0, 1, 1, 1, -1]),
        (["1", "MT", "x"], ["chrX", "chr1", "chrM"], [1, 2, 0]),
        (["X", "chrY", "chrM"], ["1", "23", "24", "26"], [1, 2, 3]),
        (["23", "chr23"], ["1", "X"], [1, 1]),
        (["NC_000001.11", "NC_000023.11"], ["X", "chr1"], [1, 0]),
        (["chr1", "1"], ["1", "chr1"], [1, 0]),
        (["X", "23"], CATTLE, [-1, 22]),
        (["23", "29"], ["1", "X"], [-1, -1]),
        (["23", "X"], ["1", "X"], [-1, 1]),
        (["GL000192.1", "GL000192.2"], ["GL000192.1"], [0, -1]),
        ([], ["1"], []),
    ],
)
def test_match_contigs_ignores_naming_convention(requested, available, expected):
    assert match_contigs(requested, available).tolist() == expected


@pytest.mark.parametrize(
    ("autosome_names", "other_names"),
    [
        (["chr1", "chr22"], ["chrX", "chrY", "chrM", "chrUn_KI270302v1", "chr1_KI270706v1_random"]),
        (["1", "22"], ["0", "23", "24", "25", "26"]),
        (CATTLE, []),
        (CATTLE[:26], ["X"]),
        (CATTLE[:26], ["MT"]),
        (CATTLE[:22], ["23", "MT"]),
        (["1", "24"], ["Z", "W"]),
        (["2L", "2R", "4"], ["X"]),
        (["I", "II", "V"], ["X"]),
        (["scaffold_1", "scaffold_2"], []),
        ([], ["X"]),
    ],
)
def test_autosomes_of_many_species(autosome_names, other_names):
    assert mark_autosomes(autosome_names + other_names).tolist() == [True] * len(autosome_names) + [
        False
    ] * len(other_names)


def test_contig_order_is_natural_sort_order():
    ordered = ["chr1", "2", "2L", "chr10", "X", "chrY", "chrM", "scaffold_2", "scaffold_10"]
    shuffled = ordered[1::2] + ordered[::-2]
    assert [shuffled[i] for i in argsort_contigs(shuffled)] == ordered
