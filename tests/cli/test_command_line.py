import os
import resource
import subprocess
import sys

import pytest

from tests.helpers import tables
from tests.helpers.cli import COMMAND, dayzero, dayzero_process
from tests.helpers.tools import sh

pytestmark = pytest.mark.quick


def test_help_imports_nothing_heavy():
    script = "import sys; from builder.cli import main; print(*sys.modules)"
    assert {"requests", "git", "docker", "unidiff"}.isdisjoint(sh(sys.executable, "-c", script).split())
    assert "build" in dayzero_process("--help").out


def test_a_build_imports_what_serves_an_error_or_an_option_only_then():
    script = "import sys, builder.cli.main, builder.cli.commands.build; print(*sys.modules)"
    late = {
        "requests",
        "git",
        "docker",
        "tomlkit",
        "filelock",
        "difflib",
        "packaging.specifiers",
        "builder.proofs.runner",
    }
    assert late.isdisjoint(sh(sys.executable, "-c", script).split())


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        (["biuld"], "'build'"),
        (["build", "--nope"], "--help"),
        (["build", "glm-5.2"], "'glm-5.2-mi355x'"),
        (["lock", "--workspace", "x"], "init"),
    ],
)
def test_bad_usage_is_exit_2_with_advice_and_one_json_document(arguments, advice):
    assert advice in dayzero(*arguments, "--json", code=2).json["error"]["hint"]


def test_a_mirror_that_is_not_there_is_an_error(monkeypatch):
    monkeypatch.setenv("DAYZERO_MIRROR", "missing")
    assert "DAYZERO_MIRROR" in dayzero("build", "--offline", code=2).err


def in_a_shell(redirection, *arguments):
    script = f'"$@" {redirection}'
    return subprocess.run(["bash", "-c", script, "-", *COMMAND, *map(str, arguments)], capture_output=True, text=True)


@pytest.mark.parametrize("arguments", [["--help"], ["init", "w"], ["init", "w", "--json"]])
@pytest.mark.parametrize(("redirection", "words"), [(">/dev/full", "No space left"), (">&-", "")])
def test_a_full_or_closed_stdout_is_no_traceback(arguments, redirection, words):
    done = in_a_shell(redirection, *arguments)
    assert "Traceback" not in done.stderr and "Exception ignored" not in done.stderr
    if arguments != ["--help"]:
        assert done.returncode == 3 and f"cannot write to stdout: {words}" in done.stderr


def test_a_reader_that_has_gone_and_a_full_stderr_change_nothing():
    reading, writing = os.pipe()
    os.close(reading)
    done = subprocess.run([*COMMAND, "init", "w"], stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert (done.returncode, done.stderr) == (0, b"")
    assert in_a_shell("2>/dev/full", "biuld").returncode == 2


@pytest.mark.parametrize("url", ["http://[::1", "http://127.0.0.1:99999", "http://", "127.0.0.1:30000"])
@pytest.mark.parametrize("command", ["smoke", "bench"])
def test_a_broken_url_is_bad_input(toy, command, url):
    assert "is not a URL" in toy.run(command, "--url", url, code=2).err


def limited(kind, size):
    return {"preexec_fn": lambda: resource.setrlimit(kind, (size, size))}


def test_a_file_that_finds_no_room_is_named(toy):
    toy.build()
    done = dayzero_process(
        "build", "--workspace", toy.root, "--out", "out", code=3, **limited(resource.RLIMIT_FSIZE, 2000)
    )
    assert f"error: {toy.folder}/" in done.err and "File too large" in done.err


def test_a_table_that_does_not_fit_in_memory_is_named(tmp_path):
    header, row = tables.table(tables.row()).splitlines(keepends=True)
    (tmp_path / "huge.csv").write_text(header + row * 150_000)
    done = dayzero_process("moe", "check", "huge.csv", "--offline", code=3, **limited(resource.RLIMIT_DATA, 200 << 20))
    assert "not enough memory for" in done.err and "huge.csv" in done.err
