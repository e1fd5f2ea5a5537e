import itertools
import json
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from docker import APIClient

from builder.oci.engine.client import Engine
from builder.runners.container import remove_container
from builder.runners.kernel_caches import with_kernels_in
from builder.support.parallel import in_parallel
from tests.helpers.cli import COMMAND
from tests.helpers.gpus import write_gpus
from tests.helpers.models import hub_snapshot
from tests.helpers.repos import write_files
from tests.helpers.tools import eventually, sh

BENCH = ("bench", "--workload=single-stream", "--requests=1", "--input-tokens=5", "--output-tokens=5", "--out=out")
ON_CPU = {"cpu": {"args": ["--device", "cpu"]}}
READS_WEIGHTS = "print('weights:', open(sys.argv[sys.argv.index('--model-path') + 1] + '/model.safetensors').read())"


def served(toy, before, *options):
    """The log of a server that runs some Python first."""
    toy.set(profiles={"one": {"env": {"BEFORE": before}}})
    toy.build()
    toy.run(*BENCH, *options)
    return Path("out/one.log").read_text()


def test_a_server_gets_the_gpus_and_shared_memory_and_its_port_is_on_loopback(scripted_toy, amd_gpu, monkeypatch):
    start, seen = APIClient.start, []
    monkeypatch.setattr(
        APIClient, "start", lambda api, name: (start(api, name), seen.append(api.inspect_container(name)))
    )
    assert "in the group video: True" in served(scripted_toy, "print('in the group video:', 44 in os.getgroups())")
    ((host, ports),) = [(each["HostConfig"], each["NetworkSettings"]["Ports"]) for each in seen]
    assert ([device["PathOnHost"] for device in host["Devices"]], host["ShmSize"]) == (["/dev/full"], 32 << 30)
    assert [binding["HostIp"] for binding in ports["30000/tcp"]] == ["127.0.0.1"]


@pytest.mark.parametrize(
    ("engine", "annotations"), [("Podman Engine", {"run.oci.keep_original_groups": "1"}), ("Engine", None)]
)
def test_podman_is_asked_to_keep_the_users_groups(scripted_toy, amd_gpu, monkeypatch, engine, annotations):
    version, create, asked = APIClient.version, APIClient.create_container, []

    def create_and_note(api, *args, **options):
        if options.get("ports"):
            asked.append(options["host_config"].pop("Annotations", None))
        return create(api, *args, **options)

    monkeypatch.setattr(APIClient, "version", lambda *a, **k: {**version(*a, **k), "Components": [{"Name": engine}]})
    monkeypatch.setattr(APIClient, "create_container", create_and_note)
    served(scripted_toy, "")
    assert asked == [annotations]


def test_the_last_lines_of_a_crash_are_kept_when_the_followed_log_ends_short(scripted_toy, amd_gpu, monkeypatch):
    logs = APIClient.logs

    def first_chunk_alone(api, name, **options):
        return itertools.islice(logs(api, name, **options), 1) if options.get("follow") else logs(api, name)

    monkeypatch.setattr(APIClient, "logs", first_chunk_alone)
    scripted_toy.set(profiles={"one": {"env": {"BEFORE": "print('first'); print('the cause', end=''); sys.exit(1)"}}})
    scripted_toy.build()
    scripted_toy.run(*BENCH, code=1)
    assert Path("out/one.log").read_text() == "first\nthe cause"


def test_a_missing_device_is_no_verdict(scripted_toy, amd_gpu, monkeypatch):
    monkeypatch.setattr("builder.runners.container_settings.DEVICES", ("/dev/no-kfd",))
    scripted_toy.build()
    (check,) = scripted_toy.run("smoke", "--json", code=3).json["checks"]
    assert "/dev/no-kfd" in check["detail"]


