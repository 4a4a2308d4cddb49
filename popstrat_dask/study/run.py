"""Run the steps of a study that are out of date, and keep the results of the others."""

import os
from collections import Counter
from collections.abc import Callable, Mapping
from inspect import signature
from pathlib import Path
from typing import Any

import pandas as pd
import xarray as xr

import popstrat_dask as ps
from popstrat_dask.exceptions import InputError
from popstrat_dask.execution.checkpoints import checkpoint
from popstrat_dask.io.collisions import validate_output_directory
from popstrat_dask.results.run_summary import Account, Metric, RunSummary
from popstrat_dask.simulation.synthetic import SyntheticCohort
from popstrat_dask.storage.filesystems import strip_query, strip_signature
from popstrat_dask.storage.fingerprints import (
    compute_source_digest,
    fingerprint_metadata,
    fingerprint_program,
    get_library_versions,
    hash_values,
)
from popstrat_dask.storage.output_directory import lock_output_directory, resolve_output_directory
from popstrat_dask.study.calls import OUTPUT_SUFFIXES
from popstrat_dask.study.columns import validate_columns
from popstrat_dask.study.directory import STEP_DIRECTORY, StudyDirectory, redact_values
from popstrat_dask.study.document import map_leaves
from popstrat_dask.study.inputs import InputFile
from popstrat_dask.study.page import write_page
from popstrat_dask.study.plan import Reference, Step, Study, read_study
from popstrat_dask.study.tables import add_result_attrs, gather_cells
from popstrat_dask.typing import PathLike

REPORT_ENTRY = "(report)"  # no step can have this name
TABLE_SUFFIX = ".parquet"
DATASET_SUFFIX = ".npz"


def run_study(
    file: PathLike,
    out: PathLike,
    *,
    settings: Mapping[str, Any] | None = None,
    seed: int | None = None,
    check: bool = False,
    on_step: Callable[[str], None] | None = None,
) -> pd.DataFrame:
    """Run every step of a study file that is not up to date in the directory `out`.

    A step runs again if its options, the contents of its input files, a step that it uses or
    the program has changed; an import ignores the program. A result is replaced only when its
    successor is complete.

    Parameters
    ----------
    file
        A YAML file, or a built-in study: "association", "rare-variant-paper" or
        "relatedness-paper".
    out
        A local directory for ``report.html``, ``tables/``, ``figures/``, each step's result in
        ``steps/``, and the record ``study.json``.
    settings
        Values that override the file's. Paths are relative to the working directory.
    seed
        Overrides the file's seed.
    check
        Only validate the file, its inputs and the columns that it names, and write nothing.
    on_step
        Called with the name of each step as it starts.

    Returns
    -------
    DataFrame
        A row for each `step`, with its `call`, its `status` ("made", "kept", "not made" or
        "checked"), and the `file` of its result for `load`, if it has one.

    Raises
    ------
    InputError
        If the file is invalid, with the line number and before any work starts; if the run would
        replace a file that it did not write; or if a step fails on its data.
    """
    root = resolve_output_directory(out).absolute()
    study = read_study(file, settings or {}, seed)
    for step in study.steps.values():
        paths = tuple(source.path for source in step.find_values(InputFile))
        validate_output_directory("out", root, {f"step {step.name}": paths})
    validate_columns(study)
    if check:
        return _summarize_run(study, root, dict.fromkeys(study.steps, "checked"), {})
    with lock_output_directory(root):
        runner = _StudyRunner(study, StudyDirectory(root, study.name))
        statuses = {name: runner.update_step(step, on_step) for name, step in study.steps.items()}
        runner.finish_run()
    return _summarize_run(study, root, statuses, runner.failures)


