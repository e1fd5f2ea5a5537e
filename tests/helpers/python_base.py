"""A toy base that has a Python with packages, and wheels to install into it."""

import base64
import gzip
import hashlib
import io
import tarfile
import zipfile

from tests.helpers.images import Folder, Link, Program, under

SITE = "opt/venv/lib/python3.10/site-packages"
SETTINGS = {"Env": ["PATH=/opt/venv/bin:/usr/bin"]}


def _metadata(name, version, requires):
    lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    return "\n".join([*lines, *(f"Requires-Dist: {line}" for line in requires), ""])


def _with_record(files, folder):
    def row(name, text):
        digest = base64.urlsafe_b64encode(hashlib.sha256(text.encode()).digest()).decode().rstrip("=")
        return f"{name},sha256={digest},{len(text)}\n"

    return {**files, f"{folder}/RECORD": "".join(row(*pair) for pair in files.items()) + f"{folder}/RECORD,,\n"}


def installed(name, version, files=None, requires=()):
    folder = f"{name}-{version}.dist-info"
    files = {f"{name}/__init__.py": f"version = '{version}'\n"} if files is None else files
    inside = _with_record({**files, f"{folder}/METADATA": _metadata(name, version, requires)}, folder)
    return {
        f"{SITE}/{path}".replace("lib/python3.10/site-packages/../../../", ""): text for path, text in inside.items()
    }


def write_wheel(folder, name, version, files=None, requires=(), tag="py3-none-any", scripts=""):
    info = f"{name}-{version}.dist-info"
    files = {
        **({f"{name}/__init__.py": f"version = '{version}'\n"} if files is None else files),
        f"{info}/METADATA": _metadata(name, version, requires),
        f"{info}/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n",
        f"{info}/entry_points.txt": f"[console_scripts]\n{scripts}\n",
    }
    folder.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(file := folder / f"{name}-{version}-{tag}.whl", "w") as archive:
        for path, text in _with_record(files, info).items():
            archive.writestr(zipfile.ZipInfo(path), text)
    return file


def python_layer():
    old = {"words/__init__.py": "version = '1.0'\n", "words/gone/old.py": "", "../../../bin/old-words": "#!"}
    return {
        "opt/venv": Folder(0o775, 7),
        "opt/venv/pyvenv.cfg": "include-system-site-packages = false\n",
        "opt/venv/bin/python3": Link("/usr/bin/python3.10"),
        "usr/bin/python3.10": Program(""),
        "lib": Link("usr/lib"),
        "usr/lib/x86_64-linux-gnu/libc.so.6": "GLIBC_2.17\0GLIBC_2.35\0",
        **installed("words", "1.0", old),
        **under(
            SITE, {"words/__pycache__/__init__.cpython-310.pyc": "", "words/gone/__pycache__/old.cpython-310.pyc": ""}
        ),
        **installed("torch", "2.9.1+rocm7.2"),
        **installed("pytorch_triton_rocm", "3.5.1", {"triton/__init__.py": ""}),
        **installed("helper", "1.0", requires=["nvidia-cublas"]),
        **installed("reader", "1.0", requires=["words<2"]),
    }


def flattened(built):
    """The files that a container sees, by the OCI rules and with no code under test."""
    files = {}
    for layer in built.manifest["layers"]:
        with tarfile.open(fileobj=io.BytesIO(gzip.decompress(built.blob(layer)))) as archive:
            members = archive.getmembers()
            for folder, _, name in (member.name.rpartition("/") for member in members):
                if name.startswith(".wh."):
                    gone = folder if name == ".wh..wh..opq" else f"{folder}/{name[4:]}"
                    files = {path: data for path, data in files.items() if not f"{path}/".startswith(f"{gone}/")}
            files |= {
                m.name: archive.extractfile(m).read().decode("latin-1")
                for m in members
                if m.isfile() and "/.wh." not in m.name
            }
    return files


def inside(files, folder):
    return {path.removeprefix(f"{folder}/"): text for path, text in files.items() if path.startswith(f"{folder}/")}


def stage(built, name):
    """A row of the build's report, as text."""
    rows = (row for row in built.report["stages"] if row["name"] == name)
    return "\n".join(line for row in rows for line in (f"{row['status']}: {row['summary']}", *row["details"]))


def layer_check(toy, built):
    checks = toy.run("verify", f"oci:{built.layout}", "--json", code=3).json["checks"]
    return next(f"{check['result']}: {check['detail']}" for check in checks if check["name"] == "layer")
