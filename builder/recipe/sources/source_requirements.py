"""The Python packages that a source of sglang or aiter says it needs on ROCm."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path

import tomli
from packaging.requirements import InvalidRequirement, Requirement

from builder.recipe.sources.base_python import header_values
from builder.recipe.sources.tree import SourceTree
from builder.support.errors import BadInput

_ROCM_EXTRA = "srt_hip"


def _with_extra(extras: Mapping[str, list[str]], name: str, seen: set[str]) -> Iterator[str]:
    seen.add(name)
    for line in extras.get(name, ()):
        if own := re.fullmatch(r"sglang\[(.*)\]", line.strip()):
            inner = {each.strip() for each in own[1].split(",")} - seen
            yield from (each for extra in sorted(inner) for each in _with_extra(extras, extra, seen))
        else:
            yield line


def _declared(tree: SourceTree) -> list[str] | None:
    for name in ("python/pyproject_other.toml", "python/pyproject.toml"):
        if file := tree.read(name):
            project = tomli.loads(file.data.decode()).get("project", {})
            extras = project.get("optional-dependencies", {})
            return [*project.get("dependencies", ()), *_with_extra(extras, _ROCM_EXTRA, set())]
    if file := tree.read("requirements.txt"):
        lines = (line.partition("#")[0].strip() for line in file.data.decode().splitlines())
        return [line for line in lines if line and not line.startswith("-")]
    pattern = f"{tree.upstream.distribution.replace('-', '_')}-*.dist-info/METADATA"
    unpacked: Path | None = next(tree.package_folder.parent.glob(pattern), None)
    return header_values(unpacked.read_text(errors="replace"), "Requires-Dist") if unpacked else None


def requirements_of(tree: SourceTree, wheel_metadata: str | None = None) -> list[Requirement] | None:
    """None where the source does not say. A wheel's are those for CUDA, which the caller sorts out."""
    try:
        lines = header_values(wheel_metadata, "Requires-Dist") if wheel_metadata else _declared(tree)
        return None if lines is None else list(map(Requirement, lines))
    except (tomli.TOMLDecodeError, UnicodeDecodeError, InvalidRequirement) as error:
        raise BadInput(
            f"the requirements of {tree.upstream.name} {tree.label} cannot be read: {error}",
            hint="correct its pyproject.toml or requirements.txt",
        ) from error
