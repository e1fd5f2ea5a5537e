import csv
import json
import os
import random
import sys

import pytest

from builder.recipe.manifest import MoeShape
from builder.recipe.sources.wheels import fetch_wheel, unpack_wheel
from builder.runners.server.profile import Profile
from builder.tables.columns import KEY_COLUMNS, TOKEN
from builder.tables.facts import merged_tables, read_facts
from builder.tables.lookup import TunedKeys, lookup_key
from builder.tables.rules import JUNE_2026_RULES
from builder.tables.table import parse_table
from tests.helpers import releases
from tests.helpers.cli import dayzero
from tests.helpers.repos import write_files
from tests.helpers.tables import HEADER, row, table
from tests.helpers.tools import amd_data, sh

KEEP = "['pandas', 'numpy', 'dateutil', 'pytz', 'six', 'tzdata', 'pyarrow', 'numexpr', 'bottleneck', 'zstandard']"
# aiter's real lookup on the CPU. It reports a hit or a miss only in its log, so that is what we read.
REAL_LOOKUP = f"""
import json, pathlib, sys, types, pandas
from builder.proofs import standins
package, said, keys = pathlib.Path(sys.argv[1]), [], json.load(sys.stdin)
cu = [0]
known = dict(logger=types.SimpleNamespace(info=said.append), get_cu_num=lambda: cu[0], get_gfx=lambda: "gfx950",
             AITER_CONFIG_FMOE_FILE=str(package / "configs/tuned_fmoe.csv"))
standins.install(package, r"aiter\\.fused_moe", known, keep={KEEP})
import aiter.fused_moe as moe
moe.get_block_size_M, found = lambda *args: 32, []
for cu[0], token, dim, inter, experts, topk, act, dtype, qa, qw, qtype, g1u1, weighted in keys:
    moe.get_2stage_cfgs.__wrapped__(moe.get_padded_M(token), dim, inter, experts, topk, dtype, qa, qw, qtype, g1u1, act, weighted, 0, 0, None, None)
    found.append(said[-1])
print(json.dumps(found))
"""
# aiter's real tuner, with its own parser, resume logic and CSV writer; only the timing on a GPU is replaced.
TUNER = f"""
import logging, os, pathlib, re, runpy, pandas
from builder.proofs import standins
real = pathlib.Path(os.environ["REAL_AITER"])
standins.install(real / "aiter", r"aiter\\.utility\\.base_tuner", dict(device_count=lambda: 1, logger=logging.getLogger()), keep={KEEP})
script = real / "aiter_meta/hsa/gfx942/fmoe_2stages/tune.py"
tuner = runpy.run_path(str(script))["FmoeTuner"]
def timed(self, batch, *rest):
    (shape,) = batch.to_dict("records")
    if shape["token"] == int(os.environ.get("DIE_AT", 0)):
        os._exit(139)
    open(os.environ["TIMED"], "a").write(f"{{shape['token']}} ")
    values = dict(zip({HEADER!r}.split(",")[:-1], {row()!r}.split(",")), **shape)
    return [dict(values, us=-1 if shape["token"] == 4 else 9.5)]
tuner.tune, tuner.get_cu_num, tuner.tune_summary = timed, lambda self: 256, lambda *args: None
tuner.post_process = lambda self, results, *rest: pandas.DataFrame(results)
exec(re.sub(r"(?s).*\\nif __name__ == .__main__.:", "if True:", script.read_text()), dict(FmoeTuner=tuner))
"""


def rows_of(path):
    return list(csv.DictReader(path.read_text().splitlines()))


