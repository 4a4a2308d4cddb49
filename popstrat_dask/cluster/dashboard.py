"""Restrict Dask's HTTP servers, which have no authentication and run even with no dashboard."""

import secrets
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import dask
from distributed import Scheduler, SchedulerPlugin
from tornado.httputil import HTTPMessageDelegate, HTTPServerRequest
from tornado.routing import Router
from tornado.web import Application

LOOPBACK = "127.0.0.1"


@contextmanager
def configure_http(dashboard_port: int | None) -> Iterator[dict[str, Any]]:
    """Set Dask's configuration for a new cluster, and yield the options of its scheduler.

    Workers serve no route. The scheduler serves its routes only with a `dashboard_port`, and
    only under a URL prefix that is a random token.
    """
    config: dict[str, Any] = {"distributed.worker.http.routes": []}
    options: dict[str, Any] = {
        "dashboard": dashboard_port is not None,
        "dashboard_address": f"{LOOPBACK}:{dashboard_port or 0}",
    }
    if dashboard_port is None:
        config["distributed.scheduler.http.routes"] = []
        config["distributed.worker.profile.enabled"] = False
    else:
        token = secrets.token_hex(16)
        config["distributed.dashboard.link"] = f"{{scheme}}://{LOOPBACK}:{{port}}/{token}/status"
        options |= {"http_prefix": f"/{token}", "plugins": [TokenRouter(token)]}
    with dask.config.set(config):
        yield options


class TokenRouter(Router, SchedulerPlugin):
    """Answer 404 unless a path starts with `token`, which Dask's /sitemap.json would disclose."""

    def __init__(self, token: str) -> None:
        self.prefix = f"/{token}/".encode()
        self.empty_application = Application()

    async def start(self, scheduler: Scheduler) -> None:
        self.application = scheduler.http_application
        scheduler.http_server.request_callback = self
        link = dask.config.get("distributed.dashboard.link")
        scheme = "https" if scheduler.http_server.ssl_options else "http"
        url = link.format(scheme=scheme, port=scheduler.http_server.port)
        print(f"Dashboard: {url}", file=sys.stderr)  # not logged: the URL is a credential

    def find_handler(self, request: HTTPServerRequest, **kwargs: Any) -> HTTPMessageDelegate:
        if secrets.compare_digest(request.path.encode()[: len(self.prefix)], self.prefix):
            return self.application.find_handler(request, **kwargs)
        return self.empty_application.find_handler(request, **kwargs)
