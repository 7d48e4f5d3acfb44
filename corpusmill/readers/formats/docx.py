"""Read a Word document as it stands with its tracked changes accepted, laid out as a page's text is."""

import re
import zipfile
from collections.abc import Iterator
from xml.etree.ElementTree import Element

from corpusmill.readers.files import OpenFile
from corpusmill.readers.formats.text import prose_rows
from corpusmill.readers.formats.zip import main_part, opened_zip, related_parts, xml_tree
from corpusmill.readers.notation import numeral, scripted
from corpusmill.readers.rows import Rows

# Deleted text, a ruby's reading, a drawing's second copy for old programs, and properties.
_UNSHOWN = {"del", "moveFrom", "rt", "Fallback", "pPr", "rPr", "sdtPr"}
_CHARACTERS = {"tab": "\t", "ptab": "\t", "br": "\n", "cr": "\n", "noBreakHyphen": "-"}
_NOTES = {"footnoteReference": "footnotes", "endnoteReference": "endnotes"}
_SCRIPTS = {"superscript": "^", "subscript": "_"}
_NUMERALS = {"lowerLetter": "a", "upperLetter": "A", "lowerRoman": "i", "upperRoman": "I"}
_OFF = ("0", "false", "off")
_MOST_STYLES = 20  # A style may be based on itself.
# A formula's structures as LaTeX, with the names of their parts.
_LATEX = {
    "f": r"\frac{<num>}{<den>}",
    "sSup": "<e>^{<sup>}",
    "sSub": "<e>_{<sub>}",
    "sSubSup": "<e>_{<sub>}^{<sup>}",
    "sPre": "{}_{<sub>}^{<sup>}<e>",
    "rad": r"\sqrt[<deg>]{<e>}",
    "nary": "_{<sub>}^{<sup>} <e>",
    "limLow": "<e>_{<lim>}",
    "limUpp": "<e>^{<lim>}",
    "func": "<fName> <e>",
    "bar": r"\overline{<e>}",
}
_OPERATORS = {"∑": r"\sum", "∏": r"\prod", "∫": r"\int"}
_DELIMITERS = {"beg": "(", "sep": "|", "end": ")"}
_ACCENTS = {"\u0303": "tilde", "\u0304": "bar", "\u0305": "bar", "\u0307": "dot", "\u20d7": "vec"}


def docx_rows(source: OpenFile) -> Rows:
    """Yield the body's text, and after it the notes that it refers to."""
    with opened_zip(source.file, "DOCX") as package:
        text = _Document(package).text()
    yield from prose_rows(lambda: [text], source.settings)


