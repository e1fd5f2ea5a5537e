"""Upstream histories and pairs of workspaces for bisections."""

import shutil
from pathlib import Path

from tests.helpers.repos import write_files

SOURCE = "$DAYZERO_SGLANG_DIR/python/sglang"
NO_FAULT = f"! grep -q fault {SOURCE}/srt/number.py"
# For a test's first line: it notes which commit was tried in the file `tried`.
NOTE = f"head -1 {SOURCE}/srt/number.py >> tried; "


def grow(repo, count, culprit, extra=lambda number: {}):
    """Commits 0 to count, each of which holds its number. From `culprit` on they hold the fault too."""
    return [
        repo.commit(
            {"python/sglang/srt/number.py": f"{number}\n" + "fault\n" * (number >= culprit), **extra(number)},
            f"Change {number}",
        )
        for number in range(count + 1)
    ]


def tried():
    return [int(word) for word in Path("tried").read_text().split()] if Path("tried").exists() else []


def snapshot(toy, name):
    """The workspace as it stands, as an end."""
    shutil.copytree(toy.root, toy.folder / name)
    return toy.folder / name / f"manifests/{toy.name}.toml"


def pin(toy, upstream, commit):
    toy.set(**{upstream: {**toy.recipe[upstream], "commit": commit}})


def add_patch(toy, number, name):
    toy.sglang.patch(toy.patches / f"{number:04}-{name}.patch", {f"python/sglang/srt/{name}.py": "x = 1\n"}, name)


def bisect(toy, good, bad, *options, code=0):
    return toy.run("bisect", "--good", good, "--bad", bad, *options, "--json", code=code).json


def script(name, text):
    write_files(".", {name: text})
    return name
