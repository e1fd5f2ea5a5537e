"""The real `registry` server on loopback, open or behind basic or token auth, with or without TLS."""

import base64
import contextlib
import datetime
import ipaddress
import json
import socket
import ssl
import subprocess
import time
import uuid
from urllib.parse import parse_qs, urlsplit

import bcrypt
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import padding, rsa

from tests.helpers.servers import serving
from tests.helpers.tools import free_port, skopeo, tool

USER, PASSWORD = "releaser", "correct-horse-battery"
BASIC = base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode()
BEHIND_PROXY = "registry.invalid"  # only `tunnelling_proxy` knows where it is


def _certificate(folder):
    key = rsa.generate_private_key(65537, 2048)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, f"test registry {uuid.uuid4()}")])
    now, day = datetime.datetime.now(datetime.timezone.utc), datetime.timedelta(days=1)
    hosts = map(x509.DNSName, ("localhost", BEHIND_PROXY))
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number(), now - day, now + day)
        .add_extension(
            x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1")), *hosts]),
            False,
        )
        .add_extension(x509.BasicConstraints(True, None), True)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    (folder / "ca.crt").write_bytes(certificate.public_bytes(pem))
    (folder / "key.pem").write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    return key, certificate


def tls_in(folder):
    """A server's TLS settings, with a new authority of its own in `folder/ca.crt`."""
    folder.mkdir(parents=True)
    _certificate(folder)
    return _tls_from(folder)


def _tls_from(folder):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(folder / "ca.crt", folder / "key.pem")
    return context


def _token_service(key, certificate, issued):
    def encode(data):
        return base64.urlsafe_b64encode(data).rstrip(b"=")

    def answer(request):
        query = parse_qs(request.body().decode() or urlsplit(request.path).query)
        if request.headers.get("Authorization") != f"Basic {BASIC}" and query.get("refresh_token") != [PASSWORD]:
            return request.reply(401)
        scopes = [scope.split(":") for scopes in query.get("scope", []) for scope in scopes.split()]
        now = int(time.time())
        claims = {
            "iss": "tests",
            "sub": USER,
            "aud": "registry",
            "jti": uuid.uuid4().hex,
            "iat": now,
            "nbf": now - 5,
            "exp": now + 300,
            "access": [{"type": kind, "name": name, "actions": actions.split(",")} for kind, name, actions in scopes],
        }
        chain = [base64.b64encode(certificate.public_bytes(serialization.Encoding.DER)).decode()]
        signed = b".".join(
            encode(json.dumps(part).encode()) for part in ({"typ": "JWT", "alg": "RS256", "x5c": chain}, claims)
        )
        issued.append((signed + b"." + encode(key.sign(signed, padding.PKCS1v15(), hashes.SHA256()))).decode())
        request.reply(200, {"token": issued[-1], "access_token": issued[-1]})

    return answer


class Registry:
    def __init__(self, folder):
        self.folder, self.host, self.tokens = folder, f"127.0.0.1:{free_port()}", []

    @property
    def log(self):
        return (self.folder / "log").read_text()

    def upload(self, source, name, *options):
        credentials = ["--dest-tls-verify=false", f"--dest-creds={USER}:{PASSWORD}"]
        skopeo("copy", "-q", *credentials, *options, source, f"docker://{self.host}/{name}")
        return f"{self.host}/{name}"

    def inspect(self, name, *options):
        credentials = ["--tls-verify=false", f"--creds={USER}:{PASSWORD}"]
        return json.loads(skopeo("inspect", *credentials, *options, f"docker://{self.host}/{name}"))

    def download(self, name, layout):
        credentials = ["--src-tls-verify=false", f"--src-creds={USER}:{PASSWORD}"]
        skopeo("copy", "-q", *credentials, f"docker://{self.host}/{name}", f"oci:{layout}:pulled")
        return layout


@contextlib.contextmanager
def real_registry(folder, auth=None, tls=False):
    folder.mkdir(parents=True)
    registry = Registry(folder)
    config = {
        "version": 0.1,
        "log": {"level": "error"},
        "storage": {"filesystem": {"rootdirectory": str(folder / "data")}, "delete": {"enabled": True}},
        "http": {"addr": registry.host, "secret": "tests", "relativeurls": True},
    }
    with contextlib.ExitStack() as stack:
        if tls or auth == "token":
            key, certificate = _certificate(folder)
        if tls:
            config["http"]["tls"] = {"certificate": str(folder / "ca.crt"), "key": str(folder / "key.pem")}
        if auth == "basic":
            (folder / "htpasswd").write_text(f"{USER}:{bcrypt.hashpw(PASSWORD.encode(), bcrypt.gensalt(4)).decode()}\n")
            config["auth"] = {"htpasswd": {"realm": "tests", "path": str(folder / "htpasswd")}}
        elif auth == "token":
            service = _token_service(key, certificate, registry.tokens)
            host = stack.enter_context(serving(service, tls=_tls_from(folder) if tls else None))
            realm = f"https://localhost:{host.partition(':')[2]}" if tls else f"http://{host}"
            settings = {"service": "registry", "issuer": "tests", "rootcertbundle": str(folder / "ca.crt")}
            config["auth"] = {"token": {"realm": f"{realm}/token", **settings}}
        (folder / "config.yml").write_text(json.dumps(config))
        log = stack.enter_context((folder / "log").open("w"))
        server = subprocess.Popen([tool("docker-registry"), "serve", folder / "config.yml"], stdout=log, stderr=log)
        stack.callback(server.wait)
        stack.callback(server.kill)
        wait_for_port(registry.host, server)
        yield registry


def wait_for_port(host, process):
    address, port = host.split(":")
    for _ in range(3000):
        with contextlib.suppress(OSError), socket.create_connection((address, int(port))):
            return
        assert process.poll() is None, "the server stopped"
        time.sleep(0.01)
    raise TimeoutError(host)


def log_in(config_folder, host, entry=None):
    config_folder.mkdir(parents=True, exist_ok=True)
    (config_folder / "config.json").write_text(json.dumps({"auths": {host: entry or {"auth": BASIC}}}))
