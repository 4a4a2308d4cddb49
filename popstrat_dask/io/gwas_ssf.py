"""The columns of GWAS-SSF, the GWAS Catalog's format for summary statistics."""

from collections.abc import Sequence
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from popstrat_dask.io.contigs import mark_autosomes, match_contigs
from popstrat_dask.io.tables import as_arrow
from popstrat_dask.kernels.tails import build_p_columns
from popstrat_dask.typing import Bools, Floats, Ints

_CODES = {"X": "23", "Y": "24", "MT": "25", "XY": "23", "PAR1": "23", "PAR2": "23"}
# Symbolic alleles, breakends and sequences with unknown bases.
_UNREPRESENTABLE_ALLELE = r"[<\[\]N]|^\.[ACGT]|[ACGT]\.$"


def format_chromosome_names(contigs: Sequence[str], is_autosome: Bools | None = None) -> list[str]:
    """Return the format's names for a store's contigs: numbers, with X, Y and MT as 23, 24 and 25.

    Pseudoautosomal contigs are 23 too. Other contigs keep their names, and so do all of these in
    a species with over 22 autosomes. `is_autosome` defaults to ``autosomes(contigs)``.
    """
    if is_autosome is None:
        is_autosome = mark_autosomes(contigs)
    numbers = [str(number) for number in range(1, 100)]
    names = list(contigs)
    autosome_names = []
    for index, match in enumerate(match_contigs(contigs, numbers)):
        if is_autosome[index] and match >= 0:
            names[index] = numbers[match]
            autosome_names.append(names[index])
    if len(set(autosome_names)) < len(autosome_names):  # 1 and chr1 must stay distinct
        return list(contigs)
    codes = list(_CODES.values())
    if set(codes).isdisjoint(autosome_names):
        for index, match in enumerate(match_contigs(contigs, _CODES)):
            if match >= 0:
                names[index] = codes[match]
    return names


def format_variant_ids(
    chromosome: pd.Categorical, position: Ints, ref: pd.Series, alt: pd.Series
) -> pd.Series:
    """Format ``chrom_pos_ref_alt`` with only letters, digits and underscores: ``1_100_N_DEL``."""
    text_type = pa.large_string()
    names = _keep_word_characters(pa.array(chromosome.categories, text_type)).take(chromosome.codes)
    alleles = (_keep_word_characters(pc.ascii_upper(as_arrow(allele))) for allele in (ref, alt))
    ids = pc.binary_join_element_wise(
        names, pa.array(position).cast(text_type), *alleles, pa.scalar("_", text_type)
    )
    return ids.to_pandas()


def _has_only_bases(text: pa.Array) -> bool:
    """Check all of `text` at once, which is far faster than a regular expression on each cell."""
    return not text.buffers()[-1].to_pybytes().translate(None, b"ACGT")


def _keep_word_characters(text: pa.Array) -> pa.Array:
    return text if _has_only_bases(text) else pc.replace_substring_regex(text, r"\W", "")


def _format_alleles(alleles: pd.Series) -> pd.Series:
    """Convert to upper case, with the format's placeholder for an allele without a sequence."""
    if _has_only_bases(as_arrow(alleles)):
        return alleles
    alleles = alleles.str.upper()
    return alleles.mask(alleles.str.contains(_UNREPRESENTABLE_ALLELE), "LONG_STRING")


def build_summary_statistics(
    labels: pd.DataFrame,
    *,
    chromosome: pd.Categorical,
    position: Ints,
    beta: Floats,
    standard_error: Floats,
    frequency: Floats,
    log_p: Floats,
    n: Ints,
    **extra_columns: Any,
) -> pd.DataFrame:
    """Return results for the ALT allele in the format's column order; `log_p` is a natural log."""
    columns = {
        "chromosome": chromosome,
        "base_pair_location": position,
        "effect_allele": _format_alleles(labels["alt"]).array,
        "other_allele": _format_alleles(labels["ref"]).array,
        "beta": beta,
        "standard_error": standard_error,
        "effect_allele_frequency": frequency,
        **build_p_columns(log_p),
        "variant_id": format_variant_ids(chromosome, position, labels["ref"], labels["alt"]).array,
        "n": n,
    }
    return pd.DataFrame(columns | extra_columns, copy=False)
