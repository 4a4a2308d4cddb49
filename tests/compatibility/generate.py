"""Write an archive with one small example of every stored format, from synthetic data.

Run this with the interpreter of the release whose formats are to be archived:

    python -P tests/compatibility/generate.py tests/compatibility/release-0.1.0.tar.xz

Never regenerate an archive with later code. For a new release, add a new archive.
"""

import argparse
import contextlib
import json
import tarfile
import tempfile
from functools import partialmethod
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import xarray as xr
import zarr
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

import popstrat_dask as ps

SAMPLE_COUNT = 110
SAMPLE_IDS = [f"s{index:03}" for index in range(SAMPLE_COUNT)]
POPULATION = np.arange(SAMPLE_COUNT) % 2
IS_MALE = np.arange(SAMPLE_COUNT) % 3 == 0
MISSING_CODE = 3
MODEL = {"pheno": "sources/samples.tsv", "covariates": "age"}
FIGURE_DPI = 12
CALIBRATION_OPTIONS = {"trait": "height", "replicates": 100, "alpha": 0.1}

STUDY = """\
title: Compatibility
settings:
  genotypes: cohort.bed
steps:
  cohort:
    import_genotypes: {files: $genotypes}
  pcs:
    pca: {cohort: $cohort, n_pcs: 2}
  hits:
    caption: Gene tests.
    region_tests:
      cohort: $cohort
      regions: genes.bed
      pheno: samples.tsv
      trait: height
      pcs: $pcs
      p_value: asymptotic
"""


def simulate_haplotypes(rng, variant_count, min_frequency=0.01):
    """Return (variants, samples, 2) alleles of two populations, with two parent-child pairs."""
    ancestral = np.exp(rng.uniform(np.log(min_frequency), np.log(0.45), (variant_count, 1)))
    frequency = (ancestral * rng.lognormal(0, 0.5, (variant_count, 2))).clip(0, 0.9)
    uniform = rng.random((variant_count, SAMPLE_COUNT, 2))
    alleles = (uniform < frequency[:, POPULATION, None]).astype(np.int8)
    alleles[:, 2:4, 0] = alleles[:, 0:2, 0]
    return alleles


