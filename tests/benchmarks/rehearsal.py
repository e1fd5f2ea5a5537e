"""Each shipped recipe passes `ship --rehearse`, and fails it with a fix for a tuner or for the log check undone.

It needs aiter's repository and AMD's table, in reach or in DAYZERO_MIRROR.
"""

import json
import shutil
import sys
import time
from typing import NamedTuple

from builder.recipe.workspace import find_workspace
from tests.benchmarks.audits import CACHE, NEWEST_AITER, homes, models_in
from tests.benchmarks.measuring import command, show
from tests.helpers.repos import write_files
from tests.helpers.tools import PROJECT, tool

GLM = "glm-5.2-mi355x"
MINIMAX = "minimax-m2.5-mi355x"
MODELS = {
    GLM: "GLM-5.2-MXFP4",
    "deepseek-r1-mi300x": "DeepSeek-R1",
    MINIMAX: "MiniMax-M2.5",
    "qwen3.5-397b-a17b-mi355x": "Qwen3.5-397B-A17B",
}
IN_TRITON = (
    'profiles.single-stream.args = ["--trust-remote-code", "--dtype", "bfloat16", "--moe-runner-backend", "triton"]'
)
SIGNATURES = "builder/image/requirements/signatures.toml"


class Undone(NamedTuple):
    recipe: str
    file: str
    old: str
    new: str
    cause: str  # that the rehearsal must give


UNDONE = {
    "the note on bf16 weights": Undone(GLM, SIGNATURES, 'needed"\nnote = true', 'needed"', "moe-not-marked"),
    "the tuners' time limit": Undone(GLM, "builder/tune/run_tuner.py", ", *_limit(root)", "", "no limit of time"),
    "the MoE tuner's own file": Undone(
        GLM, "builder/tune/run_tuner.py", "str(_writing_here(path))", "str(path)", "profile_fmoe.csv"
    ),
    "the note on Triton's configs": Undone(
        "in-triton", SIGNATURES, 'tables tune`"\nnote = true', 'tables tune`"', "triton-config-borrowed"
    ),
    "the accepted float32 router": Undone(MINIMAX, f"manifests/{MINIMAX}.toml", "N = 256", "N = 1", "N = 256"),
}


def _project(folder, undone=None):
    """A copy of the code and the recipes. The bases are out of reach, so the newest aiter stands in for theirs."""
    for part in ("builder", "dockerfiles", "manifests", "patches"):
        shutil.copytree(PROJECT / part, folder / part)
    for file in folder.glob("manifests/*.toml"):
        file.write_text(file.read_text().replace("from_base = true", f'commit = "{NEWEST_AITER}"'))
    write_files(folder, {"manifests/in-triton.toml": f'extends = "{MINIMAX}"\n{IN_TRITON}\n'})
    if undone:
        text = (folder / undone.file).read_text()
        assert text.count(undone.old) == 1, undone
        (folder / undone.file).write_text(text.replace(undone.old, undone.new))
    return folder


def _dayzero(project, *words):
    program = ["env", "-C", project, sys.executable, "-m", "builder"]
    options = {"codes": (0, 1, 3), "program": program, "DAYZERO_CACHE": str(CACHE)}
    return json.loads(command(*words, "--workspace", project, "--json", **options))


def _rehearse(project, recipe, models):
    model = models[MODELS.get(recipe, MODELS[MINIMAX])]
    only = ["--profile", "single-stream"] if recipe == "in-triton" else []
    return _dayzero(
        project, "ship", "--rehearse", "-m", recipe, *only, "--model-path", model, "--out", project / "logs"
    )


def _failures(report):
    return " ".join(f"{step['summary']} {step['details']}" for step in report["steps"] if step["status"] == "fail")


def run(folder):
    tool("micromamba")
    models = models_in(*homes())
    project = _project(folder / "as-shipped")
    for recipe in (*MODELS, "in-triton"):
        started = time.monotonic()
        report = _rehearse(project, recipe, models)
        outlook = report["outlook"]
        shapes = sum((outlook["shapes_to_tune"] or {}).values())
        work = f"{outlook['server_starts']} server starts, {shapes} shapes; {time.monotonic() - started:.0f} s"
        show(recipe, f"{report['verdict']}: {_failures(report) or work}", "pass", report["verdict"] == "pass")
    for place, (name, undone) in enumerate(UNDONE.items()):
        report = _rehearse(_project(folder / str(place), undone), undone.recipe, models)
        show(f"without {name}", report["verdict"], "fails for it", undone.cause in _failures(report))
    _dayzero(project, "new", models[MODELS[MINIMAX]], "-m", MINIMAX, "--name", "drafted")
    drafted, shipped = (find_workspace(project).load(name).accept for name in ("drafted", MINIMAX))
    show("what `new` accepts for MiniMax-M2.5", "; ".join(drafted.lines()), "as shipped", drafted == shipped)
