"""Proxies in front of a registry on loopback: they break requests, add the referrers API, count bytes or tunnel."""

import base64
import contextlib
import http.client
import json
import select
import socket
import time

import requests

from builder.oci.model import Descriptor
from tests.helpers.servers import QuietServer, running, serving

FAULTS = ("reset", "lost-answer", "cut-body", "429", "500", "stall", "corrupt", "expired-token")


def _flipped(data):
    return bytes([data[0] ^ 1]) + data[1:] if data else data


@contextlib.contextmanager
def faulty_proxy(registry_host, choose_fault):
    """`choose_fault(request)` gives one of FAULTS, or None."""

    def answer(request):
        fault, body, headers = choose_fault(request), request.body(), dict(request.headers)
        if fault in ("429", "500"):
            return request.reply(int(fault), headers={"Retry-After": "0"})
        if fault == "stall":
            time.sleep(1.2)
        if fault == "expired-token":
            headers["Authorization"] = "Bearer expired"
        if fault not in ("reset", "stall"):
            with contextlib.closing(http.client.HTTPConnection(registry_host)) as upstream:
                sent = _flipped(body) if fault == "corrupt" else body[: len(body) // 2] if fault == "cut-body" else body
                upstream.request(request.command, request.path, sent, {**headers, "Content-Length": str(len(sent))})
                response = upstream.getresponse()
                data = response.read()
            kept = {
                name: value for name, value in response.getheaders() if name not in ("Transfer-Encoding", "Connection")
            }
            if fault not in ("lost-answer", "cut-body"):
                return request.reply(
                    response.status, _flipped(data) if fault == "corrupt" and "/blobs/" in request.path else data, kept
                )
            if fault == "cut-body" and request.command == "GET":
                request.reply(response.status, data[: len(data) // 2], {**kept, "Content-Length": len(data)})
        request.close_connection = True
        request.connection.shutdown(socket.SHUT_RDWR)

    with serving(answer) as host:
        yield host


@contextlib.contextmanager
def with_referrers_api(registry_host, type_of):
    """`type_of(manifest)` is the artifact type under which a referrer is listed."""
    referrers = {}

    def answer(request):
        body = request.body()
        if "/referrers/" in request.path:
            return request.reply(200, {"manifests": referrers.get(request.path.rpartition("/")[2], [])})
        response = requests.request(
            request.command, f"http://{registry_host}{request.path}", data=body, headers=dict(request.headers)
        )
        if request.command == "PUT" and "/manifests/" in request.path and "subject" in (manifest := json.loads(body)):
            entry = {**Descriptor.of(manifest["mediaType"], body).to_json(), "artifactType": type_of(manifest)}
            referrers.setdefault(manifest["subject"]["digest"], []).append(entry)
        request.reply(response.status_code, response.content, dict(response.headers))

    with serving(answer) as host:
        yield host


def relay(client, upstream):
    """Pass bytes both ways until one side closes, yielding the size of each piece."""
    other = {client: upstream, upstream: client}
    while data := (ready := select.select(other, [], [])[0][0]).recv(1 << 16):
        yield len(data)
        other[ready].sendall(data)


def _relay(client, host):
    with socket.create_connection(host.split(":")) as upstream:
        yield from relay(client, upstream)


@contextlib.contextmanager
def counting_relay(host):
    """Yields its own host, and a list with the size of all that has passed in either direction."""
    passed = []

    def handle(client, address, server):
        passed.extend(_relay(client, host))

    with running(QuietServer(("127.0.0.1", 0), handle)) as server:
        yield f"127.0.0.1:{server.server_port}", passed


@contextlib.contextmanager
def tunnelling_proxy(routes, login):
    """An HTTPS proxy that wants a login, and leads only to `routes`: name -> host on loopback."""

    def answer(request):
        request.close_connection = True
        if request.headers.get("Proxy-Authorization") != f"Basic {base64.b64encode(login.encode()).decode()}":
            return request.reply(407)
        if request.path not in routes:
            return request.reply(403)
        request.reply(200)
        sum(_relay(request.connection, routes[request.path]))

    with serving(answer) as host:
        yield host
