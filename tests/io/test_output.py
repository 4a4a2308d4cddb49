import errno
import os

import fsspec
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from popstrat_dask.exceptions import InputError
from popstrat_dask.io.output import write_table
from popstrat_dask.storage.staging import write_atomically

ONE_ROW = pd.DataFrame({"a": [1]})


def read_tsv(path):
    return pd.read_csv(path, sep="\t")


@given(st.lists(st.floats(), min_size=1))
def test_numbers_keep_every_digit(tmp_path_factory, values):
    path = tmp_path_factory.getbasetemp() / "digits.tsv"
    write_table(pd.DataFrame({"p": [*values, 5e-324, 1.2345678901234567e-300]}), path)
    actual = [float(cell.replace("NA", "nan")) for cell in path.read_text().split()[1:]]
    np.testing.assert_array_equal(actual, [*values, 5e-324, 1.2345678901234567e-300])


def test_missing_values_of_every_type_are_na(tmp_path):
    frame = pd.DataFrame(
        {
            "f": np.float32([0.1, np.nan]),
            "i": pd.array([2**40, None]),
            "s": ["é", None],
            "c": pd.Categorical(["x", None]),
            "o": [None, None],
        }
    )
    write_table(frame, tmp_path / "a.tsv")
    assert (tmp_path / "a.tsv").read_text("utf-8").splitlines() == [
        "f\ti\ts\tc\to",
        "0.1\t1099511627776\té\tx\tNA",
        "NA\tNA\tNA\tNA\tNA",
    ]


def test_special_characters_and_formulas_are_escaped(tmp_path):
    plain_texts = ["a\tb", "a\nb", 'say "a"', "-", "-12", "a=b", "HLA-A"]
    formulas = ["=1+1", "@SUM(A1)", "-2+3", "+A1", "\t=1"]
    names = plain_texts + formulas
    write_table(pd.DataFrame({"=s": names, "c": pd.Categorical(names)}), tmp_path / "a.tsv")
    expected = plain_texts + ["'" + formula for formula in formulas]
    assert read_tsv(tmp_path / "a.tsv").to_dict("list") == {"'=s": expected, "c": expected}


def test_verbatim_ids_are_not_escaped(tmp_path):
    write_table(pd.DataFrame({"id": ["-a", 'b"']}), tmp_path / "a", header=False, verbatim=True)
    assert (tmp_path / "a").read_text() == '-a\nb"\n'
    with pytest.raises(InputError, match="tab or a line break"):
        write_table(pd.DataFrame({"id": ["a\tb"]}), tmp_path / "a", verbatim=True)


def test_compressed_stream_of_frames_round_trips(tmp_path):
    frame = pd.DataFrame({"a": range(140_000), "b": list("xy" * 70_000)})
    write_table(iter([frame[:0], frame[:7], frame[7:]]), tmp_path / "a.tsv.gz")
    pd.testing.assert_frame_equal(read_tsv(tmp_path / "a.tsv.gz"), frame)


def test_table_is_written_to_url(tmp_path):
    for url in ("memory://results/a.tsv", f"file://{tmp_path}/a.tsv"):
        write_table(ONE_ROW, url)
        with fsspec.open(url) as file:
            assert file.read() == b"a\n1\n"


@pytest.mark.parametrize(
    ("failure", "error_type", "message"),
    [
        (OSError(errno.ENOSPC, "full"), InputError, r"Cannot write .*a\.tsv: No space left"),
        (KeyboardInterrupt("stop"), KeyboardInterrupt, "stop"),
    ],
)
def test_failure_leaves_only_the_previous_file(failure, error_type, message, tmp_path):
    def generate_frames():
        yield ONE_ROW
        raise failure

    (tmp_path / "a.tsv").write_text("earlier")
    with pytest.raises(error_type, match=message):
        write_table(generate_frames(), tmp_path / "a.tsv")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"a.tsv": "earlier"}


def test_unwritable_path_is_reported(tmp_path):
    with pytest.raises(InputError, match="there is no directory"):
        write_table(ONE_ROW, tmp_path / "no" / "a.tsv")
    with pytest.raises(InputError, match="it is a directory"):
        write_table(ONE_ROW, tmp_path)


def test_pipe_is_written_in_place():
    read_descriptor, write_descriptor = os.pipe()
    write_table(ONE_ROW, f"/dev/fd/{write_descriptor}")
    os.close(write_descriptor)
    with open(read_descriptor) as pipe:
        assert pipe.read() == "a\n1\n"


def test_replacement_preserves_symlink_and_mode(tmp_path):
    (tmp_path / "real").touch(0o600)
    (tmp_path / "link").symlink_to("real")
    with write_atomically(tmp_path / "link") as temporary:
        temporary.write_text("new")
    assert (tmp_path / "real").read_text() == "new"
    assert (tmp_path / "real").stat().st_mode & 0o777 == 0o600
