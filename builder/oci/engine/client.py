"""Putting images into Docker or Podman: load, pull, build, and the way out again."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import Any

from builder.oci.archive import stream_archive
from builder.oci.credentials import IDENTITY_TOKEN_USER, find_credentials
from builder.oci.engine.connection import LONG_CALL_SECONDS, Connection
from builder.oci.engine.connection import SDK_ERRORS as SDK_ERRORS
from builder.oci.model import Image
from builder.oci.reference import RegistryReference
from builder.support.errors import CheckFailed, DayzeroError, Unavailable
from builder.support.files import write_atomic
from builder.support.progress import Progress
from builder.support.secrets import redact
from builder.support.streams import counted

# Docker's containerd store says this in an ordinary line, and keeps the image, which cannot run.
_UNPACK_FAILURE = "Error unpacking image"


def _failure_in(event: Mapping[str, Any]) -> str | None:
    said: str = event.get("stream") or ""
    if said.startswith(_UNPACK_FAILURE):
        return said
    return event.get("error") or (event.get("errorDetail") or {}).get("message") or None


def _login(reference: RegistryReference) -> dict[str, str] | None:
    """The SDK reads only Docker's own file, and the engine must get the login that we would use."""
    credentials = find_credentials(reference.registry, reference.repository)
    if credentials is None:
        return None
    if credentials.username == IDENTITY_TOKEN_USER:
        return {"identitytoken": credentials.secret}
    return {"username": credentials.username, "password": credentials.secret}


class Engine(Connection):
    def _follow(
        self, events: Iterable[dict[str, Any]], progress: Progress, doing: str, kind: type[DayzeroError]
    ) -> dict[str, Any]:
        """Relay a stream of events. The engine reports a failure inside a stream that began with 200."""
        results: dict[str, Any] = {}
        unfinished = ""  # a build's output comes in pieces that end anywhere
        for event in events:
            if failure := _failure_in(event):
                if unfinished:
                    progress.say(redact(unfinished))
                raise kind(
                    f"the engine could not {doing}",
                    details=redact(failure).splitlines(),
                    hint="see its output above",
                )
            *lines, unfinished = (unfinished + (event.get("stream") or "")).split("\n")
            if event.get("status") and not event.get("progressDetail"):
                lines.append(event["status"])
            for line in lines:
                progress.say(redact(line))
            if isinstance(event.get("aux"), dict):
                results |= event["aux"]
        return results

    def _layers_of(self, name: str) -> list[str]:
        return list(((self.inspect(name) or {}).get("RootFS") or {}).get("Layers") or [])

    def _names(self, likely: Iterable[str]) -> Iterator[str]:
        yield from likely
        with self.failing_as(Unavailable, "list its images"):
            every = self.api.images(quiet=True)
        yield from every

    def _layers_held(self, image: Image, likely: Iterable[str]) -> int:
        """How many of the image's lowest layers the engine has, in whichever image."""
        most = 0
        for name in self._names(likely):
            pairs = zip(self._layers_of(name), image.diff_ids, strict=False)
            most = max(most, len(list(takewhile(lambda pair: pair[0] == pair[1], pairs))))
            if most >= len(image.layers) - 1:
                break
        return most

    def holds(self, image: Image) -> bool:
        """The classic store names an image by its config, and the containerd store by its manifest."""
        return any(self.inspect(name) for name in (image.config_descriptor.digest, image.digest))

    def load(self, image: Image, name: str, progress: Progress, base_names: Iterable[str] = ()) -> int:
        """Load the image, and return how many of its layers the engine already had. `base_names` are asked first."""
        if reused := self._layers_held(image, base_names):
            try:
                self._load(image, name, progress, reused)
                return reused
            except CheckFailed as error:
                progress.say(
                    f"warning: the engine would not reuse its base ({' '.join(error.details)}); sending every layer"
                )
        self._load(image, name, progress, 0)
        return 0

    def _load(self, image: Image, name: str, progress: Progress, skip: int) -> None:
        size = sum(layer.size for layer in image.layers[skip:])
        with self.failing_as(CheckFailed, f"load {name}"), progress.task(f"loading {name}", size) as advance:
            archive = counted(stream_archive(image, name, skip_layers=skip), advance)
            try:
                self._follow(self.api.load_image(archive) or (), progress, f"load {name}", CheckFailed)
            except CheckFailed as error:
                if error.details[0].startswith(_UNPACK_FAILURE):
                    with suppress(*SDK_ERRORS):  # or the next run would take it for whole
                        self.api.remove_image(name)
                raise
        if self._layers_of(name) != image.diff_ids:
            raise CheckFailed(f"the engine did not load {name}", details=["it does not hold the layers that were sent"])

    def pull(self, reference: RegistryReference, progress: Progress) -> None:
        with self.failing_as(Unavailable, f"pull {reference}"):
            events = self.api.pull(
                reference.name, reference.selector, stream=True, decode=True, auth_config=_login(reference)
            )
            self._follow(events, progress, f"pull {reference}", Unavailable)

    def build(self, context: Path, name: str, arguments: Mapping[str, str], progress: Progress) -> str:
        with self.failing_as(CheckFailed, f"build {name}"):
            events = self.api.build(
                path=str(context),
                tag=name,
                buildargs=dict(arguments),
                rm=True,
                forcerm=True,
                decode=True,
                timeout=LONG_CALL_SECONDS,
            )
            self._follow(events, progress, f"build {name}", CheckFailed)
        if (built := self.inspect(name)) is None:
            raise CheckFailed(f"the engine's build ended without making {name}", hint="see its output above")
        return str(built["Id"])

    def save(self, name: str, archive: Path, progress: Progress) -> None:
        with progress.task(f"exporting {name}") as advance:
            write_atomic(archive, counted(self.export(name), advance))

    def push(self, name: str, target: RegistryReference, progress: Progress) -> str:
        with self.failing_as(Unavailable, f"push {target}", f"check: docker login {target.registry}"):
            self.api.tag(name, target.name, target.selector)
            events = self.api.push(target.name, target.selector, stream=True, decode=True, auth_config=_login(target))
            digest = self._follow(events, progress, f"push {target}", Unavailable).get("Digest")
        if not re.fullmatch(r"sha256:[0-9a-f]{64}", str(digest)):  # Podman's stream has none
            pinned = (self.inspect(name) or {}).get("RepoDigests") or []
            digest = next((entry.partition("@")[2] for entry in pinned if target.repository in entry), None)
        if not digest:
            raise Unavailable(f"the engine did not confirm the push to {target}", hint="push again")
        return str(digest)
