"""Each step of `ship`: one call of a stage, and what its result means for the run."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from builder.audit.entry import audit as audit_model
from builder.gate.entry import smoke
from builder.gate.report import log_name
from builder.image.build.entry import build_recipe
from builder.image.build.results import BuildOptions
from builder.image.config_label import CONFIG_LABEL
from builder.image.lower_layers import RECORDS_LABEL
from builder.image.on_workers import open_target
from builder.image.requirements.record import BAKED_KERNELS_CHECK, REQUIREMENTS_LABEL
from builder.image.started_server import StartedServer
from builder.measure.accuracy import measure_accuracy
from builder.measure.speed import bench as measure_speed
from builder.recipe.kernels_section import KERNELS
from builder.recipe.sources.image_files import LOWER_LAYERS_LABEL
from builder.recipe.sources.node_weights import fetch_onto, hub_models_of
from builder.recipe.sources.opened_recipe import Recipe
from builder.recipe.sources.weights import identify_weights
from builder.release.entry import publish_check, publish_image
from builder.runners.interface import Runner
from builder.runners.server.profile import Profile
from builder.runners.targets import site_of, workers_for
from builder.runners.workers import Pool, Worker
from builder.search.entry import SECONDS_A_RATE
from builder.search.entry import search as search_profiles
from builder.ship import plan
from builder.ship.kernels import captures_in
from builder.ship.plan import ShipOptions
from builder.ship.state import BuiltImage, ShipStep, Status
from builder.support.errors import BadInput, CheckFailed, Unavailable
from builder.support.files import content_key, write_atomic
from builder.support.shorten import first_lines
from builder.tune.shapes import model_here
from builder.tune.tune import TablesTuning, tables_add, tables_tune

_TUNED_LATER = ("moe-untuned", "gemm-untuned")
_CHANGED_BY_TUNING = ("dayzero.tables", REQUIREMENTS_LABEL, CONFIG_LABEL, RECORDS_LABEL, LOWER_LAYERS_LABEL)
_NOTHING_TO_TUNE = "every shape has a row"
_SHOWN = 10
JOINED_LOG = "servers.log"


def _some(lines: list[str]) -> list[str]:
    return first_lines(lines, _SHOWN)


def _server(ship_options: ShipOptions, image: str, folder: Path) -> dict[str, Any]:
    waits = {"timeout": ship_options.timeout, "request_timeout": ship_options.request_timeout}
    return {"image": image, "model_path": ship_options.model_path, "where": ship_options.where, "out": folder, **waits}


def dry_run(recipe: Recipe, ship_options: ShipOptions) -> ShipStep:
    """One that cannot be had is reported and stops nothing, since the gate runs the real thing."""
    names = [profile.name for profile in ship_options.gpu_profiles]
    try:
        model = model_here(recipe.inputs, ship_options.model_path)
        audit = audit_model(recipe, model, profiles=names, python=ship_options.python, compile=True)
    except Unavailable as error:
        return ShipStep(plan.DRY_RUN, "not-run", error.message)
    if faults := [each for each in audit.findings if "accepted" not in each.facts and each.kind not in _TUNED_LATER]:
        details = _some([f"{fault.kind}: {fault.message}" for fault in faults])
        raise CheckFailed(f"the dry run of {recipe.manifest.name} fails", details=details, hint=faults[0].remedy)
    details = _some([*audit.notes, *(f"not checked: {line}" for line in audit.unchecked)])
    if not audit.runs:
        return ShipStep(plan.DRY_RUN, "not-run", "only the static audit ran, and it found no fault", details)
    return ShipStep(plan.DRY_RUN, "warning" if audit.unchecked else "ok", f"no fault in {', '.join(names)}", details)


def weights(recipe: Recipe, ship_options: ShipOptions, image: str) -> ShipStep:
    """It fails for weights with which the gate would not count."""
    manifest = recipe.manifest
    context = recipe.context

    def runner_on(worker: Worker) -> Runner:
        return open_target(manifest, image, worker, context, needs_gpu=bool(ship_options.gpu_profiles)).runner

    workers = workers_for(ship_options.where)
    found = identify_weights(ship_options.model_path, manifest, workers, runner_on, context)
    if found.model != manifest.model:
        raise CheckFailed(
            f"a gate with {ship_options.model_path or manifest.model} would release nothing",
            details=[found.why_not or f"the recipe's model is {manifest.model}"],
        )
    models = hub_models_of(ship_options.model_path or manifest.model, ship_options.profiles)
    if models and not site_of(workers[0]).keeps_weights:
        raise BadInput(
            f"each server would fetch {models[0].name} anew, while it holds its GPUs",
            hint="name a volume for the weights with --kube-claim",
        )

    def fetch_all(worker: Worker) -> list[str]:
        causes = {model.name: fetch_onto(runner_on(worker), model, context) for model in models}
        return [f"{name} on {worker.name}: {cause}" for name, cause in causes.items() if cause]

    nodes = dict.fromkeys(workers)
    if failed := [line for worker in nodes for line in Pool([worker], context.progress).run([fetch_all])[0]]:
        hint = "set HF_TOKEN for a gated model, or name a folder of the node's with --model-path"
        raise Unavailable("the weights cannot be fetched", details=failed, hint=hint)
    lines = [f"{found.folder} matches {found.matches}"] if found.folder else []
    lines += [f"{model.name} is in the node's cache" for model in models]
    return ShipStep(plan.WEIGHTS, "ok", "; ".join(lines) or f"the node is to have {manifest.model}")


def lasting_labels(labels: Mapping[str, str]) -> dict[str, str]:
    return {key: value for key, value in labels.items() if key not in _CHANGED_BY_TUNING}


def build(recipe: Recipe, ship_options: ShipOptions, name: str, *, for_nodes: bool) -> tuple[ShipStep, BuiltImage]:
    """`for_nodes` publishes it as a candidate, since a cluster's nodes cannot read this machine's cache."""
    made = build_recipe(recipe, BuildOptions(dry_run=False))[0]
    manifest = recipe.manifest
    assert made.image and made.digest
    labels = lasting_labels(made.image.labels)
    reference = f"oci:{made.layout}:{made.tag}"
    warned = [stage for stage in made.stages if stage.status == "warning"]
    details = _some([f"{stage.name}: {line}" for stage in warned for line in (stage.summary, *stage.details)])
    tagging = {key: ship_options.release[key] for key in ("tag_template", "force", "key")}
    if ship_options.target:  # before any GPU time is spent
        publish_check(ship_options.target, reference, context=recipe.context, **tagging)
    if ship_options.target and for_nodes:
        options = {"tag_template": ship_options.release["tag_template"], "context": recipe.context}
        pushed = publish_image(ship_options.target, reference, candidate=True, **options).target
        reference = str(pushed.pinned(made.digest))
        details.append(f"published as {pushed}, for the nodes")
    size = sum(layer.size for layer in made.image.layers)
    data = {**made.to_json(), "labels": dict(made.image.labels), "bytes": size}
    step = ShipStep(name, "ok", made.digest, details, data=data)
    lower_layers = {name: record for name, record in made.facts.get("contents", {}).items() if name != KERNELS}
    apart_from_tables = content_key(labels, repr(manifest.profiles), dict(manifest.env), *lower_layers.items())
    return step, BuiltImage(made.digest, reference, apart_from_tables, made.image.layers[-1].digest)


def gate(
    recipe: Recipe,
    ship_options: ShipOptions,
    image: str,
    folder: Path,
    profile: str | None,
    share: Callable[[StartedServer], None] | None = None,
) -> ShipStep:
    """The quick level, or the full one for a profile."""
    profiles = [profile] if profile else [each.name for each in ship_options.profiles if not ship_options.gpu_profiles]
    report = smoke(recipe, quick=not profile, profiles=profiles, share=share, **_server(ship_options, image, folder))
    name = plan.FULL_GATE if profile else plan.QUICK_GATE
    others = [c for c in report.checks if c.result != "pass"]
    others.sort(key=lambda check: check.result != "fail")
    details = _some([f"{check.name}: {check.detail}" for check in others])
    starts = [f"cold start of {start.server}: {start.summary()}" for start in report.cold_starts]
    step = ShipStep(
        name, "ok", f"{len(report.checks)} checks pass", starts, profile, str(folder / "smoke.json"), report.to_json()
    )
    if report.verdict == "fail":
        step = replace(step, details=[*details, *report.delivery.lines()], not_attached=report.delivery.not_attached)
        return replace(step, status="fail", summary=f"{others[0].name} fails")
    is_for_the_cpu = bool(profiles) and all(recipe.manifest.profiles[each].on_cpu for each in profiles)
    if is_for_the_cpu and not any(check.name == "machine" for check in others):
        summary = f"{len(report.checks) - len(others)} checks pass on the CPU, which qualifies for no release"
        return replace(step, status="warning", summary=summary, details=details)
    if report.verdict == "not-run":
        cause = report.obstacle.message if report.obstacle else f"{others[0].name} could not run"
        return replace(step, status="not-run", summary=cause, details=details)
    if profile and report.release["why_not"]:
        return replace(
            step, status="fail", summary="it does not qualify for a release", details=report.release["why_not"]
        )
    return step


def search(
    recipe: Recipe, ship_options: ShipOptions, image: str, folder: Path, profile: Profile
) -> tuple[ShipStep, Profile | None]:
    """With the winner. A search that its budget cuts short stops nothing: the profile stays as it is."""
    workload = {
        name: value for name, value in ship_options.bench.items() if name not in ("workload", "rates", "seconds")
    }
    seconds = min(ship_options.bench.get("seconds", SECONDS_A_RATE), SECONDS_A_RATE)
    budget = ship_options.search_budget and ship_options.search_budget / len(ship_options.profiles)
    result = search_profiles(
        recipe,
        profile=profile.name,
        seconds=seconds,
        budget=budget,
        python=ship_options.python,
        **workload,
        **_server(ship_options, image, folder),
    )
    statuses: dict[str, Status] = {"pass": "ok", "not-run": "warning", "fail": "fail"}
    details = (
        [f"its page: {result.page}"]
        if result.page
        else _some([f"{each.name}: {each.status}" for each in result.candidates])
    )
    return ShipStep(plan.SEARCH, statuses[result.verdict], result.summary, details, profile.name), result.winner


def logs_to_tune_from(gate_step: ShipStep) -> list[Path]:
    """The servers' logs, if the gate failed on nothing but shapes without a tuned row."""
    report = gate_step.data
    if gate_step.status != "fail" or not gate_step.report:
        return []
    failing = [each for each in report["log_findings"] if each["fails"]]
    mended = ("/log", f"/{BAKED_KERNELS_CHECK}") if captures_in(gate_step) else ("/log",)
    others = [each for each in report["checks"] if each["result"] != "pass" and not each["name"].endswith(mended)]
    if others or not all(each["shape"] for each in failing):
        return []
    return list(dict.fromkeys(Path(gate_step.report).with_name(log_name(each["server"])) for each in failing))


