"""Books, Office files, notebooks, subtitles and wikis give the text that their readers see."""

import bz2
import gzip
import json
from xml.sax.saxutils import escape

import pytest

from corpusmill.core.errors import CorpusmillError
from tests.readers.packing import ENTITY_BOMB, tarred, zipped
from tests.readers.reading import column, snapshot_of, texts_of, write

pytestmark = pytest.mark.usefixtures("in_project")


def epub(chapters, prolog="", **more):
    items = "".join(f'<item id="c{n}" href="text/part%20{n}.xhtml"/>' for n in range(len(chapters)))
    spine = "".join(f'<itemref idref="c{n}"/>' for n in reversed(range(len(chapters))))
    files = {
        "META-INF/container.xml": '<container><rootfile full-path="b/b.opf"/></container>',
        "b/b.opf": f'<package><manifest>{items}<item id="n" href="n.xhtml" properties="nav"/></manifest>'
        f'<spine><itemref idref="n"/>{spine}</spine></package>',
        "b/n.xhtml": "<html><body>Contents</body></html>",
        "b/b.css": "span.up { font-size: 58%; vertical-align: super } .low { top: 0.33em }",
    }
    for n, body in enumerate(chapters):
        files[f"b/text/part {n}.xhtml"] = f"{prolog}<html><head><title/></head><body>{body}</body></html>"
    return zipped(files | more)


def office(folder, main, content, parts):
    def links(targets):
        each = (f'<Relationship Id="{name}" Type="x/{kind}" Target="{name}.xml"/>' for name, kind in targets)
        return f"<Relationships>{''.join(each)}</Relationships>"

    kinds = [(name, "worksheet" if name.startswith("sheet") else name) for name in parts]
    files = {
        "[Content_Types].xml": "<Types/>",
        "_rels/.rels": links([(f"/{folder}/{main}", "officeDocument")]),
        f"{folder}/_rels/{main}.xml.rels": links(kinds),
        f"{folder}/{main}.xml": content,
    }
    return zipped(files | {f"{folder}/{name}.xml": xml for name, xml in parts.items()})


def docx(body, prolog="", **parts):
    return office(
        "word", "document2", f'{prolog}<document xmlns="urn:w"><body>{body}</body></document>', parts
    )


def run(text, properties=""):
    return f"<r><rPr>{properties}</rPr><t>{text}</t></r>"


def paragraph(text, properties=""):
    return f"<p><pPr>{properties}</pPr>{run(text)}</p>"


def xlsx(sheets, strings=(), prolog="", about=""):
    names = "".join(f'<sheet name="{name}" id="sheet{name}" state="{state}"/>' for name, state, _ in sheets)
    parts = {
        f"sheet{name}": f"<worksheet><sheetData>{rows}</sheetData></worksheet>" for name, _, rows in sheets
    }
    parts["sharedStrings"] = f"{prolog}<sst>{''.join(f'<si>{each}</si>' for each in strings)}</sst>"
    parts["styles"] = (
        '<styleSheet><numFmts><numFmt numFmtId="164" formatCode="000"/>'
        '<numFmt numFmtId="165" formatCode="[Red]0.0 &quot;days&quot;"/></numFmts><cellXfs>'
        + "".join(f'<xf numFmtId="{number}"/>' for number in (0, 14, 20, 9, 164, 165))
        + "</cellXfs></styleSheet>"
    )
    return office("xl", "workbook", f"<workbook>{about}<sheets>{names}</sheets></workbook>", parts)


def row(*cells):
    inline = '<c t="inlineStr"><is><t>{}</t></is></c>'
    return f"<row>{''.join(cell if cell.startswith('<') else inline.format(cell) for cell in cells)}</row>"


def dump(*pages, prolog=""):
    site = (
        "<siteinfo><base>https://example.org/wiki/Start</base>"
        '<namespaces><namespace key="14">Kategorie</namespace></namespaces></siteinfo>'
    )
    return f'{prolog}<mediawiki xmlns="urn:m">{site}{"".join(pages)}</mediawiki>'


