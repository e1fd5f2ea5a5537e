"""All that earlier releases stored still opens, builds and verifies. `record.py` made the files, with 378c4f1."""

import json
import re
import shutil
from pathlib import Path
from urllib.parse import urljoin

import pytest
import requests

from builder.rebase.state import PendingRebase
from builder.release.status import release_status
from builder.support.files import content_key
from tests.compat.stored import BISECT, ROOT, bisect_folder, restore_first_workspace
from tests.helpers.bisecting import tried
from tests.helpers.cli import dayzero
from tests.helpers.images import SGLANG_AT, Built
from tests.helpers.instant_gpu import InstantGpu
from tests.helpers.reports import need_in
from tests.helpers.repos import read_files, write_files
from tests.helpers.toy import PATCHED_MODEL

pytestmark = pytest.mark.quick

RELEASE = Path(__file__).with_name("378c4f1")


@pytest.fixture
def old(tmp_path, monkeypatch):
    restore_first_workspace(tmp_path)
    monkeypatch.chdir(tmp_path / "workspace")
    return tmp_path


def test_its_workspace_builds_under_its_lock_with_the_same_files(old):
    before = read_files(old / "workspace")
    built, then = Built(dayzero("build", "--locked", "--json").json["layout"]), Built(old / "image")
    assert read_files(old / "workspace") == before
    assert built.read(f"{SGLANG_AT}/srt/model.py").decode() == PATCHED_MODEL
    files = [name for name, member in then.members.items() if member.size and name != "dayzero/contents.json"]
    assert len(files) == 7 and all(built.read(name) == then.read(name) for name in files)
    assert list(dayzero("diff", f"oci:{then.layout}", f"oci:{built.layout}", "--json").json["differences"]) == ["gate"]
    dayzero("lock", "--check")


def test_its_image_verifies(old):
    layer = dayzero("verify", f"oci:{old / 'image'}", "--json", code=3).json["checks"][-1]
    assert (layer["name"], layer["result"]) == ("layer", "pass")


def test_its_image_is_released_on_its_report_and_not_without(old, registry):
    publish = ["publish", f"{registry.host}/team/image:1", "--image", f"oci:{old / 'image'}"]
    dayzero(*publish, code=1)
    dayzero(*publish, "--report", old / "measured/smoke.json")
    checks = dayzero("verify", f"{registry.host}/team/image:1", "--json").json["checks"]
    passed = [check["name"] for check in checks if check["result"] == "pass"]
    assert passed == ["evidence", "smoke", "base", "config", "layer"]


@pytest.mark.parametrize(
    ("image", "report"), [("5d2df30/image", "5d2df30/smoke.json"), ("378c4f1/image", "5d2df30/smoke-of-378c4f1.json")]
)
def test_a_report_of_5d2df30_releases_without_the_checks_that_came_later(old, registry, image, report):
    """`record_gate.py` made the files."""
    target, report = f"{registry.host}/team/image:1", RELEASE.parent / report
    assert "/sampling" not in report.read_text()
    publish = ["publish", target, "--image", f"oci:{RELEASE.parent / image}"]
    dayzero(*publish, code=1)
    dayzero(*publish, "--report", report)
    checks = dayzero("verify", target, "--json", code=None).json["checks"]
    assert [check["result"] for check in checks if check["name"] in ("evidence", "smoke")] == ["pass", "pass"]


def restore_repository(folder, registry):
    """As `record_published.py` found it."""
    url = f"http://{registry.host}/v2/image"
    for blob in (folder / "blobs").iterdir():
        upload = urljoin(url, requests.post(f"{url}/blobs/uploads/").headers["Location"])
        requests.put(upload, blob.read_bytes(), params={"digest": f"sha256:{blob.name}"}).raise_for_status()
    manifests = {f"sha256:{file.name}": file.read_bytes() for file in (folder / "manifests").iterdir()}
    manifests |= {tag: manifests[digest] for tag, digest in json.loads((folder / "tags.json").read_text()).items()}
    for name, data in sorted(manifests.items(), key=lambda pair: b'"manifests"' in pair[1]):
        headers = {"Content-Type": json.loads(data)["mediaType"]}
        requests.put(f"{url}/manifests/{name}", data, headers=headers).raise_for_status()
    return f"{registry.host}/image:1"


