"""Small cohorts written as VCF and PLINK files, from records of allele indices."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from tests.helpers import write_plink

MISSING, FILL = -1, -2


class Record(NamedTuple):
    chrom: str
    position: int
    ref: str
    alts: list[str]
    calls: np.ndarray  # (samples, 2); a haploid call ends in FILL
    filter: str = "PASS"


def make_calls(sample_count, background=(0, 0), **samples_by_call):
    """Return diploid calls. ``c01=[3, 4]`` gives the samples 3 and 4 the call 0/1; x is missing."""
    calls = np.tile(np.array(background, np.int8), (sample_count, 1))
    for name, samples in samples_by_call.items():
        calls[list(samples)] = [MISSING if allele == "x" else int(allele) for allele in name[1:]]
    return calls


def write_vcf(records, path):
    sample_count = len(records[0].calls)
    flags = sorted({flag for record in records for flag in record.filter.split(";")} - {"PASS"})
    lines = ["##fileformat=VCFv4.2", '##FORMAT=<ID=GT,Number=1,Type=String,Description="">']
    lines += [f'##FILTER=<ID={flag},Description="">' for flag in flags]
    lines += [f"##contig=<ID={chrom}>" for chrom in dict.fromkeys(r.chrom for r in records)]
    columns = ["#CHROM", "POS", "ID", "REF", "ALT", "QUAL", "FILTER", "INFO", "FORMAT"]
    lines.append("\t".join(columns + [f"s{i}" for i in range(sample_count)]))
    for record in records:
        calls = [
            "/".join("." if allele == MISSING else str(allele) for allele in call if allele != FILL)
            for call in record.calls.tolist()
        ]
        site = [record.chrom, str(record.position), ".", record.ref, ",".join(record.alts)]
        lines.append("\t".join([*site, ".", record.filter, ".", "GT", *calls]))
    path.write_text("\n".join(lines) + "\n")
    return path


def write_bed(records, prefix, sex=None, names=None):
    """Write one variant for each ALT allele, with haploid calls as homozygous ones."""
    codes, variants = [], []
    for record in records:
        calls = np.where(record.calls == FILL, record.calls[:, :1], record.calls)
        chrom = (names or {}).get(record.chrom, record.chrom)
        for allele, alt in enumerate(record.alts, 1):
            codes.append(np.where(calls[:, 0] == MISSING, 3, (calls == allele).sum(axis=1)))
            variants.append(f"{chrom} . 0 {record.position} {alt} {record.ref}\n")
    path = write_plink(np.array(codes, np.uint8), prefix)
    prefix.with_suffix(".bim").write_text("".join(variants))
    if sex is not None:
        samples = [f"0 s{i} 0 0 {code} -9\n" for i, code in enumerate(sex)]
        prefix.with_suffix(".fam").write_text("".join(samples))
    return path


def make_traits(sample_count, seed=0):
    rng = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "IID": [f"s{i}" for i in range(sample_count)],
            "y": rng.normal(size=sample_count),
            "status": rng.permutation(np.arange(sample_count) % 2),
        }
    )
