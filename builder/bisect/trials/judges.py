"""The tests that judge a candidate without our GPU checks: the user's command, and a proof."""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from builder.bisect.candidates.workspaces import PreparedCandidate
from builder.bisect.search.noise import Metric, Noise
from builder.image.on_workers import image_to_run
from builder.patches.proof_files import Proof
from builder.proofs.runner import Prover
from builder.recipe.upstreams import UPSTREAMS
from builder.runners.interface import OWN_LINE, Job
from builder.runners.redacted_log import WithRedactedLog
from builder.runners.targets import site_of
from builder.runners.workers import Worker
from builder.support.errors import CheckFailed
from builder.support.files import text_lines, write_atomic

Reading = tuple[float | None, str]  # a value, or None for a skip; and the evidence
PASS = 0.0
FAIL = 1.0
SKIP_STATUS = 125
LAST_BAD_STATUS = 127
_NUMBER = r"([-+]?(?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d*)?(?:[eE][-+]?\d+)?|[-+]?\.\d+)(?!,?\d)"


class Judge(Protocol):
    @property
    def noise(self) -> Noise: ...

    def judge(self, prepared: PreparedCandidate, worker: Worker, folder: Path) -> Reading:
        """It keeps its logs in the folder."""


def measured(value: float, what: str) -> Reading:
    return (value, what) if 0 < value < math.inf else (None, f"{what} is {value:g}, and a metric must be above 0")


def metric_in(log: Path, name: str) -> float | None:
    """The last `NAME=N`, `NAME: N` or `"NAME": N`; failing that, a last line that is only a number."""
    named = re.compile(rf"(?<![\w-]){re.escape(name)}[\"']?\s*[:=]\s*[\"']?{_NUMBER}", re.IGNORECASE)
    found = None
    last = ""
    for line in text_lines(log):
        if (plain := re.sub(r"\x1b\[[0-9;]*m", "", line).strip()) and not plain.startswith(OWN_LINE):
            found = [found, *named.findall(plain)][-1]
            last = plain
    if found is None and re.fullmatch(_NUMBER, last):
        found = last
    return None if found is None else float(found.replace(",", ""))


@dataclass(frozen=True)
class CommandJudge:
    command: str
    noise: Noise
    metric: str | None
    folder: Path
    seconds: float | None

    def judge(self, prepared: PreparedCandidate, worker: Worker, folder: Path) -> Reading:
        context = prepared.inputs.context
        log = folder / "output.log"
        env = {"DAYZERO_IMAGE": prepared.image or "", **{f"DAYZERO_{name.upper()}_DIR": "" for name in UPSTREAMS}}
        place = site_of(worker).for_command(image_to_run(prepared.inputs.manifest, prepared.image, context), context)
        env |= place.env
        with context.cache.scratch() as scratch:
            for name, source in prepared.trees.items():
                source.tree.copy_to(scratch / name, source.changes)
                env[f"DAYZERO_{name.upper()}_DIR"] = str(scratch / name)
            job = Job(["sh", "-c", self.command], self.folder, log, env)
            with WithRedactedLog(place.runner, context.cache).start(job) as running:
                if (status := running.wait(self.seconds)) is None:
                    running.settle()
        place.confirm()
        return self._read(status, log)

    def _read(self, status: int | None, log: Path) -> Reading:
        if status is not None and not 0 <= status <= LAST_BAD_STATUS:
            cause = f"was killed by signal {-status}" if status < 0 else f"ended with status {status}"
            raise CheckFailed(
                f"the test {cause}, which stops a bisection",
                details=[f"see {log}"],
                hint="exit 1 for a fault and 125 to skip; the same dayzero command goes on from here",
            )
        said = f"no end within {self.seconds:g} s" if status is None else f"exit {status}"
        if status in (126, 127):
            said += ", as for a command that cannot be found or run"
        if status == SKIP_STATUS or (isinstance(self.noise, Metric) and status != 0):
            return None, said
        if self.metric is None:
            return PASS if status == 0 else FAIL, said
        value = metric_in(log, self.metric)
        return (None, f"it printed no {self.metric}=NUMBER") if value is None else measured(value, self.metric)


@dataclass(frozen=True)
class ProofJudge:
    proof: Proof
    upstream: str
    prover: Prover
    noise: Noise

    def judge(self, prepared: PreparedCandidate, worker: Worker, folder: Path) -> Reading:
        result = self.prover.run(self.proof, prepared.trees[self.upstream], afresh=not self.noise.is_exact)
        write_atomic(folder / "output.log", f"{result.verdict}: {result.evidence}\n".encode())
        return {"pass": PASS, "fail": FAIL, "not-run": None}[result.verdict], result.evidence
