"""Holding a server's log against the signatures: crashes with their cause, slow paths with their shapes."""

import posixpath
import re
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from builder.image.requirements.signatures import Signature, load_signatures
from builder.recipe.accept import Accept, Shape, shape_text
from builder.runners.server.launch import EXCEPTION
from builder.support.files import text_lines
from builder.support.secrets import redact
from builder.support.verdicts import Check, judged
from builder.tables.columns import key_json
from builder.tables.kinds import kind_of_file
from builder.tables.logs import lookups_in
from builder.tables.table import Key

__all__ = ["AllowedFindings", "LogMatch", "Signature", "check_log", "examine_log", "load_signatures"]

ALLOWED = "allowed by --allow-untuned"
_SHOWN_SHAPES = 5
_MOST_SHAPES = 2000  # a GEMM is looked up anew for each prompt length
_MOST_OTHERS = 50
_PREFIXES = r"(\[[^\]]*\]:? ?|\([^)]*\) |\s+\| )*"  # a time, a rank, or the bar of an exception group
_EXCEPTION_CLASS = r"[\w.]*(Error|Exception|ExceptionGroup|Interrupt)|StopIteration|([a-z_]\w*\.)+[A-Z][a-z]\w+"
# For the lines that no signature names. Each different one is shown.
_OTHERS = (
    Signature(
        "other-exception",
        re.compile(rf"^{_PREFIXES}(?P<words>({_EXCEPTION_CLASS})(: .*)?$)"),
        "something raised an exception that no signature names",
        "read the traceback above that line",
        note=True,
    ),
    Signature(
        "other-fallback",
        re.compile(r"(?i)(?P<words>\b(fall(s|ing)? back|fallback to)\b.*)"),
        "something took a fallback that no signature names",
        "read that line",
        note=True,
    ),
)


@dataclass(frozen=True)
class AllowedFindings:
    accept: Accept = field(default_factory=Accept)
    required: Collection[Key] = ()  # these are never excused
    allows: Callable[[Shape], bool] = lambda shape: False

    def reason(self, signature: Signature, shape: Shape | None, line: str) -> str | None:
        if shape and tuple(map(str, shape.values())) in self.required:
            return None
        by_shape = self.accept.reason_for_shape(shape) if shape else None
        if reason := by_shape or self.accept.reason_for_finding(signature.name, line):
            return reason
        return ALLOWED if shape and self.allows(shape) else None


@dataclass
class LogMatch:
    """The lines of one signature, and of one shape where it has them."""

    signature: Signature
    shape: Shape | None
    excuse: str | None
    number: int  # of the first
    text: str
    lines: int = 0

    @property
    def fails(self) -> bool:
        return not (self.excuse or self.signature.note)

    @property
    def is_note(self) -> bool:
        return self.signature.note and not self.excuse

    def to_json(self) -> dict[str, Any]:
        own = {"shape": self.shape, "accepted": self.excuse, "line": self.number, "lines": self.lines}
        return {"signature": self.signature.name, "fails": self.fails, "note": self.is_note, "text": self.text, **own}


def _shapes_in(signature: Signature, line: str) -> list[Shape]:
    if signature.name == "moe-fallback":
        return [key_json(key) for key in lookups_in([line])[0]]
    if signature.name == "gemm-untuned" and (table := re.search(r"tuned config in ([^\s,]+)", line)):
        sizes = {name: int(size) for name, size in re.findall(r"\b([BMNK]):(\d{1,12})\b", line)}
        kind = kind_of_file(table[1])
        return [{"table": kind.name if kind else posixpath.basename(table[1]).removesuffix(".csv"), **sizes}]
    if signature.name == "triton-untuned" and (config := re.search(r"not found at (.{1,600}?\.json)", line)):
        return [{"config": posixpath.basename(config[1])}]
    return []


def _evidence(line: str) -> str:
    return redact(re.sub(r"\x1b\[[0-9;]*m", "", line).strip())[:300]


