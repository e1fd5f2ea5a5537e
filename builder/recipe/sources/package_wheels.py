"""The wheels of a recipe's Python packages: from the index, from a URL, or built from git."""

import re
import shutil
import sys
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple
from urllib.parse import parse_qs

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name, parse_wheel_filename

from builder.oci.layer import FIXED_TIME
from builder.recipe.lock import LockedWheel
from builder.recipe.sources.base_python import header_values
from builder.recipe.sources.fetch import RELEASE
from builder.recipe.sources.index import download_for, mirror_options
from builder.recipe.sources.remotes import fetch_commit, resolve_ref
from builder.recipe.sources.tree import SourceTree
from builder.recipe.sources.wheels import MAX_UNPACKED_SIZE, wheel_tree
from builder.recipe.upstreams import installed_package
from builder.support import process
from builder.support.context import Context
from builder.support.environments import pip_environment
from builder.support.errors import BadInput, CheckFailed, NotFound, Unavailable
from builder.support.files import MB, content_key, file_chunks, sha256_file, stays_inside

_BUILD_SECONDS = 900
_COMPILE_ELSEWHERE = "build its wheel on the base and put it into a DAYZERO_MIRROR folder, or use --method source"


class WheelTarget(NamedTuple):
    python: str
    platforms: tuple[str, ...]


def _kept(file: Path, context: Context, **origin: str | None) -> LockedWheel:
    wheel = LockedWheel(file.name, sha256_file(file), **origin)
    context.cache.add_blob(wheel.sha256, file_chunks(file), file.name)
    return wheel


def best_wheel(requirement: str, target: WheelTarget, context: Context) -> LockedWheel | None:
    """What pip would take for the target, or None. The answer for one exact version is remembered."""
    key = content_key(requirement, target) if re.fullmatch(r"[\w.-]+==[\w.+!]+", requirement) else None
    if key and (known := context.cache.recall("package-wheel", key)):
        return LockedWheel(**known)
    with context.cache.scratch() as folder:
        try:
            file = download_for(requirement, target.python, target.platforms, folder, context)
        except NotFound:
            return None
        wheel = _kept(file, context, url=Requirement(requirement).url)
    if key:
        context.cache.remember("package-wheel", key, vars(wheel))
    return wheel


def _git_parts(url: str) -> tuple[str, str, str]:
    """The repository, the ref and the folder in it."""
    address, _, fragment = url.removeprefix("git+").partition("#")
    found = re.fullmatch(r"(\w+://[^/]*/[^@]*)(?:@(.+))?", address)
    folder = parse_qs(fragment).get("subdirectory", [""])[0].strip("/")
    if not found or (folder and not stays_inside(folder)) or (found[2] or "").startswith("-"):
        raise BadInput(f"{url} is not a git URL", hint="write it like git+https://HOST/REPOSITORY@REF")
    return found[1], found[2] or "HEAD", folder


