import base64
import json
import os
import random
import signal
import subprocess
import threading
from pathlib import Path

import pytest
import requests
from cyclonedx.schema import SchemaVersion
from cyclonedx.validation.json import JsonStrictValidator
from google.protobuf import json_format
from in_toto_attestation.predicates.provenance.v1.provenance_pb2 import Provenance
from in_toto_attestation.v1 import statement, statement_pb2

from builder.image.recorded import ImageRecord
from builder.oci.layer import LayerEntry, gzip_stored, write_tar
from builder.oci.model import append_layer, digest_of
from builder.oci.push import Pusher
from builder.oci.reference import parse_reference
from builder.oci.referrers import Attachment, attach, fallback_tag, list_referrers
from builder.oci.registry import ACCEPT_MANIFESTS, RegistryStore
from builder.oci.stores import open_image
from builder.release.attached import PROVENANCE_TYPE, REPORT_TYPE, SBOM_TYPE, attached_evidence
from builder.support.errors import Unavailable
from builder.support.files import sha256
from tests.helpers import tables
from tests.helpers.cli import COMMAND, dayzero
from tests.helpers.images import SGLANG_AT, make_layout
from tests.helpers.proxy import FAULTS, faulty_proxy, with_referrers_api
from tests.helpers.registry import BASIC, log_in, real_registry
from tests.helpers.reports import smoke_report
from tests.helpers.repos import read_files
from tests.helpers.servers import serving
from tests.helpers.tools import sh, tool
from tests.helpers.toy import MODEL, PATCHED_MODEL, base_layer


def checks(toy, *arguments, code=0):
    return {
        check["name"]: check["result"] for check in toy.run("verify", *arguments, "--json", code=code).json["checks"]
    }


@pytest.mark.parametrize("auth", [pytest.param("basic", marks=pytest.mark.long), "token"])
def test_candidate_gate_promote_verify_behind_auth_and_tls(scripted_toy, tmp_path, monkeypatch, auth, amd_gpu):
    toy = scripted_toy
    with real_registry(tmp_path / "registry", auth, tls=True) as registry:
        log_in(tmp_path / "docker", registry.host)
        for name, value in {
            "REQUESTS_CA_BUNDLE": registry.folder / "ca.crt",
            "SSL_CERT_FILE": registry.folder / "ca.crt",
            "COSIGN_PASSWORD": "",
        }.items():
            monkeypatch.setenv(name, str(value))
        monkeypatch.setenv("PATH", f"{Path(tool('cosign')).parent}{os.pathsep}{os.environ['PATH']}")
        for prefix in ("ours", "theirs"):
            sh("cosign", "generate-key-pair", f"--output-key-prefix={prefix}")
        signing = ["--key", "ours.key"]  # it stays out of the public log, which is out of reach here
        toy.set(base={"image": registry.upload(toy.base, "base:1")})
        digest, name = toy.build().digest, f"{registry.host}/team/image"
        assert "--candidate" in toy.run("publish", name, code=1).err
        candidate = toy.run("publish", name, "--candidate", "--json").json
        assert candidate["ref"] == f"{name}:model-sglang{toy.sglang.head[:12]}-gfx950-{digest[7:19]}-candidate"
        assert candidate["bytes"]["mount"] > 0 and candidate["bytes"]["upload"] < 100_000
        toy.run("promote", candidate["ref"], code=1)
        dayzero("smoke", "--image", f"oci:{toy.build().layout}")
        release = toy.run("promote", candidate["ref"], *signing, "--json").json["ref"]
        assert (
            registry.inspect(release.partition("/")[2])["Digest"]
            == sh(tool("crane"), "digest", release).strip()
            == digest
        )
        assert checks(toy, release, code=3)["signature"] == "not-run"
        sh("cosign", "verify", "--key=ours.pub", "--insecure-ignore-tlog=true", release)
        passed = checks(toy, release, "--key", "ours.pub")
        assert passed == dict.fromkeys(("signature", "evidence", "smoke", "base", "config", "layer"), "pass")
        assert checks(toy, release, "--key", "theirs.pub", "--no-transparency-log", code=1)["signature"] == "fail"
        stored = read_files(registry.folder / "data")
        toy.run("publish", release, *signing)
        assert read_files(registry.folder / "data") == stored


