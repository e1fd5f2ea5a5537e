"""PyPI's Triton and FlyDSL, in the real engine and under Apptainer."""

import os
import shutil
from pathlib import Path

import pytest

from tests.helpers import tables
from tests.helpers.compilers import AT, compilers_layer
from tests.helpers.images import AITER_AT, Folder
from tests.helpers.kernels import aiter_entry_point
from tests.helpers.scripted_image import scripted_base
from tests.helpers.tools import sh, tool
from tests.helpers.toy import base_layer

pytestmark = pytest.mark.upstream

# The row's FlyDSL kernel is compiled ahead of time. A server also needs another, and one of Triton's.
COMPILES_A_ROW = "import own_kernels; own_kernels.flydsl_hit(token_num * 4)"
HITS = "import own_kernels as k; print('hits:', [k.flydsl_hit(64), k.flydsl_hit(256), k.triton_hit(128)])"
ALL_HIT = "hits: [True, True, True]"


@pytest.fixture
def compiling_toy(toy, docker, python_in_docker, monkeypatch):
    monkeypatch.setenv("HF_ENDPOINT", "http://127.0.0.1:1")
    top = base_layer() | {f"{AITER_AT}/aot/flydsl/moe.py": aiter_entry_point(COMPILES_A_ROW)}
    top["root"] = Folder(0o755)  # this machine's Python, which the image copies, may lie there
    compilers = compilers_layer(toy.folder / "compilers")
    shutil.rmtree(toy.folder / "compilers")
    base = scripted_base(toy.folder / "scripted", python_in_docker, docker.labels, top, [compilers], f"/{AT}")
    toy.write_table(tables.row(token=16))
    toy.set(base={"image": base}, kernels={"ahead_of_time": ["rows"]}, profiles={"one": {"env": {"BEFORE": HITS}}})
    return toy


def test_a_second_container_finds_every_baked_kernel_as_root_as_a_user_and_read_only(
    compiling_toy, docker, registry, amd_gpu
):
    skipped = ["--skip=audit", "--skip=tune", "--skip=bench"]
    steps = compiling_toy.run("ship", f"{registry.host}/team/sglang:1", *skipped, "--out=out", "--json").json["steps"]
    (captured,) = Path("out").glob("capture-kernels-*/server.log")
    assert "hits: [True, False, False]" in captured.read_text()
    (gated,) = Path("out").glob("full-gate-*/no-speculation.log")
    assert ALL_HIT in gated.read_text()
    gate = next(step for step in steps if step["name"] == "full gate")
    assert "it compiled nothing until then, and nothing later" in gate["details"][0]

    built = compiling_toy.build("--load")
    assert built.digest == registry.inspect("team/sglang:1")["Digest"]
    assert built.report["contents"]["kernels"]["counts"] == {"flydsl": 2, "triton": 1}
    user = ["--user", "1234:1234"]
    for options in ([], user, [*user, "--read-only", "--tmpfs", "/tmp"]):
        assert ALL_HIT in docker(
            "run", "--rm", "--network=none", *options, built.report["loaded"], "python3", "-c", HITS
        )


@pytest.mark.long
def test_two_machines_compile_the_same_image_and_apptainer_finds_its_kernels(compiling_toy, monkeypatch):
    if os.geteuid() != 0:
        pytest.skip("without root, Apptainer needs user namespaces that many machines forbid")
    first = compiling_toy.build()
    shutil.rmtree(compiling_toy.folder / "cache/memos")
    assert compiling_toy.build("--out", "layout").digest == first.digest
    real = Path(tool("apptainer")).resolve()  # its helpers are beside it
    env = {"PATH": f"{os.environ['PATH']}:{real.parent}", "APPTAINER_CACHEDIR": str(Path.cwd() / "apptainer")}
    said = sh(
        real,
        "exec",
        "--no-privs",
        f"--home={Path.cwd()}:/home/user",
        "oci:layout",
        "python3",
        "-c",
        HITS,
        env=os.environ | env,
    )
    assert "hits: [True, False, False]" in said  # those that the image lacks can be compiled too
