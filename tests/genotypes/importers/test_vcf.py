import gzip
import re
import shutil
import subprocess
import sys
from collections import Counter
from unittest.mock import NonCallableMock

import numpy as np
import pytest
import zarr
from click.testing import CliRunner

import popstrat_dask as ps
from popstrat_dask.exceptions import InputError
from popstrat_dask.genotypes.importers import vcf_index
from popstrat_dask.genotypes.importers.bgzf import SIGNATURE
from tests.genotypes.importers.support import (
    GT_LINE,
    assert_arrays_equal,
    assert_import_fails,
    assert_indexed_import_fails,
    build_vcf_records,
    format_vcf,
    import_arrays,
    read_arrays,
    write_vcf,
)
from tests.helpers import draw_random_codes, run_external_program, run_popstrat

QUALITY_HEADER = (
    GT_LINE,
    '##FORMAT=<ID=GQ,Number=1,Type=Float,Description="">',
    '##FORMAT=<ID=DP,Number=1,Type=Integer,Description="">',
    '##FORMAT=<ID=AD,Number=R,Type=Integer,Description="">',
    '##INFO=<ID=AF,Number=A,Type=Float,Description="">',
    '##INFO=<ID=DB,Number=0,Type=Flag,Description="">',
    '##INFO=<ID=GENE,Number=1,Type=String,Description="">',
)


def count_alleles_with_bcftools(bcftools, path):
    """Count each ALT allele in the calls that bcftools prints and that pass FT; None if none."""
    header = subprocess.run([bcftools, "view", "-h", path], capture_output=True).stdout
    call_format = "%GT:%FT" if b"##FORMAT=<ID=FT," in header else "%GT"
    query = [bcftools, "query", "-f", rf"%CHROM\t%POS\t%ALT[\t{call_format}]\n", path]
    process = subprocess.run(query, capture_output=True, text=True)
    rows = [line.split("\t", 3) for line in process.stdout.splitlines()]
    if process.returncode or not rows or len(rows[0]) < 4:
        return None
    counts = Counter()
    for chrom, position, alts, calls in rows:
        passed_calls = re.sub(r"[\d./|]+:(?!(PASS|\.)(\t|$))[^\t]*", "", calls)
        alleles = Counter(re.findall(r"[1-9]\d*", passed_calls))
        for k, alt in enumerate(alts.split(","), 1):
            counts[chrom, int(position), alt, alleles[str(k)] * (alt != ".")] += 1
    return counts


def count_stored_alleles(store):
    actual, counts = read_arrays(store), []
    for j, alleles in enumerate(actual["variant_allele"].tolist()):
        locus = str(actual["contig_id"][actual["variant_contig"][j]]), actual["variant_position"][j]
        for k, alt in enumerate([a for a in alleles[1:] if a] or ["."], 1):
            counts.append((*locus, alt, np.count_nonzero(actual["call_genotype"][j] == k)))
    return counts


def test_every_shape_has_the_counts_of_bcftools_or_is_rejected(shared, program, tmp_path):
    paths = [p for p in (shared / "data/shapes").rglob("*") if p.suffix in (".vcf", ".gz", ".bcf")]
    outcomes = Counter()
    for number, path in enumerate(sorted(paths)):
        expected, store = (
            count_alleles_with_bcftools(program("bcftools"), path),
            tmp_path / f"{number}.vcz",
        )
        outcomes[expected is None] += 1
        if expected is None:
            assert_import_fails(path, tmp_path, "no hard calls|no samples")
            continue
        packed = ps.import_genotypes(path, store).count_all_variants()
        counts = count_stored_alleles(store)
        assert Counter(counts) == expected, path
        assert packed.alt.tolist() == [row[-1] for row in counts], path
    assert outcomes[False] > 50
    assert outcomes[True] > 20


