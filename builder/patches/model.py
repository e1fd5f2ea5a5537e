"""A patch file, parsed."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from packaging.specifiers import SpecifierSet


@dataclass(frozen=True)
class Hunk:
    old_start: int
    old: tuple[bytes, ...]  # lines with their endings
    new: tuple[bytes, ...]
    leading_context: int
    trailing_context: int
    header: str
    new_start: int

    def reversed(self) -> "Hunk":
        return replace(self, old_start=self.new_start, new_start=self.old_start, old=self.new, new=self.old)


@dataclass(frozen=True)
class FileChange:
    """Paths are as the patch spells them, `a/` and all; None stands for /dev/null."""

    old_path: str | None
    new_path: str | None
    hunks: tuple[Hunk, ...] = ()
    new_mode: int | None = None
    is_copy: bool = False
    is_git: bool = False
    text: bytes = field(default=b"", compare=False)  # the file's whole section of the patch
    binary: bytes | None = None  # the index line and the "GIT binary patch" block


@dataclass(frozen=True)
class Commit:
    header: bytes  # all that stands above the first diff
    changes: tuple[FileChange, ...]
    subject: str
    message: str
    author: str | None = None
    date: str | None = None
    signature: bytes = b""  # what follows the last diff


@dataclass(frozen=True)
class Patch:
    path: Path
    text: bytes  # with the file's BOM and line endings made plain
    commits: tuple[Commit, ...]
    had_crlf: bool = False
    strip: int | None = None  # -pN from a quilt series
    versions: "SpecifierSet | None" = None
    gpus: tuple[str, ...] = ()
    proof_name: str | None = None

    @property
    def name(self) -> str:
        return self.path.name
