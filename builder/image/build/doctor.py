"""What this machine can and cannot do."""

import os
import shutil
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from builder.proofs.toolchain import find_toolchain
from builder.recipe.sources.inputs import Inputs
from builder.recipe.sources.opened_recipe import Recipe
from builder.recipe.sources.remotes import list_refs
from builder.runners.gpus import amd_gpus
from builder.support import process
from builder.support.errors import DayzeroError, Unavailable
from builder.support.files import human_size
from builder.tables.loading import load_table


@dataclass(frozen=True)
class Capability:
    name: str
    ok: bool
    detail: str
    needed_for: str


def _program(*command: str) -> str:
    return process.run(command, timeout=20).stdout.strip().partition("\n")[0]


def _engine() -> str:
    from builder.oci.engine.client import Engine

    engine = Engine()
    return f"version {engine.version} at {engine.host}"


def _gpus(wanted: str) -> str:
    found = amd_gpus()
    if wanted not in found:
        raise Unavailable(f"no {wanted} GPU" + (f", only {', '.join(sorted(set(found)))}" if found else ""))
    return f"{found.count(wanted)} x {wanted}"


def _compiler(inputs: Inputs) -> str:
    toolchain = find_toolchain(inputs.context.cache)
    if toolchain is None:
        raise Unavailable("none is set up; `dayzero prove` sets one up")
    return toolchain.description


def _cache(inputs: Inputs) -> str:
    with inputs.context.cache.scratch() as folder:
        return f"{os.fspath(inputs.context.cache.root)}, {human_size(shutil.disk_usage(folder).free)} free"


def _remote(inputs: Inputs, name: str) -> str:
    url = inputs.manifest.pins[name].git
    list_refs(url, ["HEAD"], inputs.context)
    return f"{url} answers"


def examine(inputs: Inputs) -> list[Capability]:
    manifest = inputs.manifest
    checks: list[tuple[str, Callable[[], str], str]] = [
        ("cache", lambda: _cache(inputs), "everything"),
        ("git", lambda: _program("git", "--version"), "sources from git, rebase"),
        ("sglang source", lambda: inputs.varied().tree("sglang").label, "every build"),
        ("sglang remote", lambda: _remote(inputs, "sglang"), "--method source"),
        ("aiter remote", lambda: _remote(inputs, "aiter"), "--method source, aiter patches"),
        (
            "MoE tables",
            lambda: f"{len([load_table(t, inputs.context) for t in manifest.tables])} at hand",
            "a complete image",
        ),
        ("base image", lambda: inputs.varied().image().digest, "a runnable image"),
        ("HIP compiler", lambda: _compiler(inputs), "kernel proofs in a build"),
        ("engine", _engine, "--load, --method source, smoke"),
        ("buildah", lambda: _program("buildah", "--version"), "--method source without an engine"),
        ("AMD GPU", lambda: _gpus(manifest.gpu), "smoke, bench, moe tune"),
    ]

    def attempt(check: tuple[str, Callable[[], str], str]) -> Capability:
        name, probe, needed_for = check
        try:
            return Capability(name, True, probe(), needed_for)
        except DayzeroError as error:
            return Capability(name, False, error.message, needed_for)

    with ThreadPoolExecutor(len(checks)) as pool:
        return list(pool.map(attempt, checks))


def doctor(recipe: Recipe) -> list[Capability]:
    """What this machine can and cannot do for the recipe."""
    return examine(recipe.inputs)
