"""A new content kind or runner is one file and one line of `builder.support.plugins`."""

from pathlib import Path

import pytest

from builder.support import plugins as kinds
from tests.helpers.bisecting import NO_FAULT, bisect, grow, snapshot
from tests.helpers.cli import dayzero
from tests.helpers.images import SGLANG_AT
from tests.helpers.repos import write_files

pytestmark = pytest.mark.quick


@pytest.fixture
def noted(toy, monkeypatch):
    monkeypatch.setitem(kinds.CONTENT_KINDS, "note", "tests.extension.notes_kind:Note")
    write_files(toy.root, {"manifests/note.txt": "first"})
    toy.set(note={"file": "note.txt"})
    return toy


def test_a_new_kind_is_built_verified_and_compared(noted):
    first = noted.build("--out", "first")
    assert first.read(f"{SGLANG_AT}/NOTE.txt") == b"first"
    write_files(noted.root, {"manifests/note.txt": "second"})
    noted.build("--out", "second")
    assert noted.run("verify", "oci:first", "--json", code=3).json["checks"][-1]["result"] == "pass"
    found = dayzero("diff", "oci:first", "oci:second", "--json").json["differences"]
    assert found == {"note": [{"name": "text", "a": "first", "b": "second"}]}


def test_its_settings_are_checked_like_any_others(noted):
    noted.set(note={"fiel": "note.txt"})
    assert "unknown key note.fiel\n  try: did you mean 'file'?" in noted.run("build", code=2).err


@pytest.mark.parametrize("ends", ["manifests", "images"])
def test_bisect_can_blame_it(noted, ends):
    good = snapshot(noted, "good") if ends == "manifests" else f"oci:{noted.build('--out', 'good').layout}"
    write_files(noted.root, {"manifests/note.txt": "faulty"})
    noted.set(env={"HARMLESS": "1"})
    bad = snapshot(noted, "bad") if ends == "manifests" else f"oci:{noted.build('--out', 'bad').layout}"
    in_its_layout = 'layout=${DAYZERO_IMAGE#oci:}; ! grep -rq faulty "${layout%:*}"'
    report = bisect(noted, good, bad, "--run", in_its_layout)
    assert report["first_bad"] == "contents.note"
    assert dayzero(*report["reproduce"].split()[1:7], "--run", in_its_layout, "--json").json["verdict"] == "confirmed"


def test_the_source_method_has_it_too(noted, docker):
    write_files(noted.root, {"dockerfiles/source.Dockerfile": "ARG BASE\nFROM ${BASE}\nCOPY sglang /sglang\n"})
    noted.set(source_build={"base": noted.base})
    docker("create", f"--name={docker.name}", noted.run("build", "--method=source", "--json").json["loaded"], "none")
    docker("cp", f"{docker.name}:/sglang/python/sglang/NOTE.txt", "copied")
    docker("rm", docker.name)
    assert Path("copied").read_text() == "first"


def test_a_new_runner_serves_and_runs_trials(toy, monkeypatch):
    monkeypatch.setitem(kinds.RUNNERS, "lab", "tests.extension.lab_site:LabSite")
    digest, small = (
        toy.build().digest,
        ["--workload=single-stream", "--requests=2", "--input-tokens=5", "--output-tokens=5"],
    )
    assert toy.run("bench", "--runner=lab", *small, "--json").json["image_digest"] == digest
    commits = grow(toy.sglang, 4, 3)
    test = f'test "$LAB" != "" || exit 200; {NO_FAULT}'
    report = bisect(toy, commits[0], commits[-1], "--no-image", "--run", test, "--runner=lab://a", "--runner=lab://b")
    assert (report["first_bad"], {trial["worker"] for trial in report["trials"]}) == (
        commits[3],
        {"lab://a", "lab://b"},
    )
