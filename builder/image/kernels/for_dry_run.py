"""The kernels that the profiles call for on the simulated GPU: Triton's, and those of sglang's JIT."""

import base64
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from msgspec import structs

from builder.dryrun.hosts import EVENTS
from builder.dryrun.model_files import ModelFiles, model_files
from builder.dryrun.record import DryRun
from builder.dryrun.runner import DryRunner
from builder.dryrun.simulator.events import Error, JitKernelCompiled, KernelCompiled, LimitReached, NotChecked
from builder.image.kernels.compiler import RESULT, WORK_LOG, ImageCompiler
from builder.image.kernels.files import Kernel, KernelFiles, by_kernel, moved_to, unpack
from builder.patches.series_inputs import patched_source
from builder.recipe.sources.checkpoint import load_checkpoint
from builder.runners.container import WORK_FOLDER
from builder.runners.server.profile import Profile
from builder.runners.workers import Pool, Worker
from builder.support import process
from builder.support.errors import BadInput, Unavailable
from builder.support.files import code_hash, write_atomic

_CACHES = "caches"  # as in_image.py has it
_AT_ONCE = 4
_ADVICE = 'take "dry-run" out of `ahead_of_time` under [kernels]'


class _CompilingHost:
    """Runs one dry run in the image. Its caches start with what the last one compiled."""

    holds_the_sources = True

    def __init__(self, compiler: ImageCompiler, earlier: Mapping[str, bytes]) -> None:
        self._compiler = compiler
        self._earlier = earlier
        self.identity = compiler.recorded.image.digest
        self.compiled = KernelFiles({}, None)

    def run(self, folder: Path, seconds: float) -> process.Finished:
        for path, data in moved_to(f"{WORK_FOLDER}/{_CACHES}", self._earlier).items():
            write_atomic(folder / _CACHES / path, data)
        code = self._compiler.run("dry_run", folder, {}, [EVENTS, RESULT], seconds)
        if code == 0:
            self.compiled = unpack((folder / RESULT).read_bytes(), "the dry run's result")
        log = (folder / WORK_LOG).read_text(errors="replace")
        return process.Finished(code or 0, "", log, timed_out=code is None)


def _was_called(kernel: Kernel, run: DryRun) -> bool:
    if kernel.cache == "triton":  # its folder is the hash in base32
        digits = base64.b32decode(kernel.key + "=" * (-len(kernel.key) % 8)).hex()
        return any(digits.startswith(event.hash) for event in run.all(KernelCompiled))
    return any(kernel.key == event.module for event in run.all(JitKernelCompiled))


def _model_of(profile: Profile, compiler: ImageCompiler) -> ModelFiles:
    model = compiler.inputs.manifest.model
    revision = profile.value_of("--revision")
    try:
        checkpoint = load_checkpoint(f"{model}@{revision}" if revision else model, compiler.context)
        return model_files(checkpoint, compiler.context)
    except (Unavailable, BadInput) as error:  # the image must not depend on what is in reach
        raise Unavailable(
            f"the dry run that compiles kernels needs the model's config: {error.message}",
            hint=f"bring it in reach, or {_ADVICE}",
        ) from error


def _what_was_missed(run: DryRun) -> list[str]:
    name = run.profile.name
    if limit := run.last(LimitReached):  # another machine would get further, and so make another image
        raise Unavailable(
            f"the dry run of {name} in the image stopped: {limit.message}", hint=f"try again, or {_ADVICE}"
        )
    lines = [
        f"the dry run of {name} met an error, so kernels may be missing: {each.message}" for each in run.all(Error)
    ]
    lines += [f"not compiled: {each.message}" for each in run.all(NotChecked) if "compile" in each.message]
    lines += [f"{each.module} does not compile: {each.error}" for each in run.all(JitKernelCompiled) if each.error]
    return list(dict.fromkeys(lines))


def _for_profile(profile: Profile, compiler: ImageCompiler, worker: Worker) -> tuple[KernelFiles, list[str]]:
    inputs = compiler.inputs
    cache = compiler.context.cache
    model = _model_of(profile, compiler)
    key = compiler.key(
        compiler.made_for, profile, model.identity, inputs.manifest.gpu_model, code_hash("dryrun/simulator")
    )
    if (known := compiler.recall(key)) and (warnings := cache.recall("kernel-warnings", key)) is not None:
        return known, warnings
    latest_key = compiler.key(structs.replace(compiler.made_for, tables=""), profile.name)
    latest = compiler.recall(latest_key)
    host = _CompilingHost(compiler, latest.files if latest else {})
    run = DryRunner(inputs.manifest, patched_source(inputs, "sglang"), host, compiler.context).bake(model, profile)
    warnings = _what_was_missed(run)
    called = [own for kernel, own in by_kernel(host.compiled.files).items() if _was_called(kernel, run)]
    made = KernelFiles({path: data for own in called for path, data in own.items()}, host.compiled.site)
    compiler.remember(key, made)
    compiler.remember(latest_key, made)
    cache.remember("kernel-warnings", key, warnings)
    return made, warnings


def kernels_for_dry_runs(compiler: ImageCompiler, warnings: list[str]) -> list[KernelFiles]:
    profiles = [profile for profile in compiler.inputs.manifest.profiles.values() if not profile.on_cpu]
    progress = compiler.context.progress
    with progress.task("compiling the kernels of the dry run"):
        results = Pool([Worker()] * min(len(profiles), _AT_ONCE), progress).run(
            [partial(_for_profile, each, compiler) for each in profiles]
        )
    warnings += [line for _, lines in results for line in lines]
    return [made for made, _ in results]