def article(title, *revisions, about="<ns>0</ns>"):
    texts = "".join(f"<revision><text>{escape(text)}</text></revision>" for text in revisions)
    return f"<page><title>{title}</title>{about}{texts}</page>"


def notebook(*cells):
    return json.dumps({"cells": cells, "metadata": {"language_info": {"name": "python"}}, "nbformat": 4})


SAMPLES = {
    "a.epub": epub(["<p>Tide</p>"]),
    "a.docx": docx(paragraph("Tide")),
    "a.xlsx": xlsx([("A", "visible", row("text") + row("Tide"))]),
    "a.ipynb": notebook({"cell_type": "markdown", "source": "Tide"}).encode(),
    "a.srt": b"1\n00:00:01,000 --> 00:00:02,000\nTide\n\n2\n00:00:03,000 --> 00:00:04,000\n",
    "a.xml": dump(article("Low", "Tide")).encode(),
}


@pytest.mark.parametrize("name", SAMPLES)
def test_each_is_known_by_its_content_and_when_packed(name):
    content = SAMPLES[name]
    write({f"p/{name}": content, "p/bare": content, f"p/{name}.gz": gzip.compress(content)})
    write({"p/b.tar": tarred({name: content})})
    assert texts_of("p") == ["Low\n\nTide" if name == "a.xml" else "Tide"] * 4


@pytest.mark.parametrize("name", SAMPLES)
def test_one_that_is_cut_off_is_an_error(name):
    with pytest.raises(CorpusmillError, match=f"{name}.*cut off"):
        snapshot_of(name, SAMPLES[name][:-14])


BOMBS = {
    "a.epub": epub(["&aaaaaaaaaa;"], ENTITY_BOMB),
    "a.docx": docx(paragraph("&aaaaaaaaaa;"), ENTITY_BOMB),
    "a.xlsx": xlsx([], ["<t>&aaaaaaaaaa;</t>"], ENTITY_BOMB),
    "a.xml": dump(article("&aaaaaaaaaa;"), prolog=ENTITY_BOMB),
}


@pytest.mark.parametrize("name", BOMBS)
def test_an_entity_bomb_is_refused(name):
    with pytest.raises(CorpusmillError, match=f"{name}.*defines the entity"):
        snapshot_of(name, BOMBS[name])


