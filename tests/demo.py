"""`nox -s demo [-- RELEASE]`: from a build to a published candidate, with real sglang speculating on the CPU.

The base is a fixture that holds no ROCm, so nothing here says anything about a GPU. The first run makes it, in minutes.
"""

import sys
import tempfile
from pathlib import Path

import pytest

from tests.road.road import road_in
from tests.road.serving_base import RELEASES


def walk(road):
    road.build()
    with road.served("cpu-speculation") as (name, url):
        road.ask(url)
        road.run("docker", "exec", name, "/dayzero/overlay", "check")
    road.smoke()
    road.bench()
    road.evaluate()
    candidate, _ = road.publish()
    road.run("docker", "pull", candidate)
    road.dayzero("verify", candidate)


release = sys.argv[1] if sys.argv[1:] else RELEASES[0]
if release not in RELEASES:
    sys.exit(f"the demo has no base for sglang {release}; choose from {', '.join(RELEASES)}")
print(__doc__, flush=True)
try:
    with tempfile.TemporaryDirectory() as folder, road_in(Path(folder), release) as road:
        walk(road)
except (pytest.skip.Exception, pytest.fail.Exception) as lacking:
    sys.exit(f"the demo cannot run: {lacking}")
print("\nA release tag needs the GPU gate: `dayzero smoke --image` on a GPU node, then `dayzero promote`.")
