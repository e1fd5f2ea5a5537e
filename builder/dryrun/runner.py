"""Running one profile on the simulated GPU, within limits, and remembering the answer."""

import inspect
import json
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Literal

import msgspec

from builder.dryrun.environment import environment_for, ready_environment
from builder.dryrun.gpu_libraries import TRITON_RELEASE, GpuLibraries, triton_site
from builder.dryrun.hosts import EVENTS, DryRunHost, Interpreter
from builder.dryrun.image_environment import IMAGE_ENV
from builder.dryrun.model_files import ModelFiles
from builder.dryrun.own_contents import OwnContents
from builder.dryrun.record import DryRun, event_from, line_of
from builder.dryrun.requirements import needs_of
from builder.dryrun.simulator.events import (
    DeprecationLogged,
    Error,
    Event,
    LimitReached,
    LogKept,
    NotChecked,
    ProcessEnded,
    Request,
    WeightsLoaded,
)
from builder.patches.patched_tree import PatchedTree
from builder.recipe.gpu_models import GIB
from builder.recipe.manifest import Manifest
from builder.runners.server.profile import GPUS_IN_A_NODE, Profile
from builder.support.context import Context
from builder.support.errors import Unavailable
from builder.support.files import code_hash, content_key
from builder.support.secrets import redact
from builder.tables import gemm_padding

MAX_SECONDS = 300
MAX_SECONDS_OF_A_LONG_JOB = 3600
MAX_BYTES = 4 * GIB
Until = Literal["parsed", "resolved", "served"]
_AT_ONCE = min(os.cpu_count() or 1, 4)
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
    """A limit, a missing tool, or a failure before sglang was reached."""
    if isinstance(event, NotChecked):
        return event.may_pass_later
    return isinstance(event, LimitReached) or (isinstance(event, Error) and event.stage == "set-up")


