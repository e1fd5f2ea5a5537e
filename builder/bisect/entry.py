"""`dayzero bisect`."""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Literal

from builder.bisect.bisection import DEFAULT_MOST_TRIALS, BisectRequest, run_bisect
from builder.bisect.candidates.good_and_bad import End
from builder.bisect.report import Bisection, in_words, save_report
from builder.bisect.trials.choice import Test, TrialTest, check_test, test_between
from builder.oci.reference import parse_registry_reference
from builder.recipe.sources.opened_recipe import open_recipe
from builder.recipe.workspace import find_workspace
from builder.runners.targets import site_of, workers_for
from builder.runners.workers import HERE, Where, Worker
from builder.support.context import Context
from builder.support.errors import BadInput
from builder.support.secrets import redact_userinfo
from builder.support.verdicts import Verdict


@dataclass(frozen=True)
class BisectResult:
    report: dict[str, Any]  # as in bisect.json
    lines: list[str]  # the same in words

    @property
    def verdict(self) -> Verdict:
        return "pass" if self.report["verdict"] in ("found", "confirmed") else "fail"

    def to_json(self) -> dict[str, Any]:
        return self.report


def bisect(
    good: str,
    bad: str,
    test: TrialTest,
    *,
    stock: bool = False,
    commits: bool | None = None,
    confirm_only: bool = False,
    max_trials: int = DEFAULT_MOST_TRIALS,
    restart: bool = False,
    images: bool = True,
    method: Literal["auto", "source"] = "auto",
    proofs: bool = True,
    push: str | None = None,
    confidence: float = 0.95,
    where: Where = HERE,
    out: str | Path | None = None,
    manifest: str | None = None,
    workspace: str | Path | None = None,
    context: Context | None = None,
) -> BisectResult:
    """Find the change between two manifests, locks, images or refs that broke or fixed the test."""
    check_test(test, images)
    workers = _workers(test, where)
    context = context or Context.from_environment()
    has_images = images and not test.proof
    if not has_images and (push or method == "source"):
        raise BadInput("--push and --method need images, and none is built", hint="leave them out")
    if not 0.5 <= confidence <= 0.9999:
        raise BadInput(f"--confidence is {confidence:g}", hint="give one from 0.5 to 0.9999")
    chosen = test

    def test_for(first: End, second: End) -> Test:
        nonlocal chosen
        found = test_between(test, first, second)
        if test.proof:  # the command that reproduces the finding names its file
            chosen = test._replace(proof=str(found.scripts[0]))
        return found

    request = BisectRequest(
        good,
        bad,
        test_for,
        [manifest, *test],
        workers,
        images=has_images,
        stock=stock,
        stock_for_refs=bool(test.proof),
        from_source=method == "source",
        proofs=proofs and not test.proof,  # a rebase refuses a candidate whose proof fails
        into_commits=commits,
        confirm_only=confirm_only,
        confidence=confidence,
        most_trials=max_trials,
        push=parse_registry_reference(push) if push else None,
        out=Path(out) if out else None,
        restart=restart,
    )
    recipe = cache(lambda: open_recipe(manifest, workspace=workspace, context=context).inputs)
    finding = run_bisect(request, recipe, find_workspace(workspace, manifest), context)
    flags = {
        "no-image": not images,
        "no-proofs": not proofs,
        "push": push,
        "confidence": None if confidence == 0.95 else confidence,
        **{name.replace("command", "run"): value for name, value in _changed(chosen).items()},
        **{_flag_of(name): value for name, value in _changed(where).items()},
        "offline": context.offline,
    }
    return BisectResult(save_report(finding, test.metric, _reproduce(finding, flags)), in_words(finding))


def _workers(test: TrialTest, where: Where) -> list[Worker]:
    is_on_gpus = not (test.command or test.proof)
    workers = workers_for(where, "engine" if is_on_gpus else "local", may_share_machine=not is_on_gpus)
    if test.proof and not site_of(workers[0]).runs_processes_here:
        raise BadInput("proofs run on this machine", hint="leave out --runner")
    if is_on_gpus and not workers[0].uses_image:
        raise BadInput(
            "this runner would test what the machine has installed",
            hint="use an engine, Kubernetes or a Slurm container",
        )
    return workers


def _flag_of(field: str) -> str:
    """An option that may be repeated has a field in the plural."""
    return field.removesuffix("s") if Where._field_defaults[field] == () else field


def _changed(values: TrialTest | Where) -> dict[str, Any]:
    return {name: value for name, value in values._asdict().items() if value != values._field_defaults[name]}


def _reproduce(finding: Bisection, flags: Mapping[str, Any]) -> str | None:
    """The command that compares the nearest candidates on either side of the culprit."""
    if not finding.recipes:
        return None
    words = ["dayzero", "bisect", "--confirm-only", "--good", str(finding.recipes[0]), "--bad", str(finding.recipes[1])]
    culprit = finding.culprits[-1]
    if {finding.trials.method_of(each) for each in (culprit.good, culprit.bad)} == {"source"}:
        words.append("--method=source")
    for name, value in flags.items():
        flag = f"--{name.replace('_', '-')}"
        if value is True:
            words.append(flag)
        elif value is not None and value is not False:
            words += [f"{flag}={each}" for each in (value if isinstance(value, list | tuple) else [value])]
    return redact_userinfo(shlex.join(words))
