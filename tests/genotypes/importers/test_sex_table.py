import numpy as np
import pandas as pd
import pytest

from popstrat_dask.exceptions import InputError
from popstrat_dask.genotypes.importers.samples import apply_sex_table

SAMPLES = pd.DataFrame({"sample_id": ["a", "b", "c", "d"]}, dtype=object)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("sex.tsv", "IID\tSEX\nb\t2\na\t1\nc\t0\n"),
        ("sex.csv", "sample,age,Gender\r\nb,3,Female\r\na,4,MALE\r\nc,5,\r\nx,6,male\r\n"),
        ("sex.csv", "id,sex\nb,2.0\na,1.0\nc,NA\n"),
        ("sex.txt", "0 b f\n0 a M\n0 c U\n"),
        ("a.fam", "0 b 0 0 2 -9\n0 a 0 0 1 -9\n0 c 0 0 other -9\n"),
        ("a.psam", "#IID\tSEX\nb\tF\na\t1\nc\tNA\n"),
    ],
)
def test_sex_is_matched_by_sample_id(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    actual = apply_sex_table(SAMPLES, tmp_path / name)["sample_sex"]
    assert actual.dtype == np.int8
    assert actual.tolist() == [1, 2, -1, -1]
    assert "sample_sex" not in SAMPLES


def test_known_sex_overrides_the_genotype_file():
    table = pd.DataFrame({"iid": ["a", "b", "c"], "sex": [2, np.nan, 1]})
    samples = SAMPLES.assign(sample_sex=np.int8([1, 1, -1, 2]))
    assert apply_sex_table(samples, table)["sample_sex"].tolist() == [2, 1, 1, 2]


def test_zero_in_a_fam_is_unknown_sex(tmp_path):
    (tmp_path / "a.fam").write_text("0 a 0 0 0 -9\n0 b 0 0 1 -9\n")
    assert apply_sex_table(SAMPLES, tmp_path / "a.fam")["sample_sex"].tolist() == [-1, 1, -1, -1]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"sex": [0, 1, None]}, "coded 0/1"),
        ({"sex": ["M", "F", "woman"]}, "got 'woman'"),
        ({"sex": [0, 0, 0]}, "no known sex"),
        ({"is_male": [1, 2, 1]}, "named sex or gender"),
    ],
)
def test_invalid_sex_table_is_rejected(columns, message):
    with pytest.raises(InputError, match=message):
        apply_sex_table(SAMPLES, pd.DataFrame({"iid": ["a", "b", "c"], **columns}))
