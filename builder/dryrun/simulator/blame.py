"""Whose fault an error is. It is the server's own, whatever its class, unless it rests on something that we made up."""

import dis
import linecache
import re
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import torch

from . import made_up
from .events import Error, ErrorKind, Need
from .reporting import Frames, call_site, callers, emit, frames_of, in_a_line
from .state import in_package, in_sglang, is_ours, is_ours_or_torchs, package_of, state
from .statements import operands, sglang_survives

# These speak of the code itself, so numbers in a tensor cannot have caused them.
_OF_THE_CODE = (TypeError, AttributeError, NameError, ImportError, SyntaxError)
_ABOUT_SHAPES = re.compile(r"shape|size|\bdim|broadcast", re.IGNORECASE)
_NAMES_A_STAND_IN = re.compile(r"<unknown>|'(Unknown|Name|Recorded)'|\bsimulator\.|\bmeta\b|Meta tensor")


class CudaOnlyImport(ModuleNotFoundError):
    """A library that only NVIDIA's images have."""


class Refused(RuntimeError):
    """What torch or a GPU library would raise on the node, from code that cannot run here."""


class LackingType(Refused):
    pass


def unmet(error: BaseException, need: Need) -> BaseException:
    """Marks an error as that of a library which lacks what it was asked for."""
    vars(error)["need"] = need
    return error


def _need_of(error: BaseException, frames: Frames) -> Need | None:
    if isinstance(error, NameError) and frames:
        return state.not_imported.get((frames[0][0].f_code.co_filename, error.name or ""))
    need: Need | None = vars(error).get("need")
    return need


@contextmanager
def resting_on(*values: Any) -> Iterator[None]:
    """An error within may come from these values."""
    try:
        yield
    except Exception as error:
        if _is_a_stand_in(values) or (made_up.has(values, made_up.SHAPE) and not isinstance(error, _OF_THE_CODE)):
            vars(error)["rests_on_made_up"] = True
        raise


def _is_a_stand_in(value: Any) -> bool:
    kinds = map(type, made_up.parts_of(value, 4))
    return any(issubclass(kind, made_up.Substitute) or "distributed_c10d" in kind.__module__ for kind in kinds)


def _is_of_an_own_package(error: BaseException, frames: Frames) -> bool:
    """Whether an import fails for a package that the recipe installs or patches, or inside it."""
    own = state.job["own_packages"]
    if isinstance(error, ImportError) and (error.name or "").partition(".")[0] in own:
        return True
    if isinstance(error, ModuleNotFoundError) or not frames:  # the base may have what our environment lacks
        return False
    if isinstance(error, SyntaxError):
        return (error.filename or "").startswith(tuple(state.job["sites"]))
    return frames[0][0].f_code.co_name == "<module>" and package_of(frames[0][0]) in own


def _is_broken_code(error: BaseException, frames: Frames) -> bool:
    if frames and is_ours(frames[0][0]) and frames[0][0].f_code.co_name not in ("_module_for", "_checked_import"):
        return False
    if isinstance(error, SyntaxError) and any(in_package(name, error.filename or "") for name in ("sglang", "aiter")):
        return True
    if isinstance(error, ImportError) and (error.name or "").startswith("sglang.") and "cannot import" in str(error):
        return True
    return _is_of_an_own_package(error, frames)


def _lacks_an_attribute_of_ours(error: AttributeError) -> bool:
    """Our torch is for the CPU, and our other packages may not be the image's."""
    owner = error.obj
    if isinstance(owner, ModuleType):
        return owner.__name__.partition(".")[0] not in ("sglang", "aiter")
    if state.has_generic_config and "Config" in type(owner).__name__:
        return True
    return _is_a_stand_in(owner) or type(owner).__module__.startswith(("torch._", "torch.cuda", str(__package__)))


def _has_made_up_operands(error: BaseException, frames: Frames) -> bool:
    """In the statements from the one that failed out to sglang's."""
    marks = [made_up.SHAPE] if isinstance(error, _OF_THE_CODE) else [made_up.SHAPE, made_up.VALUES]
    if _ABOUT_SHAPES.search(str(error)):
        marks = [made_up.SHAPE]
    for frame, line in frames:
        if is_ours_or_torchs(frame):
            continue
        for text, value in operands(frame, line):
            if _is_a_stand_in(value) or (value is None and re.search("tokenizer|processor", text)):
                return True
            is_read_for_its_shape = re.search(
                rf"{re.escape(text)}\.(shape|size|dim|ndim|dtype|stride)", _text(frame, line)
            )
            if any(made_up.has(value, what) for what in marks[: 1 if is_read_for_its_shape else None]):
                return True
        if in_sglang(frame.f_code.co_filename):
            break
    return False


