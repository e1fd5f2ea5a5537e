"""NAME.constraints.txt, beside a manifest: the versions and hashes of the Python packages in a source build.

They are right only for the sources and the base that they were resolved for, which the file's heading names.
"""

import re
from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from builder.recipe.manifest import Manifest
from builder.support.errors import BadInput
from builder.support.files import MB, decode_text, read_limited

CONSTRAINTS_FORMAT = 1
_NOTE = re.compile(r"#\s*(format|sglang|aiter|base)\s*:\s*(\S+)", re.IGNORECASE)
_HASH = re.compile(r"--hash[= ]sha256:([0-9a-f]{64})\b", re.IGNORECASE)
# The build compiles these, or takes them from the base, so a list copied from an image must not pin them.
_NOT_FROM_THE_INDEX = re.compile(r"sglang|sgl(ang)?-kernel|(amd-)?aiter|amdsmi|torch(vision|audio)?|.*triton.*")


class Constraints(NamedTuple):
    heading: str = ""  # for the list that the build writes
    pins: tuple[str, ...] = ()
    path: Path | None = None
    why_none: str | None = None
    hashes: Mapping[str, list[str]] = MappingProxyType({})  # by NAME==VERSION, the SHA-256 of each file that will do


def constraints_path(manifest_path: Path) -> Path:
    return manifest_path.with_suffix(".constraints.txt")


def _read(path: Path) -> tuple[dict[str, str], list[Requirement], dict[str, list[str]]]:
    """The heading, the packages, and the hashes of each NAME==VERSION. As for pip, those may go on in further lines."""
    notes = {}
    requirements: list[Requirement] = []
    hashes: dict[str, list[str]] = {}
    for number, line in enumerate(decode_text(read_limited(path, MB)).splitlines(), 1):
        text = line.partition("#")[0].strip().removesuffix("\\")
        listed = [value.lower() for value in _HASH.findall(text)]
        if note := _NOTE.match(line.strip()):
            notes[note[1].lower()] = note[2]
        elif text := _HASH.sub("", text).strip():
            try:
                requirement = Requirement(text)
            except InvalidRequirement:
                requirement = None
            if requirement is None or requirement.url or requirement.extras or not requirement.specifier:
                hint = "write NAME==VERSION, and each hash after it as --hash=sha256:HEX"
                raise BadInput(f"{path}:{number}: not a package with a version", hint=hint)
            requirements.append(requirement)
        if listed:
            if not requirements or not re.fullmatch(r"==[^,*]+", str(requirements[-1].specifier)):
                raise BadInput(f"{path}:{number}: a hash of no single version", hint="write NAME==VERSION before it")
            last = requirements[-1]
            hashes.setdefault(f"{canonicalize_name(last.name)}{last.specifier}", []).extend(listed)
    if notes.get("format", "1") != str(CONSTRAINTS_FORMAT):
        raise BadInput(
            f"{path} has format {notes['format']}; this dayzero reads {CONSTRAINTS_FORMAT}", hint="upgrade dayzero"
        )
    return notes, requirements, hashes


def constraints_for(manifest: Manifest, commits: Mapping[str, str | None]) -> Constraints:
    """From the manifest's own file, or else its nearest parent's."""
    built_from = {name: commits.get(name) or "unpinned" for name in manifest.pins}
    built_from["base"] = re.sub(r"\s", "_", str(manifest.source_base))
    heading = "".join(f"# {name}: {value}\n" for name, value in {"format": CONSTRAINTS_FORMAT, **built_from}.items())
    path = next((path for path in map(constraints_path, (manifest.path, *manifest.parents)) if path.exists()), None)
    if path is None:
        return Constraints(heading, why_none=f"there is no {constraints_path(manifest.path).name}")
    notes, requirements, hashes = _read(path)
    if not requirements:
        return Constraints(heading, why_none=f"{path.name} names no package")
    if moved := [name for name, value in built_from.items() if notes.get(name, value) != value]:
        return Constraints(heading, why_none=f"{path.name} is for another {' and '.join(moved)}")
    recipes_own = {canonicalize_name(re.split(r"[^\w.-]", package.strip())[0]) for package in manifest.source_packages}
    pins = [
        str(requirement)
        for requirement in requirements
        if (name := canonicalize_name(requirement.name)) not in recipes_own and not _NOT_FROM_THE_INDEX.fullmatch(name)
    ]
    return Constraints(heading, tuple(pins), path, hashes=hashes)