@pytest.mark.parametrize("how", ["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "a link in HF_HOME"])
def test_weights_on_another_disk_are_not_fetched_again(scripted_toy, amd_gpu, tmp_path, monkeypatch, how):
    write_files(tmp_path, {"big: disk/weights": "already here", "models/token": ""})
    if how.isupper():
        monkeypatch.setenv(how, "big: disk")
    else:
        (tmp_path / "models/hub").symlink_to(tmp_path / "big: disk")
    assert "already here" in served(scripted_toy, "print(open(os.environ['HF_HUB_CACHE'] + '/weights').read())")


@pytest.mark.parametrize("spelled", ["{snapshot}", "hub/models--team--model/snapshots/revision/", "./link", "~/link"])
def test_a_models_folder_is_whole_in_the_container(scripted_toy, amd_gpu, tmp_path, monkeypatch, spelled):
    snapshot = hub_snapshot(tmp_path / "hub")
    (tmp_path / "link").symlink_to(snapshot)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert "weights: real" in served(scripted_toy, READS_WEIGHTS, "--model-path", spelled.format(snapshot=snapshot))


def test_a_models_folder_that_is_not_there_is_named_and_not_made(scripted_toy, amd_gpu, tmp_path):
    scripted_toy.build()
    assert f"there is no {tmp_path}/typo" in scripted_toy.run(*BENCH, "--model-path", "./typo", code=2).err
    assert not (tmp_path / "typo").exists()


COMPILES = "k = os.environ['TVM_FFI_CACHE_DIR']; print('found', os.listdir(k)); open(k + '/kernel.so', 'w')"


def test_kernels_are_kept_for_the_same_image_alone_and_old_volumes_go(scripted_toy, docker, amd_gpu, monkeypatch):
    monkeypatch.setattr("builder.runners.kernel_volumes.KEPT_VOLUMES", 2)
    assert "found []" in served(scripted_toy, COMPILES)
    assert "found ['kernel.so']" in served(scripted_toy, COMPILES)
    for number in range(2):
        assert "found []" in served(scripted_toy, f"{COMPILES}; {number}")
    assert len(docker.volumes()) == 2


def in_image(tmp_path, code, **env):
    image = {"PATH": os.path.dirname(sys.executable), "HOME": str(tmp_path / "home"), "PYTHONPATH": str(tmp_path)}
    return sh(*with_kernels_in(str(tmp_path / "kept"), ["python3", "-c", f"import os; {code}"]), env=image | env)


def test_a_stopped_servers_locks_are_cleared_and_a_profiles_own_cache_stands(tmp_path):
    left = ["aiter/build/lock_module_moe", "aiter/build/m/build/lock", "aiter-templates/build/g/f.lock"]
    write_files(tmp_path / "kept", {**dict.fromkeys(left, ""), "aiter/build/m/lock_free.h": "code"})
    assert in_image(tmp_path, "print(os.environ['TRITON_CACHE_DIR'])", TRITON_CACHE_DIR="/mine") == "/mine\n"
    assert [path.name for path in (tmp_path / "kept").rglob("*lock*")] == ["lock_free.h"]


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity") or os.cpu_count() < 2, reason="it needs Linux and two CPUs")
def test_with_part_of_the_nodes_cpus_sglang_does_not_pin_its_ranks_and_the_log_says_so(tmp_path):
    usual = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(usual)])
    try:
        said = in_image(tmp_path, "print(os.environ['SGLANG_SET_CPU_AFFINITY'])", SGLANG_SET_CPU_AFFINITY="1")
    finally:
        os.sched_setaffinity(0, usual)
    assert "warning: the job has 1 of the node's" in said and said.endswith("\n0\n")


def test_a_server_waits_for_its_gpus_and_their_staying_busy_is_no_verdict(scripted_toy, amd_gpu, monkeypatch):
    toy = scripted_toy
    toy.set(profiles={"two": {"tp": 2}})
    toy.build()
    write_gpus(toy.folder, [3, 85])
    monkeypatch.setenv("DAYZERO_GPU_WAIT", "0.2")
    report = toy.run("smoke", "--json", code=3).json
    assert [check["result"] for check in report["checks"]][-2:] == ["pass", "not-run"]
    assert "renderD136 is 85% full" in report["checks"][-1]["detail"]
    monkeypatch.setenv("DAYZERO_GPU_WAIT", "60")
    monkeypatch.setattr(
        "builder.cli.output.TerminalProgress.say",
        lambda _, line: "waiting up to" in line and write_gpus(toy.folder, [3, 4]),
    )
    assert toy.run("smoke", "--json").json["verdict"] == "pass"


def hanging(toy):
    toy.set(profiles=ON_CPU, env={"SCRIPT": json.dumps({"first_token_seconds": 600})})
    toy.build()


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_container_outlives_an_interrupt(scripted_toy, docker, how):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    hanging(scripted_toy)
    running = subprocess.Popen([*COMMAND, "smoke", "--workspace", scripted_toy.root], start_new_session=True)
    eventually(lambda: any(container["Ports"] for container in docker.containers()))
    os.killpg(running.pid, how)
    assert running.wait() == (-how if how == signal.SIGKILL else 130)
    if how == signal.SIGKILL:
        eventually(lambda: not docker.containers())


SLOW_TO_CREATE = """
import os, subprocess, sys, threading, time, docker
def create_late(api, image, *arguments, name, **options):
    # The engine goes on with a request whose client has died. On a large image that takes seconds.
    late = f"import docker, time; time.sleep(3); docker.from_env().api.create_container({image!r}, 'sh', name={name!r})"
    engine = subprocess.Popen([sys.executable, "-c", late + "; open('created', 'w')"], start_new_session=True)
    for number in os.environ["SIGNALS"].split():
        os.kill(os.getpid(), int(number))
        time.sleep(1)
    engine.wait()
docker.APIClient.create_container = create_late
start = threading.Thread.start
def start_late(thread):
    # On a busy machine a thread is at work before the one that started it goes on.
    start(thread)
    time.sleep(float(os.environ["LAG"]))
threading.Thread.start = start_late
import builder.__main__
"""


@pytest.mark.parametrize(
    ("signals", "lag"),
    [([signal.SIGINT], 0), ([signal.SIGINT], 0.5), ([signal.SIGINT] * 3, 0), ([signal.SIGKILL], 0)],
    ids=["Ctrl-C", "Ctrl-C on a busy machine", "Ctrl-C again and again", "kill -9"],
)
def test_nor_does_one_that_the_engine_was_still_creating(scripted_toy, docker, signals, lag):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    hanging(scripted_toy)
    command = [sys.executable, "-c", SLOW_TO_CREATE, "smoke", "--workspace", scripted_toy.root]
    subprocess.run(command, env={**os.environ, "SIGNALS": " ".join(str(how.value) for how in signals), "LAG": str(lag)})
    eventually(Path("created").exists)
    eventually(lambda: not docker.containers())


def test_several_threads_may_remove_one_container(scripted_toy, docker):
    container = docker.api.create_container(docker.load(scripted_toy.base), ["sleep", "600"])["Id"]
    docker.api.start(container)
    together = threading.Barrier(4)

    def remove(engine):
        together.wait()
        remove_container(engine, container)
        return docker.containers()

    assert in_parallel(remove, [Engine() for _ in range(4)], 4) == [[]] * 4
