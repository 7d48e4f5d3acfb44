"""Parse CSV and TSV as spreadsheets save them. Every cell is text, so `007` and `NA` stay as typed."""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice, takewhile
from typing import NamedTuple

from corpusmill.readers.fields import NoTextField, fields_to_read, no_text_field
from corpusmill.readers.files import MAX_DOCUMENT_BYTES, OpenFile, Unreadable, too_large
from corpusmill.readers.rows import BadRow, Dropped, Note, Parsed, Rows
from corpusmill.settings.inputs import ReadSettings

_DELIMITERS = ",\t;|"
_ONE_COLUMN = "\x1f"  # This delimiter splits nothing.
_HEADER_SEARCH = 50  # The header must be within this many lines of the top.
_SAMPLE_CHARS = 1 << 16
_COLUMN_NAME = re.compile(r"[^\W\d].{0,63}|")  # It is no date, nor the words after a title's comma.
_VALUE = re.compile(r"[-+]?\d.*|\w+://.*|\S+ \S+ .*", re.DOTALL)  # A number, date, URL or sentence.
_DIGITS = re.compile(r"\d+")
_TIGHT_DELIMITER = re.compile(f"[{_DELIMITERS}](?! )")
_PLAIN_NAME = re.compile(r"[^\W\d][\w./-]{0,31}( [\w./-]{1,16}){0,2}|")
_PRINTED_LIST = re.compile(r"""\[['"].*['"]\]""", re.DOTALL)
_SPARK_CELL = re.compile(r'(?:^|\t)"[^\t]*\\"')
_LONE_BACKSLASH = re.compile(r'(\\[\\"])|\\')


class _Header(NamedTuple):
    """A table's columns, and how its lines are cut into them."""

    line: int  # It is 0 if the file has no header.
    delimiter: str
    names: list[str]
    padded: bool = False  # As in `id, text`, where the space is no part of the cell.

    def fits(self, cells: list[str]) -> bool:
        """Tell whether a row has a cell for each name, and only blank ones after them."""
        return len(cells) >= len(self.names) and not any(cell.strip() for cell in cells[len(self.names) :])

    def fits_unquoted(self, line: str) -> bool:
        """Tell whether a line would fit if its quotation marks were only text."""
        return line.isspace() or self.fits(line.split(self.delimiter))


def csv_rows(source: OpenFile) -> Rows:
    """Find the header, the delimiter and the quoting, and yield each row as a dictionary."""
    csv.field_size_limit(MAX_DOCUMENT_BYTES)
    settings, top = source.settings, list(islice(_lines(source.parts()), 2 * _HEADER_SEARCH))
    header = _header(top, settings)
    for line, title in enumerate(top[: max(0, header.line - 1)], 1):
        if title.strip(f" \n{_DELIMITERS}"):
            yield Note("skipped_title_row", line)
    quoting: str = settings.quoting
    if quoting == "auto" and header.delimiter == "\t":
        quoting = _tsv_quoting(source, header, top)
    # Stray quotation marks join rows silently, and only where each line would also pass for a row.
    all_fit, joined = quoting == "auto", 0
    one_column = len(header.names) == 1 and source.suffix != ".tsv"
    # In a TSV, one properly quoted row does not prove that the others are quoted. A quoted header does.
    doubt_each_row = (
        settings.quoting == "auto"
        and header.delimiter == "\t"
        and len(header.names) > 1
        and not (header.line and '"' in top[header.line - 1])
    )
    text_places = [header.names.index(name) for name in fields_to_read(header.names, settings)[0]]
    for line, raw, cells in _records(source, header, quoting):
        if (
            doubt_each_row
            and len(raw) > 1
            and all(map(header.fits_unquoted, raw))
            and '""' not in "".join(raw)
        ):
            raise _unclear_quoting(line, settings)
        all_fit = all_fit and all(map(header.fits_unquoted, raw))
        joined = joined or (line if len(raw) > 1 else 0)
        if one_column and all_fit and raw[0].startswith('"'):  # Any line fits, so the escapes decide.
            all_fit = '""' not in "".join(raw) and (len(raw) > 1 or "," not in raw[0])
        if settings.quoting == "auto" and quoting == "none" and _SPARK_CELL.search(raw[0]):
            raise Unreadable(
                f"a backslash here may escape a quotation mark, or be text. Set {settings.key}.quoting to "
                "backslash for the first, or to none for the second.",
                line,
            )
        if isinstance(cells, csv.Error):
            problem = str(cells).replace(f"'{_ONE_COLUMN}'", "the line's end")
            yield _bad_row(line, f"not valid CSV ({problem})", raw, settings)
        elif not any(cell.strip() for cell in cells):
            continue
        elif header.fits(cells):
            yield _row(line, cells, header, text_places, settings)
        else:
            problem = f"the header has {len(header.names)} cells, but this row has {len(cells)}"
            yield _bad_row(line, problem, raw, settings)
    if all_fit and joined:
        raise _unclear_quoting(joined, settings)


