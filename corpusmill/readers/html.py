"""Extract the text of a page, within limits that keep a hostile page cheap."""

import re
from html import escape
from typing import TYPE_CHECKING

from corpusmill.readers.responses import MAX_PAGE_BYTES, UnusablePage, page_markup
from corpusmill.readers.rows import Html
from corpusmill.settings.inputs import ReadSettings

if TYPE_CHECKING:
    from turbohtml import Element

# Past these limits, a page takes too much time or memory.
_MAX_TAGS = 300_000
_MAX_DEPTH = 400
_MAX_ATTRIBUTES = 5000
_TOO_DEEP = ">".join("*" * _MAX_DEPTH)

_XHTML = re.compile(r"<\?xml|xmlns=.http://www.w3.org/1999/xhtml")
# What XML has and HTML lacks: any element closed in its opening tag, CDATA, and a prefix for MathML.
_XML_ONLY = re.compile(
    r"<(?!br\b)([a-zA-Z][\w:-]*+)((?:\s[^<>]*[\"'\s]|\s)?)/>|<!\[CDATA\[((?:(?!<!\[CDATA\[).)*?)\]\]>",
    re.DOTALL,
)
_MATHML_PREFIX = re.compile(r"<(/?)(?:m|mml|mathml):")


def page_text(page: Html, settings: ReadSettings) -> str:
    """Unpack and decode a page, and extract its text in the way that `html` names."""
    body = page_markup(page, settings.encoding)
    text = _careful_text(body) if settings.html == "careful" else main_text(body)
    if len(text) > MAX_PAGE_BYTES:  # Lists indent every line, and cells repeat.
        raise UnusablePage("page_too_large")
    if not text.strip():
        raise UnusablePage("no_main_text")
    return text


def main_text(html: str) -> str:
    """Return the text of a page without its boilerplate."""
    from corpusmill.readers.pages.content import main_lines
    from corpusmill.readers.pages.layout import joined

    return joined(main_lines(_prepared(html, is_xhtml=_XHTML.search(html, 0, 1000) is not None)))


def body_text(xhtml: str) -> str:
    """Return all the text of an XHTML or HTML body, such as a book's chapter, laid out as `main_text` does.

    It raises `UnusablePage` past the limits of tags and depth.
    """
    from corpusmill.readers.pages.layout import Layout, joined

    return joined(Layout(_prepared(xhtml, is_xhtml=True)).lines)


def _careful_text(html: str) -> str:
    import trafilatura

    # Its parser compares each attribute of a tag with all before it.
    if any(len(node.attrs) > _MAX_ATTRIBUTES for node in _parsed(html).iter_elements(include_self=True)):
        raise UnusablePage("page_too_large")
    return trafilatura.extract(html, include_comments=False) or ""


def _prepared(html: str, is_xhtml: bool) -> "Element":
    """Return a page's body with its formulas and code marked, and without what is never text."""
    from corpusmill.readers.pages.formulas import mark_delimited, mark_formulas
    from corpusmill.readers.pages.layout import NEVER_TEXT, mark_code

    body = _parsed(_as_html(html) if is_xhtml else html)
    mark_formulas(body)
    mark_code(body.remove(NEVER_TEXT))
    mark_delimited(body, html)
    return body


def _as_html(xhtml: str) -> str:
    """Rewrite XHTML for an HTML parser, which forgives the faults that stop an XML parser."""

    def rewritten(found: re.Match[str]) -> str:
        return f"<{found[1]}{found[2]}></{found[1]}>" if found[1] else escape(found[3], quote=False)

    return _XML_ONLY.sub(rewritten, _MATHML_PREFIX.sub(r"<\1", xhtml))


def _parsed(html: str) -> "Element":
    from turbohtml import parse

    if html.count("<") > _MAX_TAGS:
        raise UnusablePage("page_too_large")
    body = parse(html, positions=False, allow_declarative_shadow_roots=False).find("body")
    if body is None:
        raise UnusablePage("no_main_text")
    if body.select_one(_TOO_DEEP) is not None:
        raise UnusablePage("page_too_deep")
    return body
