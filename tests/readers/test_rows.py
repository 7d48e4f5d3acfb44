"""JSON, CSV, parquet and Arrow: each way of saving the same rows gives the same documents."""

import bz2
import csv
import gzip
import io
import json
import lzma

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import feather

from corpusmill.core.errors import CorpusmillError
from corpusmill.readers.formats.json_lines import parse_block
from corpusmill.readers.rows import JsonLines
from corpusmill.settings.inputs import LocalSource
from tests.readers.reading import column, jsonl, snapshot_of, texts_of

pytestmark = pytest.mark.usefixtures("in_project")

TEXTS = ["Café, “quoted”; 😀", "007", "NA", 'two\nlines "and"\ta tab', "a\u2028b", " 2020-01-01 "]
ROWS = [{"id": index, "text": text} for index, text in enumerate(TEXTS)]
LINES = jsonl(ROWS)
PACKERS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": lambda content: pa.compress(content, "zstd", asbytes=True),
}
CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]


def table(rows=ROWS, **dialect):
    sink = io.StringIO()
    csv.writer(sink, **{"lineterminator": "\n"} | dialect).writerows(
        [rows[0], *(row.values() for row in rows)]
    )
    return sink.getvalue()


def saved(write, rows=ROWS, **options):
    sink = io.BytesIO()
    write(rows if isinstance(rows, pa.Table) else pa.Table.from_pylist(rows), sink, **options)
    return sink.getvalue()


def write_stream(rows, sink):
    with pa.ipc.new_stream(sink, rows.schema) as writer:
        writer.write_table(rows, max_chunksize=2)


def typed(kind):
    return saved(pq.write_table, pa.table({"text": pa.array(TEXTS).cast(kind)}))


SAVED = {
    "clean.jsonl": LINES,
    "bom.jsonl": "\ufeff" + LINES,
    "joined-boms.jsonl": "".join("\ufeff" + jsonl([row]) for row in ROWS),
    "crlf.jsonl": LINES.replace("\n", "\r\n"),
    "cr.jsonl": LINES.replace("\n", "\r"),
    "blank-lines.jsonl": "\n" + LINES.replace("\n", "\n \n"),
    "no-final-newline.jsonl": LINES[:-1],
    **{f"{name}.jsonl": ("\ufeff" + LINES).encode(name) for name in ("utf-16-le", "utf-16-be", "utf-32-le")},
    "no-mark.jsonl": LINES.encode("utf-16-le"),
    "UPPER.JSONL": LINES.replace('"text"', '"TEXT"'),
    "mixed-ids.jsonl": LINES.replace('"id": 1', '"id": "b"').replace('"id": 2', '"id": NaN'),
    "long-id.jsonl": LINES.replace('"id": 1', '"id": ' + "9" * 5000),
    "array.jsonl": json.dumps(ROWS),
    "array.json": json.dumps(ROWS, indent=2),
    "strings.json": json.dumps(TEXTS),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}, indent=1),
    "indented-objects.json": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "lines.json": LINES,
    "wrapped-rows.json": '{"data": [\n' + ",\n".join(map(json.dumps, ROWS)) + "]}",
    "lines.txt": LINES,
    "lines": LINES,
    "plain.zst": LINES,
    **{f"packed.jsonl.{name}": pack(LINES.encode()) for name, pack in PACKERS.items()},
    **{
        f"parts.{name}": b"".join(pack(jsonl([row]).encode()) for row in ROWS)
        for name, pack in PACKERS.items()
    },
    "packed.jsonl": gzip.compress(LINES.encode()),
    "clean.csv": table(),
    "excel.csv": "\ufeff" + table().replace("\n", "\r\n"),
    "semicolons.csv": table(delimiter=";"),
    "hint.csv": "sep=|\n" + table(delimiter="|"),
    "title.csv": "Exported notes,\n\n" + table(),
    "one-word-title.csv": "Content\n" + table(),
    "empty-rows.csv": table(lineterminator="\n,\n\n"),
    "extra-columns.csv": table(lineterminator=",,\n"),
    "header.csv": table().replace("id,text", "ID, Text ").replace(", Text", ",Text"),
    "one-column.csv": table([{"text": text} for text in TEXTS]),
    "joined.csv": table(ROWS[:2]) + table(ROWS[2:]),
    "clean.tsv": table(delimiter="\t"),
    "unicode-text.txt": table(delimiter="\t").encode("utf-16"),
    "clean.parquet": saved(pq.write_table, row_group_size=4),
    "parquet.jsonl": saved(pq.write_table),
    "packed.parquet.gz": gzip.compress(saved(pq.write_table)),
    "binary.parquet": typed(pa.binary()),
    "dictionary.parquet": typed(pa.dictionary(pa.int32(), pa.string())),
    "clean.feather": saved(feather.write_feather),
    "stream.arrow": saved(write_stream),
}


