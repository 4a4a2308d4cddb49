"""Damaged text inputs are rejected by cause, and I/O errors are not reported as damage."""

import errno
import gzip
import io
from compression import zstd
from itertools import chain

import cyvcf2
import pytest

from popstrat_dask.exceptions import InputError
from popstrat_dask.genotypes.importers import bgzf, files, plink_tables, vcf_index, vcf_records
from popstrat_dask.genotypes.importers.vcf import Vcf
from tests.genotypes.importers.support import (
    assert_import_fails,
    assert_indexed_import_fails,
    build_vcf_records,
    format_vcf,
    write_vcf,
)
from tests.helpers import draw_random_codes, run_external_program, write_plink

RECORDS, SAMPLES = build_vcf_records(draw_random_codes(0, m=6, n=3))
TEXT = format_vcf(RECORDS, SAMPLES).encode()
TWELVE_ALTS = ",".join("C" * length for length in range(1, 13))
ENCODINGS = pytest.mark.parametrize("encode", [bytes, gzip.compress], ids=["plain", "gzip"])


def compress_bgzf(text, block_size=37):
    """Compress `text` in bgzip blocks that are shorter than its lines."""
    blocks = []
    for start in range(0, len(text), block_size):
        payload = gzip.compress(text[start : start + block_size])[10:]  # without the gzip header
        size = bgzf.HEADER_BYTES + len(payload)
        blocks.append(bgzf.SIGNATURE + (size - 1).to_bytes(2, "little") + payload)
    return b"".join(blocks) + bgzf.END_MARKER


def read_genotypes(path):
    batches = Vcf(str(path), [], []).read_batches(None)
    return [row for batch in batches for row in batch.arrays["call_genotype"].tolist()]


@pytest.mark.parametrize("encode", [bytes, gzip.compress, compress_bgzf])
def test_vcf_with_nul_bytes_at_any_offset_is_rejected(tmp_path, encode):
    path = tmp_path / "a.vcf"
    for offset in range(TEXT.index(b"\n1\t100"), len(TEXT)):
        path.write_bytes(encode(TEXT[:offset] + bytes(50) + TEXT[offset + 50 :]))
        with pytest.raises(InputError, match=f"NUL byte at offset {offset} "):
            read_genotypes(path)
    assert_import_fails(path, tmp_path, "NUL byte")


@ENCODINGS
@pytest.mark.parametrize(
    ("last_record", "is_provably_complete"),
    [
        ("1 900 . A C . . . GT 0/0 0/1 0/1", True),
        ("X 900 . A C . . . GT 0 1 ./.", True),
        ("1 900 . A C . . . GT 0/0/0/1 0/1 0/0/1/1", True),
        (f"1 900 . A {TWELVE_ALTS} . . . GT 0/0 0/1 0|12", True),
        ("X 900 . A C . . . GT 0/0 0/1 1", False),
        ("1 900 . A C . . . GT:DP 0/0:9 0/1:9 0/1:35", False),
    ],
)
def test_vcf_cut_within_its_last_line_is_rejected(
    tmp_path, encode, last_record, is_provably_complete
):
    path = tmp_path / "a.vcf"
    text = format_vcf([*RECORDS, last_record], SAMPLES).encode()
    path.write_bytes(encode(text))
    expected = read_genotypes(path)
    for removed_count in range(2, len(last_record) + 1):
        path.write_bytes(encode(text[:-removed_count]))
        with pytest.raises(InputError, match="truncated"):
            read_genotypes(path)
    path.write_bytes(encode(text[:-1]))
    if is_provably_complete:
        assert read_genotypes(path) == expected
    else:
        assert_import_fails(path, tmp_path, "append a newline")


@pytest.mark.parametrize("block_size", [1, 37, 10_000])
def test_bgzip_blocks_are_joined_into_lines(tmp_path, block_size):
    text = format_vcf(*build_vcf_records(draw_random_codes(0, m=6, n=3), ("1", "chr22"))).encode()
    path = tmp_path / "a.vcf.gz"
    path.write_bytes(compress_bgzf(text, block_size))
    assert vcf_records.validate_text(str(path), "a", 3) == {"1", "chr22"}


