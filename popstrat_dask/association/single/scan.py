"""Test every selected variant: the choice of test, the tasks, and the table."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from dask.delayed import Delayed, delayed

from popstrat_dask.association.single.effects import METHODS, CaseControlTest, VariantTest
from popstrat_dask.association.single.linear import LinearTest
from popstrat_dask.association.single.logistic import LogisticTest
from popstrat_dask.association.single.mixed import MixedTest
from popstrat_dask.execution.checkpoints import stream_with_checkpoints
from popstrat_dask.execution.scheduler import broadcast_value, limit_blas_for_size
from popstrat_dask.genotypes.reader import ChunkReader
from popstrat_dask.genotypes.selection import Selection
from popstrat_dask.io.contigs import ContigKind
from popstrat_dask.io.design import Design
from popstrat_dask.io.gwas_ssf import build_summary_statistics, format_chromosome_names
from popstrat_dask.kernels.blocks import pack_bits
from popstrat_dask.models.design_fit import fit_design
from popstrat_dask.models.families import BINOMIAL, GAUSSIAN
from popstrat_dask.models.family import TraitFamily
from popstrat_dask.models.mixed.relatedness import Relatedness
from popstrat_dask.models.null import NullModel, fit_null_model
from popstrat_dask.results.run_summary import SummaryEntries
from popstrat_dask.typing import Bools, Floats, Ints

METHOD_DTYPE = pd.CategoricalDtype(METHODS)
# The Wald test of independent samples, for each family.
WALD_TESTS: dict[TraitFamily, Callable[[NullModel], VariantTest]] = {
    GAUSSIAN: LinearTest.from_null_model,
    BINOMIAL: LogisticTest.from_null_model,
}


def fit_test(design: Design, relatedness: Relatedness | None) -> tuple[VariantTest, SummaryEntries]:
    """Fit the null model that suits the trait, among the design's samples."""
    null = fit_design(design)
    if relatedness is None:
        test = WALD_TESTS[null.family](null)
    else:
        null = fit_null_model(null.y, design.covariates, null.family, relatedness)
        with limit_blas_for_size(len(relatedness)):
            test = MixedTest.from_null_model(null)
    if design.is_case is not None:
        test = CaseControlTest(test, pack_bits(design.is_case))
    return test, null.summarise_fit()


class _TableInputs(NamedTuple):
    """What a task needs besides the calls: per-variant arrays, and a count."""

    chromosome: pd.Categorical
    position: Ints
    frequency: Floats
    mac: Ints
    max_sample_count: Ints
    cases_without_y: np.int32


def scan_variants(
    selection: Selection,
    test: VariantTest,
    key: Any,
    description: str,
    is_case: Bools | None,
    convert_table: Callable[[pd.DataFrame], Any] | None = None,
) -> Iterator[Any]:
    """Yield the table of each task, in store order. A variant without a test has NaN.

    Parameters
    ----------
    key
        What determines `test` and `convert_table`, so that a checkpoint serves only this scan.
    is_case
        That of the design.
    convert_table
        Applied to each table on its worker. Its results are yielded instead.
    """
    slices, shared_test = selection.split_into_slices(), broadcast_value(test)
    numbered_kinds = (ContigKind.AUTOSOME, ContigKind.AMBIGUOUS)  # these keep their own numbers
    is_numbered = np.isin(selection.karyotype.chromosome_kinds, numbered_kinds)
    names = format_chromosome_names(selection.contigs, is_numbered)
    chromosomes = pd.Categorical(names, categories=list(dict.fromkeys(names)))
    max_counts = np.broadcast_to(np.int32(selection.expected_call_count), len(selection))
    lacks_y = selection.karyotype.lacks_y[selection.sample_rows]
    cases_without_y = np.int32(0 if is_case is None else np.count_nonzero(is_case & lacks_y))

    def build_task(rows: slice) -> Delayed:
        inputs = _TableInputs(
            chromosome=chromosomes[selection.contig[rows]],
            position=selection.position[rows],
            frequency=selection.alt[rows] / np.maximum(selection.alleles[rows], 1),
            mac=selection.mac[rows],
            max_sample_count=max_counts[rows],
            cases_without_y=cases_without_y,
        )
        return delayed(_test_chunk)(
            selection.build_reader(rows), shared_test, inputs, convert_table
        )

    return stream_with_checkpoints(
        map(build_task, slices), description, len(slices), key=(selection, key)
    )


def _test_chunk(
    reader: ChunkReader,
    test: VariantTest,
    inputs: _TableInputs,
    convert_table: Callable[[pd.DataFrame], Any] | None,
) -> Any:
    labels, effects = reader.read_labels(), test.estimate_effects(reader.read_calls())
    # A mixed model imputes missing calls, also of the samples that lack Y. Those do not count.
    sample_count = np.minimum(effects.n, inputs.max_sample_count)
    extra_columns: dict[str, Any] = {
        "mac": inputs.mac,
        "method": pd.Categorical.from_codes(effects.method, dtype=METHOD_DTYPE),
    }
    if effects.case_count is not None:
        excluded_cases = np.where(sample_count < effects.n, inputs.cases_without_y, 0)
        case_count = effects.case_count - excluded_cases
        extra_columns |= {"n_cas": case_count, "n_con": sample_count - case_count}
    table = build_summary_statistics(
        labels,
        chromosome=inputs.chromosome,
        position=inputs.position,
        beta=np.where(reader.count_ref, -effects.beta, effects.beta),
        standard_error=effects.standard_error,
        frequency=inputs.frequency,
        log_p=effects.log_p,
        n=sample_count,
        **extra_columns,
        source_id=labels["variant_id"].array,
    )
    return table if convert_table is None else convert_table(table)