@pytest.mark.parametrize("name", SAVED)
def test_gives_the_clean_files_documents(name):
    assert texts_of(name, SAVED[name]) == TEXTS


@pytest.mark.parametrize("name", ["crlf.jsonl", "utf-16-be.jsonl", "array.json", "excel.csv", "parts.gz"])
@pytest.mark.parametrize("size", [37, 64])
def test_rows_may_span_blocks(name, size, monkeypatch):
    whole = snapshot_of(name, SAVED[name]).manifest
    for module in ("files", "gathering"):
        monkeypatch.setattr(f"corpusmill.readers.{module}.BLOCK_BYTES", size)
    assert snapshot_of(name).manifest == whole


@settings(max_examples=20)
@given(st.lists(st.text(st.characters(codec="utf-8")) | st.none(), min_size=1, max_size=8))
def test_formats_agree_on_any_text(values):
    rows = [{"text": value} for value in [*values, "last"]]
    expected = [row["text"] for row in rows if row["text"] and row["text"].strip()]
    lines = snapshot_of("rows", jsonl(rows))
    assert column(lines) == expected
    for content in (json.dumps(rows), saved(pq.write_table, rows), saved(write_stream, rows)):
        assert snapshot_of("rows", content).manifest == lines.manifest


ODD_LINES = [
    *(b'{"text": "a", "id": %s}' % value for value in (b"1", b'"b"', b"null", b"[[]]", b"1e999", b'"\xff"')),
    *(
        b'{"text": %s}' % value
        for value in (b'""', b"null", b"5", b'"\\udc00"', b'"\\ud83d"', b'"\0"', b'"\t"')
    ),
    *(
        b'{"id": 1}',
        b'{"Text": "b", "text": "c"}',
        b'{"text": "", "body": "d"}',
        b'{"text": "e", "text": "f"}',
    ),
    *(b'{"text": "g"}{"text": "h"}', b'{"text": "i", "id": {}', b"}", b"{}", b"", b"null"),
    json.dumps({"text": "j", "Messages": CHAT}).encode(),
]


@pytest.mark.parametrize("odd", ODD_LINES)
def test_the_fast_path_decides_nothing_differently(odd, monkeypatch):
    monkeypatch.setattr("corpusmill.readers.formats.json_lines._LEAST_BYTES", 0)
    usual = [b'{"text": "usual", "id": 0}'] * 10
    contents = [b"\n".join([*usual[:count], odd, *usual, b""]) for count in (1, 10)]
    fast = [snapshot_of("a.jsonl", content, max_bad_rows=9).manifest for content in contents]
    monkeypatch.setattr("corpusmill.readers.gathering.parse_block", lambda *_: None)
    assert [snapshot_of("a.jsonl", content, max_bad_rows=9).manifest for content in contents] == fast


def test_ordinary_rows_take_the_fast_path():
    block = jsonl(row | {"meta": {"tags": ["a"], "score": 0.5}} for row in ROWS).encode()
    assert parse_block(JsonLines(1, block * 100), LocalSource(path="a")).texts.to_pylist() == TEXTS * 100


def test_origins_are_lines_in_text_and_rows_in_tables():
    starts = {
        "blank-lines.jsonl": [2, 4, 6, 8, 10, 12],
        "array.json": [2, 6, 10, 14, 18, 22],
        "array.jsonl": [1, 2, 3, 4, 5, 6],
        "title.csv": [4, 5, 6, 7, 9, 10],
        "clean.parquet": [1, 2, 3, 4, 5, 6],
    }
    assert {name: column(snapshot_of(name, SAVED[name]), "line") for name in starts} == starts


@pytest.mark.parametrize("save", [jsonl, table, lambda rows: saved(pq.write_table, rows)])
def test_the_first_text_field_that_is_filled_counts(save):
    pairs = [("", "real"), (None, "also"), ("first", "second"), (" ", None)]
    snapshot = snapshot_of(
        "a.csv" if save is table else "a", save([{"id": 1, "Content": b, "text": a} for a, b in pairs])
    )
    assert column(snapshot) == ["real", "also", "first"]
    assert (snapshot.manifest["read"], snapshot.manifest["dropped"]) == (4, {"blank": 1})


