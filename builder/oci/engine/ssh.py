"""One OpenSSH connection to a GPU node, which carries its engine's socket and the ports of its servers.

The docker SDK's own ssh:// needs Docker's client on the node and cannot forward a port.
"""

import shlex
import shutil
import socket
import subprocess
import tempfile
import time
import weakref
from pathlib import Path
from urllib.parse import urlsplit

from builder.support import process
from builder.support.errors import BadInput, Unavailable
from builder.support.settings import connect_timeout, stall_timeout

DEFAULT_SOCKET = "/var/run/docker.sock"
_FORM = "write ssh://[USER@]HOST[:PORT][/PATH/OF/THE/SOCKET]; log in by key"


def parse_ssh(url: str) -> tuple[list[str], str]:
    """ssh's arguments for the node, and the engine's socket there."""
    try:
        parts = urlsplit(url)
        options = [
            *(["-l", parts.username] if parts.username else []),
            *(["-p", str(parts.port)] if parts.port else []),
        ]
    except ValueError as error:
        raise BadInput("an ssh:// address has a bad host or port", hint=_FORM) from error
    if not parts.hostname or parts.hostname.startswith("-") or parts.password or ":" in parts.path:
        raise BadInput("an ssh:// address has no host, or has a password or a stray colon", hint=_FORM)
    host = parts.netloc.rpartition("@")[2]  # as it is spelled: ssh's own settings tell letter case apart
    host = parts.hostname if host.startswith("[") else host.partition(":")[0]
    return [*options, "--", host], parts.path if parts.path.strip("/") else DEFAULT_SOCKET


def _close(master: "subprocess.Popen[bytes]", folder: Path) -> None:
    master.terminate()
    master.communicate()
    shutil.rmtree(folder, ignore_errors=True)


class SshLink:
    def __init__(self, url: str) -> None:
        self._url = url
        self._destination, remote_socket = parse_ssh(url)
        if not process.is_installed("ssh"):
            raise Unavailable("ssh is not installed", hint="install the OpenSSH client")
        folder = Path(tempfile.mkdtemp(prefix="dayzero-"))
        self.socket = folder / "engine"
        self._control = folder / "control"
        settings = {
            "BatchMode": "yes",
            "ControlPersist": "no",
            "ExitOnForwardFailure": "yes",
            "ConnectTimeout": max(round(connect_timeout()), 1),
            "ServerAliveInterval": max(round(stall_timeout() / 3), 1),
        }
        command = [
            "ssh",
            "-T",
            "-M",
            "-S",
            str(self._control),
            *(f"-o{name}={value}" for name, value in settings.items()),
        ]
        # `cat` reads a pipe from this process, so the connection ends with us however we end.
        command += ["-L", f"{self.socket}:{remote_socket}", *self._destination, "cat"]
        with (folder / "log").open("wb") as log:
            master = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=log, stderr=log, start_new_session=True)
        weakref.finalize(self, _close, master, folder)
        deadline = time.monotonic() + stall_timeout()
        while not (self.socket.exists() and self._control.exists()):
            if master.poll() is not None or time.monotonic() > deadline:
                said = (folder / "log").read_text(errors="replace").splitlines()[-3:]
                raise Unavailable(f"cannot reach {url}", details=said, hint="check that `ssh` logs in with no prompt")
            time.sleep(0.02)

    def _through_master(self, *arguments: str) -> str:
        command = ["ssh", "-T", "-S", str(self._control), "-oBatchMode=yes", *arguments]
        finished = process.run(command, timeout=stall_timeout())
        if finished.returncode or finished.timed_out:
            raise Unavailable(f"the connection to {self._url} failed", details=finished.last_lines(2))
        return finished.stdout

    def run(self, script: str) -> str:
        """The output of a script for `sh`, whatever the user's login shell is."""
        return self._through_master(*self._destination, shlex.join(["sh", "-c", script]))

    def forward(self, port: int) -> int:
        """A port on our loopback that leads to this one on the node's."""
        with socket.create_server(("127.0.0.1", 0)) as probe:
            own: int = probe.getsockname()[1]
        self._through_master("-O", "forward", "-L", f"127.0.0.1:{own}:127.0.0.1:{port}", *self._destination)
        return own
