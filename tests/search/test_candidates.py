import pytest

from builder import api
from builder.runners.server.profile import Profile
from builder.search.candidates import ModelTraits, candidates_for, parse_varied
from builder.search.rounds import ServerTrial
from builder.search.sharing import batches_of, side_by_side
from builder.search.writing import write_winner
from tests.helpers.repos import write_files

pytestmark = pytest.mark.quick
MOE = ModelTraits(has_experts=True, has_mtp=True)


def candidates(toy, aim, model=MOE, name="fast", vary=(), **options):
    manifest = api.open_recipe(workspace=toy.root).manifest
    varied = list(map(parse_varied, vary))
    return dict(candidates_for(manifest.profiles[name], manifest, aim, model, varied=varied, **options))


def test_for_throughput_each_layout_fills_the_node_and_attention_dp_is_spelt_as_its_sglang_wants(toy):
    old = candidates(toy, "throughput", tp=[4, 8], depths=[0])
    layouts = [name.removesuffix(", no speculation") for name in old]
    assert layouts[0] == "TP4, depth 5"
    assert sorted(layouts[1:]) == [
        "TP4",
        "TP4xDP2",
        "TP4xDP2, EP4",
        "TP8",
        "TP8, EP8",
        "TP8, attention DP8",
        "TP8, attention DP8, EP8",
    ]
    assert {profile.gpus for name, profile in old.items() if not name.startswith("TP4,")} == {8}
    new = candidates(toy, "throughput", MOE._replace(has_attention_dp_size=True), tp=[4], depths=[0])
    assert new["TP4xDP2, attention DP4, no speculation"].args == ("--attn-dp-size", "4")


def test_a_dense_model_has_no_expert_parallelism_and_a_single_stream_no_replicas(toy):
    found = candidates(toy, "single-stream", ModelTraits(), depths=[5])
    assert list(found) == [f"TP{tp}, depth 5" for tp in (4, 8, 2, 1)]


def test_a_profile_without_speculation_borrows_the_recipes_way_to_speculate(toy):
    deep = {"speculation": {"algorithm": "EAGLE3", "steps": 4, "topk": 1, "draft_tokens": 5}}
    toy.set(
        profiles={"plain": {"args": ["--a"]}, "deep": {**deep, "args": ["--b", "--speculative-draft-model-path", "d"]}}
    )
    found = candidates(toy, "single-stream", ModelTraits(), "plain", tp=[1], depths=[2])["TP1, depth 2"]
    assert found.args == ("--a", "--speculative-draft-model-path", "d")
    assert (found.speculation.algorithm, found.speculation.draft_tokens) == ("EAGLE3", 3)


def test_varied_flags_take_the_place_of_the_profiles_own_and_the_present_one_comes_once(toy):
    toy.set(profiles={"fast": {"args": ["--kv-cache-dtype=fp8", "--graphs", "1", "2", "--fuse"]}})
    vary = ["kv-cache-dtype=fp8, auto", "--fuse", "graphs=4", "MODE=a"]
    found = candidates(toy, "single-stream", ModelTraits(), tp=[1], vary=vary)
    assert len(found) == 5
    chosen = found["TP1, no speculation, --kv-cache-dtype=auto, --graphs=4, MODE=a"]
    assert (chosen.args, chosen.env) == (("--kv-cache-dtype", "auto", "--graphs", "4"), {"MODE": "a"})
    assert len(candidates(toy, "single-stream", ModelTraits(), tp=[1], vary=vary[:2])) == 4


def test_a_profile_whose_kernels_cannot_go_deep_stays_below_the_gates_depth(toy):
    toy.set(
        profiles={"fast": {"speculation": {"steps": 3, "topk": 1, "draft_tokens": 4}}},
        accept={"depth": [{"profile": "fast", "reason": "no kernel"}]},
    )
    assert list(candidates(toy, "throughput", ModelTraits(), tp=[8])) == [
        "TP1, depth 3",
        "TP8, depth 3",
        "TP8, depth 2",
    ]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--vary", "tp-size=2,4"], "see --tp"),
        (["--vary", "load-format=dummy"], "fakes part of its work"),
        (["--vary", "SGLANG_SIMULATE_ACC_LEN=3"], "fakes part of its work"),
        (["--vary", "api-key=sk-abcdefgh12345678"], "a secret"),
        (["--vary", "a=1,,2"], "cannot be read"),
        (["--vary", "MODE"], "cannot be read"),
        (["--tp", "3"], "out of range"),
        (["--depths", "x"], "--depths"),
        ([f"--vary=flag-{n}=1,2,3" for n in range(40)], "over 256 candidates"),
    ],
)
def test_what_cannot_be_searched_is_refused_before_any_work(toy, options, words):
    said = toy.run("search", "--dry-run", "--offline", *options, code=2).err
    assert words in said and "abcdefgh" not in said


def test_small_servers_share_a_node_only_in_the_first_round_and_each_has_its_own_gpus():
    profiles = {str(tp): Profile(str(tp), tp) for tp in (8, 4, 2, 1)} | {"again": Profile("again", 4)}
    first = [ServerTrial(name, "round 1") for name in profiles]
    assert [[trial.candidate for trial in batch] for batch in batches_of(first, profiles, may_share=True)] == [
        ["8"],
        ["4", "2", "1"],
        ["again"],
    ]
    assert len(batches_of(first, profiles, may_share=False)) == 5
    assert len(batches_of([ServerTrial(name, "round 2") for name in profiles], profiles, may_share=True)) == 5
    placed = side_by_side([profiles[name] for name in "421"])
    assert [profile.env["HIP_VISIBLE_DEVICES"] for profile in placed] == ["0,1,2,3", "4,5", "6"]


PARENT = """
[moe.require]
fast = [16, 32]  # measured
[profiles.fast]  # for one user
tp = 4  # found by hand
speculation = { steps = 5, topk = 1, draft_tokens = 6 }  # as published
args = [
    "--a",  # needed
    "--b", "1",
]
"""


@pytest.mark.parametrize("name", ["toy", "child"])
def test_the_winner_is_written_with_the_comments_kept_and_the_recipe_still_builds(toy, name):
    del toy.recipe["profiles"]
    toy.set()
    write_files(
        toy.root,
        {
            "manifests/toy.toml": (toy.manifest.read_text() + PARENT).replace("\n", "\r\n"),
            "manifests/child.toml": 'extends = "toy"\n',
        },
    )
    winner = Profile("fast", 8, ep=8, args=("--a", "--b", "2"), env={"MODE": "x"})
    (note,) = write_winner(api.open_recipe(name, workspace=toy.root), winner)
    assert "no longer has 16, 32" in note
    assert api.open_recipe(name, workspace=toy.root).manifest.profiles["fast"] == winner
    text = toy.manifest.read_bytes().decode()
    assert all(
        f"# {words}\r\n" in text for words in ("measured", "for one user", "found by hand", "as published", "needed")
    )
    toy.run("build", name)
