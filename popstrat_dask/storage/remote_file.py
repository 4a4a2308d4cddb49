"""Read a file at an fsspec URL, also from an HTTP server without range requests."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from popstrat_dask.exceptions import redact_credentials
from popstrat_dask.storage.filesystems import get_filesystem, is_http, is_io_error

SKIP_BYTES = 2**22  # discarded per read while a stream advances to an offset


def open_remote(url: str, *, sequential: bool) -> Any:
    """Open `url` as a seekable binary file. It reads ahead only if `sequential`."""
    file = RemoteFile(url, sequential=sequential)
    return io.BufferedReader(file) if sequential else file


class RemoteFile(io.RawIOBase):
    """A remote file whose failures are OSErrors without credentials in their messages.

    Attributes
    ----------
    is_streaming
        Whether it reads one HTTP response from offset 0, so that a backward seek downloads the
        file again. It does if `sequential`, or once the server has ignored a range request.
    """

    def __init__(self, url: str, *, sequential: bool) -> None:
        self._url, self._offset = url, 0
        self._file: Any = None
        self._fs, self._path = get_filesystem(url)
        self.is_streaming = sequential and is_http(url)
        with self._translate_errors():
            self._reopen_file("readahead" if sequential else "none")

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if whence == os.SEEK_END:
            offset += self._get_size()
        elif whence == os.SEEK_CUR:
            offset += self._offset
        self._offset = offset
        return offset

    def readinto(self, buffer: Any) -> int:
        view, byte_count = memoryview(buffer), 0
        with self._translate_errors():
            while byte_count < len(view) and (data := self._read_bytes(len(view) - byte_count)):
                view[byte_count : byte_count + len(data)] = data
                byte_count += len(data)
                self._offset += len(data)
        return byte_count

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
        super().close()

    def _reopen_file(self, cache_type: str = "none") -> None:
        if self._file is not None:
            self._file.close()
        options = {"block_size": 0} if self.is_streaming else {"cache_type": cache_type}
        self._file = self._fs.open(self._path, "rb", **options)

    def _read_bytes(self, max_bytes: int) -> bytes:
        if not self.is_streaming:
            try:
                self._file.seek(self._offset)
                return self._file.read(max_bytes)
            except ValueError:  # fsspec's error for a server without range requests
                if not is_http(self._url):
                    raise
            self.is_streaming = True
            self._reopen_file()
        if self._file.tell() > self._offset:
            self._reopen_file()
        while gap := self._offset - self._file.tell():
            if not self._file.read(min(gap, SKIP_BYTES)):
                return b""
        return self._file.read(max_bytes)

    def _get_size(self) -> int:
        with self._translate_errors():
            size = self._fs.size(self._path)
        if size is not None:
            return size
        while self.read(SKIP_BYTES):  # the server sends no Content-Length
            pass
        return self._offset

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not is_io_error(error):
                raise
            cause = error
            if is_http(self._url) and isinstance(error, FileNotFoundError):
                cause = error.__cause__ or error  # type: ignore[assignment]
            is_missing = isinstance(cause, FileNotFoundError)
            error_type = FileNotFoundError if is_missing else OSError
            reason = "no such file" if is_missing else str(cause) or type(cause).__name__
            raise error_type(redact_credentials(f"reading {self._url} failed: {reason}")) from None
