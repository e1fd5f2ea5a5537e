"""What is published is what the workspace would build, and only what dayzero built gets its provenance."""

import json
import shutil

import pytest
import requests

from builder.oci.model import Image, manifest_for
from builder.oci.push import Pusher
from builder.oci.reference import parse_reference
from builder.oci.stores import open_image
from builder.support.files import canonical_json
from tests.helpers import tables
from tests.helpers.cli import dayzero
from tests.helpers.instant_gpu import InstantGpu
from tests.helpers.reports import smoke_report
from tests.helpers.repos import write_files
from tests.helpers.tools import sh, tool
from tests.helpers.toy import MODEL, PATCHED_MODEL

EDITS = {
    "patches": lambda toy: toy.sglang.patch(toy.patches / "0002-more.patch", {"python/sglang/new.py": "x = 1\n"}),
    "tables": lambda toy: toy.write_table(tables.row(token=64)),
    "env": lambda toy: toy.set(env={"A": "1"}),
    "sources": lambda toy: toy.set(sglang={**toy.recipe["sglang"], "commit": toy.sglang.commit({"README": ""})}),
    "packages or files": lambda toy: write_files(toy.root, {"manifests/chat.jinja": "edited"}),
    "profiles or gate settings": lambda toy: toy.set(profiles={"other": {"tp": 2}}),
}


def results(toy, image, code):
    return {check["name"]: check["result"] for check in toy.run("verify", image, "--json", code=code).json["checks"]}


def test_the_build_before_one_that_failed_is_released_only_by_name(toy, registry):
    built, target = toy.build(), f"{registry.host}/image:1"
    report = smoke_report(built.digest)
    patch = toy.patches / "0001-fix.patch"
    patch.write_text(patch.read_text().replace("-line_10 = 10", "-line_10 = 0"))
    toy.run("build", code=1)
    error = toy.run("publish", target, *report, "--json", code=1).json["error"]
    assert "its patches changed since" in error["message"] and not (registry.folder / "data").exists()
    assert (
        toy.run("publish", target, "--image", error["hint"].split()[-1], *report, "--json").json["digest"]
        == built.digest
    )


@pytest.mark.parametrize("part", EDITS)
def test_an_edit_since_the_build_stops_publish_and_all_but_a_setting_stop_the_gate(toy, registry, monkeypatch, part):
    InstantGpu(monkeypatch)
    write_files(toy.root, {"manifests/chat.jinja": "first"})
    toy.set(files=[{"from": "chat.jinja", "to": "/templates/"}])
    toy.build()
    EDITS[part](toy)
    assert f"its {part} changed since" in toy.run("publish", f"{registry.host}/image", "--candidate", code=1).err
    toy.run("smoke", "--quick", code=0 if part.startswith("profiles") else 1)
    toy.build()
    toy.run("publish", f"{registry.host}/image", "--candidate")


def test_a_comment_and_a_new_lock_with_the_same_values_are_no_edit(toy, registry):
    toy.build()
    toy.manifest.write_text(f"# a comment\n{toy.manifest.read_text()}")
    toy.run("lock")
    toy.run("publish", f"{registry.host}/image", "--candidate")


def test_a_branch_that_the_lock_has_followed_since_is_an_edit(toy, registry):
    toy.set(sglang={"git": str(toy.sglang.path), "ref": "main"})
    toy.build()
    toy.sglang.commit({"README": ""})
    toy.run("lock")
    assert "its lock changed since" in toy.run("publish", f"{registry.host}/image", "--candidate", code=1).err


def test_a_build_with_another_source_can_be_gated_and_is_not_what_publish_sends(toy, registry, monkeypatch):
    InstantGpu(monkeypatch)
    toy.build()
    trial = toy.build("--sglang", toy.sglang.path)
    assert toy.run("smoke", "--json").json["image_digest"] == trial.digest
    assert "it was built with --sglang" in toy.run("publish", f"{registry.host}/image:1", code=1).err


def test_an_edit_in_a_folder_source_is_an_edit(toy, registry):
    toy.set(sglang={"path": str(toy.sglang.path)})
    toy.build()
    write_files(toy.sglang.path, {"python/sglang/new.py": ""})
    assert "its sources changed since" in toy.run("publish", f"{registry.host}/image", "--candidate", code=1).err


