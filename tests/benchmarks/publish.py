"""One patch changed, to the image in the registry: us, Docker, and crane, which only appends a ready tar.

All start from the same base in the same registry. Neither of the others runs proofs, so ours are off. Docker gets
its best case: the patched files ready made, one COPY, and a registry that has the base's layers under the target's name.
"""

import itertools
import json
import os
import shutil
import statistics
from collections import defaultdict

from tests.benchmarks.bases import base_in, filler, workspace_in
from tests.benchmarks.measuring import command, install_alone, show, timed
from tests.helpers.docker_engine import sandbox
from tests.helpers.images import SGLANG_AT, Built, tar_of
from tests.helpers.proxy import counting_relay
from tests.helpers.real_base import KERNEL
from tests.helpers.registry import real_registry
from tests.helpers.repos import write_files
from tests.helpers.tools import sh, tool

SGLANG_MEGABYTES = 13
ROUNDS, WARM_RUNS, SHORT_RUNS = 3, 2, 5
LAYER_MEGABYTES = 300
_edits = itertools.count()


class Contest:
    """The ways from an edit to the registry, on a base of one size."""

    def __init__(self, folder, workspace, program, registry, docker, megabytes):
        self.docker = docker
        self.folder, self.workspace, self.program, self.host = folder, workspace, program, registry.host
        self.base, self.target = f"base{megabytes}:1", f"image{megabytes}"
        whole, rest = divmod(megabytes - SGLANG_MEGABYTES, LAYER_MEGABYTES)
        below = (filler(size, f"{megabytes}-{index}") for index, size in enumerate([*[LAYER_MEGABYTES] * whole, rest]))
        registry.upload(base_in(folder / "base", below=below, labels=docker.labels), self.base)
        shutil.rmtree(folder / "base")
        built = Built(self.build_and_push()["layout"])
        self.size = sum(layer["size"] for layer in built.manifest["layers"][:-1])
        self.files = {
            name: built.read(name) for name, member in built.members.items() if member.isfile() and "/.wh." not in name
        }
        self.times = defaultdict(list)

    def _dayzero(self, *arguments):
        return json.loads(command(*arguments, "mine", "--workspace", self.workspace, "--json", program=self.program))

    def _edit_and_build(self, host, *options):
        patch = self.workspace / "patches/sglang/0001-guard-cuda-include.patch"
        original = patch.read_text()
        patch.write_text(original.replace("+#endif", f"+#endif  // {next(_edits)}"))
        report = self._dayzero("build", "--base", f"{host}/{self.base}", "--no-proofs", *options)
        patch.write_text(original)
        return report

    def build_and_push(self, host=None):
        host = host or self.host
        return self._edit_and_build(host, "--push", f"{host}/{self.target}:ours")

    def build_and_publish(self):
        built = self._edit_and_build(self.host)
        image = f"oci:{built['layout']}:{built['tag']}"
        self._dayzero("publish", "--candidate", "--image", image, f"{self.host}/{self.target}")

    def docker_build_and_push(self):
        changed = {**self.files, f"{SGLANG_AT}/{KERNEL}": f"// {next(_edits)}\n"}
        context = {f"files/{name}": data for name, data in changed.items()}
        write_files(self.folder / "context", {"Dockerfile": f"FROM {self.host}/{self.base}\nCOPY files /\n", **context})
        self.docker("build", "-q", "-t", f"{self.host}/{self.target}:docker", self.folder / "context")
        self.docker("push", "-q", f"{self.host}/{self.target}:docker")

    def crane(self):
        (layer := self.folder / "layer.tar").write_bytes(tar_of({**self.files, "edit": str(next(_edits))}))
        base, target = f"{self.host}/{self.base}", f"{self.host}/{self.target}:crane"
        sh(tool("crane"), "append", "-b", base, "-f", layer, "-t", target)

    def start_python(self):
        sh(self.program[0].with_name("python"), "-c", "import requests")

    def time_docker(self):
        """Cold is an engine with none of the base's layers."""
        for state in ["cold", *["warm"] * WARM_RUNS]:
            self.times[state].append(timed(self.docker_build_and_push))
            os.sync()  # or the next run pays for what this one wrote
        self.docker.clear()
        os.sync()

    def time_the_others(self):
        for way in (self.build_and_push, self.build_and_publish, self.crane, self.start_python):
            self.times[way.__name__].append(timed(way))

    def median(self, name):
        return statistics.median(self.times[name])

    def bytes_moved(self):
        with counting_relay(self.host) as (host, passed):
            self.build_and_push(host)
        return sum(passed)


def _report(contest, is_largest):
    ours, moved = contest.median("build_and_push"), contest.bytes_moved()
    label = f"a base of {contest.size / 10**6:.0f} MB: build --push"
    show(label, f"{ours:.3f} s, {moved / 1000:.0f} kB moved", "under 1 MB", moved < 10**6)
    for state, least in (("cold", 20 if is_largest else None), ("warm", 2)):
        seconds = contest.median(state)
        label = f"  docker build and push, {state}, on {contest.size / 10**6:.0f} MB"
        show(label, f"{seconds:.1f} s, {seconds / ours:.1f}x", least and f"{least}x", seconds / ours >= (least or 0))
    crane = contest.median("crane")
    label = f"  crane append, on {contest.size / 10**6:.0f} MB"
    show(label, f"{crane:.3f} s; we take {ours / crane:.1f}x that", "within 4x", ours <= 4 * crane)
    show("  Python, starting and importing requests", f"{contest.median('start_python'):.2f} s")
    show("  build, then publish with evidence", f"{contest.median('build_and_publish'):.2f} s")


def run(folder):
    sizes = sorted(map(int, os.environ.get("DAYZERO_TEST_BASE_MB", "150,1500").split(",")))
    workspace, program = workspace_in(folder), install_alone(folder / "venv")
    with real_registry(folder / "registry") as registry, sandbox(folder / "cache") as docker:
        contests = [Contest(folder, workspace, program, registry, docker, megabytes) for megabytes in sizes]
        # The tools and the sizes take turns, so that a machine whose speed drifts slows them all alike.
        for _ in range(ROUNDS):
            for contest in contests:
                contest.time_docker()
            for contest in contests * SHORT_RUNS:
                contest.time_the_others()
        for contest in contests:
            _report(contest, contest is contests[-1])
    growth = contests[-1].median("build_and_push") / contests[0].median("build_and_push")
    show("our time on the largest base, beside the smallest", f"{growth:.2f}x", "no growth: under 1.25x", growth < 1.25)
