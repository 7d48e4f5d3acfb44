"""Extract the main text of a page, within limits that keep a hostile page cheap.

resiliparse parses the page and lays its text out. The rules here choose what stays:

1. Remove what is never text, and the boilerplate: what a tag, role or class calls a menu, a footer and so on.
2. Narrow to the element that the page marks as its content, and then to the one around its prose.
3. Drop runs of links and repeated paragraphs.

The words and thresholds were chosen on half of two public sets, which docs/performance.md names.
"""

import re
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import lru_cache
from itertools import accumulate
from typing import Any

from corpusmill.readers.responses import MAX_PAGE_BYTES, UnusablePage, page_markup
from corpusmill.readers.rows import Html
from corpusmill.settings.inputs import ReadSettings

# Past these limits, parsing a page takes quadratic time or worse.
_MAX_TAGS = 300_000
_MAX_DEPTH = 400
_MAX_ATTRIBUTES = 5000
_MAX_REOPENED = 3_000_000
_FORMATTING = re.compile(r"<(/?)(b|i|u|s|em|tt|big|font|code|nobr|small|strike|strong)(\s[^<>]*+)?>", re.I)
_LONG_TAG = re.compile(r"<[a-zA-Z][^<>]{10000,}+")
_TOO_DEEP = ">".join("*" * _MAX_DEPTH)

_NEVER_TEXT = "script,style,template,svg,iframe,object,select,textarea,video,audio,canvas"
_BOILERPLATE = (
    "nav,noscript,dialog,header,footer,aside,form,button,label,figcaption,[hidden],[aria-hidden=true],"
    "[style*='display:none'],[style*='display: none'],[role=dialog],[role=navigation],[role=contentinfo],"
    "[role=complementary],[role=banner],[role=search],[role=menu],[role=tooltip],[role=alert]"
)
_NAMED = ":is(div,ul):is([class],[id]):not(:empty),:is(section,article,ol,p,table)[class],a.headerlink"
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
_BULLET = re.compile(r"^\s*(?:•|\d+\.) ")
_PARAGRAPH = 80  # A line with fewer characters is not prose.
_LEAST_SPARED = 400  # Boilerplate with fewer characters is always removed.
_MOST_MEASURED = 30  # Measuring only so many large elements bounds the time that nested ones take.


def page_text(page: Html, settings: ReadSettings) -> str:
    """Unpack and decode a page, and extract its text in the way that `html` names."""
    body = page_markup(page, settings.encoding)
    text = _careful_text(body) if settings.html == "careful" else main_text(body)
    if len(text) > MAX_PAGE_BYTES:  # Deep lists indent every line.
        raise UnusablePage("page_too_large")
    if not text.strip():
        raise UnusablePage("no_main_text")
    return text


def main_text(html: str) -> str:
    """Return the text of a page without its boilerplate."""
    from resiliparse.extract.html2text import extract_plain_text

    tree = _parsed(html)
    body = tree.body
    for node in _select(body, _NEVER_TEXT):
        node.remove()
    title = body.query_selector("main h1,article h1")
    _remove(body, [[node] for node in _select(body, _BOILERPLATE)])
    content, alike = _marked_content(body), defaultdict(list)
    for node in _select(content, _NAMED):
        if _is_boilerplate(name := node.class_name) or _is_boilerplate(name := node.id):
            alike[name].append(node)
    _remove(content, alike.values())
    content = _around_prose(_article_body(content))
    if content != body:
        body.replace_children(content)
    if title is not None and not body.contains(title) and not title.contains(content):
        body.prepend(title)
    text = extract_plain_text(tree, alt_texts=False, noscript=True, hidden_elements=True)
    return _without_noise(text, content)


def _careful_text(html: str) -> str:
    import trafilatura

    _parsed(html)  # It refuses a page that is past the limits.
    return trafilatura.extract(html, include_comments=False) or ""


def _parsed(html: str) -> Any:
    from resiliparse.parse.html import HTMLTree

    if (tags := html.count("<")) > _MAX_TAGS or any(map(_has_too_many_attributes, _LONG_TAG.findall(html))):
        raise UnusablePage("page_too_large")
    # At worst, half of the tags are opened again at each of the others. A page with few tags is safe.
    if tags * tags > 4 * _MAX_REOPENED and _most_unclosed(html) * tags > _MAX_REOPENED:
        raise UnusablePage("page_too_deep")
    if (body := (tree := HTMLTree.parse(html)).body) is None:
        raise UnusablePage("no_main_text")
    if body.query_selector(_TOO_DEEP) is not None:
        raise UnusablePage("page_too_deep")
    return tree


def _has_too_many_attributes(tag: str) -> bool:
    """Count a tag's attributes, since the parser compares each one with all before it."""
    return len(re.sub("\"[^\"]*+\"|'[^']*+'", " ", tag).split(None, _MAX_ATTRIBUTES)) > _MAX_ATTRIBUTES