def tune_from(logs: Sequence[Path], folder: Path, tune_log: Callable[[Path], ShipStep]) -> ShipStep:
    joined = folder / JOINED_LOG
    write_atomic(joined, (log.read_bytes() + b"\n" for log in logs))
    try:
        step = replace(tune_log(joined), name=plan.TUNE_AGAIN)
    except BadInput as error:  # the user named no log
        raise CheckFailed(error.message, details=error.details) from error
    if step.status != "fail" and step.summary == _NOTHING_TO_TUNE:
        raise CheckFailed("the gate's servers miss rows that the image has", hint=f"read {joined}")
    return step


def tune(
    recipe: Recipe, ship_options: ShipOptions, image: str, log: Path | None = None, *, also_log: Path | None = None
) -> ShipStep:
    done = tables_tune(
        recipe,
        profiles=[profile.name for profile in ship_options.gpu_profiles],
        log=log,
        also_log=also_log,
        budget=ship_options.budget,
        image=image,
        where=ship_options.where,
        model_path=ship_options.model_path,
        python=ship_options.python,
    )
    return tuning_step(done)


def tuning_step(done: TablesTuning) -> ShipStep:
    """It fails where a server would look up a key that has no row, and that the recipe does not accept."""
    if done.asked:
        summary = f"{done.asked - len(done.missing)} of {done.asked} shapes tuned"
    else:
        summary = _NOTHING_TO_TUNE
    details = [f"the tuner ended with status {code}; its log is {log}" for log, code in done.failures.items()]
    if done.out_of_time:
        details.append("the time ran out")
    details += _some([f"still missing: {gap}" for gap in done.missing])
    details += _some([f"rejected: {problem}" for problem in done.rejected])
    details += [f"not checked: {line}" for line in done.not_checked]
    if stopping := [gap for gap in done.missing if gap.share and not gap.accepted]:
        details += done.advice_on_the_untunable()
        if any(gap not in done.untunable for gap in stopping):
            details.append("try: ship again to go on tuning, or name these shapes under [[accept.untuned]]")
        return ShipStep(plan.TUNE, "fail", summary, details, data=done.to_json())
    return ShipStep(plan.TUNE, "warning" if details else "ok", summary, details, data=done.to_json())


