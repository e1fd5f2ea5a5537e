"""A sample of dry runs on real sglang. `nox -s benchmark -- dryrun` runs the whole matrix."""

import re
import shlex
import shutil
import sys

import pytest

from builder.proofs.quark import quark_config
from builder.recipe.workspace import find_workspace
from tests.helpers import checkpoints, dry_runs, models, releases
from tests.helpers.cli import dayzero
from tests.helpers.dry_runs import moe_keys, of_kind
from tests.helpers.images import make_layout
from tests.helpers.models import write_model
from tests.helpers.python_base import SETTINGS, python_layer, write_wheel
from tests.helpers.repos import write_files
from tests.helpers.tools import PROJECT, sh

pytestmark = pytest.mark.upstream
SMALL_LLAMA = {**models.LLAMA, "num_hidden_layers": 2}
SHIPPED = {
    "deepseek-r1-mi300x": (models.DEEPSEEK_V3, [(7168, 256, 257, 9)]),
    "minimax-m2.5-mi355x": (models.MINIMAX_M2, [(3072, 256, 256, 8), (3072, 768, 256, 8)]),
    "qwen3.5-397b-a17b-mi355x": (models.QWEN3_5, [(4096, 128, 513, 11)]),
}


@pytest.fixture(autouse=True)
def workspace(shipped, tmp_path, monkeypatch):
    for name, value in dry_runs.settings_for(tmp_path / "wheels", "0.5.14", "0.5.23").items():
        monkeypatch.setenv(name, value)
    return shipped


@pytest.fixture(scope="module")
def aiter(tmp_path_factory):
    """The one published aiter package, with its headers."""
    return f'path = "{releases.unpacked_aiter(tmp_path_factory.mktemp("aiter"))}"'


@pytest.fixture
def recipe(workspace, aiter):
    def write(*args, with_aiter=False, **options):
        """The published aiter is too old for this sglang to start. The other is out of reach."""
        source = aiter if with_aiter else f'commit = "{"a" * 40}"'
        write_files(workspace, {"manifests/own.toml": dry_runs.recipe_text("0.5.14", source, args, **options)})
        return "own"

    return write


@pytest.fixture
def audit(workspace):
    """The environment is made with the network, and the audit has none: its base is at a real registry."""

    def run(model, manifest, *options, code=1, each_depth=False):
        options = options if each_depth else (*options, "--own-depth")
        dry_runs.make_environment(find_workspace().load(manifest).pins["sglang"].release)
        return dayzero("audit", model, "-m", manifest, *options, "--offline", "--json", code=code).json

    return run


def test_stock_0_5_14_calls_the_kernel_and_crashes_on_glms_mtp_weights(audit, tmp_path):
    report = audit(checkpoints.write_glm(tmp_path / "glm"), "glm-5.2-mi355x", "--stock", "--profile", "single-stream")
    (crash,), (kernel,) = of_kind(report, "start-up"), of_kind(report, "cuda-only-kernel")
    assert (crash["stage"], crash["role"]) == ("load", "draft") and "(at model.layers.4." in crash["message"]
    assert kernel["kernel"] == "elementwise/fused_metadata_copy.cuh"
    assert kernel["kernel"] in report["dry_runs"][0]["jit_kernels"]
    assert of_kind(report, "quant-prefix") and report["dry_runs"][0]["outcome"] == "does not start"
    assert kernel["severity"] == "slow" and report["findings"][0] == crash and report["findings"][-1] == kernel
    assert [finding["profile"] for finding in of_kind(report, "sampling-ignored")] == ["single-stream"]


@pytest.mark.long
def test_the_default_recipe_loads_and_starts(audit, tmp_path):
    report = audit(checkpoints.write_glm(tmp_path / "glm"), "glm-5.2-mi355x", code=3, each_depth=True)
    assert report["findings"] == [] and "is tuned: some of the tables are out of reach" in str(report["not_checked"])
    assert [run["depths"] for run in report["dry_runs"]] == [
        dict.fromkeys("5430", "checked in part"),  # its aiter is out of reach too
        {"0": "checked in part"},
    ]
    assert all(run["requests"] == ["warm-up", "full chunk", "sampled"] for run in report["dry_runs"])
    assert "does not support" not in str(report["not_checked"])
    assert [(run["started"], run["weights_loaded"]) for run in report["dry_runs"]] == [
        (True, ["draft", "target"]),
        (True, ["target"]),
    ]
    assert moe_keys(report) == [(6144, 256, 257, 9), (6144, 512, 257, 9)]


