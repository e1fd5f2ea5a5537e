"""buildah, for source builds without a daemon."""

import shutil
from collections.abc import Mapping
from pathlib import Path

from builder.oci.layer import FIXED_TIME
from builder.oci.reference import Reference, RegistryReference
from builder.support import process
from builder.support.errors import CheckFailed, DayzeroError, Unavailable
from builder.support.http import is_loopback
from builder.support.progress import Progress


def _tls_options(reference: Reference) -> list[str]:
    if isinstance(reference, RegistryReference) and is_loopback(reference.registry):
        return ["--tls-verify=false"]
    return []


class Buildah:
    def __init__(self, progress: Progress) -> None:
        if shutil.which("buildah") is None:
            raise Unavailable("buildah is not installed", hint="install buildah, or start Docker or Podman")
        self._progress = progress

    def _run(self, kind: type[DayzeroError], doing: str, *arguments: str | Path) -> None:
        finished = process.stream(["buildah", *arguments], self._progress.say)
        if finished.returncode != 0:
            raise kind(f"buildah could not {doing}", details=finished.last_lines(), hint="see its output above")

    def build(self, context: Path, name: str, base: Reference, arguments: Mapping[str, str]) -> str:
        id_file = context.with_name("image-id")
        options = [f"--build-arg={key}={value}" for key, value in {**arguments, "BASE": str(base)}.items()]
        options += [
            f"--tag={name}",
            f"--timestamp={FIXED_TIME}",
            f"--iidfile={id_file}",
            "--layers",
            *_tls_options(base),
        ]
        self._run(CheckFailed, f"build {name}", "build", *options, context)
        return id_file.read_text().strip()

    def push(self, name: str, target: Reference, scratch: Path) -> str:
        destination = f"docker://{target}" if isinstance(target, RegistryReference) else str(target)
        digest_file = scratch / "digest"
        self._run(
            Unavailable,
            f"write {target}",
            "push",
            f"--digestfile={digest_file}",
            *_tls_options(target),
            name,
            destination,
        )
        return digest_file.read_text().strip()
