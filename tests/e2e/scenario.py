"""The whole job as a user does it: each step is a real command, shown with its output."""

import contextlib
import json
import os
import re
import shlex
import subprocess
import sys
import uuid
from pathlib import Path

import requests

from tests.e2e.models import MODEL, MODEL_CACHE, make_draft, small_model
from tests.e2e.recipes import recipe_files
from tests.e2e.serving_base import serving_base
from tests.helpers.docker_engine import sandbox
from tests.helpers.registry import real_registry
from tests.helpers.repos import write_files
from tests.helpers.tools import PROJECT, eventually, free_port, tool

PROMPT = "The capital of Italy is Rome. The capital of France is"
# Day 0: a later sglang than the base's, with the packages that it needs, a patch to one of them, and a chat template.
NEXT_RECIPE = """
extends = "{parent}"
base.image = "{base}"
sglang = {{ release = "0.5.15", overlay = true, skip_patches = ["0001", "0002", "0003"] }}
files = [{{ from = "plain.jinja", to = "/templates/" }}]

[python]
packages = ["transformers==5.12.1", "apache-tvm-ffi==0.1.11", "zstandard"]
patches = {{ transformers = "patches/for-transformers" }}

[profiles.cpu]
args = [
    "--device", "cpu",
    "--attention-backend", "torch_native",
    "--max-total-tokens", "8192",
    "--chat-template", "/templates/plain.jinja",
]
"""
TRANSFORMERS_PATCH = """diff --git a/src/transformers/day0.py b/src/transformers/day0.py
new file mode 100644
--- /dev/null
+++ b/src/transformers/day0.py
@@ -0,0 +1 @@
+ADDED_BY_A_PATCH = True
"""
ASKS_FROM_INSIDE = """
import requests, sys
body = {"text": sys.argv[1], "sampling_params": {"temperature": 0, "max_new_tokens": 8}}
print(requests.post("http://127.0.0.1:30000/generate", json=body).json()["text"])
"""
_AMD_DEVICES = " --device /dev/kfd --device /dev/dri"


def readme_run_command():
    text = (PROJECT / "README.md").read_text().replace("\\\n", "")
    return " ".join(re.search(r"^docker run .*", text, re.MULTILINE)[0].split())


