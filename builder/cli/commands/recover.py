import argparse

from builder import api
from builder.cli.options import add_common, context_of
from builder.cli.output import Outcome
from builder.support.journal import Recovered


def configure(parser: argparse.ArgumentParser) -> None:
    way = parser.add_mutually_exclusive_group(required=True)
    way.add_argument("--finish", action="store_true", help="write the rest of the change, around your later edits")
    way.add_argument("--undo", action="store_true", help="put back what the change has written so far")
    add_common(parser, run, manifest=False)


def run(args: argparse.Namespace) -> Outcome:
    done = api.recover(
        undo=args.undo, workspace=args.workspace, manifest=args.manifest_option, context=context_of(args)
    )
    document = {name: list(map(str, paths)) for name, paths in vars(done or Recovered([], [], [])).items()}
    if done is None:
        return Outcome(document, ["no change to this workspace was cut short"])
    lines = [f"{'put back' if args.undo else 'wrote'} {path}" for path in done.written]
    lines += [f"kept your {path}" for path in done.kept]
    lines += [f"wrote {path}: merge it into your file, then delete it" for path in done.set_aside]
    return Outcome(document, [*lines, "the change is dropped" if args.undo else "the change is finished"])
