import json
import socket
import subprocess
import sys
import tarfile

import pytest
import zstandard

from tests.helpers import tables
from tests.helpers.cli import COMMAND
from tests.helpers.images import (
    AITER_AT,
    DOCKER_TYPES,
    OCI_TYPES,
    SGLANG_AT,
    Built,
    Folder,
    Link,
    add_blob,
    add_image,
    make_layout,
    under,
    write_index,
)
from tests.helpers.repos import write_files
from tests.helpers.tools import free_port, sh, skopeo
from tests.helpers.toy import AITER, MODEL, PATCHED_MODEL, SGLANG, base_layer

MODEL_AT = f"{SGLANG_AT}/srt/model.py"
TABLE_AT = f"{AITER_AT}/configs/model_configs/dayzero_tuned_fmoe.csv"


def on(toy, *layers, **options):
    return ["--base", make_layout(toy.folder / "custom", layers, **options)]


def test_the_base_survives_under_one_more_layer(toy):
    settings = {"Entrypoint": ["/init"], "Env": ["A=1"], "Labels": {"vendor": "amd"}, "User": "app"}
    built = toy.build(*on(toy, {"etc/os": "x"}, base_layer(), settings=settings))
    base = Built(toy.folder / "custom")
    assert built.manifest["layers"][:-1] == base.manifest["layers"]
    assert built.config["history"][:-1] == base.config["history"]
    assert {**built.config["config"], "Labels": settings["Labels"]} == base.config["config"]
    assert built.labels["vendor"] == "amd"
    assert built.labels["dayzero.sglang.commit"] == toy.sglang.head
    assert [patch["name"] for patch in json.loads(built.labels["dayzero.patches"])] == ["0001-fix.patch"]
    assert built.read(MODEL_AT).decode() == PATCHED_MODEL
    assert built.report["layer_digest"] == built.manifest["layers"][-1]["digest"]


@pytest.mark.parametrize("types", [OCI_TYPES, DOCKER_TYPES])
def test_the_layer_follows_the_bases_media_types(toy, types):
    manifest = toy.build(*on(toy, base_layer(), types=types)).manifest
    assert (manifest["mediaType"], manifest["config"]["mediaType"], manifest["layers"][-1]["mediaType"]) == types


def test_folders_keep_their_owners_and_modes(toy):
    folders = {"sgl-workspace": Folder(0o2770, 1000), f"{SGLANG_AT}/srt": Folder(0o700, 7)}
    members = toy.build(*on(toy, {**folders, **base_layer()})).members
    assert {name: (members[name].mode, members[name].uid) for name in folders} == {
        name: (folder.mode, folder.uid) for name, folder in folders.items()
    }
    assert f"{SGLANG_AT}/srt/__pycache__/.wh..wh..opq" in members


def test_an_absolute_symlink_is_followed_inside_the_image(toy):
    moved = {name.replace("sgl-workspace", "opt/ws"): data for name, data in base_layer().items()}
    members = toy.build(*on(toy, moved, {"sgl-workspace": Link("/opt/ws")})).members
    assert MODEL_AT.replace("sgl-workspace", "opt/ws") in members
    assert not any(name.startswith("sgl-workspace") for name in members)


def test_a_newer_layer_that_writes_through_an_older_symlink_is_seen(toy):
    moved = {name.replace("sgl-workspace", "opt/ws"): data for name, data in base_layer().items()}
    base = on(toy, {**moved, "sgl-workspace": Link("opt/ws")}, {MODEL_AT: "edited"})
    assert "srt/model.py: expected" in toy.run("build", *base, code=1).err


