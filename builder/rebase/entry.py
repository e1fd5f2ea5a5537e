"""`dayzero rebase`, with `--all`, `--continue`, `--skip`, `--abort` and `--forget`."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

from builder.dryrun.proving import prover_for
from builder.patches.merge.outcome import PatchReport
from builder.patches.merge.resolutions import ResolutionStore
from builder.patches.merge.work_tree import learn
from builder.patches.series_inputs import patched_source, series_inputs
from builder.rebase.destination import destination_of, plan_request, request_for
from builder.rebase.dry_runs import BeforeAndAfter, BehaviourChanges
from builder.rebase.recipe import ManifestGroup, RebasePlan, run_rebase
from builder.rebase.state import Destination, PendingRebase, RebaseRequest, discard
from builder.rebase.summary import rebase_markdown
from builder.recipe.manifest_writer import edited_manifest
from builder.recipe.sources.fetch import Way
from builder.recipe.sources.opened_recipe import Recipe, open_recipe
from builder.support.errors import BadInput
from builder.support.files import write_atomic
from builder.support.json_records import JsonRecord


@dataclass(frozen=True)
class RebaseResult(JsonRecord):
    title: str
    moves: list[str]
    patches: list[PatchReport]
    notes: list[str]
    summary: Path  # in Markdown
    verdict: Literal["pass", "fail"]
    changed: list[Path]  # nothing, unless every patch was carried
    work_tree: Path | None = None  # where a conflict waits for a person
    stopped_at: str | None = None
    review: list[str] = field(default_factory=list)  # flags that were rewritten, or could not be
    behaviour: list[str] = field(default_factory=list)
    refused_flags: list[str] = field(default_factory=list)  # their profiles will not start until someone fixes them
    is_moved: bool = False  # every patch was carried, and the workspace has the new pins

    json_omits = ("moves", "verdict", "stopped_at", "is_moved")


@contextmanager
def _own_folder(recipe: Recipe) -> Iterator[Path]:
    with recipe.context.cache.lock(f"rebase-{recipe.work_folder.name}"):
        yield recipe.work_folder / "rebase"


def _check_target(refs: Mapping[str, str], base: str | None, *, has_packages: bool, overlay: bool) -> None:
    if not (refs or has_packages):
        raise BadInput(
            "rebase needs a target",
            hint="pass --sglang REF, --aiter REF or --package LINE; `latest` is the newest release",
        )
    if overlay and (base or "sglang" not in refs):
        raise BadInput("--overlay lays the new sglang over the present base", hint="give --sglang, and no --base")


def rebase(
    recipe: Recipe,
    *,
    sglang: str | None = None,
    aiter: str | None = None,
    base: str | None = None,
    patches: str | Path | None = None,
    made_for: str | None = None,
    proofs: bool = True,
    summary: str | Path | None = None,
    packages: Sequence[str] = (),
    overlay: bool = False,
    every_manifest: bool = False,
    dry_runs: bool = True,
    model_path: str | None = None,
) -> RebaseResult:
    """Move the pins and carry the patches. The workspace changes only if all of them carry; then open it again."""
    refs = {name: ref for name, ref in (("sglang", sglang), ("aiter", aiter)) if ref}
    has_other_series = bool(patches or made_for)
    _check_target(refs, base, has_packages=bool(packages) and not has_other_series, overlay=overlay)
    if every_manifest and (base or has_other_series or model_path):
        raise BadInput("--all moves each manifest by its own base, patches and model", hint="move this one alone")
    with _own_folder(recipe) as folder:
        if waiting := PendingRebase.load(folder):
            raise BadInput(
                f"a rebase is already in progress in {waiting.work_tree}",
                hint="finish it with --continue, or drop it with --abort",
            )
        name = next(iter(refs), "sglang")
        series = os.path.abspath(patches) if patches else None
        series_only = series not in (None, str(recipe.manifest.series[name].folder))
        if not series_only:
            recipe.workspace.require_writable()

        def planned(own: Recipe) -> Destination:
            inputs = own.inputs
            manifest = own.manifest
            if overlay:
                inputs = inputs.with_manifest(replace(manifest, overlays=manifest.overlays | {"sglang"}))
            return plan_request(inputs, {name: refs[name]} if series_only else refs, base, series_only=series_only)

        others = [_opened(recipe, path) for path in recipe.workspace.manifest_paths()] if every_manifest else []
        manifests = {str(each.manifest.path): planned(each) for each in others}
        destination = manifests.get(str(recipe.manifest.path)) or planned(recipe)
        request: RebaseRequest = {
            **destination,
            "packages": [] if series_only else list(packages),
            "overlay": overlay,
            "dry_run": dry_runs,
            "model_path": os.path.abspath(model_path) if model_path and os.path.exists(model_path) else model_path,
            "manifests": manifests,
            "upstream": name,
            "patches": series,
            "from": made_for,
            "series_only": series_only,
            "source": recipe.inputs.way,
            "proofs": proofs,
            "summary": os.path.abspath(summary) if summary else None,
        }
        return _carry_on(recipe, PendingRebase(folder, request), summary)


def rebase_continue(recipe: Recipe, *, skip: bool = False, summary: str | Path | None = None) -> RebaseResult:
    """Go on with what the work tree holds. `skip` drops the commit that stopped."""
    with _own_folder(recipe) as folder:
        pending = PendingRebase.load(folder)
        if pending is None:
            raise BadInput("no rebase is in progress", hint="start one: dayzero rebase --sglang REF")
        waiting_in = None if skip or pending.stop is None else pending.work_tree
        try:
            pending.take_resolution(skip)
        finally:
            if waiting_in and waiting_in.is_dir():
                learn(waiting_in, ResolutionStore(recipe.context.cache), is_finished=pending.stop is None)
        return _carry_on(recipe, pending, summary)


def rebase_abort(recipe: Recipe) -> None:
    """Drop a rebase that waits. The workspace was never changed, and the files resolved so far are remembered."""
    with _own_folder(recipe) as folder:
        for work_tree in filter(Path.is_dir, folder.glob("*")):
            with suppress(BadInput):  # it is also the way out of a damaged state
                learn(work_tree, ResolutionStore(recipe.context.cache), is_finished=False)
        if not discard(folder, recipe.context, is_resolved=False):
            raise BadInput("no rebase is in progress", hint="there is nothing to abort")


def rebase_forget(recipe: Recipe) -> int:
    """Forget every resolution that was made by hand. Returns their count."""
    return ResolutionStore(recipe.context.cache).forget()


def _opened(recipe: Recipe, path: str | Path, source: Way | None = None) -> Recipe:
    return open_recipe(
        path, workspace=recipe.workspace.root, source=source or recipe.inputs.way, context=recipe.context
    )


def _move(recipe: Recipe, pending: PendingRebase, group: ManifestGroup) -> tuple[RebasePlan, BehaviourChanges]:
    manifest = recipe.manifest
    not_checked: list[str] = []
    request = request_for(manifest, pending.request)
    old = series_inputs(recipe, request["upstream"], request["patches"], request["from"])
    new = destination_of(old, request)
    is_tried = request.get("dry_run", True)
    runs = BeforeAndAfter(old, new, request.get("model_path"), not_checked)
    prover = prover_for(old) if request["proofs"] else None
    refusals = runs.refusals if is_tried else None
    done = run_rebase(recipe.inputs, old, recipe.workspace, pending, prover, refusals=refusals, group=group)
    found = BehaviourChanges()
    if done.is_clean and is_tried and not request["series_only"]:
        found = runs.changes(done.sglang or patched_source(new, "sglang"))
    for name, keys in found.profiles.items():
        if not all(group.inherits(manifest, partial(_has_in_profile, name, key)) for key in (*keys, "args")):
            done.edits.setdefault("profiles", {})[name] = keys
            done.files[manifest.path] = edited_manifest(manifest.path, done.edits)
    done.notes += [f"not checked: {line}" for line in dict.fromkeys(not_checked)]
    if not is_tried:
        done.notes.append("not checked: imports, flags and behaviour, since --no-dry-run is set")
    return done, found


def _has_in_profile(name: str, key: str, data: Mapping[str, Any]) -> bool:
    return key in data.get("profiles", {}).get(name, ())


def _carry_on(recipe: Recipe, pending: PendingRebase, summary: str | Path | None) -> RebaseResult:
    request = pending.request
    paths = list(map(Path, request.get("manifests", ())))
    summary = Path(summary or request["summary"] or recipe.work_folder / "rebase-summary.md")
    result = RebaseResult("", [], [], [], summary, "fail", [])
    files: dict[Path, bytes | None] = {}
    pages = []
    group = ManifestGroup(paths)
    recipes = [_opened(recipe, path, request["source"]) for path in paths or [recipe.manifest.path]]
    for each in sorted(recipes, key=lambda each: len(each.manifest.parents)):
        path = each.manifest.path
        (done, found) = _move(each, pending, group)
        pages.append(rebase_markdown(done.title, done.moves, done.patches, done.notes, found.review, found.lines))
        lists = (
            (result.moves, done.moves),
            (result.notes, done.notes),
            (result.review, found.review),
            (result.behaviour, found.lines),
            (result.refused_flags, found.refused_flags),
        )
        for every, own in lists:
            every.extend(f"{path.stem}: {line}" if paths else line for line in own)
        result.patches.extend({**entry, "manifest": path.stem} for entry in done.patches)
        result = replace(result, title=done.title.replace(path.stem, "every manifest", bool(paths)))
        files = files | done.files
        if not done.is_clean:
            break
    write_atomic(summary, "\n".join(pages).encode())
    if done.work_tree and pending.stop:
        return replace(result, work_tree=done.work_tree, stopped_at=pending.stop.patch)
    if done.is_clean:
        recipe.commit({**files, pending.state_file: None})  # as one step, or a finished rebase could be continued
        result = replace(
            result, verdict="fail" if result.refused_flags else "pass", is_moved=True, changed=sorted(files, key=str)
        )
    discard(pending.folder, recipe.context, is_resolved=not pending.has_skipped)
    return result
