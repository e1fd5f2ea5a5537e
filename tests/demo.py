"""`nox -s demo [-- RELEASE]`: from a build to a published candidate, with real sglang speculating on the CPU.

The base is a fixture that holds no ROCm, so nothing here says anything about a GPU. The first run makes it, in minutes.
"""

import sys
import tempfile
from pathlib import Path

import pytest

from tests.e2e.scenario import scenario_in
from tests.e2e.serving_base import RELEASES


def walk(scenario):
    scenario.build()
    with scenario.served("cpu-speculation") as (name, url):
        scenario.ask(url)
        scenario.run("docker", "exec", name, "/dayzero/overlay", "check")
    scenario.smoke()
    scenario.bench()
    scenario.evaluate()
    candidate, _ = scenario.publish()
    scenario.run("docker", "pull", candidate)
    scenario.dayzero("verify", candidate)
    with scenario.deployed(candidate, "cpu-speculation") as (url, key, _):
        scenario.chat(url, key)
        scenario.chat(url)


release = sys.argv[1] if sys.argv[1:] else RELEASES[0]
if release not in RELEASES:
    sys.exit(f"the demo has no base for sglang {release}; choose from {', '.join(RELEASES)}")
print(__doc__, flush=True)
try:
    with tempfile.TemporaryDirectory() as folder, scenario_in(Path(folder), release) as scenario:
        walk(scenario)
except (pytest.skip.Exception, pytest.fail.Exception) as lacking:
    sys.exit(f"the demo cannot run: {lacking}")
print("\nA release tag needs the GPU gate: `dayzero smoke --image` on a GPU node, then `dayzero promote`.")
