"""The tests that would take CI past its time."""

import subprocess
import sys

from tests.benchmarks.measuring import show
from tests.helpers.tools import PROJECT


def run(folder):
    code = subprocess.run([sys.executable, "-m", "pytest", "-q", "-m", "long"], cwd=PROJECT).returncode
    show("the tests marked `long`", f"exit {code}", "all pass", code == 0)
