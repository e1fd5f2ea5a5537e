import ast
import random
from textwrap import dedent, indent

import pytest

from builder.patches.merge.beyond_git import merge_beyond_git


class Others:
    def __init__(self, files):
        self.files = {name: text.encode() for name, text in files.items()}
        self.changed, self.new, self.old = self.files.keys, self.files.get, lambda _: None


def merge(base, upstream, patch, **others):
    sides = (side and side.encode() for side in (base, upstream, patch))
    found = merge_beyond_git("a.py", *sides, Others({f"{name}.py": text for name, text in others.items()}))
    assert found is None or found[1], "a merge beyond git's is always marked"
    return found and {name[:-3]: data and data.decode() for name, data in found[0].items()}


def function(body):
    return f"def f(self, x, y):\n{indent(dedent(body).strip(), '    ')}\n"


CALL = "size = measure(x, y, unit='m')"
MERGES = {
    "re-wrapped": ("r = g(x, y)", "r = g(\n    x,\n    y,\n)", "r = g(x, y + 1)", "r = g(x, y + 1)"),
    "re-indented": (
        CALL,
        f"with self.lock:\n    {CALL}",
        CALL.replace("'m'", "'km'"),
        f"with self.lock:\n    {CALL}".replace("'m'", "'km'"),
    ),
    "a local is renamed": (
        "n = len(x) + 1\nreturn n * y",
        "count = len(x) + 1\nreturn count * y",
        "n = len(x) + 1\nassert n\nreturn n * y",
        "count = len(x) + 1\nassert count\nreturn count * y",
    ),
    "other arguments": ("g(x, k=1)", "g(x, k=2)", "g(y, k=1, fast=True)", "g(y, k=2, fast=True)"),
    "the patch wraps it": ("g(x)", "g(x, y)", "if y:\n    g(x)", "if y:\n    g(x, y)"),
    "unrelated statements": (
        "pass",
        "pass\nself.a = len(x)",
        "pass\nif y:\n    self.b = 2",
        "pass\nself.a = len(x)\nif y:\n    self.b = 2",
    ),
    "a row that changed alike": (
        "return (x.a, x.b)",
        "return (x.a.clone(), x.b.clone())",
        "return (x.a, x.b, x.c)",
        "return (x.a.clone(), x.b.clone(), x.c.clone())",
    ),
}
GUESSES = {
    "one condition": ("if x:\n    pass", "if x and y:\n    pass", "if x or y:\n    pass"),
    "await and the callee": ("r = self.a(x)", "r = self.b(x)", "r = self.a(x, y)"),
    "the same in other words": ("pass", "pass\nself.a = max(x, 0)", "pass\nself.a = max(x, 1)"),
    "it reads what upstream sets": ("pass", "pass\nx = abs(x)", "pass\nprint(x, y, 3)"),
    "after an early return": ("pass", "pass\nif y:\n    return 0", "pass\nself.a = 1"),
    "its line is gone": ("a = g(x)\nreturn 1", "return 1", "a = g(y)\nreturn 1"),
    "it removes what upstream changed": ("g(x)\nreturn 1", "g(x, y)\nreturn 1", "return 1"),
    "both add a position": ("g(x, 1)", "g(x, 1, 2)", "g(x, 1, y)"),
    "another flag in its place": ("x.add('-a', n=1)", "x.add('-b', n=1)", "x.add('-a', n=2)"),
    "a name that upstream removed": ("a = 1\npass\npass", "pass\npass", "a = 1\npass\nprint(a)\npass"),
    "an attribute that upstream removed": (
        "g(self.a)\nreturn x",
        "g(self.get())\nreturn x",
        "g(self.a)\nassert self.a\nreturn x",
    ),
}


@pytest.mark.parametrize("case", MERGES)
def test_it_sees_through(case):
    *sides, merged = map(function, MERGES[case])
    assert merge(*sides) == {"a": merged}


@pytest.mark.parametrize("case", GUESSES)
def test_a_guess_stays_a_conflict(case):
    assert merge(*map(function, GUESSES[case])) is None


def test_a_block_is_followed_into_a_new_method_and_into_another_file():
    block = "total = sum(item.size for item in x if item.is_ready)\nself.total = total"
    base, patch = (function(f"{text}\nreturn y") for text in (block, block.replace("\n", "\nassert total\n")))
    helper = function(block).replace("def f", "def count")
    upstream, patched = (
        function("count(self, x, y)\nreturn y"),
        helper.replace("    self.t", "    assert total\n    self.t"),
    )
    assert merge(base, f"{upstream}\n{helper}", patch) == {"a": f"{upstream}\n{patched}"}
    assert merge(base, upstream, patch, b=helper) == {"a": upstream, "b": patched}
    assert merge(base, upstream, patch, b=helper, c=helper) is None


def test_a_method_of_a_removed_file_is_followed_unless_its_new_class_lacks_what_the_patch_uses():
    method = indent(function("self.sizes.append(x)\nself.total += len(y)\nreturn self.total"), "    ")
    base, home = f"class Mixin:\n{method}", f"class Part:\n{method}"
    assert merge(base, None, base.replace("len(y)", "y"), b=home) == {"a": None, "b": home.replace("len(y)", "y")}
    assert merge(base, None, base.replace("len(y)", "self.step"), b=home) is None


def test_a_new_class_is_declared_as_upstream_now_declares_its_like():
    old, new = "@dataclass\nclass {}(Base):\n    a: int\n\n\n", "class {}(Base, kw_only=True):\n    a: int\n\n\n"
    merged = merge(
        *("".join(map(form.format, names)).strip() + "\n" for form, names in ((old, "AB"), (new, "AB"), (old, "ABC")))
    )
    assert merged == {"a": "".join(map(new.format, "ABC")).strip() + "\n"}


def test_an_import_that_upstream_dropped_comes_back_for_the_patch():
    base = "import time\n\n\ndef f():\n    return time.time()\n\n\ndef g():\n    pass\n"
    upstream = base.replace("import time\n\n\n", "").replace("time.time()", "0")
    merged = merge(base, upstream, base.replace("    pass", "    time.sleep(1)"))
    assert merged == {"a": "import time\n" + upstream.replace("    pass", "    time.sleep(1)")}


@pytest.mark.parametrize("seed", range(60))
def test_changes_to_different_arguments_both_arrive_whatever_the_layout(seed):
    rng = random.Random(seed)
    calls = [[f"x + {n}", *(f"k{m}={m}" for m in range(3))] for n in range(6)]

    def text(*changes, is_wrapped=False):
        rows = [[dict(changes).get((n, m), each) for m, each in enumerate(call)] for n, call in enumerate(calls)]
        joined = [f"\n    {f',{chr(10)}    '.join(row)},\n" if is_wrapped else ", ".join(row) for row in rows]
        return function("\n".join(f"v{n} = self.g({row})" for n, row in enumerate(joined)))

    places = rng.sample([(n, m) for n in range(6) for m in range(4)], 8)
    changes = [((n, m), calls[n][m] + " + y") for n, m in places]
    sides = [text(*own, is_wrapped=rng.random() < 0.5) for own in ([], changes[:4], changes[4:])]
    assert ast.dump(ast.parse(merge(*sides)["a"])) == ast.dump(ast.parse(text(*changes)))
