"""A Compose file for one server."""

from collections.abc import Mapping
from typing import Any

from builder.deploy.service import HEALTH_PATH, KEY_NAME, NEW_KEY, PROBE_SECONDS, WORKING_FOLDER, Service
from builder.runners.container_settings import HUB_CACHE, SERVER_PORT, engine_settings
from builder.runners.server.timeouts import HEALTH_SECONDS, READY_SECONDS

# Compose works this out on the node, as the hub's client and the runners do.
_NODES_HUB_CACHE = "${HF_HUB_CACHE:-${HF_HOME:-${XDG_CACHE_HOME:-${HOME}/.cache}/huggingface}/hub}"
# Not urllib, which would ask a proxy.
_IS_HEALTHY = (
    f"import http.client as http, sys; server = http.HTTPConnection('127.0.0.1', {SERVER_PORT}); "
    f"server.request('GET', '{HEALTH_PATH}'); sys.exit(server.getresponse().status != 200)"
)


def _literal(text: str) -> str:
    """Compose expands `$NAME` in every value."""
    return text.replace("$", "$$")


def _read_only(source: str, target: str) -> dict[str, Any]:
    return {"type": "bind", "source": source, "target": target, "read_only": True, "bind": {"create_host_path": False}}


def compose_file(service: Service, port: int, *, uses_hub: bool) -> Mapping[str, Any]:
    env = dict(service.env)
    volumes = [_read_only(_literal(str(folder)), _literal(str(folder))) for folder in service.folders]
    if uses_hub:
        env = {"HF_HUB_CACHE": HUB_CACHE, **env}
        volumes.append(_read_only(_NODES_HUB_CACHE, HUB_CACHE))
    container: dict[str, Any] = {
        "image": service.image,
        "restart": "unless-stopped",
        "ports": [f"127.0.0.1:{port}:{SERVER_PORT}"],
        **engine_settings(has_gpus=bool(service.gpus)),
        "volumes": volumes,
        "environment": {name: _literal(value) for name, value in env.items()},
        "healthcheck": {
            "test": ["CMD", "python3", "-I", "-S", "-c", _IS_HEALTHY],
            "start_period": f"{READY_SECONDS}s",
            "interval": f"{PROBE_SECONDS}s",
            "timeout": f"{HEALTH_SECONDS}s",
        },
        "working_dir": WORKING_FOLDER,
        "entrypoint": list(map(_literal, service.command)),
    }
    document: dict[str, Any] = {"name": service.name, "services": {"sglang": container}}
    if service.has_key:
        container["secrets"] = [KEY_NAME]
        document["secrets"] = {KEY_NAME: {"file": f"./{KEY_NAME}"}}
    return document


def compose_steps(service: Service, *, uses_hub: bool) -> list[str]:
    steps = ["the models must be in the node's Hugging Face cache"] if uses_hub else []
    if service.has_key:
        steps.append(f"make the key, beside this file: (umask 077; {NEW_KEY} > {KEY_NAME})")
    return [*steps, "start it: docker compose up --wait"]
