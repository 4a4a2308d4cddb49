"""A small study on PLINK files, in a directory of its own."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

import popstrat_dask as ps
from tests.helpers import draw_random_codes, write_plink

STUDY = """\
title: Small
settings:
  genotypes: data/a.bed
  samples: data/samples.tsv
  n_pcs: 2
steps:
  cohort:
    import_genotypes: {files: $genotypes}
  pcs:
    pca: {cohort: $cohort, n_pcs: $n_pcs, prune: no}
  hits:
    caption: The tests.
    region_tests:
      cohort: $cohort
      regions: data/genes.bed
      pheno: $samples
      trait: sbp
      pcs: $pcs
      p_value: asymptotic
"""


@pytest.fixture
def small_study(tmp_path):
    directory = tmp_path / "my [own] study"
    data = directory / "data"
    data.mkdir(parents=True)
    codes, rng = draw_random_codes(2, m=120, n=100), np.random.default_rng(2)
    write_plink(codes, data / "a")
    (data / "genes.bed").write_text("1\t0\t6000\tA\n1\t6000\t12000\tB\n")
    table = {"IID": [f"s{i}" for i in range(100)], "sbp": rng.normal(120, 9, 100).round(1)}
    pd.DataFrame(table | {"land": ["NO", "007"] * 50}).to_csv(
        data / "samples.tsv", sep="\t", index=False
    )
    file, out = directory / "study.yaml", tmp_path / "out"
    file.write_text(STUDY)

    def edit_file(old, new):
        text = file.read_text()
        assert old in text
        file.write_text(text.replace(old, new) if old else text + new)

    def run_study(**options):
        """Return the names of the steps that were made."""
        steps = ps.run_study(file, out, **options)
        return steps.loc[steps["status"] == "made", "step"].tolist()

    return SimpleNamespace(
        file=file,
        out=out,
        data=data,
        codes=codes,
        edit_file=edit_file,
        run_study=run_study,
        text=STUDY,
    )
