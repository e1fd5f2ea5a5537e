import json
import re
import shutil

import pytest

from tests.helpers.images import AITER_AT, SGLANG_AT, Program, under
from tests.helpers.python_base import SITE, flattened, inside, installed, layer_check, stage, write_wheel
from tests.helpers.repos import write_files
from tests.helpers.toy import PATCHED_MODEL, SGLANG

CHECKOUT = "sgl-workspace/sglang"
JIT_BUILD = "root/.cache/tvm-ffi/sgl_kernel_jit_copy"
BUILT = {"_version.py": "__version__ = '1.0'\n", "srt/grpc/_core.so": "the base's", "srt/grpc/api_pb2.py": "generated"}
PROJECT = '[project]\ndependencies = ["words==2.0", "flashinfer", "helper"]\n'


@pytest.fixture
def moved(toy):
    """The base holds sglang's first commit, built; the recipe lays a later one over it."""
    old = {
        "srt/old/gone.py": "",
        "srt/old/__pycache__/gone.cpython-310.pyc": "",
        "__pycache__/launch_server.cpython-310.pyc": "",
    }
    metadata = installed("sglang", "1.0", {"sglang.pth": ""}, ["words==1.0", "torch", "helper"])
    toy.on({**under(SGLANG_AT, {**BUILT, **old}), **metadata, f"{JIT_BUILD}/old.so": ""})
    changes = {
        "srt/models/new.py": "new",
        "launch_server.py": "changed",
        "jit_kernel/csrc/copy.cuh": "changed",
        "srt/own.so": "theirs",
    }
    toy.sglang.commit({**under("python/sglang", changes), "python/pyproject.toml": PROJECT})
    toy.set(sglang={"git": str(toy.sglang.path), "commit": toy.sglang.head, "version": "2.0", "overlay": True})
    toy.sources = {**SGLANG, **changes, "srt/model.py": PATCHED_MODEL}
    del toy.sources["srt/own.so"]
    return toy


def test_the_package_becomes_the_source_and_keeps_the_bases_built_files(moved):
    files = flattened(built := moved.build())
    package = inside(files, SGLANG_AT)
    assert "'2.0'" in package.pop("_version.py")
    assert package == {**moved.sources, "srt/grpc/_core.so": "the base's", "srt/grpc/api_pb2.py": "generated"}
    assert not inside(files, JIT_BUILD)
    assert "left out, as built for another machine: python/sglang/srt/own.so" in stage(built, "overlay")
    assert layer_check(moved, built).startswith("pass") and "taken from the image" not in layer_check(moved, built)


def test_each_gap_is_named_with_its_line_and_pip_learns_the_new_requirements(moved, index):
    assert 'the image has 1.0: add "words==2.0" to python.packages' in stage(moved.build(), "overlay")
    write_wheel(index, "words", "2.0")
    moved.set(python={"packages": ["words==2.0"]})
    files = flattened(built := moved.build())
    assert "python.packages" not in stage(built, "overlay") and "sglang" not in stage(built, "packages")
    metadata = files[f"{SITE}/sglang-2.0.dist-info/METADATA"].splitlines()
    assert metadata[2:] == ["Version: 2.0", *(f"Requires-Dist: {line}" for line in ("words==2.0", "torch", "helper"))]
    assert not any("sglang-1.0" in path + text for path, text in files.items() if path.startswith(SITE))


def test_without_the_word_a_base_that_holds_another_is_still_refused(moved):
    moved.on({f"{CHECKOUT}/.git/HEAD": "a" * 40})
    moved.set(sglang={"git": str(moved.sglang.path), "commit": moved.sglang.head})
    assert "overlay = true" in moved.run("build", code=1).err
    assert flattened(moved.build("--overlay"))[f"{SGLANG_AT}/srt/models/new.py"] == "new"
    assert "cannot hold" in moved.run("build", "--overlay", "--layer-only", code=2).err


