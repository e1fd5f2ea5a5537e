"""The Python environment of a dry run: made once for a release's own pins, and kept in the cache."""

import json
import re
from pathlib import Path
from typing import NamedTuple

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from builder.dryrun.requirements import PythonRequirements
from builder.support import process
from builder.support.context import Context
from builder.support.environments import EnvironmentPurpose, install_torch, pip_install
from builder.support.errors import Unavailable
from builder.support.files import content_key

_KIND = "dry-run-environments"
_RECORD = "dayzero.json"
_PURPOSE = EnvironmentPurpose(
    "the dry run's environment", "name an interpreter that has sglang's requirements with --python, or use --static"
)
_NOT_ON_THE_INDEX = re.compile(r"No matching distribution found for ([\w.-]+)")
# xgrammar requires Triton, whose calls are recorded. This keeps pip from fetching it.
_TRITON_METADATA = "Metadata-Version: 2.1\nName: triton\nVersion: 3.6.0\n"


class Environment(NamedTuple):
    python: Path
    left_out: tuple[str, ...] = ()  # requirements that the package index does not have


def _opened(folder: Path) -> Environment:
    return Environment(folder / "bin" / "python", tuple(json.loads((folder / _RECORD).read_bytes())["left_out"]))


def has_any_environment(context: Context) -> bool:
    return (context.cache.root / _KIND).is_dir()


def ready_environment(needs: PythonRequirements, context: Context) -> Environment | None:
    folder = context.cache.find_folder(_KIND, content_key(needs))
    return _opened(folder) if folder else None


def environment_for(needs: PythonRequirements, label: str, context: Context) -> Environment:
    if ready := ready_environment(needs, context):
        return ready
    if context.offline:
        raise Unavailable(f"the environment for sglang {label} is not made yet, and --offline is set")

    def fill(folder: Path) -> None:
        install_torch(folder, needs.python, needs.torch, _PURPOSE, f"sglang {label}", context.progress)
        with context.progress.task("installing sglang's requirements"):
            left_out = _install(folder, list(needs.packages))
        for requirement in left_out:
            context.progress.say(
                f"warning: the package index has no {requirement}; code that needs it will not be checked"
            )
        (folder / _RECORD).write_text(json.dumps({"format": 1, "left_out": left_out}))

    return _opened(context.cache.folder(_KIND, content_key(needs), fill))


def _install(folder: Path, packages: list[str]) -> list[str]:
    """Install beside the torch that is there. Returns what the index does not have."""
    site = next(folder.glob("lib/python3.*/site-packages"))
    if not any(site.glob("triton-*.dist-info")):
        (site / "triton-3.6.0.dist-info").mkdir()
        (site / "triton-3.6.0.dist-info" / "METADATA").write_text(_TRITON_METADATA)
    ask = "from importlib.metadata import version; print(*(f'{n}=={version(n)}' for n in ('torch', 'torchvision')))"
    held = _PURPOSE.require(process.run([folder / "bin" / "python", "-I", "-c", ask]), "torch's installation").split()
    left_out: list[str] = []
    while True:
        finished = pip_install(folder, *held, *packages)
        missing = _NOT_ON_THE_INDEX.search(finished.stderr)
        names = {canonicalize_name(Requirement(line).name): line for line in packages}
        if not missing or canonicalize_name(missing[1]) not in names or "Retrying" in finished.stderr:
            _PURPOSE.require(finished, "pip")
            return left_out
        left_out.append(names[canonicalize_name(missing[1])])
        packages.remove(left_out[-1])
