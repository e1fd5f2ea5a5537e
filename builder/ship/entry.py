"""`dayzero ship`."""

import re
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from builder.measure.accuracy import prepare_evaluation, profile_for
from builder.measure.compare import Comparison, compare_reports
from builder.measure.speed import check_workload
from builder.oci.reference import parse_registry_reference
from builder.recipe.sources.opened_recipe import Recipe, open_recipe
from builder.release.entry import signer_for
from builder.release.publish import DEFAULT_TEMPLATE
from builder.runners.server.timeouts import READY_SECONDS, REQUEST_SECONDS
from builder.runners.targets import site_of, workers_for
from builder.runners.workers import HERE, Where
from builder.ship import plan, steps
from builder.ship.page import ship_page
from builder.ship.plan import SKIPPABLE, ShipOptions, gpu_profiles, plan_of
from builder.ship.state import SHIP_FORMAT, BuiltImage, ShipState, ShipStep
from builder.support.errors import BadInput, DayzeroError, Unavailable
from builder.support.files import content_key, readable_json, sha256_file, write_atomic
from builder.support.json_records import JsonRecord
from builder.support.reports import report_folder
from builder.support.secrets import redact
from builder.support.suggest import did_you_mean
from builder.support.verdicts import Verdict


@dataclass
class ShipResult(JsonRecord):
    manifest: str
    steps: list[ShipStep]
    verdict: Verdict = "pass"
    digest: str | None = None
    ref: str | None = None  # of the release
    page: Path | None = None
    comparisons: dict[str, Comparison] = field(default_factory=dict)  # untuned against tuned, by profile

    json_omits = ("comparisons",)

    def to_json(self) -> dict[str, Any]:
        return {"format": SHIP_FORMAT, "kind": "ship", **super().to_json()}


class _Stopped(Exception):
    pass


