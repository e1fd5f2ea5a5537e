import argparse
from pathlib import Path

from builder import api
from builder.cli.options import REF_HELP, add_common, context_of, given, manifest_of, open_recipe
from builder.cli.output import EXIT_CODES, Outcome, columns
from builder.cli.series_options import add_package_option, add_series_options, status_lines
from builder.patches.edit.origin import EditOrigin, edit_around, edit_to_save
from builder.rebase.summary import matrix_markdown, matrix_rows
from builder.recipe.sources.opened_recipe import Recipe
from builder.recipe.upstreams import UPSTREAMS
from builder.recipe.workspace import find_workspace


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
    add_package_option(status)
    add_series_options(status)
    add_common(status, run_status)

    edit = actions.add_parser("edit", help="open the patched tree as a git repository, one commit a patch")
    edit.add_argument("--force", action="store_true", help="start afresh; unsaved work goes to a stash and a branch")
    save = actions.add_parser("save", help="write the commits back as the series")
    add = actions.add_parser("import", help="add a patch from a file, a commit or a pull request")
    add.add_argument("origin", metavar="SOURCE", help="a file, a commit of the upstream, or a pull request's URL")
    add.add_argument(
        "--from", dest="made_for", metavar="REF", help="what it was made for, if it must be carried to the pin"
    )
    add.add_argument("--name", help="the words for its file name")
    proof = actions.add_parser("proof", help="start a proof for a patch")
    proof.add_argument("patch", metavar="PATCH", nargs="?", help="its name or number (default: the last)")
    for action in (edit, save, add, proof):
        action.add_argument("--upstream", help="whose series: sglang (the default), aiter or an installed package")
    add_common(proof, run_proof, manifest=False)
    for action, run in ((edit, run_edit), (save, run_save), (add, run_import)):
        action.add_argument("--patches", metavar="DIR", help="another folder of patches")
        action.add_argument(
            "--source", choices=["auto", "git", "wheel"], default="auto", help="git brings the whole repository"
        )
        if action is not add:
            action.add_argument("--dir", metavar="DIR", help="where the repository is (default: in the cache)")
        add_common(action, run)


def run_status(args: argparse.Namespace) -> Outcome:
    refs = {name: getattr(args, name) or () for name in (*UPSTREAMS, "packages")}
    status = api.patch_status(
        open_recipe(args, args.source), patches=args.patches, made_for=args.made_for, proofs=not args.no_proofs, **refs
    )
    if args.markdown:
        lines = matrix_markdown(status.reports).splitlines()
    elif len(status.reports) > 1:
        files, rows = matrix_rows(status.reports)
        lines = columns([["", *files], *rows])
    else:
        lines = status_lines(status.patches)
    return Outcome(status.to_json(), [*lines, *status.notes], EXIT_CODES[status.verdict])


def _upstream(args: argparse.Namespace) -> str:
    return args.upstream or "sglang"


def _recipe_of(origin: EditOrigin, args: argparse.Namespace) -> Recipe:
    return api.open_recipe(origin.manifest, workspace=origin.workspace, source=origin.source, context=context_of(args))


def _edit_meant(args: argparse.Namespace) -> tuple[Path, EditOrigin] | None:
    """Where no recipe is named."""
    if manifest_of(args):
        return None
    around = edit_around(Path(args.dir).absolute() if args.dir else Path.cwd())
    if around or args.dir or args.patches:
        return around
    return edit_to_save(find_workspace(args.workspace), args.upstream, context_of(args))


def run_edit(args: argparse.Namespace) -> Outcome:
    options = given(args, "patches", "force")
    folder = api.patch_edit(open_recipe(args, args.source), folder=args.dir, upstream=_upstream(args), **options)
    advice = (
        "each patch is a commit there, on the tag `upstream`; commit your changes, then run there: dayzero patch save"
    )
    return Outcome({"path": str(folder)}, [str(folder), advice])


def run_save(args: argparse.Namespace) -> Outcome:
    if edit := _edit_meant(args):
        folder, origin = edit
        recipe = _recipe_of(origin, args)
        actions = api.patch_save(
            recipe, folder=folder, upstream=origin.upstream, patches=args.patches or origin.patches
        )
    else:
        recipe = open_recipe(args, args.source)
        actions = api.patch_save(recipe, folder=args.dir, upstream=_upstream(args), patches=args.patches)
    patches = [{"name": name, "action": action} for name, action in actions.items()]
    lines = columns(actions.items()) or ["there are no patches"]
    return Outcome(
        {"manifest": recipe.manifest.name, "patches": patches}, [*lines, f"in the recipe {recipe.manifest.name}"]
    )


def run_proof(args: argparse.Namespace) -> Outcome:
    edit = None if manifest_of(args) or args.workspace else edit_around(Path.cwd())
    recipe = _recipe_of(edit[1], args) if edit else open_recipe(args)
    file = api.patch_proof(recipe, args.patch, upstream=args.upstream or (edit[1].upstream if edit else "sglang"))
    advice = f"add its assertion, then run in the workspace: dayzero prove {recipe.manifest.name}"
    return Outcome({"path": str(file)}, [f"wrote {file}", advice])


def run_import(args: argparse.Namespace) -> Outcome:
    options = {"upstream": _upstream(args), **given(args, "made_for", "name", "patches")}
    path, review = api.patch_import(open_recipe(args, args.source), args.origin, **options)
    lines = [f"added {path}", *(f"review: {line}" for line in review)]
    return Outcome({"name": path.name, "path": str(path), "review": list(review)}, lines)
