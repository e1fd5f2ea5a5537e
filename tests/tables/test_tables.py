import codecs
import random
import re

import pytest

from builder.recipe.manifest import TablePin
from builder.support.errors import BadInput
from builder.tables.checkers import MoeChecker
from builder.tables.facts import AiterFacts, missing_kernels
from builder.tables.loading import LoadedTable
from builder.tables.recorded import RECORDED
from builder.tables.table import parse_table, write_table
from builder.tune.check import check_rows
from tests.helpers.tables import HEADER, KERNEL1, REGISTRY_SOURCE, row, table
from tests.helpers.tools import amd_data

pytestmark = pytest.mark.quick

CLEAN = table(row(token=16), row(token=1024, err2="12.5%", bw=242417.31))
(PIN,) = RECORDED.values()


def check_tables(tables, facts, gpu, compute_units):
    loaded = [LoadedTable(TablePin(each.name, None), each) for each in tables]
    return sorted(check_rows(loaded, MoeChecker(facts, gpu, compute_units))[0], key=lambda problem: problem.line)


def european(text):
    return re.sub(r"(?<=\d)\.(?=\d)", ",", text.replace(",", ";"))


def rewritten(data):
    parsed = parse_table(data if isinstance(data, bytes) else data.encode(), "t.csv")
    assert parsed.problems == ()
    return write_table((r.cells for r in parsed.rows), HEADER.split(",")).decode()


SAVES = {
    "bom-crlf": codecs.BOM_UTF8 + CLEAN.replace("\n", "\r\n").encode(),
    "utf16-tabs": CLEAN.replace(",", "\t").encode("utf-16"),
    "old-mac": CLEAN.replace("\n", "\r"),
    "decimal-commas": european(CLEAN),
    "european-thousands": european(CLEAN).replace(";1024;", ";1.024;").replace("242417", "242.417"),
    "thousands": CLEAN.replace(",1024,", ',"1,024",').replace("242417.31", '"242,417.31"'),
    "booleans": CLEAN.replace("per_1x32,1,0", "per_1x32,TRUE,FALSE"),
    "floats": CLEAN.replace("256,", "256.0,")
    .replace("0.5%", "0.50%")
    .replace("5.25", "5.250")
    .replace("12.5%", "0.125"),
    "title-and-blanks": "Tuned on Monday\nsep=,\n\n" + CLEAN.replace("\n", "\n,,,\n\n"),
    "remarks": CLEAN.replace("bw,_tag", "bw,_tag,Notes").replace(",\n", ',,"slow, try again"\n'),
    "upper-case": CLEAN.upper(),
    "spaces-and-quotes": "\n".join(", ".join(f'"{cell}"' for cell in line.split(",")) for line in CLEAN.splitlines()),
    "no-trailing-cell": CLEAN.replace(",\n", "\n"),
    "reordered": "\n".join(",".join(line.split(",")[::-1]) for line in CLEAN.splitlines()),
    "header-again": CLEAN + HEADER,
}


@pytest.mark.parametrize("name", SAVES)
def test_a_table_from_a_spreadsheet_reads_as_the_clean_one(name):
    assert rewritten(SAVES[name]) == CLEAN


def test_a_table_from_a_spreadsheet_gives_the_same_image(toy):
    path = toy.root / "manifests/moe/own.csv"
    path.write_text(CLEAN)
    digest = toy.build().digest
    path.write_bytes(codecs.BOM_UTF8 + f"My table\r\n\r\n{european(CLEAN)}".encode())
    assert toy.build().digest == digest


@pytest.mark.parametrize("seed", range(20))
def test_random_rows_survive_a_round_trip(seed):
    rng = random.Random(seed)
    rows = [row(token=rng.randrange(1, 10**5), us=round(rng.uniform(0.1, 10**4), rng.randint(1, 4))) for _ in range(20)]
    assert rewritten(table(*rows)) == rewritten(european(table(*rows))) == table(*rows)


