"""The one door for HTTP: time limits, retries and errors that name the host."""

import ipaddress
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

import requests
from urllib3.exceptions import InvalidHeader, MaxRetryError
from urllib3.util import Retry

from builder import __version__
from builder.support.authorities import named_bundle
from builder.support.errors import BadInput, NotFound, Unavailable
from builder.support.files import CHUNK_SIZE
from builder.support.secrets import redact, redact_userinfo
from builder.support.settings import connect_timeout, stall_timeout

ATTEMPTS = 6
LONGEST_WAIT_SECONDS = 120
RETRIED_STATUSES = frozenset({408, 429, 500, 502, 503, 504})
_RETRY = Retry(
    total=ATTEMPTS - 1,
    status_forcelist=RETRIED_STATUSES,
    allowed_methods=None,  # callers say which of their requests can be repeated
    backoff_factor=0.1,
    respect_retry_after_header=False,  # or a 413 would be repeated too; `_wait` respects it
)


class Interrupted(Unavailable):
    """The connection broke or stalled; the same request may yet succeed."""


def host_of(url: str) -> str:
    """The host, with its port."""
    try:
        parts = urlsplit(redact_userinfo(url))
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            parts.hostname.encode("idna")
            return parts.netloc
    except ValueError:
        pass
    raise BadInput(f"{redact(url)!r} is not a URL", hint="write it like http://127.0.0.1:30000")


def is_loopback(netloc: str) -> bool:
    host = ""
    try:
        host = urlsplit(f"//{netloc}").hostname or ""
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def new_session() -> requests.Session:
    session = requests.Session()
    session.headers.update({"User-Agent": f"dayzero/{__version__}", "Accept-Encoding": "identity"})
    return session


def _root_cause(error: BaseException) -> str:
    seen = error
    while (deeper := seen.__cause__ or seen.__context__) is not None:
        seen = deeper
    return redact(getattr(seen, "strerror", None) or str(seen) or type(seen).__name__)


def send_once(session: requests.Session, method: str, url: str, **options: Any) -> requests.Response:
    host = host_of(url)
    options.setdefault("timeout", (connect_timeout(), stall_timeout()))
    if is_loopback(host):
        options.setdefault("proxies", {"http": "", "https": "", "all": ""})
    if url.startswith("https:") and "verify" not in options:
        named_bundle()  # for its errors, which name the file
    try:
        return session.request(method, url, **options)
    except requests.exceptions.ProxyError as error:
        raise Interrupted(
            f"cannot reach {host} through the proxy: {_root_cause(error)}",
            hint="check HTTPS_PROXY and its login, or add the host to NO_PROXY",
        ) from error
    except requests.exceptions.SSLError as error:
        if "CERTIFICATE" not in str(error).upper():
            raise Interrupted(f"cannot reach {host}: {_root_cause(error)}") from error
        raise Unavailable(
            f"cannot trust {host}: {_root_cause(error)}",
            hint="for a private CA, set REQUESTS_CA_BUNDLE to its certificate file",
        ) from error
    except requests.RequestException as error:
        raise Interrupted(f"cannot reach {host}: {_root_cause(error)}") from error


def _wait(usual: float, response: requests.Response | None) -> None:
    seconds = usual
    with suppress(InvalidHeader):  # without a usable Retry-After, the usual wait stands
        if response is not None and (asked := response.headers.get("Retry-After")):
            seconds = _RETRY.parse_retry_after(asked)
    if seconds > LONGEST_WAIT_SECONDS:
        raise Unavailable(f"the server asks for a wait of {seconds:.0f} s", hint="run the command again later")
    time.sleep(seconds)


def wait_before_retry(attempt: int, response: requests.Response | None = None) -> None:
    """For a transfer that is resumed, which is no repeat of the same request."""
    _wait(_RETRY.backoff_factor * 2**attempt, response)


def send(
    session: requests.Session, method: str, url: str, *, answered_before: bool = False, **options: Any
) -> requests.Response:
    """Send a repeatable request. A host that has never answered is given up at the first failure."""
    if not answered_before:
        options.setdefault("timeout", (connect_timeout(), connect_timeout()))
    # An adapter with this policy would not repeat a request whose body breaks off, so it is driven from here.
    retry = _RETRY
    while True:
        response = None
        broke = None
        try:
            response = send_once(session, method, url, **options)
            if not retry.is_retry(method, response.status_code):
                return response
        except Interrupted as error:
            if not answered_before and not _was_reset(error):
                raise
            broke = error
        try:
            retry = retry.increment(method, error=broke)
        except MaxRetryError:
            if response is None:
                raise broke or Interrupted(f"cannot reach {host_of(url)}") from None
            return response
        if response is not None:
            response.close()
        _wait(retry.get_backoff_time() or retry.backoff_factor, response)  # urllib3 would not wait the first time


def _was_reset(error: Interrupted) -> bool:
    return "Connection aborted" in str(error.__cause__)


def body_chunks(response: requests.Response) -> Iterator[bytes]:
    with response:
        try:
            yield from response.iter_content(CHUNK_SIZE)
        except requests.RequestException as error:
            raise Interrupted(f"the download of {redact(response.url)} broke: {_root_cause(error)}") from error


def read_body(response: requests.Response, limit: int) -> bytes:
    body = bytearray()
    for chunk in body_chunks(response):
        body += chunk
        if len(body) > limit:
            raise Unavailable(f"{redact(response.url)} sent more than the {limit} bytes allowed for it")
    return bytes(body)


def download(url: str, limit: int, headers: dict[str, str] | None = None) -> bytes:
    with new_session() as session:
        response = send(session, "GET", url, stream=True, headers=headers)
        if response.status_code != 200:
            kind = NotFound if response.status_code == 404 else Unavailable
            raise kind(f"{redact(url)} answered HTTP {response.status_code}")
        return read_body(response, limit)
