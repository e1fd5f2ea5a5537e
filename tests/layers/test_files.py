import gzip
import hashlib
import io
import os
import random
import tarfile

import pytest

from builder.image.recorded import Recorded
from builder.oci.layer import MAX_STORED_SIZE, LayerEntry, packed, write_tar
from builder.oci.reference import parse_reference
from builder.oci.stores import open_image
from builder.oci.tar_stream import UNREADABLE, TarStream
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
    listed = sbom(Recorded(open_image(parse_reference(f"oci:{built.layout}"), context), "x"), "x").data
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


def test_the_compressor_gives_the_released_bytes():
    tar = write_tar([LayerEntry("/a", data=b"".join(b"%d\n" % n**3 for n in range(100_000)))])
    assert len(tar) > MAX_STORED_SIZE and gzip.decompress(packed(tar)) == tar
    assert hashlib.sha256(packed(tar)).hexdigest() == "a9f7ae6166f23f21967ce0dcf48bb4c71148284d6f252e8f3e495591f54138bf"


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


@pytest.mark.parametrize("form", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT, tarfile.USTAR_FORMAT])
def test_a_layer_is_read_as_tarfile_reads_it_however_it_is_cut_up(form):
    chance = random.Random(form)
    for _ in range(25):
        with tarfile.open(fileobj=(output := io.BytesIO()), mode="w", format=form) as archive:
            for _ in range(chance.randrange(1, 9)):
                depth = chance.randrange(1, 8 if form == tarfile.USTAR_FORMAT else 40)
                info = tarfile.TarInfo("/".join("".join(chance.choices("abé \udcff", k=9)) for _ in range(depth)))
                info.type = chance.choice([tarfile.REGTYPE, tarfile.REGTYPE, tarfile.DIRTYPE, tarfile.SYMTYPE])
                info.uid = chance.choice([0, 7, 2**20 if form == tarfile.USTAR_FORMAT else 2**31])
                info.linkname = info.name[: 50 if form == tarfile.USTAR_FORMAT else None] * info.issym()
                info.size = chance.choice([0, 1, 512, 3000]) * info.isfile()
                archive.addfile(info, io.BytesIO(chance.randbytes(info.size)))
        tar = output.getvalue()
        with tarfile.open(fileobj=io.BytesIO(tar)) as archive:
            wanted = [
                (m.name, m.uid, m.linkname, m.size % 2 == 0 and m.isfile() and archive.extractfile(m).read())
                for m in archive
            ]
        data = chance.choice([tar, gzip.compress(tar), gzip.compress(tar[:700]) + gzip.compress(tar[700:])])
        step = chance.choice([1, 100, 513, 10**6])
        stream = TarStream(iter([data[start : start + step] for start in range(0, len(data), step)]))
        assert [
            (m.name.rstrip("/"), m.uid, m.link, m.size % 2 == 0 and m.type == b"0" and stream.content(m))
            for m in stream
        ] == wanted


@pytest.mark.parametrize(
    "damage",
    [lambda tar: tar[:1500], lambda tar: tar[:100], lambda tar: b"x" * 2000, lambda tar: gzip.compress(tar)[:60]],
)
def test_a_damaged_layer_is_not_read_as_a_shorter_one(damage):
    with pytest.raises(UNREADABLE):
        list(TarStream(iter([damage(write_tar([LayerEntry("/a", data=bytes(range(256)) * 20)]))])))
