import time

import pytest

from corpusmill.readers.html import UnusablePage, body_text, main_text

BEFORE = (
    "The lock keeper opens the upper gate at six, and the first barge is through within a quarter of an hour."
)
AFTER = (
    "In winter the canal is drained for repairs, and the towpath is closed between the two old stone bridges."
)
CODE = "def fill(lock):\n    if lock.empty:\n\n        return 1"
FENCED = f"```\n{CODE}\n```"
LINES = CODE.split("\n")
MENU = '<a href="/">Home</a> <a href="/locks">Locks</a>'
SQUARE = "<msup><mi>r</mi><mn>2</mn></msup>"
ANNOTATED = (
    f'<math><semantics>{SQUARE}<annotation encoding="application/x-tex">r^2</annotation></semantics></math>'
)


def in_article(markup, head=""):
    """Return what becomes of markup between two paragraphs of an article."""
    text = main_text(
        f"<head>{head}</head><nav>{MENU}</nav><article><p>{BEFORE}</p>{markup}<p>{AFTER}</p></article>"
        "<footer>Canal trust</footer>"
    )
    assert text.startswith(BEFORE) and text.endswith(AFTER)
    return text.removeprefix(BEFORE).removesuffix(AFTER).strip("\n")


def each_line(template):
    return "".join(template.format(line=line, number=number) for number, line in enumerate(LINES, 1))


@pytest.mark.parametrize(
    ("markup", "text"),
    [
        ("2<sup>10</sup>, 10<sup>-3</sup>, CO<sub>2</sub>, a<sub>i+1</sub>", "2^10, 10^{-3}, CO_2, a_{i+1}"),
        ("e<sup>x<sup>2</sup></sup> Na<sup>+</sup>", "e^{x^2} Na^+"),
        (
            "the 4<sup>th</sup> Acme<sup>®</sup> in 1820<sup><a href=#n>3</a></sup>",
            "the 4th Acme® in 1820[3]",
        ),
        ("at <del>five</del><ins>six</ins> for <s>£9</s> £7", "at six for ~~£9~~ £7"),
        ("<ruby>運<rp>(</rp><rt>うん</rt><rp>)</rp>河<rt>が</rt></ruby>", "運河"),
        ("<q>Wait</q>, run <code>fill(<var>n</var>)</code>", "“Wait”, run `fill(n)`"),
        ("tow&shy;<wbr>path<br>gate<br><br>weir", "towpath\ngate\n\nweir"),
        ("<ol start=4><li>a<li value=9>b<li>c</ol>", "  4. a\n  9. b\n  10. c"),
        ("<ol reversed type=I><li>a<li>b</ol><ol type=a start=27><li>c</ol>", "  II. a\n  I. b\n\n  aa. c"),
        ("<ul><li><p>a<p>b<ol><li>c</ol><li>d</ul>", "  • a\n    b\n    1. c\n  • d"),
        ("<dl><dt>Pound<dd>A reach<dt>Cill<dd>A ledge</dl>", "Pound\nA reach\nCill\nA ledge"),
        ("<details><summary>Why?</summary><p>Frost.</p></details>", "Why?\n\nFrost."),
        ("<figure><img alt=x><figcaption>Figure 1: a weir</figcaption></figure>", "Figure 1: a weir"),
        (
            "<table><caption>Drops</caption><tr><td><p>a<p>b<td><div class=date>May</div></table>",
            "Drops\na b\tMay",
        ),
        (
            "<table><tr><th colspan=2>Lock<th>Drop<tr><td rowspan=2>Top<td>A<td>2<tr>"
            "<td>B<td>3<tr><td><td>C<td>4</table>",
            "Lock\t\tDrop\nTop\tA\t2\nTop\tB\t3\n\tC\t4",
        ),
        (
            "<style>p{}</style><script>go()</script><svg><text>x</text></svg>"
            "<img src='data:image/png;base64,AAAA'>",
            "",
        ),
        (f"<pre>url(data:image/png;base64,{'QUJD' * 50})</pre>", "```\nurl(data:image/png;base64,…)\n```"),
    ],
)
def test_elements_keep_their_meaning(markup, text):
    assert in_article(markup) == text


