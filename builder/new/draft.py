"""`dayzero new`: a recipe for a model, from its audit."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from builder.audit import shapes
from builder.audit.architectures import module_of
from builder.audit.dry import dry_audit
from builder.audit.model import Audit, audit_model, recipes_series_on
from builder.dryrun.findings import Finding
from builder.dryrun.hosts import DryRunHost
from builder.dryrun.model_files import ModelFiles
from builder.dryrun.proving import prover_for
from builder.dryrun.recipe_runner import runner_for
from builder.new.base import base_for_a_draft, with_its_aiter
from builder.new.guards import DraftedGuard, draft_guard
from builder.new.layouts import LayoutSearch
from builder.new.moe_shape import shape_for_any_layout
from builder.new.untunable import accept_untunable
from builder.patches.edit.series_repo import slug_of
from builder.patches.model import Patch
from builder.patches.parser import parse_patch
from builder.patches.patched_tree import PatchedTree
from builder.patches.refresh import file_bytes
from builder.patches.series import QUILT_FILE, next_number, number_of, quilt_listing
from builder.patches.series_files import FileChanges
from builder.proofs.gpu_checks import checks_of
from builder.proofs.runner import Prover
from builder.recipe.accept import Accept
from builder.recipe.gpu_models import GpuModel
from builder.recipe.kernels_section import KERNELS, KernelsSection, kernels_section
from builder.recipe.lock import fit_lock, lock_path
from builder.recipe.manifest import GATED_DEPTH, Limits, Manifest, SeriesChoice, TablePin
from builder.recipe.manifest_writer import manifest_text
from builder.recipe.python_section import PythonSection, python_section
from builder.recipe.sources.checkpoint import Checkpoint
from builder.recipe.sources.inputs import Inputs
from builder.recipe.sources.plain_files import PlainFile
from builder.recipe.workspace import Workspace
from builder.runners.server.profile import Profile
from builder.support.context import Context
from builder.support.errors import BadInput, CheckFailed, Unavailable
from builder.support.files import MB, read_limited
from builder.tables.columns import TOKEN
from builder.tables.loading import load_table
from builder.tables.merge import untuned_csv

_MODEL_SPECIFIC = re.compile(r"srt/models/|.*/csrc/")

_PARSER_FLAGS = ("--tool-call-parser", "--reasoning-parser")


@dataclass
class DraftedRecipe:
    name: str
    audit: Audit
    files: FileChanges = field(default_factory=dict)
    patches: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class DraftOptions:
    published: Sequence[Profile] = ()
    base: str | None = None
    has_own_aiter: bool = False
    dry: tuple[ModelFiles, DryRunHost] | None = None  # without it, the draft is from the static audit
    files: Sequence[PlainFile] = ()  # that the published profiles name


def require_free(workspace: Workspace, name: str) -> None:
    places = (workspace.root / "manifests" / f"{name}.toml", workspace.root / "patches" / f"sglang-{name}")
    if taken := [str(place) for place in places if place.exists()]:
        raise BadInput(f"there is a recipe named {name} already", details=taken, hint="choose another with --name")


def default_name(checkpoint: Checkpoint, gpu: GpuModel) -> str:
    file = Path(checkpoint.file)
    words = checkpoint.name.rpartition("/")[2] if file.name == "config.json" else file.stem
    return f"{re.sub(r'[^a-z0-9.]+', '-', words.lower()).strip('-.') or 'model'}-{gpu.model.lower()}"


def _usable_patches(recipe: Inputs, inputs: Inputs, prover: Prover, notes: list[str]) -> list[Patch]:
    outcomes = recipes_series_on(recipe, inputs, prover).outcomes
    notes += [f"{o.patch.name} is left out ({o.state}): {o.evidence}" for o in outcomes if not o.is_kept]
    return [o.new_patch or o.patch for o in outcomes if o.is_kept]


def _for_this_model(audit: Audit, notes: list[str]) -> list[Patch]:
    """Leave out a patch only if it changes nothing but models and kernels that this model cannot reach."""
    tree = audit.source.tree
    reached = set(audit.kernels.reached_files if audit.kernels else ())
    kept: list[Patch] = []
    left: list[Patch] = []
    for index, applied in enumerate(audit.source.applied):
        paths = [path.removeprefix(f"{tree.upstream.package}/") for path in applied.paths if tree.read(path)]
        later = {path for other in audit.source.applied[index + 1 :] for path in other.paths}
        is_foreign = (
            paths
            and all(_MODEL_SPECIFIC.match(path) and path not in reached for path in paths)
            and later.isdisjoint(applied.paths)
        )
        (left if is_foreign else kept).append(applied.patch)
    notes += [f"{patch.name} is left out: this model does not reach what it changes" for patch in left]
    return kept


def _profiles(
    checkpoint: Checkpoint, inputs: Inputs, source: PatchedTree, model: str, options: DraftOptions, notes: list[str]
) -> list[Profile]:
    manifest = inputs.manifest
    if options.dry and not options.published and module_of(source, checkpoint.architecture):
        files, place = options.dry
        return LayoutSearch(files, runner_for(inputs, source, place, []), notes).profiles()
    profiles = list(options.published)
    if not profiles:
        notes.append(
            f"with no dry run, the profiles are {manifest.name}'s: check their arguments, and add the model's parsers"
        )
        profiles = [p if model == manifest.model else _without_parsers(p) for p in manifest.profiles.values()]
    revision = ("--revision", checkpoint.revision) if checkpoint.revision else ()
    return [p if p.value_of("--revision") else replace(p, args=(*p.args, *revision)) for p in profiles]


def _without_the_workspaces_package_series(inputs: Inputs, notes: list[str]) -> Inputs:
    """A recipe that names none gets every patches/NAME/, and those were made for other models."""
    manifest = inputs.manifest
    python = python_section(manifest.sections)
    if python.patches is not None:
        return inputs
    notes += [f"patches/{name}/ is left out; python.patches can name it" for name in manifest.patched_packages]
    series = {name: choice for name, choice in manifest.series.items() if name in manifest.pins}
    sections = {**manifest.sections, "python": PythonSection(python.packages, {})}
    return inputs.with_manifest(replace(manifest, series=series, sections=sections))


def _without_captured_kernels(manifest: Manifest) -> Manifest:
    if section := kernels_section(manifest.sections):
        return replace(manifest, sections={**manifest.sections, KERNELS: KernelsSection(section.ahead_of_time)})
    return manifest


def _with_files(manifest: Manifest, files: Sequence[PlainFile]) -> Manifest:
    """Each takes the place of any that goes to the same path."""
    by_place = {each.to: each for each in (*manifest.sections.get("files", ()), *files)}
    return replace(manifest, sections={**manifest.sections, "files": list(by_place.values())}) if files else manifest


def _notes_on_shallow_drafts(profiles: Sequence[Profile]) -> list[str]:
    return [
        f"{profile.name} drafts {profile.speculation.steps} tokens, and the gate also serves it at depth {GATED_DEPTH}; "
        "if its kernels cannot do that, say so under [[accept.depth]]"
        for profile in profiles
        if profile.speculation and profile.speculation.steps < GATED_DEPTH
    ]


def _next_cuda_only_kernel(audit: Audit, tried: set[str]) -> Finding | None:
    for finding in audit.findings:
        if finding.kind == "cuda-only-kernel" and finding.facts["kernel"] not in tried:
            tried.add(finding.facts["kernel"])
            return finding
    return None


def _guard_for(
    finding: Finding,
    number: int,
    folder: Path,
    manifest: Manifest,
    prover: Prover,
    result: DraftedRecipe,
    context: Context,
) -> Patch | None:
    """A patch that guards the kernel's include. Its proof, or the reason why there is none, goes into the result."""
    kernel = finding.facts["kernel"]
    toolchain = prover.toolchain()
    if isinstance(toolchain, str):
        result.notes.append(f"no patch for {kernel}: {toolchain}")
        return None
    draft = draft_guard(finding, result.audit.source, manifest.gpu, toolchain, context)
    if not isinstance(draft, DraftedGuard):
        result.notes.append(f"no patch for {kernel}: {draft}")
        return None
    stem = f"{number:04}-guard-{slug_of(kernel)}"
    result.files[manifest.proofs / f"{stem}.py"] = draft.proof
    return parse_patch(draft.patch, folder / f"{stem}.patch")


