"""Random sequences of edits, builds, smoke, publish, promote and verify on three machines, against a small model of the rule."""

import json
import os
import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import requests

from builder import api
from builder.cli.main import main
from builder.support.cache import Cache
from builder.support.context import Context
from tests.helpers.instant_gpu import InstantGpu

SEEDS = int(os.environ.get("DAYZERO_TEST_SEEDS", 6))
FLAGS = {
    "": [],
    "stricter": ["--long-context=900"],
    "slow steps": ["--max-step-ms=1e9"],
    "no context": ["--long-context=0"],
    "one client": ["--soak-clients=1"],
    "untuned": ["--allow-untuned"],
    "other weights": ["--model-path=other/weights"],
    "other manifest": ["-m", "other"],
}
MACHINES = "ABC"  # the first has the workspace
COUNTING = ("", "stricter")
FAILABLE = ("known-answers", "long-context")


def parts_of(server, is_gated, is_soaked):
    return {f"{server}/{part}" for part in [*FAILABLE, *["gated"] * is_gated, *["soak"] * is_soaked]}


def servers(profiles, depths):
    """In the order in which they start, each with whether it is gated and whether it is soaked."""
    gated = depths or [4, 5]
    soaked = 5 if 5 in gated else max(gated)
    fast = [(f"fast/depth-{depth}", True, depth == soaked) for depth in gated]
    fast += [("fast/depth-3", False, False), ("fast/no-speculation", False, False)]
    of = {"fast": fast, "plain": [("plain/no-speculation", True, True)]}
    return [server for profile in profiles or of for server in of[profile]]


NEEDED = {"kernel"}.union(*(parts_of(*server) for server in servers([], [])))


@dataclass(frozen=True)
class Ran:
    time: int
    flag: str
    passed: frozenset
    failed: str | None
    file: str


def has_failure(runs):
    def ends(later, failure):
        if later.time <= failure.time or failure.failed not in later.passed:
            return False
        was_stricter = failure.flag == "stricter" and failure.failed.endswith("long-context")
        return later.flag == failure.flag or (later.flag in COUNTING and not was_stricter)

    return not all(any(ends(later, run) for later in runs) for run in runs if run.failed)


def allows(runs):
    shown = set().union(*(run.passed for run in runs if run.flag in COUNTING))
    return shown >= NEEDED and not has_failure(runs)


def expected(served, failing, lost_at):
    """What passes in a full run, and what fails."""
    if failing == "kernel":
        return set(), failing
    names = [name for name, *_ in served]
    reached = served[: names.index(lost_at)] if lost_at in names else served
    passed = {"kernel"}.union(*(parts_of(*server) for server in reached))
    if lost_at in ("fast/depth-3", "fast/no-speculation") and lost_at in names:  # nothing to compare with
        passed -= {f"{name}/gated" for name in names if name.startswith("fast/")}
    if failing not in passed:
        return passed, None
    return passed - {failing, f"{failing.rpartition('/')[0]}/soak"}, failing


