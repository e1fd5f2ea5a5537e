import json
import random

import pytest

from builder.oci.reference import EngineReference, parse_reference
from builder.support.errors import BadInput
from tests.helpers.bisecting import add_patch, bisect, grow
from tests.helpers.images import SGLANG_AT, Built, make_layout
from tests.helpers.tools import tool
from tests.helpers.toy import PATCHED_MODEL, base_layer

MB = 10**6


@pytest.fixture
def pulled(toy, docker):
    """A base in the engine whose sglang is in a layer too large to be kept, and which holds one layer twice."""
    large = {**base_layer(), "blob": random.Random(toy.name).randbytes(20 * MB)}
    toy.base = make_layout(toy.folder / "big", [{"a": "1"}, large, {"a": "1"}], settings={"Labels": docker.labels})
    toy.set(base={"image": f"docker-daemon:{docker.load(toy.base)}"})
    return toy


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def test_it_is_surveyed_once_and_never_copied(pulled, docker, monkeypatch):
    first = pulled.run("build", "--load", "--offline", "--json")
    assert "from the engine, once" in first.err and size_of(pulled.folder / "cache") < MB
    assert json.loads(pulled.lock.read_text())["images"]["base"]["digest"] == first.json["base"]["digest"]
    add_patch(pulled, 2, "second")
    with docker.counting() as (host, passed):
        monkeypatch.setenv("DOCKER_HOST", host)
        second = pulled.build("--load")
    assert sum(passed) < MB / 2 and second.read(f"{SGLANG_AT}/srt/model.py").decode() == PATCHED_MODEL
    assert docker.api.inspect_image(second.report["loaded"])["RootFS"]["Layers"] == second.config["rootfs"]["diff_ids"]


def test_a_build_on_the_registrys_copy_then_downloads_no_layer_and_gives_the_same_one(pulled, registry):
    from_engine = pulled.build().report["layer_digest"]
    name = registry.upload(pulled.base, "base:1")
    for layer in Built(pulled.folder / "big").manifest["layers"]:
        (
            registry.folder / f"data/docker/registry/v2/blobs/sha256/{layer['digest'][7:9]}/{layer['digest'][7:]}/data"
        ).unlink(missing_ok=True)
    assert pulled.build("--base", name).report["layer_digest"] == from_engine


def test_an_image_on_it_is_published_pulled_and_verified(pulled, docker, registry):
    digest = pulled.build().digest
    published = pulled.run("publish", f"{registry.host}/image", "--candidate", "--json").json["ref"]
    assert f"Digest: {digest}" in docker("pull", published)
    assert pulled.run("verify", published, "--json").json["verdict"] == "pass"
    checks = pulled.run("verify", f"docker-daemon:{published}", "--json", code=3).json["checks"]
    assert {check["name"]: check["result"] for check in checks}["layer"] == "pass"


def test_a_name_that_has_moved_or_is_not_there_is_explained(pulled, docker, registry):
    pulled.build()
    docker.load(make_layout(pulled.folder / "other", [base_layer()], settings={"Labels": docker.labels}))
    assert "not the image that the lock pins" in pulled.run("build", code=1).err
    assert "the name has moved" in pulled.run("publish", f"{registry.host}/image", "--candidate", code=3).err
    pulled.run("lock", "--offline")
    pulled.build()
    assert "docker pull" in pulled.run("build", "--base", f"docker-daemon:{pulled.name}:absent", code=3).err


def test_an_export_that_is_cut_off_is_not_remembered(toy, stand_in_engine):
    stand_in_engine.images["base"] = []
    for _ in range(2):
        assert "is not whole" in toy.run("build", "--base", "docker-daemon:base", code=3).err


@pytest.mark.parametrize("name", ["lmsysorg/sglang:v0.5.14-rocm720-mi35x", "sha256:" + "a" * 64, "0123456789ab"])
def test_names(name):
    assert (
        parse_reference(f"docker-daemon:{name}") == parse_reference(f"docker-daemon://{name}") == EngineReference(name)
    )


@pytest.mark.parametrize("name", ["", "../containers/json?", "Upper Case"])
def test_what_is_no_name_never_reaches_the_engine(name):
    with pytest.raises(BadInput):
        parse_reference(f"docker-daemon:{name}")


def in_a_container(command):
    return f'{tool("docker")} run --rm --network none "$DAYZERO_IMAGE" sh -c "{command}"'


def test_bisect_runs_a_command_in_each_loaded_candidate(scripted_toy, docker):
    toy = scripted_toy
    toy.set(base={"image": f"docker-daemon:{docker.load(toy.base)}"})
    start, commits = toy.sglang.head, grow(toy.sglang, 5, culprit=3)
    test = in_a_container(f"! grep -qs fault /{SGLANG_AT}/srt/number.py")
    assert bisect(toy, start, "main", "--runner", "engine", "--run", test)["first_bad"] == commits[3]


def test_two_loaded_images_are_the_ends_of_a_bisection(scripted_toy, docker):
    toy, ends = scripted_toy, []
    for end in ("good", "bad"):
        docker.api.tag(toy.build("--load").report["loaded"], f"localhost/{toy.name}", end)
        ends.append(f"docker-daemon:localhost/{toy.name}:{end}")
        for number, name in enumerate(("harmless", "guilty", "later"), 2):
            add_patch(toy, number, name)
    test = in_a_container(f"test ! -e /{SGLANG_AT}/srt/guilty.py")
    assert "0003-guilty.patch" in bisect(toy, *ends, "--runner", "engine", "--run", test)["first_bad"]