def _text(frame: Any, line: int) -> str:
    return linecache.getline(frame.f_code.co_filename, line).strip()


def _rests_on_made_up(error: BaseException, frames: Frames) -> bool:
    if vars(error).get("rests_on_made_up") or _NAMES_A_STAND_IN.search(str(error)):
        return True
    if isinstance(error, Refused):
        return False
    if isinstance(error, ImportError | OSError | MemoryError) or not frames:  # this machine is not the node
        return True
    if state.stage == "forward" and call_site(frames).file.startswith("sglang/srt/distributed/"):
        return True  # the other ranks, and the ways to reach them, are not there
    if isinstance(error, AttributeError) and error.name and error.obj is not None:
        return _lacks_an_attribute_of_ours(error) or (is_ours(frames[0][0]) and not isinstance(error.obj, torch.Tensor))
    if is_ours_or_torchs(frames[0][0]) and ("stride" in str(error) or not _ABOUT_SHAPES.search(str(error))):
        return True  # only its checks of shapes are the same here; a GPU may lay a result out in another way
    if not isinstance(error, _OF_THE_CODE) and any(id(frame) in state.read_made_up_values for frame, _ in frames):
        return True
    return _has_made_up_operands(error, frames)


def _was_raised_on_purpose(error: BaseException) -> bool:
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    return bool(last and dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS")


def _kind_of(error: BaseException) -> ErrorKind:
    frames = frames_of(error)
    if isinstance(error, CudaOnlyImport):
        return "cuda-only-import"
    if _need_of(error, frames) or _is_broken_code(error, frames):
        return "broken-code"
    if _rests_on_made_up(error, frames):
        return "ours"
    return "refusal" if _was_raised_on_purpose(error) else "crash"


def is_our_fault(error: BaseException) -> bool:
    return _kind_of(error) == "ours"


def _causes(error: BaseException) -> list[BaseException]:
    chain = [error]
    while (
        not isinstance(chain[-1], Refused)
        and (cause := chain[-1].__cause__ or chain[-1].__context__)
        and cause not in chain
    ):
        chain.append(cause)
    return chain


def _message_of(error: BaseException, frames: Frames) -> str:
    """A bare assertion is given with its rule and the sizes in it."""
    message = str(error) if isinstance(error, Refused) else in_a_line(error, 1500)
    if not isinstance(error, AssertionError) or not frames:
        return message
    if not str(error):
        message += f" {_text(*frames[0])}"
    sizes = {text: value for text, value in operands(*frames[0]) if type(value) is int}
    if sizes and in_package("aiter", frames[0][0].f_code.co_filename):
        message += f" ({', '.join(f'{text} = {value}' for text, value in sizes.items())})"
    return message


def _place_in_aiter(frames: Frames) -> str | None:
    inner = next(((frame, line) for frame, line in frames if not is_ours_or_torchs(frame)), None)
    file = inner and in_package("aiter", inner[0].f_code.co_filename)
    return f"{file}:{inner[1]}" if inner and file else None


def described(error: BaseException) -> Error:
    """sglang often wraps an error in another, so the first cause that is not its own refusal decides."""
    if not state.job["keeps_log"]:  # that log is to hold only what a real run would print
        traceback.print_exception(error, file=sys.stderr)
    chain = [cause for cause in _causes(error) if cause is error or error.__cause__ or str(cause) in str(error)]
    kinds = [(cause, _kind_of(cause)) for cause in chain]
    error, kind = next((pair for pair in kinds if pair[1] != "refusal"), kinds[-1])
    frames = frames_of(error)
    return Error(
        kind,
        state.stage,
        state.role,
        _message_of(error, frames),
        call_site([*frames, *callers()]),
        module=error.name if isinstance(error, ImportError) else None,
        follows_another=state.has_failed,
        need=_need_of(error, frames),
        in_aiter=_place_in_aiter(frames),
        request=state.request,
        lacking_type=isinstance(error, LackingType),
    )


def report(error: BaseException) -> None:
    emit(described(error))


def step_over(error: BaseException) -> bool:
    """Reports an import or a call of sglang's that would stop the server. The run then goes on, to show the next fault."""
    asker = next(frame for frame, _ in callers() if not is_ours(frame) and "importlib" not in frame.f_code.co_filename)
    if not in_sglang(asker.f_code.co_filename) or "imports" in state.job or sglang_survives(error):
        return False
    report(error)
    return True