def test_a_release_tag_needs_a_full_pass_for_this_digest_and_force_to_move(toy, registry):
    name, first = f"{registry.host}/team/image:v1", toy.build().digest
    for wrong in (
        {"only": "nothing"},
        {"strength": None},
        {"strength": {"setup": 5}},
        {"checks": []},
        {"image_digest": "sha256:" + "0" * 64},
    ):
        toy.run("publish", name, *smoke_report(first, **wrong), code=1)
    for checks_as_saved in (5, "pass", [{"result": []}], [{"result": "pass"}, "fail"]):
        toy.run("publish", name, *smoke_report(first, checks=checks_as_saved), code=1)
    assert "is not a report" in toy.run("publish", name, *smoke_report(first, kind="../x"), code=2).err
    assert toy.run("publish", name, *smoke_report(first), "--dry-run", "--json").json["bytes"]["upload"] > 0
    assert not (registry.folder / "data").exists()
    toy.run("publish", name, *smoke_report(first))
    toy.write_table(tables.row(token=64))
    second = toy.build().digest
    assert "--force" in toy.run("publish", name, *smoke_report(second), code=1).err
    assert toy.run("publish", name, *smoke_report(second), "--force", "--json").json["previous"] == first
    toy.build("--layer-only")
    assert toy.run("publish", name, "--json").json["ref"] == f"{name}-layer-only"
    toy.run("promote", f"{name}-layer-only", code=1)


def test_a_push_from_the_build_moves_any_tag_but_a_releases(toy, registry, stand_in_engine):
    name = f"{registry.host}/image"
    first = toy.build("--push", f"{name}:trial").digest
    toy.write_table(tables.row(token=64))
    released = toy.build("--push", f"{name}:trial").digest
    assert registry.inspect("image:trial")["Digest"] == released != first
    toy.run("publish", f"{name}:v1", "--candidate")
    toy.run("promote", f"{name}:v1-candidate", *smoke_report(released))
    toy.build("--push", f"{name}:v1")
    toy.write_table(tables.row(token=128))
    assert "has passed the gate" in toy.run("build", "--push", f"{name}:v1", code=1).err
    assert "has passed the gate" in toy.run("build", "--method=source", "--push", f"{name}:v1", code=1).err
    assert registry.inspect("image:v1")["Digest"] == released
    assert toy.build("--push", f"{name}:v1-candidate").digest == registry.inspect("image:v1-candidate")["Digest"]


def test_a_release_tag_that_is_taken_during_the_upload_stays_taken(toy, registry):
    digest, rivals = toy.build().digest, [toy.base]

    def let_a_rival_finish(request):
        if request.command == "PUT" and request.path.endswith(digest):
            registry.upload(rivals.pop(), "image:v1")

    with faulty_proxy(registry.host, let_a_rival_finish) as host:
        assert "already names" in toy.run("publish", f"{host}/image:v1", *smoke_report(digest), code=1).err
    assert not rivals and registry.inspect("image:v1")["Digest"] != digest


def test_a_tag_that_is_too_long_is_refused_and_does_not_lose_its_hash(toy, registry):
    toy.build()
    options = ["--candidate", "--tag-template", "x" * 110 + "{hash}"]
    assert "128" in toy.run("publish", f"{registry.host}/image", *options, code=2).err


@pytest.mark.parametrize("origin", ["base in this registry", "base in a layout", "whole layout", "pushed image"])
def test_a_dry_run_gives_the_bytes_of_the_real_run(toy, registry, context, origin):
    if origin != "base in a layout":
        toy.set(base={"image": registry.upload(toy.base, "base:1")})
    pushed = f"{registry.host}/elsewhere:1"
    built = toy.build(*{"whole layout": ["--out", "whole"], "pushed image": ["--push", pushed]}.get(origin, []))
    command = ["publish", f"{registry.host}/image", "--candidate", "--json"]
    command += ["--image", pushed] if origin == "pushed image" else []
    planned, done = toy.run(*command, "--dry-run").json, toy.run(*command).json
    assert planned == {**done, "dry_run": True}
    if origin == "base in this registry":
        assert planned["bytes"]["upload"] == built.manifest["layers"][-1]["size"] + built.manifest["config"]["size"]
    store = RegistryStore(parse_reference(done["ref"]), context)
    manifests = [json.loads(store.fetch_manifest(each.digest)) for each in attached_evidence(store, built.digest)]
    assert planned["attached_bytes"] == sum(manifest["layers"][0]["size"] for manifest in manifests)