def test_gzip_member_after_bgzip_blocks_is_validated(tmp_path):
    path = tmp_path / "a.vcf.gz"
    path.write_bytes(compress_bgzf(TEXT) + gzip.compress(b"1\0\n") + bgzf.END_MARKER)
    assert_import_fails(path, tmp_path, f"NUL byte at offset {len(TEXT) + 1} ")


def test_unindexed_bgzip_with_any_corrupt_byte_is_rejected(tmp_path):
    path = tmp_path / "a.vcf.gz"
    prefix = compress_bgzf(TEXT).removesuffix(bgzf.END_MARKER)
    block = compress_bgzf(b"1\t900\t.\tA\tC\t.\t.\t.\tGT\t0/0\t0/1\t1/1\n", block_size=100)
    payload_end = len(block) - len(bgzf.END_MARKER)
    for offset in [0, 1, 2, *range(len(bgzf.SIGNATURE), payload_end)]:
        corrupt_block = bytearray(block)
        corrupt_block[offset] ^= 0xFF
        path.write_bytes(prefix + corrupt_block)
        with pytest.raises(InputError, match="truncated or malformed"):
            read_genotypes(path)


@pytest.mark.parametrize("preceding_count", [0, 150])
def test_malformed_first_record_of_an_undeclared_contig_is_rejected(tmp_path, preceding_count):
    records = [f"1 {i + 1} . A C . . . GT 0/1 0/0" for i in range(preceding_count)]
    path = write_vcf(tmp_path / "a.vcf", [*records, "2 5 . A C . . . GT 0/1 0/"])
    assert_import_fails(path, tmp_path, "truncated or malformed")


@pytest.mark.parametrize("last_call", ["0/1:3:4,5", "0/1:3:4,", "0/1:3:", "0/1:3", "0"])
def test_bgzip_without_final_newline_needs_every_format_value(tmp_path, program, last_call):
    path = tmp_path / "a.vcf"
    path.write_text(format_vcf([f"1 5 . A C . . . GT:DP:AD 0/0:3:3,0 {last_call}"]).rstrip())
    run_external_program(program("bgzip"), path)
    if last_call == "0/1:3:4,5":
        assert read_genotypes(f"{path}.gz") == [[[0, 0], [0, 1]]]
    else:
        assert_import_fails(f"{path}.gz", tmp_path, "may be truncated")


@pytest.mark.parametrize("damage", ["cut", "NUL line"])
def test_damaged_vcf_is_rejected_after_bgzip_and_indexing(tmp_path, program, small_tasks, damage):
    path = tmp_path / "a.vcf"
    text = format_vcf(*build_vcf_records(draw_random_codes(2, m=3000, n=60))).encode()
    if damage == "cut":
        path.write_bytes(text[:-3])
    else:
        offset = text.index(b"\n1\t200000\t") - 2
        path.write_bytes(text[:offset] + bytes(4096) + text[offset + 4096 :])
    run_external_program(program("bgzip"), path)
    run_external_program(program("tabix"), f"{path}.gz")
    message = "may be truncated" if damage == "cut" else "NUL byte in its decompressed text"
    assert_indexed_import_fails(f"{path}.gz", tmp_path, message)


def test_indexed_partitions_validate_each_block_once(tmp_path, program):
    path = write_vcf(tmp_path / "a.vcf", *build_vcf_records(draw_random_codes(2, m=3000, n=60)))
    expected = path.read_bytes()
    run_external_program(program("bgzip"), path)
    run_external_program(program("tabix"), f"{path}.gz")
    partitions = vcf_index.plan_indexed_scan(f"{path}.gz", min_task_bytes=500).partitions
    assert len(partitions) > 1
    blocks = [bgzf.read_blocks(f"{path}.gz", partition.text_offsets) for partition in partitions]
    assert b"".join(chain.from_iterable(blocks)) == expected


