import json
import os
import subprocess
import threading
from pathlib import Path

import pytest

from builder.oci.engine.ssh import parse_ssh
from tests.helpers.bisecting import bisect, grow
from tests.helpers.cli import COMMAND
from tests.helpers.repos import write_files
from tests.helpers.ssh import real_sshd
from tests.helpers.tools import eventually


@pytest.fixture
def nodes(tmp_path, monkeypatch, docker):
    """Two addresses that reach this machine's engine through a real sshd."""
    with real_sshd(tmp_path / "sshd") as programs:
        monkeypatch.setenv("PATH", f"{programs}{os.pathsep}{os.environ['PATH']}")
        yield [f"ssh://node-{name}{docker.host.removeprefix('unix://')}" for name in "ab"]


def runners(*urls):
    return [f"--runner={url}" for url in urls]


def serving(docker):
    return [container for container in docker.containers() if container["Ports"]]


def test_smoke_serves_two_profiles_on_two_nodes_and_goes_on_without_a_dead_one(scripted_toy, nodes, amd_gpu, tmp_path):
    toy = scripted_toy
    write_files(tmp_path, {"sshd/models/hub/seen": "the node's own weights"})
    toy.set(
        profiles={**toy.recipe["profiles"], "plain": {"tp": 4}},
        env={"BEFORE": "print(open(os.environ['HF_HUB_CACHE'] + '/seen').read())"},
    )
    toy.build()
    where = runners("ssh://node-gone", *nodes)
    result = toy.run("smoke", "--profile", "fast", "--profile", "plain", *where, "--out", "out", "--json")
    servers = result.json["settings"]["servers"]
    assert {"fast-depth-4", "fast-depth-5", "plain-no-speculation"} <= servers.keys()
    assert {server["worker"] for server in servers.values()} == set(nodes)
    assert "cannot reach ssh://node-gone" in result.err
    assert "the node's own weights" in Path("out/fast-depth-4.log").read_text()


def test_a_connection_that_breaks_under_a_server_is_no_verdict(scripted_toy, docker, nodes, amd_gpu, monkeypatch):
    scripted_toy.set(profiles={"slow": {}}, env={"SCRIPT": json.dumps({"first_token_seconds": 0.3})})
    scripted_toy.build()
    monkeypatch.setenv("DOCKER_HOST", nodes[0])

    def break_it():
        eventually(lambda: any("Load weight" in log.read_text() for log in Path("out").glob("no-speculation.log")))
        subprocess.run(["pkill", "-f", f"ssh -F {scripted_toy.folder}/"])

    threading.Thread(target=break_it, daemon=True).start()
    result = scripted_toy.run("smoke", "--out", "out", "--json")
    assert result.json["verdict"] == "pass" and "trying again" in result.err


def test_a_command_gets_each_candidate_in_its_workers_engine(toy, docker, nodes):
    start, commits = toy.sglang.head, grow(toy.sglang, 5, culprit=3)
    test = 'echo "$DOCKER_HOST $DAYZERO_IMAGE" >> given; sleep 0.3; ! grep -rq fault $DAYZERO_SGLANG_DIR'
    assert bisect(toy, start, "main", *runners(*nodes), "--run", test)["first_bad"] == commits[3]
    hosts, images = zip(*(line.split() for line in Path("given").read_text().splitlines()), strict=True)
    assert set(hosts) == set(nodes)
    assert set(images) == {tag for image in docker.images() for tag in image["RepoTags"]}


def test_after_kill_9_the_remote_container_is_removed(scripted_toy, docker, nodes):
    scripted_toy.set(profiles={"cpu": {"args": ["--device=cpu"]}}, env={"BEFORE": "__import__('time').sleep(600)"})
    scripted_toy.build()
    running = subprocess.Popen([*COMMAND, "smoke", *runners(nodes[0]), "--workspace", scripted_toy.root])
    eventually(lambda: serving(docker))
    running.kill()
    running.wait()
    eventually(lambda: not docker.containers())


@pytest.mark.parametrize(
    ("url", "arguments", "socket"),
    [
        ("ssh://Node1", ["--", "Node1"], "/var/run/docker.sock"),
        ("ssh://me@[::1]:22/run/podman/podman.sock", ["-l", "me", "-p", "22", "--", "::1"], "/run/podman/podman.sock"),
    ],
)
def test_addresses(url, arguments, socket):
    assert parse_ssh(url) == (arguments, socket)


def test_weights_on_a_node_are_hashed_there(scripted_toy, nodes, amd_gpu, tmp_path):
    write_files(tmp_path, {f"{copy}/{name}": name for copy in "ab" for name in ("config.json", "model.safetensors")})
    scripted_toy.set(model=str(tmp_path / "a"), profiles={"plain": {"tp": 4}})
    scripted_toy.build()
    report = scripted_toy.run("smoke", "--model-path", tmp_path / "b", *runners(nodes[0]), "--json").json
    assert report["release"]["ready"] and report["weights"]["matches"] == str(tmp_path / "a")
