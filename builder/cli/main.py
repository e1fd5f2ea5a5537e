"""Parsing the command line, and turning outcomes and errors into output and exit codes."""

import argparse
import atexit
import errno
import gc
import importlib
import json
import os
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from builder import __version__
from builder.cli.output import Outcome, printable, tell, write_to
from builder.support.errors import BadInput, DayzeroError, Unavailable
from builder.support.suggest import did_you_mean

# A command's module is imported only when it runs, which keeps start-up short.
COMMANDS = {
    "init": "copy the shipped recipes into a workspace of your own",
    "doctor": "say what this machine can and cannot do",
    "lock": "resolve refs to commits, wheel hashes and image digests",
    "build": "make the image",
    "patch": "status, edit, save or import patches",
    "prove": "run each patch's proof without and with it",
    "rebase": "move the pins and carry the patches",
    "audit": "say what will break or run slowly for a model, without a GPU",
    "new": "write a recipe for a new model",
    "quantize": "make an MXFP4 checkpoint that sglang loads, with AMD Quark",
    "moe": "check, merge and tune MoE tables, and show what they cover",
    "tables": "check, merge, find and tune every kind of tuned table, and show what they cover",
    "smoke": "the GPU gate: speculation at depth 4 and more works, and is fast",
    "bench": "measure a single stream and a rate sweep",
    "search": "find the fastest layout, draft depth and flags for a workload",
    "eval": "measure accuracy: GSM8K, GPQA-Diamond, tau2",
    "compare": "put two bench or eval reports side by side",
    "publish": "push a build, with its evidence, to a registry",
    "ship": "the GPU day: dry run, build, gate, tune, rebuild, measure and publish",
    "promote": "give a published candidate its release tag",
    "verify": "check an image's signature and evidence, and rebuild its layer",
    "deploy": "print the Compose or Kubernetes files that serve a release",
    "diff": "say what differs between two images",
    "bisect": "find the commit, release, image, patch or row that broke or fixed something",
    "recover": "finish or undo a change to the workspace that was cut short",
    "clean": "trim the cache",
}
INTERRUPTED = 130


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise BadInput(message, hint=f"{self.prog} --help")


def parser_for(chosen: str) -> Parser:
    """Only the chosen command's module is imported."""
    parser = Parser(
        prog="dayzero", description="A patch set and reproducible container builder for sglang on AMD ROCm."
    )
    parser.add_argument("--version", action="version", version=f"dayzero {__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    if chosen not in COMMANDS and not chosen.startswith("-"):
        raise BadInput(f"there is no command {chosen!r}", hint=did_you_mean(chosen, COMMANDS))
    for name, summary in ({chosen: COMMANDS[chosen]} if chosen in COMMANDS else COMMANDS).items():
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if name == chosen:
            importlib.import_module(f"builder.cli.commands.{name}").configure(command)
    return parser


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    return parser_for(arguments[0] if arguments else "--help").parse_args(arguments)


def _failure(error: DayzeroError) -> Outcome:
    lines = [f"error: {error.message}", *(f"  {line}" for line in error.details)]
    if error.hint:
        lines.append(f"  try: {error.hint}")
    tell("\n".join(lines))
    document = {"message": error.message, "details": list(error.details), "hint": error.hint}
    return Outcome({"error": document}, [], error.exit_code)


def _from_system(error: OSError) -> DayzeroError:
    kind = BadInput if isinstance(error, NotADirectoryError | IsADirectoryError | FileExistsError) else Unavailable
    where = error.filename or "the system"
    if error.errno == errno.ENOSPC and not error.filename:
        where = _fullest_folder()
    return kind(f"{where}: {error.strerror or error}", hint="check the path, its permissions and free space")


def _fullest_folder() -> str:
    import shutil
    import tempfile

    from builder.support.cache import default_cache_root

    folders = filter(os.path.isdir, (str(default_cache_root()), os.getcwd(), tempfile.gettempdir()))
    return min(folders, key=lambda folder: shutil.disk_usage(folder).free)


def _outcome_of(arguments: Sequence[str]) -> Outcome:
    try:
        options = _parse(arguments)
        outcome: Outcome = options.run(options)
        return outcome
    except DayzeroError as error:
        return _failure(error)
    except OSError as error:
        return _failure(_from_system(error))
    except MemoryError:
        pass  # what filled the memory is let go only when this block ends
    largest = max(filter(os.path.isfile, arguments), key=os.path.getsize, default="this command")
    hint = "allow dayzero more memory, or give it smaller inputs"
    return _failure(Unavailable(f"there is not enough memory for {largest}", hint=hint))


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    gc.set_threshold(100_000)  # the default spends much of a run rescanning tables and syntax trees
    if argv is None:
        atexit.register(gc.freeze)  # or Python searches every module for garbage on its way out
    for name in (signal.SIGTERM, signal.SIGHUP):  # clean up as for Ctrl-C
        if signal.getsignal(name) == signal.SIG_DFL:
            signal.signal(name, signal.default_int_handler)
    try:
        outcome = _outcome_of(arguments)
    except KeyboardInterrupt:
        tell("interrupted; the command can be run again")
        return INTERRUPTED
    except SystemExit:  # argparse has printed the help or the version
        if failed := _show(Outcome({}, []), as_json=False):
            return failed
        raise
    return _show(outcome, as_json="--json" in arguments)


def _show(outcome: Outcome, *, as_json: bool) -> int:
    lines = [json.dumps(outcome.document, indent=2)] if as_json else outcome.lines
    try:
        write_to(sys.stdout, printable("".join(f"{line}\n" for line in lines)))
    except BrokenPipeError:
        pass  # as with `| head`: the reader has what it wanted
    except OSError as error:
        lost = Unavailable(f"cannot write to stdout: {error.strerror}", hint="send it to a file on a disk with room")
        return outcome.exit_code or _failure(lost).exit_code
    return outcome.exit_code
