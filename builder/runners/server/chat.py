"""The chat route, streamed or not, with the same record for both."""

import time
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import msgspec
from msgspec import Struct

from builder.runners.server.client import RequestFailed, Server

_ROUTE = "/v1/chat/completions"


class ToolCall(NamedTuple):
    name: str
    arguments: str  # JSON


class ChatReply(NamedTuple):
    content: str
    reasoning: str
    tool_calls: list[ToolCall]
    finish_reason: str | None


class _Function(Struct):
    name: str | None = None
    arguments: str | None = None


class _Call(Struct):
    function: _Function
    index: int | None = None


class _Message(Struct):
    content: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[_Call] | None = None


class _Choice(Struct):
    message: _Message | None = None
    delta: _Message | None = None
    finish_reason: str | None = None


class _Response(Struct):
    choices: list[_Choice]


def _choices(data: bytes) -> list[_Choice]:
    try:
        return msgspec.json.decode(data, type=_Response).choices
    except msgspec.DecodeError as error:
        raise RequestFailed(f"{_ROUTE} answered {data[:200].decode(errors='replace')}") from error


def _streamed_choices(lines: Iterable[bytes], seconds: float) -> list[_Choice]:
    deadline = time.monotonic() + seconds
    choices: list[_Choice] = []
    for line in lines:
        if time.monotonic() > deadline:
            raise RequestFailed(f"no whole answer within {seconds:g} s")
        if not line.startswith(b"data:"):
            continue
        event = line.removeprefix(b"data:").strip()
        if event == b"[DONE]":
            return choices
        choices += _choices(event)
    raise RequestFailed("the stream was cut before its end")


def _joined(choices: list[_Choice]) -> ChatReply:
    messages = [choice.message or choice.delta or _Message() for choice in choices]
    calls: dict[int, ToolCall] = {}
    for choice, message in zip(choices, messages, strict=True):
        for place, call in enumerate(message.tool_calls or ()):
            # Only in a stream does the index say which call a piece belongs to.
            index = place if choice.message or call.index is None else call.index
            name, arguments = calls.get(index, ToolCall("", ""))
            calls[index] = ToolCall(name + (call.function.name or ""), arguments + (call.function.arguments or ""))
    reasons = [choice.finish_reason for choice in choices if choice.finish_reason]
    return ChatReply(
        content="".join(message.content or "" for message in messages),
        reasoning="".join(message.reasoning_content or "" for message in messages),
        tool_calls=list(calls.values()),
        finish_reason=reasons[-1] if reasons else None,
    )


def chat(server: Server, question: str, options: Mapping[str, object], *, stream: bool) -> ChatReply:
    """`options` are further fields of the request."""
    info = server.info()
    request = {
        "model": info.get("served_model_name") or info.get("model_path"),
        "messages": [{"role": "user", "content": question}],
        "stream": stream,
        **options,
    }
    with server.post(_ROUTE, msgspec.json.encode(request)) as response:
        if stream:
            return _joined(_streamed_choices(response.iter_lines(), server.request_timeout))
        return _joined(_choices(response.content))
