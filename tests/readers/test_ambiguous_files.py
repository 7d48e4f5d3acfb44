"""A file that can be read in two ways gets a message that names the setting, and the setting wins."""

import csv
import gzip
import json
import sys
from argparse import Namespace
from functools import partial

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import corpusmill
from corpusmill.core.errors import CorpusmillError
from corpusmill.project import init, revisions
from corpusmill.readers.files import zstd
from corpusmill.readers.formats import suffix_of
from corpusmill.settings.params import parse_params
from tests.readers.reading import column, jsonl, snapshot_of, texts_of, write
from tests.readers.test_rows import CHAT, LINES, ROWS, TEXTS, saved, table

pytestmark = pytest.mark.usefixtures("in_project")


@pytest.mark.parametrize(
    "tail",
    [
        "-00001-of-00008",
        ".3",
        "_07.gz",
        ".GZ-0001",
        ".part2",
        "-shard-1",
        "_aa",
        ".ab",
        ".part1of2",
        ".orig",
        ".bak",
        "~",
        ".zst",
    ],
)
def test_what_follows_a_suffix_does_not_hide_it(tail):
    assert suffix_of(f"v1.2/a.b.CSV{tail}") == ".csv"
    assert texts_of(f"a.csv{tail}", "text\none\n") == ["one"]


def test_the_last_suffix_counts():
    names = ["a.json.py", "a.json/b", "a.gz", "a.7", ".json"]
    assert list(map(suffix_of, names)) == [".py", "", "", "", ""]


@pytest.mark.parametrize("before", [0, 1500])
def test_a_tsvs_quoting_does_not_depend_on_where_its_first_mark_stands(before):
    top = "id\ttext\n" + "0\tplain\n" * before
    assert texts_of("a.tsv", top + '1\t"Go," he said\n2\t"Open\n')[before:] == ['"Go," he said', '"Open']
    assert texts_of("a.tsv", top + '1\t"two\nlines"\n')[before:] == ["two\nlines"]
    with pytest.raises(CorpusmillError, match=rf"line {before + 2}: a quotation mark.*mine\.quoting"):
        snapshot_of("a.tsv", top + '1\t"Open\n2\tplain\n3\t6 ft 2"\n')
    assert texts_of("a.tsv", quoting="none")[before:] == ['"Open', "plain", '6 ft 2"']
    assert texts_of("a.tsv", quoting="double")[before:] == ["Open\n2\tplain\n3\t6 ft 2"]


def test_a_bad_row_does_not_let_stray_marks_swallow_others():
    content = 'id\ttext\n1\t"Open\n2\t"Go," he said\nbroken\n3\t"Again\n4\tlast\n'
    assert len(texts_of("a.tsv", content, max_bad_rows=1)) == 4


SKIPPED = [
    ("a.txt", "a" * 70_000 + "</s>b", "separator", {"separator": "</s>"}),
    ("a.txt", "id\tstory\n1\tOnce\n2\tTwice\n", "`format`", {"format": "csv", "text_field": "story"}),
    ("a.txt", "id,text\nbroken\n1,Once\n2,Twice\n", "`format`", {"format": "text"}),
    ("a.raw", "a<|EOT|>b", "separator", {"separator": "<|EOT|>"}),
    ("a.txt", "a<end_of_turn>b", "separator", {"separator": "<end_of_turn>"}),
    ("a.eml", "From: Ann\n\nHi", "format: text", {"format": "text"}),
    ("a.html", '{% extends "base.html" %}<p>{{ title }}</p>', "format: text", {"format": "text"}),
    ("a.log", '{"text": "a"}\n', "`format`", {"format": "json"}),
    ("a.xml", '<?xml version="1.0"?><a>b</a>', "format: text", {"format": "text"}),
    ("a.rtf", r"{\rtf1 Hello}", "save it as DOCX", {"format": "text"}),
    ("inbox", "From ann@example.org Mon Jan  1 00:00:00 2024\n\nHi", "format: text", {"format": "text"}),
    ("a.csv", "id,text\n1,\"['a', 'b']\"\n", "format: csv", {"format": "csv"}),
    ("config.json", '{"debug": true}', "text_field", {"format": "text"}),
]
REFUSED = [
    ("a.tsv", 'id\ttext\n1\t"Quoted speech"\n', "quoting", {"quoting": "none"}),
    ("a.csv", 'id,text\n1,"Open\n2,6 ft 2"\n', "quoting", {"quoting": "none"}),
    ("a.tsv", 'id\ttext\n1\t"Say \\"hi\\" now"\n', "quoting", {"quoting": "backslash"}),
    ("a.tsv", 'id\ttext\n1\t"a ""b"""\n2\t"Open\n3\t6 ft 2"\n', "quoting", {"quoting": "none"}),
    ("a.tsv", 'id\ttext\n1\t"a\nb"\n2\t"Open\n3\t6 ft 2"\n', "quoting", {"quoting": "double"}),
    ("a.csv", 'text\n"Open, he said\n6 ft 2"\n', "quoting", {"quoting": "none"}),
    ("a.csv", 'text\n"Hi," she said\n', r"line's end expected.*quoting", {"quoting": "none"}),
    ("a.json", '{"version": 1, "text": ["a", "b"], "id": [1, 2]}', "rows_field", {"rows_field": "text"}),
    ("a.json", '{"version": 1, "text": ["a", "b", "c"]}', "format: json", {"format": "json"}),
    ("a.txt", '{"a": 1} is an object.\n', "format: text", {"format": "text"}),
    ("a.txt", "To 東京".encode("iso-2022-jp"), r"mine\.encoding", {"encoding": "iso-2022-jp"}),
]
each_case = partial(
    pytest.mark.parametrize, ("name", "content", "setting", "settled"), ids=lambda value: str(value)[:12]
)


