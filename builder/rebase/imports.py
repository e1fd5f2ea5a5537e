"""Each Python file that the patches change must import, if it did before."""

from collections.abc import Collection

from builder.dryrun.record import first_failure
from builder.dryrun.runner import DryRunner
from builder.dryrun.simulator.events import ImportFailed, JobFinished
from builder.patches.merge.series_merge import CarriedSeries
from builder.patches.patched_tree import PatchedTree
from builder.support.errors import Unavailable


def _failures(runner: DryRunner, source: PatchedTree, paths: Collection[str]) -> dict[str, ImportFailed]:
    prefix = source.tree.upstream.package.rpartition("/")[0] + "/"
    modules = {
        path.removeprefix(prefix).removesuffix(".py").removesuffix("/__init__").replace("/", "."): path
        for path in paths
    }
    if not modules:
        return {}
    events = runner.events_of({"imports": sorted(modules), "env": dict(runner.manifest.env)}, source, None)
    if not any(isinstance(event, JobFinished) for event in events):
        raise Unavailable(first_failure(events) or "")
    return {modules[event.module]: event for event in events if isinstance(event, ImportFailed)}


def broken_imports(carried: CarriedSeries, before: DryRunner, after: DryRunner) -> dict[str, str]:
    """By the name of the last patch that changes the file where the import fails, what fails."""
    result = carried.result
    stock = PatchedTree(carried.result.tree)
    changed = [p for p, state in result.changes.items() if state and p.endswith(".py") and result.tree.in_package(p)]
    failing = _failures(after, after.source, [path for path in changed if not path.endswith("/__main__.py")])
    # A file of upstream's is held against the new release, and one of the patches' own against the old.
    excused = _failures(after, stock, [path for path in failing if stock.read(path)])
    excused |= _failures(before, before.source, [p for p in failing if not stock.read(p) and before.source.read(p)])
    last = {each["path"]: outcome.patch.name for outcome in carried.outcomes for each in outcome.files}
    broken: dict[str, str] = {}
    for path in sorted(failing.keys() - excused.keys()):
        failure = failing[path]
        culprit = next((own for own in last if failure.file and own.endswith(f"/{failure.file}")), path)
        if culprit in last:
            broken.setdefault(last[culprit], f"it merges, but {culprit} no longer imports: {failure.message}")
    return broken
