"""Reads the rows of a JSON Lines, JSON array or CSV file, one at a time, each with its line number."""

import csv
import json
import re
from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import Any, NamedTuple, TextIO

from onceward.errors import Refused
from onceward.util.typed_json import strict_json, without_repeats

MAX_ROW_CHARACTERS = 64 * 2**20
_CHUNK = 2**16
_MOST_TITLE_LINES = 20
_SPACE = re.compile(r"\s*")


class InputRow(NamedTuple):
    line: int
    data: Any
    delimiter: str = ""
    """Set for a CSV row, whose cells are all still text."""


class BadRow(Refused):
    def __init__(self, line: int, problem: object) -> None:
        super().__init__(f"line {line}: {problem}")


def read(stream: TextIO, suffix: str, check_header: Callable[[list[str]], object]) -> Iterator[InputRow]:
    """The file's suffix gives the format; failing that, its first character does."""
    text = _Text(stream)
    first = text.peek()
    if suffix in (".csv", ".tsv") or (first not in "[{" and suffix not in (".json", ".jsonl", ".ndjson")):
        return _csv(text.lines(), text.line, check_header)
    return _array(text) if first == "[" else _values(text)


class _Text:
    """A window on a stream. Streaming JSON parsers give no line numbers, so this feeds the standard one."""

    def __init__(self, stream: TextIO) -> None:
        self._stream, self._buffer, self._at = stream, "", 0
        self._next = 0  # where peek() found its character
        self.line = 1

    def _more(self) -> bool:
        buffered = len(self._buffer) - self._at
        if buffered > MAX_ROW_CHARACTERS:
            raise BadRow(self.line, f"a row may hold {MAX_ROW_CHARACTERS:,} characters at most")
        if chunk := self._stream.read(max(_CHUNK, buffered)):
            self._buffer, self._at = self._buffer[self._at :] + chunk, 0
        return bool(chunk)

    def _move(self, to: int) -> None:
        self.line += self._buffer.count("\n", self._at, to)
        self._at = to

    def peek(self) -> str:
        """The next character that is not a space, or "" at the end."""
        while True:
            space = _SPACE.match(self._buffer, self._at)
            assert space
            if space.end() < len(self._buffer):
                self._next = space.end()
                self._move(max(self._at, self._buffer.rfind("\n", self._at, self._next) + 1))
                return self._buffer[self._next]
            if not self._more():
                return ""

    def take(self, character: str) -> bool:
        if found := self.peek() == character:
            self._move(self._next + 1)
        return found

    def value(self) -> InputRow:
        if not self.peek():
            raise BadRow(self.line, "the file ends inside the array")
        self._move(self._next)
        while True:
            edge = len(self._buffer) - 16  # a number or an escape this near the end may be cut short
            try:
                data, end = strict_json.raw_decode(self._buffer, self._at)
            except json.JSONDecodeError as error:
                if (error.pos > edge or error.msg.startswith("Unterminated")) and self._more():
                    continue
                line = self.line + self._buffer[self._at : error.pos].rstrip().count("\n")
                raise BadRow(line, f"not JSON: {error.msg.removesuffix(' at')}") from None
            except ValueError as error:
                raise BadRow(self.line, error) from None
            except RecursionError:
                raise BadRow(self.line, "nested too deeply") from None
            if end <= edge or not self._more():
                row = InputRow(self.line, data)
                self._move(end)
                return row

    def lines(self) -> Iterator[str]:
        ending = re.compile(r"\r\n|\n|\r(?!\Z)")
        while True:
            if found := ending.search(self._buffer, self._at):
                line, self._at = self._buffer[self._at : found.end()], found.end()
                yield line
            elif not self._more():
                yield self._buffer[self._at :]
                return


def _values(text: _Text) -> Iterator[InputRow]:
    while text.peek():
        yield text.value()


