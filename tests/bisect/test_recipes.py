import json
import shlex
import shutil
from pathlib import Path

import pytest

from builder.runners.server.profile import Profile, Speculation, profile_from
from tests.helpers import tables
from tests.helpers.bisecting import NO_FAULT, SOURCE, add_patch, bisect, grow, pin, snapshot
from tests.helpers.cli import dayzero
from tests.helpers.images import SGLANG_AT, Built, make_layout
from tests.helpers.repos import write_files
from tests.helpers.tools import tool
from tests.helpers.toy import MODEL, SGLANG, base_layer

BAKED = "$DAYZERO_AITER_DIR/aiter/configs/model_configs/dayzero_tuned_fmoe.csv"


def named(report):
    return [(culprit["component"], culprit["id"]) for culprit in report["culprits"]]


def layer_of(trial):
    return Built(trial["image"].split(":")[1])


@pytest.fixture
def week(toy):
    """Two workspaces between which sglang, aiter, the base, the patches, the table and the settings all moved."""
    add_patch(toy, 2, "dropped")
    good = snapshot(toy, "good")
    commits = grow(toy.sglang, 6, culprit=4)
    aiter = toy.aiter.commit({"aiter/new.py": ""})
    pin(toy, "sglang", commits[6])
    pin(toy, "aiter", aiter)
    (toy.patches / "0002-dropped.patch").unlink()
    for number, name in enumerate(("a", "b", "c"), 2):
        add_patch(toy, number, name)
    toy.write_table(tables.row(token=16, us=1.5), tables.row(token=32, block_m=128), tables.row(token=64))
    newer = base_layer({**SGLANG, "srt/number.py": "6\nfault\n"}) | {"sgl-workspace/aiter/aiter/new.py": ""}
    toy.set(
        base={"image": make_layout(toy.folder / "base2", [{"etc/os": "newer"}, newer])}, env={"A": "1", "SLOW": "1"}
    )
    return good, snapshot(toy, "bad"), commits


IN_IMAGE = 'grep -rqsa "{}" "$(echo "$DAYZERO_IMAGE" | cut -d: -f2)/blobs"'


@pytest.mark.parametrize(
    ("test", "component", "words"),
    [
        (NO_FAULT, "sglang", "Change 4"),
        ("test ! -e $DAYZERO_AITER_DIR/aiter/new.py", "aiter", "Change"),
        ("! " + IN_IMAGE.format("SLOW=1"), "settings", "adding env.SLOW"),
        (f"test ! -e {SOURCE}/srt/b.py", "patches", "adding 0003-b.patch"),
        (f"test -e {SOURCE}/srt/dropped.py", "patches", "removing 0002-dropped.patch"),
        (f"! grep -q ',32,.*,128,' {BAKED}", "tables", "changing the row for 32 tokens"),
        (
            '! find -L "$(echo "$DAYZERO_IMAGE" | cut -d: -f2)/blobs" -type f -exec zcat -f {} + | grep -qa newer',
            "base",
            "base2",
        ),
    ],
)
def test_when_everything_moved_it_finds_the_component_and_the_change_in_it(toy, week, test, component, words):
    report = bisect(toy, week[0], week[1], "--run", test)
    (culprit,) = report["culprits"]
    assert culprit["component"] == component and words in culprit["title"]
    assert {trial["method"] for trial in report["trials"]} == {"layer"}
    dayzero(*shlex.split(report["reproduce"])[1:])


def test_two_changes_that_only_together_cause_it_are_both_named(toy, week):
    test = f"{NO_FAULT} || test ! -e {SOURCE}/srt/c.py"
    report = bisect(toy, week[0], week[1], "--no-image", "--run", test)
    assert report["together"] and named(report) == [("patches", "0004-c.patch"), ("sglang", week[2][4])]
    test = f"test ! -e {SOURCE}/srt/a.py || test ! -e {SOURCE}/srt/c.py"
    said = toy.run("bisect", "--good", week[0], "--bad", week[1], "--no-image", "--run", test).out
    assert "only these 2 changes together" in said and "0002-a.patch" in said and "0004-c.patch" in said


