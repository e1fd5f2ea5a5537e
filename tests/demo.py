"""`nox -s demo`: the whole road on this machine's Docker, with real sglang and a small model on the CPU.

The base is a fixture that holds no ROCm, so nothing here says anything about a GPU. The first run makes it, in minutes.
"""

import sys
import tempfile
from pathlib import Path

import pytest

from tests.road.road import road_in


def walk(road):
    road.build()
    with road.served() as (name, url):
        road.ask(url)
        road.run("docker", "exec", name, "/dayzero/overlay", "check")
    road.smoke()
    road.try_speculation()
    road.bench()
    road.evaluate()
    candidate, _ = road.publish()
    road.run("docker", "pull", candidate)
    road.dayzero("verify", candidate)


print(__doc__, flush=True)
try:
    with tempfile.TemporaryDirectory() as folder, road_in(Path(folder)) as road:
        walk(road)
except (pytest.skip.Exception, pytest.fail.Exception) as lacking:
    sys.exit(f"the demo cannot run: {lacking}")
print("\nA release tag needs the GPU gate: `dayzero smoke --image` on a GPU node, then `dayzero promote`.")
