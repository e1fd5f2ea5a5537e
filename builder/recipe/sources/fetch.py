"""From a pin to a source tree, filling in what the lock does not know yet."""

import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Literal

from builder.recipe.lock import LockedSource
from builder.recipe.manifest import Pin, TablePin
from builder.recipe.sources.remotes import fetch_commit, resolve_ref
from builder.recipe.sources.tree import SourceTree, version_of_package
from builder.recipe.sources.wheels import find_wheel, wheel_tree
from builder.support.context import Context
from builder.support.errors import BadInput, Unavailable
from builder.support.files import file_chunks

Way = Literal["auto", "git", "wheel"]
RELEASE = re.compile(r"v?(\d+(?:\.\d+)+(?:(?:a|b|rc)\d+)?(?:\.post\d+)?(?:\.dev\d+)?)")


def pin_for_ref(pin: Pin, ref: str, context: Context) -> Pin:
    """What a REF on the command line means: a release, a commit, a tag or branch, a folder or image:IMAGE."""
    blank = Pin(pin.upstream, pin.git)
    if ref == "latest":
        from builder.recipe.sources.index import list_releases

        ref = list_releases(pin.upstream.distribution, context)[-1]
    if pull := re.fullmatch(r"(https://[^/]+/[^/]+/[^/]+)/pull/(\d+)(/\w*)?", ref):
        return replace(blank, git=pull[1], ref=f"pull/{pull[2]}/head")
    if ref.startswith("image:"):
        return replace(blank, image=ref.removeprefix("image:"))
    # A recipe that pins no release keeps to git, so there v1.2 is a tag like any other.
    if (release := RELEASE.fullmatch(ref)) and (pin.release or not ref.startswith("v") or not pin.is_remote):
        return pin if release[1] == pin.release else replace(blank, release=release[1])
    if re.fullmatch(r"[0-9a-fA-F]{7,40}", ref) and pin.commit and pin.commit.startswith(ref.lower()):
        return pin
    if re.fullmatch(r"[0-9a-fA-F]{40}", ref):
        return replace(blank, commit=ref.lower())
    if os.path.isdir(os.path.expanduser(ref)):
        return replace(blank, path=Path(os.path.abspath(os.path.expanduser(ref))))
    if not re.fullmatch(r"[^-./~\s]\S*", ref):
        raise BadInput(f"{ref!r} is not a folder, a release, a commit, a tag or a branch", hint="check the spelling")
    return replace(blank, ref=ref)


def _from_git(pin: Pin, locked: LockedSource, context: Context, submodules: bool) -> tuple[SourceTree, LockedSource]:
    commit = locked.commit or resolve_ref(pin.git, str(pin.git_ref), context)
    root = fetch_commit(pin.git, commit, context, submodules=submodules)
    tagged = RELEASE.fullmatch(pin.git_ref or "")
    version = tagged[1] if tagged else version_of_package(root / pin.upstream.package)
    tree = SourceTree(pin.upstream, root, "git", root.name, pin.label, commit, version)
    return tree, replace(locked, commit=commit)


def _from_wheel(pin: Pin, locked: LockedSource, context: Context) -> tuple[SourceTree, LockedSource]:
    if not pin.release:
        raise BadInput(
            f"{pin.upstream.name} {pin.label} has no wheel",
            hint=f"set {pin.upstream.name}.release, or use --source git",
        )
    wheel = locked.wheel or find_wheel(pin.upstream.distribution, pin.release, context)
    return wheel_tree(pin.upstream, wheel, context, locked.commit), replace(locked, wheel=wheel)


def fetch_remote(
    pin: Pin, locked: LockedSource, context: Context, way: Way = "auto", *, submodules: bool = False
) -> tuple[SourceTree, LockedSource]:
    """The pinned tree, and the lock entry with whatever was learned on the way."""
    if way == "git" or (way == "auto" and not pin.release):
        return _from_git(pin, locked, context, submodules)
    try:
        return _from_wheel(pin, locked, context)
    except Unavailable as no_wheel:
        if way == "wheel":
            raise
        context.progress.say(f"{no_wheel.message}; trying git")
        try:
            return _from_git(pin, locked, context, submodules)
        except Unavailable as no_git:
            raise Unavailable(
                f"{pin.upstream.name} {pin.label} is out of reach, as a wheel and through git",
                details=[no_wheel.message, *no_wheel.details, no_git.message],
                hint=no_wheel.hint,
            ) from no_git


def fetch_table(table: TablePin, context: Context) -> Path:
    if table.file:
        return table.file
    assert table.git and table.commit and table.path and table.sha256
    if found := context.find_pinned(table.sha256, table.name):
        return found
    file = fetch_commit(table.git, table.commit, context, only=[table.path]) / table.path
    if not file.is_file():
        raise BadInput(f"{table.git} has no {table.path} at {table.commit}", hint="correct the table's path or commit")
    return context.cache.add_blob(table.sha256, file_chunks(file), f"{table.path} at {table.commit[:12]}")


def exact_pin(pin: Pin, ref: str, context: Context) -> Pin:
    """The pin for a REF as it stands now: a branch or tag becomes its commit."""
    wanted = pin_for_ref(pin, ref, context)
    if wanted.ref and wanted is not pin:
        tagged = RELEASE.fullmatch(wanted.ref)
        return Pin(
            pin.upstream,
            wanted.git,
            resolve_ref(wanted.git, wanted.ref, context),
            version=tagged[1] if tagged else None,
        )
    return wanted
