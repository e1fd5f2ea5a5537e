"""What a run may use: its cache, its mirrors and, unless offline, the network."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from builder.support.cache import Cache, default_cache_root
from builder.support.errors import BadInput, Unavailable
from builder.support.files import sha256_file
from builder.support.progress import Progress


@dataclass(frozen=True)
class Context:
    cache: Cache
    mirrors: tuple[Path, ...] = ()
    offline: bool = False
    progress: Progress = field(default_factory=Progress)

    @classmethod
    def from_environment(cls, *, offline: bool = False, progress: Progress | None = None) -> "Context":
        names = os.environ.get("DAYZERO_MIRROR", "").split(os.pathsep)
        mirrors = tuple(Path(name).expanduser().absolute() for name in names if name)
        for mirror in mirrors:
            if not mirror.is_dir():
                raise BadInput(
                    f"DAYZERO_MIRROR names {mirror}, which is not a folder",
                    hint=f"list existing folders, separated by '{os.pathsep}'",
                )
        return cls(Cache(default_cache_root()), mirrors, offline, progress or Progress())

    def require_network(self, what: str) -> None:
        if self.offline:
            raise Unavailable(
                f"{what} is in neither the cache nor DAYZERO_MIRROR, and --offline is set",
                hint="run once without --offline, or add it to a DAYZERO_MIRROR folder",
            )

    def find_pinned(self, sha256: str, filename: str | None = None) -> Path | None:
        """A file with this hash from the cache or a mirror, where it may go by its name or its hash."""
        if cached := self.cache.find_blob(sha256):
            return cached
        for mirror in self.mirrors:
            candidates = [mirror / sha256, mirror / "blobs" / "sha256" / sha256]
            if filename:
                candidates += [mirror / filename, *(child / filename for child in sorted(mirror.iterdir()))]
            for candidate in filter(os.path.isfile, candidates):
                if sha256_file(candidate) == sha256:
                    return candidate
                self.progress.say(f"warning: not using {candidate}: its SHA-256 is not the pinned {sha256}")
        return None
