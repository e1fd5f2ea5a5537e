"""What makes a release: needs, weaker runs, failures that stand, and images and reports of the first release."""

import json
from pathlib import Path

import pytest

from builder.image import scripts
from builder.image.config_label import CONFIG_LABEL
from builder.image.recorded import ImageRecord
from builder.image.requirements.from_image import requirements_of
from builder.image.requirements.record import REQUIREMENTS_LABEL
from builder.oci.layer import LayerEntry, gzip_stored, write_tar
from builder.oci.layout import write_layout
from builder.oci.model import append_layer, digest_of
from builder.oci.reference import parse_reference
from builder.oci.stores import open_image
from builder.release.status import release_status
from builder.support.reports import report_id
from tests.helpers.cli import dayzero
from tests.helpers.instant_gpu import InstantGpu
from tests.helpers.reports import as_option, built_image, need_in, report_on
from tests.helpers.repos import read_files, write_files
from tests.helpers.tools import sh, tool

DEEP = "fast/depth-4/known-answers"


@pytest.fixture
def gpu(monkeypatch):
    return InstantGpu(monkeypatch)


@pytest.fixture
def candidate(toy, registry):
    """The reference, by digest, of a published image with two profiles."""
    accept = {"untuned": [{"token": 1, "reason": "batches of one are rare"}]}
    toy.set(profiles={**toy.recipe["profiles"], "throughput": {"tp": 4}}, accept=accept)
    built = toy.run("build", "--json").json
    assert built["accepted"]["untuned"] == accept["untuned"]
    assert "batches of one are rare" in toy.run("publish", f"{registry.host}/image:1", "--candidate").out
    return f"{registry.host}/image@{built['digest']}"


def smoke_row(toy, reference, *options, code):
    checks = toy.run("verify", reference, *options, "--json", code=code).json["checks"]
    return next(((c["result"], c["detail"]) for c in checks if c["name"] == "smoke"), None)


def test_another_profiles_pass_does_not_end_a_failure_and_runs_add_up(toy, candidate, gpu):
    gpu.failing = DEEP
    dayzero("smoke", "--image", candidate, code=1)
    gpu.failing, gpu.lost_at = None, "machine"
    dayzero("smoke", "--image", candidate, code=3)
    gpu.lost_at = None
    assert f"failed: {DEEP}" in dayzero("smoke", "--image", candidate, "--profile", "throughput").out
    assert f"failed: {DEEP}: expected 'Paris'" in dayzero("promote", candidate, code=1).err
    assert "all that this image needs" in dayzero("smoke", "--image", candidate, "--profile=fast", "--depth=4").out
    release = dayzero("promote", candidate, "--json").json["ref"]
    assert smoke_row(toy, release, code=0)[0] == "pass" and "batches of one" in toy.run("verify", release).out


def test_what_is_missing_is_listed_and_a_digest_is_never_verified_without_it(toy, candidate, gpu, registry):
    assert smoke_row(toy, candidate, code=3)[0] == "not-run"
    assert smoke_row(toy, f"{registry.host}/image:1-candidate", code=0) is None
    dayzero("smoke", "--image", candidate, "--depth=4")
    said = dayzero("promote", candidate, code=1).err
    assert "missing: fast/depth-5/starts, " in said and "depth-4" not in said and "throughput" not in said
    sh(tool("crane"), "tag", candidate, "by-hand")
    assert smoke_row(toy, f"{registry.host}/image:by-hand", code=1)[0] == "fail"


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--model-path", "tiny/model"], "its model is tiny/model, not toy/model"),
        (["--max-step-ms", "1e9"], "its max_step_seconds is 1e+06, not 0.25"),
        (["--long-context", "0"], "its long_context_words is 0, not 8000"),
        (["--soak-clients", "1"], "its soak_clients is 1, not 2"),
        (["--allow-untuned"], "it lets through --allow-untuned"),
        (["-m", "other-args"], "its profile fast has other arguments"),
        (["-m", "other-accept"], "it lets through token = 2"),
    ],
)
def test_a_weaker_run_says_so_before_and_after_and_makes_no_release(toy, candidate, gpu, options, words):
    others = {"args": "[profiles.fast]\nargs = ['--x']", "accept": "[[accept.untuned]]\ntoken = 2\nreason = 'x'"}
    write_files(toy.root, {f"manifests/other-{name}.toml": f"extends = 'toy'\n{text}" for name, text in others.items()})
    result = toy.run("smoke", "--image", candidate, *options)
    assert (
        f"will not qualify for a release: {words}" in result.err and f"does not qualify for one: {words}" in result.out
    )
    assert words in dayzero("promote", candidate, code=1).err


