"""Small cohorts for the tests. Codes are (variants, samples) ALT counts, with 3 for missing."""

import subprocess

import numpy as np
import xarray as xr
from click.testing import CliRunner

from popstrat_dask.cli import load_commands
from popstrat_dask.kernels.blocks import from_planes, pack_bits
from popstrat_dask.results.run_summary import Account


def draw_random_codes(seed, m=200, n=150, missing=0.0, groups=2, linkage=0.3):
    """Draw rare and common variants with structure, some LD and some major ALT alleles."""
    rng = np.random.default_rng(seed)
    base_frequency = np.exp(rng.uniform(np.log(0.003), np.log(0.5), (m, 1)))
    frequency = (base_frequency * rng.lognormal(0, 0.5, (m, groups))).clip(0, 0.9)[
        :, np.arange(n) % groups
    ]
    uniform = rng.random((m, n, 2))
    for j in np.flatnonzero(rng.random(m) < linkage):
        uniform[j] = np.where(rng.random((n, 2)) < 0.8, uniform[j - 1], uniform[j])
    codes = (uniform < frequency[..., None]).sum(axis=2)
    codes = np.where(rng.random((m, 1)) < 0.2, 2 - codes, codes)
    return np.where(rng.random((m, n)) < missing, 3, codes).astype(np.uint8)


def as_float(codes):
    return np.where(codes == 3, np.nan, codes.astype(float))


def build_genotype_dataset(codes, contigs=("1",), chunk=None):
    """Build an sgkit-style dataset: samples s0.., variants v0.. at positions 100, 200, ..."""
    m, n = codes.shape
    genotype = np.array([[0, 0], [0, 1], [1, 1], [-1, -1]], np.int8)[codes]
    result = xr.Dataset(
        {
            "call_genotype": (("variants", "samples", "ploidy"), genotype),
            "variant_contig": ("variants", np.arange(m) * len(contigs) // m),
            "variant_position": ("variants", 100 * np.arange(1, m + 1)),
            "variant_allele": (("variants", "alleles"), np.array([["A", "C"]] * m, object)),
            "variant_id": ("variants", np.array([f"v{j}" for j in range(m)], object)),
            "contig_id": ("contigs", np.array(contigs, object)),
            "sample_id": ("samples", np.array([f"s{i}" for i in range(n)], object)),
        }
    )
    return result.chunk({"variants": chunk}) if chunk else result


def write_plink(codes, prefix, contigs=("1",)):
    """Write the cohort of `dataset` as PLINK files, and return the .bed's path."""
    m, n = codes.shape
    pairs = np.zeros((m, -(-n // 4) * 4), np.uint8)
    pairs[:, :n] = np.array([3, 2, 0, 1], np.uint8)[codes]
    packed = (pairs.reshape(m, -1, 4) << np.arange(0, 8, 2, dtype=np.uint8)).sum(2, np.uint8)
    prefix.with_suffix(".bed").write_bytes(b"\x6c\x1b\x01" + packed.tobytes())
    prefix.with_suffix(".bim").write_text(
        "".join(f"{contigs[j * len(contigs) // m]} v{j} 0 {100 * (j + 1)} C A\n" for j in range(m))
    )
    prefix.with_suffix(".fam").write_text("".join(f"0 s{i} 0 0 0 -9\n" for i in range(n)))
    return prefix.with_suffix(".bed")


def render_account(entries):
    """Return summary entries by the labels that users see."""
    return Account.from_entries(entries)


def run_popstrat(*args, status=0):
    """Run the command line in this process, check its exit status and return its result."""
    result = CliRunner().invoke(load_commands(), [str(a) for a in args], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def run_external_program(*args, cwd=None):
    """Run another program and return its standard output."""
    process = subprocess.run([str(a) for a in args], cwd=cwd, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


def from_codes(codes):
    """Build a block from an (m, n) array of codes."""
    planes = np.stack([pack_bits(codes & 1 > 0), pack_bits(codes & 2 > 0)], axis=1)
    return from_planes(planes, codes.shape[1])
