import json
import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from builder.bisect.trials.judges import metric_in
from tests.helpers.bisecting import NO_FAULT, NOTE, SOURCE, bisect, grow, script, tried
from tests.helpers.cli import COMMAND, dayzero
from tests.helpers.histories import git_bisect, make_history
from tests.helpers.tools import eventually
from tests.helpers.toy import MODEL, PATCHED_MODEL, SGLANG

QUICK = ("--no-image", "--stock")
MEASURE = """
import os, pathlib, random, sys
text = pathlib.Path(os.environ["DAYZERO_SGLANG_DIR"], "python/sglang/srt/number.py").read_text()
with open("count", "a") as count:
    count.write(".")
rng, size = random.Random(os.path.getsize("count")), float(sys.argv[2]) * ("fault" in text)
if sys.argv[1] == "flaky":
    sys.exit(rng.random() < size)
print(f"tok/s: {2600 * (1 + size) * rng.gauss(1, 0.04):,.1f}\\ndone")
"""


def measuring(*words):
    return ["--run", shlex.join([sys.executable, "-S", script("measure.py", MEASURE), *words])]


def test_it_names_the_commit_and_its_command_reproduces_the_finding(toy):
    commits = grow(toy.sglang, 16, culprit=11)
    is_patched = (
        f"grep -q patched {SOURCE}/srt/model.py && test -f $DAYZERO_AITER_DIR/aiter/configs/*/dayzero_* || exit 200; "
    )
    report = bisect(toy, commits[0], "main", "--no-image", "--run", is_patched + NOTE + NO_FAULT)
    assert (report["verdict"], report["first_bad"], report["first_good"]) == ("found", commits[11], None)
    assert report["culprits"][0]["title"].endswith("Change 11") and len(tried()) == 2 + 4
    assert json.loads(Path(report["report"]).read_text()) == report
    assert "the ends differ" in dayzero(*shlex.split(report["reproduce"])[1:]).out
    assert tried()[-2:] == [10, 11]


def test_on_a_thousand_commits_it_agrees_with_git(toy):
    history = make_history(toy.folder / "history", seed=3)
    toy.set(sglang={"git": str(history.repo.path), "commit": history.commits[0]})
    test = f"test -e {SOURCE}/unbuildable && exit 125; test ! -e {SOURCE}/fault"
    assert {bisect(toy, history.commits[0], "main", *QUICK, "--run", test)["first_bad"]} == git_bisect(history)[0]


def test_a_remote_history_is_fetched_once_and_then_serves_offline(toy, monkeypatch):
    commits = grow(toy.sglang, 4, culprit=2)
    monkeypatch.setenv("GIT_CONFIG_COUNT", "1")
    monkeypatch.setenv("GIT_CONFIG_KEY_0", f"url.file://{toy.sglang.path}.insteadOf")
    monkeypatch.setenv("GIT_CONFIG_VALUE_0", "https://git.test/sglang.git")
    toy.set(sglang={"git": "https://git.test/sglang.git", "commit": commits[0]})
    for offline in ([], ["--offline"]):
        (culprit,) = bisect(toy, commits[0], commits[4], *QUICK, "--run", NO_FAULT, *offline)["culprits"]
        assert culprit["link"] == f"https://git.test/sglang/commit/{commits[2]}"


def test_with_the_good_end_the_newer_it_finds_the_fix(toy):
    commits = grow(toy.sglang, 8, culprit=3)
    fixed = ["--run", f"grep -q fault {SOURCE}/srt/number.py"]
    report = bisect(toy, commits[8], commits[0], *QUICK, *fixed)
    assert (report["first_good"], report["first_bad"], report["culprits"][0]["effect"]) == (commits[3], None, "fixes")
    assert (
        "fixed end as --good"
        in toy.run("bisect", "--good", commits[0], "--bad", commits[8], *QUICK, *fixed, code=1).out
    )


@pytest.mark.parametrize("fault_is_old", [False, True])
def test_ends_on_two_branches_are_told_apart_at_their_fork(toy, fault_is_old):
    commits = grow(toy.sglang, 6, culprit=0 if fault_is_old else 5)
    toy.sglang.git("checkout", "-q", "-b", "release", commits[2])
    fix = toy.sglang.commit({"python/sglang/srt/number.py": "on the branch\n"})
    toy.sglang.commit({"notes": "more"})
    report = bisect(toy, "release", "main", *QUICK, "--run", NO_FAULT)
    assert (report["first_good"], report["first_bad"]) == ((fix, None) if fault_is_old else (None, commits[5]))


