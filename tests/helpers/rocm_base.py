"""A stand-in for the source method's base. pip and setuptools are the real, pinned wheels; the other packages are empty."""

import io
import re
import sys
import zipfile

from builder.support.files import content_key
from tests.helpers import releases
from tests.helpers.images import under
from tests.helpers.scripted_image import runnable_layout
from tests.helpers.tools import PROJECT, sh

_REAL = ("pip=", "setuptools=")
_TORCH = """from types import SimpleNamespace as S
__version__, version, cuda = "2.9.1+rocm", S(hip="7.2"), S(is_available=lambda: False)
"""
# As triton/runtime/driver.py: with no GPU there is no driver until one is set.
_TRITON = """from types import SimpleNamespace as S
class Drivers:
    def set_active(self, driver):
        self.active = driver
    def __getattr__(self, name):
        raise RuntimeError("0 active drivers ([]). There should only be one.")
runtime = S(driver=Drivers())
"""


def dockerfile_pins():
    return re.findall(r"[\w-]+==[\d.]+", (PROJECT / "dockerfiles/source.Dockerfile").read_text())


def _real_wheels():
    pins = [pin for pin in dockerfile_pins() if pin.startswith(_REAL)]

    def download(folder):
        sh(sys.executable, "-m", "pip", "download", "-q", "--only-binary=:all:", "--dest", folder, *pins)

    folder = releases.CONTEXT.cache.folder("build-tools", content_key(pins, sys.version), download)
    return {wheel.name: wheel.read_bytes() for wheel in folder.iterdir()}


def _distribution(name, version, code="", requires=""):
    info = f"{name}-{version}.dist-info"
    files = {
        **({f"{name}/__init__.py": f"__version__ = {version!r}\n{code}"} if code else {}),
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{requires}",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    return files | {f"{info}/RECORD": "".join(f"{path},,\n" for path in [*files, f"{info}/RECORD"])}


def _wheel(name, version, code=""):
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        for path, text in _distribution(name, version, code).items():
            archive.writestr(path, text)
    return {f"{name}-{version}-py3-none-any.whl": data.getvalue()}


def rocm_like_base(folder, python_rootfs, labels, extra=None):
    site = sh(sys._base_executable, "-I", "-c", "import sysconfig; print(sysconfig.get_paths()['purelib'])").strip()
    installed = _distribution("torch", "2.9.1+rocm", _TORCH, "Requires-Dist: triton==3.5.1+rocm\n")
    installed |= _distribution("triton", "3.5.1+rocm", _TRITON)
    wheels = _real_wheels() | _wheel("needed", "1") | _wheel("needed", "2")
    for name, version in (pin.split("==") for pin in dockerfile_pins() if not pin.startswith(_REAL)):
        wheels |= _wheel(name.replace("-", "_"), version, _TRITON if name == "triton" else "")
    files = {
        **under(site.lstrip("/"), installed),
        **under("wheels", wheels),
        "opt/rocm/share/amd_smi/setup.py": "import setuptools; setuptools.setup(name='amdsmi', version='26')",
        **(extra or {}),
    }
    return runnable_layout(folder, python_rootfs, [files], labels, PIP_NO_INDEX="1", PIP_FIND_LINKS="/wheels")