def write_plink(rng):
    """Write sources/cohort.bed: three autosomes, X, Y and XY, with families and sex."""
    contigs = np.repeat(["1", "2", "3", "X", "Y", "XY"], [300, 300, 300, 12, 6, 6])
    alleles = simulate_haplotypes(rng, len(contigs))
    is_haploid = np.isin(contigs, ["X", "Y"])[:, None] & IS_MALE
    codes = np.where(is_haploid, 2 * alleles[..., 0], alleles.sum(axis=2))
    codes[(contigs == "Y")[:, None] & ~IS_MALE] = MISSING_CODE
    codes[rng.random(codes.shape) < 0.003] = MISSING_CODE
    bit_pairs = np.zeros((len(codes), -(-SAMPLE_COUNT // 4) * 4), np.uint8)
    bit_pairs[:, :SAMPLE_COUNT] = np.array([3, 2, 0, 1], np.uint8)[codes]
    shifted = bit_pairs.reshape(len(codes), -1, 4) << np.arange(0, 8, 2, dtype=np.uint8)
    Path("sources/cohort.bed").write_bytes(b"\x6c\x1b\x01" + shifted.sum(2, np.uint8).tobytes())
    Path("sources/cohort.bim").write_text(
        "".join(f"{name} v{j} 0 {10_000 * (j + 1)} C A\n" for j, name in enumerate(contigs))
    )
    families = [f"f{index}" for index in range(SAMPLE_COUNT)]
    families[2:4] = families[0:2]
    parents = {2: "s000 0", 3: "0 s001"}
    sexes = np.where(IS_MALE, 1, 2)
    sexes[-1] = 0
    Path("sources/cohort.fam").write_text(
        "".join(
            f"{families[i]} {iid} {parents.get(i, '0 0')} {sexes[i]} -9\n"
            for i, iid in enumerate(SAMPLE_IDS)
        )
    )


def write_vcf(rng):
    """Write sources/cohort.vcf: plain sites on chr1, and the special cases on chr2, X and Y."""

    def format_record(contig, position, variant_id, ref="A", alt="C", filters="PASS"):
        alleles = simulate_haplotypes(rng, 1, 0.01 if contig == "chr1" else 0.1)[0]
        alleles = alleles * rng.integers(1, alt.count(",") + 2, alleles.shape)
        calls = []
        for (first, second), is_male in zip(alleles, IS_MALE, strict=True):
            if contig == "chrY" and not is_male:
                calls.append(".")
            elif contig in ("chrX", "chrY") and is_male:
                calls.append(f"{first}")
            elif rng.random() < 0.01:
                calls.append(rng.choice(["./.", f"./{second}"]))
            else:
                calls.append(f"{first}{'|' if contig == 'chr2' else '/'}{second}")
        fields = [contig, str(position), variant_id, ref, alt, "50", filters, ".", "GT", *calls]
        return "\t".join(fields)

    records = [format_record("chr1", 1_000 * (j + 1), f"rs{j}") for j in range(70)]
    repeated_record = format_record("chr2", 500, "repeated")
    records += [
        format_record("chr2", 100, "triallelic", alt="C,G"),
        format_record("chr2", 200, "deletion", ref="ATT", alt="A"),
        format_record("chr2", 201, "spanned", ref="T", alt="C,*"),
        format_record("chr2", 202, "only_spanned", ref="T", alt="*"),
        format_record("chr2", 300, "padded", ref="AT", alt="A,ATT,CT"),
        format_record("chr2", 400, "first_id;second_id"),
        repeated_record,
        repeated_record,
        format_record("chr2", 600, "typed", filters="PASS;GENOTYPED"),
        format_record("chr2", 700, "failed", filters="LowQual"),
        format_record("chr2", 800, ".", filters="."),
    ]
    records += [format_record("chrX", 5_000_000 + 100 * j, f"x{j}") for j in range(6)]
    records += [format_record("chrY", 5_000_000 + 100 * j, f"y{j}") for j in range(3)]
    columns = ["#CHROM", "POS", "ID", "REF", "ALT", "QUAL", "FILTER", "INFO", "FORMAT"]
    header = [
        "##fileformat=VCFv4.2",
        *(f"##contig=<ID={name}>" for name in ("chr1", "chr2", "chrX", "chrY")),
        '##FILTER=<ID=GENOTYPED,Description="Typed on the array">',
        '##FILTER=<ID=LowQual,Description="Low quality">',
        '##FORMAT=<ID=GT,Number=1,Type=String,Description="Genotype">',
        "\t".join([*columns, *SAMPLE_IDS]),
    ]
    Path("sources/cohort.vcf").write_text("\n".join([*header, *records]) + "\n")


def write_sources():
    rng = np.random.default_rng(0)
    Path("sources").mkdir()
    write_plink(rng)
    write_vcf(rng)
    samples = {
        "IID": SAMPLE_IDS,
        "population": np.array(["north", "south"])[POPULATION],
        "age": rng.integers(20, 80, SAMPLE_COUNT),
        "height": (170 + 6 * POPULATION + rng.normal(0, 6, SAMPLE_COUNT)).round(1),
        "status": (rng.random(SAMPLE_COUNT) < 0.3 + 0.3 * POPULATION).astype(int),
    }
    pd.DataFrame(samples).to_csv("sources/samples.tsv", sep="\t", index=False)
    Path("sources/genes.bed").write_text(
        "".join(f"1\t{600_000 * j}\t{600_000 * j + 300_000}\tgene{j}\n" for j in range(4))
    )
    Path("sources/study.yaml").write_text(STUDY)


def serialize_array(array):
    """Return the type and values of an array as JSON types. Every text type is "str"."""
    array = np.asarray(array)
    dtype = "str" if array.dtype.kind in "OTU" else str(array.dtype)
    return {"dtype": dtype, "values": array.tolist()}


def serialize_result(result):
    """Return the values and `attrs` of a DataFrame or Dataset as JSON types."""
    if isinstance(result, xr.Dataset):
        variables = {
            name: serialize_array(variable) | {"dims": list(variable.dims)}
            for name, variable in result.variables.items()
        }
    else:
        variables = {name: serialize_array(column) for name, column in result.items()}
    attrs = json.loads(json.dumps(result.attrs, default=lambda array: array.tolist()))
    return {"variables": variables, "attrs": attrs}


def write_stores():
    """Import both sources, and return each store's arrays and some results computed from it."""
    expected = {}
    for name, chunk_size in (("vcf", 2), ("bed", 25)):
        store = f"{name}.vcz"
        cohort = ps.import_genotypes(f"sources/cohort.{name}", store, chunk_size=chunk_size)
        arrays = zarr.open_group(store, mode="r").arrays()
        scan = ps.gwas(cohort, **MODEL, trait="height", chrom="1")
        expected[store] = {
            "arrays": {key: serialize_array(array[:]) for key, array in arrays},
            "account": cohort.account,
            "scan": serialize_result(scan[["base_pair_location", "beta", "standard_error"]]),
        }
    return expected


def write_results():
    """Write saved results, PCs and kinship matrices, and return their values by file name."""
    cohort = ps.open_cohort("bed.vcz")
    genes = "sources/genes.bed"
    pcs = ps.pca(cohort, n_pcs=2)
    dense = ps.kinship(cohort, out="dense")
    sparse = ps.sparse_kinship(cohort, threshold=0.15)
    simulation = {"pheno": MODEL["pheno"], "group": "population", "replicates": 20, "bootstrap": 20}
    results = {
        "variants.parquet": ps.variants("vcf.vcz", unfiltered=True),
        "gwas.parquet": ps.gwas("vcf.vcz", **MODEL, trait="status"),
        "regions.parquet": ps.region_tests(cohort, genes, **MODEL, trait="status", bootstrap=200),
        "relatives.parquet": ps.related_pairs(cohort, threshold=0.15),
        "simulation.parquet": ps.simulate(
            cohort, "1:1-300000", case_fraction={"north": 0.3, "south": 0.6}, **simulation
        ),
        "pca.npz": pcs,
        "projection.npz": ps.project(cohort, pcs),
        "kinship.npz": ps.kinship(cohort, matrix="king", keep=SAMPLE_IDS[:12]),
        "sparse_kinship.npz": sparse,
        "prune.npz": ps.prune(cohort, chrom="1"),
    }
    Path("results").mkdir()
    for name, result in results.items():
        ps.save(result, f"results/{name}")
    ps.write_pca(pcs, "pcs")
    ps.write_kinship(cohort, "kinship.zarr")
    ps.write_gcta(sparse, "sparse")

    expected = {f"results/{name}": serialize_result(result) for name, result in results.items()}
    for name in ("kinship.zarr", "dense", "sparse"):
        scan = ps.region_tests(
            cohort, genes, **MODEL, trait="height", kinship=name, p_value="asymptotic"
        )
        expected[name] = {"p_value": scan["p_value"].tolist()}
    expected["grm"] = serialize_result(dense)
    return expected


def write_output_directories():
    """Run a study and a calibration, and return the values of the study's saved steps."""
    steps = ps.run_study("sources/study.yaml", "study")
    # study.json lists inputs by absolute path, for display only. No digest covers the file.
    record = Path("study/study.json")
    record.write_text(record.read_text().replace(str(Path.cwd()), "/archive"))
    ps.calibrate("bed.vcz", **MODEL, **CALIBRATION_OPTIONS, out="calibration")
    paths = [path.relative_to(Path.cwd()) for path in steps["file"].dropna()]
    return {str(path): serialize_result(ps.load(path)) for path in paths}


def save_thumbnail(figure, target, *, save_figure, **options):
    """Save an empty figure in place of `figure`, since images would be most of the archive."""
    thumbnail = Figure()
    FigureCanvasAgg(thumbnail)
    save_figure(thumbnail, target, **options | {"dpi": FIGURE_DPI})


def reset_owner(member):
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=int(member.mtime), deep=False)


def write_archive(archive_path):
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        write_sources()
        expected = write_stores() | write_results()
        save_figure = partialmethod(save_thumbnail, save_figure=Figure.savefig)
        with mock.patch.object(Figure, "savefig", save_figure):
            expected |= write_output_directories()
        Path("expected.json").write_text(json.dumps(expected))
        for path in filter(Path.is_file, Path().rglob("*")):
            if Path(directory).name.encode() in path.read_bytes():
                raise RuntimeError(f"{path} contains the absolute path {directory}")
        with tarfile.open(archive_path, "w:xz") as archive:
            for path in sorted(Path().iterdir()):
                archive.add(path, filter=reset_owner)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("archive_path", type=Path)
    write_archive(parser.parse_args().archive_path.resolve())
