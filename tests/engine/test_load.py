import random

import pytest

from builder.oci.archive import stream_archive
from builder.oci.reference import parse_reference
from builder.oci.stores import open_image
from builder.runners.gpus import amd_gpus
from builder.support.files import write_atomic
from tests.helpers.images import SGLANG_AT, Built, make_layout
from tests.helpers.repos import write_files
from tests.helpers.scripted_image import runnable_layout, scripted_base
from tests.helpers.tools import PROJECT, skopeo
from tests.helpers.toy import PATCHED_MODEL, SGLANG, base_layer

MB = 10**6


def big_base(toy, docker, name, top):
    layers = [{"blob": random.Random(toy.name).randbytes(MB)}, top]
    return make_layout(toy.folder / name, layers, settings={"Labels": docker.labels})


def bytes_to_load(toy, docker, monkeypatch):
    with docker.counting() as (host, passed):
        monkeypatch.setenv("DOCKER_HOST", host)
        built = toy.build("--load")
    monkeypatch.setenv("DOCKER_HOST", docker.host)
    assert docker.api.inspect_image(built.report["loaded"])["RootFS"]["Layers"] == built.config["rootfs"]["diff_ids"]
    return sum(passed)


def test_an_engine_without_the_base_gets_every_layer(toy, docker, monkeypatch):
    toy.set(base={"image": big_base(toy, docker, "big", base_layer())})
    assert bytes_to_load(toy, docker, monkeypatch) > MB


@pytest.mark.parametrize("held", [base_layer(), {"another": "image"}], ids=["the base", "its lower layers"])
def test_an_engine_gets_no_layer_that_it_has(toy, docker, monkeypatch, held):
    toy.set(base={"image": big_base(toy, docker, "big", base_layer())})
    docker.load(big_base(toy, docker, "held", held))
    assert bytes_to_load(toy, docker, monkeypatch) < MB / 2
    assert f"--entrypoint /dayzero/serve localhost/dayzero:{toy.name} fast" in toy.run("build", "--load").out


def test_an_engine_that_will_not_reuse_its_base_is_reported_and_served(toy, stand_in_engine):
    stand_in_engine.images["base"] = Built(toy.folder / "base").config["rootfs"]["diff_ids"]
    stand_in_engine.cannot_unpack = lambda is_whole: not is_whole
    assert "would not reuse its base" in toy.run("build", "--load").err
    assert "localhost/dayzero:toy" in stand_in_engine.images


def test_an_image_that_the_containerd_store_cannot_unpack_is_a_failure_and_is_not_kept(toy, stand_in_engine):
    stand_in_engine.cannot_unpack = lambda is_whole: True
    assert "failed to extract layer" in toy.run("build", "--load", code=1).err
    assert stand_in_engine.images == {}


def test_load_without_an_engine_is_exit_3(toy):
    assert "DOCKER_HOST" in toy.run("build", "--load", code=3).err


@pytest.mark.parametrize("form", ["docker-archive", "oci-archive"])
def test_the_archive_is_valid_in_both_forms(toy, context, form):
    image = open_image(parse_reference(f"oci:{toy.build().layout}"), context)
    write_atomic(toy.folder / "image.tar", stream_archive(image, "localhost/dayzero:toy"))
    skopeo("copy", f"{form}:image.tar", "oci:copy")
    assert Built("copy").config["rootfs"]["diff_ids"] == image.diff_ids


def test_podmans_storage_takes_an_archive_without_the_layers_that_it_has(toy, context, buildah):
    buildah("pull", toy.base)
    image = open_image(parse_reference(f"oci:{toy.build().layout}"), context)
    write_atomic(toy.folder / "thin.tar", stream_archive(image, "localhost/dayzero:toy", skip_layers=2))
    buildah("pull", "docker-archive:thin.tar")
    root = toy.folder / buildah("mount", buildah("from", "localhost/dayzero:toy"))
    assert (root / "etc/os").read_text() == "toy"
    assert (root / SGLANG_AT / "srt/model.py").read_text() == PATCHED_MODEL


