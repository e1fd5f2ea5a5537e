"""Unpacking Debian packages into a folder: no root, and the machine's own mirror and keys."""

import getpass
from pathlib import Path

from builder.support import process
from builder.support.errors import Unavailable

_KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"


class Apt:
    """apt with lists and downloads of its own. With `suite`, it reads that Debian release alone."""

    def __init__(self, folder: Path, suite: str | None = None, mirror: str | None = None) -> None:
        if not (process.is_installed("apt-get") and process.is_installed("dpkg")):
            raise Unavailable("there is no apt to fetch packages with")
        self._folder = folder
        for name in ("lists/partial", "archives/partial"):
            (folder / name).mkdir(parents=True)
        settings = {
            "Dir::State::Lists": folder / "lists",
            "Dir::Cache": folder,
            "Debug::NoLocking": "1",
            "APT::Sandbox::User": getpass.getuser(),
            "Acquire::Languages": "none",
            "Acquire::http::Timeout": "30",
        }
        if suite:
            (folder / "sources.list").write_text(f"deb [signed-by={_KEYRING}] {mirror} {suite} main\n")
            settings |= {"Dir::Etc::SourceList": folder / "sources.list", "Dir::Etc::SourceParts": "-"}
        self._options = [f"-o{name}={value}" for name, value in settings.items()]
        process.run(["apt-get", *self._options, "update"])  # one dead source must not stop the others

    def _run(self, program: str, *arguments: str) -> str:
        finished = process.run([program, *self._options, *arguments], cwd=self._folder / "archives")
        if finished.returncode != 0:
            raise Unavailable(f"{program} {arguments[0]} failed", details=finished.last_lines(3))
        return finished.stdout

    def debian_mirror(self) -> str | None:
        listing = self._run("apt-get", "indextargets", "--format", "$(REPO_URI) $(LABEL)")
        return next((line.split()[0] for line in listing.splitlines() if line.endswith(" Debian")), None)

    def numbered(self, stem: str) -> list[int]:
        """The N of each package named `stem`-N, highest first."""
        listing = self._run("apt-cache", "search", "--names-only", f"^{stem}-[0-9]+$")
        return sorted((int(line.split()[0].rpartition("-")[2]) for line in listing.splitlines()), reverse=True)

    def unpack(self, target: Path, *names: str, with_dependencies: bool = False) -> None:
        """With dependencies, those that the machine has installed are left to it."""
        if with_dependencies:
            self._run("apt-get", "install", "--download-only", "--yes", "--no-install-recommends", *names)
        self._run("apt-get", "download", *names)
        for package in (self._folder / "archives").glob("*.deb"):
            if (finished := process.run(["dpkg", "-x", package, target])).returncode != 0:
                raise Unavailable(f"cannot unpack {package.name}", details=finished.last_lines(3))
            package.unlink()
