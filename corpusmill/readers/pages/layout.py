"""Lay a page's elements out as lines of text that mean what the page shows."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from turbohtml import Element, Text

from corpusmill.readers.notation import fenced, numeral, scripted
from corpusmill.readers.pages.formulas import FORMULA

# What each element of the HTML standard, obsolete ones included, means for text. Any other is `inline`.
ELEMENTS = {
    # Code for the browser, media with their fallbacks, and the values of controls.
    "never": """area audio base canvas datalist embed frame frameset head iframe img input link map meta
        meter noembed noframes object optgroup option param picture progress script select selectedcontent
        source style svg template textarea title track video applet col colgroup""",
    # Text that an edit has taken out, and readings that would break up the words beneath them.
    "omitted": "del rp rt rtc",
    "inline": """abbr acronym b bdi bdo big cite data dfn em font i ins mark nobr noscript output rb ruby
        slot small span strong time u var wbr""",
    "paragraph": "address blockquote details dl fieldset figure h1 h2 h3 h4 h5 h6 hgroup hr p",
    "line": """article aside body caption center dd dialog div dt figcaption footer form header html legend
        main marquee nav search section summary tbody td tfoot th thead tr""",
    "spaced": "button label",
    "link": "a",
    "break": "br",
    "list": "dir menu ol ul",
    "item": "li",
    "table": "table",
    "preformatted": "listing plaintext pre xmp",
    "marked": "code kbd q s samp strike sub sup tt",  # `_with_marks` writes them.
    "formula": FORMULA,  # It has taken the place of `math`.
}
NEVER_TEXT = ",".join(ELEMENTS["never"].split())
_KINDS = {tag: kind for kind, tags in ELEMENTS.items() for tag in tags.split()}
_CODE = ("code", "kbd", "samp", "tt")

# Highlighters that write code with no <pre>: GitHub's, SyntaxHighlighter, Crayon and CodeMirror.
_OTHER_CODE = (
    "table.js-file-line-container,.syntaxhighlighter td.code,.crayon-pre,.urvanov-syntax-highlighter-pre,"
    ".cm-content,.CodeMirror-code"
)
_GUTTERS = (
    "[class*=line i][class*=num i],[class*=lineno i],[class*=gutter i],.ln,.lnt,.lnr,.line-no,.blob-num,"
    "[class*=-nums],.hljs-ln-numbers,[style*=user-select],.select-none,[aria-hidden=true]"
)
_NUMBERS = re.compile(r"[\d\s]*\d[\s.:|]*")
_EMBEDDED = re.compile(r"(data:[\w/+.;=-]{0,100};base64,)[A-Za-z0-9+/=]{100,}")
_MOST_INDENTED = 10  # Deeper lists are indented no further.
_MOST_SPANNED = 1 << 20  # The characters that spanning cells may add to a page.
_LONGEST_CELL = 1000  # A cell with several lines and more characters is a column of the page's layout.
_LONGEST_MARKED = 10_000  # Longer text follows a tag that was left open.


@dataclass(slots=True)
class Line:
    """A paragraph, a heading, an item, a table's row or a whole block of code."""

    text: str
    tag: str  # That of the element around it.
    linked: int = 0  # How many of its characters are in links to other pages.
    is_apart: bool = False  # Whether a blank line comes before it.
    marker: str = ""  # A list's indentation, and its bullet or number.


def joined(lines: Iterable[Line]) -> str:
    text = "".join(("\n\n" if line.is_apart else "\n") + line.marker + line.text for line in lines)
    text = text.lstrip("\n")
    return _EMBEDDED.sub(r"\1…", text) if ";base64," in text else text


def mark_code(body: Element) -> None:
    """Make each block of code a <pre> that holds its text alone, with no line numbers or buttons."""
    cells = set()
    for node in body.select(f"pre,listing,plaintext,xmp,code,{_OTHER_CODE}"):
        if (node.tag == "code" and not _is_block(node)) or node.closest("body") is None:
            continue
        if (cell := node.closest("td:first-child+td")) and cell not in cells:
            cells.add(cell)
            before = next(each for each in cell.previous_siblings if isinstance(each, Element))
            if _is_gutter(before):
                before.clear()
        for gutter in node.select(_GUTTERS):
            if _NUMBERS.fullmatch(gutter.text[:100_000].strip()):
                gutter.extract()
        parts: list[str] = []
        _gather_code(node.remove("button,.headerlink"), parts)
        node.tag, node.text = "pre", "".join(parts).replace("\xa0", " ").replace("\u200b", "")


def _is_block(code: Element) -> bool:
    is_styled = "white-space:pre" in (code.attr("style") or "").replace(" ", "") and "\n" in code.text.strip()
    return is_styled or (len(code) > 1 and code.select_one("br,div") is not None)


def _is_gutter(cell: Element) -> bool:
    numbers = "".join(cell.text.split())
    count = sum(1 for _ in cell.stripped_strings) if "\n" not in cell.text.strip() else len(cell.text.split())
    is_named = cell.matches(_GUTTERS) or cell.select_one(_GUTTERS) is not None
    return numbers.isdecimal() and (is_named or (count > 1 and numbers.startswith("12")))


