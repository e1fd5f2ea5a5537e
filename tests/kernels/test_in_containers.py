"""Compiling ahead of time, the gate's cold start and `ship`, with compilers that only write a file."""

import json
from pathlib import Path

import pytest
import tomli

from builder.runners.container import ContainerRunner
from tests.helpers import tables
from tests.helpers.gemm_aiter import BLOCK, GEMM_AITER, PREBUILT, UNBUILT, add_table, gemm_table, with_gemms
from tests.helpers.images import AITER_AT, under
from tests.helpers.kernels import aiter_entry_point
from tests.helpers.python_base import flattened, inside, stage
from tests.helpers.scripted_image import scripted_base
from tests.helpers.toy import base_layer

# As FlyDSL, it writes files that only their owner can read. It also notes all that it can see of this machine.
COMPILER = """
import os, pathlib, socket

def compiles(variable, path, text="code"):
    import sglang, aiter
    file = pathlib.Path(os.environ[variable], path)
    if not os.access(file, os.R_OK):
        print("compiling", path)
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
        file.chmod(0o600)

def row(name, tokens):
    assert tokens != 128, "out of registers"
    seen = [name for _, name in socket.if_nameindex() if name.startswith("eth")]
    seen += [name for name in os.environ if name.startswith("HF_")] + [name for name in os.listdir("/") if "models" in name]
    compiles("FLYDSL_RUNTIME_CACHE_DIR", f"{name[7:11]}_{tokens}/0.pkl", str(seen))
"""
# As aiter/jit/core.py.
BUILDS_MODULES = """
import os, pathlib
def get_args_of_build(ops_name):
    return {"md_name": "", "srcs": ["a.cu"], "hip_clang_path": None}
def build_module(md_name, srcs):
    os.makedirs(os.environ["AITER_JIT_DIR"])
    pathlib.Path(os.environ["AITER_JIT_DIR"], md_name + ".so").write_text(os.environ["GPU_ARCHS"])
"""
MODULE = "import compiler; compiler.compiles('AITER_JIT_DIR', 'module_attention.so')"
SKIPPED = ("--skip=audit", "--skip=tune", "--skip=bench", "--json")


def on_a_base(toy, docker, python, more=None):
    top = base_layer() | {
        "sgl-workspace/aiter/compiler.py": COMPILER,
        f"{AITER_AT}/aot/flydsl/moe.py": aiter_entry_point("import compiler; compiler.row(kernel_name, token_num)"),
    }
    toy.set(base={"image": scripted_base(toy.folder / "scripted", python, docker.labels, top | (more or {}))})
    return toy


@pytest.fixture
def compiling(toy, docker, python_in_docker, monkeypatch):
    monkeypatch.setenv("HF_ENDPOINT", "http://127.0.0.1:1")
    return on_a_base(toy, docker, python_in_docker)


@pytest.fixture
def jobs(monkeypatch):
    """For each container that compiles ahead of time, its action; for rows, how many jobs it got. For a server, its caches."""
    start, started = ContainerRunner.start, []

    def noting(runner, job):
        if job.is_isolated:
            started.append(len(job.outputs) if job.command[-1] == "compile_rows" else job.command[-1])
        elif job.serves:
            started.append(job.start_with)
        return start(runner, job)

    monkeypatch.setattr(ContainerRunner, "start", noting)
    return started


def kernels_of(built):
    return inside(flattened(built), "dayzero/kernels")


