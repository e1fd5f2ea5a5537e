"""Running one profile on the simulated GPU, within limits, and remembering the answer."""

import inspect
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

from builder.dryrun.environment import environment_for, ready_environment
from builder.dryrun.gpus import GIB, GPU_MODELS, GPUS_IN_A_NODE, IMAGE_ENV
from builder.dryrun.hosts import EVENTS, DryRunHost, Interpreter
from builder.dryrun.model_files import ModelFiles
from builder.dryrun.own_contents import OwnContents
from builder.dryrun.record import DryRun, event_from, line_of
from builder.dryrun.requirements import needs_of
from builder.dryrun.simulator.events import DeprecationLogged, Error, Event, LimitReached, ProcessEnded, WeightsLoaded
from builder.patches.patched_tree import PatchedTree
from builder.recipe.manifest import Manifest
from builder.runners.server.profile import Profile
from builder.support.context import Context
from builder.support.errors import Unavailable
from builder.support.files import code_hash, content_key
from builder.support.secrets import redact
from builder.tables import gemm_padding

MAX_SECONDS = 300
MAX_BYTES = 4 * GIB
Until = Literal["parsed", "resolved", "served"]
_MAX_TRIES = 4
_MAX_AT_ONCE = 4
_OUR_ENV = {
    "HF_HUB_OFFLINE": "1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "TVM_FFI_DISABLE_TORCH_C_DLPACK": "1",
    "SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND": "python",  # the one in Rust asks the real torch for a GPU
}
_MODEL_FLAGS = ("--tokenizer-path", "--speculative-draft-model-path")
_DEPRECATION = re.compile(r"deprecated|no longer|has been removed|no effect", re.IGNORECASE)


def choose_interpreter(source: PatchedTree, context: Context, python: str | Path | None = None) -> Interpreter:
    """Without `python`, the release's environment is made if need be."""
    if python:
        return Interpreter(python)
    environment = environment_for(needs_of(source.tree, context), source.tree.label, context)
    return Interpreter(environment.python)


def ready_place(source: PatchedTree, context: Context) -> DryRunHost | None:
    try:
        environment = ready_environment(needs_of(source.tree, context), context)
    except Unavailable:
        return None
    return Interpreter(environment.python) if environment else None


def paths_in(profile: Profile) -> list[str]:
    """The words of a profile that name a file."""
    words = [word.partition("=")[2] if word.startswith("--") else word for word in profile.args]
    return [word for word in words if re.fullmatch(r"(\.{0,2}|~)/\S+|[\w./-]+\.(jinja2?|json|ya?ml|pt)", word)]


def _may_be_this_machines(event: Event) -> bool:
    """A limit, or a failure before sglang was reached."""
    return isinstance(event, LimitReached) or (isinstance(event, Error) and event.stage == "set-up")


