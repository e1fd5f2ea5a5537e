import pytest

from tests.helpers.repos import write_files
from tests.helpers.toy import MODEL, PATCHED_MODEL, SGLANG

pytestmark = pytest.mark.quick

PROOF = "from sglang.srt import model\nassert model.line_10 == 'patched', 'line 10 is stock'\n"


def prove(toy, text, name="0001-fix.py", code=0):
    write_files(toy.root, {f"patches/proofs/{name}": text})
    (proof,) = toy.run("prove", "--json", code=code).json["proofs"]
    return proof


def test_a_users_proof_fails_without_the_patch_and_passes_with_it(toy):
    proof = prove(toy, PROOF)
    assert (proof["patch"], proof["before"], proof["after"]) == ("0001-fix.patch", "fail", "pass")
    assert proof["before_evidence"] == "line 10 is stock"


def test_a_shell_proof_found_by_its_words(toy):
    proof = prove(
        toy,
        'python3 -c "from sglang.srt.model import line_10; exit(line_10 == 10)"\r\n'.replace(
            "python3", "PYTHONPATH=python python3"
        ),
        "7-fix.sh",
    )
    assert (proof["before"], proof["after"]) == ("fail", "pass")


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("import no_such_module", "ModuleNotFoundError"),
        ("def (", "SyntaxError"),
        ("import os; os.abort()", "status"),
        ("# timeout: 0.5\nimport time; time.sleep(600)", "within 0.5 s"),
        ("from builder.proofs import kit; kit.cannot_run('no GPU')", "no GPU"),
    ],
)
def test_a_proof_that_cannot_run_is_no_verdict(toy, text, reason):
    proof = prove(toy, text, code=3)
    assert (proof["before"], proof["after"]) == ("not-run", "not-run")
    assert reason in proof["after_evidence"]
    assert toy.build().report["proofs"][0]["after"] == "not-run"


def test_verdicts_are_cached_by_content(toy):
    counter = toy.folder / "runs"
    prove(toy, f"open({str(counter)!r}, 'a').write('x')\n{PROOF}")
    assert toy.build().report["proofs"][0]["after"] == "pass"
    assert counter.read_text() == "xx"
    toy.sglang.patch(toy.patches / "0001-fix.patch", {MODEL: PATCHED_MODEL + "more = 1\n"})
    toy.build()
    assert counter.read_text() == "xxx"


def test_a_later_patch_that_brings_the_fault_back_fails_the_build(toy):
    prove(toy, PROOF)
    toy.sglang.commit({MODEL: PATCHED_MODEL})
    toy.sglang.patch(toy.patches / "0002-undo.patch", {MODEL: SGLANG["srt/model.py"]})
    assert "line 10 is stock" in toy.run("build", code=1).err
    toy.run("prove", code=1)


def test_a_proof_cannot_damage_the_cached_source(toy):
    digest = toy.build().digest
    prove(toy, "open('python/sglang/srt/model.py', 'w').write('ruined')")
    assert toy.build().digest == digest


def test_a_launcher_that_cannot_start_is_no_verdict_and_is_not_remembered(toy, monkeypatch):
    with monkeypatch.context() as broken:
        broken.setenv("PYTHONHOME", str(toy.folder / "no-python"))
        proof = prove(toy, PROOF, code=3)
    assert (proof["before"], proof["after"]) == ("not-run", "not-run") and "could not start" in proof["after_evidence"]
    assert prove(toy, PROOF)["after"] == "pass"
