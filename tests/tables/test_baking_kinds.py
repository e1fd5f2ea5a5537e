"""GEMM tables and Triton configs in a build, and the merged set."""

import codecs
import csv
import json
import random

import pytest

from builder.support.errors import BadInput
from builder.tables.kinds import KINDS
from builder.tables.table import parse_table, write_table
from builder.tables.triton_configs import parse_config, write_config
from tests.helpers import tables
from tests.helpers.bisecting import bisect, snapshot
from tests.helpers.gemm_aiter import (
    A8W8,
    BF16,
    BLOCK,
    CONFIG,
    CONFIGS,
    ROWWISE,
    TILES,
    UNBUILT,
    add_table,
    gemm_table,
    with_gemms,
)
from tests.helpers.images import AITER_AT, SGLANG_AT
from tests.helpers.repos import write_files

BAKED = f"{AITER_AT}/configs/model_configs/dayzero_{BLOCK}.csv"
TRITON_FILE = f"triton_3_6_0/{CONFIG}"


def baked_rows(built, path=BAKED):
    return [(row["M"], row["N"]) for row in csv.DictReader(built.read(path).decode().splitlines())]


def problems_of(toy, *files, code=1):
    return [
        (each["line"], each["kind"])
        for each in toy.run("tables", "check", *files, "--json", code=code).json["problems"]
    ]


def test_each_kind_is_baked_where_upstream_reads_it_and_verify_and_diff_know_it(toy):
    plain = with_gemms(toy).build()
    add_table(toy, "any-name.csv", gemm_table(BLOCK, {"M": 32}, {}, {"N": 4096}))
    add_table(toy, "b.csv", gemm_table(BF16, {}))
    add_table(toy, TRITON_FILE, json.dumps({"64": TILES, "1": TILES}))
    built = toy.build()
    assert baked_rows(built) == [("16", "1024"), ("32", "1024")]
    assert [each["kind"] for each in built.report["tables"]["left_out"]] == ["in-aiter"]
    assert baked_rows(built, BAKED.replace(BLOCK, BF16)) == [("16", "1024")]
    assert json.loads(built.read(f"{SGLANG_AT}/{CONFIGS}/{TRITON_FILE}")) == {"1": TILES, "64": TILES}
    checks = toy.run("verify", f"oci:{built.layout}", "--json", code=3).json["checks"]
    assert {check["name"]: check["result"] for check in checks}["layer"] == "pass"
    differences = toy.run("diff", f"oci:{plain.layout}", f"oci:{built.layout}", "--json").json["differences"]
    assert len(differences["other rows"]) == 2 + 1 + 2


def test_a_spreadsheets_gemm_table_bakes_to_the_same_image(toy):
    clean = gemm_table(BF16, {}, {"M": 32})
    add_table(with_gemms(toy), "b.csv", clean)
    digest = toy.build().digest
    saved = clean.replace(",", ";").replace(".5", ",5").replace("False", "FALSE").replace("\n", ";a remark\r\n\r\n")
    add_table(toy, "b.csv", codecs.BOM_UTF8 + f"My table\r\n{saved.replace('a remark', 'Notes', 1)}".encode())
    assert toy.build().digest == digest


@pytest.mark.parametrize(
    ("kind", "row", "words", "module"),
    [
        (BLOCK, {"kernelId": 1, "kernelName": UNBUILT}, "holds only the kernels of its own tables", "a8w8_blockscale"),
        (A8W8, {}, "has its shapes compiled in", "a8w8"),
    ],
)
def test_a_row_that_the_base_has_not_built_is_refused_dropped_or_compiled(toy, kind, row, words, module):
    add_table(with_gemms(toy), "own.csv", gemm_table(kind, row))
    said = toy.run("build", code=1).err
    assert "own.csv:2" in said and words in said and "rebuild = true" in said
    add_table(toy, "own.csv", gemm_table(kind, row), drop_rows=["not-built"])
    assert toy.build().report["tables"]["rows"] == {}
    add_table(toy, "own.csv", gemm_table(kind, row), rebuild=True)
    built = toy.build()
    assert [name for name in built.members if ".wh.module" in name] == [f"{AITER_AT}/jit/.wh.module_gemm_{module}.so"]
    assert built.report["tables"]["rows"] == {kind: 1}
    assert f"module_gemm_{module}" in json.dumps(built.report["stages"])
    checks = toy.run("verify", f"oci:{built.layout}", "--json", code=3).json["checks"]
    assert {check["name"]: check["result"] for check in checks}["layer"] == "pass"