@pytest.mark.parametrize(
    "newer",
    [
        {MODEL_AT: "edited by sed"},
        {f"{SGLANG_AT}/srt/.wh.model.py": ""},
        {f"{SGLANG_AT}/srt/other.py": "", f"{SGLANG_AT}/srt/.wh..wh..opq": ""},
        {f"{SGLANG_AT}/srt": "now a file"},
        {"sgl-workspace": "now a file"},
        {".wh.sgl-workspace": ""},
        {f"{SGLANG_AT}/../../.git/HEAD": "0" * 40},
        {f"{AITER_AT}/_version.py": "__version__ = '0.1.2.dev3+gabcdef123'\n"},
    ],
)
def test_a_base_whose_newest_layer_changes_what_we_rely_on_is_refused(toy, newer):
    toy.run("build", "--partial", *on(toy, base_layer(), newer), code=1)


def test_the_newest_entry_wins_when_a_path_changes_type(toy):
    old = {f"{SGLANG_AT}/srt": Link("/nowhere"), f"{SGLANG_AT}/__init__.py": "", **under(AITER_AT, AITER)}
    new = {
        f"{SGLANG_AT}/srt": Folder(),
        f"{SGLANG_AT}/copy": SGLANG["srt/model.py"],
        MODEL_AT: Link(f"{SGLANG_AT}/copy", True),
    }
    assert MODEL_AT in toy.build(*on(toy, old, new)).members


def test_two_copies_of_sglang_are_an_ambiguity_that_the_manifest_settles(toy):
    site = "opt/venv/lib/python3.10/site-packages/sglang"
    base = on(toy, base_layer(), under(site, SGLANG))
    assert "base.sglang_path" in toy.run("build", *base, code=1).err
    toy.set(base={"image": base[1], "sglang_path": f"/{site}"})
    assert f"{site}/srt/model.py" in toy.build().members


def test_tables_from_a_layer_below_a_later_checkout_still_count(toy):
    git = "sgl-workspace/aiter/.git"
    clone = {
        **base_layer(),
        f"{git}/description": "",
        f"{AITER_AT}/configs/model_configs/x_tuned_fmoe.csv": tables.table(tables.row()),
    }
    checkout = {**base_layer(), f"{git}/index": "", f"{git}/HEAD": toy.aiter.head}
    assert toy.build(*on(toy, clone, checkout)).report["moe"]["rows"] == 1


def test_zstd_layers_and_multi_platform_indexes(toy):
    layout, types = toy.folder / "multi", (*OCI_TYPES[:2], "application/vnd.oci.image.layer.v1.tar+zstd")
    entries = [
        {
            **add_image(layout, [layer], None, types, arch, zstandard.compress),
            "platform": {"os": "linux", "architecture": arch},
        }
        for arch, layer in (("arm64", {"x": "y"}), ("amd64", base_layer()))
    ]
    index = add_blob(layout, "application/vnd.oci.image.index.v1+json", json.dumps({"manifests": entries}).encode())
    built = toy.build("--base", write_index(layout, [index]))
    assert built.labels["org.opencontainers.image.base.digest"] == entries[1]["digest"]


def test_a_corrupt_base_layer_is_refused(toy):
    layer = Built(toy.folder / "base").manifest["layers"][-1]["digest"]
    (toy.folder / "base/blobs/sha256" / layer[7:]).write_bytes(b"\x1f\x8b broken")
    assert "not what its hash says" in toy.run("build", code=1).err


@pytest.mark.parametrize("modern", [False, True])
def test_a_docker_save_archive_as_the_base(toy, modern):
    archive = toy.folder / "saved.tar"
    skopeo("copy", toy.base, f"{'oci' if modern else 'docker'}-archive:{archive}:toy/base:1")
    built = toy.build("--base", f"docker-archive:{archive}", "--out", "out")
    assert built.read(MODEL_AT).decode() == PATCHED_MODEL
    skopeo("copy", "oci:out", "dir:checked")


