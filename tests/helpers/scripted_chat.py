"""Answers to the gate's two chat questions, in the form of sglang's /v1/chat/completions."""

import json

_CALL = {"name": "get_weather", "arguments": '{"city": "Lisbon"}'}


def is_the_gates(body):
    return "stream" in body and any(word in str(body["messages"]) for word in ("capital of France", "in Lisbon"))


def _message(body, fault):
    if "tools" in body and fault == "call-left-in-content":
        return {"content": f"<tool_call>{json.dumps(_CALL)}</tool_call>"}, "stop"
    if "tools" in body:
        return {"tool_calls": [{"index": 0, "function": _CALL}]}, "tool_calls"
    if fault == "reasoning-left-in-content":
        return {"content": "I know this.</think>Paris."}, "stop"
    if fault == "all-is-reasoning":
        return {"reasoning_content": "I know this. Paris."}, "stop"
    if fault == "thinks-only-with-effort" and "reasoning_effort" not in body:
        return {"content": "Paris."}, "stop"
    return {"reasoning_content": "I know this.", "content": "Paris."}, "length" if fault == "no-end" else "stop"


def _deltas(message, fault):
    for field in ("reasoning_content", "content"):
        yield from ({field: character} for character in message.get(field, ""))
    for call in message.get("tool_calls", ()):
        name, arguments = call["function"].values()
        yield {"tool_calls": [{"index": 0, "function": {"name": name, "arguments": ""}}]}
        for character in arguments[:-1] if fault == "streamed-call-is-cut" else arguments:
            yield {"tool_calls": [{"index": 0, "function": {"name": None, "arguments": character}}]}


def chat_response(body, fault=""):
    """The whole body, streamed or not."""
    message, reason = _message(body, fault)
    if not body["stream"]:
        return json.dumps({"choices": [{"message": message, "finish_reason": reason}]}).encode()
    choices = [*({"delta": delta} for delta in _deltas(message, fault)), {"delta": {}, "finish_reason": reason}]
    events = [*(json.dumps({"choices": [choice]}) for choice in choices), "[DONE]"]
    return "".join(f"data: {event}\n\n" for event in events).encode()
