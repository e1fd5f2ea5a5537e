"""`dayzero bisect`, from the two ends to a saved report."""

import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path

from builder.bisect.blame import CulpritSearch
from builder.bisect.candidates.base_images import BaseContents
from builder.bisect.candidates.candidate import FROM_SOURCE, METHOD, Candidate
from builder.bisect.candidates.good_and_bad import End, EndReader
from builder.bisect.candidates.patch_series import SeriesCarrier
from builder.bisect.candidates.recipe_slots import take_apart
from builder.bisect.candidates.workspaces import CandidateBuilder, CandidateOptions
from builder.bisect.line_search import LineSearch
from builder.bisect.report import Bisection
from builder.bisect.search.rounds import EndSkipped, compare_ends
from builder.bisect.trials.choice import Test
from builder.bisect.trials.gpu_judges import BenchJudge
from builder.bisect.trials.scheduler import OutOfTrials, Trials
from builder.bisect.trials.state import BisectState, read_state
from builder.oci.reference import RegistryReference
from builder.proofs.runner import Prover
from builder.recipe.lock import lock_path
from builder.recipe.manifest_writer import manifest_text
from builder.recipe.sources.inputs import Inputs
from builder.recipe.upstreams import UPSTREAMS
from builder.recipe.workspace import Workspace
from builder.runners.workers import Pool, Worker
from builder.support.context import Context
from builder.support.errors import BadInput, CheckFailed
from builder.support.files import content_key, sha256_file, write_atomic
from builder.support.reports import report_folder

DEFAULT_MOST_TRIALS = 300


@dataclass(frozen=True)
class BisectRequest:
    good: str
    bad: str
    test_for: Callable[[End, End], Test]
    identity: object  # all else that makes two runs the same bisection
    workers: Sequence[Worker] = field(default_factory=lambda: [Worker("local")])
    images: bool = True
    stock: bool = False
    stock_for_refs: bool = False  # a proof's own patch would hide the very change that is sought
    from_source: bool = False
    proofs: bool = True
    into_commits: bool | None = None  # by default, unless the ends are bare refs
    confirm_only: bool = False
    confidence: float = 0.95
    most_trials: int = DEFAULT_MOST_TRIALS
    push: RegistryReference | None = None
    out: Path | None = None
    restart: bool = False


def _resumed_or_new(
    state: BisectState | None, path: Path, request: BisectRequest, test: Test, ends: tuple[End, End], context: Context
) -> BisectState:
    scripts = {str(script): sha256_file(script) for script in test.scripts}
    if state:
        _announce_resume(state, scripts, context)
        return state
    good, bad = ends
    fixed = [good.fixed_as or request.good, bad.fixed_as or request.bad]
    state = BisectState(path, report_folder(request.out, "bisect"), scripts, fixed)
    state.save()
    return state


def run_bisect(
    request: BisectRequest, recipe: Callable[[], Inputs], workspace: Workspace, context: Context
) -> Bisection:
    """The state stays, for the same request to go on from, until there is an answer."""
    words = (request.good, request.bad, request.images, request.stock, request.from_source, request.proofs)
    name = "bisect-" + content_key(words, request.identity, str(Path.cwd()), str(workspace.root))[:16]
    work = context.cache.root / "work" / name
    with context.cache.lock(name, BadInput("this bisection is already running", hint="wait for it, or stop it")):
        path = work / "state.json"
        state = read_state(path) if path.is_file() and not request.restart else None
        good, bad = EndReader(recipe, workspace, context).read(*(state.ends if state else (request.good, request.bad)))
        test = request.test_for(good, bad)
        base_contents = BaseContents(context)
        stock = request.stock or (request.stock_for_refs and good.is_ref and bad.is_ref)
        ends = take_apart(good, bad, base_contents, images=request.images, stock=stock)
        if ends[0].key == ends[1].key:
            raise BadInput(
                f"{request.good} and {request.bad} resolve to the same recipe",
                hint="name two that differ; --stock leaves patches and tables out, and --no-image the base and settings",
            )
        state = _resumed_or_new(state, path, request, test, (good, bad), context)
        method = {METHOD: FROM_SOURCE} if request.from_source else {}
        first, second = (end.swapped(method) for end in ends)
        builder_ = _builder(request, test, (good, bad), (first, second), base_contents, workspace, work)
        if stock and not request.stock:
            builder_.notes.append("our patches are left out, since they would hide the change")
        judge = test.judge
        if isinstance(judge, BenchJudge):
            judge = replace(judge, random_prompts=state.random_prompts)
        trials = Trials(
            state, builder_, judge, Pool(request.workers, context.progress), request.most_trials, context.progress
        )
        folder = report_folder(request.out or state.report_folder, "bisect")
        finding = Bisection(
            request.good,
            request.bad,
            first,
            second,
            trials,
            test.judge.noise,
            request.confidence,
            folder,
            builder_.notes,
        )
        into_commits = not (good.is_ref and bad.is_ref) if request.into_commits is None else request.into_commits
        _search(request, finding, base_contents, into_commits, context)
        _keep_recipes(finding, builder_)
        if finding.ends and all(culprit.is_settled for culprit in finding.culprits):
            shutil.rmtree(work)
    return finding


