"""Choose the main content of a page.

1. Remove the boilerplate. A tag, a role or a name makes a block a suspect, and what it holds decides.
2. Narrow to the element that the page marks as its content, and then to the one around its prose.
3. Drop runs of links and repeated paragraphs.

The words and thresholds were chosen on half of two public sets, which docs/performance.md names.
"""

import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache
from itertools import accumulate

from turbohtml import Element, Node

from corpusmill.readers.pages.formulas import FORMULA
from corpusmill.readers.pages.layout import Layout, Line

_BOILERPLATE = (
    "nav,noscript,dialog,header,footer,aside,form,button,label,figcaption,search,[hidden],[aria-hidden=true],"
    "[style*='display:none'],[style*='display: none'],[role=dialog],[role=navigation],[role=contentinfo],"
    "[role=complementary],[role=banner],[role=search],[role=menu],[role=tooltip],[role=alert]"
)
_NAMED = "div,ul,section,article,ol,p,table"
_BOILERPLATE_WORDS = """
    footer foot colophon copyright masthead topbar menu submenu megamenu nav navbar subnav navigation
    breadcrumb breadcrumbs pagination pager toc sidebar rail modal popup dialog drawer flyout dropdown
    tooltip popover overlay lightbox cookie cookies consent gdpr privacy legal disclaimer newsletter signup
    subscribe subscription optin login search share sharing sharedaddy social related recommended popular
    trending recent promo cta advert advertisement ad ads sponsored banner author byline bio meta metadata
    date tags categories caption credit feedback reviews ratings filter filters btn buttons actions
    signature skip headerlink comments commentlist respond disqus
"""
_BOILERPLATE_NAMES = frozenset(_BOILERPLATE_WORDS.split())
# A class such as has-sidebar names a state of the element, not the element.
_STATE = re.compile(r"(?:has|with|no|is|tag|category|js|show)[-_].*|.*[:\[].*")
_WORDS = re.compile(r"[A-Z]?[a-z]+|[A-Z]+")
_ARTICLE_BODY = (
    "[itemprop=articleBody],.entry-content,.post-content,.post-body,.article-content,.article-body,"
    ".article__body,.article__content,.story-body"
)
_CONTENT = "main,[role=main],article,#content,#main,#main-content,.markdown-body"
_NOTES = ".note,.warning,.tip,.callout,.footnote,.footnote-list,[role=note],[class*=admonition]"
_HEADINGS = "h1,h2,h3,h4,h5,h6"
_CONTROLS = "form,button,label"
_PARAGRAPH = 80  # A line with fewer characters is not prose.
_LEAST_SPARED = 400  # Boilerplate with fewer characters is always removed.
_MOST_MEASURED = 30  # Measuring only so many large elements bounds the time that nested ones take.


def main_lines(body: Element) -> list[Line]:
    """Return the lines of a page's main content. The tree loses its boilerplate."""
    title = body.select_one("main h1,article h1")
    _remove(body, [[node] for node in body.select(_BOILERPLATE) if not _is_in_the_flow(node)])
    content, alike = _marked_content(body), defaultdict(list)
    for node in content.select(_NAMED):
        if _is_boilerplate(name := node.attr("class")) or (
            _is_boilerplate(name := node.attr("id")) and not _is_section(node)
        ):
            alike[name].append(node)
    _remove(content, alike.values())
    content = _around_prose(_article_body(content))
    lines = _without_noise(Layout(content).lines)
    if title is not None and not _contains(content, title) and not _contains(title, content):
        if lines:
            lines[0].is_apart = True
        lines[:0] = Layout(title).lines
    return lines


def _is_in_the_flow(node: Element) -> bool:
    """Tell a note or a heading of the text that has a tag or a role of boilerplate."""
    if node.tag == "button":
        return node.closest(f"{_HEADINGS},dt,summary") is not None or node.text.rstrip().endswith("?")
    return node.matches(_NOTES) and _linked_share(node) < 0.5


def _is_section(node: Element) -> bool:
    """Tell a part of the text, whose id may be made from any heading."""
    return (
        node.select_one(_HEADINGS) is not None
        and node.select_one(_CONTROLS) is None
        and _linked_share(node) < 0.5
    )


