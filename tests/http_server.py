"""HTTP servers on loopback."""

import hashlib
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@contextmanager
def serve_http(handler, **attributes):
    """Run a server with `attributes`, and yield it. Its address is `server.url`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        vars(server).update(attributes, url=f"http://127.0.0.1:{server.server_port}")
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()


def serve_directory(directory, *, ranges="supported", secret=None):
    """Serve the files of `directory`.

    `ranges` is "supported", "ignored", "declined" (Accept-Ranges: none) or "no length". With a
    `secret`, a request needs the query of `sign_url`. The server drops the connection halfway
    through an unranged response for any name in `server.interrupted_files`.
    """
    return serve_http(
        FileHandler, directory=directory, ranges=ranges, secret=secret, interrupted_files=set()
    )


def sign_url(server, name):
    """Return a URL that is valid for one file, for GET only, and until the secret changes."""
    return f"{server.url}/{name}?X-Amz-Expires=60&X-Amz-Signature={server.secret}%2F{name}.sig"


class FileHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        name = self.path[1:].partition("?")[0]
        is_signed = self.command == "GET" and server.url + self.path == sign_url(server, name)
        if server.secret and not is_signed:
            return self.send_error(403)
        if not (server.directory / name).is_file():
            return self.send_error(404)
        content = (server.directory / name).read_bytes()
        etag = hashlib.sha256(content).hexdigest()
        is_ranged = server.ranges == "supported" and "Range" in self.headers
        if is_ranged:
            first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
            content = content[first : last + 1]
        self.send_response(206 if is_ranged else 200)
        self.send_header("ETag", etag)
        if server.ranges != "no length":
            self.send_header("Content-Length", len(content))
        if server.ranges == "declined":
            self.send_header("Accept-Ranges", "none")
        self.end_headers()
        if name in server.interrupted_files and not is_ranged:
            content = content[: len(content) // 2]
        if self.command == "GET":
            with suppress(ConnectionError):
                self.wfile.write(content)
        return None

    def do_HEAD(self):
        self.do_GET()

    def log_message(self, *args):
        pass
