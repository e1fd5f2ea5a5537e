import email.utils
import random
import socket
import time

import pytest

from builder.oci.model import Descriptor
from builder.oci.push import Pusher
from builder.oci.reference import parse_reference
from builder.support import http
from builder.support.errors import Unavailable
from tests.helpers.servers import serving

pytestmark = pytest.mark.quick

DATA = random.Random(0).randbytes(5_000_000)


@pytest.fixture
def waits(monkeypatch):
    asked = []
    monkeypatch.setattr("builder.support.http.time.sleep", asked.append)
    return asked


class BrokenLine:
    """Uploads as the distribution spec has them, over a line that breaks after some bytes of each request."""

    def __init__(self, most, keeps=True):
        self.most, self.keeps, self.held, self.received, self.finished = most, keeps, b"", 0, None

    def __call__(self, request):
        if request.command == "POST":
            self.held = b""
        elif request.command == "PATCH":
            size, start = int(request.headers["Content-Length"]), len(self.held)
            if request.headers.get("Content-Range", f"0-{size - 1}") != f"{start}-{start + size - 1}":
                return request.reply(416)
            part = request.rfile.read(min(size, self.most))
            self.received += len(part)
            self.held += part if self.keeps or len(part) == size else b""
            if len(part) < size:
                request.close_connection = True
                return request.connection.shutdown(socket.SHUT_RDWR)
        elif request.command == "PUT":
            self.finished = self.held
        status = {"HEAD": 404, "POST": 202, "PATCH": 202, "PUT": 201, "GET": 204}[request.command]
        where = {"Location": "/v2/image/blobs/uploads/1", "Range": f"0-{max(len(self.held) - 1, 0)}"}
        request.reply(200 if request.path == "/v2/" else status, headers=where)


def upload(line, context):
    with serving(lambda request: line(request)) as host:
        chunks = [DATA[start : start + 300_000] for start in range(0, len(DATA), 300_000)]
        Pusher(parse_reference(f"{host}/image"), context).send_blob(Descriptor.of("", DATA), lambda: chunks)


@pytest.mark.parametrize("most", [4_999_999, 3_000_000, 400_001])
def test_an_upload_goes_on_where_it_broke_for_as_long_as_it_gains(context, waits, most):
    upload(line := BrokenLine(most), context)
    assert line.finished == DATA
    assert line.received == len(DATA)


def test_an_upload_that_gains_nothing_is_given_up(context, waits):
    with pytest.raises(Unavailable, match="cannot reach"):
        upload(line := BrokenLine(1000, keeps=False), context)
    assert (line.finished, line.received) == (None, http.ATTEMPTS * 1000)


def test_an_upload_that_outlasts_its_token_is_closed_with_a_new_one(context, waits):
    line = BrokenLine(len(DATA))
    valid = [0]

    def registry(request):
        if request.path.startswith("/token"):
            return request.reply(200, {"token": str(valid[0])})
        if request.headers.get("Authorization") != f"Bearer {valid[0]}":
            request.body()
            return request.reply(401, headers={"WWW-Authenticate": 'Bearer realm="/token"'})
        if request.command == "GET" and request.path != "/v2/":
            return request.reply(404)  # like many, it cannot say how far an upload has come
        valid[0] += request.command == "PATCH"
        return line(request)

    upload(registry, context)
    assert (line.finished, line.received) == (DATA, len(DATA))


def download_after(statuses, headers):
    with serving(lambda request: request.reply(statuses.pop(0) if statuses else 200, b"ok", headers)) as host:
        return http.download(f"http://{host}/", 10)


@pytest.mark.parametrize("header", [{}, {"Retry-After": "soon"}, {"Retry-After": "²"}])
def test_waits_double_unless_the_server_names_one(waits, header):
    assert download_after([429, 500, 502, 503], header) == b"ok"
    assert waits == [0.1, 0.2, 0.4, 0.8]


def test_retry_after_is_obeyed_as_seconds_or_a_date_up_to_a_limit(waits, monkeypatch):
    monkeypatch.setattr("builder.support.http.time.time", lambda: 1_800_000_000)
    download_after([429], {"Retry-After": "7"})
    download_after([503], {"Retry-After": email.utils.formatdate(time.time() + 30, usegmt=True)})
    with pytest.raises(Unavailable, match="a wait of 3600 s"):
        download_after([429], {"Retry-After": "3600"})
    assert waits == [7, 30]
