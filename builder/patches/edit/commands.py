"""`dayzero patch edit`, `save`, `proof` and `import`."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path
from typing import NamedTuple

from builder.patches.edit import importing, series_repo
from builder.patches.edit.first_proof import proof_text
from builder.patches.edit.origin import EditOrigin
from builder.patches.merge.series_merge import CarryJob, carry
from builder.patches.parser import parse_patch
from builder.patches.patched_tree import apply_series
from builder.patches.proof_files import find_proof
from builder.patches.refresh import file_bytes
from builder.patches.series import Series, load_series, number_of
from builder.patches.series_inputs import at_ref, series_inputs
from builder.patches.work_repo import WorkRepo
from builder.recipe.manifest import Pin, SeriesChoice
from builder.recipe.manifest_writer import edited_manifest
from builder.recipe.python_section import python_section
from builder.recipe.sources.inputs import Inputs
from builder.recipe.sources.opened_recipe import Recipe
from builder.support.errors import BadInput, CheckFailed
from builder.support.suggest import did_you_mean


def _new_folder(recipe: Recipe, package: str) -> Path:
    """Each recipe that names no series of packages gets patches/NAME/, so beside other recipes this one has its own."""
    is_alone = len(recipe.workspace.manifest_paths()) == 1 and python_section(recipe.manifest.sections).patches is None
    return recipe.workspace.root / "patches" / (package if is_alone else f"{package}-{recipe.manifest.name}")


def _naming(recipe: Recipe, upstream: str, series: Series, files: Mapping[Path, bytes | None]) -> dict[Path, bytes]:
    """The manifest with a new series named in it, once that has files and if it needs naming."""
    manifest = recipe.manifest
    is_new = upstream not in manifest.series and series.folder == _new_folder(recipe, upstream)
    if not is_new or series.folder.name == upstream or not any(path.parent == series.folder for path in files):
        return {}
    folders = {name: manifest.series[name].folder for name in manifest.patched_packages} | {upstream: series.folder}
    named = {name: os.path.relpath(folder, recipe.workspace.root) for name, folder in folders.items()}
    return {manifest.path: edited_manifest(manifest.path, {"python": {"patches": named}})}


def _open_series(recipe: Recipe, upstream: str, patches: str | Path | None) -> tuple[Inputs, Series]:
    if upstream not in recipe.manifest.series:
        manifest = recipe.manifest
        if (
            not upstream.isidentifier()
            or get_close_matches(upstream, manifest.series, 1, 0.8)
            or upstream in ("proofs", "checks")
        ):
            raise BadInput(f"there is no upstream {upstream!r}", hint=did_you_mean(upstream, manifest.series))
        series = {**manifest.series, upstream: SeriesChoice(_new_folder(recipe, upstream))}
        recipe = recipe._replace(inputs=recipe.inputs.with_manifest(replace(manifest, series=series)))
    if not patches:
        recipe.workspace.require_writable()
    inputs = series_inputs(recipe, upstream, patches, None)
    return inputs, load_series(inputs.manifest.series[upstream])


def _edit_folder(recipe: Recipe, upstream: str, folder: str | Path | None) -> Path:
    remembered = recipe.work_folder / f"edit-{upstream}.path"
    if folder:
        return Path(os.path.abspath(folder))
    return Path(remembered.read_text()) if remembered.is_file() else recipe.work_folder / f"edit-{upstream}"


def patch_edit(
    recipe: Recipe,
    *,
    upstream: str = "sglang",
    patches: str | Path | None = None,
    folder: str | Path | None = None,
    force: bool = False,
) -> Path:
    """Open the patched tree as a git repository with a commit for each patch. Returns its folder."""
    inputs, series = _open_series(recipe, upstream, patches)
    folder = _edit_folder(recipe, upstream, folder)
    series_repo.open_for_editing(series, inputs.manifest.gpu, inputs.tree(upstream), folder, recipe.context, force)
    place = os.path.abspath(patches) if patches else None
    origin = EditOrigin(str(recipe.workspace.root), str(recipe.manifest.path), upstream, place, recipe.inputs.way)
    recipe.commit({recipe.work_folder / f"edit-{upstream}.path": os.fsencode(folder), **origin.file_in(folder)})
    return folder


def patch_save(
    recipe: Recipe, *, upstream: str = "sglang", patches: str | Path | None = None, folder: str | Path | None = None
) -> dict[str, str]:
    """Write that repository's commits back as the series. Returns what became of each patch file."""
    inputs, series = _open_series(recipe, upstream, patches)
    folder = _edit_folder(recipe, upstream, folder)
    tree = inputs.tree(upstream)
    state = series_repo.read_state(folder)
    if state is None:
        raise BadInput(f"there is no repository to save in {folder}", hint="run: dayzero patch edit")
    if state["series"] != series_repo.fingerprint(series, tree):
        raise BadInput(
            f"the series or its source changed after {folder} was opened, and saving would undo that",
            hint="save with the options that it was opened with; or export your commits with git format-patch and import them",
        )
    repo = WorkRepo(folder)
    saved = series_repo.save_series(series, inputs.manifest.gpu, tree, repo, state["base"])
    files = series_repo.with_state(saved.files, repo, state["base"], series, tree, recipe.context)
    recipe.commit({**files, **_naming(recipe, upstream, series, files)})
    repo.close()
    return saved.actions