def _most_unclosed(html: str) -> int:
    """Count the different unclosed tags such as <b>, which a parser opens again in every later paragraph."""
    found, unclosed, most = _FORMATTING.findall(html), Counter[str](), 0
    if (kinds := len(set(found))) < 10:
        return kinds
    for closes, name, _ in found:
        unclosed[name.lower()] = max(0, unclosed[name.lower()] + (-1 if closes else 1))
        most = max(most, unclosed.total())
    return min(most, kinds)


def _select(node: Any, selector: str) -> list[Any]:
    """Return the matches by a slice, since iterating runs the query again for each element."""
    return list(node.query_selector_all(selector)[:])


def _size(node: Any) -> int:
    text: str = node.text
    return len(text) - text.count(" ") - text.count("\n") - text.count("\t")


def _remove(root: Any, groups: Iterable[list[Any]]) -> None:
    """Remove groups of elements.

    A group with half of the text, or nearly all that is left, is spared: a <form> may wrap a whole page.
    """
    left = whole = _size(root)
    spared = 0
    main = root.query_selector("main,[itemprop=articleBody]")
    has_code = root.query_selector("pre") is not None
    for group in groups:
        nodes = [node for node in group if root.contains(node) and not (has_code and node.closest("pre"))]
        size = sum(map(_size, nodes[: 10 * _MOST_MEASURED]))
        if size >= max(_LEAST_SPARED, min(whole / 2, 0.9 * left)):
            if (spared := spared + 1) == _MOST_MEASURED:
                return
            continue
        left -= size
        for node in nodes:
            if main is None or not node.contains(main):
                node.remove()


@lru_cache(maxsize=1 << 14)
def _is_boilerplate(attribute: str | None) -> bool:
    names = (attribute or "")[:1000].split()
    words = _WORDS.findall(" ".join(name for name in names if not _STATE.fullmatch(name)))
    return not _BOILERPLATE_NAMES.isdisjoint(map(str.lower, words))


def _marked_content(body: Any) -> Any:
    """Return the innermost element that is marked as content and holds much of the text around it."""
    best, size = body, _size(body)
    for node in _select(body, _CONTENT)[:_MOST_MEASURED]:
        if best.contains(node) and (inner := _size(node)) >= (0.3 if node.tag == "main" else 0.6) * size:
            best, size = node, inner
    return best


def _article_body(content: Any) -> Any:
    """Return the article's marked body, unless it is small or there are several, as on a forum."""
    found = _select(content, _ARTICLE_BODY)
    is_one = found and all(map(found[0].contains, found))
    return found[0] if is_one and _size(found[0]) >= 0.25 * _size(content) else content


def _around_prose(content: Any) -> Any:
    """Narrow to the smallest element with 90% of the prose, code and lists, if those are much of the page."""
    blocks = _select(content, "p,pre,td:not(:has(a,p,td)),li:not(:has(a,p,li))")
    sized = [(node, size) for node in blocks if (size := _size(node)) >= _PARAGRAPH or node.tag != "p"]
    ends = list(accumulate(size for _, size in sized))
    if not ends or ends[-1] < 0.35 * _size(content):
        return content
    # Any such element contains the middle block, so search upward from there.
    node = sized[bisect_left(ends, ends[-1] / 2)][0].parent
    for _ in range(_MOST_MEASURED):
        if node == content:
            break
        if (
            node.tag in ("div", "section", "article")
            and sum(size for block, size in sized if node.contains(block)) >= 0.9 * ends[-1]
        ):
            return node
        node = node.parent
    return content


def _without_noise(text: str, content: Any) -> str:
    """Drop a paragraph's copies for other screen sizes, and on a page of prose also runs of links."""
    lines = text.split("\n")
    filled = [(index, bare) for index, line in enumerate(lines) if (bare := _BULLET.sub("", line).strip())]
    is_prose = 2 * sum(len(bare) for _, bare in filled if len(bare) >= _PARAGRAPH) > len(text)
    anchors = _select(content, "a[href]:not([href^='#'],p>a,pre a)") if is_prose else []
    links = {" ".join(link.text.split()) for link in anchors}
    code = {line.strip() for block in _select(content, "pre:not(pre *)") for line in block.text.split("\n")}
    is_link = [False, *(bare in links and bare not in code for _, bare in filled), False]
    dropped, seen = set(), set()
    for place, (index, bare) in enumerate(filled, 1):
        if bare in seen or (is_link[place] and (is_link[place - 1] or is_link[place + 1])):
            dropped.update([index, index + 1] if lines[index + 1 : index + 2] == [""] else [index])
        elif len(bare) >= _PARAGRAPH and bare not in code:
            seen.add(bare)
    return "\n".join(line for index, line in enumerate(lines) if index not in dropped).strip("\n")
