"""The Engine API's container routes. A "container" is a local process: the scripted server, or a canned quick job."""

import io
import json
import os
import struct
import subprocess
import sys
import tarfile
import time
from pathlib import Path

from tests.helpers.engine import FakeEngine
from tests.helpers.images import tar_of
from tests.helpers.repos import write_files
from tests.helpers.tools import PROJECT, free_port


class GpuEngine(FakeEngine):
    def __init__(self, folder):
        super().__init__()
        self.folder, self.script, self.quick_results = folder, {}, {}
        self.created, self.containers = [], {}
        self.routes += [
            ("POST", "/containers/create", self._create),
            ("POST", "/containers/(.+)/start", self._start),
            ("GET", "/containers/(.+)/json", self._state),
            ("GET", "/containers/(.+)/logs", self._logs),
            ("PUT", "/containers/(.+)/archive", self._put),
            ("GET", "/containers/(.+)/archive", self._get),
            ("DELETE", "/containers/(.+)", self._remove),
        ]

    def _create(self, request):
        self.created.append(config := json.loads(request.data))
        if config["Image"] not in self.images:
            return request.reply(404, {"message": "No such image"})
        self.containers[request.query["name"]] = {"config": config, "port": free_port(), "process": None}
        request.reply(201, {"Id": request.query["name"]})

    def _work(self, name):
        mounted = [b.split(":")[0] for b in self.containers[name]["config"]["HostConfig"]["Binds"] if "-work:" in b]
        return Path(mounted[0]) if mounted else self.folder / f"{name}-root/dayzero-work"

    def _put(self, request, name):
        with tarfile.open(fileobj=io.BytesIO(request.data)) as archive:
            files = {member.name: archive.extractfile(member).read() for member in archive if member.isfile()}
        write_files(self.folder / f"{name}-root{request.query['path']}", files)
        request.reply(200)

    def _get(self, request, name):
        file = self.folder / f"{name}-root{request.query['path']}"
        if not file.is_file():
            return request.reply(404, {"message": "Could not find the file"})
        request.reply(200, tar_of({file.name: file.read_bytes()}))

    def _start(self, request, name):
        container = self.containers[name]
        words, work = container["config"]["Cmd"], self._work(name)
        command = ["-m", "tests.helpers.scripted_server", *words[2:], "--port", str(container["port"])]
        if words[1] == "checks.in_image":
            self.requested = json.loads((work / "request.json").read_text())
            checks = self.requested["checks"]
            (work / "results.json").write_text(
                json.dumps({check: self.quick_results.get(check, ["pass", "canned"]) for check in checks})
            )
            command = ["-c", ""]
        with (self.folder / name).open("wb") as log:
            script = self.script(container["config"]) if callable(self.script) else self.script
            env = {**os.environ, "SCRIPT": json.dumps(script)}
            container["process"] = subprocess.Popen(
                [sys.executable, *command], stdout=log, stderr=log, cwd=PROJECT, env=env
            )
        request.reply(204)

    def _state(self, request, name):
        if name not in self.containers:
            return request.reply(404, {"message": "No such container"})
        code, port = self.containers[name]["process"].poll(), str(self.containers[name]["port"])
        state = {"State": {"Running": code is None, "ExitCode": code or 0}, "Config": {"Tty": False}}
        request.reply(
            200, {**state, "NetworkSettings": {"Ports": {"30000/tcp": [{"HostIp": "127.0.0.1", "HostPort": port}]}}}
        )

    def _logs(self, request, name):
        process = self.containers[name]["process"]
        request.start_chunks("application/vnd.docker.multiplexed-stream")
        with (self.folder / name).open("rb") as log:
            while True:
                has_ended = process.poll() is not None
                if data := log.read():
                    request.chunk(struct.pack(">BxxxI", 1, len(data)) + data)
                if has_ended:
                    return request.chunk(b"")
                time.sleep(0.02)

    def _remove(self, request, name):
        if process := self.containers.pop(name, {}).get("process"):
            process.kill()
            process.wait()
        request.reply(204)
