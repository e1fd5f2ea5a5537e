"""The machine's real engine, and a test's share of it: all that the test makes carries its name, and only that goes."""

import contextlib
import functools
import os
import socket
import socketserver
import tempfile
import uuid
from collections import Counter
from pathlib import Path

import docker.errors

from builder.oci.engine.client import Engine
from builder.oci.reference import parse_reference
from builder.oci.stores import open_image
from builder.runners.kernel_volumes import LABEL as KERNELS_LABEL
from builder.support.cache import Cache
from builder.support.context import Context
from builder.support.errors import Unavailable
from builder.support.files import content_key
from builder.support.progress import Progress
from tests.helpers.proxy import relay
from tests.helpers.servers import ignore_hang_ups, running
from tests.helpers.tools import lacking, sh, tool

OWNER_LABEL = "dayzero-test"


def _find_engine():
    try:
        return Engine(os.environ.get("DAYZERO_TEST_ENGINE")).host, None
    except Unavailable as error:
        return None, error.message


HOST, _WHY_NOT = _find_engine()  # before a test hides the user's settings


@functools.cache
def real_engine():
    if not (HOST or "").startswith("unix://"):
        lacking(f"no engine answers on this machine: {_WHY_NOT or f'{HOST} is elsewhere'}")
    if (os.uname().sysname, os.uname().machine) != ("Linux", "x86_64"):
        lacking("the tests' images are made from this machine's programs, which must be for Linux on x86-64")
    return Engine(HOST)


class Sandbox:
    def __init__(self, cache):
        self.engine = real_engine()
        self.api, self.host, self.cache = self.engine.api, self.engine.host, Path(cache)
        self.name = f"test-{uuid.uuid4().hex[:8]}"  # for its manifest, so that no user's tag is ever moved
        self.labels = {OWNER_LABEL: self.name}  # for its bases; images and containers inherit it
        self._filters = [{"label": f"{label}={self.name}"} for label in (OWNER_LABEL, "dayzero.manifest")]
        self._tags = []

    def __call__(self, *arguments, **options):
        """Docker's own client."""
        return sh(tool("docker"), "--host", self.host, *arguments, **options)

    def adopt(self, name):
        """Take a tag away at the end, from an image that has none of our labels."""
        self._tags.append(name)
        return name

    def adopt_manifest(self, name):
        """Clear away what is built from a second manifest too."""
        self._filters.append({"label": f"dayzero.manifest={name}"})

    def load(self, layout, tag="base"):
        context = Context(Cache(self.cache))
        name = self.adopt(f"localhost/{self.name}:{tag}")
        self.engine.load(open_image(parse_reference(layout), context), name, Progress())
        return name

    def run(self, image, *command):
        return self("run", "--rm", "--network=none", image, *command)

    def _listed(self, list_them):
        return {each["Id"]: each for filters in self._filters for each in list_them(all=True, filters=filters)}

    def containers(self):
        return list(self._listed(self.api.containers).values())

    def images(self):
        return list(self._listed(self.api.images).values())

    def volumes(self):
        listed = self.api.volumes(filters={"label": f"{KERNELS_LABEL}={content_key(str(self.cache))[:12]}"})
        return [volume["Name"] for volume in listed["Volumes"] or []]

    def clear(self):
        for container in self.containers():
            with contextlib.suppress(docker.errors.APIError):  # it is already on its way out
                self.api.remove_container(container["Id"], force=True, v=True)
        for volume in self.volumes():
            self.api.remove_volume(volume)
        while images := self.images():
            children = Counter(image["ParentId"] for image in images)
            for image in images:
                if not children[image["Id"]]:
                    with contextlib.suppress(docker.errors.NotFound):  # it went with its child
                        self.api.remove_image(image["Id"], force=True)
        for tag in self._tags:
            with contextlib.suppress(docker.errors.NotFound):
                self.api.remove_image(tag)

    @contextlib.contextmanager
    def counting(self):
        """Yields another socket of the engine, and a list with the size of all that passes through it."""
        passed = []

        def handle(client, address, server):
            with socket.socket(socket.AF_UNIX) as upstream:
                upstream.connect(self.host.removeprefix("unix://"))
                passed.extend(relay(client, upstream))

        with tempfile.TemporaryDirectory() as folder:  # a short path: sockets allow about 100 bytes
            server = socketserver.ThreadingUnixStreamServer(f"{folder}/engine.sock", handle)
            server.daemon_threads, server.handle_error = True, ignore_hang_ups
            with running(server):
                yield f"unix://{folder}/engine.sock", passed


@contextlib.contextmanager
def sandbox(cache):
    share = Sandbox(cache)
    try:
        yield share
    finally:
        share.clear()