def add_tables(recipe: Recipe, tuning: Mapping[str, Any], name: str = plan.ADD) -> ShipStep:
    files = list(map(Path, tuning["files"]))
    added = tables_add(recipe, files)
    listed = f"{recipe.manifest.path.name} lists {', '.join(file.name for file in files)}" if files else "there is none"
    details = [f"aiter compiles a module for {pin.name} when a server first starts" for pin in added if pin.rebuild]
    return ShipStep(name, "ok", listed, details)


def bench(
    recipe: Recipe,
    ship_options: ShipOptions,
    image: str,
    folder: Path,
    profile: str,
    name: str = plan.BENCH,
    started: StartedServer | None = None,
) -> ShipStep:
    """Requests that fail past the knee are a measurement, and no fault."""
    result = measure_speed(
        recipe, profile=profile, started=started, **ship_options.bench, **_server(ship_options, image, folder)
    )
    report = result.report
    single = report["single_stream"]
    knee = report["knee"]
    figures = [f"{single['tokens_per_second']:.0f} tok/s in a single stream"] if single else []
    if knee:
        figures.append(f"{knee['tokens_per_second']:.0f} tok/s/node at {knee['rate']:g} rps")
    step = ShipStep(
        name, "ok", "; ".join(figures) or "no rate met the limit on TTFT", [], profile, str(result.path), report
    )
    if report["stopped"] or (single and single["success_rate"] < 1):
        status: Status = "not-run" if result.verdict == "not-run" else "fail"
        return replace(step, status=status, summary=result.problems[-1], details=list(result.problems[:-1]))
    return replace(step, status="warning", details=_some(list(result.problems))) if result.problems else step