class _Document:
    """A document's parts, and the counts of its lists and notes so far."""

    def __init__(self, package: zipfile.ZipFile) -> None:
        main = main_part(package)
        paths = dict(related_parts(package, main).values())
        self.body = xml_tree(package, main)

        def by_id(part: str, tag: str, key: str) -> dict[str | None, Element]:
            found = xml_tree(package, paths[part]).findall(tag) if part in paths else []
            return {element.get(key): element for element in found}

        self.styles = by_id("styles", "style", "styleId")
        self.lists = by_id("numbering", "num", "numId")
        self.list_kinds = by_id("numbering", "abstractNum", "abstractNumId")
        self.notes = {part: by_id(part, "*", "id") for part in _NOTES.values()}
        self.cited: list[Element] = []
        self.counts: dict[str | None, dict[int, int]] = {}
        self.restarted: set[tuple[str | None, int]] = set()

    def text(self) -> str:
        texts = [self._joined(self.body)]
        texts += (f"[{number}] {self._joined(note).strip()}" for number, note in enumerate(self.cited, 1))
        return "\n\n".join(texts)

    def _joined(self, parent: Element) -> str:
        """Part blocks by a blank line, but keep a list's items together."""
        parts, was_item = [], False
        for text, is_item in self._blocks(parent):
            if text.strip():
                parts += ["\n" if is_item and was_item else "\n\n", text]
                was_item = is_item
        return "".join(parts[1:])

    def _blocks(self, parent: Element) -> Iterator[tuple[str, bool]]:
        """Yield the text of each paragraph and table, and whether it is a list's item."""
        carried = ""
        for child in parent:
            if child.tag == "p":
                text, carried = carried + self._inline(child), ""
                if child.find("pPr/rPr/del") is not None or child.find("pPr/rPr/moveFrom") is not None:
                    carried = text  # The paragraph's end was deleted.
                    continue
                marker = self._marker(child)
                is_heading = self._property(child, "outlineLvl") not in (None, "9")
                if text.strip():
                    yield marker + text.lstrip("\n").rstrip(), bool(marker) and not is_heading
            elif child.tag == "tbl":
                yield "\n".join(filter(str.strip, map(self._row, _inside(child, "tr")))), False
            elif child.tag not in _UNSHOWN:
                yield from self._blocks(child)
        yield carried, False

    def _row(self, row: Element) -> str:
        if row.find("trPr/del") is not None:
            return ""
        cells = []
        for cell in _inside(row, "tc"):
            span = min(int(_value(cell, "tcPr/gridSpan") or 1), 63)  # Word allows no more columns.
            cells += [" ".join(self._joined(cell).split()), *[""] * (span - 1)]
        return "\t".join(cells).rstrip("\t")

    def _inline(self, parent: Element) -> str:
        pieces: list[tuple[str, str]] = []
        for script, text in self._pieces(parent, ""):
            # Word cuts runs anywhere, also inside an exponent.
            if script and pieces and pieces[-1][0] == script:
                text = pieces.pop()[1] + text
            pieces.append((script, text))
        return "".join(scripted(script, text) if script else text for script, text in pieces)

    def _pieces(self, parent: Element, script: str) -> Iterator[tuple[str, str]]:
        """Yield each piece of text, with `^` or `_` if it is raised or lowered."""
        for child in parent:
            if child.tag == "t":
                yield script, child.text or ""
            elif child.tag in _CHARACTERS:
                yield "", _CHARACTERS[child.tag]
            elif child.tag == "r":
                if self._property(child, "vanish") in (None, *_OFF):
                    yield from self._pieces(child, _SCRIPTS.get(self._property(child, "vertAlign") or "", ""))
            elif child.tag in _NOTES:
                if (note := self.notes[_NOTES[child.tag]].pop(child.get("id"), None)) is not None:
                    self.cited.append(note)
                    yield "", f"[{len(self.cited)}]"
            elif child.tag == "oMathPara":
                yield "", "\n".join(f"$${_latex(each)}$$" for each in child.iterfind("oMath"))
            elif child.tag == "oMath":
                yield "", f"${_latex(child)}$"
            elif child.tag == "txbxContent":
                yield "", f"\n{self._joined(child)}\n"
            elif child.tag not in _UNSHOWN:
                yield from self._pieces(child, script)

    def _property(self, element: Element, path: str) -> str | None:
        """Return a property of a paragraph or a run: its own, else that of its style or of those above."""
        kind = element.tag
        style = _value(element, f"{kind}Pr/{kind}Style")
        for _ in range(_MOST_STYLES):
            if (value := _value(element, f"{kind}Pr/{path}")) is not None or style not in self.styles:
                return value
            element = self.styles[style]
            style = _value(element, "basedOn")
        return None

    def _marker(self, paragraph: Element) -> str:
        """Count a list's item, and return its indentation with its bullet or its number."""
        name, depth = self._property(paragraph, "numPr/numId"), self._property(paragraph, "numPr/ilvl")
        if name not in self.lists:
            return ""
        own, level = self.lists[name], min(int(depth or 0), 8)
        kind = _value(own, "abstractNumId")
        defined = [*self.list_kinds.get(kind, own).iter("lvl"), *own.iter("lvl")]
        levels = {int(each.get("ilvl", 0)): each for each in defined}
        if level not in levels:
            return ""
        counts = self.counts[kind] = {at: n for at, n in self.counts.get(kind, {}).items() if at <= level}
        restart = _value(own, f"lvlOverride[@ilvl='{level}']/startOverride")
        if restart and (name, level) not in self.restarted:
            self.restarted.add((name, level))
            counts[level] = int(restart)
        else:
            counts[level] = counts[level] + 1 if level in counts else int(_value(levels[level], "start") or 1)

        def number(found: re.Match[str]) -> str:
            at = int(found[1]) - 1
            return numeral(counts.get(at, 1), _NUMERALS.get(_value(levels.get(at, own), "numFmt") or ""))

        label = re.sub(r"%(\d)", number, (_value(levels[level], "lvlText") or "")[:100]).strip()
        if label and _value(levels[level], "numFmt") == "bullet":
            label = "•"
        is_heading = self._property(paragraph, "outlineLvl") not in (None, "9")
        return label and f"{'' if is_heading else '  ' * level}{label} "


def _value(element: Element, path: str) -> str | None:
    found = element.find(path)
    return None if found is None else found.get("val", "")


def _inside(parent: Element, tag: str) -> Iterator[Element]:
    """Yield a table's rows or a row's cells, which a content control may wrap."""
    for child in parent:
        yield from [child] if child.tag == tag else _inside(child, tag)


def _latex(element: Element) -> str:
    """Write an element of Office's mathematics as LaTeX. An unknown structure gives its parts in order."""

    def part(found: re.Match[str]) -> str:
        return "".join(map(_latex, element.findall(found[1])))

    tag = element.tag
    if tag == "t":
        return re.sub(r"[{}%#]", r"\\\g<0>", element.text or "").replace("\u200b", "")
    if tag in _UNSHOWN or tag.endswith("Pr"):
        return ""
    if tag in _LATEX:
        sign = (_value(element, "naryPr/chr") or "∫") if tag == "nary" else ""
        text = _OPERATORS.get(sign, sign) + re.sub(r"<(\w+)>", part, _LATEX[tag])
        return re.sub(r"[_^]\{\}|(?<=\\sqrt)\[\]", "", text)
    if tag in ("m", "eqArr"):
        rows = [" & ".join(map(_latex, row.findall("e"))) for row in element.findall("mr")]
        lines, name = (rows, "matrix") if rows else (list(map(_latex, element.findall("e"))), "aligned")
        return rf"\begin{{{name}}}" + r" \\ ".join(lines) + rf"\end{{{name}}}"
    if tag == "d":
        marks = [(_value(element, f"dPr/{name}Chr"), usual) for name, usual in _DELIMITERS.items()]
        left, between, right = (
            re.sub("[{}]", r"\\\g<0>", usual if own is None else own) for own, usual in marks
        )
        return left + between.join(map(_latex, element.findall("e"))) + right
    text = "".join(map(_latex, element))
    return rf"\{_ACCENTS.get(_value(element, 'accPr/chr') or '', 'hat')}{{{text}}}" if tag == "acc" else text