class _Run:
    def __init__(
        self, recipe: Recipe, ship_options: ShipOptions, result: ShipResult, state_file: Path, state: ShipState
    ) -> None:
        self.recipe = recipe
        self.ship_options = ship_options
        self.result = result
        self.state_file = state_file
        self.state = state
        self.for_nodes = site_of(workers_for(ship_options.where)[0]).queues_jobs
        self.built: BuiltImage | None = None

    def _place(self, name: str, profile: str | None) -> int:
        return [(step.name, step.profile) for step in self.result.steps].index((name, profile))

    def do(self, name: str, work: Callable[[], ShipStep], profile: str | None = None) -> ShipStep:
        place = self._place(name, profile)
        progress = self.recipe.context.progress
        started = time.monotonic()
        if (step := self.result.steps[place]).status == "skipped":
            return step
        progress.say(f"step {place + 1} of {len(self.result.steps)}: {step.title}")
        try:
            step = work()
        except DayzeroError as error:
            details = [*error.details, *([f"try: {error.hint}"] if error.hint else [])]
            step = ShipStep(
                name, "not-run" if isinstance(error, Unavailable) else "fail", error.message, details, profile
            )
            if isinstance(error, BadInput):
                self.result.steps[place] = step
                self.result.verdict = "fail"
                raise
        step = replace(step, summary=redact(step.summary), details=list(map(redact, step.details)))
        self.result.steps[place] = step if step.resumed else replace(step, seconds=round(time.monotonic() - started, 1))
        if step.status == "fail" or (step.status == "not-run" and name != plan.DRY_RUN):
            self.result.verdict = "fail" if step.status == "fail" else "not-run"
            raise _Stopped
        return step

    def _key(self, name: str, image: BuiltImage, profile: str | None, settings: object) -> str:
        return content_key(name, image.digest, profile, self.ship_options.model_path, settings)

    def on_gpu(
        self,
        name: str,
        image: BuiltImage,
        work: Callable[[Path], ShipStep],
        profile: str | None = None,
        settings: object = None,
    ) -> ShipStep:
        """Unless an earlier run finished it, on this image and with these settings."""
        key = self._key(name, image, profile, settings)

        def once() -> ShipStep:
            if step := self.state.done.get(key):
                if step.report and not Path(step.report).is_file():
                    write_atomic(Path(step.report), readable_json(step.data))
                return replace(step, resumed=True)
            started = time.monotonic()
            words = re.sub(r"\W+", "-", f"{name} {profile or ''} {key[:8]}")
            step = work(Path(str(self.state.out)) / words)
            if step.status in ("ok", "warning"):
                self.state.done[key] = replace(step, seconds=round(time.monotonic() - started, 1))
                self.state.save(self.state_file)
            return step

        return self.do(name, once, profile)

    def build(self, name: str) -> BuiltImage:
        def work() -> ShipStep:
            recipe = self.recipe  # opened again, since its manifest may have gained tables
            self.recipe = open_recipe(recipe.manifest.path, workspace=recipe.workspace.root, context=recipe.context)
            step, self.built = steps.build(self.recipe, self.ship_options, name, for_nodes=self.for_nodes)
            return step

        self.do(name, work)
        assert self.built
        self.result.digest = self.built.digest
        return self.built

    def _untuned(self, built: BuiltImage) -> BuiltImage:
        """The image that this run began with, if only tables have changed since."""
        first = self.state.untuned
        is_same = first and first.apart_from_tables == built.apart_from_tables
        if first and is_same and self._key(plan.QUICK_GATE, first, None, None) in self.state.done:
            return first
        self.state.untuned = built
        self.state.save(self.state_file)
        return built

    def all_steps(self) -> None:
        ship_options = self.ship_options
        manifest = self.recipe.manifest
        self.do(plan.DRY_RUN, lambda: steps.dry_run(self.recipe, ship_options))
        current = self.build(plan.BUILD)
        first = self._untuned(current)
        self.on_gpu(
            plan.QUICK_GATE, first, lambda out: steps.gate(self.recipe, ship_options, first.reference, out, None)
        )
        settings = [ship_options.budget, manifest.accept.to_json()]
        tuning = self.on_gpu(
            plan.TUNE, first, lambda _: steps.tune(self.recipe, ship_options, current.reference), None, settings
        )
        self.do(plan.ADD, lambda: steps.add_tables(self.recipe, tuning.data))
        final = self.build(plan.REBUILD)
        names = [profile.name for profile in gpu_profiles(manifest)]
        final = self._gated(final, names)
        tuned = {name: self._bench(plan.BENCH, final, name) for name in names}
        for name in names:
            self._compare(name, first, final, tuned[name])
        if asked := manifest.evaluation:
            questions = [repr(asked), asked.data and asked.data.is_file() and sha256_file(asked.data)]
            self.on_gpu(
                plan.EVAL,
                final,
                lambda out: steps.evaluate(self.recipe, ship_options, final.reference, out),
                None,
                questions,
            )
        reports = [s.report for s in self.result.steps if s.report and s.data.get("image_digest") == final.digest]
        self.result.ref = self.do(
            plan.PUBLISH, lambda: steps.publish(self.recipe, ship_options, final.reference, reports)
        ).summary

    def _gated(self, image: BuiltImage, profiles: Sequence[str]) -> BuiltImage:
        """The image that passes. Shapes that only a real server shows are tuned too, once."""
        ship_options = self.ship_options
        logs: list[Path] = []
        for profile in profiles:
            try:
                self._gate(image, profile)
            except _Stopped:
                shown = steps.logs_to_tune_from(self.result.steps[self._place(plan.FULL_GATE, profile)])
                if not shown or ship_options.skips(plan.TUNE):
                    raise
                logs += shown
        if not logs:
            return image
        self.result.verdict = "pass"
        self.result.steps[:] = plan.with_a_second_round(self.result.steps)
        tuning = self.on_gpu(
            plan.TUNE_AGAIN, image, lambda out: steps.tune_from(self.recipe, ship_options, image.reference, logs, out)
        )
        self.do(plan.ADD_AGAIN, lambda: steps.add_tables(self.recipe, tuning.data, plan.ADD_AGAIN))
        tuned = self.build(plan.REBUILD_AGAIN)
        for profile in profiles:
            self._gate(tuned, profile)
        return tuned

    def _gate(self, image: BuiltImage, profile: str) -> None:
        def work(out: Path) -> ShipStep:
            return steps.gate(self.recipe, self.ship_options, image.reference, out, profile)

        self.on_gpu(plan.FULL_GATE, image, work, profile)

    def _bench(self, name: str, image: BuiltImage, profile: str) -> ShipStep:
        measure: Callable[..., ShipStep] = steps.bench if name == plan.BENCH else steps.baseline
        # A measurement is of one node.
        ship_options = replace(
            self.ship_options,
            where=self.ship_options.where._replace(runners=self.ship_options.where.runners[:1], workers=None),
        )

        def work(out: Path) -> ShipStep:
            return measure(self.recipe, ship_options, image.reference, out, profile)

        return self.on_gpu(name, image, work, profile, dict(self.ship_options.bench))

    def _compare(self, profile: str, first: BuiltImage, final: BuiltImage, tuned: ShipStep) -> None:
        if first.digest == final.digest:
            self.do(
                plan.BASELINE, lambda: ShipStep(plan.BASELINE, "skipped", "no row was added", profile=profile), profile
            )
        elif (untuned := self._bench(plan.BASELINE, first, profile)).report and tuned.report:
            try:
                folder = Path(tuned.report).parent
                self.result.comparisons[profile] = compare_reports(untuned.report, tuned.report, out=folder)
            except BadInput as error:  # the untuned server may have stopped before any measure
                not_compared = replace(untuned, status="warning", summary=f"not compared: {error.message}")
                self.result.steps[self._place(plan.BASELINE, profile)] = not_compared