@pytest.mark.parametrize("error", [OSError(errno.EIO, "I/O error"), Exception("bcf_read failed")])
def test_transient_htslib_failure_raises_oserror(tmp_path, monkeypatch, error):
    source = Vcf(str(write_vcf(tmp_path / "a.vcf", RECORDS, SAMPLES)), [], [])
    pending_errors = [error]

    class FailingVcf(cyvcf2.VCF):
        def __next__(self):
            record = super().__next__()
            if record.POS == 300 and pending_errors:
                raise pending_errors.pop()
            return record

    monkeypatch.setattr(cyvcf2, "VCF", FailingVcf)
    with pytest.raises(OSError, match="I/O error"):
        list(source.read_batches(None))


def test_vcf_removed_before_the_scan_raises_oserror(tmp_path):
    path = write_vcf(tmp_path / "a.vcf", RECORDS, SAMPLES)
    source = Vcf(str(path), [], [])
    path.unlink()
    with pytest.raises(FileNotFoundError):
        list(source.read_batches(None))


@pytest.mark.parametrize("successful_open_count", [0, 1, 2])
def test_plink_table_read_failure_raises_oserror(monkeypatch, successful_open_count):
    class FailingFile(io.RawIOBase):
        def readable(self):
            return True

        def readinto(self, buffer):
            raise OSError(errno.EIO, "I/O error")

    streams = [io.BytesIO(b"0 a 0 0 1 -9\n") for _ in range(successful_open_count)]
    streams.append(FailingFile())
    monkeypatch.setattr(files, "open_binary", lambda *args, **options: streams.pop(0))
    with pytest.raises(OSError, match="I/O error"):
        plink_tables.read_samples("a.fam")


@pytest.mark.parametrize("suffix", [".bim", ".fam"])
def test_plink_table_with_nul_bytes_is_rejected(tmp_path, suffix):
    bed = write_plink(draw_random_codes(1, m=5, n=5), tmp_path / "a")
    path = bed.with_suffix(suffix)
    path.write_bytes(path.read_bytes().replace(b"3 0", b"\0 0"))
    assert_import_fails(bed, tmp_path, "NUL byte")


def test_compressed_pvar_with_nul_bytes_is_rejected(tmp_path):
    path = tmp_path / "a.pvar.zst"
    path.write_bytes(zstd.compress(b"#CHROM POS ID REF ALT\n1 5 . A C\0\0\n"))
    with pytest.raises(InputError, match="NUL byte"):
        list(plink_tables.read_sites(str(path), multiallelic=True))


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.bim", "1 v 0 5 C A", None),
        ("a.bim", "1 v 0 5 C CAT\r", None),
        ("a.bim", "1 v 0 5 C C", "append a newline"),
        ("a.bim", "1 v 0 5 C CA", "append a newline"),
        ("a.pvar", "#CHROM POS ID REF ALT\n1 5 v A C", "append a newline"),
        ("a.pvar", "#CHROM POS ID REF ALT FILTER\n1 5 v A C PASS", None),
        ("a.pvar", "#CHROM POS ID REF ALT FILTER\n1 5 v A C PA", "append a newline"),
        ("a.pvar", "#CHROM POS ID REF ALT CM\n1 4 u A C 0\n1 5 v A C", "5 columns, expected 6"),
        ("a.fam", "0 a 0 0 1 -9", None),
        ("a.fam", "0 a 0 0 1 -9\n0 b 0 0 1", "5 columns, expected 6"),
        ("a.psam", "#IID SEX\na 1", None),
        ("a.psam", "#IID\nsample1", "append a newline"),
        ("a.psam", "#IID AGE\na 5\nsamp", "1 columns, expected 2"),
    ],
)
def test_plink_table_without_final_newline(tmp_path, name, text, message):
    path = tmp_path / name
    path.write_text(text)

    def read_ids():
        if path.suffix in (".fam", ".psam"):
            return plink_tables.read_samples(str(path))["sample_id"].tolist()
        (sites,) = plink_tables.read_sites(str(path), multiallelic=True)
        return sites["id"].tolist()

    if message is None:
        assert read_ids() in (["a"], ["v"])
    else:
        with pytest.raises(InputError, match=message):
            read_ids()
