"""The audit on each side of commits of aiter that added or removed something which sglang uses.

The commits were found with `git log -S`. It needs aiter's repository, in reach or in DAYZERO_MIRROR.
"""

from typing import NamedTuple

from builder.recipe.sources.history import History
from builder.recipe.sources.remotes import reachable_source
from builder.recipe.upstreams import AITER
from builder.support.context import Context
from tests.benchmarks.audits import NEWEST_AITER, Case, audit_each, errors_in
from tests.benchmarks.measuring import show


class Change(NamedTuple):
    commit: str
    name: str  # of the module, function or argument
    model: str
    release: str
    kind: str = "added"  # or "added, and reverted", or "removed"


CHANGES = [
    Change("37f5df855fa25845521c90cb34bed97dec55e48b", "get_ps_metadata_info_v1", "DeepSeek-R1", "0.5.14"),
    Change("fa36f437a098e56bdabb918a0c145aeac3ecb633", "add_rmsnorm_quant", "GLM-5.2-FP8", "0.5.14"),
    Change("5e8ade9515a6c5ff77d3adfd996f695607c4114f", "mhc_pre", "DeepSeek-V4-Pro", "0.5.19"),
    Change("149a8f613849f84ce02eb35f7e803ad493923296", "fused_qk_rmsnorm", "GLM-5.2-FP8", "0.5.14"),
    Change("7ea98c6a7c31ffc9c23efa3a44ff805274f32e83", "mhc_post", "DeepSeek-V4-Pro", "0.5.19"),
    Change("a6bb499375849eec45d68c5ccaebc8865fd422c0", "preshuffle", "GLM-5.2-FP8", "0.5.14"),
    Change("446260d19a95a26fcff5d2856b71c066f3b771f1", "shuffle_scale", "DeepSeek-R1", "0.5.14"),
    Change("09e21f3ee9c6243b15e5995353dd793092fb6f05", "clean_logits", "GLM-5.2", "0.5.19", "added, and reverted"),
    Change("7cfe51983cd9dd55c0355e34fb614e7c0de44e6e", "clean_logits", "GLM-5.2", "0.5.19", "removed"),
    Change("7d604afe5fa7efba63c0dce323b95d9daf2db112", "transpose_scale", "DeepSeek-R1", "0.5.14"),
    Change("91004c19dac716259e9e73469120cb7166826711", "moe_shuffle_scale", "GLM-5.2-MXFP4", "0.5.19"),
]


def _about(name, report):
    needs = [(finding, finding["needs"]) for finding in errors_in(report) if "needs" in finding]
    return [finding for finding, need in needs if name == need["name"] or f"argument {name!r}" in finding["message"]]


def _verdict(change, before, after):
    lacking, having = (after, before) if change.kind == "removed" else (before, after)
    if not (found := _about(change.name, lacking)):
        return "no finding where it is lacking"
    if _about(change.name, having):
        return "a finding where it is there"
    if not set(having["dry_runs"][0]["passes"]) >= set(lacking["dry_runs"][0]["passes"]):
        return "the run that has it stopped earlier"
    named = found[0]["aiter_commits"]
    if not named or (change.kind == "added" and named["first"] != change.commit):
        return f"it names {named}"
    return "right"


def run(folder):
    context = Context.from_environment()
    history = History(reachable_source(AITER.git, NEWEST_AITER, context), [NEWEST_AITER], context)
    line = [commit.id for commit in history.first_parents(NEWEST_AITER)]
    sides = {
        change: [
            Case(change.model, change.release, aiter=commit, depth=0)
            for commit in (line[line.index(change.commit) - 1], change.commit)
        ]
        for change in CHANGES
    }
    reports = audit_each([case for pair in sides.values() for case in pair], folder)
    for change, pair in sides.items():
        verdict = _verdict(change, *map(reports.get, pair)) if pair[0] in reports else "no such model"
        show(f"{change.commit[:8]}: {change.name} {change.kind}", verdict, "right", verdict == "right")
