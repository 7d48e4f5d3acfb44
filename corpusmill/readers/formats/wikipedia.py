"""Read the articles of a MediaWiki XML dump, such as Wikipedia's, and turn their wikitext into plain text."""

import html
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote
from xml.parsers import expat

from corpusmill.readers.files import OpenFile, damaged, unpacked_blocks
from corpusmill.readers.formats.xml import xml_elements
from corpusmill.readers.notation import scripted
from corpusmill.readers.rows import Dropped, Html, Note, Rows, WebPage

WIKITEXT = "text/x-wiki"
DUMP_START = re.compile(r"\s*(<\?xml[^>]*>\s*)?(<!DOCTYPE.*?)?<mediawiki\b", re.DOTALL)
_MOST_CHARS = 4 << 20  # MediaWiki's own limit is half of this.
_PAIRS = (("{{", "}}"), ("[[", "]]"), ("{|", "|}"), ("<ref>", "</ref>"))
_MOST_UNCLOSED = 200  # The parser searches the rest of the page for the end of each.
_REDIRECT = re.compile(r"\s*#redirect", re.I)
_COMMENT = re.compile(r"<!--.*?(?:-->|\Z)", re.DOTALL)
# A link that shows nothing in the text: to a category, to a file under any language's name for one, or to
# the same article in another language.
_UNSHOWN_LINK = re.compile(
    r"(?i:category|file|image) *:|[^:]+:.*\.(?i:jpe?g|png|svg|gif|tiff?|ogg|og[av]|webm)$"
)
_LANGUAGE_LINK = re.compile(r"(?:[a-z]{2,3}(?:-[a-z]+)*|simple):")
_UNSHOWN_TAGS = {"ref", "references", "gallery", "imagemap", "timeline", "score", "graph", "mapframe"}
_UNSHOWN_TAGS |= {"templatestyles", "templatedata", "includeonly", "inputbox", "categorytree", "hiero"}
_BLOCK_TAGS = {"p", "div", "blockquote", "center", "poem", "ul", "ol", "dl"}
_ITEMS = {"*": "\x01", "#": "\x02", ":": "\x03", ";": "\x03"}
# The templates of the English Wikipedia that are words of a sentence, with the places of their arguments.
_TEMPLATES = {
    **dict.fromkeys(["nowrap", "nobr", "small", "big", "abbr", "ill", "em", "var", "mvar", "math"], "<1>"),
    **dict.fromkeys(["nihongo", "sic", "smallcaps", "sc", "vanchor", "flag", "ipa", "keypress"], "<1>"),
    **dict.fromkeys(["quote", "blockquote", "cquote"], "\n\n<1><text><quote>\n\n"),
    **dict.fromkeys(["lang", "langx", "transl", "transliteration"], "<2>"),
    **dict.fromkeys(["ndash", "snd", "spaced ndash"], " – "),
    **{"code": "<1>", "sup": "^{<1>}", "sub": "_{<1>}", "e": "×10^<1>", "pi": "π"},
    **{"as of": "as of <1>", "circa": "c. <1>", "c.": "c. <1>", "sqrt": "√(<1>)", "radic": "√(<1>)"},
    **{"mdash": "—", "nbsp": " ", "=": "=", "!": "|", "'": "'", "'s": "'s"},
}
_RANGE_WORDS = ("to", "and", "or", "by", "x", "-", "–")