def test_a_changed_row_costs_only_its_own_kernels_and_nothing_of_this_machine_enters(compiling, jobs, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_of_this_machine")
    compiling.set(kernels={"ahead_of_time": ["rows"]})
    first = compiling.build()
    assert kernels_of(first) == {f"flydsl/moe{stage}_{tokens}/0.pkl": "[]" for stage in "12" for tokens in (16, 32)}
    assert compiling.build().digest == first.digest and jobs == ["list_rows", 4]
    compiling.write_table(tables.row(token=16), tables.row(token=64, kernelName1=f"{tables.KERNEL1}_fp4"))
    second = compiling.build()
    assert set(kernels_of(second)) == {f"flydsl/{name}/0.pkl" for name in ("moe1_16", "moe2_16", "moe2_64")}
    assert jobs[2:] == ["list_rows", 1]
    assert f"cannot compile 1 kernel of the rows without a GPU: {tables.KERNEL1}_fp4" in stage(second, "kernels")


def test_a_row_that_does_not_compile_fails_the_build_and_the_others_are_kept(compiling, jobs):
    compiling.set(kernels={"ahead_of_time": ["rows"]})
    compiling.write_table(tables.row(token=16), tables.row(token=128))
    said = compiling.run("build", code=1).err
    assert f"could not compile {tables.KERNEL1}" in said and "out of registers" in said
    compiling.write_table(tables.row(token=16))
    assert len(kernels_of(compiling.build())) == 2 and jobs == ["list_rows", 4, "list_rows"]


def test_a_module_that_the_rows_outdate_is_compiled_again(toy, docker, python_in_docker):
    core = BUILDS_MODULES + "if False:\n " + GEMM_AITER["aiter/jit/core.py"].replace("\n", "\n ")
    with_gemms(toy, {"aiter/jit/core.py": core})
    on_a_base(
        toy,
        docker,
        python_in_docker,
        under("sgl-workspace/aiter", {**GEMM_AITER, **PREBUILT, "aiter/jit/core.py": core}),
    )
    add_table(toy, "gemms.csv", gemm_table(BLOCK, {"kernelId": 1, "kernelName": UNBUILT}), rebuild=True)
    toy.set(kernels={"ahead_of_time": ["rows"]})
    assert kernels_of(toy.build())["aiter/module_gemm_a8w8_blockscale.so"] == "gfx950"


def test_without_the_section_one_server_starts_cold_and_the_report_lists_what_it_compiled(compiling, jobs, amd_gpu):
    compiling.set(
        profiles={"deep": {"speculation": {"steps": 4, "topk": 1, "draft_tokens": 5}, "env": {"BEFORE": MODULE}}}
    )
    compiling.build()
    for _ in range(2):  # the first run's cache hides nothing from the second
        report = compiling.run("smoke", "--out=out", "--json").json
        (start,) = report["cold_starts"]
        assert [kernel["name"] for kernel in start["compiled_at_start"]] == ["module_attention"]
        assert 0 < start["seconds_to_ready"] <= start["seconds_to_first_token"]
        assert ["compiling" in log.read_text() for log in sorted(Path("out").glob("*[34n].log"))] == [
            False,
            True,
            False,
        ]
    assert jobs == ["image", "kept", "kept"] * 2


def shipped(toy, registry, code=0):
    report = toy.run("ship", f"{registry.host}/team/sglang", *SKIPPED, code=code).json
    return {step["name"]: step for step in report["steps"]}


def test_ship_pins_what_its_servers_compiled_and_releases_the_image_that_it_gated(compiling, registry, jobs, amd_gpu):
    compiling.set(kernels={"ahead_of_time": []}, profiles={"one": {"env": {"BEFORE": MODULE}}})
    compiling.manifest.write_text("# a comment\n" + compiling.manifest.read_text())
    steps = shipped(compiling, registry)
    assert "module_attention (aiter)" in steps["capture kernels"]["summary"] and jobs == ["capture", "image"]
    gate = json.loads(Path(steps["full gate"]["report"]).read_text())
    assert {check["name"]: check["result"] for check in gate["checks"]}["no-speculation/baked-kernels"] == "pass"
    assert steps["build"]["summary"] != steps["bake kernels"]["summary"] == gate["image_digest"]
    text = compiling.manifest.read_text()
    assert (
        text.startswith("# a comment")
        and (compiling.manifest.parent / tomli.loads(text)["kernels"]["captured"]["file"]).is_file()
    )
    checks = compiling.run("verify", steps["publish"]["summary"], "--json").json["checks"]
    assert {check["result"] for check in checks if check["name"] != "signature"} == {"pass"}

    again = shipped(compiling, registry)
    assert again["publish"]["summary"] == steps["publish"]["summary"] and len(jobs) == 2

    compiling.manifest.write_text(text + '[env]\nOTHER = "1"\n')
    refused = compiling.run("ship", f"{registry.host}/team/sglang", *SKIPPED, "--skip=capture", code=1).json["steps"][1]
    assert "no gate could release it" in refused["summary"] and len(jobs) == 2
    assert "captures them again" in compiling.run("smoke", code=3).out


# The node's first start does not need the second module.
IN_THE_END = f"{MODULE}; mark = '/dayzero-models/started'; os.path.exists(mark) and compiler.compiles('AITER_JIT_DIR', 'module_late.so'); open(mark, 'w')"


def test_a_kernel_that_only_the_gate_compiles_is_baked_and_the_new_image_is_gated(compiling, registry, jobs, amd_gpu):
    compiling.set(kernels={"ahead_of_time": []}, profiles={"one": {"env": {"BEFORE": IN_THE_END}}})
    steps = shipped(compiling, registry)
    assert "should hold: 1 kernel [module_late (aiter)]" in steps["first gate"]["details"][0]
    assert jobs == ["capture", "image", "image"] and steps["publish"]["status"] == "ok"
    assert {"aiter/module_attention.so", "aiter/module_late.so"} == set(kernels_of(compiling.build()))


def test_a_baked_kernel_that_is_compiled_again_fails_the_gate_unless_the_recipe_accepts_it(compiling, amd_gpu):
    misses = "import compiler; compiler.compiles('FLYDSL_RUNTIME_CACHE_DIR', 'moe1_16/other_arguments.pkl')"
    compiling.set(kernels={"ahead_of_time": ["rows"]}, profiles={"one": {"env": {"BEFORE": f"{MODULE}; {misses}"}}})
    compiling.build()
    assert "it compiled what the image should hold: 1 kernel [moe1 (flydsl)]" in compiling.run("smoke", code=1).out
    compiling.set(accept={"findings": [{"kind": "compiled-kernel", "match": "moe1", "reason": "known"}]})
    compiling.build()
    assert "but for 1 that the recipe accepts" in compiling.run("smoke").out


def test_a_server_that_never_reaches_the_images_caches_does_not_pass(compiling, amd_gpu):
    compiling.set(kernels={"ahead_of_time": ["rows"]}, profiles={"one": {}})
    compiling.build()
    assert "could not be seen" in compiling.run("smoke", code=3).out


def test_a_users_own_cache_stands_with_a_warning_and_a_plain_python_makes_no_folder(compiling, docker):
    compiling.set(kernels={"ahead_of_time": ["rows"]})
    image = compiling.build("--load").report["loaded"]
    script = "python3 -c 'import os; print(os.listdir(\"/tmp\"))'; FLYDSL_RUNTIME_CACHE_DIR=/mine python3 -c 'import aiter' 2>&1"
    listed, warning = docker.run(image, "sh", "-c", script).splitlines()
    assert listed == "[]" and "FLYDSL_RUNTIME_CACHE_DIR is set, so the image's kernels" in warning
