"""Our reading of aiter's tables against aiter's own code at three commits, and `tables find` on its history."""

import json
from collections import Counter
from dataclasses import replace

import pytest

from builder.recipe.manifest_writer import manifest_text
from builder.recipe.sources.remotes import fetch_commit
from builder.recipe.workspace import find_workspace, init
from builder.support.context import Context
from builder.support.errors import Unavailable
from builder.tables.kinds import KINDS
from tests.benchmarks.measuring import show
from tests.helpers.cli import dayzero
from tests.helpers.real_lookup import GPUS, agreement, tables_of
from tests.helpers.tools import amd_data

AITER = "https://github.com/ROCm/aiter"
# With the rows that aiter itself cannot run: it parses no such FlyDSL name, and takes a default kernel silently.
COMMITS = {
    "the pin": ("7d604afe5fa7efba63c0dce323b95d9daf2db112", 0),
    "c16d44b9": ("c16d44b93a528b2a4bfd6d8d3409116d465872a9", 185),
    "v0.1.20.post1": ("de07f3885ee5f2030ba72b6cc5940d674fd457cf", 185),
}
FILES = ("aiter/", "csrc/*gemm*/*.py", "csrc/py_itfs_cu/gemm_common.cu", "hsa/*/*gemm*/*.csv")


def problems_in(root, gpu, units, workspace):
    """Of each table by itself, for the rows of one GPU."""
    text = f'extends = "glm-5.2-mi355x"\ngpu = "{gpu}"\ncompute_units = {units}\naiter.path = "{root}"\n'
    (workspace / "manifests/own.toml").write_text(text)
    aiter, problems, rows = tables_of(root, gpu, units), [], 0
    for kind in (kind for kind in aiter.kinds.values() if kind.name in KINDS):
        files = [root / "aiter" / path for path in aiter.paths(kind)]
        command = ["tables", "check", *files, "--kind", kind.name, "-m", "own", "--workspace", workspace, "--json"]
        found = dayzero(*command, code=None).json["problems"]
        elsewhere = {(each["file"], each["line"]) for each in found if each["kind"] == "other-gpu"}
        problems += [each for each in found if (each["file"], each["line"]) not in elsewhere]
        rows += sum(table.row_count for table in aiter.tables(kind)) - len(elsewhere)
    return rows, problems


def check_commit(label, root, cannot_run, workspace, folder, context):
    rows, problems, counts, differing = 0, [], Counter(), []
    for gpu, units in GPUS:
        own_rows, own_problems = problems_in(root, gpu, units, workspace)
        (scratch := folder / f"{root.name}-{units}").mkdir()
        own_counts, own_differing = agreement(root, gpu, units, scratch, context, misses=1000)
        rows, problems, differing = rows + own_rows, problems + own_problems, differing + own_differing
        counts.update({what: sum(n for (_, of), n in own_counts.items() if of == what) for what in ("lookups", "hits")})
    unparsed = [each for each in problems if "has no kernel flydsl_bpreshuflle_" in each["message"]]
    others = [each for each in problems if each not in unparsed]
    found = f"{rows} rows; {len(unparsed)} that aiter cannot parse; {len(others)} other problems {others[:3] or ''}"
    show(f"{label}: tables check", found, f"{cannot_run} and 0", (len(unparsed), len(others)) == (cannot_run, 0))
    found = f"{counts['lookups']} lookups, {counts['hits']} hits, {len(differing)} differ {differing[:3] or ''}"
    show(f"{label}: our lookup and aiter's", found, "0 differ", not differing)


def find_the_glm_table(workspace):
    manifest = find_workspace(workspace, None).load("glm-5.2-mi355x")
    bare = replace(manifest, path=workspace / "manifests/bare.toml", tables=())
    bare.path.write_bytes(manifest_text(bare, workspace))
    options = ["bare", "--model", amd_data("models/GLM-5.2-MXFP4"), "--workspace", workspace, "--json"]
    found = dayzero("tables", "find", *options).json
    tables = {each["name"]: len(each["fills"]) for each in found["tables"]}
    is_ours = any(
        (t["commit"], t["sha256"]) == (manifest.tables[0].commit, manifest.tables[0].sha256) for t in found["tables"]
    )
    show("tables find", f"{json.dumps(tables)} in {found['searched']}", "the recipe's table", is_ours)
    layouts = dayzero("tables", "coverage", *options).json["layouts"]
    unlisted = [each for each in layouts if each["untuned"] != each["accepted"]]
    has_draft = any(each["role"] == "draft" and each["shape"].get("q_dtype_w") == "torch.bfloat16" for each in layouts)
    show(
        "what remains",
        f"{len(found['missing'])} keys; {len(unlisted)} shapes not under [accept]",
        "0",
        has_draft and not unlisted,
    )


def run(folder):
    context, workspace = Context.from_environment(), folder / "workspace"
    init(workspace)
    for label, (commit, cannot_run) in COMMITS.items():
        try:
            root = fetch_commit(AITER, commit, context, only=FILES)
        except Unavailable as error:
            pytest.skip(f"{error.message}; DAYZERO_MIRROR can name a folder with aiter.git")
        check_commit(label, root, cannot_run, workspace, folder, context)
    find_the_glm_table(workspace)