def _check(recipe: Recipe, ship_options: ShipOptions) -> None:
    if parse_registry_reference(ship_options.target).digest:
        raise BadInput(f"{ship_options.target} names a digest", hint="name a repository, with or without a tag")
    if unknown := [word for word in ship_options.skip if word not in SKIPPABLE]:
        raise BadInput(f"there is no step {unknown[0]!r} to skip", hint=did_you_mean(unknown[0], SKIPPABLE))
    if not gpu_profiles(recipe.manifest):
        raise BadInput(f"{recipe.manifest.path} has no profile for a GPU", hint="add one under [profiles]")
    if not workers_for(ship_options.where)[0].uses_image:
        raise BadInput(
            "this runner uses what the machine has installed, so its gate would say nothing about the image",
            hint="use --runner engine, ssh://HOST, or slurm with a container",
        )
    if not ship_options.skips(plan.TUNE):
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
    target: str,
    *,
    dry_run: bool = False,
    restart: bool = False,
    skip: Sequence[str] = (),
    budget: float | None = None,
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
    """
    release = {
        "tag_template": tag_template,
        "force": force,
        "sign": sign,
        "key": key,
        "transparency_log": transparency_log,
    }
    workload = {"prompts": "text", **(bench or {})}  # spelled out, since it is in the keys of saved steps
    ship_options = ShipOptions(
        target, skip, budget, model_path, python, timeout, request_timeout, where, workload, release
    )
    _check(recipe, ship_options)
    manifest = recipe.manifest
    state_file = recipe.work_folder / "ship.json"
    result = ShipResult(manifest.name, plan_of(manifest, ship_options))
    if dry_run:
        return result
    busy = Unavailable(f"{manifest.name} is being shipped already", hint="wait for that run, or stop it")
    with recipe.context.cache.lock(f"ship-{recipe.work_folder.name}", busy):
        state = ShipState() if restart else ShipState.read(state_file)
        folder = report_folder(Path(given) if (given := out or state.out) else None, "ship")
        state.out = str(folder)
        state.save(state_file)
        recipe.context.progress.say(f"plan: {', '.join(s.title for s in result.steps if s.status == 'planned')}")
        try:
            with suppress(_Stopped):
                _Run(recipe, ship_options, result, state_file, state).all_steps()
        finally:
            result.page = folder / "ship.html"
            write_atomic(result.page, ship_page(manifest, result.steps, result.comparisons).encode())
            write_atomic(folder / "ship.json", readable_json(result.to_json()))
    return result
