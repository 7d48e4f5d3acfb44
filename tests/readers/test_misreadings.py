"""Files that could give a success with the wrong text: each gives the right text, or an error."""

import io
import json
import random

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import feather

from corpusmill.chat.cleaning import parse_rendered
from corpusmill.core.errors import CorpusmillError
from corpusmill.readers.formats import parquet
from tests.readers.reading import column, jsonl, snapshot_of, texts_of
from tests.readers.test_rows import CHAT, PACKERS, ROWS, TEXTS, saved, table

pytestmark = pytest.mark.usefixtures("in_project")

RENDERED = [
    "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\nNo<|im_end|>\n",
    "<|user|>Hi<|end|><|assistant|>No<|end|>",
    "\xa0<|begin_of_text|>\n<|System|>Be<|end|><|user|>Hi<|end|><|assistant|>No<|end|>",
    "<s><|user|>Hi<|end|><|assistant|>No<|end|></s>",
]
SAVERS = {"a.jsonl": jsonl, "a.csv": table, "a.parquet": lambda rows: saved(pq.write_table, rows)}


@pytest.mark.parametrize("name", SAVERS)
@pytest.mark.parametrize(("field", "bad", "good"), [("Label", False, True), ("kto_tag", 0, 1)])
def test_a_rejected_rendered_chat_is_dropped_and_plain_text_stays(name, field, bad, good):
    assert all(map(parse_rendered, RENDERED))
    rows = [{"text": text, field: verdict} for verdict in (bad, good) for text in ["plain", *RENDERED]]
    snapshot = snapshot_of(name, SAVERS[name](rows))
    assert column(snapshot) == ["plain", "plain", *RENDERED]
    assert snapshot.manifest["dropped"] == {"rejected_answer": len(RENDERED)}


@pytest.mark.parametrize(
    ("beside", "reason"),
    [
        ({"messages": CHAT, "label": False}, "rejected_answer"),
        ({"question": "Is it?", "answer": "Yes", "label": False}, "rejected_answer"),
        ({"messages": [CHAT[0], CHAT[1] | {"weight": 0.5}]}, "unsupported_weight"),
        ({"messages": CHAT, "images": ["a.png"]}, "non_text_content"),
    ],
)
def test_only_plain_text_outlives_an_unusable_chat(beside, reason):
    snapshot = snapshot_of("a.jsonl", jsonl({"text": text} | beside for text in ("plain", RENDERED[0])))
    assert (column(snapshot), column(snapshot, "turns")) == (["plain"], [None])
    assert snapshot.manifest["dropped"] == {reason: 1}


@pytest.mark.parametrize("layout", ["parquet", "chat", "categorical", "feather"])
def test_a_repeated_value_is_refused_before_it_fills_memory(layout, monkeypatch):
    """After 500 short rows, 500 MiB that a dictionary stores in one."""
    texts = pa.DictionaryArray.from_arrays([0] * 500 + [1] * 500, ["short", "x" * (1 << 20)])
    rows = pa.table({"text": texts})
    if layout == "chat":
        turns = pa.StructArray.from_arrays([["user"] * 1000, texts], ["role", "content"])
        rows = pa.table({"messages": pa.ListArray.from_arrays(range(1001), turns)})
    if layout == "feather":
        content = saved(feather.write_feather, rows)
    else:
        options = {"store_schema": layout == "categorical", "dictionary_pagesize_limit": 1 << 30}
        content = saved(pq.write_table, rows, write_statistics=False, **options)
    sizes, check = [], parquet.check_expansion
    monkeypatch.setattr(parquet, "_MAX_REPEATED_BYTES", 4 << 20)
    monkeypatch.setattr(parquet, "check_expansion", lambda *both: (sizes.append(both[0]), check(*both)))
    monkeypatch.setattr("corpusmill.readers.files._UNPACKED_ALLOWANCE", 8 << 20)
    with pytest.raises(CorpusmillError, match="unpacks past the limit"):
        snapshot_of("a", content)
    assert max(sizes) < 20 << 20


