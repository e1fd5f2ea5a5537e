"""The build context of the source method."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

from builder.image.layer_files import HOME, ContentItem, FileSwap, own_files, swaps_in
from builder.image.survey import Survey
from builder.recipe.constraints import Constraints
from builder.recipe.sources.tree import FileState, write_state
from builder.recipe.upstreams import UPSTREAMS
from builder.support.errors import BadInput
from builder.support.files import MB, decode_verbatim, encode_verbatim, read_limited, readable_json

_MAX_LINE = 65_535


class ExtraContents(NamedTuple):
    """What goes in after sglang and aiter are built."""

    packages: Sequence[str] = ()
    files: Mapping[str, FileState] = MappingProxyType({})
    hashes: Mapping[str, str] = MappingProxyType({})  # of the locked wheels, by NAME==VERSION


def _write_extras(folder: Path, extras: ExtraContents, swaps: Iterable[FileSwap]) -> None:
    """Numbered files and a list of their places, since a COPY of a tree would change the owners of the base's folders."""
    steps = [{"path": path} for path in extras.files]
    states: list[FileState | None] = list(extras.files.values())
    for swap in (swap for swap in swaps if swap.name.partition("/")[0] not in UPSTREAMS):
        steps.append({"name": swap.name, "before": swap.before or ""})
        states.append(swap.after)
    for number, state in enumerate(states):
        write_state(folder / str(number), state)
    listing = {"packages": extras.packages, "hashes": dict(extras.hashes), "files": steps}
    write_state(folder / "extras.json", FileState(readable_json(listing)))


def _quoted(text: str) -> str:
    """Text that a Dockerfile takes literally."""
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"').replace("$", "\\$") + '"'


def _dockerfile_with(dockerfile: Path, env: Mapping[str, str], labels: Mapping[str, str]) -> bytes:
    lines = decode_verbatim(read_limited(dockerfile, MB), dockerfile).splitlines()
    for instruction, values in (("ENV", env), ("LABEL", dict(sorted(labels.items())))):
        if values:  # one instruction each: the engine commits an image for every one
            pairs = " \\\n    ".join(f"{name}={_quoted(value)}" for name, value in values.items())
            lines.append(f"{instruction} {pairs}")
    text = encode_verbatim("\n".join([*lines, ""]))
    longest = max(text.splitlines(), key=len, default=b"")
    if len(longest) > _MAX_LINE:
        start = longest[:40].decode(errors="replace").strip()
        raise BadInput(
            f"a Dockerfile's line may have {_MAX_LINE} bytes, and this one has {len(longest)}: {start}",
            hint="shorten that part of the recipe, or use the layer method",
        )
    return text


def write_context(
    folder: Path,
    dockerfile: Path,
    contents: Iterable[ContentItem],
    survey: Survey,
    *,
    packages: Sequence[str],
    env: Mapping[str, str],
    labels: Mapping[str, str],
    constraints: Constraints | None = None,
    extras: ExtraContents | None = None,
) -> None:
    _write_extras(folder / "extras", extras or ExtraContents(), swaps_in(contents))
    for name, patched in (pair for item in contents for pair in item.trees.items() if pair[0] in UPSTREAMS):
        patched.tree.copy_to(folder / name, patched.changes)
    for swap in swaps_in(item for item in contents if not item.trees):
        name, _, inside = swap.name.partition("/")
        write_state(folder / name / UPSTREAMS[name].package / inside, swap.after)
    for entry in own_files(contents, survey):
        if entry.kind == "file":
            write_state(folder / entry.path.lstrip("/"), FileState(entry.data, entry.mode))
    constraints = constraints or Constraints()
    # Apart from the pins, so that a change of sglang's commit alone does not compile aiter again.
    write_state(folder / HOME.lstrip("/") / "constraints.txt", FileState(constraints.heading.encode()))
    write_state(folder / "constraints.txt", FileState("".join(f"{pin}\n" for pin in constraints.pins).encode()))
    write_state(folder / "hashes.json", FileState(readable_json(dict(constraints.hashes))))
    write_state(folder / "steps.py", FileState(Path(__file__).with_name("source_steps.py").read_bytes()))
    for path in folder.rglob("*"):  # whatever the builder's umask, any user of the image can read it
        if not path.is_symlink():
            path.chmod(0o755 if path.is_dir() or path.stat().st_mode & 0o100 else 0o644)
    (folder / "packages.txt").write_text("".join(f"{package}\n" for package in packages))
    (folder / "Dockerfile").write_bytes(_dockerfile_with(dockerfile, env, labels))