@pytest.mark.upstream
def test_our_lookup_agrees_with_aiters_own_code(context):
    package = releases.aiter_tree().package_folder

    def read(path):
        return (package / path).read_bytes() if (package / path).is_file() else None

    rows, rng = parse_table(read("configs/tuned_fmoe.csv"), "t").rows, random.Random(0)
    keys = [list(r.key) for r in rows]
    for key in map(list, rng.choices(keys, k=1500)):
        place = rng.randrange(len(key))
        key[place] = str(rng.randrange(1, 200_000)) if place == TOKEN else rng.choice(rows).key[place]
        keys.append(key)
    typed = [[int(part) if part.isdigit() else part for part in key] for key in keys]
    theirs = [
        " default for " not in line
        for line in json.loads(sh(sys.executable, "-c", REAL_LOOKUP, package, input=json.dumps(typed)))
    ]
    facts = {cu: read_facts("", read, merged_tables([]), [], int(cu), context) for cu in {key[0] for key in keys}}
    tuned = {cu: TunedKeys(each.own_keys, each.rules) for cu, each in facts.items()}
    ours = [
        tuned[key[0]].find((key[0], str(tuned[key[0]].rules.bucket(int(key[1]))), *key[2:])) is not None for key in keys
    ]
    assert len(rows) == 773 and 300 < sum(theirs) < len(keys) - 300
    assert ours == theirs


def test_the_pinned_aiters_rules():
    shape = MoeShape(6144, 2048, 256, 8, "mxfp4", fused_shared_experts=1)

    def key(tokens=20, **layout):
        return lookup_key(shape, Profile("p", **layout), "gfx950", 256, tokens, JUNE_2026_RULES)

    assert key(tp=4)[:6] == ("256", "32", "6144", "512", "257", "9")
    assert key(tp=8, ep=4)[3:6] == ("1024", "65", "8")
    assert key(tp=8, args=("--disable-shared-experts-fusion",))[3:6] == ("256", "256", "8")
    assert [key(tokens)[TOKEN] for tokens in (1, 16385, 32769, 131071, 131072)] == [
        "1",
        "32768",
        "32768",
        "32768",
        "131072",
    ]
    rows = parse_table(
        table(row(token=32768, act_type="ActivationType.Gelu"), row(token=32, _tag="other")).encode(), "t"
    ).rows
    tuned = TunedKeys({r.identity: "t" for r in rows}, JUNE_2026_RULES)
    assert [tuned.table_of(key(tokens, tp=4)) for tokens in (32, 200_000)] == [None, "t"]


def test_check_and_coverage_reproduce_the_counts_of_amds_table(monkeypatch):
    report = dayzero("moe", "check", amd_data("mirror/glm5_fp4_tuned_fmoe.csv"), "--offline", "--json", code=1).json
    assert (report["rows"], [problem["kind"] for problem in report["problems"]]) == (128, ["unknown-kernel"] * 14)
    dayzero("moe", "coverage", "--offline", code=3)
    monkeypatch.setenv("DAYZERO_MIRROR", str(amd_data("mirror")))
    layouts = dayzero("moe", "coverage", "--offline", "--json").json["layouts"]
    assert [layout["untuned"] for layout in layouts] == [[1, 2, 4, 8, 32, 128, 256, 512], [1, 2]]
    for own in amd_data("aiter-7d604af/model_configs").iterdir():
        assert dayzero("moe", "check", own, "--offline", "--json").json["rows"] > 0


def test_check_finds_duplicates_across_tables_and_with_aiters_own(toy):
    write_files(toy.folder, {"a.csv": table(row()), "b.csv": table(row(token=2), row(), row(model_dim=4096))})
    problems = toy.run("moe", "check", "a.csv", "b.csv", "--json", code=1).json["problems"]
    assert [(problem["file"], problem["line"], problem["kind"]) for problem in problems] == [
        ("b.csv", 3, "duplicate"),
        ("b.csv", 4, "duplicate"),
    ]


