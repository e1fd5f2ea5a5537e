"""`ship --rehearse` on real sglang. The published aiter's own tuner makes the rows."""

import re
from pathlib import Path

import pytest

from builder.dryrun.recipe_runner import runner_for
from builder.dryrun.runner import choose_interpreter
from builder.patches.series_inputs import patched_source
from builder.recipe.sources.opened_recipe import open_recipe
from builder.tables.kinds import KINDS
from builder.tune.gaps import Gap
from builder.tune.rehearsal import rehearse_tuning
from tests.helpers import checkpoints, dry_runs, models, probe_model, releases
from tests.helpers.cli import dayzero
from tests.helpers.repos import read_files, write_files

pytestmark = pytest.mark.upstream
TUNER = "aiter_meta/csrc/ck_gemm_a8w8_blockscale/gemm_a8w8_blockscale_tune.py"
OLD_AITER = """
[[accept.findings]]
kind = "start-up"
match = "No module named 'aiter.ops.triton.gemm'"
reason = "the published aiter is older than this sglang"
"""
# With 8 requests at once, which only the gate sends, it multiplies by a second matrix.
MULTIPLIES = """
for n in [384, 640] if batch.batch_size == 8 else [384]:
    w = torch.empty(n, 256, dtype=torch.float8_e4m3fn, device="cuda")
    gemm_a8w8_blockscale(x.to(w.dtype), w, x.new_empty(len(x), 2).float(), x.new_empty(n // 128, 2).float())
"""


@pytest.fixture
def aiter(tmp_path):
    return releases.unpacked_aiter(tmp_path / "aiter")


@pytest.fixture
def probe(with_a_dry_run, aiter, tmp_path):
    def write(step=MULTIPLIES):
        args = ["--attention-backend", "triton", "--chunked-prefill-size", "2048", "--context-length", "4096"]
        text = dry_runs.recipe_text("0.5.14", f'path = "{aiter}"', args, {"SGLANG_USE_AITER": "0"}, 0)
        patches = probe_model.add_to(with_a_dry_run, step, "from aiter import gemm_a8w8_blockscale")
        model = models.write_model(tmp_path / "model", probe_model.CONFIG)
        text = text.replace('"0.5.14"', f'"0.5.14", patches = "{patches}"').replace("some/model", str(model))
        write_files(with_a_dry_run, {"manifests/probe.toml": text + OLD_AITER})

    return write


def statuses(report):
    return [(step["name"], step["status"]) for step in report["steps"] if step["status"] != "planned"]


def test_it_tunes_what_the_dry_run_and_then_the_gates_requests_look_up_and_keeps_no_row(probe, with_a_dry_run):
    probe()
    before = read_files(with_a_dry_run)
    report = dayzero("ship", "--rehearse", "-m", "probe", "--out", with_a_dry_run.parent / "logs", "--json").json
    assert statuses(report) == [
        ("dry run", "warning"),  # there are no weights
        ("build", "not-run"),
        *((name, "ok") for name in ("untuned servers", "tune", "add tables", "rebuild")),
        ("first gate", "warning"),
        *((name, "ok") for name in ("tune from the log", "add those tables", "rebuild again", "full gate")),
    ]
    folders = [Path(step["report"]).parent for step in report["steps"] if step["report"]]
    logs = [(folder / "no-speculation.log").read_text() for folder in folders]
    assert [set(re.findall(r"M:8, N:(\d+), K.*not found", log)) for log in logs] == [{"384", "640"}, {"640"}, set()]
    outlook = report["outlook"]
    assert outlook["server_starts"] == 2 and outlook["shapes_to_tune"].keys() == {"a8w8_blockscale_tuned_gemm"}
    assert not [line for line in outlook["not_rehearsed"] if "tp8" in line]
    assert read_files(with_a_dry_run) == before and not open_recipe("probe").work_folder.exists()


@pytest.mark.long
def test_a_line_that_would_fail_the_gate_stops_it_before_tuning(probe):
    probe('if batch.batch_size == 8:\n    print("the fused kernel failed with error 1")')
    said = dayzero("ship", "--rehearse", "-m", "probe", "--skip", "bench", code=1).out
    assert "the real run would stop at untuned servers (tp8): no-speculation/log fails" in said
    assert "kernel-fallback: a fused kernel failed" in said


@pytest.fixture
def tune_with(probe, aiter, tmp_path):
    """The published tuner, with one line put first in its `tune`."""

    def run(line):
        probe()
        text, count = re.subn(r"(    def tune\([^)]*\):\n)", rf"\1        {line}\n", (aiter / TUNER).read_text())
        assert count == 1
        (aiter / TUNER).write_text(text)
        inputs = open_recipe("probe").inputs
        sglang = patched_source(inputs, "sglang")
        runner = runner_for(inputs, sglang, choose_interpreter(sglang, inputs.context), [])
        gaps = [Gap(KINDS["a8w8_blockscale_tuned_gemm"], ("256", m, "384", "256"), (), 1, None) for m in ("1", "2")]
        return rehearse_tuning(inputs, gaps, runner, tmp_path / "scratch")

    return run


def test_a_shape_with_no_candidate_is_one_that_the_tuner_cannot_make(tune_with):
    done = tune_with("if untunedf.M[0] == 2: return []")
    assert [gap.key[1] for gap in done.result.missing] == [gap.key[1] for gap in done.result.untunable] == ["2"]
    assert not done.faults


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("args.no_such_option", "AttributeError: 'Namespace' object has no attribute 'no_such_option'"),
        ("open(aiter.__path__[0] + '/times.csv', 'w')", "writes to aiter/times.csv in the image"),
    ],
)
def test_a_tuner_that_would_stop_on_the_node_is_a_fault_and_no_shape_is_blamed(tune_with, line, cause):
    done = tune_with(line)
    assert cause in done.faults[0] and not done.result.untunable


def test_the_default_recipe_has_nothing_that_would_stop_it(with_a_dry_run, tmp_path):
    """aiter's repository is out of the tests' reach. The benchmark `rehearsal` has it, and gets a pass."""
    model = checkpoints.write_glm(tmp_path / "glm")
    options = ["--model-path", model, "--offline", "--json"]
    report = dayzero("ship", "--rehearse", *options, code=3).json
    servers = [step for step in report["steps"] if step["name"] in ("untuned servers", "full gate")]
    assert [step["status"] for step in servers] == ["ok"] * 4 and "fail" not in dict(statuses(report)).values()
    assert report["outlook"]["server_starts"] == 9
    assert any(line.startswith("the tuner of tuned_fmoe: ") for line in report["outlook"]["not_rehearsed"])
