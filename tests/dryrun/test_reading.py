"""What needs no torch: whose fault an error is, what is installed, and which files of a model are handed over."""

import json
import re
from dataclasses import replace
from types import SimpleNamespace

import pytest

from builder.dryrun.analysis import analyse_run
from builder.dryrun.gpus import GIB, IMAGE_ENV
from builder.dryrun.model_files import model_files
from builder.dryrun.record import DryRun
from builder.dryrun.requirements import needs_from
from builder.dryrun.simulator.events import CallSite, Error, JobFinished, WeightsSized
from builder.recipe.sources.checkpoint import load_checkpoint
from builder.runners.server.profile import Profile
from tests.helpers import checkpoints, models
from tests.helpers.cli import dayzero
from tests.helpers.repos import write_files
from tests.helpers.tools import PROJECT

pytestmark = pytest.mark.quick

RUNNER = SimpleNamespace(manifest=SimpleNamespace(path="recipe.toml", gpu="gfx942", env={}))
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
        {"kind": "crash"},
        {"stage": "forward"},
        {"message": "got <unknown>"},
    ],
    ids=str,
)
def test_what_the_simulated_gpu_may_have_caused_is_not_checked(change):
    reading = reading_of(replace(REFUSAL, **change))
    assert reading.findings == [] and "does not support what comes next at sglang/srt/a.py:3" in reading.unchecked[0]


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
        (["--image", "--stock"], "the image holds"),
        (["--gpu", "mi350"], "mi355x"),
        (["--profile", "nameless"], "nameless"),
    ],
)
def test_options_that_cannot_be_followed(toy, tmp_path, options, words):
    model = models.write_model(tmp_path / "model", models.LLAMA)
    assert words in dayzero("audit", model, "--workspace", toy.root, *options, code=2).err