def test_the_sbom_and_provenance_are_valid(toy, registry, context):
    digest = toy.build().digest
    name = toy.run("publish", f"{registry.host}/image", "--candidate", "--json").json["ref"]
    provenance, sbom = (
        each.document for each in attached_evidence(RegistryStore(parse_reference(name), context), digest)
    )
    assert JsonStrictValidator(SchemaVersion.V1_6).validate_str(json.dumps(sbom)) is None
    assert b"Fix the model" in base64.b64decode(
        sbom["components"][0]["pedigree"]["patches"][0]["diff"]["text"]["content"]
    )
    statement.Statement.copy_from_pb(json_format.ParseDict(provenance, statement_pb2.Statement())).validate()
    assert (
        json_format.ParseDict(provenance["predicate"], Provenance()).build_definition.resolved_dependencies[0].name
        == "base"
    )
    assert str(toy.folder) not in json.dumps([provenance, sbom])


def test_a_tampered_layer_or_a_report_for_another_digest_fails(toy, registry, context):
    toy.build()
    name = toy.run("publish", f"{registry.host}/image", "--candidate", "--json").json["ref"]
    assert checks(toy, name) == {
        "signature": "not-run",
        **dict.fromkeys(("evidence", "base", "config", "layer"), "pass"),
    }
    image = open_image(parse_reference(name), context)
    files = {**ImageRecord(image, name).files, f"/{SGLANG_AT}/srt/model.py": b"import evil\n"}
    tar = write_tar(LayerEntry(path, data=data) for path, data in files.items())
    forged = append_layer(
        open_image(parse_reference(toy.base), context),
        gzip_stored(tar),
        digest_of(tar),
        labels=image.labels,
        env={},
        comment="",
    )
    Pusher(parse_reference(f"{registry.host}/image"), context).push(forged, "forged")
    refused = toy.run("publish", name, "--candidate", "--image", f"{registry.host}/image:forged", code=1).err
    assert "is not the image that dayzero built" in refused
    layer = toy.run("verify", f"{registry.host}/image:forged", "--json", code=1).json["checks"][-1]
    assert (layer["name"], layer["result"]) == ("layer", "fail")
    assert f"; it differs in /{SGLANG_AT}/srt/model.py" in layer["detail"]
    attach(
        Pusher(parse_reference(name), context),
        image.descriptor,
        [Attachment(REPORT_TYPE, "smoke.json", b'{"image_digest": "sha256:0"}')],
    )
    assert checks(toy, name, code=1)["evidence"] == "fail"


def test_what_other_tools_attach_neither_fails_an_image_nor_stands_in_for_our_evidence(toy, registry, context):
    class Foreign(Attachment):
        def manifest(self, subject):
            return json.dumps({**json.loads(super().manifest(subject)), "annotations": {}}).encode()

    name = toy.build("--push", f"{registry.host}/image:1-candidate").report["pushed"]
    scans = [Foreign(SBOM_TYPE, "sbom.json", b'{"metadata": {}}'), Foreign(PROVENANCE_TYPE, "scan.jsonl", b"{}\n{}")]
    attach(Pusher(parse_reference(name), context), open_image(parse_reference(name), context).descriptor, scans)
    assert "no provenance is attached; no SBOM is attached" in toy.run("verify", name, code=1).out
    toy.run("publish", name)
    assert checks(toy, name)["evidence"] == "pass"


@pytest.mark.parametrize("label", ["dayzero.patches", "dayzero.tables"])
@pytest.mark.parametrize("damaged", ["[", "5", "[5]", '[{"name": "a"}]', '{"name": "a"}'])
def test_a_damaged_label_is_named(toy, tmp_path, label, damaged):
    other = make_layout(tmp_path / "damaged", [{"a": ""}], settings={"Labels": {label: damaged}})
    assert f"the label {label}" in dayzero("diff", toy.base, other, code=1).err


def test_a_recipes_layer_stays_the_one_that_published_images_hold(toy):
    """`verify` makes the layer with today's code and scripts. To change them, first teach it to make the old layer."""
    fix = "--- a/python/sglang/srt/model.py\n+++ b/python/sglang/srt/model.py\n@@ -1,2 +1,2 @@\n"
    (toy.patches / "0001-fix.patch").write_text(f"{fix}-line_1 = 1\n+line_1 = 0\n line_2 = 2\n")
    assert (
        toy.build().report["layer_digest"] == "sha256:2846618f8ae16024da83f4c93dc350503675fc2999e522c4d45b936e2e6b6334"
    )