@pytest.mark.parametrize(
    ("markup", "latex"),
    [
        (ANNOTATED, "$r^2$"),
        (f"<math>{SQUARE}</math>", "$r^{2}$"),
        (
            f"<span class=katex><span class=katex-mathml>{ANNOTATED}</span>"
            "<span class=katex-html>r2</span></span>",
            "$r^2$",
        ),
        (
            '<span class=mwe-math-element><span style="display: none">'
            f'<math alttext="{{\\displaystyle r^2}}">{SQUARE}'
            '</math></span><img class=mwe-math-fallback-image-inline aria-hidden=true alt="r^2"></span>',
            "$r^2$",
        ),
        (
            "<span class=MathJax_Preview>r2</span><span class=MathJax><nobr>r2</nobr>"
            f"<math>{SQUARE}</math></span>"
            '<script type="math/tex">r<2</script>',
            "$r<2$",
        ),
        (f"<span class=MathJax data-mathml='<math>{SQUARE}</math>'>r2</span>", "$r^{2}$"),
        (
            "<mjx-container class=MathJax><mjx-math aria-hidden=true>r2</mjx-math>"
            f"<mjx-assistive-mml><math>{SQUARE}</math></mjx-assistive-mml></mjx-container>",
            "$r^{2}$",
        ),
        (
            "<mjx-container><mjx-math><mjx-msup><mjx-mi><mjx-c class='mjx-c1D45F TEX-I'></mjx-c></mjx-mi>"
            "<mjx-script><mjx-mn><mjx-c class=mjx-c32></mjx-c></mjx-mn></mjx-script>"
            "</mjx-msup></mjx-math></mjx-container>",
            "$r^{2}$",
        ),
        (
            "<mjx-container><svg><g><g data-mml-node=math><g data-mml-node=msub>"
            "<g data-mml-node=mi><use data-c=1D45F /></g>"
            "<g data-mml-node=mn><use data-c=32 /></g></g></g></g></svg></mjx-container>",
            "$r_{2}$",
        ),
        (r'<span class="math notranslate">\(r^2\)</span>', "$r^2$"),
        ('<img class=latex alt="r^2">', "$r^2$"),
        ("<span class=math>algebra</span>", "algebra"),
        (
            "<math><mfrac><mrow><mo>−</mo><mi>π</mi><mi>b</mi></mrow><msqrt><mi>sin</mi>"
            "<mi>θ</mi></msqrt></mfrac></math>",
            r"$\frac{-\pi b}{\sqrt{\sin\theta}}$",
        ),
        (
            "<math><munderover><mo>∑</mo><mi>i</mi><mi>n</mi></munderover><mover>"
            "<mi>x</mi><mo>¯</mo></mover></math>",
            r"$\sum_{i}^{n}\overline{x}$",
        ),
        (
            "<math><mfenced><mtable><mtr><mtd><mn>1</mn></mtd><mtd><mn>0</mn></mtd></mtr>"
            "<mtr><mtd><mtext>or</mtext></mtd></mtr>"
            "</mtable></mfenced></math>",
            r"$(\begin{matrix}1 & 0 \\ \text{or}\end{matrix})$",
        ),
    ],
)
def test_a_formula_comes_once_as_latex(markup, latex):
    assert in_article(f"<p>It is {markup} wide.</p>") == f"It is {latex} wide."


@pytest.mark.parametrize(
    "markup",
    [
        f"<span class=katex-display><span class=katex>{ANNOTATED}</span></span>",
        ANNOTATED.replace("<math>", "<math display=block>"),
        "<div class=MathJax_Display><span class=MathJax>r2</span></div>"
        '<script type="math/tex; mode=display">r^2</script>',
        "<div class=arithmatex>\\[\nr^2 % the area\n\\]</div>",
        "<span class=math-container>$$r^2$$</span>",
    ],
)
def test_a_displayed_formula_has_its_own_line(markup):
    assert in_article(f"<div>So {markup} holds.</div>") == "So\n\n$$r^2$$\n\nholds."


def test_delimiters_in_plain_text_are_formulas_only_where_a_script_would_draw_them():
    markup = r"<p>Take \(a\), not <code>\(b\)</code>.</p>"
    assert in_article(markup, "<script src=/mathjax.js></script>") == r"Take $a$, not `\(b\)`."
    assert in_article(markup) == r"Take \(a\), not `\(b\)`."


@pytest.mark.parametrize(
    "markup",
    [
        "<pre>" + each_line("<span class=linenos>{number}</span>{line}\n") + "</pre>",
        "<table><tr><td class=linenos><pre>1\n2\n3\n4</pre><td class=code><pre>"
        f"<code>{CODE}</code></pre></table>",
        f"<table><tr><td><pre>1\n2\n3\n4</pre><td><pre>{CODE}</pre></table>",
        "<pre><code>"
        + each_line("<span class=token-line>{line}<br></span>")
        + "</code><button>Copy</button></pre>",
        "<pre>" + each_line("<div><span class=line-number>{number}</span><div>{line}</div></div>") + "</pre>",
        "<pre>" + each_line("<span class=line>{line}</span>") + "</pre>",
        "<pre>"
        + each_line("<span class=line><span class=ln>{number}</span><span>{line}\n</span></span>")
        + "</pre>",
        "<table class=js-file-line-container>"
        + each_line("<tr>\n <td class=blob-num></td>\n <td>{line}</td></tr>\n")
        + "</table>",
        "<code>" + CODE.replace(" ", "&nbsp;").replace("\n", "<br>") + "</code>",
        f"<div class=code-actions><pre class=line-numbers><span class=meta>{CODE}</span></pre></div>",
        f"<div role=tabpanel hidden><pre>{CODE}</pre></div>",
    ],
)
def test_code_keeps_its_lines_and_loses_their_numbers(markup):
    assert in_article(markup) == FENCED