def test_compiled_code_that_differs_from_the_bases_commit_is_refused_unless_accepted(toy):
    toy.sglang.commit(
        {"sgl-kernel/csrc/same.cu": "same", "sgl-kernel/csrc/moe.cu": "old", "sgl-kernel/csrc/gone.cu": ""}
    )
    git = {f"{CHECKOUT}/.git/{name}": (toy.sglang.path / ".git" / name).read_bytes() for name in ("index", "HEAD")}
    toy.on({**git, f"{CHECKOUT}/sgl-kernel/csrc/same.cu": "edited by sed", f"{SGLANG_AT}/srt/made_by_the_build.py": ""})
    toy.sglang.commit({"sgl-kernel/csrc/moe.cu": "new", "sgl-kernel/csrc/gone.cu": None, "python/sglang/srt/x.py": ""})
    toy.set(sglang={"git": str(toy.sglang.path), "commit": toy.sglang.head, "overlay": True})
    refusal = toy.run("build", "--json", code=1).json["error"]
    assert refusal["details"] == ["sgl-kernel/csrc/gone.cu", "sgl-kernel/csrc/moe.cu"]
    toy.set(accept={"findings": [{"kind": "compiled-code", "match": "sgl-kernel/", "reason": "only for CUDA"}]})
    built = toy.build()
    assert "moe.cu: only for CUDA" in stage(built, "overlay")
    assert f"{SGLANG_AT}/srt/made_by_the_build.py" in flattened(built)


def test_a_folder_is_always_overlaid_and_diff_names_its_files(toy, tmp_path):
    folder = shutil.copytree(toy.sglang.path, tmp_path / "work")
    toy.set(sglang={"path": str(folder)})
    before = toy.build()
    write_files(folder, {"python/sglang/srt/models/day0.py": "model", "python/sglang/__pycache__/junk.pyc": ""})
    after = toy.build()
    assert flattened(after).keys() - flattened(before).keys() == {f"{SGLANG_AT}/srt/models/day0.py"}
    assert str(tmp_path) not in json.dumps(after.config)
    differences = toy.run("diff", f"oci:{before.layout}", f"oci:{after.layout}", "--json").json["differences"]
    assert [entry["name"] for entry in differences["sglang overlay"]] == ["python/sglang/srt/models/day0.py"]
    assert "taken from the image" not in layer_check(toy, after)
    write_files(folder, {"python/sglang/srt/models/day0.py": "moved on"})
    assert layer_check(toy, after).startswith("pass") and "is taken from the image" in layer_check(toy, after)
    assert "the layer of sglang-overlay" in toy.build("--layer-only").labels["dayzero.missing"]


def test_bisect_finds_a_commit_between_overlays(moved):
    first = moved.sglang.head
    commits = [moved.sglang.commit({f"python/sglang/srt/step{n}.py": f"marker {n}"}) for n in range(4)]
    test = 'image="${DAYZERO_IMAGE#oci:}"; ! grep -rqa "marker 2" "${image%%:*}"'
    report = moved.run("bisect", "--good", first, "--bad", commits[-1], "--run", test, "--json").json
    assert report["first_bad"] == commits[2]


SETTINGS = {
    "module_moe": {"srcs": ["f'{AITER_CSRC_DIR}/kernels/moe.cu'"]},
    "module_norm": {"srcs": ["f'{AITER_CSRC_DIR}/kernels/norm.cu'"]},
    "module_mla": {"srcs": [], "blob_gen_cmd": "f'{AITER_META_DIR}/hsa/codegen.py -m mla --output_dir {{}}'"},
}
KERNELS = {
    "aiter/jit/optCompilerConfig.json": json.dumps(SETTINGS, indent=1),
    "csrc/kernels/moe.cu": '#include "outer.h"\n',
    "csrc/kernels/norm.cu": "norm\n",
    "csrc/include/outer.h": '#include "ck/inner.h"\n',
    "csrc/include/ck/inner.h": "inner\n",
    "csrc/cpp_itfs/torch_utils.py": "utils\n",
    "hsa/gfx950/mla/mla.csv": "rows\n",
    "hsa/gfx950/mla/mla.co": "code\n",
}
MODULES = {"module_moe", "module_moe_bf16_silu", "module_norm", "module_mla"}