def test_a_failure_that_was_seen_outlives_an_interrupt(candidate, gpu):
    dayzero("smoke", "--image", candidate)
    gpu.failing, gpu.lost_at = DEEP, "Ctrl-C at fast/depth-3"
    dayzero("smoke", "--image", candidate, code=130)
    assert DEEP in dayzero("promote", candidate, code=1).err


def test_a_failure_follows_the_image_to_another_repository_and_fails_its_release(
    toy, candidate, gpu, registry, monkeypatch
):
    dayzero("smoke", "--image", candidate, "--out", "first")
    release = dayzero("promote", candidate, "--json").json["ref"]
    monkeypatch.setenv("DAYZERO_CACHE", "second")
    gpu.failing = DEEP
    dayzero("smoke", "--image", candidate, code=1)
    dayzero("publish", f"{registry.host}/image:1", "--candidate", "--image", candidate)
    monkeypatch.setenv("DAYZERO_CACHE", "third")
    copy = ["publish", f"{registry.host}/elsewhere:1", "--image", candidate, "--report", "first/smoke.json"]
    assert DEEP in dayzero(*copy, code=1).err
    result, detail = smoke_row(toy, release, code=1)
    assert result == "fail" and DEEP in detail


def test_an_image_out_of_reach_is_a_report_that_did_not_run(registry):
    report = dayzero("smoke", "--image", f"{registry.host}/image:1", "--offline", "--json", code=3).json
    assert (report["verdict"], report["release"]["counts"]) == ("not-run", False)


def test_what_a_run_knew_counts_before_the_clocks(toy):
    digest = toy.build().digest
    need = need_in(digest)

    def at(hour, **changes):
        moment = f"2026-01-01T{hour}:00:00+00:00"
        return report_on(need, digest, started=moment, finished=moment, **changes)

    def is_met(*reports):
        (met,) = {release_status(need, digest, order).is_met for order in (reports, reports[::-1])}
        return met

    failure, fast_clock = at(12, failing=[DEEP]), at(13)
    assert is_met(failure, fast_clock) and not is_met(failure, at(11))
    assert is_met(failure, at(11, after=[report_id(failure)]))
    assert not is_met(fast_clock, at(12, failing=[DEEP], after=[report_id(fast_clock)]))
    assert not is_met(failure, {**at(11), "finished": at(13)["finished"]}), "it began before the failure"
    assert not release_status(need, digest, [at(11)], untrusted=[failure, at(13)]).is_met
    on_cpu = at(13)
    on_cpu["checks"].append({"id": "fast/depth-5/on-gpu", "result": "not-run"})
    assert not is_met(on_cpu)


def test_an_image_with_no_profile_for_a_gpu_cannot_be_released(toy, registry):
    toy.set(profiles={"cpu": {"args": ["--device=cpu"]}})
    digest = toy.build().digest
    report = as_option(report_on(need_in(digest), digest))
    assert "no profile for a GPU" in toy.run("publish", f"{registry.host}/image:1", *report, code=1).err


def remade(toy, context, labels, files=None):
    """The latest build with other labels, or other files in our layer. A label that is None goes."""
    image = built_image(toy.build().digest)
    labels = {CONFIG_LABEL: None, **labels}  # as an earlier dayzero made it, or the edit would show
    blob = b"".join(image.read_blob(image.layers[-1]))
    layer = (blob, image.diff_ids[-1])
    if files:
        tar = write_tar(LayerEntry(path, data=data) for path, data in (ImageRecord(image, "").files | files).items())
        layer = (gzip_stored(tar), digest_of(tar))
    kept = {name: value for name, value in (image.labels | labels).items() if value}
    other = append_layer(open_image(parse_reference(toy.base), context), *layer, labels=kept, env={}, comment="")
    write_layout(other, toy.folder / "remade", "image", context.progress)
    return other, f"oci:{toy.folder / 'remade'}"


@pytest.mark.parametrize(("text", "code", "words"), [("[]", 1, "is damaged"), ('{"format": 2}', 2, "upgrade")])
def test_a_need_that_cannot_be_read_is_named(toy, context, registry, text, code, words):
    _, reference = remade(toy, context, {REQUIREMENTS_LABEL: text})
    assert words in dayzero("publish", f"{registry.host}/image:1", "--image", reference, code=code).err
    assert words in dayzero("smoke", "--image", reference, code=code).err


