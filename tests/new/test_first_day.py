"""GPUs by name, the aiter and base of a release, and the way from an edit folder to a proof."""

import re
import shlex
from pathlib import Path

import pytest

from builder.new.base import with_its_aiter
from builder.recipe.sources.opened_recipe import open_recipe
from builder.recipe.sources.plain_files import files_of
from builder.recipe.sources.release_aiter import pin_in_dockerfile
from builder.recipe.workspace import find_workspace
from builder.runners.server.profile import Profile
from tests.helpers import dry_runs, models
from tests.helpers.cli import dayzero
from tests.helpers.images import SGLANG_AT, Built, make_layout
from tests.helpers.python_base import SETTINGS, SITE, python_layer
from tests.helpers.repos import Repo, write_files
from tests.helpers.tools import PROJECT, sh
from tests.helpers.toy import base_layer

DOCKERFILE = """
FROM $A AS gfx942
ENV AITER_COMMIT_DEFAULT="{other}"
FROM $B AS gfx950
ENV AITER_COMMIT_DEFAULT="old"
FROM $C AS gfx950-rocm1000
ENV BUILD_AITER_ALL="1"
ENV AITER_COMMIT_DEFAULT="{commit}"
FROM ${{GPU_ARCH}}
"""


@pytest.mark.quick
def test_a_manifest_names_a_gpu_and_gets_its_figures(toy):
    toy.set(gpu="gfx942", compute_units=304)
    for name, figures in {
        "MI325X": ("gfx942", 304, 256),
        "mi308x": ("gfx942", 80, 192),
        "mi350x": ("gfx950", 256, 288),
    }.items():
        write_files(toy.root, {"manifests/child.toml": f'extends = "toy"\ngpu = "{name}"\n'})
        manifest = find_workspace(toy.root).load("child")
        assert (manifest.gpu, manifest.compute_units, manifest.gpu_model.memory >> 30) == figures
    toy.set(gpu="mi250x")
    said = toy.run("lock", "-m", "toy", code=2).err
    assert "mi325x" in said and "did you mean" not in said


@pytest.mark.quick
@pytest.mark.parametrize(
    ("profile", "layout", "gpus"),
    [
        (Profile("a", 8, 8, 8, args=("--enable-dp-attention",)), "TP8, attention DP8, EP8", 8),
        (Profile("a", 4, 2, 4, args=("--attn-dp-size", "2")), "TP4xDP2, attention DP2, EP4", 8),
        (Profile("a", 4, args=("--pp-size=2",)), "TP4xPP2", 8),
    ],
)
def test_a_layouts_factors_are_its_gpus(profile, layout, gpus):
    assert (profile.layout, profile.gpus) == (layout, gpus)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("profile", "cause"),
    [
        ({"tp": 16}, "needs 16 GPUs"),
        ({"tp": 8, "args": ["--nnodes", "2"]}, "needs 2 nodes"),
        ({"tp": 8, "args": ["--disaggregation-mode", "prefill"]}, "is the prefill half of a pair"),
    ],
)
def test_a_profile_that_is_more_than_one_server_is_never_gated_alone(toy, profile, cause):
    toy.set(profiles={"part": profile})
    toy.build()
    assert cause in toy.run("smoke", code=2).err and cause in toy.run("ship", "127.0.0.1:1/a", "--dry-run", code=2).err


@pytest.mark.quick
def test_the_dockerfiles_stage_is_that_of_the_gpu_and_the_bases_rocm():
    text = DOCKERFILE.format(other="v0.1", commit="new")
    bases = ("a:v1-rocm10-mi35x", "a:v1-rocm700-mi35x", "a:v1-rocm720-mi35x")
    assert [pin_in_dockerfile(text, "gfx950", base) for base in bases] == ["new", "old", None]
    assert pin_in_dockerfile(text, "gfx942", "own:image") == "v0.1"


