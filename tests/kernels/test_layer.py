"""The layer of kernels, from a capture."""

import gzip
import io
import json
import random
import tarfile

import pytest

from builder.image.kernels.capture import read_capture
from builder.image.kernels.files import kernels_in, moved_to, read_archive, write_archive
from builder.image.kernels.layer import RELEASED_SCRIPTS, current_script
from builder.support.errors import CheckFailed
from builder.support.files import sha256
from tests.helpers import tables
from tests.helpers.cli import dayzero
from tests.helpers.images import Folder, make_layout, tar_of
from tests.helpers.kernels import pin_capture
from tests.helpers.python_base import flattened, inside, layer_check, stage
from tests.helpers.repos import write_files
from tests.helpers.toy import MODEL, PATCHED_MODEL, base_layer

pytestmark = pytest.mark.quick

SITE = "/opt/venv/lib/python3.10/site-packages"
GROUP = json.dumps({"child_paths": {name: f"/tmp/x/triton/AB/{name}" for name in ("scale.json", "scale.hsaco")}})
COMPILED = {
    "triton/AB/__grp__scale.json": GROUP.encode(),
    "triton/AB/scale.json": b"{}",
    "triton/AB/scale.hsaco": b"code",
    "triton/CD/failed.ttir": b"a compile that did not finish",
    "aiter/module_moe.so": b"code",
    "inductor/fxgraph/ab/cdef/graph": b"/tmp/x",
}


def base_with_python(toy, name="python", **more):
    layers = [{"opt/venv": Folder(0o750, 7), SITE[1:]: Folder(0o775, 7), **more}, base_layer()]
    toy.set(base={"image": make_layout(toy.folder / name, layers)})


@pytest.fixture
def pin(toy):
    base_with_python(toy)
    return pin_capture(toy, COMPILED, SITE, {"fast": "0"})


def test_whole_kernels_get_a_layer_that_any_user_can_read_and_no_engine_is_needed(toy, pin):
    built = toy.build()
    held = inside(flattened(built), "dayzero/kernels")
    assert set(held) == set(COMPILED) - {"triton/CD/failed.ttir", "inductor/fxgraph/ab/cdef/graph"}
    assert (
        "/tmp/x" not in str(held) and '"/dayzero/kernels/triton/AB/scale.hsaco"' in held["triton/AB/__grp__scale.json"]
    )
    with tarfile.open(fileobj=io.BytesIO(built.blob(built.manifest["layers"][-2]))) as layer:
        modes = {member.name: (member.mode, member.uid) for member in layer}
    assert {mode for name, mode in modes.items() if name.startswith("dayzero")} == {(0o755, 0), (0o644, 0)}
    assert (modes["opt/venv"], modes[SITE[1:]]) == ((0o750, 7), (0o775, 7))
    assert "1 of aiter, 1 of triton" in stage(built, "kernels")
    assert "fast/depth-5/baked-kernels" in json.loads(built.labels["dayzero.needs"])["checks"]
    dayzero("clean", "--all")
    assert toy.build().digest == built.digest


def test_a_section_with_nothing_to_bake_leaves_the_image_as_it_is(toy):
    without = toy.build().digest
    toy.set(kernels={"ahead_of_time": []})
    assert toy.build().digest == without


def other_patch(toy):
    toy.sglang.patch(toy.patches / "0001-fix.patch", {MODEL: PATCHED_MODEL + "more = 1\n"}, "Fix the model")


def with_a_file(toy):
    write_files(toy.root, {"manifests/a.txt": "a"})
    toy.set(files=[{"from": "a.txt", "to": "/opt/a.txt"}])


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda toy: base_with_python(toy, "other", more="1"), "base"),
        (other_patch, "patches"),
        (lambda toy: toy.set(gpu="gfx942", moe={}), "GPU"),
        (lambda toy: toy.write_table(tables.row(token=16)), "tables"),
        (lambda toy: toy.set(env={"CK_TILE_FLOAT_TO_BFLOAT16_DEFAULT": "3"}), "environment"),
        (with_a_file, "packages or files"),
    ],
)
def test_kernels_that_were_made_for_another_image_never_enter_and_the_build_says_so(toy, pin, change, words):
    change(toy)
    built = toy.build()
    assert not inside(flattened(built), "dayzero/kernels")
    assert stage(built, "kernels").startswith("warning") and f"captured: its {words}" in stage(built, "kernels")


def test_another_profile_keeps_the_kernels(toy, pin):
    toy.set(profiles={"other": {"tp": 4}})
    assert "aiter/module_moe.so" in inside(flattened(toy.build()), "dayzero/kernels")


def test_verify_makes_the_layer_again_and_diff_names_the_cache_that_differs(toy, pin):
    built = toy.build()
    assert layer_check(toy, built).startswith("pass") and "taken from the image" not in layer_check(toy, built)
    pin_capture(toy, {**COMPILED, "aiter/module_moe.so": b"other"}, SITE)
    assert "2 of its kernels were not made again" in layer_check(toy, built)
    differences = dayzero("diff", f"oci:{built.layout}", f"oci:{toy.build().layout}", "--json", code=None).json
    assert [each["name"] for each in differences["differences"]["kernels"]] == ["aiter", "captured"]


@pytest.mark.parametrize(
    ("path", "words"),
    [
        ("/dayzero/kernels/aiter/module_moe.so", "not those that it records"),
        (f"{SITE}/dayzero_kernels.pth", "not what its record and sources make"),
        (f"{SITE}/sitecustomize.py", "not what its record and sources make"),
    ],
)
def test_verify_fails_a_layer_that_holds_something_else(toy, pin, monkeypatch, path, words):
    from builder.image.build import lower_layers
    from builder.oci.layer import LayerEntry

    pack = lower_layers.pack
    with monkeypatch.context() as patches:
        entry = LayerEntry(path, data=b"other", uid=7 * path.startswith(SITE), gid=7 * path.startswith(SITE))
        patches.setattr(
            lower_layers, "pack", lambda entries, cache: pack([*(e for e in entries if e.path != path), entry], cache)
        )
        built = toy.build()
    assert words in toy.run("verify", f"oci:{built.layout}", code=1).out


