"""A folder of weights counts for a release if it holds the recipe's model."""

import hashlib
import json
import re
import shutil
from pathlib import Path

import pytest

from tests.e2e.models import MODEL, small_model
from tests.helpers.instant_gpu import InstantGpu
from tests.helpers.repos import write_files
from tests.helpers.servers import serving
from tests.helpers.tools import sh

FILES = {
    "config.json": b"{}",
    "generation_config.json": b'{"top_p": 0.95}',
    "model.safetensors.index.json": json.dumps({"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}}).encode(),
    "1.safetensors": b"first",
    "2.safetensors": b"second",
}


@pytest.fixture(autouse=True)
def gpu(monkeypatch):
    return InstantGpu(monkeypatch)


@pytest.fixture
def hub(monkeypatch):
    """As the real one, it gives a file's SHA-256 if it is in LFS, and git's id otherwise."""

    def answer(request):
        name = request.path.removeprefix("/toy/model/resolve/main/")
        if name not in FILES:
            return request.reply(404, headers={"X-Error-Code": "EntryNotFound"})
        if name.endswith(".safetensors"):
            etag = hashlib.sha256(FILES[name]).hexdigest()
        else:
            etag = sh("git", "hash-object", "--stdin", input=FILES[name].decode()).strip()
        request.reply(200, headers={"ETag": f'"{etag}"', "X-Repo-Commit": "a" * 40})

    with serving(answer) as host:
        monkeypatch.setenv("HF_ENDPOINT", f"http://{host}")
        yield


@pytest.fixture
def weights(tmp_path):
    write_files(tmp_path / "any name", {**FILES, "README.md": "not read by a server"})
    return tmp_path / "any name"


def test_the_hubs_files_under_any_name_make_a_release(toy, hub, weights, registry):
    toy.build()
    report = toy.run("smoke", "--model-path", weights, "--json").json
    assert report["release"]["ready"] and report["settings"]["model"] == str(weights)
    assert (report["weights"]["model"], report["weights"]["matches"]) == ("toy/model", "toy/model on the hub")
    toy.run("publish", f"{registry.host}/image:1")
    toy.run("verify", f"{registry.host}/image:1")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"2.safetensors": b"tuned!"}, "differs from the hub's in 2.safetensors"),
        ({"config.json": b'{"num_hidden_layers": 2}'}, "differs from the hub's in config.json"),
        ({"generation_config.json": None}, "differs from the hub's in generation_config.json"),
        ({"chat_template.jinja": b"mine"}, "differs from the hub's in chat_template.jinja"),
        ({"2.safetensors": None}, "lacks 2.safetensors"),
    ],
)
def test_other_files_at_a_path_that_counted_before_do_not_and_that_is_said_first(toy, hub, weights, change, words):
    toy.build()
    assert toy.run("smoke", "--model-path", weights, "--json").json["release"]["counts"]
    write_files(weights, change)
    result = toy.run("smoke", "--model-path", weights, "--json")
    assert not result.json["release"]["counts"] and result.err.index(words) < result.err.index("starting fast")


def test_without_the_hub_the_recipe_names_the_hash(toy, weights):
    toy.build()
    said = toy.run("smoke", "--model-path", weights, "--offline").out
    toy.set(weights={"toy/model": re.search(r'"toy/model" = "(\w+)" under \[weights\]', said)[1].upper()})
    on_the_node = ["smoke", "--image", f"oci:{toy.build().layout}", "--model-path", weights, "--offline", "--json"]
    assert toy.run(*on_the_node).json["release"]["ready"]
    write_files(weights, {"1.safetensors": b"other"})
    assert not toy.run(*on_the_node).json["release"]["counts"]


def test_a_copy_of_the_recipes_own_folder_counts(toy, weights):
    toy.set(model=str(weights))
    toy.build()
    copy = shutil.copytree(weights, Path("on the fast disk"))
    assert toy.run("smoke", "--model-path", copy, "--json").json["release"]["counts"]


@pytest.mark.parametrize("model_path", ["any name", "other/model"])
def test_ship_stops_before_the_gpu_for_weights_that_would_release_nothing(toy, hub, weights, registry, model_path):
    write_files(weights, {"2.safetensors": b"tuned!"})
    options = ["--model-path", model_path, "--skip", "audit", "--json"]
    steps = toy.run("ship", f"{registry.host}/image:1", *options, code=1).json["steps"]
    assert [step["status"] for step in steps[3:5]] == ["fail", "planned"] and "release nothing" in steps[3]["summary"]


def test_ship_releases_with_local_weights(toy, hub, weights, registry):
    skipped = ["--skip=audit", "--skip=tune", "--skip=bench"]
    shipped = toy.run("ship", f"{registry.host}/image:1", "--model-path", weights, *skipped, "--json").json
    assert shipped["ref"] == f"{registry.host}/image:1"


def test_ship_stops_before_the_gpu_for_a_failure_that_its_gate_cannot_resolve(toy, gpu, registry):
    toy.build()
    gpu.failing = "fast/depth-4/long-context"
    toy.run("smoke", "--long-context", "9000", code=1)
    gpu.failing = None
    assert "even a pass will not release" in toy.run("smoke").err
    step = toy.run("ship", f"{registry.host}/image:1", "--skip=audit", "--json", code=1).json["steps"][1]
    assert "even if it passed the gate now" in step["summary"]


@pytest.mark.upstream
def test_a_real_models_download_is_known_by_the_hub_and_by_the_hubs_cache(toy, tmp_path, monkeypatch):
    snapshot = small_model()
    toy.set(model=MODEL)
    toy.build()
    copy = shutil.copytree(snapshot, tmp_path / "copy")
    assert not toy.run("smoke", "--model-path", copy, "--offline", "--json").json["release"]["counts"]
    assert toy.run("smoke", "--model-path", copy, "--json").json["release"]["counts"]
    shutil.rmtree(tmp_path / "cache/memos")
    monkeypatch.setenv("HF_HUB_CACHE", str(snapshot.parents[2]))
    assert toy.run("smoke", "--model-path", copy, "--offline", "--json").json["release"]["counts"]
