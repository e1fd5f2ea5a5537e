"""The steps of source.Dockerfile that need Python. It runs inside the build, on Python 3.10."""

import hashlib
import importlib
import importlib.metadata
import importlib.util
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

_PINNED_HASHES = Path(__file__).with_name("hashes.json")
_SEEN_HASHES = Path(__file__).with_name("seen-hashes.json")
_TRITONS = ("triton", "triton-rocm", "pytorch-triton-rocm", "pytorch-triton", "amd-triton")
_OLDEST_TRITON = (3, 6)  # aiter raises on import below this
_WANTS_A_GPU = re.compile(r"No HIP GPUs|no ROCm-capable device|rocminfo|active drivers")


def _installed() -> dict[str, str]:
    return {each.name.lower().replace("_", "-"): each.version for each in importlib.metadata.distributions()}


def _held() -> str:
    """Constraints for the base's ROCm builds, or a dependency could replace them with CUDA ones."""
    builds = ("torch", "torchvision", "torchaudio", *_TRITONS)
    return "".join(f"{name}=={version}\n" for name, version in sorted(_installed().items()) if name in builds)


def hold_base() -> None:
    sys.stdout.write(_held())


def _pin_of(name: str, version: str) -> str:
    return f"{re.sub(r'[-_.]+', '-', name).lower()}=={version}"


def _read_hashes(path: Path) -> dict[str, list[str]]:
    return dict(json.loads(path.read_bytes())) if path.is_file() else {}


def _install(arguments: list[str], env: dict[str, str] | None = None, locked: dict[str, str] | None = None) -> None:
    """pip's own checking refuses a folder or a git URL, so its report of what it downloaded is checked instead."""
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.json")
        command = [sys.executable, "-m", "pip", "install", "--report", str(report), *arguments]
        if status := subprocess.call(command, env={**os.environ, **(env or {})}):
            sys.exit(status)
        installed = json.loads(report.read_bytes())["install"]
    pinned = _read_hashes(_PINNED_HASHES)
    seen = _read_hashes(_SEEN_HASHES)
    for each in installed:
        pin = _pin_of(each["metadata"]["name"], each["metadata"]["version"])
        download = each["download_info"]
        archive = download.get("archive_info")
        if archive is None:  # a folder, or a git URL
            continue
        found = archive.get("hashes", {}).get("sha256") or archive.get("hash", "").removeprefix("sha256=")
        allowed = [*pinned.get(pin, ()), *([locked[pin]] if locked and pin in locked else [])]
        if allowed and found not in allowed:
            sys.exit(
                f"error: the file that pip got for {pin} has the SHA-256 {found}, which is not the pinned one; "
                "if you trust it, add that hash to the recipe's constraints"
            )
        if not allowed:
            sys.stdout.write(f"warning: no hash is pinned for {pin}; /dayzero/constraints.txt will list it\n")
        seen[pin] = [found] if found else []
    _SEEN_HASHES.write_text(json.dumps(seen))


def pip_install(*arguments: str) -> None:
    _install(list(arguments))


def list_packages() -> None:
    """As lines of a constraints file, with the hash of each that the build downloaded."""
    seen = _read_hashes(_SEEN_HASHES)
    for pin in sorted({_pin_of(each.name, each.version) for each in importlib.metadata.distributions()}):
        sys.stdout.write(" ".join([pin, *(f"--hash=sha256:{value}" for value in seen.get(pin, ()))]) + "\n")


def _patched_place(name: str, before: str) -> Path:
    package, _, inside = name.partition("/")
    spec = importlib.util.find_spec(package)
    if spec is None or spec.origin is None:
        sys.exit(f"error: the recipe patches {package}, which is not installed")
    place = Path(spec.origin).parent / inside
    if (hashlib.sha256(place.read_bytes()).hexdigest() if place.is_file() else "") != before:
        sys.exit(f"error: {place} is not the file that the patches were made against; pin {package} in python.packages")
    for owner in importlib.metadata.packages_distributions().get(package, ()) if not before else ():
        for record in (file for file in importlib.metadata.files(owner) or () if file.match("*.dist-info/RECORD")):
            with open(str(record.locate()), "a", encoding="utf-8") as rows:  # or pip would leave the new file behind
                rows.write(f"{name},,\n")
    return place


def install_extras(folder: str) -> None:
    """The recipe's packages, which may override its constraints; then its files, and its patches to packages."""
    extras = json.loads(Path(folder, "extras.json").read_bytes())
    if extras["packages"]:
        (held := Path(folder, "held.txt")).write_text(_held())
        _install(extras["packages"], {"PIP_CONSTRAINT": str(held)}, extras["hashes"])
        importlib.invalidate_caches()
    for number, file in enumerate(extras["files"]):
        place = Path(file["path"]) if "path" in file else _patched_place(file["name"], file["before"])
        place.unlink(missing_ok=True)
        for bytecode in (place.parent / "__pycache__").glob(f"{place.stem}.*.pyc"):
            bytecode.unlink()
        if os.path.lexists(new := Path(folder, str(number))):
            place.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(new, place, follow_symlinks=False)


def upgrade_triton(requirement: str) -> None:
    """Last of all: the base's torch requires its own Triton, so any later install would undo this."""
    present = {name: version for name, version in _installed().items() if name in _TRITONS}
    if any(tuple(map(int, re.findall(r"\d+", version)[:2])) >= _OLDEST_TRITON for version in present.values()):
        return
    if present:
        subprocess.run([sys.executable, "-m", "pip", "uninstall", "-y", *present], check=True)
    _install(["--no-deps", requirement], {"PIP_CONSTRAINT": os.devnull})
    # Or a user's next `pip install` would settle the conflict by fetching a CUDA torch.
    for file in importlib.metadata.files("torch") or ():
        if file.match("*.dist-info/METADATA"):
            path = Path(str(file.locate()))
            old = rf"(?m)^Requires-Dist: ({'|'.join(_TRITONS)}) ?\(?==[^;\n]*"
            path.write_text(re.sub(old, "Requires-Dist: triton", path.read_text("utf-8")), "utf-8")


def check_imports(arch: str) -> None:
    torch, triton = map(importlib.import_module, ("torch", "triton"))
    if not torch.version.hip:
        sys.exit(f"error: torch {torch.__version__} is not a ROCm build")
    has_gpu = torch.cuda.is_available()
    if not has_gpu:  # aiter asks both for the GPU's architecture while it is imported
        os.environ["GPU_ARCHS"] = arch
        target = SimpleNamespace(backend="hip", arch=arch, warp_size=64)
        triton.runtime.driver.set_active(SimpleNamespace(get_current_target=lambda: target))
    os.environ.pop("AITER_USE_SYSTEM_TRITON", None)  # it turns the error of an old Triton into a warning
    for name in ("aiter", "sglang"):
        try:
            importlib.import_module(name)
        except RuntimeError as error:
            if has_gpu or not _WANTS_A_GPU.search(str(error)):
                raise
            sys.stdout.write(
                f"warning: the import of {name} was not checked to its end, since it wants a GPU: {error}\n"
            )
        else:
            sys.stdout.write(f"{name} imports, with Triton {triton.__version__}\n")


if __name__ == "__main__":
    globals()[sys.argv[1].replace("-", "_")](*sys.argv[2:])
