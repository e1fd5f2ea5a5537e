"""Releases from the package index. pip does the asking, so all of the user's index settings hold."""

import re
import sys
from dataclasses import replace
from pathlib import Path

from packaging.utils import parse_wheel_filename
from packaging.version import Version

from builder.recipe.lock import Wheel
from builder.support import process
from builder.support.context import Context
from builder.support.environments import pip_environment
from builder.support.errors import NotFound, Unavailable
from builder.support.files import file_chunks, sha256_file
from builder.support.settings import connect_timeout, stall_timeout

# Wheels are only unpacked, never installed, so the choice must not depend on this machine.
_PYTHON = "3.11"
_PLATFORMS = (*(f"manylinux_2_{minor}_x86_64" for minor in range(39, 16, -1)), "manylinux2014_x86_64")
_NETWORK_FAULT = re.compile(r"Retrying|Could not fetch URL|timed out|ConnectionError|ProxyError|HTTP error", re.I)


def mirror_options(context: Context) -> list[str]:
    return [f"--find-links={mirror}" for mirror in context.mirrors] + (["--no-index"] if context.offline else [])


def _pip(
    *arguments: str | Path, python: str, platforms: tuple[str, ...], timeout: float, any_python: bool = True
) -> process.Finished:
    target = [
        f"--python-version={python}",
        "--implementation=cp",
        *(f"--platform={name}" for name in platforms),
    ]
    quiet = ["--no-input", "--disable-pip-version-check", "--no-color"]
    limits = [f"--timeout={timeout / 2}", "--retries=1"]
    options = ["--only-binary=:all:", *(["--ignore-requires-python"] if any_python else []), *target, *quiet, *limits]
    return process.run([sys.executable, "-m", "pip", *arguments, *options], env=pip_environment())


def _failure(finished: process.Finished, wanted: str) -> Unavailable:
    if "No matching distribution" in finished.stderr and not _NETWORK_FAULT.search(finished.stderr):
        return NotFound(
            f"the package index has no wheel for {wanted}",
            hint="check the release number and pip's index settings",
        )
    return Unavailable(
        f"cannot get {wanted} from the package index",
        details=[line[:300] for line in finished.last_lines(3)],
        hint="check pip's index settings (pip config list), or put the wheel in a DAYZERO_MIRROR folder",
    )


def download_for(
    requirement: str,
    python: str,
    platforms: tuple[str, ...],
    folder: Path,
    context: Context,
    *,
    any_python: bool = False,
) -> Path:
    """The best wheel for that interpreter, from the index or a mirror."""
    if " @ " in requirement:
        context.require_network(requirement)
    links = mirror_options(context)
    request: tuple[str | Path, ...] = ("download", "--no-deps", "--no-cache-dir", *links, "--dest", folder, requirement)
    for timeout in (connect_timeout(), 6 * stall_timeout()):
        finished = _pip(*request, python=python, platforms=platforms, timeout=timeout, any_python=any_python)
        if finished.returncode == 0:
            return next(folder.glob("*.whl"))
        if "requires a different Python" in finished.stderr:
            raise NotFound(f"{requirement} is not for Python {python}", hint="choose another version")
        if "Collecting" not in finished.stdout:  # otherwise the index is there, only slow
            break
    raise _failure(finished, requirement.replace("==", " "))


def download_wheel(distribution: str, release: str, context: Context, filename: str | None = None) -> Wheel:
    """Put a release's wheel into the cache. The caller compares its hash with the pin."""
    wanted = f"{distribution} {release}"
    context.require_network(f"the wheel of {wanted}")
    python = _PYTHON
    platforms = _PLATFORMS
    if filename:
        tags = sorted(parse_wheel_filename(filename)[3], key=str)
        if tags[0].interpreter.startswith("cp"):
            python = tags[0].interpreter[2:]
            platforms = tuple(tag.platform for tag in tags)
    with context.cache.scratch() as folder, context.progress.task(f"downloading the wheel of {wanted}"):
        file = download_for(
            f"{distribution}=={release}", python, platforms, folder, replace(context, mirrors=()), any_python=True
        )
        wheel = Wheel(file.name, sha256_file(file))
        context.cache.add_blob(wheel.sha256, file_chunks(file), file.name)
    return wheel


def list_releases(distribution: str, context: Context) -> list[str]:
    """Final releases that have a wheel, oldest first."""
    wheels = [
        file for mirror in context.mirrors for file in mirror.glob(f"{distribution.replace('-', '_')}-[0-9]*.whl")
    ]
    if context.offline and wheels:
        context.progress.say(f"offline: taking the {distribution} wheels in DAYZERO_MIRROR for all its releases")
        return [str(version) for version in sorted({parse_wheel_filename(file.name)[1] for file in wheels})]
    context.require_network(f"the list of {distribution} releases")
    finished = _pip(
        "index", "versions", distribution, python=_PYTHON, platforms=_PLATFORMS, timeout=2 * connect_timeout()
    )
    listed = re.search(r"^Available versions: (.*)$", finished.stdout, re.MULTILINE)
    if not listed:
        raise _failure(finished, f"the releases of {distribution}")
    return sorted(listed[1].split(", "), key=Version)
