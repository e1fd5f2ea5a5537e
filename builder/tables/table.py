"""Reading a tuned table as tuners write it and as spreadsheets save it; writing it one way."""

import csv
import io
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from builder.support.errors import BadInput, Unavailable
from builder.support.files import MB, human_size, read_limited
from builder.support.json_records import JsonRecord
from builder.support.shorten import first_lines
from builder.tables.columns import (
    GEMM_READERS,
    KERNEL_COLUMNS,
    KEY_COLUMNS,
    READERS,
    ZERO_BY_DEFAULT,
    column_name,
    gemm_column_names,
)
from builder.tables.kinds import GEMM_KEY, MOE, TableKind, gemm_kind_of, with_key_in

_ENCODINGS = ["ascii", "utf_8", "utf_16", "cp1252"]
MAX_TABLE_SIZE = 256 * MB
MAX_LINES_ABOVE_HEADER = 50
_SEPARATORS = (",", ";", "\t", "|")
_REMARKS = re.compile(r"(note|remark|comment|description|author|date|reason|tuned[ _]?(by|on))s?", re.IGNORECASE)
MEASURES = ("us", "us1", "us2", "tflops", "bw", "err1", "err2", "errRatio", "err_ratio")

Key = tuple[str, ...]
Records = list[tuple[int, list[str]]]  # each line's number and cells


@dataclass(frozen=True, slots=True)
class Row:
    table: str
    line: int
    key: Key
    cells: Mapping[str, str]

    @property
    def tag(self) -> str:
        return self.cells.get("_tag", "")

    @property
    def identity(self) -> Key:
        """aiter raises when two rows of its merged tables agree on this."""
        return (*self.key, self.tag)

    @property
    def kernels(self) -> list[str]:
        names = (self.cells.get(column, "") for column in (*KERNEL_COLUMNS, "kernelName"))
        return [name for name in names if name not in ("", "Null")]

    def problem(self, kind: str, message: str) -> "Problem":
        return Problem(self.table, self.line, kind, message)


@dataclass(frozen=True, slots=True)
class Problem(JsonRecord):
    table: str
    line: int
    kind: str
    message: str

    json_names: ClassVar = {"table": "file"}

    def __str__(self) -> str:
        return f"{self.table}:{self.line}: {self.message}"


@dataclass(frozen=True)
class Table:
    name: str
    header_line: int
    columns: tuple[str, ...]
    rows: tuple[Row, ...]
    problems: tuple[Problem, ...]  # of lines that could not be read as rows
    row_count: int
    kind: TableKind = MOE


def read_table(path: Path, name: str | None = None, kind: TableKind | None = MOE) -> Table:
    return parse_table(read_limited(path, MAX_TABLE_SIZE), name or str(path), kind=kind)


def _find_header(lines: list[str], name: str, kind: TableKind | None) -> tuple[int, str, bool]:
    """Its line, its separator, and whether it is a MoE table's."""
    for index, line in enumerate(lines[:MAX_LINES_ABOVE_HEADER]):
        for separator in _SEPARATORS:
            cells = [cell.strip().strip('"') for cell in line.split(separator)]
            is_gemm = len(set(gemm_column_names(cells)).intersection(GEMM_KEY)) >= 3
            is_moe = not is_gemm and len(set(map(column_name, cells)).intersection(KEY_COLUMNS)) >= 4
            if (is_moe or is_gemm) and (kind is None or is_moe == ("token" in kind.key_columns)):
                return index, separator, is_moe
    if kind == MOE:
        what = "MoE table"
    elif kind:
        what = f"table of {kind.name}"
    else:
        what = "table"
    keys = [kind.key_columns[:6]] if kind else [KEY_COLUMNS[:6], GEMM_KEY]
    raise BadInput(
        f"{name} is not a tuned {what}: no header in its first {MAX_LINES_ABOVE_HEADER} lines",
        hint=f"save it as CSV, with the columns {' or '.join(', '.join(key) + ', ...' for key in keys)}",
    )


def parse_table(data: bytes, name: str, *, keys_only: bool = False, kind: TableKind | None = MOE) -> Table:
    """With `keys_only` the other cells are not judged, so a flaw in one cannot hide a row that aiter loads.

    A `kind` of None is read from the table.
    """
    with suppress(MemoryError):  # the rows are let go before the error is made
        return _parse(data, name, keys_only, kind)
    raise Unavailable(
        f"there is not enough memory for {name}, a table of {human_size(len(data))}",
        hint="leave out the rows of other models and GPUs, or allow dayzero more memory",
    )


def _text_of(data: bytes, name: str) -> str:
    """Excel saves a CSV in the system's code page, with nothing to say so."""
    from charset_normalizer import from_bytes

    found = from_bytes(data, cp_isolation=_ENCODINGS, threshold=100, preemptive_behaviour=False).best()
    if found is None:
        raise BadInput(f"{name} is not text in UTF-8, UTF-16 or Windows-1252", hint="save it as CSV UTF-8")
    return str(found)


def _header_problems(name: str, line: int, columns: Sequence[str], kind: TableKind) -> list[Problem]:
    repeated = [column for column in dict.fromkeys(columns) if columns.count(column) > 1]
    problems = [Problem(name, line, "duplicate-column", f"the column {column} appears twice") for column in repeated]
    if missing := [column for column in kind.key_columns if column not in columns]:
        problems.append(Problem(name, line, "missing-column", f"columns of the key are missing: {', '.join(missing)}"))
    return problems


