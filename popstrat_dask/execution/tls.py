"""Keep the failure of one TLS connection from closing the others.

CPython leaves a failed write in OpenSSL's per-thread error queue, and reports it for the next read
on any socket: https://github.com/python/cpython/issues/148594. Dask serves all its connections
from one thread, so a killed worker could disconnect the client from the scheduler.
"""

import ssl
from contextlib import suppress

from tornado.iostream import IOStream, SSLIOStream


def isolate_tls_errors() -> None:
    """Clear OpenSSL's error queue whenever a TLS stream of this process closes. Idempotent."""
    SSLIOStream.close_fd = _close_and_clear_errors  # type: ignore[method-assign]


def _close_and_clear_errors(self: IOStream) -> None:
    IOStream.close_fd(self)
    with suppress(ssl.SSLError):  # `ssl` has no call for this, but a rejected cipher list does it
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).set_ciphers("none")
