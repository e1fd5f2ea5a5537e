"""Running proofs in subprocesses, with verdicts cached by content."""

import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from builder.patches.model import Patch
from builder.patches.patched_tree import PatchedTree
from builder.patches.proof_files import Proof, ProofOutcome, ProofResult, find_proof
from builder.proofs.kit import FAULT_PRESENT
from builder.proofs.launcher import STARTED_VARIABLE
from builder.proofs.toolchain import Toolchain, find_toolchain, set_up_toolchain
from builder.support import process
from builder.support.context import Context
from builder.support.errors import Unavailable
from builder.support.files import code_hash, content_key, sha256

_PARALLEL_PROOFS = 4
_TRACEBACK_LINES = 40
# Runs a proof where sglang's own requirements are installed. Raises Unavailable if there is no such place.
WithLibraries = Callable[[Proof, PatchedTree], process.Finished]


def _result_of(finished: process.Finished, proof: Proof) -> ProofResult:
    said = (finished.stdout.strip() or finished.stderr.strip()).rpartition("\n")[2][:500]
    _, heading, frames = finished.stderr.rpartition("Traceback (most recent call last):")
    traceback = "\n".join([heading, *frames.strip("\n").splitlines()[-_TRACEBACK_LINES:]]) if heading else ""
    if finished.timed_out:
        return ProofResult("not-run", f"it did not end within {proof.time_limit:g} s")
    if finished.returncode == 0:
        return ProofResult("pass", said)
    if finished.returncode == FAULT_PRESENT:
        return ProofResult("fail", said, traceback)
    return ProofResult("not-run", said or f"it ended with status {finished.returncode}", traceback)


class Prover:
    """With `set_up`, a missing compiler is downloaded; without, proofs that need one are not run."""

    def __init__(
        self, folder: Path, gpu: str, context: Context, *, set_up: bool, with_libraries: WithLibraries | None = None
    ) -> None:
        self._with_libraries = with_libraries
        self._folder = folder
        self._gpu = gpu
        self._context = context
        self._set_up = set_up
        self._toolchain: Toolchain | str | None = None
        self._lock = threading.Lock()

    def proof_of(self, patch: Patch, upstream: str) -> Proof | None:
        return find_proof(patch, upstream, self._folder)

    def toolchain(self) -> Toolchain | str:
        """The compiler, or why there is none."""
        with self._lock:
            if self._toolchain is None:
                self._toolchain = find_toolchain(self._context.cache)
            if self._toolchain is None:
                try:
                    if self._set_up:
                        self._toolchain = set_up_toolchain(self._context)
                    else:
                        self._toolchain = "no HIP compiler is set up; `dayzero prove` sets one up"
                except Unavailable as error:
                    self._toolchain = "; ".join(filter(None, [error.message, error.hint]))
            return self._toolchain

    def fingerprint(self, proof: Proof) -> str:
        """All that a verdict depends on, but for the source under test."""
        helpers = {file.name: sha256(file.read_bytes()) for file in proof.path.parent.glob("_*") if file.is_file()}
        toolchain = self.toolchain() if proof.needs_hip else ""
        tools = toolchain if isinstance(toolchain, str) else toolchain.description
        return content_key(
            proof.text, proof.path.suffix, helpers, self._gpu, tools, code_hash("proofs"), sys.version_info[:2]
        )

    def run(self, proof: Proof, source: PatchedTree, *, afresh: bool = False) -> ProofResult:
        if proof.needs_hip and isinstance(reason := self.toolchain(), str):
            return ProofResult("not-run", reason)
        if proof.reads:
            read = tuple(f"{source.tree.upstream.package}/{folder}" for folder in proof.reads)
            source = replace(
                source, changes={path: state for path, state in source.changes.items() if path.startswith(read)}
            )
        key = content_key(self.fingerprint(proof), source.identity) if source.identity and not afresh else None
        if key and (known := self._context.cache.recall("proof", key)):
            return ProofResult(**known)
        result = self._execute(proof, source)
        if key and result.verdict != "not-run":
            self._context.cache.remember("proof", key, vars(result))
        return result

    def _execute(self, proof: Proof, source: PatchedTree) -> ProofResult:
        upstream = source.tree.upstream
        with self._context.cache.scratch() as folder:
            root = folder / "source"
            source.tree.copy_to(root, source.changes)
            env = {
                "DAYZERO_CACHE": str(self._context.cache.root),
                "DAYZERO_GPU": self._gpu,
                STARTED_VARIABLE: str(folder / "started"),
                "DAYZERO_PACKAGE_DIR": str(root / upstream.package),
                f"DAYZERO_{upstream.name.upper()}_DIR": str(root),
                "PYTHONDONTWRITEBYTECODE": "1",
                "PYTHONOPTIMIZE": "",  # or a proof's assertions would vanish
            }
            command: process.Command = [sys.executable, "-m", "builder.proofs.launcher", proof.path]
            if proof.path.suffix == ".sh":
                command = ["bash", "-c", proof.text, proof.path]
            finished = process.run(command, cwd=root, env=env, timeout=proof.time_limit)
            marker = folder / "started"
            has_started = proof.path.suffix == ".sh" or marker.exists()
            lacking = marker.read_text().partition(".")[0] if marker.exists() else ""
        stdout, stderr = (text.replace(f"{root}/", "") for text in (finished.stdout, finished.stderr))
        result = _result_of(finished._replace(stdout=stdout, stderr=stderr), proof)
        if not (has_started or finished.timed_out):
            return ProofResult("not-run", f"Python could not start the proof: {result.evidence}", result.traceback)
        if lacking in ("", upstream.name) or self._with_libraries is None:
            return result
        try:
            return _result_of(self._with_libraries(proof, source), proof)
        except Unavailable as error:
            return replace(result, evidence=f"{result.evidence}; {error.message}")

    def run_all(self, jobs: Sequence[tuple[Proof, PatchedTree]]) -> list[ProofResult]:
        with self._context.progress.task("running proofs"), ThreadPoolExecutor(_PARALLEL_PROOFS) as pool:
            return list(pool.map(lambda job: self.run(*job), jobs))

    def prove(self, patched: PatchedTree) -> list[ProofOutcome]:
        """Each proof before its patch, and after the whole series: a later patch may bring a fault back."""
        name = patched.tree.upstream.name
        before = PatchedTree(patched.tree)
        names: list[str] = []
        jobs: list[tuple[Proof, PatchedTree]] = []
        for applied in patched.applied:
            if proof := self.proof_of(applied.patch, name):
                names.append(applied.patch.name)
                jobs += [(proof, before), (proof, patched)]
            for commit in applied.commits:
                before = before.changed(commit.changes)
        results = self.run_all(jobs) if jobs else []
        return [ProofOutcome(patch, name, *results[2 * index : 2 * index + 2]) for index, patch in enumerate(names)]
