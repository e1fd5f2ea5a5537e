"""Reading the pinned aiter's tables and kernel registry from its source."""

from dataclasses import replace

from builder.patches.patched_tree import PatchedTree
from builder.recipe.sources.inputs import Inputs
from builder.recipe.sources.remotes import fetch_commit
from builder.recipe.sources.tree import SourceTree
from builder.recipe.upstreams import AITER
from builder.support.context import Context
from builder.support.errors import Unavailable
from builder.tables.aiter_files import AiterFiles, files_in_source
from builder.tables.facts import (
    KERNEL_NAME_PARSERS,
    KERNEL_REGISTRY,
    LOOKUP_SOURCE,
    MODEL_TABLES,
    TABLE_LIST_VARIABLE,
    AiterFacts,
    completed_from_record,
    merged_tables,
    read_facts,
)

# A few megabytes of a repository that holds hundreds.
_MOE_FILES = tuple(
    f"aiter/{path}"
    for path in (
        "configs/*tuned_fmoe*",
        f"{MODEL_TABLES}/*tuned_fmoe*",
        KERNEL_REGISTRY,
        KERNEL_NAME_PARSERS,
        LOOKUP_SOURCE,
    )
)
_TABLE_FILES = (
    *(
        f"aiter/{path}"
        for path in ("configs/**/*.csv", "jit/core.py", "jit/*.json", "ops/*gemm*.py", "ops/flydsl/*.py")
    ),
    *(f"aiter/{LOOKUP_SOURCE}", "aiter/tuned_gemm.py", "csrc/*gemm*/*.py", "hsa/*/*gemm*/*.csv"),
)
# What it takes to run aiter's Python, its tuners, and its choice of an assembly kernel.
_PYTHON_FILES = ("aiter/", "csrc/", "gradlib/", "hsa/*.py", "hsa/**/*.csv")


def aiter_moe_source(inputs: Inputs) -> SourceTree:
    """A tree with at least the pinned aiter's MoE files."""
    if _commit_of(inputs):
        return replace(_part_of_aiter(inputs, _MOE_FILES), package_only=True)
    return inputs.tree("aiter")


def aiter_table_source(inputs: Inputs) -> SourceTree:
    """With every kind of table, and the lists of their kernels."""
    return _part_of_aiter(inputs, _TABLE_FILES) if _commit_of(inputs) else inputs.tree("aiter")


def aiter_python_source(inputs: Inputs) -> SourceTree:
    return _part_of_aiter(inputs, _PYTHON_FILES) if _commit_of(inputs) else inputs.tree("aiter")


def _commit_of(inputs: Inputs) -> str | None:
    pin = inputs.manifest.pins["aiter"]
    return inputs.lock.sources["aiter"].commit if pin.is_remote and not pin.release else None


def _part_of_aiter(inputs: Inputs, files: tuple[str, ...]) -> SourceTree:
    pin = inputs.manifest.pins["aiter"]
    commit = str(_commit_of(inputs))
    root = fetch_commit(pin.git, commit, inputs.context, only=files)
    return SourceTree(AITER, root, "git", root.name, pin.label, commit)


def facts_from_source(
    aiter: PatchedTree, names: list[str], compute_units: int, context: Context, gpu: str | None = None
) -> AiterFacts:
    return facts_from_files(files_in_source(aiter), names, compute_units, context, gpu)


def facts_from_files(
    files: AiterFiles, names: list[str], compute_units: int, context: Context, gpu: str | None
) -> AiterFacts:
    listed = files.env.get(TABLE_LIST_VARIABLE)
    tables = listed.split(":") if listed else merged_tables(files.listing(MODEL_TABLES))
    return read_facts(files.origin, files.read, tables, names, compute_units, context, gpu)


def pinned_facts(inputs: Inputs, names: list[str], patched: PatchedTree | None = None) -> tuple[AiterFacts, str | None]:
    """The facts as far as they can be had, and why aiter's source was out of reach if it was."""
    locked = inputs.lock.sources.get("aiter")
    facts = AiterFacts("")
    obstacle = None
    try:
        aiter = patched or PatchedTree(aiter_moe_source(inputs))
        facts = facts_from_source(aiter, names, inputs.manifest.compute_units, inputs.context, inputs.manifest.gpu)
    except Unavailable as error:
        obstacle = error.message
    return completed_from_record(facts, locked.commit if locked else None, names), obstacle
