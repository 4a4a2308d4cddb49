"""LD pruning that keeps exactly the variants that PLINK 1.9's `--indep-pairwise` keeps."""

from typing import TYPE_CHECKING, Unpack

import numpy as np
from dask.delayed import Delayed, delayed

from popstrat_dask.exceptions import InputError, require_fraction
from popstrat_dask.execution.scheduler import compute_collections, stream_results
from popstrat_dask.genotypes.cohort import CohortLike, open_cohort
from popstrat_dask.genotypes.filters import Filters
from popstrat_dask.genotypes.names import stream_names
from popstrat_dask.genotypes.reader import ChunkReader
from popstrat_dask.genotypes.selection import Selection
from popstrat_dask.io.collisions import validate_output
from popstrat_dask.io.suffixes import PRUNE_SUFFIXES
from popstrat_dask.kernels import ld
from popstrat_dask.kernels.blocks import build_full_mask
from popstrat_dask.results.run_summary import build_attrs
from popstrat_dask.storage.staging import write_atomically
from popstrat_dask.typing import Bools, Floats, Ints, PathLike

if TYPE_CHECKING:
    import xarray as xr

MAX_WINDOW = 5_000
WARMUP_WINDOWS = 10  # scanned by a task before its own variants
DROP_REASON = "pruned for LD"


def prune(
    cohort: CohortLike,
    *,
    window: int = 50,
    step: int = 5,
    r2: float = 0.05,
    out: PathLike | None = None,
    **filters: Unpack[Filters],
) -> "xr.Dataset":
    """Remove variants until no two in a window have an r² above `r2`.

    Parameters
    ----------
    window, step
        The window's length and its shift, in selected variants.
    out
        Also write the names to ``{out}.prune.in`` and ``{out}.prune.out``.

    Returns
    -------
    Dataset
        `variant_kept` for each selected variant. Any analysis takes it as ``extract=``.
    """
    import xarray as xr

    if out is not None:
        validate_output("out", out, {"cohort": cohort, **filters}, PRUNE_SUFFIXES)
    validate_pruning_settings(window, step, r2)
    selection = open_cohort(cohort).select(**filters).resolve_selection()
    is_kept = compute_pruning_mask(selection, window, step, r2)
    if out is not None:
        _write_lists(selection, is_kept, out)
    return xr.Dataset(
        {"variant_kept": ("variants", is_kept)},
        coords=selection.variant_coords(),
        attrs=build_attrs(
            "prune",
            selection.take_variants(is_kept, DROP_REASON).summary_entries,
            {"window": window, "step": step, "r2": r2},
        ),
    )


def validate_pruning_settings(window: int, step: int, r2: float) -> None:
    """Raise if a pruning parameter is out of range."""
    require_fraction("r2", r2)
    if not 2 <= window <= MAX_WINDOW:
        raise InputError(f"window must be 2 to {MAX_WINDOW:,} variants, got {window}.")
    if not 1 <= step <= window:
        raise InputError(f"step must be 1 to {window} variants (the window), got {step}.")


def prune_selection(
    selection: Selection, window: int = 50, step: int = 5, r2: float = 0.05
) -> Selection:
    """Return the subset of `selection` that pruning keeps."""
    return selection.take_variants(compute_pruning_mask(selection, window, step, r2), DROP_REASON)


def compute_pruning_mask(selection: Selection, window: int, step: int, r2: float) -> Bools:
    """Return the mask of the variants that pruning keeps.

    The scan of a slice depends on earlier variants only through the state of one window, and
    converges quickly from a wrong state. So tasks run speculatively: each starts a few windows
    early, as if a chromosome began there. If its state at the boundary differs from the previous
    task's result, the slice is scanned again from the correct state.
    """
    validate_pruning_settings(window, step, r2)
    settings = ld.ScanSettings(window, step, float(r2))
    is_kept = np.ones(len(selection), bool)
    contig_starts = np.r_[0, np.flatnonzero(np.diff(selection.contig)) + 1]

    def find_window_start(row: int) -> int:
        """Return the first row of the earliest window that contains `row`."""
        start = contig_starts[contig_starts.searchsorted(row, "right") - 1]
        return int(start + step * max(0, -((start + window - 1 - row) // step)))

    def build_task(start: int, rows: slice, initial_state: Bools) -> Delayed:
        scanned = slice(start, rows.stop + 1)  # one extra row keeps the last window open
        segments = (slice(start, rows.start), rows)
        readers = [
            selection.build_reader(segment) for segment in segments if segment.start < segment.stop
        ]
        contig, maf = selection.contig[scanned], selection.maf[scanned]
        return delayed(_scan_windows)(settings, contig, maf, initial_state, *readers)

    def build_speculative_task(rows: slice) -> Delayed:
        warmup = min(WARMUP_WINDOWS * window, rows.stop - rows.start)
        return build_task(find_window_start(max(0, rows.start - warmup)), rows, np.empty(0, bool))

    slices = selection.split_into_slices(min_variants=4 * WARMUP_WINDOWS * window)
    results = stream_results(map(build_speculative_task, slices), "Pruning", len(slices))
    for rows, (assumed_state, final_state) in zip(slices, results, strict=True):
        start = find_window_start(max(0, rows.start - 1))
        state = is_kept[start : rows.start]
        if not np.array_equal(assumed_state[len(assumed_state) - len(state) :], state):
            ((_, final_state),) = compute_collections([build_task(start, rows, state)])
        is_kept[start : rows.stop] = final_state[start - rows.stop :]
    return is_kept


def _scan_windows(
    settings: ld.ScanSettings,
    contig: Ints,
    maf: Floats,
    initial_state: Bools,
    *readers: ChunkReader,
) -> tuple[Bools, Bools]:
    """Return the masks of kept variants before and after the last of `readers`."""
    is_kept = np.r_[initial_state, np.ones(len(maf) - len(initial_state), bool)]
    states = [initial_state[:0]]
    scan = None
    for reader in readers:
        for block, rows, sample_mask, _ in reader.read_views():
            scan = scan or ld.create_scan(settings, contig, maf, is_kept, block.planes.shape[2])
            mask = build_full_mask(block.n_samples) if sample_mask is None else sample_mask
            ld.advance_scan(scan, block, rows, mask)
        assert scan
        states.append(scan.get_kept_flags())
    return states[-2], states[-1]


def _write_lists(selection: Selection, is_kept: Bools, prefix: PathLike) -> None:
    with (
        write_atomically(f"{prefix}.prune.in") as kept_path,
        write_atomically(f"{prefix}.prune.out") as dropped_path,
        kept_path.open("w", encoding="utf-8") as kept_file,
        dropped_path.open("w", encoding="utf-8") as dropped_file,
    ):
        for rows, names in stream_names(selection):
            for file, mask in ((kept_file, is_kept[rows]), (dropped_file, ~is_kept[rows])):
                file.write("\n".join([*names[mask].tolist(), ""]))
