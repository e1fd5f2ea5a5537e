import argparse
from pathlib import Path

from builder import api
from builder.cli.options import add_common
from builder.cli.output import Outcome


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", nargs="?", help="where to put the workspace (default: here)")
    add_common(parser, run, manifest=False)


def run(args: argparse.Namespace) -> Outcome:
    root = Path(args.folder or args.workspace or ".").absolute()
    written = [str(path) for path in api.init(root)]
    lines = [f"wrote {len(written)} files to {root}", "next: dayzero build --partial"]
    return Outcome({"workspace": str(root), "files": written}, lines)
