"""Choose the main content of a page.

1. Remove the boilerplate. A tag, a role or a name makes a block a suspect, and what it holds decides.
2. Narrow to the element that the page marks as its content, and then to the one around its prose.
3. Drop lines of links, and repeated paragraphs.

The words and thresholds were chosen on half of two public sets, which docs/performance.md names.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import lru_cache, partial
from itertools import accumulate

from turbohtml import Element, Node, Text

from corpusmill.readers.pages.formulas import FORMULA
from corpusmill.readers.pages.layout import Layout, Line

_HIDDEN = "[hidden],[aria-hidden=true],[style*='display:none'],[style*='display: none']"
_SUSPECTS = (
    "nav,noscript,dialog,header,footer,aside,form,button,label,figcaption,search,[role=dialog],"
    "[role=navigation],[role=contentinfo],[role=complementary],[role=banner],[role=search],[role=menu],"
    f"[role=tooltip],[role=alert],{_HIDDEN}"
)
_NAMED = ("div", "ul", "section", "article", "ol", "p", "table", "span", "li")
# Words for the parts of a site.
_FURNITURE = """
    footer foot colophon copyright masthead topbar menu submenu megamenu nav navbar subnav navigation navbox
    breadcrumb breadcrumbs pagination pager toc sidebar modal popup dialog drawer flyout dropdown tooltip
    popover rollover overlay lightbox cookie cookies consent gdpr newsletter signup optin sharedaddy promo cta
    advert advertisement ad ads sponsored byline btn editsection catlinks printfooter noprint comments
    commentlist respond disqus related
"""
# Words that a text may also be about.
_TOPICS = """
    rail privacy legal disclaimer subscribe subscription login search share sharing social recommended popular
    trending recent banner author bio meta metadata date tags categories caption credit feedback reviews
    ratings buttons actions signature skip profile extras gallery visually sr
"""
_FURNITURE_WORDS = frozenset(_FURNITURE.split())
_SUSPECT_WORDS = _FURNITURE_WORDS | frozenset(_TOPICS.split())
# A class such as has-sidebar names a state of the element, not the element.
_STATE = re.compile(r"(?:has|with|no|is|tag|category|js|show)[-_].*|.*[:\[].*")
_WORDS = re.compile(r"[A-Z]?[a-z]+|[A-Z]+")
_COMMENTS = frozenset({"comments", "commentlist", "respond", "disqus"})
_ASIDE_FROM_A_SENTENCE = frozenset({"tooltip", "popover", "rollover", "editsection", "noprint", "visually"})

_ARTICLE_BODY = (
    "[itemprop=articleBody],.entry-content,.post-content,.post-body,.article-content,.article-body,"
    ".article__body,.article__content,.story-body,.articleBody"
)
_CONTENT = "main,[role=main],article,#content,#main,#main-content,.markdown-body"
_NOTES = ".note,.warning,.tip,.callout,.footnote,.footnote-list,[role=note],[class*=admonition]"
# What a click unfolds, and the parts of a page that React sends later.
_FOLDED = (
    "[role=tabpanel],[role=region],[hidden=until-found],[aria-labelledby]:not([role],nav,aside),"
    "[class*=accordion i],[class*=panel i],[class*=faq i],[class*=answer i],[id^='S:']"
)
_NOTICES = "dialog,[role$=dialog],[aria-modal],[id*=consent],[class*=consent],[id*=cookie],[class*=cookie]"
_HEADINGS = ("h1", "h2", "h3", "h4", "h5", "h6")
_HEADING = ",".join(_HEADINGS)
_VERBATIM = ("pre", FORMULA)
_PARAGRAPH = 80  # A line with fewer characters is not prose.
_LEAST_TEXT = 400  # Fewer characters are not a page's whole text.
_MOST_MEASURED = 30  # Measuring a page's text only so often bounds the time that nested elements take.


def main_lines(body: Element) -> list[Line]:
    """Return the lines of a page's main content. The tree loses its boilerplate."""
    title = body.select_one(":is(main,article,[role=main],#content) h1")
    head = body.parent and body.parent.find("head")
    is_article = bool(head and head.select_one("meta[property='og:type'][content=article]"))
    article = _article_body(body)
    suspects = ([node] for node in body.select(_SUSPECTS))
    _remove(body, suspects, article, partial(_is_tagged_text, is_article=is_article))
    content, alike = _marked_content(body), defaultdict(list)
    for node in content.iter_elements(_NAMED):
        if _suspect_words(name := node.attr("class")) or _suspect_words(name := node.attr("id")):
            alike[name].append(node)
    _remove(content, alike.values(), article, _is_named_text)
    if (article := _article_body(content)) and _size(article) >= 0.25 * _size(content):
        content = article
    lines = _without_noise(_around_prose(Layout(content), is_article))
    heading = Layout(title).lines if title else []
    if heading and lines and all(line.text != heading[0].text for line in lines):
        lines[0].is_apart = True
        return heading + lines
    return lines or heading


