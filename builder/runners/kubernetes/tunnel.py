"""Both ends of a tunnel from this machine's loopback to a pod's, through one `kubectl exec`. It runs on Python 3.10.

`kubectl port-forward` ends, with all its connections, when one of them is refused or aborted (kubernetes#74551), and the
gate aborts requests on purpose. The API server's proxy drops the key's header, and needs a port that is open to the cluster.
"""

import asyncio
import itertools
import struct
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress

LISTENING = "listening on port "
_HEADER = struct.Struct("!Ii")  # a connection's number, and the size of what follows, or else one of these:
_OPEN = -1
_CLOSE = 0
_LOOPBACK = "127.0.0.1"
_CHUNK_BYTES = 1 << 16
_BACKLOG = 2048


class Tunnel:
    def __init__(self, incoming: asyncio.StreamReader, write: Callable[[bytes], object]) -> None:
        self._incoming = incoming
        self._write = write
        self._numbers = itertools.count(1)
        self._connections: dict[int, asyncio.StreamWriter] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    def _close(self, number: int) -> None:
        if connection := self._connections.pop(number, None):
            connection.close()

    async def _forward(self, number: int, reader: asyncio.StreamReader) -> None:
        with suppress(OSError):
            while data := await reader.read(_CHUNK_BYTES):
                self._write(_HEADER.pack(number, len(data)) + data)
        self._write(_HEADER.pack(number, _CLOSE))
        self._close(number)

    async def accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        number = next(self._numbers)
        self._connections[number] = writer
        self._write(_HEADER.pack(number, _OPEN))
        await self._forward(number, reader)

    async def _connect(self, number: int, port: int) -> None:
        try:
            reader, self._connections[number] = await asyncio.open_connection(_LOOPBACK, port)
        except OSError:  # the server does not listen yet
            self._write(_HEADER.pack(number, _CLOSE))
            return
        task = asyncio.create_task(self._forward(number, reader))
        self._tasks.add(task)  # or it could be collected
        task.add_done_callback(self._tasks.discard)

    async def receive(self, port: int = 0) -> None:
        """Until the other end has gone. No write waits, so a slow reader holds up no other connection."""
        with suppress(asyncio.IncompleteReadError):
            while True:
                number, size = _HEADER.unpack(await self._incoming.readexactly(_HEADER.size))
                if size == _OPEN:
                    await self._connect(number, port)
                elif size == _CLOSE:
                    self._close(number)
                else:
                    data = await self._incoming.readexactly(size)
                    if connection := self._connections.get(number):
                        connection.write(data)


async def in_the_pod(port: int) -> None:
    loop = asyncio.get_running_loop()
    incoming = asyncio.StreamReader()
    await loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(incoming), sys.stdin.buffer)
    outgoing, _ = await loop.connect_write_pipe(asyncio.Protocol, sys.stdout.buffer)
    outgoing.write(_HEADER.pack(0, _CLOSE))  # it shows that this end is up
    await Tunnel(incoming, outgoing.write).receive(port)


async def here(command: Sequence[str]) -> None:
    pipe = asyncio.subprocess.PIPE
    kubectl = await asyncio.create_subprocess_exec(*command, stdin=pipe, stdout=pipe)
    assert kubectl.stdin and kubectl.stdout
    with suppress(asyncio.IncompleteReadError):
        await kubectl.stdout.readexactly(_HEADER.size)
        tunnel = Tunnel(kubectl.stdout, kubectl.stdin.write)
        listener = await asyncio.start_server(tunnel.accept, _LOOPBACK, 0, backlog=_BACKLOG)
        print(f"{LISTENING}{listener.sockets[0].getsockname()[1]}", flush=True)
        await tunnel.receive()


if __name__ == "__main__":
    if sys.argv[1] == "in-the-pod":
        asyncio.run(in_the_pod(int(sys.argv[2])))
    else:
        asyncio.run(here(sys.argv[2:]))