def _linked_share(node: Element) -> float:
    return sum(map(_size, node.select("a[href]"))) / max(1, _size(node))


def _contains(outer: Node, node: Node) -> bool:
    return node == outer or outer in node.ancestors


def _size(node: Node) -> int:
    text = node.text
    return len(text) - text.count(" ") - text.count("\n") - text.count("\t")


def _remove(root: Element, groups: Iterable[list[Element]]) -> None:
    """Remove groups of elements.

    A group with half of the text, or nearly all that is left, is spared: a <form> may wrap a whole page.
    """
    left = whole = _size(root)
    spared = 0
    main = root.select_one("main,[itemprop=articleBody]")
    around_main = {main, *main.ancestors} if main else set()
    for group in groups:
        nodes = [node for node in group if _contains(root, node)]
        size = sum(map(_size, nodes[: 10 * _MOST_MEASURED]))
        if size >= max(_LEAST_SPARED, min(whole / 2, 0.9 * left)):
            if (spared := spared + 1) == _MOST_MEASURED:
                return
            continue
        left -= size
        for node in nodes:
            if node not in around_main:
                node.extract()


@lru_cache(maxsize=1 << 14)
def _is_boilerplate(attribute: str | None) -> bool:
    names = (attribute or "")[:1000].split()
    words = _WORDS.findall(" ".join(name for name in names if not _STATE.fullmatch(name)))
    return not _BOILERPLATE_NAMES.isdisjoint(map(str.lower, words))


def _marked_content(body: Element) -> Element:
    """Return the innermost element that is marked as content and holds much of the text around it."""
    best, size = body, _size(body)
    for node in body.select(_CONTENT)[:_MOST_MEASURED]:
        if _contains(best, node) and (inner := _size(node)) >= (0.3 if node.tag == "main" else 0.6) * size:
            best, size = node, inner
    return best


def _article_body(content: Element) -> Element:
    """Return the article's marked body, unless it is small or there are several, as on a forum."""
    found = content.select(_ARTICLE_BODY)
    is_one = found and all(_contains(found[0], node) for node in found)
    return found[0] if is_one and _size(found[0]) >= 0.25 * _size(content) else content


def _around_prose(content: Element) -> Element:
    """Narrow to the smallest element with 90% of the prose, code and lists, if those are much of the page."""
    blocks = content.select("p,pre,td:not(:has(a,p,td)),li:not(:has(a,p,li))")
    sized = [(node, size) for node in blocks if (size := _size(node)) >= _PARAGRAPH or node.tag != "p"]
    ends = list(accumulate(size for _, size in sized))
    if not ends or ends[-1] < 0.35 * _size(content):
        return content
    # Any such element contains the middle block, so search upward from there.
    node = sized[bisect_left(ends, ends[-1] / 2)][0].parent
    for _ in range(_MOST_MEASURED):
        if node == content or not isinstance(node, Element):
            break
        if node.tag in ("div", "section", "article"):
            inside = set(node.iter_elements(("p", "pre", "td", "li")))
            if sum(size for block, size in sized if block in inside) >= 0.9 * ends[-1]:
                return node
        node = node.parent
    return content


def _without_noise(lines: list[Line]) -> list[Line]:
    """Drop a paragraph's copies for other screen sizes, and on a page of prose also runs of links."""
    sizes = [len(line.text) for line in lines]
    is_prose = 2 * sum(size for size in sizes if size >= _PARAGRAPH) > sum(sizes)
    is_link = [
        False,
        *(is_prose and line.tag not in ("p", "tr") and line.linked >= len(line.text) > 0 for line in lines),
        False,
    ]
    kept, seen, is_apart = [], set(), False
    for place, line in enumerate(lines, 1):
        is_apart = is_apart or line.is_apart
        if line.text in seen or (is_link[place] and (is_link[place - 1] or is_link[place + 1])):
            continue
        if len(line.text) >= _PARAGRAPH and line.tag not in ("pre", "tr", FORMULA):
            seen.add(line.text)
        line.is_apart, is_apart = is_apart, False
        kept.append(line)
    return kept
