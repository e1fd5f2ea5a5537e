"""The build's dry run of its profiles, where an environment for one is ready."""

from builder.image.build.results import Build
from builder.patches.patched_tree import PatchedTree
from builder.recipe.sources.inputs import Inputs
from builder.support.errors import BadInput, CheckFailed, Unavailable

_STAGE = "dry run"


def dry_run_profiles(inputs: Inputs, sglang: PatchedTree | None, build: Build, is_wanted: bool) -> None:
    """Fail on what would stop the server. Untuned shapes and kernels are the audit's and the gate's."""
    manifest = inputs.manifest
    context = inputs.context
    profiles = [profile for profile in manifest.profiles.values() if not profile.on_cpu]
    if not profiles:
        return
    if not is_wanted or sglang is None:
        build.add(_STAGE, "not-run", "sglang's source is not available" if is_wanted else "--no-dry-run is set")
        return
    from builder.dryrun.environment import has_any_environment

    if not has_any_environment(context) or not _dry_run(inputs, sglang, build):
        build.add(_STAGE, "not-run", "its environment is not made yet; `dayzero audit MODEL` makes it")


def _dry_run(inputs: Inputs, sglang: PatchedTree, build: Build) -> bool:
    from builder.dryrun.aiter_commits import with_fitting_commits
    from builder.dryrun.analysis import analyse_run
    from builder.dryrun.model_files import model_files
    from builder.dryrun.recipe_runner import runner_for
    from builder.dryrun.runner import ready_place
    from builder.recipe.sources.checkpoint import load_checkpoint

    manifest = inputs.manifest
    context = inputs.context
    if (place := ready_place(sglang, context)) is None:
        return False
    findings = []
    unchecked: list[str] = []
    runner = runner_for(inputs, sglang, place, unchecked)
    profiles = [profile for profile in manifest.profiles.values() if not profile.on_cpu]
    for revision in dict.fromkeys(profile.value_of("--revision") for profile in profiles):
        try:
            name = f"{manifest.model}@{revision}" if revision else manifest.model
            model = model_files(load_checkpoint(name, context), context)
            if not model.tensors:
                unchecked.append(f"loading the weights: {model.why_no_tensors}")
        except (Unavailable, BadInput) as error:  # the model may be only on the node
            model = None
            unchecked.append(f"all but the flags: {error.message}")
        for run in runner.run_all(model, [p for p in profiles if p.value_of("--revision") == revision]):
            analysis = analyse_run(run, model, runner)
            findings += analysis.findings
            unchecked += analysis.unchecked
    faults = [f for f in findings if not manifest.accept.reason_for_finding(f.kind, f"{f.file} {f.message}")]
    if faults:
        raise CheckFailed(
            f"the dry run of {manifest.name} fails",
            details=[f"{fault.kind}: {fault.message}" for fault in faults],
            hint=next(with_fitting_commits(faults, inputs)).remedy,
        )
    accepted = [f"accepted: {finding.message}" for finding in findings]
    details = [*accepted, *(f"not checked: {line}" for line in dict.fromkeys(unchecked))]
    names = ", ".join(profile.name for profile in profiles)
    build.add(_STAGE, "warning" if details else "ok", f"no fault in what ran of {names}", *details)
    return True
