"""Changing several files as one step.

The whole change is first written to a journal, with what each file held before. A process of its own then carries
it out, so killing ours cannot stop it halfway. After a full disk or a power cut the next command finishes it,
unless someone has changed one of the files since.
"""

import fcntl
import os
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import msgspec
from msgspec import Struct

from builder.support.errors import BadInput, CheckFailed, DayzeroError, Unavailable
from builder.support.files import canonical_json, naming, sha256, write_atomic
from builder.support.formats import read_stored

JOURNAL_FORMAT = 1
SET_ASIDE = ".dayzero-new"
_DAMAGED = "delete it, and check the workspace with git"
Files = Mapping[Path, bytes | None]


def _content(path: Path) -> bytes | None:
    return path.read_bytes() if path.is_file() else None


@dataclass(frozen=True)
class _Change:
    after: Files
    before: Files | None  # older journals do not record it
    written_at: int

    def unwritten(self) -> list[Path]:
        return [path for path, data in self.after.items() if _content(path) != data]

    def edited(self) -> list[Path]:
        """The files that hold neither their old content nor their new one."""
        if self.before is None:
            return [p for p in self.unwritten() if p.exists() and p.stat().st_ctime_ns >= self.written_at]
        return [path for path in self.unwritten() if _content(path) != self.before[path]]


class _JournalFile(Struct):
    format: int
    files: dict[str, bytes | None]
    before: dict[str, bytes | None] | None = None


def _by_path(entries: Mapping[str, bytes | None]) -> Files:
    return {Path(name): data for name, data in entries.items()}


@contextmanager
def _pending(journal: Path) -> Iterator[_Change | None]:
    """The journal's change, if there is one. The journal goes when the block ends well."""
    try:
        stream = journal.open("rb")
    except (FileNotFoundError, NotADirectoryError):
        yield None
        return
    with stream:
        fcntl.flock(stream, fcntl.LOCK_EX)
        if not journal.exists():
            yield None
            return
        stored = read_stored(journal, _JournalFile, newest=JOURNAL_FORMAT, hint=_DAMAGED, limit=1 << 30)
        if stored.before is not None and stored.before.keys() != stored.files.keys():
            raise BadInput(f"{journal} is damaged: its two lists of files differ", hint=_DAMAGED)
        before = None if stored.before is None else _by_path(stored.before)
        change = _Change(_by_path(stored.files), before, journal.stat().st_mtime_ns)
        yield change
        for path in change.after:  # a killed writer may have left these
            _staged(path).unlink(missing_ok=True)
        journal.unlink()


def _staged(path: Path) -> Path:
    return path.with_name(f".tmp-{sha256(os.fsencode(path.name))[:32]}")


def _write(files: Files) -> None:
    """All content is on the disk before any file is replaced, so a full disk leaves the workspace as it was."""
    written = {path: data for path, data in files.items() if data is not None}
    try:
        for path, data in written.items():
            with naming(path):
                path.parent.mkdir(parents=True, exist_ok=True)
                with _staged(path).open("wb") as stream:
                    stream.write(data)
                    stream.flush()
                    os.fsync(stream.fileno())
        for path in written:
            os.replace(_staged(path), path)
    finally:
        for path in filter(os.path.lexists, map(_staged, written)):
            path.unlink()
    for path in files.keys() - written.keys():
        path.unlink(missing_ok=True)


def commit_files(journal: Path, files: Mapping[Path, bytes | None]) -> None:
    """Write each file, or remove it where its content is None."""
    after = {str(path): data for path, data in files.items()}
    before = {str(path): _content(path) for path in files}
    write_atomic(journal, canonical_json(msgspec.to_builtins(_JournalFile(JOURNAL_FORMAT, after, before))))
    writer = subprocess.Popen([sys.executable, "-m", __name__, journal], start_new_session=True, stderr=subprocess.PIPE)
    complaint = writer.communicate()[1].decode(errors="replace").strip().splitlines()[-1:]
    if writer.returncode != 0:
        raise Unavailable(
            "the workspace could not be written",
            details=complaint,
            hint="fix the cause, and any command finishes the change; or drop it with: dayzero recover --undo",
        )


def finish_pending(journal: Path) -> bool:
    """Carry out a journal, if there is one. If one of its files has been edited since, nothing is written."""
    with _pending(journal) as change:
        if change is None:
            return False
        if edited := change.edited():
            raise CheckFailed(
                "a change to the workspace was cut short, and finishing it would overwrite later edits",
                details=[f"changed since: {path}" for path in edited],
                hint="run `dayzero recover --undo` to drop the change, or `dayzero recover --finish` to write the "
                "rest of it; both keep your edits",
            )
        _write({path: change.after[path] for path in change.unwritten()})
    return True


@dataclass(frozen=True)
class Recovered:
    written: Sequence[Path]
    kept: Sequence[Path]  # edited since, and left as they are
    set_aside: Sequence[Path]  # what the change had meant them to hold


def recover(journal: Path, *, undo: bool) -> Recovered | None:
    """Finish or undo a change around the files that were edited since. None if no change is pending."""
    with _pending(journal) as change:
        if change is None:
            return None
        edited = change.edited()
        unwritten = change.unwritten()
        aside: dict[Path, bytes | None] = {}
        if not undo:
            files = {path: change.after[path] for path in unwritten if path not in edited}
            aside = {_free_name(path): change.after[path] for path in edited if change.after[path] is not None}
        elif change.before is None and len(unwritten) < len(change.after):
            raise BadInput(
                "an earlier dayzero began this change, and did not record what its files held",
                hint="run `dayzero recover --finish`, then undo it with git",
            )
        else:
            files = {path: data for path, data in (change.before or {}).items() if path not in unwritten}
        _write(files | aside)
        return Recovered(sorted(files), edited, sorted(aside))


def _free_name(path: Path) -> Path:
    beside = path.with_name(path.name + SET_ASIDE)
    return _free_name(beside) if os.path.lexists(beside) else beside


if __name__ == "__main__":
    try:
        finish_pending(Path(sys.argv[1]))
    except OSError as error:
        sys.exit(f"{error.filename}: {error.strerror}")
    except DayzeroError as error:
        sys.exit("; ".join([error.message, *error.details]))