def test_code_is_fenced_at_the_margin_by_more_backticks_than_it_has():
    assert (
        in_article("<ol><li>Type:<pre>```\n 12\n```</pre></ol>") == "  1. Type:\n\n````\n```\n 12\n```\n````"
    )


@pytest.mark.parametrize(
    ("markup", "text"),
    [
        (
            "<div id=cookie-jars><h2>Cookie jars</h2><p>Keep them shut.</p></div>",
            "Cookie jars\n\nKeep them shut.",
        ),
        ("<section id=comments><h2>Comments</h2><p>Start with #.</p></section>", "Comments\n\nStart with #."),
        ("<div id=search-order><p>Left first.</p></div>", "Left first."),
        ("<aside><p>Mind the cill.</p></aside>", "Mind the cill."),
        ("<div role=alert>Mind the cill.</div>", "Mind the cill."),
        ("<button>Is it deep?</button><div class=accordion-body hidden>Yes.</div>", "Is it deep?\nYes."),
        ("<p>Built in <span class=date>1820</span>.</p>", "Built in 1820."),
        (f"<aside><h2>More</h2>{MENU}</aside>", ""),
        (f"<div id=share>Share: {MENU}</div>", ""),
        ("<div id=search><p>Find a lock</p><form><input><button>Go</button></form></div>", ""),
        ("<div id=comments><h2>2 replies</h2><p>Nice post.</p></div>", ""),
    ],
)
def test_what_a_block_holds_decides_whether_it_is_boilerplate(markup, text):
    assert in_article(markup) == text


def test_a_news_photo_has_no_caption():
    photo = "<figure><img><figcaption>A barge. Photo: Agency</figcaption></figure>"
    assert in_article(photo, "<meta property=og:type content=article>") == ""


def test_long_comments_and_notices_do_not_pass_for_the_article():
    long = "".join(f"<p>{AFTER} {number}</p>" for number in range(40))
    paragraphs = [f"{BEFORE} {number}" for number in range(6)]
    article = f"<div class=entry-content><p>{'<p>'.join(paragraphs)}</div>"
    for other in (f"<div class=comments>{long}</div>", f"<div role=dialog>{long}</div>"):
        assert main_text(article + other) == "\n\n".join(paragraphs)


def test_an_article_is_told_from_unnamed_teasers_and_from_its_hidden_copy():
    paragraphs = [f"{BEFORE} {number}" for number in range(6)]
    story = f"<div><p>{'<p>'.join(paragraphs)}</div>"
    teasers = "".join(
        f"<h4><a href=/{day}>A day on the water</a></h4><div>May</div><p>{AFTER} {day}" for day in range(5)
    )
    copy = f"<div hidden><div itemprop=articleBody>{' '.join(paragraphs * 3)}</div></div>"
    html = f"<meta property=og:type content=article>{story}<div>{teasers}</div>{copy}"
    assert main_text(html) == "\n\n".join(paragraphs)


def test_a_long_section_does_not_push_out_the_short_ones():
    long = "".join(f"<p>{AFTER} {number}</p>" for number in range(40))
    text = main_text(
        f"<div><h1>Locks</h1><p>Read on.</p><section><h2>Use</h2>{long}</section><h2>End</h2>Bye.</div>"
    )
    assert text.startswith("Locks\n\nRead on.\n\nUse") and text.endswith("39\n\nEnd\n\nBye.")


