"""The benchmark cohorts, each created once in every format that popstrat or a peer reads."""

import subprocess
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
from dask.delayed import delayed

import popstrat_dask as ps
from popstrat_dask.execution.scheduler import stream_results
from popstrat_dask.io.pcs import write_pcs
from popstrat_dask.simulation.coalescent import simulate_chromosome

BED_MAGIC = b"\x6c\x1b\x01"


@dataclass(frozen=True)
class Shape:
    """A synthetic cohort of two populations with recent growth, or the files at `bfile`."""

    n_samples: int = 4_000
    n_chromosomes: int = 12
    length: int = 3_850_000
    n_segments: int = 1  # per chromosome, each of `length` and simulated independently
    missing: float = 0
    min_maf: float = 0
    sample_fraction: float = 1  # the fraction of the samples that is analysed
    bfile: Path | None = None


SHAPES = {
    "main": Shape(),
    "tiny": Shape(n_samples=1_200, n_chromosomes=4, length=1_000_000),
    "n500": Shape(n_samples=500),
    "n40000": Shape(n_samples=40_000, n_chromosomes=4, length=2_000_000),
    "missing": Shape(missing=0.02),
    "subset": Shape(sample_fraction=0.7),
    "array": Shape(min_maf=0.01),
    "tenfold": Shape(n_segments=10),
}


def run_plink2(*args):
    subprocess.run(["plink2", *map(str, args)], check=True, stdout=subprocess.DEVNULL)


