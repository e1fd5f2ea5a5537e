import argparse
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from builder import api
from builder.cli.options import add_common, given, open_recipe
from builder.cli.output import Outcome, columns
from builder.cli.runner_options import add_worker_options, where_of
from builder.quantize.source import RECORD
from builder.recipe.quantize_section import SCHEMES
from builder.support.errors import BadInput
from builder.support.files import human_size
from builder.support.shorten import first_lines

_SHOWN = 10
_NOT_FOR_A_REPAIR = ("model", "out", "scheme", "template", "exclude", "include", "no_check")


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", nargs="?", metavar="MODEL", help="a hub id or a folder, in bf16 or FP8 (default: quantize.source)")
    add("-o", "--out", metavar="DIR", help="the new checkpoint")
    add("--repair", metavar="DIR", help="instead, make this checkpoint of Quark's load, by changing its config")
    add("--scheme", type=str.lower, choices=list(SCHEMES), help="default: the recipe's, or mxfp4")
    add("--template", metavar="MODEL_TYPE", help="Quark's template to start from (default: the model's)")
    add("--exclude", action="append", default=[], metavar="GLOB", help="leave these layers unquantised too")
    add("--include", action="append", default=[], metavar="GLOB", help="quantise these, though the template does not")
    add("--dry-run", action="store_true", help="plan and check, and write nothing")
    add("--no-check", action="store_true", help="do not try the plan in sglang")
    add("--trust-remote-code", action="store_true", help="let that check run the model's own config class")
    add("--check-python", metavar="PATH", help="for that check, instead of an environment of dayzero's")
    add("--python", metavar="PATH", help="one that has Quark, instead of an environment of dayzero's")
    add("--device", choices=["cpu", "cuda"], default="cpu", help="torch's name for it; a GPU needs --python")
    add("--image", metavar="REF", help="for a runner that enters one (default: the manifest's latest build)")
    add_worker_options(parser, "local")
    add_common(parser, run)


def _check_lines(checks: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    words = {"pass": "loads it in a dry run", "fail": "does not load it", "not-run": "was not tried"}
    for check in checks:
        line = f"{check['sglang']} {words[check['result']]}"
        yield line if check["result"] == "pass" else f"warning: {line}"
        yield from (f"  {line}" for line in check["details"][:3])


def _repair(args: argparse.Namespace) -> Outcome:
    if any(getattr(args, name) for name in _NOT_FOR_A_REPAIR):
        raise BadInput("--repair changes only a config", hint="leave out MODEL, --out and the options of the plan")
    options = given(args, "dry_run", "trust_remote_code", "check_python")
    done = api.quantize_repair(open_recipe(args), args.repair, **options)
    lines = first_lines([f"exclude also: {name}" for name in done.added], _SHOWN)
    ending = f"changed {done.config}; the old one is {done.backup}" if done.backup else "nothing was changed"
    return Outcome(document := done.to_json(), [*lines, *_check_lines(document["checks"]), ending])


def run(args: argparse.Namespace) -> Outcome:
    if args.repair:
        return _repair(args)
    if not args.out:
        raise BadInput("no folder is named for the new checkpoint", hint="add --out DIR")
    done = api.quantize(
        open_recipe(args),
        args.model,
        check=not args.no_check,
        where=where_of(args),
        **given(args, "out", "scheme", "template", "exclude", "include", "dry_run", "trust_remote_code"),
        **given(args, "device", "python", "check_python", "image"),
    )
    record = done.record
    sizes = done.record["bytes"]
    lines = [
        f"{record['tensors']} tensors in {record['scheme']}, by Quark {record['quark']}: "
        f"{human_size(sizes['source'])} become {human_size(sizes['output'])}",
        f"{len(record['exclude'])} layers are excluded, and {len(record['aliases'])} more names are written for sglang",
        *(f"note: {note}" for note in record["notes"]),
        *_check_lines(record["checks"]),
    ]
    if "errors" not in record:
        return Outcome(done.to_json(), [*lines, "nothing was written"])
    worst = [(e["tensor"], f"{e['error']:.1%}", f"{e['max_error']:.3g}") for e in record["errors"][:_SHOWN]]
    lines += ["", *columns([("worst tensors", "error", "largest"), *worst]), f"all are in {done.out / RECORD}"]
    return Outcome(done.to_json(), [*lines, f"checkpoint: {done.out}"])
