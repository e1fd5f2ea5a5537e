"""A stand-in for the Engine API, only for what Docker's classic store will not act out.

Its lines are those of LoadImage in moby's daemon/containerd/image_exporter.go.
"""

import contextlib
import io
import json
import re
import socketserver
import tarfile
import tempfile
from urllib.parse import unquote, urlsplit

from tests.helpers.images import digest
from tests.helpers.servers import Handler, ignore_hang_ups, running


class FakeEngine:
    def __init__(self):
        self.images = {}  # name -> diff ids
        self.cannot_unpack = lambda is_whole: False
        self.routes = [
            ("GET", "/version", lambda request: request.reply(200, {"ApiVersion": "1.43", "Version": "test"})),
            ("GET", "/images/json", lambda request: request.reply(200, [{"Id": name} for name in self.images])),
            ("GET", "/images/(.+)/json", self._inspect),
            ("POST", "/images/load", self._load),
            ("DELETE", "/images/(.+)", self._remove),
            ("GET", "/images/(.+)/get", lambda request, name: request.reply(200, b"cut off")),
        ]

    def answer(self, request):
        path, request.data = unquote(urlsplit(request.path).path), request.body()
        for method, pattern, handle in self.routes:
            if request.command == method and (found := re.fullmatch(rf"(?:/v[\d.]+)?{pattern}", path)):
                return handle(request, *found.groups())
        request.reply(404, {"message": "page not found"})

    def _inspect(self, request, name):
        if name not in self.images:
            return request.reply(404, {"message": f"No such image: {name}"})
        request.reply(200, {"Id": digest(name.encode()), "RootFS": {"Layers": self.images[name]}, "RepoDigests": []})

    def _remove(self, request, name):
        del self.images[name]
        request.reply(200, [{"Untagged": name}])

    def _load(self, request):
        with tarfile.open(fileobj=io.BytesIO(request.data)) as archive:
            (saved,) = json.load(archive.extractfile("manifest.json"))
            name, is_whole = saved["RepoTags"][0], all(archive.getmember(layer).size for layer in saved["Layers"])
            self.images[name] = json.load(archive.extractfile(saved["Config"]))["rootfs"]["diff_ids"]
        lines = [f"Loaded image: {name}\n"]
        if self.cannot_unpack(is_whole):
            lines.append(f"Error unpacking image {name}: failed to extract layer\n")
        request.start_chunks("application/json")
        for line in lines:
            request.chunk(json.dumps({"stream": line}).encode() + b"\r\n")
        request.chunk(b"")


@contextlib.contextmanager
def fake_engine():
    engine = FakeEngine()
    handler = type(
        "EngineHandler",
        (Handler,),
        {"answer": lambda request: engine.answer(request), "disable_nagle_algorithm": False},
    )
    with tempfile.TemporaryDirectory() as folder:  # a short path: sockets allow about 100 bytes
        server = socketserver.ThreadingUnixStreamServer(f"{folder}/engine.sock", handler)
        server.daemon_threads = True
        server.handle_error = ignore_hang_ups
        engine.host = f"unix://{folder}/engine.sock"
        with running(server):
            yield engine
