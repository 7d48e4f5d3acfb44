"""Read an Excel workbook's sheets as tables of text, in memory that does not grow with them."""

import datetime
import re
import struct
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from typing import IO
from xml.etree.ElementTree import Element

from corpusmill.chat.chat import whole_characters
from corpusmill.readers.fields import NoTextField
from corpusmill.readers.files import OpenFile, check_expansion, size_of
from corpusmill.readers.formats.csv import sheet_rows
from corpusmill.readers.formats.xml import xml_elements
from corpusmill.readers.formats.zip import main_part, opened_zip, part_blocks, related_parts, xml_tree
from corpusmill.readers.rows import Note, Parsed, Rows

_SPAN = struct.Struct("<QQ")
_COLUMN = re.compile(r"[A-Z]{1,3}")
_ESCAPE = re.compile(r"_x([0-9A-Fa-f]{4})_")
# What a number format shows as it is: quoted or escaped text, padding, a colour or a locale.
_LITERAL = re.compile(r'"[^"]*"|[\\_*].|\[(?![hms]+\])[^\]]*\]|general')
# The formats that a workbook names by their numbers alone, as far as they change how a number reads.
_BUILT_IN = {
    **dict.fromkeys([*range(14, 18), 22, *range(27, 32), 36, *range(50, 59)], "ymd"),
    **dict.fromkeys([*range(18, 22), *range(32, 36), 45, 47], "h:m"),
    **{9: "0%", 10: "0%", 46: "[h]:m"},
}


def xlsx_rows(source: OpenFile) -> Rows:
    """Yield the rows of each visible sheet, with its name in the field `sheet`."""
    size = size_of(source.file)
    with (
        opened_zip(source.file, "xlsx") as package,
        tempfile.TemporaryFile() as texts,
        tempfile.TemporaryFile() as spans,
    ):
        book = _Workbook(package, size, texts, spans)
        for sheet in book.index.iterfind("sheets/sheet"):
            name, (kind, path) = sheet.get("name", ""), book.parts[sheet.attrib["id"]]
            if kind != "worksheet":
                continue
            if sheet.get("state", "visible") != "visible":
                yield Note("skipped_sheet", detail=f"{name}: hidden")
                continue
            try:
                for row in sheet_rows(book.rows(path), source.settings):
                    if isinstance(row, Parsed) and isinstance(row.value, dict):
                        row.value.setdefault("sheet", name)
                    yield row
            except NoTextField as fault:
                yield Note("skipped_sheet", detail=f"{name}: {str(fault).partition('. ')[0]}")


class _Workbook:
    """What the sheets share. Excel keeps all their text in one list, so that goes to disk."""

    def __init__(self, package: zipfile.ZipFile, size: int, texts: IO[bytes], spans: IO[bytes]) -> None:
        main = main_part(package)
        self.package, self.size, self.texts, self.spans = package, size, texts, spans
        self.index, self.parts = xml_tree(package, main), related_parts(package, main)
        paths, self.unpacked, self.shared = dict(self.parts.values()), 0, 0
        if "sharedStrings" in paths:
            for item in xml_elements(part_blocks(package, paths["sharedStrings"]), ["si"]):
                spans.write(_SPAN.pack(texts.tell(), texts.write(_text(item).encode())))
                self.shared += 1
        styles = xml_tree(package, paths["styles"]) if "styles" in paths else Element("")
        codes = _BUILT_IN | {
            int(each.attrib["numFmtId"]): _LITERAL.sub("", each.attrib["formatCode"].lower()).split(";")[0]
            for each in styles.iterfind("numFmts/numFmt")
        }
        self.formats = [codes.get(int(each.get("numFmtId", 0)), "") for each in styles.iterfind("cellXfs/xf")]
        self.is_1904 = any(each.get("date1904") in ("1", "true") for each in self.index.iter("workbookPr"))

    def rows(self, path: str) -> Iterator[tuple[int, list[str]]]:
        """Yield the number and the cells of each row that is not empty."""
        number = 0
        for row in xml_elements(part_blocks(self.package, path), ["row"]):
            number, column, cells = int(row.get("r", number + 1)), -1, list[str]()
            for cell in row.findall("c"):
                place = _COLUMN.match(cell.get("r", ""))
                column = _column_number(place[0]) if place else column + 1
                if text := self._cell(cell):
                    cells += [*[""] * (column - len(cells)), text]
                    # Many cells can name one long text.
                    self.unpacked += len(text)
                    check_expansion(self.unpacked, self.size)
            if any(map(str.strip, cells)):
                yield number, cells

    def _cell(self, cell: Element) -> str:
        kind, value = cell.get("t", "n"), cell.findtext("v", "")
        if kind == "inlineStr":
            return "".join(map(_text, cell.findall("is")))
        if not value or kind == "e":
            return ""
        if kind == "s":
            if not 0 <= int(value) < self.shared - 1:  # The last entry is that of the list's root.
                raise ValueError("a cell names a text that it lacks")
            self.spans.seek(_SPAN.size * int(value))
            start, length = _SPAN.unpack(self.spans.read(_SPAN.size))
            self.texts.seek(start)
            return self.texts.read(length).decode()
        if kind == "b":
            return "TRUE" if value in ("1", "true") else "FALSE"
        if kind != "n":
            return _unescaped(value).removesuffix("T00:00:00") if kind == "d" else _unescaped(value)
        style = int(cell.get("s", 0))
        return self._number(value, self.formats[style] if style < len(self.formats) else "")

    def _number(self, value: str, code: str) -> str:
        """Write a number as it was typed. Excel keeps 15 digits, and a date as a count of days."""
        number = float(value)
        if re.search("[ymdhs]", code) and number >= 0:
            with suppress(OverflowError):
                return self._moment(number, code)
        if "%" in code:
            return f"{number * 100:.15g}%"
        if value.isdecimal() or (number.is_integer() and abs(number) < 1e15):
            digits = value if value.isdecimal() else str(int(number))
            return digits if code.strip("0") else digits.zfill(len(code))
        return f"{number:.15g}"

    def _moment(self, days: float, code: str) -> str:
        seconds = round(days * 86400)
        has_no_date = re.search("[hs]", code) and not re.search("[yd]", code)
        if has_no_date or "[" in code or (days < 1 and "h" in code):
            return f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}"
        # Excel counts a 29 February 1900, which there was not.
        start = (1904, 1, 1) if self.is_1904 else (1899, 12, 31 if days < 60 else 30)
        moment = datetime.datetime(*start) + datetime.timedelta(seconds=seconds)
        return moment.isoformat().removesuffix("T00:00:00")


def _column_number(letters: str) -> int:
    return sum(26**power * (ord(letter) - 64) for power, letter in enumerate(reversed(letters))) - 1


def _text(item: Element) -> str:
    """Join the runs of a text, without the readings that Japanese workbooks keep beside it."""
    runs = (child if child.tag == "t" else child.find("t") for child in item if child.tag in ("t", "r"))
    return _unescaped("".join(run.text or "" for run in runs if run is not None))


def _unescaped(text: str) -> str:
    if "_x" in text:
        text = whole_characters(_ESCAPE.sub(lambda found: chr(int(found[1], 16)), text))
    return text.replace("\r\n", "\n").replace("\r", "\n")