@pytest.mark.long
def test_the_newest_sglang_starts_the_default_model_and_needs_none_of_its_patches(tmp_path, monkeypatch):
    for name, value in dry_runs.settings_for(tmp_path / "newest", releases.NEWEST).items():
        monkeypatch.setenv(name, value)
    dry_runs.make_environment(releases.NEWEST)
    options = [
        "--sglang",
        releases.NEWEST,
        "--stock",
        "--profile",
        "single-stream",
        "--own-depth",
        "--offline",
        "--json",
    ]
    report = dayzero("audit", checkpoints.write_glm(tmp_path / "glm"), *options, code=3).json
    assert [(run["started"], run["weights_loaded"]) for run in report["dry_runs"]] == [(True, ["draft", "target"])]
    assert report["findings"] == [] and "whether it samples" not in str(report["not_checked"])


def test_ship_stops_at_a_fault_that_the_dry_run_finds(workspace, tmp_path):
    typo = 'args = ["--typo"]'
    dry_runs.make_environment("0.5.14")
    write_files(
        workspace,
        {
            "manifests/typo.toml": f'extends = "glm-5.2-mi355x"\nprofiles.throughput.{typo}\nprofiles.single-stream.{typo}'
        },
    )
    model = checkpoints.write_glm(tmp_path / "glm")
    shipped = dayzero(
        "ship", "127.0.0.1:1/team/sglang", "typo", "--model-path", model, "--offline", "--json", code=1
    ).json
    first, second, *_ = shipped["steps"]
    assert (first["status"], second["status"]) == ("fail", "planned") and "--typo" in first["details"][0]


@pytest.mark.long
def test_a_profile_that_upstreams_fix_leaves_greedy_is_reported(audit, workspace, tmp_path):
    tree = "profiles.single-stream.speculation = { steps = 3, topk = 2, draft_tokens = 6 }"
    write_files(workspace, {"manifests/tree.toml": f'extends = "deepseek-r1-mi300x"\n{tree}\n'})
    report = audit(write_model(tmp_path / "model", models.DEEPSEEK_V3), "tree", "--profile", "single-stream")
    assert [finding["profile"] for finding in of_kind(report, "sampling-ignored")] == ["single-stream"]


def test_patch_0003_gives_the_targets_distribution_in_the_real_verify_step():
    python = dry_runs.make_environment("0.5.14").python
    said = sh(python, "-m", "tests.gpu.sampling_check", releases.sglang_tree().package_folder.parent, cwd=PROJECT)
    assert said.count("standard errors") == 4


def test_no_shipped_recipe_is_left_out(workspace):
    assert {path.stem for path in workspace.glob("manifests/*.toml")} == {"glm-5.2-mi355x", *SHIPPED}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if "qwen" in name else pytest.mark.long) for name in SHIPPED]
)
def test_a_shipped_recipe_starts_and_builds(audit, tmp_path, name):
    config, keys = SHIPPED[name]
    report = audit(write_model(tmp_path / "model", config), name, code=3)  # its aiter is out of reach
    assert report["findings"] == []
    assert ("target vision" in report["dry_runs"][0]["passes"]) == ("vision_config" in config)
    assert all(run["started"] and run["passes"] for run in report["dry_runs"])
    assert moe_keys(report) == keys
    assert dayzero("build", name, "--partial", "--offline", "--no-dry-run", "--json").json["kind"] == "layer-only"


def test_sglang_pads_the_experts_and_aiters_own_code_makes_the_key(audit, recipe, tmp_path):
    config = {**models.MINIMAX_M2, "quantization_config": quark_config(["lm_head", "re:.*(gate|self_attn.*)$"])}
    report = audit(write_model(tmp_path / "model", config), recipe(with_aiter=True))
    assert moe_keys(report, "q_type") == [(3072, 256, 256, 8, "QuantType.per_1x32")]
    assert not any(lookup["assumed"] for lookup in report["moe_lookups"])
    static = audit(tmp_path / "model", "own", "--static")
    assert moe_keys(static) == [(3072, 192, 256, 8)] and all(lookup["assumed"] for lookup in static["moe_lookups"])


