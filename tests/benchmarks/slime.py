"""THUDM/slime's sglang.patch over its last four upgrades, beside what its maintainers made of it.

It needs that repository, in reach or in DAYZERO_MIRROR.
"""

import ast
import difflib
import os
from dataclasses import replace
from pathlib import Path

from builder import api
from builder.patches.merge.python_file import PythonFile, header_shape
from builder.patches.merge.series_merge import carry
from builder.patches.merge.text_merge import merged_cleanly
from builder.patches.patched_tree import PatchedTree
from builder.patches.series_inputs import at_ref, series_inputs
from builder.rebase.status import job_for
from tests.benchmarks.measuring import show
from tests.helpers.repos import write_files
from tests.helpers.tools import sh

SLIME = "https://github.com/THUDM/slime"
PATCH = "docker/patch/latest/sglang.patch"
# Each upgrade's commit and releases, and the files that git leaves in conflict.
UPGRADES = [
    ("f588adda51a1d01c05e7f792b4252eb3a6bd659f", "0.5.9", "0.5.10.post1", 21),
    ("567401268519c3a8a54529e53d0e9076756a8a6a", "0.5.10.post1", "0.5.12.post1", 17),
    ("fec3da9b453bb72baacdbb9f0efcd2e2c97c3b40", "0.5.12.post1", "0.5.13", 19),
    ("aaf5c2092b01219fa0d5c2d323741d409086ca32", "0.5.13", "0.5.15.post1", 14),
]
MOST_IN_CONFLICT = 42


def repository(folder):
    mirrors = [Path(each, "slime.git") for each in os.environ.get("DAYZERO_MIRROR", "").split(":") if each]
    if found := next(filter(Path.is_dir, mirrors), None):
        return found
    sh("git", "clone", "-q", "--bare", SLIME, folder / "slime.git")
    return folder / "slime.git"


def job_of(repo, commit, made_for, to, folder):
    write_files(folder, {"0001-sglang.patch": sh("git", "-C", repo, "show", f"{commit}:{PATCH}")})
    old = series_inputs(api.open_recipe(), "sglang", folder, made_for)
    return job_for(old, at_ref(old, "sglang", to), "sglang", None), old.context


def statements(state):
    """With no layout and no comments."""
    file = PythonFile("", state.data if state else b"")
    return [(s.name, header_shape(s.node), ast.unparse(s.node).partition("\n")[0]) for s in file.everything()]


def differences(ours, theirs):
    a, b = statements(ours), statements(theirs)
    for operation, start, end, first, last in difflib.SequenceMatcher(None, a, b, autojunk=False).get_opcodes():
        if operation != "equal":
            yield from (f"only ours, in {name}: {line[:110]}" for name, _, line in a[start:end])
            yield from (f"only theirs, in {name}: {line[:110]}" for name, _, line in b[first:last])


def run(folder):
    repo, total = repository(folder), 0
    for commit, old, new, gits in UPGRADES:
        job, context = job_of(repo, f"{commit}^", old, new, folder / old)
        carried = carry(replace(job, is_survey=True), context)
        (outcome,), own = carried.outcomes, PatchedTree(job.old).with_patches(job.series.patches)
        theirs = job.new.with_patches(job_of(repo, commit, new, new, folder / f"{old}-next")[0].series.patches)
        total += len(outcome.conflicts)
        show(f"{old} to {new}", f"{len(outcome.conflicts)} of {len(outcome.files)} files in conflict; git: {gits}")
        for path, state in ((each["path"], each["state"]) for each in outcome.files):
            sides = [tree.read(path) for tree in (job.old, job.new, own)]
            if state == "merged" and all(sides):
                assert merged_cleanly(*(side.data for side in sides)) == carried.result.read(path).data, path
            if state == "review" and carried.result.read(path):
                lines = list(differences(carried.result.read(path), theirs.read(path)))
                dropped = theirs.read(path) == job.new.read(path)
                verdict = (
                    "they dropped it"
                    if dropped and lines
                    else f"{len(lines)} statements differ"
                    if lines
                    else "the same"
                )
                print(
                    f"  {path.partition('srt/')[2]}: {verdict}",
                    *(f"\n      {line}" for line in lines[: 8 * (not dropped)]),
                )
    show("files in conflict, in all", total, f"at most {MOST_IN_CONFLICT}", total <= MOST_IN_CONFLICT)
