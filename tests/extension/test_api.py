import re
import sys

import pytest

from builder import api
from tests.helpers.bisecting import NO_FAULT, grow
from tests.helpers.scripted_server import scripted
from tests.helpers.tools import PROJECT, sh
from tests.helpers.toy import MODEL, SGLANG

pytestmark = pytest.mark.quick


def test_a_program_builds_checks_and_measures_without_a_word_on_the_terminal(toy, capsys):
    recipe = api.open_recipe("toy", workspace=toy.root)
    assert api.lock(recipe).written and api.lock(recipe, check=True).drift == []
    build = api.build(recipe, out="image")
    assert api.verify(recipe, "oci:image").checks[-1].result == "pass"
    assert api.diff("oci:image", f"oci:{build.layout}").differences == {}
    assert (api.moe_check(recipe).rows, api.patch_status(recipe).verdict) == (2, "pass")
    with scripted(depth=5, first_token_seconds=0.001) as url:
        measured = api.bench(recipe, url=url, workload="single-stream", input_tokens=20, output_tokens=200)
        assert api.smoke(recipe, url=url, limits={"long_context": 80}).verdict == "not-run"
    assert api.compare(measured.path, str(measured.path)).verdict == "pass"
    assert capsys.readouterr() == ("", "")
    assert build.to_json() == toy.run("build", "--out", "image", "--json").json | {"stages": build.to_json()["stages"]}


def test_a_program_resolves_a_rebase(toy):
    recipe = api.open_recipe(workspace=toy.root)
    moved = toy.sglang.commit({MODEL: SGLANG["srt/model.py"].replace("line_10 = 10", "line_10 = 'theirs'")})
    stopped = api.rebase(recipe, sglang=moved)
    assert (stopped.verdict, stopped.stopped_at, stopped.changed) == ("fail", "0001-fix.patch", [])
    (stopped.work_tree / MODEL).write_text("resolved = True\n")
    assert toy.manifest in api.rebase_continue(recipe).changed
    assert api.open_recipe(workspace=toy.root).manifest.pins["sglang"].commit == moved


def test_a_program_bisects(toy):
    commits = grow(toy.sglang, 4, 2)
    found = api.bisect(commits[0], commits[-1], api.TrialTest(command=NO_FAULT), images=False, workspace=toy.root)
    assert (found.verdict, found.report["first_bad"]) == ("pass", commits[2])


def test_bad_input_is_raised_with_its_advice(toy):
    with pytest.raises(api.BadInput) as raised:
        api.smoke(api.open_recipe(workspace=toy.root), limits={"soak_second": 1})
    assert raised.value.hint == "did you mean 'soak_seconds'?"


def test_importing_it_imports_no_feature():
    said = sh(sys.executable, "-c", "import sys; from builder import api; print(*sys.modules)").split()
    assert {name for name in said if name.startswith("builder.")} == {
        "builder.api",
        "builder.support",
        "builder.support.errors",
    }


def test_the_manuals_example_runs(toy, registry, no_gpu, monkeypatch):
    example = re.search(r"```python\n(.*?)```", (PROJECT / "docs/reference/api.md").read_text(), re.DOTALL)[1]
    monkeypatch.chdir(toy.root)
    example = example.replace("glm-5.2-mi355x", "toy").replace("registry.example", registry.host)
    exec(example, found := {})
    assert (
        found["report"].verdict == "not-run"
        and registry.inspect("team/sglang:1-candidate")["Digest"] == found["build"].digest
    )
