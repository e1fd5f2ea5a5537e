"""Proofs that import sglang as it is: they run in the dry run's environment, on the simulated GPU."""

import re
from functools import partial
from pathlib import Path

from builder.dryrun.gpu_libraries import GpuLibraries
from builder.dryrun.runner import DryRunner, choose_interpreter, ready_place
from builder.dryrun.simulator.events import CommandEnded, LimitReached, LogKept
from builder.patches.patched_tree import PatchedTree
from builder.patches.proof_files import Proof
from builder.patches.series_inputs import patched_source
from builder.proofs import kit
from builder.proofs.runner import Prover
from builder.recipe.sources.inputs import Inputs
from builder.recipe.upstreams import AITER, UPSTREAMS
from builder.support.errors import Unavailable
from builder.support.files import decode_verbatim
from builder.support.process import Finished


def _files_for(proof: Proof) -> dict[str, str]:
    helpers = {file.name: decode_verbatim(file.read_bytes(), file) for file in sorted(proof.path.parent.glob("_*.py"))}
    own = {f"builder/proofs/{file.name}": file.read_text() for file in sorted(Path(kit.__file__).parent.glob("*.py"))}
    return {**own, "builder/__init__.py": "", **helpers, proof.path.name: proof.text}


def _in_a_dry_run(inputs: Inputs, set_up: bool, proof: Proof, source: PatchedTree) -> Finished:
    context = inputs.context
    name = source.tree.upstream.name
    if name not in UPSTREAMS:
        raise Unavailable("only a proof for sglang or aiter has the dry run's environment")
    sglang = patched_source(inputs, "sglang") if name == AITER.name else source
    place = choose_interpreter(sglang, context) if set_up else ready_place(sglang, context)
    if place is None:
        raise Unavailable("it needs the dry run's environment, which `dayzero prove` makes")
    libraries = GpuLibraries(source if name == AITER.name else None)
    job = {
        "proof": proof.path.name,
        "package": name,
        "files": _files_for(proof),
        "env": {**inputs.manifest.env, "DAYZERO_GPU": inputs.manifest.gpu},
        "imports": [],
        "keeps_log": True,
        "seconds": proof.time_limit,
    }
    events = DryRunner(inputs.manifest, sglang, place, context, libraries=libraries).events_of(job, sglang, None)
    if limit := next((event for event in events if isinstance(event, LimitReached)), None):
        raise Unavailable(f"in the dry run's environment, {limit.message}")
    status = next((event.status for event in events if isinstance(event, CommandEnded)), kit.COULD_NOT_RUN)
    log = next(event for event in events if isinstance(event, LogKept))
    return Finished(status, log.stdout, re.sub(r'File "[^"]*/(?=(sglang|aiter)/)', 'File "', log.stderr))


def prover_for(inputs: Inputs, *, set_up: bool = True) -> Prover:
    manifest = inputs.manifest
    with_libraries = partial(_in_a_dry_run, inputs, set_up)
    return Prover(manifest.proofs, manifest.gpu, inputs.context, set_up=set_up, with_libraries=with_libraries)
