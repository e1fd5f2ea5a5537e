"""A layer replaces whole files, so it is right only on a base that holds what was patched."""

import re
from collections.abc import Iterable, Mapping

from packaging.version import InvalidVersion, Version

from builder.image.aiter_modules import needs_compiling, stale_by_patches
from builder.image.labels import KIND_LABEL
from builder.image.layer_files import FileSwap
from builder.image.survey import Survey
from builder.oci.model import Image
from builder.patches.patched_tree import PatchedTree
from builder.patches.reach import is_aiter_kernel, reach_of
from builder.recipe.manifest import Pin
from builder.recipe.sources.installed import Installed
from builder.support.errors import BadInput, CheckFailed


def refuse_compiled_changes(patched: PatchedTree) -> None:
    upstream = patched.tree.upstream
    # aiter compiles its kernels where they lie, but only its own settings tell which modules must go for that.
    can_rebuild = stale_by_patches(patched) is not None
    for applied in patched.applied:
        if absent := [path for path in applied.absent if is_aiter_kernel(upstream, path)]:
            raise BadInput(
                f"{applied.patch.path} changes aiter's kernels, which this {patched.tree.kind} does not hold",
                details=absent,
                hint="pin aiter by the commit that the base holds",
            )
        compiled = [path for path in applied.paths if reach_of(upstream, path) == "compiled"]
        if compiled := [
            p for p in compiled if not is_aiter_kernel(upstream, p) or (needs_compiling(p) and not can_rebuild)
        ]:
            raise BadInput(
                f"{applied.patch.path} changes code that is compiled ahead of time, which a layer cannot rebuild",
                details=compiled,
                hint="build with --method source",
            )


def refuse_own_image_as_base(base: Image, name: str) -> None:
    if KIND_LABEL in base.labels:
        raise CheckFailed(f"{name} was itself built by dayzero", hint="build on the stock image that it was made from")


def _same_version(found: str, pinned: str) -> bool:
    try:
        return Version(found).public == Version(pinned).public
    except InvalidVersion:
        return False


def compare_with_pin(installed: Installed, pin: Pin, commit: str | None) -> bool | None:
    """Whether the base holds the pinned source; None where it carries no evidence."""
    if installed.commit and commit:
        return installed.commit == commit
    if commit and (short := re.search(r"\+g([0-9a-f]{7,40})", installed.version or "")):
        return commit.startswith(short[1])
    if installed.version and pin.release:
        return _same_version(installed.version, pin.release)
    return None


def check_base(
    survey: Survey,
    name: str,
    swaps: Iterable[FileSwap],
    pins: Mapping[str, Pin],
    commits: Mapping[str, str | None],
) -> list[str]:
    """Raise on any mismatch. `pins` are those that the base itself must hold. Returns the packages whose version the base gives no way to confirm."""
    wrong = []
    unconfirmed = []
    culprit = "sglang"
    for package, installed in survey.packages.items():
        if (pin := pins.get(package)) is None:
            continue
        verdict = compare_with_pin(installed, pin, commits.get(package)) if pin.is_remote else True
        if verdict is None:
            unconfirmed.append(package)
        elif not verdict:
            found = " at commit ".join(filter(None, [installed.version, installed.commit]))
            wrong.append(f"the base has {package} {found}; the manifest pins {pin.label}")
            culprit = package
    for swap in swaps:
        there = survey.files[swap.name]
        if there.sha256 != swap.before:
            wrong.append(
                f"{there.path}: expected {(swap.before or 'no file')[:16]}, found {(there.sha256 or 'no file')[:16]}"
            )
    if wrong:
        raise CheckFailed(
            f"the base {name} does not match the pinned sources",
            details=wrong,
            hint=f"use a base of the pinned version; or, in [{culprit}], set overlay = true to lay the pin over this "
            "base, or make from_base = true the source to patch what it holds",
        )
    return unconfirmed
