"""Time whole-genome work on worker processes with capped memory, stage by stage. Needs Linux.

python -m benchmarks.scale genome --fraction 0.1 --workers 2
"""

import os
import re
import shutil
import time
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import click
import numpy as np
import pandas as pd

import popstrat_dask as ps
from benchmarks.synthetic_bed import ARRAY, POPULATIONS, SEQUENCED, write_bed
from popstrat_dask.execution.scheduler import compute_collections

# Samples, variants and fractions of the MAF classes.
JOBS = {"genome": (40_000, 2_000_000, SEQUENCED), "pca": (200_000, 100_000, ARRAY)}
WINDOW = ps.Windows(40, unit="variants")


def reset_peak():
    Path("/proc/self/clear_refs").write_text("5")


def read_peak_mb():
    """Return this process's highest resident memory since `reset_peak`."""
    return (
        int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 // 10**6
    )


class StageRecorder:
    """Appends a row to `out` for each stage. The client's process also runs the scheduler."""

    def __init__(self, out, label, client=None):
        self.out, self.label, self.client = out, label, client

    def run_on_workers(self, function):
        return list(self.client.run(lambda: function()).values()) if self.client else []

    @contextmanager
    def record_stage(self, name):
        """Time a `with` block, which may append notes on its result to the yielded list."""
        self.run_on_workers(reset_peak)
        reset_peak()
        workers_cpu_start = sum(self.run_on_workers(time.process_time))
        client_cpu_start = time.process_time()
        initial_pids = set(self.run_on_workers(os.getpid))
        notes = []
        start = time.perf_counter()
        yield notes
        row = self.label | {
            "stage": name,
            "seconds": round(time.perf_counter() - start, 2),
            "workers_cpu_s": round(
                sum(self.run_on_workers(time.process_time)) - workers_cpu_start, 2
            ),
            "client_cpu_s": round(time.process_time() - client_cpu_start, 2),
            "worker_mb": max(self.run_on_workers(read_peak_mb), default=None),
            "client_mb": read_peak_mb(),
            "workers_lost": len(initial_pids - set(self.run_on_workers(os.getpid))),
            "found": "; ".join(notes),
        }
        if self.out:
            pd.DataFrame([row]).to_csv(
                self.out, sep="\t", index=False, mode="a", header=not self.out.exists()
            )
            click.echo("  ".join(f"{column}={value}" for column, value in row.items()))


def prepare_genotypes(work, n_samples, n_variants, job):
    """Return the path of a .bed, which is made once."""
    prefix = work / f"{job}-{n_samples}x{n_variants}"
    if not Path(f"{prefix}.fam").exists():  # it is written last
        write_bed(prefix, n_samples, n_variants, JOBS[job][2])
    return Path(f"{prefix}.bed")


def run_stages(job, bed, recorder):
    """Run the stages of a job. Each reopens the store, as a command would."""
    store = bed.with_suffix(".vcz")
    for path_to_remove in store, Path(f"{store}.importing"):
        shutil.rmtree(path_to_remove, ignore_errors=True)
    with recorder.record_stage("import") as notes:
        samples = ps.import_genotypes(bed, store).samples
    file_sizes = [path.stat().st_size for path in store.rglob("*") if path.is_file()]
    if job == "genome":
        with recorder.record_stage("MAF classes") as notes:
            counts = ps.maf_classes(store)["n_variants"].to_series()
            notes += [f"{n} {name}" for name, n in counts.items()]
        with recorder.record_stage("pruning") as notes:
            notes.append(f"{ps.prune(store).attrs['account']['variants used']} kept")
    with recorder.record_stage("PCA") as notes:
        pcs = ps.pca(store, prune=job == "genome")
        notes.append(f"{pcs.sizes['variants']} variants")
        notes.append("eigenvalues {:.6g} to {:.6g}".format(*pcs["eigenvalue"].values[[0, -1]]))
    if job == "genome":
        # A trait that differs between the populations and has no genetic cause.
        population = np.arange(len(samples)) * POPULATIONS // len(samples)
        status = np.random.default_rng(0).random(len(samples)) < 0.2 + 0.1 * (population < 3)
        with recorder.record_stage("window scan") as notes:
            pheno = samples.assign(status=status)
            account = ps.region_tests(store, WINDOW, pheno=pheno, trait="status", pcs=pcs).attrs
            account = account["account"]
            notes += [f"{k} {v}" for k, v in account.items() if re.match("lambda|regions t", k)]
    shutil.rmtree(store)
    return f"The store had {len(file_sizes):,} files of {sum(file_sizes) / 1e9:.2f} GB."