def test_a_candidate_layer_holds_upstreams_changes_and_leaves_the_latest_build_alone(toy):
    digest = toy.build().digest
    start = toy.sglang.head
    gone = {"python/sglang/launch_server.py": None, "python/sglang/blob.bin": b"\0\1", "docs/page.md": "words"}
    commits = grow(toy.sglang, 2, culprit=2, extra=lambda number: {} if number else gone)
    report = bisect(toy, start, commits[2], "--run", f"! grep -qs fault {SOURCE}/srt/number.py")
    assert layer_of(report["trials"][0]).digest == digest
    bad = layer_of(report["trials"][1])
    assert (bad.read(f"{SGLANG_AT}/srt/number.py"), bad.read(f"{SGLANG_AT}/blob.bin")) == (b"2\nfault\n", b"\0\1")
    assert f"{SGLANG_AT}/.wh.launch_server.py" in bad.members and b"patched" in bad.read(f"{SGLANG_AT}/srt/model.py")
    kept = Path(report["report"]).parent / "nearest-bad"
    assert dayzero("build", "--workspace", kept, "--json").json["digest"] == bad.digest
    latest = [json.loads(file.read_text())["digest"] for file in (toy.folder / "cache/builds").glob("latest-*")]
    assert sorted(latest) == sorted([digest, bad.digest])


def test_a_patch_that_was_rebased_by_hand_is_used_where_the_old_one_conflicts(toy):
    good = snapshot(toy, "good")
    clash = SGLANG["srt/model.py"].replace("line_10 = 10", "line_10 = 'upstream'")
    commits = grow(toy.sglang, 8, culprit=6, extra=lambda number: {MODEL: clash} if number >= 2 else {})
    toy.sglang.patch(toy.patches / "0001-fix.patch", {MODEL: clash.replace("upstream", "patched")})
    pin(toy, "sglang", commits[8])
    report = bisect(toy, good, "toy", "--no-image", "--run", f"! grep -qs fault {SOURCE}/srt/number.py")
    assert report["first_bad"] == commits[6] and "skip" not in {trial["result"] for trial in report["trials"]}


def test_locks_are_ends(toy):
    commits = grow(toy.sglang, 4, culprit=3)
    toy.set(sglang={"git": str(toy.sglang.path), "ref": "moving"})
    for name, commit in (("old", commits[0]), ("new", commits[4])):
        toy.sglang.git("branch", "-f", "moving", commit)
        toy.run("lock")
        shutil.copy(toy.lock, f"{name}.lock.json")
    assert bisect(toy, "old.lock.json", "new.lock.json", "--no-image", "--run", NO_FAULT)["first_bad"] == commits[3]


@pytest.mark.parametrize("is_built_here", [True, False])
def test_published_images_are_taken_apart(toy, registry, is_built_here):
    toy.set(base={"image": registry.upload(toy.base, "base:1")}, env={"OLD": "1"})
    good = toy.build("--push", f"{registry.host}/image:good").report["pushed"]
    for number, name in enumerate(("a", "b"), 2):
        add_patch(toy, number, name)
    toy.write_table(tables.row(token=16))
    toy.set(env={"NEW": "1"})
    bad = toy.build("--push", f"{registry.host}/image:bad").report["pushed"]
    shutil.rmtree(toy.patches)
    if not is_built_here:
        shutil.rmtree(toy.folder / "cache")
    assert named(bisect(toy, good, bad, "--run", f"test ! -e {SOURCE}/srt/b.py")) == [("patches", "0003-b.patch")]
    assert (
        "removing the row for 32"
        in bisect(toy, good, bad, "--run", f"grep -q ^256,32, {BAKED}")["culprits"][0]["title"]
    )
    report = bisect(toy, good, bad, "--run", IN_IMAGE.format("OLD=1"), "--no-proofs")
    assert named(report) == [("settings", "env.OLD")]


@pytest.mark.parametrize(
    "profile", [Profile("a"), Profile("b", 8, 2, 4, Speculation(5, 1, 6, "NEXTN"), ("--x", "1"), {"A": "b"})]
)
def test_a_profile_comes_back_from_its_arguments(profile):
    assert profile_from(profile.name, {"args": profile.server_args("m"), "env": profile.env}) == profile