def test_tables_coverage_has_the_dry_runs_shapes_and_a_wrong_moe_shape_is_reported(workspace, recipe, tmp_path):
    dry_runs.make_environment("0.5.14")
    with (workspace / f"manifests/{recipe(with_aiter=True)}.toml").open("a") as manifest:
        manifest.write('[moe.shape]\nmodel_dim = 6144\ninter_dim = 2048\nexperts = 256\ntopk = 8\nquant = "mxfp4"\n')
    options = ["own", "--model", checkpoints.write_glm(tmp_path / "glm"), "--offline", "--json"]
    report = dayzero("tables", "coverage", *options, code=None).json
    experts = {each["role"]: each["shape"] for each in report["layouts"] if each["kind"] == "tuned_fmoe"}
    assert {role: (shape["expert"], shape["q_dtype_w"]) for role, shape in experts.items()} == {
        "target": (257, "torch.float4_e2m1fn_x2"),
        "draft": (257, "torch.bfloat16"),
    }
    assert any("bf16 GEMMs" in line for line in report["not_checked"])  # the published aiter is older than that table
    (disagreement,) = report["disagreements"]
    assert "257" in disagreement and "256" in disagreement


def test_skipped_weights_a_dead_variable_and_a_missing_file(audit, recipe, tmp_path):
    tensors = checkpoints.llama_tensors(SMALL_LLAMA)
    del tensors["model.layers.1.mlp.down_proj.weight"]
    model = checkpoints.write_checkpoint(tmp_path / "model", SMALL_LLAMA, tensors)
    report = audit(model, recipe("--chat-template", "/templates/own.jinja", env={"SGLANG_USE_AITTER": "1"}))
    assert [finding["tensors"] for finding in of_kind(report, "skipped-weights")] == [
        ["target model.layers.N.mlp.down_proj.weight"]
    ]
    file, variable = of_kind(report, "launch-args")
    assert variable["remedy"].endswith("perhaps SGLANG_USE_AITER") and file["path"] == "/templates/own.jinja"


def test_a_function_that_upstream_renames_is_not_checked(audit, recipe, workspace, tmp_path):
    package = shutil.copytree(releases.sglang_tree().package_folder, tmp_path / "renamed" / "sglang")
    for file in package.rglob("*.py"):
        file.write_bytes(file.read_bytes().replace(b"get_moe_configs", b"find_moe_configs"))
    options = ["--sglang", package.parent, "--python", dry_runs.make_environment("0.5.14").python]
    model = write_model(tmp_path / "model", {**models.MIXTRAL, "num_hidden_layers": 1})
    report = audit(model, recipe(env={"SGLANG_USE_AITER": "0"}), *options, code=3)
    assert "Triton's MoE configs: this sglang has no get_moe_configs" in str(report["not_checked"])
    assert "the model has experts, and neither" in str(report["not_checked"])


def test_a_package_that_breaks_sglangs_import_is_found_without_a_gpu(audit, recipe, workspace, tmp_path):
    write_wheel(tmp_path / "wheels", "orjson", "99.0", {"orjson.py": "from orjson import dumps"})
    base = make_layout(tmp_path / "base", [python_layer()], settings=SETTINGS)
    text = f'extends = "{recipe()}"\nbase.image = "{base}"\npython.packages = ["orjson==99.0"]\n'
    write_files(workspace, {"manifests/upgraded.toml": text})
    (finding,) = audit(write_model(tmp_path / "model", SMALL_LLAMA), "upgraded")["findings"]
    assert finding["kind"] == "start-up" and "cannot import name 'dumps'" in finding["message"]


def test_a_build_stops_at_a_flag_that_sglang_refuses(recipe):
    dry_runs.make_environment("0.5.14")
    build = ["build", recipe("--tool-call-parser", "nameless"), "--partial", "--offline"]
    assert "invalid choice: 'nameless'" in dayzero(*build, code=1).err
    assert re.search(r"dry run +not.run +--no-dry-run", dayzero(*build, "--no-dry-run").out)