def sheet_rows(rows: Iterator[tuple[int, list[str]]], settings: ReadSettings) -> Rows:
    """Find the header among a spreadsheet's numbered rows as in a CSV, and yield those under it."""
    if not (first := dict(islice(rows, 2 * _HEADER_SEARCH))):
        return
    # The empty rows above count for nothing, but one under a title sets it apart from the header.
    numbers = [each for line in first for each in ([line] if line - 1 in first else [0, line])]
    cells = ([" ".join(cell[:200].split()) for cell in first.get(line, [])] for line in numbers)
    csv.writer(top := io.StringIO(), lineterminator="\n").writerows(cells)
    header = _header(top.getvalue().splitlines(True), settings.model_copy(update={"delimiter": ","}))
    start = numbers[header.line - 1] if header.line else 0
    text_places = [header.names.index(name) for name in fields_to_read(header.names, settings)[0]]
    for line, row in chain(first.items(), rows):
        if line < start:
            yield Note("skipped_title_row", line)
        elif line > start:
            yield _row(line, row + [""] * (len(header.names) - len(row)), header, text_places, settings)


def _row(
    line: int, cells: list[str], header: _Header, text_places: list[int], settings: ReadSettings
) -> Parsed | Dropped | Note:
    if header.names == _trimmed(cells):  # The header comes again where files were joined.
        return Note("skipped_repeated_header", line)
    text = next((cells[place] for place in text_places if cells[place].strip()), "")
    if text.startswith("[") and settings.format == "auto" and _PRINTED_LIST.fullmatch(text):
        return Dropped("list_in_cell", line)
    # Of two columns with one name, the first counts.
    return Parsed(line, dict(zip(reversed(header.names), reversed(cells[: len(header.names)]), strict=True)))


def looks_like_table(head: str, settings: ReadSettings) -> bool:
    """Tell whether text starts with a header of several columns, and rows that fit it."""
    lines = head[:_SAMPLE_CHARS].splitlines(keepends=True)
    # A space after every delimiter suggests a sentence, not a header.
    header = _find_header(lines[:1], settings) if lines and _TIGHT_DELIMITER.search(lines[0]) else None
    if header is None or len(header.names) < 2 or header.padded:
        return False
    rows = [row for row in islice(_lenient_rows(lines, header.delimiter), 1, 6) if row]
    return bool(rows) and all(len(row) == len(header.names) for row in rows[: max(1, len(rows) - 1)])


def may_be_table(head: str) -> bool:
    """Tell whether text may be a table: a first line of any names fits at least half of the next rows."""
    lines = head[:_SAMPLE_CHARS].splitlines(keepends=True)
    for delimiter in _DELIMITERS:
        rows = filter(None, _lenient_rows(lines, delimiter, skip_spaces=False))
        names = next(rows, [])
        if sum(map(bool, names)) > 1 and all(map(_PLAIN_NAME.fullmatch, names)):
            fits = [len(row) == len(names) for row in islice(rows, _HEADER_SEARCH)]
            if fits and 2 * sum(fits) >= len(fits):
                return True
    return False


def _bad_row(line: int, problem: str, raw: list[str], settings: ReadSettings) -> BadRow:
    key = f"{settings.key}.quoting"
    if any('\\"' in line for line in raw) and settings.quoting != "backslash":
        return BadRow(line, f"{problem}. If backslashes escape the quotation marks, set {key} to backslash.")
    return BadRow(
        line,
        f"{problem}. A cell with a delimiter or a line break in it needs quotation marks around it. "
        f"If the file's quotation marks are only text, set {key} to none.",
    )


def _unclear_quoting(line: int, settings: ReadSettings) -> Unreadable:
    return Unreadable(
        "a quotation mark here may open a quoted cell, or be part of the text. Set "
        f"{settings.key}.quoting to double for the first, or to none for the second.",
        line,
    )


def _records(
    source: OpenFile, header: _Header, quoting: str
) -> Iterator[tuple[int, list[str], list[str] | csv.Error]]:
    """Yield each row under the header: its first line's number, its lines, and its cells."""
    raw: list[str] = []

    def lines() -> Iterator[str]:
        for text in islice(_lines(source.parts()), header.line, None):
            raw.append(text)
            # Spark leaves the backslashes of an unquoted C:\path as they are.
            if quoting == "backslash":
                text = _LONE_BACKSLASH.sub(lambda found: found[1] or r"\\", text)
            yield text

    reader = csv.reader(
        lines(),
        delimiter=header.delimiter,
        quoting=csv.QUOTE_NONE if quoting == "none" else csv.QUOTE_MINIMAL,
        escapechar="\\" if quoting == "backslash" else None,
        skipinitialspace=header.padded,
        strict=True,
    )
    while True:
        line, raw = header.line + reader.line_num + 1, []
        try:
            yield line, raw, next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if "field limit" in str(error):
                raise too_large(line) from None
            yield line, raw, error


