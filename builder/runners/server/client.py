"""sglang's HTTP API, with each streamed reply timed."""

import json
import os
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import Any

import requests

from builder.runners.server.timeouts import HEALTH_SECONDS, REQUEST_SECONDS
from builder.support import http
from builder.support.errors import CheckFailed, Unavailable
from builder.support.secrets import redact
from builder.support.settings import connect_timeout

_TOKEN_COUNT = re.compile(rb'"completion_tokens": ?(\d+)')
# A report gets these and no more: the rest of /server_info includes the API key.
_REPORTED_SETTINGS = re.compile(
    r"model_path|version|device|[tde]p_size|kv_cache_dtype|quantization|context_length|speculative_(algorithm|num_\w+|eagle_topk)"
)


class RequestFailed(CheckFailed):
    pass


@dataclass(frozen=True)
class Reply:
    text: str
    meta: Mapping[str, Any]
    started: float
    chunks: tuple[tuple[float, int], ...]  # when each arrived, and the server's count of tokens so far

    @property
    def tokens(self) -> int:
        return self.chunks[-1][1]

    @property
    def time_to_first_token(self) -> float:
        return self.chunks[0][0] - self.started

    @property
    def decode_seconds(self) -> float:
        return self.chunks[-1][0] - self.chunks[0][0]

    @property
    def decode_rate(self) -> float | None:
        return (self.tokens - self.chunks[0][1]) / self.decode_seconds if self.decode_seconds else None

    def token_gaps(self) -> list[float]:
        """One for each token after the first chunk; under speculation a chunk's wait is shared by its tokens."""
        pairs = zip(self.chunks, self.chunks[1:], strict=False)
        return [(time - earlier) / (count - had) for (earlier, had), (time, count) in pairs for _ in range(count - had)]


def request_body(prompt: str | list[int], max_tokens: int, *, to_the_end: bool = False) -> bytes:
    sampling = {"temperature": 0, "max_new_tokens": max_tokens, "ignore_eos": to_the_end}
    return json.dumps(
        {"text" if isinstance(prompt, str) else "input_ids": prompt, "sampling_params": sampling, "stream": True}
    ).encode()


def _reply_from(events: list[bytes], chunks: list[tuple[float, int]], started: float, *, is_done: bool) -> Reply:
    try:
        parsed = [json.loads(event) for event in events]
        if parsed and "error" in parsed[-1]:
            raise RequestFailed(f"the server reported: {str(parsed[-1]['error'])[:200]}")
        if not (is_done and chunks and (reason := parsed[-1]["meta_info"].get("finish_reason"))):
            raise RequestFailed("the stream was cut before its end")
        if isinstance(reason, dict) and reason.get("type") == "abort":
            raise RequestFailed(f"the server aborted the request: {reason.get('message')}")
        text = "".join(event.get("text", "") for event in parsed)
        return Reply(text, parsed[-1]["meta_info"], started, tuple(chunks))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise RequestFailed("the stream is not in sglang's format") from error


