import codecs
import os
import random
import shutil
import subprocess

import pytest

from builder.patches.parser import parse_patch, read_patch
from builder.patches.patched_tree import DoesNotApply, apply_series
from builder.patches.series import load_series
from builder.recipe.manifest import SeriesChoice
from builder.recipe.sources.tree import EXECUTABLE, folder_tree
from builder.recipe.upstreams import SGLANG
from builder.support.errors import BadInput, DayzeroError
from tests.helpers.repos import Repo, read_files, write_files
from tests.helpers.toy import MODEL, PATCHED_MODEL

pytestmark = pytest.mark.quick

SRT = "python/sglang/srt"


def applied(root, data, tmp_path):
    return apply_series(folder_tree(SGLANG, root), [parse_patch(data, tmp_path / "0001-x.patch")])


def as_files(patched, folder):
    patched.tree.copy_to(folder, patched.changes)
    return read_files(folder)


def round_trip(tmp_path, before, change):
    """Export a commit with git, apply it ourselves, and expect git's tree."""
    repo = Repo(tmp_path / "repo", {f"{SRT}/keep.py": "", **before})
    shutil.copytree(repo.path, tmp_path / "old")
    repo.commit(change(repo) or {} if callable(change) else change)
    patched = applied(tmp_path / "old", repo.export(tmp_path / "p.patch").read_bytes(), tmp_path)
    assert as_files(patched, tmp_path / "new") == read_files(repo.path)
    return patched


LONG = "".join(f"line {number}\n" for number in range(40))
BINARY = bytes(range(256)) * 20


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({"a.py": b"one\rtwo\nthree\n"}, {"a.py": b"one\rtwo\nfour\r\n"}),
        ({"a.py": b"caf\xe9\n\x85\x0c\n"}, {"a.py": b"caf\xe8\n\x85\x0c\n"}),
        ({"a.py": b"a\r\nb\r\n"}, {"a.py": b"a\r\nc\r\n"}),
        (
            {"a.bin": BINARY, "gone.bin": BINARY[::-1]},
            {"a.bin": BINARY + b"\0more", "b.bin": b"\0new", "gone.bin": None},
        ),
        ({"my b/file b.py": "x\n", 'é "q".py': "x\n"}, {"my b/file b.py": "y\n", 'é "q".py': "y\n"}),
        ({"old name.py": LONG}, {"old name.py": None, "new b/nämé.py": LONG + "more\n"}),
        ({"old name.py": LONG}, {"old name.py": None, "new b/name.py": LONG}),
        ({"a.py": "x", "b.py": "x\n"}, {"a.py": "x\n", "b.py": "x"}),
        ({"empty.py": "", "full.py": "x\n"}, {"empty.py": None, "full.py": None, "with space.py": ""}),
        ({"a.sql": "-- a\n-- b\nkeep\n"}, {"a.sql": "++ b\nkeep\ndiff --git a/x b/x\n"}),
    ],
    ids=[
        "lone-cr",
        "not-utf8",
        "crlf-file",
        "binary",
        "odd-names",
        "rename",
        "pure-rename",
        "no-newline",
        "empty",
        "diff-like",
    ],
)
def test_changes_apply_as_git_applies_them(tmp_path, before, after):
    round_trip(tmp_path, *({f"{SRT}/{name}": data for name, data in files.items()} for files in (before, after)))


def test_a_change_of_mode_alone(tmp_path):
    patched = round_trip(
        tmp_path, {f"{SRT}/run me.sh": "x\n"}, lambda repo: os.chmod(repo.path / SRT / "run me.sh", 0o755)
    )
    assert patched.changes[f"{SRT}/run me.sh"].mode == EXECUTABLE


@pytest.mark.parametrize("seed", range(40))
def test_random_edits_give_gits_result(tmp_path, seed):
    rng = random.Random(seed)
    words = [b"a\n", b"b\n", b"\n", b"-- \n", b"c\r\n", b"\xff\n", b"@@ -1 +1 @@\n", b"\\ x\n", b"+++ b\n", b"--- a\n"]
    old = rng.choices(words, k=rng.randint(0, 60))
    new = [line for word in old for line in rng.choices([[word], [], [word, rng.choice(words)]], [12, 1, 1])[0]]
    round_trip(
        tmp_path,
        {MODEL: b"".join(old) + rng.choice([b"", b"end"])},
        {MODEL: b"".join(new) + rng.choice([b"z\n", b"z"])},
    )


