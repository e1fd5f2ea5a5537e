"""`dayzero rebase`, with `--continue`, `--skip` and `--abort`."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from builder.errors import BadInput
from builder.rebase.recipe import plan_request, run_rebase
from builder.rebase.series_inputs import prover_for, series_inputs
from builder.rebase.state import Pending, RebaseRequest, discard
from builder.rebase.summary import rebase_markdown
from builder.sources.inputs import Inputs
from builder.sources.opened_recipe import Recipe
from builder.support.files import write_atomic


@dataclass(frozen=True)
class RebaseResult:
    title: str
    moves: list[str]
    patches: list[dict[str, Any]]
    notes: list[str]
    summary: Path  # in Markdown
    verdict: Literal["pass", "fail"]
    changed: list[Path]  # nothing, unless every patch was carried
    work_tree: Path | None = None  # where a conflict waits for a person
    stopped_at: str | None = None

    def to_json(self) -> dict[str, Any]:
        return {
            "patches": self.patches,
            "title": self.title,
            "notes": self.notes,
            "summary": str(self.summary),
            "changed": list(map(str, self.changed)),
            "work_tree": str(self.work_tree) if self.work_tree else None,
        }


@contextmanager
def _own_folder(recipe: Recipe) -> Iterator[Path]:
    with recipe.context.cache.lock(f"rebase-{recipe.work_folder.name}"):
        yield recipe.work_folder / "rebase"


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
) -> RebaseResult:
    """Move the pins and carry the patches. The workspace changes only if all of them carry; then open it again."""
    refs = {name: ref for name, ref in (("sglang", sglang), ("aiter", aiter)) if ref}
    if not refs and (not packages or patches or made_for):
        raise BadInput(
            "rebase needs a target",
            hint="pass --sglang REF, --aiter REF or --package LINE; `latest` is the newest release",
        )
    with _own_folder(recipe) as folder:
        if waiting := Pending.load(folder):
            raise BadInput(
                f"a rebase is already in progress in {waiting.work_tree}",
                hint="finish it with --continue, or drop it with --abort",
            )
        name, series = next(iter(refs), "sglang"), os.path.abspath(patches) if patches else None
        series_only = series not in (None, str(recipe.manifest.series[name].folder))
        if not series_only:
            recipe.workspace.require_writable()
        destination = plan_request(
            recipe.inputs, {name: refs[name]} if series_only else refs, base, series_only=series_only
        )
        request: RebaseRequest = {
            **destination,
            "packages": [] if series_only else list(packages),
            "upstream": name,
            "patches": series,
            "from": made_for,
            "series_only": series_only,
            "source": recipe.inputs.way,
            "proofs": proofs,
            "summary": os.path.abspath(summary) if summary else None,
        }
        return _carry_on(recipe, Pending(folder, request), summary)


def rebase_continue(recipe: Recipe, *, skip: bool = False, summary: str | Path | None = None) -> RebaseResult:
    """Go on with what the work tree holds. `skip` drops the commit that stopped."""
    with _own_folder(recipe) as folder:
        pending = Pending.load(folder)
        if pending is None:
            raise BadInput("no rebase is in progress", hint="start one: dayzero rebase --sglang REF")
        pending.take_resolution(skip)
        return _carry_on(recipe, pending, summary)


def rebase_abort(recipe: Recipe) -> None:
    """Forget a rebase that waits. The workspace was never changed."""
    with _own_folder(recipe) as folder:
        if not discard(folder):
            raise BadInput("no rebase is in progress", hint="there is nothing to abort")


def _carry_on(recipe: Recipe, pending: Pending, summary: str | Path | None) -> RebaseResult:
    request = pending.request
    recipe = recipe._replace(
        inputs=Inputs(recipe.manifest, recipe.lock_file.current(), recipe.context, request["source"])
    )
    old = series_inputs(recipe, request["upstream"], request["patches"], request["from"])
    done = run_rebase(recipe.inputs, old, recipe.workspace, pending, prover_for(old) if request["proofs"] else None)
    summary = Path(summary or request["summary"] or recipe.work_folder / "rebase-summary.md")
    write_atomic(summary, rebase_markdown(done.title, done.moves, done.patches, done.notes).encode())
    result = RebaseResult(done.title, done.moves, done.patches, done.notes, summary, "fail", [])
    if done.work_tree and pending.stop:
        return replace(result, work_tree=done.work_tree, stopped_at=pending.stop.patch)
    if done.is_clean:
        recipe.commit({**done.files, pending.state_file: None})  # as one step, or a finished rebase could be continued
        result = replace(result, verdict="pass", changed=sorted(done.files, key=str))
    discard(pending.folder)
    return result