@pytest.mark.parametrize("release", ["378c4f1", "5d2df30"])
def test_what_a_release_published_verifies_and_can_be_copied(old, registry, release):
    folder = RELEASE.parent / "published" / release
    assert (b'"model": "/models/model"' in b"".join(read_files(folder).values())) == (release == "378c4f1")
    published = restore_repository(folder / "repository", registry)
    dayzero("publish", f"{registry.host}/copy:1", "--image", published)
    for image in (published, f"{registry.host}/copy:1"):
        checks = dayzero("verify", image, "--json").json["checks"]
        assert [check["name"] for check in checks if check["result"] != "pass"] == ["signature"]


@pytest.mark.parametrize("release", ["378c4f1", "5d2df30"])
def test_a_releases_build_record_and_reports_release_its_image_once_it_is_named(old, registry, release):
    folder = RELEASE.parent / "published" / release
    for name, data in read_files(folder / "cache").items():
        name = re.sub(r"latest-\w+", f"latest-{content_key(str(old / 'workspace/manifests/toy.toml'))}", name)
        write_files(old / "cache", {name: data.replace(ROOT, bytes(old))})
    assert "an earlier dayzero made it" in dayzero("publish", f"{registry.host}/other:1", code=1).err
    published = restore_repository(folder / "repository", registry)
    (index,) = (old / "cache/reports").iterdir()
    assert dayzero("promote", published, "--tag", "2", "--json").json["digest"] == f"sha256:{index.name}"


def test_todays_gate_releases_an_image_of_5d2df30(old, monkeypatch):
    InstantGpu(monkeypatch)
    report = dayzero("smoke", "--image", f"oci:{RELEASE.parent / '5d2df30/image'}", "--json").json
    assert report["release"]["ready"] and "fast/depth-4/sampling" in [check["id"] for check in report["checks"]]


def test_a_report_of_5d2df30_does_not_release_an_image_of_today(old):
    digest = dayzero("build", "--json").json["digest"]
    report = {**json.loads((RELEASE.parent / "5d2df30/smoke.json").read_text()), "image_digest": digest}
    assert (
        "an earlier dayzero made it"
        in release_status(need_in(digest), digest, [report]).missing["fast/depth-4/accepts"]
    )


def test_its_bench_report_is_compared(old):
    assert dayzero("compare", old / "measured", old / "measured", "--json").json["verdict"] == "pass"


def test_its_bisection_goes_on_without_repeating_a_trial(old):
    stored = json.loads((old / "bisect-state.json").read_text())["trials"]
    write_files(bisect_folder(old), {"state.json": (old / "bisect-state.json").read_bytes()})
    report = dayzero(*BISECT, "--json").json
    assert report["culprits"][0]["title"].endswith("Change 11")
    assert len(stored) == 4 and len(tried()) == len(report["trials"]) - 4 == 2


def test_its_waiting_rebase_is_read_and_written_back_whole(old):
    write_files(old, {"rebase/state.json": (stored := (old / "rebase-state.json").read_bytes())})
    pending = PendingRebase.load(old / "rebase")
    pending.save()
    assert pending.stop.patch == "0001-fix.patch" and pending.state_file.read_bytes() == stored


@pytest.mark.upstream
def test_its_proof_runs_in_a_workspace_without_todays_helpers(real_releases):
    (real_releases / "patches/proofs/_glm.py").unlink()
    shutil.copy(RELEASE / "proof.py", real_releases / "patches/proofs/0002-alias-mtp-quant-prefix.py")
    proof = dayzero("prove", "--json").json["proofs"][1]
    assert (proof["before"], proof["after"]) == ("fail", "pass")