def test_diff_reads_neither_base(toy, registry):
    toy.set(base={"image": registry.upload(toy.base, "base:1")})
    a = toy.build("--push", f"{registry.host}/image:a").report["pushed"]
    toy.sglang.patch(toy.patches / "0001-fix.patch", {MODEL: PATCHED_MODEL + "x = 1\n"})
    toy.write_table(tables.row(token=16), tables.row(token=64))
    toy.set(env={"A": "1"}, profiles={"fast": {"tp": 8}})
    built = toy.build("--push", f"{registry.host}/image:b")
    seen = len(registry.log)
    found = dayzero("diff", a, built.report["pushed"], "--json").json["differences"]
    assert list(found) == ["patches", "tables", "rows", "environment", "profiles"]
    assert [(row["name"].split(",")[1], row["a"] is None) for row in found["rows"]] == [("32", False), ("64", True)]
    assert not any(layer["digest"] in registry.log[seen:] for layer in built.manifest["layers"][:-1])


def test_credentials_do_not_follow_a_redirect_and_the_referrers_api_is_paged(tmp_path, context):
    seen = []

    def storage(request):
        seen.append(request.headers.get("Authorization"))
        request.reply(200, {"manifests": [{"digest": "second"}]})

    with serving(storage) as elsewhere:

        def answer(request):
            if request.headers.get("Authorization") != f"Basic {BASIC}":
                return request.reply(401, headers={"WWW-Authenticate": "Basic"})
            if "page=2" in request.path:
                return request.reply(307, headers={"Location": f"http://{elsewhere}/blob"})
            request.reply(200, {"manifests": [{"digest": "first"}]}, {"Link": '<?page=2>; rel="next"'})

        with serving(answer) as host:
            log_in(tmp_path / "docker", host)
            listed = list_referrers(RegistryStore(parse_reference(f"{host}/image"), context).transport, "sha256:0")
    assert (listed, seen) == (([{"digest": "first"}, {"digest": "second"}], True), [None])


def test_a_list_of_referrers_that_never_ends_is_refused_and_not_cut_short(context):
    with serving(lambda request: request.reply(200, {"manifests": []}, {"Link": '<?more>; rel="next"'})) as host:
        transport = RegistryStore(parse_reference(f"{host}/image"), context).transport
        with pytest.raises(Unavailable, match="over 100 pages"):
            list_referrers(transport, "sha256:0")


@pytest.mark.parametrize("type_of", [lambda m: m["artifactType"], lambda m: m["config"]["mediaType"], lambda m: ""])
def test_evidence_is_found_through_the_referrers_api_however_it_is_listed(toy, registry, type_of):
    digest = toy.build().digest
    with with_referrers_api(registry.host, type_of) as host:
        toy.run("publish", f"{host}/image:1", *smoke_report(digest))
        results = checks(toy, f"{host}/image:1")
    assert results["evidence"] == results["smoke"] == "pass"
    assert requests.get(f"http://{registry.host}/v2/image/tags/list").json()["tags"] == ["1"]


def test_documents_are_attached_side_by_side_and_each_blob_is_sent_once(toy, registry, context):
    image = open_image(parse_reference(toy.build("--push", f"{registry.host}/image:1").report["pushed"]), context)
    attachments = [Attachment(REPORT_TYPE, f"{n}.json", b'{"n": %d}' % (n % 4)) for n in range(5)]
    meetings, sent = {"blobs": threading.Barrier(5), "manifests": threading.Barrier(5)}, []

    def hold_until_all_have_come(request):
        if request.command == "PUT" and not request.path.endswith(fallback_tag(image.digest)):
            sent.append(kind := request.path.split("/")[3])
            meetings[kind].wait(20)

    with faulty_proxy(registry.host, hold_until_all_have_come) as host:
        digests = attach(Pusher(parse_reference(f"{host}/image:1"), context), image.descriptor, attachments)
    assert sent == ["blobs"] * 5 + ["manifests"] * 5  # four different documents, and the empty config
    found = attached_evidence(RegistryStore(parse_reference(f"{registry.host}/image"), context), image.digest)
    assert [(each.digest, each.document["n"]) for each in found] == list(zip(digests, [0, 1, 2, 3, 0], strict=True))


