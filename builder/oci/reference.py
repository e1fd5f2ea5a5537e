"""Image references: registry/name:tag, registry/name@sha256:..., oci:DIR, docker-archive:FILE and docker-daemon:NAME."""

import re
from dataclasses import dataclass, replace
from pathlib import Path

from builder.support.errors import BadInput
from builder.support.secrets import redact

DOCKER_HUB = "docker.io"
DIGEST = re.compile(r"sha256:[0-9a-f]{64}")
TAG = re.compile(r"\w[\w.-]{0,127}", re.ASCII)
_COMPONENT = r"[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*"
_REPOSITORY = re.compile(rf"{_COMPONENT}(?:/{_COMPONENT})*")
_HOST = re.compile(r"(?:[A-Za-z0-9.-]+|\[[0-9a-fA-F:]+\])(?::\d{1,5})?")
_FORMS = "write registry/name:tag, registry/name@sha256:..., oci:DIR, docker-archive:FILE or docker-daemon:NAME"


@dataclass(frozen=True)
class RegistryReference:
    registry: str
    repository: str
    tag: str | None = None
    digest: str | None = None

    @property
    def name(self) -> str:
        return f"{self.registry}/{self.repository}"

    @property
    def selector(self) -> str:
        return self.digest or self.tag or "latest"

    def pinned(self, digest: str) -> "RegistryReference":
        return replace(self, tag=None, digest=digest)

    def tagged(self, tag: str) -> "RegistryReference":
        if not TAG.fullmatch(tag):
            raise BadInput(f"{tag!r} is not an image tag", hint="use up to 128 letters, digits, '_', '.' and '-'")
        return replace(self, tag=tag, digest=None)

    def __str__(self) -> str:
        return self.name + (f":{self.tag}" if self.tag else "") + (f"@{self.digest}" if self.digest else "")


@dataclass(frozen=True)
class LocalReference:
    transport: str  # "oci" or "docker-archive"
    path: Path
    tag: str | None = None

    def __str__(self) -> str:
        return f"{self.transport}:{self.path}" + (f":{self.tag}" if self.tag else "")


@dataclass(frozen=True)
class EngineReference:
    name: str  # as the engine knows it: a tag, a digest or an id

    def __str__(self) -> str:
        return f"docker-daemon:{self.name}"


Reference = RegistryReference | LocalReference | EngineReference


def parse_reference(text: str, relative_to: Path | None = None) -> Reference:
    transport, _, rest = text.partition(":")
    if transport == "docker-daemon":
        name = rest.removeprefix("//")
        try:
            parse_registry_reference(name)
        except BadInput as error:
            raise BadInput("docker-daemon: is not followed by an image's name", hint="see: docker images") from error
        return EngineReference(name)
    if transport not in ("oci", "docker-archive"):
        return parse_registry_reference(text)
    if not rest:
        raise BadInput(f"{text!r} names no path", hint=_FORMS)
    folder = relative_to or Path.cwd()
    path, _, tag = (rest, "", "") if (folder / rest).exists() else rest.partition(":")
    return LocalReference(transport, folder / Path(path).expanduser(), tag or None)


def parse_registry_reference(text: str) -> RegistryReference:
    name, has_digest, digest = text.removeprefix("docker://").partition("@")
    tag = None
    if ":" in name.rsplit("/", 1)[-1]:
        name, tag = name.rsplit(":", 1)
    registry, has_slash, repository = name.partition("/")
    if not has_slash or not ("." in registry or ":" in registry or registry == "localhost"):
        registry = DOCKER_HUB
        repository = name
    if registry in ("index.docker.io", "registry-1.docker.io"):
        registry = DOCKER_HUB
    if registry == DOCKER_HUB and "/" not in repository:
        repository = f"library/{repository}"
    if not (
        len(name) <= 255
        and _HOST.fullmatch(registry)
        and _REPOSITORY.fullmatch(repository)
        and (tag is None or TAG.fullmatch(tag))
        and (not has_digest or DIGEST.fullmatch(digest))
    ):
        shown = redact(text) if "://" in text else re.sub(r"^[^/]*:[^/]*@(?!sha256)", "", text)
        raise BadInput(f"{shown!r} is not a registry image reference", hint=f"{_FORMS}; names are lower case")
    return RegistryReference(registry, repository, tag, digest or None)