def _series_files(patches: Sequence[Patch], folder: Path) -> FileChanges:
    """In a folder of their own, so that this model's patches never change another model's image."""
    files: FileChanges = {folder / patch.name: file_bytes(patch) for patch in patches}
    is_quilt = any(patch.strip is not None or number_of(patch.name) is None for patch in patches)
    if is_quilt or not patches:
        files[folder / QUILT_FILE] = quilt_listing((patch.name, patch.strip) for patch in patches)
    return files


def draft_recipe(
    checkpoint: Checkpoint,
    recipe: Inputs,
    inputs: Inputs,
    workspace: Workspace,
    name: str,
    model: str,
    options: DraftOptions | None = None,
) -> DraftedRecipe:
    require_free(workspace, name)
    options = options or DraftOptions()
    context = inputs.context
    notes: list[str] = []
    path = workspace.root / "manifests" / f"{name}.toml"
    folder = workspace.root / "patches" / f"sglang-{name}"
    prover = prover_for(inputs, set_up=bool(options.dry))
    stock = PatchedTree(inputs.tree("sglang"))
    patched = stock.with_patches(_usable_patches(recipe, inputs, prover, notes))
    base = base_for_a_draft(inputs, recipe.manifest, options.base, notes)
    inputs = inputs.varied(base=base.image)
    if not options.has_own_aiter:
        inputs = with_its_aiter(inputs, recipe.manifest, notes)
    inputs = inputs.with_manifest(_with_files(inputs.manifest, options.files))
    inputs = inputs.with_manifest(_without_captured_kernels(inputs.manifest))
    if model != inputs.manifest.model:
        inputs = _without_the_workspaces_package_series(inputs, notes)
    if options.dry and model != inputs.manifest.model:  # the variables were set for another model
        inputs = inputs.with_manifest(replace(inputs.manifest, env={}))
    profiles = {profile.name: profile for profile in _profiles(checkpoint, inputs, patched, model, options, notes)}
    notes += _notes_on_shallow_drafts(options.published)
    inputs = inputs.with_manifest(replace(inputs.manifest, profiles=profiles, required_tokens={}, moe_shape=None))
    manifest = replace(inputs.manifest, path=path)

    def audited(source: PatchedTree) -> Audit:
        if options.dry is None:
            return audit_model(checkpoint, inputs, source)
        files, place = options.dry
        return dry_audit(files, inputs, source, place, list(profiles.values()))

    audit = audited(patched)
    if audit.kernels is None:
        causes = [*(finding.message for finding in audit.findings), *audit.unchecked]
        raise CheckFailed(causes[0], hint=audit.findings[0].remedy if audit.findings else "draft with --static")
    patches = _for_this_model(audit, notes)
    if options.dry and len(patches) < len(patched.applied):
        audit = audited(stock.with_patches(patches))
    result = DraftedRecipe(name, audit, notes=notes)

    tried: set[str] = set()
    while finding := _next_cuda_only_kernel(audit, tried):
        if patch := _guard_for(finding, next_number(patches), folder, manifest, prover, result, context):
            patches.append(patch)
            notes.append(f"{patch.name} is drafted, so the findings above no longer have this one: {finding.message}")
            audit = result.audit = audited(stock.with_patches(patches))  # a shared header may fix others

    result.patches = [patch.name for patch in patches]
    result.files |= _series_files(patches, folder)
    manifest = replace(manifest, accept=Accept())
    if options.dry:
        files, place = options.dry
        manifest = replace(manifest, accept=accept_untunable(audit, inputs, place, notes))
        dry_run = partial(dry_audit, files, inputs, stock.with_patches(patches), place)
        audit.shape = shape_for_any_layout(audit, manifest, dry_run, notes)
        if audit.keys_to_tune and not audit.shape:
            notes.append("no [moe.shape] gives the recorded keys: hand the file of untuned shapes to aiter's tuner")
    tables = _useful_tables(inputs, audit, recipe.manifest.moe_shape == audit.shape, notes)
    copies = [PlainFile(path.with_name(f"{name}-{Path(each.to).name}"), each.to) for each in options.files]
    result.files |= {
        copy.source: read_limited(each.source, MB) for copy, each in zip(copies, options.files, strict=True)
    }
    drafted = _drafted(_with_files(manifest, copies), audit, model, tables, folder)
    heading = f"# Drafted by `dayzero new` from {'a dry run' if audit.runs else 'the static audit'}. It has not run on a GPU.\n"
    result.files[path] = heading.encode() + manifest_text(drafted, workspace.root, base_is_a_guess=base.is_a_guess)
    result.files[lock_path(path)] = fit_lock(manifest, [inputs.lock]).to_bytes()
    if audit.keys_to_tune:
        result.files[path.parent / "moe" / f"{name}-untuned.csv"] = untuned_csv(audit.keys_to_tune)
    return result