@pytest.mark.parametrize(
    "save",
    [
        lambda data: data.replace(b"\n", b"\r\n"),
        lambda data: codecs.BOM_UTF8 + data,
        lambda data: data.decode().replace("\n", "\r\n").encode("utf-16"),
        lambda data: data.split(b"\n-- \n")[0],
        lambda data: b"Why:\n- one\n--- a rule\n+ two\n\n" + data[data.index(b"diff --git") :],
        lambda data: data.replace(b"/python/sglang/", b"/"),
        lambda data: data.replace(b"/python/", b"/"),
        lambda data: data.replace(b" a/", b" ").replace(b" b/", b" "),
        lambda data: (
            data[data.index(b"--- a/") :].replace(b"--- a/", b"--- sglang.orig/").replace(b"+++ b/", b"+++ sglang/")
        ),
    ],
    ids=["crlf", "bom", "utf16", "no-final-newline", "prose", "in-package", "from-python", "no-prefix", "diff-ru"],
)
def test_a_patch_as_people_make_and_save_it(toy, tmp_path, save):
    patched = applied(toy.sglang.path, save((toy.patches / "0001-fix.patch").read_bytes()), tmp_path)
    assert {path: state.data.decode() for path, state in patched.changes.items()} == {MODEL: PATCHED_MODEL}


def test_plain_diffs_with_backups_timestamps_and_new_files(toy, tmp_path):
    for side in ("old", "new"):
        shutil.copytree(toy.sglang.path / "python", tmp_path / side)
    write_files(
        tmp_path / "new/sglang", {"srt/model.py": PATCHED_MODEL, "srt/added.py": "x\n", "launch_server.py": None}
    )
    whole = subprocess.run(["diff", "-ruN", "old", "new"], capture_output=True).stdout
    assert as_files(applied(toy.sglang.path, whole, tmp_path), tmp_path / "got") == {
        f"python/{name}": data for name, data in read_files(tmp_path / "new").items()
    }
    shutil.copy(tmp_path / "old/sglang/srt/model.py", tmp_path / "new/sglang/srt/model.py.orig")
    one = subprocess.run(
        ["diff", "-u", "srt/model.py.orig", "srt/model.py"], capture_output=True, cwd=tmp_path / "new/sglang"
    ).stdout
    assert applied(toy.sglang.path, one, tmp_path).read(MODEL).data.decode() == PATCHED_MODEL


def test_several_commits_in_one_file(toy, tmp_path):
    shutil.copytree(toy.sglang.path, tmp_path / "old")
    toy.sglang.commit({MODEL: PATCHED_MODEL}, "First")
    toy.sglang.commit({MODEL: PATCHED_MODEL.replace("patched", "twice")}, "Second")
    patched = applied(tmp_path / "old", toy.sglang.export(tmp_path / "two.patch", 2).read_bytes(), tmp_path)
    assert [commit.commit.subject for commit in patched.applied[0].commits] == ["First", "Second"]
    assert b"twice" in patched.read(MODEL).data


def test_hunks_for_files_that_a_wheel_lacks_are_named(toy, tmp_path):
    toy.sglang.commit({"test/srt/test_model.py": "old\n"})
    patch = toy.sglang.patch(tmp_path / "p.patch", {MODEL: PATCHED_MODEL, "test/srt/test_model.py": "new\n"})
    patched = applied(toy.sglang.path / "python", patch.read_bytes(), tmp_path)
    assert (list(patched.changes), patched.applied[0].absent) == ([MODEL], ["test/srt/test_model.py"])


def test_a_failure_names_the_patch_file_and_hunk_and_shows_both_sides(toy):
    toy.recipe["sglang"]["commit"] = toy.sglang.commit(
        {MODEL: (toy.sglang.path / MODEL).read_text().replace("line_8 = 8", "line_8 = 80")}
    )
    toy.set()
    error = toy.run("build", code=1).err
    for part in (
        "0001-fix.patch does not apply",
        f"{MODEL}: hunk 1 (@@ -7,7 +7,7 @@)",
        "expected:",
        "! line_8 = 8\n",
        "! line_8 = 80",
    ):
        assert part in error
    assert not (toy.folder / "cache/images").exists()


def test_a_displaced_hunk_applies_only_where_its_place_is_certain(toy, tmp_path):
    patch, original = (toy.patches / "0001-fix.patch").read_bytes(), (toy.sglang.path / MODEL).read_text()
    write_files(toy.sglang.path, {MODEL: "# moved down\n" + original})
    assert applied(toy.sglang.path, patch, tmp_path).read(MODEL).data.decode() == "# moved down\n" + PATCHED_MODEL
    write_files(toy.sglang.path, {MODEL: "# moved down\n" + original * 2})
    with pytest.raises(DoesNotApply) as raised:
        applied(toy.sglang.path, patch, tmp_path)
    assert "fits at several" in raised.value.details[0]


