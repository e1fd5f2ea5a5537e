"""`nox -s benchmark [-- NAME ...]`. Exits 1 if a target is missed."""

import importlib
import os
import sys
import tempfile
from pathlib import Path
from unittest import mock

import pytest

from tests.benchmarks.measuring import missed

NAMES = (
    "build",
    "layers",
    "rebase",
    "slime",
    "audit",
    "dryrun",
    "aiter_commits",
    "production",
    "rehearsal",
    "launch_scripts",
    "tables",
    "quantize",
    "client",
    "speculation",
    "faults",
    "noise",
    "publish",
    "bisect",
    "search",
    "long",
)

for name in sys.argv[1:] or NAMES:
    if name not in NAMES:
        sys.exit(f"there is no benchmark {name}; choose from {', '.join(NAMES)}")
    print(f"\n== {name}", flush=True)
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ):  # its settings end with its folder
        os.environ["DAYZERO_CACHE"] = f"{folder}/cache"
        try:
            importlib.import_module(f"tests.benchmarks.{name}").run(Path(folder))
        except pytest.skip.Exception as lacking:
            print(f"not run: {lacking}")
            missed.append(f"{name} was not run")
sys.exit(f"\nmissed: {'; '.join(missed)}" if missed else 0)