def time_task_graphs(work, out, fraction):
    """Build every task of a pass over 100 million variants, and of a million replicates."""
    store = work / "graphs.vcz"
    cohort = ps.import_genotypes(
        prepare_genotypes(work, 1000, 2000, "genome"), store, overwrite=True
    )
    n_variants, n_samples, partition_size = int(10**8 * fraction), 40_000, 2**29 // 40_000
    # Building tasks reads only counts, so the repeated counts of a small store suffice.
    small = cohort.count_all_variants()
    table = {name: np.resize(column, n_variants) for name, column in small.table.items()}
    for name in "alt", "alleles", "missing":
        table[name] *= n_samples // small.n_samples
    offsets = np.append(np.arange(0, n_variants, partition_size), n_variants)
    cohort.store.bounds, cohort.store.infos = (
        offsets.tolist(),
        cohort.store.infos[:1] * len(offsets),
    )
    label = {"job": "graphs", "samples": n_samples, "variants": n_variants, "workers": 0}
    with StageRecorder(out, label).record_stage("tasks of a pass") as notes:
        large_selection = replace(
            small,
            sample_rows=np.arange(n_samples),
            table=table,
            offsets=offsets,
            index=np.arange(n_variants),
        )
        notes.append(f"{len(large_selection.map_calls(len))} tasks")
    del large_selection, table

    from popstrat_dask.simulation import simulate

    def count_tasks(tasks, description, total, key):
        tasks = list(tasks)
        notes.append(f"{len(tasks)} tasks, of which the first was run")
        return compute_collections(tasks[:1])

    replicates = int(10**6 * fraction)
    simulate.stream_with_checkpoints = count_tasks
    label |= {"samples": small.n_samples, "variants": len(small)}
    ps.simulate(store, "1:1-1000", replicates=1, heritability=0)  # compiles
    with StageRecorder(out, label).record_stage(f"tasks of {replicates} replicates") as notes:
        ps.simulate(store, "1:1-1000", replicates=replicates, heritability=0)


@click.command(help=__doc__)
@click.argument("job", type=click.Choice([*JOBS, "graphs"]))
@click.option("--fraction", default=1.0, help="The fraction of the variants, or of the replicates.")
@click.option("--samples", type=int, help="Overrides the job's sample count.")
@click.option("--workers", default=2, help="Processes, each with one thread.")
@click.option("--memory", default="2GB", help="The memory limit per worker.")
@click.option("--work", type=Path, default="benchmarks/work/scale", help="For the genotypes.")
@click.option("--out", type=Path, default="benchmarks/work/scale.tsv", help="Rows are appended.")
def main(job, fraction, samples, workers, memory, work, out):
    for directory in work, out.parent:
        directory.mkdir(parents=True, exist_ok=True)
    if job == "graphs":
        return time_task_graphs(work, out, fraction)
    n_samples, n_variants = samples or JOBS[job][0], int(JOBS[job][1] * fraction)
    bed, small = (
        prepare_genotypes(work, n_samples, n_variants, job),
        prepare_genotypes(work, 600, 3000, job),
    )
    label = {"job": job, "samples": n_samples, "variants": n_variants, "workers": workers}
    with ps.connect({"kind": "local", "workers": workers, "memory": memory}) as client:
        run_stages(job, small, StageRecorder(None, label, client))  # compiles the kernels
        click.echo(run_stages(job, bed, StageRecorder(out, label, client)))


if __name__ == "__main__":
    main()
