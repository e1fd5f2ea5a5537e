"""A failure is never lost: not among concurrent writers, and not on the machine that saw it."""

import json
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path

import pytest
import requests

from builder.oci.model import OCI_INDEX
from builder.oci.push import Pusher
from builder.oci.reference import parse_reference
from builder.oci.referrers import Attachment, attach, fallback_tag
from builder.oci.registry import RegistryStore
from builder.oci.stores import open_image
from builder.release.attached import REPORT_TYPE, attached_evidence
from tests.helpers.cli import COMMAND, dayzero
from tests.helpers.instant_gpu import InstantGpu
from tests.helpers.proxy import faulty_proxy, with_referrers_api
from tests.helpers.registry import log_in, real_registry
from tests.helpers.reports import as_option, need_in, report_on
from tests.helpers.tools import sh, tool

CHECK = "fast/depth-4/known-answers"
WRITERS = 8


@pytest.fixture
def gpu(monkeypatch):
    return InstantGpu(monkeypatch)


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Go on at another machine, which has a cache of its own."""
    return lambda name: monkeypatch.setenv("DAYZERO_CACHE", str(tmp_path / name))


@pytest.fixture
def candidate(toy, registry):
    """A published image with a full pass attached, so that only a failure keeps it from a release."""
    toy.digest = toy.build().digest
    toy.need = need_in(toy.digest)
    toy.run("publish", f"{registry.host}/image:1", "--candidate", *as_option(report_on(toy.need, toy.digest)))
    dayzero("promote", f"{registry.host}/image:1-candidate", "--dry-run")
    return f"{registry.host}/image:1-candidate"


def failure_of(toy):
    return as_option(report_on(toy.need, toy.digest, failing=[CHECK]), "failed.json")


def assert_no_other_machine_releases(candidate, machine, check=CHECK):
    machine("a third one")
    assert f"failed: {check}" in dayzero("promote", candidate, code=1).err


@pytest.mark.parametrize("has_api", [False, True])
@pytest.mark.parametrize("rounds", [4, pytest.param(50, marks=pytest.mark.long)])
def test_eight_writers_attach_to_one_digest_at_once_and_nothing_is_lost(toy, registry, context, rounds, has_api):
    name = toy.build("--push", f"{registry.host}/image:1").report["pushed"]
    subject, written = open_image(parse_reference(name), context).descriptor, set()
    with (
        with_referrers_api(registry.host, lambda m: m["artifactType"])
        if has_api
        else nullcontext(registry.host) as host
    ):
        target = parse_reference(f"{host}/image")

        def write(number):
            document = Attachment(REPORT_TYPE, "smoke.json", b'{"writer": %d}' % number)
            return attach(Pusher(target, context), subject, [document])[0]

        for first in range(0, rounds * WRITERS, WRITERS):
            with ThreadPoolExecutor(WRITERS) as pool:
                written |= set(pool.map(write, range(first, first + WRITERS)))
            assert {
                each.digest for each in attached_evidence(RegistryStore(target, context), subject.digest)
            } == written
            if not has_api:  # as other tools find them
                index = json.loads(sh(tool("crane"), "manifest", f"{host}/image:{fallback_tag(subject.digest)}"))
                assert {entry["digest"] for entry in index["manifests"]} == written
    assert len(written) == rounds * WRITERS


def test_a_writer_that_undoes_the_index_and_dies_loses_no_failure(toy, candidate, registry, machine):
    url = f"http://{registry.host}/v2/image/manifests/{fallback_tag(toy.digest)}"
    before = requests.get(url, headers={"Accept": OCI_INDEX}).content
    machine("the node")
    dayzero("publish", candidate, "--image", candidate, *failure_of(toy))
    requests.put(url, before, headers={"Content-Type": OCI_INDEX}).raise_for_status()
    assert_no_other_machine_releases(candidate, machine)


def test_a_pass_and_a_failure_that_are_published_at_once_both_arrive(toy, candidate, machine):
    runs = []
    for report in (failure_of(toy), as_option(report_on(toy.need, toy.digest, only="nothing"))):
        machine(f"for {report[1]}")
        runs.append(subprocess.Popen([*COMMAND, "publish", candidate, "--image", candidate, *report]))
    assert [run.wait() for run in runs] == [0, 0]
    assert_no_other_machine_releases(candidate, machine)


def test_a_promotion_that_is_refused_attaches_the_failure(toy, candidate, machine):
    failure = failure_of(toy)
    machine("another")
    dayzero("promote", candidate, *failure, "--dry-run", code=1)
    dayzero("promote", candidate, "--dry-run")
    dayzero("promote", candidate, *failure, code=1)
    assert_no_other_machine_releases(candidate, machine)


@pytest.mark.parametrize("is_named", [True, False])
def test_a_failed_gate_reaches_the_registry(toy, candidate, machine, gpu, is_named):
    gpu.failing = CHECK
    if is_named:
        machine("the node")
    said = toy.run("smoke", *(["--image", candidate] if is_named else []), code=1).out
    assert "the failure is attached to the image in" in said
    assert_no_other_machine_releases(candidate, machine)


def test_a_failure_is_attached_before_the_next_server_starts(toy, candidate, machine, gpu, monkeypatch):
    launched, seen = gpu.launched, []

    def look_first(*arguments, **options):
        command = [*COMMAND, "promote", candidate, "--dry-run"]
        seen.append(subprocess.run(command, env={"DAYZERO_CACHE": str(toy.folder / "third")}).returncode)
        return launched(*arguments, **options)

    monkeypatch.setattr("builder.gate.smoke.launched", look_first)
    gpu.failing, gpu.lost_at = CHECK, "Ctrl-C at fast/depth-5"
    dayzero("smoke", "--image", candidate, code=130)
    assert seen == [0, 1]


def test_a_failure_that_cannot_be_attached_has_its_own_exit_code_and_goes_with_the_next_run(
    toy, candidate, registry, machine, gpu
):
    is_read_only = True
    machine("the node")
    with faulty_proxy(
        registry.host, lambda request: "429" if is_read_only and request.command == "POST" else None
    ) as host:
        gpu.failing = CHECK
        result = dayzero("smoke", "--image", f"{host}/image:1-candidate", "--out", "out", code=4)
        assert "the failure is NOT attached" in result.out and "--candidate" in result.out
        assert json.loads(Path("out/smoke.json").read_text())["release"]["not_attached"]
        dayzero("promote", f"{host}/image:1-candidate", code=4)
        is_read_only, gpu.failing = False, None
        dayzero("smoke", "--quick", "--image", f"{host}/image:1-candidate")
    assert_no_other_machine_releases(candidate, machine)


def test_a_release_in_another_repository_heeds_the_candidates_failure(toy, candidate, registry, machine):
    failure = failure_of(toy)
    machine("the node")
    dayzero("promote", candidate, *failure, code=1)
    machine("cache")
    assert f"failed: {CHECK}" in toy.run("publish", f"{registry.host}/releases:1", code=1).err


def test_no_release_is_made_while_a_repository_that_holds_the_image_cannot_be_asked(toy, candidate, registry, tmp_path):
    with real_registry(tmp_path / "staging", "basic") as staging:
        log_in(tmp_path / "docker", staging.host)
        toy.run("publish", f"{staging.host}/image:1", "--candidate")
        log_in(tmp_path / "docker", "elsewhere")
        hint = toy.run("publish", f"{registry.host}/image:1", "--json", code=3).json["error"]["hint"]
    Path(hint.partition(" delete ")[2]).unlink()
    toy.run("publish", f"{registry.host}/image:1")


def test_a_score_under_the_floor_reaches_the_registry(scripted_toy, registry, machine, amd_gpu):
    toy = scripted_toy
    sums = [json.dumps({"question": f"What is {n} + 1?", "answer": n + 2}) for n in range(3)]
    (toy.root / "manifests/sums.jsonl").write_text("\n".join(sums))
    toy.set(eval={"data": "sums.jsonl", "shots": 0, "require": [{"floor": 0.9}]})
    toy.build()
    candidate = toy.run("publish", f"{registry.host}/image:1", "--candidate", "--json").json["ref"]
    assert "the failure is attached" in toy.run("eval", code=1).out
    assert_no_other_machine_releases(candidate, machine, "accuracy/")