def _gather_code(node: Element, parts: list[str]) -> None:
    """Collect the text of code whose lines end in newlines, in <br> or with their own elements."""
    is_after_block = False
    for child in node:
        if type(child) is Text:
            # Between the rows of a table, and after a line's own element, a newline is only the markup's.
            if not (child.data.isspace() and (is_after_block or node.tag in ("table", "tbody", "tr"))):
                parts.append(child.data)
        elif type(child) is Element:
            tag, start = child.tag, len(parts)
            is_after_block = tag in ("div", "p", "li", "tr", "pre")
            if is_after_block and parts and not parts[-1].endswith("\n"):
                parts.append("\n")
                start += 1
            _gather_code(child, parts)
            is_ended = len(parts) > start and parts[-1].endswith("\n")
            if tag == "br" or (not is_ended and (is_after_block or _is_unended_line(child))):
                parts.append("\n")


def _is_unended_line(node: Element) -> bool:
    """Tell an inline element that a style sheet makes a line, as the next follows with no newline between."""
    after = node.next_sibling
    if type(after) is not Element or after.tag == "br":
        return False
    return node.matches(".line,.code-line,.token-line,[data-line]")


class Layout:
    """The lines of an element. A method `_KIND` lays out each kind of `ELEMENTS`."""

    def __init__(self, root: Element) -> None:
        self.lines: list[Line] = []
        self.spans: list[tuple[int, int]] = []  # The lines of each longer division, inner ones first.
        self._parts: list[str] = []
        self._tag, self._marker, self._depth = "", "", 0
        self._linked, self._spanned = 0, 0
        self._is_apart = self._is_in_code = False
        self._visit([root])
        self._end_line()

    def _visit(self, nodes: Iterable[object]) -> None:
        parts = self._parts
        for node in nodes:
            if type(node) is Text:
                # Most texts are only the markup's own indentation, which starts no line.
                if not (text := node.data).isspace() or parts:
                    parts.append(text)
            elif type(node) is Element:
                if method := _METHODS.get(node.tag):
                    method(self, node)
                else:
                    self._visit(node)

    def _end_line(self) -> None:
        if self._parts:
            text = "".join(self._parts)
            if words := text.replace("\xad", "").replace("\u200b", "").split():
                self._add(" ".join(words), self._tag, self._linked)
            self._parts.clear()
            self._linked = 0

    def _add(self, text: str, tag: str, linked: int = 0) -> None:
        self.lines.append(Line(text, tag, linked, self._is_apart, self._marker))
        self._is_apart, self._marker = False, " " * len(self._marker)

    def _part(self) -> None:
        """End the paragraph. Those of a list's items have no blank lines between them."""
        self._end_line()
        self._is_apart = self._is_apart or not self._depth

    def _omitted(self, node: Element) -> None:
        """Give no text."""

    def _line(self, node: Element) -> None:
        if self._parts:
            self._end_line()
        outer, self._tag, start = self._tag, node.tag, len(self.lines)
        self._visit(node)
        if self._parts:
            self._end_line()
        self._tag = outer
        if len(self.lines) > start + 1:
            self.spans.append((start, len(self.lines)))

    def _paragraph(self, node: Element) -> None:
        self._part()
        outer, self._tag = self._tag, node.tag
        self._visit(node)
        self._part()
        self._tag = outer

    def _break(self, node: Element) -> None:
        count = len(self.lines)
        self._end_line()
        if len(self.lines) == count:
            self._part()

    def _spaced(self, node: Element) -> None:
        self._parts.append(" ")
        self._visit(node)
        self._parts.append(" ")

    def _link(self, node: Element) -> None:
        count, start = len(self.lines), len(self._parts)
        self._visit(node)
        if (node.attr("href") or "#").startswith("#"):
            if len(self._parts) == start + 1 and self._parts[-1].strip() in ("¶", "#", "§", "🔗", "\uf0c1"):
                self._parts.pop()
            return
        for line in self.lines[count:]:
            line.linked = len(line.text)
        self._linked += len("".join(self._parts[start if len(self.lines) == count else 0 :]).strip())

    def _list(self, node: Element) -> None:
        self._part()
        items = [child for child in node if type(child) is Element and child.tag == "li"]
        step = 1 if node.attr("reversed") is None else -1
        number = _integer(node.attr("start"), 1 if step == 1 else len(items))
        outer, self._depth = self._marker, self._depth + 1
        for child in node:
            if node.tag == "ol" and type(child) is Element and child.tag == "li":
                number = _integer(child.attr("value"), number)
                self._item(child, numeral(number, node.attr("type")) + ".")
                number += step
            else:
                self._visit([child])
        self._end_line()
        self._marker, self._depth = " " * len(outer), self._depth - 1
        self._part()

    def _item(self, node: Element, bullet: str = "•") -> None:
        self._end_line()
        outer, tag = self._marker, self._tag
        self._marker, self._tag = f"{'  ' * min(self._depth, _MOST_INDENTED)}{bullet} ", "li"
        self._visit(node)
        self._end_line()
        self._marker, self._tag = " " * len(outer), tag

    def _preformatted(self, node: Element) -> None:
        if code := re.sub(r"\A\s*\n", "", node.text.rstrip()):
            self._add_apart(fenced(code), "pre")

    def _add_apart(self, text: str, tag: str) -> None:
        """Add a block that starts at the margin, even in a list, so that it can be told and copied."""
        self._end_line()
        if self._marker.strip():
            self._add("", "li")
            self.lines[-1].marker = self.lines[-1].marker.rstrip()
        self.lines.append(Line(text, tag, is_apart=True))
        self._is_apart = True

    def _formula(self, node: Element) -> None:
        if node.text.startswith("$$"):
            self._add_apart(node.text, FORMULA)
        else:
            self._parts.append(node.text)

    def _marked(self, node: Element) -> None:
        """Lay out an inline element, and put its marks around its text unless that has ended a line."""
        count, start, is_in_code = len(self.lines), len(self._parts), self._is_in_code
        self._is_in_code = is_in_code or node.tag in _CODE
        self._visit(node)
        self._is_in_code, text = is_in_code, "".join(self._parts[start:])
        is_marked = len(text) < _LONGEST_MARKED and not (is_in_code and node.tag in _CODE)
        if is_marked and len(self.lines) == count and (bare := text.strip()):
            self._parts[start:] = [text.replace(bare, _with_marks(node, bare), 1)]

    def _table(self, node: Element) -> None:
        self._part()
        for child in node:
            if type(child) is Element and child.tag in ("thead", "tbody", "tfoot"):
                above: dict[int, tuple[str, int]] = {}
                for row in child:
                    if type(row) is Element:
                        self._row(row, above)
            elif type(child) is Element and child.tag == "tr":
                self._row(child, {})
            else:
                self._visit([child])
        self._part()

    def _row(self, row: Element, above: dict[int, tuple[str, int]]) -> None:
        """Make a row a line. `above` has, by column, the text that spans down and its rows to come."""
        start, is_apart, marker = len(self.lines), self._is_apart, self._marker
        cells, spans = [], len(self.spans)
        for cell in row:
            if type(cell) is Element:
                count = len(self.lines)
                self._line(cell)
                cells.append((cell, self.lines[count:]))
        is_layout = len(cells) == 1 and not above and len(cells[0][1]) > 1
        if is_layout or any(_is_column(lines) for _, lines in cells):
            above.clear()
            return
        texts: list[str] = []
        for cell, lines in cells:
            self._fill_from(above, texts)
            text = " ".join(line.text for line in lines)
            across, down = _integer(cell.attr("colspan"), 1), _integer(cell.attr("rowspan"), 1)
            for each in [text, *[""] * (min(across, 1000) - 1 if self._spanned < _MOST_SPANNED else 0)]:
                if down != 1:  # With 0, a cell spans all the rows that are left.
                    above[len(texts)] = (each, down - 1)
                texts.append(each)
            self._spanned += max(0, min(across, 1000) - 1)
        self._fill_from(above, texts)
        linked = sum(line.linked for line in self.lines[start:])
        del self.lines[start:], self.spans[spans:]
        self._is_apart, self._marker = is_apart, marker
        if text := "\t".join(texts).rstrip("\t"):
            self._add(text, "tr" if len(texts) > 1 else "td", linked)

    def _fill_from(self, above: dict[int, tuple[str, int]], texts: list[str]) -> None:
        """Repeat the cells that span into the next columns, so that each row can be read alone."""
        while (column := len(texts)) in above and self._spanned < _MOST_SPANNED:
            text, left = above.pop(column)
            if left != 1:
                above[column] = (text, left - 1)
            texts.append(text)
            self._spanned += len(text) + 1


