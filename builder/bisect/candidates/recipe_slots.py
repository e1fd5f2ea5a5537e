"""Taking the two ends apart into candidates."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from packaging.utils import canonicalize_name

from builder.bisect.candidates.base_images import BaseContents, on_one_line
from builder.bisect.candidates.candidate import BASE, WHOLE_TABLES, Base, Candidate, Part, Slot, source_part
from builder.bisect.candidates.good_and_bad import End
from builder.image.build.stages import resolve_moving_refs
from builder.oci.reference import RegistryReference, parse_reference
from builder.patches.model import Patch
from builder.patches.series import load_series, without_number
from builder.patches.series_inputs import folders_of_package_patches
from builder.recipe.manifest import Manifest, Pin
from builder.recipe.python_section import PythonSection
from builder.recipe.sources.base_python import requirements_in
from builder.recipe.sources.inputs import Inputs
from builder.recipe.sources.package_wheels import text_in, wheel_file
from builder.support.errors import CheckFailed, Unavailable
from builder.support.files import content_key, read_limited, sha256
from builder.support.plugins import content_kind
from builder.tables.loading import LoadedTable, load_table
from builder.tables.table import MAX_TABLE_SIZE, MEASURES, Row, row_name

Parts = dict[Slot, Part]
TableRow = tuple[LoadedTable, Row]


@dataclass(frozen=True)
class OwnPatch:
    patch: Patch
    upstream: str
    made_for: tuple[Inputs, ...]  # one for each end that has it


def take_apart(
    good: End, bad: End, base_contents: BaseContents, *, images: bool, stock: bool
) -> tuple[Candidate, Candidate]:
    ends = (good, bad)
    has_base = images or any(pin.from_base for end in ends for pin in end.inputs.manifest.pins.values())
    sides = [_sources(end) | (_base(end) if has_base else {}) for end in ends]
    if has_base:
        _let_sources_follow_the_base(sides, ends, base_contents)
    for side, patches, tables in [] if stock else zip(sides, _patches(ends, images), _tables(ends), strict=True):
        side.update(patches | tables)
    for side, end in zip(sides, ends, strict=True):
        side.update(
            _settings(end.inputs.manifest) | _other_contents(end.inputs) | _packages(end.inputs) if images else {}
        )
    return Candidate(sides[0]), Candidate(sides[1])


def _exact_pins(inputs: Inputs) -> dict[str, Pin]:
    resolve_moving_refs(inputs)
    return {
        name: replace(pin, ref=None, commit=inputs.lock.sources[name].commit) if pin.is_remote else pin
        for name, pin in inputs.manifest.pins.items()
    }


def _sources(end: End) -> Parts:
    return {Slot(name): source_part(pin) for name, pin in _exact_pins(end.inputs).items()}


def _base(end: End) -> Parts:
    manifest = end.inputs.manifest
    try:
        digest = end.inputs.image().digest
    except Unavailable as error:
        advice = f"{error.hint or 'check the network'}; a test that needs only the sources can run with --no-image"
        raise type(error)(f"the base {manifest.base} is out of reach", details=[error.message], hint=advice) from error
    reference = parse_reference(manifest.base)
    ref = str(replace(reference, digest=digest)) if isinstance(reference, RegistryReference) else manifest.base
    has_own_base = manifest.base != end.made_for.manifest.base
    presumed = _exact_pins(end.made_for if end.is_ref and not has_own_base else end.inputs)
    label = manifest.base.partition("@")[0] + ("" if getattr(reference, "tag", None) else f"@{digest[:19]}")
    return {BASE: Part(digest, label, Base(ref, manifest.package_paths, presumed), ref)}


def _let_sources_follow_the_base(sides: list[Parts], ends: Sequence[End], base_contents: BaseContents) -> None:
    """Between two nightlies or two releases' images, every image brings its own sglang and aiter."""
    bases: list[Base] = [side[BASE].value for side in sides]
    if not on_one_line(bases[0].ref, bases[1].ref):
        return
    for name in ends[0].inputs.manifest.pins:
        pins: list[Pin] = [side[Slot(name)].value for side in sides]
        if all(end.is_ref or base_contents.holds(base, pin) for end, base, pin in zip(ends, bases, pins, strict=True)):
            for side, pin in zip(sides, pins, strict=True):
                side[Slot(name)] = source_part(pin.in_base())


def _has_series(inputs: Inputs, name: str, images: bool) -> bool:
    """Other packages than the two upstreams are only in an image."""
    if name in inputs.manifest.pins:
        return True
    return images and name in folders_of_package_patches(inputs.manifest) and inputs.package_tree(name) is not None


