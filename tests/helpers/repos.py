"""Small git repositories."""

import os
import subprocess
import time
from pathlib import Path

from tests.helpers.servers import serving
from tests.helpers.tools import sh

IDENTITY = {
    f"GIT_{role}_{field}": value
    for role in ("AUTHOR", "COMMITTER")
    for field, value in {"NAME": "Test", "EMAIL": "test@localhost", "DATE": "2026-01-01T00:00:00Z"}.items()
}


def write_files(root, files):
    for name, content in files.items():
        path = Path(root) / name
        if content is None:
            path.unlink()
            continue
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())


def read_files(root):
    root = Path(root)
    paths = (path for path in root.rglob("*") if path.is_file() and ".git" not in path.parts)
    return {str(path.relative_to(root)): path.read_bytes() for path in paths}


class Repo:
    def __init__(self, path, files=None):
        self.path = Path(path)
        self.path.mkdir(parents=True, exist_ok=True)
        self.git("init", "-q", "-b", "main")
        if files is not None:
            self.commit(files, "Start")

    def git(self, *arguments):
        return sh("git", *arguments, cwd=self.path, env={**IDENTITY, **os.environ}, errors="replace").strip()

    @property
    def head(self):
        return self.git("rev-parse", "HEAD")

    def commit(self, files, message="Change"):
        write_files(self.path, files)
        self.git("add", "-A", "-f")
        self.git("commit", "-q", "--allow-empty", "-m", message)
        return self.head

    def export(self, target, count=1, *options):
        """The last commits as one format-patch file."""
        Path(target).parent.mkdir(parents=True, exist_ok=True)
        self.git("format-patch", f"-{count}", "--binary", "-M", f"--output={target}", *options)
        return Path(target)

    def patch(self, target, files, message="Change"):
        """Write a patch without moving the branch."""
        self.commit(files, message)
        self.export(target)
        self.git("reset", "-q", "--hard", "HEAD~1")
        return Path(target)


def git_over_http(root, seconds_a_piece=0):
    def answer(request):
        path, _, query = request.path.partition("?")
        env = {
            "GIT_PROJECT_ROOT": str(root),
            "GIT_HTTP_EXPORT_ALL": "1",
            "PATH_INFO": path,
            "QUERY_STRING": query,
            "REQUEST_METHOD": request.command,
            "CONTENT_TYPE": request.headers.get("Content-Type", ""),
            "GIT_PROTOCOL": request.headers.get("Git-Protocol", ""),
        }
        output = subprocess.run(
            ["git", "http-backend"], input=request.body(), env={**os.environ, **env}, capture_output=True
        ).stdout
        head, _, body = output.partition(b"\r\n\r\n")
        request.start_chunks(dict(line.split(": ") for line in head.decode().split("\r\n"))["Content-Type"])
        for start in range(0, len(body), 100):
            time.sleep(seconds_a_piece)
            request.chunk(body[start : start + 100])
        request.chunk(b"")

    return serving(answer)
