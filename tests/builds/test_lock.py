import json
import shutil

import pytest

from tests.helpers.cli import dayzero
from tests.helpers.images import Built, make_layout
from tests.helpers.tools import PROJECT, free_port
from tests.helpers.toy import base_layer

pytestmark = pytest.mark.quick


def test_lock_resolves_a_tag_and_check_sees_it_move(toy):
    toy.sglang.git("tag", "-a", "-m", "annotated", "stable")
    toy.set(sglang={"git": str(toy.sglang.path), "ref": "stable"})
    toy.run("lock", "--check", code=1)
    values = toy.run("lock", "--json").json["values"]
    assert values["sglang.commit"] == toy.sglang.head
    assert values["base.digest"] == Built(toy.folder / "base").digest
    toy.run("lock", "--check")

    before, digest = toy.lock.read_bytes(), toy.build().digest
    moved = toy.sglang.commit({"README": "new"})
    toy.sglang.git("tag", "-f", "stable")
    assert moved in toy.run("lock", "--check", code=1).out
    assert toy.lock.read_bytes() == before
    assert toy.build().digest == digest


def test_a_moved_image_tag_is_drift_and_the_build_keeps_the_locked_base(toy, registry):
    toy.set(base={"image": registry.upload(toy.base, "base:nightly")})
    first = toy.build()
    registry.upload(make_layout(toy.folder / "newer", [{"x": "y"}, base_layer()]), "base:nightly")
    assert "base.digest" in toy.run("lock", "--check", code=1).out
    assert toy.build().digest == first.digest
    toy.run("lock")
    assert toy.build().digest != first.digest


def test_what_is_out_of_reach_stays_openly_unresolved(toy):
    toy.set(base={"image": f"127.0.0.1:{free_port()}/base:1"})
    assert toy.run("lock", "--json", code=3).json["unresolved"] == ["base.digest"]
    assert json.loads(toy.lock.read_text())["images"]["base"]["digest"] is None
    toy.run("lock", "--check", code=3)
    assert "base.digest is unresolved" in toy.run("build", "--locked", code=1).err


def test_a_locked_survey_spares_a_new_machine_the_base_layers(toy, registry):
    toy.set(base={"image": registry.upload(toy.base, "base:1")})
    toy.run("lock")
    digest = toy.build("--locked").digest
    shutil.rmtree(toy.folder / "cache")
    seen = len(registry.log)
    assert toy.build("--locked").digest == digest
    for layer in Built(toy.folder / "base").manifest["layers"]:
        assert layer["digest"] not in registry.log[seen:]


def test_a_build_on_another_base_leaves_the_lock_alone(toy):
    toy.build("--base", make_layout(toy.folder / "other", [base_layer()]))
    assert not toy.lock.exists()


def test_a_child_starts_from_its_parents_lock(toy):
    toy.set(sglang={"git": str(toy.sglang.path), "ref": "main"})
    pinned = toy.run("lock", "--json").json["values"]["sglang.commit"]
    toy.sglang.commit({"README": "new"})
    (toy.root / "manifests/child.toml").write_text("extends = 'toy'\n")
    assert toy.build("child").labels["dayzero.sglang.commit"] == pinned


@pytest.mark.parametrize("text", ["<<<<<<< HEAD", '{"format": 1}', '{"format": 99}', "[]"])
def test_a_damaged_or_newer_lock_is_refused_and_kept(toy, text):
    toy.lock.write_text(text)
    assert "toy.lock.json" in toy.run("build", code=2).err
    assert toy.lock.read_text() == text


def test_the_shipped_lock_fits_the_shipped_manifest():
    assert dayzero("lock", "--check", "--offline", "--workspace", PROJECT, "--json").json["drift"] == []