@pytest.mark.quick
@pytest.mark.parametrize("origin", ["the base's config", "upstream's Dockerfile", None])
def test_a_rebase_moves_aiter_with_the_base_or_says_that_it_did_not(toy, origin):
    later = toy.aiter.commit({"aiter/later.py": ""})
    has_a_dockerfile = origin == "upstream's Dockerfile"
    toy.sglang.commit({"docker/rocm.Dockerfile": DOCKERFILE.format(other="", commit=later) * has_a_dockerfile})
    base = "127.0.0.1:1/sglang:v2-rocm10-mi35x"
    if origin == "the base's config":
        base = make_layout(toy.folder / "next", [base_layer()], settings={"Env": [f"AITER_COMMIT={later}"]})
    said = toy.run("rebase", "--sglang", "main", "--base", base, "--no-dry-run").out
    assert (find_workspace(toy.root).load().pins["aiter"].commit == later) == bool(origin)
    assert (f"as {origin}" if origin else "aiter did not move") in said


@pytest.mark.upstream
def test_a_guessed_tag_follows_the_workspaces_latest_recipe_and_is_written_as_a_guess(real_releases):
    (real_releases / "manifests/later.toml").write_text('base.image = "a/sglang:v0.5.15-rocm724-mi35x"\n')
    manifest = real_releases / "manifests/glm-5.2-mi355x.toml"
    said = dayzero("rebase", "--sglang", "0.5.17", "--no-dry-run", "--offline").out
    assert "v0.5.17-rocm724-mi35x (a guess)" in said and "aiter did not move" in said
    assert re.search(r'rocm724-mi35x" +# a guess', manifest.read_text())
    dayzero("rebase", "--sglang", "0.5.17", "--base", "127.0.0.1:1/own:image", "--no-dry-run", "--offline")
    assert "guess" not in manifest.read_text()


@pytest.mark.quick
def test_save_finds_the_recipe_that_was_opened_from_its_folder_and_from_the_workspace(toy, monkeypatch):
    child = 'extends = "toy"\nsglang.patches = "patches/own"\n'
    write_files(toy.root, {"manifests/glm-5.2-mi355x.toml": 'extends = "toy"\n', "manifests/own.toml": child})
    write_files(toy.root, {"patches/own/series": ""})
    default, own = (Repo(toy.run("patch", "edit", *name, "--json").json["path"]) for name in ([], ["own"]))
    own.commit({"python/sglang/a.py": "a = 1\n"}, "Add a")
    assert toy.run("patch", "save", "--json").json["manifest"] == "own"
    own.commit({"python/sglang/b.py": "b = 1\n"}, "Add b")
    default.commit({"python/sglang/c.py": "c = 1\n"}, "Add c")
    assert "several edit folders" in toy.run("patch", "save", code=2).err
    monkeypatch.chdir(own.path / "python")
    dayzero("patch", "save")
    assert len(list(toy.root.glob("patches/own/*.patch"))) == 2 and len(list(toy.patches.iterdir())) == 1


@pytest.mark.quick
def test_a_started_proof_runs_and_a_crash_shows_its_traceback(toy):
    assert "dayzero patch proof 0001-fix.patch" in toy.run("prove").out
    proof = Path(toy.run("patch", "proof", "1", "--json").json["path"])
    assert "import sglang.srt.model\n" in proof.read_text() and "nothing is asserted yet" in toy.run("prove").out
    assert "has a proof already" in toy.run("patch", "proof", code=2).err
    proof.write_text(proof.read_text() + "sglang.srt.model.line_31\n")
    assert re.search(
        r"Traceback.*\n.*0001-fix.py\", line \d+.*\n +sglang.srt.model.line_31", toy.run("prove", code=3).out
    )


@pytest.mark.upstream
def test_the_tutorial_as_it_is_written(with_a_dry_run, monkeypatch):
    page = (PROJECT / "docs/how-to/first-patch.md").read_text()
    said = {}
    for name in ("GIT_AUTHOR_NAME", "GIT_AUTHOR_EMAIL", "GIT_COMMITTER_NAME", "GIT_COMMITTER_EMAIL"):
        monkeypatch.setenv(name, "test")
    for language, block in re.findall(r"```(\w+)\n(.*?)```", page, re.DOTALL):
        if language != "sh":
            name, _, text = block.partition("\n")
            write_files(with_a_dry_run, {name.removeprefix("# "): text})
        for words in (shlex.split(line, comments=True) for line in block.splitlines() if language == "sh"):
            if words[0] == "cd":
                monkeypatch.chdir(words[1])
            elif words[0] == "dayzero":
                said[words[1]] = dayzero(*words[1:], "--offline").out
            else:
                sh(*words)
    assert re.search(r"without +fail +128K is refused\n +with +pass", said["prove"])
    assert re.search(r"proofs +ok +1 of 1 fail without", said["build"])
    built = Built(re.search(r"oci:([^:\s]+)", said["build"])[1])
    assert b're.sub("K$", "k"' in built.read(f"{SGLANG_AT}/srt/utils/common.py")