@each_case(SKIPPED + REFUSED)
def test_a_misreading_is_an_error_until_a_setting_settles_it(name, content, setting, settled, capsys):
    with pytest.raises(CorpusmillError, match=setting) as raised:
        snapshot_of(name, content)
    assert name in str(raised.value)
    assert texts_of(name, **settled)
    assert not capsys.readouterr().err


@each_case(SKIPPED)
def test_among_other_files_it_is_skipped_by_name(name, content, setting, settled, capsys):
    write({f"p/{name}": content, "p/main.py": "pass"})
    snapshot = snapshot_of("p")
    ((listed,),) = snapshot.manifest["listed"].values()
    assert column(snapshot) == ["pass"] and listed.startswith(f"p/{name}")
    assert setting in capsys.readouterr().err


def test_only_sound_json_without_documents_is_stray():
    write({"p/a.py": "pass", "p/tsconfig.json": '{\n  // Strict.\n  "strict": true\n}', "p/n.json": "[1, 2]"})
    write({"p/rows.json": json.dumps(ROWS), "p/lock.json": '{"a": [{"v": 1}], "b": [{"v": 2}]}'})
    assert texts_of("p") == ["pass", *TEXTS]
    for damaged in (
        json.dumps(ROWS)[:-9],
        '{"debug": tr',
        '// Rows.\n[{"text": "a"}]',
        '[{"id": 1}, {"text": "a"}]',
    ):
        write({"p/rows.json": damaged})
        with pytest.raises(CorpusmillError, match=r"p/rows\.json"):
            snapshot_of("p")


@pytest.mark.parametrize("between", ["\n<|endoftext|>\n", "<|endoftext|>", " <|endoftext|> "])
def test_a_dump_is_cut_at_its_end_markers(between, capsys):
    stories = ['Tom said, "Hi."', '"Bye," said Ann.', "The end."]
    assert [text.strip() for text in texts_of("a.txt", between.join(stories))] == stories
    assert texts_of("a.txt", format="text") == [between.join(stories)]
    assert not capsys.readouterr().err


@pytest.mark.parametrize("name", ["a.html", "page"])
def test_html_gives_its_main_text(name, capsys):
    page = "<!-- x -->\n<!DOCTYPE html><script>go()</script><nav>Home</nav><p>Hello</p>"
    assert (texts_of(name, page), texts_of(name, format="text")) == (["Hello"], [page])
    assert not capsys.readouterr().err


def test_html_without_its_library_stops_only_a_source_that_has_nothing_else(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "turbohtml", None)
    monkeypatch.setattr(revisions, "installed_version", lambda library: None)
    write({"p/a.html": "<p>Hello</p>", "p/main.py": "pass"})
    snapshot = snapshot_of("p")
    assert (column(snapshot), snapshot.manifest["listed"]) == (["pass"], {"skipped_html": ["p/a.html"]})
    assert "crawl" in capsys.readouterr().err
    with pytest.raises(CorpusmillError, match=r"p/a\.html.*crawl"):
        snapshot_of("p/a.html")
    lacking = [
        revisions.missing_extras(parse_params(b"sources: {local: {a: {path: %s}}}" % path))
        for path in (b"p", b"p/a.html")
    ]
    assert list(map(len, lacking)) == [0, 1]


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_rows_of_html_are_an_error_unless_they_are_rare(name, capsys):
    def content(rows):
        return jsonl(rows) if name == "a.jsonl" else saved(pq.write_table, pa.Table.from_pylist(rows))

    page = {"text": "<!DOCTYPE html>\n<html><body><p>Hello</p></body></html>", "kind": "page"}
    plain = {"text": "<html> is the root of a page.", "kind": "plain"}
    with pytest.raises(CorpusmillError, match=r"line 2: the text is a whole page.*mine\.html"):
        snapshot_of(name, content([plain, page]))
    assert texts_of(name, html="main_text")[1] == "Hello"
    assert texts_of(name, format="json")[1] == page["text"]
    assert texts_of(name, where={"kind": "plain"}) == [plain["text"]]
    manifest = snapshot_of(name, content([page] + [plain] * 999)).manifest
    assert (manifest["kept"], manifest["listed"]) == (999, {"html_page": [f"{name}, line 1"]})
    assert not capsys.readouterr().err


