"""Captures sglang's real kernels on any CUDA or ROCm GPU, bakes them with `dayzero build`, and times a start with each.

usage: python -m tests.gpu.baked_kernels UNPACKED_WHEEL_OF_SGLANG_0_5_14
It needs dayzero's requirements, torch, Triton, apache-tvm-ffi and a GPU compiler, and no engine. It unpacks the layer
into /dayzero for the time of its run, so use a container that you throw away.
"""

import gzip
import io
import json
import os
import shutil
import site
import sys
import tarfile
import tempfile
from pathlib import Path

from builder.image.kernels.files import NOT_BAKED, kernels_in, unpack
from builder.runners import kernel_folders
from builder.runners.kernel_caches import with_kernels_in
from tests.benchmarks.measuring import missed, show
from tests.helpers.images import Folder, make_layout
from tests.helpers.kernels import pin_capture
from tests.helpers.repos import write_files
from tests.helpers.tools import sh
from tests.helpers.toy import Toy, base_layer

RUNS = 3
# The package's own start-up imports the whole server; these kernels need only these names of it.
_AROUND_THE_KERNELS = {
    "__init__.py": "",
    "utils.py": "def is_in_ci():\n    return False\n",
    "srt/utils.py": "import torch\nis_hip = lambda: bool(torch.version.hip)\nis_cuda = lambda: not is_hip()\n"
    "is_gfx95_supported = lambda: is_hip() and 'gfx95' in torch.cuda.get_device_properties(0).gcnArchName\n",
}


def start(folder, start_with):
    """The parts' times and results, and what was compiled. Each start has a new home, as a container has."""
    caches, home = (tempfile.mkdtemp(dir=folder) for _ in range(2))
    env = {**os.environ, "HOME": home, "PATH": f"{folder}/venv/bin:{os.environ['PATH']}"}
    command = ["python3", str(Path(__file__).with_name("sglang_kernels.py")), str(folder)]
    report = json.loads(sh(*with_kernels_in(caches, command, start_with), env=env).splitlines()[-1])
    kernel_folders.pack(caches, archive := io.BytesIO())
    return report, unpack(archive.getvalue(), caches)


def bake(folder, compiled):
    toy = Toy(folder / "toy")
    toy.set(base={"image": make_layout(folder / "base", [{compiled.site[1:]: Folder()}, base_layer()])})
    pin_capture(toy, compiled.files, compiled.site)
    built = toy.build()
    with tarfile.open(fileobj=io.BytesIO(gzip.decompress(built.blob(built.manifest["layers"][-2])))) as layer:
        layer.extractall("/", [member for member in layer if member.isfile()], filter="data")


def run(folder, package):
    for part in ("jit_kernel", "srt/layers/attention/triton_ops"):
        shutil.copytree(package / part, folder / "sglang" / part)
    write_files(folder / "sglang", _AROUND_THE_KERNELS)
    sh(sys.executable, "-m", "venv", "--without-pip", folder / "venv")
    write_files(next(folder.glob("venv/lib/*/site-packages")), {"outside.pth": "\n".join(site.getsitepackages())})
    colds = [start(folder, "capture") for _ in range(RUNS)]
    bake(folder, colds[0][1])
    bakeds = [start(folder, "image") for _ in range(RUNS)]
    captured = [kernel for kernel in kernels_in(colds[0][1].files) if kernel.cache != NOT_BAKED]
    left = sorted({kernel for _, compiled in bakeds for kernel in kernels_in(compiled.files)})
    show("kernels captured", f"{len(captured)}, of {', '.join(sorted({kernel.cache for kernel in captured}))}")
    again = [str(kernel) for kernel in left if kernel.cache != NOT_BAKED]
    show("compiled with the layer", again, "none", not again)
    show("graphs that inductor traced again", len(left) - len(again))
    for part in colds[0][0]:
        cold, baked = (sorted(report[part][0] for report, _ in runs)[RUNS // 2] for runs in (colds, bakeds))
        figure = f"{cold:.2f} s cold, {baked:.2f} s baked, {cold / baked:.1f} times"
        show(f"first calls: {part}", figure, *(("10 times", cold >= 10 * baked) if part == "attention" else ()))
        results = {report[part][1] for report, _ in (*colds, *bakeds)}
        show(f"distinct results: {part}", len(results), "1", len(results) == 1)


if __name__ == "__main__":
    if os.path.exists("/dayzero"):
        sys.exit("this machine has a /dayzero of its own")
    with tempfile.TemporaryDirectory() as name:
        os.environ["DAYZERO_CACHE"] = f"{name}/cache"
        try:
            run(Path(name).resolve(), Path(sys.argv[1], "sglang"))
        finally:
            shutil.rmtree("/dayzero", ignore_errors=True)
    sys.exit(bool(missed))
