"""What needs no torch: whose fault an error is, what is installed, and which files of a model are handed over."""

import json
import re
from dataclasses import replace
from types import SimpleNamespace

import pytest

from builder.audit.outcomes import ServerOutcome, in_words
from builder.dryrun.analysis import analyse_run
from builder.dryrun.findings import Finding
from builder.dryrun.image_environment import IMAGE_ENV
from builder.dryrun.loading import skipped_weights
from builder.dryrun.model_files import model_files
from builder.dryrun.record import DryRun
from builder.dryrun.requirements import needs_from
from builder.dryrun.simulator.events import CallSite, Error, JobFinished, ModelBuilt, WeightsLoaded, WeightsSized
from builder.recipe.gpu_models import GIB, GPU_MODELS
from builder.recipe.sources.checkpoint import load_checkpoint
from builder.runners.server.profile import Profile
from tests.helpers import checkpoints, models
from tests.helpers.cli import dayzero
from tests.helpers.repos import write_files
from tests.helpers.tools import PROJECT

pytestmark = pytest.mark.quick

RUNNER = SimpleNamespace(manifest=SimpleNamespace(path="recipe.toml", gpu_model=GPU_MODELS["gfx942"], env={}))
REFUSAL = Error("refusal", "build", "target", "AssertionError: 7 is not divisible by 8", CallSite("sglang/srt/a.py", 3))


def reading_of(*events):
    return analyse_run(DryRun(Profile("p", 8), list(events)), None, RUNNER)


def test_a_refusal_before_any_pass_is_a_finding_in_sglangs_words():
    (finding,) = reading_of(REFUSAL).findings
    assert (finding.kind, finding.file, finding.line) == ("start-up", "sglang/srt/a.py", 3)
    assert finding.message.endswith(REFUSAL.message)


@pytest.mark.parametrize(
    "change",
    [
        {"site": replace(REFUSAL.site, guessed=True)},
        {"kind": "ours"},
        {"kind": "ours", "stage": "forward"},
        {"message": "ValueError: Not enough host memory available"},
    ],
    ids=str,
)
def test_what_the_simulated_gpu_may_have_caused_is_not_checked(change):
    reading = reading_of(replace(REFUSAL, **change))
    assert reading.findings == [] and "does not support what comes next at sglang/srt/a.py:3" in reading.unchecked[0]


@pytest.mark.parametrize(("request_name", "stops"), [(None, "start"), ("warm-up", "start"), ("full chunk", "request")])
def test_a_crash_in_a_pass_is_a_finding(request_name, stops):
    (finding,) = reading_of(replace(REFUSAL, kind="crash", stage="forward", request=request_name)).findings
    assert (finding.kind, finding.severity, finding.stops) == ("start-up", "error", stops)


@pytest.mark.parametrize(
    ("outcomes", "words"),
    [
        ({0: None}, "starts"),
        ({5: None, 4: None, 0: None}, "starts at depths 0, 4, 5"),
        ({3: None, 4: "start", 0: "in part"}, "does not start at depth 4"),
        ({3: "start", 0: "start"}, "does not start"),
        ({3: "request", 0: "in part"}, "stops at a request at depth 3"),
        ({3: None, 0: "in part"}, "checked in part at depth 0"),
    ],
)
def test_the_header_says_starts_only_if_every_depth_ran_whole(outcomes, words):
    servers = [
        ServerOutcome(depth, [Finding("", "", 1, "", "", "", stops=fate)], is_whole=fate is None)
        for depth, fate in outcomes.items()
    ]
    assert in_words(servers) == words


@pytest.mark.parametrize(
    ("unread", "is_a_finding"),
    [
        ("model.layers.1.mlp.shared_expert.up_proj.weight", True),
        ("model.layers.31.mlp.up_proj.weight", True),
        ("model.extra_norm.weight", True),
        ("lm_head.weight", True),
        ("model.layers.32.eh_proj.weight", False),
        ("mtp.layers.0.mlp.gate.weight", False),
        ("model.visual.blocks.0.attn.qkv.weight", False),
    ],
)
def test_a_module_that_the_loader_drops_whole(context, tmp_path, unread, is_a_finding):
    read = "model.layers.1.mlp.gate.weight"
    folder = checkpoints.write_checkpoint(tmp_path, models.LLAMA, dict.fromkeys([read, unread], ("BF16", [8])))
    events = [ModelBuilt("target", "", "", [], [], {}, {}), WeightsLoaded("target", [read], [])]
    notes = []
    model = model_files(load_checkpoint(str(folder), context), context)
    findings = list(skipped_weights(DryRun(Profile("p"), events), model, notes))
    assert (len(findings), len(notes)) == (is_a_finding, not is_a_finding)


def test_weights_are_held_against_the_gpus_memory():
    def kinds(size):
        weights = [WeightsSized(role, size * GIB) for role in ("target", "draft")]
        return [finding.kind for finding in reading_of(*weights, JobFinished()).findings]

    assert (kinds(96), kinds(97)) == ([], ["memory"])


def test_the_environment_keeps_a_releases_pins_and_leaves_out_what_is_for_nvidia():
    lines = ["torch==2.11.0", "transformers==5.8.1", "flashinfer_python[cu13]", "sglang-kernel", 'ray; extra == "ray"']
    assert needs_from(">=3.12", lines) == ("3.12", "2.11.0", ("dill", "jsonschema", "pandas", "transformers==5.8.1"))


def test_the_simulated_image_has_the_variables_of_the_source_build():
    text = (PROJECT / "dockerfiles/source.Dockerfile").read_text()
    assert dict(re.findall(r"\b((?:SGLANG|ROCM_QUICK)_\w+)=(\w+)", text)).items() >= IMAGE_ENV.items()


def test_a_models_code_is_handed_over_only_when_trusted(context, tmp_path):
    folder = models.write_model(tmp_path / "model", {**models.LLAMA, "auto_map": {"AutoConfig": "own.Config"}})
    write_files(folder, {"own.py": "from .helper import x\n", "helper.py": "x = 1\n", "modeling.py": ""})
    checkpoint = load_checkpoint(str(folder), context)
    plain, trusted = (model_files(checkpoint, context, trust_remote_code=trust) for trust in (False, True))
    assert list(plain.files) == ["config.json"] and "auto_map" not in json.loads(plain.files["config.json"])
    assert set(trusted.files) == {"config.json", "own.py", "helper.py"}


def test_two_experts_of_each_layer_are_loaded(context, tmp_path):
    tensors = model_files(load_checkpoint(str(checkpoints.write_glm(tmp_path / "glm")), context), context).tensors
    assert {found[1] for name in tensors if (found := re.search(r"\.experts\.(\d+)", name))} == {"0", "1"}


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--static", "--python", "python3"], "--static runs nothing"),
        (["--static", "--compile"], "no kernels for --compile"),
        (["--image", "--stock"], "the image holds"),
        (["--gpu", "mi350"], "mi355x"),
        (["--profile", "nameless"], "nameless"),
    ],
)
def test_options_that_cannot_be_followed(toy, tmp_path, options, words):
    model = models.write_model(tmp_path / "model", models.LLAMA)
    assert words in dayzero("audit", model, "--workspace", toy.root, *options, code=2).err
