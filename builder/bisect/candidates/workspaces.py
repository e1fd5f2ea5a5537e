"""From a candidate to an ordinary workspace, and through the ordinary build to an image."""

import shutil
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from builder.bisect.candidates.base_images import BaseContents
from builder.bisect.candidates.candidate import METHOD, Candidate
from builder.bisect.candidates.patch_series import CarriedSource, SeriesCarrier
from builder.bisect.candidates.recipe_slots import TableRow
from builder.bisect.candidates.upstream_diff import NeedsSourceBuild, upstream_patch
from builder.image.build.lower_layers import wanted_layers
from builder.image.build.pipeline import build_image
from builder.image.build.results import BuildOptions, Push
from builder.image.build.source_method import choose_builder
from builder.image.safety import refuse_compiled_changes
from builder.oci.reference import RegistryReference, parse_reference
from builder.oci.stores import open_image
from builder.patches.patched_tree import PatchedTree
from builder.patches.refresh import file_bytes
from builder.patches.series import write_series
from builder.recipe.kernels_section import KERNELS
from builder.recipe.lock import Lock, fit_lock
from builder.recipe.manifest import Manifest, Pin, SeriesChoice, TablePin
from builder.recipe.python_section import PythonSection
from builder.recipe.sources.inputs import Inputs
from builder.recipe.sources.tree import FileState
from builder.recipe.workspace import Workspace
from builder.release.protection import refuse_to_move_a_release
from builder.support.context import Context
from builder.support.errors import BadInput, CheckFailed, NotFound, Unavailable
from builder.support.files import write_atomic
from builder.tables.kinds import TRITON
from builder.tables.recipe_tables import recipe_tables
from builder.tables.table import write_table
from builder.tables.triton_configs import place_of, write_config


class Unbuildable(Exception):
    pass


@dataclass(frozen=True)
class CandidateOptions:
    image: bool
    sources: frozenset[str] = frozenset()  # upstreams whose trees the test gets
    optional: frozenset[str] = frozenset()  # those of them that it can do without
    takes_stock_image: bool = False  # a base to which nothing is added need not be built on
    push: RegistryReference | None = None


@dataclass(frozen=True)
class PreparedCandidate:
    inputs: Inputs
    trees: Mapping[str, PatchedTree]
    method: str
    notes: tuple[str, ...]
    image: str | None = None


def _write_every_series(
    folder: Path, manifest: Manifest, sources: Mapping[str, CarriedSource], leading: Mapping[str, bytes]
) -> None:
    """`leading` has the patch, if any, that brings the base's source to the candidate's commit."""
    for name in (*manifest.patched_packages, *manifest.pins):
        files: list[tuple[str, bytes, int | None]] = []
        if leading.get(name):
            files.append((f"0000-{name}-{manifest.pins[name].label}.patch", leading[name], None))
        if name in sources:
            files += [(patch.name, file_bytes(patch), patch.strip) for patch in sources[name].patches]
        write_series(folder / name, files)


def _adds_nothing(manifest: Manifest, sources: Mapping[str, CarriedSource], leading: Mapping[str, bytes]) -> bool:
    if manifest.tables or manifest.env or manifest.sections.keys() - {KERNELS} or wanted_layers(manifest):
        return False
    return not any(leading.values()) and not any(source.patches for source in sources.values())


