"""A server that starts as a user's container does, with no kept cache: how long it takes, and what it compiles."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from builder.gate import prompts
from builder.image.kernels.capture import AboutCapture, Capture, save_capture
from builder.image.kernels.files import NOT_BAKED, Kernel, KernelFiles, kernels_in, moved_to, unpack
from builder.image.kernels.layer import files_among, record_in
from builder.image.kernels.made_for import made_for
from builder.image.recorded import ImageRecord
from builder.image.requirements.record import COMPILED_KERNEL
from builder.recipe.accept import Accept
from builder.recipe.kernels_section import KERNELS, CapturePin
from builder.runners.interface import Running
from builder.runners.kernel_folders import BAKED
from builder.runners.server.client import Server, request_body
from builder.support.shorten import counted, first_names, human_time
from builder.support.verdicts import Check

_SHOWN = 5
_NOT_SEEN = "what it compiled could not be seen: the server used no cache of the runner's"


@dataclass
class ColdStart:
    server: str
    seconds_to_ready: float = 0
    seconds_to_first_token: float = 0  # from the start too
    compiled_at_start: list[Kernel] | None = None  # until the first token; None if that could not be seen
    compiled_later: list[Kernel] = field(default_factory=list)
    capture: CapturePin | None = None  # of those, if the image should have held some

    def summary(self) -> str:
        times = (
            f"ready in {human_time(self.seconds_to_ready)}, first token at {human_time(self.seconds_to_first_token)}"
        )
        if self.compiled_at_start is None:
            return f"{times}; {_NOT_SEEN}"
        return f"{times}; it compiled {_listed(self.compiled_at_start)} until then, and {_listed(self.compiled_later)} later"

    def to_json(self) -> dict[str, object]:
        lists = {"compiled_at_start": self.compiled_at_start, "compiled_later": self.compiled_later}
        compiled = {
            name: None if found is None else [each._asdict() for each in found] for name, found in lists.items()
        }
        capture = self.capture and {"file": str(self.capture.file), "sha256": self.capture.sha256}
        return {**vars(self), **compiled, "capture": capture, "summary": self.summary()}


def _listed(kernels: Sequence[Kernel]) -> str:
    if not kernels:
        return "nothing"
    return f"{counted(len(kernels), 'kernel')} [{first_names(list(dict.fromkeys(map(str, kernels))), _SHOWN)}]"


class ColdStartWatch:
    def __init__(self, server: str, recorded: ImageRecord | None) -> None:
        self.start = ColdStart(server)
        self._recorded = recorded
        self._running: Running | None = None

    def when_ready(self, running: Running, seconds: float) -> None:
        self._running = running
        self.start.seconds_to_ready = round(seconds, 2)

    def _files(self, *, names_only: bool) -> KernelFiles:
        if self._running is None or self._running.compiled is None:
            return KernelFiles({}, None)
        return unpack(self._running.compiled(names_only), "what the server compiled")

    def ask_for_a_token(self, server: Server) -> None:
        reply = server.generate(request_body(prompts.DECODING[0], 1))
        self.start.seconds_to_first_token = round(self.start.seconds_to_ready + reply.time_to_first_token, 2)
        compiled = self._files(names_only=True)
        self.start.compiled_at_start = kernels_in(compiled.files) if compiled.site else None

    def finish(self) -> ColdStart:
        """While the server still runs."""
        if (at_start := self.start.compiled_at_start) is not None:
            self.start.compiled_later = sorted(set(kernels_in(self._files(names_only=True).files)) - set(at_start))
        return self.start

    def capture(self, profiles: dict[str, str]) -> Capture:
        assert self._recorded
        compiled = self._files(names_only=False)
        return Capture(
            AboutCapture(made_for(self._recorded), str(compiled.site), profiles), moved_to(BAKED, compiled.files)
        )

    def check(self, name: str, profile: str, accept: Accept, folder: Path) -> Check:
        """If it fails for kernels that the image lacks, they are saved in the folder."""
        start = self.start
        if self._recorded is None:
            return Check(name, "not-run", "this runner does not start the image")
        if (record := record_in(self._recorded)) is None:
            return Check(name, "not-run", "the image was built without the recipe's [kernels]")
        if start.compiled_at_start is None:
            return Check(name, "not-run", _NOT_SEEN)
        held = kernels_in(files_among(self._recorded.lower_entries(KERNELS)))
        again = [kernel for kernel in (*start.compiled_at_start, *start.compiled_later) if kernel in held]
        lacking = [kernel for kernel in _needed_by(start) if kernel not in held] if profile in record.profiles else []
        faults = [each for each in (*again, *lacking) if not accept.reason_for_finding(COMPILED_KERNEL, str(each))]
        if faults and set(faults) <= set(lacking):
            start.capture = save_capture(self.capture({}), folder, KERNELS)
        if faults:
            return Check(name, "fail", f"it compiled what the image should hold: {_listed(faults)}")
        if record.left_out:
            return Check(name, "not-run", f"{record.left_out}; `dayzero ship` captures them again")
        accepted = f", but for {len(again) + len(lacking)} that the recipe accepts" if again or lacking else ""
        return Check(
            name,
            "pass",
            f"the image holds {counted(len(held), 'kernel')}; it compiled none that it should hold{accepted}",
        )


def _needed_by(start: ColdStart) -> list[Kernel]:
    """Batches depend on timing, so a new variant of a kernel under load is no fault. A module of aiter's takes minutes."""
    at_start = [kernel for kernel in start.compiled_at_start or () if kernel.cache != NOT_BAKED]
    return [*at_start, *(kernel for kernel in start.compiled_later if kernel.cache == "aiter")]