def test_store_equals_that_of_bio2zarr(shared, tmp_path):
    from bio2zarr import vcf

    # Multi-allelic, filtered, partly missing and partly phased. bio2zarr is slow on INFO fields.
    path = tmp_path / "exome.vcf"
    with gzip.open(shared / "data/shapes/hapmap_exome_chr22.vcf.gz", "rt") as file:
        lines = [line.rstrip("\n").split("\t") for line in file]
    kept = [line for line in lines if not line[0].startswith(("##INFO", "##FORMAT"))]
    for line in kept:
        if line[0][0] != "#":
            line[7:] = [".", *(field.split(":")[0] for field in line[8:])]
    kept.insert(1, [GT_LINE])
    path.write_text("".join("\t".join(line) + "\n" for line in kept))
    vcf.convert([path], tmp_path / "expected.vcz", variants_chunk_size=100)
    actual = import_arrays(path, tmp_path / "actual.vcz", chunk_size=100)
    expected = read_arrays(tmp_path / "expected.vcz")
    for store in (actual, expected):
        store["variant_contig"] = store["contig_id"][store["variant_contig"]]
        store["variant_filter"] = np.array(
            [";".join(sorted(store["filter_id"][row])) for row in store["variant_filter"]]
        )
        store["region_index"] = np.delete(store["region_index"], 1, axis=1)
    # bio2zarr lists the header's contigs and filters, and our store those that occur.
    header_arrays = ["contig_id", "contig_length", "filter_id", "filter_description"]
    assert_arrays_equal(actual, expected, exclude=[*header_arrays, "variant_PR"])
    actual_group = zarr.open_group(tmp_path / "actual.vcz", mode="r")
    expected_group = zarr.open_group(tmp_path / "expected.vcz", mode="r")
    assert actual_group.attrs["vcf_zarr_version"] == expected_group.attrs["vcf_zarr_version"]
    for name in actual.keys() & expected.keys():
        dimensions = expected_group[name].attrs["_ARRAY_DIMENSIONS"]
        assert actual_group[name].attrs["_ARRAY_DIMENSIONS"] == dimensions, name