def _matches(lines: Iterable[str], signatures: list[Signature], excuses: AllowedFindings) -> tuple[list[LogMatch], int]:
    """What was seen, and the number of lines."""
    seen: dict[tuple[int, object, object, str | None], LogMatch] = {}
    ended: set[tuple[int, object]] = set()
    others: dict[str, LogMatch] = {}
    number = 0
    awaiting_cause = None
    for number, line in enumerate(lines, 1):
        is_named = False
        if awaiting_cause and EXCEPTION.match(line):
            awaiting_cause.text += f" ... {_evidence(line)}"
            awaiting_cause = None
            is_named = True
        for index, signature in enumerate(signatures):
            if signature.ended_by and (end := signature.ended_by.search(line)):
                ended.add((index, end.groups()))
            if not (found := signature.pattern.search(line)):
                continue
            is_named = True
            shapes: list[Shape | None] = [*_shapes_in(signature, line)]
            for shape in shapes or [None]:
                excuse = excuses.reason(signature, shape, line)
                kind = (index, found.groups() if signature.ended_by else None)
                key = (*kind, shape and shape_text(shape), excuse)
                if key not in seen and len(seen) >= _MOST_SHAPES:
                    key = (*kind, None, excuse)
                    shape = None
                if key not in seen:
                    seen[key] = LogMatch(signature, shape, excuse, number, _evidence(line))
                    awaiting_cause = seen[key] if "Traceback" in line else awaiting_cause
                seen[key].lines += 1
        if not is_named:
            _note_other(line, number, others)
    return [*(log_match for key, log_match in seen.items() if key[:2] not in ended), *others.values()], number


def _note_other(line: str, number: int, others: dict[str, LogMatch]) -> None:
    """`others` is keyed by the words of a line without its numbers, so that every rank's is one."""
    for signature in _OTHERS:
        if found := signature.pattern.search(line.rstrip()):
            words = re.sub(r"\d+", "", found["words"])[:200]
            key = words if words in others or len(others) < _MOST_OTHERS else signature.name
            others.setdefault(key, LogMatch(signature, None, None, number, _evidence(line))).lines += 1
            return


def _complaint(log_matches: list[LogMatch], log: Path) -> str:
    first = log_matches[0]
    shapes = [f"{{{shape_text(each.shape)}}}" for each in log_matches if each.shape]
    where = f"{log.name}:{first.number}: {first.text}"
    if shapes:
        more = f" and {len(shapes) - _SHOWN_SHAPES} more" if len(shapes) > _SHOWN_SHAPES else ""
        where = f"{log.name}:{first.number}: {', '.join(shapes[:_SHOWN_SHAPES])}{more}"
    return f"{first.signature.name}: {first.signature.cause} ({where}); try: {first.signature.remedy}"


def examine_log(
    name: str, log: Path | None, signatures: list[Signature], excuses: AllowedFindings
) -> tuple[Check, list[LogMatch]]:
    if log is None:
        return Check(name, "not-run", "the server's log is not available; name it with --log"), []
    log_matches, length = _matches(text_lines(log), signatures, excuses)
    if not length:
        return Check(name, "not-run", f"{log.name} is empty"), []
    failing: dict[str, list[LogMatch]] = {}
    for log_match in (each for each in log_matches if each.fails):
        failing.setdefault(log_match.signature.name, []).append(log_match)
    allowed = sum(each.lines for each in log_matches if each.excuse == ALLOWED)
    accepted = sum(each.lines for each in log_matches if each.excuse not in (None, ALLOWED))
    notes = dict.fromkeys(each.signature.name for each in log_matches if each.is_note)
    let_through = []
    if allowed:
        let_through.append(f"{allowed} allowed fallbacks")
    if accepted:
        let_through.append(f"{accepted} accepted lines")
    let_through += [f"the note {note}" for note in notes]
    clean = f"{length} lines hold none of {len(signatures)} signatures"
    if let_through:
        clean += f", but for {', '.join(let_through)}"
    return judged(
        name, not failing, " | ".join(_complaint(each, log) for each in failing.values()) or clean
    ), log_matches


def check_log(name: str, log: Path | None, signatures: list[Signature], may_be_untuned: Callable[[Key], bool]) -> Check:
    """The check alone, with only MoE keys excused."""
    excuses = AllowedFindings(allows=lambda shape: "token" in shape and may_be_untuned(tuple(map(str, shape.values()))))
    return examine_log(name, log, signatures, excuses)[0]
