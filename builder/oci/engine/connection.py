"""Reaching Docker or Podman through the docker SDK, and reading what it holds."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import docker
import docker.errors
import requests
import urllib3

from builder.oci.engine.ssh import SshLink
from builder.support.errors import DayzeroError, Unavailable
from builder.support.secrets import redact
from builder.support.settings import connect_timeout, engine_host

LONG_CALL_SECONDS = 6 * 3600
SDK_ERRORS = (docker.errors.DockerException, requests.RequestException, urllib3.exceptions.HTTPError)


def _default_host() -> str | None:
    sockets = ["/var/run/docker.sock", "~/.docker/run/docker.sock", "/run/podman/podman.sock"]
    if runtime := os.environ.get("XDG_RUNTIME_DIR"):
        sockets += [f"{runtime}/docker.sock", f"{runtime}/podman/podman.sock"]
    return next((f"unix://{path}" for path in map(os.path.expanduser, sockets) if os.path.exists(path)), None)


class Connection:
    def __init__(self, host: str | None = None) -> None:
        found = host or engine_host() or _default_host()
        advice = "start Docker, or `podman system service`, and set DOCKER_HOST to its socket"
        if not found:
            raise Unavailable("no Docker or Podman socket was found", hint=advice)
        self.link = SshLink(found) if found.startswith("ssh://") else None
        self.host = redact(found)
        if self.link:
            advice = "check that the user may open the engine's socket there; name another as ssh://HOST/PATH"
        with self.failing_as(Unavailable, "connect", advice):
            if self.link:
                environment = {"DOCKER_HOST": f"unix://{self.link.socket}"}
            else:
                environment = {**os.environ, "DOCKER_HOST": found}
            client = docker.from_env(environment=environment, timeout=round(connect_timeout()) or 1)
            self.api = client.api
            about = self.api.version()
        self.version: str = about.get("Version", "?")
        self.is_podman = any("Podman" in part.get("Name", "") for part in about.get("Components") or ())
        self.api.timeout = LONG_CALL_SECONDS

    @contextmanager
    def failing_as(self, kind: type[DayzeroError], doing: str, hint: str | None = None) -> Iterator[None]:
        try:
            yield
        except SDK_ERRORS as error:
            cause = redact(str(getattr(error, "explanation", None) or error))[:400]
            refused = isinstance(error, docker.errors.APIError)
            raise (kind if refused else Unavailable)(
                f"the engine at {self.host} could not {doing}", details=[cause], hint=hint
            ) from error

    def inspect(self, name: str) -> dict[str, Any] | None:
        with self.failing_as(Unavailable, f"look up {name}"):
            try:
                return dict(self.api.inspect_image(name))
            except docker.errors.NotFound:
                return None

    def export(self, name: str) -> Iterator[bytes]:
        """The image as `docker save` writes it."""
        with self.failing_as(Unavailable, f"export {name}"):
            yield from self.api.get_image(name)