def test_verify_fails_kernels_of_another_image(toy, pin, monkeypatch):
    other_patch(toy)
    with monkeypatch.context() as patches:
        patches.setattr("builder.image.kernels.made_for.MadeFor.differences", lambda *_: [])
        patches.setattr("builder.image.kernels.kind.made_for", lambda _: read_capture(pin).about.made_for)
        built = toy.build()
    assert "made for another image: its patches" in toy.run("verify", f"oci:{built.layout}", code=1).out


def test_bisect_blames_the_kernels_when_only_they_make_the_difference(toy, pin):
    good = toy.build().layout
    pin_capture(toy, {**COMPILED, "aiter/module_moe.so": b"broken"}, SITE)
    toy.set(profiles={"fast": {"tp": 4}})
    bad = toy.build().layout
    holds = 'folder=${DAYZERO_IMAGE#oci:}; ! cat "${folder%:*}"/blobs/sha256/* | grep -qa broken'
    said = toy.run("bisect", "--good", f"oci:{good}", "--bad", f"oci:{bad}", "--run", holds).out
    assert "the cause: changing kernels" in said


@pytest.mark.parametrize(
    ("damage", "code", "words"),
    [
        (lambda file: file.unlink(), 2, "which is not there"),
        (lambda file: file.write_bytes(file.read_bytes()[:-1]), 1, "does not have the hash"),
        (lambda file: file.write_text("version https://git-lfs.github.com/spec/v1\n"), 1, "git lfs pull"),
    ],
)
def test_a_capture_that_is_not_the_pinned_one_stops_the_build(toy, pin, damage, code, words):
    damage(pin.file)
    assert words in toy.run("build", code=code).err


@pytest.mark.parametrize(
    ("members", "words"),
    [
        ({"../etc/passwd": ""}, "no plain file"),
        ({"aiter/.wh.module_moe.so": ""}, "no plain file"),
        ({"aiter": Folder()}, "no plain file"),
        ({"capture.json": '{"format": 2}'}, "upgrade dayzero"),
        ({"aiter/module_moe.so": ""}, "made_for is missing"),
    ],
)
def test_an_archive_that_is_no_capture_is_refused(toy, pin, members, words):
    pin.file.write_bytes(data := gzip.compress(tar_of(members)))
    toy.set(kernels={"ahead_of_time": [], "captured": {"file": str(pin.file), "sha256": sha256(data)}})
    assert words in toy.run("build", code=None).err


def test_an_archive_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr("builder.image.kernels.files.MAX_SIZE", 10)
    with pytest.raises(CheckFailed, match="over the limit"):
        read_archive(tar_of({"aiter/a.so": "a" * 11}), "it")


def test_what_cannot_hold_kernels_or_would_not_find_them_is_refused(toy, pin):
    assert "cannot hold the layer of kernels" in toy.run("build", "--layer-only", code=2).err
    toy.set(profiles={"fast": {"env": {"TRITON_CACHE_DIR": "/mine"}}})
    assert "the profile fast sets TRITON_CACHE_DIR" in toy.run("build", code=2).err


def test_with_no_engine_compiling_ahead_is_missing_and_not_left_out_in_silence(toy):
    toy.set(kernels={"ahead_of_time": ["rows"]})
    assert "needs Docker or Podman" in toy.run("build", code=3).err
    built = toy.build("--partial")
    assert built.tag.endswith("-partial") and built.labels["dayzero.missing"] == "the layer of kernels"


@pytest.mark.parametrize(
    ("path", "name"),
    [
        ("triton/AB/__grp___fwd_kernel.json", "_fwd_kernel"),
        ("triton/AB/hip_utils.cpython-310-x86_64-linux-gnu.so", "hip_utils"),
        ("flydsl/launch_gemm1_3bd0c79dfd6f4e94ce42726920a7654c/0d6c529f73953b6e.pkl", "launch_gemm1"),
        ("aiter-templates/build/pa_v1_0123/lib.so", "pa_v1_0123"),
        ("tvm-ffi/k_0123456789abcdef__arch_9.5__tvmffi_0.1.9/k_0123456789abcdef.so", "k"),
        ("sglang-jit/gfx950/sgl_kernel_jit_k/build-01/deps-02/sgl_kernel_jit_k.so", "sgl_kernel_jit_k"),
        (f"tilelang/{'ab' * 32}/params.pkl", "ab" * 6),
    ],
)
def test_each_caches_kernels_are_known_by_its_own_layout(path, name):
    assert [kernel.name for kernel in kernels_in([path])] == [name]


@pytest.mark.parametrize("seed", range(10))
def test_an_archive_gives_back_its_files_and_moving_twice_is_moving_once(seed):
    chance = random.Random(seed)
    files = {
        f"aiter/{''.join(chance.choices('ab é_', k=chance.randint(1, 150)))}.so": chance.randbytes(
            chance.randrange(2000)
        )
        for _ in range(9)
    } | COMPILED
    assert read_archive(write_archive(files), "it") == files
    assert write_archive(dict(reversed(files.items()))) == write_archive(files)
    assert moved_to("/b", moved_to("/a", files)) == moved_to("/b", files)


def test_the_script_that_goes_into_images_is_listed_among_the_released_ones():
    assert sha256(current_script()) in RELEASED_SCRIPTS, "add its hash, and keep the others"
