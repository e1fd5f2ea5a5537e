"""A bisection's trials on disk. The search is a function of them, so replaying them resumes it."""

import threading
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal

from msgspec import Struct

from builder.support.files import readable_json, write_atomic
from builder.support.formats import read_stored

STATE_FORMAT = 1
_RESTART = "run the command with --restart"


@dataclass(frozen=True)
class Trial:
    candidate: str
    label: str
    value: float | None  # None for a skip
    detail: str
    method: str = "none"  # layer, source, base, or none without an image
    image: str | None = None
    notes: tuple[str, ...] = ()
    log: str | None = None  # None if it could not be built, so that nothing ran
    worker: str | None = None
    seconds: float = 0.0


@dataclass
class BisectState:
    path: Path
    report_folder: Path
    scripts: dict[str, str]  # the hash of each script that the test names
    ends: list[str]  # the good and the bad, with a branch as the commit that it was at
    trials: list[Trial] = field(default_factory=list)
    _writing: threading.Lock = field(default_factory=threading.Lock)
    random_prompts: bool = False  # an earlier dayzero measured with those, and trials must be alike

    def add(self, trial: Trial) -> None:
        with self._writing:
            self.trials.append(trial)
            self.save()

    def save(self) -> None:
        own = {"report_folder": str(self.report_folder), "scripts": self.scripts, "ends": self.ends}
        own["prompts"] = "random" if self.random_prompts else "text"
        write_atomic(
            self.path, readable_json({"format": STATE_FORMAT, **own, "trials": list(map(asdict, self.trials))})
        )


class _StateFile(Struct):
    report_folder: str
    scripts: dict[str, str]
    ends: tuple[str, str]
    trials: list[Trial]
    prompts: Literal["random", "text"] = "random"


def read_state(path: Path) -> BisectState:
    stored = read_stored(path, _StateFile, newest=STATE_FORMAT, hint=_RESTART)
    state = BisectState(path, Path(stored.report_folder), stored.scripts, list(stored.ends), stored.trials)
    state.random_prompts = stored.prompts == "random"
    return state