def pack_bed_rows(codes):
    """Pack (variants, samples) ALT counts, with 3 for missing, as the rows of a .bed file."""
    m, n = codes.shape
    pairs = np.zeros((m, -(-n // 4) * 4), np.uint8)
    pairs[:, :n] = np.array([3, 2, 0, 1], np.uint8)[codes]
    return (
        pairs[:, ::4] | pairs[:, 1::4] << 2 | pairs[:, 2::4] << 4 | pairs[:, 3::4] << 6
    ).tobytes()


def _simulate_segment(shape, chromosome_number, segment_index):
    half = shape.n_samples // 2
    continents = {"AFR": {"A": half}, "EUR": {"E": shape.n_samples - half}}
    genome = simulate_chromosome(
        continents, shape.length, split=200, seed=1 + segment_index, number=chromosome_number
    )
    rng = np.random.default_rng(chromosome_number)
    bed, bim = [], []
    for variant in genome.variants(copy=False):
        codes = (variant.genotypes[::2] + variant.genotypes[1::2]).astype(np.uint8)
        if shape.min_maf and abs(codes.mean() / 2 - 0.5) > 0.5 - shape.min_maf:
            continue
        if shape.missing:
            codes[rng.integers(len(codes), size=rng.binomial(len(codes), shape.missing))] = 3
        position = segment_index * shape.length + int(variant.site.position)
        bed.append(pack_bed_rows(codes[None]))
        bim.append(f"{chromosome_number}\tv{chromosome_number}_{position}\t0\t{position}\tC\tA\n")
    return b"".join(bed), "".join(bim)


class Case:
    """One shape on disk, and a thread count. Files are created on first access."""

    def __init__(self, name, shape, work, threads):
        self.name, self.shape, self.threads = name, shape, threads
        self.directory = Path(work, name).resolve()
        self.output_directory = self.directory / "scratch"
        self.output_directory.mkdir(parents=True, exist_ok=True)

    def get_or_create(self, name, write_file):
        """Return the path of `name`. Call ``write_file(path)`` unless an earlier run did."""
        path = self.directory / name
        marker = self.directory / f".{name}.done"
        if not marker.exists():
            write_file(path)
            marker.touch()
        return path

    @cached_property
    def bfile_prefix(self):
        """The prefix of PLINK 1 files with all samples and variants."""
        return self.shape.bfile or self.get_or_create("all", self._simulate_cohort)

    @cached_property
    def store_path(self):
        return self.get_or_create(
            "all.vcz",
            lambda path: ps.import_genotypes(f"{self.bfile_prefix}.bed", path, overwrite=True),
        )

    @cached_property
    def sample_ids(self):
        """The analysed samples: FID and IID."""
        fam = pd.read_csv(f"{self.bfile_prefix}.fam", sep=r"\s+", header=None, dtype=str)[[0, 1]]
        is_kept = np.random.default_rng(0).random(len(fam)) < self.shape.sample_fraction
        return fam[is_kept].set_axis(["FID", "IID"], axis=1)

    @cached_property
    def sample_filters(self):
        """The keyword arguments that select the samples."""
        if self.shape.sample_fraction == 1:
            return {}
        write = self.sample_ids.to_csv
        return {
            "keep": self.get_or_create(
                "keep.txt", lambda p: write(p, sep=" ", index=False, header=False)
            )
        }

    @property
    def sample_flags(self):
        """The options of popstrat and PLINK that select the samples."""
        return ["--keep", self.sample_filters["keep"]] if self.sample_filters else []

    def select_variants(self, maf_class="all", n_variants=None):
        """Return the variants of `maf_class`, or a seeded random subset of `n_variants`."""
        cohort = ps.open_cohort(self.store_path).select(**self.sample_filters)
        return cohort.resolve_selection(maf_class).draw_subset(n_variants, seed=0)

    def count_bytes(self, *variants):
        """Return the size of the packed calls of ``select_variants(*variants)``."""
        return self.select_variants(*variants).packed_size.sum(dtype=float)

    def count_calls(self, *variants):
        """Return the number of calls in ``select_variants(*variants)``."""
        return len(self.sample_ids) * len(self.select_variants(*variants))

    def prepare_ids(self, maf_class="all", n_variants=None):
        """Return the path of a file with the IDs of the selected variants."""

        def write_file(path):
            ids = self.select_variants(maf_class, n_variants).read_labels()["variant_id"]
            ids.to_csv(path, index=False, header=False)

        return self.get_or_create(f"{maf_class}{n_variants or ''}.ids", write_file)

    def prepare_pfile(self, maf_class="all", n_variants=None):
        """Return the prefix of pgen files with the selected variants and all samples."""
        return self._convert_format("pgen", maf_class, n_variants)

    def prepare_bed(self, maf_class="all", n_variants=None):
        """Return the prefix of PLINK 1 files with the selected variants and samples."""
        return self._convert_format("bed", maf_class, n_variants, *self.sample_flags)

    @cached_property
    def pcs_path(self):
        """A file of ten PCs."""
        write = lambda path: write_pcs(ps.pca(self.store_path, **self.sample_filters), path)  # noqa: E731
        return self.get_or_create("pcs", write).with_suffix(".eigenvec")

    @cached_property
    def pheno_path(self):
        """A table of FID, IID, the quantitative trait `y` and the binary `status` (1 and 2)."""

        def write_file(path):
            rng = np.random.default_rng(0)
            n = len(self.sample_ids)
            shift = 0.5 * (np.arange(n) >= n // 2)
            status = 1 + (rng.normal(shift) > 0.7)
            table = self.sample_ids.assign(y=rng.normal(shift).round(5), status=status)
            table.to_csv(path, sep="\t", index=False)

        return self.get_or_create("pheno.tsv", write_file)

    def _convert_format(self, kind, maf_class, n_variants, *flags):
        return self.get_or_create(
            f"{maf_class}{n_variants or ''}_{kind}",
            lambda path: run_plink2(
                *(
                    "--bfile",
                    self.bfile_prefix,
                    "--extract",
                    self.prepare_ids(maf_class, n_variants),
                    *flags,
                ),
                *(f"--make-{kind}", "--out", path),
            ),
        )

    def _simulate_cohort(self, prefix):
        shape = self.shape
        segments = product(range(1, shape.n_chromosomes + 1), range(shape.n_segments))
        tasks = [delayed(_simulate_segment)(shape, *segment) for segment in segments]
        with open(f"{prefix}.bed", "wb") as bed, open(f"{prefix}.bim", "w") as bim:
            bed.write(BED_MAGIC)
            for rows, lines in stream_results(tasks, "Simulating"):
                bed.write(rows)
                bim.write(lines)
        lines = (f"0\ts{i}\t0\t0\t0\t-9\n" for i in range(shape.n_samples))
        Path(f"{prefix}.fam").write_text("".join(lines))