def _parse(data: bytes, name: str, keys_only: bool, kind: TableKind | None) -> Table:
    lines = _text_of(data, name).replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n").split("\n")
    start, separator, is_moe = _find_header(lines, name, kind)
    reader = csv.reader(lines[start:], delimiter=separator, skipinitialspace=True)
    try:
        headings = list(map(column_name, next(reader))) if is_moe else gemm_column_names(next(reader))
        records = [(start + reader.line_num, list(map(str.strip, cells))) for cells in reader]
    except csv.Error as error:
        raise BadInput(f"{name}:{start + reader.line_num}: {error}", hint="look for an unclosed quote") from error
    records = [
        (line, cells)
        for line, cells in records
        if any(cells) and not cells[0].startswith("#") and not _repeats_header(cells, headings)
    ]
    headings, records = _without_remarks(headings, records)
    columns = tuple(filter(None, headings))
    if kind is None and not is_moe:
        places = [place for place, heading in enumerate(headings) if heading == "kernelName"]
        kernels = {cells[place] for _, cells in records for place in places if place < len(cells)}
        kind = gemm_kind_of(name, columns, kernels)
    kind = with_key_in(kind or MOE, columns)
    problems = _header_problems(name, start + 1, columns, kind)
    rows = [] if problems else _read_rows(name, kind, headings, records, problems, keys_only)
    return Table(name, start + 1, columns, tuple(rows), tuple(problems), len(records), kind)


def _without_remarks(headings: list[str], records: Records) -> tuple[list[str], Records]:
    """Any other unknown column may be a later aiter's, and is judged with the rows."""
    remarks = {place for place, heading in enumerate(headings) if _REMARKS.fullmatch(heading)}
    if not remarks:
        return headings, records

    def rest(cells: list[str]) -> list[str]:
        return [cell for place, cell in enumerate(cells) if place not in remarks]

    return rest(headings), [(line, rest(cells)) for line, cells in records]


def _repeats_header(cells: list[str], headings: list[str]) -> bool:
    return not cells[0][:1].isdigit() and len(cells) > 2 and cells[2].lower() == headings[2].lower()


def _writes_decimal_commas(headings: list[str], records: Records) -> bool:
    """Settled by measures that can be read only one way, such as 23,1763 or 0.9%."""
    places = [index for index, heading in enumerate(headings) if heading in MEASURES]
    for _, cells in records:
        for cell in (cells[place] for place in places if place < len(cells)):
            if mark := re.fullmatch(r"-?0([.,])\d+ ?%?|.*\d([.,])(?:\d{1,2}|\d{4,})\s?%?", cell):
                return "," in mark.groups()
    return False


def _read_rows(
    name: str, kind: TableKind, headings: list[str], records: Records, problems: list[Problem], keys_only: bool
) -> list[Row]:
    decimal_comma = _writes_decimal_commas(headings, records)
    known: dict[str, dict[str, str]] = {heading: {} for heading in headings}  # most cells repeat
    readers = READERS if "token" in kind.key_columns else GEMM_READERS
    if keys_only:
        readers = {column: read for column, read in readers.items() if column in kind.key_columns}
    named = [
        (place, heading, readers.get(heading), known[heading]) for place, heading in enumerate(headings) if heading
    ]
    width = named[-1][0] + 1
    # Spreadsheets and editors drop empty cells at the end of a line, and only a tag may be empty there.
    least = width - 1 if headings[width - 1] == "_tag" else width
    most = max(len(headings), min((len(cells) for _, cells in records), default=0))
    rows = []
    for line, cells in records:
        if not least <= len(cells) <= most or any(cells[width:]):
            cause = f"the row has {len(cells)} cells and the header {width}; a decimal comma needs quotes in a comma-separated file"
            problems.append(Problem(name, line, "cell-count", cause))
            continue
        cells.append("")
        values: dict[str, str] = {}
        try:
            for place, heading, read, seen in named:
                cell = cells[place]
                if (plain := seen.get(cell)) is None:
                    plain = seen[cell] = read(cell, decimal_comma) if read else cell
                values[heading] = plain
        except (ValueError, ArithmeticError) as error:
            problems.append(Problem(name, line, "bad-value", f"{heading} is {cell[:80]!r}, which {error}"))
            continue
        rows.append(Row(name, line, kind.key_of(values), values))
    return rows


def write_table(rows: Iterable[Mapping[str, str]], columns: Sequence[str]) -> bytes:
    output = io.StringIO()
    writer = csv.writer(output, lineterminator="\n")
    writer.writerow(columns)
    defaults = ["0" if column in ZERO_BY_DEFAULT else "" for column in columns]
    writer.writerows(
        [cells.get(column, default) for column, default in zip(columns, defaults, strict=True)] for cells in rows
    )
    return output.getvalue().encode()


def row_name(kind: TableKind, row: Row) -> str:
    """For `diff` and `bisect`."""
    key = ",".join(filter(None, row.identity))
    return key if kind == MOE else f"{kind.name} {key}"


def key_order(key: Key) -> tuple[tuple[int, str], ...]:
    """Sorts by shape and then by token."""
    return tuple((len(part), part) for part in (key[0], *key[2:], key[1]))


_SHOWN_PROBLEMS = 20


def some_problems(problems: Sequence[Problem]) -> list[str]:
    return first_lines(list(map(str, problems)), _SHOWN_PROBLEMS)
