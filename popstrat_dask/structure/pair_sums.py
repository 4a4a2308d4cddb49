"""The formulas of the similarity matrices, for one tile of pairs, on NumPy arrays."""

from typing import Any, NamedTuple

import numpy as np

from popstrat_dask.kernels import gram, pairs
from popstrat_dask.kernels.blocks import MISSING, Block
from popstrat_dask.kernels.pairs import HET, HIGH, UNCALLED
from popstrat_dask.kernels.products import multiply_block_transposed
from popstrat_dask.typing import Floats, Ints

MATRICES = ("grm", "cov", "ibs", "king")
IMPUTED = "imputed"  # A'A / M, the matrix of the PCs: a missing call counts as the mean
OPPOSITE_WEIGHT = {"ibs": 2, "king": 4}  # |x - y| and (x - y)² for opposite homozygotes
IS_CODE = np.eye(4, dtype=np.int32)[:, None]
CODE_OF_PLANE = {HET: 1, UNCALLED: MISSING}
ROWS_IN_CACHE = 16


class SampleBlock(NamedTuple):
    """A range of samples of a block, with the cohort's standardised values if they are needed."""

    block: Block
    values: Floats


class PairSums:
    """Running sums over variants, for each pair of a row sample and a column sample.

    A sum over the variants called in both samples is stored as the sum over all variants and an
    "excluded" sum over those at which the other sample is missing, which complete data skip.
    """

    def __init__(self, matrix: str, shape: tuple[int, int], diagonal: bool) -> None:
        self.matrix = matrix
        self.shape = shape
        self.diagonal = diagonal
        self.n_variants = 0
        self.sums: dict[str, Any] = {}

    def add_batch(self, left: SampleBlock, right: SampleBlock) -> None:
        """Add a batch of variants. On the diagonal, `left` and `right` are the same."""
        self.n_variants += left.block.n_variants
        left_bits = pairs.transpose_planes(left.block.planes)
        right_bits = left_bits if self.diagonal else pairs.transpose_planes(right.block.planes)
        blocks = (left.block, right.block)
        bits = (left_bits, right_bits)
        if self.matrix not in OPPOSITE_WEIGHT:
            self._add_products("main", left, right, bits, self.diagonal)
        if self.matrix == IMPUTED:
            return
        row_missing = _count_plane(left.block, left_bits, UNCALLED)
        column_missing = _count_plane(right.block, right_bits, UNCALLED)
        self._add_margins("missing", row_missing, column_missing)
        if row_missing.any() and column_missing.any():
            self._add_counts("both missing", blocks, bits, UNCALLED, UNCALLED, 1)
        # A row's total excludes the variants at which the column is missing, and vice versa.
        adjusts_rows = column_missing.any()
        adjusts_columns = row_missing.any() and not self.diagonal
        if self.matrix == "cov":
            self._add_margins("total", _sum_values(left), _sum_values(right))
            if adjusts_rows:
                self._add_products(
                    "row excluded", left, _build_missing_indicator(right), bits, False
                )
            if adjusts_columns:
                self._add_products(
                    "column excluded", _build_missing_indicator(left), right, bits, False
                )
        elif self.matrix in OPPOSITE_WEIGHT:
            row_hets = _count_plane(left.block, left_bits, HET)
            self._add_margins("total", row_hets, _count_plane(right.block, right_bits, HET))
            self._add_counts("main", blocks, bits, HET, HET, -2)
            self._add_counts("main", blocks, bits, HIGH, HIGH, OPPOSITE_WEIGHT[self.matrix])
            if adjusts_rows:
                self._add_counts("row excluded", blocks, bits, HET, UNCALLED, 1)
            if adjusts_columns:
                self._add_counts("column excluded", blocks, bits, UNCALLED, HET, 1)

    def merge_sums(self, other: "PairSums") -> "PairSums":
        """Add the sums that another task computed for other variants."""
        self.n_variants += other.n_variants
        for name, term in other.sums.items():
            self._get_accumulator(name, term.dtype, term.shape)[:] += term
        return self

    def compute_tile(self) -> tuple[Floats, Ints]:
        """Return the similarities, NaN where undefined, and each pair's count of joint calls."""
        sums = self.sums
        if self.diagonal:
            for name in sums.keys() & {"main", "both missing"}:
                pairs.mirror_lower_triangle(sums[name])
            if "row excluded" in sums:
                sums["column excluded"] = np.ascontiguousarray(sums["row excluded"].T)
        call_counts: Any = np.int32(self.n_variants)
        if self.matrix != IMPUTED and (sums["row missing"].any() or sums["column missing"].any()):
            call_counts = call_counts - sums["row missing"] - sums["column missing"]
            call_counts += sums.get("both missing", 0)
        call_counts = np.broadcast_to(call_counts, self.shape)
        similarity = np.empty(self.shape, np.float32)
        with np.errstate(divide="ignore", invalid="ignore"):
            for start in range(0, len(similarity), ROWS_IN_CACHE):
                rows = slice(start, start + ROWS_IN_CACHE)
                similarity[rows] = self._evaluate_formula(rows, call_counts[rows])
        return similarity, call_counts

    def _evaluate_formula(self, rows: slice, n: Ints) -> Floats:
        sums = self.sums
        main = sums["main"][rows]
        if self.matrix in ("grm", IMPUTED):
            return main / n
        row_total, column_total = sums["row total"][rows], sums["column total"]
        if "row excluded" in sums:
            row_total = row_total - sums["row excluded"][rows]
        if "column excluded" in sums:
            column_total = column_total - sums["column excluded"][rows]
        if self.matrix == "cov":
            return (main - row_total * column_total / n) / (n - 1)
        if self.matrix == "ibs":
            return 1 - (main + row_total + column_total) / (2 * n)
        return compute_king(main + row_total + column_total, row_total, column_total)

    def _get_accumulator(self, name: str, dtype: Any, shape: tuple[int, ...]) -> Any:
        if name not in self.sums:
            self.sums[name] = np.zeros(shape, dtype)
        return self.sums[name]

    def _add_margins(self, name: str, by_row: Any, by_column: Any) -> None:
        self._get_accumulator(f"row {name}", by_row.dtype, (len(by_row), 1))[:, 0] += by_row
        self._get_accumulator(f"column {name}", by_column.dtype, by_column.shape)[:] += by_column

    def _add_counts(
        self, name: str, blocks: Any, bits: Any, row_plane: int, column_plane: int, weight: int
    ) -> None:
        out = self._get_accumulator(name, np.int32, self.shape)
        lower = self.diagonal and row_plane == column_plane
        left, right = blocks
        if len(left.planes):
            pairs.add_counts(bits[0], bits[1], row_plane, column_plane, weight, lower, out)
        if len(left.planes) == left.n_variants:
            return
        code_pairs = [(0, 2), (2, 0)]  # opposite homozygotes
        if row_plane != HIGH:
            code_pairs = [(CODE_OF_PLANE[row_plane], CODE_OF_PLANE[column_plane])]
        for x, y in code_pairs:
            pairs.add_list_products(left, right, weight * IS_CODE[x], IS_CODE[y], lower, out)

    def _add_products(
        self, name: str, left: SampleBlock, right: SampleBlock, bits: Any, lower: bool
    ) -> None:
        out = self._get_accumulator(name, np.float64, self.shape)
        dense = left.block.row >= 0
        if dense.any():
            gram.add_products(bits[0], bits[1], left.values[dense], right.values[dense], lower, out)
        if not dense.all():
            pairs.add_list_products(left.block, right.block, left.values, right.values, lower, out)


