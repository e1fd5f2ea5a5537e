"""The shapes of a new recipe that no tuner can make a row for, which the recipe must accept to pass the gate."""

from dataclasses import replace

from builder.audit.model import Audit
from builder.dryrun.hosts import DryRunHost
from builder.dryrun.recipe_runner import runner_for
from builder.recipe.accept import Accept, shape_text
from builder.recipe.sources.inputs import Inputs
from builder.tables.tuned_set import TunedSet
from builder.tune.gaps import accepting, gaps_in
from builder.tune.rehearsal import rehearse_tuning
from builder.tune.shapes import shapes_of_runs


def accept_untunable(audit: Audit, inputs: Inputs, place: DryRunHost, notes: list[str]) -> Accept:
    tuned = TunedSet(inputs, audit.source)
    runner = runner_for(inputs, audit.source, place, [], tuned)
    if not runner.runs_aiter:
        notes.append(
            "aiter's tuners are out of reach; `dayzero ship --rehearse` names the shapes that they cannot make"
        )
        return Accept()
    shapes = shapes_of_runs(audit.runs, tuned, runner).found
    gaps = gaps_in(shapes, tuned, replace(inputs.manifest, accept=Accept()))
    with inputs.context.cache.scratch() as scratch:
        done = rehearse_tuning(inputs, gaps, runner, scratch)
    entries = accepting(done.result.untunable)
    notes += [f"accepted as untuned, since {entry.reason}: {shape_text(entry.what)}" for entry in entries]
    notes += [*done.faults, *(f"the tuner of {kind} was not tried: {why}" for kind, why in done.not_rehearsed.items())]
    return Accept(tuple(entries))
