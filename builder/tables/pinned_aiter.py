"""Reading the pinned aiter's tables and kernel registry from its source."""

from builder.errors import Unavailable
from builder.patching.patched_tree import PatchedTree
from builder.recipe.upstreams import AITER
from builder.sources.inputs import Inputs
from builder.sources.remotes import fetch_commit
from builder.sources.tree import SourceTree
from builder.support.context import Context
from builder.tables.facts import (
    KERNEL_REGISTRY,
    LOOKUP_SOURCE,
    MODEL_TABLES,
    AiterFacts,
    completed_from_record,
    merged_tables,
    read_facts,
)

# A few megabytes of a repository that holds hundreds.
_MOE_FILES = tuple(
    f"aiter/{path}" for path in ("configs/*tuned_fmoe*", f"{MODEL_TABLES}/*tuned_fmoe*", KERNEL_REGISTRY, LOOKUP_SOURCE)
)


def aiter_moe_source(inputs: Inputs) -> SourceTree:
    """A tree with at least the pinned aiter's MoE files."""
    pin = inputs.manifest.pins["aiter"]
    commit = inputs.lock.sources["aiter"].commit if pin.is_remote and not pin.release else None
    if commit is None:
        return inputs.tree("aiter")
    root = fetch_commit(pin.git, commit, inputs.context, only=_MOE_FILES)
    return SourceTree(AITER, root, "git", root.name, pin.label, commit, package_only=True)


def facts_from_source(aiter: PatchedTree, names: list[str], compute_units: int, context: Context) -> AiterFacts:
    def read(path: str) -> bytes | None:
        state = aiter.read(f"{AITER.package}/{path}")
        return state.data if state else None

    folder = f"{AITER.package}/{MODEL_TABLES}/"
    listed = {file.name for file in aiter.tree.locate(folder).glob("*.csv")}
    listed |= {path.removeprefix(folder) for path in aiter.changes if path.startswith(folder)}
    return read_facts(f"aiter {aiter.tree.label}", read, merged_tables(listed), names, compute_units, context)


def pinned_facts(inputs: Inputs, names: list[str], patched: PatchedTree | None = None) -> tuple[AiterFacts, str | None]:
    """The facts as far as they can be had, and why aiter's source was out of reach if it was."""
    locked = inputs.lock.sources.get("aiter")
    facts, obstacle = AiterFacts(""), None
    try:
        aiter = patched or PatchedTree(aiter_moe_source(inputs))
        facts = facts_from_source(aiter, names, inputs.manifest.compute_units, inputs.context)
    except Unavailable as error:
        obstacle = error.message
    return completed_from_record(facts, locked.commit if locked else None, names), obstacle