def _packages(inputs: Inputs) -> Parts:
    """Each wheel by itself, and before those that require it: one that only came along can then be tried alone."""
    waiting = {wheel.name: wheel for wheel in inputs.wheels()}
    parts: dict[Slot, Part] = {}

    def add(name: str) -> None:
        if wheel := waiting.pop(name, None):
            for requirement in requirements_in(text_in(wheel_file(wheel, inputs.context), "METADATA")):
                add(canonicalize_name(requirement.name))
            parts[Slot("packages", name)] = Part(wheel.sha256, f"{name} {wheel.version}", wheel.line, wheel.url)

    for name in list(waiting):
        add(name)
    return parts


def _patches(ends: Sequence[End], images: bool) -> list[Parts]:
    sides: list[Parts] = [{}, {}]
    for side, end in zip(sides, ends, strict=True):
        for upstream, choice in end.inputs.manifest.series.items():
            if not _has_series(end.made_for, upstream, images):
                continue
            series = load_series(choice)
            for patch in (patch for patch in series.patches if patch.name not in series.skipped):
                slot = Slot("patches", f"{upstream}/{without_number(patch.name)}")  # numbers may change
                slot = Slot("patches", f"{upstream}/{patch.name}") if slot in side else slot
                identity = content_key(sha256(patch.text), patch.strip)
                side[slot] = Part(identity, patch.name, OwnPatch(patch, upstream, (end.made_for,)), str(patch.path))
    for slot in sides[0].keys() & sides[1].keys():
        if (part := sides[0][slot]) == sides[1][slot]:
            made_for = tuple(end.made_for for end in ends)
            sides[0][slot] = sides[1][slot] = replace(part, value=replace(part.value, made_for=made_for))
    return sides


def _tables(ends: Sequence[End]) -> list[Parts]:
    """Row by row only if the ends differ, since a pinned table may be out of reach."""
    pinned = [
        content_key(
            [
                (sha256(read_limited(t.file, MAX_TABLE_SIZE)) if t.file else t.sha256, t.drop_tags, t.drop_rows)
                + (("rebuild",) if t.rebuild else ())  # left out otherwise, so that a saved bisection still fits
                for t in end.inputs.manifest.tables
            ]
        )
        for end in ends
    ]
    if pinned[0] == pinned[1]:
        tables = ends[0].inputs.manifest.tables
        return [{WHOLE_TABLES: Part(pinned[0], "the tables", tables)} if tables else {}] * 2
    return [dict(_rows(end.inputs)) for end in ends]


def _rows(inputs: Inputs) -> Iterator[tuple[Slot, Part]]:
    """Two tables may both have a key, when the pinned aiter can run only one of the rows."""
    by_key = defaultdict(list)
    for loaded in (load_table(pin, inputs.context) for pin in inputs.manifest.tables):
        if problems := loaded.table.problems:
            raise CheckFailed(f"{loaded.table.name} cannot be read", details=map(str, problems[:10]), hint="correct it")
        for row in loaded.table.rows:
            if row.tag not in loaded.pin.drop_tags:
                by_key[row_name(loaded.table.kind, row)].append((loaded, row))
    for key, rows in by_key.items():
        identity = content_key([_choices(row) for _, row in rows])
        row = rows[-1][1]
        what = f"{row.cells['token']} tokens at inter_dim {row.cells['inter_dim']}" if "token" in row.cells else key
        label = f"the row for {what}" + (f" ({', '.join(row.kernels)})" if row.kernels else "")
        yield Slot("tables", key), Part(identity, label, rows, f"{row.table}:{row.line}")


def _choices(row: Row) -> dict[str, str]:
    """What aiter acts on. A row that was only timed again is the same row."""
    ignored = (*MEASURES, "origin", "gfx")
    return {column: cell for column, cell in row.cells.items() if column not in ignored and cell not in ("", "0")}


def _settings(manifest: Manifest) -> Parts:
    values: dict[str, object] = {
        "model": manifest.model,
        "source_build": (manifest.source_base, manifest.source_packages),
        **{f"env.{name}": value for name, value in manifest.env.items()},
        **{f"profiles.{name}": profile for name, profile in manifest.profiles.items()},
    }
    return {Slot("settings", name): Part(content_key(repr(value)), name, value) for name, value in values.items()}


def _other_contents(inputs: Inputs) -> Parts:
    """A content kind's settings are one part."""
    return {
        Slot("settings", f"contents.{name}"): Part(content_key(content_kind(name).fingerprint(inputs)), name, settings)
        for name, settings in inputs.manifest.sections.items()
        if not isinstance(settings, PythonSection)
    }