def _remove(
    root: Element,
    groups: Iterable[list[Element]],
    article: Element | None,
    is_text: Callable[[Element], bool],
) -> None:
    """Empty groups of suspects, unless they prove to be text.

    A group with half of the text, or nearly all that is left, is spared: a <form> may wrap a whole page.
    """
    left = whole = _size(root)
    if article is not None and _size(article) < _LEAST_TEXT:
        article = None
    marked = (root.select_one("main,[role=main]"), article)
    around_main = {each for node in marked if node for each in (node, *node.ancestors)}
    allowance = _MOST_MEASURED * whole
    for group in groups:
        nodes = [node for node in group if root in node.ancestors]
        sizes = []
        for node in nodes:
            sizes.append(_size(node))
            if (allowance := allowance - sizes[-1]) < 0:
                return
        is_large = sum(sizes) >= max(_LEAST_TEXT, min(whole / 2, 0.9 * left))
        if is_large and not _is_beside_text(nodes[0], left - sum(sizes), article):
            continue
        for node, size in zip(nodes, sizes, strict=True):
            if node not in around_main and not (size and is_text(node)):
                node.clear()
                left -= size


def _is_beside_text(node: Element, others: int, article: Element | None) -> bool:
    """Tell comments, a notice or a hidden copy, which are boilerplate however long if the page has text."""
    if _suspect_words(node.attr("class")) & _COMMENTS or node.matches("footer,#comments"):
        return article is not None and article not in node.ancestors
    is_for_robots = node.matches(_HIDDEN) and node.select_one(":scope>[itemprop]") is not None
    return others > _LEAST_TEXT and (is_for_robots or node.matches(_NOTICES))


def _is_tagged_text(node: Element, is_article: bool) -> bool:
    """Tell a part of the text that has the tag or the role of boilerplate, or is hidden."""
    match node.tag:
        case "button":
            return node.closest(f"{_HEADING},dt,summary") is not None or node.text.rstrip().endswith("?")
        case "figcaption":
            # A news photo's caption describes what is no longer there, but a table's belongs to the text.
            figure = node.parent if node.matches("figure>:is(:first-child,:last-child)") else None
            return not is_article or bool(figure and figure.select_one("pre,table,blockquote"))
        case "header" if node.closest("main,article,section") and not node.select_one("h1"):
            return node.select_one(_HEADING) is not None and _is_plain(node)
        case "nav" | "dialog":
            return False
    if node.matches(_HIDDEN):
        return node.matches(_FOLDED)
    if node.matches(_NOTES) or node.matches(":is(p,pre,h2,h3)+:is(aside,[role=alert])"):
        return _linked_share(node) < 0.5 and node.select_one("form") is None
    return node.tag == "aside" and (node.has_class("quote") or node.select_one("pre") is not None)


def _is_named_text(node: Element) -> bool:
    """Tell a part of the text that has a suspect word in its class or its id."""
    in_class = _suspect_words(node.attr("class"))
    name = node.attr("class" if in_class else "id") or ""
    words = _suspect_words(name)
    if node.tag == "span" and (node.closest(f"p,code,{_HEADING}") or _has_text_beside(node)):
        return words.isdisjoint(_ASIDE_FROM_A_SENTENCE)
    heading = node.select_one(_HEADING)
    if heading and _words(name) - {"section"} <= _words(heading.text[:1000].title()) and _is_plain(node):
        return True  # The name was made from the heading.
    if words & _COMMENTS:
        return False
    if node.select_one(f"pre,{FORMULA},:scope>blockquote"):
        return True
    if not words.isdisjoint(_FURNITURE_WORDS):
        return not in_class and heading is not None and "footer" not in words and _is_plain(node)
    if words == {"caption"} and node.closest("figcaption"):
        return True  # It has been judged by its tag.
    if node.matches("td>:only-child,th>:only-child") and len(node.text) < _PARAGRAPH:
        return True
    if in_class:  # Then it must stand between two paragraphs, and have its own.
        is_between = node.matches("p+*:has(+p)") and node.select_one("img") is None
        return is_between and node.select_one("p,tr,li") is not None and _is_plain(node)
    has_text = node.tag in ("p", "table") or node.select_one(f"p,dl,table,{_HEADING}") is not None
    return has_text and node.select_one(":scope>button") is None and _is_plain(node)


def _has_text_beside(node: Element) -> bool:
    return any(
        type(each) is Text and not each.data.isspace() for each in (node.previous_sibling, node.next_sibling)
    )


def _is_plain(node: Element) -> bool:
    """Tell a block that is there to be read: it has no form, and is not mostly links."""
    return node.select_one("form") is None and _linked_share(node) < 0.5


def _linked_share(node: Element) -> float:
    links = node.select("a[href]:not(.headerlink,.toc-backref,.header,a a)")
    return sum(map(_size, links)) / max(1, _size(node))


