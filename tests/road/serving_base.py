"""A base that really serves, on a CPU: Debian's root, Python 3.10, torch, and sglang 0.5.14 at the official path.

It is made from packages, with no registry, engine or root, and kept as an OCI layout. It holds no ROCm and no aiter.
"""

import gzip
import hashlib
import json
import os
import shutil
import tarfile
import tempfile
import zipfile
from pathlib import Path

from builder.support.files import content_key, file_chunks, sha256_file
from tests.helpers import releases
from tests.helpers.images import OCI_TYPES, add_blob, owned_by_root, write_index
from tests.helpers.repos import write_files
from tests.helpers.tools import TOOLS, lacking, sh, tool

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODEL_CACHE = TOOLS / "huggingface"
_WEIGHTS_SHA256 = "5af571cbf074e6d21a03528d2330792e532ca608f24ac70a143f6b369968ab8c"
_REQUIREMENTS = Path(__file__).with_name("requirements.txt")
_DEBIAN = ("base-files", "base-passwd", "bash", "dash", "coreutils", "util-linux")  # sglang runs lscpu
_CONDA = ("python=3.10", "pytorch=2.9.1=cpu_generic*", "torchvision=0.25.0=cpu*", "numpy=2.2.6", "pip")
_PYTHON, _CHECKOUT = "opt/venv", "sgl-workspace/sglang/python"
_SITE = f"{_PYTHON}/lib/python3.10/site-packages"
_SETTINGS = {
    "Env": [f"PATH=/{_PYTHON}/bin:/usr/bin:/bin", "LANG=C.UTF-8"],
    "Cmd": ["/bin/bash"],
    "WorkingDir": "/sgl-workspace",
    "Labels": {"org.opencontainers.image.description": "A test fixture for CPUs. It holds no ROCm."},
}


def _linux(root, work):
    (work / "lists/partial").mkdir(parents=True)
    (work / "status").touch()  # an empty machine, so that apt names every package that is needed
    places = {"State::Lists": work / "lists", "State::status": work / "status", "Cache": work}
    apt = [tool("apt-get"), "-qq", *(f"-oDir::{name}={path}" for name, path in places.items())]
    sh("sh", "-c", '"$@" update || true', "-", *apt)  # a source that we do not need may be out of reach
    planned = sh(*apt, "--simulate", "--no-install-recommends", "install", *_DEBIAN).splitlines()
    sh(*apt, "download", *(line.split()[1] for line in planned if line.startswith("Inst ")), cwd=work)
    for package in sorted(work.glob("*.deb")):
        sh("dpkg", "-x", package, root)
    for name in ("passwd", "group"):
        shutil.copy(root / f"usr/share/base-passwd/{name}.master", root / "etc" / name)


def _python_and_torch(root, work):
    create = [tool("micromamba"), "create", "-q", "-y", "-c", "conda-forge", "-p", root / _PYTHON]
    sh(*create, f"--relocate-prefix=/{_PYTHON}", "--always-copy", *_CONDA)


def _pip(root, *arguments):
    sh(root / _PYTHON / "bin/python", "-I", "-m", "pip", *arguments)


def _requirements(root, work):
    _pip(root, "install", "-q", "--no-deps", "--only-binary=:all:", "-r", _REQUIREMENTS)


