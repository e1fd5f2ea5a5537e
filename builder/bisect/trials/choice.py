"""The test of a bisection, from plain values to a judge."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from builder.bisect.candidates.good_and_bad import End
from builder.bisect.search.noise import Exact, Flaky, Metric, Noise
from builder.bisect.trials.gpu_judges import BENCH_METRICS, BenchJudge, SmokeJudge
from builder.bisect.trials.judges import CommandJudge, Judge, ProofJudge
from builder.dryrun.proving import prover_for
from builder.gate.smoke import SmokeOptions
from builder.measure.load import SWEEP_RATES
from builder.patches.proof_files import Proof, find_proof, read_proof
from builder.patches.series import load_series, number_of
from builder.recipe.manifest import profiles_named
from builder.recipe.upstreams import UPSTREAMS
from builder.runners.server.timeouts import READY_SECONDS, REQUEST_SECONDS
from builder.support.errors import BadInput, Unavailable
from builder.support.suggest import did_you_mean


class TrialTest(NamedTuple):
    """One of `command`, `proof`, `smoke` and `metric`, or a command with a metric; and the settings of that test.

    An interrupted bisection is found again by these values, in this order.
    """

    command: str | None = None
    proof: str | None = None
    smoke: Literal["quick", "full"] | None = None
    metric: str | None = None
    lower_is_better: bool = False
    flaky: bool = False
    min_change: float | None = None
    trial_timeout: float | None = None
    profile: str | None = None
    model_path: str | None = None
    allow_untuned: bool = False
    timeout: float = READY_SECONDS
    request_timeout: float = REQUEST_SECONDS
    rate: float = SWEEP_RATES[-1]
    seconds: float = 180
    input_tokens: int | None = None
    output_tokens: int | None = None


@dataclass(frozen=True)
class Test:
    judge: Judge
    sources: frozenset[str] = frozenset()  # upstreams whose trees it cannot do without
    wants_all_sources: bool = False
    scripts: Sequence[Path] = ()


def check_test(test: TrialTest, has_images: bool) -> None:
    if sum(map(bool, (test.command or test.metric, test.proof, test.smoke))) != 1:
        raise BadInput(
            "a bisection needs exactly one test", hint="give --run CMD, --proof NAME, --smoke or --metric NAME"
        )
    if test.metric and not test.command and test.metric not in BENCH_METRICS:
        raise BadInput(f"bench has no metric {test.metric!r}", hint=f"use {', '.join(BENCH_METRICS)}, or add --run CMD")
    misfits = {
        "--flaky is for a test that passes or fails, not for a metric": test.flaky and test.metric,
        "--lower-is-better goes with --run and --metric": test.lower_is_better and not (test.command and test.metric),
        "--min-change goes with --metric or --flaky": test.min_change and not (test.metric or test.flaky),
        "--trial-timeout goes with --run": test.trial_timeout and not test.command,
        "this test serves an image, so it cannot go with --no-image": not has_images
        and not (test.command or test.proof),
    }
    for message in (message for message, is_so in misfits.items() if is_so):
        raise BadInput(message, hint="leave that option out")


def _noise(test: TrialTest) -> Noise:
    if test.metric:
        lower = test.lower_is_better if test.command else BENCH_METRICS[test.metric].lower_is_better
        return Metric(lower, test.min_change or Metric.least_change)
    return Flaky(test.min_change or Flaky.least_change) if test.flaky else Exact()


class _KnownProof(NamedTuple):
    proof: Proof
    upstream: str
    patch: str  # its name, or else the proof's own


def _proofs_of(ends: Sequence[End]) -> dict[Path, _KnownProof]:
    known = {}
    for manifest in (end.inputs.manifest for end in ends):
        for file in sorted(manifest.proofs.rglob("[!_]*")):
            if file.suffix in (".py", ".sh"):
                upstream = "aiter" if file.parent.name == "aiter" else "sglang"
                known[file] = _KnownProof(read_proof(file), upstream, file.name)
        for upstream, choice in manifest.series.items():
            for patch in load_series(choice).patches:
                if proof := find_proof(patch, upstream, manifest.proofs):
                    known[proof.path] = _KnownProof(proof, upstream, patch.name)
    return known


def _upstream_for(file: Path, ends: Sequence[End]) -> str:
    """For a proof from outside the workspaces."""
    differing = [name for name in UPSTREAMS if len({end.inputs.manifest.pins[name].label for end in ends}) > 1]
    return "aiter" if file.parent.name == "aiter" or differing == ["aiter"] else "sglang"


def proof_named(name: str, *ends: End) -> tuple[Proof, str]:
    """The proof, and the upstream that it is run on."""
    known = _proofs_of(ends)
    if os.path.isfile(name) and Path(name).suffix in (".py", ".sh"):
        path = Path(os.path.abspath(name))
        if path in known:
            return known[path].proof, known[path].upstream
        return read_proof(path), _upstream_for(path, ends)
    wanted = Path(name).stem if Path(name).suffix in (".patch", ".diff", ".py", ".sh") else name
    matches = {
        proof.path.name: (proof, upstream)
        for proof, upstream, patch in known.values()
        if wanted in (proof.path.stem, Path(patch).stem) or (name.isdigit() and int(name) == number_of(patch))
    }
    if not matches:
        raise BadInput(f"--proof {name} fits no proof", hint=did_you_mean(wanted, [path.stem for path in known]))
    if len(matches) > 1:
        raise BadInput(f"--proof {name} fits {len(matches)} proofs", details=matches, hint="name its file")
    return next(iter(matches.values()))


def test_between(test: TrialTest, good: End, bad: End) -> Test:
    manifest = good.inputs.manifest
    noise = _noise(test)
    if test.command:
        words = re.findall(r"[^\s'\";|&<>]+", test.command)
        scripts = [
            Path(w) for w in words if os.path.isfile(w) and (w.endswith((".sh", ".py")) or os.access(w, os.X_OK))
        ]
        named = frozenset(name for name in UPSTREAMS if f"DAYZERO_{name.upper()}_DIR" in test.command)
        return Test(
            CommandJudge(test.command, noise, test.metric, Path.cwd(), test.trial_timeout), named, True, scripts
        )
    if test.proof:
        proof, upstream = proof_named(test.proof, good, bad)
        prover = prover_for(good.inputs)
        if proof.needs_hip and isinstance(reason := prover.toolchain(), str):
            raise Unavailable(f"{proof.path.name} cannot run here", details=[reason], hint="install hipcc")
        return Test(ProofJudge(proof, upstream, prover, noise), frozenset({upstream}), scripts=[proof.path])
    for end in (good, bad):
        profiles_named(end.inputs.manifest, [test.profile] if test.profile else [])
    serving = SmokeOptions(
        quick=test.smoke == "quick",
        model=test.model_path,
        allow_untuned=test.allow_untuned,
        ready_seconds=test.timeout,
        request_timeout=test.request_timeout,
    )
    if test.smoke:
        return Test(SmokeJudge(serving, test.profile, manifest.required_tokens, noise))
    load = (test.rate, test.seconds, test.input_tokens, test.output_tokens)
    return Test(BenchJudge(BENCH_METRICS[str(test.metric)], noise, serving, test.profile, *load))