class _StudyRunner:
    """One run in one output directory.

    Attributes
    ----------
    keys
        For each step and the report, a hash of everything that determines its result.
    failures
        The error message of each optional step that failed.
    cached_results
        The results that have no file for `load`, by step.
    """

    def __init__(self, study: Study, directory: StudyDirectory) -> None:
        self.study = study
        self.directory = directory
        self.failures: dict[str, str] = {}
        self.cached_results: dict[str, Any] = {}
        steps = study.steps.values()
        paths = {p for step in steps for file in step.find_values(InputFile) for p in file.members}
        directory.validate_contents({step.stem for step in steps}, paths)
        self.input_fingerprints = {path: fingerprint_metadata(path) for path in paths}
        self.digests = {path: directory.digests.compute_digest(path) for path in sorted(paths)}
        self.keys: dict[str, str] = {}
        for step in steps:
            options = map_leaves(step.options, self._fingerprint_value)
            if step.call.name == "import_genotypes":  # a store outlives the code that wrote it
                self.keys[step.name] = hash_values(step.call.name, options)
                self._migrate_import_key(step, options)
            else:
                self.keys[step.name] = hash_values(fingerprint_program(), step.call.name, options)
        captions = [(step.name, step.caption) for step in steps]
        header = {"title": study.title, "seed": study.seed, "settings": study.settings}
        self.keys[REPORT_ENTRY] = hash_values(self.keys, captions, header, study.description)
        directory.header |= header | {
            "complete": False,
            "versions": get_library_versions(),
            "code": compute_source_digest(),
        }
        directory.write_record()

    def _migrate_import_key(self, step: Step, options: Any) -> None:
        """Update a key that also covers the program and libraries that the record names."""
        record = self.directory.previous_record
        versions = record.get("versions", {})
        code = [record.get("code"), *map(versions.get, ("numpy", "scipy", "pandas"))]
        entry = self.directory.entries.get(step.name, {})
        if entry.get("key") == hash_values(code, versions, step.call.name, options):
            entry["key"] = self.keys[step.name]

    def update_step(self, step: Step, on_step: Callable[[str], None] | None) -> str:
        """Run `step` unless its result is current, and return its status."""
        if self.directory.is_current(step.name, self.keys[step.name]):
            options = map_leaves(step.options, self._serialize_value)
            self.directory.entries[step.name]["options"] = options
            return "kept"
        failed_dependencies = sorted(step.dependencies & self.failures.keys())
        if failed_dependencies and step.call.function is not gather_cells:
            self.failures[step.name] = f"It needs {failed_dependencies[0]}, which was not made."
            return "not made"
        if on_step is not None:
            on_step(step.name)
        try:
            # Kept until the run ends, so that an import or a scan that is killed resumes.
            name = f"{self.keys[step.name]}-{step.stem}"
            staging_directory = self.directory.make_staging_directory(name, resume=True)
            (staging_directory / STEP_DIRECTORY).mkdir(exist_ok=True)
            with checkpoint(staging_directory / "tasks"):
                result = self._call_function(step, staging_directory)
        except InputError as error:
            if not step.optional:
                raise InputError(f"{step.location}: step {step.name} failed. {error}") from error
            self.failures[step.name] = str(error)
            return "not made"
        self._save_result(step, result, staging_directory)
        return "made"

    def finish_run(self) -> None:
        """Write the tables, the figures and the report, and mark the record as complete."""
        directory = self.directory
        failures = redact_values(self.failures)
        directory.invalidate_results(self.failures)
        is_current = directory.is_current(REPORT_ENTRY, self.keys[REPORT_ENTRY])
        if not is_current or directory.entries[REPORT_ENTRY].get("not made") != failures:
            staging_directory = directory.make_staging_directory("report", resume=False)
            entries = {n: entry for n, entry in directory.entries.items() if n not in failures}
            write_page(staging_directory, self.study, self.load_result, entries, failures)
            self._validate_inputs_unchanged()
            entry = {"key": self.keys[REPORT_ENTRY], "not made": failures}
            directory.publish_result(REPORT_ENTRY, entry, staging_directory)
        directory.remove_results(directory.entries.keys() - self.keys)
        directory.header["complete"] = True
        directory.write_record()

    def load_result(self, name: str) -> Any:
        """Return a current step's result. A saved one is read from its file, as in a later run."""
        step = self.study.steps[name]
        if result_file := _find_result_file(self.directory.root, step):
            return ps.load(result_file)
        if name not in self.cached_results:
            self.cached_results[name] = self._restore_result(step)
        return self.cached_results[name]

    def _restore_result(self, step: Step) -> Any:
        entry = self.directory.entries[step.name]
        path = _get_output_path(self.directory.root, step)
        if not entry["files"]:  # a selection or a figure, which is fast to compute
            return self._call_function(step, self.directory.root)
        if step.call.result_type is SyntheticCohort:
            causal_gene = RunSummary.from_attrs(entry["attrs"]).causal_gene
            assert causal_gene is not None
            cohort = ps.open_cohort(path / "cohort.vcz")
            return SyntheticCohort(cohort, path / "samples.tsv", path / "genes.bed", causal_gene)
        return ps.open_cohort(path) if step.call.output_parameter == "store" else path

    def _call_function(self, step: Step, root: Path) -> Any:
        arguments = map_leaves(step.options, self._resolve_value)
        if step.call.output_parameter:
            arguments[step.call.output_parameter] = _get_output_path(root, step)
            if "overwrite" in signature(step.call.function).parameters:
                arguments["overwrite"] = True  # a killed run may have left an unpublished result
        return step.call.function(**arguments)

    def _save_result(self, step: Step, result: Any, staging_directory: Path) -> None:
        self._validate_inputs_unchanged()
        if isinstance(result, xr.Dataset):
            ps.save(result, _get_output_path(staging_directory, step, DATASET_SUFFIX))
        elif isinstance(result, pd.DataFrame):
            table = result if "kind" in result.attrs else add_result_attrs(result, {})
            ps.save(table, _get_output_path(staging_directory, step, TABLE_SUFFIX))
        elif not step.call.output_parameter:
            self.cached_results[step.name] = result
        # An optional step that now succeeds changes the grids that were gathered without it.
        affected_steps = {step.name}
        for other_step in self.study.steps.values():
            if other_step.dependencies & affected_steps:
                affected_steps.add(other_step.name)
        self.directory.invalidate_results([*affected_steps - {step.name}, REPORT_ENTRY])
        entry = {
            "key": self.keys[step.name],
            "call": step.call.name,
            "options": map_leaves(step.options, self._serialize_value),
            "attrs": redact_values(_extract_attrs(step, result)),
        }
        self.directory.publish_result(step.name, entry, staging_directory)

    def _validate_inputs_unchanged(self) -> None:
        for path, fingerprint in self.input_fingerprints.items():
            if fingerprint_metadata(path) != fingerprint:
                raise InputError(f"{path} changed while the study ran. Run it again.")

    def _fingerprint_value(self, value: Any) -> Any:
        if isinstance(value, Reference):
            return [self.keys[value.step], value.attribute]
        if isinstance(value, InputFile):
            names = [os.path.basename(strip_query(path)) for path in (value.path, *value.members)]
            return [*names, *(self.digests[path] for path in value.members)]
        return value

    def _resolve_value(self, value: Any) -> Any:
        if isinstance(value, Reference):
            result = None if value.step in self.failures else self.load_result(value.step)
            return getattr(result, value.attribute) if value.attribute else result
        return value.path if isinstance(value, InputFile) else value

    def _serialize_value(self, value: Any) -> Any:
        if isinstance(value, Reference):
            return f"${value.step}.{value.attribute}" if value.attribute else f"${value.step}"
        if isinstance(value, InputFile):
            return {strip_signature(path): self.digests[path] for path in value.members}
        return value


