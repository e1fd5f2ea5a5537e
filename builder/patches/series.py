"""Which patches a folder holds, in which order, and which of them a recipe takes."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from packaging.version import InvalidVersion, Version

from builder.patches.model import Patch
from builder.patches.parser import read_patch
from builder.recipe.manifest import SeriesChoice
from builder.support.errors import BadInput
from builder.support.files import MB, decode_text, read_limited, stays_inside, write_atomic
from builder.support.suggest import did_you_mean

RETIRED_FOLDER = "retired"
QUILT_FILE = "series"
MAX_PATCHES = 2000
_SUFFIXES = (".patch", ".diff")


class Series(NamedTuple):
    folder: Path
    patches: tuple[Patch, ...]
    skipped: frozenset[str] = frozenset()  # names that the manifest leaves out
    unlisted: tuple[str, ...] = ()  # patch files that the quilt series does not name

    def why_not(self, patch: Patch, gpu: str, version: str | None) -> str | None:
        """Why the patch is not for this GPU and upstream version, or None if it is."""
        if patch.name in self.skipped:
            return "the manifest skips it"
        if patch.gpus and gpu not in patch.gpus:
            return f"it is for {', '.join(patch.gpus)}"
        if patch.versions is None:
            return None
        try:
            return None if Version(version or "") in patch.versions else f"it is for versions {patch.versions}"
        except InvalidVersion as error:
            raise BadInput(
                f"{patch.path} is for versions {patch.versions}, and the version of this source is not known",
                hint="pin a release, or say which version the source counts as with `version` in the manifest",
            ) from error

    def chosen(self, gpu: str, version: str | None) -> list[Patch]:
        return [patch for patch in self.patches if self.why_not(patch, gpu, version) is None]


def number_of(name: str) -> int | None:
    digits = re.match(r"[0-9]+", name)
    return int(digits[0]) if digits else None


def without_number(name: str) -> str:
    return re.sub(r"^[0-9]+[-_]*", "", name)


def next_number(patches: Iterable[Patch]) -> int:
    return max((number_of(patch.name) or 0 for patch in patches), default=0) + 1


def holds_patches(folder: Path) -> bool:
    return any(file.suffix.lower() in _SUFFIXES or file.name == QUILT_FILE for file in folder.glob("[!.]*"))


def load_series(choice: SeriesChoice) -> Series:
    folder = choice.folder
    files = sorted(
        file
        for file in (folder.iterdir() if folder.is_dir() else ())
        if file.suffix.lower() in _SUFFIXES and not file.name.startswith(".") and not file.is_dir()
    )
    if len(files) > MAX_PATCHES:
        raise BadInput(f"{folder} holds over {MAX_PATCHES} patches", hint="check that it is the right folder")
    order = _quilt_order(folder) if (folder / QUILT_FILE).is_file() else _number_order(files)
    patches = tuple(read_patch(file, strip) for file, strip in order)
    skipped = set()
    for word in choice.skip:
        named = {patch.name for patch in patches if _is_named(patch.path, word)}
        # A rebase of another manifest may have retired it.
        if not named and not any(_is_named(file, word) for file in (folder / RETIRED_FOLDER).glob("*")):
            raise BadInput(
                f"skip_patches names {word!r}, which is not in {folder}",
                hint=did_you_mean(word, [p.name for p in patches]),
            )
        skipped |= named
    listed = {file for file, _ in order}
    return Series(folder, patches, frozenset(skipped), tuple(file.name for file in files if file not in listed))


def _is_named(file: Path, word: str) -> bool:
    return word in (file.name, file.stem) or (word.isdigit() and int(word) == number_of(file.name))


def _number_order(files: list[Path]) -> list[tuple[Path, int | None]]:
    by_number: dict[int, Path] = {}
    for file in files:
        number = number_of(file.name)
        if number is None:
            raise BadInput(
                f"{file} has no number, so its place in the series is not known",
                hint=f"rename it like 0010-{file.name}, or park it as {file.name}.disabled",
            )
        if number in by_number:
            raise BadInput(
                f"two patches in {file.parent} have the duplicate number {number}",
                details=[by_number[number].name, file.name],
                hint="renumber one; gaps are fine",
            )
        by_number[number] = file
    return [(by_number[number], None) for number in sorted(by_number)]


def write_series(folder: Path, patches: Sequence[tuple[str, bytes, int | None]]) -> None:
    """Each patch's name, text and -p level, in order."""
    for name, text, _ in patches:
        if "/" in name or not stays_inside(name):
            raise BadInput(f"{name!r} is not a patch's name", hint="use a plain file name")
        write_atomic(folder / name, text)
    write_atomic(folder / QUILT_FILE, quilt_listing((name, strip) for name, _, strip in patches))


def quilt_listing(entries: Iterable[tuple[str, int | None]]) -> bytes:
    return "".join(name + ("" if strip is None else f" -p{strip}") + "\n" for name, strip in entries).encode()


def quilt_entry(line: str) -> tuple[str, list[str]]:
    """The name and options on a line of a quilt series; the name is empty for a blank or a comment."""
    name, *options = re.split(r"\s+(?=-\w+(?:\s|$))", re.sub(r"(^|\s)#.*", "", line).strip())
    return name, options


def _quilt_order(folder: Path) -> list[tuple[Path, int | None]]:
    path = folder / QUILT_FILE
    order: dict[Path, int | None] = {}
    for number, line in enumerate(decode_text(read_limited(path, MB)).splitlines(), 1):
        name, options = quilt_entry(line)
        name = name.removeprefix("./")
        if not name:
            continue
        if not stays_inside(name) or not (folder / name).is_file():
            raise BadInput(f"{path}:{number}: there is no patch {name} in {folder}", hint="correct or remove the line")
        if any(file.name == Path(name).name for file in order):
            raise BadInput(
                f"{path}:{number}: a patch named {Path(name).name} is listed twice",
                hint="remove or rename one",
            )
        if unknown := [option for option in options if not re.fullmatch(r"-p\d", option)]:
            raise BadInput(
                f"{path}:{number}: the option {unknown[0]} is not supported",
                hint="only -pN is; refresh the patch",
            )
        order[folder / name] = int(options[-1][2:]) if options else None
    return list(order.items())