def test_vcztools_prints_the_imported_records(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ruranges_py", NonCallableMock())  # excluded in pyproject.toml
    from vcztools.cli import vcztools_main

    records = [
        "1 5 rs1 A C,GT 9.5 PASS AF=0.25,0.5 GT:DP 0|2:7 1/1:.",
        "1 6 . AT A . low AF=0.5 GT:DP ./1:3 ./.:4",
        "X 7 rs3 G T 30 PASS AF=0.75 GT:DP 1:12 0/1:9",
    ]
    header = [*QUALITY_HEADER, '##FILTER=<ID=low,Description="Too low">']
    path = write_vcf(tmp_path / "a.vcf", records, header=header)
    ps.import_genotypes(path, tmp_path / "s", fields=["INFO/AF", "FORMAT/DP"], chunk_size=2)
    arguments = ["view", str(tmp_path / "s"), "--output", str(tmp_path / "actual.vcf")]
    result = CliRunner().invoke(vcztools_main, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    lines = (tmp_path / "actual.vcf").read_text().splitlines()
    assert lines[-4:] == path.read_text().splitlines()[-4:]
    assert header[-1] in lines


def test_ploidy_phase_and_filters(tmp_path):
    records = [
        "X 5 . A C,GT 9.5 PASS . GT 1 0|2",
        "X 6 rs1 AT A . low;odd . GT ./1 .",
        "X 7 . A . . . . GT 0/0 0/1",
    ]
    header = (GT_LINE, '##FILTER=<ID=low,Description="Too low">')
    cohort = ps.import_genotypes(
        write_vcf(tmp_path / "a.vcf", records, header=header), tmp_path / "s"
    )
    actual = read_arrays(tmp_path / "s")
    expected = [[[1, -2], [0, 2]], [[-1, 1], [-1, -2]], [[0, 0], [0, -1]]]
    assert actual["call_genotype"].tolist() == expected
    assert (actual["call_genotype_mask"] == (np.array(expected) < 0)).all()
    assert actual["call_genotype_phased"][:, 1].tolist() == [True, True, False]
    assert actual["variant_allele"].tolist() == [["A", "C", "GT"], ["AT", "A", ""], ["A", "", ""]]
    assert actual["filter_id"].tolist() == ["PASS", "low", "odd"]
    assert actual["filter_description"][1] == "Too low"
    assert actual["variant_filter"].astype(int).tolist() == [[1, 0, 0], [0, 1, 1], [0, 0, 0]]
    assert actual["variant_quality"].view("u4").tolist() == [0x41180000, 0x7F800001, 0x7F800001]
    assert actual["variant_id_mask"].tolist() == [True, False, True]
    assert actual["region_index"].tolist() == [[0, 0, 5, 7, 7, 3]]
    assert cohort.count_all_variants().table["passed"].tolist() == [True, True, False, True]
    assert cohort.account["alleles set to missing: not among the site's"] == 1


def test_all_encodings_of_a_vcf_produce_equal_stores(tmp_path, program):
    contigs = ("2", "10", "X")
    records, samples = build_vcf_records(draw_random_codes(1, m=90, n=9, missing=0.05), contigs)
    header = [GT_LINE, *(f"##contig=<ID={name},length=99999>" for name in ("1", *contigs))]
    source = write_vcf(tmp_path / "expected.vcf", records, samples, header)
    expected = import_arrays(source, tmp_path / "expected.vcz", chunk_size=7)
    assert expected["contig_id"].tolist() == list(contigs)

    text = format_vcf(records, samples)
    shuffled = format_vcf(np.random.default_rng(0).permutation(records), samples)
    encodings = {
        "no_contigs.vcf": text.encode(),
        "crlf.vcf": text.replace("\n", "\r\n").encode(),
        "blank_line.vcf": (text + "\n").encode(),
        "no_last_newline.vcf": text.rstrip().encode(),
        "odd [name].vcf": text.encode(),
        "shuffled.vcf.gz": gzip.compress(shuffled.encode()),
    }
    for name, data in encodings.items():
        (tmp_path / name).write_bytes(data)
    run_external_program(program("bcftools"), "view", "-Ob", "-o", tmp_path / "a.bcf", source)
    run_external_program(program("bcftools"), "view", "-Ou", "-o", tmp_path / "raw.bcf", source)
    split = [
        write_vcf(tmp_path / f"chr{c}.vcf", [r for r in records if r.startswith(f"{c} ")], samples)
        for c in ("X", "Y", "10", "2")  # Y is empty
    ]
    inputs = [tmp_path / name for name in [*encodings, "a.bcf", "raw.bcf", "chr*.vcf"]]
    for number, files in enumerate([*inputs, split]):
        assert_arrays_equal(
            import_arrays(files, tmp_path / f"{number}.vcz", chunk_size=7), expected
        )


@pytest.fixture
def write_indexed(tmp_path, program, small_tasks):
    """Return a function that writes an indexed file, which is then read in many partitions."""

    def write_file(name, records, samples, index="--tbi"):
        header = [GT_LINE, "##contig=<ID=1>", "##contig=<ID=2>"]
        plain = write_vcf(tmp_path / "plain.vcf", records, samples, header)
        run_external_program(
            program("bcftools"),
            "view",
            "-Ob" if "bcf" in name else "-Oz",
            "-o",
            tmp_path / name,
            plain,
        )
        run_external_program(program("bcftools"), "index", "-f", index, tmp_path / name)
        return tmp_path / name

    return write_file


@pytest.fixture(scope="module")
def long_records():
    """Records over many index bins and compressed blocks, with deletions that span the bins."""
    records, samples = build_vcf_records(draw_random_codes(2, m=3000, n=60), ("1", "2"))
    return [record.replace(" A C ", f" {'A' * 250} C ") for record in records], samples


@pytest.mark.parametrize(
    ("name", "index"), [("a.vcf.gz", "--tbi"), ("a.vcf.gz", "-c"), ("a.bcf", "-c")]
)
def test_indexed_partitions_cover_the_file(write_indexed, long_records, tmp_path, name, index):
    path = write_indexed(name, *long_records, index)
    plan = vcf_index.plan_indexed_scan(str(path), min_task_bytes=500)
    assert len(plan.partitions) > 1
    assert plan.record_count == 3000
    assert_arrays_equal(
        import_arrays(path, tmp_path / "a"), import_arrays(tmp_path / "plain.vcf", tmp_path / "b")
    )


@pytest.mark.parametrize("damage_kind", ["stale", "damaged", "position 0"])
def test_an_index_never_loses_records(write_indexed, long_records, tmp_path, damage_kind):
    records, samples = long_records
    if damage_kind == "position 0":
        records = [records[0].replace(" 100 ", " 0 "), *records[1:]]
    path = write_indexed("a.vcf.gz", records, samples)
    if damage_kind == "stale":
        shutil.copy(f"{write_indexed('old.vcf.gz', records[:1500], samples)}.tbi", f"{path}.tbi")
    if damage_kind == "damaged":
        (tmp_path / "a.vcf.gz.tbi").write_bytes(b"junk")
    assert import_arrays(path, tmp_path / "a")["variant_id"].tolist() == [
        f"v{j}" for j in range(3000)
    ]


def test_truncated_and_damaged_files_are_rejected(write_indexed, long_records, tmp_path):
    records, samples = long_records
    text = format_vcf(records, samples).encode()
    last = text.rindex(b"\n", 0, -1)
    bgzf, bcf = (
        write_indexed(name, records, samples, "-c").read_bytes() for name in ("a.vcf.gz", "a.bcf")
    )
    block = bgzf.index(SIGNATURE, len(bgzf) // 2)
    cuts = [text[:-50], text[:-2], text[: last + 5], text[: text.rindex(b"\tGT")]]
    cuts += [gzip.compress(text)[:-4], bgzf[:block], bgzf[:-100], bcf[: len(bcf) // 2]]
    for data in cuts:
        (tmp_path / "cut.vcf").write_bytes(data)
        assert_import_fails(tmp_path / "cut.vcf", tmp_path, "truncated")
    for name, data in {"a.vcf.gz": bgzf, "a.bcf": bcf}.items():  # beside their indexes
        middle = len(data) // 2
        (tmp_path / name).write_bytes(data[:middle] + bytes(40) + data[middle + 40 :])
        assert_indexed_import_fails(tmp_path / name, tmp_path, "truncated or malformed")


def test_a_malformed_record_is_rejected_when_read_through_an_index(
    long_records, tmp_path, program, small_tasks
):
    records, samples = long_records
    path = write_vcf(
        tmp_path / "a.vcf", [*records[:900], records[900][:-8], *records[901:]], samples
    )
    run_external_program(program("bgzip"), path)
    run_external_program(program("tabix"), f"{path}.gz")
    assert_indexed_import_fails(f"{path}.gz", tmp_path, "record after 1:90000")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "is empty"),
        ("id,age\n1,2\n", "no header that htslib reads"),
        (format_vcf(["1 5 . A C . . . GT 0/1 0/0"], ["a", "a"]), "sample name repeated"),
        (format_vcf(["1 5 . A C . . . DS 0.1 0.2"]), "no hard calls.*only DS"),
        (format_vcf([]), "no variants"),
        (
            format_vcf([f"1 5 . A {','.join('C' * k for k in range(1, 129))} . . . GT 0/1 0/0"]),
            "129 alleles",
        ),
    ],
    ids=["empty", "table", "duplicate_samples", "dosages", "header", "alleles"],
)
def test_unusable_files_are_rejected(tmp_path, text, cause):
    (tmp_path / "a.vcf").write_text(text)
    assert_import_fails(tmp_path / "a.vcf", tmp_path, cause)


def test_the_last_allele_allowed_keeps_its_index(tmp_path):
    record = f"1 5 . A {','.join('C' * k for k in range(1, 128))} . . . GT 0/127 126/127"
    actual = import_arrays(write_vcf(tmp_path / "a.vcf", [record]), tmp_path / "s")
    assert actual["call_genotype"].tolist() == [[[0, 127], [126, 127]]]


def test_quality_and_depth_filters_are_counted(tmp_path):
    records = [
        "1 1 . A C . . . GT:GQ:DP 0/1:19.5:30 1/1:20:30",
        "1 2 . A C . . . GT:GQ:DP 0/1:.:. 1:50:9",
        "1 3 . A C . . . GT:GQ:DP ./.:0:0 0/1:3:3",
        "1 4 . A C . . . GT:GQ 0/1 1/1:99",
    ]
    path = write_vcf(tmp_path / "a.vcf", records, header=QUALITY_HEADER)
    result = run_popstrat("import", path, "--min-gq", 20, "--min-dp", 10, "--out", tmp_path / "s")
    assert "calls set to missing: GQ below 20: 2" in result.output
    assert "calls set to missing: DP below 10: 1" in result.output
    assert ps.open_cohort(tmp_path / "s").account["calls set to missing: GQ below 20"] == 2
    assert read_arrays(tmp_path / "s")["call_genotype"].tolist() == [
        [[-1, -1], [1, 1]],
        [[0, 1], [-1, -2]],
        [[-1, -1], [-1, -1]],
        [[0, 1], [1, 1]],
    ]
    assert_import_fails(
        write_vcf(tmp_path / "b.vcf", records), tmp_path, "no numeric FORMAT field GQ", min_gq=20
    )


def test_only_requested_filters_are_reported_at_zero(tmp_path):
    records = ["1 1 . A C . . . GT:GQ:FT 0/1:30:PASS 1/1:30:PASS"]
    path = write_vcf(tmp_path / "a.vcf", records, header=QUALITY_HEADER)
    account = ps.import_genotypes(path, tmp_path / "s", min_gq=20).account
    zero_labels = [label for label, count in account.items() if count == 0]
    assert zero_labels == ["calls set to missing: GQ below 20"]


def test_quality_filters_agree_with_bcftools(shared, program, tmp_path):
    path, filtered_path = (
        shared / "data/shapes/hail_sample.uncompressed.vcf",
        tmp_path / "filtered.vcf",
    )
    run_external_program(
        program("bcftools"),
        "filter",
        "-S",
        ".",
        "-e",
        "FMT/GQ<30 | FMT/DP<12",
        "-o",
        filtered_path,
        path,
    )
    actual = import_arrays(path, tmp_path / "a", min_gq=30, min_dp=12)["call_genotype"]
    assert (actual == import_arrays(filtered_path, tmp_path / "b")["call_genotype"]).all()
    assert (actual != import_arrays(path, tmp_path / "c")["call_genotype"]).any()


def test_requested_fields_are_stored(tmp_path):
    records = [
        "1 2 . A C,G . . AF=0.25,.;DB GT:DP:AD 0/1:7:3,4,0 0/2:.:.",
        "1 1 . A C . . AF=0.5;GENE=ABC GT:AD 0/1:1,2 1/1:0,5",
    ]
    path = write_vcf(tmp_path / "a.vcf", records, header=QUALITY_HEADER)
    assert "call_DP" not in import_arrays(path, tmp_path / "plain")
    requested = "FORMAT/DP, FORMAT/AD,INFO/AF,INFO/DB,INFO/GENE"
    run_popstrat("import", path, "--fields", requested, "--chunk-size", 1, "--out", tmp_path / "s")
    actual = read_arrays(tmp_path / "s")
    assert actual["call_DP"].tolist() == [[-1, -1], [7, -1]]
    assert actual["call_AD"].tolist() == [[[1, 2, -2], [0, 5, -2]], [[3, 4, 0], [-1, -2, -2]]]
    assert actual["variant_AF"].view("u4").tolist() == [
        [0x3F000000, 0x7F800002],
        [0x3E800000, 0x7F800001],
    ]
    assert ps.open_cohort(tmp_path / "s").to_xarray().variant_AF.dims[1] == "alt_alleles"
    assert actual["variant_DB"].tolist() == [False, True]
    assert actual["variant_GENE"].tolist() == ["ABC", "."]
    with pytest.raises(InputError, match="Did you mean 'FORMAT/DP'"):
        ps.import_genotypes(path, tmp_path / "t", fields=["FORMAT/Dp"])


@pytest.mark.parametrize(("is_declared", "fields"), [(True, []), (True, ["INFO/PR"]), (False, [])])
def test_provisional_reference_flag_is_stored(tmp_path, is_declared, fields):
    infos = ["PR", ".", "DB;PR", "GENE=PR"]
    records = [f"1 {i + 1} . A C . . {info} GT 0/1 0/0" for i, info in enumerate(infos)]
    header = list(QUALITY_HEADER)
    if is_declared:
        header.append('##INFO=<ID=PR,Number=0,Type=Flag,Description="">')
    path = write_vcf(tmp_path / "a.vcf", records, header=header)
    flags = import_arrays(path, tmp_path / "s", fields=fields)["variant_PR"]
    assert flags.dtype == bool
    assert flags.tolist() == [True, False, True, False]


def test_numeric_info_pr_is_not_the_provisional_reference_flag(tmp_path):
    header = [GT_LINE, '##INFO=<ID=PR,Number=1,Type=Integer,Description="">']
    path = write_vcf(tmp_path / "a.vcf", ["1 1 . A C . . PR=1 GT 0/1 0/0"], header=header)
    actual = import_arrays(path, tmp_path / "s", fields=["INFO/PR"])
    assert actual["variant_PR"].tolist() == [False]
    assert actual["variant_INFO_PR"].tolist() == [1]


@pytest.mark.parametrize("file_format", ["vcf", "undeclared", "bcf"])
def test_calls_that_failed_ft_are_missing_and_counted(program, tmp_path, file_format):
    records = [
        "1 1 . A C . . . GT 0/1 1/1",
        "1 2 . A C . . . GT:FT 0/1:PASS 1/1:low;PASS",
        "1 3 . A C . . . GT:FT 0/1:. 1:PASSED",
        "1 4 . A C . . . GT:FT ./.:low 0/1",
        "1 5 . A C . . . GT:FT 0/1 0/1",
        "1 6 . A C . . . GT:FT 0/1:qualité 0/1:PASS",
    ]
    header = [GT_LINE, "##contig=<ID=1>"]
    if file_format != "undeclared":
        header.append('##FORMAT=<ID=FT,Number=1,Type=String,Description="">')
    path = write_vcf(tmp_path / "a.vcf", records, header=header)
    if file_format == "bcf":
        run_external_program(program("bcftools"), "view", "-Ob", "-o", tmp_path / "a.bcf", path)
        path = tmp_path / "a.bcf"
    cohort = ps.import_genotypes(path, tmp_path / "s")
    assert cohort.account["calls set to missing: failed FORMAT/FT"] == 3
    assert read_arrays(tmp_path / "s")["call_genotype"].tolist() == [
        [[0, 1], [1, 1]],
        [[0, 1], [-1, -1]],
        [[0, 1], [-1, -2]],
        [[-1, -1], [0, 1]],
        [[0, 1], [0, 1]],
        [[-1, -1], [0, 1]],
    ]


@pytest.mark.parametrize(
    ("declaration", "columns"),
    [
        ("FORMAT=<ID=FT,Number=1,Type=Integer", ". GT:FT 0/1:3 1/1:4"),
        ("INFO=<ID=FT,Number=1,Type=String", "FT=low GT 0/1 1/1"),
    ],
)
def test_other_fields_named_ft_do_not_filter_calls(tmp_path, declaration, columns):
    header = [GT_LINE, f'##{declaration},Description="">']
    path = write_vcf(tmp_path / "a.vcf", [f"1 1 . A C . . {columns}"], header=header)
    assert import_arrays(path, tmp_path / "s")["call_genotype"].tolist() == [[[0, 1], [1, 1]]]
