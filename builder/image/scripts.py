"""The scripts that dayzero puts into an image, and the hashes of every version of them that was released."""

from collections.abc import Mapping
from pathlib import Path

from builder.support.errors import CheckFailed
from builder.support.files import content_key, sha256

SCRIPTS_LABEL = "dayzero.scripts"
SCRIPT_PATHS = {"/dayzero/serve": "serve.py", "/dayzero/overlay": "overlay.py"}
FIRST_VERSION = "1"  # that of an image without the label
# Whoever changes a script adds a version here. None is ever changed or removed: published images hold it.
RELEASED = {
    "1": {
        "/dayzero/serve": "b1dc80a37b2dc77335f9d9b40a98b1aeebcae19b3ee2f8fd856ab61e1d042ec5",
        "/dayzero/overlay": "c6a7c9cbe6dae43451f79cb7ad1571116ec31548c511d7130b18992b41a41fa8",
    },
}
_PAYLOAD = Path(__file__).with_name("payload")


def current_scripts() -> dict[str, bytes]:
    return {path: (_PAYLOAD / name).read_bytes() for path, name in SCRIPT_PATHS.items()}


def _hashes(scripts: Mapping[str, bytes]) -> dict[str, str]:
    return {path: sha256(data) for path, data in scripts.items()}


def current_version() -> str:
    hashes = _hashes(current_scripts())
    released = (version for version, known in RELEASED.items() if known == hashes)
    return next(released, f"unreleased-{content_key(hashes)[:12]}")


def is_known(version: str) -> bool:
    return version in RELEASED or version == current_version()


def scripts_of(version: str, files: Mapping[str, bytes]) -> dict[str, bytes]:
    """A version's scripts. An image's own copy, among `files`, is taken only if it has the released hash."""
    scripts = current_scripts()
    for path, known in RELEASED.get(version, {}).items():
        if sha256(files.get(path, b"")) != known:
            raise CheckFailed(
                f"it differs in {path}, which is not the script that dayzero released as version {version}"
            )
        scripts[path] = files[path]
    return scripts
