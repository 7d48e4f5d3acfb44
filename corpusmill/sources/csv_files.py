"""CSV and TSV as spreadsheets save them. Every cell is text, so `007` and `NA` stay as typed."""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice, takewhile

from corpusmill.sources.fields import fields_to_read, no_text_field
from corpusmill.sources.options import MAX_DOCUMENT_BYTES, ReadOptions, Unreadable, too_large

_DELIMITERS = ",\t;|"
_ONE_COLUMN = "\x1f"  # a delimiter that splits nothing
_HEADER_SEARCH = 50  # lines
_SAMPLE_CHARS = 1 << 16
_COLUMN_NAME = re.compile(r"[^\W\d].{0,63}|")  # not a date, nor the words after a title's comma


@dataclass(frozen=True)
class _Header:
    line: int
    delimiter: str
    names: list[str]


def looks_like_table(head: str, options: ReadOptions) -> bool:
    """Whether text starts with a header of several columns, and rows that fit it."""
    lines = head[:_SAMPLE_CHARS].splitlines(keepends=True)
    header = _find_header(lines[:1], options)
    if header is None or len(header.names) < 2 or _is_padded(lines[0], header.delimiter):  # as prose is
        return False
    rows = [row for row in islice(_lenient_rows(lines, header.delimiter), 1, 6) if row]
    return bool(rows) and all(len(row) == len(header.names) for row in rows[: max(1, len(rows) - 1)])


def csv_rows(parts: Iterator[str], options: ReadOptions) -> Iterator[tuple[int, object]]:
    csv.field_size_limit(MAX_DOCUMENT_BYTES)
    lines = _lines(parts)
    top = list(islice(lines, 20 * _HEADER_SEARCH))
    header = _find_header(top[:_HEADER_SEARCH], options)
    if header is None:
        candidates = (_cells(line, delimiter) for line in top[:3] for delimiter in _DELIMITERS)
        widest: list[str] = max(candidates, key=len, default=[])
        raise no_text_field(widest, options, 1)
    body = top[header.line :]
    reader = csv.reader(
        chain(body, lines),
        delimiter=header.delimiter,
        quoting=csv.QUOTE_MINIMAL if _is_quoted(body, header) else csv.QUOTE_NONE,
        skipinitialspace=_is_padded(top[header.line - 1], header.delimiter),
        strict=True,
    )
    while True:
        line = header.line + reader.line_num + 1
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if "field limit" in str(error):
                raise too_large(line) from None
            yield line, Unreadable(f"not valid CSV ({error}). Check the row's quotation marks.")
            continue
        # A header comes again where files were joined.
        if any(cell.strip() for cell in cells) and _trimmed(cells) != header.names:
            yield line, _row(cells, header.names)


def _row(cells: list[str], names: list[str]) -> object:
    if len(cells) < len(names) or any(cell.strip() for cell in cells[len(names) :]):
        return Unreadable(
            f"the header has {len(names)} cells, but this row has {len(cells)}. Fix the row: "
            "a cell with a separator or a line break in it needs quotation marks."
        )
    # Of two columns with one name, the first counts.
    return dict(zip(reversed(names), reversed(cells[: len(names)]), strict=True))


def _lines(parts: Iterable[str]) -> Iterator[str]:
    rest, count = "", 0
    for part in parts:
        whole, newline, after = part.rpartition("\n")
        if newline:
            yield from io.StringIO(rest + whole + newline, newline="\n")
            rest, count = "", count + part.count("\n")
        rest += after
        if len(rest) > MAX_DOCUMENT_BYTES:
            raise too_large(count + 1)
    if rest:
        yield rest


def _find_header(lines: list[str], options: ReadOptions) -> _Header | None:
    """The first line that names a text field or a chat's fields. Whatever is above it is a title."""
    found = []
    for number, line in enumerate(lines, 1):
        delimiter = max(_DELIMITERS, key=lambda mark: len(_cells(line, mark, trim=False)))
        names = _cells(line, delimiter)
        if any(fields_to_read(tuple(names), options)):
            if options.text_field is None and _is_under_header(lines[: number - 1], len(names)):
                break
            alone = len(_cells(line, delimiter, trim=False)) == 1
            found.append(_Header(number, _ONE_COLUMN if alone else delimiter, names))
            if len(names) > 1:
                break
        elif found and line.strip(f" \n{_DELIMITERS}"):
            break
    # A title can be a word such as "Content", with the real header next.
    return found[-1] if found and len(found[-1].names) > 1 else next(iter(found), None)


def _is_under_header(above: list[str], width: int) -> bool:
    """Under `id,type,story`, the line `1,text,Once` is a row. An empty row parts a title from its table."""
    for delimiter in _DELIMITERS:
        rows = list(_lenient_rows(above, delimiter, skip_spaces=False))
        for cells in takewhile(any, reversed(rows)):
            if (
                sum(map(bool, cells)) >= max(2, width - 1)
                and len(cells) >= width
                and all(map(_COLUMN_NAME.fullmatch, cells))
            ):
                return True
    return False


def _cells(line: str, delimiter: str, *, trim: bool = True) -> list[str]:
    cells = next(_lenient_rows([line[:_SAMPLE_CHARS]], delimiter), [])
    return _trimmed(cells) if trim else cells


def _trimmed(cells: list[str]) -> list[str]:
    names = [cell.strip(" \t\xa0\ufeff") for cell in cells]
    while names and not names[-1]:
        names.pop()
    return names


def _lenient_rows(lines: list[str], delimiter: str, *, skip_spaces: bool = True) -> Iterator[list[str]]:
    with suppress(csv.Error):
        yield from csv.reader(lines, delimiter=delimiter, skipinitialspace=skip_spaces)


def _is_padded(header_line: str, delimiter: str) -> bool:
    """`id, text`: the space after each delimiter is not part of the cell."""
    return header_line.count(delimiter) == header_line.count(delimiter + " ") > 0


def _is_quoted(lines: list[str], header: _Header) -> bool:
    """Many TSV files are written with no quoting at all, and their cells may start with a quotation mark."""
    if header.delimiter != "\t" or any(
        line.count("\t") + 1 != len(header.names) for line in lines if line.strip()
    ):
        return True
    try:
        return all(
            len(row) in (0, len(header.names)) for row in csv.reader(lines, delimiter="\t", strict=True)
        )
    except csv.Error:
        return False
