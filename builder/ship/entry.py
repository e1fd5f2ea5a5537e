"""`dayzero ship`."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from builder.measure.accuracy import prepare_evaluation, profile_for
from builder.measure.speed import check_workload
from builder.oci.reference import parse_registry_reference
from builder.recipe.manifest import profiles_named
from builder.recipe.sources.opened_recipe import Recipe
from builder.release.entry import signer_for
from builder.release.publish import DEFAULT_TEMPLATE
from builder.runners.server.timeouts import READY_SECONDS, REQUEST_SECONDS
from builder.runners.targets import workers_for
from builder.runners.workers import HERE, Where
from builder.ship import plan, rehearsal
from builder.ship.page import ship_page
from builder.ship.plan import SKIPPABLE, ShipOptions, plan_of
from builder.ship.result import ShipResult
from builder.ship.run import ShipRun
from builder.ship.sequence import Stopped
from builder.ship.state import ShipState
from builder.support.errors import BadInput, Unavailable
from builder.support.files import readable_json, write_atomic
from builder.support.reports import report_folder
from builder.support.suggest import did_you_mean


def _check(recipe: Recipe, ship_options: ShipOptions, *, rehearse: bool) -> None:
    if not (ship_options.target or rehearse):
        raise BadInput("there is no REF to release the image as", hint="name REGISTRY/NAME, or give --rehearse")
    if rehearse and (why := ship_options.why_skipped(plan.REHEARSAL)):
        raise BadInput(
            f"there is nothing to rehearse: {why}",
            hint="name a profile for a GPU, and skip neither the audit nor the rehearsal",
        )
    if ship_options.target and parse_registry_reference(ship_options.target).digest:
        raise BadInput(f"{ship_options.target} names a digest", hint="name a repository, with or without a tag")
    if unknown := [word for word in ship_options.skip if word not in SKIPPABLE]:
        raise BadInput(f"there is no step {unknown[0]!r} to skip", hint=did_you_mean(unknown[0], SKIPPABLE))
    if not ship_options.profiles:
        raise BadInput(f"{recipe.manifest.path} has no profile for a GPU", hint="add one under [profiles]")
    for profile in ship_options.profiles:
        profile.require_one_server()
    if not workers_for(ship_options.where)[0].uses_image:
        raise BadInput(
            "this runner uses what the machine has installed, so its gate would say nothing about the image",
            hint="use --runner engine, ssh://HOST, or slurm with a container",
        )
    edits_the_manifest = not ship_options.skips(plan.TUNE) or plan.captures_kernels(recipe.manifest, ship_options)
    if ship_options.search_budget and not ship_options.search:
        raise BadInput("--search-budget goes with --search", hint="add it")
    if (edits_the_manifest or ship_options.search) and not rehearse:
        recipe.workspace.require_writable()
    check_workload(**ship_options.bench)
    if asked := recipe.manifest.evaluation:
        profile = profile_for(asked, recipe.manifest)
        prepare_evaluation(asked, profile, recipe.context)
        if asked.require and profile.on_cpu:
            raise BadInput(
                f"[eval] uses the profile {profile.name}, and accuracy on the CPU qualifies for no release",
                hint="name a profile for a GPU",
            )
    signer_for(*(ship_options.release[name] for name in ("sign", "key", "transparency_log")))


def ship(
    recipe: Recipe,
    target: str | None = None,
    *,
    dry_run: bool = False,
    rehearse: bool = False,
    profiles: Sequence[str] = (),
    restart: bool = False,
    skip: Sequence[str] = (),
    budget: float | None = None,
    search: bool = False,
    search_budget: float | None = None,
    bench: Mapping[str, Any] | None = None,
    model_path: str | None = None,
    python: str | Path | None = None,
    timeout: float = READY_SECONDS,
    request_timeout: float = REQUEST_SECONDS,
    where: Where = HERE,
    tag_template: str = DEFAULT_TEMPLATE,
    force: bool = False,
    sign: bool = False,
    key: str | None = None,
    transparency_log: bool | None = None,
    out: str | Path | None = None,
) -> ShipResult:
    """From a recipe to a release. It goes on where an earlier call stopped, and `dry_run` only gives the plan.

    `budget` is the tuning's, in seconds, and `bench` has arguments of `bench`. A step that fails is not raised.
    `search` first puts the fastest variant of each profile into the manifest, within `search_budget` seconds of a node.
    `rehearse` takes the steps on the simulated GPU, and publishes nothing.
    """
    release = {
        "tag_template": tag_template,
        "force": force,
        "sign": sign,
        "key": key,
        "transparency_log": transparency_log,
    }
    workload = {"prompts": "text", **(bench or {})}  # spelled out, since it is in the keys of saved steps
    manifest = recipe.manifest
    for_a_gpu = [profile for profile in manifest.profiles.values() if not profile.on_cpu]
    chosen = profiles_named(manifest, list(dict.fromkeys(profiles))) or for_a_gpu
    ship_options = ShipOptions(
        target,
        chosen,
        skip,
        budget,
        model_path,
        python,
        timeout,
        request_timeout,
        where,
        workload,
        release,
        search,
        search_budget,
    )
    _check(recipe, ship_options, rehearse=rehearse)
    state_file = recipe.work_folder / "ship.json"
    result = ShipResult(manifest.name, plan_of(manifest, ship_options))
    if dry_run:
        return result
    if rehearse:
        folder = report_folder(Path(out) if out else None, "rehearsal")
        result = rehearsal.rehearse(recipe, ship_options, folder)
        write_atomic(folder / "rehearsal.json", readable_json(result.to_json()))
        return result
    if others := [profile.name for profile in for_a_gpu if profile not in chosen]:
        recipe.context.progress.say(f"warning: a release also needs a passing gate of {', '.join(others)}")
    busy = Unavailable(f"{manifest.name} is being shipped already", hint="wait for that run, or stop it")
    with recipe.context.cache.lock(f"ship-{recipe.work_folder.name}", busy):
        state = ShipState() if restart else ShipState.read(state_file)
        folder = report_folder(Path(given) if (given := out or state.out) else None, "ship")
        state.out = str(folder)
        state.save(state_file)
        recipe.context.progress.say(f"plan: {', '.join(s.title for s in result.steps if s.status == 'planned')}")
        run = ShipRun(recipe, ship_options, result, state_file, state)
        try:
            with suppress(Stopped):
                run.all_steps()
        finally:
            result.page = folder / "ship.html"
            write_atomic(result.page, ship_page(run.recipe.manifest, result.steps, result.comparisons).encode())
            write_atomic(folder / "ship.json", readable_json(result.to_json()))
    return result