@pytest.mark.parametrize(("name", "advice"), [("a.xls", "export it as CSV"), ("a.7z", "unpack it")])
def test_a_kind_that_is_not_read_gets_advice(name, advice):
    write({name: b"\xd0\xcf" + bytes(40)})
    with pytest.raises(CorpusmillError, match=advice):
        snapshot_of(name)
    with pytest.raises(CorpusmillError, match=advice):
        list(corpusmill.read(name))
    with pytest.raises(CorpusmillError, match=advice):
        init.run(Namespace(folder="new", recipe=None, data=[[name]], like=[], tokens=None, model=None))


@pytest.mark.parametrize("quoted", ['"a, b"', '"a ""b"""'])
def test_a_writers_quoting_settles_a_table_of_one_column(quoted, capsys):
    assert texts_of("a.csv", f'text\n"two\nlines"\n{quoted}\n')[0] == "two\nlines"
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    ("cell", "is_list"), [("['a', 'b']", True), ("['a' 'b']", True), ('["a"]', True), ("[1] See [2]", False)]
)
def test_a_list_in_a_cell_is_left_out(cell, is_list):
    assert texts_of("a.csv", table([{"text": "a"}, {"text": cell}])) == (["a"] if is_list else ["a", cell])


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "Well, well\nYes, he said\nNo, she said\n"),
        ("a.txt", "Dear Ann,\nall is well,\nBo\n"),
        ("a.md", '<div align="center">A logo</div>\n\n# Flask'),
        ("a.vue", "<div>{{ count }}</div>"),
        ("a.py", 'END = """\n<|endoftext|>\n"""'),
        ("a.txt", 'GPT-2 puts <|endoftext|> between texts. Write "<|endoftext|>", not `</s>`.'),
        ("a.tsv", 'id\ttext\n1\t"a ""b"""\n2\t"two\nlines"\n'),
    ],
)
def test_an_ordinary_file_is_read(name, content, capsys):
    assert len(texts_of(name, content)) == (2 if name == "a.tsv" else 1)
    assert not capsys.readouterr().err


def test_a_readme_and_a_licence_are_skipped_beside_rows_and_read_beside_text(capsys):
    write({"p/README.md": "About", "p/more/LICENSE-MIT": "Free", "p/a.jsonl": LINES})
    assert texts_of("p") == texts_of("p", include=["*", "!old/"]) == TEXTS
    assert texts_of("p", include=["*.md", "*.jsonl"]) == ["About", *TEXTS]
    write({"p/z.txt": "Last"})
    assert texts_of("p") == ["About", *TEXTS, "Free", "Last"]
    assert not capsys.readouterr().err


def test_backslashes_for_quotation_marks():
    content = 'id,text\n1,"Say \\"hi\\", then \\\\"\n2,C:\\temp\n'
    with pytest.raises(CorpusmillError, match=r"line 2: .*backslashes.*mine\.quoting"):
        snapshot_of("a.csv", content)
    assert texts_of("a.csv", quoting="backslash") == ['Say "hi", then \\', "C:\\temp"]


@pytest.mark.parametrize(
    "content",
    [
        "7,text,Hello\n",
        "doc_9,text,Hello\ndoc_10,photo,Sun\n",
        "http://a.org,body,Hello\nhttp://b.org,status update,No\n",
        "7,image,Hello\n8,Text,Again\n",
        "a;message;Hello\nb;image;No\nc;message;Again\n",
    ],
)
def test_a_table_without_a_header(content):
    with pytest.raises(CorpusmillError, match=r"no header was found.*mine\.header"):
        snapshot_of("a.csv", content)
    snapshot = snapshot_of("a.csv", header=["id", "kind", "text"])
    assert (column(snapshot)[0], column(snapshot, "line")[0]) == ("Hello", 1)


