"""Auditing the models of DAYZERO_TEST_MODELS on stock sglang, for the benchmarks of the dry run."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.benchmarks.measuring import command
from tests.helpers import dry_runs
from tests.helpers.repos import write_files
from tests.helpers.tools import TOOLS, tool

NEWEST_AITER = "e4048607a535ace3a2b51ded31b1c8c2d45c0879"  # of 2026-08-22
PINNED_AITER = "7d604afe5fa7efba63c0dce323b95d9daf2db112"  # of 2026-06-09, which sglang 0.5.14 goes with
CACHE = TOOLS / "dry-run-benchmark-cache"  # not the tests', for which aiter's repository is out of reach
PLAIN = ("--trust-remote-code", "--disable-radix-cache")


class Case(NamedTuple):
    model: str
    release: str
    args: tuple = PLAIN
    env: tuple = ()
    gpu: str = "gfx950"
    aiter: str = NEWEST_AITER
    depth: int = 5
    layout: tuple = (8, 1, 1)  # tp, dp and ep


def homes():
    if "DAYZERO_TEST_MODELS" not in os.environ:
        pytest.skip("DAYZERO_TEST_MODELS names no folders of models")
    return [Path(home) for home in os.environ["DAYZERO_TEST_MODELS"].split(os.pathsep)]


def models_in(*folders):
    return {file.parent.name: file.parent for home in folders for file in sorted(home.glob("*/config.json"))}


def audit_each(cases, folder, *options, models=None):
    """The reports by case. One whose model is not at hand has none."""
    tool("micromamba")
    models = {**models_in(*homes()), **(models or {})}
    cases = [case for case in dict.fromkeys(cases) if case.model in models]

    def audit(case):
        aiter = f'commit = "{case.aiter}"'
        text = dry_runs.recipe_text(case.release, aiter, case.args, dict(case.env), case.depth, case.gpu, case.layout)
        write_files(folder, {(name := f"manifests/{cases.index(case)}.toml"): text})
        words = ("audit", models[case.model], "--workspace", folder, "-m", name, "--stock", "--json", *options)
        return json.loads(command(*words, codes=(0, 1, 3), DAYZERO_CACHE=str(CACHE)))

    with ThreadPoolExecutor(2) as pool:
        return dict(zip(cases, pool.map(audit, cases), strict=True))


def errors_in(report):
    return [finding for finding in report["findings"] if finding["severity"] == "error"]
