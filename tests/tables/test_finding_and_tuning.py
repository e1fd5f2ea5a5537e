import json
import os
import sys
from pathlib import Path

import pytest

from builder.runners.server.profile import Profile
from builder.tables.kinds import BF16 as BF16_KIND
from builder.tables.kinds import KINDS
from builder.tune.gaps import _shares
from builder.tune.shapes import Shape
from tests.helpers import releases
from tests.helpers.gemm_aiter import (
    BF16,
    BLOCK,
    CONFIG,
    UNBUILT,
    add_table,
    config_miss,
    gemm_miss,
    gemm_table,
    with_gemms,
)
from tests.helpers.images import under
from tests.helpers.real_lookup import agreement
from tests.helpers.repos import git_over_http, write_files
from tests.helpers.scripted_server import MOE_MISS
from tests.helpers.scripted_tuners import AITER_TUNERS, TRITON_TUNER
from tests.helpers.tables import row, table

LATER = "aiter/configs/model_configs/later_{}.csv"


def logged(*lines):
    write_files(".", {"server.log": "".join(lines)})
    return ["--log", "server.log"]


def moe_miss(tokens):
    return MOE_MISS.format(tokens=tokens) + "\n"


def test_a_log_gives_the_misses_of_every_kind_and_the_tuners_input(toy):
    log = logged(moe_miss(8), gemm_miss(BLOCK, 20) * 2, gemm_miss(BF16, 3), config_miss())
    report = with_gemms(toy).run("tables", "coverage", *log, "--untuned", "todo", "--json", code=1).json
    found = [(each["kind"], each["key"].get("M"), each["lines"]) for each in report["fallbacks"]]
    assert found == [("tuned_fmoe", None, 1), (BLOCK, 20, 2), (BF16, 3, 1), ("triton_moe", None, 1)]
    assert Path("todo/a8w8_blockscale_untuned_gemm.csv").read_text() == "M,N,K\n20,1024,512\n"
    later = logged(gemm_miss(BLOCK, 20), gemm_miss("a2w2_tuned_gemm", 1))
    assert "1 lookups in a form that is not understood" in toy.run("tables", "coverage", *later, code=2).err


def test_without_a_dry_run_coverage_says_what_it_could_not_see(toy):
    report = toy.run("tables", "coverage", "--offline", "--json", code=3).json
    assert (report["shapes_from"], report["layouts"][0]["tuned"]) == ("[moe.shape]", [16, 32])
    assert "need a dry run" in report["not_checked"][0]


@pytest.fixture
def history(toy):
    """Commits after the pin. The last two bring kernels that the pin lacks, or has not built."""
    moe = LATER.format("tuned_fmoe")
    return [
        with_gemms(toy).aiter.commit({moe: table(row(token=1))}),
        toy.aiter.commit({moe: table(row(token=1), row(token=2), row(token=4, kernelName1="flydsl_new"))}),
        toy.aiter.commit({moe: table(*(row(token=tokens, kernelName1="flydsl_new") for tokens in (1, 2, 4)))}),
        toy.aiter.commit({LATER.format(BLOCK): gemm_table(BLOCK, {"M": 32, "kernelName": UNBUILT})}),
    ]


def test_find_pins_the_version_with_most_rows_that_can_run(toy, history):
    toy.build()
    toy.manifest.write_bytes(b"# mine\r\n" + toy.manifest.read_bytes().replace(b"\n", b"\r\n"))
    before, log = toy.manifest.read_bytes(), logged(*map(moe_miss, (1, 2, 4)), gemm_miss(BLOCK, 20))
    shown = toy.run("tables", "find", *log, "--dry-run", "--json").json
    assert toy.manifest.read_bytes() == before and shown["passed_over"] == {"unknown-kernel": 1, "not-built": 1}
    (found,) = toy.run("tables", "find", *log, "--json").json["tables"]
    assert (found["commit"], [key["token"] for key in found["fills"]]) == (history[1], [1, 2])
    after = toy.manifest.read_bytes()
    assert after.startswith(before.rstrip()) and after.count(b"\n") == after.count(b"\r\n")
    assert toy.build().report["moe"]["untuned"]["fast"][:2] == [4, 8]
    (found,) = toy.run("tables", "find", *log, "--rebuild", "--json").json["tables"]
    assert (found["commit"], found["rebuild"], toy.build().report["tables"]["rows"]) == (history[3], True, {BLOCK: 1})