def test_a_registrys_policy_is_named_and_not_retried(toy):
    refusal = {"errors": [{"code": "PROJECTPOLICYVIOLATION", "message": "The image is not signed by cosign."}]}
    with serving(lambda request: request.reply(200) if request.path == "/v2/" else request.reply(412, refusal)) as host:
        said = toy.run("verify", f"{host}/image:1", code=3).err
    assert "not signed" in said and "policy of the project" in said


@pytest.fixture
def big_base(toy):
    return make_layout(toy.folder / "big", [{"blob": random.Random(0).randbytes(5_000_000)}, base_layer()])


@pytest.mark.parametrize("fault", FAULTS)
def test_one_run_gets_through_each_fault_on_both_sides(toy, big_base, tmp_path, monkeypatch, fault):
    monkeypatch.setenv("DAYZERO_STALL_TIMEOUT", "1")
    broken = []

    def once_for_each_kind(request):
        kind = (request.server.server_port, request.command)
        if (
            "/blobs/" in request.path
            and kind not in broken
            and (request.command != "HEAD" or fault == "429")
            and is_armed
        ):
            broken.append(kind)
            return fault

    with (
        real_registry(tmp_path / "from") as source,
        real_registry(tmp_path / "to", "token") as target,
        faulty_proxy(source.host, lambda request: big in request.path and once_for_each_kind(request)) as source_host,
        faulty_proxy(target.host, once_for_each_kind) as target_host,
    ):
        source.upload(big_base, "base:1")
        big, is_armed = source.inspect("base:1")["Layers"][0], False
        log_in(tmp_path / "docker", target_host)
        toy.set(base={"image": f"{source_host}/base:1"})
        digest, is_armed = toy.build().digest, True
        toy.run("publish", f"{target_host}/image:1", "--candidate")
        assert len(broken) >= 4
        assert target.inspect("image:1-candidate")["Digest"] == digest
        target.download("image:1-candidate", tmp_path / "pulled")
    assert sha256((tmp_path / "cache/blobs/sha256" / big[7:]).read_bytes()) == big[7:], "the kept layer is damaged"


@pytest.mark.parametrize("points", [8, pytest.param(100, marks=pytest.mark.long)])
def test_killed_at_any_point_the_tag_is_the_old_image_or_the_whole_new_one(toy, registry, monkeypatch, points):
    monkeypatch.setenv("DAYZERO_STALL_TIMEOUT", "1")
    old = f"oci:{toy.build().layout}"
    toy.write_table(tables.row(token=64))
    new, rng, plan, outcomes = toy.build(), random.Random(0), {}, set()

    def choose(request):
        plan["left"] -= 1
        if plan["left"] == 0:
            plan["run"].send_signal(signal.SIGKILL)
        return rng.choice([f for f in FAULTS if f != "stall"]) if plan["left"] > 0 and rng.random() < 0.04 else None

    def tagged(repository):
        response = requests.get(
            f"http://{registry.host}/v2/{repository}/manifests/1-candidate", headers=ACCEPT_MANIFESTS
        )
        for blob in (response.json()["config"], *response.json()["layers"]):
            assert (
                digest_of(requests.get(f"http://{registry.host}/v2/{repository}/blobs/{blob['digest']}").content)
                == blob["digest"]
            )
        return digest_of(response.content)

    with faulty_proxy(registry.host, choose) as host:
        requests_in_a_run = None  # counted in the first run, which is left alone
        for point in range(points + 1):
            was = toy.run("publish", f"{registry.host}/image{point}:1", "--candidate", "--image", old, "--json").json[
                "digest"
            ]
            plan["left"] = rng.randint(1, requests_in_a_run) if point else 0
            command = [*COMMAND, "publish", f"{host}/image{point}:1", "--candidate", "--workspace", toy.root]
            plan["run"] = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
            outcomes.add((plan["run"].wait(), now := tagged(f"image{point}")))
            requests_in_a_run = requests_in_a_run or -plan["left"]
            assert now in (was, new.digest)
            toy.run("publish", f"{registry.host}/image{point}:1", "--candidate")
            assert tagged(f"image{point}") == new.digest
    assert {(-signal.SIGKILL, was), (0, new.digest)} <= outcomes
