import codecs
import json
import random

import msgspec
import pytest
import tomlkit

from builder.image.requirements.record import REQUIREMENTS_LABEL, ReleaseRequirements, label_of, requirements_of_recipe
from builder.image.requirements.settings import GateSettings
from builder.recipe.manifest_writer import manifest_text
from builder.recipe.workspace import Workspace, find_workspace
from builder.support.errors import BadInput
from builder.tables.lookup import required_keys
from builder.tables.rules import JUNE_2026_RULES
from tests.helpers.cli import dayzero
from tests.helpers.repos import write_files
from tests.helpers.tools import PROJECT

pytestmark = pytest.mark.quick

DEFAULT = (PROJECT / "manifests/glm-5.2-mi355x.toml").read_text()


def load(root, child):
    write_files(root, {"manifests/parent.toml": DEFAULT, "manifests/child.toml": child})
    return Workspace(root).load("child")


def test_the_default_recipe_has_the_published_layouts():
    manifest = Workspace(PROJECT).load()
    single, throughput = manifest.profiles["single-stream"], manifest.profiles["throughput"]
    assert (single.layout, throughput.layout, throughput.gpus) == ("TP8", "TP4xDP2", 8)
    assert "--speculative-num-steps 5 --speculative-eagle-topk 1 --speculative-num-draft-tokens 6" in " ".join(
        single.server_args(manifest.model)
    )


@pytest.mark.parametrize(
    ("text", "message", "hint"),
    [
        ("[sglang]\ncomit = 'x'", "unknown key sglang.comit", "'commit'"),
        ("[profiles.x]\nTP = 4", "unknown key profiles.x.TP", "'tp'"),
        ("gpu = 'gfx590'", "gpu is 'gfx590'", "gfx950"),
        ("[profiles.x]\ntp = true", "profiles.x.tp is True", "whole number"),
        ("[aiter]\ncommit = '7d604af'", "aiter.commit", "40-digit"),
        ("[sglang]\nrelease = 0.5", "sglang.release", "in quotes"),
        ("[sglang]\nrelease = '0.5.1'\nfrom_base = true", "from_base and release", "one source"),
        ("[base]\nimage = 'Bad Name'", "base.image", "registry/name:tag"),
        ("[[moe.tables]]\ngit = 'https://h/r'", "moe.tables[0].commit is missing", "add it"),
        ("[moe.require]\nthruput = [1]", "moe.require.thruput", "'throughput'"),
        ("[profiles.x]\ntp = 3", "does not divide moe.shape", "inter_dim"),
        ("[env]\nAITER_CONFIG_FMOE = '/x.csv'", "would hide", "moe.tables"),
        ("[[accept.untuned]]\ntoken = 1", "accept.untuned[0].reason is missing", "why"),
        ("[[accept.untuned]]\ntoken = 1\nreason = ' '", "accept.untuned[0].reason", "a reason"),
        ("[[accept.untuned]]\nreason = 'all'", "names no shape", "one kind"),
        ("[[accept.untuned]]\ntoken = 1\nM = 1\nreason = 'x'", "a MoE shape and a GEMM", "one kind"),
        ("[[accept.untuned]]\ntokens = [1]", "unknown key accept.untuned[0].tokens", "'token'"),
        ("[[accept.untuned]]\ntoken = []", "accept.untuned[0].token is []", "one value"),
        ("[[accept.findings]]\nreason = 'x'", "accept.findings[0].kind is missing", "why"),
        ("[[accept.depth]]\nprofile = 'throughput'", "accept.depth[0].reason is missing", "why"),
        ("[[accept.depth]]\nprofile = 'thruput'\nreason = 'x'", "accept.depth[0] names no profile", "'throughput'"),
        ("[[accept.depth]]\nprofile = 'single-stream'\nreason = 'x'", "single-stream has 5", "remove the entry"),
        ("[[accept.depth]]\nprofile = 'throughput'\nreason = 'x'", "throughput has none", "remove the entry"),
        ("[smoke]\nsoak_seconds = nan", "smoke.soak_seconds", "a number"),
        ("format = 2", "format 2", "upgrade"),
        ("model = [" + "[" * 5000, "not valid TOML", "syntax"),
    ],
)
def test_errors_name_the_file_the_key_and_the_fix(tmp_path, text, message, hint):
    with pytest.raises(BadInput) as raised:
        load(tmp_path, f"extends = 'parent'\n{text}")
    assert "child.toml" in raised.value.message
    assert message in raised.value.message
    assert hint in raised.value.hint


def test_a_misspelt_kind_of_finding_stops_the_build(toy):
    toy.set(accept={"findings": [{"kind": "gemm-untunned", "reason": "x"}]})
    assert "'gemm-untuned'" in toy.run("build", code=2).err


def test_ignored_sampling_cannot_be_accepted(toy):
    toy.set(accept={"findings": [{"kind": "sampling-ignored", "reason": "x"}]})
    assert "the gate fails all the same" in toy.run("build", code=2).err


