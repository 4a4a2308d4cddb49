"""A study's output directory, and the record of the files that each step wrote in it."""

import os
import shutil
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

from popstrat_dask.exceptions import InputError, redact_credentials
from popstrat_dask.report.page import FIGURES_DIRECTORY, REPORT_FILE_NAME
from popstrat_dask.storage.fingerprints import DigestCache
from popstrat_dask.storage.output_directory import (
    WORKING_DIRECTORY,
    read_directory_record,
    replace_files,
    validate_ownership,
    write_directory_record,
)

FORMAT_VERSION = 1
RECORD_NAME = "study.json"
STEP_DIRECTORY = "steps"
TABLE_DIRECTORY = "tables"


class StudyDirectory:
    """The results of one study. The caller holds `lock_output_directory(root)`.

    Attributes
    ----------
    entries
        By step: its `key`, the digests of its `files`, and its call and options. The key is None
        if the result is out of date.
    header
        The record's other entries.
    previous_record
        The record as it was read.
    """

    def __init__(self, root: Path, study_name: str) -> None:
        self.root = root
        self.previous_record = _read_record(root / RECORD_NAME, study_name)
        self.entries: dict[str, dict[str, Any]] = self.previous_record.get("steps", {})
        self.digests = DigestCache(self.previous_record.get("digests", {}))
        self.header: dict[str, Any] = {"format": FORMAT_VERSION, "study": study_name}

    def validate_contents(self, stems: Collection[str], input_paths: Iterable[str]) -> None:
        """Raise `InputError` if a run could replace an input or a file that it did not write."""
        recorded_names = {name for entry in self.entries.values() for name in entry["files"]}
        for input_path in input_paths:
            for name in recorded_names:
                if Path(input_path).resolve().is_relative_to((self.root / name).resolve()):
                    raise InputError(
                        f"The input {input_path} is a result of this study, which a run may "
                        "replace. Move it, or choose another output directory."
                    )
        self._validate_existing(
            name
            for name, path in _list_results(self.root).items()
            if name in recorded_names
            or name == REPORT_FILE_NAME
            or path.name.partition(".")[0] in stems
        )

    def is_current(self, step_name: str, key: str) -> bool:
        """Whether the step's result has `key` and all of its files."""
        entry = self.entries.get(step_name, {})
        if entry.get("key") != key:
            return False
        return all((self.root / name).exists() for name in entry["files"])

    def invalidate_results(self, step_names: Iterable[str]) -> None:
        """Mark the results of steps as out of date. Their files stay until they are replaced."""
        for step_name in self.entries.keys() & step_names:
            self.entries[step_name]["key"] = None

    def remove_results(self, step_names: Collection[str]) -> None:
        """Remove the files and the entries of steps, and write the record."""
        old_names = self._validate_existing(
            {name for step_name in step_names for name in self.entries[step_name]["files"]}
        )
        for step_name in step_names:
            del self.entries[step_name]
        replace_files(self.root, old_names, {}, self.write_record)

    def make_staging_directory(self, name: str, resume: bool) -> Path:
        """Return a directory to write in. With `resume` it keeps an interrupted run's files."""
        directory = self.root / WORKING_DIRECTORY / name
        if not resume:
            shutil.rmtree(directory, ignore_errors=True)
        directory.mkdir(parents=True, exist_ok=True)
        return directory

    def publish_result(self, step_name: str, entry: dict[str, Any], source: Path) -> None:
        """Replace a step's result by the files in `source`, which has this directory's layout."""
        new_files = _list_results(source)
        previous_digests = self.entries.get(step_name, {}).get("files", {})
        old_names = self._validate_existing({*new_files, *previous_digests})
        # A step that was renamed, such as a cell of a grid, may have had the same file names.
        for other_name, other_entry in self.entries.items():
            for name in other_entry["files"].keys() & new_files:
                del other_entry["files"][name]
                self.invalidate_results([other_name])
        digests = {name: self.digests.compute_digest(path) for name, path in new_files.items()}
        self.entries[step_name] = entry | {"files": digests}
        replace_files(self.root, old_names, new_files, self.write_record)

    def write_record(self) -> None:
        """Save the record, without the credentials of any URL in it."""
        record = self.header | {"steps": self.entries, "digests": self.digests.used_entries}
        write_directory_record(self.root / RECORD_NAME, redact_values(record))

    def _validate_existing(self, names: Iterable[str]) -> list[str]:
        """Return those of `names` that exist. Raise `InputError` unless all match the record."""
        digests = dict(item for entry in self.entries.values() for item in entry["files"].items())
        existing_names = sorted(name for name in names if os.path.lexists(self.root / name))
        for name in existing_names:
            validate_ownership(self.root / name, digests.get(name), self.digests.compute_digest)
        return existing_names


def redact_values(value: Any) -> Any:
    """Convert a nested value to JSON types, and redact the credentials of every URL in it."""
    if isinstance(value, dict):
        return {redact_credentials(str(key)): redact_values(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [redact_values(item) for item in value]
    if hasattr(value, "tolist"):
        return redact_values(value.tolist())
    return (
        value if value is None or isinstance(value, int | float) else redact_credentials(str(value))
    )


def _read_record(path: Path, study_name: str) -> dict[str, Any]:
    if not os.path.lexists(path):
        return {}
    with read_directory_record(path, "format", FORMAT_VERSION) as record:
        for entry in record["steps"].values():
            for name in map(Path, dict(entry["files"])):
                if name.is_absolute() or ".." in name.parts or not name.parts:
                    raise KeyError(name)
        if record["study"] != study_name:
            raise InputError(
                f"{path.parent} contains the study {record['study']!r}, not {study_name!r}. "
                "Choose another output directory."
            )
        return record


def _list_results(root: Path) -> dict[str, Path]:
    """Map relative to full paths, for the report and the subdirectories' visible entries."""
    paths = [root / REPORT_FILE_NAME] if os.path.lexists(root / REPORT_FILE_NAME) else []
    for directory in (FIGURES_DIRECTORY, STEP_DIRECTORY, TABLE_DIRECTORY):
        paths += sorted((root / directory).glob("[!.]*"))
    return {path.relative_to(root).as_posix(): path for path in paths}