def _size(node: Node) -> int:
    text = node.text
    return len(text) - text.count(" ") - text.count("\n") - text.count("\t")


def _words(text: str) -> set[str]:
    return set(map(str.lower, _WORDS.findall(text)))


@lru_cache(maxsize=1 << 14)
def _suspect_words(attribute: str | None) -> frozenset[str]:
    names = (attribute or "")[:1000].split()
    return _SUSPECT_WORDS & _words(" ".join(name for name in names if not _STATE.fullmatch(name)))


def _marked_content(body: Element) -> Element:
    """Return the innermost element that is marked as content and holds much of the text around it."""
    best, size = body, _size(body)
    for node in body.select(_CONTENT)[:_MOST_MEASURED]:
        if best in node.ancestors and (inner := _size(node)) >= (0.3 if node.tag == "main" else 0.6) * size:
            best, size = node, inner
    return best


def _article_body(root: Element) -> Element | None:
    """Return the element that is marked as the article's body, unless there are several, as on a forum."""
    found = [node for node in root.select(_ARTICLE_BODY) if node.closest(_HIDDEN) is None]
    return found[0] if found and all(found[0] in node.ancestors for node in found[1:]) else None


def _worth(line: Line) -> int:
    """Count a line's characters if it is prose, code, a formula, a row or an item with no link."""
    size = len(line.text)
    is_text = size >= _PARAGRAPH or line.tag in (*_VERBATIM, "tr") or (line.tag == "li" and not line.linked)
    return size if is_text and line.linked <= 0.8 * size else 0


def _clutter(line: Line) -> int:
    """Price a line that is not prose, as the names, dates and links among comments and teasers are."""
    return line.linked + (0 if line.tag in ("p", "h2", "h3") and not line.linked else 60)


def _around_prose(layout: Layout, is_article: bool) -> list[Line]:
    """Narrow to the smallest division with most of the prose and all of the code, if those are the page.

    An article is narrowed further, to where its prose most outweighs the clutter.
    """
    lines = layout.lines
    worth = [0, *accumulate(map(_worth, lines))]
    size = [0, *accumulate(len(line.text) for line in lines)]
    code = [place for place, line in enumerate(lines) if line.tag in _VERBATIM]
    spans = [(a, b) for a, b in layout.spans if not code or a <= code[0] <= code[-1] < b]
    start, end = next(((a, b) for a, b in spans if worth[b] - worth[a] >= 0.85 * worth[-1]), (0, len(lines)))
    is_dense = worth[end] - worth[start] >= max(1000, 0.6 * (size[end] - size[start]))
    if not is_dense and worth[-1] < 0.25 * size[-1]:
        start, end = 0, len(lines)
    if is_article and spans:
        net = [0, *accumulate(_worth(line) or -_clutter(line) for line in lines)]
        a, b = max(spans, key=lambda span: net[span[1]] - net[span[0]])
        if 2 < b - a < end - start and worth[b] - worth[a] >= max(500, 0.3 * worth[-1]):
            start, end = a, b
    # The division may be a manual's longest section, so the sections beside it stay.
    if start and lines[start].tag in _HEADINGS[1:] and _has_few_links(lines[:start]):
        start = 0
    if end < len(lines) and lines[end].tag in _HEADINGS and _has_few_links(lines[end:]):
        end = len(lines)
    return lines[start:end]


def _has_few_links(lines: list[Line]) -> bool:
    return sum(line.linked for line in lines) < 0.1 * sum(len(line.text) for line in lines)


def _without_noise(lines: list[Line]) -> list[Line]:
    """Drop a paragraph's copies for other screen sizes, and on a page of prose also the lines of links."""
    prose = sum(size for line in lines if (size := len(line.text)) >= _PARAGRAPH and line.linked < size / 2)
    is_prose = prose > 0.4 * sum(len(line.text) for line in lines)
    is_link = [
        False,
        *(is_prose and line.tag != "tr" and line.linked >= len(line.text) > 0 for line in lines),
        False,
    ]
    kept: list[Line] = []
    seen, is_apart, is_announced = set(), False, False
    for place, line in enumerate(lines, 1):
        is_apart = is_apart or line.is_apart
        is_in_run = is_link[place - 1] or is_link[place + 1]
        if not is_link[place]:
            is_announced = line.tag == "p" and line.text.endswith(":") and len(line.text) > 20
        elif not is_announced and (is_in_run or line.tag not in (*_HEADINGS, "li", "dt")):
            continue
        if line.text in seen:
            continue
        if len(line.text) >= _PARAGRAPH and line.tag not in (*_VERBATIM, "tr"):
            seen.add(line.text)
        line.is_apart, is_apart = is_apart, False
        kept.append(line)
    while is_prose and len(kept) > 1 and kept[-1].tag in _HEADINGS:  # What it headed has been removed.
        kept.pop()
    return kept
