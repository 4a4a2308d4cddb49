import gzip

import numpy as np
import pandas as pd
import pytest

from popstrat_dask.io.output import write_table
from popstrat_dask.io.partitions import concatenate_partitions, encode_partition


@pytest.mark.parametrize("suffix", [".tsv", ".gz"])
def test_concatenated_partitions_equal_write_table(tmp_path, suffix):
    frames = [
        pd.DataFrame({"p": np.arange(row_count) / 7, "id": '=a"\t', "beta": np.nan})
        for row_count in (0, 3, 0, 1, 5)
    ]
    write_table(frames, tmp_path / "expected.tsv")
    path = tmp_path / f"actual{suffix}"
    concatenate_partitions((encode_partition(frame, suffix) for frame in frames), path)
    content = gzip.decompress(path.read_bytes()) if suffix == ".gz" else path.read_bytes()
    assert content == (tmp_path / "expected.tsv").read_bytes()
