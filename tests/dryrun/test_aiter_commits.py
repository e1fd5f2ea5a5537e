"""Reading what a library declares from its source, and finding the commits of aiter that fit."""

import ast
import inspect
import random

import pytest

from builder.dryrun.aiter_commits import fitting_range, with_fitting_commits
from builder.dryrun.findings import Finding
from builder.dryrun.simulator.declarations import Declarations, signature_of
from builder.dryrun.simulator.events import Need
from builder.recipe.sources.opened_recipe import open_recipe
from tests.helpers import dry_runs
from tests.helpers.repos import Repo, git_over_http, write_files

pytestmark = pytest.mark.quick

LIBRARY = {
    "lib/__init__.py": "from .ops.norm import *\nfrom .ops import other as renamed\ntry:\n    import fast\nexcept OSError:\n    LIMIT = 1\n",
    "lib/ops/norm.py": "from ..base import scale\nfrom lib import *\ndef norm(x, eps=1e-6, *, out=None): ...\n",
    "lib/ops/other.py": "",
    "lib/base.py": "def scale(x): ...\n",
    "lib/lazy.py": "import os\ndef __getattr__(name): ...\n",
}


@pytest.mark.parametrize(
    ("need", "objection"),
    [
        (Need("lib.ops"), None),
        (Need("lib.ops.quant"), "No module named 'lib.ops.quant'"),
        (Need("lib", "norm", 2, ["out"]), None),
        (Need("lib", "norm", 3), "norm(): too many positional arguments"),
        (Need("lib", "norm", 1, ["bias"]), "norm(): got an unexpected keyword argument 'bias'"),
        (Need("lib", "scale", 0), "scale(): missing a required argument: 'x'"),
        (Need("lib", "nameless"), "cannot import name 'nameless' from 'lib'"),
        *((Need("lib", name), None) for name in ("renamed", "fast", "LIMIT", "base")),
        (Need("lib.ops", "other"), None),
        (Need("lib.lazy", "anything", 9), None),
    ],
    ids=str,
)
def test_what_a_source_declares(need, objection):
    declarations = Declarations(
        lambda path: LIBRARY[path].encode() if path in LIBRARY else None,
        lambda folder: any(path.startswith(f"{folder}/") for path in LIBRARY),
    )
    assert declarations.objection_to(need) == objection


@pytest.mark.parametrize("parameters", ["", "a, b=None", "a, *rest, c, d=None", "a=None, **more"])
def test_a_signature_is_read_as_python_reads_it(parameters):
    (definition,) = ast.parse(f"def f({parameters}): ...").body
    assert signature_of(definition) == inspect.signature(eval(f"lambda {parameters}: 0"))


@pytest.mark.parametrize("seed", range(30))
def test_the_range_is_exact_wherever_one_is_found_and_one_that_reaches_the_newest_always_is(seed):
    rng = random.Random(seed)
    count = rng.randint(2, 3000)
    first, last = sorted(rng.sample(range(1, count + 1), 2))
    last = rng.choice([last - 1, count - 1])
    start = rng.choice([place for place in range(count) if not first <= place <= last])
    found = fitting_range(count, start, lambda place: first <= place <= last)
    assert found == (first, last) or (found is None and last < count - 1)


@pytest.mark.upstream
def test_a_finding_names_the_commits_of_a_remote_that_fit(shipped, context, tmp_path):
    repo = Repo(tmp_path / "remote" / "aiter", {"aiter/__init__.py": "from .ops import *\n", "aiter/ops.py": ""})
    repo.git("config", "uploadpack.allowFilter", "true")
    versions = [
        "def old(x): ...",
        "def old(x, y): ...",
        "def new(x): ...",
        "def new(x, flag): ...",
        "def new(flag): ...",
    ]
    commits = [repo.commit({"aiter/ops.py": f"{text}\n"}) for text in versions]
    needs = [Need("aiter", "new"), Need("aiter", "new", 1, ["flag"]), Need("aiter", "old", 1), Need("aiter", "never")]
    findings = [Finding("start-up", "a.py", 1, "", "", "", {"needs": vars(need)}) for need in needs]
    with git_over_http(tmp_path / "remote") as host:
        text = dry_runs.recipe_text("0.5.14", f'commit = "{commits[1]}"')
        write_files(shipped, {"manifests/own.toml": text.replace("https://github.com/ROCm", f"http://{host}")})
        found = list(with_fitting_commits(findings, open_recipe("own", workspace=shipped, context=context).inputs))
    ends = [finding.facts["aiter_commits"] for finding in found]
    assert [each and tuple(map(commits.index, each.values())) for each in ends] == [(2, 4), (3, 3), (0, 0), None]
    assert f"none was found that fits, up to aiter {commits[4]}" in found[3].remedy