@pytest.fixture
def kernels(toy):
    toy.aiter.commit(KERNELS)
    built = {f"jit/{path}": Program("") for name in MODULES for path in (f"{name}.so", f"build/{name}/old.o")}
    toy.on({**under("sgl-workspace/aiter", KERNELS), **under(AITER_AT, built)})
    toy.set(aiter={"git": str(toy.aiter.path), "commit": toy.aiter.head})
    return toy


@pytest.mark.parametrize("way", ["patch", "overlay"])
@pytest.mark.parametrize(
    ("path", "stale"),
    [
        ("csrc/include/ck/inner.h", {"module_moe", "module_moe_bf16_silu"}),
        ("csrc/kernels/norm.cu", {"module_norm"}),
        ("hsa/gfx950/mla/mla.csv", {"module_mla"}),
        ("hsa/gfx950/mla/mla.co", set()),
        ("csrc/cpp_itfs/torch_utils.py", set()),
    ],
)
def test_a_change_to_aiters_kernels_removes_the_modules_that_are_made_from_it(kernels, way, path, stale):
    if way == "patch":
        kernels.aiter.patch(kernels.root / "patches/aiter/0001-kernel.patch", {path: "changed\n"}, "Change it")
    else:
        kernels.set(
            aiter={"git": str(kernels.aiter.path), "commit": kernels.aiter.commit({path: "changed\n"}), "overlay": True}
        )
    files = flattened(built := kernels.build())
    jit = inside(files, f"{AITER_AT}/jit")
    assert files[f"sgl-workspace/aiter/{path}"] == "changed\n"
    assert {name for name in MODULES if f"{name}.so" not in jit} == stale
    assert {name for name in MODULES if f"build/{name}/old.o" not in jit} == stale
    said = stage(built, "base" if way == "patch" else "overlay")
    assert re.findall("can take minutes each: (.*)", said) == [", ".join(sorted(stale))] * bool(stale)
    assert layer_check(kernels, built).startswith("pass")


def test_kernels_of_an_aiter_that_comes_from_the_base_cannot_be_patched(kernels):
    kernels.aiter.patch(kernels.root / "patches/aiter/0001-kernel.patch", {"csrc/kernels/norm.cu": "x\n"}, "Change it")
    kernels.set(aiter={"from_base": True})
    assert "pin aiter by the commit" in kernels.run("build", code=2).err


@pytest.mark.parametrize(("kernels_version", "code"), [("1", 0), ("2", 1)])
def test_a_wheel_has_no_kernel_sources_so_its_pin_of_them_is_compared(toy, index, kernels_version, code):
    aot = f"{SGLANG_AT}/kernels/aot/csrc/moe.cu"
    toy.on({aot: "compiled", **installed("sgl_kernel", "1")})
    write_wheel(index, "sglang", "2.0", under("sglang", SGLANG), [f"sglang-kernel=={kernels_version}"])
    toy.set(sglang={"release": "2.0", "overlay": True})
    if code:
        assert "sglang-kernel==2: the base has 1" in toy.run("build", code=1).err
    else:
        assert aot in flattened(toy.build())


def test_an_overlay_is_published_verified_and_stays_as_it_is_when_a_patch_changes(moved, registry):
    moved.set(base={"image": registry.upload(moved.base, "base:1")})
    target = f"{registry.host}/team/image:1"
    first = moved.build()
    moved.run("publish", target, "--candidate")
    checks = moved.run("verify", f"{target}-candidate", "--json").json["checks"]
    assert {"base", "layer"} <= {check["name"] for check in checks if check["result"] == "pass"}
    patch = moved.patches / "0001-fix.patch"
    patch.write_text(patch.read_text().replace("'patched'", "'again'"))
    assert moved.build().manifest["layers"][:-1] == first.manifest["layers"][:-1]


def test_a_folders_login_file_and_link_to_this_machine_are_refused(toy):
    package = toy.sglang.path / "python/sglang"
    toy.set(sglang={"path": str(toy.sglang.path)})
    (package / ".env").write_text("A=1")
    assert "holds a secret" in toy.run("build", code=2).err
    (package / ".env").unlink()
    (package / "srt/linked.py").symlink_to(toy.manifest)
    assert "would dangle" in toy.run("build", code=2).err