def first_edition(digest, profile="fast", failing=None, **settings):
    """A report with the keys that 378c4f1 wrote."""
    servers = ["depth-4", "depth-5", "depth-3", "no-speculation"] if profile == "fast" else ["no-speculation"]
    names = [
        "gpu",
        "patched-files",
        *(f"{s}/{kind}" for s in servers for kind in ("starts", "known-answers", "responds")),
    ]
    limits = {"long_context_words": 8000, "max_step_seconds": 0.25}
    return {
        "format": 1,
        "kind": "smoke",
        "level": "full",
        "manifest": "toy",
        "image_digest": digest,
        "hardware": {},
        "verdict": "fail" if failing else "pass",
        "settings": {"gpu": "gfx950", "allow_untuned": True, "profile": profile, "model": "toy/model", "limits": limits}
        | settings,
        "checks": [{"name": name, "result": "fail" if name == failing else "pass", "detail": ""} for name in names],
    }


@pytest.fixture
def old_image(toy, context):
    toy.set(profiles={"throughput": {"tp": 4}, **toy.recipe["profiles"]})
    return remade(toy, context, {REQUIREMENTS_LABEL: None, scripts.SCRIPTS_LABEL: None})


def test_an_old_image_needs_what_its_labels_and_profiles_imply(toy, old_image, registry):
    image, reference = old_image
    need, stated = requirements_of(ImageRecord(image, reference)), need_in(toy.build().digest)
    not_needed = {check.rpartition("/")[2] for check in set(stated.checks) - set(need.checks)}
    assert need.profiles == stated.profiles and not_needed == {"kernel", "quant-lookup", "sampling", "chat"}
    assert release_status(need, image.digest, [report_on(need, image.digest)]).is_met
    assert not release_status(need, image.digest, [report_on(need, image.digest, only="fast")]).is_met
    for weak in (
        first_edition(image.digest, "throughput"),
        first_edition(image.digest, model="tiny/model"),
        first_edition(image.digest, limits={"long_context_words": 0, "max_step_seconds": 0.25}),
        {**first_edition(image.digest), "manifest": "other"},
    ):
        dayzero("publish", f"{registry.host}/image:1", "--image", reference, *as_option(weak), code=1)
    dayzero("publish", f"{registry.host}/image:1", "--image", reference, *as_option(first_edition(image.digest)))
    result, detail = smoke_row(toy, f"{registry.host}/image:1", code=0)
    assert result == "pass" and "earlier dayzero" in detail


def test_an_old_report_passes_nothing_on_a_new_image_and_its_failure_stands_until_a_run_has_seen_it(candidate, gpu):
    digest = candidate.partition("@")[2]
    assert "an earlier dayzero made it" in dayzero("promote", candidate, *as_option(first_edition(digest)), code=1).err
    dayzero("smoke", "--image", candidate)
    failed = first_edition(digest, failing="depth-4/known-answers")
    Path(f"cache/reports/{digest[7:]}/smoke-full.json").write_text(json.dumps(failed))
    assert f"failed: {DEEP}" in dayzero("promote", candidate, code=1).err
    before = read_files(Path("cache/reports"))
    dayzero("smoke", "--image", candidate, "--profile=fast", "--depth=4")
    dayzero("promote", candidate)
    assert before.items() < read_files(Path("cache/reports")).items()


def layer_row(toy, reference, code=3):
    """An image that is not published has no evidence, so the verdict is never a pass."""
    return toy.run("verify", reference, "--json", code=code).json["checks"][-1]


def test_todays_scripts_are_a_released_version():
    assert scripts.current_version() in scripts.RELEASED, "a script changed: add a version to RELEASED"


def test_an_image_still_verifies_when_our_scripts_have_changed(toy, old_image, monkeypatch):
    images = [old_image[1], f"oci:{toy.build().layout}"]
    write_files(toy.folder / "payload", read_files(scripts._PAYLOAD))
    with (toy.folder / "payload/serve.py").open("a") as script:
        script.write("# one more comment\n")
    with monkeypatch.context() as later:
        later.setattr(scripts, "_PAYLOAD", toy.folder / "payload")
        newer = f"oci:{toy.build().layout}"
        assert [layer_row(toy, image)["result"] for image in (*images, newer)] == ["pass"] * 3
    assert "this dayzero does not know" in layer_row(toy, newer)["detail"]


def test_an_images_own_copy_of_a_script_is_not_trusted(toy, context):
    row = layer_row(toy, remade(toy, context, {}, {"/dayzero/serve": b"import evil\n"})[1], code=1)
    assert row["result"] == "fail" and "/dayzero/serve" in row["detail"]
