"""Import from VCF and from PLINK files, on a tenth of the cohort."""

import shutil
import subprocess
import time
from functools import partial
from pathlib import Path

import numpy as np
import zarr

import popstrat_dask as ps
from benchmarks.cohorts import run_plink2
from benchmarks.harness import Trial, register_row


def prepare_first_tenth(case):
    """Return the prefix of the first tenth of the variants, as PLINK files and an indexed VCF."""

    def write_files(prefix):
        ids = [
            line.split()[1] for line in Path(f"{case.bfile_prefix}.bim").read_text().splitlines()
        ]
        Path(f"{prefix}.ids").write_text("\n".join(ids[: len(ids) // 10]))
        run_plink2(
            *("--bfile", case.bfile_prefix, "--extract", f"{prefix}.ids", "--make-bed"),
            *("--export", "vcf", "bgz", "id-paste=iid", "--out", prefix),
        )
        subprocess.run(["tabix", "-f", f"{prefix}.vcf.gz"], check=True)

    return case.get_or_create("tenth", write_files)


@register_row("Import from VCF, with packing", target=1.5)
def benchmark_import_vcf(case):
    from bio2zarr import vcf

    path = f"{prepare_first_tenth(case)}.vcf.gz"
    return _build_trial(case, path, "vcf2zarr", partial(vcf.convert, [path]))


@register_row("Import from PLINK, with packing", target=1.5)
def benchmark_import_plink(case):
    from bio2zarr import plink

    prefix = prepare_first_tenth(case)
    return _build_trial(case, prefix, "plink2zarr", partial(plink.convert, prefix))


def _build_trial(case, path, name, convert):
    if case.sample_filters:
        return None
    output_store, peer_store = (
        case.output_directory / "ours.vcz",
        case.output_directory / "peer.vcz",
    )

    def time_peer():
        """Time bio2zarr's call in this process, like popstrat's."""
        shutil.rmtree(peer_store, ignore_errors=True)
        start = time.perf_counter()
        convert(peer_store, worker_processes=case.threads if case.threads > 1 else 0)
        return time.perf_counter() - start

    def check_agreement(result):
        actual_group, expected_group = (
            zarr.open_group(str(store), mode="r") for store in (output_store, peer_store)
        )
        for array in ("sample_id", "variant_position", "variant_id", "variant_allele"):
            assert actual_group[array][:].tolist() == expected_group[array][:].tolist(), array
        step = actual_group["call_genotype"].chunks[0]
        for first in range(0, actual_group["call_genotype"].shape[0], step):
            rows = slice(first, first + step)
            assert np.array_equal(
                actual_group["call_genotype"][rows], expected_group["call_genotype"][rows]
            )
        return "same calls"

    return Trial(
        lambda: ps.import_genotypes(path, output_store, overwrite=True),
        ["import", path, "--overwrite", "--out", output_store],
        # The harness looks for the first word on PATH, and bio2zarr is in this Python.
        {f"python3 -m bio2zarr {name}": time_peer},
        check_agreement,
    )