def _announce_resume(state: BisectState, scripts: dict[str, str], context: Context) -> None:
    if state.trials:
        context.progress.say(f"going on after {len(state.trials)} trials; --restart would forget them")
    for script in (
        script for script, digest in state.scripts.items() if state.trials and scripts.get(script) != digest
    ):
        context.progress.say(f"warning: {script} has changed since those trials")


def _builder(
    request: BisectRequest,
    test: Test,
    ends: tuple[End, End],
    candidates: tuple[Candidate, Candidate],
    base_contents: BaseContents,
    workspace: Workspace,
    work: Path,
) -> CandidateBuilder:
    template = ends[0].inputs.manifest
    context = ends[0].inputs.context
    other = ends[1].inputs.manifest  # what either end lays over its base, or lets through for that, any candidate may
    allowed = [entry for entry in other.accept.findings if entry.kind in ("compiled-code", "replaces-rocm")]
    accept = replace(template.accept, findings=tuple(dict.fromkeys([*template.accept.findings, *allowed])))
    template = replace(template, overlays=template.overlays | other.overlays, accept=accept)
    prover = Prover(template.proofs, template.gpu, context, set_up=True) if request.proofs else None
    differing = {name for name in UPSTREAMS if candidates[0].swap_to(candidates[1], name)}
    if candidates[0].swap_to(candidates[1], "tables"):
        differing |= {"aiter"}
    sources = frozenset(UPSTREAMS) if test.wants_all_sources else test.sources
    optional = sources - test.sources - differing - {"sglang"}
    wanted = CandidateOptions(request.images, sources, optional, test.wants_all_sources, request.push)
    carrier = SeriesCarrier(*candidates, template.gpu, prover, context)
    return CandidateBuilder(
        template, [end.inputs.lock for end in ends], carrier, base_contents, wanted, workspace, work, context, []
    )


def _search(
    request: BisectRequest, finding: Bisection, base_contents: BaseContents, into_commits: bool, context: Context
) -> None:
    trials = finding.trials
    noise = finding.noise
    error = 1 - request.confidence
    ends = (finding.good, finding.bad)
    labels = (f"the good end, {request.good}", f"the bad end, {request.bad}")

    def measure(sides: Sequence[int]) -> list[float | None]:
        return trials.run([ends[side] for side in sides], [labels[side] for side in sides], "confirming the ends")

    try:
        finding.ends = compare_ends(noise, error, trials.workers, measure)
    except OutOfTrials:
        return
    except EndSkipped as skipped:
        trial = next(trial for trial in trials.of(ends[skipped.end]) if trial.value is None)
        trials.forget(ends[skipped.end])  # or the same command could never get past it
        raise CheckFailed(
            f"{labels[skipped.end]}, cannot be tested",
            details=[trial.detail, *([f"see {trial.log}"] if trial.log else [])],
            hint="choose another end or fix the test; --stock leaves our patches out, and --no-image the build",
        ) from None
    if finding.ends == "differ" and not request.confirm_only:
        line_search = LineSearch(trials, noise, error, context.progress, finding.notes)
        finding.culprits = CulpritSearch(line_search, base_contents, context, into_commits, finding.notes).blame(*ends)


def _keep_recipes(finding: Bisection, builder_: CandidateBuilder) -> None:
    """The nearest candidates on either side of the culprit, as workspaces that build."""
    if not finding.culprits or not (culprit := finding.culprits[-1]).steps:
        return
    for side, candidate in (("good", culprit.good), ("bad", culprit.bad)):
        root = finding.folder / f"nearest-{side}"
        if root.exists():  # from an earlier run into the same folder, and perhaps edited since
            root.rename(next(name for n in count(1) if not (name := root.with_name(f"{root.name}.{n}")).exists()))
        inputs = builder_.lay_out(candidate, root).inputs
        write_atomic(inputs.manifest.path, manifest_text(inputs.manifest, root))
        write_atomic(lock_path(inputs.manifest.path), inputs.lock.to_bytes())
        finding.recipes.append(inputs.manifest.path)
