"""The options that commands share, and what they open."""

import argparse
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from builder.cli.output import Outcome, TerminalProgress
from builder.errors import BadInput
from builder.recipe.lock import LockFile
from builder.recipe.manifest import Manifest, Profile
from builder.recipe.workspace import Workspace, find_workspace
from builder.sources.fetching import Way, pin_for_ref
from builder.sources.inputs import Inputs
from builder.support.context import Context
from builder.support.files import content_key
from builder.support.journal import commit_files, finish_pending
from builder.support.suggest import did_you_mean

if TYPE_CHECKING:
    from builder.gate.need import Need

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


class Recipe(NamedTuple):
    workspace: Workspace
    lock_file: LockFile
    inputs: Inputs

    @property
    def manifest(self) -> Manifest:
        return self.inputs.manifest

    @property
    def context(self) -> Context:
        return self.inputs.context

    @property
    def work_folder(self) -> Path:
        """For unfinished work on this manifest. It is in the cache, and `clean` leaves it."""
        return self.context.cache.root / "work" / f"{self.manifest.name}-{content_key(str(self.manifest.path))[:12]}"

    def commit(self, files: Mapping[Path, bytes | None]) -> None:
        if files:
            commit_files(journal_of(self.workspace, self.context), files)

    def at(self, **refs: str | None) -> Inputs:
        """The recipe with some upstreams at the REFs of the command line."""
        return self.inputs.varied(
            *(pin_for_ref(self.manifest.pins[name], ref, self.context) for name, ref in refs.items() if ref)
        )


def journal_of(workspace: Workspace, context: Context) -> Path:
    return context.cache.root / "work" / f"journal-{content_key(str(workspace.root))[:12]}.json"


def open_recipe(args: argparse.Namespace, way: Way = "auto") -> Recipe:
    name = args.manifest_option or getattr(args, "manifest", None)
    workspace = find_workspace(args.workspace, name)
    context = context_of(args)
    if finish_pending(journal_of(workspace, context)):
        context.progress.say("finished a change to the workspace that was cut short")
    manifest = workspace.load(name)
    lock_file = LockFile(manifest, workspace, context.cache)
    return Recipe(workspace, lock_file, Inputs(manifest, lock_file.current(), context, way))


def profiles_named(manifest: "Manifest | Need", names: Sequence[str]) -> list[Profile]:
    where = manifest.path if isinstance(manifest, Manifest) else "the image"
    for name in names:
        if name not in manifest.profiles:
            raise BadInput(f"{where} has no profile {name!r}", hint=did_you_mean(name, manifest.profiles))
    return [manifest.profiles[name] for name in names]
