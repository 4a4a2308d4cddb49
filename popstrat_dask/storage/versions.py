"""Validation of a stored file's format version."""

from popstrat_dask.exceptions import InputError


def validate_version(name: object, version: int, max_version: int) -> None:
    """Raise `InputError` if the file `name` has a format `version` later than `max_version`."""
    if version > max_version:
        raise InputError(
            f"{name} has format version {version}, and this release reads up to {max_version}. "
            "Upgrade popstrat."
        )