@pytest.mark.parametrize("path", ["b/../outside", "/etc/motd", "b/python/../../x", "b/.git/hooks/x", "b/link/x"])
def test_paths_that_leave_the_tree_are_refused(toy, tmp_path, path):
    (toy.sglang.path / "link").symlink_to(tmp_path)
    with pytest.raises(BadInput, match="the source tree"):
        applied(toy.sglang.path, f"--- /dev/null\n+++ {path}\n@@ -0,0 +1 @@\n+x\n".encode(), tmp_path)


def test_a_symlink_out_of_the_tree_is_refused(toy, tmp_path):
    (toy.sglang.path / SRT / "out").symlink_to("../../../../etc")
    with pytest.raises(BadInput, match="leaves the source tree"):
        applied(toy.sglang.path, toy.sglang.patch(tmp_path / "p.patch", {}).read_bytes(), tmp_path)


def test_a_hunk_edited_without_its_counts_is_not_half_applied(toy, tmp_path):
    data = (toy.patches / "0001-fix.patch").read_bytes().replace(b" line_13 = 13\n", b" line_13 = 13\n+forgotten\n")
    with pytest.raises(BadInput, match="counts"):
        parse_patch(data, tmp_path / "p.patch")


def test_damaged_patches_never_crash(toy, tmp_path):
    rng, whole = random.Random(0), (toy.patches / "0001-fix.patch").read_bytes()
    refused = 0
    for _ in range(500):
        start = rng.randrange(len(whole))
        data = whole[:start] + rng.choice([b"", b"\n", b"\xff", b'"\\', b"\0"]) + whole[start + rng.randrange(60) :]
        try:
            applied(toy.sglang.path, data, tmp_path)
        except DayzeroError:
            refused += 1
    assert 100 < refused < 500


def test_series_order_gaps_parked_files_and_duplicates(toy):
    text = (toy.patches / "0001-fix.patch").read_text()
    write_files(
        toy.patches,
        {"10-b.diff": text, "9-a.patch": text, "0002-x.patch.disabled": "", "old/0001-y.patch": "", "README": ""},
    )
    assert [patch.name for patch in load_series(SeriesChoice(toy.patches)).patches] == [
        "0001-fix.patch",
        "9-a.patch",
        "10-b.diff",
    ]
    write_files(toy.patches, {"001-again.patch": text})
    assert "duplicate number 1" in toy.run("build", code=2).err


def test_a_quilt_series_gives_the_order_and_the_strip_level(toy):
    text = (toy.patches / "0001-fix.patch").read_text()
    write_files(
        toy.patches,
        {
            "zeta.patch": text.replace(" a/", " ").replace(" b/", " "),
            "series": "# ours\r\n\r\nzeta.patch -p0 # why\r\n",
        },
    )
    assert "0001-fix.patch is left out: the series file does not list it" in toy.run("build").out
    assert [patch["name"] for patch in toy.build().report["patches"]] == ["zeta.patch"]


def test_patches_limited_to_versions_and_gpus(toy):
    path = toy.sglang.patch(
        toy.patches / "0001-fix.patch", {MODEL: PATCHED_MODEL}, "Fix\n\nApplies-To: >=1.2,<2\nGPUs: gfx950"
    )
    series, patch = load_series(SeriesChoice(toy.patches)), read_patch(path)
    assert series.why_not(patch, "gfx950", "1.2.post1") is None
    assert "versions" in series.why_not(patch, "gfx950", "2.0")
    assert "gfx950" in series.why_not(patch, "gfx942", "1.2")
    assert "version of this source is not known" in toy.run("build", code=2).err


@pytest.mark.parametrize(("line_end", "cause"), [(b"\r", "carriage return alone"), (b" \n", "spaces were added")])
def test_damaged_line_ends_are_named_as_the_cause(tmp_path, line_end, cause):
    diff = b"--- a/x.py\n+++ b/x.py\n@@ -1 +1 @@\n-old\n+new\n"
    with pytest.raises(BadInput, match=cause):
        parse_patch(diff.replace(b"\n", line_end), tmp_path / "0001-x.patch")


@pytest.mark.parametrize("spelled", [SRT, "sglang/srt", "srt"])
def test_on_a_wheel_a_new_file_lands_in_the_package_and_a_misfit_is_refused(toy, tmp_path, spelled):
    wheel = toy.sglang.path / "python/sglang"

    def patch(name, old, hunk):
        return f"diff --git a/{spelled}/{name} b/{spelled}/{name}\n{old}\n+++ b/{spelled}/{name}\n{hunk}\n+x\n".encode()

    created = applied(wheel, patch("new.py", "new file mode 100644\n--- /dev/null", "@@ -0,0 +1 @@"), tmp_path)
    assert (list(created.changes), created.applied[0].absent) == ([f"{SRT}/new.py"], [])
    for name in ("model.py", "gone.py"):
        with pytest.raises(DoesNotApply):
            applied(wheel, patch(name, f"--- a/{spelled}/{name}", "@@ -1 +1 @@\n-other"), tmp_path)
