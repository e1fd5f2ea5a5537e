"""Private authorities, proxies and logins, for dayzero and for the cosign that it runs."""

import os
import shutil
from pathlib import Path

import pytest

from builder.oci.reference import parse_reference
from builder.oci.registry import RegistryStore
from builder.support.errors import Unavailable
from tests.helpers.proxy import tunnelling_proxy
from tests.helpers.registry import BASIC, BEHIND_PROXY, PASSWORD, USER, log_in, real_registry, tls_in
from tests.helpers.repos import read_files
from tests.helpers.servers import serving
from tests.helpers.tools import sh, tool


@pytest.fixture(autouse=True)
def plain_machine(tmp_path, monkeypatch):
    for name in list(os.environ):
        if name.upper().endswith(("_PROXY", "_CA_BUNDLE")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))


@pytest.fixture
def key_pair(monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(tool('cosign')).parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("COSIGN_PASSWORD", "")
    sh("cosign", "generate-key-pair")


def certs_d(host):
    folder = Path.home() / ".config/containers/certs.d" / host
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def sign_and_verify(toy, name):
    published = toy.run("publish", name, "--candidate", "--key=cosign.key", "--no-transparency-log", "--json")
    verified = toy.run("verify", published.json["ref"], "--key=cosign.pub", "--no-transparency-log", "--json")
    assert {check["name"]: check["result"] for check in verified.json["checks"]}["signature"] == "pass"
    return published.out + published.err + verified.out + verified.err


@pytest.mark.parametrize(("authority", "login"), [("certs.d", "environment"), ("variable", "podman")])
def test_cosign_gets_the_authority_and_the_login_that_the_push_used(
    toy, key_pair, tmp_path, monkeypatch, authority, login
):
    toy.build()
    with real_registry(tmp_path / "registry", "token", tls=True) as registry:
        if authority == "certs.d":
            shutil.copy(registry.folder / "ca.crt", certs_d(registry.host))
        else:
            monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(registry.folder / "ca.crt"))
        if login == "environment":
            for name, value in {"": registry.host, "_USER": USER, "_PASSWORD": PASSWORD}.items():
                monkeypatch.setenv(f"DAYZERO_REGISTRY{name}", value)
        else:
            log_in(tmp_path / "podman", registry.host)
            monkeypatch.setenv("REGISTRY_AUTH_FILE", str(tmp_path / "podman/config.json"))
        said = sign_and_verify(toy, f"{registry.host}/team/image")
    written = said.encode() + b"".join(path.read_bytes() for path in (tmp_path / "cache").rglob("*") if path.is_file())
    assert PASSWORD.encode() not in written and BASIC.encode() not in written


def test_the_login_stays_away_from_a_signature_store_on_another_host(toy, key_pair, tmp_path, monkeypatch):
    toy.build()
    logins = []

    def store(request):
        logins.append(request.headers.get("Authorization"))
        request.reply(401, headers={"WWW-Authenticate": 'Basic realm="store"'})

    with real_registry(tmp_path / "registry", "basic") as registry, serving(store) as elsewhere:
        log_in(tmp_path / "docker", registry.host)
        monkeypatch.setenv("COSIGN_REPOSITORY", f"{elsewhere}/signatures")
        toy.run("publish", f"{registry.host}/image", "--candidate", "--key=cosign.key", "--no-transparency-log", code=3)
    assert set(logins) == {None}


def test_every_file_of_certs_d_adds_to_the_usual_authorities(tmp_path, monkeypatch, context):
    """A registry with a private authority often redirects to storage with a public one."""
    public, private = tls_in(tmp_path / "public"), tls_in(tmp_path / "private")
    tls_in(tmp_path / "retired")
    with serving(lambda request: request.reply(200, {"tags": ["1"]}), tls=public) as storage:

        def redirect(request):
            request.reply(200 if request.path == "/v2/" else 307, headers={"Location": f"https://{storage}/"})

        def ask():
            return RegistryStore(parse_reference(f"{BEHIND_PROXY}/image"), context).list_tags()

        with (
            serving(redirect, tls=private) as host,
            tunnelling_proxy({f"{BEHIND_PROXY}:443": host, storage: storage}, "me:word") as proxy,
        ):
            monkeypatch.setenv("HTTPS_PROXY", f"http://me:word@{proxy}")
            (certs_d(BEHIND_PROXY) / "2025.crt").write_text((tmp_path / "retired/ca.crt").read_text().strip())
            (certs_d(BEHIND_PROXY) / "2026.crt").write_text(
                (tmp_path / "private/ca.crt").read_text(), "utf-8-sig", newline="\r\n"
            )
            with pytest.raises(Unavailable, match="cannot trust"):
                ask()
            monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(tmp_path / "public/ca.crt"))
            assert ask() == ["1"]


@pytest.mark.parametrize("content", [None, "", "<html>Please log in</html>"])
@pytest.mark.parametrize("place", ["variable", "certs.d"])
def test_an_authority_that_cannot_be_read_is_named(toy, tmp_path, monkeypatch, place, content):
    toy.build()
    with real_registry(tmp_path / "registry", tls=True) as registry:
        path = certs_d(registry.host) / "ca.crt" if place == "certs.d" else tmp_path / "ca.crt"
        path.symlink_to("gone") if content is None else path.write_text(content)
        if place == "variable":
            monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(path))
        assert str(path) in toy.run("publish", f"{registry.host}/image", "--candidate", code=2).err


def test_a_release_goes_through_a_proxy_whose_password_is_never_shown(toy, key_pair, tmp_path, monkeypatch):
    toy.build()
    with (
        real_registry(tmp_path / "registry", "basic", tls=True) as registry,
        tunnelling_proxy({f"{BEHIND_PROXY}:443": registry.host}, "me:open-sesame") as proxy,
    ):
        log_in(tmp_path / "docker", BEHIND_PROXY)
        shutil.copy(registry.folder / "ca.crt", certs_d(BEHIND_PROXY))
        monkeypatch.setenv("HTTPS_PROXY", f"http://me:open-barley@{proxy}")
        refused = toy.run("publish", f"{BEHIND_PROXY}/image", "--candidate", code=3).err
        assert "407" in refused and "HTTPS_PROXY" in refused and "barley" not in refused
        assert not read_files(registry.folder / "data")
        monkeypatch.setenv("HTTPS_PROXY", f"http://me:open-sesame@{proxy}")
        assert "sesame" not in sign_and_verify(toy, f"{BEHIND_PROXY}/image:1")
        assert registry.inspect("image:1-candidate")["Labels"]["dayzero.kind"] == "complete"