@pytest.mark.parametrize("checksum", [False, True])
@pytest.mark.parametrize("repeats", [0, 3])
def test_a_dictionary_page_tells_how_many_values_repeat(repeats, checksum):
    rows = [{"text": str(number)} for number in [*range(1000), *[0] * repeats]]
    file = io.BytesIO(saved(pq.write_table, rows, write_page_checksum=checksum))
    chunk = pq.read_metadata(file).row_group(0).column(0)
    assert parquet._most_repeated_bytes(file, chunk) == repeats * chunk.total_uncompressed_size


@pytest.mark.parametrize("kind", PACKERS)
def test_a_damaged_later_stream_is_an_error(kind):
    first, second = (PACKERS[kind](jsonl([row]).encode()) for row in ROWS[:2])
    for rest in (b"XXXX" + second[4:], second[:-5], second[:2]):
        with pytest.raises(CorpusmillError, match="cut off or damaged"):
            snapshot_of("a.jsonl", first + rest)


@pytest.mark.parametrize("kind", ["gz", "bz2", "xz"])
def test_streams_may_be_padded_and_span_blocks(kind, monkeypatch):
    monkeypatch.setattr("corpusmill.readers.files.BLOCK_BYTES", 1000)
    monkeypatch.setattr("corpusmill.readers.files._PACKED_BYTES", 7)
    parts = [random.Random(size).randbytes(size).hex() for size in (500, 0, 1, 1700)]
    content = b"".join(PACKERS[kind](part.encode()) + bytes(16) for part in parts)
    assert texts_of("a.txt", content) == ["".join(parts)]


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("orient", ["columns", "index", "split", "table", "records"])
def test_json_as_pandas_saves_it(orient, indent):
    frame = pd.DataFrame([*ROWS, {"id": 9, "text": None}], index=[10, 9, 8, 7, 6, 5, 4])
    snapshot = snapshot_of("a.json", frame.to_json(orient=orient, indent=indent))
    assert (column(snapshot), snapshot.manifest["dropped"]) == (TEXTS, {"blank": 1})


def test_nan_is_a_blank_text():
    snapshot = snapshot_of("a.jsonl", jsonl([{"text": float("nan")}, {"text": "a"}]))
    assert (column(snapshot), snapshot.manifest["dropped"]) == (["a"], {"blank": 1})


@pytest.mark.parametrize("field", ["data", "content"])
def test_wrapped_rows_are_read_with_their_lines(field):
    content = json.dumps({"message": "ok", field: ROWS, "page": {"next": None}}, indent=1)
    snapshot = snapshot_of("a.json", content)
    assert (column(snapshot), column(snapshot, "line")) == (TEXTS, [4, 8, 12, 16, 20, 24])
    with pytest.raises(CorpusmillError, match="line 8: the field 'text' is a number"):
        snapshot_of("a.json", content.replace('"007"', "7"))


def test_a_lone_row_with_a_list_is_no_wrapper():
    assert texts_of("a.json", json.dumps({"body": "post", "comments": [{"body": "first"}]})) == ["post"]


@pytest.mark.parametrize(
    "content",
    [
        "id,type,story\n1,text,Once\n2,image,Twice\n",
        "Notes\n\ntype;story\nimage;Once\nmessage;Twice\nimage;Thrice\n",
        'id,story\n1,"Once\n\nbody\nand soul"\n',
    ],
)
def test_a_cell_named_like_a_text_field_is_no_header(content):
    with pytest.raises(CorpusmillError, match="no known text field"):
        snapshot_of("a.csv", content)
    assert texts_of("a.csv", text_field="story")[0].startswith("Once")


@pytest.mark.parametrize("title", ["Notes, March\n", "Exported,2024-03-01\n", "Author,Jane\n\n"])
def test_a_title_of_two_cells(title):
    assert texts_of("a.csv", title + table()) == TEXTS


def test_prose_with_commas_is_no_table():
    prose = "Mind, body, spirit\nOne, two, three\nAnd so, at last, the end.\n"
    assert texts_of("a.txt", prose) == [prose]


def test_a_separator_may_be_given_with_crlf():
    assert texts_of("a.txt", "a\r\n\r\nb", separator="\r\n\r\n") == ["a", "b"]