def test_an_interpreter_without_torch_checks_nothing_and_blames_nobody(audit, recipe, tmp_path):
    report = audit(write_model(tmp_path / "model", SMALL_LLAMA), recipe(), "--python", sys.executable, code=3)
    assert report["findings"] == [] and "No module named 'torch'" in report["not_checked"][0]


def test_a_run_is_stopped_at_its_limit_of_memory(audit, recipe, tmp_path, monkeypatch):
    monkeypatch.setattr("builder.dryrun.runner.MAX_BYTES", 64 << 20)
    report = audit(write_model(tmp_path / "model", SMALL_LLAMA), recipe(), code=3)
    assert "limit of 64 MiB" in report["not_checked"][0]


@pytest.mark.long
def test_new_answers_a_refusal_and_leaves_out_the_patches_of_other_models(workspace, tmp_path):
    dry_runs.make_environment("0.5.14")
    config = {**models.QWEN3_5, "text_config": {**models.QWEN3_5["text_config"], "mtp_num_hidden_layers": 0}}
    report = dayzero("new", write_model(tmp_path / "next", config), "--gpu", "MI300X", "--offline", "--json").json
    manifest = find_workspace().load("next-mi300x")
    assert any("extra_buffer needs CUDA" in note for note in report["notes"])
    assert "--disable-radix-cache" in manifest.profiles["single-stream"].args
    assert report["patches"] == ["0003-sample-under-speculation.patch"]  # it belongs to no one model
    assert (manifest.gpu, manifest.base[-5:]) == ("gfx942", "mi30x")
    assert all(run["started"] for run in report["dry_runs"])


def test_the_commands_of_the_new_model_page(workspace):
    dry_runs.make_environment("0.5.14")
    page = (PROJECT / "docs/how-to/new-model.md").read_text()
    write_files(workspace, {"qwen3-235b/config.json": re.search(r"```json\n(.*?)```", page, re.DOTALL)[1]})
    commands = re.findall(r"^dayzero (.*?)(?:\s+# exit (\d).*)?$", page, re.MULTILINE)
    assert len(commands) >= 5
    for words, code in commands:
        # An audit cannot tell what is untuned, since aiter's tables are out of reach.
        dayzero(*shlex.split(words), "--offline", code=3 if words.startswith("audit") else int(code or 0))
    assert (workspace / "manifests/moe/qwen3-235b-mi355x-untuned.csv").is_file()
    drafted = (workspace / "manifests/qwen3-235b-mi355x.toml").read_text()
    manifest = find_workspace().load("qwen3-235b-mi355x")
    assert [profile.layout for profile in manifest.profiles.values()] == ["TP1", "TP1xDP8"]  # 118 GiB of 288 GB
    assert (manifest.moe_shape.inter_dim, manifest.moe_shape.pad_to) == (1536, 128)  # which only TP8 shows
    assert "speculation" not in drafted and "glm4" not in drafted and '"--watchdog-timeout", "1800"' in drafted


@pytest.mark.long
def test_new_starts_from_the_smallest_layout_with_room_for_the_context(tmp_path):
    dry_runs.make_environment("0.5.14")
    config = {**models.LLAMA, "num_key_value_heads": 32, "max_position_embeddings": 800_000}  # 512 KiB a token
    dayzero("new", write_model(tmp_path / "small", config), "--offline")
    profiles = find_workspace().load("small-mi355x").profiles
    assert [profile.layout for profile in profiles.values()] == ["TP2", "TP2xDP4"]


@pytest.mark.long
def test_the_plan_of_a_search_for_glm_has_the_layouts_that_fit(tmp_path):
    dry_runs.make_environment("0.5.14")
    model = checkpoints.write_glm(tmp_path / "glm", layers=78)
    plan = dayzero("search", "--dry-run", "--depths=0", "--model-path", model, "--offline", "--json").json
    left_out = {each["name"].removesuffix(", no speculation"): each["left_out"] for each in plan["candidates"]}
    assert left_out["TP4xDP2"] is None and left_out["TP8"] is None
    assert left_out["TP1xDP8"].startswith("memory: the weights take")