def dump_rows(source: OpenFile) -> Rows:
    """Yield each article's last revision as a page, whose number in the dump stands for its line."""
    number, site, category, revision = 0, "", "Category", None
    try:
        for element in xml_elements(unpacked_blocks(source.file), ["siteinfo", "revision", "page"]):
            if element.tag == "siteinfo":
                site = element.findtext("base", "").rpartition("/")[0]
                category = element.findtext("namespaces/namespace[@key='14']") or category
            elif element.tag == "revision":
                revision = element
            elif element.tag == "page":
                number, last, revision = number + 1, element if revision is None else revision, None
                title, text = element.findtext("title", ""), last.findtext("text", "")
                is_redirect = element.find("redirect") is not None or _REDIRECT.match(text)
                is_wikitext = last.findtext("model") in (None, "wikitext")
                if is_redirect or not is_wikitext or element.findtext("ns", "0") != "0":
                    yield Note("skipped_record", number)
                elif len(text) > _MOST_CHARS:
                    yield Dropped("page_too_large", number)
                elif sum(max(0, text.count(a) - text.count(b)) for a, b in _PAIRS) > _MOST_UNCLOSED:
                    yield Dropped("page_too_deep", number)
                else:
                    url = f"{site}/{quote(title.replace(' ', '_'), safe=':/(),')}" if site else None
                    fields = {"url": url, "title": title, "id": element.findtext("id")}
                    text = re.sub(rf"(?i)\[\[ *{re.escape(category)} *:", "[[Category:", text)
                    page = Html(f"{title}\n{text}", media_type=WIKITEXT)
                    yield WebPage(number, page, fields | {"date": last.findtext("timestamp")})
    except (expat.ExpatError, LookupError, ValueError) as error:
        raise damaged("MediaWiki", error) from None


def article_text(page: str) -> str:
    """Turn a title and the wikitext under it into plain text, or into nothing if it has no body."""
    import mwparserfromhell

    title, _, wikitext = page.partition("\n")
    writer = _Writer()
    # The parser would let quotation marks that are left open swallow a table's or a reference's end.
    text = writer.text(mwparserfromhell.parse(wikitext, skip_style_tags=True))
    body = re.sub(r"\n{3,}", "\n\n", "\n".join(_without_empty_sections(list(_lines(text))))).strip()
    body = re.sub("[\x01-\x04\x06]", "", body)
    body = re.sub("\x05(\\d+)\x05", lambda found: writer.kept[int(found[1])], body)
    return body and f"{title}\n\n{body}"