class DryRunner:
    def __init__(
        self,
        manifest: Manifest,
        source: PatchedTree,
        place: DryRunHost,
        context: Context,
        own: OwnContents | None = None,
    ) -> None:
        self.manifest = manifest
        self.place = place
        self.context = context
        self.own = own or OwnContents()
        self.source = source.changed(self.own.in_sglang) if self.own.in_sglang else source

    def run_all(self, model: ModelFiles | None, profiles: Sequence[Profile], until: Until = "served") -> list[DryRun]:
        at_once = min(os.cpu_count() or 1, _MAX_AT_ONCE)
        label = f"dry-running {', '.join(profile.name for profile in profiles)}"
        with self.context.progress.task(label), ThreadPoolExecutor(at_once) as pool:
            return list(pool.map(lambda profile: self.run(model, profile, until), profiles))

    def run(self, model: ModelFiles | None, profile: Profile, until: Until = "served") -> DryRun:
        """With no model, only the flags are parsed. A fault that can be stepped over is, so that the next one shows."""
        events: list[Event] = []
        pretended: list[list[str]] = []
        for _ in range(_MAX_TRIES):
            job = {**self._job(model, profile, until if model else "parsed"), "pretend": list(pretended)}
            latest = self.events_of(job, self.source, model)
            errors = [event for event in latest if isinstance(event, Error)]
            cuda_only = [error for error in errors if error.kind == "cuda-only-import"]
            imports = [[str(error.module), error.site.file] for error in cuda_only]
            while_loading = [error for error in errors if error.stage == "load"]
            if model and model.tensors and while_loading:
                model = model.without_tensors()
                events += [event for event in latest if isinstance(event, WeightsLoaded) or event in while_loading]
            elif imports and imports[0] not in pretended:
                pretended.append(imports[0])
                events += cuda_only
            else:
                break
        return DryRun(profile, events + latest)

    def _job(self, model: ModelFiles | None, profile: Profile, until: Until) -> dict[str, Any]:
        path = f"{{folder}}/models/{model.folder_name if model else 'none'}"
        words = profile.server_args(path)
        for place, word in enumerate(words[:-1]):
            if word in _MODEL_FLAGS and model and words[place + 1] in (model.checkpoint.name, self.manifest.model):
                words[place + 1] = path
        tensors = model.tensors if model else None
        return {
            "args": [*words, "--skip-tokenizer-init", "--load-format", "auto" if tensors else "dummy"],
            "env": {**self.manifest.env, **profile.env},
            "gpus": max(profile.gpus, GPUS_IN_A_NODE),
            "architecture": model.checkpoint.architecture if model else "",
            "paths": paths_in(profile),
            "until": until,
        }

    def events_of(self, job: Mapping[str, Any], source: PatchedTree | str, model: ModelFiles | None) -> list[Event]:
        """`source` is the package to run, or its name where the place holds it."""
        manifest = self.manifest
        cache = self.context.cache
        name = source if isinstance(source, str) else source.tree.upstream.name
        content = name if isinstance(source, str) or self.place.holds_the_sources else source.identity
        card = GPU_MODELS[manifest.gpu]
        gpu = {"arch": manifest.gpu, "name": f"AMD Instinct {card.model}", "memory": card.memory}
        gpu |= {"compute_units": manifest.compute_units, "count": job.get("gpus", 1)}
        env = {**({} if self.place.holds_the_sources else IMAGE_ENV), **job["env"], **_OUR_ENV}
        job = {**job, "gpu": gpu, "env": env, "max_bytes": MAX_BYTES, "keeps_environment": self.place.holds_the_sources}
        job |= {"sites": list(self.own.sites), "own_packages": list(self.own.packages)}
        key = content_key(
            code_hash("dryrun/simulator"),
            inspect.getsource(gemm_padding),
            self.place.identity,
            content,
            job,
            model and model.identity,
        )
        if content and (known := cache.recall("dry-run", key)) is not None:
            return list(map(event_from, known))
        with self._package(source) as package:
            events = self._execute({**job, "packages": {name: package}}, model)
        is_lasting = not any(map(_may_be_this_machines, events))
        if content and is_lasting:
            cache.remember("dry-run", key, list(map(line_of, events)))
        return events

    @contextmanager
    def _package(self, source: PatchedTree | str) -> Iterator[str | None]:
        """A copy, since Python writes its bytecode beside the source."""
        if isinstance(source, str) or self.place.holds_the_sources:
            yield None
            return
        tree = source.tree
        cache = self.context.cache
        if source.identity:
            folder = cache.folder("dry-run-trees", source.identity, lambda into: tree.copy_to(into, source.changes))
            yield str(folder / tree.upstream.package)
            return
        with cache.scratch() as folder:
            tree.copy_to(folder, source.changes)
            yield str(folder / tree.upstream.package)

    def _execute(self, job: Mapping[str, Any], model: ModelFiles | None) -> list[Event]:
        # Not in the cache: the paths of sglang's sockets must be short.
        with tempfile.TemporaryDirectory(prefix="dayzero-", ignore_cleanup_errors=True) as name:
            folder = Path(name)
            shutil.copytree(Path(__file__).with_name("simulator"), folder / "simulator")
            shutil.copy(gemm_padding.__file__, folder / "simulator")
            if model:
                model.write(folder / "models" / model.folder_name)
            (folder / "job.json").write_text(json.dumps({**job, "tensors": model and model.tensors}))
            (folder / EVENTS).touch()
            finished = self.place.run(folder, MAX_SECONDS)
            lines = (folder / EVENTS).read_text().replace(f"{folder}/models/", "").splitlines(keepends=True)
        events = [event_from(json.loads(line)) for line in lines if line.endswith("\n")]
        if finished.timed_out:
            events.append(LimitReached(f"it passed the limit of {MAX_SECONDS} s"))
        elif not any(isinstance(event, ProcessEnded | LimitReached | Error) for event in events):
            events.append(LimitReached(f"its process died: {' '.join(finished.last_lines(1))[:300]}"))
        warnings = dict.fromkeys(line for line in finished.stderr.splitlines() if _DEPRECATION.search(line))
        return [*events, *(DeprecationLogged(redact(line)[:400]) for line in warnings if len(line) < 2000)]
