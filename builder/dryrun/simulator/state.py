"""The job, and how far this process has come with it."""

import os
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from .events import Need, Stage

_OUR_FOLDER = os.path.dirname(os.path.abspath(__file__)) + os.sep


@dataclass
class _State:
    job: dict[str, Any] = field(default_factory=dict)
    stage: Stage = "set-up"
    role: str = "target"
    layer: str | None = None  # the innermost linear or MoE layer that is running
    request: str | None = None  # the one that is being served
    has_failed: bool = False  # a layer of this pass has, so what follows it has no real input
    has_generic_config: bool = False  # in place of the model's own class
    # The functions that took a branch on a result which only a GPU could have given.
    guessed: dict[int, FrameType] = field(default_factory=dict)
    # Those that read numbers from a tensor which a kernel would have filled.
    read_made_up_values: dict[int, FrameType] = field(default_factory=dict)
    # By file and name, what an import left undefined when its failure was caught.
    not_imported: dict[tuple[str, str], Need] = field(default_factory=dict)


state = _State()


def enter(stage: Stage) -> None:
    state.stage = stage


def package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def is_ours(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(_OUR_FOLDER)


def is_ours_or_torchs(frame: FrameType) -> bool:
    return is_ours(frame) or package_of(frame) == "torch"


def in_package(package: str, filename: str) -> str | None:
    """The file's path from the package's parent."""
    root = state.job["packages"].get(package, os.devnull)
    return package + filename[len(root) :] if filename.startswith(root + os.sep) else None


def in_sglang(filename: str) -> str | None:
    return in_package("sglang", filename)
