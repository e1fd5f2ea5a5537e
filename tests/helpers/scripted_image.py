"""An image for the runners' tests: a real Python, whose sglang is the scripted server and whose GPU checks are canned."""

import functools
import gzip

from tests.helpers.images import Program, make_layout
from tests.helpers.tools import PROJECT
from tests.helpers.toy import base_layer

_HOME = "opt/scripted"
_SOURCES = [f"tests/helpers/{name}.py" for name in ("scripted_server", "scripted_model", "scripted_chat", "servers")]


def python_in_image(python, project):
    """A `python3`. QUICK holds the results that are not a pass; BEFORE is Python that a server runs first.

    A fetch of weights ends at once, with HUB_ERROR if that is set. A server stops if `ps` would show its key.
    """
    return f"""#!{python}
import contextlib, glob, json, os, runpy, sys
def serve(*module, **options):
    if "--api-key" in sys.argv:
        for file in glob.glob("/proc/[0-9]*/cmdline"):
            with contextlib.suppress(OSError):
                assert sys.argv[sys.argv.index("--api-key") + 1].encode() not in open(file, "rb").read(), "ps shows the key"
    exec(os.environ.get("BEFORE", ""), globals())
    sys.stdout.flush()
    os.chdir({str(project)!r})
    os.execv(sys.executable, [sys.executable, "-B", "-m", "tests.helpers.scripted_server", *sys.argv[3:]])
if sys.argv[1:3] == ["-m", "checks.in_image"]:
    print(request := open("request.json").read())
    results = {{name: ["pass", "canned"] for name in json.loads(request)["checks"]}}
    json.dump(results | json.loads(os.environ.get("QUICK", "{{}}")), open("results.json", "w"))
elif sys.argv[1:3] == ["-m", "sglang.launch_server"]:
    serve()
elif sys.argv[1:2] == ["-c"] and "run_module('sglang.launch_server'" in sys.argv[2]:
    runpy.run_module = serve
    exec(sys.argv[2])
elif "import huggingface_hub" in str(sys.argv):
    sys.exit(os.environ.get("HUB_ERROR"))
else:
    os.execv(sys.executable, [sys.executable, *sys.argv[1:]])
"""


@functools.lru_cache(maxsize=8)
def _packed(tar):
    return gzip.compress(tar, 1, mtime=0)


def runnable_layout(folder, python_rootfs, layers, labels, **env):
    settings = {
        "Env": [f"{name}={value}" for name, value in {"PATH": "/usr/bin:/bin", **env}.items()],
        "Labels": labels,
    }
    return make_layout(folder, [python_rootfs, *layers], settings=settings, compress=_packed)


def scripted_base(folder, python_rootfs, labels, top=None, more_layers=(), more_path=None):
    files = {f"{_HOME}/{name}": (PROJECT / name).read_bytes() for name in _SOURCES}
    files[f"{_HOME}/bin/python3"] = Program(python_in_image("/usr/bin/python3", f"/{_HOME}"))
    env = {"PATH": f"/{_HOME}/bin:/usr/bin:/bin", "PYTHONPATH": "/sgl-workspace/sglang/python:/sgl-workspace/aiter"}
    if more_path:
        env["PYTHONPATH"] += f":{more_path}"
    return runnable_layout(folder, python_rootfs, [*more_layers, files, top or base_layer()], labels, **env)