def _useful_tables(inputs: Inputs, audit: Audit, has_the_same_shape: bool, notes: list[str]) -> list[TablePin]:
    def shape(key: tuple[str, ...]) -> tuple[str, ...]:
        return key[:TOKEN] + key[TOKEN + 1 :]

    wanted = {shape(layout.buckets[0].key) for _, layout in audit.coverage}
    useful = []
    for pin in inputs.manifest.tables if wanted else ():
        try:
            if any(shape(row.key) in wanted for row in load_table(pin, inputs.context).table.rows):
                useful.append(pin)
        except Unavailable:
            if has_the_same_shape:
                useful.append(pin)
            else:
                notes.append(f"the table {pin.name} is left out: it is out of reach, and was pinned for another shape")
    return useful


def _without_parsers(profile: Profile) -> Profile:
    """Another model's parsers would misread this one's tool calls and reasoning, with no error."""
    words = iter(profile.args)
    kept = []
    for word in words:
        if word in _PARSER_FLAGS:
            next(words, None)
        elif word.partition("=")[0] not in _PARSER_FLAGS:
            kept.append(word)
    return replace(profile, args=tuple(kept))


def _drafted(manifest: Manifest, audit: Audit, model: str, tables: list[TablePin], folder: Path) -> Manifest:
    reached = audit.kernels.reached_files if audit.kernels else ()
    checks = checks_of(replace(manifest, smoke_skip=())).values()
    fitting = [profile for profile in audit.profiles if audit.runs or shapes.fits(audit.shape, profile)]
    return replace(
        manifest,
        model=model,
        series={"sglang": SeriesChoice(folder), "aiter": SeriesChoice(manifest.series["aiter"].folder)},
        smoke_skip=tuple(check.name for check in checks if not check.bears_on(audit.checkpoint.architecture, reached)),
        log_signatures=(),
        limits=Limits(),
        moe_shape=audit.shape,
        tables=tuple(tables),
        required_tokens={},
        profiles={profile.name: profile for profile in fitting},
    )
