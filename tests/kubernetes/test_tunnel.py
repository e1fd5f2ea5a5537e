"""The two ends of the tunnel, joined by a pipe."""

import contextlib
import random
import socket
import socketserver
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from builder.runners.kubernetes import tunnel
from tests.helpers.servers import ignore_hang_ups, running
from tests.helpers.tools import free_port

pytestmark = pytest.mark.quick


class Echo(socketserver.StreamRequestHandler):
    def handle(self):
        self.wfile.write(self.rfile.read(int(self.rfile.readline())))


@contextlib.contextmanager
def tunnel_to(port):
    end = [sys.executable, "-I", tunnel.__file__]
    with subprocess.Popen([*end, "here", *end, "in-the-pod", str(port)], stdout=subprocess.PIPE, text=True) as near:
        try:
            yield "127.0.0.1", int(near.stdout.readline().removeprefix(tunnel.LISTENING))
        finally:
            near.kill()


def test_connections_that_are_refused_aborted_or_not_read_disturb_no_other():
    port = free_port()

    def talk(seed):
        rng = random.Random(seed)
        data = rng.randbytes(rng.choice([0, 1, 65536, 1_000_000]))
        with socket.create_connection(address, 60) as client:
            client.sendall(b"%d\n%s" % (len(data), data))
            if seed % 3 == 0:
                client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))  # so closing resets it
            else:
                assert client.makefile("rb").read() == data

    with tunnel_to(port) as address:
        with socket.create_connection(address, 60) as refused:
            assert refused.recv(1) == b""
        server = socketserver.ThreadingTCPServer(("127.0.0.1", port), Echo)
        server.socket.listen(128)
        server.daemon_threads = True
        server.handle_error = ignore_hang_ups
        with running(server), socket.create_connection(address) as unread, ThreadPoolExecutor(16) as clients:
            unread.sendall(b"%d\n%s" % (20_000_000, bytes(20_000_000)))
            list(clients.map(talk, range(60)))
