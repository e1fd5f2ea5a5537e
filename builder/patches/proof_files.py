"""A proof file, and which patch it belongs to."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

from builder.patches.model import Patch
from builder.patches.patched_tree import PatchedTree
from builder.patches.series import without_number
from builder.support.errors import BadInput
from builder.support.files import MB, decode_verbatim, read_limited, stays_inside
from builder.support.verdicts import Verdict

PROOF_FORMAT = 1
DEFAULT_TIME_LIMIT = 120
_SUFFIXES = (".py", ".sh")


class Proof(NamedTuple):
    path: Path
    text: str
    needs_hip: bool = False
    time_limit: float = DEFAULT_TIME_LIMIT
    reads: tuple[str, ...] = ()  # folders of the package; a patch to any other cannot change the result


@dataclass(frozen=True)
class ProofResult:
    verdict: Verdict
    evidence: str = ""
    traceback: str = ""


def read_proof(path: Path) -> Proof:
    text = decode_verbatim(read_limited(path, MB), path).replace("\r\n", "\n")
    found = re.findall(r"^#\s*(format|needs|timeout|reads):[ \t]*(.*?)\s*$", text, re.MULTILINE | re.IGNORECASE)
    settings = {name.lower(): value for name, value in found}
    allowed = {"format": str(PROOF_FORMAT), "needs": "hip", "timeout": r"[1-9]\d{0,4}|\d*\.\d*[1-9]"}
    advice = {"format": "upgrade dayzero", "needs": "only `hip` can be asked for", "timeout": "give it in seconds"}
    for name, pattern in allowed.items():
        if name in settings and not re.fullmatch(pattern, settings[name]):
            raise BadInput(f"{path}: `# {name}: {settings[name]}` is not understood", hint=advice[name])
    reads = tuple(settings.get("reads", "").replace(",", " ").split())
    return Proof(path, text, "needs" in settings, float(settings.get("timeout", DEFAULT_TIME_LIMIT)), reads)


def find_proof(patch: Patch, upstream: str, folder: Path) -> Proof | None:
    """The file that the patch's `Proof:` line names, or one of the same name; the number may differ."""
    if patch.proof_name:
        if not stays_inside(patch.proof_name) or not (folder / patch.proof_name).is_file():
            raise BadInput(
                f"{patch.path} names the proof {patch.proof_name}, which is not in {folder}",
                hint="correct its Proof: line",
            )
        return read_proof(folder / patch.proof_name)
    files = [
        file for place in (folder / upstream, folder) for file in sorted(place.glob("*")) if file.suffix in _SUFFIXES
    ]
    same_name = [file for file in files if file.stem == patch.path.stem]
    same_words = [file for file in files if without_number(file.stem) == without_number(patch.path.stem) != ""]
    return next(map(read_proof, same_name or same_words), None)


class ProofOutcome(NamedTuple):
    patch: str
    upstream: str
    before: ProofResult
    after: ProofResult

    def in_words(self) -> str:
        if unrun := [result for result in (self.after, self.before) if result.verdict == "not-run"]:
            return f"not run: {unrun[0].evidence}"
        return "the fault is not there even without the patch" if self.before.verdict == "pass" else self.after.evidence

    def to_json(self) -> dict[str, str]:
        verdicts = {"before": self.before.verdict, "after": self.after.verdict}
        evidence = {"before_evidence": self.before.evidence, "after_evidence": self.after.evidence}
        return {"patch": self.patch, "upstream": self.upstream, **verdicts, **evidence}


class ProofRunner(Protocol):
    """What a merge needs of `builder.proofs.runner.Prover`."""

    def proof_of(self, patch: Patch, upstream: str) -> Proof | None: ...

    def fingerprint(self, proof: Proof) -> str: ...

    def run(self, proof: Proof, source: PatchedTree) -> ProofResult: ...

    def prove(self, patched: PatchedTree) -> list[ProofOutcome]: ...
