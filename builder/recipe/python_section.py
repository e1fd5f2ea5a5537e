"""[python] of a manifest: packages to install, and patches to installed packages."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from builder.support.errors import BadInput
from builder.support.formats import Line, Section, text

MAX_PACKAGES = 200
_NOT_PACKAGES = ("sglang", "aiter", "proofs", "checks")
_IMPORT_NAME = r"[A-Za-z]\w*"


class PythonSection(Section, omit_defaults=True):
    packages: list[Line] = []  # noqa: RUF012
    # By import name, a folder from the workspace's root. Without it, each patches/NAME counts.
    patches: dict[Annotated[str, text("a package's import name", _IMPORT_NAME)], Line] | None = None


def python_section(sections: Mapping[str, Any]) -> PythonSection:
    section: PythonSection = sections.get("python") or PythonSection()
    return section


def requirement_of(line: str, where: object) -> Requirement:
    if line.startswith("git+") and (named := re.search(r"[#&]egg=([\w.-]+)|([\w.-]+?)(\.git)?(@[^@]*)?$", line)):
        line = f"{named[1] or named[2]} @ {line}"
    try:
        requirement = Requirement(line)
    except InvalidRequirement as error:
        raise BadInput(
            f"{where}: {line!r} is not a requirement", hint='write it like "NAME==1.2" or "NAME @ git+URL@REF"'
        ) from error
    if requirement.url and not re.match(r"git\+|https?://[^?#]*\.whl($|#)", requirement.url):
        raise BadInput(
            f"{where}: the URL of {requirement.name} is neither git's nor a wheel's",
            hint="put a local wheel into a DAYZERO_MIRROR folder, and name it by its version",
        )
    return requirement


def check_packages(section: PythonSection, path: Path) -> None:
    if len(section.packages) > MAX_PACKAGES:
        raise BadInput(f"{path}: python.packages has over {MAX_PACKAGES} lines", hint="list only what the base lacks")
    for line in section.packages:
        name = canonicalize_name(requirement_of(line, f"{path}: python.packages").name)
        if name in ("sglang", "aiter", "amd-aiter"):
            raise BadInput(
                f"{path}: python.packages names {name}, whose wheel is not built for the base's ROCm",
                hint=f"pin it in [{name.removeprefix('amd-')}], with overlay = true",
            )


def patch_folders(section: PythonSection, path: Path, workspace_root: Path) -> dict[str, Path]:
    if section.patches is None:
        folders = sorted(folder for folder in (workspace_root / "patches").glob("*") if folder.is_dir())
        return {f.name: f for f in folders if re.fullmatch(_IMPORT_NAME, f.name) and f.name not in _NOT_PACKAGES}
    for name, folder in section.patches.items():
        if name in _NOT_PACKAGES[:2] or not (workspace_root / folder).is_dir():
            raise BadInput(
                f"{path}: python.patches.{name} must name a folder of patches to a package other than sglang and aiter",
                hint="give it from the workspace's root",
            )
    return {name: workspace_root / folder for name, folder in section.patches.items()}


def with_packages(section: PythonSection, lines: list[str]) -> PythonSection:
    """Each line takes the place of the one for its package."""
    asked = (*section.packages, *lines)
    by_name = {canonicalize_name(requirement_of(line, "--package").name): line for line in asked}
    return PythonSection(list(by_name.values()), section.patches)
