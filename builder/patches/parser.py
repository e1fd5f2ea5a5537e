"""Splitting a patch file into commits and file changes. It is read as bytes, as git reads it."""

import re
from dataclasses import replace
from pathlib import Path

from builder.patches.headers import describe_commit, read_limits
from builder.patches.model import Commit, FileChange, Hunk, Patch
from builder.support.errors import BadInput
from builder.support.files import MB, decode_verbatim, encode_verbatim, read_limited

MAX_PATCH_SIZE = 64 * MB
MAIL_START = re.compile(rb"From [0-9a-f]{40} ")
_HUNK_HEADER = re.compile(rb"@@ -\d+(,\d+)? \+\d+(,\d+)? @@")
_GIT_FIELD = re.compile(
    rb"(old mode|new mode|new file mode|deleted file mode|rename from|rename to|copy from|copy to"
    rb"|similarity index|dissimilarity index|index) (.*)\n"
)
_BINARY_LINE = re.compile(rb"((literal|delta) \d+|[A-Za-z][!-~]+|)\n")
_QUOTED = rb'"(?:[^"\\]|\\.)*"'
_EPOCH = re.compile(rb"\t(1970-01-01|1969-12-31) ")
_REMAKE = "make it again with: git format-patch"


def split_lines(data: bytes) -> list[bytes]:
    """Lines end at a line feed only: a lone carriage return is content."""
    return re.findall(rb"[^\n]*\n|[^\n]+", data)


def read_patch(path: Path, strip: int | None = None) -> Patch:
    return parse_patch(read_limited(path, MAX_PATCH_SIZE), path, strip)


def parse_patch(data: bytes, path: Path, strip: int | None = None) -> Patch:
    data = encode_verbatim(decode_verbatim(data, path))  # PowerShell's `>` writes UTF-16
    # A diff's own lines end in CRLF only when the whole file was converted; content lines may anyway.
    first = re.search(rb"^(diff --git |\+\+\+ ).*", data, re.MULTILINE)
    had_crlf = bool(first and first[0].endswith(b"\r"))
    text = data.replace(b"\r\n", b"\n") if had_crlf else data
    text += b"" if text.endswith(b"\n") else b"\n"
    commits = _Reader(split_lines(text), path).commits()
    if not commits and b"\r+++ " in text:
        raise BadInput(f"{path} ends its lines with a carriage return alone", hint="save it with LF line ends")
    if not commits:
        raise BadInput(f"{path} holds no unified diff", hint=_REMAKE)
    return read_limits(Patch(path, text, tuple(commits), had_crlf, strip))


def _unquote(name: bytes) -> str:
    if re.fullmatch(_QUOTED, name):
        name = name[1:-1].decode("unicode_escape").encode("latin-1", errors="replace")
    return name.decode(errors="surrogateescape")


def _name_in(line: bytes) -> str | None:
    """The path on a --- or +++ line."""
    name = line[4:].rstrip(b"\n").split(b"\t")[0]
    name = re.sub(rb" +\d{4}-\d\d-\d\d \d\d:\d\d.*$", b"", name)  # a timestamp whose tab became spaces
    return None if name == b"/dev/null" or _EPOCH.search(line) else _unquote(name)


def _git_names(line: bytes, renamed_to: bytes | None) -> tuple[str, str]:
    names = line[len(b"diff --git ") :].rstrip(b"\n")
    quoted = re.fullmatch(rb"(%s) (.*)|(.*?) (%s)" % (_QUOTED, _QUOTED), names)
    if quoted:
        return _unquote(quoted[1] or quoted[3]), _unquote(quoted[2] or quoted[4])
    if renamed_to:
        cut = names.rfind(b" ", 0, len(names) - len(renamed_to))
    else:  # the same name twice, so the middle parts them whatever spaces it has
        cut = len(names) // 2 if names[len(names) // 2 :].startswith(b" ") else names.find(b" ")
    return _unquote(names[:cut]), _unquote(names[cut + 1 :])