def test_text_in_another_encoding_is_refused_and_a_comment_in_it_is_harmless(tmp_path):
    with pytest.raises(BadInput, match=r"child\.toml is not in UTF-8"):
        load(tmp_path, "extends = 'parent'\n[env]\nNOTE = '\u6a21\u578b'".encode("gbk"))
    assert load(tmp_path, "extends = 'parent' # \u6a21\u578b\n".encode("gbk")).model == "amd/GLM-5.2-MXFP4"


@pytest.mark.parametrize("seed", range(20))
def test_limits_and_accept_survive_a_manifest_and_a_label(tmp_path, seed):
    rng = random.Random(seed)

    def text():
        return "x" + "".join(rng.choices("a $\\\"'*[]#\u00e9\u6a21", k=rng.randrange(12)))

    limits = {"max_step_ms": rng.randrange(1, 9999) / 10, "soak_seconds": rng.randrange(600), "long_context": seed}
    shapes = [{"token": rng.sample(range(99), 3), "q_type": text()}, {"config": text()}, {"M": seed, "table": text()}]
    accept = {
        "untuned": [{**shape, "reason": text()} for shape in rng.sample(shapes, rng.randrange(4))],
        "findings": [{"kind": "nan", "match": text(), "reason": text()}][: rng.randrange(2)],
    }
    recipe = {"extends": "parent", "smoke": limits, "accept": accept}
    if seed % 2:
        recipe["profiles"] = {"single-stream": {"speculation": {"steps": 3}}}
        accept["depth"] = [{"profile": "single-stream", "reason": text()}]
    manifest = load(tmp_path, tomlkit.dumps(recipe))
    assert manifest.accept.to_json() == accept
    rewritten = load(tmp_path, manifest_text(manifest, tmp_path))
    assert (rewritten.limits, rewritten.accept) == (manifest.limits, manifest.accept)
    need = requirements_of_recipe(manifest, required_keys(manifest, JUNE_2026_RULES), "read")
    read = ReleaseRequirements.from_json(json.loads(label_of(need)[REQUIREMENTS_LABEL]))
    assert read == need and msgspec.convert(read.gate_settings.to_json(), GateSettings) == need.gate_settings


def test_a_child_that_moves_a_pin_inherits_no_part_of_the_old_one(tmp_path):
    child = load(tmp_path, "extends = 'parent'\n[sglang]\nrelease = '0.5.15'\n[profiles.throughput]\ndp = 1")
    assert (child.pins["sglang"].release, child.pins["sglang"].commit) == ("0.5.15", None)
    assert child.pins["aiter"].commit.startswith("7d604af")
    assert child.profiles["throughput"].layout == "TP4"


def test_a_circle_of_extends_is_named(tmp_path):
    write_files(tmp_path, {"manifests/a.toml": "extends = 'b'", "manifests/b.toml": "extends = 'a.toml'"})
    with pytest.raises(BadInput) as raised:
        Workspace(tmp_path).load("a")
    assert raised.value.details == ("a.toml -> b.toml -> a.toml",)


def test_paths_start_at_the_manifest_that_holds_them(toy, tmp_path):
    write_files(tmp_path, {"elsewhere/mine.toml": "extends = 'toy'"})
    manifest = Workspace(toy.root).load(str(tmp_path / "elsewhere/mine.toml"))
    assert manifest.tables[0].file == toy.root / "manifests/moe/own.csv"


@pytest.mark.parametrize(
    "save",
    [
        lambda t: codecs.BOM_UTF8 + t.replace("\n", "\r\n").encode(),
        lambda t: t.encode("utf-16"),
        lambda t: t.rstrip().encode(),
    ],
)
def test_manifests_as_editors_save_them(tmp_path, save):
    plain = load(tmp_path, DEFAULT)
    assert load(tmp_path, save(DEFAULT)) == plain


def test_the_workspace_is_found_from_a_subfolder_and_ours_is_used_outside_one(toy, monkeypatch):
    assert find_workspace().is_read_only
    monkeypatch.chdir(toy.patches)
    assert find_workspace() == Workspace(toy.root)


def test_init_can_be_repeated_and_never_replaces_an_edit(tmp_path):
    assert "manifests/glm-5.2-mi355x.toml" in dayzero("init", "team", "--json").json["files"]
    assert dayzero("init", "team", "--json").json["files"] == []
    (tmp_path / "team/manifests/glm-5.2-mi355x.toml").write_text("# mine")
    assert "glm-5.2-mi355x.toml" in dayzero("init", "team", code=2).err
    assert (tmp_path / "team/manifests/glm-5.2-mi355x.toml").read_text() == "# mine"


def test_patches_are_skipped_by_number(toy):
    toy.set(sglang={**toy.recipe["sglang"], "skip_patches": [1]})
    assert "0001-fix.patch is left out: the manifest skips it" in toy.run("build").out
