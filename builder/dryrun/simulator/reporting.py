"""Sending events, and telling whose fault an error is."""

import dis
import json
import linecache
import os
import re
import sys
import traceback
from dataclasses import asdict
from types import FrameType
from typing import Any, NoReturn

from .events import CallSite, Error, ErrorKind, Event, Stage

_RULE_MAKERS = ("sglang", "transformers", "huggingface_hub", "compressed_tensors")


class CudaOnlyImport(ModuleNotFoundError):
    """A library that only NVIDIA's images have."""


class _State:
    job: dict[str, Any]
    stage: Stage = "set-up"
    role = "target"
    layer: str | None = None  # the innermost linear or MoE layer that is running
    channel = 1
    has_sampled_request = False
    sent: set[str]
    # The functions that took a branch on a value which only a GPU could have given.
    guessed: dict[int, FrameType]


state = _State()
state.sent = set()
state.guessed = {}


def open_channel(path: str) -> None:
    state.channel = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644)


def emit(event: Event) -> None:
    line = json.dumps({"event": type(event).__name__, **asdict(event)}, default=str)
    if line not in state.sent:
        state.sent.add(line)
        os.write(state.channel, f"{line}\n".encode())


def enter(stage: Stage) -> None:
    state.stage = stage


def leave(code: int = 0) -> NoReturn:
    """At once: sglang's own clean-up would wait for processes that were never started."""
    sys.stderr.flush()
    os._exit(code)


def in_sglang(filename: str) -> str | None:
    root = state.job["packages"].get("sglang", os.devnull)
    return "sglang" + filename[len(root) :] if filename.startswith(root + os.sep) else None


def callers() -> list[FrameType]:
    return [frame for frame, _ in traceback.walk_stack(sys._getframe(1))]


def call_site(frames: list[tuple[FrameType, int]]) -> CallSite:
    """The frames are listed from the inside out."""
    guessed = any(id(frame) in state.guessed for frame, _ in frames)
    own = [(name, frame, line) for frame, line in frames if (name := in_sglang(frame.f_code.co_filename))]
    if not own:
        return CallSite(guessed=guessed)
    file, _, line = own[0]
    trail = list(dict.fromkeys(frame.f_code.co_name for _, frame, _ in reversed(own[:6])))
    return CallSite(file, line, trail, guessed)


def here() -> CallSite:
    return call_site([(frame, frame.f_lineno) for frame in callers()])


def _is_a_refusal(frame: FrameType, instruction: int) -> bool:
    """Whether sglang, or a library that it asks, stopped on purpose."""
    if str(frame.f_globals.get("__name__")).partition(".")[0] not in _RULE_MAKERS:
        return False
    return dis.opname[frame.f_code.co_code[instruction]] == "RAISE_VARARGS"


def _causes(error: BaseException) -> list[BaseException]:
    chain = [error]
    while (cause := chain[-1].__cause__ or chain[-1].__context__) and cause not in chain:
        chain.append(cause)
    return chain


def _is_of_an_own_package(error: BaseException, last: Any) -> bool:
    """Whether an import fails for a package that the recipe installs or patches, or inside it."""
    own = state.job["own_packages"]
    if isinstance(error, ImportError) and (error.name or "").partition(".")[0] in own:
        return True
    if isinstance(error, ModuleNotFoundError) or last is None:  # the base may have what our environment lacks
        return False
    frame = last.tb_frame
    if isinstance(error, SyntaxError):
        return (error.filename or "").startswith(tuple(state.job["sites"]))
    return frame.f_code.co_name == "<module>" and str(frame.f_globals.get("__name__")).partition(".")[0] in own


def _kind_of(error: BaseException) -> ErrorKind:
    if isinstance(error, CudaOnlyImport):
        return "cuda-only-import"
    if isinstance(error, SyntaxError) and in_sglang(error.filename or ""):
        return "broken-code"
    if isinstance(error, ImportError) and (error.name or "").startswith("sglang.") and "cannot import" in str(error):
        return "broken-code"
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    if _is_of_an_own_package(error, last):
        return "broken-code"
    if isinstance(error, ImportError | OSError) or last is None:
        return "ours"
    if _is_a_refusal(last.tb_frame, last.tb_lasti):
        return "refusal"
    if not in_sglang(last.tb_frame.f_code.co_filename):
        return "ours"
    return "broken-code" if type(error) is NameError or _unpacks_its_own(error) else "crash"


def _unpacks_its_own(error: BaseException) -> bool:
    """An object of one of sglang's classes is no stand-in of ours, so the node would fail on it too."""
    found = re.match(r"cannot unpack non-iterable (\w+) object", str(error))
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("sglang.")]
    return bool(found) and any(
        getattr(vars(module).get(found[1]), "__module__", None) == module.__name__ for module in modules if found
    )


def _frames_of(error: BaseException) -> list[tuple[FrameType, int]]:
    return list(traceback.walk_tb(error.__traceback__))[::-1]


def report(
    error: BaseException, *, tensor: str | None = None, layer: str | None = None, follows_another: bool = False
) -> None:
    """sglang often wraps an error in another, so the first cause that is not its own refusal decides."""
    traceback.print_exception(error)
    chain = [cause for cause in _causes(error) if cause is error or error.__cause__ or str(cause) in str(error)]
    kinds = [(cause, _kind_of(cause)) for cause in chain]
    error, kind = next((pair for pair in kinds if pair[1] != "refusal"), kinds[-1])
    frames = _frames_of(error)
    site = call_site([*frames, *((frame, frame.f_lineno) for frame in callers())])
    message = " ".join(f"{type(error).__name__}: {error}".split())[:1500]
    if isinstance(error, AssertionError) and not str(error):
        message += f" {linecache.getline(frames[0][0].f_code.co_filename, frames[0][1]).strip()}"
    module = error.name if isinstance(error, ImportError) else None
    emit(Error(kind, state.stage, state.role, message, site, module, tensor, layer, follows_another))