def baseline(recipe: Recipe, ship_options: ShipOptions, image: str, folder: Path, profile: str) -> ShipStep:
    """The untuned image is not what is released, so its failure stops nothing. Some untuned shapes crash aiter."""
    try:
        step = bench(recipe, ship_options, image, folder, profile, plan.BASELINE)
    except (CheckFailed, BadInput) as error:
        return ShipStep(plan.BASELINE, "warning", f"not measured: {error.message}", list(error.details), profile)
    return replace(step, status="warning") if step.status == "fail" else step


def evaluate(
    recipe: Recipe, ship_options: ShipOptions, image: str, folder: Path, started: StartedServer | None = None
) -> ShipStep:
    result = measure_accuracy(recipe, started=started, **_server(ship_options, image, folder))
    scores = "; ".join(f"{each['task']} {each['score']:.3f}" for each in result.report["results"])
    status: Status = "fail" if result.verdict == "fail" else "warning" if result.problems else "ok"
    step = ShipStep(plan.EVAL, status, scores, list(result.problems), report=str(result.path), data=result.report)
    return replace(step, not_attached=tuple(result.not_attached))


def publish(recipe: Recipe, ship_options: ShipOptions, image: str, reports: list[str]) -> ShipStep:
    done = publish_image(
        str(ship_options.target), image, reports=reports, context=recipe.context, **ship_options.release
    )
    return ShipStep(
        plan.PUBLISH, "ok", str(done.target), [f"evidence: {', '.join(done.attached)}"], data=done.to_json()
    )