class _Reader:
    def __init__(self, lines: list[bytes], path: Path) -> None:
        self._lines = lines
        self._path = path
        self._at = 0

    def _peek(self, ahead: int = 0) -> bytes:
        return self._lines[self._at + ahead] if self._at + ahead < len(self._lines) else b""

    def _refuse(self, cause: str, hint: str = _REMAKE) -> BadInput:
        return BadInput(f"{self._path}:{min(self._at + 1, len(self._lines))}: {cause}", hint=hint)

    def _at_names(self) -> bool:
        return self._peek().startswith(b"--- ") and self._peek(1).startswith(b"+++ ")

    def commits(self) -> list[Commit]:
        commits: list[Commit] = []
        header = b""
        between: list[bytes] = []  # the lines since the last diff
        changes: list[FileChange] = []
        in_signature = False
        while True:
            line = self._peek()
            start = self._at
            if not line or MAIL_START.match(line):
                if changes:
                    commit = describe_commit(header, tuple(changes), self._path)
                    commits.append(replace(commit, signature=b"".join(between)))
                if not line:
                    return commits
                changes = []
                between = []
                in_signature = False
            is_git = line.startswith(b"diff --git ")
            if is_git or (self._at_names() and self._peek(2).startswith(b"@@ ")):
                if not changes:
                    header = b"".join(between)
                    between = []
                change = self._git_change() if is_git else self._plain_change()
                changes.append(replace(change, text=b"".join([*between, *self._lines[start : self._at]])))
                between = []
                in_signature = False
            else:
                in_signature = in_signature or line in (b"-- \n", b"--\n")
                self._check_other_line(line, after_diff=bool(changes) and not in_signature)
                between.append(line)
                self._at += 1

    def _check_other_line(self, line: bytes, after_diff: bool) -> None:
        if re.match(rb"Binary files .* differ\n", line):
            raise self._refuse("a binary change comes without its content", "make it with: git diff --binary")
        if line.startswith((b"diff --cc ", b"diff --combined ")):
            raise self._refuse("this is the combined diff of a merge", "diff against one parent instead")
        # Stray diff lines mean that a hunk was edited without its counts; skipping them would lose a change.
        if _HUNK_HEADER.match(line) or (after_diff and line.startswith((b"+", b"-")) and line.strip(b"-\n")):
            raise self._refuse("this line is outside any hunk; the counts in the @@ line above are wrong")

    def _git_change(self) -> FileChange:
        first = self._peek()
        self._at += 1
        fields: dict[bytes, bytes] = {}
        while field := _GIT_FIELD.fullmatch(self._peek()):
            fields[field[1]] = field[2]
            self._at += 1
        old_name, new_name = _git_names(first, fields.get(b"rename to") or fields.get(b"copy to"))
        modes = [
            fields.get(b"new file mode") or fields.get(b"new mode"),
            fields.get(b"index", b"").partition(b" ")[2],
        ]
        if b"160000" in (*modes, fields.get(b"deleted file mode")):
            raise self._refuse("the patch moves a submodule", "pin an upstream commit that has the submodule you need")
        if modes[0] and not re.fullmatch(rb"100[0-7]{3}|120000", modes[0]):
            raise self._refuse(f"{modes[0].decode(errors='replace')} is not a file mode")
        change = FileChange(
            None if b"new file mode" in fields else old_name,
            None if b"deleted file mode" in fields else new_name,
            new_mode=int(modes[0], 8) if modes[0] else None,
            is_copy=b"copy to" in fields,
            is_git=True,
        )
        if self._peek() == b"GIT binary patch\n":
            start = self._at = self._at + 1
            while _BINARY_LINE.fullmatch(self._peek()):
                self._at += 1
            block = b"".join(self._lines[start : self._at])
            return replace(change, binary=b"index %s\nGIT binary patch\n%s" % (fields.get(b"index", b""), block))
        if self._at_names():
            named = self._plain_change()
            if b"rename to" not in fields and not change.is_copy:
                change = replace(change, old_path=named.old_path, new_path=named.new_path)
            return replace(change, hunks=named.hunks)
        if not fields:
            raise self._refuse("a diff --git line has no change under it")
        if fields.keys() == {b"index"} and not self._peek().startswith(b"Binary files "):
            raise self._refuse("the diff ends before its first hunk")
        return change

    def _plain_change(self) -> FileChange:
        # git and diff put a tab after a name that really holds a space.
        if any(line.endswith(b" \n") and b"\t" not in line for line in (self._peek(), self._peek(1))):
            raise self._refuse("spaces were added after the file's name, and perhaps to the lines below")
        old_path = _name_in(self._peek())
        new_path = _name_in(self._peek(1))
        if old_path is None and new_path is None:
            raise self._refuse("both sides of the diff are /dev/null")
        self._at += 2
        hunks = []
        while _HUNK_HEADER.match(self._peek()):
            hunks.append(self._hunk())
        if not hunks:
            raise self._refuse("a hunk should start here")
        return FileChange(old_path, new_path, tuple(hunks))

    def _hunk(self) -> Hunk:
        from builder.patches.hunk_reader import MalformedHunk, read_hunk

        start = self._at
        try:
            hunk, self._at = read_hunk(self._lines, start)
        except MalformedHunk as error:
            self._at = error.line
            raise self._refuse(f"the hunk from line {start + 1} {error}") from error
        return hunk