def patch_proof(recipe: Recipe, patch: str | None = None, *, upstream: str = "sglang") -> Path:
    """Start a proof for the patch of this name or number, or else for the last one. Returns its file."""
    inputs, series = _open_series(recipe, upstream, None)
    names = [each.name for each in series.patches]
    if patch is None:
        chosen = series.patches[-1:]
    else:
        chosen = tuple(
            each
            for each in series.patches
            if Path(patch).name in (each.name, each.path.stem)
            or (patch.isdecimal() and number_of(each.name) == int(patch))
        )
    if not chosen:
        hint = did_you_mean(patch or "", names) if names else "make one with: dayzero patch edit"
        raise BadInput(f"{series.folder} has no patch {patch or 'yet'}", hint=hint)
    proofs = inputs.manifest.proofs
    if known := find_proof(chosen[0], upstream, proofs):
        raise BadInput(f"{chosen[0].name} has a proof already", hint=f"edit {known.path}")
    tree = inputs.tree(upstream)
    applied = apply_series(tree, series.chosen(inputs.manifest.gpu, tree.version)).applied
    paths = [path for each in applied if each.patch.name == chosen[0].name for path in each.paths]
    file = (proofs if upstream == "sglang" else proofs / upstream) / f"{chosen[0].path.stem}.py"
    recipe.commit({file: proof_text(tree, paths).encode()})
    return file


class ImportedPatch(NamedTuple):
    path: Path
    review: Sequence[str]  # what a person should look at, if it had to be merged


def patch_import(
    recipe: Recipe,
    origin: str | Path,
    *,
    upstream: str = "sglang",
    made_for: str | None = None,
    name: str | None = None,
    patches: str | Path | None = None,
) -> ImportedPatch:
    """Add a file, a commit or a pull request to the end of the series."""
    inputs, series = _open_series(recipe, upstream, patches)
    manifest = inputs.manifest
    tree = inputs.tree(upstream)
    origin = os.fspath(origin)
    foreign = importing.fetch_foreign(origin, manifest.pins.get(upstream) or Pin(tree.upstream, ""), recipe.context)
    patch = parse_patch(foreign.data, Path(origin.rpartition("/")[2]))
    data = foreign.data
    current = apply_series(tree, series.chosen(manifest.gpu, tree.version))
    review: tuple[str, ...] = ()
    if not series.why_not(patch, manifest.gpu, tree.version):
        try:
            current.with_patch(patch)
        except CheckFailed as error:
            if not (made_for := made_for or foreign.made_for):
                raise CheckFailed(
                    error.message,
                    details=error.details,
                    hint="say with --from what it was made for, and it will be merged",
                ) from error
            job = CarryJob(
                Series(series.folder, (patch,)),
                manifest.gpu,
                at_ref(inputs, upstream, made_for).tree(upstream),
                current,
            )
            (outcome,) = carry(job, recipe.context).outcomes
            if outcome.new_patch is None:
                raise CheckFailed(
                    f"{origin} was not imported: {outcome.evidence}",
                    hint="make the change with: dayzero patch edit",
                ) from error
            data = file_bytes(outcome.new_patch)
            review = outcome.review
    name = importing.next_name(series, name or foreign.stem or patch.commits[0].subject)
    files = importing.appended(series, name, data)
    recipe.commit({**files, **_naming(recipe, upstream, series, files)})
    return ImportedPatch(series.folder / name, review)
