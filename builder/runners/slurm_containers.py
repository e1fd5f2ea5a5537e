"""How a Slurm job enters an image: through pyxis and enroot, or through Apptainer."""

import io
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from builder.oci.reference import DOCKER_HUB, Reference, RegistryReference
from builder.runners.interface import Job
from builder.runners.kernel_caches import with_kernels_in
from builder.runners.kernel_folders import pack
from builder.runners.mounts import MountedPath, locate
from builder.runners.nodes import run_here
from builder.support import process
from builder.support.errors import BadInput, Unavailable
from builder.support.settings import hub_cache, model_cache


@dataclass(frozen=True)
class Container:
    kind: str = "none"
    image: Reference | None = None  # by digest, if it is in a registry
    squashfs: Path | None = None  # the image as enroot has imported it
    kernels: Path | None = None  # where the job's compiled kernels are kept

    @property
    def env(self) -> dict[str, str]:
        return {} if self.kind == "none" else {"HF_HOME": str(model_cache()), "HF_HUB_CACHE": str(hub_cache())}

    def passed_in(self, variable: str) -> str:
        """What to export so that the job has this variable, even where Apptainer is set to clean the environment."""
        return f"APPTAINERENV_{variable}" if self.kind == "apptainer" else variable

    def command(self, job: Job) -> Sequence[str]:
        """The job's command, as it runs after `prefix`."""
        if self.kind == "none":
            return job.command
        real = {str(path): _located(path).path for path in job.reads}
        # A job that keeps no kernels still needs somewhere to write them: Apptainer's image is read-only.
        return with_kernels_in(str(self.kernels or ""), [real.get(word, word) for word in job.command], job.start_with)

    def compiled(self, names_only: bool) -> bytes:
        archive = io.BytesIO()
        pack(str(self.kernels), archive, names_only=names_only)
        return archive.getvalue()

    def prefix(self, job: Job) -> str:
        """Shell text that runs the command after it in the image, with the job's folders at their own paths."""
        if self.kind == "none":
            return ""
        written = [job.folder, model_cache(), hub_cache(), *filter(None, [self.kernels])]
        for folder in written:
            folder.mkdir(parents=True, exist_ok=True)
        read = sorted({Path(mount) for path in job.reads for mount in _located(path).mounts} - set(written))
        mounts = ",".join([*map(_mount, written), *(f"{_mount(path)}:ro" for path in read)])
        if self.kind == "pyxis":
            assert isinstance(self.image, RegistryReference)
            image = f"--container-image={self.squashfs or enroot_name(self.image)}"
            places = [f"--container-mounts={mounts}", f"--container-workdir={job.folder}"]
            manner = ["--container-writable", "--container-remap-root", "--no-container-entrypoint"]
            srun = ["srun", "--ntasks=1", image, "--cpu-bind=none"]
            return shlex.join([*srun, *places, *manner, "--no-container-mount-home"])
        image = f"docker://{self.image}" if isinstance(self.image, RegistryReference) else str(self.image)
        # A home and a /tmp of its own, or the user's packages, and other users' /tmp/aiter_configs, would leak in.
        # No --rocm: it would lay the host's ROCm libraries over the image's, and /dev is mounted anyway.
        lines = [
            "own=$(mktemp -d) || exit",
            """trap 'rm -rf "$own"' EXIT""",
            'mkdir "$own/home" "$own/tmp"',
            'apptainer exec --home "$own/home:/dayzero-home" --bind "$own/tmp:/tmp" --env TMPDIR=/tmp '
            + shlex.join(["--bind", mounts, "--pwd", str(job.folder), image]),
        ]
        return "\n".join(lines)


def enroot_name(image: RegistryReference) -> str:
    """enroot takes a digest in the tag's place in all its versions, and @digest only in late ones."""
    registry = "registry-1.docker.io" if image.registry == DOCKER_HUB else image.registry
    return f"{registry}#{image.repository}:{image.selector}"


def _located(path: Path) -> MountedPath:
    """Weights on the nodes' own disks cannot be seen from here, so there the hub's layout is read from the path."""
    blobs = [str(path.parent.with_name("blobs"))] if path.parent.name == "snapshots" else []
    return locate(str(path), run_here) or MountedPath(str(path), [str(path), *blobs])


def _mount(path: Path) -> str:
    if set(str(path)) & set(",:\"'"):
        raise BadInput(f"{path} cannot be mounted into a container", hint="use a path with no comma, colon or quote")
    return f"{path}:{path}"


def available_container() -> str:
    if process.is_installed("srun") and "--container-image" in process.run(["srun", "--help"], timeout=60).stdout:
        return "pyxis"
    if process.is_installed("apptainer"):
        return "apptainer"
    raise Unavailable(
        "this Slurm has no pyxis, and apptainer is not installed here",
        hint="say what the nodes have with --slurm-container",
    )
