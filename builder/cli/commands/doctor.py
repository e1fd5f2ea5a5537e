import argparse

from builder import api
from builder.cli.options import add_common, open_recipe
from builder.cli.output import Outcome, columns


def configure(parser: argparse.ArgumentParser) -> None:
    add_common(parser, run)


def run(args: argparse.Namespace) -> Outcome:
    abilities = api.doctor(open_recipe(args))
    rows = []
    for ability in abilities:
        rows.append((ability.name, "yes" if ability.ok else "no", ability.detail))
        if not ability.ok:
            rows.append(("", "", f"needed for: {ability.needed_for}"))
    return Outcome({"abilities": [vars(ability) for ability in abilities]}, columns(rows))
