"""A small root file system that can run Python, and buildah set up to run it without a daemon."""

import importlib.metadata
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.helpers.images import tar_of_folder
from tests.helpers.tools import sh, tool

_UNUSED = shutil.ignore_patterns(
    "test", "tests", "site-packages", "dist-packages", "__pycache__", "idlelib", "tkinter", "config-*", "ensurepip",
    "_test*", "_tkinter*", "EXTERNALLY-MANAGED", "sitecustomize.py",
)  # fmt: skip
_PROGRAMS = ("sh", "env", "cp", "rm", "touch", "cat", "stat", "mv", "grep", "sleep", "ls", "sort", "awk", "head", "tr")


def python_layer(folder):
    """This interpreter with pip and setuptools, a shell, and the libraries that they load."""

    def inside(path):
        target = folder / str(path).lstrip("/")
        target.parent.mkdir(parents=True, exist_ok=True)
        return target

    python = Path(sys._base_executable).resolve()
    stdlib = Path(sysconfig.get_paths()["stdlib"])
    shutil.copytree(stdlib, inside(stdlib), ignore=_UNUSED)
    shutil.copy(python, inside(python))
    if not inside("/usr/bin/python3").exists():
        inside("/usr/bin/python3").symlink_to(python)
    programs = {name: shutil.which(name) for name in _PROGRAMS}
    for name, path in programs.items():
        shutil.copy(path, inside(f"/usr/bin/{name}"))
    inside("/bin/sh").symlink_to("/usr/bin/sh")
    binaries = [python, *programs.values(), *inside(stdlib).rglob("*.so")]
    listing = subprocess.run(["ldd", *binaries], capture_output=True, text=True).stdout
    for library in set(re.findall(r"(/\S+) \(0x", listing)):
        shutil.copy(library, inside(os.path.normpath(library)))
    site = sh(python, "-I", "-c", "import sysconfig; print(sysconfig.get_paths()['purelib'])").strip()
    for name in ("pip", "setuptools"):
        for file in importlib.metadata.files(name):
            if ".." not in file.parts and "__pycache__" not in file.parts:
                shutil.copy(file.locate(), inside(f"{site}/{file}"))
    inside("/etc/passwd").write_text("root:x:0:0::/root:/bin/sh\n")
    inside("/etc/group").write_text("root:x:0:\nvideo:x:44:\n")
    inside("/root/.profile").write_text("")
    inside("/root").chmod(0o700)
    inside("/tmp").mkdir(exist_ok=True)
    inside("/tmp").chmod(0o1777)
    return tar_of_folder(folder)


class Buildah:
    """`bin` holds a `buildah` that keeps all its state in one folder."""

    def __init__(self, folder):
        if os.geteuid() != 0:
            pytest.skip("buildah's chroot isolation needs root")
        real = Path(tool("buildah")).resolve()
        self.bin = folder / "bin"
        self.bin.mkdir(parents=True)
        (folder / "policy.json").write_text('{"default": [{"type": "insecureAcceptAnything"}]}')
        (folder / "registries.conf").write_text("")
        (folder / "containers.conf").write_text(
            '[containers]\ncgroups="disabled"\nnetns="host"\n'
            'default_ulimits=["nofile=20000:20000","nproc=4096:4096"]\n'
            f'[engine]\nhelper_binaries_dir=["{real.parents[1]}/lib/podman", "/usr/lib/podman"]\n'
            'cgroup_manager="cgroupfs"\nevents_logger="file"\nlock_type="file"\n'
            '[network]\nfirewall_driver="none"\n'
        )
        storage = shlex.join([str(real), "--storage-driver=vfs", f"--root={folder}/root", f"--runroot={folder}/run"])
        (self.bin / "buildah").write_text(
            "#!/bin/sh\n"
            f"export CONTAINERS_CONF={folder}/containers.conf CONTAINERS_REGISTRIES_CONF={folder}/registries.conf\n"
            'export BUILDAH_ISOLATION=chroot; command="$1"; shift\n'
            f'case "$command" in build|from|push|pull|commit) set -- --signature-policy={folder}/policy.json "$@";; esac\n'
            f'exec {storage} "$command" "$@"\n'
        )
        (self.bin / "buildah").chmod(0o755)

    def __call__(self, *arguments):
        return sh(self.bin / "buildah", *arguments).strip()

    def container(self, image):
        """A function that runs a command in a new container of the image."""
        name = self("from", "-q", "--tls-verify=false", image).splitlines()[-1]
        return lambda *command: self("run", name, "--", *command)
