"""Sending events."""

import json
import os
import sys
import traceback
from dataclasses import asdict
from types import FrameType
from typing import NoReturn

from .events import CallSite, Event
from .state import in_sglang, state

Frames = list[tuple[FrameType, int]]  # each with its line, from the inside out
_sent: set[str] = set()
_channel = [1]


def open_channel(path: str) -> None:
    _channel[0] = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644)


def emit(event: Event) -> None:
    line = json.dumps({"event": type(event).__name__, **asdict(event)}, default=str)
    if line not in _sent:
        _sent.add(line)
        os.write(_channel[0], f"{line}\n".encode())


def leave(code: int = 0) -> NoReturn:
    """At once: sglang's own clean-up would wait for processes that were never started."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)


def callers() -> Frames:
    return list(traceback.walk_stack(sys._getframe(1)))


def frames_of(error: BaseException) -> Frames:
    return list(traceback.walk_tb(error.__traceback__))[::-1]


def call_site(frames: Frames) -> CallSite:
    guessed = any(id(frame) in state.guessed for frame, _ in frames)
    own = [(name, frame, line) for frame, line in frames if (name := in_sglang(frame.f_code.co_filename))]
    if not own:
        return CallSite(guessed=guessed)
    file, _, line = own[0]
    trail = list(dict.fromkeys(frame.f_code.co_name for _, frame, _ in reversed(own[:6])))
    return CallSite(file, line, trail, guessed)


def here() -> CallSite:
    return call_site(callers())


def in_a_line(error: BaseException, length: int = 300) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())[:length]
