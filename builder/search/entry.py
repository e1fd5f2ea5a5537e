"""`dayzero search`."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

from builder.image.build.results import Push
from builder.image.build_records import runnable_image
from builder.image.latest_build import require_current_build
from builder.measure import load
from builder.measure.speed import check_workload
from builder.oci.reference import parse_registry_reference
from builder.recipe.manifest import Manifest, default_profile, profiles_named
from builder.recipe.sources.opened_recipe import Recipe
from builder.release.protection import refuse_to_move_a_release
from builder.runners.server.choice import ServerChoice
from builder.runners.server.profile import Profile
from builder.runners.server.timeouts import READY_SECONDS, REQUEST_SECONDS
from builder.runners.targets import site_of, workers_for
from builder.runners.workers import HERE, Where, Worker
from builder.search.candidates import Aim, candidates_for, parse_varied
from builder.search.knee import LatencyLimit
from builder.search.page import search_page
from builder.search.plan import SearchPlan, plan_for, traits_of
from builder.search.result import SearchResult, candidate_result
from builder.search.rounds import CHECK, TUNE, Race
from builder.search.run import SearchRun
from builder.search.state import SearchState
from builder.search.trials import SearchWorkload, TrialRunner
from builder.search.writing import write_winner
from builder.support.errors import BadInput, Unavailable
from builder.support.files import content_key, readable_json, write_atomic
from builder.support.reports import report_folder
from builder.support.shorten import counted

SECONDS_A_RATE = 60


def aim_of(profile: Profile) -> Aim:
    return "throughput" if profile.name == "throughput" or profile.dp > 1 else "single-stream"


def _present_profile(manifest: Manifest, name: str | None, aim: Aim | None) -> Profile:
    if name:
        return profiles_named(manifest, [name])[0]
    fitting = [profile for profile in manifest.profiles.values() if aim_of(profile) == (aim or "throughput")]
    return fitting[0] if fitting else default_profile(manifest)


def _check_tuning(recipe: Recipe, image: str | None, push: str | None, worker: Worker) -> None:
    recipe.workspace.require_writable()
    if image or not worker.uses_image:
        raise BadInput(
            "--tune builds the recipe's image again", hint="leave out --image, and use a runner that enters it"
        )
    if site_of(worker).queues_jobs and not push:
        raise BadInput("a cluster's nodes cannot read the image that --tune builds", hint="name a registry with --push")


def _state_for(recipe: Recipe, path: Path, choice: ServerChoice, worker: Worker, restart: bool) -> SearchState:
    """Trials of another image do not count."""
    state = SearchState() if restart else SearchState.read(path)
    if state.is_tuning or not worker.uses_image:
        return state
    if not choice.image:
        require_current_build(recipe, to_publish=False)
    image, reference = runnable_image(recipe.manifest, choice.image, recipe.context, site_of(worker).queues_jobs)
    if state.digests[-1:] == [image.digest]:
        return replace(state, image=reference)
    if state.results:
        recipe.context.progress.say("the image has changed since the last search, so it begins again")
    return SearchState(image=reference, digests=[image.digest])


def _fill_in(result: SearchResult, plan: SearchPlan, state: SearchState, price: float | None) -> None:
    results = state.results
    result.candidates = [
        candidate_result(each, results, state.figures.get(each.name), price) for each in plan.candidates
    ]
    result.node_seconds = round(sum(each.seconds for each in results))
    speculating = {each.name for each in plan.candidates if each.profile.speculation}
    trials = [each.trial for each in results if each.trial.stage != TUNE]
    result.server_starts = len(trials) + sum(each.stage == CHECK and each.candidate in speculating for each in trials)
    result.image_digest = state.digests[-1] if state.digests else None


def search(
    recipe: Recipe,
    *,
    aim: Aim | None = None,
    profile: str | None = None,
    tp: Sequence[int] = (),
    depths: Sequence[int] = (),
    vary: Sequence[str] = (),
    max_ttft: float = load.KNEE_SECONDS,
    max_inter_token: float | None = None,
    seconds: float = SECONDS_A_RATE,
    requests: int = load.SINGLE_STREAM_REQUESTS,
    input_tokens: int | None = None,
    output_tokens: int | None = None,
    cache_hit_rate: float = load.SWEEP.cache_hit_rate,
    prompts: Literal["random", "text"] = "text",
    data: str | Path | None = None,
    price: float | None = None,
    budget: float | None = None,
    dry_run: bool = False,
    tune: bool = False,
    write: bool = False,
    restart: bool = False,
    push: str | None = None,
    python: str | Path | None = None,
    image: str | None = None,
    model_path: str | None = None,
    timeout: float = READY_SECONDS,
    request_timeout: float = REQUEST_SECONDS,
    where: Where = HERE,
    out: str | Path | None = None,
) -> SearchResult:
    """Find the fastest variant of a profile. It goes on where an earlier call stopped.

    `budget` is in seconds of a node, over all calls. The limits on latency are in seconds, at the 95th percentile.
    """
    manifest = recipe.manifest
    present = _present_profile(manifest, profile, aim)
    present.require_one_server()
    aim = aim or aim_of(present)
    kind = "sweep" if aim == "throughput" else "single-stream"
    text = check_workload(
        rates=[1],
        seconds=seconds,
        requests=requests,
        workload=kind,
        prompts=prompts,
        data=data,
        input_tokens=input_tokens,
        cache_hit_rate=cache_hit_rate,
    )
    single, sweep = load.workloads(input_tokens, output_tokens, cache_hit_rate)
    limit = LatencyLimit(max_ttft, max_inter_token)
    work = SearchWorkload(aim, sweep if aim == "throughput" else single, limit, seconds, requests, text)
    varied = list(map(parse_varied, vary))
    workers = workers_for(where)
    pushed = Push(parse_registry_reference(push), refuse_to_move_a_release) if push else None
    if tune and not dry_run:
        _check_tuning(recipe, image, push, workers[0])
    if write and not dry_run:
        recipe.workspace.require_writable()

    not_checked: list[str] = []
    model = traits_of(recipe, present, model_path, not_checked)
    candidates = candidates_for(present, manifest, aim, model, tp=tp, depths=depths, varied=varied)
    plan = plan_for(recipe, candidates, work.workload, model_path, python)
    result = SearchResult(manifest.name, present.name, aim, [], [*not_checked, *plan.not_checked])
    _fill_in(result, plan, SearchState(), price)
    result.summary = f"{counted(len(plan.to_try), 'candidate')} to try, of {len(plan.candidates)}"
    if not plan.to_try:
        result.verdict = "fail"
    if dry_run or not plan.to_try:
        return result

    choice = ServerChoice(image, None, model_path, timeout, request_timeout, where)
    settings = content_key(
        repr(candidates), repr(replace(work, text=None)), work.text, model_path or manifest.model, tune
    )
    state_file = recipe.work_folder / f"search-{settings[:16]}.json"
    busy = Unavailable("this search is running already", hint="wait for that run, or stop it")
    with recipe.context.cache.lock(f"search-{recipe.work_folder.name}-{settings[:16]}", busy):
        state = _state_for(recipe, state_file, choice, workers[0], restart)
        folder = report_folder(Path(given) if (given := out or state.out) else None, "search")
        state.out = str(folder)
        if state.to_tune is None:  # the plan's marks go once the tables are added
            state.to_tune = [each.name for each in plan.to_try if each.untuned and tune]
        race = Race(
            [each.name for each in plan.to_try], candidates[0].name, budget or math.inf, len(workers), state.to_tune
        )
        trials = TrialRunner(recipe, work, replace(choice, image=state.image), dict(candidates), folder, price)
        run = SearchRun(trials, race, workers, state, state_file)
        conclusion = run.to_the_end(python, pushed)
    _fill_in(result, plan, state, price)
    result.conclude(conclusion)
    result.notes += run.notes
    if present.on_cpu:
        result.notes.append("the servers ran on the CPU, so these figures say nothing about a GPU")
    if conclusion.is_winner and conclusion.leader:
        result.winner = replace(dict(candidates)[conclusion.leader], name=present.name)
    if write and result.winner:
        result.notes += write_winner(run.recipe, result.winner)
        result.is_written = True
    result.page = folder / "search.html"
    write_atomic(result.page, search_page(result).encode())
    write_atomic(folder / "search.json", readable_json(result.to_json()))
    return result
