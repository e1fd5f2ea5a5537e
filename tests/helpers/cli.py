"""Running the command, in this process for speed or in its own."""

import contextlib
import io
import json
import os
import re
import subprocess
import sys
from dataclasses import dataclass

from builder.cli.main import main

COMMAND = [sys.executable, "-m", "builder"]
_OWN_TRACEBACK = re.compile(r'Traceback(?!.*\n.*"/opt/dayzero/steps.py")')  # a source build shows its container's


@dataclass
class Result:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    def expect(self, code):
        assert code in (None, self.code), f"exit {self.code}\n{self.out}\n{self.err}"
        assert not _OWN_TRACEBACK.search(self.err), self.err
        return self


def dayzero(*arguments, code=0):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        returned = main(list(map(str, arguments)))
    return Result(returned, out.getvalue(), err.getvalue()).expect(code)


def dayzero_process(*arguments, code=0, env=None, **options):
    command = [*COMMAND, *map(str, arguments)]
    finished = subprocess.run(command, capture_output=True, text=True, env={**os.environ, **(env or {})}, **options)
    return Result(finished.returncode, finished.stdout, finished.stderr).expect(code)
