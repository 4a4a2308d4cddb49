"""What a task reads: some variants of a selection, with their corrections."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd
import pyarrow as pa

from popstrat_dask.genotypes.block import GenotypeBlock
from popstrat_dask.genotypes.corrections import Correction, apply_correction
from popstrat_dask.genotypes.partitions import BlockView, Partition
from popstrat_dask.kernels import blocks
from popstrat_dask.kernels.blocks import Block
from popstrat_dask.typing import Bools, Floats, Ints


class ChunkReader:
    """The variants `rows[i]` of each `parts[i]`, for the samples of the bit mask `keep`.

    `count_ref` marks the variants whose minor allele is REF.
    """

    def __init__(
        self,
        parts: Sequence[Partition],
        rows: Sequence[Ints],
        keep: Ints | None,
        count_ref: Bools,
        corrections: Sequence[Correction],
    ) -> None:
        self.parts, self.rows, self.keep = parts, rows, keep
        self.count_ref, self.corrections = count_ref, corrections

    def read_views(self) -> Iterator[BlockView]:
        """Read one partition after another, copying only those that need a correction."""
        offset = 0
        for part, rows in zip(self.parts, self.rows, strict=True):
            stored = part.read_view(rows, self.keep)
            for correction in self.corrections:
                stored = apply_correction(stored, offset, correction)
            yield stored
            offset += len(rows)

    def read_calls(self) -> Block:
        """Read the calls of the selected samples, counting each variant's minor allele."""
        count_ref = np.split(self.count_ref, np.cumsum([len(rows) for rows in self.rows[:-1]]))
        return blocks.concatenate_blocks(
            list(map(BlockView.extract_block, self.read_views(), count_ref, strict=True))
        )

    def read_block(self) -> GenotypeBlock:
        """Read the calls of the selected samples as a chunk of a Dask array."""
        return GenotypeBlock(self.read_calls(), self.count_ref)

    def read_labels(self) -> pd.DataFrame:
        """Read `variant_id`, `ref` and `alt`."""
        tables = [
            table if len(rows) == len(table := part.read_labels()) else table.take(rows)
            for part, rows in zip(self.parts, self.rows, strict=True)
        ]
        return pa.concat_tables(tables).to_pandas(use_threads=False)

    def count_codes(self, *masks: Ints | None) -> list[Ints]:
        """Count the calls with 0, 1 and 2 ALT alleles and the missing ones, in (m, 4) arrays.

        There is one array for each of `masks`, a bit mask of the store's samples or None for all.
        """
        counts: list[list[Ints]] = [[] for _ in masks]
        for stored in self.read_views():
            counts_ref = stored.counts_ref[stored.rows, None]
            for parts, mask in zip(counts, masks, strict=True):
                codes = blocks.count_block_codes(stored.block, mask)[stored.rows]
                parts.append(np.where(counts_ref, codes[:, [2, 1, 0, 3]], codes))
        return [np.concatenate(parts) for parts in counts]

    def count_missing_calls(self) -> Floats:
        """Count the missing calls of each selected sample."""
        return self.read_block().count_missing_calls()