@pytest.mark.parametrize("save", [jsonl, lambda rows: saved(pq.write_table, rows)])
def test_text_field_overrides_and_may_be_nested(save):
    content = save([{"text": "no", "Story": "yes", "article": {"body": "inner"}, "dialog": CHAT}])
    for field, text in {"story": "yes", "article.body": "inner", "dialog": "Hi\nHello"}.items():
        assert texts_of("a", content, text_field=field) == [text]


@pytest.mark.parametrize("save", [jsonl, table, lambda rows: saved(pq.write_table, rows)])
def test_a_list_of_text_fields_is_joined(save):
    rows = [{"body": "one", "Title": "First"}, {"body": "two", "Title": ""}, {"body": " ", "Title": ""}]
    name, content = "a.csv" if save is table else "a", save(rows)
    assert texts_of(name, content, text_field=["title", "body"]) == ["First\n\none", "two"]
    with pytest.raises(CorpusmillError, match="text_field lists 'titel', which is missing or blank"):
        texts_of(name, content, text_field=["body", "titel"])


@pytest.mark.parametrize("save", [jsonl, json.dumps, lambda rows: saved(pq.write_table, rows)])
def test_chats_beside_and_without_text(save, capsys):
    odd = [{"role": "narrator", "content": "Once"}]
    rows = [("own", CHAT), (None, CHAT), ("kept", odd), (None, odd), (None, None)]
    snapshot = snapshot_of("a", save([{"text": text, "messages": chat} for text, chat in rows]))
    assert column(snapshot) == ["own", "Hi\nHello", "kept"]
    assert [turns and len(turns) for turns in column(snapshot, "turns")] == [2, 2, None]
    assert snapshot.manifest["dropped"] == {"blank": 1, "unknown_role": 1}
    assert "1 unknown_role" in capsys.readouterr().err


@pytest.mark.parametrize("count", [1, 3])
def test_a_line_may_be_a_bare_list_of_messages(count):
    assert texts_of("a.jsonl", jsonl([CHAT] * count)) == ["Hi\nHello"] * count


def test_nul_is_kept_and_a_lone_surrogate_is_replaced_and_counted():
    chat = json.dumps({"messages": [{"role": "user", "content": "y\udc00"}]})
    snapshot = snapshot_of("a.jsonl", '{"text": "x\\ud83d"}\n{"text": "a\\u0000b"}\n' + chat)
    assert column(snapshot) == ["x\ufffd", "a\0b", "y\ufffd"]
    assert snapshot.manifest["noted"] == {"rows_with_lone_surrogates": 2}


def test_a_megabyte_cell_with_line_breaks():
    cell = "line, and more\n" * 70_000
    for delimiter in ",\t":
        assert texts_of("a.csv", table([{"id": 1, "text": cell}] * 2, delimiter=delimiter)) == [cell, cell]


def test_tables_written_without_quoting():
    assert texts_of("a.tsv", 'text\tid\n"Hi," she said\t1\n"Open\t2\n') == ['"Hi," she said', '"Open']
    assert texts_of("a.csv", "text\none, two; three\n") == ["one, two; three"]
    assert texts_of("a.csv", 'id, text\n1, "one, two"\n2, three\n') == ["one, two", "three"]


