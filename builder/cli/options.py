"""The options that commands share, and what they open."""

import argparse
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from builder import api
from builder.cli.output import Outcome, TerminalProgress
from builder.support.context import Context

if TYPE_CHECKING:
    from builder.recipe.sources.fetch import Way
    from builder.recipe.sources.opened_recipe import Recipe

REF_HELP = "a release, `latest`, a commit, a tag or branch, a folder, or image:IMAGE"


def add_common(
    parser: argparse.ArgumentParser, run: Callable[[argparse.Namespace], Outcome], *, manifest: bool = True
) -> None:
    """Call it after the command's own positional arguments: the manifest comes last."""
    if manifest:
        parser.add_argument("manifest", nargs="?", help="a manifest's name or path (default: the workspace's)")
    parser.add_argument(
        "-m", "--manifest", dest="manifest_option", metavar="MANIFEST", help="the manifest, as an option"
    )
    parser.add_argument("--workspace", metavar="DIR", help="a folder with manifests/ and patches/")
    parser.add_argument("--json", action="store_true", help="print one JSON document")
    parser.add_argument("--offline", action="store_true", help="use only the cache and DAYZERO_MIRROR")
    parser.set_defaults(run=run)


def context_of(args: argparse.Namespace) -> Context:
    return Context.from_environment(offline=args.offline, progress=TerminalProgress())


def manifest_of(args: argparse.Namespace) -> str | None:
    return args.manifest_option or getattr(args, "manifest", None)


def open_recipe(args: argparse.Namespace, way: "Way" = "auto") -> "Recipe":
    return api.open_recipe(manifest_of(args), workspace=args.workspace, source=way, context=context_of(args))


def given(args: argparse.Namespace, *names: str) -> dict[str, Any]:
    """The options that the API takes under the same names."""
    return {name: getattr(args, name) for name in names}
