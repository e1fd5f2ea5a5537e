"""The Python that an image runs, and what is installed in it, from the image's files alone."""

import csv
import posixpath
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from builder.oci.filesystem import LayerStack
from builder.support.errors import CheckFailed

_USUAL_PATH = "/usr/local/bin:/usr/bin:/bin"
_LIBRARY_FOLDERS = ("/lib/x86_64-linux-gnu", "/usr/lib/x86_64-linux-gnu", "/lib64", "/usr/lib64")
_OLD_PLATFORMS = {17: "manylinux2014_x86_64", 12: "manylinux2010_x86_64", 5: "manylinux1_x86_64"}


def header_values(metadata: str, name: str) -> list[str]:
    """Not through `email`, which takes a second over a base's packages."""
    headers = metadata.replace("\r\n", "\n").partition("\n\n")[0]
    return [value.strip() for value in re.findall(rf"(?mi)^{name}:(.*)$", headers)]


def name_of(requirement: Requirement) -> str:
    return canonicalize_name(requirement.name)


def requirements_in(metadata: str) -> list[Requirement]:
    """pip, too, passes over a line that it cannot read in an installed package."""
    found = []
    for line in header_values(metadata, "Requires-Dist"):
        try:
            found.append(Requirement(line))
        except InvalidRequirement:
            continue
    return found


@dataclass(frozen=True)
class Distribution:
    name: str  # canonical
    version: str
    folder: str  # its .dist-info or .egg-info
    metadata: str

    def satisfies(self, requirement: Requirement) -> bool:
        try:
            return requirement.specifier.contains(Version(self.version), prereleases=True)
        except InvalidVersion:
            return not requirement.specifier


@dataclass(frozen=True)
class BasePython:
    filesystem: LayerStack
    interpreter: str
    version: str  # as 3.10
    prefix: str  # what pip installs under
    sites: tuple[str, ...]  # the first is where pip installs

    @cached_property
    def installed(self) -> Mapping[str, Distribution]:
        found: dict[str, Distribution] = {}
        for site in self.sites:
            node = self.filesystem.find(site)
            for name in sorted(name for name in (node.children if node else ()) if name.endswith("-info")):
                files = (f"{site}/{name}/METADATA", f"{site}/{name}/PKG-INFO", f"{site}/{name}")
                text = next(filter(None, map(self.filesystem.read, files)), b"").decode(errors="replace")
                for project, version in zip(header_values(text, "Name"), header_values(text, "Version"), strict=False):
                    key = canonicalize_name(project)
                    found.setdefault(key, Distribution(key, version, f"{site}/{name}", text))
        return found

    def files_of(self, distribution: Distribution) -> list[str] | None:
        """The absolute paths in its RECORD; None if it has none."""
        if (record := self.filesystem.read(f"{distribution.folder}/RECORD")) is None:
            return None
        site = posixpath.dirname(distribution.folder)
        rows = csv.reader(record.decode(errors="surrogateescape").splitlines())
        return [posixpath.normpath(posixpath.join(site, row[0])) for row in rows if row]

    def folder_of(self, package: str) -> str | None:
        """Of an import package that is installed in the ordinary way."""
        self.filesystem.take_in(places := [f"{site}/{package}" for site in self.sites])
        return next(filter(self.filesystem.find, places), None)

    def owner_of(self, package: str) -> Distribution | None:
        first = self.installed.get(canonicalize_name(package))
        folder = self.folder_of(package)
        for each in [*filter(None, [first]), *self.installed.values()] if folder else ():
            if any(path.startswith(f"{folder}/") for path in self.files_of(each) or ()):
                return each
        return first

    @cached_property
    def platforms(self) -> tuple[str, ...]:
        """The wheels that its C library can load, best first. With no glibc, that is only pure ones."""
        library = next(filter(None, (self.filesystem.read(f"{each}/libc.so.6") for each in _LIBRARY_FOLDERS)), b"")
        newest = max(map(int, re.findall(rb"GLIBC_2\.(\d+)", library)), default=0)
        names = [(f"manylinux_2_{minor}_x86_64", _OLD_PLATFORMS.get(minor)) for minor in range(newest, 4, -1)]
        return tuple(name for pair in names for name in pair if name) or ("any",)

    def wants(self, requirement: Requirement, extras: frozenset[str] = frozenset()) -> bool:
        """Whether the requirement's marker holds there."""
        values = {
            **dict.fromkeys(("python_full_version", "implementation_version"), f"{self.version}.0"),
            **dict.fromkeys(("platform_release", "platform_version"), "0"),
            "python_version": self.version,
            "implementation_name": "cpython",
            "platform_python_implementation": "CPython",
            "os_name": "posix",
            "sys_platform": "linux",
            "platform_system": "Linux",
            "platform_machine": "x86_64",
        }
        marker = requirement.marker
        return marker is None or any(marker.evaluate({**values, "extra": extra}) for extra in ("", *extras))


def _sites_under(filesystem: LayerStack, prefix: str, version: str) -> list[str]:
    if prefix == "/usr" and not filesystem.find(f"/usr/lib/python{version}/site-packages"):  # Debian's own
        return [f"/usr/local/lib/python{version}/dist-packages", "/usr/lib/python3/dist-packages"]
    return [f"{prefix}/lib/python{version}/site-packages"]


def _version_of(filesystem: LayerStack, program: str, prefix: str) -> str | None:
    if named := re.search(r"python(3\.\d+)$", program):
        return named[1]
    libraries = filesystem.find(f"{prefix}/lib")
    names = [name for name in (libraries.children if libraries else ()) if re.fullmatch(r"python3\.\d+", name)]
    return names[0].removeprefix("python") if len(names) == 1 else None


def python_of(filesystem: LayerStack) -> BasePython | None:
    """The `python3` on the image's PATH, which is what /dayzero/serve runs. The whole image must have been read."""
    folders = filesystem.image.environment.get("PATH", _USUAL_PATH).split(":")
    programs = (f"{filesystem.resolve(folder)}/python3" for folder in folders if folder.startswith("/"))
    interpreter = next((program for program in programs if filesystem.find(program)), None)
    if interpreter is None:
        return None
    real = filesystem.resolve(interpreter)
    own_prefix, real_prefix = (posixpath.dirname(posixpath.dirname(path)) for path in (interpreter, real))
    settings = filesystem.read(f"{own_prefix}/pyvenv.cfg")
    prefix = real_prefix if settings is None else own_prefix
    if (version := _version_of(filesystem, real, prefix)) is None:
        return None
    sites = _sites_under(filesystem, prefix, version)
    if re.search(rb"(?mi)^include-system-site-packages\s*=\s*true", settings or b""):
        sites += _sites_under(filesystem, real_prefix, version)
    target = "/usr/local" if sites[0].endswith("dist-packages") else prefix
    return BasePython(filesystem, interpreter, version, target, tuple(map(filesystem.resolve, sites)))


def require_python(filesystem: LayerStack, name: str) -> BasePython:
    if (python := python_of(filesystem)) is None:
        raise CheckFailed(
            f"the base {name} has no python3 on its PATH whose version can be told",
            hint="use a base that sglang runs in, or leave [python] out",
        )
    return python