@pytest.mark.parametrize("position", [0, 1, 2])
@pytest.mark.parametrize(
    "bad", [b"[1]", b'{"text": 5}', b'{"text": "cut', b'{"id": 1}', b'{"text": "\xe9"}', b"7"]
)
def test_a_bad_line_is_an_error_unless_allowed(bad, position):
    lines = [b'{"text": "a"}', b'{"text": "b"}']
    lines.insert(position, bad)
    with pytest.raises(CorpusmillError, match=rf"^a\.jsonl, line {position + 1}: .*mine\.max_bad_rows"):
        snapshot_of("a.jsonl", b"\n".join(lines))
    snapshot = snapshot_of("a.jsonl", max_bad_rows=1)
    assert (column(snapshot), snapshot.manifest["dropped"]) == (["a", "b"], {"bad_row": 1})
    assert snapshot.manifest["listed"]["bad_row"][0].startswith(f"a.jsonl, line {position + 1}: ")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", jsonl([{"id": 1, "story": "x"}]), r"fields found: id, story\).*mine\.text_field"),
        ("a.csv", "id;story\n1;x\n", r"fields found: id, story\).*mine\.text_field"),
        (
            "a.parquet",
            saved(pq.write_table, [{"id": 1, "story": "x"}]),
            r"found: id, story\).*mine\.text_field",
        ),
        ("a.parquet", saved(pq.write_table, [{"text": 5}]), "line 1: the field 'text' is a number"),
        ("a.parquet", saved(pq.write_table, [{"text": b"a"}, {"text": b"\xe9"}]), "line 2: not UTF-8"),
        ("a.csv", "id,text\n1,a\n2,b,c\n", "line 3: the header has 2 cells, but this row has 3"),
        ("a.csv", 'id,text\n1,a\n2,"cut\noff', "line 3: not valid CSV"),
        ("a.json", '[\n{"text": "a"},\n{"text": b}]', "line 3: not valid JSON"),
        ("a.json", '[\n{"text": "a"},\n{"text": "b"}', "line 3: the JSON array is cut off"),
        ("a.json", '[{"text": "a"},\n{"text": "b', "line 2: not valid JSON"),
        (
            "a.parquet",
            "version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 9\n",
            "Git LFS pointer",
        ),
        ("a.parquet", "<html>Not found</html>", "parquet file is cut off or damaged"),
        ("a.jsonl", bytes(500), "no format that can be read"),
        ("a.arrow", saved(write_stream)[:-8], "no end marker"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_bad_input_names_its_file(name, content, message):
    with pytest.raises(CorpusmillError, match=f"^{name}.*{message}"):
        snapshot_of(name, content)


@pytest.mark.parametrize(
    "name", [*(f"packed.jsonl.{name}" for name in PACKERS), "clean.parquet", "clean.feather", "stream.arrow"]
)
def test_a_cut_off_file_is_never_a_short_success(name):
    content = SAVED[name]
    for length in {12, len(content) // 2, len(content) - 9, len(content) - 1}:
        with pytest.raises(CorpusmillError, match=f"^{name}"):
            snapshot_of(name, content[:length], max_bad_rows=100)


def test_the_first_lines_may_all_be_bad():
    assert texts_of("a.jsonl", '{"id": 1,\n{"text": "cut\n{"text": "a"}\n', max_bad_rows=2) == ["a"]


def test_too_many_bad_rows_and_bad_rows_past_the_budget():
    content = '{"text": "a"}\n1\n{"text": "b"}\n2\n{"text": "c"}\n'
    with pytest.raises(CorpusmillError, match=r"line 4: .*more bad rows than the 1"):
        snapshot_of("a.jsonl", content, max_bad_rows=1)
    assert texts_of("a.jsonl", max_bad_rows=1, max_documents=2) == ["a", "b"]


@pytest.mark.parametrize("layout", ['{{"text": "a"}}\n{}\n', '[\n{{"text": "a"}},\n{}]', "{}"])
def test_deep_nesting_is_refused(layout):
    deep = '{"text": "b", "x": ' + "[" * 100_000 + "]" * 100_000 + "}"
    with pytest.raises(CorpusmillError, match="nested deeper than the limit"):
        snapshot_of("a.json", layout.format(deep))
    assert texts_of("a.json", layout.format('{"text": "b", "x": ' + "[" * 500 + "]" * 500 + "}"))[-1] == "b"


@pytest.mark.parametrize("layout", ['{{"text": "{}"}}\n', '[\n{{"text": "{}"}}]', "text,id\n{},1\n", "{}"])
def test_a_document_past_the_limit_is_refused(layout):
    with pytest.raises(CorpusmillError, match="limit of 64 MiB"):
        snapshot_of("a.csv" if "id" in layout else "a", layout.format("x" * (65 << 20)))


def test_a_parquet_cell_past_the_limit_is_refused():
    with pytest.raises(CorpusmillError, match="line 2: larger than the limit of 64 MiB"):
        snapshot_of(
            "a", saved(pq.write_table, [{"text": "a"}, {"text": "x" * (65 << 20)}], use_dictionary=False)
        )


@pytest.mark.parametrize(
    "pack", [PACKERS["zst"], lambda text: saved(pq.write_table, [{"text": text}], compression="zstd")]
)
def test_a_decompression_bomb_is_refused(pack, monkeypatch):
    monkeypatch.setattr("corpusmill.readers.files._UNPACKED_ALLOWANCE", 1 << 20)
    with pytest.raises(CorpusmillError, match="unpacks past the limit of 1 MiB or 200 times"):
        snapshot_of("a", pack(b"x" * (4 << 20)))