@dataclass
class CandidateBuilder:
    template: Manifest  # for all that is no part of a candidate
    locks: Sequence[Lock]
    carrier: SeriesCarrier
    base_contents: BaseContents
    wanted: CandidateOptions
    workspace: Workspace
    folder: Path
    context: Context
    notes: list[str]
    _prepared: dict[str, PreparedCandidate] = field(default_factory=dict)
    _unreachable: set[str] = field(default_factory=set)

    def prepare(self, candidate: Candidate, built: str | None = None) -> PreparedCandidate:
        """`built` is its image from an earlier run. A network fault is raised as it is: it is not the candidate's."""
        if candidate.key not in self._prepared:
            try:
                prepared = self.lay_out(candidate, self.folder / candidate.key)
                image = self._image(prepared, candidate, built) if self.wanted.image else None
            except (CheckFailed, BadInput, NotFound) as error:
                raise Unbuildable("; ".join([error.message, *error.details[:2]])) from error
            self._prepared[candidate.key] = replace(prepared, image=image)
        return self._prepared[candidate.key]

    def lay_out(self, candidate: Candidate, root: Path) -> PreparedCandidate:
        """Write the candidate's patches and tables under `root`, and settle how it is built."""
        shutil.rmtree(root, ignore_errors=True)
        inputs = self._inputs(candidate, root)
        sources = {name: source for name in inputs.manifest.series if (source := self._source(candidate, inputs, name))}
        notes = [note for source in sources.values() for note in source.notes]
        method = "none"
        leading: dict[str, bytes] = {}
        if self.wanted.image:
            try:
                method = "layer"
                leading = self._upstream_patches(candidate, inputs, sources)
            except NeedsSourceBuild as reason:
                method = "source"
                notes.append(f"a source build, since {reason}")
        _write_every_series(root / "patches", inputs.manifest, sources, leading)
        if method == "layer" and self.wanted.takes_stock_image and _adds_nothing(inputs.manifest, sources, leading):
            method = "base"
        pins = [
            self._pin_for(pin, candidate, sources.get(name), method, is_in_base=name in leading)
            for name, pin in inputs.manifest.pins.items()
        ]
        inputs = inputs.varied(*pins)
        if method == "source":  # it cannot hold kernels
            sections = {name: value for name, value in inputs.manifest.sections.items() if name != KERNELS}
            inputs = inputs.with_manifest(replace(inputs.manifest, sections=sections))
        trees = {name: source.tree for name, source in sources.items() if name in inputs.manifest.pins}
        return PreparedCandidate(inputs, self._with_table(trees, inputs), method, tuple(notes))

    def _pin_for(
        self, pin: Pin, candidate: Candidate, source: CarriedSource | None, method: str, *, is_in_base: bool
    ) -> Pin:
        if is_in_base:
            pin = pin.in_base()
        elif method == "source" and pin.from_base and candidate.base:
            pin = self.base_contents.held(candidate.base, pin) or pin
        if source and any(patch.versions for patch in source.patches):
            return replace(pin, version=source.tree.tree.version)
        return pin

    def _inputs(self, candidate: Candidate, root: Path) -> Inputs:
        template = self.template
        settings = candidate.of("settings")
        base = candidate.base
        named = defaultdict[str, dict[str, Any]](dict)
        for name, value in settings.items():
            named[name.partition(".")[0]][name.partition(".")[2]] = value
        source_base, packages = settings.get("source_build", (template.source_base, template.source_packages))
        profiles = named["profiles"] if settings else template.profiles
        patched = sorted({patch.upstream for patch in candidate.of("patches").values()} - template.pins.keys())
        wheels = sorted(candidate.of("packages").values())
        if wheels or patched:
            named["contents"]["python"] = PythonSection(wheels, {name: f"patches/{name}" for name in patched})
        manifest = replace(
            template,
            path=root / "manifests" / template.path.name,
            parents=(),
            model=settings.get("model", template.model),
            pins={name: candidate.pin(name) for name in template.pins},
            series={name: SeriesChoice(root / "patches" / name) for name in (*template.pins, *patched)},
            base=base.ref if base else template.base,
            package_paths=base.package_paths if base else template.package_paths,
            source_base=source_base,
            source_packages=packages,
            env=named["env"],
            sections=named["contents"],
            profiles=profiles,
            tables=_tables(candidate, root / "manifests" / "moe"),
            required_tokens={},  # a missing row is something to try, not a reason to refuse the build
        )
        return Inputs(manifest, fit_lock(manifest, list(self.locks)), self.context)

    def _source(self, candidate: Candidate, inputs: Inputs, name: str) -> CarriedSource | None:
        has_patches = bool(self.carrier.patches_of(candidate, name))
        if not has_patches and (name not in self.wanted.sources or name in self._unreachable):
            return None
        try:
            tree = inputs.tree(name)
        except (Unavailable, CheckFailed) as error:
            if has_patches or name not in self.wanted.optional:
                raise
            self._unreachable.add(name)
            self._note(f"DAYZERO_{name.upper()}_DIR is empty; {name} is the same at both ends, and: {error.message}")
            return None
        return self.carrier.carry(candidate, tree)

    def _note(self, note: str) -> None:
        if note not in self.notes:
            self.notes.append(note)
            self.context.progress.say(f"warning: {note}")

    def _upstream_patches(
        self, candidate: Candidate, inputs: Inputs, sources: Mapping[str, CarriedSource]
    ) -> dict[str, bytes]:
        assert candidate.base
        if METHOD in candidate.parts:
            raise NeedsSourceBuild("one was asked for")
        for source in sources.values():
            try:
                refuse_compiled_changes(source.tree)
            except BadInput as error:
                raise NeedsSourceBuild(f"a patch changes {error.details[0]}") from error
        pins = {name: pin for name, pin in inputs.manifest.pins.items() if not inputs.manifest.is_overlaid(name)}
        for name, pin in pins.items():
            presumed = candidate.base.presumed.get(name)
            if pin.image and (presumed is None or presumed.label != pin.label):
                raise NeedsSourceBuild(f"{name} is {pin.label}, which cannot be compared with the base's")
        lacking = [pin for pin in pins.values() if pin.is_remote and not self.base_contents.holds(candidate.base, pin)]
        return {pin.upstream.name: upstream_patch(inputs, candidate.base, pin, self.base_contents) for pin in lacking}

    def _with_table(self, trees: dict[str, PatchedTree], inputs: Inputs) -> dict[str, PatchedTree]:
        """The aiter that a test gets holds the tables where an image would."""
        if "aiter" not in trees or "aiter" not in self.wanted.sources or not inputs.manifest.tables:
            return trees
        tables = recipe_tables(inputs)
        for line in tables.out_of_reach:
            self._note(f"DAYZERO_AITER_DIR lacks {line}")
        files = {name: FileState(file.data) for name, file in tables.files(tables.aiters_kinds).items()}
        return {**trees, "aiter": trees["aiter"].changed(files)}

    def _image(self, prepared: PreparedCandidate, candidate: Candidate, built: str | None) -> str:
        if prepared.method == "base":
            return prepared.inputs.manifest.base
        if built and prepared.method == "source":
            with suppress(NotFound):
                open_image(parse_reference(built), self.context)
                return built
        method: Literal["layer", "source"] = "source" if prepared.method == "source" else "layer"
        push = self.wanted.push and self.wanted.push.tagged(f"bisect-{candidate.key}")
        if method == "source" and not push:
            out = self.context.cache.new_entry("images", f"bisect-{candidate.key}")
        else:
            out = None
        options = BuildOptions(
            method, out=out, push=Push(push, refuse_to_move_a_release) if push else None, proofs=False
        )
        if method == "source":
            try:
                choose_builder(options, self.context.progress)
            except Unavailable as error:
                raise CheckFailed(f"it is {prepared.notes[-1]}; {error.message}") from error
        build = build_image(prepared.inputs, self.workspace, options)
        return str(push.pinned(str(build.digest))) if push else f"oci:{build.layout}:{build.tag}"


def _tables(candidate: Candidate, folder: Path) -> tuple[TablePin, ...]:
    parts = candidate.of("tables")
    if "" in parts:
        return tuple(parts[""])
    by_table: dict[int, list[TableRow]] = defaultdict(list)
    for loaded, row in (pair for rows in parts.values() for pair in rows):
        by_table[id(loaded)].append((loaded, row))
    pins = []
    for number, rows in enumerate(by_table.values(), 1):
        loaded = rows[0][0]
        file = folder / f"{number}-{loaded.pin.name}"
        if loaded.table.kind == TRITON:
            file = folder / str(number) / place_of(rows[0][1])
            write_atomic(file, write_config(row for _, row in rows))
        else:
            write_atomic(file, write_table((row.cells for _, row in rows), loaded.table.columns))
        own = loaded.pin
        pins.append(
            TablePin(file.name, file, drop_rows=own.drop_rows, kind=loaded.table.kind.name, rebuild=own.rebuild)
        )
    return tuple(pins)
