import argparse
import os
from pathlib import Path
from typing import Any

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from builder.cli.options import REF_HELP, Recipe, add_common, open_recipe
from builder.cli.output import Outcome, columns
from builder.cli.series_options import add_series_options, at_ref, prover_for, series_inputs, status_lines
from builder.errors import BadInput, CheckFailed
from builder.patching.applying import apply_series
from builder.patching.parsing import parse_patch
from builder.patching.series import Series, load_series
from builder.rebase import authoring, importing
from builder.rebase.carrying import Job, carry
from builder.rebase.refresh import file_bytes
from builder.rebase.status import job_for, status_of
from builder.rebase.summary import matrix_markdown, matrix_rows
from builder.rebase.workrepo import WorkRepo
from builder.recipe.upstreams import UPSTREAMS
from builder.sources.index import list_releases
from builder.sources.inputs import Inputs


def configure(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(metavar="ACTION", required=True)
    status = actions.add_parser("status", help="how each patch stands against an upstream, changing nothing")
    for name in UPSTREAMS:
        status.add_argument(
            f"--{name}",
            metavar="REF",
            action="append",
            help=f"{REF_HELP}; repeat it, or give a range such as '>=0.5.9'",
        )
    status.add_argument("--markdown", action="store_true", help="print the matrix as Markdown")
    add_series_options(status)
    add_common(status, run_status)

    edit = actions.add_parser("edit", help="open the patched tree as a git repository, one commit a patch")
    edit.add_argument("--force", action="store_true", help="start afresh, dropping unsaved work")
    save = actions.add_parser("save", help="write the commits back as the series")
    add = actions.add_parser("import", help="add a patch from a file, a commit or a pull request")
    add.add_argument("origin", metavar="SOURCE", help="a file, a commit of the upstream, or a pull request's URL")
    add.add_argument(
        "--from", dest="made_for", metavar="REF", help="what it was made for, if it must be carried to the pin"
    )
    add.add_argument("--name", help="the words for its file name")
    for action, run in ((edit, run_edit), (save, run_save), (add, run_import)):
        action.add_argument(
            "--upstream", choices=list(UPSTREAMS), default="sglang", help="whose series (default: sglang)"
        )
        action.add_argument("--patches", metavar="DIR", help="another folder of patches")
        action.add_argument(
            "--source", choices=["auto", "git", "wheel"], default="auto", help="git brings the whole repository"
        )
        if action is not add:
            action.add_argument("--dir", metavar="DIR", help="where the repository is (default: in the cache)")
        add_common(action, run)


def _expand(words: list[str], name: str, inputs: Inputs) -> list[str]:
    refs = []
    for word in words:
        if word[:1] not in ("<", ">", "=", "!", "~") or word.startswith("~/"):
            refs += [word] if os.path.exists(word) else word.split(",")
            continue
        try:
            releases = list(SpecifierSet(word).filter(list_releases(UPSTREAMS[name].distribution, inputs.context)))
        except InvalidSpecifier as error:
            raise BadInput(f"{word!r} is not a range of releases", hint="write it like '>=0.5.9,<0.6'") from error
        if not releases:
            raise BadInput(f"no release of {name} is in the range {word}", hint="widen it")
        refs += releases
    return refs


def run_status(args: argparse.Namespace) -> Outcome:
    recipe = open_recipe(args, args.source)
    names = [name for name in UPSTREAMS if getattr(args, name)] or (
        ["sglang"] if args.patches or args.made_for else list(UPSTREAMS)
    )
    old = series_inputs(recipe, names[0], args.patches, args.made_for)
    prover = None if args.no_proofs else prover_for(old)
    reports: dict[str, list[dict[str, Any]]] = {}
    notes = []
    for name in names:
        for ref in _expand(getattr(args, name) or [], name, old) or [""]:
            new = at_ref(old, name, ref) if ref else recipe.inputs
            if job := job_for(old, new, name, prover):
                label = f"{name} {ref or new.manifest.pins[name].label}"
                reports[label] = [
                    {**entry, "ref": ref or new.manifest.pins[name].label} for entry in status_of(job, recipe.context)
                ]
                notes += [f"{file} is left out: the series file does not list it" for file in job.series.unlisted]
    patches = [entry for report in reports.values() for entry in report]
    matrix = {label: {entry["name"]: entry["state"] for entry in report} for label, report in reports.items()}
    if args.markdown:
        lines = matrix_markdown(reports).splitlines()
    elif len(reports) > 1:
        files, rows = matrix_rows(reports)
        lines = columns([["", *files], *rows])
    else:
        lines = status_lines(patches)
    # A matrix is a survey, and old or future releases are expected to conflict.
    has_failed = len({entry["ref"] for entry in patches}) <= len(names) and any(
        e["state"] in ("conflict", "blocked") for e in patches
    )
    return Outcome(
        {"patches": patches, "matrix": matrix},
        [*lines, *dict.fromkeys(notes)],
        CheckFailed.exit_code if has_failed else 0,
    )


def _open_series(args: argparse.Namespace) -> tuple[Recipe, Inputs, Series]:
    recipe = open_recipe(args, args.source)
    if not args.patches:
        recipe.workspace.require_writable()
    inputs = series_inputs(recipe, args.upstream, args.patches, None)
    return recipe, inputs, load_series(inputs.manifest.series[args.upstream])


def _edit_folder(recipe: Recipe, args: argparse.Namespace) -> Path:
    remembered = recipe.work_folder / f"edit-{args.upstream}.path"
    if args.dir:
        return Path(os.path.abspath(args.dir))
    return Path(remembered.read_text()) if remembered.is_file() else recipe.work_folder / f"edit-{args.upstream}"


def run_edit(args: argparse.Namespace) -> Outcome:
    recipe, inputs, series = _open_series(args)
    folder = _edit_folder(recipe, args)
    authoring.open_for_editing(
        series, inputs.manifest.gpu, inputs.tree(args.upstream), folder, recipe.context, args.force
    )
    recipe.commit({recipe.work_folder / f"edit-{args.upstream}.path": os.fsencode(folder)})
    lines = [
        str(folder),
        "each patch is a commit there, on the tag `upstream`; commit your changes, then run: dayzero patch save",
    ]
    return Outcome({"path": str(folder)}, lines)


def run_save(args: argparse.Namespace) -> Outcome:
    recipe, inputs, series = _open_series(args)
    folder, tree = _edit_folder(recipe, args), inputs.tree(args.upstream)
    state = authoring.read_state(folder)
    if state is None:
        raise BadInput(f"there is no repository to save in {folder}", hint="run: dayzero patch edit")
    if state["series"] != authoring.fingerprint(series, tree):
        raise BadInput(
            f"the series or its source changed after {folder} was opened, and saving would undo that",
            hint="save with the options that it was opened with; or export your commits with git format-patch and import them",
        )
    repo = WorkRepo(folder)
    saved = authoring.save_series(series, inputs.manifest.gpu, tree, repo, state["base"])
    recipe.commit(authoring.with_state(saved.files, repo, state["base"], series, tree, recipe.context))
    repo.close()
    patches = [{"name": name, "action": action} for name, action in saved.actions.items()]
    return Outcome({"patches": patches}, columns(saved.actions.items()) or ["there are no patches"])


def run_import(args: argparse.Namespace) -> Outcome:
    recipe, inputs, series = _open_series(args)
    manifest, tree = inputs.manifest, inputs.tree(args.upstream)
    foreign = importing.fetch_foreign(args.origin, manifest.pins[args.upstream], recipe.context)
    patch, data = parse_patch(foreign.data, Path(args.origin.rpartition("/")[2])), foreign.data
    current = apply_series(tree, series.chosen(manifest.gpu, tree.version))
    review: tuple[str, ...] = ()
    if not series.why_not(patch, manifest.gpu, tree.version):
        try:
            current.with_patch(patch)
        except CheckFailed as error:
            if not (made_for := args.made_for or foreign.made_for):
                raise CheckFailed(
                    error.message,
                    details=error.details,
                    hint="say with --from what it was made for, and it will be merged",
                ) from error
            job = Job(
                Series(series.folder, (patch,)),
                manifest.gpu,
                at_ref(inputs, args.upstream, made_for).tree(args.upstream),
                current,
            )
            (outcome,) = carry(job, recipe.context).outcomes
            if outcome.new_patch is None:
                raise CheckFailed(
                    f"{args.origin} was not imported: {outcome.evidence}",
                    hint="make the change with: dayzero patch edit",
                ) from error
            data, review = file_bytes(outcome.new_patch), outcome.review
    name = importing.next_name(series, args.name or foreign.stem or patch.commits[0].subject)
    recipe.commit(importing.appended(series, name, data))
    lines = [f"added {series.folder / name}", *(f"review: {line}" for line in review)]
    return Outcome({"name": name, "path": str(series.folder / name), "review": list(review)}, lines)
