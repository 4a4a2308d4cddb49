"""File systems and URLs: resolve a location, and report storage failures as messages."""

import os
import re
from contextlib import suppress
from typing import Any

from fsspec import AbstractFileSystem
from fsspec.core import url_to_fs

from popstrat_dask.exceptions import InputError
from popstrat_dask.typing import PathLike

HTTP_IDLE_TIMEOUT = 300  # seconds without a connection or without data
# Query parameters that authorize a request without selecting the file: those of S3, Google Cloud
# Storage and CloudFront, then Azure's, then bearer tokens.
_SIGNATURE_PARAMETER = re.compile(
    r"(x-amz-.*|x-goog-.*|signature|expires|awsaccesskeyid|googleaccessid|policy|key-pair-id"
    r"|sig|s[eiprstv]|s(dd|ip|pr|rt)|sk(oid|tid|[estv])|(access_)?token)=",
    re.IGNORECASE,
)


def is_url(location: PathLike) -> bool:
    """Whether `location` has an fsspec protocol."""
    return "://" in os.fspath(location)


def is_http(location: PathLike) -> bool:
    """Whether `location` is an HTTP or HTTPS URL."""
    return os.fspath(location).startswith(("http://", "https://"))


def split_query(location: PathLike) -> tuple[str, str]:
    """Split an HTTP URL before its ``?``. In any other location ``?`` is part of the path."""
    name = os.fspath(location)
    path, separator, query = name.partition("?") if is_http(name) else (name, "", "")
    return path, separator + query


def strip_query(location: PathLike) -> str:
    """Return `location` without an HTTP query, so that it ends with the file's suffix."""
    return split_query(location)[0]


def strip_signature(location: PathLike) -> str:
    """Return a name that is equal for all signed URLs of one file."""
    path, query = split_query(location)
    parameters = [item for item in query[1:].split("&") if not _SIGNATURE_PARAMETER.match(item)]
    return f"{path}?{'&'.join(parameters)}" if any(parameters) else path


def is_io_error(error: BaseException) -> bool:
    """Whether `error` is a storage or network failure. Clients raise more types than OSError."""
    package = type(error).__module__.partition(".")[0]
    return isinstance(error, OSError) or package in ("aiohttp", "aiobotocore", "botocore")


def get_filesystem(location: PathLike) -> tuple[AbstractFileSystem, str]:
    """Return the file system of `location` and the path within it, without any request."""
    url = os.fspath(location)
    options: dict[str, Any] = {}
    if is_http(url):
        from aiohttp import ClientTimeout

        # The default limits a whole response to five minutes, which a large download exceeds.
        options["timeout"] = ClientTimeout(
            sock_connect=HTTP_IDLE_TIMEOUT, sock_read=HTTP_IDLE_TIMEOUT
        )
        # Normalizing the percent-encoding of a signed URL can invalidate its signature.
        options["encoded"] = strip_signature(url) != url
    return url_to_fs(url, **options)


def resolve_location(location: PathLike) -> tuple[AbstractFileSystem, str]:
    """Return the file system of a path or a URL, and the path within it, which need not exist.

    Raises
    ------
    InputError
        If the protocol is unknown or not installed, or the service refuses or does not answer.
    """
    url = os.fspath(location)
    if not is_url(url):
        return url_to_fs(url)
    # These back ends would quote the login, as a bucket's name, in their own errors.
    if re.search(r"\b(s3a?|gc?s)://[^/]*[:@]", url):
        raise InputError(
            f"The URL {url} contains a login. Remove it, and set credentials in the "
            "environment or in your provider's configuration."
        )
    try:
        fs, path = get_filesystem(url)
        with suppress(FileNotFoundError):
            _probe_path(fs, path)
    except Exception as error:  # each back end has errors of its own
        raise InputError(f"Cannot reach {url}: {str(error).rstrip('.')}.") from None
    return fs, path


def is_directory(filesystem: AbstractFileSystem, path: str) -> bool:
    """Whether `path` is a directory. Over HTTP, `isdir` alone would download any file."""
    with suppress(FileNotFoundError):
        if is_http(path) and filesystem.info(path).get("mimetype") != "text/html":
            return False
    return filesystem.isdir(path)


def list_files(filesystem: AbstractFileSystem, directory: str) -> set[str]:
    """List files at any depth. Some S3 servers also list directories, and keep emptied ones."""
    entries = filesystem.find(directory, detail=True)
    return {path for path, info in entries.items() if info["type"] == "file"}


def _probe_path(fs: AbstractFileSystem, path: str) -> None:
    """Request the metadata of `path`. FileNotFoundError means that it is absent."""
    try:
        fs.info(path)
    except PermissionError:  # a policy for `prefix/*` does not cover the key `prefix` itself
        fs.ls(path)
    except FileNotFoundError as error:
        # fsspec reports every HTTP failure as a missing file.
        cause = error.__cause__
        if not is_http(path) or cause is None:
            raise
        status = getattr(cause, "status", None)
        if status in (400, 401, 403) and split_query(path)[1]:
            raise PermissionError(
                f"HTTP status {status}. The URL's signature is invalid or has expired"
            ) from None
        if status in (403, 404):  # a bucket that forbids listing returns 403 for a missing key
            raise
        raise OSError(str(cause) or type(cause).__name__) from None