def test_gpus_are_read_from_the_drivers_topology(tmp_path):
    versions = {"0": 0, "1": 90500, "2": 90402, "3": 90010}
    write_files(
        tmp_path, {f"{node}/properties": f"simd_count 4\ngfx_target_version {v}\n" for node, v in versions.items()}
    )
    assert amd_gpus(tmp_path) == ["gfx950", "gfx942", "gfx90a"]


def test_python_in_the_loaded_image_imports_the_patched_file(scripted_toy, docker):
    name = scripted_toy.build("--load").report["loaded"]
    assert docker.run(name, "python3", "-c", "import sglang.srt.model as model; print(model.line_10)") == "patched\n"


def test_the_layer_dockerfile_builds_and_refuses_a_base_with_other_files(toy, docker, python_in_docker):
    layer = toy.build("--layer-only", "--load").report["loaded"]

    def build_on(tag, sglang):
        top = base_layer(sglang)
        base = docker.load(scripted_base(toy.folder / tag, python_in_docker, docker.labels, top), tag)
        options = [f"--build-arg=BASE={base}", f"--build-arg=LAYER={layer}", "--force-rm", "--quiet"]
        return docker("build", "-f", PROJECT / "dockerfiles/layer.Dockerfile", *options, toy.root).strip()

    image = build_on("right", SGLANG)
    assert docker.run(image, "cat", f"/{SGLANG_AT}/srt/model.py") == PATCHED_MODEL
    assert "where Python imports them" in docker.run(image, "/dayzero/overlay", "check")
    with pytest.raises(AssertionError, match="does not hold the files that the patches were made against"):
        build_on("wrong", {**SGLANG, "srt/model.py": "another version"})


def test_stale_bytecode_stays_hidden_when_python_makes_its_folder_again(toy, docker, python_in_docker):
    stale = f"{SGLANG_AT}/srt/__pycache__/model.cpython-310.pyc"
    top = {**base_layer(), stale: "stale"}
    toy.set(base={"image": runnable_layout(toy.folder / "compiled", python_in_docker, [top], docker.labels)})
    code = f"""
import os
os.chdir("/{SGLANG_AT}/srt")
open("../new", "w").close()
os.makedirs("__pycache__", exist_ok=True)
os.listdir("."), os.listdir("__pycache__")
print(os.path.exists("/{stale}"))
"""
    assert docker.run(toy.build("--load").report["loaded"], "python3", "-c", code) == "False\n"


@pytest.mark.parametrize("way", ["patch", "overlay"])
def test_a_stale_kernel_build_stays_hidden_when_its_cache_is_written_to(toy, docker, python_in_docker, way):
    cache, kernel = "root/.cache/tvm-ffi", "python/sglang/jit_kernel/csrc/copy.cuh"
    stale = [f"{cache}/sgl_kernel_jit_copy/{name}" for name in ("copy.so", ".ninja_log", "deeper/lib.so")]
    top = {**base_layer(), **dict.fromkeys(stale, "stale")}
    toy.set(base={"image": runnable_layout(toy.folder / "served", python_in_docker, [top], docker.labels)})
    if way == "patch":
        toy.sglang.patch(toy.patches / "0002-kernel.patch", {kernel: "void copy();\n"})
    else:
        toy.set(sglang={**toy.recipe["sglang"], "commit": toy.sglang.commit({kernel: ""}), "overlay": True})
    code = f"""
import os
os.chdir("/{cache}")
open("../new", "w").close()
os.makedirs("sgl_kernel_jit_copy/deeper", exist_ok=True)
os.listdir("."), os.listdir("sgl_kernel_jit_copy"), os.listdir("sgl_kernel_jit_copy/deeper")
print([path for path in {stale} if os.path.exists("/" + path)])
"""
    built = toy.build("--load")
    assert docker.run(built.report["loaded"], "python3", "-c", code) == "[]\n"
    assert toy.run("verify", f"oci:{built.layout}", "--json", code=3).json["checks"][-1]["result"] == "pass"