@pytest.mark.parametrize(
    ("rows", "words"),
    [
        ([{"N": 4096, "us": 1.0}], "duplicate"),
        ([{"cu_num": 304, "gfx": "gfx942"}] * 2, "duplicate"),
        ([{"kernelName": "a8w8_blockscale_1x128_later"}], "has no kernel"),
        ([{"kernelName": UNBUILT}], "holds only the kernels"),
    ],
)
def test_the_rows_of_a_patch_are_checked_with_the_whole_set(toy, rows, words):
    table = {f"aiter/configs/model_configs/new_{BLOCK}.csv": gemm_table(BLOCK, *rows)}
    with_gemms(toy).aiter.patch(toy.root / "patches/aiter/0001-rows.patch", table)
    said = toy.run("build", code=1).err
    assert words in said and f"{BLOCK}.csv:" in said
    toy.aiter.patch(toy.root / "patches/aiter/0001-rows.patch", dict.fromkeys(table, gemm_table(BLOCK, {})))
    assert toy.run("tables", "check", "--json").json["problems"] == [] and toy.build()


def test_a_duplicate_that_only_the_base_has_stops_the_build(toy):
    with_gemms(toy, only_in_base={f"aiter/configs/model_configs/vendor_{BLOCK}.csv": gemm_table(BLOCK, {"N": 4096})})
    assert f"vendor_{BLOCK}.csv:2" in toy.run("build", code=1).err


def test_coverage_and_check_ask_the_base_once_a_build_has_surveyed_it(toy):
    with_gemms(
        toy, only_in_base={"aiter/configs/model_configs/vendor_tuned_fmoe.csv": tables.table(tables.row(token=64))}
    )
    untuned = toy.build().report["moe"]["untuned"]["fast"]
    assert 64 not in untuned and toy.run("moe", "coverage", "--json").json["layouts"][0]["untuned"] == untuned


def test_a_row_of_sglangs_own_that_cannot_run_is_named(toy):
    installer = 'Table(name="blockscale", env="AITER_CONFIG_GEMM_A8W8_BLOCKSCALE")'
    rows = gemm_table(BLOCK, {}, {"M": 32, "kernelName": UNBUILT})
    own = {"srt/utils/aiter_tuned_tables.py": installer, "srt/utils/aiter_tuned_configs/blockscale/model.csv": rows}
    (warning,) = with_gemms(toy, sglang=own).build().report["tables"]["warnings"]
    assert warning.startswith("1 rows of sglang's blockscale/model.csv are not-built")


def test_our_table_joins_a_list_that_the_base_sets_and_a_profile_may_not_hide_it(toy):
    variable, listed = KINDS[BLOCK].variable, f"/{AITER_AT}/configs/{BLOCK}.csv"
    add_table(with_gemms(toy, env=[f"{variable}={listed}"]), "own.csv", gemm_table(BLOCK, {"N": 4096}))
    built = toy.build()
    assert f"{variable}={listed}:/{BAKED}" in built.config["config"]["Env"]
    assert baked_rows(built) == [("16", "4096")]  # the table that has this key is not on the list
    toy.set(env={variable: "/mine.csv"})
    assert "would hide the baked tables" in toy.run("build", code=2).err


def test_bisect_blames_a_gemm_table(toy):
    add_table(with_gemms(toy), "own.csv", gemm_table(BLOCK, {}))
    good = snapshot(toy, "good")
    add_table(toy, "own.csv", gemm_table(BLOCK, {}, {"M": 48}, {"M": 64}))
    toy.set(env={"A": "1"})
    test = f"! grep -q ,48, $DAYZERO_AITER_DIR/aiter/configs/model_configs/dayzero_{BLOCK}.csv"
    (culprit,) = bisect(toy, good, snapshot(toy, "bad"), "--run", test)["culprits"]
    assert culprit["component"] == "tables" and "48" in culprit["title"]


