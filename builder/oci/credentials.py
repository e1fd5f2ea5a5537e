"""Registry credentials from the environment, and from Docker's and Podman's files and helpers."""

import base64
import json
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from builder.oci.reference import DOCKER_HUB
from builder.support import process
from builder.support.errors import BadInput, Unavailable
from builder.support.files import MB, parse_json_object, read_limited

_HUB_ALIASES = ("index.docker.io", "registry-1.docker.io")
_HUB_LOGIN_KEY = "https://index.docker.io/v1/"
IDENTITY_TOKEN_USER = "<token>"


@dataclass(frozen=True)
class Credentials:
    username: str
    secret: str = field(repr=False)


def _credential_files() -> list[Path]:
    environ = os.environ
    home = Path.home()
    candidates = [
        environ.get("REGISTRY_AUTH_FILE"),
        Path(environ.get("DOCKER_CONFIG") or home / ".docker") / "config.json",
        environ.get("XDG_RUNTIME_DIR") and Path(environ["XDG_RUNTIME_DIR"]) / "containers" / "auth.json",
        Path(environ.get("XDG_CONFIG_HOME") or home / ".config") / "containers" / "auth.json",
    ]
    return [Path(candidate) for candidate in candidates if candidate and os.path.isfile(candidate)]


def _scope_of(key: str) -> str:
    """A login key as `host` or `host/namespace`; Docker also writes URLs, whose paths mean nothing."""
    host, _, namespace = re.sub(r"^https?://([^/]*).*", r"\1", key).rstrip("/").partition("/")
    return "/".join(filter(None, [DOCKER_HUB if host in _HUB_ALIASES else host, namespace]))


def find_credentials(registry: str, repository: str) -> Credentials | None:
    # The host is named too, so that a push password never goes to the base's registry.
    if _scope_of(os.environ.get("DAYZERO_REGISTRY", "")) == registry:
        username, password = (os.environ.get(f"DAYZERO_REGISTRY_{part}") for part in ("USER", "PASSWORD"))
        if not (username and password):
            raise BadInput(
                "DAYZERO_REGISTRY is set without its credentials",
                hint="set DAYZERO_REGISTRY_USER and DAYZERO_REGISTRY_PASSWORD too",
            )
        return Credentials(username, password)
    for path in _credential_files():
        data = read_limited(path, MB)
        config = parse_json_object(data, path, f"log in again: docker login {registry}") if data.strip() else {}
        try:
            if found := _from_config(config, registry, repository):
                return found
        except (ValueError, AttributeError, TypeError) as error:
            raise BadInput(
                f"the entry for {registry} in {path} is malformed",
                hint=f"log in again: docker login {registry}",
            ) from error
    return None


def _from_config(config: dict[str, Any], registry: str, repository: str) -> Credentials | None:
    helpers = {_scope_of(key): name for key, name in (config.get("credHelpers") or {}).items()}
    helper = helpers.get(registry) or config.get("credsStore")
    if helper and (found := _from_helper(helper, registry)):
        return found
    entries = {_scope_of(key): entry for key, entry in (config.get("auths") or {}).items()}
    for scope in sorted(entries, key=len, reverse=True):
        entry = entries[scope]
        if not f"{registry}/{repository}/".startswith(f"{scope}/"):
            continue
        if entry.get("identitytoken"):
            return Credentials(IDENTITY_TOKEN_USER, entry["identitytoken"])
        if entry.get("auth"):
            username, secret = base64.b64decode(entry["auth"], validate=True).decode().split(":", 1)
            return Credentials(username, secret)
        if entry.get("username") and entry.get("password"):
            return Credentials(entry["username"], entry["password"])
    return None


def _from_helper(helper: str, registry: str) -> Credentials | None:
    program = f"docker-credential-{helper}"
    server = _HUB_LOGIN_KEY if registry == DOCKER_HUB else registry
    finished = process.run([program, "get"], stdin=server.encode(), timeout=60)
    if finished.returncode != 0 and "credentials not found" in (finished.stdout + finished.stderr).lower():
        return None
    try:
        answer = json.loads(finished.stdout)
        return Credentials(answer["Username"], answer["Secret"]) if answer["Secret"] else None
    except (ValueError, KeyError, TypeError):
        # Its output may hold a secret, so none of it is shown.
        raise Unavailable(
            f"{program} gave no usable answer for {registry} (exit {finished.returncode})",
            hint=f"see why with: echo {server} | {program} get",
        ) from None
