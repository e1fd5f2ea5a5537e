"""Bases that really serve and speculate, on a CPU: Debian's root, Python, torch, and sglang at the official path.

Each is made from packages, with no registry, engine or root, and kept as an OCI layout. It holds no ROCm and no aiter.
The kernels of `site/` take the place of sgl_kernel.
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
from tests.helpers.repos import read_files, write_files
from tests.helpers.tools import sh, tool

_HERE = Path(__file__).parent
_DEBIAN = ("base-files", "base-passwd", "bash", "dash", "coreutils", "util-linux")  # sglang runs lscpu
# For each release of sglang. 0.5.14 has the official image's Python and torch.
_CONDA = {
    "0.5.14": ("python=3.10", "pytorch=2.9.1=cpu_generic*", "torchvision=0.25.0=cpu*", "numpy=2.2.6", "pip"),
    "0.5.23": ("python=3.11", "pytorch=2.13.0=cpu_generic*", "torchvision=0.28.0=cpu*", "numpy=2.3.5", "pip"),
}
RELEASES = tuple(_CONDA)
_PYTHON, _CHECKOUT = "opt/venv", "sgl-workspace/sglang/python"
_SETTINGS = {
    "Env": [f"PATH=/{_PYTHON}/bin:/usr/bin:/bin", "LANG=C.UTF-8"],
    "Cmd": ["/bin/bash"],
    "WorkingDir": "/sgl-workspace",
    "Labels": {"org.opencontainers.image.description": "A test fixture for CPUs. It holds no ROCm."},
}


def _requirements_file(release):
    return _HERE / f"requirements-{release}.txt"


def _site(release):
    return f"{_PYTHON}/lib/{_CONDA[release][0].replace('=', '')}/site-packages"


def _linux(root, work, release):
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


def _python_and_torch(root, work, release):
    create = [tool("micromamba"), "create", "-q", "-y", "-c", "conda-forge", "-p", root / _PYTHON]
    sh(*create, f"--relocate-prefix=/{_PYTHON}", "--always-copy", *_CONDA[release])


def _pip(root, *arguments):
    sh(root / _PYTHON / "bin/python", "-I", "-m", "pip", *arguments)


def _requirements(root, work, release):
    _pip(root, "install", "-q", "--no-deps", "--only-binary=:all:", "-r", _requirements_file(release))


def _sglang(root, work, release):
    """As `pip install -e` leaves it, with the bytecode that a first import writes."""
    with zipfile.ZipFile(releases.sglang_wheel(release)) as wheel:
        for name in wheel.namelist():
            wheel.extract(name, root / (_site(release) if ".dist-info/" in name else _CHECKOUT))
    write_files(root / _site(release), {f"__editable__.sglang-{release}.pth": f"/{_CHECKOUT}\n"})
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


def _make(layout, release):
    (layout / "blobs/sha256").mkdir(parents=True)
    steps, layers, seen = (_linux, _python_and_torch, _requirements, _sglang), [], set()
    with tempfile.TemporaryDirectory(dir=layout) as name:
        root = Path(name, "root")
        root.mkdir()
        for step in steps:
            step(root, Path(name, "work"), release)
            paths = _paths_in(root)
            layers.append(_add_layer(layout, root, paths - seen))
            seen = paths
    (layout / "layers.json").write_text(json.dumps(layers))


def _write_image(layout, layers):
    config = {
        "architecture": "amd64",
        "os": "linux",
        "created": "2026-01-01T00:00:00Z",
        "config": _SETTINGS,
        "rootfs": {"type": "layers", "diff_ids": [diff_id for _, diff_id in layers]},
        "history": [{"created_by": "tests/e2e/serving_base.py"} for _ in layers],
    }
    manifest = {
        "schemaVersion": 2,
        "mediaType": OCI_TYPES[0],
        "config": add_blob(layout, OCI_TYPES[1], json.dumps(config).encode()),
        "layers": [descriptor for descriptor, _ in layers],
    }
    write_index(layout, [add_blob(layout, OCI_TYPES[0], json.dumps(manifest).encode())])


def serving_base(release, folder):
    """The base, as an `oci:` reference to a new folder. Only the kernels' layer is made anew each time."""
    kind = f"serving-base-{release}"
    key = content_key(sha256_file(Path(__file__)), sha256_file(_requirements_file(release)))[:16]
    for older in (releases.SHARED_CACHE / kind).glob("[!.]*"):
        if older.name != key:
            shutil.rmtree(older)
    kept = releases.CONTEXT.cache.folder(kind, key, lambda layout: _make(layout, release))

    layout, root = folder / "layout", folder / "root"
    shutil.copytree(kept / "blobs", layout / "blobs", copy_function=os.symlink)
    kernels = {name: data for name, data in read_files(_HERE / "site").items() if "__pycache__" not in name}
    write_files(root / _site(release), kernels)
    top = _add_layer(layout, root, _paths_in(root))
    _write_image(layout, [*json.loads((kept / "layers.json").read_text()), top])
    return f"oci:{layout}"
