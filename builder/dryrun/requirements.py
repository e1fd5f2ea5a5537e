"""What a sglang needs installed in order to be imported with no GPU."""

import re
import zipfile
from email.parser import BytesParser
from typing import NamedTuple

import tomli
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from builder.recipe.sources.gpu_packages import FOR_A_GPU
from builder.recipe.sources.tree import SourceTree
from builder.recipe.sources.wheels import fetch_wheel, find_wheel
from builder.support.context import Context
from builder.support.errors import Unavailable

# Large, and of no use before a real request comes.
_NOT_NEEDED = re.compile(r"(datasets|modelscope|py-spy|torchaudio|torchcodec|decord2|av|outlines|kernels|numba|build)$")
# sglang imports these without naming them, and aiter reads its tables with pandas.
_UNDECLARED = ("dill", "jsonschema", "pandas")
_PYTHONS = ("3.11", "3.12", "3.13", "3.14")


class PythonRequirements(NamedTuple):
    python: str
    torch: str | None  # the release's own pin
    packages: tuple[str, ...]


def needs_of(tree: SourceTree, context: Context) -> PythonRequirements:
    if project := tree.read("python/pyproject.toml"):
        table = tomli.loads(project.data.decode()).get("project", {})
        if any(line.startswith("transformers") for line in table.get("dependencies", ())):
            return needs_from(table.get("requires-python", ""), table["dependencies"])
    if not tree.version:
        raise Unavailable(
            f"sglang {tree.label} does not say what it requires",
            hint="name an interpreter that can import it, with --python",
        )
    release = re.sub(r"(\.dev|\+).*", "", tree.version)
    if (known := context.cache.recall("requirements", release)) is None:
        wheel = find_wheel(tree.upstream.distribution, release, context)
        with zipfile.ZipFile(fetch_wheel(wheel, context)) as archive:
            name = next(name for name in archive.namelist() if name.endswith(".dist-info/METADATA"))
            metadata = BytesParser().parsebytes(archive.read(name), headersonly=True)
        known = [metadata.get("Requires-Python", ""), metadata.get_all("Requires-Dist", [])]
        context.cache.remember("requirements", release, known)
    return needs_from(*known)


def needs_from(pythons: str, lines: list[str]) -> PythonRequirements:
    torch = None
    packages = []
    for requirement in map(Requirement, lines):
        name = canonicalize_name(requirement.name)
        if requirement.marker and not requirement.marker.evaluate({"extra": ""}):
            continue
        if name == "torch":
            torch = next((clause.version for clause in requirement.specifier if clause.operator == "=="), None)
        elif name != "torchvision" and not FOR_A_GPU.match(name) and not _NOT_NEEDED.match(name):
            requirement.marker = None
            packages.append(str(requirement))
    python = next((version for version in _PYTHONS if version in SpecifierSet(pythons)), _PYTHONS[-1])
    return PythonRequirements(python, torch, tuple(sorted({*packages, *_UNDECLARED})))