class Scenario:
    def __init__(self, folder, docker, registry, release):
        self.folder, self.docker, self.registry, self.release = folder, docker, registry, release
        self.image, self.base = f"localhost/dayzero:{docker.name}", f"{registry.host}/fixture/cpu-sglang:{release}"
        self.snapshot = small_model()
        make_draft(self.snapshot)
        programs = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
        self._env = {**os.environ, "PATH": programs, "DOCKER_HOST": docker.host, "DAYZERO_CACHE": str(docker.cache)}
        self._env |= {"HF_HOME": str(folder / "huggingface"), "HF_HUB_CACHE": str(MODEL_CACHE / "hub")}

    def run(self, *words, codes=(0,), cwd=None, **env):
        """The command's output, which is also shown as it comes."""
        print(f"\n$ {shlex.join(map(str, words))}", flush=True)
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        lines = []
        with subprocess.Popen(words, cwd=cwd or self.folder, env=self._env | env, **options) as running:
            for line in running.stdout:
                print(line, end="", flush=True)
                lines.append(line)
        assert running.returncode in codes, f"it ended with status {running.returncode}:\n{''.join(lines[-40:])}"
        return "".join(lines)

    def dayzero(self, *words, **options):
        return self.run("dayzero", *words, "-m", self.docker.name, **options)

    def report(self, kind, name, *words, codes=(0,)):
        self.dayzero(kind, *words, "--out", f"reports/{name}", codes=codes)
        return json.loads((self.folder / f"reports/{name}/{kind}.json").read_text())

    def set_out(self):
        """Where a user starts: a workspace, and the base pulled from its registry."""
        self.run("dayzero", "init", ".")
        write_files(self.folder, recipe_files(self.docker.name, self.release, self.base))
        self.run(
            tool("skopeo"),
            "--insecure-policy",
            "copy",
            "-q",
            "--dest-tls-verify=false",
            serving_base(self.release, self.folder.parent / "base"),
            f"docker://{self.base}",
        )
        self.run("docker", "pull", self.docker.adopt(self.base))

    def build(self):
        """The build's output, and the bytes that passed between it and the engine."""
        with self.docker.counting() as (host, passed):
            options = [self.docker.name, "--workspace", self.folder, "--load"]
            said = self.run("nox", "-s", "build", "--", *options, cwd=PROJECT, DOCKER_HOST=host)
        print(f"({sum(passed) / 1000:.0f} kB passed between dayzero and the engine)")
        return said, sum(passed)

    def build_next(self, name):
        files = {
            f"manifests/{name}.toml": NEXT_RECIPE.format(parent=self.docker.name, base=self.base),
            "manifests/plain.jinja": "{% for message in messages %}{{ message.content }}{% endfor %}",
            "patches/for-transformers/0001-add-a-module.patch": TRANSFORMERS_PATCH,
        }
        write_files(self.folder, files)
        self.docker.adopt_manifest(name)
        return self.run("dayzero", "build", name, "--load")

    @contextlib.contextmanager
    def served(self, profile="cpu", *arguments, image=None):
        """The README's command, less the AMD devices. Yields the container's name and the server's address."""
        port, name = free_port(), f"{self.docker.name}-{uuid.uuid4().hex[:4]}"
        command = readme_run_command()
        for old, new in {
            _AMD_DEVICES: f" --detach --name {name}",
            "-p 127.0.0.1:30000:": f"-p 127.0.0.1:{port}:",
            "$HOME/.cache/huggingface": str(MODEL_CACHE),
            "localhost/dayzero:glm-5.2-mi355x single-stream": f"{image or self.image} {profile}",
        }.items():
            assert old in command, f"the README's command no longer has {old}"
            command = command.replace(old, new)
        self.run(*shlex.split(command), *arguments)
        with self._until_ready(name):
            yield name, f"http://127.0.0.1:{port}"

    @contextlib.contextmanager
    def _until_ready(self, name):
        """The container is removed at the end."""

        def is_ready():
            log = self.docker.api.logs(name).decode()
            assert "Traceback" not in log, log[-5000:]
            return "fired up" in log

        try:
            eventually(is_ready, 900)
            yield
        finally:
            self.run("docker", "rm", "--force", name)

    def ask_with_no_network(self):
        """The variables with which the tests' recipe keeps sglang off the network are taken back."""
        name = f"{self.docker.name}-{uuid.uuid4().hex[:4]}"
        cache = f"type=bind,src={MODEL_CACHE},dst={MODEL_CACHE},readonly"
        options = ["--detach", "--name", name, "--network", "none", "--mount", cache, "--entrypoint", "env"]
        unset = ["-u", "HF_HUB_OFFLINE", "-u", "SGLANG_HOST_IP"]
        self.run("docker", "run", *options, self.image, *unset, "/dayzero/serve", "cpu", "--model-path", self.snapshot)
        with self._until_ready(name):
            return self.run("docker", "exec", name, "python3", "-c", ASKS_FROM_INSIDE, PROMPT)

    def ask(self, url):
        body = {"text": PROMPT, "sampling_params": {"temperature": 0, "max_new_tokens": 8}}
        print(f"\nPOST {url}/generate {json.dumps(body)}")
        with requests.Session() as session:
            session.trust_env = False
            text = session.post(f"{url}/generate", json=body, timeout=300).json()["text"]
        print(repr(text))
        return text

    def chat(self, url, key=None):
        """The answer, or the status of a refusal."""
        body = {"model": MODEL, "messages": [{"role": "user", "content": PROMPT}], "temperature": 0, "max_tokens": 8}
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        with requests.Session() as session:
            session.trust_env = False
            reply = session.post(f"{url}/v1/chat/completions", json=body, headers=headers, timeout=300)
        answer = reply.json()["choices"][0]["message"]["content"] if reply.ok else reply.status_code
        print(f"\nPOST {url}/v1/chat/completions, with{'' if key else 'out'} a key: {answer!r}")
        return answer

    @contextlib.contextmanager
    def deployed(self, image, profile="cpu"):
        """By the steps in the file's header. Yields the server's address, its key, and `docker compose`."""
        port = free_port()
        options = ["--to=compose", f"--profile={profile}", f"--port={port}", "--allow-unreleased"]
        text = self.run(
            "sh", "-c", '"$@" > compose.yaml && grep "^#" compose.yaml', "sh", "dayzero", "deploy", image, *options
        )
        self.run("sh", "-c", re.search(r"make the key.*: (.*)", text)[1])

        def compose(*words):
            return self.run(tool("docker-compose"), "--progress=plain", *words)

        try:
            compose("up", "--wait", "--wait-timeout=900")
            yield f"http://127.0.0.1:{port}", (self.folder / "api-key").read_text().strip(), compose
        finally:
            compose("down", "--timeout=1")

    def smoke(self):
        return self.report("smoke", "smoke", "--profile", "cpu-speculation", codes=(3,))

    def ship(self):
        """Its report, and its output. The CPU's server compiles nothing, so there is nothing to capture."""
        workload = ["--requests=2", "--input-tokens=200", "--output-tokens=8", "--rates=2", "--seconds=1"]
        options = ["--profile", "cpu-depth-4", "--skip=capture", *workload, "--out", "reports/ship"]
        said = self.dayzero("ship", f"{self.registry.host}/team/sglang:shipped", *options, codes=(1,))
        return json.loads((self.folder / "reports/ship/ship.json").read_text()), said

    def bench(self):
        workload = ["--workload=single-stream", "--requests=3", "--input-tokens=32", "--output-tokens=16"]
        model = os.path.relpath(self.snapshot, self.folder)
        return self.report("bench", "bench", "--profile", "cpu", *workload, "--model-path", model)

    def evaluate(self):
        sums = [{"question": f"What is {a} + {b}?", "answer": str(a + b)} for a, b in ((1, 1), (2, 2), (2, 3), (5, 5))]
        write_files(self.folder, {"sums.jsonl": "".join(json.dumps(row) + "\n" for row in sums)})
        return self.report("eval", "eval", "--profile", "cpu", "--data", "sums.jsonl", "--shots", "2")

    def publish(self):
        """The candidate's name, and the output of publishing it."""
        said = self.dayzero("publish", f"{self.registry.host}/team/sglang:demo", "--candidate")
        return f"{self.registry.host}/team/sglang:demo-candidate", said


@contextlib.contextmanager
def scenario_in(folder, release="0.5.14"):
    with sandbox(folder / "cache") as docker, real_registry(folder / "registry") as registry:
        (folder / "workspace").mkdir()
        scenario = Scenario(Path(folder, "workspace"), docker, registry, release)
        scenario.set_out()
        yield scenario