def _get_output_path(root: Path, step: Step, suffix: str | None = None) -> Path:
    """Return the path that a step's function writes to, or that of its file with `suffix`."""
    suffix = suffix or OUTPUT_SUFFIXES.get(step.call.output_parameter or "", "")
    return root / STEP_DIRECTORY / (step.stem + suffix)


def _find_result_file(root: Path, step: Step) -> Path | None:
    paths = (_get_output_path(root, step, suffix) for suffix in (TABLE_SUFFIX, DATASET_SUFFIX))
    return next(filter(Path.exists, paths), None)


def _extract_attrs(step: Step, result: Any) -> dict[str, Any]:
    """Return the attributes of `result` that the record and the report contain."""
    if isinstance(result, SyntheticCohort):
        return Account.from_entries(
            {**result.cohort.account, Metric.CAUSAL_GENE: result.causal_gene}
        ).to_attrs()
    if hasattr(result, "attrs"):
        return {
            key: result.attrs[key]
            for key in ("kind", "account", "run_summary", "settings")
            if key in result.attrs
        }
    if isinstance(result, Account):
        return result.to_attrs()
    if isinstance(result, float):
        return Account.from_entries({step.call.name: result}).to_attrs()
    return result.account.to_attrs() if isinstance(result, ps.Cohort) else {"account": {}}


def _summarize_run(
    study: Study, root: Path, statuses: dict[str, str], failures: dict[str, str]
) -> pd.DataFrame:
    rows = []
    for name, step in study.steps.items():
        result_file = _find_result_file(root, step) if statuses[name] in ("made", "kept") else None
        rows.append((name, step.call.name, statuses[name], result_file))
    table = pd.DataFrame(rows, columns=["step", "call", "status", "file"])
    counts = {f"steps {status}": n for status, n in Counter(statuses.values()).most_common()}
    reasons = {f"not made: {name}": reason for name, reason in failures.items()}
    add_result_attrs(table, {**counts, **reasons})
    table.attrs["settings"] = redact_values(study.settings | {"seed": study.seed})
    return table