def test_commits_that_the_patches_do_not_carry_to_are_skipped_and_give_a_range(toy):
    clash = SGLANG["srt/model.py"].replace("line_10 = 10", "line_10 = 'upstream'")
    moved = "# a new first line\n" + SGLANG["srt/model.py"]
    commits = grow(toy.sglang, 8, culprit=4, extra=lambda number: {MODEL: clash if number in (3, 4) else moved})
    report = bisect(toy, commits[0], commits[8], "--no-image", "--run", NOTE + NO_FAULT, code=1)
    assert (report["verdict"], report["first_bad"], report["range"]) == ("range", None, commits[3:6])
    assert not {3, 4} & set(tried())
    assert "0001-fix.patch does not carry" in next(t for t in report["trials"] if t["result"] == "skip")["detail"]


def test_a_patch_that_upstream_took_at_the_culprit_is_pointed_out(toy):
    commits = grow(toy.sglang, 4, culprit=2, extra=lambda number: {MODEL: PATCHED_MODEL} if number >= 2 else {})
    report = bisect(toy, commits[0], commits[4], "--no-image", "--run", NO_FAULT)
    assert report["notes"] == ["on the bad side only: 0001-fix.patch is retired, since upstream has it"]


def test_aiter_refs_are_bisected_too(toy):
    commits = [toy.aiter.commit({"aiter/speed.py": "slow" if number > 2 else str(number)}) for number in range(6)]
    test = "! grep -q slow $DAYZERO_AITER_DIR/aiter/speed.py"
    (culprit,) = bisect(toy, f"aiter:{commits[0]}", "aiter:main", "--no-image", "--run", test)["culprits"]
    assert (culprit["component"], culprit["id"]) == ("aiter", commits[3])


@pytest.mark.parametrize(("test", "words"), [("true", "passes (exit 0)"), ("no-such-program", "cannot be found")])
def test_ends_that_agree_blame_nothing(toy, test, words):
    commits = grow(toy.sglang, 2, culprit=1)
    said = toy.run("bisect", "--good", commits[0], "--bad", commits[2], *QUICK, "--run", test, code=1).out
    assert "no real difference" in said and said.count(words) == 2


def test_a_status_over_127_stops_it_and_the_next_run_goes_on_with_the_branch_where_it_was(toy):
    commits = grow(toy.sglang, 16, culprit=5)
    test = script("test.sh", f'{NOTE}[ -e mended ] || [ "$(wc -l < tried)" != 4 ] || exit 130; {NO_FAULT}')
    arguments = ["bisect", "--good", commits[0], "--bad", "main", *QUICK, "--run", f"sh {test}"]
    assert "status 130" in toy.run(*arguments, code=1).err
    grow(toy.sglang, 5, culprit=0)
    script("test.sh", NOTE + NO_FAULT)
    resumed = toy.run(*arguments, "--json")
    assert resumed.json["first_bad"] == commits[5] and tried() == [0, 16, 8, 4, 4, 6, 5]
    assert "going on after 3 trials" in resumed.err and "test.sh has changed" in resumed.err
    assert "going on" not in toy.run(*arguments, "--confirm-only").err  # an answer ends a bisection


@pytest.mark.parametrize(("how", "workers"), [(signal.SIGKILL, 1), (signal.SIGINT, 1), (signal.SIGINT, 2)])
def test_after_a_kill_no_test_lives_on_and_no_finished_trial_is_repeated(toy, how, workers):
    commits = grow(toy.sglang, 30, culprit=9)
    hang = '[ -e hung ] || [ "$(wc -l < tried)" -lt 4 ] || { echo $$ >> pids; sleep 600; }; '
    Path("tried").touch()
    arguments = ["bisect", "--good", commits[0], "--bad", commits[30], *QUICK, "--run", hang + NOTE + NO_FAULT]
    arguments += ["--workers", str(workers)]
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    running = subprocess.Popen([*COMMAND, *arguments, "--workspace", toy.root], stderr=subprocess.DEVNULL)
    eventually(lambda: Path("pids").exists() and len(Path("pids").read_text().split()) == workers)
    assert "already running" in toy.run(*arguments, code=2).err
    running.send_signal(how)
    assert running.wait() == (130 if how == signal.SIGINT else -how)
    for pid in Path("pids").read_text().split():
        eventually(lambda pid=pid: not os.path.exists(f"/proc/{pid}/cwd"))
    Path("hung").touch()
    assert toy.run(*arguments, "--json").json["first_bad"] == commits[9]
    assert len(tried()) == len(set(tried()))