PRISM = each_line("<span class=token-line>{line}<br></span>")
GENERATED = {
    "sphinx": f"""<div class=related role=navigation>{MENU}</div><div class=document>
        <div class=body role=main><section id=search-and-share><h1>Locks<a class=headerlink href=#locks>¶
        </a></h1><p>{BEFORE}</p><div class="highlight-python notranslate"><div class=highlight>
        <pre><span></span>{CODE}\n</pre></div></div><div class="admonition note"><p>{AFTER}</p></div>
        </section></div><div class=sphinxsidebar role=navigation><h3>Contents</h3>{MENU}</div></div>
        <div class=footer>© Trust</div>""",
    "mkdocs": f"""<header class=md-header>{MENU}</header><main class=md-main><div class=md-sidebar>
        <nav>{MENU}</nav></div><article class="md-content__inner md-typeset"><h1 id=locks>Locks
        <a class=headerlink href=#locks>¶</a></h1><p>{BEFORE}</p><div class=highlight>
        <table class=highlighttable><tr><td class=linenos><div class=linenodiv><pre>1\n2\n3\n4</pre></div>
        <td class=code><div><pre><button class=md-clipboard></button><code>{CODE}</code></pre></div></table>
        </div><details class=tip><p>{AFTER}</p></details></article></main><footer>Made with care
        </footer>""",
    "docusaurus": f"""<nav class=navbar>{MENU}</nav><aside class=theme-doc-sidebar-container>{MENU}</aside>
        <main><article><nav class=theme-doc-breadcrumbs>{MENU}</nav>
        <div class="theme-doc-markdown markdown"><header><h1>Locks</h1></header><p>{BEFORE}</p>
        <div class=theme-code-block><pre class=prism-code><code>{PRISM}</code></pre>
        <div class=buttonGroup_x><button>Copy</button></div></div><div class="theme-admonition alert">
        <p>{AFTER}</p></div></div><footer><a href=/edit>Edit this page</a></footer></article></main>""",
    "mediawiki": f"""<div id=mw-navigation>{MENU}</div><main id=content><header><h1>Locks</h1></header>
        <div id=bodyContent><div id=siteSub class=noprint>From the wiki</div><div class=mw-parser-output>
        <p>{BEFORE}</p><span class=mw-editsection>[<a href=/edit>edit</a>]</span><div class=mw-highlight>
        <pre>{CODE}</pre></div><p>{AFTER}</p><div class=navbox>{MENU}</div></div>
        <div class=printfooter>Retrieved today</div><div id=catlinks>{MENU}</div></div></main>""",
    "discourse": f"""<section id=main></section><noscript><header>{MENU}</header>
        <div id=main-outlet role=main><h1><a href=/t/1>Locks</a></h1><div class="topic-body crawler-post">
        <div class=crawler-post-meta><a href=/u/a>ann</a></div><div class=post itemprop=text><p>{BEFORE}</p>
        <pre><code class=lang-python>{CODE}</code></pre></div></div>
        <div class="topic-body crawler-post" itemprop=comment><div class=post><aside class=quote>
        <blockquote>{AFTER}</blockquote></aside></div></div></div><footer>{MENU}</footer></noscript>""",
    "stack_exchange": f"""<header class=s-topbar>{MENU}</header><div id=left-sidebar>{MENU}</div>
        <div id=content><div id=question-header><h1><a href=/q/1>Locks</a></h1></div>
        <div id=mainbar role=main><div class=question><button>Up</button><div class="s-prose js-post-body">
        <p>{BEFORE}</p><pre class=s-code-block><code>{CODE}</code></pre></div>
        <div class=post-signature>asked today</div><div class="comments js-comments-container">Why?</div>
        </div><div id=answers><div class=answer><div class="s-prose js-post-body"><p>{AFTER}</p></div></div>
        </div></div><div id=sidebar role=complementary>{MENU}</div></div>""",
}


@pytest.mark.parametrize("generator", GENERATED)
def test_generated_pages_give_their_title_prose_and_code_alone(generator):
    assert main_text(GENERATED[generator]) == f"Locks\n\n{BEFORE}\n\n{FENCED}\n\n{AFTER}"


def test_xhtml_is_read_as_xml_means_it_and_a_body_keeps_everything():
    chapter = (
        '<?xml version="1.0"?><html><head><title/><script src="a.js"/></head><body><nav>One</nav>'
        '<p><a id="a"/><sup/>a<br/><![CDATA[b < c]]> <m:math><m:mi>x</m:mi></m:math></p></body></html>'
    )
    assert (body_text(chapter), main_text(chapter)) == ("One\n\na\nb < c $x$", "a\nb < c $x$")


@pytest.mark.parametrize("tags", ["<ul><li>", "<sup><q>", "<table><tr><td><b>", "<div id=share><aside>"])
def test_nesting_is_read_up_to_the_limit(tags):
    levels = tags.count("<") + tags.count("<table>")
    assert "deep" in body_text(tags * (396 // levels) + "deep")
    with pytest.raises(UnusablePage, match="page_too_deep"):
        main_text(tags * 400 + "deep")


def test_spanning_cells_and_nested_or_countless_suspects_are_cheap():
    start = time.process_time()
    spans = "<table><tr>" + "<td rowspan=0 colspan=1000>cell" * 200 + "<tr><td>x" * 2000
    assert len(main_text(spans)) < 2_000_000
    assert main_text("<div id=share><h2>a</h2>" * 390 + "word " * 200_000).count("word") == 200_000
    assert main_text("<figure>" + "<figcaption>x</figcaption>" * 20_000).count("x") == 20_000
    assert main_text("<table><tr>" + "<td><pre>x</pre>" * 20_000).count("x") == 20_000
    assert time.process_time() - start < 5
