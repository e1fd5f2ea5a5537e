"""Base images: what one holds, and which tags of its registry lie between two."""

import re
from dataclasses import dataclass, replace

from packaging.version import Version

from builder.bisect.candidates.candidate import Base
from builder.image.safety import compare_with_pin
from builder.oci.reference import RegistryReference, parse_reference
from builder.oci.registry import RegistryStore
from builder.oci.stores import open_image
from builder.recipe.manifest import Pin
from builder.recipe.sources.image_files import UPSTREAM_FILES, ImageFilesystem
from builder.recipe.sources.installed import Installed, locate_packages
from builder.recipe.sources.remotes import resolve_ref
from builder.support.context import Context
from builder.support.errors import CheckFailed

_DATE = re.compile(r"(?<!\d)20\d\d[-.]?[01]\d[-.]?[0-3]\d(?!\d)")
_RELEASE = re.compile(r"^v?(\d+\.\d+\.\d+(?:rc\d+)?(?:\.post\d+)?)")


@dataclass(frozen=True)
class Tag:
    text: str
    family: str  # the tag without its date and release
    date: str
    release: str

    @classmethod
    def of(cls, text: str) -> "Tag":
        date = _DATE.search(text)
        undated = _DATE.sub("<date>", text)
        release = _RELEASE.search(undated)
        return cls(
            text,
            _RELEASE.sub("<release>", undated),
            re.sub(r"\D", "", date[0]) if date else "",
            release[1] if release else "",
        )

    @property
    def place(self) -> tuple[str, Version]:
        return self.date, Version(self.release or "0")


def _tagged(ref: str) -> tuple[RegistryReference, Tag] | None:
    reference = parse_reference(ref)
    return (reference, Tag.of(reference.tag)) if isinstance(reference, RegistryReference) and reference.tag else None


def on_one_line(one: str, other: str) -> bool:
    """Whether two references differ in nothing but the date or the release in their tags."""
    a = _tagged(one)
    b = _tagged(other)
    return bool(a and b and (a[0].name, a[1].family) == (b[0].name, b[1].family) and a[1].place != b[1].place)


def tags_from(one: str, other: str, context: Context) -> list[tuple[str, Tag]]:
    """References from the first to the second, both included, which may be backwards in time."""
    a = _tagged(one)
    b = _tagged(other)
    assert a and b
    low, high = sorted([a[1].place, b[1].place])
    tags = map(Tag.of, RegistryStore(a[0], context).list_tags())
    between = [tag for tag in tags if tag.family == a[1].family and low < tag.place < high]
    between.sort(key=lambda tag: tag.place, reverse=a[1].place > b[1].place)
    return [(str(a[0].tagged(tag.text)), tag) for tag in (a[1], *between, b[1])]


def commit_of(pin: Pin, context: Context) -> str | None:
    if not pin.is_remote:
        return None
    return pin.commit or resolve_ref(pin.git, str(pin.git_ref), context)


class BaseContents:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._known: dict[tuple[str, str], Installed | None] = {}

    def _installed(self, base: Base, pin: Pin) -> Installed | None:
        key = (base.ref, pin.upstream.name)
        if key not in self._known:
            filesystem = ImageFilesystem(
                open_image(parse_reference(base.ref), self._context, UPSTREAM_FILES), self._context
            )
            try:
                self._known[key] = locate_packages(filesystem, [pin.upstream], base.package_paths, base.ref)[key[1]]
            except CheckFailed:  # a build that needs the package says so
                self._known[key] = None
        return self._known[key]

    def holds(self, base: Base, pin: Pin) -> bool:
        if not pin.is_remote:
            return pin.from_base
        installed = self._installed(base, pin)
        presumed = base.presumed.get(pin.upstream.name)
        verdict = compare_with_pin(installed, pin, pin.commit) if installed else None
        if verdict is None and presumed:
            return pin.commit == presumed.commit if pin.commit else pin.release == presumed.release
        return bool(verdict)

    def held(self, base: Base, like: Pin) -> Pin | None:
        """The commit or release of this upstream that the base holds, if that can be known."""
        installed = self._installed(base, like)
        presumed = base.presumed.get(like.upstream.name)
        if installed and installed.commit:
            release = _RELEASE.match(installed.version or "")
            return Pin(like.upstream, like.git, installed.commit, version=release[1] if release else None)
        if presumed and presumed.is_remote and self.holds(base, presumed):
            return replace(presumed, git=like.git)
        if installed and _RELEASE.fullmatch(installed.version or ""):
            return Pin(like.upstream, like.git, release=installed.version)
        return None