def wheel_from_git(url: str, context: Context, locked: LockedWheel | None = None) -> LockedWheel:
    """It runs the project's own build code. `locked` fixes the commit, and the tool that builds."""
    repository, ref, inside = _git_parts(url)
    commit = str(locked.commit) if locked else resolve_ref(repository, ref, context)
    root = fetch_commit(repository, commit, context)
    tagged = RELEASE.fullmatch(ref)
    with context.cache.scratch() as folder, context.progress.task(f"building a wheel of {repository}"):
        shutil.copytree(root, folder / "source", symlinks=True)
        (folder / "tool.txt").write_text((locked and locked.built_with) or "")
        env = pip_environment() | dict.fromkeys(("PIP_CONSTRAINT", "PIP_BUILD_CONSTRAINT"), str(folder / "tool.txt"))
        env["SOURCE_DATE_EPOCH"] = str(FIXED_TIME)
        env["SETUPTOOLS_SCM_PRETEND_VERSION"] = tagged[1] if tagged else f"0.0.0+g{commit[:9]}"
        links = mirror_options(context)
        options = ["--no-deps", "--no-input", "--use-pep517", "--ignore-requires-python", "--no-cache-dir", *links]
        command = [sys.executable, "-m", "pip", "wheel", *options, f"--wheel-dir={folder}", f"{folder}/source/{inside}"]
        finished = process.run(command, env=env, timeout=_BUILD_SECONDS)
        built = next(folder.glob("*.whl"), None)
        if built is None and "Retrying" in finished.stderr + finished.stdout:
            raise Unavailable(f"cannot get the tools that build {url}", details=finished.last_lines(3))
        if built is None:
            raise BadInput(
                f"no wheel of {url} can be built here", details=finished.last_lines(6), hint=_COMPILE_ELSEWHERE
            )
        if any(tag.platform != "any" for tag in parse_wheel_filename(built.name)[3]):
            raise BadInput(f"{url} has code that must be compiled for the base", hint=_COMPILE_ELSEWHERE)
        tool = re.match(r"([\w-]+) \(?(\d[\w.]*)", "".join(header_values(text_in(built, "WHEEL"), "Generator")))
        built_with = f"{tool[1].replace('bdist_wheel', 'wheel')}=={tool[2]}" if tool else None
        return _kept(
            _repacked(built, folder / "source" / built.name), context, url=url, commit=commit, built_with=built_with
        )


def _repacked(wheel: Path, target: Path) -> Path:
    """With nothing of this machine: its order of files, its umask or its zlib."""
    with zipfile.ZipFile(wheel) as old, zipfile.ZipFile(target, "w") as new:
        for name in sorted(name for name in old.namelist() if not name.endswith("/")):
            info = zipfile.ZipInfo(name)
            data = old.read(name)
            info.create_system = 3
            info.external_attr = (0o100755 if old.getinfo(name).external_attr >> 16 & 0o100 else 0o100644) << 16
            new.writestr(info, b"".join(sorted(data.splitlines(True))) if name.endswith("-info/RECORD") else data)
    return target


def wheel_file(wheel: LockedWheel, context: Context) -> Path:
    if found := context.find_pinned(wheel.sha256, wheel.filename):
        return found
    if wheel.commit:
        again: LockedWheel | None = wheel_from_git(str(wheel.url), context, wheel)
    else:
        tags = sorted(parse_wheel_filename(wheel.filename)[3], key=str)
        python = re.sub(r"^(cp|py)", "", tags[-1].interpreter)
        target = WheelTarget(python if len(python) > 1 else "3.99", tuple(tag.platform for tag in tags))
        with context.cache.scratch() as folder:
            again = _kept(download_for(wheel.line, *target, folder, context, any_python=True), context)
    if again is None or again.sha256 != wheel.sha256:
        raise CheckFailed(
            f"{wheel.line} is no longer the locked {wheel.filename}",
            details=[f"locked sha256 {wheel.sha256}", f"found  sha256 {again and again.sha256}"],
            hint="check which index pip uses; if the change is expected, run: dayzero lock",
        )
    return context.cache.blob_path(wheel.sha256)


def text_in(file: Path, name: str) -> str:
    """A file of the wheel's .dist-info."""
    try:
        with zipfile.ZipFile(file) as archive:
            if sum(info.file_size for info in archive.infolist()) > MAX_UNPACKED_SIZE:
                raise zipfile.BadZipFile(f"it holds over {MAX_UNPACKED_SIZE // MB} MB")
            (member,) = (each for each in archive.namelist() if re.fullmatch(rf"[^/]+\.dist-info/{name}", each))
            return archive.read(member).decode(errors="replace")
    except (zipfile.BadZipFile, ValueError) as error:
        raise BadInput(f"{file.name} is not a usable wheel: {error}", hint="choose another version") from error


def tree_in_wheels(package: str, wheels: Sequence[LockedWheel], context: Context) -> SourceTree | None:
    for wheel in sorted(wheels, key=lambda wheel: wheel.name != canonicalize_name(package)):
        with zipfile.ZipFile(wheel_file(wheel, context)) as archive:
            if any(name.startswith(f"{package}/") for name in archive.namelist()):
                return wheel_tree(installed_package(package, wheel.name), wheel, context)
    return None