def test_find_reads_a_server_too_and_a_child_manifest_keeps_the_tables_that_it_inherits(toy, history):
    toy.aiter.git("config", "uploadpack.allowFilter", "true")
    toy.aiter.git("config", "uploadpack.allowAnySHA1InWant", "true")
    add_table(toy, "parents.csv", gemm_table(BF16, {}))
    with git_over_http(toy.folder) as host:
        toy.set(aiter={**toy.recipe["aiter"], "git": f"http://{host}/aiter"})
        write_files(toy.root, {"manifests/child.toml": 'extends = "toy"\n'})
        (found,) = toy.run("tables", "find", "child", *logged(moe_miss(1)), "--json").json["tables"]
        assert found["commit"] == history[0]
        built = toy.build("child")
    assert [each["name"] for each in json.loads(built.labels["dayzero.tables"])] == [
        "own.csv",
        "parents.csv",
        "later_tuned_fmoe.csv",
    ]


@pytest.fixture
def tuning(toy, amd_gpu, monkeypatch):
    """Runs `tables tune` in a folder that stands for the image."""
    files = {**under("aiter", AITER_TUNERS), "aiter/aiter/__init__.py": "", "python/sglang/__init__.py": ""}
    files["benchmark/kernels/fused_moe_triton/tuning_fused_moe_triton.py"] = TRITON_TUNER
    write_files(toy.folder / "image", {**files, "python/triton.py": '__version__ = "3.6.0+git1"'})
    write_files(toy.folder, {"models/tuned": ""})
    monkeypatch.setenv("PYTHONPATH", f"{toy.folder}/image/aiter:{toy.folder}/image/python")
    monkeypatch.setenv("PATH", f"{os.path.dirname(sys.executable)}{os.pathsep}{os.environ['PATH']}")
    with_gemms(toy)
    return lambda *options, code=0: toy.run("tables", "tune", "--runner", "local", *options, "--json", code=code).json


def test_tune_takes_the_weightiest_first_keeps_to_its_budget_and_goes_on_later(toy, tuning):
    log = logged(gemm_miss(BLOCK, 16, 128), gemm_miss(BLOCK, 16, 8192), gemm_miss(BLOCK, 13, 2048))
    write_files(toy.folder, {"models/stall": "16x2048"})
    stopped = tuning(*log, "--budget", "4s", code=1)
    assert stopped["out_of_time"] and [key["N"] for key in stopped["missing"]] == [2048, 128]
    write_files(toy.folder, {"models/stall": None})
    assert tuning(*log, "--add")["rows"] == 3
    assert Path("models/tuned").read_text() == "16x8192 16x2048 16x128 "
    assert toy.build().report["tables"]["rows"] == {BLOCK: 3}


def test_tune_runs_each_kinds_tuner(toy, tuning):
    assert tuning(*logged(moe_miss(8), gemm_miss(BF16, 4), config_miss()), "--add")["rows"] == 3
    built = toy.build().report
    assert built["tables"]["rows"] == {BF16: 1, "triton_moe": 1} and 8 not in built["moe"]["untuned"]["fast"]
    assert (toy.root / "manifests/tables/toy/triton_3_6_0" / CONFIG).is_file()
    other = tuning(*logged(config_miss(CONFIG.replace("4096", "512"))), code=1)
    assert [problem["kind"] for problem in other["rejected"]] == ["other-shape"]


def test_a_shapes_share_counts_its_layers_and_no_batch_that_the_server_never_forms():
    def shape(n, calls):
        keys = {m: ("256", str(m), str(n), "512", *BF16_KIND.key_columns[4:]) for m in (8, 4096)}
        return Shape(KINDS[BF16], Profile("p"), "target", "", keys, calls, largest_batch=1024)

    shares = _shares([shape(100, 9), shape(300, 1)])
    assert {key[1:3]: share for (_, key), share in shares.items()} == {("8", "100"): 0.75, ("8", "300"): 0.25}


@pytest.mark.upstream
@pytest.mark.parametrize("units", [304, 80])
def test_every_kind_of_lookup_agrees_with_the_published_aiters_own_code(tmp_path, context, units):
    counts, differing = agreement(releases.unpacked_aiter(tmp_path / "aiter"), "gfx942", units, tmp_path, context)
    with_both = {kind for kind, _ in counts if 0 < counts[kind, "hits"] < counts[kind, "lookups"]}
    assert differing == [] and len(with_both) >= 3, counts
