"""`chat`: the route that users call, with the chat template and the profile's parsers."""

import json
import re
from collections.abc import Mapping

from builder.gate import prompts
from builder.runners.server.chat import ChatReply, chat
from builder.runners.server.client import RequestFailed, Server
from builder.support.verdicts import Check, judged

QUESTION = "What is the capital of France?"
ANSWER = "Paris"
TOOL_QUESTION = "What is the weather in Lisbon right now? Use the tool."
TOOL_NAME = "get_weather"
CITY = "Lisbon"
_TOOL = {
    "type": "function",
    "function": {
        "name": TOOL_NAME,
        "description": "Get the current weather in a city.",
        "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
    },
}
_MOST_TOKENS = 4096  # room to think
_MARKUP = re.compile(r"</?(\w+:)?(think|tool_call)>")
# Templates have one of two names for this switch, and ignore the other.
_THINKING = {"chat_template_kwargs": {"thinking": True, "enable_thinking": True}}
# Some models think only when given an effort, and others refuse an effort that they do not know.
_EFFORT = {"reasoning_effort": "high"}


def _separates_reasoning(server: Server) -> bool:
    """A parser such as minimax-append-think leaves the reasoning in the content on purpose."""
    parser = server.info().get("reasoning_parser")
    return bool(parser) and "append-think" not in str(parser)


def _ask(server: Server, question: str, options: Mapping[str, object], stream: bool) -> ChatReply:
    room = server.info().get("max_req_input_len") or 2 * _MOST_TOKENS
    return chat(
        server, question, {"temperature": 0, "max_tokens": min(_MOST_TOKENS, room // 4), **options}, stream=stream
    )


def _fault_in_answer(server: Server, stream: bool) -> str | None:
    reasons = _separates_reasoning(server)
    reply = _ask(server, QUESTION, _THINKING if reasons else {}, stream)
    if reasons and (markup := _MARKUP.search(reply.content)):
        return f"the reasoning parser left {markup[0]} in the content"
    if reasons and not reply.reasoning.strip():
        reply = _ask(server, QUESTION, {**_THINKING, **_EFFORT}, stream)
    if reasons and not reply.reasoning.strip():
        return f"the reasoning parser found no reasoning in {reply.content[:60]!r}"
    if reasons and not reply.content.strip():
        return "the reasoning parser took the whole reply for reasoning"
    if reply.finish_reason != "stop":
        return f"the answer did not end by itself (finish_reason {reply.finish_reason}): {reply.content[-60:]!r}"
    return prompts.wrong_answer(reply.content, ANSWER)


def _fault_in_tool_call(server: Server, stream: bool) -> str | None:
    # Any other tool_choice would force JSON on the model, and pass the parser by.
    reply = _ask(server, TOOL_QUESTION, {"tools": [_TOOL], "tool_choice": "auto"}, stream)
    if not reply.tool_calls:
        return f"the tool-call parser found no call in {(reply.content or reply.reasoning)[-100:]!r}"
    name, arguments = reply.tool_calls[0]
    try:
        city = json.loads(arguments)["city"]
    except (ValueError, KeyError, TypeError):
        city = None
    if name != TOOL_NAME or CITY.lower() not in str(city).lower():
        return f"expected a call of {TOOL_NAME} for {CITY}, got {name[:60]}({arguments[:100]})"
    if reply.finish_reason != "tool_calls":
        return f"a tool call ended with finish_reason {reply.finish_reason}"
    return None


def check_chat(name: str, server: Server) -> Check:
    parts = {"an answer with reasoning" if _separates_reasoning(server) else "an answer": _fault_in_answer}
    if server.info().get("tool_call_parser"):
        parts["a tool call"] = _fault_in_tool_call
    faults = []
    for how, stream in (("not streamed", False), ("streamed", True)):
        try:
            found = [fault_in(server, stream) for fault_in in parts.values()]
        except RequestFailed as error:
            faults.append(f"{how}: {error.message}")
            break
        faults += [f"{how}: {fault}" for fault in found if fault]
    return judged(name, not faults, "; ".join(faults) or f"{' and '.join(parts)} came right, streamed and not")
