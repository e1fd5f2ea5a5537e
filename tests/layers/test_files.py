import gzip
import io
import os
import random
import tarfile

import pytest

from builder.image.recorded import ImageRecord
from builder.oci.layer import packed
from builder.oci.reference import parse_reference
from builder.oci.stores import open_image
from builder.release.evidence import sbom
from tests.helpers.images import SGLANG_AT, Link, make_layout, under
from tests.helpers.python_base import SITE, flattened, stage, write_wheel
from tests.helpers.repos import write_files
from tests.helpers.toy import SGLANG, base_layer


def place(toy, *pairs):
    toy.set(files=[{"from": source, "to": target} for source, target in pairs])


def lower(built):
    with tarfile.open(fileobj=io.BytesIO(built.blob(built.manifest["layers"][-2]))) as archive:
        return {member.name: (member.mode, member.uid) for member in archive}


def test_files_and_folders_go_where_the_bases_links_lead_with_its_owners(toy):
    write_files(toy.root, {"files/chat.jinja": "{{ x }}", "manifests/own/a/b.json": "{}", "files/run": "#!/bin/sh\n"})
    (toy.root / "files/run").chmod(0o700)
    place(toy, ("files/chat.jinja", "/lib/chat.jinja"), ("own", "/opt/venv/configs"), ("../files/run", "/usr/bin/"))
    built = toy.build()
    assert lower(built) == {
        "opt/venv": (0o775, 7),
        "opt/venv/configs": (0o755, 7),
        "opt/venv/configs/a": (0o755, 7),
        "opt/venv/configs/a/b.json": (0o644, 7),
        "usr/bin/run": (0o755, 0),
        "usr/lib/chat.jinja": (0o644, 0),
    }


@pytest.mark.parametrize(
    ("content", "target", "words"),
    [
        ("x", "relative", "absolute path"),
        ("x", "/a/../b", "absolute path"),
        ("x", "/dayzero/serve", "taken"),
        ("x", "/opt/venv", "is a folder in the base"),
        ("x", f"/{SGLANG_AT}/jit_kernel/csrc/copy.cuh", "with a patch"),
        ("#!/bin/sh\r\n", "/run", "LF line endings"),
        ("export T=hf_" + "a" * 30, "/run", "secret"),
        (None, "/x", "not a file"),
    ],
)
def test_a_file_that_cannot_go_in(toy, content, target, words):
    write_files(toy.root / "manifests", {"file": content} if content else {})
    place(toy, ("file", target))
    said = toy.run("build", code=2).err
    assert words in said and "a" * 30 not in said


def test_verify_diff_and_the_sbom_know_files_and_packages(toy, index, context):
    write_wheel(index, "words", "2.0")
    write_files(toy.root, {"chat.jinja": "one"})
    plain = toy.build()
    place(toy, ("chat.jinja", "/chat.jinja"))
    toy.set(python={"packages": ["words==2.0"]})
    built = toy.build()
    assert len(plain.manifest["layers"]) == 2 + 1 and not {"dayzero.layers", "dayzero.contents"} & plain.labels.keys()
    differences = toy.run("diff", f"oci:{plain.layout}", f"oci:{built.layout}", "--json").json["differences"]
    assert {name: [each["name"] for each in found] for name, found in differences.items()} == {
        "packages": ["words"],
        "files": ["/chat.jinja"],
    }
    listed = sbom(ImageRecord(open_image(parse_reference(f"oci:{built.layout}"), context), "x"), "x").data
    assert b"pkg:pypi/words@2.0" in listed and b'"/chat.jinja"' in listed
    write_files(toy.root, {"chat.jinja": "two"})
    assert "they are not this workspace's" in toy.run("verify", f"oci:{built.layout}", code=3).out


@pytest.mark.parametrize("place_of_layer", [-2, -3])
def test_verify_fails_on_a_lower_layer_that_was_changed(toy, index, place_of_layer):
    write_wheel(index, "words", "2.0")
    write_files(toy.root, {"chat.jinja": "version = '2.0'"})
    place(toy, ("chat.jinja", "/chat.jinja"))
    toy.set(python={"packages": ["words==2.0"]})
    built = toy.build("--out", toy.folder / "whole")
    tars = [gzip.decompress(built.blob(layer)) for layer in built.manifest["layers"]]
    for name, change in (("same", b"version = '2.0'"), ("changed", b"version = '6.6'")):
        layers = list(tars)
        layers[place_of_layer] = layers[place_of_layer].replace(b"version = '2.0'", change)
        image = make_layout(toy.folder / name, layers, settings=built.config["config"], compress=packed)
        assert ("is not what its record" in toy.run("verify", image, code=3 if name == "same" else 1).out) == (
            name != "same"
        )


def test_two_unlike_machines_make_one_digest_of_a_large_layer(toy, index, tmp_path, monkeypatch):
    chance = random.Random(15)
    write_wheel(index, "words", "2.0", {f"words/m{n}.py": f"value = {chance.random()}\n" * 2000 for n in range(40)})
    toy.set(python={"packages": ["words==2.0"]})
    first = toy.build()
    monkeypatch.setenv("DAYZERO_CACHE", str(tmp_path / "another"))
    umask = os.umask(0o077)
    try:
        assert toy.build().digest == first.digest
    finally:
        os.umask(umask)
    assert first.manifest["layers"][-2]["size"] < 100_000 and len(flattened(first)[f"{SITE}/words/m0.py"]) > 50_000


def test_a_second_sglang_in_an_older_layer_is_reported(toy):
    base = make_layout(toy.folder / "two", [under(f"{SITE}/sglang", SGLANG), {"filler": ""}, base_layer()])
    assert "2 copies of sglang" in toy.run("build", "--base", base, code=1).err


def test_a_file_that_is_hard_linked_from_outside_the_package_is_compared(toy):
    model = f"{SGLANG_AT}/srt/model.py"
    layer = {"store/abc": SGLANG["srt/model.py"], **base_layer(), model: Link("store/abc", hard=True)}
    assert model in toy.build("--base", make_layout(toy.folder / "linked", [layer])).members


def test_packages_of_the_source_method_are_not_passed_over_in_silence(toy):
    toy.set(source_build={"base": toy.base, "packages": ["tilelang"]})
    assert "source_build.packages are only for --method source" in stage(toy.build(), "base")
