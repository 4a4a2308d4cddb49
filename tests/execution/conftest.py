import numpy as np
import pandas as pd
import pytest

import popstrat_dask as ps
from tests.helpers import draw_random_codes, run_popstrat, write_plink


class Study:
    """A small cohort in many partitions, its commands, and their single-threaded output."""

    def __init__(self, directory):
        self.directory = directory
        self.store = directory / "cohort.vcz"
        self.bed = write_plink(draw_random_codes(1, m=640, n=120), directory / "cohort", ("1", "2"))
        status = np.random.default_rng(0).integers(2, size=120)
        traits = pd.DataFrame({"iid": [f"s{i}" for i in range(120)], "status": status})
        traits.to_csv(directory / "traits.tsv", sep="\t", index=False)
        with ps.connect(threads=1):
            ps.import_genotypes(self.bed, self.store, chunk_size=5)
        self.model = "--pheno", directory / "traits.tsv", "--trait", "status"

    def arguments(self, command, out, store=None):
        window_options = (
            "--window-variants",
            2,
            "--window-step",
            1,
        )  # enough regions for several tasks
        options = {
            "variants": (),
            "gwas": self.model,
            "regions": (*self.model, *window_options, "--p-value", "asymptotic"),
            "simulate": ("--regions", "1:1-5000", "--replicates", 300, "--heritability", 0),
        }
        if command == "import":
            return [command, self.bed, "--chunk-size", 5, "--out", out]
        return [command, store or self.store, *options[command], "--out", out]

    def expected(self, command):
        out = self.store if command == "import" else self.directory / f"{command}.tsv"
        if not out.exists():
            run_popstrat(*self.arguments(command, out), "--threads", 1)
        return read_contents(out)


def read_contents(path):
    """Return the bytes of a file, or of each file of a store except its modification times."""
    if path.is_file():
        return path.read_bytes()
    files = [
        file
        for file in path.rglob("*")
        if file.is_file() and file.name not in (".stamp", ".chunk_stamps")
    ]
    return {file.relative_to(path): file.read_bytes() for file in files}


@pytest.fixture(scope="session")
def study(tmp_path_factory):
    return Study(tmp_path_factory.mktemp("study"))