def _array(text: _Text) -> Iterator[InputRow]:
    text.take("[")
    while not text.take("]"):
        yield text.value()
        if not text.take(",") and text.peek() not in "]":
            raise BadRow(text.line, "not JSON: expected ',' or ']'")
    if text.peek():
        raise BadRow(text.line, "there is more after the array's end")


def _csv(lines: Iterator[str], start: int, check_header: Callable[[list[str]], object]) -> Iterator[InputRow]:
    first = next(lines)
    delimiter = ""
    if declared := re.fullmatch(r"sep=(.)\s*", first):  # Excel's own hint
        delimiter, first, start = declared[1], next(lines, ""), start + 1
    top = [first, *islice(lines, _MOST_TITLE_LINES)]
    title = _title_lines(top, delimiter, check_header)
    first, lines, start = top[title], chain(top[title + 1 :], lines), start + title
    delimiter = delimiter or _delimiter(first)
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    spaced = f"{delimiter} " in first
    reader = csv.reader(chain([first], lines), delimiter=delimiter, skipinitialspace=spaced, strict=True)
    header: list[str] = []
    line = start
    try:
        for cells in reader:
            if not any(cell.strip() for cell in cells):
                pass
            elif header:
                yield InputRow(line, _named(cells, header, line), delimiter)
            else:
                header = [cell.strip() for cell in cells]
                while not header[-1]:
                    header.pop()
                without_repeats([(name, None) for name in header if name])
                try:
                    check_header([name for name in header if name])
                except ValueError as error:
                    raise BadRow(line, error) from None
            line = start + reader.line_num
    except (Refused, UnicodeError):
        raise
    except (csv.Error, ValueError) as error:
        raise BadRow(line, f"not CSV: {error}") from None


def _delimiter(line: str) -> str:
    return max(",;\t|", key=line.count)


def _title_lines(top: list[str], delimiter: str, check_header: Callable[[list[str]], object]) -> int:
    """How many lines stand above the header. Where that is in doubt, none: the first is then refused."""

    def filled(line: str, delimiter: str) -> list[str]:
        try:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
        except csv.Error:
            return [line]
        return [cell.strip() for cell in cells if cell.strip()]

    def is_header(names: list[str]) -> bool:
        try:
            check_header(names)
        except ValueError:
            return False
        return bool(names)

    for at, line in enumerate(top):
        mark = delimiter or _delimiter(line)
        if not is_header(names := filled(line, mark)):
            continue
        # A graph with no schema takes any header, so there only the layout shows a title: it is one cell,
        # padded or followed by an empty row, above rows of several.
        below = [filled(each, delimiter or _delimiter(each)) for each in top[at + 1 :]]
        set_apart = (
            line.rstrip("\r\n").endswith(mark)
            or below[:1] == [[]]
            or (below[1:2] == [[]] and len(below[0]) == 1)
        )
        wider = next((cells for cells in below if len(cells) > 1), None)
        if len(names) == 1 and set_apart and wider and is_header(wider):
            continue
        above = [filled(each, mark) for each in top[:at]]
        # A row as wide as the header may be data, or a header with a misspelt column.
        narrower = all(len(cells) < max(len(names), 2) for cells in above)
        return (
            at
            if narrower
            or (above[-1:] == [[]] and not any(is_header([cell]) for row in above for cell in row))
            else 0
        )
    return 0


def _named(cells: list[str], header: list[str], line: int) -> dict[str, str]:
    if len(cells) < len(header) or any(cell.strip() for cell in cells[len(header) :]):
        shown = ", ".join(header)[:80]
        raise BadRow(line, f"{len(cells)} cells, but the header (the first row: {shown}) has {len(header)}")
    if [cell.strip() for cell in cells[: len(header)]] == header:
        raise BadRow(line, "this row repeats the header")
    if any(cell.strip() and not name for name, cell in zip(header, cells, strict=False)):
        raise BadRow(line, "a cell's column has no name in the header")
    return {name: cell for name, cell in zip(header, cells, strict=False) if name}
