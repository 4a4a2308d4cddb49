"""Analyses under a real address-space limit. The `run_*` functions execute in a subprocess."""

import re
import resource
import sys
from contextlib import suppress
from pathlib import Path

import dask.array as da
import numpy as np
import pandas as pd
import psutil
import pytest

import popstrat_dask as ps
from popstrat_dask.execution.memory import USABLE_FRACTION, InsufficientMemoryError
from popstrat_dask.io.kinship import Kinship
from popstrat_dask.models.mixed.relatedness import Relatedness
from tests.helpers import build_genotype_dataset, run_external_program, write_plink

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_AS")

MIB = 2**20


def run_in_subprocess(function, *args):
    code = f"from tests.structure.test_memory import *; {function.__name__}(*{args!r})"
    return run_external_program(sys.executable, "-c", code, cwd=Path(__file__).parents[2])


def set_address_space_limit(limit_bytes):
    resource.setrlimit(resource.RLIMIT_AS, (int(limit_bytes), resource.RLIM_INFINITY))


def set_available_memory(available_bytes):
    used_bytes = psutil.Process().memory_info().vms
    set_address_space_limit((used_bytes + available_bytes) / USABLE_FRACTION)


def open_unreadable_cohort(sample_count):
    def fail_on_read(block):
        raise AssertionError("genotypes were read")

    source = build_genotype_dataset(np.zeros((2, sample_count), np.uint8))
    calls = source["call_genotype"]
    calls.data = da.from_array(calls.data).map_blocks(fail_on_read, meta=calls.data)
    return ps.open_cohort(source)


def make_traits(sample_count):
    rng = np.random.default_rng(0)
    columns = {"height": rng.normal(size=sample_count), "case": rng.integers(2, size=sample_count)}
    return pd.DataFrame({"iid": [f"s{i}" for i in range(sample_count)], **columns})


def run_oversized_analyses(output_directory):
    cohort, biobank = open_unreadable_cohort(20_000), open_unreadable_cohort(500_000)
    grm = Kinship(cohort.samples, "grm", sparse=False, read=None)
    model = {"pheno": make_traits(20_000), "trait": "height", "kinship": grm}
    pcs = pd.DataFrame({"iid": biobank.samples["iid"], "PC1": np.arange(500_000.0)})
    relatedness = Relatedness(np.broadcast_to(1.0, (50_000, 50_000)))
    analyses = {
        "kinship": (1000, lambda: ps.kinship(cohort, matrix="ibs")),
        "write_kinship": (150, lambda: ps.write_kinship(cohort, f"{output_directory}/k")),
        "related_pairs": (150, lambda: ps.related_pairs(cohort)),
        "sparse_kinship": (150, lambda: ps.sparse_kinship(cohort)),
        "pca_ibs": (3000, lambda: ps.pca(biobank, matrix="ibs")),
        "pca_grm": (3000, lambda: ps.pca(biobank, n_pcs=500)),
        "clusters": (1000, lambda: ps.cluster_samples(pcs, max_clusters=100)),
        "gwas": (3000, lambda: ps.gwas(cohort, **model)),
        "loco": (3000, lambda: ps.gwas(cohort, **model, loco=True)),
        "mixed_subset": (3000, lambda: relatedness.require_fit_memory(np.arange(10_000))),
        "mixed_concurrent": (3000, lambda: relatedness.require_fit_memory(np.arange(5_000), 8)),
    }
    with ps.connect(threads=2):
        for name, (available_mib, analysis) in analyses.items():
            set_available_memory(available_mib * MIB)
            with pytest.raises(InsufficientMemoryError) as caught:
                analysis()
            print(f"{name}: {caught.value}")
        relatedness.require_fit_memory(np.arange(5_000))


def test_oversized_analyses_raise_before_reading_genotypes(tmp_path):
    output = run_in_subprocess(run_oversized_analyses, str(tmp_path))
    assert len(re.findall(r"needs [\d,.]+ [MG]iB of memory.*ulimit -v", output)) == 11
    assert "kinship: The ibs matrix of 20,000 samples needs 1.8 GiB" in output
    assert not list(tmp_path.iterdir())


def prepare_analysis(name, cohort, output_prefix):
    model = {"pheno": make_traits(cohort.n_samples), "trait": "height"}
    if name in ("gwas", "loco"):
        model["kinship"] = ps.kinship(cohort)
    return {
        "kinship": lambda: ps.kinship(cohort, matrix="cov"),
        "write_kinship": lambda: ps.write_kinship(cohort, output_prefix, matrix="cov"),
        "pca_ibs": lambda: ps.pca(cohort, matrix="ibs", n_pcs=2),
        "pca_uncentred": lambda: ps.pca(cohort, matrix="ibs", n_pcs=2, centre=False),
        "pca_grm": lambda: ps.pca(cohort, n_pcs=50, prune=False),
        "gwas": lambda: ps.gwas(cohort, **model),
        "loco": lambda: ps.gwas(cohort, **model, loco=True),
    }[name]


def read_peak_resident_mib():
    return int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1]) // 1024


def run_at_minimum_limit(name, store):
    """Raise the limit until every check passes, and print the available and the peak MiB."""
    cohort = ps.open_cohort(store)
    with ps.connect(threads=2):
        prepare_analysis(name, cohort.take_samples(np.arange(1_100)), store)()  # loads the kernels
        analysis = prepare_analysis(name, cohort, store)
        for available_mib in range(32, 4096, 32):
            set_available_memory(available_mib * MIB)
            Path("/proc/self/clear_refs").write_text("5")  # resets the peak
            baseline_mib = read_peak_resident_mib()
            with suppress(InsufficientMemoryError):
                analysis()
                print(available_mib, read_peak_resident_mib() - baseline_mib)
                return


@pytest.mark.parametrize(
    ("name", "sample_count"),
    [
        ("kinship", 4_000),
        ("kinship", 8_000),
        ("write_kinship", 8_000),
        ("pca_ibs", 8_000),
        ("pca_uncentred", 2_000),
        ("pca_grm", 40_000),
        ("gwas", 2_000),
        ("loco", 2_000),
    ],
)
def test_estimate_covers_peak_memory(tmp_path, monkeypatch, name, sample_count):
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", str(MIB))  # freed arrays leave the baseline
    rng = np.random.default_rng(0)
    frequencies = np.where(np.arange(sample_count) % 2, 0.3, rng.uniform(0.2, 0.45, (100, 1)))
    codes = rng.binomial(2, frequencies).astype(np.uint8)
    codes[rng.random(codes.shape) < 0.01] = 3
    store = tmp_path / "cohort.vcz"
    ps.import_genotypes(write_plink(codes, tmp_path / "cohort", ("1", "2")), store)
    output = run_in_subprocess(run_at_minimum_limit, name, str(store))
    available_mib, peak_mib = map(int, output.split())
    assert peak_mib <= available_mib
