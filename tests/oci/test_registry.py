import json
import os

import pytest

from builder.oci.credentials import Credentials, find_credentials
from builder.oci.reference import parse_reference
from builder.support.errors import BadInput
from tests.helpers.images import Built
from tests.helpers.registry import BASIC, PASSWORD, USER, log_in, real_registry
from tests.helpers.repos import write_files
from tests.helpers.tools import skopeo


@pytest.mark.parametrize(("auth", "tls"), [("basic", False), ("token", False), ("basic", True), ("token", True)])
def test_pull_and_push_behind_auth(toy, tmp_path, monkeypatch, auth, tls):
    with real_registry(tmp_path / "registry", auth, tls) as registry:
        toy.set(base={"image": registry.upload(toy.base, "private/base:1")})
        if tls:
            assert "REQUESTS_CA_BUNDLE" in toy.run("build", code=3).err
            monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(registry.folder / "ca.crt"))
        assert "docker login" in toy.run("build", code=3).err
        log_in(tmp_path / "docker", registry.host)
        result = toy.run("build", "--push", f"{registry.host}/team/image:1", "--json")
        assert registry.inspect("team/image:1")["Digest"] == result.json["digest"]
        assert Built(registry.download("team/image:1", tmp_path / "pulled")).labels["dayzero.kind"] == "complete"
    written = b"".join(path.read_bytes() for path in [toy.lock, *(tmp_path / "cache").rglob("*")] if path.is_file())
    for secret in (PASSWORD, BASIC, *registry.tokens):
        assert secret not in result.out + result.err
        assert secret.encode() not in written


def test_an_identity_token_is_traded_for_an_access_token(toy, tmp_path):
    with real_registry(tmp_path / "registry", "token") as registry:
        log_in(tmp_path / "docker", registry.host, {"identitytoken": PASSWORD})
        assert toy.build("--base", registry.upload(toy.base, "base:1")).report["kind"] == "complete"


def test_out_copies_the_base_and_offline_needs_no_registry(toy, tmp_path):
    with real_registry(tmp_path / "registry") as registry:
        toy.set(base={"image": registry.upload(toy.base, "base:1")})
        digest = toy.build("--out", "whole").digest
    skopeo("copy", "oci:whole", "dir:checked")
    assert toy.build("--offline").digest == digest


def test_a_layout_in_the_mirror_stands_in_for_a_locked_base(toy, registry, monkeypatch, tmp_path):
    toy.set(base={"image": registry.upload(toy.base, "base:1", "--preserve-digests")})
    digest = toy.build().digest
    monkeypatch.setenv("DAYZERO_CACHE", str(tmp_path / "empty"))
    toy.run("build", "--offline", code=3)
    monkeypatch.setenv("DAYZERO_MIRROR", str(toy.folder / "base"))
    assert toy.build("--offline", "--out", "whole").digest == digest


def test_credential_helpers_and_docker_hubs_many_names(tmp_path, monkeypatch):
    helper = f"""#!/bin/sh
read server
[ "$server" = https://index.docker.io/v1/ ] || {{ echo credentials not found in native keychain; exit 1; }}
echo '{{"Username": "{USER}", "Secret": "from-helper"}}'
"""
    config = {
        "credsStore": "test",
        "auths": {"https://quay.example/v1/": {"auth": BASIC}, "ghcr.example/team": {"auth": BASIC}},
    }
    write_files(tmp_path, {"bin/docker-credential-test": helper, "docker/config.json": json.dumps(config)})
    (tmp_path / "bin/docker-credential-test").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}")
    assert find_credentials("docker.io", "a/b") == Credentials(USER, "from-helper")
    assert (
        find_credentials("quay.example", "a")
        == find_credentials("ghcr.example", "team/x")
        == Credentials(USER, PASSWORD)
    )
    assert find_credentials("ghcr.example", "teammate/x") is None


def test_credentials_from_the_environment_are_for_one_host(monkeypatch):
    for name, value in {"": "one.example", "_USER": USER, "_PASSWORD": PASSWORD}.items():
        monkeypatch.setenv(f"DAYZERO_REGISTRY{name}", value)
    assert find_credentials("one.example", "a") == Credentials(USER, PASSWORD)
    assert find_credentials("two.example", "a") is None


@pytest.mark.parametrize(
    ("text", "whole"),
    [
        ("ubuntu", "docker.io/library/ubuntu"),
        ("lmsysorg/sglang:v0.5.14", "docker.io/lmsysorg/sglang:v0.5.14"),
        ("localhost:5000/a/b:c", "localhost:5000/a/b:c"),
        ("[::1]:5000/a", "[::1]:5000/a"),
        ("docker://h.example/a:b@sha256:" + "0" * 64, "h.example/a:b@sha256:" + "0" * 64),
    ],
)
def test_references(text, whole):
    assert str(parse_reference(text)) == whole


@pytest.mark.parametrize(
    "text", ["", "A/b", "a:b c", "a@sha256:12", "h.example/../x", "oci:", "me:hunter2@h.example/a"]
)
def test_malformed_references(text):
    with pytest.raises(BadInput) as raised:
        parse_reference(text)
    assert "hunter2" not in raised.value.message