@pytest.fixture
def nightlies(toy, registry):
    """Five nightlies, three commits apart, and other tags among them. The fault is in the fourth."""
    commits, names = grow(toy.sglang, 12, culprit=8), []
    for day in range(5):
        layer = base_layer({**SGLANG, "srt/number.py": f"{3 * day}\n" + "fault\n" * (day >= 3)})
        layer |= {"sgl-workspace/sglang/.git/HEAD": commits[3 * day], "etc/rocm": "slow" * (day >= 2)}
        layout = make_layout(toy.folder / f"day{day}", [layer])
        names.append(registry.upload(layout, f"nightly:v0.5.{14 + day // 2}-mi35x-2026070{day + 1}"))
    for decoy in ("v0.5.14-mi30x-20260703", "v0.5.15-mi35x", "latest"):
        registry.upload(toy.base, f"nightly:{decoy}")
    return names, commits


def test_between_nightlies_it_finds_the_image_and_then_its_commit(toy, registry, nightlies):
    names, commits = nightlies
    report = bisect(toy, names[0], names[4], "--stock", "--no-commits", "--run", NO_FAULT)
    assert report["first_bad"] == names[3] and len(report["trials"]) == 4
    assert all(trial["image"].startswith(f"{registry.host}/nightly:") for trial in report["trials"])
    report = bisect(toy, names[0], names[4], "--run", NO_FAULT, "--push", f"{registry.host}/candidates")
    assert (report["first_bad"], report["culprits"][0]["inside"][0]["id"]) == (commits[8], names[3])
    assert registry.inspect(report["trials"][-1]["image"].partition("/")[2])["Labels"]["dayzero.method"] == "layer"
    assert (
        bisect(toy, names[4], names[0], "--stock", "--no-commits", "--run", f"! {{ {NO_FAULT}; }}")["first_good"]
        == names[3]
    )


def test_a_nightly_is_blamed_itself_when_its_sources_are_innocent(toy, registry, nightlies):
    test = f"! {tool('crane')} export $DAYZERO_IMAGE - | tar -xO etc/rocm | grep -q slow"
    report = bisect(toy, nightlies[0][0], nightlies[0][4], "--run", test, "--push", f"{registry.host}/candidates")
    assert report["first_bad"] == nightlies[0][2] and "something else in the image" in report["notes"][-1]


def test_between_releases_each_candidate_takes_its_own_releases_base(toy, registry):
    for minor in range(1, 6):
        files = {**SGLANG, "_version.py": f"__version__ = '0.{minor}.0'", "srt/number.py": "fault" * (minor >= 3)}
        registry.upload(make_layout(toy.folder / f"b{minor}", [base_layer(files)]), f"sglang:v0.{minor}.0-mi35x")
    toy.set(
        sglang={"git": str(toy.sglang.path), "release": "0.1.0"}, base={"image": f"{registry.host}/sglang:v0.1.0-mi35x"}
    )
    assert bisect(toy, "0.1.0", "0.5.0", "--stock", "--run", NO_FAULT)["first_bad"] == "0.3.0"


@pytest.fixture
def compiled(toy):
    """From commit 3 on, compiled code differs from the base's."""
    toy.set(source_build={"base": toy.base})
    return grow(toy.sglang, 4, culprit=3, extra=lambda number: {"sgl-kernel/a.cu": "x"} if number >= 3 else {})


def test_a_candidate_that_needs_a_source_build_says_so_where_none_can_be_made(toy, compiled, monkeypatch):
    monkeypatch.setattr("builder.oci.engine.buildah.shutil.which", lambda name: None)
    said = toy.run("bisect", "--good", compiled[0], "--bad", compiled[4], "--run", NO_FAULT, code=1).err
    assert "a source build, since sgl-kernel/a.cu differs" in said and "needs Docker" in said


@pytest.mark.parametrize("commit_is_guilty", [True, False])
def test_where_source_builds_begin_a_control_shows_whether_they_are_the_cause(toy, compiled, docker, commit_is_guilty):
    write_files(toy.root, {"dockerfiles/source.Dockerfile": "ARG BASE\nFROM ${BASE}\nCOPY dayzero /dayzero\n"})
    test = NO_FAULT if commit_is_guilty else "echo $DAYZERO_IMAGE | grep -qv /bisect-"
    result = toy.run("bisect", "--good", compiled[0], "--bad", compiled[4], "--run", test, "--json")
    report = result.json
    assert named(report) == [("sglang", compiled[3]) if commit_is_guilty else ("method", "source")]
    assert [trial["method"] for trial in report["trials"]] == ["layer", "source", "layer", "source", "source"]
    assert result.err.count("Successfully built") == 3