def test_new_deleted_and_jit_files(toy):
    changes = {
        "python/sglang/launch_server.py": None,
        "python/sglang/srt/new/thing.py": "x = 1\n",
        "docs/note.md": "hi\n",
    }
    toy.sglang.patch(toy.patches / "0007-more.patch", {**changes, "python/sglang/jit_kernel/csrc/copy.cuh": "// new\n"})
    built = toy.build(
        *on(toy, {**base_layer(), "root": Folder(0o700), "root/.cache/tvm-ffi/sgl_kernel_jit_copy_1/a.so": ""})
    )
    assert {
        f"{SGLANG_AT}/.wh.launch_server.py",
        f"{SGLANG_AT}/srt/new",
        "root/.cache/tvm-ffi/sgl_kernel_jit_copy_1/.wh..wh..opq",
    } <= set(built.members)
    assert built.members["root"].mode == 0o700
    assert built.report["patches"][1]["left_out"] == ["docs/note.md"]


@pytest.mark.parametrize(
    ("name", "path"),
    [("sglang", "sgl-kernel/csrc/moe.cu"), ("aiter", "csrc/kernels/moe.cu"), ("sglang", "python/pyproject.toml")],
)
def test_a_patch_to_compiled_code_needs_the_source_method(toy, name, path):
    getattr(toy, name).patch(toy.root / f"patches/{name}/0009-aot.patch", {path: "// new\n"})
    error = toy.run("build", code=2).err
    assert path in error
    assert "--method source" in error


def test_a_nightly_is_patched_from_its_own_sources(toy):
    nightly = SGLANG["srt/model.py"] + "nightly = True\n"
    toy.set(sglang={"from_base": True}, aiter={"from_base": True})
    built = toy.build(*on(toy, base_layer({**SGLANG, "srt/model.py": nightly})))
    assert built.read(MODEL_AT).decode() == PATCHED_MODEL + "nightly = True\n"


def test_a_local_checkout_is_used_as_it_stands(toy):
    write_files(toy.sglang.path, {MODEL: SGLANG["srt/model.py"] + "dirty = 1\n"})
    assert toy.build("--layer-only", "--sglang", toy.sglang.path).read(MODEL_AT).endswith(b"dirty = 1\n")


def test_our_own_image_is_no_base(toy):
    assert "itself built by dayzero" in toy.run("build", "--base", f"oci:{toy.build().layout}", code=1).err


def test_a_row_that_the_base_has_is_left_to_the_base(toy):
    aiter = {**AITER, "configs/model_configs/glm_tuned_fmoe.csv": tables.table(tables.row(token=32))}
    aiter["configs/model_configs/x_untuned_fmoe.csv"] = tables.table(tables.row(token=16))
    built = toy.build(*on(toy, base_layer(aiter=aiter)))
    assert built.read(TABLE_AT).decode() == tables.table(tables.row(token=16))
    assert [(row["line"], row["kind"]) for row in built.report["moe"]["left_out"]] == [(3, "in-aiter")]
    assert {16, 32}.isdisjoint(built.report["moe"]["untuned"]["fast"])
    assert json.loads(built.read("dayzero/moe-origins.json"))["rows"] == [{"line": 2, "row": 1, "table": 0}]


def test_a_base_that_lists_its_tables_gets_ours_added_to_the_list(toy):
    base = on(
        toy,
        {"etc/site_fmoe.csv": tables.table()},
        base_layer(),
        settings={"Env": ["AITER_CONFIG_FMOE=/etc/site_fmoe.csv"]},
    )
    assert toy.build(*base).config["config"]["Env"] == [f"AITER_CONFIG_FMOE=/etc/site_fmoe.csv:/{TABLE_AT}"]


def test_a_kernel_that_the_bases_aiter_lacks_fails_the_build_or_is_dropped_on_request(toy):
    toy.write_table(tables.row(token=16), tables.row(token=32, kernelName1="flydsl_moe1_newer"))
    assert "own.csv:3: this aiter has no kernel flydsl_moe1_newer" in toy.run("build", code=1).err
    toy.recipe["moe"]["tables"][0]["drop_rows"] = ["unknown-kernel"]
    toy.set()
    assert toy.build().report["moe"]["rows"] == 1
    toy.recipe["moe"]["require"] = {"fast": [16, 20]}
    toy.set()
    assert "no tuned row for tokens 32" in toy.run("build", code=1).err