def _sglang(root, work):
    """As `pip install -e` leaves it, with the bytecode that a first import writes."""
    with zipfile.ZipFile(releases.sglang_wheel("0.5.14")) as wheel:
        for name in wheel.namelist():
            wheel.extract(name, root / (_SITE if ".dist-info/" in name else _CHECKOUT))
    write_files(root / _SITE, {"__editable__.sglang-0.5.14.pth": f"/{_CHECKOUT}\n"})
    # Python trusts this kind of .pyc without a look at its source, so a layer that left one behind would show.
    compile_all = ["-m", "compileall", "-q", "--invalidation-mode=unchecked-hash", "-s", root, "-p", "/"]
    sh(root / _PYTHON / "bin/python", "-I", *compile_all, root / _CHECKOUT / "sglang/srt")
    # Or each container would compile torch and transformers again.
    serving = "import sglang.srt.entrypoints.http_server, sglang.srt.managers.scheduler, sglang.srt.models.llama"
    env = {"PYTHONPATH": str(root / _CHECKOUT), "HOME": str(work), "TVM_FFI_DISABLE_TORCH_C_DLPACK": "1"}
    sh(root / _PYTHON / "bin/python", "-c", serving, env={**env, "PATH": "/usr/bin:/bin"})


def _paths_in(root):
    return {Path(folder, name) for folder, folders, files in os.walk(root) for name in [*folders, *files]}


def _add_layer(layout, root, paths):
    """The layer's descriptor and its diff id."""
    plain, packed = layout / "layer.tar", layout / "layer.tar.gz"
    with_folders = {folder for path in paths for folder in (path, *path.parents) if root in folder.parents}
    with tarfile.open(plain, "w") as archive:
        for path in sorted(with_folders):
            archive.add(path, str(path.relative_to(root)), recursive=False, filter=owned_by_root)
    hasher = hashlib.sha256()
    with gzip.open(packed, "wb", compresslevel=1) as output:
        for chunk in file_chunks(plain):
            hasher.update(chunk)
            output.write(chunk)
    plain.unlink()
    blob = packed.rename(layout / "blobs/sha256" / sha256_file(packed))
    descriptor = {"mediaType": OCI_TYPES[2], "digest": f"sha256:{blob.name}", "size": blob.stat().st_size}
    return descriptor, f"sha256:{hasher.hexdigest()}"


def _make(layout):
    (layout / "blobs/sha256").mkdir(parents=True)
    steps, layers, seen = (_linux, _python_and_torch, _requirements, _sglang), [], set()
    with tempfile.TemporaryDirectory(dir=layout) as name:
        root = Path(name, "root")
        root.mkdir()
        for step in steps:
            step(root, Path(name, "work"))
            paths = _paths_in(root)
            layers.append(_add_layer(layout, root, paths - seen))
            seen = paths
    config = {
        "architecture": "amd64",
        "os": "linux",
        "created": "2026-01-01T00:00:00Z",
        "config": _SETTINGS,
        "rootfs": {"type": "layers", "diff_ids": [diff_id for _, diff_id in layers]},
        "history": [{"created_by": step.__name__.strip("_")} for step in steps],
    }
    manifest = {
        "schemaVersion": 2,
        "mediaType": OCI_TYPES[0],
        "config": add_blob(layout, OCI_TYPES[1], json.dumps(config).encode()),
        "layers": [descriptor for descriptor, _ in layers],
    }
    write_index(layout, [add_blob(layout, OCI_TYPES[0], json.dumps(manifest).encode())])


def serving_base():
    """The base, as an `oci:` reference."""
    key = content_key(sha256_file(Path(__file__)), sha256_file(_REQUIREMENTS))[:16]
    for older in (releases.SHARED_CACHE / "serving-bases").glob("[!.]*"):
        if older.name != key:
            shutil.rmtree(older)
    return f"oci:{releases.CONTEXT.cache.folder('serving-bases', key, _make)}"


def small_model():
    """The model's snapshot folder in MODEL_CACHE, whose files are links to ../../blobs."""
    from huggingface_hub import snapshot_download

    wanted = ["*.json", "merges.txt", "model.safetensors"]
    try:
        folder = Path(snapshot_download(MODEL, cache_dir=MODEL_CACHE / "hub", allow_patterns=wanted))
    except OSError as error:
        lacking(f"{MODEL} cannot be downloaded: {error}")
    assert sha256_file(folder / "model.safetensors") == _WEIGHTS_SHA256
    return folder
