"""The image's own compilers, in containers that get nothing of this machine's but their request."""

import threading
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path

from builder.dryrun.hosts import runner_without_gpu
from builder.image.kernels.files import KernelFiles, unpack, write_archive
from builder.image.kernels.made_for import made_for
from builder.image.recorded import ImageRecord
from builder.recipe.sources.inputs import Inputs
from builder.runners import kernel_folders
from builder.runners.interface import Job, Runner
from builder.runners.site import ImageToRun
from builder.support.errors import Unavailable
from builder.support.files import content_key, readable_json, sha256, write_atomic

WORK_LOG = "log"
RESULT = "kernels.tar"
_SCRIPTS = (Path(__file__).with_name("in_image.py"), Path(kernel_folders.__file__))


class ImageCompiler:
    def __init__(self, recorded: ImageRecord, inputs: Inputs) -> None:
        self.recorded = recorded
        self.inputs = inputs
        self.context = inputs.context
        self.made_for = made_for(recorded)
        self._scripts = {file.name: file.read_bytes() for file in _SCRIPTS}
        self._loading = threading.Lock()

    @cached_property
    def _runner(self) -> Runner:
        """Only once something is to be compiled does a build need an engine."""
        manifest = self.inputs.manifest
        wanted = ImageToRun(manifest.name, manifest.gpu, None, lambda _: (self.recorded.image, "oci:."))
        try:
            return runner_without_gpu(wanted, self.context)
        except Unavailable as error:
            raise Unavailable(
                f"compiling kernels ahead of time needs Docker or Podman: {error.message}",
                details=error.details,
                hint="start one, name one in DOCKER_HOST, or set `ahead_of_time = []` under [kernels]",
            ) from error

    def key(self, *parts: object) -> str:
        return content_key([sha256(script) for script in self._scripts.values()], *map(repr, parts))

    def recall(self, key: str) -> KernelFiles | None:
        cache = self.context.cache
        blob = cache.recall("kernels", key)
        file = cache.find_blob(blob) if blob else None
        return unpack(file.read_bytes(), file) if file else None

    def remember(self, key: str, made: KernelFiles) -> None:
        blob = write_archive({**made.files, kernel_folders.SITE_FILE: str(made.site).encode()})
        self.context.cache.add_blob(sha256(blob), [blob], "compiled kernels")
        self.context.cache.remember("kernels", key, sha256(blob))

    def run(
        self,
        action: str,
        folder: Path,
        request: Mapping[str, object],
        outputs: Sequence[str],
        seconds: float,
        tick: Callable[[], None] = lambda: None,
    ) -> int | None:
        """An action of `in_image.py`. Returns its exit code, or None if the time ran out."""
        manifest = self.inputs.manifest
        for name, data in {**self._scripts, "request.json": readable_json(request)}.items():
            write_atomic(folder / name, data)
        env = {"PYTHONHASHSEED": "0", "TVM_FFI_ROCM_ARCH_LIST": manifest.gpu}
        if action != "dry_run":  # as aiter's setup.py does, which has no GPU either
            env |= {"AITER_AOT_IMPORT": "1", "GPU_ARCHS": manifest.gpu, "CU_NUM": str(manifest.compute_units)}
        command = ["python3", "-B", "in_image.py", action]
        with self._loading:
            runner = self._runner
        with runner.start(Job(command, folder, folder / WORK_LOG, env, outputs=outputs, is_isolated=True)) as job:
            return job.wait(seconds, tick)
