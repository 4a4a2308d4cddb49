"""The single-variant scan: to a table in memory, or streamed to a file."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple, Unpack

import numpy as np
import pandas as pd

from popstrat_dask.association.inflation import inflation
from popstrat_dask.association.single.effects import METHODS, VariantTest
from popstrat_dask.association.single.scan import fit_test, scan_variants
from popstrat_dask.exceptions import InputError
from popstrat_dask.genotypes.cohort import Cohort, CohortLike, open_cohort
from popstrat_dask.genotypes.selection import Selection, SlabTotals, build_empty_selection_error
from popstrat_dask.io.collisions import validate_output
from popstrat_dask.io.design import Design, read_design
from popstrat_dask.io.kinship import KinshipLike
from popstrat_dask.io.model_spec import document_model_keywords
from popstrat_dask.io.partitions import TablePartition, concatenate_partitions, encode_partition
from popstrat_dask.io.tables import TableLike
from popstrat_dask.models.families import GAUSSIAN
from popstrat_dask.models.mixed.loco import prepare_scan_kinship
from popstrat_dask.models.mixed.relatedness import Relatedness
from popstrat_dask.models.options import AnalysisOptions, split_options
from popstrat_dask.models.sex import adjust_for_sex
from popstrat_dask.results.run_summary import (
    Account,
    Metric,
    SummaryEntries,
    add_dropped,
    build_attrs,
)
from popstrat_dask.storage.staging import write_atomically
from popstrat_dask.typing import Bools, Floats, Ints, PathLike

UNTESTED = "explained by the covariates, or no fit"


@document_model_keywords
def gwas(
    cohort: CohortLike,
    *,
    pheno: TableLike,
    trait: str,
    kinship: KinshipLike | None = None,
    loco: bool = False,
    linear: bool = False,
    **options: Unpack[AnalysisOptions],
) -> pd.DataFrame:
    """Test each variant, by default of every MAF class, for association with a trait.

    Without `kinship` this is the Wald test in linear or logistic regression, with Firth's fit
    where the ordinary one fails or alleles are few. With it, a quantitative trait gets EMMAX's
    F-test, and a binary one the score test of a logistic mixed model with a saddlepoint tail.

    Parameters
    ----------
    {model}
    kinship
        A result of `kinship`, the prefix of GCTA's dense or sparse files, or a square frame
        labelled by sample ID. A prefix with ``{chrom}`` in it names a matrix for each chromosome.
    loco
        Leave the tested chromosome out of `kinship`.
    linear
        Treat a binary trait as the numbers 0 and 1. `beta` is then no log odds ratio.
    **options
        Also the filters of `Cohort.select`.

    Returns
    -------
    DataFrame
        A row for each variant, in the columns of GWAS-SSF, then `mac`, `method`, `n_cas` and
        `n_con` for a binary trait, and the store's ID in `source_id`.
        Effects are those of the ALT allele. ``attrs["account"]`` has lambda and the null model.

    See Also
    --------
    write_gwas : the same scan, for a genome whose table would not fit in memory.
    """
    run = _GwasRun(
        cohort, pheno=pheno, trait=trait, kinship=kinship, loco=loco, linear=linear, **options
    )
    table = pd.concat(run.stream_rows([run.cohort]), ignore_index=True)
    table.attrs = build_attrs("gwas", run.summarize_run(), run.settings)
    return table


def write_gwas(cohort: CohortLike, path: PathLike, **options: Any) -> Account:
    """Run `gwas` with the same `options`, and write GWAS-SSF to `path` as the scan goes.

    The file appears only when it is complete. A name that ends in ``.gz`` is compressed.

    Returns
    -------
    dict
        The run summary.
    """
    validate_output("path", path, {"cohort": cohort, **options})
    run = _GwasRun(cohort, **options)
    with write_atomically(path) as temporary_path:
        partitions = run.stream_rows(run.cohort.split_into_slabs(), temporary_path.suffix)
        concatenate_partitions(partitions, temporary_path)
    return Account.from_entries(run.summarize_run())


class _ChunkResult(NamedTuple):
    """The rows of one task's tested variants, and what the run summary needs of all of them."""

    rows: pd.DataFrame | TablePartition
    method_counts: Ints
    p_values: Floats


def _convert_table(suffix: str | None, table: pd.DataFrame) -> _ChunkResult:
    """Drop the untested variants and, for an output file with `suffix`, format the others."""
    method = table["method"].cat.codes.to_numpy()
    statistics = np.bincount(method, minlength=len(METHODS)), table["p_value"].to_numpy(np.float32)
    if not method.all():
        table = table[method > 0]
    if suffix is None:
        return _ChunkResult(table, *statistics)
    # Seven digits are quicker to write. Only `p_value` needs the range of a double.
    names = ("beta", "standard_error", "effect_allele_frequency", "neg_log_10_p_value")
    table = table.astype(dict.fromkeys(names, np.float32))
    return _ChunkResult(encode_partition(table, suffix), *statistics)


class _VariantRun(NamedTuple):
    """Consecutive variants. `chromosome` is empty unless their null model is specific to it."""

    design: Design
    selection: Selection
    chromosome: str
    is_common: Bools