def test_a_metric_is_followed_through_noise_across_a_pause_and_plotted(toy):
    commits = grow(toy.sglang, 12, culprit=7)
    options = [*QUICK, *measuring("metric", "-0.12"), "--metric", "tok/s"]
    paused = bisect(toy, commits[0], commits[12], *options, "--max-trials", "9", code=1)
    assert (paused["verdict"], paused["first_bad"]) == ("inconclusive", None)
    report = bisect(toy, commits[0], commits[12], *options)
    (culprit,) = report["culprits"]
    assert (report["first_bad"], report["trials"][: len(paused["trials"])]) == (commits[7], paused["trials"])
    assert culprit["confidence"] >= 0.95 and report["change"]["low"] < -0.12 < report["change"]["high"]
    assert len(report["trials"]) == os.path.getsize("count")
    assert len(ElementTree.parse(report["plot"]).findall("{*}circle")) == len(report["trials"])


@pytest.mark.parametrize(
    ("size", "flags", "verdict"),
    [("0", [], "no-difference"), ("0.3", [], "reversed"), ("0.3", ["--lower-is-better"], "found")],
)
def test_a_metric_has_a_direction_and_may_not_differ_at_all(toy, size, flags, verdict):
    commits = grow(toy.sglang, 4, culprit=2)
    options = [*QUICK, *measuring("metric", size), "--metric", "tok/s", *flags]
    report = bisect(toy, commits[0], commits[4], *options, code=int(verdict != "found"))
    assert (report["verdict"], report["first_bad"]) == (verdict, commits[2] if verdict == "found" else None)


def test_a_flaky_test(toy):
    commits = grow(toy.sglang, 8, culprit=3)
    assert bisect(toy, commits[0], commits[8], *QUICK, *measuring("flaky", "0.7"), "--flaky")["first_bad"] == commits[3]


def test_a_hang_counts_as_bad_with_a_time_limit(toy):
    commits = grow(toy.sglang, 2, culprit=2)
    report = bisect(toy, commits[0], commits[2], *QUICK, "--run", f"{NO_FAULT} || sleep 600", "--trial-timeout", "2")
    assert report["first_bad"] == commits[2]


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("speed=1\nSPEED: 2,600.5 tok/s\r\nbye", 2600.5),
        ('{"top_speed": 9, "speed": 1.5e3, "b": 2}', 1500),
        ("\ufeffloading 5\n\x1b[1m42.5\x1b[0m\n\n", 42.5),
        ("speed=26,5", None),
        ("speed=nan\n7 tests passed", None),
    ],
)
def test_a_metric_is_read_as_programs_print_it(tmp_path, text, value):
    (tmp_path / "log").write_text(text)
    assert metric_in(tmp_path / "log", "speed") == value


@pytest.mark.parametrize(
    ("options", "code", "words"),
    [
        ([], 2, "exactly one test"),
        (["--run", "true", "--smoke"], 2, "exactly one test"),
        (["--metric", "speed"], 2, "throughput"),
        (["--smoke", "--no-image"], 2, "serves an image"),
        (["--smoke", "--workers", "2"], 2, "one GPU job at a time"),
        (["--run", "true", "--runner", "ssh://me:hunter2@node"], 2, "password"),
        (["--proof", "nothing"], 2, "fits no proof"),
        (["--run", "true", "--bad", "no-such-branch"], 2, "no tag or branch"),
        (["--run", "true", "--bad", "gone.toml"], 2, "no manifest"),
        (["--run", "true", "--bad", "main~2"], 2, "the same recipe"),
        (["--run", "exit 125", "--no-image"], 1, "cannot be tested"),
        (["--run", "echo hello", "--metric", "speed", "--no-image"], 1, "printed no speed=NUMBER"),
    ],
)
def test_a_request_that_cannot_work_says_why(toy, options, code, words):
    commits = grow(toy.sglang, 2, culprit=1)
    said = toy.run("bisect", "--good", commits[0], "--bad", "main", *options, code=code).err
    assert words in said and "hunter2" not in said


def test_a_damaged_or_later_state_is_refused_until_a_restart(toy):
    commits = grow(toy.sglang, 4, culprit=1)
    arguments = ["bisect", "--good", commits[0], "--bad", "main", *QUICK, "--run", NO_FAULT]
    toy.run(*arguments, "--max-trials", "2", code=1)
    (state,) = (toy.folder / "cache/work").glob("bisect-*/state.json")
    for text, words in (('{"format": 2}', "upgrade dayzero"), ('{"format": 1}', "--restart"), ("{", "--restart")):
        state.write_text(text)
        assert words in toy.run(*arguments, code=2).err
    toy.run(*arguments, "--restart")
