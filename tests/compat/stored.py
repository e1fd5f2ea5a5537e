"""What the recording of a release and the tests of it agree on."""

from pathlib import Path

from builder.support.files import content_key
from tests.helpers.bisecting import NO_FAULT, NOTE
from tests.helpers.repos import read_files, write_files
from tests.helpers.tools import sh

ROOT = b"@ROOT@"  # stands for the folder that the files were made in
COMMAND = NOTE + NO_FAULT
BISECT = ("bisect", "--good", "good", "--bad", "bad", "--no-image", "--run", COMMAND)


def restore_first_workspace(root):
    """All that 378c4f1 left, with the toy's upstreams."""
    stored = read_files(Path(__file__).with_name("378c4f1"))
    write_files(root, {name: data.replace(ROOT, bytes(root)) for name, data in stored.items()})
    for name in ("sglang", "aiter"):
        sh("git", "clone", "-q", "-b", "main", f"{name}.bundle", name, cwd=root)


def bisect_folder(root):
    """Where 378c4f1 keeps the state of that bisection."""
    test = [
        None,
        COMMAND,
        None,
        None,
        None,
        False,
        False,
        None,
        None,
        None,
        None,
        False,
        3600,
        300,
        2.4,
        180,
        None,
        None,
    ]
    key = content_key(
        ("good", "bad", False, False, False, True), test, str(root / "workspace"), str(root / "workspace")
    )
    return root / f"cache/work/bisect-{key[:16]}"