def compute_king(squared_distance: Ints, hets: Ints, other_hets: Ints) -> Floats:
    """Return KING-robust kinship, 1/2 - sum((x - y)²) / 4h, h being the smaller het count."""
    scales = [np.where(h > 0, 4 * h.astype(np.float32), np.nan) for h in (hets, other_hets)]
    return 0.5 - squared_distance.astype(np.float32) / np.minimum(*scales)


def _count_plane(block: Block, bits: Ints, plane: int) -> Ints:
    """Count each sample's variants on a plane of `by_sample`, including sparse variants."""
    sample_count = block.n_samples
    sparse = np.bincount(block.carriers, minlength=4 * sample_count)[CODE_OF_PLANE[plane] :: 4]
    dense = np.bitwise_count(bits[plane]).sum(axis=1, dtype=np.int32).reshape(-1)[:sample_count]
    return dense + sparse.astype(np.int32)


def _sum_values(sample_block: SampleBlock) -> Floats:
    return multiply_block_transposed(*sample_block, np.ones((len(sample_block.values), 1)))[:, 0]


def _build_missing_indicator(sample_block: SampleBlock) -> SampleBlock:
    return SampleBlock(
        sample_block.block, np.tile(np.eye(4)[MISSING], (len(sample_block.values), 1))
    )