class _Writer:
    """A walk over parsed wikitext.

    Its text has control characters, which XML can't hold, for `_lines` to read: 1 to 3 are the marks of a
    list, 4 is that of a heading, 5 stands around the number of a formula or of code to keep,
    and 6 starts a line of code that was indented.
    """

    def __init__(self) -> None:
        self.kept: list[str] = []

    def text(self, code: Any) -> str:
        return "".join(map(self._node, code.nodes)) if code else ""

    def _keep(self, text: str) -> str:
        self.kept.append(text)
        return f"\x05{len(self.kept) - 1}\x05"

    def _node(self, node: Any) -> str:
        match type(node).__name__:
            case "Text":
                text = re.sub(r"'{5}|'{2,3}(?!')|__[A-Z]+__", "", _COMMENT.sub("", node.value))
                return text.replace("\n ", "\n\x06")
            case "HTMLEntity":
                return re.sub("[\0-\x08]", "", html.unescape(str(node)))
            case "Heading":
                return "\x04" * int(node.level) + self.text(node.title).strip()
            case "Wikilink":
                target = str(node.title).strip()
                if _UNSHOWN_LINK.match(target) or (_LANGUAGE_LINK.match(target) and not node.text):
                    return ""
                return self.text(node.text) or self.text(node.title).lstrip(":")
            case "ExternalLink":
                return self.text(node.title) if node.brackets else str(node.url)
            case "Template":
                return self._template(node)
            case "Tag":
                return self._tag(node, str(node.tag).lower())
        return ""

    def _template(self, node: Any) -> str:
        """Write a template that is part of a sentence. What any other one shows is not in its article."""
        name = str(node.name).strip().lower()
        given = {str(each.name).strip(): each.value for each in node.params}
        if name.startswith("formatnum:"):
            return self.text(node.name).partition(":")[2].strip()
        if name in ("convert", "cvt", "val", "frac", "sfrac", "chem"):
            parts = [self.text(value).strip() for key, value in given.items() if key.isdecimal()]
            if name.endswith("frac"):
                return " ".join([*parts[:-2], "/".join(["1", *parts][-2:])])
            if name == "val":
                power = f"×10^{given['e']}" if "e" in given else ""
                return f"{''.join(parts[:1])}{power} {self.text(given.get('u', given.get('ul')))}".rstrip()
            is_range = len(parts) > 3 and parts[1] in _RANGE_WORDS
            return "".join(parts) if name == "chem" else " ".join(parts[: 4 if is_range else 2])
        if name == "tmath":
            return self._keep(f"${str(given.get('1', '')).strip()}$")
        pattern = "<1>" if name.startswith("lang-") else _TEMPLATES.get(name, "")
        return re.sub(r"<(\w+)>", lambda found: self.text(given.get(found[1])).strip(), pattern)

    def _tag(self, node: Any, tag: str) -> str:
        if tag in _UNSHOWN_TAGS:
            return ""
        if node.wiki_markup in _ITEMS:
            return _ITEMS[node.wiki_markup]
        raw = str(node.contents or "")
        if tag in ("math", "chem", "ce"):
            formula = raw.strip() if tag == "math" else rf"\ce{{{raw.strip()}}}"
            return self._keep(f"${formula}$")
        if tag == "nowiki":
            return self._keep(html.unescape(raw))
        if tag in ("pre", "source", "syntaxhighlight"):
            code = self._keep((html.unescape(raw) if tag == "pre" else raw).strip("\n").rstrip())
            return code if node.has("inline") else f"\n\n{code}\n\n"
        if tag == "table":
            return "\n\n" + "\n".join(self._rows(node)) + "\n\n"
        text = self.text(node.contents)
        if tag in ("sup", "sub"):
            return scripted("^" if tag == "sup" else "_", text)
        if tag in _BLOCK_TAGS:
            return f"\n\n{text.strip()}\n\n"
        return {"br": "\n", "li": "\n\x01"}.get(tag, "") + text

    def _rows(self, parent: Any) -> Iterator[str]:
        """Yield a table's rows. The cells of the first may stand in the table itself."""
        cells, rows = list[str](), list[str]()
        for node in parent.contents.filter_tags(recursive=False):
            if str(node.tag).lower() in ("td", "th", "caption"):
                cell = " ".join(re.sub("[\x01-\x04\x06]", " ", self.text(node.contents)).split())
                is_caption = node.wiki_markup == "|" and str(node).startswith("|+")
                (rows if is_caption else cells).append(cell.removeprefix("+").strip() if is_caption else cell)
            elif str(node.tag).lower() in ("tr", "thead", "tbody"):
                rows += ["\t".join(cells), *self._rows(node)]
                cells = []
        yield from (row.rstrip() for row in [*rows, "\t".join(cells)] if row.strip())


def _lines(text: str) -> Iterator[str]:
    """Number the lists, and tidy what the templates that were left out leave behind."""
    counts: list[int] = []
    for line in text.split("\n"):
        body = line.lstrip("\x01\x02\x03")
        marks = line[: len(line) - len(body)]
        counts = [*counts, *[0] * len(marks)][: len(marks)]
        if body.startswith("\x06"):
            yield body[1:].rstrip()
            continue
        body = re.sub(" +", " ", re.sub("[\x01-\x03]", ": ", body).replace("\xa0", " "))
        body = re.sub(r" \([ ,;]*\)|(?<=\()[ ,;]+", "", body).strip(" ")
        if not marks:
            yield body
        elif re.search(r"\w", body):
            counts[-1] += 1
            marker = {"\x01": "• ", "\x02": f"{counts[-1]}. "}.get(marks[-1])
            yield "  " * min(len(marks) - 1, 10) + marker + body if marker else body


def _without_empty_sections(lines: list[str]) -> list[str]:
    """Set headings apart, and drop those with nothing under them, as References has."""
    kept, below = list[str](), 0  # `below` is the level of what follows: 0 at the end, and 9 for text.
    for line in reversed(lines):
        if not (level := len(line) - len(line.lstrip("\x04"))):
            kept.append(line)
            below = 9 if line else below
        elif below > level:
            kept.append(f"\n{line[level:]}\n")
            below = level
    return kept[::-1]