def _tsv_quoting(source: OpenFile, header: _Header, top: list[str]) -> str:
    """Choose a TSV's quoting, or refuse a file that fits two.

    Many TSV files have no quoting, so both readings are tried, and the one with fewer bad rows wins.
    """
    misfits, first_quote = 0, 0
    with suppress(Unreadable):  # It is raised again when the rows get that far.
        for line, text in enumerate(islice(_lines(source.parts()), header.line, None), header.line + 1):
            if not header.fits_unquoted(text):
                misfits += 1
            if text.startswith('"') or '\t"' in text or (header.padded and '"' in text):
                first_quote = first_quote or line
    if not first_quote:
        return "none"
    faults, joined_at, proved = 0, None, header.line > 0 and '"' in top[header.line - 1]
    try:
        for line, raw, cells in _records(source, header, "double"):
            if isinstance(cells, csv.Error) or (raw[0].strip() and not header.fits(cells)):
                faults += 1
            elif not proved:  # Only a writer that quotes doubles the marks inside a cell.
                proved = any(
                    '"' in cell and '"{}"'.format(cell.replace('"', '""')) in "".join(raw) for cell in cells
                )
                joined_at = joined_at or (line if len(raw) > 1 else None)
    except Unreadable:
        return "none" if faults or not misfits else "double"
    if faults == misfits and not proved:
        raise _unclear_quoting(joined_at or first_quote, source.settings)
    return "double" if faults <= misfits else "none"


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


def _header(top: list[str], settings: ReadSettings) -> _Header:
    """Take the header from the settings, or find it among the first lines."""
    marks = settings.delimiter or _DELIMITERS
    if names := list(settings.header or ()):
        first = [line for line in top if line.strip()]
        fitting = (mark for mark in marks if len(next(_lenient_rows(first, mark), [])) == len(names))
        return _Header(0, settings.delimiter or (next(fitting, ",") if names[1:] else _ONE_COLUMN), names)
    header = _find_header(top[:_HEADER_SEARCH], settings)
    if header and (settings.text_field or not _is_row(header, top, settings)):
        return header
    fix = f"If the file has no header, name its columns in {settings.key}.header, as in [id, text]."
    if header:
        problem = "no header was found, only a row that looks like one"
        raise Unreadable(f"{problem}. {fix} If it has, set `text_field`.", header.line)
    widest: list[str] = max((_cells(line, mark) for line in top[:3] for mark in marks), key=len, default=[])
    raise NoTextField(f"{no_text_field(widest, settings)} {fix}", 1)


def _is_row(header: _Header, top: list[str], settings: ReadSettings) -> bool:
    """Tell whether a supposed header, such as `1,text,Once`, is really a row.

    It is if the column under `text` holds only short labels, and either `text` is one of them or another
    cell of the line looks like a value.
    """
    names, _ = fields_to_read(header.names, settings)
    if not names or len(header.names) < 2:
        return False
    place = header.names.index(names[0])
    rows = [
        row for row in _lenient_rows(top[header.line :], header.delimiter) if _trimmed(row) != header.names
    ]
    below = [row[place].strip() for row in rows if len(row) > place]
    is_value = names[0] in below or any(map(_VALUE.fullmatch, header.names))
    for name, *cells in zip(header.names, *filter(None, rows), strict=False):  # As a1, above a2 and a3.
        is_value |= bool(cells and _DIGITS.search(name)) and all(
            _DIGITS.sub("0", cell.strip()) == _DIGITS.sub("0", name) for cell in cells
        )
    return is_value and all(re.fullmatch(r"[\w/-]{0,20}( [a-z]{1,12})?", cell, re.ASCII) for cell in below)


def _find_header(lines: list[str], settings: ReadSettings) -> _Header | None:
    """Find the first line that names a text field or a chat's fields. Whatever is above it is a title."""
    found = []
    for number, line in enumerate(lines, 1):
        delimiter = settings.delimiter or max(
            _DELIMITERS, key=lambda mark: len(_cells(line, mark, trim=False))
        )
        names = _cells(line, delimiter)
        if any(fields_to_read(names, settings)):
            if settings.text_field is None and _is_under_header(lines[: number - 1], len(names)):
                break
            alone = not settings.delimiter and len(_cells(line, delimiter, trim=False)) == 1
            padded = line.count(delimiter) == line.count(delimiter + " ") > 0
            found.append(_Header(number, _ONE_COLUMN if alone else delimiter, names, padded))
            if len(names) > 1:
                break
        elif found and line.strip(f" \n{_DELIMITERS}"):
            break
    # A title can be a word such as "Content", with the real header next.
    return found[-1] if found and len(found[-1].names) > 1 else next(iter(found), None)


def _is_under_header(above: list[str], width: int) -> bool:
    """Tell whether a line above, up to the nearest empty row, looks like a header such as `id,type,story`."""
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
