"""What keeps a node from waiting: weights fetched beforehand, no build at a container's start, and the time left."""

import hashlib
import os
import sys
from dataclasses import replace

import pytest

from builder.cli.output import status_of
from builder.image.environment import PREFIX_CACHE, added_variables
from builder.patches.patched_tree import PatchedTree
from builder.recipe.sources.node_weights import HubModel, fetch_onto, hub_models_of
from builder.recipe.workspace import find_workspace
from builder.runners.local import LocalRunner
from builder.runners.server.profile import Profile
from builder.tune.aiter_tuner import status_of_a_tuner
from tests.helpers import releases
from tests.helpers.servers import serving
from tests.helpers.tools import PROJECT

COMMIT = "c" * 40
FILES = {"config.json": b"{}", "model.safetensors": b"weights", "model.bin": b"twin", "original/a.pth": b"other"}


def answer_as_the_hub(request):
    if request.path.startswith("/api/models/team/model"):
        siblings = [{"rfilename": name, "size": len(data)} for name, data in FILES.items()]
        return request.reply(200, {"id": "team/model", "sha": COMMIT, "siblings": siblings})
    if not (data := FILES.get(request.path.removeprefix("/team/model/resolve/main/"))):
        return request.reply(404, {"error": "Repository not found"})
    return request.reply(200, data, {"X-Repo-Commit": COMMIT, "ETag": f'"{hashlib.sha256(data).hexdigest()}"'})


def test_the_hubs_own_client_fetches_what_sglang_loads_and_a_failure_has_its_cause(context, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{os.path.dirname(sys.executable)}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    with serving(answer_as_the_hub) as hub:
        monkeypatch.setenv("HF_ENDPOINT", f"http://{hub}")
        assert fetch_onto(LocalRunner(), HubModel("team/model", None), context) is None
        assert "404" in fetch_onto(LocalRunner(), HubModel("team/other", None), context)
    assert fetch_onto(LocalRunner(), HubModel("team/model", None), context) is None  # the hub is gone
    snapshot = tmp_path / "hub/models--team--model/snapshots" / COMMIT
    assert sorted(file.name for file in snapshot.iterdir()) == ["config.json", "model.safetensors"]


def test_drafts_are_fetched_too_and_folders_are_not():
    drafts = [Profile(name, args=("--speculative-draft-model-path", name)) for name in ("team/draft", "/draft")]
    assert hub_models_of("team/model", drafts) == [HubModel("team/model", None), HubModel("team/draft", None)]
    assert hub_models_of("/model", drafts[1:]) == []


@pytest.mark.upstream
def test_an_sglang_that_would_run_cargo_at_its_start_gets_the_python_prefix_cache_unless_someone_chose():
    manifest = find_workspace(PROJECT).load(None)
    old, new, newest = (PatchedTree(releases.sglang_tree(each)) for each in ("0.5.14", "0.5.23", releases.NEWEST))
    assert added_variables(manifest, new, {}) == added_variables(manifest, newest, {}) == {PREFIX_CACHE: "python"}
    assert added_variables(manifest, old, {}) == {}
    assert added_variables(manifest, new, {"SGLANG_RUST_BUILD_MODE": "never"}) == {}
    assert added_variables(replace(manifest, env={PREFIX_CACHE: "rust"}), new, {}) == {}


@pytest.mark.parametrize(
    ("log", "code", "status"),
    [
        ("[aiter] Tuning Finished. tune 2 shapes\n[Tuning not Finished] some shapes are not tuned", 1, 0),
        ("Traceback (most recent call last):\n[aiter] Tuning Error. tune 0 shapes", 0, 1),
        ("processed 1 batches of 2", 139, 139),
    ],
)
def test_a_tuners_log_tells_whether_it_went_through_its_shapes(tmp_path, log, code, status):
    (tmp_path / "log").write_text(log)
    assert status_of_a_tuner(tmp_path / "log", code) == status


def test_the_time_left_follows_the_pace_so_far():
    assert status_of(0, 4, 30, str) == ["30 s"]
    assert status_of(1, 4, 60, str) == ["1 of 4", "60 s", "about 3 min left"]
    assert status_of(4, 4, 240, str) == ["4 of 4", "4 min"]