def test_check_gives_each_problem_of_a_gemm_table_its_line(toy):
    bad = [
        ({"us": 1.0}, "duplicate"),
        ({"N": 7168}, "duplicate"),
        ({"M": "many"}, "bad-value"),
        ({"M": 1, "cu_num": 304}, "other-gpu"),
        ({"M": 2, "us": -1}, "failed"),
        ({"M": 3, "errRatio": 0.9}, "inaccurate"),
        ({"M": 4, "libtype": "cktile"}, "unknown-kernel"),
        ({"M": 5, "splitK": ""}, "bad-value"),
    ]
    write_files(".", {"t.csv": gemm_table(BLOCK, {}, *(row for row, _ in bad))})
    assert problems_of(with_gemms(toy), "t.csv") == [(line, kind) for line, (_, kind) in enumerate(bad, 3)]
    write_files(".", {"t.csv": gemm_table(A8W8, {"kernelId": 7})})
    assert problems_of(toy, "t.csv") == [(2, "unknown-kernel")]


def test_check_of_a_triton_config(toy):
    entries = {"1": {**TILES, "BLOCK_SIZE_M": 24}, "2": {"BLOCK_SIZE_M": 16}, "4": {**TILES, "warps": 1}, "x": TILES}
    other = TRITON_FILE.replace("AMD_Instinct_MI355X", "NVIDIA_H200")
    write_files(".", {TRITON_FILE: json.dumps(entries), other: json.dumps({"1": TILES}), "mine.json": "{}"})
    kinds = [kind for _, kind in problems_of(with_gemms(toy), TRITON_FILE)]
    assert kinds == ["bad-value", "missing-column", "unknown-column", "bad-value"]
    assert problems_of(toy, other) == [(1, "other-gpu")]
    assert "keep the tuner's name" in toy.run("tables", "check", "mine.json", code=2).err


def test_merge_keeps_the_fastest_row_of_one_kind(toy):
    files = {"a.csv": gemm_table(BLOCK, {"us": 9.0}, {"M": 32}), "c.csv": gemm_table(BF16, {})}
    write_files(".", {**files, "b.csv": gemm_table(BLOCK, {"us": 8.0}, {"M": 32, "us": 1.0, "errRatio": 0.9})})
    with_gemms(toy).run("tables", "merge", "a.csv", "b.csv", "-o", "out.csv")
    rows = csv.DictReader((toy.folder / "out.csv").read_text().splitlines())
    assert [(row["us"], row["origin"]) for row in rows] == [("8.0", "b.csv:2"), ("5.5", "a.csv:3")]
    assert "one kind" in toy.run("tables", "merge", "a.csv", "c.csv", "-o", "out2.csv", code=2).err


def test_the_kind_comes_from_the_kernels_or_the_name_and_is_never_guessed():
    assembly = gemm_table(BLOCK, {"libtype": "asm", "kernelName": "_ZN5aiter"}).encode()
    assert parse_table(gemm_table(A8W8, {"kernelName": ROWWISE}).encode(), "t.csv", kind=None).kind.name == A8W8
    assert (
        parse_table(assembly, "mine_a4w4_blockscale_tuned_gemm.csv", kind=None).kind.name
        == "a4w4_blockscale_tuned_gemm"
    )
    with pytest.raises(BadInput, match=r"t\.csv could be a table of"):
        parse_table(assembly, "t.csv", kind=None)


@pytest.mark.parametrize("seed", range(10))
def test_random_gemm_rows_and_configs_survive_a_round_trip(seed):
    rng = random.Random(seed)
    sizes = sorted(rng.sample(range(1, 10**5), 20))
    text = gemm_table(
        rng.choice([BLOCK, A8W8, BF16]), *({"M": m, "us": round(rng.uniform(0.1, 1e4), 4)} for m in sizes)
    )
    table = parse_table(text.encode(), "t.csv", kind=None)
    assert write_table((row.cells for row in table.rows), table.columns).decode() == text
    config = {str(size): {**TILES, "num_stages": rng.randrange(5), "USE_TMA": rng.random() < 0.5} for size in sizes}
    assert json.loads(write_config(parse_config(json.dumps(config).encode(), TRITON_FILE, "c").rows)) == config