DRM = '<encryption><CipherReference URI="b/text/part%200.xhtml"/></encryption>'
REFUSED = {
    "deep.docx": (docx("<sdt>" * 300 + "</sdt>" * 300), "limit of 200 levels"),
    "locked.docx": (b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1" + bytes(600), "encrypted"),
    "locked.epub": (epub(["a"], **{"META-INF/encryption.xml": DRM}), "encrypted"),
    "page.docx": (b"<html>Sign in</html>", "error page"),
    "slides": (zipped({"[Content_Types].xml": "", "ppt/a.xml": ""}), "pptx: export it as PDF"),
    "letter.zip": (zipped({"mimetype": "text", "content.xml": ""}), "odt: save it as DOCX"),
    "download": (b"Rar!\x1a\x07\x01\0", "rar: unpack it"),
    "a.mobi": (bytes(60) + b"BOOKMOBI", "convert it to EPUB"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_is_not_read_is_named_with_its_cause(name):
    content, cause = REFUSED[name]
    with pytest.raises(CorpusmillError, match=f"{name}.*{cause}"):
        snapshot_of(name, content)


def test_a_book_follows_its_spine():
    first = '<h1>One</h1><p>10<span class="up">3</span> O<span class="a low">2</span>'
    first += '<span epub:type="pagebreak">7</span></p>'
    second = '<p>In 1900<a epub:type="noteref" href="#n">2</a></p>'
    assert texts_of("a.epub", epub([second, first])) == ["One\n\n10^3 O_2\n\nIn 1900[2]"]


def test_a_word_document_has_its_changes_accepted():
    raised = '<vertAlign val="superscript"/>'
    body = (
        f"<p>{run('Row ')}<del>{run('five')}</del><ins>{run('10')}</ins>{run('1', raised)}{run('2', raised)}"
        f"{run('hidden', '<vanish/>')}<r><instrText>PAGE</instrText><footnoteReference id='2'/></r></p>"
        + paragraph("Joined ", "<rPr><del/></rPr>")
        + f"<p><oMath><f><num>{run('a')}</num><den><rad><deg/><e>{run('b')}</e></rad></den></f></oMath></p>"
        + f"<tbl><tr><tc><tcPr><gridSpan val='2'/></tcPr>{paragraph('a')}{paragraph('b')}</tc>"
        f"<tc>{paragraph('c')}</tc></tr><tr><trPr><del/></trPr><tc>{paragraph('gone')}</tc></tr></tbl>"
    )
    notes = f"<n><note id='1'>{paragraph('Unused')}</note><note id='2'>{paragraph(' So.')}</note></n>"
    assert texts_of("a.docx", docx(body, footnotes=notes)) == [
        "Row 10^12[1]\n\nJoined $\\frac{a}{\\sqrt{b}}$\n\na b\t\tc\n\n[1] So."
    ]


def test_a_word_documents_lists_are_numbered():
    numbering = (
        "<n><abstractNum abstractNumId='0'><lvl ilvl='0'><start val='3'/><lvlText val='%1.'/></lvl>"
        "<lvl ilvl='1'><numFmt val='lowerRoman'/><lvlText val='%2)'/></lvl></abstractNum>"
        "<num numId='1'><abstractNumId val='0'/></num></n>"
    )
    styles = "<s><style styleId='Steps'><pPr><numPr><numId val='1'/></numPr></pPr></style></s>"
    items = (
        paragraph("x", f"<pStyle val='Steps'/><numPr><ilvl val='{level}'/></numPr>") for level in "01101"
    )
    content = docx(paragraph("Title") + "".join(items), numbering=numbering, styles=styles)
    assert texts_of("a.docx", content) == ["Title\n\n3. x\n  i) x\n  ii) x\n4. x\n  i) x"]


def test_a_workbooks_sheets_are_tables():
    strings = ["<r><t>two_x000D_\n</t></r><r><t>lines</t></r><rPh><t>reading</t></rPh>"]
    first = row("Log") + row() + row("id", "note", "text") + row("1", '<c r="C4" t="s"><v>0</v></c>')
    sheets = [
        ("A", "visible", first),
        ("B", "visible", row("sum") + row("3")),
        ("C", "hidden", row("text") + row("draft")),
        ("D", "visible", row("text", "id") + row("short")),
    ]
    snapshot = snapshot_of("a.xlsx", xlsx(sheets, strings))
    assert (column(snapshot), column(snapshot, "line")) == (["two\nlines", "short"], [4, 2])
    assert [name[:10] for name in snapshot.manifest["listed"]["skipped_sheet"]] == [
        "a.xlsx (B:",
        "a.xlsx (C:",
    ]
    assert texts_of("a.xlsx", where={"sheet": "D"}) == ["short"]


def test_a_workbooks_numbers_are_as_typed():
    typed = {
        (0, "7.0"): "7",
        (0, "1.1000000000000001"): "1.1",
        (1, "45322"): "2024-01-31",
        (1, "45322.25"): "2024-01-31T06:00:00",
        (2, "0.75"): "18:00:00",
        (3, "0.07"): "7%",
        (4, "7"): "007",
        (5, "2.5"): "2.5",
    }
    rows = row("text") + "".join(row(f'<c s="{style}"><v>{value}</v></c>') for style, value in typed)
    assert texts_of("a.xlsx", xlsx([("A", "visible", rows)])) == list(typed.values())
    from_mac = xlsx([("A", "visible", rows)], about='<workbookPr date1904="1"/>')
    assert texts_of("a.xlsx", from_mac)[2] == "2028-02-01"


def test_a_notebook_is_markdown_without_pictures_or_escape_codes():
    outputs = [
        {"output_type": "stream", "name": "stdout", "text": ["1%\r", "\x1b[32mdone\x1b[0m\n"]},
        {"output_type": "stream", "name": "stderr", "text": "A warning\n"},
        {"output_type": "display_data", "data": {"image/png": "iVBOR", "text/plain": "<Figure size 6x4>"}},
        {"output_type": "error", "ename": "KeyError", "evalue": "'a'", "traceback": ["\x1b[31m..."]},
    ]
    content = notebook(
        {"cell_type": "markdown", "source": ["# Tides\n", "![a](data:image/png;base64,iVBOR)"]},
        {"cell_type": "code", "source": ["if a:\n", "    print('```')"], "outputs": outputs},
    )
    assert texts_of("a.ipynb", content) == [
        "# Tides\n\n````python\nif a:\n    print('```')\n````\n\n```output\ndone\nKeyError: 'a'\n```"
    ]
    assert texts_of("a.ipynb", format="text") == [content]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
def test_subtitles_keep_what_is_said_again(encoding):
    cues = ["{\\an8}<i>No.</i>", "No.", "It was\n1984"]
    text = "".join(
        f"{n + 1}\n00:00:0{2 * n},000 --> 00:00:0{2 * n + 1},000\n{cue}\n\n" for n, cue in enumerate(cues)
    )
    assert texts_of("a.srt", text.replace("\n", "\r\n").encode(encoding)) == ["No.\nNo.\nIt was\n1984"]


def test_rolling_captions_come_once():
    cues = [
        " \nwe<00:00.500><c> sail</c>",
        "we sail\n ",
        "we sail\nat",
        "we sail\nat dawn",
        "<v Ann>Q &amp; A",
    ]
    timed = (
        f"cue-{n}\n00:0{n}.000 --> 00:0{n + 1}.000 align:start\n{cue}\n\nNOTE so\n\n"
        for n, cue in enumerate(cues)
    )
    assert texts_of("a.vtt", "WEBVTT\nKind: captions\n\n" + "".join(timed)) == [
        "we sail\nat dawn\nAnn: Q & A"
    ]


WIKITEXT = """{{Infobox|name=Tide}}
[[Datei:Sea.jpg|thumb|The [[sea]]]]
A '''tide''' ({{IPAc-en|t}}) lifts [[boat]]s by {{convert|2|m|ft}}<ref>Book</ref>, or 10<sup>3</sup>&nbsp;mm.
== Theory ==
It is <math>h_{''} = {{a}}</math>.<!-- Check. -->
<syntaxhighlight lang="python">
if a:
    b[[0]]  # ''
</syntaxhighlight>
# Ebb
# [https://example.org Flow]
{| class="wikitable"
! Port !! Range
|-
| style="a" | North || 2
|}
== References ==
{{reflist}}
[[Kategorie:Sea]] [[fr:Marée]]"""


def test_a_dump_gives_its_articles_as_plain_text():
    content = dump(
        article("Talk:Tide", "Hm.", about="<ns>1</ns>"),
        article("Tides", "#WEITERLEITUNG [[Tide]]", about="<ns>0</ns><redirect/>"),
        article("Spring tide", "An old draft.", WIKITEXT),
    ).encode()
    snapshot = snapshot_of("a.xml-p1p9.bz2", bz2.compress(content[:300]) + bz2.compress(content[300:]))
    assert column(snapshot) == [
        "Spring tide\n\nA tide lifts boats by 2 m, or 10^3 mm.\n\nTheory\n\nIt is $h_{''} = {{a}}$.\n\n"
        "if a:\n    b[[0]]  # ''\n\n1. Ebb\n2. Flow\n\nPort\tRange\nNorth\t2"
    ]
    assert column(snapshot, "line") == [3]
    assert texts_of("a.xml-p1p9.bz2", where={"url": "https://example.org/wiki/Spring_tide"})


def test_an_article_of_unclosed_markup_is_dropped_by_name():
    snapshot = snapshot_of("a.xml", dump(article("A", "<ref>[[a {{b|" * 100), article("B", "Sound.")))
    assert column(snapshot) == ["B\n\nSound."]
    assert snapshot.manifest["listed"] == {"page_too_deep": ["a.xml, line 1"]}