def test_a_header_may_hold_a_year_and_a_delimiter_may_be_stated():
    assert texts_of("a.csv", "2024,text\n1,A real sentence.\n") == ["A real sentence."]
    assert texts_of("a.txt", "id^text\n1^a, b; c\n", delimiter="^") == ["a, b; c"]


def test_titles_and_repeated_headers_are_counted():
    manifest = snapshot_of("a.csv", "Notes\n\n" + table(ROWS[:2]) + table(ROWS[2:])).manifest
    assert manifest["noted"] == {"skipped_repeated_header": 1, "skipped_title_row": 1}


@pytest.mark.parametrize("encoding", ["iso-2022-jp", "iso-2022-kr", "hz", "utf-7", "utf-16-le", "gbk"])
@pytest.mark.parametrize("others", [{}, {"p/b.txt": ""}])
def test_a_stated_encoding_wins(encoding, others):
    write({"p/a.txt": "山 川 大 小 山 川".encode(encoding)} | others)
    assert texts_of("p", encoding=encoding) == ["山 川 大 小 山 川"]


def test_a_file_that_is_valid_in_two_encodings(capsys):
    write({"p/a.txt": "学习".encode("gbk"), "p/b.txt": "b"})
    assert texts_of("p/a.txt", encoding="gbk") == ["学习"]
    with pytest.raises(CorpusmillError, match=r"p/a\.txt: valid both in UTF-8 and in gbk"):
        snapshot_of("p", encoding="gbk")
    for text, stated in [("café → thé", "cp1252"), ("学习", "gbk"), ("Καλημέρα κόσμε", "latin-1")]:
        assert texts_of("p/a.txt", text, encoding=stated) == [text]
        assert texts_of("p", encoding=stated) == [text, "b"]
    assert not capsys.readouterr().err


def test_zstd_with_a_long_window():
    packer = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 28})
    assert texts_of("a.zst", packer.compress(LINES.encode()) + packer.flush()) == TEXTS


@pytest.mark.parametrize("indent", [None, 2])
def test_json_that_is_one_value(indent):
    def read(value, name="a.json", **settings):
        return texts_of(name, json.dumps(value, indent=indent), **settings)

    assert read(CHAT) == read({"messages": CHAT}) == ["Hi\nHello"]
    assert read(CHAT, text_field="content") == ["Hi", "Hello"]
    assert read([{"from": "Ann", "text": "a"}, {"from": "Bo", "text": "b"}]) == ["a", "b"]
    assert read({"id": [1, 2], "text": ["a", "b"]}) == read({"text": ["a", "b"]}) == ["a", "b"]
    assert (
        read({"id": 1, "text": ["a", "b"]}, format="json")
        == read({"text": ["a", "b"]}, "a.jsonl")
        == ["a\n\nb"]
    )
    splits = {"train": ROWS, "dev": [{"text": "held"}], "more": {"rows": ["inner"]}}
    with pytest.raises(CorpusmillError, match=r"several lists of rows \(train, dev\).*mine\.rows_field"):
        read(splits)
    with pytest.raises(CorpusmillError, match="rows_field"):
        read(splits, text_field="train.text")
    assert read(splits, split="train") == read(splits, rows_field="train") == TEXTS
    assert read(splits, rows_field="more.rows") == ["inner"]
    with pytest.raises(CorpusmillError, match=r"no list of rows under 'test' \(keys found: train, dev, more"):
        read(splits, split="test")


def test_rows_field_applies_to_each_page_of_an_api():
    pages = jsonl({"message": "ok", "hits": ROWS[start : start + 3]} for start in (0, 3))
    assert texts_of("a.gz", gzip.compress(pages.encode()), rows_field="hits") == TEXTS


@pytest.mark.parametrize("kind", [pa.binary_view(), pa.string_view(), pa.list_(pa.string())], ids=str)
def test_arrows_other_types_for_text(kind):
    values = [[text] for text in TEXTS] if pa.types.is_list(kind) else TEXTS
    rows = pa.table({"text": pa.array(values, kind), "body": ["other"] * len(TEXTS)})
    assert texts_of("a", saved(pq.write_table, rows)) == TEXTS


def test_a_quoted_header_shows_that_a_tsv_is_quoted(capsys):
    rows = [{"id": 1, "text": "a\nb\tc"}]
    assert texts_of("a.tsv", table(rows, delimiter="\t", quoting=csv.QUOTE_ALL)) == ["a\nb\tc"]
    assert not capsys.readouterr().err
