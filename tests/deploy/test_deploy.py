import json
import os
import random
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from builder.deploy import with_key
from builder.deploy.service import NAME, name_from
from builder.deploy.yaml_text import yaml_text
from tests.helpers.cli import dayzero
from tests.helpers.kubelet import expanded
from tests.helpers.reports import as_option, need_in, report_on, smoke_report
from tests.helpers.repos import write_files
from tests.helpers.tools import sh, tool

AWKWARD = [
    "a 'b' \"c\" $(HOME) $$ ${d} $e `f`",
    "é\u2028#g: h",
    "y",
    "1e3",
    "0o7",
    "null",
    "1:20",
    " a ",
    "<<",
    "~",
]
KEY = "0123456789abcdef0123"


def release(toy, registry):
    digest = toy.build().digest
    toy.run("publish", f"{registry.host}/image:1", *smoke_report(digest))
    return f"{registry.host}/image:1", digest


def as_compose_reads(text, **env):
    write_files(".", {"compose.yaml": text})
    return json.loads(sh(tool("docker-compose"), "config", "--format=json", env={"HOME": "/home/a", **env}))


def as_kubectl_reads(text):
    said = sh(tool("kubectl"), "label", "--local", "--filename=-", "a=b", "--output=json", input=text, env={})
    return json.loads("[" + said.replace("\n}\n{", "},{") + "]")


def test_the_compose_file_has_what_the_gates_container_had(scripted_toy, registry, docker, amd_gpu, monkeypatch):
    from builder.runners.container import ContainerRunner

    create = ContainerRunner._create
    made = []

    def noting(runner, job, name, volume):
        create(runner, job, name, volume)
        made.append(docker.api.inspect_container(name))

    monkeypatch.setattr(ContainerRunner, "_create", noting)
    reference, digest = release(scripted_toy, registry)
    scripted_toy.run("bench", "--workload=single-stream", "--requests=1", "--input-tokens=5", "--output-tokens=5")
    gates = made[-1]
    host = gates["HostConfig"]
    service = as_compose_reads(dayzero("deploy", reference, "--to=compose").out)["services"]["sglang"]
    assert service["image"] == f"{registry.host}/image@{digest}"
    assert [each["source"] for each in service["devices"]] == [each["PathOnHost"] for each in host["Devices"]] != []
    assert int(service["shm_size"]) == host["ShmSize"] == 32 << 30 and host["IpcMode"] != "host"
    assert (service["cap_drop"], service["cap_add"]) == (host["CapDrop"], host["CapAdd"])
    assert service["security_opt"] == host["SecurityOpt"] and service["group_add"] == host["GroupAdd"]
    arguments = service["entrypoint"][service["entrypoint"].index("--model-path") :]
    assert gates["Args"][-len(arguments) :] == arguments
    env = {f"{name}={value}" for name, value in service["environment"].items()}
    assert env - set(gates["Config"]["Env"]) == {"HF_HUB_OFFLINE=1"}
    assert [(each["host_ip"], each["published"]) for each in service["ports"]] == [("127.0.0.1", "30000")]
    assert [(each["source"], each["read_only"]) for each in service["volumes"]] == [
        ("/home/a/.cache/huggingface/hub", True)
    ]


def test_only_a_release_is_deployed_unless_told_otherwise(toy, registry):
    def refusal(reference, *options, code=1):
        return dayzero("deploy", reference, "--to=kubernetes", *options, code=code).err

    toy.set(profiles={**toy.recipe["profiles"], "cpu": {"args": ["--device=cpu"]}})
    built = toy.build()
    name = f"{registry.host}/image"
    toy.run("publish", f"{name}:1", "--candidate")
    assert "missing: gpu" in refusal(f"{name}@{built.digest}") and "is a candidate" in refusal(f"{name}:1-candidate")
    allowed = dayzero("deploy", f"{name}:1-candidate", "--to=compose", "--allow-unreleased", "--json").json
    assert not allowed["is_release"] and "# THIS IS NOT A RELEASE." in allowed["text"]

    toy.run("publish", f"{name}:1", *smoke_report(built.digest))
    for reference in (f"{name}:1", f"{name}@{built.digest}"):
        assert "NOT A RELEASE" not in dayzero("deploy", reference, "--to=kubernetes").out
    assert "is for the CPU" in refusal(f"{name}:1", "--profile=cpu")
    assert "did you mean fast" in refusal(f"{name}:1", "--profile=fats", code=2).replace("'", "")
    assert "no volume of the pod holds /data/model" in refusal(f"{name}:1", "--model-path=/data/model", code=2)
    assert "no valid name" in refusal(f"{name}:1", "--name=a.b", code=2)
    assert "is not in a registry" in refusal(f"oci:{built.report['layout']}", code=2)

    failure = as_option(report_on(need_in(built.digest), built.digest, failing=["gpu"]))
    toy.run("promote", f"{name}:1-candidate", *failure, code=1)
    assert "failed: gpu" in refusal(f"{name}:1")


