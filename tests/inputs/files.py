"""VCF text for the tests."""

import numpy as np

CALLS = np.array(["0/0", "0/1", "1/1", "./."])


def format_vcf(records, ids):
    """Return the text of a VCF with `records`: (chrom, pos, ID, REF, ALT, FILTER, calls)."""
    contigs = dict.fromkeys(record[0] for record in records)
    lines = [
        "##fileformat=VCFv4.2",
        *(f"##contig=<ID={contig}>" for contig in contigs),
        '##FILTER=<ID=bad,Description="Failed">',
        '##FORMAT=<ID=GT,Number=1,Type=String,Description="Genotype">',
        "\t".join(["#CHROM\tPOS\tID\tREF\tALT\tQUAL\tFILTER\tINFO\tFORMAT", *ids]),
    ]
    for *site, status, calls in records:
        lines.append("\t".join([*map(str, site), ".", status, ".", "GT", *calls]))
    return "\n".join(lines) + "\n"


def format_codes_as_vcf(codes, ids=None, contigs=("1",), swapped=False):
    """Return `helpers.dataset` as VCF text, with REF and ALT exchanged where `swapped`."""
    variant_count, sample_count = codes.shape
    swapped = np.broadcast_to(swapped, variant_count)
    codes = np.where(swapped[:, None] & (codes != 3), 2 - codes.astype(int), codes)
    records = [
        (
            contigs[index * len(contigs) // variant_count],
            100 * (index + 1),
            f"v{index}",
            *("CA" if swapped[index] else "AC"),
            "PASS",
            CALLS[codes[index]],
        )
        for index in range(variant_count)
    ]
    return format_vcf(records, [f"s{i}" for i in range(sample_count)] if ids is None else ids)