class World:
    def __init__(self, toy, registry, monkeypatch, capsys, seed):
        self.rng, self.gpu, self.monkeypatch, self.capsys = (
            random.Random(seed),
            InstantGpu(monkeypatch),
            monkeypatch,
            capsys,
        )
        self.toy, self.registry, self.repository = toy, registry, f"image{seed}"
        self.name, self.story = f"{registry.host}/{self.repository}", []
        self.local, self.attached, self.history = {machine: set() for machine in MACHINES}, set(), []
        self.verdicts, self.refused_as_stale = [], 0
        self.patch = toy.patches / "0001-fix.patch"
        self.gated_patch = self.built_patch = self.patch.read_bytes()

    def cache_of(self, machine):
        return self.toy.folder / f"cache-{self.repository}-{machine}"

    def attach_failures(self, machine):
        if has_failure(self.local[machine]):
            self.attached |= {run for run in self.local[machine] if run.failed}

    def run(self, machine, *words):
        self.monkeypatch.setenv("DAYZERO_CACHE", str(self.cache_of(machine)))
        code = main([*words, "--workspace", str(self.toy.root), "--json"])
        self.story.append(f"{machine}: {' '.join(words)} -> {code} {vars(self.gpu) if words[0] == 'smoke' else ''}")
        return code, json.loads(self.capsys.readouterr().out)

    def smoke(self, machine, time):
        rng, gpu = self.rng, self.gpu
        flag, quick = rng.choice([*FLAGS, *[""] * 10]), rng.random() < 0.1
        profiles = rng.choice([[], [], [], ["fast"], ["plain"], ["plain", "fast"]])
        depths = [] if "plain" in profiles else rng.choice([[], [], [], [], [4], [5], [6]])
        served = servers(profiles, depths)
        gpu.failing = rng.choice([None] * 7 + ["kernel"] + [f"{rng.choice(served)[0]}/{kind}" for kind in FAILABLE])
        gpu.lost_at = rng.choice([None] * 10 + ["machine", rng.choice(served)[0]])
        if gpu.lost_at and gpu.lost_at.startswith("fast/depth-") and gpu.lost_at != "fast/depth-3":
            gpu.lost_at = served[0][0]
        words = [*FLAGS[flag], *(f"--profile={p}" for p in profiles), *(f"--depth={d}" for d in depths)]
        out = f"{self.repository}-{time}"
        code, report = self.run(
            machine, "smoke", f"--image={self.name}:1-candidate", *words, *["--quick"] * quick, f"--out={out}"
        )
        if gpu.lost_at == "machine":
            assert code == 3
            return
        passed, failed = expected([] if quick else served, gpu.failing, gpu.lost_at)
        ran = Ran(
            time, "" if quick and flag != "other manifest" else flag, frozenset(passed), failed, f"{out}/smoke.json"
        )
        self.local[machine].add(ran)
        self.history.append(ran)
        assert (code == 1) == bool(failed)
        assert report["release"]["counts"] == (ran.flag in COUNTING)
        assert report["release"]["ready"] == allows(self.local[machine] | self.attached)
        self.attach_failures(machine)

    def release(self, machine, time):
        carried = self.rng.sample(self.history, min(len(self.history), self.rng.choice([0, 0, 1])))
        self.local[machine] |= set(carried)
        candidate, reports = f"{self.name}:1-candidate", [f"--report={run.file}" for run in carried]
        words = self.rng.choice(
            [["promote", candidate, f"--tag=v{time}"], ["publish", f"{self.name}:v{time}", f"--image={candidate}"]]
        )
        known = self.local[machine] | self.attached
        code, _ = self.run(machine, *words, *reports)
        assert (code, f"v{time}" in self.tags()) == ((0, True) if allows(known) else (1, False))
        self.attach_failures(machine)
        self.attached = known if code == 0 else self.attached
        self.verdicts.append(code)

    def edit_and_publish(self, _, time):
        """The workspace's latest build, after an edit that may or may not have been built."""
        edited = self.gated_patch.replace(b"'patched'", b"'edited'")
        broken = self.gated_patch.replace(b"-line_10 = 10", b"-line_10 = 0")
        self.patch.write_bytes(patch := self.rng.choice([self.gated_patch, self.gated_patch, edited, broken]))
        options = self.rng.choice([None, [], [], ["--sglang", str(self.toy.sglang.path)]])
        if options is not None and self.run("A", "build", "toy", *options)[0] == 0:
            self.built_patch = None if options else patch
        known = self.local["A"] | self.attached
        code, said = self.run("A", "publish", f"{self.name}:v{time}", "toy")
        is_stale = self.built_patch != patch
        is_released = not is_stale and patch == self.gated_patch and allows(known)
        assert (code, f"v{time}" in self.tags()) == ((0, True) if is_released else (1, False))
        assert is_stale == ("does not match the workspace" in str(said))
        assert not is_released or said["digest"] == self.digest
        if not is_stale and patch == self.gated_patch:
            self.attach_failures("A")
        self.attached = known if is_released else self.attached
        self.refused_as_stale += is_stale

    def share_at_once(self, _, time):
        def share(machine):
            context = Context(Cache(self.cache_of(machine)))
            api.publish(f"{self.name}:1", f"{self.name}:1-candidate", candidate=True, context=context)

        self.story.append("all: publish --candidate, at once")
        with ThreadPoolExecutor(len(MACHINES)) as pool:
            list(pool.map(share, MACHINES))
        self.attached = self.attached.union(*self.local.values())

    def share(self, machine, time):
        assert self.run(machine, "publish", f"{self.name}:1", "--candidate", f"--image={self.name}:1-candidate")[0] == 0
        self.attached |= self.local[machine]

    def tags(self):
        return requests.get(f"http://{self.registry.host}/v2/{self.repository}/tags/list").json()["tags"]

    def play(self):
        self.digest = self.run("A", "build", "toy")[1]["digest"]
        assert self.run("A", "publish", f"{self.name}:1", "toy", "--candidate")[0] == 0
        moves = [*[self.smoke] * 5, *[self.release] * 3, self.share, self.share_at_once, *[self.edit_and_publish] * 2]
        for time in range(24):
            self.rng.choice(moves)(self.rng.choice(MACHINES), time)
        self.patch.write_bytes(self.gated_patch)
        _, verified = self.run("D", "verify", f"{self.name}@{self.digest}", "-m", "toy")
        (row,) = [check for check in verified["checks"] if check["name"] == "smoke"]
        assert (row["result"] == "pass") == allows(self.attached)


def test_no_release_is_made_that_the_model_forbids_and_none_refused_that_it_allows(toy, registry, monkeypatch, capsys):
    toy.set(profiles={"plain": {"tp": 4}, **toy.recipe["profiles"]}, smoke={**toy.recipe["smoke"], "long_context": 80})
    verdicts, refused_as_stale = [], 0
    Path(toy.root / "manifests/other.toml").write_text('extends = "toy"\nmodel = "other/model"\n')
    for seed in range(SEEDS):
        world = World(toy, registry, monkeypatch, capsys, seed)
        try:
            world.play()
        except AssertionError:
            print(f"seed {seed}", *world.story, sep="\n")
            raise
        verdicts += world.verdicts
        refused_as_stale += world.refused_as_stale
    assert refused_as_stale
    assert min(verdicts.count(0), verdicts.count(1)) >= SEEDS, "the sequences try too little of one side"