def test_a_profile_that_takes_no_key_needs_to_be_asked_for(toy, registry):
    toy.set(profiles={"many": {"args": ["--tokenizer-worker-num", "4"]}})
    reference, _ = release(toy, registry)
    assert "add --no-key" in dayzero("deploy", reference, "--to=compose", code=2).err
    assert "api-key" not in dayzero("deploy", reference, "--to=compose", "--no-key").out


def test_users_text_reaches_the_server_as_it_was_written(toy, registry):
    env = {f"V{number}": text for number, text in enumerate(AWKWARD)}
    toy.set(profiles={"a.B_1": {"args": ["--served-model-name", *AWKWARD], "env": env}})
    reference, _ = release(toy, registry)
    options = ["--model-path=/dayzero-models/a$b: c\n#", "--kube-namespace=123", "--kube-claim=1e3", "--kube-secret=y"]
    service, deployment = as_kubectl_reads(dayzero("deploy", reference, "--to=kubernetes", *options).out)
    pod = deployment["spec"]["template"]["spec"]
    [container] = pod["containers"]
    assert [expanded(word, {"HOME": "/"}) for word in container["command"][-4 - len(AWKWARD) : -4]] == AWKWARD
    assert env.items() <= {(each["name"], expanded(each["value"], {"HOME": "/"})) for each in container["env"]}
    assert (service["metadata"]["name"], service["metadata"]["namespace"]) == ("toy-a-b-1", "123")
    assert service["spec"]["type"] == "ClusterIP" and not pod["enableServiceLinks"]
    assert {"name": "dayzero-weights", "persistentVolumeClaim": {"claimName": "1e3", "readOnly": True}} in pod[
        "volumes"
    ]
    assert all(each.get("readOnly") for each in container["volumeMounts"] if each["mountPath"] != "/dev/shm")

    read = as_compose_reads(dayzero("deploy", reference, "--to=compose", options[0]).out, d="D", e="E")["services"][
        "sglang"
    ]
    # `config` writes each `$` of a value as `$$` again.
    assert [word.replace("$$", "$") for word in read["entrypoint"][-4 - len(AWKWARD) : -4]] == AWKWARD
    assert env.items() <= {(name, value.replace("$$", "$")) for name, value in read["environment"].items()}
    assert [each["source"] for each in read["volumes"]] == ["/dayzero-models/a$$b: c\n#"]


@pytest.mark.quick
def test_any_text_gives_a_valid_name_and_survives_the_yaml():
    rng = random.Random(0)
    texts = [
        "".join(rng.choices("aZ9.-_ :#\n\r\t'\"$é\x85\u2028\x1b|", k=rng.choice([0, 1, 3, 9, 200]))) for _ in range(500)
    ]
    assert all(NAME.fullmatch(name_from(text)) for text in texts)
    assert name_from("glm-5.2-mi355x") == "glm-5-2-mi355x" and name_from("a" * 70) != name_from("a" * 71)
    written = yaml_text(texts, [{"texts": texts}])
    assert yaml.safe_load(written) == {"texts": texts} and not re.search(r"[^\n -~]", written)


def launcher(key):
    server = "import sys, time\nprint('ServerArgs', *sys.argv[1:], open('/proc/self/cmdline').read(), flush=True)\n"
    server += "if 'crash' in sys.argv: raise RuntimeError('it broke')\ntime.sleep(60)"
    write_files(".", {"sglang/__init__.py": "", "sglang/launch_server.py": server})
    Path("key").write_bytes(key)
    return [sys.executable, "-u", "-c", Path(with_key.__file__).read_text(), "key"]


@pytest.mark.quick
@pytest.mark.skipif(not os.path.exists("/proc/self"), reason="it reads /proc")
def test_the_key_is_in_neither_the_log_nor_the_command_line_and_the_servers_end_is_the_containers():
    command = launcher(f"{KEY}\r\n".encode("utf-8-sig"))
    crashed = subprocess.run([*command, "crash"], capture_output=True, text=True)
    assert crashed.returncode == 1 and crashed.stdout.endswith("RuntimeError: it broke\n")
    assert crashed.stdout.startswith("ServerArgs crash --api-key=(hidden) ")
    assert crashed.stdout.count("(hidden)") == 1 + command[3].count("(hidden)")
    with subprocess.Popen(command, stdout=subprocess.PIPE) as running:
        running.stdout.readline()
        running.terminate()
        assert running.wait(30) == 128 + signal.SIGTERM


@pytest.mark.quick
@pytest.mark.parametrize("key", [b"", b"\n", b"short", f"{KEY}\n{KEY}".encode(), KEY.encode("utf-16")])
def test_no_server_starts_with_an_empty_or_odd_key(key):
    refused = subprocess.run(launcher(key), capture_output=True, text=True)
    assert refused.returncode == 1 and not refused.stdout and refused.stderr.startswith("key must hold one key")
