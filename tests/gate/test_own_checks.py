"""A team's own GPU checks, run by the real in-image program."""

import json
import shutil
import sys
from pathlib import Path

import pytest

from builder.gate.quick import write_job
from builder.recipe.shipped import shipped_root
from builder.recipe.workspace import Workspace
from builder.release.status import release_status
from tests.helpers.cli import dayzero
from tests.helpers.images import SGLANG_AT
from tests.helpers.reports import need_in, report_on
from tests.helpers.repos import read_files, write_files
from tests.helpers.scripted_image import runnable_layout
from tests.helpers.tools import sh
from tests.helpers.toy import base_layer

CHECK = """from _expected import VALUE

def check(request):
    from sglang.srt.model import line_10
    return "pass" if line_10 == VALUE else "fail", f"line_10 is {line_10} on {request['gpu']}"
"""
FILES = {"patches/checks/own.py": CHECK, "patches/proofs/_expected.py": "VALUE = 'patched'\n"}
WITHOUT_OURS = {"skip": ["kernel", "quant-lookup"]}


def test_an_image_carries_its_own_check_and_runs_it_with_no_workspace(toy, docker, python_in_docker, no_gpu):
    path = {"PYTHONPATH": f"/{SGLANG_AT.rpartition('/')[0]}:/sgl-workspace/aiter"}
    toy.set(base={"image": runnable_layout(toy.folder / "os", python_in_docker, [base_layer()], docker.labels, **path)})
    toy.set(smoke=WITHOUT_OURS)
    write_files(toy.root, {**FILES, "patches/checks/big.py": "# needs: gpu\n" + CHECK})
    built = toy.build("--load")
    assert toy.run("verify", f"oci:{built.layout}", "--json", code=3).json["checks"][-1]["result"] == "pass"
    write_files(toy.root, {"patches/proofs/_expected.py": "VALUE = 'other'\n"})
    changed = toy.run("smoke", "--quick", "--json", code=1).json
    assert any("its check own is" in why for why in changed["release"]["why_not"])
    shutil.rmtree(toy.root)
    report = dayzero("smoke", "--quick", "--image", f"oci:{built.layout}", "--json", code=3).json
    found = {check["name"]: (check["result"], check["detail"]) for check in report["checks"]}
    assert (found["own"], found["big"][0]) == (("pass", "line_10 is patched on gfx950"), "not-run")


def test_a_release_needs_it(toy):
    write_files(toy.root, FILES)
    digest = toy.build().digest
    need = need_in(digest)
    report = report_on(need, digest)
    assert release_status(need, digest, [report]).is_met
    report["checks"] = [check for check in report["checks"] if check["name"] != "own"]
    assert list(release_status(need, digest, [report]).missing) == ["own"]


def test_copies_of_the_shipped_checks_change_no_image_however_they_were_saved(toy):
    digest = toy.build().digest
    ours = {**read_files(shipped_root() / "patches")}
    saved = {
        name: b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n") for name, data in ours.items() if name.endswith(".py")
    }
    write_files(toy.root / "patches", saved)
    assert toy.build().digest == digest


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("own", "def check(:", "own.py is not valid Python"),
        ("own", "print(1)", "own.py defines no check(request)"),
        ("own", "# needs: hip\n" + CHECK, "`# needs: hip` is not understood"),
        ("own", "# format: 2\n" + CHECK, "upgrade dayzero"),
        ("gpu", CHECK, "gpu.py cannot name a check"),
    ],
)
def test_a_broken_check_fails_the_build_and_not_the_gpu_run(toy, name, text, words):
    write_files(toy.root, {f"patches/checks/{name}.py": text})
    assert words in toy.run("build", code=2).err


@pytest.mark.parametrize(
    ("body", "words"),
    [("return True", "gave True"), ("raise SystemExit(0)", "no result"), ("assert False", "ended with status 1")],
)
def test_a_check_that_gives_no_verdict_fails(toy, body, words):
    write_files(toy.root, {"patches/checks/own.py": f"def check(request):\n    {body}\n"})
    toy.set(smoke=WITHOUT_OURS)
    write_job(Path("job"), Workspace(toy.root).load(), [], has_gpu=False)
    sh(sys.executable, "-S", "-m", "checks.in_image", cwd="job", env={"PYTHONPATH": str(toy.sglang.path / "python")})
    result, detail = json.loads(Path("job/results.json").read_text())["own"]
    assert result == "fail" and words in detail
