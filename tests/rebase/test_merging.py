import pytest

from builder.patches.merge.additions import merge_additions
from builder.patches.merge.tree_merge import merge_python
from builder.patches.merge.upstream_changes import OtherFiles

pytestmark = pytest.mark.quick


def merge(template, upstream, patch, path="a.py"):
    merged = merge_additions(path, *(template.replace("@", part).encode() for part in ("", upstream, patch)))
    return merged and merged[0].decode()


BRANCHES = "def f(x):\n    if x == 0:\n        return 0\n@    else:\n        return None\n"


@pytest.mark.parametrize(
    ("template", "upstream", "patch"),
    [
        ("import os\n@\nx = 1\n", "import re\n", "from a import b\n"),
        ("from a import (\n    b,\n@)\n", "    c,\n", "    d,\n"),
        ("from a import b@\n", ", c", ", d"),
        ("MODELS = [\n    'a',\n@]\n", "    'b',\n", "    'c',\n"),
        ("MODELS = ['a'@]\n", ", 'b'", ", 'c'"),
        ("MAP = {\n    'a': 1,\n@}\n", "    'b': 2,\n", "    'c': 2,\n"),
        (BRANCHES, "    elif x == 1:\n        return 1\n", "    elif x == 2:\n        return 1\n"),
        ("def f():\n    return 0\n@", "\n\ndef g():\n    return 0\n", "\n\ndef h():\n    return 0\n"),
        ("class A:\n    x = 1\n@", "\n    def g(self):\n        pass\n", "\n    def h(self):\n        pass\n"),
    ],
)
def test_both_additions_are_kept(template, upstream, patch):
    assert merge(template, upstream, patch) == template.replace("@", upstream + patch)


def test_includes_and_data_files():
    assert merge("#pragma once\n@\nint x;\n", "#include <a>\n", '#include "b.h"\n', "k.cuh").count("#include") == 2
    assert merge('{\n@  "z": 0\n}\n', '  "a": 1,\n', '  "b": 1,\n', "c.json").count(": 1") == 2
    assert merge('{\n@  "z": 0\n}\n', '  "a": 1,\n', '  "a": 2,\n', "c.json") is None


def test_an_import_that_both_added_stands_once():
    assert (
        merge("import os\n@", "import re\nimport sys\n", "import re\nimport zlib\n")
        == "import os\nimport re\nimport sys\nimport zlib\n"
    )


@pytest.mark.parametrize(
    ("template", "upstream", "patch"),
    [
        ("x = 0\n@", "def g():\n    return 1\n", "def g():\n    return 2\n"),
        ("import os\n@", "from a import b\n", "from c import b\n"),
        ("MAP = {\n    'a': 1,\n@}\n", "    'b': 2,\n", "    'b': 3,\n"),
        (BRANCHES, "    elif x == 1:\n        return 1\n", "    elif x == 1:\n        return 2\n"),
        ("def f(x):\n@    return x\n", "    x += 1\n", "    x *= 2\n"),
        ("f(a@)\n", ", b", ", c"),
        ("f(\n    a,\n@)\n", "    k=1,\n", "    k=2,\n"),
        ("x = 1@\n", "0", "5"),
        ("L = [\n    'a',\n@]\n", "    'b'\n", "    'c'\n"),
        ("class A:\n    x = 1\n@", "class B:\n    y = 1\n", "    def mine(self):\n        pass\n"),
    ],
)
def test_what_would_be_a_guess_stays_a_conflict(template, upstream, patch):
    assert merge(template, upstream, patch) is None


FUNCTION = "def scale(values, factor):\n    total = sum(values)\n    count = len(values)\n    mean = total / count\n    return mean * factor\n"
OLD = f"import os\n\n\n{FUNCTION}\n\ndef stays():\n    return os.sep\n"
LEFT = "import os\n\n\ndef stays():\n    return os.sep\n"


def follow(patch, new_files):
    old, new = {"a.py": OLD.encode()}, {name: text.encode() for name, text in new_files.items()}
    surroundings = OtherFiles(lambda: list(new), old.get, new.get)
    return merge_python("a.py", old["a.py"], LEFT.encode(), patch.encode(), surroundings)


def test_a_change_follows_its_function_with_the_import_that_it_needs():
    patch = OLD.replace("import os", "import math\nimport os").replace("sum(", "math.fsum(")
    files, notes = follow(patch, {"b.py": f'"""Maths."""\n\n{FUNCTION.replace("mean * factor", "factor * mean")}'})
    scope = {}
    exec(files["b.py"], scope)
    assert scope["scale"]([0.1] * 10, 10) == 1.0 and b"fsum" in files["b.py"] and b"factor * mean" in files["b.py"]
    assert (files["a.py"], notes) == (LEFT.encode(), ["scale moved from a.py to b.py"])


@pytest.mark.parametrize(
    "new_files",
    [
        {"b.py": FUNCTION, "c.py": FUNCTION},
        {"b.py": "def scale(image):\n    return image.resize()\n"},
        {"b.py": FUNCTION.replace("sum(values)", "sum(values, 1)")},
    ],
    ids=["two-homes", "namesake", "same-line"],
)
def test_a_move_that_is_not_certain_is_not_followed(new_files):
    assert follow(OLD.replace("sum(", "max("), new_files) is None
