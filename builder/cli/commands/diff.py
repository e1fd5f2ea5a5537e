import argparse

from builder import api
from builder.cli.options import add_common, context_of
from builder.cli.output import Outcome


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("old", metavar="A")
    parser.add_argument("new", metavar="B")
    add_common(parser, run, manifest=False)


def run(args: argparse.Namespace) -> Outcome:
    found = api.diff(args.old, args.new, context=context_of(args))
    lines = []
    for section, entries in found.differences.items():
        lines.append(section)
        for entry in entries:
            lines += [
                f"  {sign} {entry['name']}: {entry[side]}" for sign, side in ("-a", "+b") if entry[side] is not None
            ]
    if not lines:
        lines = [
            "they are the same image"
            if found.a == found.b
            else "their digests differ, but none of the compared parts does"
        ]
    if found.not_compared:
        lines.append("not compared: rows and profiles, since one image has no dayzero layer")
    return Outcome(found.to_json(), lines)