def test_without_the_base_only_partial_goes_on_and_says_so(toy, registry):
    toy.set(base={"image": f"127.0.0.1:{free_port()}/base:1"})
    assert "the base image is out of reach" in toy.run("build", code=3).err
    ending = toy.run("build", "--partial").out.splitlines()[-3:]
    assert "cannot run" in ending[0] and "missing: the base image" in ending[1] and "dayzero build" in ending[2]
    built = toy.build("--partial", "--push", f"{registry.host}/team/image:v1")
    assert (built.tag, built.labels["dayzero.kind"], len(built.manifest["layers"])) == (
        "toy-layer-only",
        "layer-only",
        1,
    )
    assert registry.inspect("team/image:v1-layer-only")["RepoTags"] == ["v1-layer-only"]


def test_without_a_table_the_image_is_marked_partial(toy):
    pin = {"git": str(toy.folder / "gone"), "commit": "1" * 40, "path": "t.csv", "sha256": "2" * 64}
    toy.set(moe={"tables": [pin]})
    toy.run("build", code=3)
    toy.run("build", "--layer-only", code=3)
    built = toy.build("--partial")
    assert (built.tag, built.labels["dayzero.missing"]) == ("toy-partial", "the tuned MoE table t.csv")


def test_a_host_that_never_answers_is_given_up(toy, monkeypatch):
    monkeypatch.setenv("DAYZERO_CONNECT_TIMEOUT", "0.5")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        host = f"127.0.0.1:{silent.getsockname()[1]}"
        pin = {"git": f"http://{host}/aiter", "commit": "1" * 40, "path": "t.csv", "sha256": "2" * 64}
        toy.set(base={"image": f"{host}/base:1"}, moe={"tables": [pin]})
        assert len(toy.build("--partial").report["missing"]) == 2


def test_out_never_writes_over_other_things(toy):
    write_files(toy.folder, {"busy/notes.txt": "mine"})
    toy.run("build", "--out", "busy", code=2)
    toy.build("--layer-only", "--out", "out")
    assert toy.build("--out", "out").tag == "toy"


def test_concurrent_cold_builds_share_a_cache(toy):
    command = [*COMMAND, "build", "--json", "--workspace", toy.root]
    runs = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(4)]
    assert len({json.loads(run.communicate()[0])["digest"] for run in runs}) == 1


def test_the_launcher_serves_a_profile_and_takes_more_arguments(toy, tmp_path):
    built = toy.build()
    with tarfile.open(built.layout / "blobs/sha256" / built.report["layer_digest"][7:]) as layer:
        layer.extractall(tmp_path / "root", filter="tar")
    env = {"PYTHONPATH": str(toy.sglang.path / "python")}
    arguments, mode = json.loads(sh(sys.executable, tmp_path / "root/dayzero/serve", "fast", "--port", "1; x", env=env))
    assert " ".join(arguments).startswith(
        "--host 0.0.0.0 --model-path toy/model --tp-size 4 --speculative-algorithm EAGLE"
    )
    assert (arguments[-2:], mode) == (["--port", "1; x"], "a b")


def test_doctor_and_clean(toy):
    abilities = {entry["name"]: entry["ok"] for entry in toy.run("doctor", "--json").json["abilities"]}
    assert abilities["base image"] and abilities["git"] and not abilities["engine"]
    digest = toy.build().digest
    write_files(toy.folder, {"cache/someone-elses/file": "keep"})
    assert toy.run("clean", "--json").json["removed"] == 0
    assert toy.run("clean", "--all", "--json").json["bytes"] > 0
    assert (toy.folder / "cache/someone-elses/file").exists()
    assert toy.build().digest == digest