def test_merge_keeps_the_fastest_valid_row_and_its_origin(toy):
    write_files(
        toy.folder,
        {
            "a.csv": table(row(us=9.0), row(token=2, us=5.0)),
            "b.csv": table(row(us=8.0), row(token=2, us=1.0, err1="90.0%")),
        },
    )
    assert len(toy.run("moe", "merge", "a.csv", "b.csv", "-o", "once.csv", "--json").json["left_out"]) == 1
    toy.run("moe", "merge", "once.csv", "a.csv", "-o", toy.root / "manifests/moe/own.csv")
    assert [(r["us"], r["origin"]) for r in rows_of(toy.root / "manifests/moe/own.csv")] == [
        ("5.0", "a.csv:3"),
        ("8.0", "b.csv:2"),
    ]
    assert [r["from"] for r in json.loads(toy.build().read("dayzero/moe-origins.json"))["rows"]] == [
        "a.csv:3",
        "b.csv:2",
    ]
    toy.run("moe", "merge", "a.csv", "b.csv", "-o", "b.csv", code=2)


def test_a_log_shows_the_shapes_that_really_fell_back(toy):
    tail = "6144, 512, 257, 9, {}, 'torch.bfloat16', 'torch.float4_e2m1fn_x2', 'torch.float4_e2m1fn_x2', 'QuantType.per_1x32', True, False)"
    old, new = tail.format("'ActivationType.Silu'"), tail.format("<ActivationType.Silu: 0>")
    lines = [
        f"[aiter] [fused_moe] using 2stage (kernelName1='a', kernelName2='b') for (256, 16, {old} ",
        f"[aiter] [fused_moe] using 2stage default for (256, 2, {old}",
        f"\x1b[33m[TP0] [fused_moe] no tuned FlyDSL config for ('gfx950', 256, 1, {new}, using heuristic FlyDSL fallback (kn1='x')",
    ]
    (toy.folder / "server.log").write_text("\r\n".join(lines))
    report = toy.run("moe", "coverage", "--log", "server.log", "--untuned", "todo.csv", "--json", code=1).json
    assert ([entry["key"]["token"] for entry in report["fallbacks"]], report["tuned"]) == ([1, 2], 1)
    assert list(rows_of(toy.folder / "todo.csv")[0].values()) == row(token=1).split(",")[1 : len(KEY_COLUMNS)]
    (toy.folder / "server.log").write_text("nothing of note")
    toy.run("moe", "coverage", "--log", "server.log", code=2)


@pytest.mark.upstream
def test_tune_drives_aiters_real_tuner_resumes_and_lists_what_is_missing(toy, monkeypatch, amd_gpu):
    wheel = fetch_wheel(releases.AITER_WHEEL, releases.CONTEXT)
    for part in ("aiter/utility/", "aiter_meta/hsa/gfx942/fmoe_2stages/"):
        unpack_wheel(wheel, wheel.name, part, toy.folder / "real" / part)
    write_files(
        toy.folder, {"image/aiter/__init__.py": "", "image/csrc/ck_gemm_moe_2stages_codegen/gemm_moe_tune.py": TUNER}
    )
    env = {
        "PYTHONPATH": toy.folder / "image",
        "REAL_AITER": toy.folder / "real",
        "TIMED": toy.folder / "timed",
        "DIE_AT": 64,
    }
    for name, value in {**env, "PATH": f"{os.path.dirname(sys.executable)}{os.pathsep}{os.environ['PATH']}"}.items():
        monkeypatch.setenv(name, str(value))
    crashed = toy.run("moe", "tune", "--runner", "local", code=1)
    assert "status 139" in crashed.out, crashed.err
    monkeypatch.delenv("DIE_AT")
    report = toy.run("moe", "tune", "--runner", "local", "--json", code=1).json
    assert ([key["token"] for key in report["missing"]], report["rows"]) == ([4], 13)
    assert (toy.folder / "timed").read_text().startswith("1 2 4 8 4 64 128 ")
    toy.recipe["moe"]["tables"].append({"file": "moe/toy-tuned.csv"})
    toy.set()
    assert toy.build().report["moe"]["untuned"] == {"fast": [4]}