class _GwasRun:
    """One scan, which accumulates the counts of its run summary."""

    def __init__(
        self,
        cohort: CohortLike,
        *,
        pheno: TableLike | None = None,
        trait: str | None = None,
        kinship: KinshipLike | None = None,
        loco: bool = False,
        linear: bool = False,
        **options: Any,
    ) -> None:
        if loco and kinship is None:
            raise InputError("loco requires a kinship matrix. Pass kinship (--kinship).")
        spec, filters = split_options(options, pheno=pheno, trait=trait)
        if trait is None:
            raise InputError("trait is required. Pass pheno and trait.")
        selected_cohort, self.matrices = open_cohort(cohort).select(**filters), None
        if kinship is not None:
            selected_cohort, self.matrices = prepare_scan_kinship(selected_cohort, kinship, loco)
        design = read_design(selected_cohort.samples, spec)
        if isinstance(self.matrices, Relatedness):
            self.matrices.require_fit_memory(design.rows)
        self.design = design._replace(trait_type=GAUSSIAN.trait_type) if linear else design
        self.cohort = selected_cohort.take_samples(design.rows)
        self.sample_entries = selected_cohort.filter_counts | design.account
        self.settings = {
            "trait": trait,
            "covariates": design.names[1:],
            "kinship": kinship is not None,
            "loco": callable(self.matrices),
            "linear": self.design.trait_type == GAUSSIAN.trait_type,
        }
        self.model_entries: SummaryEntries = {}
        self.totals = SlabTotals()
        self.method_counts = np.zeros(len(METHODS), np.int64)
        self.common_p_values: list[Floats] = []
        self.other_p_values: list[Floats] = []

    def stream_rows(self, slabs: Sequence[Cohort], suffix: str | None = None) -> Iterator[Any]:
        """Yield the tested variants in store order: tables, or partitions of a `suffix` file."""
        tests: dict[str, tuple[VariantTest, Any]] = {}
        for slab in slabs:
            selection = slab.apply_filters(slab.count_all_variants())
            self.totals.add_selection(selection)
            runs = list(self._split_by_null_model(selection))
            for run in runs:
                label = f" for chromosome {run.chromosome}" if run.chromosome else ""
                if label not in tests:
                    if callable(self.matrices):
                        tests.clear()  # each holds an n x n matrix
                    is_last = slab is slabs[-1] and run is runs[-1]
                    tests[label] = self._fit_test(run, label, is_last)
                yield from self._scan_run(run, *tests[label], f"Scanning{label}", suffix)
        if not tests:
            raise build_empty_selection_error(self.totals.entries)

    def summarize_run(self) -> SummaryEntries:
        """Return the summary entries, once `stream_rows` is exhausted."""
        untested_count, *counts = self.method_counts.tolist()
        entries = self.sample_entries | self.totals.entries
        del entries[Metric.VARIANT_COUNT]  # it follows the untested ones
        entries = add_dropped(entries, "variants", UNTESTED, untested_count)
        entries |= {Metric.VARIANT_COUNT: sum(counts)} | self.model_entries
        entries |= {
            f"tested by {name}": n for name, n in zip(METHODS[1:], counts, strict=True) if n
        }
        factors = {"lambda": inflation(np.concatenate(self.common_p_values + self.other_p_values))}
        # With a few alleles, the median p-value is not ½ even under the null.
        if any(map(len, self.other_p_values)):
            factors["lambda of common variants"] = inflation(np.concatenate(self.common_p_values))
        return entries | {name: round(x, 4) for name, x in factors.items() if np.isfinite(x)}

    def _scan_run(
        self, run: _VariantRun, test: VariantTest, key: Any, description: str, suffix: str | None
    ) -> Iterator[Any]:
        convert_table, start = partial(_convert_table, suffix), 0
        for result in scan_variants(
            run.selection, test, (key, suffix), description, run.design.is_case, convert_table
        ):
            is_common = run.is_common[start : start + len(result.p_values)]
            start += len(is_common)
            self.method_counts += result.method_counts
            self.common_p_values.append(result.p_values[is_common])
            self.other_p_values.append(result.p_values[~is_common])
            yield result.rows

    def _split_by_null_model(self, selection: Selection) -> Iterator[_VariantRun]:
        """Yield the runs of consecutive variants that share a null model."""
        if len(selection) == 0:
            return
        x_inputs, sex_entries = adjust_for_sex(self.design, selection)
        self.model_entries |= sex_entries
        is_loco = callable(self.matrices)
        uses_sex = selection.is_on_x & (x_inputs is not None)
        model_key = selection.contig if is_loco else uses_sex
        starts = np.flatnonzero(model_key[1:] != model_key[:-1]) + 1
        for start, stop in pairwise([0, *starts.tolist(), len(selection)]):
            name = selection.contigs[selection.contig[start]] if is_loco or uses_sex[start] else ""
            design, counted = x_inputs if x_inputs and uses_sex[start] else (self.design, selection)
            if stop - start < len(selection):
                counted = replace(counted, index=selection.index[start:stop])
            yield _VariantRun(design, counted, name, selection.maf_class[start:stop] == 0)

    def _fit_test(self, run: _VariantRun, label: str, is_last: bool) -> tuple[VariantTest, Any]:
        """Return the test of one null model, and the key by which a checkpoint identifies it."""
        matrix = self.matrices(run.chromosome) if callable(self.matrices) else self.matrices
        if is_last:
            self.matrices = None  # the test needs no eigenvectors, and they are large
        relatedness = None if matrix is None else matrix.select_samples(run.design.rows)
        test, entries = fit_test(run.design, relatedness)
        self.model_entries["null model"] = entries.pop("null model")
        self.model_entries |= {f"{key}{label}" if label else key: x for key, x in entries.items()}
        return test, (run.design, None if relatedness is None else relatedness.matrix)
