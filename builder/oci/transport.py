"""Authenticated requests to one repository of a registry."""

import base64
import os
import re
import threading
from collections.abc import Iterator
from typing import Any
from urllib.parse import urljoin, urlsplit

import requests

from builder.oci.credentials import IDENTITY_TOKEN_USER, Credentials, find_credentials
from builder.oci.model import MAX_DOCUMENT_SIZE
from builder.oci.reference import DOCKER_HUB
from builder.support import http
from builder.support.authorities import bundle_for
from builder.support.cache import Cache
from builder.support.errors import NotFound, Unavailable
from builder.support.files import parse_json_object
from builder.support.secrets import redact

_CHALLENGE_FIELD = re.compile(r'(\w+)=(?:"([^"]*)"|([^,\s]*))')
_MOST_TAG_PAGES = 1000
_RENEWALS = 4


def _basic(credentials: Credentials) -> str:
    return "Basic " + base64.b64encode(f"{credentials.username}:{credentials.secret}".encode()).decode()


def _keep_our_header(request: requests.PreparedRequest) -> requests.PreparedRequest:
    """As `auth`, this stops requests from replacing our Authorization with one from ~/.netrc."""
    return request


class Transport:
    def __init__(self, registry: str, repository: str, scopes: tuple[str, ...], cache: Cache) -> None:
        self.registry = registry
        self.repository = repository
        self._scopes = scopes
        self._cache = cache
        self._session = http.new_session()
        self._session.auth = _keep_our_header
        self._origin: str | None = None
        self._authorization: str | None = None
        self._lock = threading.RLock()
        self._tls: dict[str, Any] = {}

    def url(self, path: str) -> str:
        return f"{self._connect()}/v2/{self.repository}/{path}"

    def _connect(self) -> str:
        with self._lock:
            if self._origin is None:
                host = "registry-1.docker.io" if self.registry == DOCKER_HUB else self.registry
                origin = f"http://{host}" if http.is_loopback(host) else f"https://{host}"
                response = self._ping(origin)
                if response.status_code == 400 and origin.startswith("http:"):  # it speaks TLS
                    origin = f"https://{host}"
                    response = self._ping(origin)
                if response.status_code == 401:
                    self._authenticate(response)
                self._origin = origin
            return self._origin

    def _ping(self, origin: str) -> requests.Response:
        if origin.startswith("https:") and (bundle := bundle_for(self.registry, self._cache)):
            self._tls = {"verify": os.fspath(bundle)}
        return http.send(self._session, "GET", f"{origin}/v2/", **self._tls)

    def request(self, method: str, url: str, *, repeatable: bool = True, **options: Any) -> requests.Response:
        """Send, renewing the token when it has expired. Only the registry's own origin gets credentials."""
        is_ours = urlsplit(url)[:2] == urlsplit(self._connect())[:2]
        headers = dict(options.pop("headers", {}))
        options.update(self._tls)
        for _ in range(_RENEWALS):
            used = self._authorization
            if is_ours and used:
                headers["Authorization"] = used
            if repeatable:
                response = http.send(self._session, method, url, answered_before=True, headers=headers, **options)
            else:
                response = http.send_once(self._session, method, url, headers=headers, **options)
            if response.status_code != 401 or urlsplit(response.url)[:2] != urlsplit(self._connect())[:2]:
                break
            with self._lock:
                if self._authorization == used:
                    self._authenticate(response)
                if self._authorization == used or not repeatable:
                    break
        return response

    def _authenticate(self, response: requests.Response) -> None:
        challenge = response.headers.get("WWW-Authenticate", "")
        credentials = find_credentials(self.registry, self.repository)
        if challenge.lower().startswith("bearer"):
            fields = {name.lower(): quoted or bare for name, quoted, bare in _CHALLENGE_FIELD.findall(challenge)}
            realm = urljoin(response.url, fields.get("realm", ""))
            self._authorization = f"Bearer {self._fetch_token(realm, fields.get('service'), credentials)}"
        elif credentials:
            self._authorization = _basic(credentials)

    def _fetch_token(self, realm: str, service: str | None, credentials: Credentials | None) -> str:
        if not realm.startswith("https://") and not http.is_loopback(urlsplit(realm).netloc):
            raise Unavailable(f"{self.registry} asks for a login without TLS at {redact(realm)}")
        query = {"service": service, "scope": list(self._scopes)}
        options: dict[str, Any] = {"answered_before": self._origin is not None, **self._tls}
        if credentials and credentials.username == IDENTITY_TOKEN_USER:
            form = {
                "grant_type": "refresh_token",
                "refresh_token": credentials.secret,
                "client_id": "dayzero",
            }
            response = http.send(self._session, "POST", realm, data=query | form, allow_redirects=False, **options)
        else:
            headers = {"Authorization": _basic(credentials)} if credentials else {}
            response = http.send(self._session, "GET", realm, params=query, headers=headers, **options)
        self.expect(response, "logging in", 200)
        try:
            answer = response.json()
            return str(answer.get("token") or answer["access_token"])
        except (ValueError, KeyError, AttributeError) as error:
            raise Unavailable(f"the token service of {self.registry} sent no token") from error

    def pages(self, response: requests.Response, what: str, most: int, **options: Any) -> Iterator[bytes]:
        """The body of this answer, and of each that its Link header leads on to."""
        for _ in range(most):
            yield http.read_body(self.expect(response, f"asked for {what}", 200), MAX_DOCUMENT_SIZE)
            if "next" not in response.links:
                return
            response = self.request("GET", urljoin(response.url, response.links["next"]["url"]), **options)
        raise Unavailable(f"{self.registry}/{self.repository} lists {what} on over {most} pages")

    def list_tags(self) -> list[str]:
        first = self.request("GET", self.url("tags/list"), stream=True)
        name = f"the tags of {self.registry}/{self.repository}"
        tags: list[str] = []
        for page in self.pages(first, "its tags", _MOST_TAG_PAGES, stream=True):
            tags += map(str, parse_json_object(page, name, "run the command again").get("tags") or ())
        return tags

    def expect(self, response: requests.Response, doing: str, *statuses: int) -> requests.Response:
        status = response.status_code
        if status in statuses:
            return response
        try:
            details = [f"{error.get('code')}: {error.get('message')}" for error in response.json()["errors"]]
        except (ValueError, KeyError, TypeError, AttributeError, requests.RequestException):
            details = []
        message = f"{self.registry}/{self.repository} answered HTTP {status} when {doing}"
        if status in (401, 403):
            raise Unavailable(message, details=details, hint=f"check the name, or: docker login {self.registry}")
        if status == 404:
            raise NotFound(message, details=details, hint="check the image's name and tag")
        if status == 412:  # Harbor: an immutable tag, or a rule against unsigned or vulnerable images
            raise Unavailable(message, details=details, hint="a policy of the project forbids it; use one without")
        raise Unavailable(message, details=details, hint="run the command again; finished parts are kept")
