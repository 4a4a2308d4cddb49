"""python -m benchmarks: time benchmark rows on cohort shapes, each in a separate process."""

import multiprocessing
import os
import sys
import traceback
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import click
import pandas as pd

from benchmarks.cohorts import SHAPES, Case, Shape
from benchmarks.harness import load_rows, run_row

COLUMNS = (
    "row shape threads avx512 call_s command_s command_mb peer peer_s peer_mb ratio command_ratio "
    "target agreement limit limit_rate limit_s title"
)
HASWELL_ENVIRONMENT = {
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "",
    "OPENBLAS_CORETYPE": "Haswell",
    "NPY_DISABLE_CPU_FEATURES": "X86_V4 AVX512_ICL AVX512_SPR",
}


@click.command(context_settings={"show_default": True})
@click.option("--rows", default="all", help=f"Comma-separated, from: {', '.join(load_rows())}.")
@click.option("--shapes", default="main", help=f"Comma-separated, from: {', '.join(SHAPES)}.")
@click.option("--bfile", type=Path, help="Also time your own PLINK 1 files, as the shape `own`.")
@click.option("--threads", default="1", help="Comma-separated thread counts.")
@click.option("--avx512/--no-avx512", default=True, help="Disable to emulate a Haswell CPU.")
@click.option("--repeats", default=3, help="Maximum number of runs per median.")
@click.option("--work", default=Path(__file__).parent / "work", help="Cohort and result directory.")
def main(rows, shapes, bfile, threads, avx512, repeats, work):
    """Time each feature against its peer. Exit with status 1 if a row fails or results differ."""
    for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
        os.environ.pop(name, None)
    if not avx512:
        os.environ.update(HASWELL_ENVIRONMENT)
    os.environ["PATH"] = os.pathsep.join([os.environ["PATH"], str(Path(sys.executable).parent)])
    selected_shapes = {name: SHAPES[name] for name in shapes.split(",") if name}
    if bfile:
        selected_shapes["own"] = Shape(bfile=bfile.resolve())
    Path(work).mkdir(parents=True, exist_ok=True)
    results = Path(work, "results.tsv")
    failed = False
    for shape in selected_shapes:
        for name in load_rows() if rows == "all" else rows.split(","):
            for thread_count in threads.split(","):
                os.environ["OPENBLAS_NUM_THREADS"] = os.environ["OMP_NUM_THREADS"] = thread_count
                case = Case(shape, selected_shapes[shape], work, int(thread_count))
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                    try:
                        record = pool.submit(run_row, name, case, repeats).result()
                    except Exception:
                        click.echo(f"{name} on {shape} FAILED\n{traceback.format_exc()}")
                        record, failed = None, True
                if record:
                    table = pd.DataFrame([record | {"avx512": avx512}], columns=COLUMNS.split())
                    options = {"sep": "\t", "index": False, "float_format": "%.4g"}
                    table.to_csv(results, mode="a", header=not results.exists(), **options)
                    fields = table.drop(columns=["title", "avx512"]).dropna(axis=1).iloc[0]
                    click.echo("  ".join(f"{k}={_format_value(v)}" for k, v in fields.items()))
    click.echo(f"Appended to {results}")
    sys.exit(failed)


def _format_value(value):
    return f"{value:.3g}" if isinstance(value, float) else value


if __name__ == "__main__":
    main()