@pytest.mark.parametrize(
    ("bad", "kind"),
    [
        (row(token="many"), "bad-value"),
        (row(token="1.5"), "bad-value"),
        (row(token="1e999999"), "bad-value"),
        (row(token=2, act_type="ActivationType.Sillu"), "bad-value"),
        (row(token=2, kernelName1="=cmd()"), "bad-value"),
        (row(token=2, us="15,3734"), "cell-count"),
        (row(token=2)[:40], "cell-count"),
        (row(us=1.0), "duplicate"),
        (row(token=2, cu_num=304), "other-gpu"),
        (row(token=2, us=-1), "failed"),
        (row(token=2, us="inf"), "failed"),
        (row(token=2, kernelName1=""), "failed"),
        (row(token=2, err1="98.0%"), "inaccurate"),
        (row(token=2, kernelName2="flydsl_gone"), "unknown-kernel"),
    ],
)
def test_problems_give_their_line(bad, kind):
    facts = AiterFacts("test", PIN.columns, missing_kernels=frozenset({"flydsl_gone"}))
    problems = check_tables([parse_table(f"title\n{table(row(), bad)}".encode(), "t.csv")], facts, "gfx950", 256)
    assert [(problem.line, problem.kind) for problem in problems] == [(4, kind)]


def test_a_column_that_this_aiter_would_not_read_matters_only_when_it_is_set():
    parsed = parse_table(f"{HEADER},xbf16\n{row()},0\n{row(token=2)},1\n".encode(), "t.csv")
    problems = check_tables([parsed], AiterFacts("test", PIN.columns), "gfx950", 256)
    assert [(problem.line, problem.kind) for problem in problems] == [(3, "unknown-column")]


@pytest.mark.parametrize("data", [b"", b"PK\x03\x04\0\0", b"a,b\n1,2\n"])
def test_what_is_no_table_is_refused(data):
    with pytest.raises(BadInput, match=r"t\.csv is not a tuned MoE table"):
        parse_table(data, "t.csv")


def test_the_record_of_the_pinned_aiter_matches_its_own_files():
    names = set(amd_data("aiter-7d604af/flydsl-kernel-names.txt").read_text().split())
    assert all(map(PIN.flydsl_names.fullmatch, names)) and PIN.flydsl_names.fullmatch(f"{KERNEL1}_fp4_sbm64")
    rng, listed = random.Random(0), sorted(names)
    for _ in range(50_000):  # splice real names together; the record must accept no more than aiter has
        one, other = (re.split("(?=[_x])", rng.choice(listed)) for _ in range(2))
        spliced = "".join(one[: rng.randint(1, len(one))] + other[rng.randint(1, len(other)) :])
        assert bool(PIN.flydsl_names.fullmatch(spliced)) == (spliced in names), spliced
    main = amd_data("aiter-7d604af/tuned_fmoe.csv")
    assert parse_table(main.read_bytes(), main.name).columns == PIN.columns


def test_only_a_row_of_one_stage_may_lack_its_second_kernel():
    rows = parse_table(table(row(kernelName2=""), row(token=32, kernelName2="", run_1stage=1)).encode(), "t.csv")
    assert [(problem.line, problem.kind) for problem in check_tables([rows], AiterFacts(""), "gfx950", 256)] == [
        (2, "failed")
    ]


def test_later_families_of_kernels_are_put_to_aiters_own_parsers(context):
    """As in aiter's mxfp4_kname.py, one parser raises for a bad name and the other gives None."""
    parsers = b"""
def _parse_mxfp4_g1_kname(name):
    if name.endswith("bad"):
        raise ValueError(name)
    return {}
def parse_flydsl_v2_gemm2_kernel(name):
    return None if name.endswith("bad") else {}
"""
    good, bad = ([f"flydsl_{family}_{end}" for family in ("mxmoe_g1", "moe2_layout")] for end in ("good", "bad"))
    assert missing_kernels(REGISTRY_SOURCE.encode(), [KERNEL1, *good, *bad], context, parsers) == set(bad)
    assert missing_kernels(REGISTRY_SOURCE.encode(), good, context) == set(good)


@pytest.mark.parametrize("time", [{"us1": "NaN"}, {"us2": "inf"}, {"us1": "-1"}])
def test_a_row_whose_stage_has_no_time_is_not_baked(toy, time):
    toy.write_table(row(**time))
    assert "tuning failed for this row" in toy.run("build", code=1).err
