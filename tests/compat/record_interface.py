"""Record the commands, flags and API of a release, which later ones must keep.

usage: cd CHECKOUT_OF_THE_RELEASE && python PATH/OF/THIS/FILE > interface.json
"""

import argparse
import importlib
import inspect
import json
import os
import sys


def flags_of(parser, command):
    """By the words of each command, its flags."""
    found = {command: sorted(flag for action in parser._actions for flag in action.option_strings)}
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, child in action.choices.items():
                found |= flags_of(child, f"{command} {name}")
    return found


def parameters_of(function):
    """As in a signature: `*` comes before those that take only a keyword, and `=` marks a default."""
    words = []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind == parameter.KEYWORD_ONLY and "*" not in words:
            words.append("*")
        words.append(parameter.name if parameter.default is parameter.empty else f"{parameter.name}=")
    return words


def interface():
    from builder import api
    from builder.cli.main import COMMANDS

    commands = {}
    for name in COMMANDS:
        parser = argparse.ArgumentParser()
        importlib.import_module(f"builder.cli.commands.{name}").configure(parser)
        commands |= flags_of(parser, name)
    names = {name: parameters_of(getattr(api, name)) for name in api.__all__}
    return {
        "commands": {name: " ".join(flags) for name, flags in commands.items()},
        "api": {name: " ".join(words) for name, words in names.items()},
    }


if __name__ == "__main__":
    sys.path.insert(0, os.getcwd())
    print(json.dumps(interface(), indent=2))