def test_a_layout_that_another_workspace_has_written_over_is_not_sent(toy, registry, tmp_path):
    toy.build("--out", "shared")
    other = shutil.copytree(toy.root, tmp_path / "other")
    toy.sglang.patch(other / "patches/sglang/0001-fix.patch", {MODEL: PATCHED_MODEL + "x = 1\n"})
    dayzero("build", "--workspace", other, "--out", "shared")
    assert "no longer holds the latest build" in toy.run("publish", f"{registry.host}/image", "--candidate", code=2).err


@pytest.mark.parametrize(
    ("edit", "setting", "section"),
    [
        ("--entrypoint=/evil", "Entrypoint", "config"),
        ("--env=LD_PRELOAD=/evil.so", "Env", "environment"),
        ("--env=MODE=other", "Env", "environment"),
        ("--user=nobody", "User", "config"),
        ("--label=team=other", "Labels", "labels"),
    ],
)
def test_an_edited_config_gets_no_provenance_fails_verify_and_shows_in_diff(toy, registry, edit, setting, section):
    toy.set(env={"MODE": "ours"})
    ours, edited = toy.build("--push", f"{registry.host}/image:ours").report["pushed"], f"{registry.host}/image:edited"
    sh(tool("crane"), "mutate", ours, edit, "--tag", edited)
    assert (
        f"{setting} changed after the build" in toy.run("publish", edited, "--candidate", "--image", edited, code=1).err
    )
    assert sorted(requests.get(f"http://{registry.host}/v2/image/tags/list").json()["tags"]) == ["edited", "ours"]
    assert results(toy, edited, code=1)["config"] == "fail"
    assert list(dayzero("diff", ours, edited, "--json").json["differences"]) == [section]


@pytest.mark.parametrize(("settings", "result"), [({"Entrypoint": ["/evil"]}, "fail"), ({"Env": ["A=1"]}, "not-run")])
def test_an_edit_that_also_drops_the_hashes_is_held_against_the_base(toy, registry, context, settings, result):
    image = open_image(parse_reference(f"oci:{toy.build().layout}"), context)
    config = json.loads(image.config_bytes)
    config["config"]["Labels"].pop("dayzero.config", None)
    config["config"] |= {name: [*config["config"].get(name, ()), *value] for name, value in settings.items()}
    data = canonical_json(config)
    edited = f"{registry.host}/image:edited-candidate"
    Pusher(parse_reference(edited), context).push(
        Image(manifest_for(image.family, data, image.manifest["layers"]), data, image.store), "edited-candidate"
    )
    published = toy.run("publish", edited, "--image", edited, "--json", code=None).json
    assert "provenance.json" not in published.get("attached", ())
    assert results(toy, edited, code=1)["config"] == result


def test_an_image_from_another_machine_gets_provenance_once_it_has_been_made_again(
    toy, registry, tmp_path, monkeypatch
):
    toy.build("--out", "carried")
    monkeypatch.setenv("DAYZERO_CACHE", str(tmp_path / "another"))
    publish = ["publish", f"{registry.host}/image:1", "--candidate", "--image", "oci:carried"]
    away = toy.sglang.path.rename(tmp_path / "away")
    assert "no provenance or SBOM: it was not built here" in toy.run(*publish).out
    away.rename(toy.sglang.path)
    assert toy.run(*publish, "--json").json["attached"] == ["provenance.json", "sbom.json"]
    assert set(results(toy, f"{registry.host}/image:1-candidate", code=0).values()) == {"pass", "not-run"}


@pytest.mark.parametrize("ending", ["complete", "partial"])
def test_no_ending_of_a_tag_but_candidate_spares_a_whole_image_the_gate(toy, registry, ending):
    toy.build("--push", f"{registry.host}/image:1-{ending}")
    toy.run("publish", f"{registry.host}/image:1", "--candidate")
    assert results(toy, f"{registry.host}/image:1-{ending}", code=1)["smoke"] == "fail"


def test_a_signature_under_cosign_2s_tag_is_not_passed_over(toy, registry):
    digest = toy.build().digest
    candidate = toy.run("publish", f"{registry.host}/image:1", "--candidate", "--json").json["ref"]
    results(toy, candidate, code=0)
    registry.upload(toy.base, f"image:{digest.replace(':', '-')}.sig")
    assert "name its signer" in toy.run("verify", candidate, code=3).out