class DryRunner:
    def __init__(
        self,
        manifest: Manifest,
        source: PatchedTree,
        place: DryRunHost,
        context: Context,
        own: OwnContents | None = None,
        libraries: GpuLibraries | None = None,
    ) -> None:
        self.manifest = manifest
        self.place = place
        self.context = context
        self.own = own or OwnContents()
        self.libraries = libraries or GpuLibraries()
        self.source = source.changed(self.own.in_sglang) if self.own.in_sglang else source

    @property
    def runs_aiter(self) -> bool:
        return self.place.holds_the_sources or self.libraries.aiter is not None

    def run_all(
        self, model: ModelFiles | None, profiles: Sequence[Profile], until: Until = "served", *, compiles: bool = False
    ) -> list[DryRun]:
        names = ", ".join(dict.fromkeys(profile.name for profile in profiles))
        label = f"compiling the Triton kernels of {names}" if compiles else f"dry-running {names}"
        return self.for_each(label, profiles, lambda profile: self.run(model, profile, until, compiles=compiles))

    def for_each(self, label: str, profiles: Sequence[Profile], run: Callable[[Profile], DryRun]) -> list[DryRun]:
        with self.context.progress.counting(label, len(profiles)) as advance, ThreadPoolExecutor(_AT_ONCE) as pool:

            def counted(profile: Profile) -> DryRun:
                finished = run(profile)
                advance(1)
                return finished

            return list(pool.map(counted, profiles))

    def run(
        self, model: ModelFiles | None, profile: Profile, until: Until = "served", *, compiles: bool = False
    ) -> DryRun:
        """With no model, only the flags are parsed. After a fault in loading it runs again, so that the next one shows."""
        job = {**self._job(model, profile, until if model else "parsed"), "compiles": compiles}
        source = self.source.changed(self.libraries.triton_configs)
        events = self.events_of(job, source, model)
        while_loading = [event for event in events if isinstance(event, Error) and event.stage == "load"]
        if model and model.tensors and while_loading:
            earlier = [event for event in events if isinstance(event, WeightsLoaded) or event in while_loading]
            return DryRun(
                profile, earlier + self.run(model.without_tensors(), profile, until, compiles=compiles).events
            )
        return DryRun(profile, events)

    def bake(self, model: ModelFiles, profile: Profile) -> DryRun:
        """In an image, whose compilers leave each kernel in the caches that its variables name."""
        job = {**self._job(model, profile, "served"), "compiles": True, "bakes": True}
        return DryRun(profile, self._execute(self._with_places(self._in_full(job), {}), model))

    def serve(self, model: ModelFiles, profile: Profile, requests: Mapping[str, Sequence[Request]]) -> DryRun:
        """With these batches of requests, by name. Its log is kept."""
        job = {
            **self._job(model, profile, "served"),
            "requests": msgspec.to_builtins(requests),
            "keeps_log": True,
            "draft_tokens": profile.speculation.draft_tokens if profile.speculation else 1,
        }
        events = self.events_of(job, self.source.changed(self.libraries.triton_configs), model)
        return DryRun(profile, events, list(requests))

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

    def _in_full(self, job: Mapping[str, Any]) -> dict[str, Any]:
        manifest = self.manifest
        card = manifest.gpu_model
        gpu = {"arch": manifest.gpu, "name": f"AMD Instinct {card.model}", "count": job.get("gpus", 1)}
        gpu |= {
            "memory": card.memory,
            "lds": card.lds,
            "has_fp4": card.has_fp4,
            "compute_units": manifest.compute_units,
        }
        return {
            "compiles": False,
            "bakes": False,
            "keeps_log": False,
            **job,
            "gpu": gpu,
            "env": {**({} if self.place.holds_the_sources else IMAGE_ENV), **job["env"], **_OUR_ENV},
            "max_bytes": MAX_BYTES,
            "keeps_environment": self.place.holds_the_sources,
            "sites": list(self.own.sites),
            "own_packages": list(self.own.packages),
            "tokens": list(self.libraries.token_buckets),
            "absent": [],
        }

    def events_of(self, job: Mapping[str, Any], source: PatchedTree, model: ModelFiles | None) -> list[Event]:
        cache = self.context.cache
        job = self._in_full(job)
        trees = {"sglang": source, **self.libraries.declared}
        if self.libraries.aiter:
            trees["aiter"] = self.libraries.aiter
        if self.place.holds_the_sources:
            trees = {}
        contents = {name: tree.identity for name, tree in trees.items()}
        can_remember = all(contents.values())
        code = [code_hash("dryrun/simulator"), inspect.getsource(gemm_padding), TRITON_RELEASE]
        key = content_key(code, self.place.identity, contents, job, model and model.identity)
        if can_remember and (known := cache.recall("dry-run", key)) is not None:
            return list(map(event_from, known))
        with ExitStack() as stack:
            folders = {name: stack.enter_context(self._package(tree)) for name, tree in trees.items()}
            events = self._execute(self._with_places(job, folders), model)
        if can_remember and not any(map(_may_be_this_machines, events)):
            cache.remember("dry-run", key, list(map(line_of, events)))
        return events

    def _with_places(self, job: Mapping[str, Any], folders: Mapping[str, Path]) -> dict[str, Any]:
        """An image has its own packages, and keeps no kernels."""
        packages = {name: str(folder) for name, folder in folders.items() if name not in self.libraries.declared}
        declared = {name: str(folder.parent) for name, folder in folders.items() if name in self.libraries.declared}
        if not isinstance(self.place, Interpreter):
            return {**job, "packages": packages, "declared": declared, "kernel_cache": None}
        # A checkout of sglang holds the source of its kernel library.
        if (kernels := folders["sglang"].parent.parent / "sgl-kernel" / "python").is_dir():
            declared.setdefault("sgl_kernel", str(kernels))
        sites = list(job["sites"])
        if job["compiles"]:
            sites.append(str(triton_site(self.place, self.context)))
            packages["triton"] = f"{sites[-1]}/triton"
        kernel_cache = self.context.cache.folder("dry-run-kernels", self.manifest.gpu, lambda _: None)
        return {**job, "packages": packages, "declared": declared, "sites": sites, "kernel_cache": str(kernel_cache)}

    @contextmanager
    def _package(self, source: PatchedTree) -> Iterator[Path]:
        """A copy, since Python writes its bytecode beside the source."""
        tree = source.tree
        cache = self.context.cache
        if source.identity:
            folder = cache.folder("dry-run-trees", source.identity, lambda into: tree.copy_to(into, source.changes))
            yield folder / tree.upstream.package
            return
        with cache.scratch() as folder:
            tree.copy_to(folder, source.changes)
            yield folder / tree.upstream.package

    def _execute(self, job: Mapping[str, Any], model: ModelFiles | None) -> list[Event]:
        seconds = MAX_SECONDS_OF_A_LONG_JOB if job["compiles"] or job["keeps_log"] else MAX_SECONDS
        seconds = job.get("seconds", seconds)
        # Not in the cache: the paths of sglang's sockets must be short.
        with tempfile.TemporaryDirectory(prefix="dayzero-", ignore_cleanup_errors=True) as name:
            folder = Path(name)
            shutil.copytree(Path(__file__).with_name("simulator"), folder / "simulator")
            shutil.copy(gemm_padding.__file__, folder / "simulator")
            if model:
                model.write(folder / "models" / model.folder_name)
            (folder / "job.json").write_text(json.dumps({**job, "tensors": model and model.tensors}))
            (folder / EVENTS).touch()
            finished = self.place.run(folder, seconds)
            lines = (folder / EVENTS).read_text().replace(f"{folder}/models/", "").splitlines(keepends=True)
        events = [event_from(json.loads(line)) for line in lines if line.endswith("\n")]
        if finished.timed_out:
            events.append(LimitReached(f"it passed the limit of {seconds} s"))
        elif not any(isinstance(event, ProcessEnded | LimitReached | Error) for event in events):
            events.append(LimitReached(f"its process died: {' '.join(finished.last_lines(1))[:300]}"))
        if job["keeps_log"]:
            return [*events, LogKept(redact(finished.stdout), redact(finished.stderr))]
        warnings = dict.fromkeys(line for line in finished.stderr.splitlines() if _DEPRECATION.search(line))
        return [*events, *(DeprecationLogged(redact(line)[:400]) for line in warnings if len(line) < 2000)]