_METHODS: dict[str, Callable[[Layout, Element], None]] = {
    tag: getattr(Layout, "_omitted" if kind == "never" else f"_{kind}")
    for tag, kind in _KINDS.items()
    if kind != "inline"
}


def _with_marks(node: Element, text: str) -> str:
    """Write code, a quotation, or struck, raised or lowered text so that it is still known as that."""
    if node.tag in _CODE:
        return f"`` {text} ``" if "`" in text else f"`{text}`"
    if node.tag == "q":
        return text if text[0] in "\"'“„«" else f"“{text}”"
    if node.tag in ("s", "strike"):
        return f"~~{text}~~"
    is_linked = node.tag == "sup" and bool(node.select_one("a") or node.closest("a[href^='#']"))
    return scripted("^" if node.tag == "sup" else "_", text, is_linked=is_linked)


def _is_column(lines: list[Line]) -> bool:
    """Tell a cell that can't be part of a line: one with code, a table, or an article."""
    if any(line.tag in ("pre", "tr") for line in lines):
        return True
    return len(lines) > 1 and sum(len(line.text) for line in lines) > _LONGEST_CELL


def _integer(value: str | None, default: int) -> int:
    found = re.match(r"\s*-?[0-9]{1,9}", value) if value else None
    return int(found[0]) if found else default