@pytest.mark.upstream
def test_a_context_that_the_cache_has_no_room_for_is_a_finding(with_a_dry_run, tmp_path):
    args = ["--context-length", "2000000", "--attention-backend", "triton"]
    text = dry_runs.recipe_text("0.5.14", f'commit = "{"a" * 40}"', args, depth=0, gpu="mi325x", layout=(1, 1, 1))
    write_files(with_a_dry_run, {"manifests/long.toml": text})
    model = models.write_model(tmp_path / "model", models.LLAMA)
    (finding,) = dry_runs.of_kind(dayzero("audit", model, "-m", "long", "--offline", "--json", code=1).json, "memory")
    assert "on an MI325X the KV cache has room for" in finding["message"] and finding["kv_tokens"] < 2_000_000


@pytest.mark.upstream
def test_a_script_becomes_a_recipe_with_its_template_and_nothing_of_another_model(real_releases, tmp_path):
    script = 'sglang serve --model-path $MODEL --tp $TP --chat-template "$(dirname "$0")/chat.jinja"'
    write_files(tmp_path, {"team/launch.sh": script, "team/chat.jinja": "{{ messages }}"})
    write_files(real_releases, {"patches/transformers/series": ""})
    model = models.write_model(tmp_path / "llama", models.LLAMA)
    words = ["new", model, "--from-command", tmp_path / "team/launch.sh", "--static", "--offline", "--gpu", "mi325x"]
    assert "needs a value for TP" in dayzero(*words, code=2).err and not list(real_releases.glob("manifests/llama*"))
    said = dayzero(*words, "--set", "TP=2").out
    manifest = find_workspace().load("llama-mi325x")
    assert manifest.profiles["published"] == Profile("published", 2, args=("--chat-template", "/templates/chat.jinja"))
    assert files_of(manifest)["/templates/chat.jinja"].data == b"{{ messages }}"
    assert manifest.patched_packages == [] and "# a guess" in manifest.path.read_text()
    assert "disagrees" not in said and "StandIn" not in said


@pytest.mark.quick
def test_a_new_series_for_a_package_stays_out_of_the_workspaces_other_recipes(toy):
    layers = [python_layer(), base_layer(), {f"{SITE}/helper/__init__.py": "a = 1\n"}]
    toy.set(base={"image": make_layout(toy.folder / "python", layers, settings=SETTINGS)})
    write_files(toy.root, {"manifests/other.toml": toy.manifest.read_text()})
    repo = Repo(toy.run("patch", "edit", "toy", "--upstream", "helper", "--json").json["path"])
    repo.commit({"src/helper/__init__.py": "a = 2\n"}, "Change a")
    toy.run("patch", "save")
    assert [find_workspace(toy.root).load(name).patched_packages for name in ("toy", "other")] == [["helper"], []]
    assert toy.run("patch", "save", "--json").json["patches"] == [
        {"name": "0001-change-a.patch", "action": "unchanged"}
    ]


@pytest.mark.quick
def test_lock_and_new_learn_the_aiter_of_a_release_from_its_dockerfile(toy, context):
    later = toy.aiter.commit({"aiter/later.py": ""})
    start = open_recipe(workspace=toy.root, context=context).manifest
    toy.recipe["sglang"]["commit"] = toy.sglang.commit(
        {"docker/rocm.Dockerfile": DOCKERFILE.format(other="", commit=later)}
    )
    toy.set(base={"image": "127.0.0.1:1/sglang:v2-rocm10-mi35x"})
    assert f"dayzero rebase --aiter {later}" in toy.run("lock", code=3).out
    moved = with_its_aiter(open_recipe(workspace=toy.root, context=context).inputs, start, [])
    assert moved.manifest.pins["aiter"].commit == later
