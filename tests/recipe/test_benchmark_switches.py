import pytest

from builder.new.published_command import profiles_from_command
from tests.helpers.images import make_layout
from tests.helpers.toy import base_layer

pytestmark = pytest.mark.quick

SIMULATED = {"SGLANG_SIMULATE_ACC_LEN": "3.5"}


@pytest.mark.parametrize(
    ("sections", "named"),
    [
        ({"env": SIMULATED}, "[env] sets SGLANG_SIMULATE_ACC_LEN"),
        ({"profiles": {"fast": {"env": {"SGLANG_SIMULATE_UNIFORM_EXPERTS": "true"}}}}, "the profile fast sets"),
        ({"profiles": {"fast": {"env": {"SGLANG_DSPARK_SIMULATE_FOLD": "1"}}}}, "SGLANG_DSPARK_SIMULATE_FOLD"),
        ({"profiles": {"fast": {"args": ["--load-format=dummy"]}}}, "--load-format dummy"),
    ],
)
def test_a_build_refuses_a_switch_that_fakes_the_work(toy, sections, named):
    toy.set(**sections)
    said = toy.run("build", code=2).err
    assert named in said and "toy.toml" in said
    toy.run("lock")  # the manifest still opens


@pytest.mark.parametrize("value", ["-1", "0", "false", "", "0.0"])
def test_a_switch_that_is_off_is_no_fault(toy, value):
    toy.set(env={"SGLANG_SIMULATE_ACC_LEN": value}, profiles={"fast": {"args": ["--load-format", "safetensors"]}})
    assert toy.build().report["kind"] == "complete"


def test_a_switch_that_the_base_sets_must_be_turned_off(toy, tmp_path):
    base = make_layout(tmp_path / "faking", [base_layer()], settings={"Env": ["SGLANG_SIMULATE_ACC_LEN=3.5"]})
    toy.set(base={"image": base})
    assert "the base" in toy.run("build", code=2).err
    toy.set(env={"SGLANG_SIMULATE_ACC_LEN": "0"})
    toy.build()


def test_a_published_script_loses_its_switches_and_says_so(tmp_path):
    script, notes = tmp_path / "launch.sh", []
    script.write_text(
        "export SGLANG_SIMULATE_ACC_LEN=$LEN SGLANG_USE_AITER=1\nsglang serve --load-format dummy --tp 8\n"
    )
    (profile,) = profiles_from_command(script, notes)
    assert (profile.args, profile.env) == ((), {"SGLANG_USE_AITER": "1"})
    assert [note.partition(" is left out")[0] for note in notes[:2]] == [
        "SGLANG_SIMULATE_ACC_LEN",
        "--load-format dummy",
    ]


@pytest.mark.parametrize("command", ["smoke", "bench"])
def test_no_server_is_started_with_one(scripted_toy, amd_gpu, command):
    scripted_toy.build()
    scripted_toy.set(profiles={"fast": {"env": SIMULATED}})
    assert "SGLANG_SIMULATE_ACC_LEN" in scripted_toy.run(command, code=2).err
