import io
from unittest import mock

import pypdf
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pypdf.generic import ContentStream, DictionaryObject, NameObject

from corpusmill.core.documents import WHOLE_FILE
from corpusmill.core.errors import CorpusmillError
from corpusmill.readers.formats.pdf import _page_text
from corpusmill.readers.formats.text import section_end
from tests.readers.reading import column, snapshot_of, texts_of, write

pytestmark = pytest.mark.usefixtures("in_project")

TEXT = "def café():\n    return “x” – 1\n"


def pdf(pages, password=None, **font):
    writer = pypdf.PdfWriter()
    font = {"Type": "/Font", "Subtype": "/Type1", "BaseFont": "/Helvetica"} | font
    font = DictionaryObject({NameObject(f"/{key}"): NameObject(value) for key, value in font.items()})
    for text in pages:
        page, content = writer.add_blank_page(200, 200), ContentStream(None, writer)
        page["/Resources"][NameObject("/Font")] = DictionaryObject({NameObject("/F1"): font})
        content.set_data(f"BT /F1 12 Tf 10 100 Td ({text}) Tj ET".encode())
        page.replace_contents(content)
    if password:
        writer.encrypt(password, algorithm="RC4-128")
    sink = io.BytesIO()
    writer.write(sink)
    return sink.getvalue()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize(("name", "newline"), [("a.txt", "\r\n"), ("a.py", "\n"), ("a.zst", "\r\n")])
def test_a_file_is_one_document_however_it_was_saved(name, encoding, newline):
    snapshot = snapshot_of(name, TEXT.replace("\n", newline).encode(encoding))
    assert (column(snapshot), column(snapshot, "line")) == ([TEXT], [WHOLE_FILE])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.py", '{"text": "a literal"}\n'),
        ("a.md", "id,text\n1,a\n"),
        ("a.txt", "[1] A footnote\n"),
        ("a.txt", "Contents\nOne\nTwo\n"),
        ("a.txt", "PAR1 is a protein\n"),
        ("a.log", "\x1b[31mred\x1b[0m\f\0\n"),
    ],
)
def test_text_that_resembles_data_stays_text(name, text):
    assert texts_of(name, text) == [text]


def test_format_overrides_the_guess():
    assert texts_of("package.json", '{"name": "x"}', format="text") == ['{"name": "x"}']
    assert texts_of("a.log", '{"text": "x"}', format="json") == ["x"]


def test_windows_1252_needs_its_setting_which_leaves_utf8_files_alone():
    write({"notes/a.txt": TEXT, "notes/b.txt": ("one\n" + TEXT).encode("cp1252")})
    with pytest.raises(CorpusmillError, match=r"b\.txt, line 2: not UTF-8.*mine\.encoding.*windows-1252"):
        snapshot_of("notes")
    assert texts_of("notes", encoding="windows-1252") == [TEXT, "one\n" + TEXT]


def test_a_separator_cuts_a_dump():
    snapshot = snapshot_of("a.txt", "One\r\n<end>\r\n\r\n  Two\r\nlines<end><end>\r\n", separator="<end>")
    assert (column(snapshot), column(snapshot, "line")) == (["One", "  Two\nlines"], [1, 4])


def test_sections_end_at_paragraphs():
    paragraphs = [f"Paragraph {number} has a line.\nAnd another." for number in range(6)]
    snapshot = snapshot_of("book.md", "\n\n".join(paragraphs), section_chars=100)
    assert column(snapshot) == ["\n\n".join(paragraphs[start : start + 2]) for start in (0, 2, 4)]
    assert column(snapshot, "line") == [1, 7, 13]


@given(st.text("ab \né#", max_size=200), st.sampled_from([None, "##"]), st.integers(16, 40))
def test_sections_lose_nothing_and_ignore_block_bounds(text, separator, length):
    text, settings = "a" + text, {"separator": separator, "section_chars": length, "secrets": "keep"}
    sections = texts_of("a.md", text, **settings)
    assert max(map(len, sections)) <= length
    assert "".join("".join(sections).split()) == "".join(text.replace(separator or "\0", "").split())
    with mock.patch("corpusmill.readers.files.BLOCK_BYTES", 7):
        assert texts_of("a.md", **settings) == sections


def test_a_pdf_is_one_document_and_a_scan_is_named():
    write({"papers/a.PDF": pdf(["First page", "Second page"]), "papers/scan": pdf([""])})
    snapshot = snapshot_of("papers")
    assert column(snapshot) == ["First page\n\nSecond page\n"]
    assert snapshot.manifest["listed"] == {"pdf_without_text": ["papers/scan"]}
    assert texts_of("papers", section_chars=16) == ["First page", "Second page"]


@pytest.mark.parametrize(
    ("content", "message"),
    [(pdf(["a"])[:-40], "cut off"), (b"%PDF-1.7\n%%EOF", "damaged"), (pdf(["a"], "word"), "encrypted")],
    ids=["cut", "hollow", "locked"],
)
def test_an_unreadable_pdf_is_an_error(content, message):
    with pytest.raises(CorpusmillError, match=rf"^a\.pdf: .*{message}"):
        snapshot_of("a.pdf", content)


def test_a_pdfs_ligatures_are_spelled_out():
    assert texts_of("a.pdf", pdf([r"con\256g \257ow"])) == ["config flow\n"]  # the font's codes for them


def test_a_pdfs_shaped_letters_and_radicals_become_ordinary_ones():
    page = mock.Mock(extract_text=lambda **_: "\ufeb3\ufefc\ufee1 \u2f2d x\u00b2")
    assert _page_text(page) == "\u0633\u0644\u0627\u0645 \u5c71 x\u00b2"


def test_a_pdfs_broken_words_are_joined():
    lines = ["A well-known pilot, well-", "known in Stoke-", "On-Trent, can navi-", "gate pages 3-", "4."]
    content = pdf([") Tj 0 -14 Td (".join(lines)])
    assert texts_of("a.pdf", content) == [
        "A well-known pilot, well-known in Stoke-On-Trent, can navigate pages 3-\n4.\n"
    ]


def test_a_pdfs_unreadable_pages_are_named(capsys):
    write(
        {
            "p/a.pdf": pdf(["Cover", "", "End", ""]),
            "p/b.pdf": pdf([r"\0007\000K\000H"], Encoding="/Identity-H"),
        }
    )
    snapshot = snapshot_of("p")
    assert (column(snapshot), snapshot.manifest["dropped"]) == (["Cover\n\nEnd\n"], {"pdf_without_text": 1})
    assert "p/a.pdf (page 2, 4 of 4)" in capsys.readouterr().err


@pytest.mark.parametrize("end", ["। ", "۔ ", "؟ ", "։ ", "። ", "！", "? ", '." '])
def test_sections_end_with_a_sentence_in_any_script(end):
    sections = texts_of("a.txt", f"aa bb cc dd{end}" * 9, section_chars=35)
    assert set(sections[:-1]) == {(f"aa bb cc dd{end}" * 2).strip()}


def test_source_code_is_cut_between_its_definitions():
    code = "".join(
        f"def step_{n}():\n    one = {n}\n\n    two = one\n\n    return two\n\n\n" for n in range(40)
    )
    for length in range(150, 300):
        assert code[section_end(code, 0, length) :].startswith("def step_")


@pytest.mark.parametrize("rows", ['{"text": "One"}\n{"text": "Two"}\n', "id,text\n1,One\n2,Two\n"])
def test_rows_without_an_extension_are_rows_where_text_files_are_cut(rows):
    assert texts_of("part-0000", rows, section_chars=8000) == ["One", "Two"]