class Server:
    def __init__(self, url: str, request_timeout: float = REQUEST_SECONDS, key: str | None = None) -> None:
        """`patience` is the longest that one request may take, in seconds."""
        self.host = http.host_of(url)
        self.url = url.rstrip("/").removesuffix("/v1")
        self.request_timeout = request_timeout
        self.key = key or os.environ.get("DAYZERO_API_KEY")
        self._info: dict[str, Any] | None = None

    def _send(self, method: str, path: str, seconds: float, **options: Any) -> requests.Response:
        headers = {"Content-Type": "application/json", "Connection": "close"}
        if self.key:
            headers["Authorization"] = f"Bearer {self.key}"
        return http.send_once(
            http.new_session(),
            method,
            self.url + path,
            headers=headers,
            timeout=(connect_timeout(), seconds),
            **options,
        )

    def health(self) -> int | None:
        """The status of /health, or None when nothing answers."""
        try:
            return self._send("GET", "/health", min(self.request_timeout, HEALTH_SECONDS)).status_code
        except http.Interrupted:
            return None

    def info(self) -> dict[str, Any]:
        if self._info is None:
            try:
                response = self._send("GET", "/server_info", self.request_timeout)
                if response.status_code == 404:  # its name before 0.5.6
                    response = self._send("GET", "/get_server_info", self.request_timeout)
                response.raise_for_status()
                self._info = dict(response.json())
            except (http.Interrupted, requests.RequestException, ValueError, TypeError) as error:
                raise RequestFailed(
                    f"/server_info failed: {redact(str(error))}", hint="a server with an API key needs DAYZERO_API_KEY"
                ) from error
        return self._info

    def is_on_cpu(self) -> bool:
        return self.info().get("device") == "cpu"

    def settings(self) -> dict[str, Any]:
        return {name: value for name, value in self.info().items() if _REPORTED_SETTINGS.fullmatch(name)}

    def tokenize(self, text: str, *, special_tokens: bool = False) -> list[int]:
        try:
            body = json.dumps({"prompt": text, "add_special_tokens": special_tokens})
            response = self._send("POST", "/v1/tokenize", self.request_timeout, data=body)
            response.raise_for_status()
            return list(map(int, response.json()["tokens"]))
        except (http.Interrupted, requests.RequestException, ValueError, KeyError, TypeError) as error:
            raise RequestFailed(
                f"/v1/tokenize failed: {redact(str(error))}", hint="a server with no tokenizer takes --prompts random"
            ) from error

    def flush_cache(self) -> None:
        for _ in range(20):  # it is refused while the last requests are still being put away
            try:
                if self._send("POST", "/flush_cache", self.request_timeout).status_code == 200:
                    return
            except http.Interrupted as error:
                raise RequestFailed("the server no longer answers", hint="read its log") from error
            time.sleep(0.25)
        raise Unavailable("the server would not flush its prefix cache", hint="stop its other clients")

    def abandon(self, body: bytes, pieces: int) -> None:
        """Hang up on a request after so many pieces of its reply, as a user does who presses stop."""
        with self.post("/generate", body) as response:
            for _ in islice(response.iter_content(None), pieces):
                pass

    @contextmanager
    def post(self, path: str, body: bytes) -> Iterator[requests.Response]:
        """The response, before its body is read."""
        try:
            with self._send("POST", path, self.request_timeout, data=body, stream=True) as response:
                if response.status_code != 200:
                    raise RequestFailed(f"{path} answered HTTP {response.status_code}: {response.text[:200]}")
                yield response
        except (http.Interrupted, requests.RequestException) as error:
            is_hang = "timed out" in str(error).lower()
            raise RequestFailed(
                f"no answer within {self.request_timeout:g} s: the server hangs" if is_hang else "the stream was cut"
            ) from error

    def generate(self, body: bytes) -> Reply:
        is_incremental = bool(self.info().get("incremental_streaming_output"))
        started = time.perf_counter()
        rest = b""
        is_done = False
        chunks: list[tuple[float, int]] = []
        events: list[bytes] = []
        with self.post("/generate", body) as response:
            for data in response.iter_content(None):
                now = time.perf_counter()
                if now - started > self.request_timeout:
                    raise RequestFailed(f"no whole answer within {self.request_timeout:g} s")
                *lines, rest = (rest + data).split(b"\n")
                for event in (line[5:].strip() for line in lines if line.startswith(b"data:")):
                    is_done = event == b"[DONE]"
                    if not is_done:
                        # Each event repeats all the text so far, so only the last is worth parsing.
                        events[len(events) if is_incremental else 0 :] = [event]
                    if (count := _TOKEN_COUNT.search(event)) and int(count[1]) > (chunks[-1][1] if chunks else 0):
                        chunks.append((now, int(count[1])))
        return _reply_from(events, chunks, started, is_done=is_done)
