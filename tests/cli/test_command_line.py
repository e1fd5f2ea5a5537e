import sys

import pytest

from tests.helpers.cli import dayzero, dayzero_process
from tests.helpers.tools import sh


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
