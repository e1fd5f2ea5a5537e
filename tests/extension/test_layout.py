"""The rules of the code's layout that import-linter cannot state."""

import ast
import re
from collections import Counter

import pytest

from builder import api
from builder.cli.main import COMMANDS
from tests.helpers.tools import PROJECT

pytestmark = pytest.mark.quick

SOURCES = {
    file.relative_to(PROJECT / "builder").as_posix(): file.read_text() for file in PROJECT.glob("builder/**/*.py")
}


def test_no_two_public_classes_share_a_name():
    names = Counter(n.name for text in SOURCES.values() for n in ast.parse(text).body if isinstance(n, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1 and name[0] != "_"] == []


def test_oci_knows_no_upstream():
    assert [
        name for name, text in SOURCES.items() if name.startswith("oci/") and re.search("(?i)sglang|aiter|moe", text)
    ] == []


def test_general_code_does_not_test_for_one_model():
    code = {name: ast.unparse(ast.parse(text)) for name, text in SOURCES.items()}
    assert sorted(name for name, text in code.items() if re.search(r"(?i)glm|\b78\b", text)) == [
        "proofs/glm_config.py",
        "recipe/workspace.py",
    ]


def test_only_a_runners_own_module_asks_which_kind_a_worker_is():
    assert [name for name, text in SOURCES.items() if re.search(r"worker\S*\.kind [!=]=", text)] == []


def test_the_api_has_a_typed_function_for_each_command_and_its_manual_names_it():
    functions = {name: getattr(api, name) for name in api.__all__ if name.islower()}
    assert all("return" in function.__annotations__ and function.__doc__ for function in functions.values())
    assert {name.partition("_")[0] for name in functions} == COMMANDS.keys() - {"eval"} | {"evaluate", "open"}
    assert [name for name in api.__all__ if f"`{name}" not in (PROJECT / "docs/reference/api.md").read_text()] == []
